"""Rotated bases, for many rows of over three inputs: alone, and averaged with the background."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from .._core.dataset import SAMPLE, Dataset
from .._families.rotated import MAX_TURNING
from .._infer.starts import continued_starts, fit_pilot, fresh_starts
from .._model.model import MultiscaleModel
from .._objectives.gaussian_noise import collapse_under
from .._objectives.likelihoods import Component
from .._predict.posterior import Posterior
from .._rkhs.features import INTERCEPT, WEIGHTS
from .._rkhs.kernel import LENGTHSCALE
from .background import BackgroundFit
from .search import Candidate
from .task import Task
from .validation import Finished, Trial, calibrated, on_outliers

_ROWS_EACH, _FEWEST, _MOST = 7, 5, 45
"""The rows for each number of the basis, and the limits on the basis functions. With fewer rows they overfit."""

_PROMISING, _GROWTH, _MOST_GROWN = 0.8, 1.65, 60
"""Bases with under this share of the background's squared error grow by so much, if that pays."""
_HELD_OUT, _STEPS = 1000, 60


def affordable(n_places: int, n_features: int) -> int:
    turning = min(n_features, MAX_TURNING)
    return min(_MOST, n_places // (_ROWS_EACH * (2 * n_features + turning * (turning - 1) // 2 + 1)))


def rotated_bases(task: Task, best: Trial) -> list[Trial]:
    """They are fitted without the outliers, and without some places, at which they are then judged."""
    fit, places, search = best.fit, task.places, task.search
    if (m := affordable(*places.X.shape)) < _FEWEST or best.n_basis:
        return []
    every = torch.arange(len(places), device=places.X.device)
    is_held = every < min(_HELD_OUT, len(places) // 5)
    is_sound = every >= 0 if fit.apart is None else places.total(fit.apart.double()) == 0
    background, cavity, judged = fit.background, fit.cavity, is_held & is_sound
    errors = background.coefficients / background.factor.inverse_diagonal
    held = Dataset(places.X[judged], (cavity.mean + errors)[judged])
    model, first = _grown(task, m, task.rows_at(every[is_sound & ~is_held]), held, errors[judged].square().mean())
    m, values = model.function.n_basis, first.in_chunks(first.latent, places.X)

    # What the background makes of the bases' values shows which share of those it pays to keep.

    missed = background.factor.solve((values - values.mean())[None])[0] / background.factor.inverse_diagonal
    share = float((errors[judged] @ missed[judged] / missed[judged].square().sum()).nan_to_num(0).clamp(0, 1))
    together = cavity._replace(mean=(cavity.mean + share * missed).masked_fill(~is_held, math.nan))
    alone = Component(values.masked_fill(~is_held, math.nan), 0 * values, first.draw(0))

    def finish_together() -> Finished:
        result = calibrated(fit, _beside(fit, first, share), together, 0)
        return Finished(result, fit.left_out(together), "rows")

    def finish_alone() -> Finished:
        result = search.on_all_rows(
            model, task.rows_at(every[is_sound]), [first.draw(0)], min(_STEPS, search.max_iter)
        )
        result = search.judged(model, search.widened(model, result))
        result = replace(result, diagnosis=result.judged().with_findings(on_outliers(fit)))
        return Finished(result.with_posterior(fit.with_outliers(result.posterior)), fit.left_out(alone), "rows")

    handicap = fit.handicap_of_bases(m + model.function.n_basis_parameters)
    return [
        Trial("rotated bases and background", fit.left_out(together), m, finish_together, fit, rotates=True),
        Trial("rotated bases", fit.left_out(alone), m, finish_alone, fit, handicap, rotates=True),
    ]


def _grown(task: Task, m: int, kept: Dataset, held: Dataset, to_beat: Tensor) -> tuple[MultiscaleModel, Posterior]:
    """A fit of m bases. If that is far ahead on the ``held`` rows: the best of it, a larger one, and both."""
    search, pilot, given = task.search, None, {}
    if (model := task.build(m, basis="rotated")).function.needs_lengthscales:
        pilot = fit_pilot(model, kept, search.seed)
        given = {"kernel": model.function.family.kernel_at(pilot)}

    def model_of(size: int) -> MultiscaleModel:
        return task.build(size, basis="rotated", **given).variant(*Candidate("evidence", 3.0))

    def fitted(model: MultiscaleModel, max_iter: int) -> tuple[MultiscaleModel, Posterior]:
        starts = fresh_starts(model, kept.sample(SAMPLE, search.seed), pilot, search.seed)[:1]
        return model, search.on_all_rows(model, kept, starts, min(max_iter, search.max_iter)).posterior

    def error(fit: tuple[MultiscaleModel, Posterior]) -> float:
        return float((fit[1].latent(held.X) - held.y).square().mean())

    first, more = fitted(model_of(m), _STEPS), min(_MOST_GROWN, int(_GROWTH * m))
    if error(first) > _PROMISING * to_beat or search.monitor.stopped:
        return first
    second, both = fitted(model_of(more), search.max_iter), model_of(m + more)
    one, other = (posterior.draw(0) for _, posterior in (first, second))
    # Only under the shorter lengthscales are the widths of both permitted.
    family = both.function.family
    joined = one | family.joined(family.basis_in(one), family.basis_in(other))
    joined[LENGTHSCALE.name] = one[LENGTHSCALE.name].minimum(other[LENGTHSCALE.name])

    starts = continued_starts(both, kept, joined, search.seed)
    return min(first, second, (both, search.fit(both, kept, starts, 0).posterior), key=error)


@torch.no_grad()
def _beside(fit: BackgroundFit, bases: Posterior, share: float) -> Posterior:
    """A ``share`` of the ``bases``, with the intercept and the background fitted to what that leaves."""
    background, (level, std) = fit.background, fit.model.intercept.prior
    feature_map, weights = bases.family.feature_map(bases.draw(0)), share * bases.weights[0]
    targets: Tensor = background.residuals + fit.posterior.intercept - level
    mean, tril = collapse_under(background.factor, feature_map, background.X, targets, std).posterior()
    m = len(weights)
    intercept = (mean[m:] - (tril[m:] @ tril[:m].mT) @ (weights - mean[:m]) / tril[m:].square().sum(1)).sum()
    draws = fit.posterior.draws | bases.draws | {name: fit.posterior.draws[name] for name in fit.cavity.values}
    draws |= {WEIGHTS.name: weights[None], INTERCEPT.name: (level + intercept)[None]}
    left = background.leaving(targets - intercept - feature_map.evaluate(weights, background.X))
    return replace(fit.posterior, family=bases.family, draws=draws, precision_tril=tril, background=left)
