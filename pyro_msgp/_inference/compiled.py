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
            graph = make_fx(both)(z)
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
