"""Matérn kernels, and their inner products with Gaussian and with spline basis functions.

In one dimension, with ν = p − ½, unit variance and λ = √(2ν)/lengthscale, the spectral density is
a λ^(2p−1) / (λ² + ω²)^p, where a = 2, 4, 16/3. With lengths measured in 1/λ, therefore,

    ⟨u, w⟩ = Σₖ C(p, k) ∫ u⁽ᵏ⁾ w⁽ᵏ⁾ dx / a,   k = 0, ..., p

Any width is permitted. The kernel and the bases are products over dimensions, and so are the inner products.
"""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._rkhs.basis import LOG_FLOOR, Basis
from .._rkhs.gram import GramRule, InnerProducts, add_rule, product_over_dimensions
from .._rkhs.kernel import Kernel
from .gaussian import GaussianBasis, GaussianBasisRule

_CONSTANTS = {1: 2.0, 2: 4.0, 3: 16 / 3}
HALF_INTEGERS = 0.5, 1.5, 2.5
KNOT_SPACING = math.sqrt(3)
"""In standard deviations."""


class MaternKernel(Kernel):
    """The product over dimensions of one-dimensional Matérn kernels.

    In one dimension it is the usual Matérn kernel. In several it is not ``RadialMaternKernel``, which most
    libraries mean: it falls off faster along diagonals than along the axes, and its functions are as rough along
    each axis as the one-dimensional ones.

    Args:
        lengthscale, variance: As for ``GaussianKernel``.
        nu: 0.5, 1.5 or 2.5.

    Example:
        >>> MaternKernel(1.0, nu=0.5)([[0.0]], [[1.0], [2.0]]).numpy().round(2)
        array([[0.37, 0.14]])
    """

    known_stationary = True

    def __init__(self, lengthscale: ArrayLike, variance: ArrayLike = 1.0, nu: float = 1.5) -> None:
        if nu not in HALF_INTEGERS:
            raise ValueError(f"nu must be 0.5, 1.5 or 2.5; got {nu!r}. For another, use RadialMaternKernel.")
        super().__init__(lengthscale, variance)
        self.nu = float(nu)

    def correlation(self, x: Tensor, other: Tensor) -> Tensor:
        total = x.new_ones(())
        for j in range(x.shape[-1]):
            r = math.sqrt(2 * self.nu) * (x[..., :, None, j] - other[..., None, :, j]).abs()
            total = total * matern_profile(r, self.nu)
        return total

    _correlations = correlation

    def spectral_density(self, omega: Tensor) -> Tensor:
        """Along one input, at ``omega``; see ``SpectralKernel``."""
        return (2 * self.nu + omega.square()) ** -round(self.nu + 0.5)


def matern_profile(r: Tensor, nu: float) -> Tensor:
    """The correlation at distances in lengthscale/√(2ν), for one of the ``HALF_INTEGERS``."""
    decay = (-r).clamp(min=LOG_FLOOR).exp()
    if nu == 0.5:
        return decay
    return decay * (1 + r if nu == 1.5 else 1 + r + r * r / 3)


class SplineBasis(Basis):
    """Products of cubic B-splines with a peak of 1, for the Matérn kernels. Each is 0 beyond 2√3 √sigma.

    Args:
        centers: (..., m, d), in the units of x.
        sigma: (..., m, d), or broadcastable to it: the variances of the splines, taken as densities.

    Example:
        >>> SplineBasis([[0.0]], sigma=1 / 3)([[0.0], [1.0], [2.0]]).T.numpy().round(2)
        array([[1.  , 0.25, 0.  ]])
    """

    def __init__(self, centers: ArrayLike, sigma: ArrayLike) -> None:
        super().__init__(centers, sigma)

    def profile(self, z: Tensor) -> Tensor:
        return spline(z / KNOT_SPACING, 0)


