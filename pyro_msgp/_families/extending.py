"""Pairs of a kernel and a basis that users add, and the tests of them."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.parameter import Scales, one_by_one
from .._rkhs.basis import CENTERS, Basis
from .._rkhs.family import Family
from .._rkhs.gram import (
    LOG_WIDTH,
    GramRule,
    InnerProducts,
    add_rule,
    as_gram,
    find_rule,
    from_gram,
    inner_products,
    known_rules,
)
from .._rkhs.kernel import Kernel, KernelLike
from .catalog import kernel_for
from .grid import POINTS, GridRule, grid_around, grid_gram, unit_height
from .rotated import RotatedBasis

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
            basis functions have a peak of 1. Without it, inner products come from a grid, in up to three
            dimensions.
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
    if not 0 <= min_ratio < 1:
        raise ValueError(f"min_ratio must be at least 0 and below 1; got {min_ratio!r}.")
    ours = all(kind.__module__.startswith("pyro_msgp.") for kind in (kernel_type, basis_type))
    if ours and not isinstance(known_rules().get((kernel_type, basis_type)), UserRule | GridRule | None):
        raise ValueError("That pair is built in, and cannot be replaced. Subclass the kernel to give it another.")
    rule = (
        GridRule(basis_type, min_ratio)
        if inner_product is None
        else UserRule(basis_type, inner_product, min_ratio)
    )
    add_rule(kernel_type, rule)


@dataclass(frozen=True)
class UserRule(GramRule[Kernel, Basis]):
    basis_type: type[Basis]
    function: InnerProduct
    min_ratio: float = 0.0

    may_fail = True

    def basis(self, kernel: Kernel, centers: Tensor, widths: Tensor, **further: Tensor) -> Basis:
        return unit_height(self.basis_type, centers, widths, **further)

    def inner_products(self, kernel: Kernel, basis: Basis) -> InnerProducts:
        own = self.kernel_sigma(kernel, basis.sigma)
        wide = basis.sigma > self.min_ratio * own
        further = {p.name: getattr(basis, p.name) for p in basis._declared()[2:]}
        permitted = self.basis(kernel, basis.centers, torch.where(wide, basis.sigma, own), **further)
        correlation, log_norm, finite = from_gram(one_by_one(self._gram, kernel, permitted))
        return InnerProducts(correlation, log_norm + basis._log_height(), finite & wide.all(-1).all(-1))

    def _gram(self, kernel: Kernel, basis: Basis) -> Tensor:
        gram, m = self.function(kernel, basis), len(basis.centers)
        if not isinstance(gram, Tensor) or gram.shape != (m, m):
            raise ValueError(f"The registered inner product must return a tensor of shape ({m}, {m}).")
        return gram.to(basis.centers)


def check_pair(kernel: KernelLike, basis: Basis | type[Basis], tolerance: float = 0.02) -> dict[str, float]:
    """Test the inner products of ``basis`` under ``kernel``. Any fault raises a ``ValueError`` that names it.

    Args:
        kernel: Without batch dimensions.
        basis: A few functions in one or two dimensions, without batch dimensions; or a class, to have some made.
        tolerance: The difference from the grid limit that is allowed, as a share of the norms.

    Returns:
        The size of each error: "symmetry", "definiteness", "gradients", "bound" (of Q ≤ K) and "grid".

    Example:
        >>> check_pair(MaternKernel(0.5), SplineBasis)["grid"] < 1e-3
        True
    """
    if isinstance(basis, type):
        basis = _example(kernel, basis)
    kernel = kernel_for(kernel, basis)
    if kernel._batch_shape() or basis.centers.ndim > 2 or basis.centers.dtype != torch.float64:
        raise ValueError("check_pair needs a kernel and a basis in float64, without batch dimensions.")
    if basis.centers.shape[-1] not in POINTS:
        raise ValueError("check_pair compares with a grid, so it needs at most three dimensions.")
    products = inner_products(kernel, basis, validate=True)
    if not products.permitted:
        raise ValueError("The pair fails: an inner product is not finite, or a squared norm is not positive.")
    gram, norm = as_gram(products).detach(), products.log_norm.detach().exp()
    correlation, norms = products.correlation.detach(), norm[:, None] * norm

    points = {1: 2500, 2: 55, 3: 15}[basis.centers.shape[-1]]
    grid = grid_around(basis, points, 5).detach()
    with torch.no_grad():
        values = basis(grid).mT / norm[:, None]
        explained = (values * (torch.linalg.pinv(correlation, hermitian=True, rtol=1e-10) @ values)).sum(0)
        prior = kernel._diagonal(grid).expand(len(grid))
        on_grid = grid_gram(kernel, basis, grid, 1e-11)
    errors = {
        "symmetry": ((correlation - correlation.mT).abs().max(), 1e-8, "G is not symmetric"),
        "definiteness": (-torch.linalg.eigvalsh(correlation)[0], 1e-9, "G is not positive definite"),
        "gradients": (_gradient_error(kernel, basis), 1e-3, "G's gradients differ from finite differences"),
        "bound": (
            ((explained - prior) / prior.mean()).max(),
            1e-4,
            "Q exceeds K on the diagonal, so G is too small",
        ),
        "grid": (
            ((gram - on_grid) / norms).abs().max(),
            tolerance,
            f"G differs from the grid limit: its diagonal is {(gram / on_grid).diag().median():.4g} times that",
        ),
    }
    faults = [
        f"{text} ({name}: {float(error):.2g})" for name, (error, most, text) in errors.items() if not error <= most
    ]
    if faults:
        raise ValueError(f"The pair fails. {'. '.join(faults)}.")
    return {name: max(0.0, float(error)) for name, (error, _, _) in errors.items()}


def _example(kernel: KernelLike, basis_type: type[Basis]) -> Basis:
    if not isinstance(kernel, Kernel):
        raise TypeError("With a covariance function or a Pyro kernel, pass a basis and not its class.")
    family = Family(kernel, find_rule(type(kernel), basis_type))
    random, lengthscale = np.random.default_rng(0), kernel.lengthscale
    centers = lengthscale * lengthscale.new_tensor(random.uniform(-1, 1, (3, len(lengthscale))))
    log_width = lengthscale.new_tensor(random.uniform(-0.3, 0.3, family.rule.width_shape(*centers.shape)))
    # Functions as wide as the kernel suit cells that are several times wider.
    scales = Scales(10 * lengthscale, 3 * lengthscale, kernel.variance.sqrt(), centers)
    further = {p.name: family.typical(p, scales) for p in family.further_parameters}
    return family.feature_map({CENTERS.name: centers, LOG_WIDTH.name: log_width} | further).basis


def _gradient_error(kernel: Kernel, basis: Basis) -> float:
    """The worst disagreement, over the parameters, about the derivative along a random direction."""
    rule, random = find_rule(type(kernel), type(basis)), np.random.default_rng(0)
    steps = {name: value.detach() for name, value in (kernel.get_params() | basis.get_params()).items()}
    steps[CENTERS.name] = basis.sigma.detach().sqrt()
    mix = basis.centers.new_tensor(random.uniform(0.5, 1, (len(basis.centers),) * 2))

    def summary(name: str, shift: Tensor) -> Tensor:
        moved_kernel, moved_basis = copy.copy(kernel), copy.copy(basis)
        owner = moved_kernel if name in kernel.get_params() else moved_basis
        setattr(owner, name, getattr(owner, name).detach() + shift)
        if hasattr(moved_basis, "period"):
            moved_basis.period = moved_kernel.period.expand_as(basis.period)  # type: ignore[attr-defined]
        correlation, log_norm, _ = rule.inner_products(moved_kernel, moved_basis)
        return (mix * correlation).mean() + log_norm.mean()

    worst = 0.0
    for name, step in steps.items():
        direction = step * (1 if step.ndim == 3 else step.new_tensor(random.uniform(0.2, 1, step.shape)))
        size = step.new_zeros((), requires_grad=True)
        with torch.enable_grad():
            value = summary(name, size * direction)
        found = float(torch.autograd.grad(value, size, materialize_grads=True)[0]) if value.requires_grad else 0.0
        with torch.no_grad():
            expected = float(summary(name, 1e-4 * direction) - summary(name, -1e-4 * direction)) / 2e-4
        error = abs(found - expected) / (0.1 + abs(expected))
        worst = error if not error <= worst else worst
    return worst
