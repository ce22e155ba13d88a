"""The moves of a chain, as native code.

The posterior does not depend on the order of the functions. So a random one is carried to the end of the list, and
every move concerns that end: a birth or a death, a split or a merger, or a step of the last function.
"""

from ..._native.records import Floats
from ..._native.scalars import PI, exp, log, sqrt
from ..._native.vectors import add, below, copy, dot, normal, uniform
from .evidence import (
    carry,
    describe,
    extend,
    gain,
    measure,
    read_shared,
    refactor,
    retake_products,
    score,
    slot_at,
    swap,
    weigh_rows,
    whiten,
)
from .state import Chain, Direction, Slot
from .weights import accept, excess_at_trial, holds_weights, stir_weights

STATISTICS = ("n_basis", "lp", "jump_rate", "step_rate")
N_BASIS, LP, JUMP_RATE, STEP_RATE = range(len(STATISTICS))

# These were chosen for effective draws a second, on the functions of benchmarks/functions.py.
_JUMPS, _STEPS = 2, 4
"""In each visit to the end of the list."""
_ALONE, _WIDER = 0.3, 3.0
"""The share of jumps that are births and deaths; four times the most by which a merger widens a log variance."""
_NEAR, _NEAR_REACH, _NEAR_SHAPE = 0.7, 1.5, 0.5
"""The share of births that are beside another function; their distance in reaches; their change of shape."""


def advance(chain: Chain) -> None:
    """Go on until so many draws are done. Python may have changed the temperature or the stand-in."""
    read_shared(chain)
    if not chain.has_stand_in:
        weigh_rows(chain)
    retake_products(chain)
    while chain.progress.done < chain.until:
        settle(chain)
        jumps, steps = 0, 0
        for _ in range(chain.visits):
            if chain.progress.stop:
                return
            before = chain.count
            choose_last(chain)
            for _ in range(_JUMPS):
                jump(chain)
            jumps += chain.count != before
            if chain.count > chain.n_fixed:
                steps += walk(chain)
            shift(chain)
            if holds_weights(chain):
                stir_weights(chain, min(exp(0.7 - 4 * uniform(chain.random)), 1.0))
        stir_weights(chain, 1.0)
        settle(chain)
        statistics = chain.trace.statistics[chain.progress.done]
        statistics[JUMP_RATE], statistics[STEP_RATE] = jumps / chain.visits, steps / (_STEPS * chain.visits)
        write_draw(chain)
        chain.progress.done += 1


def settle(chain: Chain) -> None:
    """Factor anew, which also clears the rounding errors of many rotations."""
    refactor(chain)
    whiten(chain)
    if chain.has_stand_in:
        chain.excess = excess_at_trial(chain, chain.count)


def choose_last(chain: Chain) -> None:
    m = chain.count - chain.n_fixed
    if m > 1:
        carry(chain, chain.n_fixed + below(chain.random, m), chain.count - 1)


def jump(chain: Chain) -> None:
    m, alone = chain.count - chain.n_fixed, uniform(chain.random) < _ALONE
    if uniform(chain.random) < 0.5:
        for k in range(chain.n_outputs if holds_weights(chain) else 0):
            chain.outputs[k].white[chain.count] = normal(chain.random)
        if alone and m < chain.most:
            birth(chain)
        elif m > 0 and m < chain.most:
            split(chain)
    elif alone and m > 0:
        death(chain)
    elif m > 1:
        merge(chain)


def birth(chain: Chain) -> None:
    end, m, random = chain.count, chain.count - chain.n_fixed, chain.random
    numbers, near = slot_at(chain, end).own, m > 0 and uniform(random) < _NEAR
    parent = slot_at(chain, chain.n_fixed + below(random, m))
    for j in range(chain.n_own):
        numbers[j] = normal(random)
        if near:
            numbers[j] = parent.own[j] + numbers[j] * unit(chain, parent, j, _NEAR_REACH)
    if describe(chain, end):
        measure(chain, end)
        extend(chain, end)
        chain.count += accept(chain, log_odds_of_birth(chain, end), end + 1)


def death(chain: Chain) -> None:
    last = chain.count - 1
    if accept(chain, -log_odds_of_birth(chain, last), last):
        chain.count = last
        choose_last(chain)


def log_odds_of_birth(chain: Chain, position: int) -> float:
    """The gain in log posterior from the function at this position, less the log density of proposing it."""
    numbers, m, beside = slot_at(chain, position).own, position - chain.n_fixed, 0.0
    for k in range(chain.n_fixed, position):
        parent = slot_at(chain, k)
        beside += nearness(chain, parent, parent.own, numbers) / m
    density = (1 - _NEAR if m else 1.0) * exp(-0.5 * dot(chain.n_own, numbers, numbers)) + _NEAR * beside
    return gain(chain, position) + log_odds_of_one_more(chain, m, density)


