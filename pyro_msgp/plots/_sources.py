"""Finding one function's draws in whatever the plots are given."""

import json
import math
from collections.abc import Collection

import numpy as np
import torch

from .._core.isolation import isolated
from .._families.sums import SumFamily
from .._infer.arviz import find_result, prior_draws
from .._infer.result import HoldsResult
from .._model.function_prior import own_draws, site_prefix
from .._predict.noise import NOISE
from .._predict.posterior import LOG_POSTERIOR, N_BASIS, Posterior
from .._rkhs.basis import CENTERS
from .._rkhs.family import Family
from .._rkhs.features import WEIGHTS
from .._rkhs.gram import SIGMA_RATIO
from .._runtime.arviz_data import InferenceData


def posterior_of(fit: InferenceData, name: str | None) -> Posterior:
    if (result := find_result(fit)) is not None:
        functions = result.each_function()
        return functions[_choose(name, functions, fit)]
    families, variables = json.loads(fit["posterior"].attrs.get("functions", "{}")), fit["posterior"].data_vars
    name = _choose(name, families, fit)
    draws = {key: torch.tensor(value.values).flatten(0, 1) for key, value in variables.items()}
    prefix = site_prefix(name).replace("/", ".")
    family = Family.described(families[name])
    centers = variables[prefix + CENTERS.name]
    if centers.ndim > 4:
        raise ValueError(f"{name!r} is several functions. Pass the result, and a name such as '{name}[0]'.")
    features = centers[centers.dims[-1]].values.tolist()
    names = tuple(features) if isinstance(features[0], str) else None
    own = own_draws(draws, prefix)
    noise = Family.described(families[NOISE]) if not name and NOISE in families else None
    if N_BASIS in own:
        # The padding is NaN. Any basis function will do there, with no weight.
        filled = {
            key: torch.where(value.isnan(), value.flatten(0, 1).nanmedian(0).values, value)
            for key, value in own.items()
            if value.ndim > 2
        }
        own |= filled | {
            WEIGHTS.name: own[WEIGHTS.name].nan_to_num(),
            LOG_POSTERIOR: torch.tensor(fit["sample_stats"]["lp"].values).flatten(),
        }
    # The data do not say how the inputs were spread, and no plot asks.
    return Posterior(family, own, names, torch.full_like(own[CENTERS.name][0, 0], math.nan), noise_family=noise)


def basis_of(fit: InferenceData, name: str | None) -> Posterior:
    """One set of basis functions. In a sum, and beside varying noise, ``name`` may be a part's label."""
    result = find_result(fit)
    found: dict[str, Posterior] = {}
    for function, posterior in result.each_function().items() if result else ():
        if isinstance(posterior.family, SumFamily):
            found |= {
                (site_prefix(function) + prefix).removesuffix("."): part for prefix, _, part in posterior.parts()
            }
        elif name == function == NOISE or (name == NOISE and posterior.noise_function):
            return posterior.noise_function or posterior
    if name in found:
        return found[name]
    posterior = posterior_of(fit, name)
    if not isinstance(posterior.family, SumFamily):
        return posterior
    if len(posterior.parts()) != 1:
        raise ValueError(f"Say which part of the sum to plot: name must be one of {list(found)}.")
    return posterior.parts()[0][2]


def prior_ratios(fit: InferenceData, name: str | None) -> np.ndarray | None:
    """Prior draws of σᵢ/σ, (draws, m, d), if there are any."""
    if (result := find_result(fit, with_model=True)) is None:
        key = site_prefix(_choose(name, json.loads(fit["posterior"].attrs["functions"]), fit)) + SIGMA_RATIO.name
        return np.concatenate(fit["prior"][key.replace("/", ".")].values) if "prior" in fit else None
    with isolated(result.seed, result.store):
        draws = prior_draws(result, predictive=False)
    if (key := site_prefix(name or "") + SIGMA_RATIO.name) not in draws:
        # The functions of a plate have one prior.
        function = _choose(name, result.each_function(), fit)
        key = (
            site_prefix(function if function in result.posteriors else function.rpartition("[")[0])
            + SIGMA_RATIO.name
        )
    return draws[key].flatten(0, -3).cpu().numpy() if key in draws else None


def _choose(name: str | None, names: Collection[str], fit: object) -> str:
    if not names:
        raise ValueError("This fit holds no MultiscaleFunction or MultiscaleModel.")
    # An estimator has one function, and a name is then only a label.
    if (name is None and (len(names) == 1 or "" in names)) or isinstance(fit, HoldsResult):
        return min(names)
    if name is None or name not in names:
        raise ValueError(f"Say which function to plot: name must be one of {list(names)}; got {name!r}.")
    return name
