"""Kernels that are given by a spectral density, and their inner products with Gaussians by quadrature."""

import math

import numpy as np
import torch
from torch import Tensor

from .._core.parameter import one_by_one
from .._rkhs.gram import InnerProducts, add_rule, product_over_dimensions
from .._rkhs.kernel import Kernel
from .gaussian import GaussianBasis, GaussianBasisRule, in_lengthscales

_MAX_PANELS = 2**12
"""Of 16 nodes each. Fewer than a basis needs cost accuracy, but never positive definiteness."""
_FAR = 100
"""Gaps between centers are shortened to this many of the widest standard deviation."""


class SpectralKernel(Kernel):
    """A stationary kernel of which you write only ``spectral_density``; in several dimensions, a product.

    A subclass works at once with ``GaussianBasis``. If narrow Gaussians have infinite norm under it, as when the
    density falls like a Gaussian, set the class attribute ``min_ratio``: widths then stay above that share of
    lengthscale².

    Args:
        lengthscale, variance, parameters: As for ``Kernel``.

    Example:
        >>> class Cauchy(SpectralKernel):
        ...     def spectral_density(self, omega):
        ...         return torch.exp(-omega)
        >>> Cauchy(1.0)([[0.0]], [[1.0], [2.0]]).numpy().round(2)
        array([[0.5, 0.2]])
    """

    min_ratio = 0.0

    def __init_subclass__(cls) -> None:
        add_rule(cls, SpectralRule(cls.min_ratio))

    def spectral_density(self, omega: Tensor) -> Tensor:
        """S(ω) for a lengthscale of 1, elementwise, for ``omega`` ≥ 0 in radians. Any constant factor will do."""
        raise NotImplementedError(f"{type(self).__name__} must define spectral_density(omega).")

    def correlation(self, x: Tensor, other: Tensor) -> Tensor:
        # The Fourier transform of a piecewise linear S is a sum of sinc², exact at any distance.
        omega = torch.cat([x.new_zeros(1), torch.logspace(-3, 6, 4000, dtype=x.dtype, device=x.device)])
        density = torch.cat([self.spectral_density(omega[:-1]), x.new_zeros(1)])
        slopes = torch.cat([density.diff() / omega.diff(), x.new_zeros(1)])
        weights = slopes.diff() * omega[1:].square()
        distances, place = (x[:, None] - other).flatten(), slice(None)
        if not distances.requires_grad:
            # On a grid, few distances are distinct.
            distances, place = distances.abs().round(decimals=12).unique(return_inverse=True)
        parts = [
            torch.sinc(part[:, None] * omega[1:] / (2 * math.pi)).square() @ weights
            for part in distances.split(256)
        ]
        return (torch.cat(parts) / weights.sum())[place].view(len(x), len(other), -1).prod(-1)

    def _log_density(self, omega: Tensor) -> Tensor:
        """log S, normalized to the kernel's variance of 1."""
        steps = torch.arange(-25, 25, 0.05, dtype=omega.dtype, device=omega.device).exp()
        # Far out, a formula may overflow on its way to 0.
        with torch.no_grad():
            steps = steps[self.spectral_density(steps) > 0]
        return (
            self.spectral_density(omega).log()
            - (0.05 / math.pi * (steps * self.spectral_density(steps)).sum()).log()
        )


class SpectralRule(GaussianBasisRule[SpectralKernel]):
    """⟨uᵢ, uⱼ⟩ = (1/π) ∫₀^∞ ûᵢ ûⱼ cos(ωΔ) / S dω.

    All pairs share one set of nodes with positive weights, so G = FFᵀ whatever the quadrature's error.
    """

    is_numerical = True

    def __init__(self, min_ratio: float) -> None:
        self.min_ratio = min_ratio

    def inner_products(self, kernel: SpectralKernel, basis: GaussianBasis) -> InnerProducts:
        v, ratio = torch.broadcast_tensors(*in_lengthscales(kernel, basis))
        grams = one_by_one(_by_dimension, kernel, v.double(), ratio.double()).to(v)
        permitted = grams.isfinite().flatten(-3).all(-1)
        return product_over_dimensions(grams, kernel, permitted, basis._log_height())

    def check(self, kernel: SpectralKernel, basis: GaussianBasis) -> None:
        super().check(kernel, basis)
        if not self.inner_products(kernel, basis).permitted.all():
            narrowest = in_lengthscales(kernel, basis)[1].min().item()
            raise ValueError(
                f"The integral of |û|²/S diverges for a Gaussian of sigma = {narrowest:.3g} · lengthscale², so "
                f"that lies outside the RKHS of {type(kernel).__name__}: the spectral density falls faster than "
                "the Gaussian's spectrum, or is not positive. Use wider basis functions, and set the kernel's "
                "min_ratio so that models keep to them."
            )


def _by_dimension(kernel: SpectralKernel, centers: Tensor, sigma: Tensor) -> Tensor:
    return torch.stack([_gram(kernel, *columns) for columns in zip(centers.mT, sigma.mT, strict=True)])


def _gram(kernel: SpectralKernel, centers: Tensor, sigma: Tensor) -> Tensor:
    """In one dimension, or NaN if the integral diverges."""
    sound = bool(centers.isfinite().all() and sigma.isfinite().all() and sigma.min() > 0)
    highest = _highest_frequency(kernel, float(sigma.detach().min())) if sound else None
    if highest is None:
        return sigma.new_full((len(sigma), len(sigma)), math.nan)
    reach = max(1.0, math.sqrt(sigma.detach().max()))
    ordered, order = centers.sort()
    gaps = ordered.diff(prepend=ordered[:1]).clamp(max=_FAR * reach)
    centers = gaps.cumsum(0)[order.argsort()]

    # Panels double in width from near 0, until one holds about two periods of the fastest cosine.
    width = max(min(highest / 8, 16 / (float(gaps.detach().sum()) + 1e-9)), highest / _MAX_PANELS)
    doublings = max(0, math.ceil(math.log2(4 * reach * width)))
    edges = np.concatenate(
        [[0], width * 0.5 ** np.arange(doublings, 0, -1), np.arange(width, highest, width), [highest]]
    )
    nodes, shares = np.polynomial.legendre.leggauss(16)
    half = np.diff(edges)[:, None] / 2
    omega, weights = (
        centers.new_tensor(a.ravel()) for a in (edges[:-1, None] + half * (1 + nodes), half * shares)
    )
    log_size = (2 * weights).log() - kernel._log_density(omega) + sigma.log()[:, None] - sigma[:, None] * omega**2
    size, phase = (0.5 * log_size).exp(), centers[:, None] * omega
    features = torch.cat([size * phase.cos(), size * phase.sin()], -1)
    return features @ features.mT


@torch.no_grad()
def _highest_frequency(kernel: SpectralKernel, sigma: float) -> float | None:
    """Where the narrowest Gaussian's integrand has died away, or None if it does not."""
    omega = torch.logspace(-1, 2, 150, dtype=torch.float64, device=kernel.lengthscale.device) / math.sqrt(sigma)
    log_integrand = -sigma * omega.square() - kernel.spectral_density(omega).log()
    # Beyond the first underflow of S there is nothing to go by.
    log_integrand = log_integrand[log_integrand.isfinite().cumprod(0).bool()]
    if not len(log_integrand):
        return None
    last = int((log_integrand > log_integrand.max() - 28).nonzero()[-1])
    return float(omega[last + 1]) if last + 1 < len(log_integrand) else None
