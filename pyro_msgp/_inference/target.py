"""Any Pyro model, as a log density over one unconstrained vector."""

import copy
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from pyro import poutine
from pyro.infer import config_enumerate
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.infer.mcmc.util import TraceEinsumEvaluator
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from .._math.span import Span
from .._math.tensors import as_float
from .._pyro.layout import Layout
from .._pyro.placed import Placed, PlacedSupport
from .._pyro.sites import LABEL, is_unbounded
from .evaluate import Evaluate

Values = dict[str, Tensor]


@dataclass(frozen=True)
class Call:
    """A model with its arguments."""

    model: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self) -> Any:
        return self.model(*self.args, **self.kwargs)


@dataclass(frozen=True)
class _Block:
    """Where a latent site lies in the vector."""

    part: slice
    shape: torch.Size
    dtype: torch.dtype


def sample_sites(trace: poutine.Trace) -> dict[str, Any]:
    return {n: s for n, s in trace.nodes.items() if s["type"] == "sample" and not site_is_subsample(s)}


def is_deterministic(site: Any) -> bool:
    return bool(site["infer"].get("_deterministic"))


def is_whole(site: Any) -> bool:
    """False inside a plate that subsamples."""
    return all(frame.full_size in (None, frame.size) for frame in site["cond_indep_stack"] if frame.vectorized)


