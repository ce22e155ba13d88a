"""Any Pyro model, as a log density over one unconstrained vector."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.infer import TraceEnum_ELBO, config_enumerate
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from .._math.tensors import as_float
from .._pyro.execution import DensityRun
from .._pyro.placed import Placed, PlacedSupport
from .._pyro.sites import LABEL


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


class Target:
    """The model's continuous latent sites, end to end in a float64 vector; discrete ones are summed out.

    It evaluates the same sites as ``poutine.trace``, but keeps no trace and skips what is only reported.
    Supports are read at every evaluation, so they may depend on other sites. Building it draws random numbers.
    """

    def __init__(self, call: Call, init: Mapping[str, Any] | None = None) -> None:
        self.call = call
        trace = poutine.trace(InitMessenger(partial(_initial_value, init or {}))(call)).get_trace()
        sites = [site for site in trace.nodes.values() if site["type"] == "sample"]
        latent = [site for site in sites if not site["is_observed"] and not site_is_subsample(site)]
        continuous = [site for site in latent if not site["fn"].support.is_discrete]
        self.discrete = [site["name"] for site in latent if site["fn"].support.is_discrete]
        for name in self.discrete:
            if not trace.nodes[name]["fn"].has_enumerate_support:
                raise ValueError(f"The latent site {name!r} is discrete and cannot be enumerated.")
        unknown = [name for name in init or {} if name not in trace]
        if unknown:
            raise ValueError(f"init has {unknown[0]!r}; the latent sites are {[s['name'] for s in continuous]}.")

        frames = [frame for site in sites for frame in site["cond_indep_stack"] if frame.vectorized]
        self.plate_nesting = max((-frame.dim for frame in frames), default=0)
        self.subsampled = any(frame.full_size not in (None, frame.size) for frame in frames)
        self.param_names = list(trace.param_nodes)
        self.ours = {site["name"] for site in continuous if LABEL in site["infer"]}
        self.fixed_priors = {site["name"]: site["fn"] for site in continuous if isinstance(site["fn"], Placed)}
        # A collapsed model shows its observations only when it is asked for draws.
        values = {site["name"]: site["value"] for site in latent}
        with torch.no_grad():
            drawing = poutine.trace(poutine.mask(poutine.condition(call, values), mask=False)).get_trace()
        observed = [name for name in drawing.observation_nodes if name not in values]
        self.masks = {name: trace.nodes[name]["mask"] if name in trace else None for name in observed}
        self.n_observed = sum(
            drawing.nodes[name]["value"].numel()
            for name in observed
            if not drawing.nodes[name]["infer"].get("_deterministic")
        )

        parts = [biject_to(site["fn"].support).inv(site["value"].detach()) for site in continuous]
        ends = list(itertools.accumulate(part.numel() for part in parts))
        self.blocks = {
            site["name"]: _Block(slice(end - part.numel(), end), part.shape, part.dtype)
            for site, part, end in zip(continuous, parts, ends, strict=True)
        }
        flat = [part.reshape(-1).double() for part in parts]
        self.start = torch.cat(flat) if flat else torch.zeros(0, dtype=torch.float64, device="cpu")
        for site, part in zip(continuous, parts, strict=True):
            if not part.isfinite().all():
                raise ValueError(f"The starting value of {site['name']!r} is outside its prior's support.")
        # Inference runs without validation, so let the distributions check the observations once.
        for site in sites:
            if site["is_observed"]:
                site["fn"].log_prob(site["value"])

    def log_density(self, z: Tensor, *, jacobian: bool = False) -> Tensor:
        """The log joint density at the sites' values or, with ``jacobian``, the density of ``z`` itself."""
        with _Evaluate(self.unpack(z), jacobian, score=not self.discrete) as run:
            if self.discrete:
                elbo = TraceEnum_ELBO(max_plate_nesting=self.plate_nesting)
                model = config_enumerate(lambda: run.inside(self.call))
                run.terms.append(-elbo.differentiable_loss(model, lambda: None))
            else:
                self.call()
        return torch.stack([term.to(z) for term in run.terms]).sum()

    def values(self, z: Tensor) -> dict[str, Tensor]:
        """The sites' values at ``z``."""
        with torch.no_grad(), _Evaluate(self.unpack(z), jacobian=False, score=False) as run:
            self.call()
        return run.values

    def pack(self, values: Mapping[str, Tensor]) -> Tensor:
        """The inverse of ``values``."""
        given = {name: values[name] for name in self.blocks}
        nodes = poutine.trace(poutine.condition(self.call, given)).get_trace().nodes
        return torch.cat([biject_to(nodes[n]["fn"].support).inv(v).reshape(-1).double() for n, v in given.items()])

    def unpack(self, z: Tensor) -> dict[str, Tensor]:
        parts = z.split([block.part.stop - block.part.start for block in self.blocks.values()])
        return {
            name: part.view(block.shape).to(block.dtype)
            for (name, block), part in zip(self.blocks.items(), parts, strict=True)
        }

    def hyperparameters(self) -> list[str]:
        """The latent sites that the prior of another latent site depends on."""
        leaves = {name: part.clone().requires_grad_() for name, part in self.unpack(self.start).items()}
        with _Evaluate(leaves, jacobian=False, score=False):
            nodes = poutine.trace(self.call).get_trace().nodes
        priors = sum(nodes[name]["fn"].log_prob(nodes[name]["value"].detach()).sum() for name in leaves)
        if not isinstance(priors, Tensor) or not priors.requires_grad:
            return []
        grads = torch.autograd.grad(priors, list(leaves.values()), allow_unused=True)
        return [name for name, grad in zip(leaves, grads, strict=True) if grad is not None]

    def require_all_rows(self, method: str) -> None:
        if self.subsampled:
            raise ValueError(f"{method} needs every row at every step, but the model subsamples. Use run_svi.")


