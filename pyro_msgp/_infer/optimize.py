"""The one loop that minimizes: candidate starts, the stopping rule, and an optimizer that can be swapped."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyro
import torch
from scipy import optimize
from threadpoolctl import ThreadpoolController
from torch import Tensor

from .._core.parameter import Values
from .._density.density import Differentiated, LogDensity, Optimizer
from .._density.engine import PATIENCE, Adaptive
from .progress import Monitor

NOT_FINITE = (
    "The model's log density or its gradient is not finite at the starting values. Check the data for values that "
    "the likelihood rules out, and the priors for values far from the data's scale. An observation that is masked "
    "may be NaN, but a NaN among the inputs of its row spoils the gradient: replace it, say by torch.nan_to_num."
)


_POOLS = ThreadpoolController()

Report = Callable[[float, Tensor], bool]
"""Is told the best loss and its point after each iteration, and returns True to end the descent."""


def one_blas_thread() -> AbstractContextManager:
    """SciPy's idle BLAS threads spin, and would take the cores from torch or from other chains."""
    return _POOLS.limit(limits=1, user_api="blas")


def lbfgs(loss: Differentiated, start: Tensor, step: Callable[[], bool]) -> None:
    def evaluate(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = loss(torch.from_numpy(x.copy()).to(start))
        return value, gradient.cpu().numpy()

    def after_step(intermediate_result: object) -> None:
        if step():
            raise StopIteration

    options = {"maxiter": math.inf, "maxfun": math.inf, "maxcor": 30, "ftol": 0, "gtol": 0}
    with one_blas_thread():
        optimize.minimize(
            evaluate, start.cpu().numpy(), jac=True, method="L-BFGS-B", callback=after_step, options=options
        )


class Descent(NamedTuple):
    point: Tensor
    """The best one seen."""
    losses: list[float]
    """At the start and after each iteration."""
    converged: bool


@dataclass(frozen=True)
class Loop:
    """Converged means that ``window`` iterations gain under ``tol``, or that none can gain."""

    objective: Differentiated
    """It is maximized. The loss is its negative."""
    tol: float
    window: int
    report: Report
    optimizer: Optimizer = lbfgs
    restarts: bool = False
    """Whether an optimizer that gives up starts afresh for as long as that gains. Its history may be stale."""

    def run(self, start: Tensor, max_iter: int) -> Descent:
        """The descent from ``start``. If that is impossible, its loss is infinite."""
        value, gradient = self.objective(start)
        if math.isnan(value):
            return Descent(start, [math.inf], False)
        best, losses, stopped = _Visit(-value, start, -gradient), [-value], False

        def loss(z: Tensor) -> tuple[float, Tensor]:
            nonlocal best
            if torch.equal(z, best.point):
                return best.loss, best.gradient.clone()
            value, gradient = self.objective(z)
            if math.isnan(value):
                # NaN or inf would end a line search as if it had succeeded; a higher value makes it back off.
                return losses[-1] + 1 + 0.01 * abs(losses[-1]), gradient
            if -value < best.loss:
                best = _Visit(-value, z.detach().clone(), -gradient)
            return -value, -gradient

        def stalled() -> bool:
            return len(losses) > self.window and losses[-self.window - 1] - losses[-1] < self.tol

        def may_go_on() -> bool:
            return not stopped and len(losses) <= max_iter

        def step() -> bool:
            nonlocal stopped
            losses.append(best.loss)
            stopped = self.report(best.loss, best.point)
            return stalled() or not may_go_on()

        converged = not len(start)
        while not converged and may_go_on():
            before, n_losses = best.loss, len(losses)
            self.optimizer(loss, best.point.clone(), step)
            if self.restarts and len(losses) == n_losses:
                losses.append(best.loss)
            gains_more = self.restarts and before - best.loss > self.tol
            converged = stalled() or (may_go_on() and not gains_more)
        return Descent(best.point, losses, converged)


class _Visit(NamedTuple):
    loss: float
    point: Tensor
    gradient: Tensor


@dataclass(frozen=True)
class Maximizer:
    """Runs the ``Loop`` on a model's density, which it compiles, from the best of several starts."""

    density: LogDensity
    max_iter: int
    tol: float
    monitor: Monitor = field(default_factory=Monitor)
    describe: Callable[[LogDensity, Tensor], Values] = LogDensity.values
    """What a callback is shown."""
    optimizer: Optimizer = lbfgs
    patience: float = PATIENCE
    """The evaluations after which the density is compiled."""
    window: int = 20
    """Progress is judged over this many iterations."""
    trial_length: int = 100
    """Each of several starts runs this long before the best goes on alone."""

    @cached_property
    def evaluate(self) -> Adaptive:
        return Adaptive(self.density, self.patience)

    def is_possible(self, z: Tensor) -> bool:
        return not math.isnan(self.density.value_and_gradient(z)[0])

    def trial(self, starts: Sequence[Tensor]) -> Descent:
        """The best of a short descent from each start."""
        trials: list[Descent] = []
        for start in starts:
            if not (trials and self.monitor.stopped):
                trials.append(self._descend(start, min(self.trial_length, 1 + self.max_iter // 8)))
        return min(trials, key=lambda trial: trial.losses[-1])

    def finish(self, trial: Descent) -> Descent:
        earlier = trial.losses[:-1]
        if (
            math.isfinite(trial.losses[-1])
            and not (trial.converged or self.monitor.stopped)
            and len(earlier) < self.max_iter
        ):
            rest = self._descend(trial.point, self.max_iter - len(earlier))
            trial = rest._replace(losses=earlier + rest.losses)
        return _possible(trial)

    def run(self, starts: Sequence[Tensor]) -> Descent:
        return (
            self.finish(self.trial(starts))
            if len(starts) > 1
            else _possible(self._descend(starts[0], self.max_iter))
        )

    def _descend(self, start: Tensor, max_iter: int) -> Descent:
        def report(loss: float, z: Tensor) -> bool:
            return self.monitor.step(loss, partial(self.describe, self.density, z))

        loop = Loop(self.evaluate, self.tol, self.window, report, self.optimizer, restarts=True)
        # A line search may overflow a parameter; that must give NaN, not an exception.
        with pyro.validation_enabled(False):
            descent = loop.run(start, 0 if self.monitor.stopped else max_iter)
        if math.isinf(descent.losses[-1]) or self.evaluate.holds_at(descent.point):
            return descent
        return self._descend(start, max_iter)


def _possible(descent: Descent) -> Descent:
    if math.isinf(descent.losses[-1]):
        raise ValueError(NOT_FINITE)
    return descent
