"""Quantiles of a new observation, whose distribution is a mixture over draws and over a row's gaps."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._core.dataset import row_chunks
from .._core.isolation import seeded
from .._objectives.likelihoods import Component, Likelihood
from .._runtime.checks import read_numbers
from .posterior import Posterior
from .predictive import Predictive

MOST_DRAWS = 400
"""Their Monte Carlo error is a twentieth of the function's own deviation, which is less than the noise's."""

_SIMULATED = 8000
"""Where there is no formula. A 5% quantile is then right to 0.25% in probability."""


def read_levels(quantiles: ArrayLike) -> np.ndarray:
    levels = np.atleast_1d(read_numbers(quantiles, "quantiles"))
    if levels.ndim != 1 or not len(levels) or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(
            f"quantiles must be numbers between 0 and 1, such as [0.05, 0.5, 0.95]; got {quantiles!r}."
        )
    return levels


def predictive_quantiles(posterior: Posterior, X: Tensor, levels: np.ndarray, log_exposure: Tensor) -> np.ndarray:
    """(n, levels), at rows (c, n, d) that each have c equally likely completions."""
    posterior, by_chunk = posterior.for_predicting.thinned(MOST_DRAWS), [np.empty((0, len(levels)))]
    cost = len(X) * max(posterior.numbers_for_a_row, 30 * posterior.n_draws)
    for rows in row_chunks(X.shape[1], cost, posterior.device):
        offset = log_exposure[rows].to(posterior.spread)
        parts = [part for each in X for part in _observed(posterior, each[rows].to(offset), offset)]
        by_chunk.append(mixture_quantiles(posterior.likelihood, parts, levels))
    return np.concatenate(by_chunk)


def mixture_quantiles(likelihood: Likelihood, parts: Sequence[Component], levels: np.ndarray) -> np.ndarray:
    """(n, levels). For counts, each is the least one that has so much probability at or below it."""
    formulas = [cdf for part in parts if (cdf := likelihood.cdf(*part))]
    if not formulas:
        return _simulated(likelihood, parts, levels)
    draws = sum(len(part.mean) for part in parts)

    def is_above(y: np.ndarray) -> np.ndarray:
        return sum(cdf(y[:, None]).sum(1) for cdf in formulas) >= draws * levels[:, None]

    mean, variance, noise = (
        each[0].cpu().numpy() for each in torch.broadcast_tensors(*likelihood.moments(*parts[0]))
    )
    reach = np.nan_to_num(np.sqrt(variance + noise), nan=1.0, posinf=1.0) + 1e-15 * np.abs(mean) + 1e-300
    low, high = (np.tile(mean + side * reach, (len(levels), 1)) for side in (-1, 1))
    for _ in range(200):
        too_high, too_low = is_above(low), ~is_above(high)
        if not (too_high.any() or too_low.any()):
            break
        low, high = low - too_high * (high - low), high + too_low * (high - low)
    for _ in range(36):
        if likelihood.has_counts and (np.floor(high) - np.floor(low) <= 1).all():
            break
        middle = (low + high) / 2
        above = is_above(middle)
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    return (np.floor(high) if likelihood.has_counts else high).T


def _observed(posterior: Posterior, X: Tensor, log_exposure: Tensor) -> list[Component]:
    predictive = Predictive(posterior)
    components = list(predictive.components(X))
    floor_variance = predictive.floor_variance(X, components)
    return [predictive.observed(each, floor_variance, log_exposure) for each in components]


def _simulated(likelihood: Likelihood, parts: Sequence[Component], levels: np.ndarray) -> np.ndarray:
    each, simulated = -(-_SIMULATED // sum(len(part.mean) for part in parts)), []
    with seeded(0):
        for rows in row_chunks(parts[0].mean.shape[1], _SIMULATED, parts[0].mean.device):
            draws = []
            for mean, variance, values in parts:
                f = torch.normal(mean[:, rows].expand(each, -1, -1), variance[:, rows].sqrt().expand(each, -1, -1))
                draws.append(likelihood.distribution(f, values).sample().flatten(0, 1))
            simulated.append(np.quantile(torch.cat(draws).cpu().numpy(), levels, 0, method="inverted_cdf").T)
    return np.concatenate(simulated)
