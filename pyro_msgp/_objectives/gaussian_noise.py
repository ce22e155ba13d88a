"""The objectives for Gaussian noise, with the weights integrated out.

With Q = ΨᵀΨ, r = diag(K − Q) and noise variance s²:

    evidence  log N(y; 0, Q + s²I)
    fitc      log N(y; 0, Q + diag(r) + s²I)
    vfe       evidence − Σ r / (2s²)
    tight     evidence − ½ Σ log(1 + r/s²)

All come from one Cholesky factorization. Let A stack the features Ψ, the intercept's feature and y, and let Λ
hold each row's noise variance. In the factor F of I + AΛ⁻¹Aᵀ, the leading block factors the posterior precision
of the whitened weights, and the last diagonal entry is √(1 + yᵀ(Q + Λ)⁻¹y).
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._core.dataset import Dataset
from .._core.isolation import RECORDING
from .._rkhs.features import FeatureMap, row_products, solve_transposed
from .._rkhs.kernel import Kernel
from .fast_path import GramInverse, fit_term, moments, unwhitened_terms
from .kriging import RowCovariance

OBJECTIVES = ("evidence", "fitc", "vfe", "tight")
_FEW_VALUES = 2**16
"""Up to this many basis values (n·m), summing first saves nothing."""
_MANY_VALUES = 2**21
"""Autograd holds the work behind at most this many. The rest is done again in the backward pass."""
_ROUNDING_LIMIT = 1e-3
"""The estimated rounding error, in nats for up to 10,000 rows, at which summing before whitening is given up."""


@dataclass(frozen=True)
class Collapsed:
    """The log objective (...), and what is needed for the posterior of the weights."""

    log_objective: Tensor
    factor: Tensor
    scaling: Callable[[], Tensor]
    """The lower triangular matrix that takes ``factor`` to the coordinates of the weights."""

    def posterior(self) -> tuple[Tensor, Tensor]:
        """The mean and the precision's Cholesky factor, of the weights and then the intercept, if any."""
        tril = self.scaling() @ self.factor[..., :-1, :-1]
        return solve_transposed(tril, self.factor[..., -1, :-1]), tril


def prior_tril(feature_map: FeatureMap, intercept_std: Tensor | None) -> Tensor:
    """The Cholesky factor of the prior precision, of the weights and then the intercept, if any."""
    if intercept_std is None:
        return feature_map.precision_tril
    tril = torch.nn.functional.pad(feature_map.precision_tril, (0, 1, 0, 1))
    return tril + torch.diag(torch.cat([tril.new_zeros(tril.shape[-1] - 1), 1 / intercept_std[None]]))


def collapse(
    feature_map: FeatureMap,
    data: Dataset,
    noise_std: Tensor,
    objective: str,
    offset: Tensor,
    intercept_std: Tensor | None = None,
    noise_factor: Tensor | None = None,
) -> Collapsed:
    """Integrate out the weights, and an intercept ~ N(offset, intercept_std²) if that scalar is given.

    ``noise_std`` and ``offset`` are (...). ``noise_factor`` (..., n) multiplies the first in each row.
    """
    noise = noise_std[..., None] if noise_factor is None else noise_std[..., None] * noise_factor
    given = feature_map, data, noise.square(), objective, offset, intercept_std
    if noise_factor is None and (fast := _from_moments(*given)) is not None:
        return fast
    products, cost = _whiten_then_sum(*given)
    identity = torch.eye(products.shape[-1], dtype=products.dtype, device=products.device)
    factor = torch.linalg.cholesky(products + identity)
    log_objective = fit_term(factor) + _constant(data.mass) - 0.5 * cost
    return Collapsed(log_objective, factor, partial(prior_tril, feature_map, intercept_std))


