"""Whatever holds a fit, as ArviZ data and as a diagnosis."""

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyro
import torch
from pyro.infer import MCMC
from pyro.infer.autoguide import AutoDelta, AutoGuide, AutoMessenger
from pyro.infer.autoguide.initialization import InitMessenger

from .._core.cells import some_rows
from .._core.dataset import Dataset
from .._core.isolation import RandomState, isolated, spawn_seeds, stored_params
from .._core.parameter import Values
from .._predict.predictive import Predictive
from .._predict.sampling import sample_targets, with_drawn_weights
from .._rkhs.features import INTERCEPT, WEIGHTS
from .._runtime.arviz_data import InferenceData
from .._runtime.checks import whole_number
from .._runtime.diagnosis import Diagnosis, judge
from .._runtime.memory import require_room
from .bound import bind
from .density import BoundModel, LogDensity, Model
from .draws import over_draws, replay
from .outcome_size import rescaled_functions
from .pyro_guides import PyroGuide
from .result import PRIOR_DRAWS, Groups, HoldsResult, Result, by_chain, may_be_pointwise

_MAP_DRAWS = _GUIDE_DRAWS = 1000


def to_arviz(
    fit: object,
    *args: object,
    model: Model | None = None,
    num_samples: int = 1000,
    random_state: RandomState = 0,
    **kwargs: object,
) -> InferenceData:
    """A fit as ArviZ data, in the user's units.

    The groups are ``posterior``, ``sample_stats`` (for NUTS), ``log_likelihood``, ``posterior_predictive``,
    ``prior``, ``prior_predictive``, ``observed_data``, and ``predictions``, which holds each function's values
    at up to 100 training rows. A MAP fit is one draw or, if its weights were integrated out, 1,000 exact draws
    of those with all else held at the fit.

    There is a ``log_likelihood`` only where LOO from it is honest: not after MAP, and after SVI only if the guide
    has passed its test. The posterior's attribute ``no_log_likelihood`` then says why.

    Args:
        fit: The result of ``run_map``, ``run_svi`` or ``run_nuts``; a fitted estimator; a Pyro ``MCMC`` that
            has run; or a guide that has been fitted.
        args, kwargs: The model's arguments. A loaded estimator or result needs them, and so does a guide that
            does not keep them: a messenger, or one that is no autoguide.
        model: The model, for a loaded result, or for a guide that is not an autoguide.
        num_samples: The number of draws to take from a guide.
        random_state: Seeds the draws that are made for an ``MCMC`` or a guide. A result has its own seed.

    Returns:
        An ``InferenceData``, or from ArviZ 1.0 a ``DataTree``. Its arrays have the shape (chain, draw, ...).

    Example:
        >>> to_arviz(run_map(MultiscaleModel(X, 1), X, y))["posterior"]["sigma"].dims
        ('chain', 'draw', 'basis', 'feature')
    """
    if hasattr(fit, "to_arviz"):
        return fit.to_arviz(*args, **kwargs)
    if isinstance(fit, MCMC):
        result = _from_mcmc(fit, args, kwargs, random_state)
    elif callable(fit):
        result = _from_guide(
            BoundModel(fit, args, kwargs), model, whole_number("num_samples", num_samples), random_state
        )
    elif isinstance(fit, Result) and model is not None:
        result = _with_model(fit, bind(model, args, kwargs))
    elif isinstance(fit, Result) and not (args or kwargs):
        result = fit
    else:
        raise TypeError(
            "to_arviz takes the result of run_map, run_svi or run_nuts, alone or with model= and its arguments; "
            f"an MCMC; or a guide with the model's arguments. It got {type(fit).__name__}."
        )

    density = result.density
    if density is None and result.rows is not None:
        return result.as_data(_with_background(result, result.rows), result.findings)
    if density is None:
        return result.as_data(result.groups(result.draws), result.findings)
    with isolated(result.seed, result.store):
        collapsed = "" in result.posteriors and result.posterior.precision_tril is not None
        draws = result.draws
        if collapsed:
            # These are the model's own draws, without an estimator's wider error bars.
            draws = with_drawn_weights(replace(result.posterior, function_scale=1.0), _MAP_DRAWS).draws
        groups = result.groups(draws)
        count = len(next(iter(draws.values())))
        pointwise = may_be_pointwise(count, result.n_observations)
        if pointwise:
            # A MAP fit's draws share their basis, on which the work is then done once for many of them.
            same = result.posterior.draw(0) if collapsed else {}
            own = {
                name: value
                for name, value in draws.items()
                if name not in same or name in (WEIGHTS.name, INTERCEPT.name)
            }
            size = 1 + density.n_rows // 16 if collapsed else None
            scored = over_draws(density, lambda draw: _score(result, density, same | draw), own, count, size=size)
            for group in ["posterior_predictive"] + ["log_likelihood"] * (not result.against_leaving_out):
                groups[group] = by_chain(
                    {
                        n: result.counted(n, scored[f"{group}/{n}"])
                        for n in result.observed
                        if f"{group}/{n}" in scored
                    },
                    result.num_chains,
                )
        if prior := prior_draws(result, predictive=pointwise):
            groups["prior_predictive"] = by_chain(
                {n: result.counted(n, prior.pop(n)) for n in result.observed if n in prior}, 1
            )
            groups["prior"] = by_chain(result.shown(prior, lasting=False), 1)
    return result.as_data(groups, result.findings)


