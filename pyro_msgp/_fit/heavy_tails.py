"""The background with a few rows set apart as outliers, each of which gets a noise of its own."""

from dataclasses import replace

import torch

from .._core.cells import median
from .background import BackgroundFit
from .task import Task, Trial

_GROSS = 6.0
"""In robust standard deviations of the left-out errors. Normal noise gets there once in 500 million rows."""

_MOST = 0.1
_ROUNDS, _LOCAL = 4, 30


def heavy_tails(task: Task, best: Trial | None) -> list[Trial]:
    """None unless some rows stand alone. One whose nearest neighbor strays the same way is part of a feature."""
    assert best is not None
    assert isinstance(best.state, BackgroundFit)
    fit, places, errors, variance = best.state, task.places, best.errors, best.variance
    if len(task.scored) < len(places) or len(places) < 20 or places.groups is not None:
        return []
    every, excess = task.scored, torch.zeros_like(errors)
    for _ in range(_ROUNDS):
        z = errors / (variance - excess).clamp(min=1e-12 * variance).sqrt()
        near = fit.background.rows.with_nearest(every, _LOCAL)[:, :-1]
        # Where the noise is larger all around, a large error is no outlier.
        z = z / (1.48 * median(z.abs()[near].mT).maximum(median(z.abs())) + 1e-300)
        near = near[:, :3]
        is_other = near >= 0
        # An outlier also spoils its neighbors' errors, but less than its own.
        is_peak = (z.abs()[:, None] >= z.abs()[near] * (is_other & (excess[near] == 0))).all(1)
        is_alone = (z.sign()[:, None] * z[near] * is_other < _GROSS / 2).all(1)
        gross = (z.abs() > _GROSS) & is_alone & (is_peak | (excess > 0))
        if (gross != (excess > 0)).sum() <= (excess > 0).sum() // 10 or task.search.monitor.stopped:
            break
        excess = torch.where(gross, errors.square(), 0.0)
        fit = replace(fit, excess=excess[places.of_row]).fitted()
        trial = fit.trial("background, with outliers")
        errors, variance = trial.errors, trial.variance
    if not 0 < (excess > 0).double().mean() <= _MOST:
        return []
    # No model predicts an outlier, so those have no say.
    return [replace(trial, errors=torch.where(excess > 0, torch.nan, errors))]
