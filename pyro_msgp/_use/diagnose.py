"""The diagnosis of whatever holds a fit."""

from typing import Any

from pyro.infer import MCMC

from .._inference.convergence import judge_result
from .._inference.result import Result
from .._inference.stock import from_mcmc
from .._numpy.diagnosis import Diagnosis, judge


def diagnose(fit: Any) -> Diagnosis:
    """R-hat, effective sample sizes and divergences, in plain words, with what to try next.

    ``fit`` is ArviZ data, the result of ``run_nuts``, ``run_svi`` or ``run_map``, a fitted estimator, or a Pyro
    ``MCMC``. Print the answer, or read its ``ok`` and ``divergences``, and the ``r_hat``, ``ess`` and ``ok`` of
    its ``predictions``, ``widths`` and ``other`` parameters. They are judged apart because predictions often
    converge where the widths do not.
    """
    if hasattr(fit, "_fitted"):
        return fit._fitted().diagnosis
    result = find_result(fit)
    return judge(fit) if result is None else judge_result(result)


def find_result(fit: Any) -> Result | None:
    """The result that ``fit`` is or holds, or None for ArviZ data and for an estimator without its rows."""
    if isinstance(fit, Result):
        return fit
    if isinstance(fit, MCMC):
        return from_mcmc(fit, (), {}, random_state=0)
    if hasattr(fit, "_fitted_result"):
        return fit._fitted_result()
    if hasattr(fit, "posterior") or hasattr(fit, "_fitted"):
        return None
    raise TypeError(
        "Expected ArviZ data, a fitted estimator, an MCMC, or the result of run_map, run_svi or run_nuts; "
        f"got {type(fit).__name__}."
    )
