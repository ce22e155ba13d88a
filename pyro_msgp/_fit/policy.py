"""How a default fit is chosen: which candidates there are, and which of them wins. See docs/default.md."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from .._model.auto_prior import MAX_INPUTS
from .._predict.background import MOST_EXACT
from .._report.result import Result
from .background import BackgroundFit, background_alone
from .both import bases_over_background
from .heavy_tails import heavy_tails
from .jumps import FEWEST_SIZED, jump_bases
from .rotated import affordable, rotated_bases
from .task import Task, Trial

Candidate = Callable[[Task, Trial | None], list[Trial]]
"""It is given the best trial so far, and may find that it has nothing to add."""

_FEWEST_ROTATED = 5
_SPARSER = 0.7
"""Bases with under this share of the background's effective parameters win a close race."""

_MOST_UNSUPPORTED = 0.1
"""The share of places that a candidate may have fitted one by one. Bases that truly win had up to 0.06. At 0.25
they seemed to beat the background on 100 rain gauges, and had 1.45 times its error."""


class Problem(NamedTuple):
    n_places: int
    n_features: int
    has_groups: bool = False
    has_trend: bool = False
    needs_background: bool = False
    """Whether the user has given its kernel, or a category has blanks, whose spread only it can hold."""
    needs_bases: bool = False
    """Whether the user has given their number."""


def candidates(problem: Problem) -> list[Candidate]:
    """In the order in which they run. Each goes on from the best before it."""
    if problem.needs_bases:
        return [background_alone, bases_over_background]
    # Leaving out one row of a group says nothing about a new group.
    if problem.has_groups or problem.n_places < FEWEST_SIZED:
        return [background_alone]
    listed: list[Candidate] = [background_alone, heavy_tails]
    bases_may_be_alone = not (problem.needs_background or problem.has_trend)
    if problem.n_features <= MAX_INPUTS:
        listed.append(bases_over_background)
        if bases_may_be_alone:
            listed.append(jump_bases)
    elif bases_may_be_alone and affordable(problem.n_places, problem.n_features) >= _FEWEST_ROTATED:
        listed.append(rotated_bases)
    return listed


def fit_default(task: Task) -> tuple[Result, Trial, list[Trial]]:
    """The winner's fit, its trial, and all the trials."""
    places, tried, best = task.places, list[Trial](), None
    problem = Problem(
        *places.X.shape,
        places.groups is not None,
        not task.model.is_plain,
        task.kernel is not None or bool(task.blanks.any()),
        task.n_basis is not None,
    )  # type: ignore[call-arg]
    for candidate in candidates(problem):
        if best is None or problem.needs_bases or not task.search.monitor.stopped:
            for trial in candidate(task, best):
                if best is None or (problem.needs_bases and trial.n_basis) or beats(task, trial, best):
                    best = trial
                tried.append(trial)
    assert best is not None
    return best.finish(), best, tried


def beats(task: Task, challenger: Trial, best: Trial) -> bool:
    """By the squared errors at the places that both have left out, in standard errors of their difference."""
    assert isinstance(best.state, BackgroundFit)
    # Leaving out one row says nothing about a new group, or about the gaps in a dense map.
    is_dense = len(task.places) > MOST_EXACT and task.places.X.shape[1] <= MAX_INPUTS and not challenger.n_basis
    if (task.places.groups is not None or is_dense) and isinstance(challenger.state, BackgroundFit):
        return challenger.state.losses[-1:] < best.state.losses[-1:]
    squares, theirs = challenger.errors.square(), best.errors.square()
    if challenger.unsupported is not None:
        if challenger.unsupported.double().mean() > _MOST_UNSUPPORTED:
            return False
        squares = torch.where(challenger.unsupported, (1.2 if best.state.excess.any() else 1.0) * theirs, squares)
    # A place that is known to be noisy, or that counts for little, has less say.
    weights = task.places.total(task.places.precisions(theirs.nanmean() + 1e-300))[task.scored]
    gains = (weights * (theirs - squares))[(squares + theirs).isfinite()]
    if len(gains) < 2:
        return False
    margin = 0.0
    if not isinstance(challenger.state, BackgroundFit):
        # Bases alone predict in microseconds, and hold no training rows.
        is_sparse = challenger.size < _SPARSER * best.size or len(task.places) > MOST_EXACT
        has_spikes = bool(best.state.excess.any())
        margin = -1.0 if is_sparse and not has_spikes else 1.0
    elif challenger.state.excess.any() and not best.state.excess.any():
        margin = 1.0
    return bool(gains.mean() > margin * gains.std() / math.sqrt(len(gains)))
