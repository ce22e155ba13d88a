"""The two factors that widen a MAP fit's error bars, to allow for its basis having been tuned.

One multiplies the noise variance, and the other the function's.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize

from .._math.rows import Rows
from .._pyro.model import MultiscaleModel
from .fitter import Stage
from .posterior import Posterior

_LEAST_DOUBT, _MOST_DOUBT = np.array([0.1, 0.7]), np.array([0.7, 2.0])
"""How far the factors' logarithms may be from what counting gives: little, unless "evidence" is short of rows."""

_TIMID = 0.25, 1.0
"""The median and log sd of the noise factor for classes under a bound, whose penalty shrinks the log odds."""


def count_parameters(model: MultiscaleModel) -> tuple[int, int]:
    """The number of weights, and that of the weights with the centers and widths that are fitted."""
    layout = model._layout
    tuned = [layout.sites[key] for key in ("centers", "log_width") if key in layout.sites]
    weights = layout.n_basis * (layout.n_outputs or 1)
    return weights, weights + sum(site.start.numel() for site in tuned if site.prior is not None)


def scales_by_counting(model: MultiscaleModel, n_rows: int) -> dict[str, Any]:
    """As in linear regression, where each parameter takes one row's worth of noise, and adds as much variance."""
    weights, total = count_parameters(model)
    if model.objective != "evidence" or total == weights:
        return {}
    total = max(weights, min(total, n_rows // 2))
    noise = max(1, n_rows - weights) / max(1, n_rows - total) if _fits_noise(model) else 1.0
    return {"noise_scale": noise, "function_scale": noise * total / weights}


@torch.no_grad()
def calibrated(stage: Stage, n_rows: int, held_out: Rows) -> Posterior:
    """A fit to ``n_rows``, with the factors that are likeliest given rows that it has not seen."""
    model = stage.model
    counted = [scales_by_counting(model, n_rows).get(name, 1.0) for name in ("noise_scale", "function_scale")]
    shortage = min(1, 5 * count_parameters(model)[1] / n_rows) ** 2 * (model.objective == "evidence")
    classes = model._likelihood.has_classes
    log_std = (_LEAST_DOUBT + shortage * (_MOST_DOUBT - _LEAST_DOUBT)) * [classes or _fits_noise(model), 1]
    if classes and model.objective != "evidence":
        counted[0], log_std[0] = _TIMID

    def scaled(white: np.ndarray) -> Posterior:
        noise, function = (counted * np.exp(white * log_std)).tolist()
        posterior = replace(stage.posterior, noise_scale=noise, function_scale=function * noise**classes)
        vars(posterior)["groups"] = stage.posterior.groups
        return posterior

    def loss(white: np.ndarray) -> float:
        return 0.5 * white @ white - float(scaled(white).log_density(held_out).sum())

    options = {"initial_simplex": [[0, 0], [1, 0], [0, 1]], "xatol": 0.02, "fatol": 0.02}
    return scaled(minimize(loss, np.zeros(2), method="Nelder-Mead", options=options).x)


def _fits_noise(model: MultiscaleModel) -> bool:
    return model._gaussian and model._sites["noise_std"].prior is not None