def nearness(chain: Chain, slot: Slot, one: Floats, other: Floats) -> float:
    """The normal density of a difference, in the units of this slot, and without its powers of 2π."""
    distance, volume = 0.0, 1.0
    for j in range(chain.n_own):
        size = unit(chain, slot, j, _NEAR_REACH)
        apart = (one[j] - other[j]) / size
        distance, volume = distance + apart * apart, volume * size
    if distance > 200:
        return 0.0
    return exp(-0.5 * distance) / volume


def log_odds_of_one_more(chain: Chain, m: int, density: float) -> float:
    return chain.log_prior_m[m + 1] - chain.log_prior_m[m] - log(density) + 0.5 * chain.n_own * log(2 * PI)


def split(chain: Chain) -> None:
    """The last function is a weighted mean of the two that replace it, but a little wider. The Jacobian is 1."""
    last, m, share = chain.count - 1, chain.count - chain.n_fixed, uniform(chain.random)
    whole, before, widening = slot_at(chain, last), gain(chain, last), draw_widening(chain, share)
    swap(chain, last, last + 2)
    one, other = slot_at(chain, last).own, slot_at(chain, last + 1).own
    for j in range(chain.n_own):
        middle = whole.own[j] - widening * chain.widening[j]
        apart = normal(chain.random) * unit(chain, whole, j, _NEAR_REACH)
        one[j], other[j] = middle - share * apart, middle + (1 - share) * apart
    if describe(chain, last) and describe(chain, last + 1):
        after = 0.0
        for position in range(last, last + 2):
            measure(chain, position)
            after += extend(chain, position)
        density = nearness(chain, whole, one, other) / (m * chance_of_partner(chain, last, last + 1))
        if accept(chain, after - before + log_odds_of_one_more(chain, m, density), last + 2):
            chain.count += 1
            return
    swap(chain, last, last + 2)
    extend(chain, last)


def merge(chain: Chain) -> None:
    """The reverse of ``split``, for the last function and a partner that is near it."""
    last, m, share = chain.count - 2, chain.count - 1 - chain.n_fixed, uniform(chain.random)
    partner = choose_partner(chain, last + 1)
    one, other = slot_at(chain, partner).own, slot_at(chain, last + 1).own
    whole, widening = slot_at(chain, last + 2), draw_widening(chain, share)
    for j in range(chain.n_own):
        whole.own[j] = (1 - share) * one[j] + share * other[j] + widening * chain.widening[j]
    if not describe(chain, last + 2):
        return
    density = nearness(chain, whole, one, other) / (m * chance_of_partner(chain, partner, last + 1))
    carry(chain, partner, last)
    before = gain(chain, last) + gain(chain, last + 1)
    swap(chain, last, last + 2)
    measure(chain, last)
    if accept(chain, extend(chain, last) - before - log_odds_of_one_more(chain, m, density), last + 1):
        chain.count -= 1
    else:
        swap(chain, last, last + 2)
        extend(chain, last)  # The column after it is as it was.


def draw_widening(chain: Chain, share: float) -> float:
    """In the log of the variance. Splits and mergers draw it and the share alike, so their odds lack both."""
    return _WIDER * share * (1 - share) * uniform(chain.random)


def affinity(chain: Chain, partner: int, position: int) -> float:
    slot = slot_at(chain, partner)
    return nearness(chain, slot, slot.own, slot_at(chain, position).own) + 1e-30


def total_affinity(chain: Chain, position: int) -> float:
    total = 0.0
    for partner in range(chain.n_fixed, position):
        total += affinity(chain, partner, position)
    return total


def choose_partner(chain: Chain, position: int) -> int:
    left = uniform(chain.random) * total_affinity(chain, position)
    for partner in range(chain.n_fixed, position - 1):
        left -= affinity(chain, partner, position)
        if left <= 0:
            return partner
    return position - 1


def chance_of_partner(chain: Chain, partner: int, position: int) -> float:
    return affinity(chain, partner, position) / total_affinity(chain, position)


