"""Pairs of a kernel and a basis that users add."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._core.parameter import one_by_one
from .._rkhs.basis import Basis
from .._rkhs.gram import (
    GramRule,
    InnerProducts,
    add_rule,
    from_gram,
    known_rules,
)
from .._rkhs.kernel import Kernel
from .gaussian import GaussianBasis, unit_height
from .grid import GridRule
from .profiles import has_profile, transform_of
from .rational import RationalQuadraticKernel
from .rotated import RotatedBasis
from .spectral import SpectralRule

InnerProduct = Callable[[Any, Any], Tensor]


def register_pair(
    kernel_type: type[Kernel],
    basis_type: type[Basis],
    inner_product: InnerProduct | None = None,
    *,
    min_ratio: float = 0.0,
) -> None:
    """Make a kind of kernel work with a kind of basis, everywhere in the package. Test it with ``check_pair``.

    Args:
        kernel_type, basis_type: Subclasses of ``Kernel`` and ``Basis``, at least one of them your own.
        inner_product: Takes a kernel and a basis, without batch dimensions, to G[i,j] = ⟨uᵢ, uⱼ⟩, (m, m). The
            basis functions have a peak of 1. Without it, inner products come from the kernel's spectral density
            if the basis is a smooth ``profile``, and else from a grid, in up to three dimensions.
        min_ratio: Widths must exceed this share of lengthscale², from 0 up to, but not including, 1.

    Example:
        >>> class Logistic(Basis):
        ...     def profile(self, z):
        ...         return torch.cosh(z) ** -2
        >>> register_pair(MaternKernel, Logistic)
        >>> gram(MaternKernel(0.5), Logistic([[0.0], [1.0]], sigma=1.0)).shape
        torch.Size([2, 2])
    """
    given: list[tuple[str, object, type]] = [
        ("kernel_type", kernel_type, Kernel),
        ("basis_type", basis_type, Basis),
    ]
    for name, kind, base in given:
        if not (isinstance(kind, type) and issubclass(kind, base) and kind is not base):
            raise TypeError(f"{name} must be a subclass of {base.__name__}; got {kind!r}.")
    if basis_type.parameters[:2] != Basis.parameters and basis_type is not RotatedBasis:
        raise ValueError(f"The parameters of {basis_type.__name__} must begin with *Basis.parameters.")
    if without := [p.name for p in basis_type.parameters[2:] if p.prior is None]:
        raise ValueError(f"A basis's parameter needs a default prior, and {without[0]!r} has none.")
    if with_axes := [p.name for p in basis_type.parameters if p.own_axes]:
        raise ValueError(
            f"A basis's parameter may have only the axes 'basis' and 'feature', unlike {with_axes[0]!r}."
        )
    if not 0 <= min_ratio < 1:
        raise ValueError(f"min_ratio must be at least 0 and below 1; got {min_ratio!r}.")
    ours = all(kind.__module__.startswith("pyro_msgp.") for kind in (kernel_type, basis_type))
    if ours and not isinstance(known_rules().get((kernel_type, basis_type)), UserRule | GridRule | None):
        raise ValueError("That pair is built in, and cannot be replaced. Subclass the kernel to give it another.")
    if inner_product is not None:
        add_rule(kernel_type, UserRule(basis_type, inner_product, min_ratio))
    elif _is_product_of_spectra(kernel_type) and _has_spectrum(basis_type):
        add_rule(kernel_type, SpectralRule(basis_type, max(min_ratio, getattr(kernel_type, "min_ratio", 0))))
    else:
        add_rule(kernel_type, GridRule(basis_type, min_ratio))


def _is_product_of_spectra(kernel_type: type[Kernel]) -> bool:
    return hasattr(kernel_type, "spectral_density") and not issubclass(kernel_type, RationalQuadraticKernel)


def _has_spectrum(basis_type: type[Basis]) -> bool:
    return basis_type is GaussianBasis or (has_profile(basis_type) and transform_of(basis_type).is_smooth)


@dataclass(frozen=True)
class UserRule(GramRule[Kernel, Basis]):
    basis_type: type[Basis]
    function: InnerProduct
    min_ratio: float = 0.0

    may_fail, batch = True, 4

    def basis(self, kernel: Kernel, centers: Tensor, widths: Tensor, **further: Tensor) -> Basis:
        return unit_height(self.basis_type, centers, widths, **further)

    def inner_products(self, kernel: Kernel, basis: Basis) -> InnerProducts:
        kernel_width = self.kernel_sigma(kernel, basis.sigma)
        wide = basis.sigma > self.min_ratio * kernel_width
        further = {p.name: getattr(basis, p.name) for p in basis.declared_parameters()[2:]}
        permitted = self.basis(kernel, basis.centers, torch.where(wide, basis.sigma, kernel_width), **further)
        correlation, log_norm, finite = from_gram(one_by_one(self._gram, kernel, permitted))
        return InnerProducts(correlation, log_norm + basis._log_height(), finite & wide.all(-1).all(-1))

    def _gram(self, kernel: Kernel, basis: Basis) -> Tensor:
        gram, m = self.function(kernel, basis), len(basis.centers)
        if not isinstance(gram, Tensor) or gram.shape != (m, m):
            raise ValueError(f"The registered inner product must return a tensor of shape ({m}, {m}).")
        return gram.to(basis.centers)
