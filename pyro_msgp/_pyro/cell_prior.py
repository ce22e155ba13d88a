"""The default prior of the centers."""

import math
from typing import Any

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

ESCAPE = 1e-5
"""The weight of the broad part."""


class CellPrior(TorchDistribution):
    """Each coordinate is N(anchor, near²), or with probability ``ESCAPE`` N(anchor, far²).

    The narrow part gives each basis function its own cell of the inputs, so that it means the same thing in
    every chain. The broad part caps the price of leaving at about 15 nats, which any clear feature repays.
    A Student-t does both jobs worse: its tails let neighbors trade places, yet keep rising with distance.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.real

    def __init__(self, anchors: Tensor, near: Tensor, far: Tensor) -> None:
        self.anchors, self.near, self.far = anchors, near, far
        scales = torch.stack([near, far])
        weights = near.new_tensor([[1 - ESCAPE], [ESCAPE]])
        self._log_peaks = (weights / (scales * math.sqrt(2 * math.pi))).log()
        self._curvatures = -0.5 / scales.square()
        super().__init__(anchors.shape, validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        squares = (value - self.anchors).square()[..., None, :]
        return (self._log_peaks + self._curvatures * squares).logsumexp(-2)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        anchors = self.anchors.expand(self._extended_shape(sample_shape))
        scale = torch.where(torch.rand_like(anchors) < ESCAPE, self.far, self.near)
        return anchors + scale * torch.randn_like(anchors)
