"""L-BFGS for a torch function that may fail at some points."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize as scipy_minimize
from threadpoolctl import ThreadpoolController
from torch import Tensor

WINDOW = 20
"""Progress is judged over this many iterations."""

TRIAL_ITERATIONS = 100
"""Each of several starts runs this long before the best goes on alone."""

OnStep = Callable[[float, Tensor], bool]
"""Is told the loss and the point after each iteration, and says whether to stop."""

NOT_FINITE = (
    "The model's log density or its gradient is not finite at the starting values. Check the data for values that "
    "the likelihood rules out, and the priors for values far from the data's scale."
)

_HISTORY = 30
_POOLS = ThreadpoolController()


@dataclass(frozen=True)
class Optimum:
    point: Tensor
    losses: list[float]
    """The loss at the start and after each iteration."""
    converged: bool
    stopped: bool = False
    """Whether a callback ended it."""


def value_and_gradient(function: Callable[[Tensor], Tensor], z: Tensor) -> tuple[float, Tensor] | None:
    """None where a factorization fails, or a result is not finite."""
    z = z.detach().requires_grad_()
    try:
        with torch.enable_grad():
            value = function(z)
    except torch.linalg.LinAlgError:
        return None
    gradient = (
        torch.autograd.grad(value, z, materialize_grads=True)[0] if value.requires_grad else torch.zeros_like(z)
    )
    number = value.item()
    return (number, gradient) if math.isfinite(number + gradient.sum().item()) else None


def minimize(
    loss: Callable[[Tensor], Tensor],
    start: Tensor,
    max_iter: int,
    tol: float,
    on_step: OnStep = lambda loss, point: False,
) -> Optimum:
    """The best point seen. Converged means that ``WINDOW`` iterations gain under ``tol``, or none can gain."""
    first = value_and_gradient(loss, start)
    if first is None:
        raise ValueError(NOT_FINITE)
    losses, best = [first[0]], (first[0], start)
    converged, stopped = not len(start), False

    def evaluate(x: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        z = torch.from_numpy(x.copy()).to(start)
        result = value_and_gradient(loss, z)
        if result is None:
            # NaN or inf would end the line search as if it had succeeded; a higher value makes it back off.
            return losses[-1] + 1 + 0.01 * abs(losses[-1]), np.zeros_like(x)
        if result[0] < best[0]:
            best = result[0], z
        return result[0], result[1].cpu().numpy()

    def stalled() -> bool:
        return len(losses) > WINDOW and losses[-WINDOW - 1] - losses[-1] < tol

    def after_step(intermediate_result: Any) -> None:
        nonlocal stopped
        losses.append(best[0])
        stopped = on_step(*best)
        if stopped or stalled():
            raise StopIteration

    # SciPy's idle BLAS threads spin, and would take the cores from torch.
    with _POOLS.limit(limits=1, user_api="blas"):
        while not (converged or stopped) and len(losses) <= max_iter:
            before, steps = best[0], len(losses)
            options = {
                "maxiter": max_iter + 1 - steps,
                "maxfun": math.inf,
                "maxcor": _HISTORY,
                "ftol": 0,
                "gtol": 0,
            }
            x = best[1].cpu().numpy()
            scipy_minimize(evaluate, x, jac=True, method="L-BFGS-B", callback=after_step, options=options)
            if len(losses) == steps:
                losses.append(best[0])
            # A failed line search may only mean a stale history, so start afresh for as long as that gains.
            converged = stalled() or (not stopped and len(losses) <= max_iter and before - best[0] <= tol)
    return Optimum(best[1], losses, converged, stopped)


def best_trial(
    loss: Callable[[Tensor], Tensor], starts: Sequence[Tensor], max_iter: int, tol: float, on_step: OnStep
) -> Optimum:
    trials: list[Optimum] = []
    for start in [start for start in starts if value_and_gradient(loss, start)] or starts[:1]:
        if not (trials and trials[-1].stopped):
            trials.append(minimize(loss, start, min(TRIAL_ITERATIONS, 1 + max_iter // 8), tol, on_step))
    return replace(min(trials, key=lambda trial: trial.losses[-1]), stopped=trials[-1].stopped)


def resume(
    loss: Callable[[Tensor], Tensor], trial: Optimum, max_iter: int, tol: float, on_step: OnStep
) -> Optimum:
    earlier = trial.losses[:-1]
    if trial.converged or trial.stopped or len(earlier) >= max_iter:
        return trial
    rest = minimize(loss, trial.point, max_iter - len(earlier), tol, on_step)
    return replace(rest, losses=earlier + rest.losses)
