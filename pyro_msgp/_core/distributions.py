"""The distributions behind our sites.

A site is in the user's units, while samplers and guides should see numbers of order one. Pyro reaches a site's
unconstrained space through its ``support``. A support that carries a shift and a scale therefore standardizes the
site under every stock guide and sampler, and makes zero a sound starting value.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Distribution, Transform, biject_to, constraints, transform_to
from torch.distributions.transforms import AffineTransform, ComposeTransform

from .handlers import guide_wants_prior_means

Shape = Sequence[int]


class BaseDistribution(TorchDistribution):
    """Ours check their arguments where they are made, if at all."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012


class StandardizedSupport(constraints.Constraint):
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

    def __reduce__(self) -> tuple[object, ...]:
        # Torch's transforms hold weak references, and lose their inverses when pickled.
        return type(self), (self.base, self.start, self.step)


@biject_to.register(StandardizedSupport)
@transform_to.register(StandardizedSupport)
def _transform(support: StandardizedSupport) -> Transform:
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
    def of(cls, prior: Distribution, start: Tensor, step: Tensor | float) -> "NormalShortcut | None":
        if not (type(prior) is dist.LogNormal or type(prior) is dist.Normal):
            return None
        if prior.loc.requires_grad or prior.scale.requires_grad:
            return None
        logarithmic = type(prior) is dist.LogNormal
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


class StandardizedPrior(BaseDistribution):
    """``base``, with a ``StandardizedSupport``. All dimensions of ``start`` are event dimensions."""

    def __init__(self, base: Distribution, start: Tensor, step: Tensor | float = 1.0) -> None:
        self.base = base
        self._summed = tuple(range(len(base.event_shape) - start.ndim, 0))
        whole = constraints.independent(base.support, len(self._summed))
        self._support = StandardizedSupport(whole, start, step)
        super().__init__(event_shape=start.shape, validate_args=False)
        self.shortcut = NormalShortcut.of(base, start, step)

    @property
    def support(self) -> StandardizedSupport:
        return self._support

    @property
    def has_rsample(self) -> bool:  # type: ignore[override]
        return self.base.has_rsample

    @property
    def mean(self) -> Tensor:
        # One guide needs a point to measure from, and asks for the mean. Others would start at a true mean, which
        # lies far out in the tail of a broad log-normal.
        return self._support.start if guide_wants_prior_means() else super().mean

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base.sample(torch.Size(sample_shape))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base.rsample(torch.Size(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        log_prob = self.base.log_prob(value)
        return log_prob.sum(self._summed) if self._summed else log_prob


ESCAPE = 1e-5
"""The weight of the broad part."""


class CellPrior(BaseDistribution):
    """Each coordinate is N(anchor, near²), or with probability ``ESCAPE`` N(anchor, far²).

    The narrow part gives each basis function its own cell of the inputs, so that it means the same thing in
    every chain. The broad part caps the price of leaving at about 15 nats, which any clear feature repays.
    A Student-t does both jobs worse: its tails let neighbors trade places, yet keep rising with distance.
    """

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

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        anchors = self.anchors.expand(self._extended_shape(torch.Size(sample_shape)))
        scale = torch.where(torch.rand_like(anchors) < ESCAPE, self.far, self.near)
        return anchors + scale * torch.randn_like(anchors)


class BoxPrior(BaseDistribution):
    """Flat from ``low`` to ``high``, and falling beyond them like a normal of standard deviation ``edge``."""

    support = constraints.real

    def __init__(self, low: Tensor, high: Tensor, edge: Tensor) -> None:
        self.low, self.high, self.edge = low, high, edge
        self._mass = high - low + math.sqrt(2 * math.pi) * edge
        super().__init__(low.shape, validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        outside = (self.low - value).clamp(min=0) + (value - self.high).clamp(min=0)
        return -0.5 * (outside / self.edge).square() - self._mass.log()

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        low = self.low.expand(self._extended_shape(torch.Size(sample_shape)))
        inside, beyond = low + self._mass * torch.rand_like(low), self.edge * torch.randn_like(low)
        return torch.where(inside <= self.high, inside, beyond + torch.where(beyond < 0, low, self.high))


class Drawn(BaseDistribution):
    """It can be drawn from, but has no density. Asking for one raises the ``refusal``."""

    def __init__(self, draw: Callable[[], Tensor], batch_shape: Shape, event_shape: Shape, refusal: str) -> None:
        self.draw, self.refusal = draw, refusal
        super().__init__(torch.Size(batch_shape), torch.Size(event_shape), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.event_dim)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return torch.stack([self.draw() for _ in range(math.prod(sample_shape))]).view(
            self.shape(torch.Size(sample_shape))
        )

    def log_prob(self, value: Tensor) -> Tensor:
        raise ValueError(self.refusal)


class Flat(BaseDistribution):
    """The same density for all values of the shape of ``zeros``, which it gives as its draws."""

    def __init__(self, zeros: Tensor) -> None:
        self.zeros = zeros
        super().__init__(event_shape=zeros.shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.event_dim)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self.zeros.expand(self.shape(torch.Size(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.zeros.new_zeros(())


class Truncated(BaseDistribution):
    """A scalar distribution with a ``cdf``, restricted to positive values between ``low`` and ``high``."""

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
    def support(self) -> constraints.Constraint:
        if self.high is None:
            return constraints.greater_than(self.low)
        return constraints.interval(self.low, self.high)

    def log_prob(self, value: Tensor) -> Tensor:
        # Bounds that move with another site can leave no mass; that is density zero, not infinity.
        inside = self.support.check(value) & (self._mass > 0)
        return torch.where(inside, self.base.log_prob(value) - self._log_mass, -math.inf)

    @torch.no_grad()
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        # Bisection on the logarithm, since many distributions with a cdf have no inverse.
        level = (
            self._below
            + self._mass * self._mass.new_empty(self._extended_shape(torch.Size(sample_shape))).uniform_()
        )
        limit = 0.5 * math.log(torch.finfo(level.dtype).max)
        lower = self.low.log().clamp(min=-limit).expand_as(level)
        upper = torch.full_like(level, limit) if self.high is None else self.high.log().expand_as(level)
        for _ in range(60):
            middle = 0.5 * (lower + upper)
            short = self.base.cdf(middle.exp()) < level
            lower, upper = torch.where(short, middle, lower), torch.where(short, upper, middle)
        return (0.5 * (lower + upper)).exp()
