"""Any Pyro model, as a log density over one unconstrained vector."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self, cast

import pyro
import torch
from numpy.typing import ArrayLike
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.infer import config_enumerate
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.infer.mcmc.util import TraceEinsumEvaluator
from pyro.poutine.runtime import Message
from torch import Tensor
from torch.distributions import Distribution, biject_to

from .._core.distributions import StandardizedPrior, StandardizedSupport
from .._core.handlers import DensityRun, sample_sites
from .._core.inputs import as_float
from .._core.isolation import PYRO_LOCK, not_drawing
from .._core.parameter import Values
from .._core.sites import LABEL, Label, is_unbounded
from .._model.function_prior import FunctionPrior
from .._predict.posterior import Posterior
from .._rkhs.features import FeatureMap

Model = Callable[..., object]
Init = Mapping[str, ArrayLike]

Differentiated = Callable[[Tensor], tuple[float, Tensor]]
"""Gives a value and its gradient. Where the model fails the value is NaN."""

Optimizer = Callable[[Differentiated, Tensor, Callable[[], bool]], None]
"""See ``run_map``."""
Override = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Takes a site's unconstrained value to its value and the log Jacobian, in place of the support's transform."""


@dataclass(frozen=True)
class BoundModel:
    """A model with its arguments. Its methods are all that the drivers ask of a model; these suit any."""

    model: Model
    args: tuple[object, ...] = ()
    kwargs: Mapping[str, object] = field(default_factory=dict)

    def __call__(self) -> object:
        return self.model(*self.args, **self.kwargs)

    @property
    def may_draw(self) -> bool:
        """Whether it may use random numbers even where every site has its value."""
        return True

    @property
    def is_distributed(self) -> bool:
        """Whether other processes take part in every run."""
        return False

    def prepared(self, for_sampling: bool) -> "BoundModel":
        """With its data checked once, for the many runs to come."""
        return self

    def prototype(self) -> "BoundModel":
        """A quicker model with the same sites."""
        return self

    def row_counts(self) -> list[int]:
        return [shape[0] for a in (*self.args, *self.kwargs.values()) if (shape := getattr(a, "shape", ()))]

    def shared(self, z: Tensor) -> Tensor:
        """What the latent numbers pass through on their way to the data."""
        return z

    def starts(self, seed: int) -> list[Values] | None:
        """Rival starting values from the data, or None if it has no way to find any."""
        return None

    def second_order(self, density: "LogDensity", always: bool) -> Optimizer | None:
        """An optimizer that knows its curvature, if it has one that is quicker than L-BFGS, or ``always``."""
        return None

    def tolerance(self, n_latent: int, for_sampling: bool) -> float:
        """The least gain in nats that is worth 20 iterations."""
        return 0.02 if for_sampling else 1e-4

    def posterior(self, function: FunctionPrior, draws: Values) -> Posterior:
        return function.posterior(draws)

    def posterior_at(self, latent: Values) -> tuple[Posterior, float] | None:
        """At a MAP fit, what ``MultiscaleModel.posterior_at`` gives; or None, to have the model replayed."""
        return None

    def findings(self, posteriors: Mapping[str, Posterior]) -> list[str]:
        """What its data say against a fit."""
        return []

    def check_minibatches(self) -> None:
        """Raise a ``ValueError`` if it is known to have no term for each row."""


@dataclass(frozen=True)
class _Block:
    """Where a latent site lies in the vector."""

    part: slice
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def is_deterministic(site: Message) -> bool:
    return bool((site["infer"] or {}).get("_deterministic"))


def is_whole(site: Message) -> bool:
    """False inside a plate that subsamples."""
    return all(frame.full_size in (None, frame.size) for frame in site["cond_indep_stack"] if frame.vectorized)


def differentiate(function: Callable[[Tensor], Tensor], z: Tensor) -> tuple[float, Tensor]:
    """The value and the gradient; NaN and zeros where a factorization fails, or a result is not finite."""
    z = z.detach().requires_grad_()
    with contextlib.suppress(torch.linalg.LinAlgError), torch.enable_grad():
        value = function(z)
        gradient = (
            torch.autograd.grad(value, z, materialize_grads=True)[0]
            if value.requires_grad
            else torch.zeros_like(z)
        )
        if math.isfinite((number := value.item()) + gradient.sum().item()):
            return number, gradient
    return math.nan, torch.zeros_like(z)


