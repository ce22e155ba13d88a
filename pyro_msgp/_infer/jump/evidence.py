"""The evidence of a list of basis functions, as native code that builds it one function at a time.

Let P be the weights' prior precision and A = P + ΦWΦᵀ their posterior one. The log evidence is a constant plus a
term for each position of their Cholesky factors, so changing the last function changes only the last term.
"""

from ..._native.kernels import dpotrf
from ..._native.marks import in_any_order
from ..._native.program import Program, execute
from ..._native.records import Floats
from ..._native.scalars import NAN, bits, log, sqrt
from ..._native.vectors import add, copy, dot, multiply
from ..._rkhs.features import JITTER
from .state import Chain, Factor, Output, Slot

_FEW_FIXED = 15
"""More fixed columns, as a background has, are factored by LAPACK."""
_RIDGE = 1 + 1e-12
"""On the diagonal of ΦWΦᵀ. Without noise, a chain would otherwise mistake rounding errors for a better fit."""


def slot_at(chain: Chain, position: int) -> Slot:
    return chain.slots[chain.order[position]]


def swap(chain: Chain, one: int, other: int) -> None:
    chain.order[one], chain.order[other] = chain.order[other], chain.order[one]


def arguments_of(chain: Chain, program: Program) -> Floats:
    """Give a program the shared numbers. Its other arguments go where this points."""
    copy(chain.n_shared, chain.shared, program.point)
    return program.point[chain.n_shared :]


def read_shared(chain: Chain) -> float:
    """Take up new shared numbers. It returns their log prior."""
    program = chain.describe_shared
    arguments_of(chain, program)
    execute(program)
    chain.variance = program.results[1]
    if not chain.has_stand_in:
        chain.noise.variance = program.results[2]
    for k in range(chain.n_outputs):
        copy(chain.n_own_fixed, program.results[3:], chain.outputs[k].fixed_precisions)
    return program.results[0]


def weigh_rows(chain: Chain) -> None:
    """Under Gaussian noise: W and h, for the noise's present variance."""
    noise, output = chain.noise, chain.outputs[0]
    noise.log_shares = 0.0
    for i in range(chain.n_rows):
        share = noise.variance / (noise.variance + noise.known[i])
        output.precisions[i] = noise.weights[i] * share
        noise.log_shares += noise.weights[i] * log(share)
    multiply(chain.n_rows, output.precisions, noise.targets, output.shifts)
    noise.squares = dot(chain.n_rows, output.shifts, noise.targets)


def retake_products(chain: Chain) -> None:
    """After W, h or the fixed columns have changed."""
    rows = chain.n_rows
    for k in range(chain.n_outputs):
        output = chain.outputs[k]
        output.factored[chain.n_fixed] = NAN
        output.total_precision, output.total_shift = total(rows, output.precisions), total(rows, output.shifts)
        for i in range(chain.n_fixed):
            multiply(rows, output.precisions, output.fixed[i], chain.by_row)
            output.with_precisions[i] = total(rows, chain.by_row)
            output.with_shifts[i] = dot(rows, output.fixed[i], output.shifts) + output.fixed_shifts[i]
            for j in range(i + 1):
                output.products[i][j] = dot(rows, chain.by_row, output.fixed[j])
                output.products[j][i] = output.products[i][j]
            output.products[i][i] *= _RIDGE
    for position in range(chain.n_fixed, chain.count):
        take_products(chain, position)


def describe(chain: Chain, position: int) -> bool:
    """Fill in a slot from its own numbers. False if the prior rules them out."""
    slot, program = slot_at(chain, position), chain.describe_own
    copy(chain.n_own, slot.own, arguments_of(chain, program))
    execute(program)
    slot.log_prior, slot.low, slot.high = program.results[0], program.results[1], program.results[2]
    copy(chain.n_inputs, program.results[3:], slot.reach)
    return slot.log_prior > -1e300


def measure(chain: Chain, position: int) -> None:
    """A described function's column, and its entries of both matrices with those before it."""
    take_overlaps(chain, position)
    take_column(chain, slot_at(chain, position))
    take_products(chain, position)


def take_overlaps(chain: Chain, position: int) -> None:
    slot, program, batch = slot_at(chain, position), chain.overlaps, chain.batch
    pairs, first = arguments_of(chain, program), chain.n_fixed
    while first == chain.n_fixed or first < position:
        # The function itself fills up the batch.
        for b in range(batch):
            other = slot_at(chain, min(first + b, position))
            for j in range(chain.n_own):
                pairs[2 * j * batch + b], pairs[(2 * j + 1) * batch + b] = slot.own[j], other.own[j]
        execute(program)
        for b in range(min(batch, position - first)):
            other = slot_at(chain, first + b)
            slot.overlaps[other.index], other.overlaps[slot.index] = program.results[1 + b], program.results[1 + b]
        first += batch
    slot.height, slot.overlaps[slot.index] = program.results[0], 1 + JITTER