def walk(chain: Chain) -> int:
    """Steps of the last function, the shorter the more clearly the data show it. It counts those taken."""
    last, taken, moved = chain.count - 1, 0, True
    before, freedom = gain(chain, last), freedom_at(chain, last)
    for _ in range(_STEPS):
        old, size = slot_at(chain, last), exp(3.5 * uniform(chain.random))
        swap(chain, last, last + 1)
        new, log_ratio = slot_at(chain, last), 0.0
        for j in range(chain.n_own):
            new.own[j] = old.own[j] + size * freedom * unit(chain, old, j, 1.0) * normal(chain.random)
        moved = describe(chain, last)
        if moved:
            measure(chain, last)
            after, new_freedom = extend(chain, last), freedom_at(chain, last)
            for j in range(chain.n_own):
                there, back = freedom * unit(chain, old, j, 1.0), new_freedom * unit(chain, new, j, 1.0)
                change = (new.own[j] - old.own[j]) / size
                log_ratio += log(there / back) + 0.5 * change * change * (1 / (there * there) - 1 / (back * back))
            moved = accept(chain, after - before + log_ratio, last + 1)
            if moved:
                before, freedom, taken = after, new_freedom, taken + 1
        if not moved:
            swap(chain, last, last + 1)
    if not moved:
        extend(chain, last)
    return taken


def freedom_at(chain: Chain, position: int) -> float:
    significance = 0.0
    for k in range(chain.n_outputs):
        significance += chain.outputs[k].pull[position] * chain.outputs[k].pull[position]
    return 1 / sqrt(4 + significance)


def unit(chain: Chain, slot: Slot, j: int, reaches: float) -> float:
    """A modest change of a function's jth number."""
    if j < chain.n_inputs:
        return min(reaches * slot.reach[j], 1.0)
    return _NEAR_SHAPE


def shift(chain: Chain) -> None:
    """Perhaps a step of the shared numbers. One that changes every column is as rare as it is dear."""
    first, m, random = chain.n_fixed, chain.count - chain.n_fixed, chain.random
    if chain.n_directions == 0:
        return
    direction = chain.directions[below(random, chain.n_directions)]
    if direction.step == 0 or uniform(random) * (m + 4) > (3 if direction.reshapes else 8):
        return
    if holds_weights(chain):
        # What it means to keep the whitened weights depends on the order, which must say nothing of the state.
        for k in range(1, m):
            swap(chain, first + k, first + below(random, k + 1))
        refactor(chain)
        whiten(chain)
    log_ratio = -read_shared(chain) - score(chain)
    step, possible = direction.step * exp(2 * uniform(random) - 1) * normal(random), True
    copy(chain.n_shared, chain.shared, chain.before)
    add(chain.n_shared, step, direction.shared, chain.shared)
    log_ratio += read_shared(chain)
    for position in range(first, chain.count):
        if direction.reshapes:
            copy(chain.n_own, slot_at(chain, position).own, slot_at(chain, position + m).own)
            swap(chain, position, position + m)
            add(chain.n_own, step, direction.own, slot_at(chain, position).own)
        possible = describe(chain, position) and possible
        if possible and direction.reshapes:
            measure(chain, position)
    if possible:
        follow_shift(chain, direction)
        possible = accept(chain, log_ratio + score(chain), chain.count)
    if chain.adapts:
        direction.step = min(direction.step * (1.07 if possible else 0.96), 3.0)
    if not possible:
        take_back(chain, direction)


def follow_shift(chain: Chain, direction: Direction) -> None:
    if direction.reweighs:
        weigh_rows(chain)
        retake_products(chain)
    refactor(chain)


def take_back(chain: Chain, direction: Direction) -> None:
    copy(chain.n_shared, chain.before, chain.shared)
    read_shared(chain)
    for position in range(chain.n_fixed, chain.count):
        if direction.reshapes:
            swap(chain, position, position + chain.count - chain.n_fixed)
        else:
            describe(chain, position)
    follow_shift(chain, direction)


def write_draw(chain: Chain) -> None:
    m, done, trace = chain.count - chain.n_fixed, chain.progress.done, chain.trace
    trace.statistics[done][N_BASIS] = m
    trace.statistics[done][LP] = read_shared(chain) + score(chain) + chain.log_prior_m[m] + chain.excess
    copy(chain.n_shared, chain.shared, trace.shared[done])
    for k in range(chain.n_outputs):
        copy(chain.n_fixed, chain.outputs[k].weights, trace.fixed[done][k * chain.n_fixed :])
    for i in range(m):
        slot = slot_at(chain, chain.n_fixed + i)
        copy(chain.n_own, slot.own, trace.own[done][i * chain.n_own :])
        for k in range(chain.n_outputs):
            trace.weights[done][i * chain.n_outputs + k] = chain.outputs[k].weights[slot.index] * slot.height
