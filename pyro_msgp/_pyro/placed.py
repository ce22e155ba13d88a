"""Priors whose sites are in the user's units, while samplers and guides see numbers of order one.

Pyro reaches a site's unconstrained space through its ``support``. A support that carries a shift and a scale
therefore standardizes the site under every stock guide and sampler, and makes zero a sound starting value.
"""

import math
from typing import Any, NamedTuple

import torch
from pyro.distributions import LogNormal, Normal, TorchDistribution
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

    @property
    def resolution(self) -> float:
        """About the least unconstrained change that survives rounding. It is coarse for time stamps."""
        shift = biject_to(self.base).inv(self.start).double()
        return torch.finfo(torch.float64).eps * float((shift / self.step).abs().max())

    def check(self, value: Tensor) -> Tensor:
        return self.base.check(value)

    def __reduce__(self) -> tuple[Any, ...]:
        # Torch's transforms hold weak references, and lose their inverses when pickled.
        return type(self), (self.base, self.start, self.step)


@biject_to.register(PlacedSupport)
@transform_to.register(PlacedSupport)
def _transform(support: PlacedSupport) -> Transform:
    return support.transform


class NormalShortcut(NamedTuple):
    """A normal or log-normal site's value and density, straight from unconstrained space.

    Going through the transform and ``log_prob`` would be a third of the work of a small model.
    """

    origin: Tensor
    step: Tensor
    shift: Tensor
    slope: Tensor
    """shift + slope · free is standard normal."""
    constant: float
    log_step: float
    logarithmic: bool

    @classmethod
    def of(cls, prior: Any, start: Tensor, step: Tensor | float) -> "NormalShortcut | None":
        logarithmic = type(prior) is LogNormal
        if not (logarithmic or type(prior) is Normal) or prior.loc.requires_grad or prior.scale.requires_grad:
            return None
        origin, steps = start.log() if logarithmic else start, step * torch.ones_like(start)
        constant = -float(prior.scale.log().sum()) - 0.5 * start.numel() * math.log(2 * math.pi)
        standard = (origin - prior.loc) / prior.scale, steps / prior.scale
        return cls(origin, steps, *standard, constant, float(steps.log().sum()), logarithmic)

    def __call__(self, free: Tensor, jacobian: bool) -> tuple[Tensor, Tensor]:
        value, white = self.origin + self.step * free, self.shift + self.slope * free
        log_density = (white * white).sum() * -0.5 + (self.constant + jacobian * self.log_step)
        if not self.logarithmic:
            return value, log_density
        return value.exp(), log_density if jacobian else log_density - value.sum()


class Placed(TorchDistribution):
    """``base``, with a ``PlacedSupport``. All dimensions of ``start`` are event dimensions."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, base: Distribution, start: Tensor, step: Tensor | float = 1.0) -> None:
        self.base = base
        self._summed = tuple(range(len(base.event_shape) - start.ndim, 0))
        whole = constraints.independent(base.support, len(self._summed))
        self._support = PlacedSupport(whole, start, step)
        super().__init__(event_shape=start.shape, validate_args=False)
        self.shortcut = NormalShortcut.of(base, start, step)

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
