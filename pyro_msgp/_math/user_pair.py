"""Pairs that users add."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .basis import Basis
from .gaussian_basis import GaussianBasis
from .grid import GridPair, unit_height
from .kernels import Kernel
from .pairs import InnerProducts, Pair, add_pair, from_gram, known_pairs


def register_pair(
    kernel_type: type[Kernel],
    basis_type: type[Basis],
    inner_product: Callable[[Any, Any], Tensor] | None = None,
    *,
    min_ratio: float = 0.0,
) -> None:
    """Make a kind of kernel work with a kind of basis, everywhere in the package. Test it with ``check_pair``.

    Args:
        kernel_type, basis_type: Subclasses of ``Kernel`` and ``Basis``, at least one of them your own.
        inner_product: Takes a kernel and a basis, without batch dimensions, to G[i,j] = ⟨uᵢ, uⱼ⟩, (m, m). The
            basis functions have a peak of 1. Without it, inner products come from a grid, in up to three
            dimensions.
        min_ratio: Widths must exceed this share of lengthscale², from 0 up to, but not including, 1.
    """
    for name, kind, base in [("kernel_type", kernel_type, Kernel), ("basis_type", basis_type, Basis)]:
        if not (isinstance(kind, type) and issubclass(kind, base) and kind is not base):
            raise TypeError(f"{name} must be a subclass of {base.__name__}; got {kind!r}.")
    if not 0 <= min_ratio < 1:
        raise ValueError(f"min_ratio must be at least 0 and below 1; got {min_ratio!r}.")
    ours = all(kind.__module__.startswith(f"{__package__}.") for kind in (kernel_type, basis_type))
    if ours and not isinstance(known_pairs().get((kernel_type, basis_type)), UserPair | GridPair | None):
        raise ValueError("That pair is built in, and cannot be replaced. Subclass the kernel to give it another.")
    pair = (
        GridPair(basis_type, min_ratio)
        if inner_product is None
        else UserPair(basis_type, inner_product, min_ratio)
    )
    add_pair(kernel_type, pair)


@dataclass(frozen=True)
class UserPair(Pair):
    basis_type: type[Basis]
    function: Callable[[Any, Any], Tensor]
    min_ratio: float = 0.0

    def basis(self, kernel: Any, centers: Tensor, widths: Tensor) -> Basis:
        return unit_height(self.basis_type, centers, widths)

    def inner_products(self, kernel: Kernel, basis: Basis) -> InnerProducts:
        wide = basis.sigma > self.min_ratio * self.kernel_sigma(kernel, basis.sigma)
        sigma = torch.where(wide, basis.sigma, self.kernel_sigma(kernel, basis.sigma))
        correlation, log_norm, finite = from_gram(kernel._one_by_one(self._gram, basis.centers, sigma))
        log_height = basis._log_height() if isinstance(basis, GaussianBasis) else 0.0
        return InnerProducts(correlation, log_norm + log_height, finite & wide.all(-1).all(-1))

    def _gram(self, kernel: Kernel, centers: Tensor, sigma: Tensor) -> Tensor:
        gram, m = self.function(kernel, self.basis(kernel, centers, sigma)), len(centers)
        if not isinstance(gram, Tensor) or gram.shape != (m, m):
            raise ValueError(f"The registered inner product must return a tensor of shape ({m}, {m}).")
        return gram.to(centers)
