"""The polynomial kernel, with powers of linear functions as the basis."""

from typing import Any

import torch
from torch import Tensor

from .._numpy.arguments import whole_number
from .basis import Basis, as_centers
from .kernels import Kernel
from .pairs import InnerProducts, Pair, from_gram, require_finite


class PolynomialKernel(Kernel):
    """k(x, x′) = variance · (offset + Σ x x′ / lengthscale²)^degree. Use it with ``basis="polynomial"``.

    It depends on where the origin is, so center the inputs. ``degree`` and ``offset`` are not fitted.
    """

    _decays = False

    def __init__(self, lengthscale: Any = 1.0, variance: Any = 1.0, degree: int = 2, offset: float = 0.0) -> None:
        if not offset >= 0:
            raise ValueError(f"offset cannot be negative; got {offset!r}.")
        super().__init__(lengthscale, variance)
        self.degree, self.offset = whole_number("degree", degree), float(offset)

    def _covariance(self, x: Tensor, other: Tensor) -> Tensor:
        products = x / self.lengthscale.to(x).square()[..., None, :] @ other.mT
        return self.variance.to(x)[..., None, None] * (self.offset + products) ** self.degree

    def _diagonal(self, x: Tensor) -> Tensor:
        squares = (x / self.lengthscale[..., None, :]).square().sum(-1)
        return self.variance[..., None] * (self.offset + squares) ** self.degree


class PolynomialBasis(Basis):
    """uᵢ(x) = (offset + xᵀzᵢ)^degree, for ``directions`` z of shape (..., m, d). It has no widths.

    In a model, z = centers / lengthscale², so that the site "centers" is in the units of x.
    """

    def __init__(self, directions: Any, degree: int = 2, offset: float = 0.0) -> None:
        directions = as_centers(directions)
        super().__init__(directions, torch.ones_like(directions))
        self.degree, self.offset = whole_number("degree", degree), float(offset)

    def _values(self, x: Tensor) -> Tensor:
        return (self.offset + x @ self.centers.mT) ** self.degree


class PolynomialPair(Pair):
    """uᵢ = k(·, lengthscale² zᵢ) / variance, so the reproducing property gives the inner products."""

    basis_type = PolynomialBasis
    has_widths = False

    def inner_products(self, kernel: PolynomialKernel, basis: PolynomialBasis) -> InnerProducts:
        points = basis.centers * self.kernel_sigma(kernel, basis.centers)
        return from_gram(kernel(points) / kernel.variance.to(points).square()[..., None, None])

    def check(self, kernel: PolynomialKernel, basis: PolynomialBasis) -> None:
        require_finite(basis.centers)
        if (kernel.degree, kernel.offset) != (basis.degree, basis.offset):
            raise ValueError("The basis must have the kernel's degree and offset.")

    def basis(self, kernel: PolynomialKernel, centers: Tensor, widths: Tensor) -> PolynomialBasis:
        return PolynomialBasis(centers / self.kernel_sigma(kernel, centers), kernel.degree, kernel.offset)
