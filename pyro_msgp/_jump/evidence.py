"""The evidence of a list of basis functions, as native code that builds it one function at a time.

Let P be the weights' prior precision and A = P + ΦΦᵀ/s² their posterior one. The log evidence is a constant plus a
term for each row of their Cholesky factors, so changing the last function changes only the last term.

``n`` holds a chain's integers and ``x`` its floats. An entry named for an array says where in them that starts.
Each function lives in a *slot*, and ``ORDER`` lists the slots: the fixed columns, the m functions, the free ones.
"""

from .._native.kernels import run
from .._native.program import POINT
from .._native.sampler import N_COUNTERS, copy
from .._native.scalars import log, sqrt
from .._native.translate import Floats, Ints
from .._rkhs.features import JITTER

# Sizes. The first ``N_COUNTERS`` integers are those of NUTS, whose generator and progress bar serve here too.
N_ROWS, N_INPUTS, N_FIXED, N_SHARED, N_OWN, N_SLOTS, CHUNK, BATCH, RECORD, COUNT = range(
    N_COUNTERS, N_COUNTERS + 10
)
# Arrays of integers. ``ENDS`` has the rows between which each slot's column is not zero.
ORDER, ENDS = range(COUNT + 1, COUNT + 3)
# The compiled methods of the ``Space``: where the code starts, and in the next entry the workspace.
SHARED_CODE, OWN_CODE, COLUMN_CODE, OVERLAPS_CODE = range(ENDS + 1, ENDS + 9, 2)
# Arrays of floats with an entry for each row, or a row of such entries.
INPUTS, TARGETS, WEIGHTS, KNOWN, FIXED, ROOTS, SCALED, COLUMNS = range(OVERLAPS_CODE + 2, OVERLAPS_CODE + 10)
# The shared numbers; by slot, a record and two matrices; by position, the factors, L⁻¹Φy/s² and the score so far.
SHARED, RECORDS, GRAM, PRODUCTS, PRIOR_TRIL, TRIL, PULL, SCORES = range(COLUMNS + 1, COLUMNS + 9)
# Also by position: the whitened weights, and room for trial ones and for the weights that those give.
WHITE, TRIAL, DRAWN, N_USED = range(SCORES + 1, SCORES + 5)

HEAT, NOISE, VARIANCE, SQUARES, LOG_ROOTS, MASS, N_NUMBERS = range(7)
# A record starts with these. Each input's reach follows, and then the function's own numbers.
WEIGHT, HEIGHT, WITH_TARGETS, LOG_PRIOR, LOW, HIGH, REACH = range(7)

_RIDGE = 1 + 1e-12
"""On the diagonal of ΦΦᵀ. Without noise, a chain would otherwise mistake rounding errors for a better fit."""


def record_at(n: Ints, x: Floats, position: int) -> Floats:
    return x[n[RECORDS] + n[n[ORDER] + position] * n[RECORD] :]


def own_numbers(n: Ints, record: Floats) -> Floats:
    return record[REACH + n[N_INPUTS] :]


def inputs_of(n: Ints, x: Floats, program: int) -> Floats:
    """Give a program the shared numbers. Its other inputs go where this points, and its results follow."""
    point = x[n[program + 1] + POINT :]
    copy(n[N_SHARED], x[n[SHARED] :], point)
    return point[n[N_SHARED] :]


def inputs_with(n: Ints, x: Floats, program: int, record: Floats) -> Floats:
    """The same, with a function's own numbers too."""
    point = inputs_of(n, x, program)
    copy(n[N_OWN], own_numbers(n, record), point)
    return point[n[N_OWN] :]


def execute(n: Ints, x: Floats, program: int) -> None:
    run(n[n[program] :], x[n[program + 1] :])


def read_shared(n: Ints, x: Floats) -> float:
    """Take up new shared numbers. It returns their log prior."""
    found = inputs_of(n, x, SHARED_CODE)
    execute(n, x, SHARED_CODE)
    x[NOISE], x[VARIANCE] = found[1], found[2]
    for k in range(n[N_FIXED]):
        x[n[GRAM] + k * n[N_SLOTS] + k] = found[3 + k] * x[VARIANCE]
    return found[0]


