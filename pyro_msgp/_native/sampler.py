"""The transitions of the No-U-Turn sampler, with multinomial draws and dual averaging.

They run as native code on a compiled program, and as Python on a model in torch. The momentum p is standard
normal, and moves the point by S·p, where SSᵀ is the metric's covariance.

The trajectories may follow a cheap stand-in for the density. A transition is reversible under that, so one
Metropolis step by the ratio of the two densities makes it exact. Liu (2001) calls this a surrogate transition.
"""

import numpy as np

from .kernels import dgemv
from .marks import in_python
from .program import Program, execute
from .records import Floats, Ints, Matrix, Record
from .scalars import INF, exp, log, logaddexp, sqrt
from .vectors import Progress, Random, add, copy, dot, gather, multiply, normal, scatter, uniform

STATISTICS = {
    "diverging": bool,
    "energy": float,
    "lp": float,
    "step_size": float,
    "tree_depth": int,
    "n_steps": int,
    "acceptance_rate": float,
    "reached_max_treedepth": bool,
}
"""A row of draws starts with these. The point follows."""
DIVERGING, ENERGY, LP, STEP_SIZE, TREE_DEPTH, N_STEPS, ACCEPTANCE, CUT_SHORT, N_STATISTICS = range(9)
_MAX_ERROR = 1000.0


class State(Record):
    point: Floats
    slope: Floats
    """Sᵀ·gradient"""
    momentum: Floats
    log_density: float
    energy: float

    def __init__(self, size: int) -> None:
        super().__init__(point=np.zeros(size), slope=np.zeros(size), momentum=np.zeros(size))


class Tree(Record):
    """A stretch of a trajectory."""

    proposal: State
    log_weight: float
    total: Floats
    """The sum of its momenta. Those at its two ends follow."""
    first: Floats
    last: Floats

    def __init__(self, size: int) -> None:
        super().__init__(proposal=State(size), total=np.zeros(size), first=np.zeros(size), last=np.zeros(size))


class Tuning(Record):
    """Dual averaging of the log step size."""

    target: float
    count: int
    center: float
    shortfall: float
    average: float


class Metric(Record):
    size: int
    is_dense: bool
    scale: Floats
    """S, row after row, or its diagonal."""
    operands: Ints
    """For BLAS, which takes all by reference, and sees the transpose: "T", "N", the size, and 1."""
    factors: Floats
    """Likewise: 1 and 0."""

    def __init__(self, scale: np.ndarray) -> None:
        operands, factors = np.array([*b"TN", len(scale), 1], np.int64), np.array([1.0, 0.0])
        super().__init__(
            size=len(scale), is_dense=scale.ndim == 2, scale=scale.ravel(), operands=operands, factors=factors
        )


class Sampler(Record):
    program: Program
    exact: Program
    has_stand_in: bool
    """Whether ``program`` only stands in for that."""
    excess: float
    """Of the exact log density over the stand-in's, at the chain's state."""
    places: Ints
    """Of the numbers that it moves, in the program's point. The others stay as they are."""
    size: int
    metric: Metric
    random: Random
    progress: Progress
    rows: Matrix
    until: int
    max_depth: int
    step_size: float
    adapts: bool
    tuning: Tuning
    ahead: State
    """The chain's state, and then one end of the trajectory from it."""
    behind: State
    origin: State
    """Where the trajectory began."""
    trees: list[Tree]
    """The trajectory so far, and one for each level of the part being grown."""
    scratch: Floats
    failed_at: Floats
    """The last point at which the program gave no finite value, if it ``has_failed``."""
    has_failed: bool
    # Of the present trajectory:
    step: float
    first_energy: float
    n_steps: int
    accepted: float
    diverged: bool


def advance(sampler: Sampler) -> None:
    """Go on from the point of ``ahead``, until so many rows are done or it is stopped."""
    state, tree, progress = sampler.ahead, sampler.trees[0], sampler.progress
    evaluate(sampler, state)
    sampler.excess = excess_at(sampler, state)
    while progress.done < sampler.until:
        begin_trajectory(sampler)
        depth, going = 0, True
        while going and depth < sampler.max_depth:
            if uniform(sampler.random) < 0.5:
                turn_around(sampler)
            end = sampler.ahead if sampler.step > 0 else sampler.behind
            going = grow(sampler, end, depth) and join(sampler, 0, True)
            depth += 1
        if progress.stop:
            return
        copy_state(sampler.size, tree.proposal, state)
        if sampler.has_stand_in:
            accept_or_return(sampler, state)
        row, acceptance = sampler.rows[progress.done], sampler.accepted / sampler.n_steps
        row[DIVERGING], row[ENERGY] = sampler.diverged, state.energy - sampler.excess
        row[LP] = state.log_density + sampler.excess
        row[STEP_SIZE], row[TREE_DEPTH], row[N_STEPS] = sampler.step_size, depth, sampler.n_steps
        row[ACCEPTANCE], row[CUT_SHORT] = acceptance, going
        copy(sampler.size, state.point, row[N_STATISTICS:])
        if sampler.adapts:
            sampler.step_size = tuned(sampler.tuning, acceptance)
        progress.done += 1


def accept_or_return(sampler: Sampler, state: State) -> None:
    excess = excess_at(sampler, state)
    if log(uniform(sampler.random)) < excess - sampler.excess:
        sampler.excess = excess
    else:
        copy_state(sampler.size, sampler.origin, state)


def excess_at(sampler: Sampler, state: State) -> float:
    if not sampler.has_stand_in:
        return 0.0
    scatter(sampler.size, state.point, sampler.places, sampler.exact.point)
    execute(sampler.exact)
    return sampler.exact.results[0] - state.log_density


