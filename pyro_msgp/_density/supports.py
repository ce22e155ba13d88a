"""Log densities that are zero wherever a distribution has no mass, and angles as one turn.

Without validation, torch's ``log_prob`` goes on beyond a support, and with it raises an error. Neither suits a
support that moves with a latent site, as that of ``Uniform(0, top)`` does.
"""

import math
from collections.abc import Iterator
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.distributions.util import sum_rightmost
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import (
    Distribution,
    Independent,
    MixtureSameFamily,
    Transform,
    TransformedDistribution,
    biject_to,
    constraints,
    transform_to,
)
from torch.nn.functional import softplus

from .._core.distributions import BaseDistribution, Shape
from .._core.sites import elementwise

Margins = list[Tensor]
"""How far values and parameters lie inside their bounds. One that is negative makes the point impossible."""


def log_prob(fn: Any, value: Tensor, counts: Tensor | bool | None, margins: Margins) -> Tensor:
    """``fn.log_prob``, but −inf out of bounds. Entries that do not count may hold anything, and get 0."""
    counts = counts if isinstance(counts, Tensor) or counts is False else None
    method = type(fn).log_prob
    if counts is False or (method is dist.MaskedDistribution.log_prob and fn._mask is False):
        return fn.mask(False).log_prob(value)
    if method is dist.MaskedDistribution.log_prob:
        return log_prob(fn.base_dist, value, fn._mask if counts is None else counts & fn._mask, margins)
    if method is Independent.log_prob:
        rank = fn.reinterpreted_batch_ndims
        return sum_rightmost(log_prob(fn.base_dist, value, _padded(counts, rank), margins), rank)
    if method is ExpandedDistribution.log_prob:
        terms = log_prob(fn.base_dist, value, counts, margins)
        return terms.expand(torch.broadcast_shapes(terms.shape, fn.batch_shape))
    if method is MixtureSameFamily.log_prob and _has_bounds(fn.component_distribution):
        # A value needs only one component that can give it.
        parts = log_prob(fn.component_distribution, value.unsqueeze(-1 - fn.event_dim), _padded(counts, 1), [])
        return (parts + fn.mixture_distribution.logits).logsumexp(-1)

    if counts is not None:
        # NaN times a mask of 0 would still spoil the gradient.
        value = torch.where(_padded(counts, fn.event_dim), value, _filler(fn, value))  # type: ignore[arg-type]
    outside = None
    for margin, rank in _margins(fn, value):
        margin = margin if counts is None else torch.where(_padded(counts, rank), margin, math.inf)  # type: ignore[arg-type]
        margins.append(margin)
        beyond = (margin < 0).flatten(-rank).any(-1) if rank and margin.ndim >= rank else margin < 0
        outside = beyond if outside is None else outside | beyond
    if outside is not None and fn.__dict__.get("_validate_args"):
        fn = _unvalidated(fn)
    terms = fn.log_prob(value)
    terms = terms if outside is None else torch.where(outside, -math.inf, terms)
    return terms if counts is None else torch.where(counts, terms, 0.0)


def total_log_prob(
    fn: Any, value: Tensor, scale: Tensor | float, counts: Tensor | bool | None, margins: Margins
) -> Tensor:
    """Their sum, with each times ``scale``. It is in float64, since that of a million rows must resolve a nat."""
    if isinstance(scale, Tensor):
        return (scale * log_prob(fn, value, counts, margins)).sum(dtype=torch.float64)
    if type(fn) is dist.Normal and counts is None and _has_one_scale(fn):
        # The commonest likelihood needs only a sum of squares, which takes a third of the loops over the rows.
        residuals, std = value - fn.loc, fn.scale[(0,) * fn.scale.ndim].double()
        squares, log_size = residuals.square().sum(dtype=torch.float64), std.log() + 0.5 * math.log(2 * math.pi)
        return -scale * (0.5 * squares / std.square() + residuals.numel() * log_size)
    total = log_prob(fn, value, counts, margins).sum(dtype=torch.float64)
    return total if scale == 1 else scale * total


def _has_one_scale(fn: dist.Normal) -> bool:
    return fn.scale.numel() > 1 and not any(fn.scale.stride())


def violation(margins: Margins) -> Tensor | None:
    """How far they are below zero in all, if the latent sites can change that."""
    parts = [(-margin).clamp(min=0).sum() for margin in margins if margin.requires_grad]
    return torch.stack([part.double().cpu() for part in parts]).sum() if parts else None


def barrier(margins: Margins) -> list[Tensor]:
    """Terms that fall to −inf at each bound that the latent sites can reach, like the log of the least margin."""
    moving = (margin for margin in margins if margin.requires_grad)
    return [-(margin.reciprocal().sum() + 1e-300).log() for margin in moving]


class RespectSupports(Messenger):
    """Gives every site that density, for code that calls ``log_prob`` itself, as Pyro's losses do."""

    def _pyro_sample(self, msg: Any) -> None:
        if not site_is_subsample(msg) and isinstance(msg["fn"], Distribution) and msg["is_observed"]:
            msg["fn"] = _Respectful(msg["fn"], msg["mask"])


