"""Finding one function's draws in whatever the plots are given."""

import json
import math
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from .._core.isolation import isolated
from .._core.parameter import Values
from .._families.sums import BASES_ALONE
from .._infer.fits import find_result
from .._model.function_prior import own_draws, site_prefix
from .._objectives.likelihoods import NOISE, Gaussian, VaryingGaussian
from .._predict.lasting import Lasting
from .._predict.posterior import N_BASIS, Posterior
from .._report.arviz import prior_draws
from .._report.record import choose_function
from .._report.result import HoldsResult
from .._rkhs.basis import CENTERS, SIGMA
from .._rkhs.family import Family
from .._rkhs.features import WEIGHTS
from .._rkhs.gram import SIGMA_RATIO
from .._rkhs.kernel import LENGTHSCALE
from .._runtime.arviz_data import EVERY_BASIS, InferenceData


def posterior_of(fit: InferenceData, name: str | None, whole: bool = True) -> Posterior:
    """Unless the ``whole`` function is needed, it may lack a trend and a background, as ArviZ data do."""
    if (result := find_result(fit)) is not None:
        functions = result.each_function()
        return functions[_choose(name, functions, fit)]
    families, variables = json.loads(fit["posterior"].attrs.get("functions", "{}")), fit["posterior"].data_vars
    name = _choose(name, families, fit)
    prefix, family = site_prefix(name).replace("/", "."), Family.described(families[name])
    draws = {key: torch.tensor(value.values, device="cpu").flatten(0, 1) for key, value in variables.items()}
    for each in families:
        if (its_prefix := site_prefix(each).replace("/", ".")) + N_BASIS in draws and EVERY_BASIS in fit:
            draws |= _padded(fit, its_prefix, draws[its_prefix + N_BASIS])
    if whole and (BASES_ALONE in families[name] or any(key.startswith(f"{prefix}background.") for key in draws)):
        raise ValueError(
            "ArviZ data cannot rebuild a background or a trend. Pass the estimator or the result itself."
        )
    if draws[prefix + CENTERS.name].ndim > 3:
        raise ValueError(f"{name!r} is several functions. Pass the result, and a name such as '{name}[0]'.")
    draws[prefix + WEIGHTS.name] = draws[prefix + WEIGHTS.name][..., : draws[prefix + CENTERS.name].shape[1]]
    inputs = variables.get(prefix + CENTERS.name, variables[prefix + LENGTHSCALE.name])
    features = inputs[inputs.dims[-1]].values.tolist()
    names = tuple(features) if isinstance(features[0], str) else None
    varying = not name and NOISE in families
    further, likelihood = (
        ({NOISE: Family.described(families[NOISE])}, VaryingGaussian()) if varying else ({}, Gaussian())
    )
    # The data do not say how the inputs were spread, and no plot asks.
    spread = torch.full_like(draws[prefix + CENTERS.name][0, 0], math.nan, dtype=torch.float64)
    return Posterior(family, own_draws(draws, prefix), names, spread, likelihood, further=further)


def _padded(data: InferenceData, prefix: str, counts: Tensor) -> Values:
    """Every basis function of every draw, as the sampler gave them. Any will do as padding, with no weight."""
    start, arrays = f"{prefix}every_", {}
    used = torch.arange(max(1, int(counts.max())), device="cpu") < counts[:, None]
    for key, variable in data[EVERY_BASIS].data_vars.items():
        if key.startswith(start):
            every, name = torch.tensor(variable.values, device="cpu"), key.removeprefix(start)
            padded = every.new_full(used.shape + every.shape[1:], float(name != WEIGHTS.name))
            if len(every) and name != WEIGHTS.name:
                padded[:] = every[0]
            padded[used] = every
            arrays[prefix + name] = padded.movedim(1, -1) if name == WEIGHTS.name else padded
    return arrays


def basis_of(fit: InferenceData, name: str | None) -> Lasting:
    """One set of basis functions, each under its own index. In a sum, ``name`` may be a part's label."""
    result = find_result(fit)
    parts: dict[str, Posterior] = {}
    for function, posterior in result.each_function().items() if result else ():
        parts |= {
            (site_prefix(function) + prefix).removesuffix("."): part for prefix, _, part in posterior.parts()
        }
    posterior = parts[name] if name in parts else posterior_of(fit, name, whole=False)
    if len(posterior.parts()) != 1:
        raise ValueError(f"Say which part of the sum to plot: name must be one of {list(parts)}.")
    return Lasting.of(posterior.parts()[0][2], 1)


def prior_widths(fit: InferenceData, name: str | None, posterior: Posterior, ratio: bool) -> np.ndarray | None:
    """Prior draws (draws, m, d) of σᵢ/σ, or of σᵢ under the ``posterior``'s lengthscales, if there are any."""
    draws = _prior_of(fit, name)
    ratios, sigma = draws.get(SIGMA_RATIO.name), draws.get(SIGMA.name)
    if ratios is None or sigma is None or ratios.shape[1] != posterior.n_basis or np.isnan(ratios).any():
        return None
    if ratio:
        return ratios
    if np.log(sigma).std(0).mean() < np.log(ratios).std(0).mean():
        # The prior is on σᵢ itself, and does not follow the lengthscale.
        return sigma
    lengthscales = posterior.draws[LENGTHSCALE.name].cpu().numpy()
    return ratios * lengthscales[np.linspace(0, len(lengthscales) - 1, len(ratios)).astype(int), None] ** 2


def _prior_of(fit: InferenceData, name: str | None) -> dict[str, np.ndarray]:
    """Whatever prior draws there are of one function's σᵢ and σᵢ/σ."""
    if (result := find_result(fit, with_model=True)) is None:
        function = _choose(name, json.loads(fit["posterior"].attrs["functions"]), fit)
        prefix = site_prefix(function).replace("/", ".")
        draws = {key: each.values for key, each in fit["prior"].data_vars.items()} if "prior" in fit else {}
    else:
        with isolated(result.seed, result.store):
            draws = {key: each.cpu().numpy() for key, each in prior_draws(result, predictive=False).items()}
        prefix = site_prefix(name or "")
        if prefix + SIGMA.name not in draws:
            # The functions of a plate have one prior.
            function = _choose(name, result.each_function(), fit)
            prefix = site_prefix(function if function in result.posteriors else function.rpartition("[")[0])
    widths = {key: draws[prefix + key] for key in (SIGMA.name, SIGMA_RATIO.name) if prefix + key in draws}
    return {key: each.reshape(-1, *each.shape[-2:]) for key, each in widths.items()}


def _choose(name: str | None, names: Collection[str], fit: object) -> str:
    # An estimator has one main function, and a name may then be only a label.
    return choose_function(None if isinstance(fit, HoldsResult) and name not in names else name, names)
