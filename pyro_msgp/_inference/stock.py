"""Results from Pyro's own ``MCMC`` and guides."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from pyro.infer import MCMC
from pyro.infer.autoguide import AutoDelta, AutoGuide
from pyro.infer.autoguide.initialization import InitMessenger

from .._pyro.randomness import spawn_seeds
from .draws import over_draws
from .isolation import isolated
from .result import Result
from .svi import draw_from_guide
from .target import Call, Target


def from_mcmc(mcmc: MCMC, args: tuple[Any, ...], kwargs: Mapping[str, Any], random_state: Any) -> Result:
    model = getattr(mcmc.kernel, "model", None)
    if model is None or mcmc._samples is None:
        raise ValueError("The MCMC must have been run, with a kernel that was given a model.")
    call = Call(model, args, kwargs) if args or kwargs else Call(model, mcmc._args, mcmc._kwargs)
    seed, later_seed = spawn_seeds(random_state, 2)
    with isolated(seed):
        target, latent = Target(call), mcmc.get_samples()
        if missing := [name for name in target.blocks if name not in latent]:
            raise ValueError(f"The MCMC did not save {missing}; run it without save_params.")
        shape = (mcmc.num_chains, mcmc.num_samples)
        diverging = np.zeros(shape, dtype=bool)
        for chain, diagnostics in enumerate(mcmc._diagnostics):
            diverging[chain, diagnostics.get("divergences", [])] = True

        def log_density(values: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            return {"lp": target.log_density(target.pack(values), jacobian=True)}

        lp = over_draws(target, log_density, latent, diverging.size)["lp"].reshape(shape).cpu().numpy()
        return Result("nuts", target, latent, later_seed, shape=shape, stats={"diverging": diverging, "lp": lp})


def from_guide(guide: Call, model: Callable[..., Any] | None, num_samples: int, random_state: Any) -> Result:
    if model is None:
        model = _model_of(guide.model)
    if getattr(guide.model, "prototype_trace", True) is None:
        raise ValueError("The guide has not been fitted.")
    seed, later_seed = spawn_seeds(random_state, 2)
    method, count = ("map", 1) if isinstance(guide.model, AutoDelta) else ("svi", num_samples)
    with isolated(seed):
        target = Target(Call(model, guide.args, guide.kwargs))
        return Result(method, target, draw_from_guide(target, guide, count), later_seed, shape=(1, count))


def _model_of(guide: Callable[..., Any]) -> Callable[..., Any]:
    if not isinstance(guide, AutoGuide):
        raise ValueError("Only an autoguide knows its model. Pass it too: to_arviz(guide, *args, model=model).")
    model = guide.model
    # Autoguides wrap their model in a handler that would give collapsed weights a starting value, not a draw.
    wrapped: Any = getattr(model, "args", ())
    return wrapped[1] if len(wrapped) == 2 and isinstance(wrapped[0], InitMessenger) else model
