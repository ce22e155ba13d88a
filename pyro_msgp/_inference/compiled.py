"""A log density and its gradient, recorded once and then replayed without Pyro or autograd.

A small Pyro model spends nearly all its time in handlers and in autograd's bookkeeping. Replaying the recorded
operations in NumPy is about ten times as fast.
"""

import math
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .lbfgs import value_and_gradient
from .target import Target
from .translation import Program, translate

Differentiated = Callable[[Tensor], tuple[float, Tensor]]
"""Gives a value and its gradient. Where the model fails the value is NaN."""

_FEW_EVALUATIONS = 500
_MAX_VALUES = 2**17
"""With more basis values, the arithmetic outweighs the bookkeeping, and a replay only holds on to memory."""


def repays_compiling(target: Target, evaluations: int) -> bool:
    size = target.n_rows * max(1, sum(layout.n_basis for layout in target.layouts))
    return target.start.device.type == "cpu" and size <= _MAX_VALUES and evaluations > _FEW_EVALUATIONS


def interpreted(function: Callable[[Tensor], Tensor]) -> Differentiated:
    return lambda z: value_and_gradient(function, z) or (math.nan, torch.zeros_like(z))


def with_gradient(function: Differentiated, z: Tensor) -> Tensor:
    """The value as a tensor, whose gradient autograd finds ready."""
    value, gradient = function(z.detach())
    return value + (z - z.detach()) @ gradient.clone()


def compiled(function: Callable[[Tensor], Tensor], z: Tensor, other: Tensor) -> Differentiated | None:
    """A replay of ``function`` as it runs at ``z``, or None unless that is also right at ``other``.

    ``make_fx`` refuses a function that branches on its values. The check at ``other`` catches values that left
    torch, as through NumPy.
    """
    # It is slow to import.
    from torch.fx.experimental.proxy_tensor import make_fx

    def both(z: Tensor) -> tuple[Tensor, Tensor]:
        z = z.detach().requires_grad_()
        value = function(z)
        return value.detach(), torch.autograd.grad(value, z)[0]

    try:
        with warnings.catch_warnings(action="ignore"):
            module = make_fx(both)(z)
            with torch.no_grad():
                module = make_fx(torch.func.functionalize(module))(z)
            module.graph.eliminate_dead_code(lambda node: node.is_impure() or "check_errors" in node.name)
            replay = partial(_replay, translate(module, z), function)
    except Exception:  # A user's model can do anything that these cannot record. It then runs as written.
        return None

    (value, gradient), (expected, expected_gradient) = replay(other), interpreted(function)(other)
    same = abs(value - expected) <= 1e-6 * (1 + abs(expected))
    return replay if same and (gradient - expected_gradient).norm() <= 1e-4 * expected_gradient.norm() else None


def _replay(program: Program, function: Callable[[Tensor], Tensor], z: Tensor) -> tuple[float, Tensor]:
    try:
        result = program(z.detach().numpy())
    except RuntimeError:
        # Let the model itself fail, with a traceback that leads to its own code.
        return interpreted(function)(z)
    if result is None or not math.isfinite(result[0] + result[1].sum()):
        return math.nan, torch.zeros_like(z)
    return float(result[0]), torch.from_numpy(result[1].copy())
