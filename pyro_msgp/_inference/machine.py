"""Kernel machines: the minimum of ½‖f‖² + Σ cost · loss(intercept + f, y) over weights, centers and widths.

This is a regularized risk and no posterior, so the prior's normalizer ½ log|G| has no part in it. With whitened
weights a, ‖f‖² = ‖a‖².
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from .._math.cells import some_rows
from .._math.losses import Loss
from .basis_search import BasisCoordinates
from .lbfgs import Optimum, best_trial, minimize, resume
from .progress import Monitor
from .starts import MANY_ROWS
from .target import Values

TOL = 1e-3
"""The share of the objective that 20 iterations must gain."""

_ROUNDINGS = (0.3, 0.03)
"""L-BFGS needs a smooth loss, so corners are rounded over these widths in turn."""
_POLISH = (3e-3, 3e-4, 3e-5, 3e-6)


@dataclass(frozen=True)
class Risk:
    """k functions on one basis. ``y`` and ``cost`` are (k, n)."""

    X: Tensor
    y: Tensor
    cost: Tensor
    loss: Loss
    has_intercept: bool
    unit: float = 1.0
    """The typical size of f."""

    def design(self, features: Tensor) -> Tensor:
        """The whitened features, and then the intercept's, which is 0 where there is none."""
        return torch.cat([features, torch.full_like(features[:1], self.has_intercept)])

    def objectives(self, coefficients: Tensor, design: Tensor, rounding: float) -> Tensor:
        """Of each function, (k,), for its whitened weights and then its intercept."""
        risk = (self.cost * self.loss(coefficients @ design, self.y, rounding * self.unit)).sum(1)
        return 0.5 * coefficients[:, :-1].square().sum(1) + risk


@dataclass(frozen=True)
class Machine:
    values: Values
    objective: float
    optimum: Optimum


def fit_machine(basis: BasisCoordinates, risk: Risk, max_iter: int, monitor: Monitor, seed: int) -> Machine:
    k, risk = len(risk.y), replace(risk, X=basis.scale.standard(risk.X))

    def split(z: Tensor) -> tuple[Tensor, Tensor]:
        return risk.design(basis.span(z).features(risk.X)), risk.unit * z[basis.size :].view(k, -1)

    def loss(rounding: float, z: Tensor) -> Tensor:
        design, coefficients = split(z)
        # On a log scale, the stopping rule does not depend on the costs' units.
        return (risk.objectives(coefficients, design, rounding).sum() + 1e-300).log()

    def with_best_weights(z: Tensor, rounding: float) -> Tensor:
        return torch.cat([z[: basis.size], _newton(risk, *split(z), rounding).reshape(-1) / risk.unit])

    def values(z: Tensor) -> Values:
        coefficients = risk.unit * z[basis.size :].view(k, -1)
        return basis.values(basis.span(z), coefficients[:, :-1], coefficients[:, -1] * risk.has_intercept)

    def on_step(value: float, z: Tensor) -> bool:
        return monitor.step(float(z.new_tensor(value).exp()), partial(values, z))

    few, zeros = some_rows(risk.X, MANY_ROWS, seed), risk.X.new_zeros(k * (basis.layout.n_basis + 1))
    precision = risk.cost.mean(0)[few]
    starts = basis.starts(risk.X[few], risk.y.mT[few], precision + 1e-6 * precision.mean(), seed)
    starts = [with_best_weights(torch.cat([start, zeros]), _ROUNDINGS[0]) for start in starts]
    coarse, fine = (partial(loss, rounding) for rounding in _ROUNDINGS)
    first = resume(coarse, best_trial(coarse, starts, max_iter, TOL, on_step), max_iter, TOL, on_step)
    last, left = first, max_iter - len(first.losses[1:])
    if left and not first.stopped:
        last = minimize(fine, with_best_weights(first.point, _ROUNDINGS[1]), left, TOL, on_step)
    best = z = last.point
    for rounding in _POLISH:
        z = with_best_weights(z, rounding)
        best = min(best, z, key=lambda point: float(loss(0, point)))
    losses = first.losses + (last.losses[1:] if last is not first else [])
    optimum = Optimum(best, best.new_tensor(losses).exp().tolist(), last.converged, last.stopped)
    return Machine(values(best), float(loss(0, best).exp()), optimum)


@torch.no_grad()
def _newton(risk: Risk, design: Tensor, coefficients: Tensor, rounding: float) -> Tensor:
    """The best coefficients on a fixed basis, each function by itself."""
    penalized = torch.cat([design.new_ones(len(design) - 1), design.new_zeros(1)])
    values = risk.objectives(coefficients, design, rounding)
    for _ in range(100):
        with torch.enable_grad():
            f = (coefficients @ design).requires_grad_()
            total = (risk.cost * risk.loss(f, risk.y, rounding * risk.unit)).sum()
            (slope,) = torch.autograd.grad(total, f, create_graph=True)
            (curvature,) = torch.autograd.grad((slope + 0 * f).sum(), f)
        gradient = slope @ design.mT + penalized * coefficients
        hessian = torch.stack([(design * weights) @ design.mT for weights in curvature.clamp(min=0)])
        # The intercept has no curvature of its own where no row lies on a corner.
        ridge = penalized + (1 - penalized) * (1e-3 + 1e-9 * hessian[:, -1:, -1])
        step = -torch.linalg.solve(hessian + torch.diag_embed(ridge), gradient)
        before, waiting = values, torch.ones_like(values, dtype=torch.bool)
        for halvings in range(40):
            trial = coefficients + 0.5**halvings * step
            found = risk.objectives(trial, design, rounding)
            better = waiting & (found < values)
            coefficients, values = (
                torch.where(better[:, None], trial, coefficients),
                torch.where(better, found, values),
            )
            waiting &= ~better & (0.5**halvings * (step * gradient).sum(1).abs() > 1e-12 * values.abs())
            if not waiting.any():
                break
        if (before - values).sum() <= 1e-10 * values.abs().sum():
            break
    return coefficients
