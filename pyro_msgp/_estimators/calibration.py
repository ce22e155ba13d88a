"""The two factors that widen a MAP fit's error bars, to allow for its basis having been tuned.

One multiplies the noise variance, and the other the function's.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy import optimize

from .._core.dataset import Dataset
from .._model.model import MultiscaleModel
from .._objectives.likelihoods import NOISE_STD
from .._predict.posterior import Posterior

_LEAST_DOUBT, _MOST_DOUBT = np.array([0.1, 0.7]), np.array([0.7, 2.0])
"""How far the factors' logarithms may be from what counting gives: little, unless "evidence" is short of rows."""

_TIMID = 0.25, 1.0
"""The median and log sd of the noise factor for classes under a bound, whose penalty shrinks the log odds."""


def count_parameters(model: MultiscaleModel) -> tuple[int, int]:
    """The number of weights, and that of the weights with the basis's parameters that are fitted."""
    weights = math.prod(model.function.weight_shape)
    return weights, weights + sum(
        site.start.numel() for site in model.function.basis_sites.values() if site.is_latent
    )


def scales_of(posterior: Posterior) -> tuple[float, float]:
    return posterior.noise_scale, posterior.function_scale


def with_scales(posterior: Posterior, scales: tuple[float, float]) -> Posterior:
    scaled = replace(posterior, noise_scale=scales[0], function_scale=scales[1])
    vars(scaled)["groups"] = posterior.groups
    return scaled


def scales_by_counting(model: MultiscaleModel, n_rows: int) -> tuple[float, float]:
    """As in linear regression, where each parameter takes one row's worth of noise, and adds as much variance."""
    weights, total = count_parameters(model)
    if model.objective != "evidence" or total == weights:
        return 1.0, 1.0
    total = max(weights, min(total, n_rows // 2))
    noise = max(1, n_rows - weights) / max(1, n_rows - total) if _fits_noise(model) else 1.0
    return noise, noise * total / weights


@torch.no_grad()
def calibrated(model: MultiscaleModel, posterior: Posterior, n_rows: int, held_out: Dataset) -> Posterior:
    """A fit to ``n_rows``, with the factors that are likeliest given rows that it has not seen."""
    counted = list(scales_by_counting(model, n_rows))
    shortage = min(1, 5 * count_parameters(model)[1] / n_rows) ** 2 * (model.objective == "evidence")
    classes = model.likelihood.has_classes
    log_std = (_LEAST_DOUBT + shortage * (_MOST_DOUBT - _LEAST_DOUBT)) * [classes or _fits_noise(model), 1]
    if classes and model.objective != "evidence":
        counted[0], log_std[0] = _TIMID

    def scaled(white: np.ndarray) -> Posterior:
        noise, function = (counted * np.exp(white * log_std)).tolist()
        return with_scales(posterior, (noise, function * noise**classes))

    def loss(white: np.ndarray) -> float:
        return 0.5 * white @ white - float(scaled(white).log_density(held_out).sum())

    options = {"initial_simplex": [[0, 0], [1, 0], [0, 1]], "xatol": 0.02, "fatol": 0.02}
    return scaled(optimize.minimize(loss, np.zeros(2), method="Nelder-Mead", options=options).x)


def _fits_noise(model: MultiscaleModel) -> bool:
    return model.is_gaussian and model.other_sites[NOISE_STD.name].is_latent