class _Evaluate(DensityRun):
    """Gives each latent site its value, and collects the terms of the log density."""

    def __init__(self, unconstrained: dict[str, Tensor], jacobian: bool, score: bool) -> None:
        super().__init__()
        self.unconstrained, self.jacobian, self.score = unconstrained, jacobian, score
        self.values: dict[str, Tensor] = {}
        self.terms: list[Tensor] = []

    def inside(self, call: Call) -> None:
        """Run the model with this handler innermost, so that enumeration sees the values as observed."""
        inner = _Evaluate(self.unconstrained, self.jacobian, score=False)
        self.unconstrained, inner.terms = {}, self.terms
        with inner:
            call()

    def _pyro_sample(self, msg: Any) -> None:
        free = self.unconstrained.get(msg["name"])
        if free is not None:
            transform = biject_to(msg["fn"].support)
            msg["value"] = self.values[msg["name"]] = transform(free)
            msg["is_observed"] = True
            if self.jacobian:
                self.terms.append(transform.log_abs_det_jacobian(free, msg["value"]).sum())
        elif not msg["is_observed"] or msg["infer"].get("_deterministic"):
            return
        if self.score:
            log_prob = msg["fn"].log_prob(msg["value"], *msg["args"], **msg["kwargs"])
            self.terms.append(scale_and_mask(log_prob, msg["scale"], msg["mask"]).sum())


def _initial_value(init: Mapping[str, Any], site: Any) -> Tensor:
    fn = site["fn"]
    if fn.support.is_discrete:
        return fn.sample()
    if site["name"] in init:
        like = _default_value(site)
        value = as_float(init[site["name"]], f"init[{site['name']!r}]").detach().to(like, copy=True)
        if value.numel() not in (1, like.numel()):
            raise ValueError(f"init[{site['name']!r}] has shape {tuple(value.shape)}, not {tuple(like.shape)}.")
        return value.reshape(like.shape) if value.numel() > 1 else value.reshape(()).expand(like.shape)
    return _default_value(site)


def _default_value(site: Any) -> Tensor:
    fn = site["fn"]
    if isinstance(fn.support, PlacedSupport):
        return fn.support.start.expand(fn.shape())
    transform = biject_to(fn.support)
    try:
        # The median of a few draws is near the prior's middle, yet parts exchangeable components.
        free = transform.inv(fn.sample(torch.Size([15]))).median(0).values
    except NotImplementedError:
        free = torch.zeros(transform.inverse_shape(fn.shape()))  # An improper prior has no draws.
    return transform(free.nan_to_num(0.0, -math.log(1e-6), math.log(1e-6)))
