"""The moves of a chain, as native code.

The posterior does not depend on the order of the functions. So a random one is brought to the end of the list, and
every move concerns that end: a birth or a death, a split or a merger, or a step of the last function.

Where the weights must be positive, the chain also holds them, whitened by their posterior without that constraint.
A move keeps those numbers, and is refused if they then give a negative weight. Its odds are otherwise the same.
"""

from .._native.sampler import ADAPT, DONE, STOP, UNTIL, copy, normal, uniform
from .._native.scalars import PI, exp, log, smaller, sqrt
from .._native.translate import Floats, Ints
from .evidence import (
    COUNT,
    HEIGHT,
    N_FIXED,
    N_INPUTS,
    N_OWN,
    N_SHARED,
    N_USED,
    ORDER,
    PULL,
    REACH,
    SCORES,
    SHARED,
    TRIAL,
    WEIGHT,
    WHITE,
    describe,
    extend,
    factor_from,
    measure,
    own_numbers,
    read_shared,
    record_at,
    take_weights,
    weigh_rows,
    whiten,
)

MAX_BASIS, POSITIVE, VISITS, N_SHIFTS, ROW_LENGTH = range(N_USED, N_USED + 5)
# Arrays of floats: the log prior of each m, ``Space.widening``, the ``Shift``s, and a shift's way back.
LOG_PRIOR_M, WIDENING, SHIFTS, BEFORE, N_INTEGERS = range(ROW_LENGTH + 1, ROW_LENGTH + 6)

# A shift starts with these. Its directions follow: in the shared numbers, and in every function's own.
STEP, RESHAPES, REWEIGHS, DIRECTION = range(4)
STATISTICS = ("n_basis", "lp", "jump_rate", "acceptance_rate")
"""A row of draws starts with these. Then come the shared numbers, the fixed weights, and each function's own
numbers with its weight."""
N_STATISTICS = len(STATISTICS)

_JUMPS, _STEPS = 3, 2
"""In each visit to the end of the list."""
_ALONE, _WIDER = 0.5, 3.0
"""The share of jumps that are births and deaths; four times the most by which a merger widens a log variance."""
_NEAR, _NEAR_REACH, _NEAR_SHAPE = 0.5, 1.5, 0.3
"""The share of births that are beside another function; their distance in reaches; their change of shape."""


def advance(n: Ints, x: Floats, rows: Floats) -> None:
    """Go on until ``UNTIL`` rows are done, or ``STOP`` is set."""
    read_shared(n, x)
    weigh_rows(n, x)
    carry(n, x, 0, 0)
    stir_weights(n, x, 1.0)
    while n[DONE] < n[UNTIL]:
        jumps, steps = 0, 0
        for _ in range(n[VISITS]):
            if n[STOP]:
                return
            bring_to_end(n, x)
            before = n[COUNT]
            for _jump in range(_JUMPS):
                jump(n, x)
            jumps += n[COUNT] != before
            if n[COUNT] > n[N_FIXED]:
                steps += walk(n, x)
            shift(n, x)
            if n[POSITIVE]:
                stir_weights(n, x, smaller(exp(0.7 - 4 * uniform(n)), 1.0))
        row = rows[n[DONE] * n[ROW_LENGTH] :]
        row[2], row[3] = jumps / n[VISITS], steps / (_STEPS * n[VISITS])
        write_draw(n, x, row)
        n[DONE] += not n[STOP]


def bring_to_end(n: Ints, x: Floats) -> None:
    if n[COUNT] > n[N_FIXED]:
        carry(n, x, n[N_FIXED] + below(n, n[COUNT] - n[N_FIXED]), n[COUNT] - 1)


def carry(n: Ints, x: Floats, source: int, target: int) -> None:
    """Move one function along the list."""
    for k in range(target - source):
        swap(n, source + k, source + k + 1)
    for k in range(source - target):
        swap(n, source - k, source - k - 1)
    factor_from(n, x, source if source < target else target)
    if n[POSITIVE]:
        whiten(n, x)


