"""Tests of a (kernel, basis) pair, for those who add one."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .basis import Basis
from .catalog import kernel_for
from .grid import POINTS, grid_around, grid_gram
from .kernels import Kernel
from .pairs import Pair, as_gram, find_pair, inner_products


def check_pair(kernel: Any, basis: Any, tolerance: float = 0.02) -> dict[str, float]:
    """Test the inner products of ``basis`` under ``kernel``. Any fault raises a ``ValueError`` that names it.

    Args:
        basis: A few functions in one or two dimensions, without batch dimensions; or a class, to have some made.
        tolerance: The difference from the grid limit that is allowed, as a share of the norms.

    Returns:
        The size of each error: "symmetry", "definiteness", "gradients", "bound" (of Q ≤ K) and "grid".
    """
    if isinstance(basis, type):
        basis = _example(kernel, basis)
    kernel = kernel_for(kernel, basis)
    if kernel._batch_shape or basis.centers.ndim > 2 or basis.centers.dtype != torch.float64:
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


def _example(kernel: Any, basis_type: type[Basis]) -> Basis:
    if not isinstance(kernel, Kernel):
        raise TypeError("With a covariance function or a Pyro kernel, pass a basis and not its class.")
    pair: Pair = find_pair(type(kernel), basis_type)
    random, lengthscale = np.random.default_rng(0), kernel.lengthscale
    centers = lengthscale * lengthscale.new_tensor(random.uniform(-1, 1, (3, len(lengthscale))))
    log_width = lengthscale.new_tensor(random.uniform(-0.3, 0.3, pair.width_shape(*centers.shape)))
    return pair.basis(kernel, centers, pair.widths(kernel, log_width))


def _gradient_error(kernel: Kernel, basis: Basis) -> float:
    """The worst disagreement, over the parameters, about the derivative along a random direction."""
    pair, random = find_pair(type(kernel), type(basis)), np.random.default_rng(0)
    widths = getattr(basis, pair.width_key)
    steps = {name: value.detach().abs() for name, value in kernel._parameters().items()}
    steps |= {"centers": basis.sigma.detach().sqrt(), pair.width_key: widths.detach()}
    mix = basis.centers.new_tensor(random.uniform(0.5, 1, (len(basis.centers),) * 2))

    def summary(name: str, shift: Tensor) -> Tensor:
        moved_kernel, moved_basis = copy.copy(kernel), copy.copy(basis)
        owner = moved_kernel if name in kernel._parameters() else moved_basis
        setattr(owner, name, getattr(owner, name).detach() + shift)
        if hasattr(moved_basis, "period"):
            moved_basis.period = moved_kernel.period.expand_as(basis.period)  # type: ignore[attr-defined]
        correlation, log_norm, _ = pair.inner_products(moved_kernel, moved_basis)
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
