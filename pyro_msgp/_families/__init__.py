"""The built-in kernels and bases with their Gram rules, a file for each family, and the way to add one."""

from .catalog import gram
from .checking import check_pair
from .extending import register_pair
from .gaussian import GaussianBasis, GaussianKernel
from .matern import MaternKernel, SplineBasis
from .periodic import PeriodicKernel, WrappedBasis
from .polynomial import PolynomialBasis, PolynomialKernel
from .radial import RadialMaternKernel
from .rational import RationalQuadraticKernel
from .rotated import RotatedBasis
from .series import LinearKernel
from .spectral import SpectralKernel

__all__ = [
    "GaussianBasis",
    "GaussianKernel",
    "LinearKernel",
    "MaternKernel",
    "PeriodicKernel",
    "PolynomialBasis",
    "PolynomialKernel",
    "RadialMaternKernel",
    "RationalQuadraticKernel",
    "RotatedBasis",
    "SpectralKernel",
    "SplineBasis",
    "WrappedBasis",
    "check_pair",
    "gram",
    "register_pair",
]