def jump(n: Ints, x: Floats) -> None:
    m, alone = n[COUNT] - n[N_FIXED], uniform(n) < _ALONE
    if uniform(n) < 0.5:
        x[n[WHITE] + n[COUNT]] = normal(n)
        if alone and m < n[MAX_BASIS]:
            birth(n, x)
        elif m > 0 and m < n[MAX_BASIS]:
            split(n, x)
    elif alone and m > 0:
        n[COUNT] -= accept(n, x, -log_odds_of_birth(n, x, n[COUNT] - 1), n[COUNT] - 1)
    elif m > 1:
        merge(n, x)


def birth(n: Ints, x: Floats) -> None:
    end, m = n[COUNT], n[COUNT] - n[N_FIXED]
    own, near = own_numbers(n, record_at(n, x, end)), m > 0 and uniform(n) < _NEAR
    parent = record_at(n, x, n[N_FIXED] + below(n, m))
    for j in range(n[N_OWN]):
        own[j] = normal(n)
        if near:
            own[j] = own_numbers(n, parent)[j] + own[j] * unit(n, parent, j, _NEAR_REACH)
    if describe(n, x, end):
        measure(n, x, end)
        extend(n, x, end)
        n[COUNT] += accept(n, x, log_odds_of_birth(n, x, end), end + 1)


def log_odds_of_birth(n: Ints, x: Floats, position: int) -> float:
    """The gain in log posterior from the function at this position, less the log density of proposing it."""
    own, m = own_numbers(n, record_at(n, x, position)), position - n[N_FIXED]
    squares, beside = 0.0, 0.0
    for j in range(n[N_OWN]):
        squares += own[j] * own[j]
    for k in range(m):
        parent = record_at(n, x, n[N_FIXED] + k)
        beside += nearness(n, parent, own_numbers(n, parent), own) / m
    density = (1 - _NEAR if m else 1.0) * exp(-0.5 * squares) + _NEAR * beside
    return x[n[SCORES] + position + 1] - x[n[SCORES] + position] + log_odds_of_one_more(n, x, m, density)


def nearness(n: Ints, record: Floats, one: Floats, other: Floats) -> float:
    """The normal density of a difference, in the units of this record, and without its powers of 2π."""
    distance, volume = 0.0, 1.0
    for j in range(n[N_OWN]):
        size = unit(n, record, j, _NEAR_REACH)
        apart = (one[j] - other[j]) / size
        distance, volume = distance + apart * apart, volume * size
    return exp(-0.5 * distance) / volume


def log_odds_of_one_more(n: Ints, x: Floats, m: int, density: float) -> float:
    return x[n[LOG_PRIOR_M] + m + 1] - x[n[LOG_PRIOR_M] + m] - log(density) + 0.5 * n[N_OWN] * log(2 * PI)


def split(n: Ints, x: Floats) -> None:
    """The last function is a weighted mean of the two that replace it, but a little wider. The Jacobian is 1."""
    last, m, share = n[COUNT] - 1, n[COUNT] - n[N_FIXED], uniform(n)
    whole, score, widening = record_at(n, x, last), x[n[SCORES] + last + 1], draw_widening(n, share)
    swap(n, last, last + 2)
    one, other = own_numbers(n, record_at(n, x, last)), own_numbers(n, record_at(n, x, last + 1))
    for j in range(n[N_OWN]):
        middle = own_numbers(n, whole)[j] - widening * x[n[WIDENING] + j]
        apart = normal(n) * unit(n, whole, j, _NEAR_REACH)
        one[j], other[j] = middle - share * apart, middle + (1 - share) * apart
    if describe(n, x, last) and describe(n, x, last + 1):
        for k in range(2):
            measure(n, x, last + k)
            extend(n, x, last + k)
        density = nearness(n, whole, one, other) / (m * chance_of_partner(n, x, last, last + 1))
        if accept(n, x, x[n[SCORES] + last + 2] - score + log_odds_of_one_more(n, x, m, density), last + 2):
            n[COUNT] += 1
            carry(n, x, last, n[N_FIXED] + below(n, m))
            return
    swap(n, last, last + 2)
    extend(n, x, last)


