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
from .density import Differentiated, LogDensity, Optimizer
from .engine import PATIENCE, Adaptive
from .progress import Monitor

NOT_FINITE = (
    "The model's log density or its gradient is not finite at the starting values. Check the data for values that "
    "the likelihood rules out, and the priors for values far from the data's scale. An observation that is masked "
    "may be NaN, but a NaN among the inputs of its row spoils the gradient: replace it, say by torch.nan_to_num."
)


_POOLS = ThreadpoolController()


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
class Maximizer:
    """Converged means that ``window`` iterations gain under ``tol``, or that none can gain."""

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
        """From an impossible start, the loss is infinite."""
        # A line search may overflow a parameter; that must give NaN, not an exception.
        with pyro.validation_enabled(False):
            value, gradient = self.evaluate(start)
            if math.isnan(value):
                return Descent(start, [math.inf], False)
            losses, best, converged = [-value], (-value, start, -gradient), not len(start)

            def loss(z: Tensor) -> tuple[float, Tensor]:
                nonlocal best
                if torch.equal(z, best[1]):
                    return best[0], best[2].clone()
                value, gradient = self.evaluate(z)
                if math.isnan(value):
                    # NaN or inf would end a line search as if it had succeeded; a higher value makes it back off.
                    return losses[-1] + 1 + 0.01 * abs(losses[-1]), gradient
                best = (-value, z.detach().clone(), -gradient) if -value < best[0] else best
                return -value, -gradient

            def stalled() -> bool:
                return len(losses) > self.window and losses[-self.window - 1] - losses[-1] < self.tol

            def may_go_on() -> bool:
                return not self.monitor.stopped and len(losses) <= max_iter

            def step() -> bool:
                losses.append(best[0])
                self.monitor.step(best[0], partial(self.describe, self.density, best[1]))
                return stalled() or not may_go_on()

            while not converged and may_go_on():
                before, steps = best[0], len(losses)
                self.optimizer(loss, best[1].clone(), step)
                losses += [best[0]] * (len(losses) == steps)
                # A failed line search may only mean a stale history, so start afresh for as long as that gains.
                converged = stalled() or (may_go_on() and before - best[0] <= self.tol)
        sound = self.evaluate.holds_at(best[1])
        return Descent(best[1], losses, converged) if sound else self._descend(start, max_iter)


def descend(
    objective: Differentiated,
    starts: Sequence[Tensor],
    max_iter: int,
    tol: float,
    report: Callable[[float, Tensor], bool],
) -> Descent:
    """Maximize a plain function by L-BFGS, from the best of some ``starts`` after a few steps of each.

    It has converged when five iterations gain under ``tol``. ``report`` may end it sooner.
    """
    if len(starts) > 1:
        trials = [descend(objective, [start], min(8, max_iter), tol, report) for start in starts]
        starts = [min(trials, key=lambda trial: trial.losses[-1]).point]
    value, gradient = objective(starts[0])
    best, losses, stopped = (-value, starts[0], -gradient), [math.inf if math.isnan(value) else -value], False

    def loss(z: Tensor) -> tuple[float, Tensor]:
        nonlocal best
        if torch.equal(z, best[1]):
            return best[0], best[2].clone()
        value, gradient = objective(z)
        if math.isnan(value):
            return losses[-1] + 1 + 0.01 * abs(losses[-1]), gradient
        best = (-value, z, -gradient) if -value < best[0] else best
        return -value, -gradient

    def step() -> bool:
        nonlocal stopped
        losses.append(best[0])
        stalled = len(losses) > 5 and losses[-6] - losses[-1] < tol
        stopped = report(best[0], best[1]) or (len(losses) > max_iter and not stalled)
        return stopped or stalled

    if math.isfinite(losses[0]):
        lbfgs(loss, starts[0], step)
    return Descent(best[1], losses, not stopped)


def _possible(descent: Descent) -> Descent:
    if math.isinf(descent.losses[-1]):
        raise ValueError(NOT_FINITE)
    return descent
