"""ArviZ data from an estimator's fit, which holds draws but no model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._inference.convergence import attributes_of, by_chain, width_deviation
from .._inference.isolation import isolated
from .._inference.result import Result
from .._inference.search import Setting
from .._inference.starts import latent_only
from .._inference.target import Call, Target
from .._math.cells import count_distinct
from .._math.rows import Rows
from .._numpy.inference_data import Axis, inference_data
from .codec import find_missing
from .fit import Fit
from .recipe import stand_in


def restore_result(fit: Fit, rows: Rows) -> Result:
    """The result that inference on ``rows`` would have been, had it ended with the fit's draws."""
    assert fit.recipe is not None
    posterior, device = fit.posterior, fit.spread.device
    draws, m = posterior.draws, posterior.draws["centers"].shape[1]
    setting = Setting(posterior.objective, fit.attributes["width_prior_std_"] or 1.0)
    rows, recipe = rows.to(device), fit.recipe
    if missing := find_missing(recipe.priors):
        raise ValueError(
            f"The file could not hold the prior {missing[0].description}. Use load(path, priors=...)."
        )
    if recipe.centers is None and count_distinct(rows.X, m) < m:
        raise ValueError(f"to_arviz needs the training rows, of which at least {m} are distinct.")
    with isolated(fit.seed):
        model = recipe.build(stand_in(rows, m, device), m, setting)
        if model._layout.weight_shape != draws["weights"].shape[1:]:
            raise ValueError("to_arviz needs the training rows, with every class among them.")
        start = latent_only(model, {name: value[0] for name, value in draws.items()})
        target = Target(Call(model, (rows.X, rows.y, rows.known_std)), start)
        shape = (fit.num_chains, posterior.n_draws // fit.num_chains)
        result = Result(
            fit.method, target, dict(draws), fit.seed, shape=shape, converged=fit.converged, stats=fit.stats
        )
    result._precision_tril = posterior.precision_tril
    result._axes = _with_labels(result._axes, fit)
    return result


def _with_labels(axes: Mapping[str, Sequence[Axis]], fit: Fit) -> dict[str, tuple[Axis, ...]]:
    """A classifier's labels in place of the classes' numbers."""
    labels = np.array(fit.attributes["classes_"].tolist()).tolist() if "classes_" in fit.attributes else ()
    return {
        name: tuple((dim, labels if dim == "class" else at) for dim, at in dims) for name, dims in axes.items()
    }


def bare_data(fit: Fit) -> Any:
    """The groups that need no rows."""
    posterior = fit.posterior
    hidden = ("log_width", "white_weights", "coefficients")
    draws = {name: value for name, value in posterior.draws.items() if name not in hidden}
    draws["width_deviation"] = width_deviation(draws, fit.spread)
    features = posterior.feature_names or range(posterior.n_features)
    basis, feature = ("basis", range(draws["centers"].shape[1])), ("feature", features)
    classes = [("class", range(size)) for size in draws["intercept"].shape[1:]]
    axes = dict.fromkeys(("centers", "sigma", "sigma_ratio"), (basis, feature))
    named: dict[str, Any] = axes | dict.fromkeys(posterior.family.kernel._vectors, (feature,))
    named |= {
        "covariance": (basis, feature, ("other_feature", features)),
        "weights": (*classes, basis),
        "intercept": classes,
    }
    groups = {
        "posterior": by_chain(draws, fit.num_chains),
        "sample_stats": {k: v.copy() for k, v in fit.stats.items()},
    }
    return inference_data(
        groups, _with_labels(named, fit), attributes_of(fit.method, fit.converged, {"": posterior.family})
    )