def merge(n: Ints, x: Floats) -> None:
    """The reverse of ``split``, for the last function and a partner that is near it."""
    last, m, share = n[COUNT] - 2, n[COUNT] - 1 - n[N_FIXED], uniform(n)
    partner, left = n[N_FIXED], uniform(n) * total_affinity(n, x, last + 1) - affinity(n, x, n[N_FIXED], last + 1)
    while left > 0 and partner < last:
        partner += 1
        left -= affinity(n, x, partner, last + 1)
    one, other = own_numbers(n, record_at(n, x, partner)), own_numbers(n, record_at(n, x, last + 1))
    whole, score, widening = record_at(n, x, last + 2), x[n[SCORES] + last + 2], draw_widening(n, share)
    for j in range(n[N_OWN]):
        own_numbers(n, whole)[j] = (1 - share) * one[j] + share * other[j] + widening * x[n[WIDENING] + j]
    if not describe(n, x, last + 2):
        return
    density = nearness(n, whole, one, other) / (m * chance_of_partner(n, x, partner, last + 1))
    carry(n, x, partner, last)
    swap(n, last, last + 2)
    measure(n, x, last)
    if accept(n, x, extend(n, x, last) - score - log_odds_of_one_more(n, x, m, density), last + 1):
        n[COUNT] -= 1
    else:
        swap(n, last, last + 2)
        carry(n, x, last, partner)


def draw_widening(n: Ints, share: float) -> float:
    """In the log of the variance. Splits and mergers draw it and the share alike, so their odds lack both."""
    return _WIDER * share * (1 - share) * uniform(n)


def affinity(n: Ints, x: Floats, partner: int, position: int) -> float:
    record = record_at(n, x, partner)
    return nearness(n, record, own_numbers(n, record), own_numbers(n, record_at(n, x, position))) + 1e-30


def total_affinity(n: Ints, x: Floats, position: int) -> float:
    total = 0.0
    for k in range(position - n[N_FIXED]):
        total += affinity(n, x, n[N_FIXED] + k, position)
    return total


def chance_of_partner(n: Ints, x: Floats, partner: int, position: int) -> float:
    return affinity(n, x, partner, position) / total_affinity(n, x, position)


def walk(n: Ints, x: Floats) -> int:
    """Steps of the last function, the shorter the more clearly the data show it. It counts those taken."""
    last, taken, moved = n[COUNT] - 1, 0, True
    score, freedom = x[n[SCORES] + last + 1], freedom_at(n, x, last)
    for _ in range(_STEPS):
        old, size = record_at(n, x, last), 0.5 * exp(3 * uniform(n))
        swap(n, last, last + 1)
        new, log_ratio = record_at(n, x, last), 0.0
        before, after = own_numbers(n, old), own_numbers(n, new)
        for j in range(n[N_OWN]):
            after[j] = before[j] + size * freedom * unit(n, old, j, 1.0) * normal(n)
        moved = describe(n, x, last)
        if moved:
            measure(n, x, last)
            new_score, new_freedom = extend(n, x, last), freedom_at(n, x, last)
            for j in range(n[N_OWN]):
                there, back = freedom * unit(n, old, j, 1.0), new_freedom * unit(n, new, j, 1.0)
                change = (after[j] - before[j]) / size
                log_ratio += log(there / back) + 0.5 * change * change * (1 / (there * there) - 1 / (back * back))
            moved = accept(n, x, new_score - score + log_ratio, last + 1)
            if moved:
                score, freedom, taken = new_score, new_freedom, taken + 1
        if not moved:
            swap(n, last, last + 1)
    if not moved:
        extend(n, x, last)
    return taken


def freedom_at(n: Ints, x: Floats, position: int) -> float:
    significance = x[n[PULL] + position]
    return 1 / sqrt(4 + significance * significance)


def unit(n: Ints, record: Floats, j: int, reaches: float) -> float:
    """A modest change of a function's jth number."""
    if j < n[N_INPUTS]:
        return smaller(reaches * record[REACH + j], 1.0)
    return _NEAR_SHAPE


