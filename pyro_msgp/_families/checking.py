"""The tests of a pair of a kernel and a basis."""

import contextlib
import copy
import math

import numpy as np
import torch
from torch import Tensor

from .._core.parameter import Scales
from .._rkhs.basis import CENTERS, Basis
from .._rkhs.family import Family
from .._rkhs.gram import (
    LOG_WIDTH,
    as_gram,
    find_rule,
    inner_products,
)
from .._rkhs.kernel import Kernel, KernelLike
from .catalog import kernel_for
from .gaussian import GaussianBasis
from .grid import POINTS, grid_around, grid_gram
from .profiles import has_profile
from .spectral import FINER, SpectralKernel, SpectralRule


def check_pair(kernel: KernelLike, basis: Basis | type[Basis], tolerance: float = 0.02) -> dict[str, float]:
    """Test the inner products of ``basis`` under ``kernel``. Any fault raises a ``ValueError`` that names it.

    Args:
        kernel: Without batch dimensions.
        basis: A few functions in one or two dimensions, without batch dimensions; or a class, to have some made.
        tolerance: The difference from the grid limit that is allowed, as a share of the norms.

    Returns:
        The size of each error: "symmetry", "definiteness", "gradients", "bound" (of Q ≤ K) and "grid". For a
        kernel with a spectral density, a fine quadrature takes the place of the grid.

    Example:
        >>> check_pair(MaternKernel(0.5), SplineBasis)["grid"] < 1e-3
        True
    """
    if isinstance(basis, type):
        basis = _example(kernel, basis)
    kernel = kernel_for(kernel, basis)
    if kernel.values_batch_shape() or basis.centers.ndim > 2 or basis.centers.dtype != torch.float64:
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
        prior = kernel.variance_at(grid).expand(len(grid))
        reference, limit = _limit(kernel, basis, grid)
        # Under a rough kernel the grid is still short of its limit, by about twice what its last points added.
        slack = 2 * (limit - _limit(kernel, basis, grid_around(basis, math.ceil(0.7 * points), 5).detach())[1])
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
            (((gram - limit).abs() - slack.abs()) / norms).max(),
            tolerance,
            f"G differs from {reference}: its diagonal is {(gram / limit).diag().median():.4g} times that",
        ),
    }
    faults = [
        f"{text} ({name}: {float(error):.2g})" for name, (error, most, text) in errors.items() if not error <= most
    ]
    if faults:
        raise ValueError(f"The pair fails. {'. '.join(faults)}.")
    return {name: max(0.0, float(error)) for name, (error, _, _) in errors.items()}


def _limit(kernel: Kernel, basis: Basis, grid: Tensor) -> tuple[str, Tensor]:
    """What the inner products are compared with: its name, and its Gram matrix."""
    if isinstance(kernel, SpectralKernel) and (isinstance(basis, GaussianBasis) or has_profile(type(basis))):
        # A grid cannot find a norm that lies where the density is tiny.
        rows = grid[:: 1 + len(grid) // 60] / kernel.lengthscale
        gap = float((kernel.correlation(rows, rows) - SpectralKernel.correlation(kernel, rows, rows)).abs().max())
        if not gap < 1e-3:
            raise ValueError(f"The pair fails: correlation differs by {gap:.2g} from the spectral density's.")
        finer = SpectralRule(type(basis)).inner_products(kernel.with_values(_nodes=FINER), basis)
        return "the spectral integral", as_gram(finer)
    for jitter in (1e-11, 1e-9, 1e-7):
        with contextlib.suppress(torch.linalg.LinAlgError):
            return "the grid limit", grid_gram(kernel, basis, grid, jitter)
    raise ValueError("The pair fails: the kernel itself is not positive definite, so check its correlation.")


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
    # Under a very smooth kernel, only wider functions than its own have a norm.
    for widening in (0, 1, 2, 3, 4, 5, 6, 0):
        feature_map = family.feature_map({CENTERS.name: centers, LOG_WIDTH.name: log_width + widening} | further)
        if not isinstance(family.rule, SpectralRule) or feature_map.inner_products().permitted:
            break
    return feature_map.basis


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
        by_autograd = (
            float(torch.autograd.grad(value, size, materialize_grads=True)[0]) if value.requires_grad else 0.0
        )
        with torch.no_grad():
            expected = float(summary(name, 1e-4 * direction) - summary(name, -1e-4 * direction)) / 2e-4
        error = abs(by_autograd - expected) / (0.1 + abs(expected))
        worst = error if not error <= worst else worst
    return worst
