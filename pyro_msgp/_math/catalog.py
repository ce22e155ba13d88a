"""The built-in kernels, bases and pairs, and the names that users give them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from .._numpy.arguments import one_of
from .basis import Basis
from .foreign import FunctionKernel, RationalQuadraticKernel, from_foreign, plain_function
from .gaussian_basis import GaussianBasis
from .gaussian_pair import GaussianPair
from .grid import GridPair
from .kernels import GaussianKernel, Kernel
from .matern import MaternGaussianPair, MaternKernel, MaternSplinePair
from .pairs import add_pair, as_gram, inner_products
from .periodic import PeriodicKernel, PeriodicPair, WrappedBasis
from .polynomial import PolynomialBasis, PolynomialKernel, PolynomialPair
from .rotated_basis import RotatedBasis
from .rotated_pair import RotatedPair
from .sections import SectionBasis, SectionPair
from .spline import SplineBasis

KERNELS: dict[str, Callable[[Tensor], Kernel]] = {
    "gaussian": GaussianKernel,
    "matern12": partial(MaternKernel, nu=0.5),
    "matern32": partial(MaternKernel, nu=1.5),
    "matern52": partial(MaternKernel, nu=2.5),
    "rational_quadratic": RationalQuadraticKernel,
}

BASES: dict[str, type[Basis]] = {
    "axis": GaussianBasis,
    "rotated": RotatedBasis,
    "tied": GaussianBasis,
    "kernel": SectionBasis,
    "spline": SplineBasis,
    "wrapped": WrappedBasis,
    "polynomial": PolynomialBasis,
}

add_pair(GaussianKernel, GaussianPair())
add_pair(GaussianKernel, RotatedPair())
add_pair(MaternKernel, MaternGaussianPair())
add_pair(MaternKernel, MaternSplinePair())
add_pair(PeriodicKernel, PeriodicPair())
add_pair(PolynomialKernel, PolynomialPair())
# ``Basis`` and ``Kernel`` here stand for any.
add_pair(RationalQuadraticKernel, GridPair(Basis))
add_pair(FunctionKernel, GridPair(Basis))
add_pair(Kernel, SectionPair())


def gram(kernel: Any, basis: Basis) -> Tensor:
    """The inner products G[i,j] = ⟨uᵢ, uⱼ⟩ in the kernel's RKHS, of shape (..., m, m).

    For Gaussians of unit area, G = U_Ψ / c with U_Ψ[i,j] = g(vᵢ, vⱼ, σᵢ + σⱼ − σ). It is the precision
    matrix of the weights. ``kernel`` may also be a ``pyro.contrib.gp`` kernel or a covariance function. A basis
    outside the RKHS, such as one that is too narrow, raises a ``ValueError``.
    """
    return as_gram(inner_products(kernel_for(kernel, basis), basis, validate=True))


def kernel_for(kernel: Any, basis: Any) -> Kernel:
    if not isinstance(basis, Basis):
        raise TypeError(f"Expected a kernel and then a basis; the second is a {type(basis).__name__}.")
    return as_kernel(kernel, basis.centers)


def as_kernel(kernel: Any, X: Tensor) -> Kernel:
    """``X`` holds points at which the kernel will be used."""
    if isinstance(kernel, Kernel):
        return kernel
    if isinstance(kernel, type) or not callable(kernel):
        raise TypeError(
            f"kernel must be a kernel, such as GaussianKernel(1.0), or a covariance function; got {kernel!r}."
        )
    return from_foreign(kernel, X)


def find_basis(basis: Any) -> type[Basis]:
    """The class for a name, a class or an instance."""
    kind = basis if isinstance(basis, type) else type(basis)
    return kind if issubclass(kind, Basis) else BASES[one_of("basis", basis, BASES)]


def find_kernel(kernel: Any, spread: Tensor, X: Tensor) -> Kernel:
    """A checked kernel for the rows ``X``, whose columns have this ``spread``, on their device."""
    if isinstance(kernel, str):
        return KERNELS[one_of("kernel", kernel, KERNELS)](spread)
    kernel = as_kernel(kernel, X)
    kernel._check_features(len(spread))
    kernel._check_values()
    if kernel._batch_shape:
        raise ValueError(f"The kernel must have no batch shape; got {tuple(kernel._batch_shape)}.")
    return kernel._replace(**{key: value.detach().to(spread) for key, value in kernel._parameters().items()})


def with_function(kernel: Kernel, function: Any) -> Kernel:
    """A loaded kernel, with the function that its file could not hold."""
    if not isinstance(kernel, FunctionKernel):
        return kernel
    return kernel._replace(function=plain_function(function, kernel.lengthscale.device))
