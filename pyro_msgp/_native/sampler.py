"""The transitions of the No-U-Turn sampler, with multinomial draws and dual averaging, as native code.

The momentum p is standard normal, and moves the point by S·p, where SSᵀ is the metric's covariance. ``n`` holds a
chain's integers and ``x`` its floats, at the positions named below; vectors of d numbers follow them:

    state   the point, Sᵀ·gradient, the log density, the energy, and p
    tree    its proposal (a state without p), its log weight, the sum of its p, and p at its first and last end
"""

from .kernels import DGEMV, run
from .program import POINT
from .scalars import INF, PI, cos, exp, log, logaddexp, smaller, sqrt
from .translate import Floats, Ints, call

SIZE, DENSE, MAX_DEPTH, ADAPT, DONE, UNTIL, STOP, RANDOM, STEPS, DIVERGED, UNIT, PLAIN, TRANSPOSED = range(13)
N_COUNTERS = 16
STEP_SIZE, TARGET, COUNT, CENTER, SHORTFALL, AVERAGE, STEP, FIRST_ENERGY, ACCEPTED, VECTORS = range(10)
STATISTICS = {
    "diverging": bool,
    "energy": float,
    "lp": float,
    "step_size": float,
    "tree_depth": int,
    "n_steps": int,
    "acceptance_rate": float,
}
"""A row of draws starts with these. The point follows."""
N_STATISTICS = len(STATISTICS)
_MAX_ERROR = 1000.0


def floats_needed(d: int, max_depth: int) -> int:
    """For the two ends of the trajectory, and a tree for each level."""
    return VECTORS + 2 * (3 * d + 2) + (max_depth + 2) * (5 * d + 3)


def advance(n: Ints, x: Floats, scale: Floats, rows: Floats, code: Ints, w: Floats) -> None:
    """Go on from the point at ``VECTORS`` until ``UNTIL`` rows are done, or ``STOP`` is set."""
    d = n[SIZE]
    one, other, tree = x[VECTORS:], x[VECTORS + 3 * d + 2 :], x[VECTORS + 6 * d + 4 :]
    evaluate(n, one, scale, code, w)
    while n[DONE] < n[UNTIL]:
        energy = -one[2 * d]
        for i in range(d):
            p = normal(n)
            one[2 * d + 2 + i] = p
            energy += 0.5 * p * p
        one[2 * d + 1] = energy
        copy(3 * d + 2, one, other)
        plant(d, one, tree, 0.0)
        x[FIRST_ENERGY], x[ACCEPTED], x[STEP], n[STEPS], n[DIVERGED] = energy, 0.0, x[STEP_SIZE], 0, 0
        depth, going = 0, True
        while going and depth < n[MAX_DEPTH]:
            if uniform(n) < 0.5:
                x[STEP] = -x[STEP]
                for i in range(d):
                    tree[3 * d + 3 + i], tree[4 * d + 3 + i] = tree[4 * d + 3 + i], tree[3 * d + 3 + i]
            going = grow(n, x, one if x[STEP] > 0 else other, tree[5 * d + 3 :], depth, scale, code, w)
            if going:
                going = join(n, tree, True)
            depth += 1
        if n[STOP]:
            return
        copy(2 * d + 2, tree, one)
        row, acceptance = rows[n[DONE] * (N_STATISTICS + d) :], x[ACCEPTED] / n[STEPS]
        row[0], row[1], row[2], row[3] = n[DIVERGED], one[2 * d + 1], one[2 * d], x[STEP_SIZE]
        row[4], row[5], row[6] = depth, n[STEPS], acceptance
        copy(d, one, row[N_STATISTICS:])
        if n[ADAPT]:
            tune(x, acceptance)
        n[DONE] += 1


def grow(n: Ints, x: Floats, end: Floats, tree: Floats, depth: int, scale: Floats, code: Ints, w: Floats) -> bool:
    """Take 2 to the power ``depth`` steps from ``end``, as a new ``tree``. False if they turn back or diverge."""
    d = n[SIZE]
    if depth == 0:
        leapfrog(n, end, x[STEP], scale, code, w)
        error = end[2 * d + 1] - x[FIRST_ENERGY]
        n[STEPS] += 1
        if not (error <= _MAX_ERROR and error > -INF):
            n[DIVERGED] = 1
            return False
        x[ACCEPTED] += exp(smaller(-error, 0))
        plant(d, end, tree, -error)
        return not n[STOP]
    if not grow(n, x, end, tree, depth - 1, scale, code, w):
        return False
    if not grow(n, x, end, tree[5 * d + 3 :], depth - 1, scale, code, w):
        return False
    return join(n, tree, False)


