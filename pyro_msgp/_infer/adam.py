"""Adam with a learning rate for each number, and the rule for when it has settled."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .._core.isolation import not_drawing

_WINDOW, _ROUND = 150, 50
"""The steps after which the loss is judged, and those after which each number's rate is."""

_RATE_CUTS, _FACTOR = 3, 3.0
_DRIFT = 0.7
"""The share of its greatest possible speed from which a number is on its way somewhere. Noise gives 0.14."""

_JITTER = 0.5
"""The nats that one number's unrest may cost."""


def minimize(
    loss: Callable[[], Tensor],
    params: Sequence[Tensor],
    rates: Sequence[float],
    max_iter: int,
    on_step: Callable[[float], bool],
) -> tuple[list[float], bool]:
    """The losses, and whether it converged. A step at which the model fails is skipped, and its loss is NaN.

    Whenever the loss has stopped falling and no number is drifting, all rates are cut. The fourth time is the end.
    """
    losses: list[float] = []
    states, cuts = [_State(param, rate) for param, rate in zip(params, rates, strict=True)], 0
    while states and len(losses) < max_iter and cuts <= _RATE_CUTS:
        value, gradients = _evaluate(loss, params)
        losses.append(value)
        with not_drawing():
            for state, gradient in zip(states, gradients, strict=False):
                state.step(gradient)
        if on_step(value):
            break
        if len(losses) % _ROUND == 0:
            restless = [state.adapt() for state in states]
            if len(losses) % _WINDOW == 0 and _has_settled(losses) and not any(restless):
                cuts += 1
                for state in states:
                    state.rate /= _FACTOR
    return losses, not states or cuts > _RATE_CUTS


class _State:
    steps: int
    """Of this round, over which the next three are sums."""
    moved: Tensor
    pulled: Tensor
    work: Tensor

    def __init__(self, param: Tensor, rate: float) -> None:
        self.value = param.detach()
        self.rate, self.count = torch.full_like(self.value, rate), 0
        self.mean, self.square = torch.zeros_like(self.value), torch.zeros_like(self.value)
        self._begin_round()

    def step(self, gradient: Tensor) -> None:
        self.count, self.steps = self.count + 1, self.steps + 1
        self.moved += (shift := self.value - self.origin)
        self.pulled += gradient
        self.work.addcmul_(shift, gradient)
        self.mean.lerp_(gradient, 0.1)
        self.square.lerp_(gradient.square(), 0.01)
        size = (self.square / (1 - 0.99**self.count)).sqrt() + 1e-30
        self.value.addcdiv_(self.rate * self.mean, size, value=-1 / (1 - 0.9**self.count))

    def adapt(self) -> bool:
        """Speed up the numbers that drift, and slow those that overshoot. It tells whether there were any."""
        steps = max(self.steps, 1)
        drifts = (self.value - self.origin).abs() > _DRIFT * _ROUND * self.rate
        # The covariance of a number with its gradient is twice what its jitter adds to the loss.
        overshoots = ~drifts & (self.work / steps - self.moved * self.pulled / steps**2 > 2 * _JITTER)
        travels = (self.value - self.origin).abs() > 0.2 * _ROUND * self.rate
        self.rate *= _FACTOR ** (drifts.to(self.rate) - (overshoots & ~travels).to(self.rate))
        # Gradients from far away would hold back the steps that follow.
        self.square.copy_(torch.where(overshoots & travels, self.square / _FACTOR**2, self.square))
        self._begin_round()
        return bool((drifts | overshoots).any())

    def _begin_round(self) -> None:
        self.origin, self.steps = self.value.clone(), 0
        self.moved, self.pulled, self.work = (torch.zeros_like(self.value) for _ in range(3))


def _evaluate(loss: Callable[[], Tensor], params: Sequence[Tensor]) -> tuple[float, Sequence[Tensor]]:
    try:
        value = loss()
    except torch.linalg.LinAlgError:
        return math.nan, ()
    with not_drawing():
        gradients = torch.autograd.grad(value, params, materialize_grads=True)
        if math.isfinite((number := value.item()) + sum(each.sum().item() for each in gradients)):
            return number, gradients
    return math.nan, ()


def _has_settled(losses: list[float]) -> bool:
    """Whether the last window's median loss is within a standard error of the one before, or above it."""
    last, before = np.array(losses[-_WINDOW:]), np.array(losses[-2 * _WINDOW : -_WINDOW])
    if np.isnan(last).mean() > 0.5:
        raise ValueError(
            "The model's log density is not finite at most of the guide's draws. If the data put a hard limit on "
            "a latent site, as they do on the end of a Uniform, a guide cannot follow it: use run_nuts."
        )
    if not len(before):
        return False
    # Differences between successive losses measure the noise without the trend.
    noise = np.nanmedian(np.abs(np.diff(last)))
    return bool(np.nanmedian(before) - np.nanmedian(last) <= 2 * noise / math.sqrt(_WINDOW) + 0.01)
