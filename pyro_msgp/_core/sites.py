"""From a declared parameter to its Pyro site: latent under a default or a user's prior, or held fixed."""

import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import pyro
import pyro.distributions as dist
import torch
from numpy.typing import ArrayLike
from pyro import poutine
from pyro.distributions.torch_distribution import TorchDistributionMixin
from pyro.poutine.runtime import InferDict
from torch import Tensor
from torch.distributions import Distribution, Transform, biject_to, constraints

from .._runtime.checks import Names
from .distributions import StandardizedPrior
from .handlers import density_only, imposed_value, plate_shape
from .inputs import as_float
from .isolation import seeded
from .parameter import Parameter, Priors, Scales

LABEL = "pyro_msgp"
"""The key, in a site's ``infer`` dict, of its ``Label``."""


@dataclass(frozen=True)
class Label:
    """Marks a site as ours."""

    function: Any = None
    """The ``FunctionPrior`` that reports it, by which inference finds the functions in a model."""
    key: str = ""
    """Its name within that function. A handler may put more before it than the function's own prefix."""
    per_row: bool = False


@dataclass(frozen=True)
class Site:
    name: str
    start: Tensor
    """The starting value or, without a prior, the fixed one."""
    prior: StandardizedPrior | None
    shown: bool = True

    @property
    def is_latent(self) -> bool:
        return self.prior is not None

    def sample(self) -> Tensor:
        """The site's value, in float64."""
        if self.prior is not None:
            return sample(self.name, self.prior).double()
        imposed = None if density_only() or poutine.get_mask() is False else imposed_value(self.name)
        if imposed is not None and not torch.allclose(imposed.to(self.start), self.start):
            raise ValueError(f"{self.name!r} is held fixed by priors, so a handler cannot give it another value.")
        return (report(self.name, self.start, self.start.ndim) if self.shown else self.start).double()

    def is_exchangeable(self) -> bool:
        """Whether the prior, or the fixed value, is the same for every index of the first dimension."""
        if self.prior is None:
            return bool((self.start == self.start[0]).all())
        return is_exchangeable(self.prior)

    def accepts(self, value: Tensor) -> bool:
        """Whether inference could start from ``value``."""
        return self.prior is not None and _inside(self.prior.support, value)


def make_site(
    parameter: Parameter,
    given: Distribution | ArrayLike | None,
    scales: Scales,
    prefix: str = "",
    names: Names = None,
) -> Site:
    """The site for the user's entry ``given``: a distribution, a fixed value, or None for the default prior.

    ``scales.given`` is where inference starts if the prior allows, and sets the shape, dtype and device.
    """
    name, start = prefix + parameter.name, scales.given
    if not isinstance(given, Distribution | None):
        return Site(name, fixed_value(name, given, start, parameter.positive, names), None, parameter.shown)
    prior = adopt(name, parameter.default_prior(scales) if given is None else given, start)
    if parameter.positive and not is_positive(prior):
        raise ValueError(f"The prior for {name!r} allows negative values; use one such as LogNormal or Gamma.")
    if given is not None or isinstance(parameter.prior, Distribution):
        start = _plausible(prior, start)
    step = _step(parameter, scales) if is_unbounded(prior) else 1.0
    return Site(name, start, StandardizedPrior(prior, start, step), parameter.shown)


def sample(name: str, prior: TorchDistributionMixin, obs: Tensor | None = None, **infer: object) -> Tensor:
    """``pyro.sample`` with our label."""
    value = pyro.sample(name, prior, obs=obs, infer=cast(InferDict, {LABEL: Label()} | infer))
    # ``Predictive`` pads a sample's batch dimensions with ones or not, depending on the event shape.
    shape = plate_shape() + prior.shape()[len(prior.shape()) - prior.event_dim :]
    return value.reshape(shape) if value.shape != shape and value.numel() == math.prod(shape) else value


def report(name: str, value: Tensor, event_dim: int, label: Label | None = None) -> Tensor:
    """``pyro.deterministic`` with our label. The value is returned as given, even if a handler conditions it."""
    if not density_only():
        shown = over_plates(value, event_dim)
        fn = dist.Delta(shown, event_dim=event_dim, validate_args=False).mask(False)
        pyro.sample(name, fn, obs=shown, infer=cast(InferDict, {"_deterministic": True, LABEL: label or Label()}))
    return value