def take_column(chain: Chain, slot: Slot) -> None:
    program, chunk = chain.column, chain.chunk
    slot.start = rows_below(chain.n_rows, chain.inputs[0], slot.low)
    slot.end = rows_below(chain.n_rows, chain.inputs[0], slot.high)
    arguments, first = arguments_of(chain, program), slot.start
    copy(chain.n_own, slot.own, arguments)
    while first < slot.end:
        count = min(chunk, slot.end - first)
        for j in range(chain.n_inputs):
            copy(count, chain.inputs[j][first:], arguments[chain.n_own + j * chunk :])
        execute(program)
        scaled(count, slot.height, program.results, slot.column[first:])
        first += count
    if chain.is_centered:
        slot.mean = dot(slot.end - slot.start, slot.column[slot.start :], chain.averaging[slot.start :])


def take_products(chain: Chain, position: int) -> None:
    slot, weighted = slot_at(chain, position), chain.by_row
    start, count, column = slot.start, slot.end - slot.start, slot.column[slot.start :]
    for k in range(chain.n_outputs):
        output = chain.outputs[k]
        multiply(count, column, output.precisions[start:], weighted[start:])
        output.with_shifts[slot.index] = dot(count, column, output.shifts[start:]) - slot.mean * output.total_shift
        level = 0.0
        if chain.is_centered:
            level = total(count, weighted[start:])
            output.with_precisions[slot.index] = level - slot.mean * output.total_precision
        for j in range(position + 1):
            other, product = slot_at(chain, j), 0.0
            first, last = max(start, other.start), min(slot.end, other.end)
            if j < chain.n_fixed:
                product = dot(count, weighted[start:], output.fixed[j][start:])
            elif first < last:
                product = dot(last - first, weighted[first:], other.column[first:])
            product *= _RIDGE if j == position else 1.0
            product -= slot.mean * output.with_precisions[other.index] + other.mean * level
            output.products[slot.index][other.index], output.products[other.index][slot.index] = product, product


def extend(chain: Chain, position: int) -> float:
    """One more column of each factor. It returns that position's ``gain``."""
    slot, entries, order = slot_at(chain, position), chain.by_position, chain.order
    first, trust = chain.n_fixed, chain.inverse_temperature / chain.noise.variance
    if position >= first:
        for j in range(first, position + 1):
            entries[j] = slot.overlaps[order[j]]
        add_column(chain.prior, first, position, entries)
    for k in range(chain.n_outputs):
        output = chain.outputs[k]
        products, precision = output.products[slot.index], 1 / chain.variance
        for j in range(position + 1):
            entries[j] = trust * products[order[j]] + precision * slot.overlaps[order[j]]
        if position < first:
            entries[position] += output.fixed_precisions[position]
        add_column(output.factor, 0, position, entries)
        left = trust * output.with_shifts[slot.index] - dot(position, entries, output.pull)
        output.pull[position] = left * output.factor.inverses[position]
    return gain(chain, position)


def add_column(factor: Factor, first: int, position: int, entries: Floats) -> None:
    """From the matrix's ``entries``, which become the factor's."""
    left = entries[position]
    for i in range(first, position):
        row, entry = factor.upper[i], entries[i] * factor.inverses[i]
        entries[i], row[position] = entry, entry
        left -= entry * entry
        for j in range(i + 1, position):
            entries[j] -= entry * row[j]
    factor.upper[position][position] = sqrt(left)
    factor.inverses[position] = 1 / sqrt(left)


def gain(chain: Chain, position: int) -> float:
    """What the column at this position adds to the log evidence of those before it, plus its log prior."""
    nats = slot_at(chain, position).log_prior
    for k in range(chain.n_outputs):
        output = chain.outputs[k]
        if position < chain.n_fixed:
            before = sqrt(output.fixed_precisions[position])
        else:
            before = chain.prior.upper[position][position] / sqrt(chain.variance)
        pull = output.pull[position]
        nats += log(before * output.factor.inverses[position]) + 0.5 * pull * pull
    return nats


def score(chain: Chain) -> float:
    """The log evidence, plus the log priors of the functions."""
    noise = chain.noise
    log_score = (
        -0.5
        * chain.inverse_temperature
        * (noise.squares / noise.variance + noise.mass * log(noise.variance) - noise.log_shares)
    )
    for position in range(chain.count):
        log_score += gain(chain, position)
    return log_score


