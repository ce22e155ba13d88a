"""A fit as ArviZ data, with the groups for which its model is run again."""

import contextlib
import json
import warnings
from dataclasses import asdict, replace

import torch
from torch import Tensor

from .. import __version__
from .._core.cells import some_rows
from .._core.dataset import Dataset
from .._core.isolation import isolated
from .._core.parameter import Values
from .._density.density import LogDensity
from .._density.draws import over_draws, replay
from .._predict.posterior import Posterior
from .._predict.predictive import Predictive
from .._predict.sampling import draws_of_the_mean, with_drawn_weights
from .._rkhs.features import INTERCEPT, WEIGHTS
from .._runtime.arviz_data import InferenceData, inference_data
from .groups import Groups, axes_of, by_chain, groups_of, shown_draws
from .judging import findings_of, remarks_of, unchecked
from .record import FitRecord

MAX_POINTWISE = 10**8
"""The limit on draws × observations, for the groups that hold a number for each."""
PRIOR_DRAWS = _MAP_DRAWS = 1000


def all_groups(result: FitRecord) -> Groups:
    """The arrays of every ArviZ group that the ``result`` can give. With a model, that is run again."""
    if result.rows is not None:
        return _with_background(result, result.rows)
    if result.density is None:
        return groups_of(result, result.draws)
    with isolated(result.seed, result.store):
        is_collapsed = "" in result.posteriors and result.posterior.precision_tril is not None
        draws = _with_weights(result.posterior) if is_collapsed else result.draws
        groups = groups_of(result, draws)
        pointwise = may_be_pointwise(len(next(iter(draws.values()))), result.n_observations)
        if pointwise:
            groups |= _pointwise_groups(result, result.density, draws, is_collapsed)
        if prior := prior_draws(result, predictive=pointwise):
            replicates = {name: result.counted(name, prior.pop(name)) for name in result.observed if name in prior}
            groups["prior_predictive"] = by_chain(replicates, 1)
            groups["prior"] = by_chain(shown_draws(result, prior, lasting=False), 1)
    return groups


def _with_weights(posterior: Posterior) -> Values:
    """Draws of the weights that a MAP fit has integrated out: the model's own, without any wider error bars."""
    return with_drawn_weights(replace(posterior, function_scale=1.0), _MAP_DRAWS).draws


def _pointwise_groups(result: FitRecord, density: LogDensity, draws: Values, is_collapsed: bool) -> Groups:
    count = len(next(iter(draws.values())))
    shared, size = Values(), None
    if is_collapsed:
        # A MAP fit's draws share their basis, on which the work is then done once for many of them.
        shared, size = result.posterior.draw(0), 1 + density.n_rows // 16
        draws = {
            name: draws[name] for name in draws if name not in shared or name in (WEIGHTS.name, INTERCEPT.name)
        }
    scored = over_draws(density, lambda draw: _score(result, density, shared | draw), draws, count, size=size)
    groups: Groups = {}
    for group in (
        ["posterior_predictive"] if result.against_leaving_out else ["posterior_predictive", "log_likelihood"]
    ):
        names = [name for name in result.observed if f"{group}/{name}" in scored]
        groups[group] = by_chain(
            {name: result.counted(name, scored[f"{group}/{name}"]) for name in names}, result.num_chains
        )
    return groups


def as_data(result: FitRecord) -> InferenceData:
    """``all_groups`` as ArviZ data. Its attributes let ``diagnose`` and the plots work from that alone."""
    groups = all_groups(result)
    attrs: dict[str, str | float] = {
        "inference_library": "pyro_msgp",
        "inference_library_version": __version__,
        "method": result.method,
        "functions": json.dumps({name: each.family.describe() for name, each in result.named.items()}),
        "findings": json.dumps(findings_of(result)),
        "remarks": json.dumps(remarks_of(result)),
        "unchecked": json.dumps(unchecked(result)),
    }
    if result.converged is not None:
        attrs["converged"] = int(result.converged)
    if result.guide_test is not None:
        attrs |= {"pareto_k": result.guide_test.pareto_k, "guide_test": json.dumps(asdict(result.guide_test))}
    if reason := result.against_leaving_out:
        attrs["no_log_likelihood"] = reason
    return inference_data(groups, axes_of(result), attrs)


@torch.no_grad()
def _with_background(result: FitRecord, rows: Dataset) -> Groups:
    """The groups of a MAP fit whose background is integrated out. Each run of its model would factor the rows."""
    posterior = result.posterior
    with isolated(result.seed):
        groups = groups_of(result, _with_weights(posterior))
        probes = rows.X[some_rows(rows.X, 100)]
        values = draws_of_the_mean(posterior, probes, _MAP_DRAWS)
        groups |= {
            "predictions": by_chain({"mean": values}, 1),
            "observed_data": {"obs": rows.y.cpu().numpy().copy()},
        }
        if may_be_pointwise(_MAP_DRAWS, len(rows)):
            replicates = torch.cat(
                [_replicates(posterior, rows[part]) for part in posterior.row_chunks(len(rows))], -1
            )

            groups["posterior_predictive"] = by_chain({"obs": replicates}, 1)
    return groups


def _replicates(posterior: Posterior, rows: Dataset) -> Tensor:
    """(draws, n). Each is drawn by itself."""
    predictive, likelihood = Predictive(posterior), posterior.likelihood
    (component,) = predictive.components(rows.X)
    if not likelihood.has_classes:
        component = predictive.observed(
            component, predictive.floor_variance(rows.X), rows.log_exposure, rows.known_std
        )
    mean, variance, values = component
    normal = torch.randn_like(mean.expand(_MAP_DRAWS, *mean.shape[1:]))
    return likelihood.distribution(likelihood.from_standard(normal, mean, variance), values).sample()


def prior_draws(result: FitRecord, predictive: bool) -> Values:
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


def _score(result: FitRecord, density: LogDensity, draw: Values) -> Values:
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


def may_be_pointwise(n_draws: int, n_observations: int) -> bool:
    """It warns if not."""
    if max(n_draws, PRIOR_DRAWS) * n_observations <= MAX_POINTWISE:
        return True
    warnings.warn(
        f"log_likelihood and the predictive groups are left out: draws × observations exceeds {MAX_POINTWISE:,}.",
        stacklevel=3,
    )
    return False