def begin_trajectory(sampler: Sampler) -> None:
    state, d = sampler.ahead, sampler.size
    for i in range(d):
        state.momentum[i] = normal(sampler.random)
    state.energy = 0.5 * dot(d, state.momentum, state.momentum) - state.log_density
    copy_state(d, state, sampler.origin)
    copy_state(d, state, sampler.behind)
    copy(d, state.momentum, sampler.behind.momentum)
    plant(d, state, sampler.trees[0], 0.0)
    sampler.step, sampler.first_energy = sampler.step_size, state.energy
    sampler.n_steps, sampler.accepted, sampler.diverged = 0, 0.0, False


def turn_around(sampler: Sampler) -> None:
    tree = sampler.trees[0]
    sampler.step = -sampler.step
    copy(sampler.size, tree.first, sampler.scratch)
    copy(sampler.size, tree.last, tree.first)
    copy(sampler.size, sampler.scratch, tree.last)


def grow(sampler: Sampler, end: State, depth: int) -> bool:
    """Take 2 to the power ``depth`` steps from ``end``, as ``trees[1]``. False if they turn back or diverge."""
    level = 0
    for count in range(1, 2**depth + 1):
        level += 1
        if not step_into(sampler, end, sampler.trees[level]):
            return False
        # Two trees of one size join, as the digits of a binary number carry.
        digits = count
        while digits % 2 == 0:
            level, digits = level - 1, digits // 2
            if not join(sampler, level, False):
                return False
    return True


def step_into(sampler: Sampler, end: State, tree: Tree) -> bool:
    """Make a tree of one step from ``end``. False if that diverges, or the chain is stopped."""
    leapfrog(sampler, end)
    error = end.energy - sampler.first_energy
    sampler.n_steps += 1
    if not (error <= _MAX_ERROR and error > -INF):
        sampler.diverged = True
        if not abs(end.log_density) < INF:
            sampler.has_failed = True
            copy(sampler.size, end.point, sampler.failed_at)
        return False
    sampler.accepted += exp(min(-error, 0.0))
    plant(sampler.size, end, tree, -error)
    return not sampler.progress.stop


def plant(d: int, state: State, tree: Tree, log_weight: float) -> None:
    copy_state(d, state, tree.proposal)
    tree.log_weight = log_weight
    copy(d, state.momentum, tree.total)
    copy(d, state.momentum, tree.first)
    copy(d, state.momentum, tree.last)


def join(sampler: Sampler, level: int, favor_far: bool) -> bool:
    """Add the next tree to this one. False if they turn back, as a whole or across the seam."""
    d, near, far = sampler.size, sampler.trees[level], sampler.trees[level + 1]
    log_weight = logaddexp(near.log_weight, far.log_weight)
    if uniform(sampler.random) < exp(far.log_weight - (near.log_weight if favor_far else log_weight)):
        copy_state(d, far.proposal, near.proposal)
    near.log_weight = log_weight
    going = (
        onward(d, near.total, far.total, near.first, far.last)
        and onward(d, near.total, far.first, near.first, far.first)
        and onward(d, near.last, far.total, near.last, far.last)
    )
    add(d, 1.0, far.total, near.total)
    copy(d, far.last, near.last)
    return going


def onward(d: int, a: Floats, b: Floats, first: Floats, last: Floats) -> bool:
    """Whether both ends still move along a + b."""
    return dot(d, a, first) + dot(d, b, first) > 0 and dot(d, a, last) + dot(d, b, last) > 0


def leapfrog(sampler: Sampler, state: State) -> None:
    d, step = sampler.size, sampler.step
    add(d, 0.5 * step, state.slope, state.momentum)
    scale(sampler.metric, False, state.momentum, sampler.scratch)
    add(d, step, sampler.scratch, state.point)
    evaluate(sampler, state)
    add(d, 0.5 * step, state.slope, state.momentum)
    state.energy = 0.5 * dot(d, state.momentum, state.momentum) - state.log_density


def evaluate(sampler: Sampler, state: State) -> None:
    program = sampler.program
    scatter(sampler.size, state.point, sampler.places, program.point)
    execute(program)
    state.log_density = program.results[0]
    gather(sampler.size, program.results[1:], sampler.places, sampler.scratch)
    scale(sampler.metric, True, sampler.scratch, state.slope)


def copy_state(d: int, source: State, target: State) -> None:
    """Without the momentum."""
    copy(d, source.point, target.point)
    copy(d, source.slope, target.slope)
    target.log_density, target.energy = source.log_density, source.energy


def tuned(tuning: Tuning, acceptance: float) -> float:
    """The next step size, with the constants of Hoffman and Gelman (2014)."""
    tuning.count += 1
    tuning.shortfall += (tuning.target - acceptance - tuning.shortfall) / (tuning.count + 10)
    log_step = tuning.center - sqrt(tuning.count) / 0.05 * tuning.shortfall
    tuning.average += exp(-0.75 * log(tuning.count)) * (log_step - tuning.average)
    return exp(log_step)


def scale(metric: Metric, transposed: bool, vector: Floats, out: Floats) -> None:
    if metric.is_dense:
        scale_densely(metric, transposed, vector, out)
    else:
        multiply(metric.size, metric.scale, vector, out)


def _scale_by_numpy(metric: Metric, transposed: bool, vector: np.ndarray, out: np.ndarray) -> None:
    matrix = metric.scale.reshape(metric.size, -1)
    np.matmul(matrix.T if transposed else matrix, vector, out)


@in_python(_scale_by_numpy)
def scale_densely(metric: Metric, transposed: bool, vector: Floats, out: Floats) -> None:
    letter, size, unit = metric.operands[int(transposed) :], metric.operands[2:], metric.operands[3:]
    dgemv(letter, size, size, metric.factors, metric.scale, size, vector, unit, metric.factors[1:], out, unit)
