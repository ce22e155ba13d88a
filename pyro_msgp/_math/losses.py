"""The losses of kernel machines, elementwise in the function's values f and the targets y."""

from collections.abc import Callable

import torch
from torch import Tensor

Loss = Callable[[Tensor, Tensor, float], Tensor]
"""Its third argument is the width over which any corner is rounded. At 0 it is the loss itself."""


def _ramp(excess: Tensor, width: float) -> Tensor:
    """max(0, excess), averaged over ± ``width``."""
    if not width:
        return excess.clamp(min=0)
    return (excess - width).clamp(min=0) + (excess + width).clamp(0, 2 * width).square() / (4 * width)


def epsilon_insensitive(epsilon: float) -> Loss:
    return lambda f, y, width: _ramp(f - y - epsilon, width) + _ramp(y - f - epsilon, width)


def squared(f: Tensor, y: Tensor, width: float) -> Tensor:
    return (f - y).square()


MARGIN_LOSSES: dict[str, Loss] = {
    "hinge": lambda f, y, width: _ramp(1 - y * f, width),
    "squared_hinge": lambda f, y, width: _ramp(1 - y * f, 0).square(),
    "logistic": lambda f, y, width: torch.nn.functional.softplus(-y * f),
}
"""For targets of ±1."""


def own_loss(function: Callable[[Tensor, Tensor], Tensor]) -> Loss:
    def loss(f: Tensor, y: Tensor, width: float) -> Tensor:
        values = function(f, y)
        if not isinstance(values, Tensor) or values.shape != f.shape:
            raise ValueError("loss(f, y) must return a tensor with one loss for each value of f, not their sum.")
        return values

    return loss
