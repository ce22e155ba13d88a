"""Priors on positive numbers, cut to an interval."""

import math
from typing import Any

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions import Distribution


class Truncated(TorchDistribution):
    """A scalar distribution with a ``cdf``, restricted to positive values between ``low`` and ``high``."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, base: Distribution, low: Tensor, high: Tensor | None = None) -> None:
        self.base, self.low, self.high = base, low, high
        try:
            self._below = base.cdf(low)
        except NotImplementedError:
            raise ValueError(
                f"This prior must be cut to the permitted widths, and {type(base).__name__} has no cdf to do "
                "that with. Use one that has, such as LogNormal or Gamma."
            ) from None
        self._mass = (1 if high is None else base.cdf(high)) - self._below
        self._log_mass = self._mass.log()
        super().__init__(self._mass.shape, validate_args=False)

    @property
    def support(self) -> Any:
        if self.high is None:
            return constraints.greater_than(self.low)
        return constraints.interval(self.low, self.high)

    def log_prob(self, value: Tensor) -> Tensor:
        # Bounds that move with another site can leave no mass; that is density zero, not infinity.
        inside = self.support.check(value) & (self._mass > 0)
        return torch.where(inside, self.base.log_prob(value) - self._log_mass, -math.inf)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        # Bisection on the logarithm, since many distributions with a cdf have no inverse.
        level = self._below + self._mass * self._mass.new_empty(self._extended_shape(sample_shape)).uniform_()
        limit = 0.5 * math.log(torch.finfo(level.dtype).max)
        lower = self.low.log().clamp(min=-limit).expand_as(level)
        upper = torch.full_like(level, limit) if self.high is None else self.high.log().expand_as(level)
        for _ in range(60):
            middle = 0.5 * (lower + upper)
            short = self.base.cdf(middle.exp()) < level
            lower, upper = torch.where(short, middle, lower), torch.where(short, upper, middle)
        return (0.5 * (lower + upper)).exp()
