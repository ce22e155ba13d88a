"""Widening a MAP fit's error bars, to allow for its basis having been tuned.

For a regression that is Laplace's approximation. Two factors do the rest, or where it is out of reach, all.
One multiplies the noise variance, and the other the function's. Neither may move a mean or a base rate.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from .._core.dataset import SAMPLE, Dataset
from .._density.density import LogDensity
from .._infer.bound import bind
from .._infer.linearization import Linearization
from .._infer.scoring import Scoring
from .._model.model import MultiscaleModel
from .._objectives.likelihoods import NOISE_STD, Component
from .._predict.posterior import Posterior
from .._predict.predictive import Predictive

_LEAST_LOG_STD, _MOST_LOG_STD = np.array([0.1, 0.7]), np.array([0.7, 2.0])
"""How far the factors' logarithms may be from what counting gives: little, unless "evidence" is short of rows."""

_TIMID = 0.25, 1.0
"""The median and log sd of the noise factor for classes under a bound, whose penalty shrinks the log odds."""

Factors = tuple[float, float]
"""For the noise and for the function."""


class Fold(NamedTuple):
    """A fit to some rows, and others that it has not seen."""

    posterior: Posterior
    kept: Dataset
    held_out: Dataset


def count_parameters(model: MultiscaleModel) -> tuple[int, int]:
    """The number of weights, and that of the weights with the basis's parameters that are fitted."""
    weights = math.prod(model.function.weight_shape)
    return weights, weights + model.function.n_basis_parameters


def widened(model: MultiscaleModel, posterior: Posterior, data: Dataset, *, roughly: bool = False) -> Posterior:
    """A fit to ``data``, with the error bars that the model itself implies; or ``roughly``, by counting alone."""

    def density() -> LogDensity:
        return LogDensity.of(bind(model, (data,), {}), model.latent_only(posterior.draw(0)))

    linear = None
    if model.objective == "evidence" and model.likelihood.link == "identity" and not roughly:
        linear = Linearization.of(model, data, density())
    elif not (model.is_plain or roughly) and (scoring := Scoring.of(model, data.sample(SAMPLE, 0), density())):
        return replace(posterior, laplace=scoring.laplace(scoring.linear.density.start))
    if linear is None:
        rows = min(data.n_groups, 10 * data.n_minority) if model.likelihood.has_classes else data.n_groups
        return calibrated(posterior, _factors_by_counting(model, rows), data)

    laplace, determined = linear.laplace(linear.density.start, posterior)
    # Each parameter that the data determine has taken one row's worth of the noise.
    free = max(1, data.mass - posterior.n_basis)
    factor = free / max(free - determined, free / 4) if fits_noise(model) else 1.0
    return replace(posterior, laplace=laplace, noise_scale=factor, function_scale=factor)


