"""The polynomial kernel, with powers of linear functions as the basis."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._rkhs.basis import Basis, as_centers
from .._rkhs.gram import GramRule, InnerProducts, add_rule, from_gram, require_finite_basis
from .._rkhs.kernel import Kernel
from .._runtime.checks import whole_number


class PolynomialKernel(Kernel):
    """k(x, x′) = variance · (offset + Σ x x′ / lengthscale²)^degree. Use it with ``basis="polynomial"``.

    It depends on where the origin is, so center the inputs.

    Args:
        lengthscale, variance: As for ``GaussianKernel``.
        degree, offset: A whole number, and one of at least 0. They are not fitted.

    Example:
        >>> PolynomialKernel(degree=2, offset=1.0)([[1.0]], [[2.0]]).item()
        9.0
    """

    _decays = False

    def __init__(
        self, lengthscale: ArrayLike = 1.0, variance: ArrayLike = 1.0, degree: int = 2, offset: float = 0.0
    ) -> None:
        if not offset >= 0:
            raise ValueError(f"offset cannot be negative; got {offset!r}.")
        super().__init__(lengthscale, variance)
        self.degree, self.offset = whole_number("degree", degree), float(offset)

    def _covariance(self, x: Tensor, other: Tensor) -> Tensor:
        products = x / self.lengthscale.to(x).square()[..., None, :] @ other.mT
        return self.variance.to(x)[..., None, None] * (self.offset + products) ** self.degree

    def variance_at(self, x: Tensor) -> Tensor:
        squares = (x / self.lengthscale[..., None, :]).square().sum(-1)
        return self.variance[..., None] * (self.offset + squares) ** self.degree


class PolynomialBasis(Basis):
    """uᵢ(x) = (offset + xᵀzᵢ)^degree. It has no widths.

    Args:
        directions: z, (..., m, d). In a model, z = centers / lengthscale², so that "centers" has the units of x.
        degree, offset: The kernel's.

    Example:
        >>> PolynomialBasis([[1.0], [2.0]], degree=2)([[3.0]]).tolist()
        [[9.0, 36.0]]
    """

    def __init__(self, directions: ArrayLike, degree: int = 2, offset: float = 0.0) -> None:
        directions = as_centers(directions)
        super().__init__(directions, torch.ones_like(directions))
        self.degree, self.offset = whole_number("degree", degree), float(offset)

    def _values(self, x: Tensor) -> Tensor:
        return (self.offset + x @ self.centers.mT) ** self.degree


class PolynomialRule(GramRule[PolynomialKernel, PolynomialBasis]):
    """uᵢ = k(·, lengthscale² zᵢ) / variance, so the reproducing property gives the inner products."""

    basis_type = PolynomialBasis
    has_widths, follows_kernel = False, True

    def inner_products(self, kernel: PolynomialKernel, basis: PolynomialBasis) -> InnerProducts:
        points = basis.centers * self.kernel_sigma(kernel, basis.centers)
        return from_gram(kernel(points) / kernel.variance.to(points).square()[..., None, None])

    def check(self, kernel: PolynomialKernel, basis: PolynomialBasis) -> None:
        require_finite_basis(basis.centers)
        if (kernel.degree, kernel.offset) != (basis.degree, basis.offset):
            raise ValueError("The basis must have the kernel's degree and offset.")

    def basis(
        self, kernel: PolynomialKernel, centers: Tensor, widths: Tensor, **further: Tensor
    ) -> PolynomialBasis:
        return PolynomialBasis(centers / self.kernel_sigma(kernel, centers), kernel.degree, kernel.offset)


add_rule(PolynomialKernel, PolynomialRule())
