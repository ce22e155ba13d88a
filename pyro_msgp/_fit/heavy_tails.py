"""Noise that is a mixture of two normals: a narrow one, and a wide one with a mean of its own.

The mixture is fitted to the errors of rows that are left out. Rows of the wide part then get its variance, the
background is fitted again, and so on until the same rows stay apart.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage, special, stats

from .._objectives.likelihoods import NOISE_STD, Outliers
from .background import BackgroundFit
from .task import Task, Trial
from .validation import trial_of

_WIDER = 10.0
"""The wide part's least deviation, in those of the narrow part."""
_NARROW = stats.t(8)
"""Of the narrow part's standardized errors, whose variances are themselves only estimates. Under a normal, the
rough spots of a real table were set apart too, which cost 8% in error."""
_MOST = 0.3
_ROUNDS, _LOCAL, _FEWEST = 5, 30, 20
_DISTURBING = 0.25
"""If the rows that change sides have a smaller share of the squared errors, the kernel stays as it is."""
_CHANCE = 0.05
"""The expected number of runs, among outliers that are scattered at random, below which a run is a feature."""
_ONE_SIDED = 3.0
"""The nats that a mean of the wide part must gain for even odds. Three equal typos gain about as much."""
_MAD = 1.4826


def heavy_tails(task: Task, best: Trial) -> list[Trial]:
    """It may lose by a standard error, since the outliers' own errors make that large and tell little."""
    fit, given = best.fit, task.data
    if not fit.model.is_gaussian or len(fit.places) < _FEWEST:
        return []
    apart = is_feature = np.zeros(len(given), bool)
    for _ in range(_ROUNDS):
        errors, std = _errors_of_rows(fit)
        z = _robust(fit, errors, std)
        is_wide = _in_wide_part(z)
        is_feature = is_feature | _in_runs(fit, is_wide * np.sign(z))
        is_wide &= ~is_feature
        if not is_wide.any() or is_wide.mean() > _MOST:
            return []
        changed = is_wide != apart
        if changed.sum() <= apart.sum() // 20 or task.search.monitor.stopped:
            break
        squares = np.square(errors / std)
        disturbs = squares[changed & is_wide].sum() > _DISTURBING * squares[~apart].sum()
        is_first, apart = not apart.any(), is_wide
        further = given.y.new_tensor(apart * np.hypot(errors, np.sqrt(np.square(errors[apart]).mean())))
        known = further if given.known_std is None else further.hypot(given.known_std)
        fit = replace(fit, data=replace(given, known_std=known), apart=torch.from_numpy(apart).to(known.device))
        if disturbs:
            fit = fit.fitted_afresh() if is_first else fit.fitted()
    if not apart.any():
        return []
    outliers = _wide_part(_errors_of_rows(fit)[0], apart, task.places.weight.cpu().numpy())
    return [trial_of(fit.restated(outliers=outliers), "background, with outliers", handicap=-1.0)]


def _errors_of_rows(fit: BackgroundFit) -> tuple[np.ndarray, np.ndarray]:
    """With each row left out, but not the others at its place; and their deviations if they are no outliers."""
    places, (mean, variance, values) = fit.places, fit.cavity
    noise, y, at = values[NOISE_STD.name].square(), fit.data.y, places.of_row
    own, prior = places.precisions(noise), 1 / variance.clamp(min=1e-12 * noise)
    precision = prior[at] + (places.total(own)[at] - own)
    expected = ((prior * mean)[at] + (places.total(own * y)[at] - own * y)) / precision
    std = (1 / precision + 1 / fit.task.places.precisions(noise)).sqrt()
    return (y - expected).cpu().numpy(), std.cpu().numpy()


def _robust(fit: BackgroundFit, errors: np.ndarray, std: np.ndarray) -> np.ndarray:
    """In robust deviations. Where the noise is larger all around, a large error is no outlier."""
    sizes = np.abs(z := (errors - np.median(errors)) / std)
    typical = max(np.median(sizes), 0.01)
    large, at = np.flatnonzero(sizes > 2 * _MAD * typical), fit.places.of_row.cpu().numpy()
    of_place = np.zeros(len(fit.places))
    of_place[at] = sizes
    scale = np.full(len(z), typical)
    scale[large] = np.median(of_place[_nearest(fit, at[large], _LOCAL)], 1).clip(min=typical)
    return z / (_MAD * scale)


def _nearest(fit: BackgroundFit, places: np.ndarray, count: int) -> np.ndarray:
    """(places, count) other places."""
    rows = fit.background.rows
    return rows.nearest(rows.embedded[places.tolist()], min(count + 1, len(rows)))[:, 1:].cpu().numpy()


def _in_wide_part(z: np.ndarray) -> np.ndarray:
    """By expectation maximization, for the wide part's share and width."""
    share, width, narrow = 1 / len(z), _WIDER, _NARROW.logpdf(z)
    for _ in range(10):
        chances = special.expit(special.logit(share) + stats.norm.logpdf(z, 0, width) - narrow) + 1e-12
        share, width = min(chances.mean(), 0.5), max(_WIDER, math.sqrt(chances @ z**2 / chances.sum()))
    return chances > 0.5


def _in_runs(fit: BackgroundFit, signs: np.ndarray) -> np.ndarray:
    """Rows that stray the same way as their neighbors, along one input or in all, more often than by chance."""
    X, at = fit.places.X.cpu().numpy(), fit.places.of_row.cpu().numpy()
    (n, d), in_run = X.shape, np.zeros(len(X), bool)
    for sign in (-1, 1):
        strays = np.bincount(at, signs == sign, n) > np.bincount(at) / 2
        if (share := (strays.sum() - 1) / n) <= 0:
            continue
        for column in X.T:
            runs, _ = ndimage.label(strays[order := column.argsort(kind="stable")])
            lengths = np.bincount(runs)[runs]
            in_run[order] |= (runs > 0) & (lengths > 1) & (n * d * share ** lengths.astype(float) < _CHANCE)
        if d > 1:
            alike = strays[_nearest(fit, np.flatnonzero(strays), 3)].sum(1)
            in_run[strays] |= n * share * stats.binom.sf(alike - 1, 3, share) < _CHANCE * (alike > 0)
    return in_run[at]


def _wide_part(errors: np.ndarray, apart: np.ndarray, weight: np.ndarray) -> Outliers:
    """Its mean is averaged with 0, by the evidence that the tail is one-sided."""
    wide, count = errors[apart], apart.sum()
    mean, square = (np.average(each, weights=weight[apart]) for each in (wide, wide**2))
    gain = (count - 1) / 2 * math.log(square / max(square - mean**2, 0.1 * square))
    mean *= special.expit(2 * (gain - _ONE_SIDED))
    return Outliers(float(weight[apart].sum() / weight.sum()), float(mean), math.sqrt(square - mean**2))
