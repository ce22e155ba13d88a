"""The rational quadratic kernel: Gaussian kernels, mixed over a precision that has a gamma distribution."""

import math
from dataclasses import dataclass

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._core.parameter import Parameter
from .._rkhs.basis import Basis
from .._rkhs.gram import GramRule, InnerProducts, add_rule
from .._rkhs.kernel import Kernel
from .gaussian import GaussianBasis
from .grid import GridRule
from .spectral import SpectralRule

_NODES, _DEPTH = 16, 13.0
"""The mixture is summed at so many precisions, as far as where it has fallen by so many nats. From alpha = 0.3 to
100, that is within 10⁻³ of the Bessel function, and mostly 10⁻⁵."""


class RationalQuadraticKernel(Kernel):
    """k = variance · (1 + r² / 2 alpha)^−alpha, with r in lengthscales.

    Args:
        lengthscale, variance: As for ``GaussianKernel``.
        alpha: (...). The larger it is, the nearer the kernel is to the Gaussian one.

    Example:
        >>> RationalQuadraticKernel(1.0, alpha=1.0)([[0.0]], [[2.0]]).numpy().round(2)
        array([[0.33]])
    """

    parameters = (*Kernel.parameters, Parameter("alpha", positive=True))
    known_stationary = True
    alpha: Tensor

    def __init__(self, lengthscale: ArrayLike, variance: ArrayLike = 1.0, alpha: ArrayLike = 2.0) -> None:
        super().__init__(lengthscale, variance, alpha=alpha)

    def correlation(self, x: Tensor, other: Tensor) -> Tensor:
        alpha = self.alpha.to(x)[..., None, None]
        squares = sum((x[..., :, None, j] - other[..., None, :, j]).square() for j in range(x.shape[-1]))
        return (-alpha * (squares / (2 * alpha)).log1p()).exp()

    _correlations = correlation

    def spectral_density(self, omega: Tensor) -> Tensor:
        """For one input, at ``omega``; see ``SpectralKernel``. It is that of unit variance."""
        alpha, half_square = self.alpha, (0.5 * omega.square()).clamp(min=1e-12)
        # At the log precision t, the integrand is exp((alpha − ½) t − alpha eᵗ − ½ω² e⁻ᵗ).
        with torch.no_grad():
            curvature = ((alpha - 0.5).square() + 4 * alpha * half_square).sqrt()
            rising, falling = (curvature + alpha - 0.5) / 2 + 1e-14, (curvature - alpha + 0.5) / 2 + 1e-14
            mode = (rising / alpha).log()
            low, high = mode - _reach(falling, rising), mode + _reach(rising, falling)
            step = (high - low) / _NODES
            t = low + step * (torch.arange(_NODES, device=omega.device).to(omega)[:, None] + 0.5)
            precision = t.exp()
        constant = alpha * alpha.log() - alpha.lgamma() + 0.5 * math.log(2 * math.pi)
        exponent = (alpha - 0.5) * t - alpha * precision - half_square / precision + constant
        return step * exponent.exp().sum(0)


def _reach(steep: Tensor, gentle: Tensor) -> Tensor:
    """A u at which steep · (eᵘ − 1 − u) + gentle · (e⁻ᵘ − 1 + u) has passed ``_DEPTH``."""
    by_steep, by_gentle = (_DEPTH / each + (2 * _DEPTH / each).sqrt() for each in (steep, gentle))
    both = _DEPTH / (steep + gentle)
    return by_steep.log1p().minimum(by_gentle).minimum(both + (2 * both).sqrt())


@dataclass(frozen=True)
class RationalRule(SpectralRule):
    """By the spectral density in one input. In more the kernel is no product over them, and takes the grid."""

    def for_inputs(self, lengthscales: Tensor) -> GramRule:
        return self if len(lengthscales) == 1 else self._grid

    def prepared(self, kernel: Kernel) -> Kernel:
        # 1/S has a kink at 0, so no number of nodes gives six digits. With 48, a fit to mcycle was off by 0.3%.
        return kernel.with_values(_nodes=96)

    def mass(self, kernel: Kernel, mesh: object = None) -> Tensor:
        return kernel.lengthscale.new_ones(())

    def check_features(self, n_features: int) -> None:
        self._grid.check_features(n_features)

    def inner_products(self, kernel: Kernel, basis: Basis) -> InnerProducts:
        if basis.n_inputs > 1:
            return self._grid.inner_products(kernel, basis)
        return super().inner_products(kernel, basis)

    def check(self, kernel: Kernel, basis: Basis) -> None:
        if basis.n_inputs > 1:
            return self._grid.check(kernel, basis)
        return super().check(kernel, basis)

    @property
    def _grid(self) -> GridRule:
        return GridRule(self.basis_type)


add_rule(RationalQuadraticKernel, RationalRule(GaussianBasis, min_ratio=0.5))
add_rule(RationalQuadraticKernel, GridRule(Basis))
