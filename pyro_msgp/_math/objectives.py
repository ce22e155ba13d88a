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
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .moments import moments, row_chunks
from .span import Span, solve_transposed

OBJECTIVES = ("evidence", "fitc", "vfe", "tight")

_FEW_VALUES = 2**16
"""Up to this many basis values (n·m), summing first saves nothing."""
_MANY_VALUES = 2**24
"""Beyond this many, chunks are computed again in the backward pass rather than kept."""
_ROUNDING_LIMIT = 1e-3
"""The estimated rounding error, in nats, at which summing before whitening is given up."""


@dataclass(frozen=True)
class Collapsed:
    """The log objective (...), and what is needed for the posterior of the weights."""

    log_objective: Tensor
    span: Span
    factor: Tensor
    intercept_std: Tensor | None

    def posterior(self) -> tuple[Tensor, Tensor]:
        """The mean and the precision's Cholesky factor, of the weights and then the intercept, if any."""
        prior = self.span.precision_tril
        m = prior.shape[-1]
        tril = prior @ self.factor[..., :m, :-1]
        if self.intercept_std is not None:
            tril = torch.cat([tril, self.factor[..., m:-1, :-1] / self.intercept_std], -2)
        return solve_transposed(tril, self.factor[..., -1, :-1]), tril


def collapse(
    span: Span, X: Tensor, y: Tensor, noise_std: Tensor, objective: str, intercept_std: Tensor | None = None
) -> Collapsed:
    """Integrate out the weights, and an intercept ~ N(0, intercept_std²) if that scalar is given.

    ``X`` is (n, d), ``y`` is (..., n) and ``noise_std`` is (...).
    """
    noise_variance = noise_std.square()[..., None]
    extra = y[..., None, :] if intercept_std is None else torch.stack([intercept_std.expand(y.shape), y], -2)
    sums = _sum_then_whiten(span, X, extra, noise_variance, objective)
    if sums is None:
        sums = _whiten_then_sum(span, X, extra, noise_variance, objective)
    products, cost = sums

    identity = torch.eye(products.shape[-1], dtype=X.dtype, device=X.device)
    factor = torch.linalg.cholesky(products + identity)
    diagonal = factor.diagonal(dim1=-2, dim2=-1)
    constant = 0.5 * (1 - len(X) * math.log(2 * math.pi))
    log_objective = constant - diagonal[..., :-1].log().sum(-1) - 0.5 * (diagonal[..., -1].square() + cost)
    return Collapsed(log_objective, span, factor, intercept_std)


def penalty(objective: str, residual_variance: Tensor, noise_variance: Tensor) -> Tensor:
    """Twice what ``vfe`` or ``tight`` subtracts from the evidence, for each row."""
    ratio = residual_variance / noise_variance
    return ratio.log1p() if objective == "tight" else ratio


def _whiten_then_sum(
    span: Span, X: Tensor, extra: Tensor, noise_variance: Tensor, objective: str
) -> tuple[Tensor, Tensor]:
    """AΛ⁻¹Aᵀ, and log|Λ| plus the penalty: the accurate way, for any objective, basis and batch shape."""

    def chunk_sums(rows: slice) -> tuple[Tensor, Tensor]:
        features = span.features(X[rows])
        block = _stack(features, extra[..., rows])
        if objective == "fitc":
            variance = noise_variance + span.residual_variance(X[rows], features)
            return (block / variance[..., None, :]) @ block.mT, variance.log().sum(-1)
        cost = block.shape[-1] * noise_variance[..., 0].log()
        if objective != "evidence":
            cost = cost + penalty(objective, span.residual_variance(X[rows], features), noise_variance).sum(-1)
        return block @ block.mT / noise_variance[..., None], cost

    # Fill the span's caches now: a chunk must do the same work when it is computed again.
    m, _ = span.precision_tril.shape[-1], span.expansion
    recompute = len(X) * m > _MANY_VALUES and torch.is_grad_enabled()
    run = partial(checkpoint, chunk_sums, use_reentrant=False) if recompute else chunk_sums
    first, *others = row_chunks(X, m)
    products, cost = run(first)
    for rows in others:
        more_products, more_cost = run(rows)
        products, cost = products + more_products, cost + more_cost
    return products, cost


def _sum_then_whiten(
    span: Span, X: Tensor, extra: Tensor, noise_variance: Tensor, objective: str
) -> tuple[Tensor, Tensor] | None:
    """The same sums from ΦΦᵀ and Φy alone, or None where that is impossible or would lose digits."""
    tril, n = span.precision_tril, len(X)
    m = tril.shape[-1]
    batched = tril.ndim > 2 or extra.ndim > 2 or noise_variance.ndim > 1
    if objective not in ("evidence", "vfe") or n * m <= _FEW_VALUES or batched or X.requires_grad:
        return None
    if span.expansion is None:
        return None

    raw = moments(span.expansion, X, extra)
    identity = torch.eye(len(raw), dtype=X.dtype, device=X.device)
    whitener = torch.linalg.solve_triangular(torch.block_diag(tril, identity[m:, m:]), identity, upper=False)
    # Whitening multiplies the rounding error of ΦΦᵀ by the condition number of G.
    with torch.no_grad():
        rounding = torch.finfo(X.dtype).eps * (whitener.square() @ raw.diagonal()).sum() / noise_variance
    if rounding > _ROUNDING_LIMIT:
        return None

    products = whitener @ raw @ whitener.mT
    cost = n * noise_variance[0].log()
    if objective == "vfe":
        total_residual = span.kernel._diagonal(X).expand(n).sum() - products.diagonal()[:m].sum()
        cost = cost + penalty(objective, total_residual, noise_variance[0])
    return products / noise_variance, cost


def _stack(top: Tensor, bottom: Tensor) -> Tensor:
    if top.shape[:-2] != bottom.shape[:-2]:
        batch = torch.broadcast_shapes(top.shape[:-2], bottom.shape[:-2])
        top, bottom = top.expand(*batch, -1, -1), bottom.expand(*batch, -1, -1)
    return torch.cat([top, bottom], -2)
