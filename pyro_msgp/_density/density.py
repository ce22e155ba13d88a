"""Any Pyro model, as a log density over one unconstrained vector."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self, cast

import numpy as np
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
from torch.distributions import Distribution
from torch.utils._pytree import tree_leaves

from .._core.batch import Batch
from .._core.cells import median
from .._core.dataset import row_chunks
from .._core.distributions import Drawn, StandardizedPrior, StandardizedSupport
from .._core.handlers import DensityRun, Substitutes, sample_sites, without_subsampling
from .._core.inputs import as_float
from .._core.isolation import PYRO_LOCK, not_drawing, seeded, stored_leaves
from .._core.parameter import Values
from .._core.sites import LABEL, Label, is_unbounded
from .._model.auto_prior import AutoPrior
from .._model.function_prior import FunctionPrior
from .._predict.posterior import Posterior
from .._rkhs.features import FeatureMap
from .._runtime.listed import Listed
from .supports import Margins, RespectSupports, barrier, innermost, onto_support, total_log_prob, validate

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
    substitutes: Mapping[object, FunctionPrior] = field(default_factory=dict)
    """By a function's key: its prior, with what a driver has settled about it from the data."""
    units: Mapping[str, float] = field(default_factory=dict, kw_only=True)
    """By a site's name: what 1 in the vector stands for, where that is not 1."""
    all_rows: bool = field(default=False, kw_only=True)
    """Whether plates that would subsample take every row."""
    batch: Batch | None = field(default=None, kw_only=True)
    """The rows that it runs on, if not on all."""
    scales_itself: ClassVar[bool] = False
    """Whether its default priors follow the unit of its targets."""

    def __call__(self) -> object:
        # A model may take gradients itself, even in a run that wants none of it.
        gradients = torch.set_grad_enabled(torch.is_grad_enabled() or not self.is_known)
        plates = without_subsampling() if self.all_rows else contextlib.nullcontext()
        with gradients, plates, Substitutes(self.substitutes):
            if self.batch is not None:
                return self.batch.run(self.model, self.args, self.kwargs)
            return self.model(*self.args, **self.kwargs)

    @property
    def is_known(self) -> bool:
        """Whether it is one of ours, which checks its data itself, and draws nothing outside its sites."""
        return False

    @property
    def is_distributed(self) -> bool:
        """Whether other processes take part in every run."""
        return False

    @property
    def is_dense(self) -> bool:
        """Whether a run factors a matrix of all its rows, which is neither compiled nor batched."""
        return False

    def prepared(self, for_sampling: bool) -> "BoundModel":
        """With its data checked once, for the many runs to come."""
        return self

    def auto_functions(self) -> list[AutoPrior]:
        """Those whose number of basis functions is unknown."""
        with seeded(0), contextlib.suppress(torch.linalg.LinAlgError):
            return [each for each in LogDensity.of(self).functions if isinstance(each, AutoPrior)]
        return []

    def prototype(self) -> "BoundModel":
        """A quicker model with the same sites."""
        return self

    def row_counts(self) -> list[int]:
        return [shape[0] for a in (*self.args, *self.kwargs.values()) if (shape := getattr(a, "shape", ()))]

    def shared(self, z: Tensor) -> Tensor:
        """What the latent numbers pass through on their way to the data."""
        return z

    def starts(self, seed: int) -> list[Values] | None:
        """Candidate starting values from the data, or None if it has no way to find any."""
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
    unit: float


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
class LogDensity(Listed):
    """What ``log_density`` returns, and what MAP, SVI and NUTS all work on.

    The model's continuous latent sites lie end to end in one float64 vector z; discrete ones are summed out.
    Supports are read at every evaluation, so they may depend on other sites.

    Attributes:
        start: A sound first z, of shape (size,).
        jacobian: Whether it is the density of z itself, as a sampler needs, and not that of the sites' values.
    """

    _documented = "start", "jacobian", "value_and_gradient", "values"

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
    barrier: float = 0.0
    """The weight of terms that keep an optimizer off the edges of supports."""
    rows: Batch | None = None
    """How to cut the model, if it has many rows and is known to be the sum over any parts of them."""

    @classmethod
    def of(cls, bound: BoundModel, init: Init | None = None, jacobian: bool = False) -> Self:
        # It draws random numbers.
        with pyro.validation_enabled(False):  # The start may yet be impossible; see ``validate``.
            started = InitMessenger(partial(_initial_value, init or {}))(bound.prototype())
            trace = poutine.trace(started).get_trace()
        sites = sample_sites(trace)
        continuous = _continuous(sites, init or {})
        parts = {
            name: onto_support(site["fn"]).inv(site["value"].detach()).detach()
            for name, site in continuous.items()
        }
        ends = itertools.accumulate(part.numel() for part in parts.values())
        units = {name: bound.units.get(name, 1.0) for name in parts}
        blocks = {
            name: _Block(slice(end - part.numel(), end), part.shape, part.dtype, part.device, units[name])
            for (name, part), end in zip(parts.items(), ends, strict=True)
        }
        # A prior that is written with plain numbers is on the CPU, wherever the rest is.
        device = next((part.device for part in parts.values() if not part.is_cpu), "cpu")
        flat = [part.reshape(-1).to(device, torch.float64) / units[name] for name, part in parts.items()]
        start = torch.cat(flat) if flat else torch.zeros(0, dtype=torch.float64, device="cpu")
        return cls(bound, sites, blocks, start, list(trace.param_nodes), jacobian)

    def __call__(self, z: Tensor) -> Tensor:
        """The log density () at ``z`` (size,), which autograd can differentiate."""
        with PYRO_LOCK, not_drawing() if self.bound.is_known else contextlib.nullcontext():
            value = self._score(self._handler(z, score=not self.discrete)).to(z)
        if not (self.leaves and value.requires_grad):
            return value
        # Modules read their own tensors, not slices of z. This term, worth 0, hands it their gradient.
        grads = torch.autograd.grad(value, self.leaves, retain_graph=True, materialize_grads=True)
        gradient = torch.cat([grad.reshape(-1).to(z) for grad in grads])
        return value + (z - z.detach())[-len(gradient) :] @ gradient

    def value_and_gradient(self, z: Tensor) -> tuple[float, Tensor]:
        """The log density at ``z``, and its gradient (size,). Where the model fails they are NaN and zeros."""
        if self.rows is None:
            return differentiate(self, z)
        parts = [(share, *differentiate(part, z)) for share, part in self.parts()]
        value = sum(share * value for share, value, _ in parts)
        gradient = torch.stack([share * gradient for share, _, gradient in parts]).sum(0)
        return value, torch.zeros_like(z) if math.isnan(value) else gradient

    @torch.no_grad()
    def value(self, z: Tensor) -> float:
        """The log density alone; NaN where the model fails."""
        with contextlib.suppress(torch.linalg.LinAlgError):
            return float(sum(share * part(z) for share, part in self.parts()))
        return math.nan

    def on(self, rows: np.ndarray | range) -> Self:
        """For a density that can be cut: that of these rows, which are scaled up to stand for all."""
        assert self.rows is not None
        return replace(self, bound=replace(self.bound, batch=replace(self.rows, rows=rows)), rows=None)

    @cached_property
    def brief(self) -> Self:
        """A quicker density with the same latent sites, if there is one."""
        return self if self.rows is None else self.on(range(16))

    def parts(self) -> list[tuple[float, Self]]:
        """Each with its share of the rows. One at a time, they stay in the cache and take little memory."""
        if self.rows is None:
            return [(1.0, self)]
        count, width = self.rows.n_rows, sum(function.n_basis for function in self.functions)
        chunks = (range(count)[chunk] for chunk in row_chunks(count, width, self.device))
        return [(len(rows) / count, self.on(rows)) for rows in chunks]

    def values(self, z: Tensor) -> Values:
        """The latent sites' values at ``z``, by name."""
        with PYRO_LOCK, torch.no_grad(), pyro.validation_enabled(False), self._handler(z, score=False) as run:
            run.wants_density = False
            self.brief.bound.prototype()()
        return {name: value.detach() for name, value in run.values.items()}

    @cached_property
    def discrete(self) -> list[str]:
        latent = (name for name, site in self.sites.items() if not site["is_observed"])
        return [name for name in latent if self.sites[name]["fn"].support.is_discrete]

    @cached_property
    def device(self) -> torch.device:
        """Where the model computes. Its data may be on a GPU while priors of plain numbers keep z on the CPU."""
        tensors = [self.start, *(site["value"] for site in self.sites.values())]
        tensors += tree_leaves((self.bound.args, dict(self.bound.kwargs)))
        away = (each.device for each in tensors if isinstance(each, Tensor) and not each.is_cpu)
        return next(away, torch.device("cpu"))

    @cached_property
    def labels(self) -> dict[str, Label]:
        """Of the sites that are ours."""
        return {name: site["infer"][LABEL] for name, site in self.sites.items() if LABEL in site["infer"]}

    @cached_property
    def functions(self) -> list[FunctionPrior]:
        by_prefix = {
            name.removesuffix(label.key): label.function for name, label in self.labels.items() if label.function
        }
        return [function.under(prefix) for prefix, function in by_prefix.items()]

    @property
    def fixed_priors(self) -> dict[str, StandardizedPrior]:
        return {name: fn for name in self.blocks if isinstance(fn := self.sites[name]["fn"], StandardizedPrior)}

    @cached_property
    def plate_nesting(self) -> int:
        frames = [frame for site in self.sites.values() for frame in site["cond_indep_stack"] if frame.vectorized]
        return max((-frame.dim for frame in frames), default=0)

    @property
    def subsampled(self) -> bool:
        """Whether a plate takes other rows in each run."""
        return self.bound.batch is None and not all(map(is_whole, self.sites.values()))

    @property
    def n_rows(self) -> int:
        if self.bound.batch is not None:
            return len(self.bound.batch)
        # A collapsed model has no site of the size of its data, but its arguments have that size.
        return max(1, *(site["value"].numel() for site in self.sites.values()), *self.bound.row_counts())

    @property
    def rounding(self) -> float:
        """A bound on the relative error of a term, from the least precise of its sites."""
        kinds = {site["value"].dtype for site in self.sites.values() if site["value"].is_floating_point()}
        return 100 * max(torch.finfo(kind).eps for kind in {torch.float64, *kinds})

    @property
    def numbers_of_a_draw(self) -> int:
        """In the vector, and in the latent and deterministic sites that a result keeps."""
        kept = [site for site in self.sites.values() if not site["is_observed"] or is_deterministic(site)]
        labels = [site["infer"].get(LABEL, Label()) for site in kept]
        sizes = [site["value"].numel() for site, label in zip(kept, labels, strict=True) if not label.per_row]
        return len(self.start) + sum(sizes) + sum(function.n_basis for function in self.functions)

    def restarted(self, z: Tensor) -> Self:
        return self.of(self.bound, self.values(z), self.jacobian)

    def holding(self, names: Collection[str]) -> Self:
        """The same, with no gradient in these sites, so that an optimizer leaves them where they start."""
        moving = torch.ones_like(self.start, dtype=torch.bool)
        for name in names:
            moving[self.blocks[name].part] = False
        return replace(self, moving=moving if names else None)

    def with_params(self) -> Self:
        """The same, over the model's ``pyro.param`` sites too."""
        extended = replace(self, leaves=stored_leaves(self.param_names))
        return replace(extended, start=extended.extended(self.start))

    def extended(self, z: Tensor) -> Tensor:
        """The sites' numbers, followed by the parameters as they now are."""
        return torch.cat([z, *(leaf.detach().reshape(-1).to(z) for leaf in self.leaves)])

    def pack(self, values: Values) -> Tensor:
        """The inverse of ``values``, in the absence of ``reparams``."""
        given = {name: values[name] for name in self.blocks}
        with torch.no_grad(), pyro.validation_enabled(False):
            sites = sample_sites(poutine.trace(poutine.condition(self.bound.prototype(), given)).get_trace())
        parts = [
            onto_support(sites[name]["fn"]).inv(value) / self.blocks[name].unit for name, value in given.items()
        ]
        return self.extended(torch.cat([self.start[:0], *(part.reshape(-1).to(self.start) for part in parts)]))

    def unpack(self, z: Tensor) -> Values:
        # This also writes the parameters.
        sizes = [block.shape.numel() for block in self.blocks.values()] + [leaf.numel() for leaf in self.leaves]
        parts = z.split(sizes or 1)
        with torch.no_grad():
            for leaf, part in zip(self.leaves, parts[len(self.blocks) :], strict=False):
                leaf.copy_(part.view(leaf.shape))
        return {
            name: (part if block.unit == 1 else part * block.unit).view(block.shape).to(block.device, block.dtype)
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
        leaves, sites = self._with_graph()
        with pyro.validation_enabled(False):
            return _feeding(leaves, [sites[name]["fn"].log_prob(sites[name]["value"].detach()) for name in leaves])

    def scaled_by(self) -> dict[str, list[str]]:
        """The user's latent sites with a location and a scale, and the others that this scale depends on."""
        leaves, sites = self._with_graph()
        priors = {name: innermost(sites[name]["fn"]) for name in leaves if name not in self.labels}
        scales = {name: fn.scale for name, fn in priors.items() if {"loc", "scale"} <= fn.arg_constraints.keys()}
        return {name: parents for name, scale in scales.items() if (parents := _feeding(leaves, [scale]))}

    @torch.enable_grad()
    def _with_graph(self) -> tuple[Values, dict[str, Any]]:
        leaves = {name: part.clone().requires_grad_() for name, part in self.unpack(self.start).items()}
        with pyro.validation_enabled(False), _Evaluate(leaves, {}, jacobian=False, score=False):
            return leaves, sample_sites(poutine.trace(self.bound.prototype()).get_trace())

    def margins(self, z: Tensor) -> Margins:
        """How far the sites' values and parameters lie inside their bounds."""
        run = self._handler(z, score=True)
        with PYRO_LOCK, pyro.validation_enabled(False):
            run(self.bound)()
        return run.margins

    def validate(self, z: Tensor) -> None:
        """Inference runs without validation, so this lets the distributions check their arguments once."""
        with PYRO_LOCK, torch.no_grad():
            trace = poutine.trace(poutine.condition(self.bound.prototype(), self.values(z))).get_trace()
            for name, site in sample_sites(trace).items():
                if site["is_observed"] and name not in self.blocks and not is_deterministic(site):
                    validate(site["fn"], site["value"], site["mask"])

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
        # Without validation, a parameter that overflows gives NaN and not an exception.
        with pyro.validation_enabled(False):
            if self.discrete:
                model = RespectSupports()(config_enumerate(run(self.bound)))
                trace = poutine.trace(poutine.enum(model, first_available_dim=-1 - self.plate_nesting)).get_trace()
                run.terms.append(TraceEinsumEvaluator(trace, True, self.plate_nesting).log_prob(trace))
            else:
                run(self.bound)()
        terms = run.terms + [self.barrier * term for term in (barrier(run.margins) if self.barrier else ())]
        if self.jacobian and self.bound.units:
            terms += [
                self.start.new_tensor(math.log(each.unit) * each.shape.numel()) for each in self.blocks.values()
            ]
        return torch.stack([term.to(self.start) for term in terms]).sum()


class _Evaluate(DensityRun):
    """Gives each continuous latent site its value. With ``score`` it also collects the log density's terms."""

    def __init__(
        self, free: Mapping[str, Tensor], overrides: Mapping[str, Override], *, jacobian: bool, score: bool
    ) -> None:
        super().__init__()
        self.free, self.overrides, self.jacobian, self.score = free, overrides, jacobian, score
        self.values: Values = {}
        self.terms: list[Tensor] = []
        self.margins: Margins = []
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
            if msg["args"] or msg["kwargs"] or not isinstance(msg["fn"], Distribution):
                terms = msg["fn"].log_prob(msg["value"], *msg["args"], **msg["kwargs"])
                self.terms.append(scale_and_mask(terms, msg["scale"], msg["mask"]).sum())
            else:
                self.terms.append(total_log_prob(msg["fn"], msg["value"], msg["scale"], msg["mask"], self.margins))

    def _constrain(self, name: str, fn: Distribution) -> Tensor:
        free = self.free[name]
        if name in self.overrides:
            value, log_jacobian = self.overrides[name](free)
            self.terms.append(log_jacobian)
            return value
        transform = onto_support(fn)
        value = transform(free)
        if self.jacobian:
            self.terms.append(transform.log_abs_det_jacobian(free, value).sum())
        return value


@torch.enable_grad()
def _feeding(leaves: Values, results: list[Tensor]) -> list[str]:
    """The leaves that any of the results depends on."""
    totals = [result.sum() for result in results if result.requires_grad]
    if not totals:
        return []
    grads = torch.autograd.grad(totals, list(leaves.values()), allow_unused=True, retain_graph=True)
    return [name for name, grad in zip(leaves, grads, strict=True) if grad is not None]


def _continuous(sites: dict[str, Any], init: Init) -> dict[str, Any]:
    """The latent sites that make up the vector, after checks of all."""
    continuous = {}
    for name, site in sites.items():
        if site["is_observed"] or isinstance(site["fn"], Drawn):
            continue
        if not site["fn"].support.is_discrete:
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
    if fn.support.is_discrete or isinstance(fn, Drawn):
        return fn.sample()
    default = _default_value(fn)
    if name not in init:
        return default
    value = as_float(init[name], f"init[{name!r}]").detach().to(default, copy=True)
    if value.numel() not in (1, default.numel()):
        raise ValueError(f"init[{name!r}] has shape {tuple(value.shape)}, not {tuple(default.shape)}.")
    value = value.reshape(default.shape) if value.numel() > 1 else value.reshape(()).expand(default.shape)
    if not onto_support(fn).inv(value).isfinite().all():
        raise ValueError(f"The starting value of {name!r} is outside its prior's support.")
    return value


def _default_value(fn: Any) -> Tensor:
    if isinstance(fn.support, StandardizedSupport):
        return fn.support.start.expand(fn.shape())
    transform = onto_support(fn)
    try:
        # The median of a few draws is near the prior's middle, yet parts exchangeable components.
        free = median(transform.inv(fn.sample(torch.Size([15]))))
    except NotImplementedError:
        free = torch.zeros(transform.inverse_shape(fn.shape()))  # An improper prior has no draws.
    # Vague priors such as Gamma(0.001, 0.001) have medians at the edge of floating point.
    return transform(free if is_unbounded(fn) else free.clamp(-30, 30))