def shift(n: Ints, x: Floats) -> None:
    """Perhaps a step of the shared numbers. One that changes every column is as rare as it is dear."""
    first, m = n[N_FIXED], n[COUNT] - n[N_FIXED]
    move = x[n[SHIFTS] + below(n, n[N_SHIFTS]) * (DIRECTION + n[N_SHARED] + n[N_OWN]) :]
    if move[STEP] == 0 or uniform(n) * (m + 4) > (3 if move[RESHAPES] else 8):
        return
    log_ratio = -read_shared(n, x) - factor_from(n, x, n[COUNT])
    step, shared, possible = move[STEP] * exp(2 * uniform(n) - 1) * normal(n), x[n[SHARED] :], True
    copy(n[N_SHARED], shared, x[n[BEFORE] :])
    for j in range(n[N_SHARED]):
        shared[j] += step * move[DIRECTION + j]
    log_ratio += read_shared(n, x)
    if move[REWEIGHS]:
        weigh_rows(n, x)
    for k in range(m):
        if move[RESHAPES]:
            before = own_numbers(n, record_at(n, x, first + k))
            swap(n, first + k, first + m + k)
            after = own_numbers(n, record_at(n, x, first + k))
            for j in range(n[N_OWN]):
                after[j] = before[j] + step * move[DIRECTION + n[N_SHARED] + j]
        possible = describe(n, x, first + k) and possible
        if possible and move[RESHAPES]:
            measure(n, x, first + k)
    if possible:
        possible = accept(n, x, log_ratio + factor_from(n, x, 0), n[COUNT])
    if n[ADAPT]:
        move[STEP] = smaller(move[STEP] * (1.07 if possible else 0.96), 3.0)
    if not possible:
        take_back(n, x, move)


def take_back(n: Ints, x: Floats, move: Floats) -> None:
    copy(n[N_SHARED], x[n[BEFORE] :], x[n[SHARED] :])
    read_shared(n, x)
    if move[REWEIGHS]:
        weigh_rows(n, x)
    for k in range(n[COUNT] - n[N_FIXED]):
        if move[RESHAPES]:
            swap(n, n[N_FIXED] + k, n[COUNT] + k)
        else:
            describe(n, x, n[N_FIXED] + k)
        if move[REWEIGHS]:
            measure(n, x, n[N_FIXED] + k)
    factor_from(n, x, 0)


def accept(n: Ints, x: Floats, log_ratio: float, count: int) -> bool:
    """For a move to the first ``count`` of the list. A ratio that is NaN or infinite is refused."""
    if not (log(uniform(n)) < log_ratio and log_ratio < 1e300):
        return False
    if n[POSITIVE]:
        return take_weights(n, x, x[n[WHITE] :], count, True)
    return True


def stir_weights(n: Ints, x: Floats, share: float) -> None:
    """A step that keeps the whitened weights standard normal. With a ``share`` of 1 they are drawn anew."""
    white, trial = x[n[WHITE] :], x[n[TRIAL] :]
    for i in range(n[COUNT]):
        trial[i] = sqrt(1 - share * share) * white[i] + share * normal(n)
    if take_weights(n, x, trial, n[COUNT], n[POSITIVE]):
        copy(n[COUNT], trial, white)


def write_draw(n: Ints, x: Floats, row: Floats) -> None:
    m = n[COUNT] - n[N_FIXED]
    row[0], row[1] = m, read_shared(n, x) + factor_from(n, x, n[COUNT]) + x[n[LOG_PRIOR_M] + m]
    stir_weights(n, x, 1.0)
    copy(n[N_SHARED], x[n[SHARED] :], row[N_STATISTICS:])
    for k in range(n[N_FIXED]):
        row[N_STATISTICS + n[N_SHARED] + k] = record_at(n, x, k)[WEIGHT]
    for k in range(m):
        record = record_at(n, x, n[N_FIXED] + k)
        place = row[N_STATISTICS + n[N_SHARED] + n[N_FIXED] + k * (n[N_OWN] + 1) :]
        copy(n[N_OWN], own_numbers(n, record), place)
        place[n[N_OWN]] = record[WEIGHT] * record[HEIGHT]


def swap(n: Ints, one: int, other: int) -> None:
    order = n[n[ORDER] :]
    order[one], order[other] = order[other], order[one]


def below(n: Ints, count: int) -> int:
    """A random whole number from 0 up to ``count`` − 1, or 0."""
    return int(uniform(n) * count)
