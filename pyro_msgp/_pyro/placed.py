"""Priors whose sites are in the user's units, while samplers and guides see numbers of order one.

Pyro reaches a site's unconstrained space through its ``support``. A support that carries a shift and a scale
therefore standardizes the site under every stock guide and sampler, and makes zero a sound starting value.
"""

from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Distribution, biject_to, constraints, transform_to
from torch.distributions.transforms import AffineTransform, ComposeTransform, Transform


class PlacedSupport(constraints.Constraint):
    """The set ``base``, reached from unconstrained space so that 0 gives ``start`` and a unit is ``step``."""

    def __init__(self, base: constraints.Constraint, start: Tensor, step: Tensor | float) -> None:
        self.base, self.start, self.step = base, start, step
        self.event_dim = base.event_dim
        onto = biject_to(base)
        self.transform = ComposeTransform([AffineTransform(onto.inv(start), step, start.ndim), onto])

    def check(self, value: Tensor) -> Tensor:
        return self.base.check(value)

    def __reduce__(self) -> tuple[Any, ...]:
        # Torch's transforms hold weak references, and lose their inverses when pickled.
        return type(self), (self.base, self.start, self.step)


@biject_to.register(PlacedSupport)
@transform_to.register(PlacedSupport)
def _transform(support: PlacedSupport) -> Transform:
    return support.transform


class Placed(TorchDistribution):
    """``base``, with a ``PlacedSupport``. All dimensions of ``start`` are event dimensions."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, base: Distribution, start: Tensor, step: Tensor | float = 1.0) -> None:
        self.base = base
        self._summed = tuple(range(len(base.event_shape) - start.ndim, 0))
        whole = constraints.independent(base.support, len(self._summed))
        self._support = PlacedSupport(whole, start, step)
        super().__init__(event_shape=start.shape, validate_args=False)

    @property
    def support(self) -> PlacedSupport:
        return self._support

    @property
    def has_rsample(self) -> bool:  # type: ignore[override]
        return self.base.has_rsample

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.base.sample(torch.Size(sample_shape))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.base.rsample(torch.Size(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        log_prob = self.base.log_prob(value)
        return log_prob.sum(self._summed) if self._summed else log_prob
