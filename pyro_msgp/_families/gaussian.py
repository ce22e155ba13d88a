"""The Gaussian kernel, and axis-aligned Gaussian basis functions."""

import math
from typing import Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._core.inputs import as_float
from .._rkhs.basis import LOG_FLOOR, Basis, Expansion, as_centers, broadcast
from .._rkhs.gram import GramRule, InnerProducts, K, add_rule, find_rule
from .._rkhs.kernel import Kernel
from .._runtime.checks import one_of
from .energies import diagonal_energy


class GaussianKernel(Kernel):
    """k(x, x′) = variance · exp(−½ Σ (x − x′)² / lengthscale²).

    Args:
        lengthscale: (..., d), in the units of x. A single number is shared by all dimensions.
        variance: (...), in the squared units of the function.

    Example:
        >>> GaussianKernel(lengthscale=2.0, variance=3.0)([[0.0], [2.0]]).numpy().round(2)
        array([[3.  , 1.82],
               [1.82, 3.  ]])
    """

    known_stationary = True

    def __init__(self, lengthscale: ArrayLike, variance: ArrayLike = 1.0) -> None:
        super().__init__(lengthscale, variance)

    @classmethod
    def from_sigma(cls, sigma: ArrayLike, c: ArrayLike) -> Self:
        """The paper's form, k = c · g(x, x′, sigma), from variances ``sigma`` (..., d) and ``c`` (...)."""
        widths = torch.atleast_1d(as_float(sigma, "sigma"))
        log_variance = as_float(c, "c").to(widths).log() + log_peak(widths)
        kernel = cls(widths.sqrt(), log_variance.exp())
        # What c means depends on d, so this kernel serves no other dimension.
        kernel._shares_lengthscale = False
        return kernel

    @property
    def sigma(self) -> Tensor:
        """The kernel's own width, lengthscale²."""
        return self.lengthscale.square()

    def correlation(self, x: Tensor, other: Tensor) -> Tensor:
        squares = x.square().sum(-1)[..., :, None] + other.square().sum(-1)[..., None, :]
        return (x @ other.mT - 0.5 * squares).clamp(LOG_FLOOR, 0).exp()

    _correlations = correlation


def log_peak(sigma: Tensor) -> Tensor:
    """log g(v, v, sigma): the height of a normal density with variances ``sigma`` (..., d)."""
    return -0.5 * (2 * math.pi * sigma).log().sum(-1)


class GaussianBasis(Basis):
    """m Gaussians, each with its own center and its own width in every dimension.

    Args:
        centers: (..., m, d), in the units of x.
        sigma: (..., m, d), or broadcastable to it. These are variances, in the squared units of x.
        scale: "area" for the normal densities g(x, centers[i], sigma[i]); "height" for a peak of 1.
            Unit-area values underflow as d grows, so the models use heights.

    Example:
        >>> GaussianBasis(centers=[[0.0], [2.0]], sigma=[[1.0], [4.0]], scale="height")([[0.0]]).numpy().round(2)
        array([[1.  , 0.61]])
    """

    def __init__(self, centers: ArrayLike, sigma: ArrayLike, scale: str = "area") -> None:
        super().__init__(centers, sigma)
        self.scale = one_of("scale", scale, ("area", "height"))

    @classmethod
    def from_unconstrained(
        cls, kernel: Kernel, centers: ArrayLike, log_width: ArrayLike, scale: str = "area"
    ) -> Self:
        """A basis whose widths ``kernel`` permits, for any real ``log_width`` (..., m, d).

        Zero gives the kernel's own width. For the Gaussian kernel, sigma = lengthscale² (1 + e^log_width) / 2.
        ``centers`` and ``scale`` are as for the class.
        """
        centers = as_centers(centers)
        centers, log_width = broadcast(centers, as_float(log_width, "log_width").to(centers), "log_width")
        kernel.check_features(centers.shape[-1])
        return cls(centers, find_rule(type(kernel), cls).widths(kernel, log_width), scale)

    def __repr__(self) -> str:
        return f"GaussianBasis(centers and sigma of shape {tuple(self.centers.shape)}, scale={self.scale!r})"

    def _log_height(self) -> Tensor | float:
        return log_peak(self.sigma) if self.scale == "area" else 0.0

    def _gaussian_precision(self) -> Tensor:
        return 1 / self.sigma

    def _expansion(self, origin: Tensor | None = None) -> Expansion:
        # Expanding (x − v)² cancels badly far from the origin and in float32, so avoid both.
        centers = self.centers.double()
        origin = centers.detach().sum(-2, keepdim=True) / max(1, centers.shape[-2]) if origin is None else origin
        offset = centers - origin
        curvature = -0.5 / self.sigma.double()
        slope = curvature * offset
        constant = (slope * offset).sum(-1) + self._log_height()

        def terms(x: Tensor) -> Tensor:
            x = (x - origin).mT.contiguous()
            return torch.cat([x * x, x, torch.ones_like(x[..., :1, :])], -2)

        return Expansion(torch.cat([curvature, -2 * slope, constant[..., None]], -1), terms)


def unit_height(basis_type: type[Basis], centers: Tensor, sigma: Tensor, **further: Tensor) -> Basis:
    if basis_type is GaussianBasis:
        return GaussianBasis(centers, sigma, "height")
    return basis_type(centers, sigma, **further)


class GaussianBasisRule(GramRule[K, GaussianBasis]):
    """Axis-aligned Gaussians under some kernel."""

    basis_type = GaussianBasis

    def basis(self, kernel: K, centers: Tensor, widths: Tensor, **further: Tensor) -> GaussianBasis:
        return GaussianBasis(centers, widths, scale="height")


class GaussianRule(GaussianBasisRule[GaussianKernel]):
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


def in_lengthscales(kernel: Kernel, basis: Basis) -> tuple[Tensor, Tensor]:
    """The centers, from the first of them, and σᵢ/σ."""
    lengthscale = kernel.lengthscale.to(basis.centers)[..., None, :]
    return (basis.centers - basis.centers.detach()[..., :1, :]) / lengthscale, basis.sigma / lengthscale.square()


def from_energy(
    kernel: Kernel, basis: Basis, energy: Tensor, log_size: Tensor, permitted: Tensor
) -> InnerProducts:
    """``log_size`` (..., m) is log ∏ wᵢ, or the log determinant of a covariance measured in lengthscales."""
    # Normalizing by the computed diagonal makes it exactly 1.
    half_energy = 0.5 * energy.diagonal(dim1=-2, dim2=-1)
    correlation = (half_energy[..., :, None] + half_energy[..., None, :] - energy).clamp(min=_floor(energy)).exp()
    constant = 0.5 * math.log(2) * basis.centers.shape[-1] - kernel.variance.to(energy).log()[..., None]
    return InnerProducts(correlation, 0.5 * (log_size + constant) - half_energy + basis._log_height(), permitted)


def _floor(like: Tensor) -> float:
    return LOG_FLOOR if like.dtype == torch.float64 else -math.inf


add_rule(GaussianKernel, GaussianRule())