def plant(d: int, state: Floats, tree: Floats, log_weight: float) -> None:
    copy(2 * d + 2, state, tree)
    tree[2 * d + 2] = log_weight
    for k in range(3):
        copy(d, state[2 * d + 2 :], tree[(2 + k) * d + 3 :])


def join(n: Ints, near: Floats, favor_far: bool) -> bool:
    """Add the next tree to this one. False if they turn back, as a whole or across the seam."""
    d = n[SIZE]
    far = near[5 * d + 3 :]
    total = logaddexp(near[2 * d + 2], far[2 * d + 2])
    if uniform(n) < exp(far[2 * d + 2] - (near[2 * d + 2] if favor_far else total)):
        copy(2 * d + 2, far, near)
    near[2 * d + 2] = total
    a, b = near[2 * d + 3 :], far[2 * d + 3 :]
    going = (
        onward(d, a, b, a[d:], b[2 * d :])
        and onward(d, a, b[d:], a[d:], b[d:])
        and onward(d, a[2 * d :], b, a[2 * d :], b[2 * d :])
    )
    for i in range(d):
        a[i] += b[i]
    copy(d, b[2 * d :], a[2 * d :])
    return going


def onward(d: int, a: Floats, b: Floats, first: Floats, last: Floats) -> bool:
    """Whether both ends still move along a + b."""
    one, other = 0.0, 0.0
    for i in range(d):
        one += (a[i] + b[i]) * first[i]
        other += (a[i] + b[i]) * last[i]
    return one > 0 and other > 0


def leapfrog(n: Ints, state: Floats, step: float, scale: Floats, code: Ints, w: Floats) -> None:
    d = n[SIZE]
    slope, p = state[d:], state[2 * d + 2 :]
    for i in range(d):
        p[i] += 0.5 * step * slope[i]
    multiply(n, scale, n[PLAIN:], p, slope, w)
    for i in range(d):
        state[i] += step * slope[i]
    evaluate(n, state, scale, code, w)
    energy = -state[2 * d]
    for i in range(d):
        p[i] += 0.5 * step * slope[i]
        energy += 0.5 * p[i] * p[i]
    state[2 * d + 1] = energy


def evaluate(n: Ints, state: Floats, scale: Floats, code: Ints, w: Floats) -> None:
    d = n[SIZE]
    copy(d, state, w[POINT:])
    run(code, w)
    state[2 * d] = w[POINT + d]
    multiply(n, scale, n[TRANSPOSED:], w[POINT + d + 1 :], state[d:], w)


def multiply(n: Ints, scale: Floats, letter: Ints, vector: Floats, out: Floats, w: Floats) -> None:
    if n[DENSE]:
        call(DGEMV, letter, n[SIZE:], n[SIZE:], w[1:], scale, n[SIZE:], vector, n[UNIT:], w, out, n[UNIT:])
    else:
        for i in range(n[SIZE]):
            out[i] = scale[i] * vector[i]


def tune(x: Floats, acceptance: float) -> None:
    """Dual averaging of the log step size, with the constants of Hoffman and Gelman (2014)."""
    x[COUNT] += 1
    x[SHORTFALL] += (x[TARGET] - acceptance - x[SHORTFALL]) / (x[COUNT] + 10)
    log_step = x[CENTER] - sqrt(x[COUNT]) / 0.05 * x[SHORTFALL]
    x[AVERAGE] += exp(-0.75 * log(x[COUNT])) * (log_step - x[AVERAGE])
    x[STEP_SIZE] = exp(log_step)


def normal(n: Ints) -> float:
    return sqrt(-2 * log(uniform(n))) * cos(2 * PI * uniform(n))


def uniform(n: Ints) -> float:
    """SplitMix64, strictly between 0 and 1."""
    n[RANDOM] += 0x9E3779B97F4A7C15
    z = n[RANDOM]
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return (((z ^ z >> 31) >> 12) + 0.5) / 4503599627370496


def copy(count: int, source: Floats, target: Floats) -> None:
    for i in range(count):
        target[i] = source[i]