@dataclass(eq=False, repr=False)
class LogDensity:
    """What ``log_density`` returns, and what MAP, SVI and NUTS all work on.

    The model's continuous latent sites lie end to end in one float64 vector z; discrete ones are summed out.
    Supports are read at every evaluation, so they may depend on other sites.

    Attributes:
        start: A sound first z, of shape (size,).
        jacobian: Whether it is the density of z itself, as a sampler needs, and not that of the sites' values.
    """

    bound: BoundModel
    sites: dict[str, Any]
    """Of one run of the model, at ``start``."""
    blocks: dict[str, _Block]
    start: Tensor
    param_names: list[str]
    jacobian: bool = False
    reparams: Mapping[str, Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]] = field(default_factory=dict)
    """Other coordinates for some sites: each takes z and its own part to its value and the log Jacobian."""
    moving: Tensor | None = None
    """If given, the entries of z that get a gradient."""
    leaves: Sequence[Tensor] = ()
    """Tensors of the parameter store, whose entries follow the sites' in z."""

    @classmethod
    def of(cls, bound: BoundModel, init: Init | None = None, jacobian: bool = False) -> Self:
        # It draws random numbers.
        trace = poutine.trace(InitMessenger(partial(_initial_value, init or {}))(bound.prototype())).get_trace()
        sites = sample_sites(trace)
        continuous = _continuous(sites, init or {})
        parts = {
            name: biject_to(site["fn"].support).inv(site["value"].detach()) for name, site in continuous.items()
        }
        ends = itertools.accumulate(part.numel() for part in parts.values())
        blocks = {
            name: _Block(slice(end - part.numel(), end), part.shape, part.dtype, part.device)
            for (name, part), end in zip(parts.items(), ends, strict=True)
        }
        # A prior that is written with plain numbers is on the CPU, wherever the rest is.
        device = next((part.device for part in parts.values() if not part.is_cpu), "cpu")
        flat = [part.reshape(-1).to(device, torch.float64) for part in parts.values()]
        start = torch.cat(flat) if flat else torch.zeros(0, dtype=torch.float64, device="cpu")
        return cls(bound, sites, blocks, start, list(trace.param_nodes), jacobian)

    def __call__(self, z: Tensor) -> Tensor:
        """The log density () at ``z`` (size,), which autograd can differentiate."""
        with PYRO_LOCK, contextlib.nullcontext() if self.bound.may_draw else not_drawing():
            value = self._score(self._handler(z, score=not self.discrete)).to(z)
        if not (self.leaves and value.requires_grad):
            return value
        # Modules read their own tensors, not slices of z. This term, worth 0, hands it their gradient.
        grads = torch.autograd.grad(value, self.leaves, retain_graph=True, materialize_grads=True)
        gradient = torch.cat([grad.reshape(-1).to(z) for grad in grads])
        return value + (z - z.detach())[-len(gradient) :] @ gradient

    def value_and_gradient(self, z: Tensor) -> tuple[float, Tensor]:
        """The log density at ``z``, and its gradient (size,). Where the model fails they are NaN and zeros."""
        return differentiate(self, z)

    def values(self, z: Tensor) -> Values:
        """The latent sites' values at ``z``, by name."""
        with PYRO_LOCK, torch.no_grad(), self._handler(z, score=False) as run:
            run.wants_density = False
            self.bound.prototype()()
        return run.values

    @cached_property
    def discrete(self) -> list[str]:
        return [name for name, site in self.sites.items() if not site["is_observed"] and name not in self.blocks]

    @cached_property
    def labels(self) -> dict[str, Label]:
        """Of the sites that are ours."""
        return {name: site["infer"][LABEL] for name, site in self.sites.items() if LABEL in site["infer"]}

    @cached_property
    def functions(self) -> list[FunctionPrior]:
        found = {
            name.removesuffix(label.key): label.function for name, label in self.labels.items() if label.function
        }
        return [function.under(prefix) for prefix, function in found.items()]

    @property
    def fixed_priors(self) -> dict[str, StandardizedPrior]:
        return {name: fn for name in self.blocks if isinstance(fn := self.sites[name]["fn"], StandardizedPrior)}

    @cached_property
    def plate_nesting(self) -> int:
        frames = [frame for site in self.sites.values() for frame in site["cond_indep_stack"] if frame.vectorized]
        return max((-frame.dim for frame in frames), default=0)

    @property
    def subsampled(self) -> bool:
        return not all(map(is_whole, self.sites.values()))

    @property
    def n_rows(self) -> int:
        # A collapsed model has no site of the size of its data, but its arguments have that size.
        return max(1, *(site["value"].numel() for site in self.sites.values()), *self.bound.row_counts())

    def holding(self, names: Collection[str]) -> Self:
        """The same, with no gradient in these sites, so that an optimizer leaves them where they start."""
        moving = torch.ones_like(self.start, dtype=torch.bool)
        for name in names:
            moving[self.blocks[name].part] = False
        return replace(self, moving=moving if names else None)

    def with_params(self) -> Self:
        """The same, over the model's ``pyro.param`` sites too."""
        stored = dict(pyro.get_param_store().named_parameters())
        leaves = [stored[name] for name in self.param_names if name in stored and stored[name].requires_grad]
        extended = replace(self, leaves=leaves)
        return replace(extended, start=extended.extended(self.start))

    def extended(self, z: Tensor) -> Tensor:
        """The sites' numbers, followed by the parameters as they now are."""
        return torch.cat([z, *(leaf.detach().reshape(-1).to(z) for leaf in self.leaves)])

    def pack(self, values: Values) -> Tensor:
        """The inverse of ``values``, in the absence of ``reparams``."""
        given = {name: values[name] for name in self.blocks}
        with torch.no_grad():
            sites = sample_sites(poutine.trace(poutine.condition(self.bound.prototype(), given)).get_trace())
        parts = [biject_to(sites[name]["fn"].support).inv(value) for name, value in given.items()]
        return self.extended(torch.cat([self.start[:0], *(part.reshape(-1).to(self.start) for part in parts)]))

    def unpack(self, z: Tensor) -> Values:
        # This also writes the parameters.
        sizes = [block.shape.numel() for block in self.blocks.values()] + [leaf.numel() for leaf in self.leaves]
        parts = z.split(sizes or 1)
        with torch.no_grad():
            for leaf, part in zip(self.leaves, parts[len(self.blocks) :], strict=False):
                leaf.copy_(part.view(leaf.shape))
        return {
            name: part.view(block.shape).to(block.device, block.dtype)
            for (name, block), part in zip(self.blocks.items(), parts, strict=False)
        }

    def slopes(
        self, z: Tensor, function: FunctionPrior, nudge: float = 0.0
    ) -> tuple[FeatureMap, Tensor, Tensor] | None:
        """A function's features, the rows at which the model calls it, and the log density's slope in each value.

        The values are first raised by ``nudge``. It is None if the density does not depend on them.
        """
        run = self._handler(z, score=not self.discrete)
        run.watched, run.nudge = function.key, nudge
        value = self._score(run)
        if (
            not run.calls
            or not value.requires_grad
            or any(call[2].ndim > len(function.weight_shape) for call in run.calls)
        ):
            return None
        feature_maps, rows, leaves = zip(*run.calls, strict=True)
        return (
            feature_maps[0],
            torch.cat(rows),
            torch.cat(torch.autograd.grad(value, leaves, materialize_grads=True), -1),
        )

    def hyperparameters(self) -> list[str]:
        """The latent sites that the prior of another latent site depends on."""
        leaves = {name: part.clone().requires_grad_() for name, part in self.unpack(self.start).items()}
        with _Evaluate(leaves, {}, jacobian=False, score=False):
            sites = sample_sites(poutine.trace(self.bound.prototype()).get_trace())
        priors = sum(sites[name]["fn"].log_prob(sites[name]["value"].detach()).sum() for name in leaves)
        if not isinstance(priors, Tensor) or not priors.requires_grad:
            return []
        grads = torch.autograd.grad(priors, list(leaves.values()), allow_unused=True)
        return [name for name, grad in zip(leaves, grads, strict=True) if grad is not None]

    def require_all_rows(self, method: str) -> None:
        if self.subsampled:
            raise ValueError(f"{method} needs every row at every step, but the model subsamples. Use run_svi.")

    def _handler(self, z: Tensor, *, score: bool) -> "_Evaluate":
        z = self.bound.shared(z if self.moving is None else torch.where(self.moving, z, z.detach()))
        overrides = {name: partial(reparam, z) for name, reparam in self.reparams.items()}
        return _Evaluate(
            self.unpack(z), overrides, jacobian=self.jacobian and (score or bool(self.discrete)), score=score
        )

    def _score(self, run: "_Evaluate") -> Tensor:
        if self.discrete:
            model = poutine.enum(config_enumerate(run(self.bound)), first_available_dim=-1 - self.plate_nesting)
            trace = poutine.trace(model).get_trace()
            run.terms.append(TraceEinsumEvaluator(trace, True, self.plate_nesting).log_prob(trace))
        else:
            run(self.bound)()
        return torch.stack([term.to(self.start) for term in run.terms]).sum()