class Target:
    """The model's continuous latent sites, end to end in a float64 vector; discrete ones are summed out.

    It evaluates the same sites as ``poutine.trace``, but keeps no trace and skips what is only reported.
    Supports are read at every evaluation, so they may depend on other sites. Building it draws random numbers.
    """

    def __init__(self, call: Call, init: Mapping[str, Any] | None = None) -> None:
        self.call = call
        self.surrogates: Mapping[str, Any] = {}
        trace = poutine.trace(InitMessenger(partial(_initial_value, init or {}))(call)).get_trace()
        sites = sample_sites(trace)
        latent = {name: site for name, site in sites.items() if not site["is_observed"]}
        continuous = {name: site for name, site in latent.items() if not site["fn"].support.is_discrete}
        self.discrete = [name for name in latent if name not in continuous]
        self._check(sites, continuous, init or {})
        self._lay_out(continuous)

        frames = [frame for site in sites.values() for frame in site["cond_indep_stack"] if frame.vectorized]
        self.plate_nesting = max((-frame.dim for frame in frames), default=0)
        self.subsampled = not all(map(is_whole, sites.values()))
        for name, site in continuous.items():
            if not is_whole(site):
                raise ValueError(
                    f"The latent site {name!r} is subsampled, so it has no whole draws. Use Pyro's SVI."
                )
        self.param_names = list(trace.param_nodes)
        self.masks = {name: site["mask"] for name, site in sites.items()}
        self.fixed_priors = {n: site["fn"] for n, site in continuous.items() if isinstance(site["fn"], Placed)}
        labels = {name: site["infer"][LABEL] for name, site in sites.items() if LABEL in site["infer"]}
        self.ours = labels.keys() & continuous.keys()
        self.layouts: list[Layout] = list({label.layout: None for label in labels.values() if label.layout})
        # A collapsed model has no site of the size of its data, but its arguments have that size.
        sizes = [site["value"].numel() for site in sites.values()]
        self.n_rows = max(1, *sizes, *self.argument_lengths())

    def argument_lengths(self) -> list[int]:
        return [len(a) for a in (*self.call.args, *self.call.kwargs.values()) if getattr(a, "shape", ())]

    def with_surrogates(self, surrogates: Mapping[str, Any]) -> Self:
        """The same model, with other coordinates for these sites of whitened weights."""
        target = copy.copy(self)
        target.surrogates = surrogates
        return target

    def with_call(self, call: Call) -> Self:
        """Another model with the same latent sites."""
        target = copy.copy(self)
        target.call = call
        return target

    def log_density(self, z: Tensor, *, jacobian: bool = False) -> Tensor:
        """The log joint density at the sites' values or, with ``jacobian``, the density of ``z`` itself."""
        return self._score(self._handler(z, jacobian=jacobian, score=not self.discrete)).to(z)

    def values(self, z: Tensor) -> Values:
        """The sites' values at ``z``."""
        with torch.no_grad(), self._handler(z, jacobian=False, score=False) as run:
            self.call()
        return run.values

    def pack(self, values: Mapping[str, Tensor]) -> Tensor:
        """The inverse of ``values``, in the absence of surrogates."""
        given = {name: values[name] for name in self.blocks}
        with torch.no_grad():
            sites = sample_sites(poutine.trace(poutine.condition(self.call, given)).get_trace())
        parts = [biject_to(sites[name]["fn"].support).inv(value) for name, value in given.items()]
        return torch.cat([self.start[:0], *(part.reshape(-1).double() for part in parts)])

    def unpack(self, z: Tensor) -> Values:
        parts = z.split([block.part.stop - block.part.start for block in self.blocks.values()] or 1)
        return {
            name: part.view(block.shape).to(block.dtype)
            for (name, block), part in zip(self.blocks.items(), parts, strict=False)
        }

    def slopes(self, z: Tensor, layout: Layout, nudge: float = 0.0) -> tuple[Span, Tensor, Tensor] | None:
        """A function's span, the rows at which the model calls it, and the log density's slope in each value.

        The values are first raised by ``nudge``. It is None if the density does not depend on them.
        """
        run = self._handler(z, jacobian=False, score=not self.discrete)
        run.watched, run.nudge = layout, nudge
        log_density = self._score(run)
        if not run.calls or not log_density.requires_grad:
            return None
        spans, rows, leaves = zip(*run.calls, strict=True)
        return (
            spans[0],
            torch.cat(rows),
            torch.cat(torch.autograd.grad(log_density, leaves, materialize_grads=True)),
        )

    def hyperparameters(self) -> list[str]:
        """The latent sites that the prior of another latent site depends on."""
        leaves = {name: part.clone().requires_grad_() for name, part in self.unpack(self.start).items()}
        with Evaluate(leaves, {}, jacobian=False, score=False):
            sites = sample_sites(poutine.trace(self.call).get_trace())
        priors = sum(sites[name]["fn"].log_prob(sites[name]["value"].detach()).sum() for name in leaves)
        if not isinstance(priors, Tensor) or not priors.requires_grad:
            return []
        grads = torch.autograd.grad(priors, list(leaves.values()), allow_unused=True)
        return [name for name, grad in zip(leaves, grads, strict=True) if grad is not None]

    def require_all_rows(self, method: str) -> None:
        if self.subsampled:
            raise ValueError(f"{method} needs every row at every step, but the model subsamples. Use run_svi.")

    def _handler(self, z: Tensor, *, jacobian: bool, score: bool) -> Evaluate:
        overrides = {
            name: lambda free, s=surrogate: s.transform(z, s.layout.current_span(), free)
            for name, surrogate in self.surrogates.items()
        }
        return Evaluate(self.unpack(z), overrides, jacobian=jacobian, score=score)

    def _score(self, run: Evaluate) -> Tensor:
        if self.discrete:
            model = poutine.enum(config_enumerate(run(self.call)), first_available_dim=-1 - self.plate_nesting)
            trace = poutine.trace(model).get_trace()
            run.terms.append(TraceEinsumEvaluator(trace, True, self.plate_nesting).log_prob(trace))
        else:
            run(self.call)()
        return torch.stack([term.double() for term in run.terms]).sum()

    def _check(self, sites: dict[str, Any], continuous: dict[str, Any], init: Mapping[str, Any]) -> None:
        for name in self.discrete:
            if not sites[name]["fn"].has_enumerate_support:
                raise ValueError(f"The latent site {name!r} is discrete and cannot be enumerated.")
        for name in init:
            if name not in continuous:
                raise ValueError(f"init has {name!r}, but the latent sites are {list(continuous)}.")
        # Inference runs without validation, so let the distributions check the observations once.
        for site in sites.values():
            if site["is_observed"]:
                site["fn"].log_prob(site["value"])

    def _lay_out(self, sites: dict[str, Any]) -> None:
        parts = {name: biject_to(site["fn"].support).inv(site["value"].detach()) for name, site in sites.items()}
        ends = itertools.accumulate(part.numel() for part in parts.values())
        self.blocks = {
            name: _Block(slice(end - part.numel(), end), part.shape, part.dtype)
            for (name, part), end in zip(parts.items(), ends, strict=True)
        }
        flat = [part.reshape(-1).double() for part in parts.values()]
        self.start = torch.cat(flat) if flat else torch.zeros(0, dtype=torch.float64, device="cpu")


def _initial_value(init: Mapping[str, Any], site: Any) -> Tensor:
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
    if isinstance(fn.support, PlacedSupport):
        return fn.support.start.expand(fn.shape())
    transform = biject_to(fn.support)
    try:
        # The median of a few draws is near the prior's middle, yet parts exchangeable components.
        free = transform.inv(fn.sample(torch.Size([15]))).median(0).values
    except NotImplementedError:
        free = torch.zeros(transform.inverse_shape(fn.shape()))  # An improper prior has no draws.
    # Vague priors such as Gamma(0.001, 0.001) have medians at the edge of floating point.
    return transform(free if is_unbounded(fn) else free.clamp(-30, 30))
