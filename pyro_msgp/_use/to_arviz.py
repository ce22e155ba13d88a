"""Results as ArviZ data."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from pyro.distributions.util import scale_and_mask
from pyro.infer import MCMC

from .._inference.convergence import as_data, basic_groups, by_chain, shown
from .._inference.draws import over_draws, replay
from .._inference.isolation import isolated
from .._inference.joint import choose_draws
from .._inference.posterior import Posterior
from .._inference.result import Result
from .._inference.stock import from_guide, from_mcmc
from .._inference.target import Call, Values
from .._numpy.arguments import whole_number

MAX_POINTWISE = 10**8
"""The limit on draws × observations, for the groups that hold a number for each."""

_MAP_DRAWS = 1000
_PRIOR_DRAWS = 1000


def to_arviz(
    fit: Any,
    *args: Any,
    model: Callable[..., Any] | None = None,
    num_samples: int = 1000,
    random_state: Any = 0,
    **kwargs: Any,
) -> Any:
    """ArviZ's ``InferenceData`` (a ``DataTree`` from ArviZ 1.0), in the user's units.

    The groups are ``posterior``, ``sample_stats`` (for NUTS), ``log_likelihood``, ``posterior_predictive``,
    ``prior``, ``prior_predictive``, ``observed_data``, and ``predictions``, which holds each function's values
    at up to 100 training rows. A MAP fit is one draw or, if its weights were integrated out, 1,000 exact draws
    of those with all else held at the fit.

    Args:
        fit: The result of ``run_map``, ``run_svi`` or ``run_nuts``; a fitted estimator; a Pyro ``MCMC`` that
            has run; or a guide that has been fitted.
        args, kwargs: The model's arguments. Only a guide needs them, and a loaded estimator.
        model: The model, for a guide that is not an autoguide.
        num_samples: The number of draws to take from a guide.
        random_state: Seeds the draws that are made for an ``MCMC`` or a guide. A result has its own seed.
    """
    if hasattr(fit, "to_arviz"):
        return fit.to_arviz(*args, **kwargs)
    if isinstance(fit, MCMC):
        result = from_mcmc(fit, args, kwargs, random_state)
    elif callable(fit):
        result = from_guide(Call(fit, args, kwargs), model, whole_number("num_samples", num_samples), random_state)
    elif isinstance(fit, Result) and not (args or kwargs):
        result = fit
    else:
        raise TypeError(
            "to_arviz takes the result of run_map, run_svi or run_nuts alone, an MCMC, or a guide with the "
            f"model's arguments; got {type(fit).__name__}."
        )

    with isolated(result._seed, result._store):
        draws = _with_weight_draws(result)
        groups = basic_groups(result, draws)
        count = len(next(iter(draws.values())))
        pointwise = (
            max(count, _PRIOR_DRAWS) * sum(value.numel() for value in result._observed.values()) <= MAX_POINTWISE
        )
        if pointwise:
            scored = over_draws(result._target, lambda draw: _score(result, draw), draws, count)
            for group in ("log_likelihood", "posterior_predictive"):
                groups[group] = by_chain({n: scored[f"{group}/{n}"] for n in result._observed}, result.num_chains)
        else:
            warnings.warn(
                f"log_likelihood and the predictive groups are left out: draws × observations exceeds "
                f"{MAX_POINTWISE:,}.",
                stacklevel=2,
            )
        if prior := prior_draws(result, predictive=pointwise):
            groups["prior_predictive"] = by_chain({n: prior.pop(n) for n in result._observed if n in prior}, 1)
            groups["prior"] = by_chain(shown(result, prior), 1)
    return as_data(result, groups)


def prior_draws(result: Result, predictive: bool) -> Values:
    """Draws from the prior, of the sites that the result has; none if the prior cannot be sampled."""
    target = result._target
    names = [*result._draws, *(result._observed if predictive else ())]

    def draw(values: Values) -> Values:
        sites = replay(target, values, observe=False)
        return {name: sites[name]["value"] for name in names if name in sites}

    # Our own priors are fixed, so they can be drawn in bulk.
    bulk = {name: prior.sample(torch.Size([_PRIOR_DRAWS])) for name, prior in target.fixed_priors.items()}
    try:
        return over_draws(target, draw, bulk, _PRIOR_DRAWS, skip_failures=True)
    except NotImplementedError:
        return {}


def _score(result: Result, draw: Values) -> Values:
    """Each observation's log likelihood given the weights, and a replicate of it."""
    sites = replay(result._target, {name: value for name, value in draw.items() if name in result.samples})
    scored = {}
    for name in result._observed:
        fn, value = sites[name]["fn"], sites[name]["value"]
        scored[f"log_likelihood/{name}"] = scale_and_mask(fn.log_prob(value), mask=result._target.masks.get(name))
        scored[f"posterior_predictive/{name}"] = fn.expand(scored[f"log_likelihood/{name}"].shape).sample()
    return scored


def _with_weight_draws(result: Result) -> Values:
    posterior = Posterior.of(result) if "" in result._layouts else None
    if posterior is None or posterior.precision_tril is None:
        return result._draws
    return choose_draws(posterior, _MAP_DRAWS).draws
