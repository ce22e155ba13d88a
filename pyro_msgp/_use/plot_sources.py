"""Finding one function's draws in whatever the plots are given."""

import json
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from .._inference.isolation import isolated
from .._inference.posterior import Posterior
from .._math.family import Family
from .._pyro.layout import own_draws, site_prefix
from .diagnose import find_result
from .to_arviz import prior_draws


def posterior_of(fit: Any, name: str | None) -> Posterior:
    if hasattr(fit, "_fitted"):
        return fit._fitted().posterior
    result = find_result(fit)
    if result is not None:
        return Posterior.of(result, _choose(name, result._layouts))
    prefix, variables = _prefix_in(fit, name), fit["posterior"].data_vars
    draws = {key: torch.tensor(value.values).flatten(0, 1) for key, value in variables.items()}
    centers = variables[f"{prefix}centers"]
    features = centers[centers.dims[-1]].values.tolist()
    family = Family.described(json.loads(fit["posterior"].attrs["functions"])[prefix.removesuffix(".")])
    return Posterior(family, own_draws(draws, prefix), tuple(features) if isinstance(features[0], str) else None)


def prior_ratios(fit: Any, name: str | None) -> np.ndarray | None:
    """Prior draws of σᵢ/σ, (draws, m, d), if there are any."""
    result = find_result(fit)
    if result is None and hasattr(fit, "_fitted"):
        return None
    if result is None:
        ratios = fit["prior"][f"{_prefix_in(fit, name)}sigma_ratio"].values if "prior" in fit else None
        return None if ratios is None else ratios.reshape(-1, *ratios.shape[2:])
    with isolated(result._seed, result._store):
        draws = prior_draws(result, predictive=False)
    key = site_prefix(_choose(name, result._layouts)) + "sigma_ratio"
    return draws[key].cpu().numpy() if draws else None


def _prefix_in(data: Any, name: str | None) -> str:
    parts = (key.rpartition(".") for key in data["posterior"].data_vars)
    return site_prefix(_choose(name, [function for function, _, key in parts if key == "sigma_ratio"]))


def _choose(name: str | None, names: Collection[str]) -> str:
    if not names:
        raise ValueError("This fit holds no MultiscaleFunction or MultiscaleModel.")
    if name is None and len(names) == 1:
        return next(iter(names))
    if name is None or name not in names:
        raise ValueError(f"Say which function to plot: name must be one of {list(names)}; got {name!r}.")
    return name
