"""Noise that is a mixture of two normals: a narrow one, and a wide one with a mean of its own.

The mixture is fitted to the errors of rows that are left out. Rows of the wide part then get its variance, the
background is fitted again, and so on until the same rows stay apart. A run of such rows that are neighbors is an
event, and gets basis functions.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage, special, stats

from .._objectives.likelihoods import NOISE_STD, Outliers
from .._objectives.outliers import MAD, in_wide_part
from .._rkhs.kernel import VARIANCE
from .background import BackgroundFit
from .both import Bases, with_bases
from .task import Task
from .validation import Trial, trial_of

_MOST = 0.3
_ROUNDS, _LOCAL, _FEWEST = 5, 30, 20
_DISTURBING = 0.25
"""If the rows that change sides have a smaller share of the squared errors, the kernel stays as it is."""
_CHANCE = 0.05
"""The expected number of runs, among outliers that are scattered at random, below which a run is a feature."""
_CLUSTERS = 3, 10
"""The nearest places among which others may stray alike."""
_MOST_IN_RUNS = 16
"""More rows in runs are left to the background and to free bases."""
_ROUGH, _FLAT = 0.1, 30.0
"""Of an event: its rows' further noise, as a share of their height; and its width along an input that it
does not depend on, in that input's spread."""
_ONE_SIDED = 3.0
"""The nats that a mean of the wide part must gain for even odds. Three equal typos gain about as much."""


def heavy_tails(task: Task, best: Trial) -> list[Trial]:
    """It may lose by a standard error, since the outliers' own errors make that large and tell little."""
    fit, given = best.fit, task.data
    if not fit.model.is_gaussian or len(fit.places) < _FEWEST:
        return []
    apart = is_feature = np.zeros(len(given), bool)
    for done in range(_ROUNDS):
        errors, std = _errors_of_rows(fit)
        z = _robust(fit, errors, std)
        if not done:
            # The plain fit may have bent its kernel to pass through the worst rows.
            y = given.y.cpu().numpy() - float(given.y.median())
            is_extreme = in_wide_part(marginal := y / (MAD * np.median(np.abs(y)) or y.std() + 1e-300))
            errors, z = np.where(is_extreme, y, errors), np.where(is_extreme, marginal, z)
        is_wide = in_wide_part(z)
        if (in_run := _runs(fit, is_wide * np.sign(z)).any(1)).sum() > _MOST_IN_RUNS:
            is_feature = is_feature | in_run
        is_wide &= ~is_feature
        if not is_wide.any() or is_wide.mean() > _MOST:
            return []
        changed = is_wide != apart
        if changed.sum() <= apart.sum() // 20 or task.search.monitor.stopped:
            break
        squares = np.square(errors / std)
        disturbs = squares[changed & is_wide].sum() > _DISTURBING * squares[~apart].sum()
        is_first, apart = not apart.any(), is_wide
        fit = _with_noise(fit, apart * np.hypot(errors, np.sqrt(np.square(errors[apart]).mean())), apart)
        if disturbs:
            fit = fit.fitted_afresh() if is_first else fit.fitted()
    if not apart.any():
        return []
    errors = _errors_of_rows(fit)[0]
    along = _runs(fit, apart * np.sign(errors))
    in_run, weight = along.any(1) & (along.any(1).sum() <= _MOST_IN_RUNS), task.places.weight.cpu().numpy()
    fit = fit.restated(outliers=_wide_part(errors, apart, apart & ~in_run, weight))
    if not in_run.any():
        return [trial_of(fit, "background, with outliers", handicap=-1.0)]
    apart = apart & ~in_run
    events = _with_events(_with_noise(fit, np.abs(errors) * (apart + _ROUGH * in_run), apart), along, errors)
    # Free bases get their chance at the run.
    outliers = _wide_part(errors, apart, apart, weight) if apart.any() else None
    rest = replace(_with_noise(fit, np.abs(errors) * apart, apart), outliers=outliers)
    trial = trial_of(events, "background, with events", handicap=-1.0 if apart.any() else 0.0)
    return [replace(trial, fit=rest, events=events.events)]


def _with_noise(fit: BackgroundFit, further_std: np.ndarray, apart: np.ndarray) -> BackgroundFit:
    given = fit.task.data
    known = given.y.new_tensor(further_std)
    known = known if given.known_std is None else known.hypot(given.known_std)
    mask = torch.from_numpy(apart).to(known.device) if apart.any() else None
    return replace(fit, data=replace(given, known_std=known), apart=mask)