def spline(t: Tensor, order: int) -> Tensor:
    """A derivative of ¼(2 − |t|)₊³ − (1 − |t|)₊³, whose knots are −2, ..., 2."""
    outer, inner = ((edge - t.abs()).clamp(min=0) for edge in (2, 1))
    power = 3 - order
    values = 0.25 * outer**power - inner**power if power else 0.25 * outer.sign() - inner.sign()
    return math.perm(3, order) * (values * -t.sign() if order % 2 else values)


class MaternGaussianRule(GaussianBasisRule[MaternKernel]):
    """With s = σᵢ + σⱼ, ∫ uᵢ⁽ᵏ⁾ uⱼ⁽ᵏ⁾ = (−∂²/∂Δ²)ᵏ g(Δ, 0, s) = (−1/s)ᵏ He₂ₖ(Δ/√s) g(Δ, 0, s) at unit area."""

    def inner_products(self, kernel: MaternKernel, basis: GaussianBasis) -> InnerProducts:
        p, centers, sigma, valid = _rescaled(kernel, basis)
        total = sigma[..., :, None] + sigma[..., None, :]
        z2 = (centers[..., :, None] - centers[..., None, :]).square() / total
        hermite = [lambda: 1 - z2, lambda: (z2 - 6) * z2 + 3, lambda: 15 - ((z2 - 15) * z2 + 45) * z2]
        series = 1 + sum(math.comb(p, k) * hermite[k - 1]() / total**k for k in range(1, p + 1))
        root = sigma.sqrt()
        overlap = (
            (root[..., :, None] * root[..., None, :])
            * (2 * math.pi / total).sqrt()
            * (-0.5 * z2).clamp(min=LOG_FLOOR).exp()
        )
        return product_over_dimensions(series * overlap / _CONSTANTS[p], kernel, valid, basis._log_height())


class MaternSplineRule(GramRule[MaternKernel, SplineBasis]):
    """Between the ten knots of two splines, the integrand is a polynomial that four Gauss nodes get exactly."""

    basis_type = SplineBasis

    def gram_terms(self, n_basis: int, n_features: int) -> int:
        return 200 * n_basis**2 * n_features

    def inner_products(self, kernel: MaternKernel, basis: SplineBasis) -> InnerProducts:
        p, centers, sigma, valid = _rescaled(kernel, basis)
        spacing = KNOT_SPACING * sigma.sqrt()
        knots = centers[..., None] + spacing[..., None] * torch.arange(-2, 3, device=centers.device)
        knots = (
            torch.cat(torch.broadcast_tensors(knots[..., :, None, :], knots[..., None, :, :]), -1).sort(-1).values
        )
        nodes, weights = map(centers.new_tensor, np.polynomial.legendre.leggauss(4))
        half = 0.5 * knots.diff(dim=-1)[..., None]
        x = (knots[..., :-1, None] + half * (1 + nodes)).flatten(-2)
        # The nodes of the pair (j, i) are those of (i, j), so each spline is evaluated once.
        centers, spacing, products = centers[..., None, None], spacing[..., None, None], []
        for k in range(p + 1):
            derivative = spline((x - centers) / spacing, k) / spacing**k
            products.append(math.comb(p, k) * derivative * derivative.transpose(-3, -2))
        grams = (sum(products) * (half * weights).flatten(-2)).sum(-1)
        return product_over_dimensions(grams / _CONSTANTS[p], kernel, valid)


def _rescaled(kernel: MaternKernel, basis: Basis) -> tuple[int, Tensor, Tensor, Tensor]:
    """p; the centers and the widths (..., d, m), with lengths in 1/λ; and where those are permitted."""
    rate = math.sqrt(2 * kernel.nu) / kernel.lengthscale.to(basis.centers)[..., None, :]
    centers, sigma = (basis.centers - basis.centers.detach()[..., :1, :]) * rate, basis.sigma * rate.square()
    return round(kernel.nu + 0.5), centers.mT, torch.where(sigma > 0, sigma, 1.0).mT, (sigma > 0).all(-1).all(-1)


add_rule(MaternKernel, MaternGaussianRule())
add_rule(MaternKernel, MaternSplineRule())