@torch.no_grad()
def _with_background(result: Result, rows: Dataset) -> Groups:
    """The groups of a fit that has no Pyro model. Each replicate of an observation is drawn by itself."""
    posterior = result.posterior
    with isolated(result.seed):
        groups = result.groups(with_drawn_weights(replace(posterior, function_scale=1.0), _MAP_DRAWS).draws)
        probes = rows.X[some_rows(rows.X, 100)]
        values = sample_targets(posterior, probes, _MAP_DRAWS, False, probes.new_zeros(()))
        groups |= {
            "predictions": by_chain({"mean": values.mT}, 1),
            "observed_data": {"obs": rows.y.cpu().numpy().copy()},
        }
        if may_be_pointwise(_MAP_DRAWS, len(rows)):
            mean, variance, noise = Predictive(posterior).moments_of(rows)
            known = 0 if rows.known_std is None else rows.known_std.square() - posterior.known_variance
            replicates = mean + (variance + noise + known).sqrt() * torch.randn_like(mean.expand(_MAP_DRAWS, -1))
            groups["posterior_predictive"] = by_chain({"obs": replicates}, 1)
    return groups


def diagnose(fit: object) -> Diagnosis:
    """R-hat, effective sample sizes and divergences, in plain words, with what to try next.

    Predictions and widths are judged apart, because predictions often converge where the widths do not.

    Args:
        fit: ArviZ data; a ``Result``; a fitted estimator; an ``MCMC``; or an autoguide that has been fitted.

    Returns:
        A ``Diagnosis``. Print it to read it.

    Example:
        >>> diagnose(run_map(MultiscaleModel(X, 1), X, y)).ok
        True
    """
    if hasattr(fit, "diagnose"):
        return fit.diagnose()
    result = find_result(fit, test=True)
    return judge(fit) if result is None else result.judged()


def find_result(fit: object, with_model: bool = False, test: bool = False) -> Result | None:
    """The result that ``fit`` is or holds, or None for ArviZ data. With ``test``, a guide is tested."""
    if isinstance(fit, Result):
        return fit
    if isinstance(fit, HoldsResult):
        return fit.__msgp_result__(with_model)
    if isinstance(fit, MCMC):
        return _from_mcmc(fit, (), {}, random_state=0)
    if callable(fit):
        return _from_guide(BoundModel(fit), None, _GUIDE_DRAWS, random_state=0, test=test)
    if hasattr(fit, "posterior"):
        return None
    raise TypeError(
        "Expected ArviZ data, a fitted estimator, an MCMC, an autoguide, or the result of run_map, run_svi or "
        f"run_nuts; got {type(fit).__name__}."
    )


def prior_draws(result: Result, predictive: bool) -> Values:
    """Draws from the prior, of the sites that the result has; none if the prior cannot be sampled."""
    density = result.density
    if density is None:
        return {}
    names = [*result.draws, *(result.observations if predictive else ())]

    def draw(values: Values) -> Values:
        sites = replay(density, values, observe=False)
        return {name: sites[name]["value"] for name in names if name in sites}

    # Our own priors are fixed, so they can be drawn in bulk.
    # Each draw factors a Gram matrix, so a very large basis gets fewer.
    largest = max([1, *(getattr(function, "most", function.n_basis) for function in density.functions)])
    count = min(PRIOR_DRAWS, max(30, 10**7 // largest**2))
    bulk = {name: prior.sample(torch.Size([count])) for name, prior in density.fixed_priors.items()}
    try:
        return over_draws(density, draw, bulk, count, skip_failures=True)
    except NotImplementedError:
        return {}


def _score(result: Result, density: LogDensity, draw: Values) -> Values:
    """Each observation's log likelihood given the weights, and a replicate of it."""
    sites = replay(density, {name: value for name, value in draw.items() if name in result.samples})
    scored = {}
    for name in (name for name in result.observed if name in sites):
        fn, value = sites[name]["fn"], sites[name]["value"]
        terms = scored[f"log_likelihood/{name}"] = fn.log_prob(value)
        if name in result.observations:
            # An improper distribution has a density but no draws.
            with contextlib.suppress(NotImplementedError):
                scored[f"posterior_predictive/{name}"] = fn.expand(terms.shape).sample()
    return scored


def _with_model(result: Result, bound: BoundModel) -> Result:
    """A loaded result, with the model that it was fitted to."""
    with isolated(result.seed):
        for name, value in result.params.items():
            pyro.get_param_store()[name] = value.clone()
        density = LogDensity.of(bound.prepared(for_sampling=True))
        expected = {name: site["value"].shape for name, site in density.sites.items() if name in density.blocks}
        if wrong := [
            name for name in expected if name not in result.draws or result.draws[name].shape[1:] != expected[name]
        ]:
            raise ValueError(f"This is not the model of the fit: the result has no such draws of {wrong}.")
        if not bound.is_known and (
            scaled := rescaled_functions(density, [f for f in density.functions if not f.is_auto])
        ):
            density = LogDensity.of(replace(density.bound, substitutes=scaled))
        return replace(result, density=density, store=stored_params(density.param_names), sites=None)


def _from_mcmc(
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


def _from_guide(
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
        own = PyroGuide(density, guide).finished()
        tested = own.tested(count) if test and method == "svi" else None
        draws = own.draw(count) if tested is None else tested.select(torch.arange(count, device="cpu"))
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