class _Respectful(BaseDistribution):
    def __init__(self, base: Distribution, counts: Tensor | bool | None) -> None:
        self.base, self.counts = base, counts
        super().__init__(base.batch_shape, base.event_shape, validate_args=False)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base.sample(torch.Size(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return log_prob(self.base, value, self.counts, [])


def validate(fn: Any, value: Tensor, counts: Tensor | bool | None) -> None:
    """Let a distribution raise its own error for an observation that it cannot give, unless that is masked."""
    if counts is False:
        return
    if isinstance(fn, dist.MaskedDistribution):
        validate(fn.base_dist, value, fn._mask if counts is None else counts & fn._mask)
    elif isinstance(fn, Independent):
        validate(fn.base_dist, value, _padded(counts, fn.reinterpreted_batch_ndims))
    elif isinstance(counts, Tensor):
        fn.log_prob(torch.where(_padded(counts, fn.event_dim), value, _filler(fn, value)))  # type: ignore[arg-type]
    elif not (isinstance(fn, MixtureSameFamily) and _has_bounds(fn.component_distribution)):
        fn.log_prob(value)


def onto_support(fn: Any) -> Transform:
    """From unconstrained numbers to a latent site's values."""
    return _OneTurn() if isinstance(innermost(fn), _CIRCULAR) else biject_to(fn.support)


_CIRCULAR = torch.distributions.VonMises, dist.SineBivariateVonMises, dist.SineSkewed


class _OneTurn(Transform):
    """Wraps a number to an angle in [−π, π), so that a chain can cross from one end to the other.

    In place of a Jacobian it has a window w(z) = sigmoid(z + π) − sigmoid(z − π), whose shifts by whole turns add
    up to 1. That keeps z within about a turn of zero, and leaves the angle's density as it is.
    """

    domain = codomain = constraints.real

    def _call(self, x: Tensor) -> Tensor:
        return (x + math.pi).remainder(2 * math.pi) - math.pi

    def _inverse(self, y: Tensor) -> Tensor:
        return self._call(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return math.log1p(-math.exp(-2 * math.pi)) - softplus(-x - math.pi) - softplus(x - math.pi)


def _margins(fn: Any, value: Tensor) -> Iterator[tuple[Tensor, int]]:
    """Each with its number of event dimensions."""
    if type(fn) is dist.Normal or isinstance(fn, BaseDistribution):
        return  # These see to it themselves, and are most of a typical model's work.
    support = _support(fn)
    yield from ((margin, fn.event_dim) for margin in _within(support, value))
    for name, constraint in fn.arg_constraints.items():
        if isinstance(parameter := vars(fn).get(name), Tensor) and not constraints.is_dependent(constraint):
            yield from (
                (margin, parameter.ndim - len(fn.batch_shape)) for margin in _within(constraint, parameter)
            )
    # The support of a shifted exponential, say, claims to be all numbers.
    if type(fn).support is TransformedDistribution.support and _has_bounds(fn.base_dist):
        for transform in reversed(fn.transforms):
            value = transform.inv(value)
        yield from ((margin, fn.event_dim) for margin in _within(_support(fn.base_dist), value))


def _within(constraint: Any, value: Tensor) -> Iterator[Tensor]:
    """Only bounds are checked. Some users give a Poisson fractions on purpose."""
    constraint = elementwise(constraint)
    if isinstance(constraint, type(constraints.simplex)):
        yield value
    if hasattr(constraint, "lower_bound"):
        yield value - constraint.lower_bound
    if hasattr(constraint, "upper_bound"):
        yield constraint.upper_bound - value


def _has_bounds(fn: Any) -> bool:
    return any(hasattr(elementwise(_support(fn)), name) for name in ("lower_bound", "upper_bound"))


def _support(fn: Any) -> constraints.Constraint | None:
    try:
        return fn.support
    except NotImplementedError:  # A user's distribution need not declare one.
        return None


def _filler(fn: Any, value: Tensor) -> Tensor:
    """A value that the distribution can give."""
    support = _support(fn)
    if support is None or constraints.is_dependent(support):
        return value.nan_to_num()
    if not support.is_discrete:
        return transform_to(support)(value.new_zeros(transform_to(support).inverse_shape(value.shape))).detach()
    filler = torch.zeros_like(value) + getattr(elementwise(support), "lower_bound", 0)
    if fn.event_dim:
        filler[..., 0] = 1  # One draw of a multinomial.
    return filler


def innermost(fn: Any) -> Any:
    while isinstance(fn, Independent | dist.MaskedDistribution | ExpandedDistribution):
        fn = fn.base_dist
    return fn


def _unvalidated(fn: Any) -> Any:
    copied = object.__new__(type(fn))
    vars(copied).update(vars(fn), _validate_args=False)
    return copied


def _padded(counts: Tensor | bool | None, rank: int) -> Tensor | bool | None:
    return counts[(..., *[None] * rank)] if isinstance(counts, Tensor) else counts