class _Evaluate(DensityRun):
    """Gives each continuous latent site its value. With ``score`` it also collects the log density's terms."""

    def __init__(
        self, free: Mapping[str, Tensor], overrides: Mapping[str, Override], *, jacobian: bool, score: bool
    ) -> None:
        super().__init__()
        self.free, self.overrides, self.jacobian, self.score = free, overrides, jacobian, score
        self.values: Values = {}
        self.terms: list[Tensor] = []
        self.watched: object = None
        self.nudge = 0.0
        self.calls: list[tuple[FeatureMap, Tensor, Tensor]] = []

    def on_values(self, key: object, feature_map: object, rows: Tensor, values: Tensor) -> Tensor:
        """Add ``nudge`` to the watched function's values, through a leaf that will receive their gradient."""
        if key is not self.watched:
            return values
        self.calls.append(
            (cast(FeatureMap, feature_map), rows.detach(), torch.full_like(values, self.nudge, requires_grad=True))
        )
        return values + self.calls[-1][2]

    def _pyro_sample(self, msg: Any) -> None:
        name, shortcut = msg["name"], getattr(msg["fn"], "shortcut", None)
        plain = self.score and msg["mask"] is None and isinstance(msg["scale"], float) and msg["scale"] == 1
        if plain and shortcut and name in self.free and name not in self.overrides:
            self.values[name], log_density = shortcut(self.free[name], self.jacobian)
            msg["value"], msg["is_observed"] = self.values[name], True
            self.terms.append(log_density)
            return
        if name in self.free:
            msg["value"] = self.values[name] = self._constrain(name, msg["fn"])
            msg["is_observed"] = True
        elif not msg["is_observed"] or msg["infer"].get("_deterministic"):
            return
        if self.score:
            log_prob = msg["fn"].log_prob(msg["value"], *msg["args"], **msg["kwargs"])
            self.terms.append(scale_and_mask(log_prob, msg["scale"], msg["mask"]).sum())

    def _constrain(self, name: str, fn: Distribution) -> Tensor:
        free = self.free[name]
        if name in self.overrides:
            value, log_jacobian = self.overrides[name](free)
            if self.jacobian:
                self.terms.append(log_jacobian)
            return value
        transform = biject_to(fn.support)
        value = transform(free)
        if self.jacobian:
            self.terms.append(transform.log_abs_det_jacobian(free, value).sum())
        return value


