"""Laplace's approximation of the evidence, for any likelihood with one term for each row.

With whitened weights a, features Ψ and f = offset + aΨ, let â maximize Σ log p(y | f) − ½‖a‖², let H hold each
row's curvature there, and let B = I + ΨHΨᵀ. Then

    evidence  Σ log p(y | f̂) − ½‖â‖² − ½ log|B|
    vfe       evidence − ½ Σ H r
    tight     evidence − ½ Σ log(1 + H r)

For Gaussian noise H = 1/s², and these are the objectives of the same names.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._core.dataset import Dataset
from .._rkhs.features import FeatureMap
from .gaussian_noise import penalty, prior_tril

Derivatives = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]
"""Takes k functions' values (k, n) to the total log likelihood, its slope (k, n) and its curvature (k, k, n)."""
_MAX_STEPS = 100


@dataclass(frozen=True)
class Laplace:
    """The counterpart of ``Collapsed``. Each of the k functions has m weights and then its intercept, if any."""

    log_objective: Tensor
    feature_map: FeatureMap
    white: Tensor
    factor: Tensor
    intercept_std: Tensor | None

    def posterior(self) -> tuple[Tensor, Tensor]:
        """The mean, function after function, and the precision's Cholesky factor."""
        prior = prior_tril(self.feature_map, self.intercept_std)
        mean = torch.linalg.solve_triangular(prior, self.white, upper=False, left=False)
        return mean.reshape(-1), torch.block_diag(*[prior] * len(mean)) @ self.factor


def laplace(
    feature_map: FeatureMap,
    data: Dataset,
    derivatives: Derivatives,
    objective: str,
    offset: Tensor,
    intercept_std: Tensor | None,
) -> Laplace:
    """``offset`` is (k,). There are no batch dimensions and no second derivatives."""
    X = data.X.to(offset)
    plain_features = features = feature_map.features(X)
    if intercept_std is not None:
        features = torch.cat([features, intercept_std.expand(1, len(data))])
    offset = offset[:, None]
    with torch.no_grad():
        white, factor = _mode(features, offset, derivatives, data.scratch.get("values"))
        data.scratch["values"] = offset + white @ features
    # A Newton step from the mode goes nowhere, but its gradient is that of the mode itself.
    slope = derivatives(offset + white @ features)[1]
    white = _FirstOrder.apply(white + _solve(factor, slope @ features.mT - white), False)

    log_likelihood, _, curvature = derivatives(offset + white @ features)
    factor = _factor(features, _positive(curvature))
    value = log_likelihood - 0.5 * white.square().sum() - factor.diagonal().log().sum()
    if objective != "evidence":
        precision = _positive(curvature).diagonal().sum(-1)
        value = (
            value
            - 0.5 * penalty(objective, precision * feature_map.residual_variance(X, plain_features), 1.0).sum()
        )
    return Laplace(value, feature_map, white, factor, intercept_std)


class _FirstOrder(torch.autograd.Function):
    """The identity.

    One Newton step has the mode's gradient but not its second derivatives, so those are refused.
    """

    @staticmethod
    def forward(ctx: Any, value: Tensor, is_gradient: bool) -> Tensor:
        ctx.is_gradient = is_gradient
        ctx.save_for_backward(value)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        if ctx.is_gradient:
            raise NotImplementedError("Laplace's approximation has no second derivatives; use collapsed=False.")
        trap = 0 * _FirstOrder.apply(*ctx.saved_tensors, True) if torch.is_grad_enabled() else 0
        return grads[0] + trap, None


def _mode(
    features: Tensor, offset: Tensor, derivatives: Derivatives, guess: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The mode by damped Newton steps, and the factor of the curvature there."""

    def at(white: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        value, slope, curvature = derivatives(offset + white @ features)
        return value - 0.5 * white.square().sum(), white, slope, curvature

    best = at(features.new_zeros(len(offset), len(features)))
    if guess is not None:
        _, slope, curvature = derivatives(guess)
        curvature = _positive(curvature)
        pull = slope + (curvature * (guess - offset)).sum(1)
        warm = at(_solve(_factor(features, curvature), pull @ features.mT))
        best = warm if warm[0] > best[0] else best
    for _ in range(_MAX_STEPS):
        value, white, slope, curvature = best
        gradient = slope @ features.mT - white
        try:
            factor = _factor(features, curvature)
        except torch.linalg.LinAlgError:
            factor = _factor(features, _positive(curvature))
        step = _solve(factor, gradient)
        if (step * gradient).sum() < 1e-7:
            break
        trials = (at(white + 0.5**halvings * step) for halvings in range(30))
        best = next((trial for trial in trials if trial[0] > value), best)
        if best[1] is white:
            break
    return best[1], factor


def _positive(curvature: Tensor) -> Tensor:
    """A heavy-tailed likelihood curves the other way at an outlier, which then counts as no information."""
    return curvature.clamp(min=0) if len(curvature) == 1 else curvature


def _factor(features: Tensor, curvature: Tensor) -> Tensor:
    k, m = len(curvature), len(features)
    # The factorization reads the lower triangle alone.
    strips = [((curvature[j, : j + 1, None, :] * features).flatten(0, 1) @ features.mT).mT for j in range(k)]
    lower = torch.cat([torch.nn.functional.pad(strip, (0, k * m - strip.shape[1])) for strip in strips]).tril()
    return torch.linalg.cholesky(lower + lower.tril(-1).mT + torch.diag(lower.new_ones(k * m)))


def _solve(factor: Tensor, gradient: Tensor) -> Tensor:
    return torch.cholesky_solve(gradient.reshape(-1, 1), factor).view(gradient.shape)
