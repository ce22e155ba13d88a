"""The GP's own prior on the weights of a basis."""

import math
from functools import cached_property
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Independent, MultivariateNormal, Normal, register_kl

from .._math.basis import Basis
from .._math.catalog import kernel_for
from .._math.pairs import inner_products
from .precision_normal import PrecisionNormal


class MultiscalePrior(PrecisionNormal):
    """p(weights) ∝ exp(−½‖f‖²) for f = Σ weightsᵢ uᵢ: a normal with mean 0 and precision ``gram(kernel, basis)``.

    The event shape is (m,). The batch shape is that of the kernel and the basis, broadcast; the dtype and the
    device are those of the basis.

    Args:
        normalized: Whether ``log_prob`` includes ½ log|G| − (m/2) log 2π. SVI and NUTS over centers or widths
            need that term, or the posterior is improper where two basis functions coincide. Without it,
            ``log_prob`` is exactly −½ cᵀU_Ψc / c, the regularizer of a kernel machine. Samples, moments,
            entropy and KL divergence always describe the normalized distribution.
        validate_args: With validation, a width at or below lengthscale²/2 raises a ``ValueError``. Without
            it, that batch member has log density −inf, and NaN for samples, variance and entropy.
    """

    def __init__(
        self, kernel: Any, basis: Basis, normalized: bool = True, validate_args: bool | None = None
    ) -> None:
        validate = self._validate_args if validate_args is None else validate_args
        kernel = kernel_for(kernel, basis)
        self.kernel, self.basis, self.normalized = kernel, basis, normalized
        self._correlation, self._log_norm, self._permitted = inner_products(kernel, basis, validate=validate)
        self.loc = torch.zeros_like(self._log_norm)
        TorchDistribution.__init__(self, self.loc.shape[:-1], self.loc.shape[-1:], validate_args=validate)

    def __repr__(self) -> str:
        return f"MultiscalePrior({self.kernel!r}, {self.basis!r}, normalized={self.normalized})"

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        log_prob = -0.5 * self._squared_norm(value)
        if self.normalized:
            log_prob = log_prob + self._log_normalizer()
        return self._over_batch(torch.where(self._permitted, log_prob, -math.inf))

    def entropy(self) -> Tensor:
        return torch.where(self._permitted, super().entropy(), math.nan)

    @cached_property
    def precision_tril(self) -> Tensor:  # type: ignore[override]
        """R, with G = RRᵀ."""
        tril = self._log_norm.exp()[..., None] * self._correlation_tril
        return torch.where(self._permitted[..., None, None], tril, math.nan)

    @cached_property
    def _correlation_tril(self) -> Tensor:
        # The jitter is the size of the factorization's own rounding. It lets basis functions coincide.
        jitter = 10 * self.event_shape[0] * torch.finfo(self.loc.dtype).eps
        return torch.linalg.cholesky(self._correlation + torch.diag(self.loc.new_full(self.event_shape, jitter)))

    def _squared_norm(self, weights: Tensor) -> Tensor:
        unit = weights.to(self.loc) * self._log_norm.exp()
        return ((unit[..., None, :] @ self._correlation)[..., 0, :] * unit).sum(-1)

    def _log_normalizer(self) -> Tensor:
        # In logarithms throughout, since the norms themselves can overflow.
        log_diagonal = self._log_norm + self._correlation_tril.diagonal(dim1=-2, dim2=-1).log()
        return (log_diagonal - 0.5 * math.log(2 * math.pi)).sum(-1)

    def _kl_from(self, q: Any, scale_tril: Tensor) -> Tensor:
        """KL(q ‖ self) = ½ tr(G Σ) + ½ μᵀGμ − log normalizer − entropy(q), for q = N(μ, Σ)."""
        if q.event_shape != self.event_shape:
            raise ValueError(f"Event shapes differ: {tuple(q.event_shape)} and {tuple(self.event_shape)}.")
        unit = self._log_norm.exp()[..., None] * scale_tril
        trace = (unit * (self._correlation @ unit)).sum((-2, -1))
        kl = 0.5 * (trace + self._squared_norm(q.mean)) - self._log_normalizer() - q.entropy()
        return self._over_batch(torch.where(self._permitted, kl, math.inf))


@register_kl(MultivariateNormal, MultiscalePrior)
def _kl_multivariate(q: MultivariateNormal, p: MultiscalePrior) -> Tensor:
    return p._kl_from(q, q.scale_tril)


@register_kl(Independent, MultiscalePrior)
def _kl_diagonal(q: Independent, p: MultiscalePrior) -> Tensor:
    if not isinstance(q.base_dist, Normal):
        raise NotImplementedError
    return p._kl_from(q, torch.diag_embed(q.stddev))
