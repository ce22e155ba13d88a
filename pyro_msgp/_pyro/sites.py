"""One named quantity of a model: latent under a default or a user's prior, or held fixed."""

import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, biject_to, constraints

from .._math.tensors import as_float
from .._numpy.inference_data import Axis
from .._numpy.tables import Names
from .execution import density_only, plate_shape
from .placed import Placed
from .randomness import seeded

LABEL = "pyro_msgp"
"""The key, in a site's ``infer`` dict, of its ``Label``."""


@dataclass(frozen=True)
class Label:
    """Marks a site as ours, and says how to show it."""

    axes: tuple[Axis, ...] = ()
    shown: bool = True
    """False for a site that only serves the computation."""
    per_row: bool = False
    layout: Any = None
    """The function that the site belongs to."""


@dataclass(frozen=True)
class Site:
    name: str
    start: Tensor
    """The starting value or, without a prior, the fixed one."""
    prior: Placed | None
    label: Label

    def sample(self) -> Tensor:
        """The site's value, in float64."""
        if self.prior is None:
            return report(self.name, self.start, self.label, self.start.ndim).double()
        return sample(self.name, self.prior, self.label).double()

    def is_exchangeable(self) -> bool:
        """Whether the prior, or the fixed value, is the same for every index of the first dimension."""
        if self.prior is None:
            return bool((self.start == self.start[0]).all())
        return is_exchangeable(self.prior)

    def accepts(self, value: Tensor) -> bool:
        """Whether inference could start from ``value``."""
        return self.prior is not None and _inside(self.prior.support, value)


def sample(name: str, prior: Any, label: Label) -> Tensor:
    return _over_plates(pyro.sample(name, prior, infer={LABEL: label}), prior.event_shape)  # type: ignore


def report(name: str, value: Tensor, label: Label, event_dim: int) -> Tensor:
    """``pyro.deterministic`` with a label. The value is returned as given, even if a handler conditions it."""
    if not density_only() and (label.shown or label.per_row):
        shape = plate_shape() + value.shape[value.ndim - event_dim :]
        shown = value.expand(torch.broadcast_shapes(shape, value.shape))
        fn = dist.Delta(shown, event_dim=event_dim, validate_args=False).mask(False)
        pyro.sample(name, fn, obs=shown, infer={"_deterministic": True, LABEL: label})  # type: ignore
    return value


def factor(name: str, log_factor: Tensor) -> None:
    # ``pyro.factor`` moves its argument to torch's default device, if the user has set one.
    with log_factor.device:
        pyro.factor(name, log_factor)


def make_site(
    name: str,
    given: Any,
    default: Distribution,
    start: Tensor,
    label: Label,
    *,
    step: Tensor | float = 1.0,
    positive: bool = False,
    names: Names = None,
) -> Site:
    """The site for the user's entry ``given``: a distribution, a fixed value, or None for ``default``.

    ``start`` sets the shape, dtype and device. ``step`` is a typical change of an unbounded value.
    """
    if given is None:
        return Site(name, start, Placed(adopt(name, default, start), start, step), label)
    if not isinstance(given, Distribution):
        return Site(name, fixed_value(name, given, start, positive=positive, names=names), None, label)
    prior = adopt(name, given, start)
    if positive and not is_positive(prior):
        raise ValueError(f"The prior for {name!r} allows negative values; use one such as LogNormal or Gamma.")
    start = _plausible(prior, start)
    return Site(name, start, Placed(prior, start, step if is_unbounded(prior) else 1.0), label)


def fixed_value(name: str, given: Any, like: Tensor, *, positive: bool, names: Names = None) -> Tensor:
    value = as_float(given, name, names).detach().to(like, copy=True)
    if like.ndim == 2 and like.shape[1] == 1 and value.ndim == 1:
        value = value[:, None]
    if not _broadcasts(value.shape, like.shape):
        raise ValueError(f"The value for {name!r} has shape {tuple(value.shape)}, not {tuple(like.shape)}.")
    if not value.isfinite().all() or (positive and (value <= 0).any()):
        raise ValueError(f"The value for {name!r} must be {'positive and ' * positive}finite.")
    return value.expand(like.shape)


