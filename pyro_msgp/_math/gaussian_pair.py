"""Gaussian basis functions under the Gaussian kernel."""

import math
from typing import Any

import torch
from torch import Tensor

from .energies import diagonal_energy
from .gaussian_basis import GaussianBasis
from .kernels import LOG_FLOOR, GaussianKernel, Kernel
from .pairs import InnerProducts, Pair


class GaussianBasisPair(Pair):
    """Axis-aligned Gaussians under some kernel."""

    basis_type = GaussianBasis

    def basis(self, kernel: Kernel, centers: Tensor, widths: Tensor) -> GaussianBasis:
        return GaussianBasis(centers, widths, scale="height")


class GaussianPair(GaussianBasisPair):
    """⟨uᵢ, uⱼ⟩ = g(vᵢ, vⱼ, σᵢ + σⱼ − σ) / c, computed without the normal densities, which overflow.

    Measure inputs in lengthscales and let wᵢ = σᵢ/σ and tᵢ = 2wᵢ − 1. With products over dimensions,

        correlation[i,j] = ∏ (2tᵢ)^¼ (2tⱼ)^¼ (tᵢ + tⱼ)^-½ exp(−(vᵢ − vⱼ)² / (tᵢ + tⱼ))
        ‖uᵢ‖ = peak of uᵢ · variance^-½ ∏ (2wᵢ)^½ (2tᵢ)^-¼ 2^-¼
    """

    min_ratio = 0.5

    def inner_products(self, kernel: GaussianKernel, basis: GaussianBasis) -> InnerProducts:
        v, ratio = in_lengthscales(kernel, basis)
        valid = ratio > 0.5
        ratio = torch.where(valid, ratio, 1.0)
        energy = diagonal_energy(v, 2 * ratio - 1)
        return from_energy(kernel, basis, energy, ratio.log().sum(-1), valid.all(-1).all(-1))


def in_lengthscales(kernel: Kernel, basis: Any) -> tuple[Tensor, Tensor]:
    """The centers, from the first of them, and σᵢ/σ."""
    lengthscale = kernel.lengthscale.to(basis.centers)[..., None, :]
    return (basis.centers - basis.centers.detach()[..., :1, :]) / lengthscale, basis.sigma / lengthscale.square()


def from_energy(kernel: Kernel, basis: Any, energy: Tensor, log_size: Tensor, permitted: Tensor) -> InnerProducts:
    """``log_size`` (..., m) is log ∏ wᵢ, or the log determinant of a covariance measured in lengthscales."""
    # Normalizing by the computed diagonal makes it exactly 1.
    own = 0.5 * energy.diagonal(dim1=-2, dim2=-1)
    correlation = (own[..., :, None] + own[..., None, :] - energy).clamp(min=_floor(energy)).exp()
    constant = 0.5 * math.log(2) * basis.centers.shape[-1] - kernel.variance.to(energy).log()[..., None]
    return InnerProducts(correlation, 0.5 * (log_size + constant) - own + basis._log_height(), permitted)


def _floor(like: Tensor) -> float:
    return LOG_FLOOR if like.dtype == torch.float64 else -math.inf
