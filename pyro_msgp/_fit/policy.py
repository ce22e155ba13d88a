"""How a default fit is chosen: one list of candidates, and one score. See docs/default.md."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from .._model.auto_prior import MAX_INPUTS
from .background import BRIEF, BackgroundFit
from .both import bases_over_background, own_bases_over_background
from .heavy_tails import heavy_tails
from .jumps import FEWEST_SIZED, jump_bases
from .rotated import rotated_bases
from .task import Task
from .validation import Trial, trial_of

Candidate = Callable[[Task, Trial], list[Trial]]
"""It is given the best trial so far, and may find that it has nothing to add."""


_TWICE_FACTORED = 20_000
"""With more places, a second background would take longer to judge than to fit."""
_SMOOTHER = 2.0
"""The nats that a smoother kernel must gain: if it is wrong, its band is too narrow across gaps. Without this,
four of eight fields with a smoothness of 1.5 were taken for 2.5, and their bands covered 86%."""
_SPIKE = 0.2
"""What a candidate is charged for a free spike through an outlier or an event, as a share of that row's loss."""


def candidates(task: Task) -> list[Candidate]:
    """After the background alone, in the order in which they run."""
    if task.has_own_bases:
        return [heavy_tails, own_bases_over_background]
    if task.n_basis is not None:
        return [heavy_tails, bases_over_background]
    # Leaving out one row of a group says nothing of whether bases hold for a new group.
    if task.data.groups is not None or len(task.places) < FEWEST_SIZED:
        return [heavy_tails]
    if task.data.X.shape[1] > MAX_INPUTS:
        return [heavy_tails] if _needs_background(task) else [heavy_tails, rotated_bases]
    return [heavy_tails, bases_over_background, *([] if _needs_background(task) else [jump_bases])]


def _needs_background(task: Task) -> bool:
    """For what bases alone cannot be: the user's kernel, a series, or the wider spread of a blank category."""
    model = task.model
    assert model.background is not None
    is_special = bool({"trend", "blank"} & model.background.free.keys()) or len(model.function.parts) > 1
    return task.kernel is not None or is_special or not model.is_gaussian


def fit_default(task: Task) -> tuple[Trial, list[Trial]]:
    """The winner, and all the trials."""
    tried = backgrounds(task)
    best = tried[-1] if beats(task, tried[-1], tried[0]) else tried[0]
    for candidate in candidates(task):
        if task.n_basis or task.has_own_bases or not task.search.monitor.stopped:
            for trial in candidate(task, best):
                best = trial if beats(task, trial, best) else best
                tried.append(trial)
    return best, tried


def backgrounds(task: Task) -> list[Trial]:
    """The likeliest smoothness, from 1.5 down or else up; and the roughest, which suffers least if it is wrong."""
    best = BackgroundFit.first(task).fitted_afresh()
    if task.kernel is not None or task.search.monitor.stopped:
        return [trial_of(best, "background")]
    rough = best.with_smoothness(0.5).fitted(BRIEF)
    if rough.losses[-1] < best.losses[-1]:
        return [trial_of(rough.settled(), "background")]
    smoothest = best
    for nu in (2.5, math.inf):
        if (smoother := smoothest.with_smoothness(nu).fitted(BRIEF)).losses[-1] >= smoothest.losses[-1]:
            break
        smoothest = smoother
    if smoothest.losses[-1] < best.losses[-1] - _SMOOTHER:
        best = smoothest

    trials = [trial_of(best.settled(), "background")]
    if task.model.is_gaussian and task.data.groups is None and len(task.places) <= _TWICE_FACTORED:
        trials.append(trial_of(replace(rough, converged=True), "rough background", handicap=1.0))
    return trials


def beats(task: Task, challenger: Trial, best: Trial) -> bool:
    """By the losses of the rows that both have left out, in standard errors of their difference."""
    if challenger.handicap == -math.inf:
        return True
    mine, theirs = (_losses(task, each, best) for each in (challenger, best))
    gains, no_rows = theirs - mine, torch.zeros_like(mine, dtype=torch.bool)
    apart, events = (no_rows if rows is None else rows for rows in (best.fit.apart, best.events))
    # No model predicts an outlier, and nor can a basis function that rests on the row itself.
    gains = gains.masked_fill(apart, 0)
    if challenger.events is not None:
        gains = gains.masked_fill(challenger.events, 0)
    if challenger.unsupported is not None:
        gains = torch.where(challenger.unsupported, -_SPIKE * theirs * (apart | events), gains)
    gains = task.places.total(gains)
    gains = gains[gains.isfinite()]
    return len(gains) > 1 and bool(gains.mean() > challenger.handicap * gains.std() / math.sqrt(len(gains)))


def _losses(task: Task, trial: Trial, best: Trial) -> Tensor:
    """The score: squared errors under Gaussian noise, since ``predict`` is a mean, and else the log loss."""
    if not task.model.is_gaussian:
        return -trial.left_out.log_densities * (1 if task.data.weight is None else task.data.weight)
    # A row that is known to be noisy, or that counts for little, has less say.
    return (
        task.places.precisions(best.left_out.errors.square().nanmean() + 1e-300) * trial.left_out.errors.square()
    )