def collapse_under(
    covariance: RowCovariance, feature_map: FeatureMap, X: Tensor, targets: Tensor, intercept_std: Tensor | None
) -> Collapsed:
    """The same for rows that are not independent, and so the evidence of a model with a background.

    The ``targets`` are what the offset leaves: (n,), or (k, n) for k functions that are independent.
    """
    features = feature_map.features(X)
    if intercept_std is not None:
        features = torch.cat([features, intercept_std.expand(1, len(X))])
    white = _stack(
        covariance.whiten(features), covariance.whiten(torch.atleast_2d(targets)).view_as(targets)[..., None, :]
    )
    factor = torch.linalg.cholesky(white @ white.mT + torch.diag(white.new_ones(white.shape[-2])))
    log_objective = fit_term(factor) + _constant(len(X)) - 0.5 * covariance.log_det
    return Collapsed(log_objective, factor, partial(prior_tril, feature_map, intercept_std))


def penalty(objective: str, residual_variance: Tensor, noise_variance: Tensor | float) -> Tensor:
    """Twice what ``vfe`` or ``tight`` subtracts from the evidence, for each row."""
    ratio = residual_variance / noise_variance
    return ratio.log1p() if objective == "tight" else ratio


def _whiten_then_sum(
    feature_map: FeatureMap,
    data: Dataset,
    noise_variance: Tensor,
    objective: str,
    offset: Tensor,
    intercept_std: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """AΛ⁻¹Aᵀ, and log|Λ| plus the penalty: the accurate way, for any objective, basis and batch shape."""

    def chunk_sums(rows: slice) -> tuple[Tensor, Tensor]:
        chunk = data[rows].to(offset.device)
        features, y = feature_map.features(chunk.X), chunk.y - offset[..., None]
        extra = y[..., None, :] if intercept_std is None else torch.stack([intercept_std.expand(y.shape), y], -2)
        block = _stack(features, extra)
        variance = noise_variance if noise_variance.shape[-1] == 1 else noise_variance[..., rows]
        variance = variance if chunk.known_std is None else variance + chunk.known_std.square()
        if objective == "fitc":
            variance = variance + feature_map.residual_variance(chunk.X, features)
        weight = 1.0 if chunk.weight is None else chunk.weight
        if variance.shape[-1] == 1 and chunk.weight is None:
            products, cost = row_products(block) / variance[..., None], len(chunk) * variance[..., 0].log()
        else:
            products, cost = (
                (block * (weight / variance)[..., None, :]) @ block.mT,
                (weight * variance.log()).sum(-1),
            )
        if objective in ("vfe", "tight"):
            residual = feature_map.residual_variance(chunk.X, features)
            cost = cost + (weight * penalty(objective, residual, variance)).sum(-1)
        return products, cost

    def group_sums(start: int) -> tuple[Tensor, Tensor]:
        end, step = min(len(data), start + size), data.chunk_length(m, offset.device)
        return _add_up(chunk_sums(slice(first, min(end, first + step))) for first in range(start, end, step))

    # Fill the feature map's caches now: a group must do the same work when it is computed again.
    m, _ = feature_map.precision_tril.shape[-1], feature_map.expansion
    size = max(256, _MANY_VALUES // m)
    recompute = len(data) > 2 * size and torch.is_grad_enabled()
    run = (
        partial(checkpoint, group_sums, use_reentrant=False, preserve_rng_state=False) if recompute else group_sums
    )
    products, cost = _add_up(map(run, range(0, len(data), size)))
    return data.total(products), data.total(cost)


def _from_moments(
    feature_map: FeatureMap,
    data: Dataset,
    noise_variance: Tensor,
    objective: str,
    offset: Tensor,
    intercept_std: Tensor | None,
) -> Collapsed | None:
    """From ΦΦᵀ and Φy alone, or None where that is impossible or would lose digits."""
    (correlation, log_norm), n = feature_map.unit_gram, data.count
    m = log_norm.shape[-1]
    if (
        objective not in ("evidence", "vfe")
        or data.known_std is not None
        or data.weight is not None
        or n * m <= _FEW_VALUES
        or RECORDING.get()
    ):
        return None
    batched = log_norm.ndim > 1 or offset.ndim > 0 or noise_variance.ndim > 1
    special = data.X.requires_grad or data.y.requires_grad or not feature_map.is_stationary
    if batched or special or (sums := moments(feature_map, data, offset.detach())) is None:
        return None

    one, moved, norm = torch.ones_like(offset), offset.detach() - offset, log_norm.exp()
    # These take [1, y − offset] to the intercept's feature, and to the same difference with its gradient.
    last = torch.stack([moved, one] if intercept_std is None else [intercept_std, 0 * one, moved, one]).view(-1, 2)
    products = data.total(sums) / noise_variance
    for _ in range(2):
        top, bottom = products.split([m, 2])
        products = torch.cat([top / norm[:, None], last @ bottom]).mT

    prior = GramInverse.of(correlation)
    # Solving with G multiplies the rounding error of ΦΦᵀ by its condition number.
    rounding = torch.finfo(products.dtype).eps * (prior.inverse.diagonal() @ products.detach().diagonal()[:m])
    if rounding > _ROUNDING_LIMIT * max(1, n / 10_000):
        return None
    value, explained, factor = unwhitened_terms(correlation, products, prior, objective == "vfe")
    cost = n * noise_variance[0].log()
    if objective == "vfe":
        cost = cost + penalty(objective, n * feature_map.kernel.variance, noise_variance[0]) - explained
    scales = norm if intercept_std is None else torch.cat([norm, 1 / intercept_std[None]])
    return Collapsed(value + _constant(n) - 0.5 * cost, factor, lambda: torch.diag(scales))


def _constant(n_rows: float) -> float:
    return 0.5 * (1 - n_rows * math.log(2 * math.pi))


def _add_up(parts: Iterator[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    return reduce(lambda total, part: (total[0] + part[0], total[1] + part[1]), parts)


def _stack(top: Tensor, bottom: Tensor) -> Tensor:
    if top.shape[:-2] != bottom.shape[:-2]:
        batch = torch.broadcast_shapes(top.shape[:-2], bottom.shape[:-2])
        top, bottom = top.expand(*batch, -1, -1), bottom.expand(*batch, -1, -1)
    return torch.cat([top, bottom], -2)


def exact_log_evidence(
    kernel: Kernel, data: Dataset, noise_std: Tensor, intercept_std: Tensor | None = None
) -> Tensor:
    """log N(y; 0, K + noise + intercept_std²), summed over the columns of y if it has several."""
    covariance = kernel(data.X) if intercept_std is None else kernel(data.X) + intercept_std.square()
    noise = (noise_std if data.known_std is None else noise_std.hypot(data.known_std)).square().expand(len(data))
    y, rest = data.y.reshape(len(data), -1), noise.new_zeros(())
    if data.weight is not None:
        # N(y; f, s²)^w is N(y; f, s²/w) times a factor that does not depend on f.
        rest = 0.5 * y.shape[1] * ((1 - data.weight) * (2 * math.pi * noise).log() - data.weight.log()).sum()
        noise = noise / data.weight
    return log_normal_density(covariance + torch.diag(noise), y) + rest


def log_normal_density(covariance: Tensor, y: Tensor) -> Tensor:
    """Of the columns of ``y`` (n, k), summed."""
    return _LogNormalDensity.apply(covariance, y)


class _LogNormalDensity(torch.autograd.Function):
    """Its gradient ½(ααᵀ − C⁻¹), with α = C⁻¹y, is several times cheaper than autograd's."""

    @staticmethod
    def forward(ctx: Any, covariance: Tensor, y: Tensor) -> Tensor:
        factor = torch.linalg.cholesky(covariance)
        alpha = torch.cholesky_solve(y, factor)
        ctx.save_for_backward(factor, alpha, covariance, y)
        return (
            -0.5 * ((y * alpha).sum() + y.numel() * math.log(2 * math.pi))
            - y.shape[1] * factor.diagonal().log().sum()
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        factor, alpha, covariance, y = ctx.saved_tensors
        if torch.is_grad_enabled():
            # Second derivatives are wanted, so these must depend on the inputs.
            factor = torch.linalg.cholesky(covariance)
            alpha = torch.cholesky_solve(y, factor)
        difference = torch.addmm(torch.cholesky_inverse(factor), alpha, alpha.mT, beta=alpha.shape[1], alpha=-1)
        return difference.mul(-0.5 * grads[0]), -grads[0] * alpha
