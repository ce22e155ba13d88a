"""Rotated bases, for many rows of over three inputs: alone, and averaged with the background."""

from dataclasses import replace

import torch

from .._core.dataset import SAMPLE
from .._families.rotated import MAX_TURNING
from .._infer.starts import fit_pilot, fresh_starts
from .._report.result import Result
from .._rkhs.features import INTERCEPT, WEIGHTS
from .background import BackgroundFit
from .search import Candidate
from .task import Task, Trial

_ROWS_EACH, _MOST = 7, 45
"""The rows for each number of the basis, and the most basis functions. With fewer rows they overfit."""

_HELD_OUT, _STEPS = 1000, 60


def affordable(n_places: int, n_features: int) -> int:
    turning = min(n_features, MAX_TURNING)
    return min(_MOST, n_places // (_ROWS_EACH * (2 * n_features + turning * (turning - 1) // 2 + 1)))


def rotated_bases(task: Task, best: Trial | None) -> list[Trial]:
    """They are fitted without some places, at which they are then judged."""
    assert best is not None
    assert isinstance(best.state, BackgroundFit)
    fit, places, search = best.state, task.places, task.search
    count = min(_HELD_OUT, len(places) // 5)
    kept = task.rows_at(torch.arange(count, len(places), device=places.X.device))
    model = task.build(affordable(*places.X.shape), basis="rotated")
    pilot = None
    if model.function.needs_lengthscales:
        pilot = fit_pilot(model, kept, search.seed)
        model = task.build(model.function.n_basis, basis="rotated", kernel=model.function.family.kernel_at(pilot))
    model = model.variant(*Candidate("evidence", 3.0))
    starts = fresh_starts(model, kept.sample(SAMPLE, search.seed), pilot, search.seed)
    first = search.on_all_rows(model, kept, starts[:1], min(_STEPS, search.max_iter))
    values = first.posterior.in_chunks(first.posterior.latent, places.X)
    is_held = task.scored < count
    errors = torch.where(is_held, (fit.background.residuals - values)[task.scored], torch.nan)

    def alone() -> Result:
        result = search.widened(
            model, search.on_all_rows(model, places.data, [first.posterior.draw(0)], min(_STEPS, search.max_iter))
        )
        return search.judged(model, result)

    m, spread = model.function.n_basis, errors[is_held].square().mean().expand_as(errors)
    size = m + model.function.n_basis_parameters
    # What the background makes of the bases' values shows which share of those it pays to keep.
    to_errors = fit.left_out[0]
    of_targets, theirs = (
        to_errors(fit.background.residuals - fit.explained.mean())[is_held],
        to_errors(values - values.mean())[is_held],
    )
    share = float((of_targets @ theirs / theirs.square().sum()).nan_to_num(0).clamp(0, 1))
    errors_together = errors.clone()
    errors_together[is_held] = of_targets - share * theirs
    draw = first.posterior.draw(0)
    basis = {
        name: value
        for name, value in draw.items()
        if name not in (WEIGHTS.name, INTERCEPT.name) and name in model.function.family.parameters
    }
    together = fit.with_held_bases(model.function.family, basis, share * draw[WEIGHTS.name])

    return [
        replace(together.trial("rotated bases and background", errors_together), rotates=True),
        Trial("rotated bases", errors, spread, m, size, alone, rotates=True),
    ]