def weigh_rows(n: Ints, x: Floats) -> None:
    """Scale the targets and the fixed columns so that every row has the same noise."""
    roots, scaled = x[n[ROOTS] :], x[n[SCALED] :]
    x[LOG_ROOTS] = 0.0
    for i in range(n[N_ROWS]):
        share = x[NOISE] / (x[NOISE] + x[n[KNOWN] + i])
        roots[i] = sqrt(x[n[WEIGHTS] + i] * share)
        scaled[i] = roots[i] * x[n[TARGETS] + i]
        x[LOG_ROOTS] += 0.5 * x[n[WEIGHTS] + i] * log(share)
    x[SQUARES] = dot(n[N_ROWS], scaled, scaled)
    for k in range(n[N_FIXED]):
        n[n[ENDS] + 2 * k + 1], x[n[RECORDS] + k * n[RECORD] + HEIGHT] = n[N_ROWS], 1.0
        multiply(n[N_ROWS], 1.0, roots, x[n[FIXED] + k * n[N_ROWS] :], x[n[COLUMNS] + k * n[N_ROWS] :])
        take_products(n, x, k)


def describe(n: Ints, x: Floats, position: int) -> bool:
    """Fill in a record from its own numbers. False if the prior rules them out."""
    record = record_at(n, x, position)
    found = inputs_with(n, x, OWN_CODE, record)
    execute(n, x, OWN_CODE)
    copy(REACH - LOG_PRIOR + n[N_INPUTS], found, record[LOG_PRIOR:])
    return record[LOG_PRIOR] > -1e300


def measure(n: Ints, x: Floats, position: int) -> None:
    """A described function's column, and its entries of both matrices with those before it."""
    take_overlaps(n, x, position)
    record, slot, rows = record_at(n, x, position), n[n[ORDER] + position], n[N_ROWS]
    start, end = rows_below(rows, x[n[INPUTS] :], record[LOW]), rows_below(rows, x[n[INPUTS] :], record[HIGH])
    n[n[ENDS] + 2 * slot], n[n[ENDS] + 2 * slot + 1] = start, end
    chunk = inputs_with(n, x, COLUMN_CODE, record)
    while start < end:
        count = end - start if end - start < n[CHUNK] else n[CHUNK]
        for j in range(n[N_INPUTS]):
            copy(count, x[n[INPUTS] + j * rows + start :], chunk[j * n[CHUNK] :])
        execute(n, x, COLUMN_CODE)
        values, column = chunk[n[N_INPUTS] * n[CHUNK] :], x[n[COLUMNS] + slot * rows + start :]
        multiply(count, record[HEIGHT], x[n[ROOTS] + start :], values, column)
        start += count
    take_products(n, x, position)


def take_overlaps(n: Ints, x: Floats, position: int) -> None:
    order, gram, size, batch = n[n[ORDER] :], x[n[GRAM] :], n[N_SLOTS], n[BATCH]
    record, slot, start = record_at(n, x, position), order[position], n[N_FIXED]
    own, pairs = own_numbers(n, record), inputs_of(n, x, OVERLAPS_CODE)
    found = pairs[2 * n[N_OWN] * batch :]
    while start == n[N_FIXED] or start < position:
        # The function itself fills up the batch.
        for b in range(batch):
            other = own_numbers(n, record_at(n, x, start + b if start + b < position else position))
            for j in range(n[N_OWN]):
                pairs[2 * j * batch + b], pairs[(2 * j + 1) * batch + b] = own[j], other[j]
        execute(n, x, OVERLAPS_CODE)
        for b in range(batch if start + batch < position else position - start):
            gram[slot * size + order[start + b]] = found[1 + b]
            gram[order[start + b] * size + slot] = found[1 + b]
        start += batch
    record[HEIGHT], gram[slot * size + slot] = found[0], 1 + JITTER


def take_products(n: Ints, x: Floats, position: int) -> None:
    order, ends, products, rows = n[n[ORDER] :], n[n[ENDS] :], x[n[PRODUCTS] :], n[N_ROWS]
    slot = order[position]
    column, start, end = x[n[COLUMNS] + slot * rows :], ends[2 * slot], ends[2 * slot + 1]
    for j in range(position + 1):
        other = order[j]
        first = start if start > ends[2 * other] else ends[2 * other]
        last = end if end < ends[2 * other + 1] else ends[2 * other + 1]
        total = 0.0
        if first < last:
            total = dot(last - first, column[first:], x[n[COLUMNS] + other * rows + first :])
        products[slot * n[N_SLOTS] + other] = total
        products[other * n[N_SLOTS] + slot] = total * (_RIDGE if j == position else 1.0)
    record_at(n, x, position)[WITH_TARGETS] = dot(end - start, column[start:], x[n[SCALED] + start :])