def _with_events(fit: BackgroundFit, along: np.ndarray, errors: np.ndarray) -> BackgroundFit:
    """A basis function on each place of a run. It is narrow ``along`` (n, d) some inputs, and flat along the rest.

    So few rows cannot tell a center and a width. Free ones would rise far above them, so these are held.
    """
    places, in_run = fit.places, torch.from_numpy(along.any(1)).to(fit.data.X.device)
    numbers = places.of_row[in_run].unique()
    is_narrow = places.total(fit.data.X.new_tensor(along.T)).mT[numbers] > 0
    centers, spread = places.X[numbers], fit.model.function.spread
    others = places.X[places.total(in_run.double()) == 0]
    gaps = torch.stack(
        [
            ((others - at) / spread * narrow).norm(dim=1).min()
            for at, narrow in zip(centers, is_narrow, strict=True)
        ]
    )
    height = centers.new_tensor(np.sqrt(np.square(errors[along.any(1)]).mean()))
    # Each falls to the size of the noise at the nearest place that is no part of a run.
    reach = (2 * (height / fit.posterior.draws[NOISE_STD.name][0]).log()).clamp(min=1).sqrt()
    widths = spread * torch.where(is_narrow, (gaps[:, None] / reach).clamp(min=1e-6), _FLAT)

    return replace(
        with_bases(fit, Bases(centers, widths.square()), {VARIANCE.name: height.square()}), events=in_run
    )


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
    large, at = np.flatnonzero(sizes > 2 * MAD * typical), fit.places.of_row.cpu().numpy()
    of_place = np.zeros(len(fit.places))
    of_place[at] = sizes
    scale = np.full(len(z), typical)
    scale[large] = np.median(of_place[_nearest(fit, at[large], _LOCAL)], 1).clip(min=typical)
    return z / (MAD * scale)


def _nearest(fit: BackgroundFit, places: np.ndarray, count: int) -> np.ndarray:
    """(places, count) other places."""
    rows = fit.background.rows
    return rows.nearest(rows.embedded[places.tolist()], min(count + 1, len(rows)))[:, 1:].cpu().numpy()


def _runs(fit: BackgroundFit, signs: np.ndarray) -> np.ndarray:
    """(n, d): along which inputs a row strays the same way as its neighbors, where chance would not do that."""
    X, at = fit.places.X.cpu().numpy(), fit.places.of_row.cpu().numpy()
    (n, d), in_run = X.shape, np.zeros(X.shape, bool)
    for sign in (-1, 1):
        strays = np.bincount(at, signs == sign, n) > np.bincount(at) / 2
        if (share := (strays.sum() - 1) / n) <= 0:
            continue
        for j, column in enumerate(X.T):
            runs, _ = ndimage.label(strays[order := column.argsort(kind="stable")])
            lengths = np.bincount(runs)[runs]
            in_run[order, j] |= (runs > 0) & (lengths > 1) & (n * d * share ** lengths.astype(float) < _CHANCE)
        for count in _CLUSTERS if d > 1 else ():
            near = np.c_[np.flatnonzero(strays), _nearest(fit, np.flatnonzero(strays), count)]
            alike = strays[near[:, 1:]].sum(1)
            is_cluster = n * share * stats.binom.sf(alike - 1, count, share) < _CHANCE * (alike > 0)
            members = np.unique(near[is_cluster])
            in_run[members[strays[members] & ~in_run[members].any(1)]] = True
    return in_run[at]


def _wide_part(errors: np.ndarray, unusual: np.ndarray, apart: np.ndarray, weight: np.ndarray) -> Outliers:
    """Its mean is averaged with 0, by the evidence that the tail is one-sided.

    A new row may meet an event where the bases do not reach, so the rows of events count too, but not in the mean.
    """
    mean, square = (np.average(each[unusual], weights=weight[unusual]) for each in (errors * apart, errors**2))
    gain = (apart.sum() - 1) / 2 * math.log(square / max(square - mean**2, 0.1 * square))
    mean *= special.expit(2 * (gain - _ONE_SIDED))
    return Outliers(float(weight[unusual].sum() / weight.sum()), float(mean), math.sqrt(square - mean**2))