def _factors_by_counting(model: MultiscaleModel, n_rows: int) -> Factors:
    """As in linear regression, where each parameter takes one row's worth of noise, and adds as much variance."""
    weights, total = count_parameters(model)
    if model.objective != "evidence" or total == weights:
        return 1.0, 1.0
    total = max(weights, min(total, n_rows // 2))
    noise = max(1, n_rows - weights) / max(1, n_rows - total) if fits_noise(model) else 1.0
    return noise, noise * total / weights


@torch.no_grad()
def factors_by_folds(model: MultiscaleModel, folds: Sequence[Fold]) -> Factors:
    """Those that are likeliest given the rows that were held out, for fits that have been ``widened``."""
    kept, classes = folds[0].kept, model.likelihood.has_classes
    counted = [folds[0].posterior.noise_scale, folds[0].posterior.function_scale]
    shortage = min(1, 5 * count_parameters(model)[1] / len(kept)) ** 2 * (model.objective == "evidence")
    # No count can say how much the rows of a group have in common.
    shortage = 1 if kept.n_groups < 0.8 * len(kept) else shortage
    log_std = (_LEAST_LOG_STD + shortage * (_MOST_LOG_STD - _LEAST_LOG_STD)) * [classes or fits_noise(model), 1]
    if classes and model.objective != "evidence":
        counted[0], log_std[0] = _TIMID
    if folds[0].posterior.n_draws > 1:
        # Draws cannot be moved apart, so the noise must take all that they miss.
        log_std = np.array([_MOST_LOG_STD[1], 0])

    def factors(white: np.ndarray) -> Factors:
        noise, function = (counted * np.exp(white * log_std)).tolist()
        return noise, function * noise**classes

    scorers = [_scorer(fold) for fold in folds]

    def loss(white: np.ndarray) -> float:
        return 0.5 * white @ white - sum(float(scorer(factors(white)).sum()) for scorer in scorers)

    options = {"initial_simplex": [[0, 0], [1, 0], [0, 1]], "xatol": 0.02, "fatol": 0.02}
    return factors(optimize.minimize(loss, np.zeros(2), method="Nelder-Mead", options=options).x)


@torch.no_grad()
def carried_over(factors: Factors, fold: Fold, refitted: Posterior) -> Factors:
    """For a fit that went on with all rows. More rows cannot call for more variance than the held-out ones did."""
    X = fold.held_out.X.to(refitted.weights)
    before, after = (
        float(next(Predictive(each).components(X)).variance.median()) for each in (fold.posterior, refitted)
    )
    return factors[0], min(factors[1], max(1, factors[1] * before / after)) if after > before else factors[1]


def held_out_scores(fold: Fold, factors: Factors) -> Tensor:
    """The log density of each row that was held out, or its mean in each group."""
    return _scorer(fold)(factors)


@torch.no_grad()
def calibrated(posterior: Posterior, factors: Factors, data: Dataset) -> Posterior:
    """For a fit to ``data``."""
    return _calibrator(posterior, data, 50)(factors)


def _scorer(fold: Fold) -> Callable[[Factors], Tensor]:
    held_out = fold.held_out.to(fold.posterior.device)
    calibrate, latent = (
        _calibrator(fold.posterior, fold.kept, 4),
        list(Predictive(fold.posterior).components(held_out.X)),
    )
    weight = torch.ones_like(held_out.y) if held_out.weight is None else held_out.weight / held_out.weight.mean()

    def scores(factors: Factors) -> Tensor:
        return held_out.group_means(weight * Predictive(calibrate(factors)).log_density_given(held_out, latent))

    return scores


def _calibrator(posterior: Posterior, data: Dataset, steps: int) -> Callable[[Factors], Posterior]:
    if not posterior.likelihood.has_classes:
        return lambda factors: replace(posterior, noise_scale=factors[0], function_scale=factors[1])
    data = data.few(2000, 0, posterior.device)
    (latent,) = Predictive(posterior).components(data.X)
    weight = torch.ones_like(data.y) if data.weight is None else data.weight
    # At its mode, a fit with a free intercept gives each class its share of the rows.
    wanted = posterior.likelihood.moments(latent.mean, 0 * latent.variance, {})[0][0] @ weight / weight.sum()

    def calibrate(factors: Factors) -> Posterior:
        """Sharper log odds would make a rare class rarer, and wider ones commoner. An offset takes that back."""
        scaled = replace(posterior, noise_scale=factors[0], function_scale=factors[1])
        scaled = replace(scaled, offset=(1 - Predictive(scaled).sharpness) * _log_odds(wanted))
        return with_shares(scaled, latent, weight, wanted, steps)

    return calibrate


def with_shares(
    posterior: Posterior, latent: Component, weight: Tensor, wanted: Tensor, steps: int = 50
) -> Posterior:
    """With the offset at which the classes have the ``wanted`` shares, () or (k,), of some rows."""
    for _ in range(steps):
        shares = Predictive(posterior).moments_given([latent]).mean @ weight / weight.sum()
        posterior = replace(posterior, offset=posterior.offset + _log_odds(wanted) - _log_odds(shares))
    return posterior


def _log_odds(shares: Tensor) -> Tensor:
    shares = shares.clamp(1e-12, 1 - 1e-12)
    return shares.log() if shares.ndim else shares.logit()


def fits_noise(model: MultiscaleModel) -> bool:
    return model.is_gaussian and model.other_sites[NOISE_STD.name].is_latent
