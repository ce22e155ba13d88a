"""Whatever holds a fit, as a ``Result``, as ArviZ data and as a diagnosis."""

from dataclasses import replace

import pyro
from pyro.infer import MCMC

from .._core.isolation import RandomState, isolated, stored_params
from .._density.density import BoundModel, LogDensity, Model
from .._report.arviz import as_data
from .._report.result import HoldsResult, Result
from .._runtime.arviz_data import InferenceData
from .._runtime.checks import whole_number
from .._runtime.diagnosis import Diagnosis, judge
from .bound import bind
from .own_units import rescaled_functions
from .stock_pyro import result_of_guide, result_of_mcmc

_GUIDE_DRAWS = 1000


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
        result = result_of_mcmc(fit, args, kwargs, random_state)
    elif callable(fit):
        result = result_of_guide(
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

    return as_data(result)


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
        return result_of_mcmc(fit, (), {}, random_state=0)
    if callable(fit):
        return result_of_guide(BoundModel(fit), None, _GUIDE_DRAWS, random_state=0, test=test)
    if hasattr(fit, "posterior"):
        return None
    raise TypeError(
        "Expected ArviZ data, a fitted estimator, an MCMC, an autoguide, or the result of run_map, run_svi or "
        f"run_nuts; got {type(fit).__name__}."
    )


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
