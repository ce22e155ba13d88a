"""A log density and its gradient, recorded once and then replayed without Python.

A small Pyro model spends nearly all its time in the interpreter and in autograd's bookkeeping. Replaying the
recorded tensor operations is about five times as fast.
"""

import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from .lbfgs import value_and_gradient

Differentiated = Callable[[Tensor], tuple[float, Tensor]]
"""Gives a value and its gradient. Where the model fails the value is NaN."""


def interpreted(function: Callable[[Tensor], Tensor]) -> Differentiated:
    return lambda z: value_and_gradient(function, z) or (math.nan, torch.zeros_like(z))


def with_gradient(function: Differentiated, z: Tensor) -> Tensor:
    """The value as a tensor, whose gradient autograd finds ready."""
    value, gradient = function(z.detach())
    return value + (z - z.detach()) @ gradient.clone()


def compiled(function: Callable[[Tensor], Tensor], z: Tensor, other: Tensor) -> Differentiated | None:
    """A replay of ``function`` as it runs at ``z``, or None unless that is also right at ``other``.

    ``make_fx`` refuses a function that branches on its values, where ``torch.jit.trace`` alone would freeze
    the branch. The check at ``other`` catches values that left torch, as through NumPy.
    """
    # It is slow to import.
    from torch.fx.experimental.proxy_tensor import make_fx

    def both(z: Tensor) -> tuple[Tensor, Tensor]:
        z = z.detach().requires_grad_()
        value = function(z)
        return value.detach(), torch.autograd.grad(value, z)[0]

    try:
        # TorchScript is deprecated, but its successor needs a C++ compiler and half a minute.
        with warnings.catch_warnings(action="ignore"):
            graph = _failures_as_nan(make_fx(both)(z))
            with torch.no_grad():
                program = torch.jit.freeze(torch.jit.trace(graph, z, check_trace=False).eval())
    except Exception:  # A user's model can do anything that these cannot record. It then runs as written.
        return None

    def replay(z: Tensor) -> tuple[float, Tensor]:
        try:
            with torch.inference_mode():
                value, gradient = program(z)
        except RuntimeError:
            # TorchScript hides the type of an error, so let the model itself fail.
            return interpreted(function)(z)
        number = value.item()
        return number if math.isfinite(number) else math.nan, gradient

    (value, gradient), (expected, expected_gradient) = replay(other), interpreted(function)(other)
    same = abs(value - expected) <= 1e-6 * (1 + abs(expected))
    return replay if same and (gradient - expected_gradient).norm() <= 1e-4 * expected_gradient.norm() else None


def _failures_as_nan(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """TorchScript drops the checks that follow factorizations, and a failed one returns finite rubbish."""
    graph, aten = module.graph, torch.ops.aten
    checks = [node for node in graph.nodes if node.target is aten._linalg_check_errors.default]
    output = graph.output_node()
    value, gradient = output.args[0]  # type: ignore[misc, str-unpack]
    with graph.inserting_before(output):
        for check in checks:
            failed = graph.call_function(aten.any.default, check.args[:1])
            value = graph.call_function(aten.masked_fill.Scalar, (value, failed, math.nan))
            graph.erase_node(check)
    output.args = ((value, gradient),)
    module.recompile()
    return module