def over_plates(value: Tensor, event_dim: int) -> Tensor:
    """With the batch shape of the enclosing plates."""
    return value.expand(torch.broadcast_shapes(plate_shape() + value.shape[value.ndim - event_dim :], value.shape))


def factor(name: str, log_factor: Tensor) -> None:
    """``pyro.factor``, labeled as no likelihood of the user's, and as nothing that a result keeps."""
    # Its distribution moves its argument to torch's default device, if the user has set one.
    with log_factor.device:
        unit = dist.Unit(log_factor, has_rsample=True, validate_args=False)
        infer = {"is_auxiliary": True, LABEL: Label(per_row=True)}
        pyro.sample(name, unit, obs=unit.sample(), infer=cast(InferDict, infer))


def fixed_value(name: str, given: ArrayLike, like: Tensor, positive: bool, names: Names = None) -> Tensor:
    value = as_float(given, name, names).detach().to(like, copy=True)
    if like.ndim == 2 and like.shape[1] == 1 and value.ndim == 1:
        value = value[:, None]
    if not _broadcasts(value.shape, like.shape):
        raise ValueError(f"The value for {name!r} has shape {tuple(value.shape)}, not {tuple(like.shape)}.")
    if not value.isfinite().all() or (positive and (value <= 0).any()):
        raise ValueError(f"The value for {name!r} must be {'positive and ' if positive else ''}finite.")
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
    return moved_like(prior, like).expand(like.shape[:batch_dim])


def moved_like(prior: Distribution, like: Tensor) -> Any:
    """A copy with the dtype and the device of ``like``."""
    return _cast(prior, like, {})


def is_exchangeable(prior: Distribution) -> bool:
    with seeded(0):
        draw = prior.sample()
    # A swap and a rotation generate every permutation.
    swapped, rotated = torch.cat([draw[:2].flip(0), draw[2:]]), draw.roll(1, 0)
    return all(
        torch.isclose(prior.log_prob(other).sum(), prior.log_prob(draw).sum()) for other in (swapped, rotated)
    )


def is_positive(prior: Distribution) -> bool:
    lower = getattr(elementwise(prior.support), "lower_bound", -math.inf)
    return bool((torch.as_tensor(lower, device="cpu") >= 0).all())


def is_unbounded(prior: Distribution) -> bool:
    return isinstance(elementwise(prior.support), type(constraints.real))


def check_keys(priors: Priors | None, known: Sequence[str] | None = None) -> dict[str, Distribution | ArrayLike]:
    """The entries of the user's ``priors``. A misspelled key must not pass for a prior that is in force."""
    if not isinstance(priors, Mapping | None):
        raise TypeError(f"priors must be a dict from names to distributions or values; got {priors!r}.")
    if known is not None and (unknown := [key for key in priors or () if key not in known]):
        raise ValueError(f"priors has no entry {unknown[0]!r}. The entries are: {', '.join(known)}.")
    return {key: value for key, value in (priors or {}).items() if value is not None}


def _step(parameter: Parameter, scales: Scales) -> Tensor:
    """A typical change of an unbounded value, from its units."""
    step = scales.size**parameter.y_power
    if parameter.x_power:
        # A kernel may share one value among the inputs.
        step = step * (scales.cell if scales.given.shape[-1] > 1 else scales.cell.mean()) ** parameter.x_power
    return step.to(scales.given)


def _plausible(prior: Distribution, start: Tensor) -> Tensor:
    """``start`` if the prior could have drawn it, else the likeliest of some draws."""
    with seeded(0):
        draws = prior.sample(torch.Size([64]))
    log_probs = prior.log_prob(draws).reshape(len(draws), -1).sum(-1)
    if _inside(prior.support, start) and prior.log_prob(start).sum() >= log_probs.min():
        return start
    return draws[log_probs.argmax()]


def _inside(support: constraints.Constraint | None, value: Tensor) -> bool:
    return bool(support and support.check(value).all() and biject_to(support).inv(value).isfinite().all())


def _broadcasts(shape: torch.Size, target: torch.Size) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


def elementwise(support: constraints.Constraint | None) -> constraints.Constraint | None:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def _cast(item: Any, like: Tensor, copies: dict[int, object]) -> Any:
    if isinstance(item, Tensor):
        item = item.clone() if item.is_inference() else item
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
