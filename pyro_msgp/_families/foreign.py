"""Kernels that come as a covariance function, or from ``pyro.contrib.gp``."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.cells import some_rows
from .._core.parameter import one_by_one
from .._core.units import spread
from .._rkhs.basis import Basis
from .._rkhs.gram import add_rule
from .._rkhs.kernel import Factor, Kernel
from .gaussian import GaussianKernel
from .grid import GridRule
from .matern import MaternKernel
from .periodic import PeriodicKernel
from .radial import RadialMaternKernel
from .rational import RationalQuadraticKernel

_PROBES = 64


class FunctionKernel(Kernel):
    """The user's function of two sets of rows, scaled by ``variance``.

    A stationary one is also stretched. Its ``lengthscale`` starts where the correlation falls to e^−½, and there
    the function is as it was given. Stretching any other would make it another model, so its ``lengthscale`` only
    sets the widths of the basis.
    """

    _decays = False

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor], X: Tensor) -> None:
        X = X.detach().double().flatten(0, -2)
        self.function, self._middle, rows = function, X.mean(0), X[some_rows(X, _PROBES)]
        covariances = function(rows[:1], rows)
        if not isinstance(covariances, Tensor) or covariances.shape != (1, len(rows)):
            raise ValueError("A covariance function must take tensors (n, d) and (n′, d) to a tensor (n, n′).")
        self._stretches = self._decays = _ignores_shifts(function, rows)

        steps, lengths = torch.logspace(-12, 12, 721, dtype=torch.float64, device=X.device), []
        middle = self._middle[None]
        for axis, room, unit in zip(
            torch.diag(torch.ones_like(X[0])), X.amax(0) - X.mean(0), spread(X), strict=True
        ):
            # One that is not stationary may mean nothing beyond the data.
            tried = steps if self._stretches else steps.clamp(max=room)
            others = middle + tried[:, None] * axis
            scales = (function(middle, middle)[0] * function(others, others).diagonal()).sqrt()
            correlation = function(middle, others)[0] / scales
            fallen = (correlation < math.exp(-0.5)).nonzero()
            self._decays &= bool(len(fallen) and (correlation[int(fallen[0, 0]) + 60 :].abs() < 0.05).all())
            lengths.append(tried[fallen[0, 0]] if len(fallen) else unit)
        self._given = (
            torch.stack(lengths),
            function(rows, rows).detach().diagonal().double().mean().clamp(min=1e-300),
        )
        super().__init__(*self._given)

    def _covariance(self, x: Tensor, other: Tensor) -> Tensor:
        return one_by_one(FunctionKernel._between, self, x, other)

    def _between(self, x: Tensor, other: Tensor) -> Tensor:
        if self._stretches:
            middle, stretch = self._middle.to(x), self._given[0].to(x) / self.lengthscale
            x, other = (middle + (each - middle) * stretch for each in (x, other))
        return self.variance / self._given[1].to(x) * self.function(x, other)


def _ignores_shifts(function: Callable[[Tensor, Tensor], Tensor], rows: Tensor) -> bool:
    """Whether pairs keep their covariance as they move about among the rows. It takes near pairs and far ones."""
    for size in (0.5, 0.05, 0.005):
        # Each is a weighted mean of rows, and so is likely to lie in the function's domain.
        moved = (size * rows + (1 - size) * row for row in rows[:: 1 + len(rows) // 8])
        first, *others = (function(each, each).detach() for each in moved)
        if not all((each - first).abs().max() <= 1e-5 * first.abs().max() for each in others):
            return False
    return True


def from_foreign(kernel: Callable[[Tensor, Tensor], Tensor], X: Tensor) -> Kernel:
    """Ours where there is one of the same formula, and else the function itself."""
    if not isinstance(kernel, torch.nn.Module) or not type(kernel).__module__.startswith("pyro.contrib.gp"):
        return FunctionKernel(plain_function(kernel, X.device), X)
    pyro_kernel: Any = plain_function(kernel, X.device)
    name, d = type(kernel).__name__, X.shape[-1]
    if list(pyro_kernel.active_dims) == list(range(d)) and hasattr(pyro_kernel, "lengthscale"):
        lengthscale, variance = pyro_kernel.lengthscale, pyro_kernel.variance
        if name == "RBF":
            return GaussianKernel(lengthscale, variance)
        if name == "RationalQuadratic":
            return RationalQuadraticKernel(lengthscale, variance, pyro_kernel.scale_mixture)
        if name == "Periodic":
            return PeriodicKernel(lengthscale * pyro_kernel.period / (2 * math.pi), variance, pyro_kernel.period)
        if nu := {"Exponential": 0.5, "Matern32": 1.5, "Matern52": 2.5}.get(name):
            # In one dimension the two are the same, and the first takes more kinds of basis.
            return (MaternKernel if d == 1 else RadialMaternKernel)(lengthscale, variance, nu)
    return FunctionKernel(pyro_kernel, X)


def plain_function(
    kernel: Callable[[Tensor, Tensor], Tensor], device: torch.device
) -> Callable[[Tensor, Tensor], Tensor]:
    """A copy of a module with constants for parameters: a Pyro module would put them in the global store."""
    if not isinstance(kernel, torch.nn.Module):
        return kernel
    kernel = copy.deepcopy(kernel)
    for module in kernel.modules():
        for name in [*getattr(module, "_pyro_params", ()), *module._parameters]:
            if hasattr(module, name) and not name.endswith("_unconstrained"):
                value = getattr(module, name).detach().to(device, torch.float64)
                delattr(module, name)
                vars(module)[name] = value
    return kernel


def has_function(kernel: Kernel) -> bool:
    return any(isinstance(factor.kernel, FunctionKernel) for term in kernel.as_products() for factor in term)


def with_function(kernel: Kernel, function: Callable[[Tensor, Tensor], Tensor]) -> Kernel:
    """A loaded kernel, with the function that its file could not hold."""

    def completed(factor: Factor) -> Factor:
        if not isinstance(factor.kernel, FunctionKernel):
            return factor
        plain = plain_function(function, factor.kernel.lengthscale.device)
        return factor._replace(kernel=factor.kernel.with_values(function=plain))

    return kernel.map_factors(completed)


add_rule(FunctionKernel, GridRule(Basis))
