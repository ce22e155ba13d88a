"""A ``Result`` from one of Pyro's own: an ``MCMC`` that has run, or a guide that has been fitted."""

import inspect
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from pyro.infer import MCMC
from pyro.infer.autoguide import AutoDelta, AutoGuide, AutoMessenger
from pyro.infer.autoguide.initialization import InitMessenger

from .._core.isolation import RandomState, isolated, spawn_seeds
from .._core.parameter import Values
from .._density.density import BoundModel, LogDensity, Model
from .._density.draws import over_draws
from .._report.result import Result
from .._runtime.memory import require_room
from .bound import bind
from .pyro_guides import PyroGuide


def result_of_mcmc(
    mcmc: MCMC, args: tuple[object, ...], kwargs: Mapping[str, object], random_state: RandomState
) -> Result:
    model = getattr(mcmc.kernel, "model", None)
    if model is None or mcmc._samples is None:
        raise ValueError("The MCMC must have been run, with a kernel that was given a model.")
    bound = bind(model, args, kwargs) if args or kwargs else bind(model, mcmc._args, mcmc._kwargs)
    seed, later_seed = spawn_seeds(random_state, 2)
    with isolated(seed):
        density, latent = LogDensity.of(bound, jacobian=True), mcmc.get_samples()
        if missing := [name for name in density.blocks if name not in latent]:
            raise ValueError(f"The MCMC did not save {missing}; run it without save_params.")
        shape = (mcmc.num_chains, mcmc.num_samples)
        diverging = np.zeros(shape, dtype=bool)
        for chain, diagnostics in enumerate(mcmc._diagnostics):
            diverging[chain, diagnostics.get("divergences", [])] = True

        def score(values: Values) -> Values:
            return {"lp": density(density.pack(values))}

        lp = over_draws(density, score, latent, diverging.size)["lp"].reshape(shape).cpu().numpy()
        return Result.collect(
            "nuts", density, latent, later_seed, shape=shape, stats={"diverging": diverging, "lp": lp}
        )


def result_of_guide(
    guide: BoundModel, model: Model | None, num_samples: int, random_state: RandomState, test: bool = True
) -> Result:
    if model is None:
        model = _model_of(guide.model)
    is_messenger = isinstance(guide.model, AutoMessenger)
    if getattr(guide.model, "prototype_trace", True) is None or (
        is_messenger and not hasattr(guide.model, "trace")
    ):
        raise ValueError("The guide has not been fitted.")
    if is_messenger and not (guide.args or guide.kwargs) and inspect.signature(model).parameters:
        raise ValueError(
            "A messenger guide does not keep the model's arguments. Pass them: to_arviz(guide, *args). The plots "
            "and diagnose take what that returns."
        )
    if isinstance(guide.model, AutoGuide) and not (guide.args or guide.kwargs):
        # It remembers the arguments of its first call.
        first = guide.model.prototype_trace.nodes["_INPUT"]
        guide = BoundModel(guide.model, first["args"], first["kwargs"])
    seed, later_seed = spawn_seeds(random_state, 2)
    method, count = ("map", 1) if isinstance(guide.model, AutoDelta) else ("svi", num_samples)
    with isolated(seed):
        density = LogDensity.of(bind(model, guide.args, guide.kwargs))
        require_room(count * density.numbers_of_a_draw, num_samples=num_samples)
        fitted = PyroGuide(density, guide).finished()
        tested = fitted.tested(count) if test and method == "svi" else None
        draws = fitted.draw(count) if tested is None else tested.select(torch.arange(count, device="cpu"))
        guide_test = None if tested is None else tested.importance.test
        return Result.collect(method, density, draws, later_seed, shape=(1, count), guide_test=guide_test)


def _model_of(guide: Model) -> Model:
    if not isinstance(guide, AutoGuide | AutoMessenger):
        raise ValueError(
            "Only an autoguide knows its model. Pass it too: to_arviz(guide, *args, model=model). The plots and "
            "diagnose take what that returns."
        )
    model = guide.model
    # Autoguides wrap their model in a handler that would give collapsed weights a starting value, not a draw.
    wrapped: Sequence[Model] = getattr(model, "args", ())
    return wrapped[1] if len(wrapped) == 2 and isinstance(wrapped[0], InitMessenger) else model