def refactor(chain: Chain) -> None:
    first = chain.n_fixed if chain.n_fixed > _FEW_FIXED else 0
    for k in range(chain.n_outputs if first else 0):
        factor_fixed(chain, chain.outputs[k])
    for position in range(first, chain.count):
        extend(chain, position)


def factor_fixed(chain: Chain, output: Output) -> None:
    """What ``extend`` would do for all fixed columns, by LAPACK, unless that is done already."""
    count, upper, trust = chain.n_fixed, output.factor.upper, chain.inverse_temperature / chain.noise.variance
    is_done = output.factored[count] == trust
    for i in range(count):
        is_done = is_done and output.factored[i] == output.fixed_precisions[i]
    if is_done:
        return
    copy(count, output.fixed_precisions, output.factored)
    output.factored[count] = trust
    for i in range(count):
        scaled(count - i, trust, output.products[i][i:], upper[i][i:])
        upper[i][i] += output.fixed_precisions[i]
    status = chain.by_position
    status[0] = 0.0
    dpotrf(chain.lapack, chain.lapack[1:], upper[0], chain.lapack[2:], status)
    scaled(count, NAN if bits(status[0]) else trust, output.with_shifts, output.pull)
    for i in range(count):
        output.factor.inverses[i] = 1 / upper[i][i]
        output.pull[i] *= output.factor.inverses[i]
        add(count - 1 - i, -output.pull[i], upper[i][i + 1 :], output.pull[i + 1 :])


def carry(chain: Chain, source: int, target: int) -> None:
    """Move one function toward the end of the list. The weights stay as they are."""
    if source == target:
        return
    for position in range(source, target):
        swap(chain, position, position + 1)
    rotate(chain.prior, chain.n_fixed, source, target, chain.count, chain.by_position, chain.by_position)
    for k in range(chain.n_outputs):
        output = chain.outputs[k]
        rotate(output.factor, 0, source, target, chain.count, output.pull, output.white)


def rotate(factor: Factor, first: int, source: int, target: int, count: int, one: Floats, other: Floats) -> None:
    """Move a column, and make the factor triangular again by Givens rotations, which two vectors follow."""
    for i in range(first, target + 1):
        row = factor.upper[i]
        moved = row[source] if i <= source else 0.0
        for j in range(max(source, i - 1), target):
            row[j] = row[j + 1]
        row[target] = moved
    # As reflections, they leave the diagonal positive.
    for i in range(source, target):
        above, below = factor.upper[i], factor.upper[i + 1]
        inverse = 1 / sqrt(above[i] * above[i] + below[i] * below[i])
        c, s = above[i] * inverse, below[i] * inverse
        for j in range(i, count):
            above[j], below[j] = c * above[j] + s * below[j], s * above[j] - c * below[j]
        one[i], one[i + 1] = c * one[i] + s * one[i + 1], s * one[i] - c * one[i + 1]
        other[i], other[i + 1] = c * other[i] + s * other[i + 1], s * other[i] - c * other[i + 1]
        factor.inverses[i] = inverse
    factor.inverses[target] = 1 / factor.upper[target][target]


def solve_weights(output: Output, white: Floats, count: int) -> None:
    """The ``trial`` weights U⁻¹(pull + white)."""
    for i in range(count - 1, -1, -1):
        later = dot(count - 1 - i, output.factor.upper[i][i + 1 :], output.trial[i + 1 :])
        output.trial[i] = (output.pull[i] + white[i] - later) * output.factor.inverses[i]


def whiten(chain: Chain) -> None:
    """After the factors have changed under the same weights, which are then also the ``trial`` ones."""
    for k in range(chain.n_outputs):
        output = chain.outputs[k]
        for i in range(chain.count):
            output.trial[i] = output.weights[chain.order[i]]
        for i in range(chain.count):
            output.white[i] = dot(chain.count - i, output.factor.upper[i][i:], output.trial[i:]) - output.pull[i]


def rows_below(count: int, ascending: Floats, limit: float) -> int:
    low = 0
    while low < count:
        middle = (low + count) >> 1
        if ascending[middle] < limit:
            low = middle + 1
        else:
            count = middle
    return low


def scaled(count: int, factor: float, values: Floats, out: Floats) -> None:
    for i in range(count):
        out[i] = factor * values[i]


@in_any_order
def total(count: int, values: Floats) -> float:
    summed = 0.0
    for i in range(count):
        summed += values[i]
    return summed
