"""Guides that Pyro runs: an autoguide, or one that the user wrote."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO, TraceEnum_ELBO, autoguide, config_enumerate
from pyro.poutine.guide import GuideMessenger
from torch import Tensor

from .._core.handlers import sample_sites
from .._core.isolation import forget_params, stored_leaves
from .._core.parameter import Values
from .._density.density import BoundModel, LogDensity, Model
from .._density.draws import log_densities, over_draws
from .._density.importance import FEWEST, Tested, smoothed
from .._density.supports import RespectSupports, innermost
from .adam import minimize
from .minibatches import in_minibatches

_NEEDS_PARTS = "it needs more than a model. Build it yourself, and pass that object"
_ABSTRACT = "it is only the base of other guides"
_REFUSED: dict[type, str] = {
    autoguide.AutoDelta: "it is one point, and no posterior. Use run_map",
    autoguide.AutoDiscreteParallel: "it leaves out the continuous sites, and discrete ones need no guide",
    **dict.fromkeys(
        [autoguide.AutoCallable, autoguide.AutoGuideList, autoguide.AutoNormalizingFlow], _NEEDS_PARTS
    ),
    **dict.fromkeys([autoguide.AutoGuide, autoguide.AutoContinuous, autoguide.AutoMessenger], _ABSTRACT),
}
_LOG_Q = "pyro_msgp_log_q"


def checked_class(kind: type) -> type:
    """The class of autoguide, unless it cannot give a posterior by itself."""
    if kind in _REFUSED:
        raise ValueError(f"The guide cannot be the class {kind.__name__}: {_REFUSED[kind]}.")
    return kind


@dataclass(frozen=True)
class PyroGuide:
    """A guide over the model's own sites, with its arguments."""

    density: LogDensity
    guide: BoundModel
    batch_size: int | None = None
    engine = "torch"

    @classmethod
    def given(cls, density: LogDensity, guide: BoundModel, batch_size: int | None = None) -> "PyroGuide":
        """A guide that the user has built."""
        if batch_size is not None and isinstance(guide.model, GuideMessenger):
            raise ValueError("A messenger guide runs its own model, which batch_size cannot cut. Pass its class.")
        return cls(density, guide, batch_size)

    @classmethod
    def of_class(cls, kind: type, density: LogDensity, mode: Tensor, batch_size: int | None) -> "PyroGuide":
        """A new autoguide, which starts at the ``mode`` if it takes a start."""
        dtypes = {block.dtype for block in density.blocks.values()}
        if issubclass(kind, autoguide.AutoGaussian | autoguide.AutoStructured) and dtypes != {
            torch.get_default_dtype()
        }:
            raise ValueError(
                f"The guide cannot be the class {kind.__name__}: it computes in {torch.get_default_dtype()}, and "
                "the model does not. 'full_rank' holds every correlation that it does."
            )
        forget_params(but=density.param_names)
        start = {"init_loc_fn": autoguide.init_to_value(values=density.values(mode))}
        density = replace(density, bound=replace(density.bound, all_rows=False), reparams={})
        if issubclass(kind, GuideMessenger):
            if density.discrete:
                raise ValueError(f"The guide {kind.__name__} cannot sum out {density.discrete}. Use AutoNormal.")
            model = _training_model(density, batch_size)
        else:
            model = poutine.block(density.bound, hide=density.discrete)
        guide = kind(model, **({} if issubclass(kind, autoguide.AutoNormalizingFlow) else start))
        return cls(density, BoundModel(guide), batch_size)

    def optimize(self, rate: float, max_iter: int, on_step: Callable[[float], bool]) -> tuple[list[float], bool]:
        density, guide = self.density, self.guide
        model = _training_model(density, self.batch_size)
        elbo = (TraceEnum_ELBO if density.discrete else Trace_ELBO)(max_plate_nesting=density.plate_nesting)
        if isinstance(guide.model, GuideMessenger):
            # It runs the model itself. Wrapped, Pyro would not know that, and the likelihood would cancel.
            loss = partial(elbo.differentiable_loss, guide.model.model, guide.model, *guide.args, **guide.kwargs)
        else:
            loss = partial(elbo.differentiable_loss, config_enumerate(model) if density.discrete else model, guide)
        with poutine.trace(param_only=True) as used:
            loss()
        names = list(used.trace.param_nodes)
        rates = [rate * _pace(name, leaf) for name in names for leaf in stored_leaves([name])]
        return minimize(loss, stored_leaves(names), rates, max_iter, on_step)

    def finished(self) -> "PyroGuide":
        """The guide to draw from. Laplace's is a point until its curvature is taken."""
        guide = self.guide
        if not isinstance(guide.model, autoguide.AutoLaplaceApproximation):
            return self
        try:
            with torch.enable_grad():
                normal = guide.model.laplace_approximation(*guide.args, **guide.kwargs)
        except (NotImplementedError, RuntimeError) as error:
            raise ValueError(
                f"The guide AutoLaplaceApproximation has no covariance at its point ({error}). The built-in "
                "guide 'full_rank' starts as Laplace's approximation, and needs no second derivatives."
            ) from error
        return replace(self, guide=replace(guide, model=normal))

    def draw(self, count: int) -> Values:
        return self._draws(count)[0]

    def tested(self, count: int) -> Tested | None:
        """None unless the guide has a density over just the model's continuous sites."""
        whole = LogDensity.of(replace(self.density.bound, all_rows=True), self.density.values(self.density.start))
        if whole.subsampled or not self._has_density():
            return None
        draws, log_q = self._draws(max(count, FEWEST))
        log_p = log_densities(whole, lambda draw: whole(whole.pack(draw)), draws)
        return Tested(
            smoothed(log_p - log_q), lambda chosen: {name: value[chosen] for name, value in draws.items()}
        )

    def _has_density(self) -> bool:
        """Whether it draws as many random numbers as the model has. A point has fewer, and a mixture more."""
        blocks, count = self.density.blocks, 0
        for name, site in self._run().items():
            if name in self.density.discrete:
                return False
            if not isinstance(innermost(site["fn"]), dist.Delta) and not site["is_observed"]:
                count += blocks[name].shape.numel() if name in blocks else site["value"].numel()
        return count == sum(block.shape.numel() for block in blocks.values())

    def _draws(self, count: int) -> tuple[Values, np.ndarray]:
        """The latent sites' values, and the guide's log density there."""

        def draw(_: Values) -> Values:
            sites = self._run()
            if missing := [name for name in self.density.blocks if name not in sites]:
                raise ValueError(f"The guide does not sample {missing}.")
            terms = [site["fn"].log_prob(site["value"]).sum().double().cpu() for site in sites.values()]
            values = {
                name: sites[name]["value"]
                for name in (*self.density.blocks, *self.density.discrete)
                if name in sites
            }
            return values | {_LOG_Q: torch.stack(terms).sum() if terms else torch.zeros((), device="cpu")}

        draws = over_draws(self.density, draw, {}, count)
        # A guide keeps tensors from its last run, and those of a batch could not be copied or saved.
        self._run()
        return draws, draws.pop(_LOG_Q).numpy()

    @torch.no_grad()
    def _run(self) -> dict[str, Any]:
        """The guide's own sites in one draw."""
        if isinstance(self.guide.model, GuideMessenger):
            self.guide()
            return sample_sites(self.guide.model.get_traces()[1])
        return sample_sites(poutine.trace(self.guide).get_trace())


def _training_model(density: LogDensity, batch_size: int | None) -> Model:
    return RespectSupports()(in_minibatches(density, batch_size))


def _pace(name: str, leaf: Tensor) -> float:
    """A factor on a parameter's rate. Adam moves every entry by about that, and those of a matrix's row add up."""
    is_matrix = name.endswith(("scale_tril", "cov_factor"))
    return 1 / math.sqrt(leaf.shape[-1]) if is_matrix else 1.0
