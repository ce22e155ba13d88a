"""Kernel machines as Pyro models: ½‖f‖² + Σ cost · loss(intercept + f, y) over weights, centers and widths.

This is a regularized risk and no posterior, so the sites are flat, and the prior's normalizer ½ log|G| has no part
in it. With whitened weights a, ‖f‖² = ‖a‖². The kernel is held fixed, with every lengthscale 1.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from .._core.cells import cell_centers
from .._core.dataset import Dataset
from .._core.parameter import Values
from .._core.sites import factor
from .._infer.map import run_quietly
from .._infer.progress import Monitor, Step
from .._model.function_prior import FunctionPrior
from .._model.greedy import MANY_ROWS, greedy_basis
from .._predict.posterior import Posterior
from .._report.result import Result
from .._rkhs.basis import CENTERS
from .._rkhs.features import COEFFICIENTS, INTERCEPT, WEIGHTS

Loss = Callable[[Tensor, Tensor, float], Tensor]
"""Its third argument is the width over which any corner is rounded. At 0 it is the loss itself."""
TOL = 1e-3
"""The share of the objective that 20 iterations must gain."""

_ROUNDINGS = (0.3, 0.03)
"""L-BFGS needs a smooth loss, so corners are rounded over these widths in turn."""
_POLISH = (3e-3, 3e-4, 3e-5, 3e-6)


def _ramp(excess: Tensor, width: float) -> Tensor:
    """max(0, excess), averaged over ± ``width``."""
    if not width:
        return excess.clamp(min=0)
    return (excess - width).clamp(min=0) + (excess + width).clamp(0, 2 * width).square() / (4 * width)


def epsilon_insensitive(epsilon: float) -> Loss:
    return lambda f, y, width: _ramp(f - y - epsilon, width) + _ramp(y - f - epsilon, width)


def squared(f: Tensor, y: Tensor, width: float) -> Tensor:
    return (f - y).square()


MARGIN_LOSSES: dict[str, Loss] = {
    "hinge": lambda f, y, width: _ramp(1 - y * f, width),
    "squared_hinge": lambda f, y, width: _ramp(1 - y * f, 0).square(),
    "logistic": lambda f, y, width: torch.nn.functional.softplus(-y * f),
}
"""For targets of ±1."""


def own_loss(function: Callable[[Tensor, Tensor], Tensor]) -> Loss:
    def loss(f: Tensor, y: Tensor, width: float) -> Tensor:
        values = function(f, y)
        if not isinstance(values, Tensor) or values.shape != f.shape:
            raise ValueError("loss(f, y) must return a tensor with one loss for each value of f, not their sum.")
        return values

    return loss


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


def sample_flat(function: FunctionPrior, more: Values) -> Values:
    """The basis's latent sites and ``more``, each shaped like the value given and without a prior."""
    shapes = {name: site.start for name, site in function.basis_sites.items() if site.is_latent} | more
    flat = {
        name: dist.Normal(like, 1.0, validate_args=False).to_event().mask(False) for name, like in shapes.items()
    }
    return {name: pyro.sample(name, prior) for name, prior in flat.items()}


def basis_starts(function: FunctionPrior, data: Dataset, seed: int) -> list[Values]:
    """The function's own basis and, unless the user gave that, a greedy one for ``data`` and a second spread."""
    given, proposed = {name: site.start for name, site in function.basis_sites.items() if site.is_latent}, []
    if function.may_place_centers:
        kernel = function.family.kernel
        proposed = [
            greedy_basis(function.parts[0], data, kernel, seed),
            {CENTERS.name: cell_centers(data.X, function.n_basis, kernel.lengthscale, seed)},
        ]
    return [given, *({name: start.get(name, given[name]) for name in given} for start in proposed if start)]


@torch.no_grad()
def machine_posterior(function: FunctionPrior, latent: Values, white: Tensor, intercept: Tensor) -> Posterior:
    """From whitened weights (k, m) and intercepts (k,)."""
    family, values = function.family, function.filled(latent)
    weights = family.feature_map(values).unwhiten(white)
    values |= family.report(values) | {WEIGHTS.name: weights.squeeze(0), INTERCEPT.name: intercept.squeeze(0)}
    draws = {name: value.clone()[None] for name, value in values.items() if family.parameters[name].shown}
    return Posterior(family, draws, function.feature_names, function.spread)


def minimize_risk(risk: Risk, function: FunctionPrior, max_iter: int, monitor: Monitor, seed: int) -> Result:
    """Its ``log_objective`` is minus the logarithm of the minimum."""
    zeros = risk.X.new_zeros(len(risk.y), function.n_basis + 1)

    def parts(latent: Values) -> tuple[Tensor, Tensor]:
        feature_map = function.family.feature_map(function.filled(latent))
        return risk.design(feature_map.features(risk.X)), risk.unit * latent.get(COEFFICIENTS.name, zeros)

    def log_risk(latent: Values, rounding: float) -> Tensor:
        design, coefficients = parts(latent)
        # On a log scale, the stopping rule does not depend on the costs' units.
        return (risk.objectives(coefficients, design, rounding).sum() + 1e-300).log()

    def model(rounding: float) -> None:
        factor("risk", -log_risk(sample_flat(function, {COEFFICIENTS.name: zeros}), rounding))

    def with_best_weights(latent: Values, rounding: float) -> Values:
        return latent | {COEFFICIENTS.name: _newton(risk, *parts(latent), rounding) / risk.unit}

    def posterior(latent: Values) -> Posterior:
        coefficients = risk.unit * latent[COEFFICIENTS.name]
        return machine_posterior(function, latent, coefficients[:, :-1], coefficients[:, -1] * risk.has_intercept)

    def on_step(step: Step) -> bool:
        return monitor.step(math.exp(step.loss), lambda: posterior(step.values).draw(0))

    precision = risk.cost.mean(0)
    few = Dataset(risk.X, risk.y.mT, weight=precision).few(MANY_ROWS, seed, function.device)
    starts = basis_starts(function, replace(few, weight=cast(Tensor, few.weight) + 1e-6 * precision.mean()), seed)
    losses: list[float] = []
    for rounding in _ROUNDINGS:
        if len(losses) < max_iter and not monitor.stopped:
            starts = [with_best_weights(start, rounding) for start in starts]
            result = run_quietly(partial(model, rounding), starts, max_iter - len(losses), on_step, seed, TOL)
            starts, losses = (
                [{name: value[0] for name, value in result.samples.items()}],
                [*losses, *result.losses],
            )
    for rounding in _POLISH:
        starts.append(with_best_weights(starts[-1], rounding))
    least, best = min(((float(log_risk(each, 0)), each) for each in starts), key=lambda pair: pair[0])
    return Result.of(posterior(best), losses=np.exp(losses), converged=result.converged, log_objective=-least)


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
            objectives = risk.objectives(trial, design, rounding)
            better = waiting & (objectives < values)
            coefficients, values = (
                torch.where(better[:, None], trial, coefficients),
                torch.where(better, objectives, values),
            )
            waiting &= ~better & (0.5**halvings * (step * gradient).sum(1).abs() > 1e-12 * values.abs())
            if not waiting.any():
                break
        if (before - values).sum() <= 1e-10 * values.abs().sum():
            break
    return coefficients