def _continuous(sites: dict[str, Any], init: Init) -> dict[str, Any]:
    """The latent sites that make up the vector, after checks of all."""
    continuous = {}
    for name, site in sites.items():
        if site["is_observed"]:
            # Inference runs without validation, so let the distributions check the observations once.
            site["fn"].log_prob(site["value"])
        elif not site["fn"].support.is_discrete:
            continuous[name] = site
            if not is_whole(site):
                raise ValueError(
                    f"The latent site {name!r} is subsampled, so it has no whole draws. Use Pyro's SVI."
                )
        elif not site["fn"].has_enumerate_support:
            raise ValueError(f"The latent site {name!r} is discrete and cannot be enumerated.")
    if unknown := [name for name in init if name not in continuous]:
        raise ValueError(f"init has {unknown[0]!r}, but the latent sites are {list(continuous)}.")
    return continuous


def _initial_value(init: Init, site: Any) -> Tensor:
    name, fn = site["name"], site["fn"]
    if fn.support.is_discrete:
        return fn.sample()
    default = _default_value(fn)
    if name not in init:
        return default
    value = as_float(init[name], f"init[{name!r}]").detach().to(default, copy=True)
    if value.numel() not in (1, default.numel()):
        raise ValueError(f"init[{name!r}] has shape {tuple(value.shape)}, not {tuple(default.shape)}.")
    value = value.reshape(default.shape) if value.numel() > 1 else value.reshape(()).expand(default.shape)
    if not biject_to(fn.support).inv(value).isfinite().all():
        raise ValueError(f"The starting value of {name!r} is outside its prior's support.")
    return value


def _default_value(fn: Any) -> Tensor:
    if isinstance(fn.support, StandardizedSupport):
        return fn.support.start.expand(fn.shape())
    transform = biject_to(fn.support)
    try:
        # The median of a few draws is near the prior's middle, yet parts exchangeable components.
        free = transform.inv(fn.sample(torch.Size([15]))).median(0).values
    except NotImplementedError:
        free = torch.zeros(transform.inverse_shape(fn.shape()))  # An improper prior has no draws.
    # Vague priors such as Gamma(0.001, 0.001) have medians at the edge of floating point.
    return transform(free if is_unbounded(fn) else free.clamp(-30, 30))