def adopt(name: str, prior: Distribution, like: Tensor) -> Distribution:
    """A copy of ``prior`` with the shape, dtype and device of ``like``.

    Priors made from Python numbers are float32, which is too coarse for L-BFGS and NUTS.
    """
    if prior.support is None or prior.support.is_discrete:
        raise ValueError(f"The prior for {name!r} must be continuous; got {type(prior).__name__}.")
    shape, batch_dim = prior.batch_shape + prior.event_shape, like.ndim - len(prior.event_shape)
    if not _broadcasts(shape, like.shape) or prior.event_shape != like.shape[batch_dim:]:
        raise ValueError(f"The prior for {name!r} has shape {tuple(shape)}, not {tuple(like.shape)}.")
    return _cast(prior, like, {}).expand(like.shape[:batch_dim])


def is_exchangeable(prior: Distribution) -> bool:
    with seeded(0):
        draw = prior.sample()
    # A swap and a rotation generate every permutation.
    swapped, rotated = torch.cat([draw[:2].flip(0), draw[2:]]), draw.roll(1, 0)
    return all(
        torch.isclose(prior.log_prob(other).sum(), prior.log_prob(draw).sum()) for other in (swapped, rotated)
    )


def is_positive(prior: Distribution) -> bool:
    lower = getattr(_elementwise(prior.support), "lower_bound", -math.inf)
    return bool((torch.as_tensor(lower, device="cpu") >= 0).all())


def check_keys(priors: Any, known: tuple[str, ...], more: bool = False) -> dict[str, Any]:
    """The entries of the user's ``priors``. A misspelled key must not pass for a prior that is in force.

    With ``more``, other keys are left for a later check.
    """
    if priors is None:
        return {}
    if not isinstance(priors, Mapping):
        raise TypeError(f"priors must be a dict from names to distributions or values; got {priors!r}.")
    unknown = [key for key in priors if key not in known]
    if unknown and not more:
        raise ValueError(f"priors has no entry {unknown[0]!r}. The entries are: {', '.join(known)}.")
    return {key: value for key, value in priors.items() if value is not None}


def _over_plates(value: Tensor, event_shape: torch.Size) -> Tensor:
    # ``Predictive`` pads a sample's batch dimensions with ones or not, depending on the event shape.
    shape = plate_shape() + event_shape
    return value.reshape(shape) if value.shape != shape and value.numel() == math.prod(shape) else value


def _plausible(prior: Distribution, start: Tensor) -> Tensor:
    """``start`` if the prior could have drawn it, else the likeliest of some draws."""
    with seeded(0):
        draws = prior.sample(torch.Size([64]))
    log_probs = prior.log_prob(draws).reshape(len(draws), -1).sum(-1)
    if _inside(prior.support, start) and prior.log_prob(start).sum() >= log_probs.min():
        return start
    return draws[log_probs.argmax()]


def _inside(support: Any, value: Tensor) -> bool:
    return bool(support.check(value).all() and biject_to(support).inv(value).isfinite().all())


def _broadcasts(shape: torch.Size, target: torch.Size) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


def _elementwise(support: Any) -> Any:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def is_unbounded(prior: Distribution) -> bool:
    return isinstance(_elementwise(prior.support), type(constraints.real))


def _cast(item: Any, like: Tensor, copies: dict[int, Any]) -> Any:
    if isinstance(item, Tensor):
        return item.to(like) if item.is_floating_point() else item.to(like.device)
    if isinstance(item, list):
        return [_cast(part, like, copies) for part in item]
    if isinstance(item, Distribution | Transform):
        # A transform and its inverse refer to each other.
        if id(item) not in copies:
            new = copies[id(item)] = object.__new__(type(item))
            vars(new).update({k: _cast(v, like, copies) for k, v in vars(item).items()}, _validate_args=False)
        return copies[id(item)]
    # A weak reference is to a cached inverse, which is rebuilt on demand.
    return None if isinstance(item, weakref.ref) else item