def extend(n: Ints, x: Floats, position: int) -> float:
    """One more row of each factor, whose diagonal is held inverted. It returns the score up to here."""
    order, size, record = n[n[ORDER] :], n[N_SLOTS], record_at(n, x, position)
    gram, products = x[n[GRAM] + order[position] * size :], x[n[PRODUCTS] + order[position] * size :]
    prior, tril, pull = x[n[PRIOR_TRIL] + position * size :], x[n[TRIL] + position * size :], x[n[PULL] :]
    precision, trust = 1 / x[VARIANCE], x[HEAT] / x[NOISE]
    for j in range(position + 1):
        prior_above, above = x[n[PRIOR_TRIL] + j * size :], x[n[TRIL] + j * size :]
        prior_sum, total = 0.0, 0.0
        for k in range(j):
            prior_sum += prior[k] * prior_above[k]
            total += tril[k] * above[k]
        entry = precision * gram[order[j]]
        prior[j], tril[j] = entry - prior_sum, entry + trust * products[order[j]] - total
        if j < position:
            prior[j], tril[j] = prior[j] * prior_above[j], tril[j] * above[j]
    prior[position], tril[position] = 1 / sqrt(prior[position]), 1 / sqrt(tril[position])
    pull[position] = (trust * record[WITH_TARGETS] - dot(position, tril, pull)) * tril[position]
    gain = log(tril[position] / prior[position]) + 0.5 * pull[position] * pull[position] + record[LOG_PRIOR]
    x[n[SCORES] + position + 1] = x[n[SCORES] + position] + gain
    return x[n[SCORES] + position + 1]


def factor_from(n: Ints, x: Floats, position: int) -> float:
    """All rows from this one on. It returns the log evidence, plus the log priors of the functions."""
    for k in range(n[COUNT] - position):
        extend(n, x, position + k)
    misfit = 0.5 * (x[SQUARES] / x[NOISE] + x[MASS] * log(x[NOISE])) - x[LOG_ROOTS]
    return x[n[SCORES] + n[COUNT]] - x[HEAT] * misfit


def take_weights(n: Ints, x: Floats, white: Floats, count: int, positive: bool) -> bool:
    """Keep the weights L⁻ᵀ(pull + white), unless they must be ``positive`` and a function's is not."""
    drawn = x[n[DRAWN] :]
    for i in range(count):
        drawn[i] = x[n[PULL] + i] + white[i]
    for k in range(count):
        i = count - 1 - k
        row = x[n[TRIL] + i * n[N_SLOTS] :]
        drawn[i] *= row[i]
        if positive and i >= n[N_FIXED] and not drawn[i] > 0:
            return False
        weight = drawn[i]
        for j in range(i):
            drawn[j] -= weight * row[j]
    for i in range(count):
        record_at(n, x, i)[WEIGHT] = drawn[i]
    return True


def whiten(n: Ints, x: Floats) -> None:
    """The inverse of ``take_weights``, after the factor has changed under the same weights."""
    white = x[n[WHITE] :]
    for i in range(n[COUNT]):
        row, weight = x[n[TRIL] + i * n[N_SLOTS] :], record_at(n, x, i)[WEIGHT]
        white[i] = weight / row[i] - x[n[PULL] + i]
        for j in range(i):
            white[j] += weight * row[j]


def rows_below(count: int, ascending: Floats, limit: float) -> int:
    low = 0
    while low < count:
        middle = (low + count) >> 1
        if ascending[middle] < limit:
            low = middle + 1
        else:
            count = middle
    return low


def multiply(count: int, factor: float, a: Floats, b: Floats, out: Floats) -> None:
    for i in range(count):
        out[i] = factor * a[i] * b[i]


def dot(count: int, a: Floats, b: Floats) -> float:
    """In four parts, since one running sum would wait for itself."""
    part = (count >> 4) << 2
    t0, t1, t2, t3 = 0.0, 0.0, 0.0, 0.0
    for i in range(part):
        t0 += a[i] * b[i]
        t1 += a[i + part] * b[i + part]
        t2 += a[i + 2 * part] * b[i + 2 * part]
        t3 += a[i + 3 * part] * b[i + 3 * part]
    for i in range(count - 4 * part):
        t0 += a[4 * part + i] * b[4 * part + i]
    return t0 + t1 + t2 + t3
