"""An estimator's MAP fit: settling the objective, the width prior and m from the training rows alone.

No objective wins everywhere: "evidence" is far the most accurate where the rows can pay for the basis, and
overfits where they cannot. So unless rows are plentiful, it must beat the safe "tight" on held-out rows.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.cells import count_distinct
from .._core.dataset import SAMPLE, Dataset
from .._core.parameter import Values
from .._density.density import LogDensity
from .._infer.bound import bind
from .._infer.map import run_quietly
from .._infer.progress import Monitor
from .._infer.starts import continued_starts, fit_pilot, fresh_starts, needs_pilot, suits_second_order
from .._model.auto_prior import MAX_INPUTS
from .._model.model import MultiscaleModel
from .._predict.posterior import Posterior
from .._report.result import Result
from .calibration import (
    Factors,
    Fold,
    calibrated,
    carried_over,
    count_parameters,
    factors_by_folds,
    held_out_scores,
    widened,
)

PLENTY = 20
"""With this many rows for each parameter of the basis, nothing needs holding out."""
SIZES = (4, 6, 9, 14, 20, 30, 45, 68, 100, 150, 200)
"""The numbers of basis functions that ``n_basis="auto"`` tries in turn."""

FEWEST_ROWS = 50
_MANY = 2000
"""From this many rows, holding some out is dear, and counting parameters is a fair guide."""
_AMPLE = 100
"""With this many rows for each parameter, more can lower the error by half a percent at most."""
_FEWEST_EACH = 4
"""Rows for each parameter of a basis that grows."""
FOLDS = 5
_BRIEF = 20
MOST_HELD_OUT = 1000
_FEWEST_MINORITY = 5
"""With fewer held-out rows outside the commonest class, a fit wins by denying that there are others."""
_FAR_AHEAD = 1.2
"""The ratio of squared errors from which the safe objective is not tried on held-out rows."""
_MARGIN = 1.5
"""The standard errors by which "evidence" must win."""


class Candidate(NamedTuple):
    objective: str
    width_std: float = 1.0
    """Of the normal prior on ``log_width``, unless the user gave another."""


_CAUTIOUS = Candidate("evidence", 0.25)


class Trial(NamedTuple):
    """A candidate, with its fit to the rows that were kept."""

    candidate: Candidate
    model: MultiscaleModel
    result: Result
    fold: Fold
    factors: Factors
    scores: Tensor
    """The log density of each row that was held out, or of each group."""

    @property
    def score(self) -> float:
        return float(self.scores.mean())

    @property
    def values(self) -> Values:
        return self.result.posterior.draw(0)


@dataclass
class Search:
    build: Callable[[int], MultiscaleModel]
    data: Dataset
    objective: str
    max_iter: int
    seed: int
    grouped: bool = False
    """Whether the user has said that the rows are not independent."""
    pilot: Values | None = None
    earlier: Values | None = None
    """A fit to go on from."""
    monitor: Monitor = field(default_factory=Monitor)
    tried: list[tuple[Candidate, int, float]] = field(default_factory=list)
    """Each with its number of basis functions, and its mean log density on rows that were left out."""

    def run(self, model: MultiscaleModel, grow: bool) -> tuple[Candidate, Result]:
        """With ``grow``, ``model`` has the first size to try."""
        n, (weights, total) = self.data.n_groups, count_parameters(model)
        may_hold_out = (
            n >= (FOLDS if self.grouped else FEWEST_ROWS) and len(self.data) == self.data.count and model.collapsed
        )
        # What a classifier can learn is limited by the rows of its rare classes.
        n = min(n, 10 * self.data.n_minority) if model.likelihood.has_classes else n
        may_overfit = n < PLENTY * total and (
            self.objective == "auto" or (self.objective == "evidence" and total > weights)
        )

        countable = n >= _MANY and model.is_gaussian and suits_second_order(model, self.data)
        if may_overfit and countable and not (grow or self.grouped):
            candidate, result = self._plain(model, Candidate("evidence", 3.0 if n >= 8 * total else 1.0))
            if self.objective == "evidence" or self.monitor.stopped or self._is_far_ahead(model, result.posterior):
                return candidate, result
        if may_hold_out and (grow or self.grouped or may_overfit):
            chosen = self._grow(model) if grow else self._compare(model)
            return chosen.candidate, self._finish(chosen)

        plenty = n >= PLENTY * total or not model.collapsed
        objective = self.objective
        if objective == "auto":
            objective = "evidence" if plenty else "tight"
        return self._plain(
            model, Candidate(objective, 3.0 if objective == "evidence" and n >= PLENTY * total else 1.0)
        )

    def note(self, candidate: Candidate, n_basis: int, score: float) -> None:
        self.tried.append((candidate, n_basis, score))

    def _plain(self, model: MultiscaleModel, candidate: Candidate) -> tuple[Candidate, Result]:
        """One fit, with no rows held out."""
        model = model.variant(*candidate)
        continued = self._continued(model)
        result = self.on_all_rows(
            model, self.data, continued or self._fresh(model, self._first_sample(model, self.data))
        )
        result = self._no_worse(model, result, continued)
        return candidate, self.widened(model, result)

    def go_on(self, model: MultiscaleModel, earlier: Values) -> Result:
        """Briefly, after the rows' noise has changed. A long run would overfit those that now seem exact."""
        return self.widened(model, self.on_all_rows(model, self.data, [earlier], min(self.max_iter, _BRIEF)))

    def widened(self, model: MultiscaleModel, result: Result) -> Result:
        return result.with_posterior(widened(model, result.posterior, self.data))

    def judged(self, model: MultiscaleModel, result: Result) -> Result:
        """With the model on the rows, which the diagnosis reads."""
        point = model.latent_only(result.posterior.draw(0))
        return replace(result, density=LogDensity.of(bind(model, (self.data,), {}), point))

    def _is_far_ahead(self, model: MultiscaleModel, bold: Posterior) -> bool:
        """Whether a fit clearly beats a brief safe one, even if it overfits twice as much as counting says."""
        rows, safe = self.data.few(_MANY, self.seed, model.function.device), model.variant(*Candidate("vfe"))
        starts = fresh_starts(safe, rows, self.pilot, self.seed)
        cautious = self.fit(safe, rows, starts[:1], 25).posterior
        bold_error, safe_error = ((each.latent(rows.X) - rows.y).square().mean() for each in (bold, cautious))
        # On new rows an error grows by the square of the noise's factor.
        overfitting = bold.noise_scale**2
        return bool(_FAR_AHEAD * overfitting**2 * bold_error < safe_error)

    def run_exact(self, model: MultiscaleModel) -> tuple[Candidate, Result]:
        model, start = model.variant("vfe", 1.0, exact=True), self._pilot(model, self.data)
        return Candidate("vfe"), self.fit(model, self.data, [start], self.max_iter, tol=0.1)

    def fit(
        self, model: MultiscaleModel, data: Dataset, starts: list[Values], max_iter: int, tol: float | None = None
    ) -> Result:
        starts = [model.latent_only(start) for start in starts] or [{}]
        if self.monitor.stopped or not max_iter:
            medians = {name: site.start for name, site in model.sites.items() if site.is_latent}
            posterior, log_objective = model.posterior_at(data, medians | starts[0])
            return Result.of(posterior, converged=False, log_objective=log_objective)
        return run_quietly(model, starts, max_iter, self.monitor, self.seed, tol, data)

    def _compare(self, model: MultiscaleModel) -> Trial:
        kept, held_out = self._split(self.data)
        starts, widths = self._fresh(model, kept), model.function.widths
        if self.objective not in ("auto", "evidence"):
            return self._try(model, Candidate(self.objective), kept, held_out, starts)
        safe = self._try_safe(model, kept, held_out, starts) if self.objective == "auto" else None
        if safe is not None and not self._can_judge(model, held_out):
            return safe
        bold = self._try(model, Candidate("evidence"), kept, held_out, starts)
        if widths.is_default:
            if widths.departure(bold.values) > 1:
                bold = _best(bold, self._try(model, Candidate("evidence", 3.0), kept, held_out, [bold.values]))
            if len(kept) < SAMPLE // 5 or (safe is not None and bold.score < safe.score):
                bold = _best(
                    bold, self._try(model, _CAUTIOUS, kept, held_out, starts if safe is None else [safe.values])
                )
        return bold if safe is None else self._confirm(bold, safe)

    def _confirm(self, bold: Trial, safe: Trial) -> Trial:
        """A narrow win on few rows is often luck, so further folds are tried until the answer is clear."""
        gains, listed = bold.scores - safe.scores, len(self.tried)
        for fold in range(1, FOLDS):
            clear = 3 if len(gains) >= 150 else 6
            if not 0 < _standard_errors(gains) < clear or len(gains) >= MOST_HELD_OUT or self.monitor.stopped:
                break
            kept, held_out = self._split(self.data, fold)
            starts = self._fresh(bold.model, kept)
            other_safe = self._try_safe(bold.model, kept, held_out, starts)
            starts = [other_safe.values] if bold.candidate == _CAUTIOUS else starts
            other_bold = self._try(bold.model, bold.candidate, kept, held_out, starts)
            # The first fold's factors, since factors fitted to these rows would flatter an overfitted model.
            gain = held_out_scores(other_bold.fold, bold.factors) - held_out_scores(other_safe.fold, safe.factors)
            gains = torch.cat([gains, gain])
        del self.tried[listed:]
        return bold if _standard_errors(gains) > _MARGIN else safe

    def _grow(self, first: MultiscaleModel) -> Trial:
        """Add basis functions where the residual is, until that stops helping. Then drop those that do not pay."""
        kept, held_out = self._split(self.data.sample(SAMPLE, self.seed))
        if self.objective != "auto":
            return self._grow_under(Candidate(self.objective), first, kept, held_out)
        if not self._can_judge(first, held_out):
            return self._grow_under(Candidate("tight"), first, kept, held_out)
        bold = self._grow_under(Candidate("evidence"), first, kept, held_out)
        if len(kept) >= _MANY and first.is_gaussian and self._is_far_ahead(bold.model, bold.fold.posterior):
            return bold
        safe = self._grow_under(Candidate("tight"), first, kept, held_out)
        return bold if _standard_errors(bold.scores - safe.scores) > _MARGIN else safe

    def _grow_under(self, candidate: Candidate, first: MultiscaleModel, kept: Dataset, held_out: Dataset) -> Trial:
        """Each size gets a brief fit, which the next goes on from, until they gain little."""

        def briefly(model: MultiscaleModel, starts: list[Values]) -> Trial:
            steps = 15 if suits_second_order(model.variant(*candidate), kept) else 80
            return self._try(model, candidate, kept, held_out, starts[:1], min(steps, self._share))

        most, misses = min(count_distinct(kept.X, SIZES[-1]), first.function.parts[0].max_basis), 0
        best = last = self._try(first, candidate, kept, held_out, self._fresh(first, kept))
        for m in [m for m in SIZES if first.function.n_basis < m <= most]:
            model = self.build(m)
            # With many rows a miss is no accident, and the next size is dear.
            if (
                misses == (1 if len(kept) >= _MANY and best.model.function.n_basis > 10 else 2)
                or self.monitor.stopped
                or not (starts := continued_starts(model, kept, last.values, self.seed))
            ):
                break
            last = briefly(model, starts[::-1])
            best, misses = (last, 0) if last.score > best.score + 0.01 else (best, misses + 1)

        best = self._try(best.model, candidate, kept, held_out, [best.values])
        if candidate.objective == "evidence" and len(kept) >= _MANY and first.function.n_features > MAX_INPUTS:
            best = self._grow_afresh(best, kept, held_out, most)
        if (
            candidate.objective == "evidence"
            and len(paying := _paying(best.model, best.result.posterior)) < best.model.function.n_basis
        ):
            values = best.model.function.family.select(best.values, paying)
            pruned = self._try(self.build(len(paying)), candidate, kept, held_out, [values])
            best = pruned if _standard_errors(best.scores - pruned.scores) < _MARGIN else best
        return best

    def _grow_afresh(self, best: Trial, kept: Dataset, held_out: Dataset, most: int) -> Trial:
        """Among many inputs, functions that were added late settle badly. So larger bases start anew."""
        each = count_parameters(best.model)[1] / best.model.function.n_basis
        most = min(most, int(len(kept) / (_FEWEST_EACH * each)))
        while (
            m := min(most, 2 * best.model.function.n_basis)
        ) > best.model.function.n_basis and not self.monitor.stopped:
            model = self.build(m)
            larger = self._try(model, best.candidate, kept, held_out, self._fresh(model, kept)[:1])
            if model.function.widths.is_default:
                larger = _best(
                    larger, self._try(model, Candidate("evidence", 3.0), kept, held_out, [larger.values])
                )
            if _standard_errors(larger.scores - best.scores) < _MARGIN:
                break
            best = larger
        return best

    def _finish(self, chosen: Trial) -> Result:
        """Go on with all rows, and keep the factors found on those that were held out."""
        model, before = chosen.model, chosen.result
        continued, left = self._continued(model), self.max_iter - len(before.losses)
        if chosen.candidate.objective == "evidence":
            # A long run would overfit beyond what the held-out rows have vouched for.
            left = min(left, 5 + (1 + len(before.losses)) // 4)
        after = self.on_all_rows(model, self.data, [chosen.values, *continued], left)
        after = replace(after, losses=np.concatenate([before.losses, after.losses]), converged=before.converged)
        after = self._no_worse(model, after, continued)
        fold = chosen.fold._replace(posterior=widened(model, before.posterior, chosen.fold.kept))
        factors = factors_by_folds(model, [fold, *(self._other_folds(chosen) if self.grouped else ())])
        posterior = widened(model, after.posterior, self.data)
        return after.with_posterior(calibrated(posterior, carried_over(factors, fold, posterior), self.data))

    def _other_folds(self, chosen: Trial) -> list[Fold]:
        """One fold has too few groups to say how far new ones lie from the fit."""
        folds = []
        for kept, held_out in (self._split(self.data.sample(SAMPLE, self.seed), fold) for fold in range(1, FOLDS)):
            if len(held_out) and not self.monitor.stopped:
                result = self.fit(chosen.model, kept, self._fresh(chosen.model, kept), self._share)
                folds.append(Fold(widened(chosen.model, result.posterior, kept), kept, held_out))
        return folds

    def _try(
        self,
        model: MultiscaleModel,
        candidate: Candidate,
        kept: Dataset,
        held_out: Dataset,
        starts: list[Values],
        max_iter: int | None = None,
    ) -> Trial:
        model = model.variant(*candidate)
        result = self.fit(model, kept, starts, max_iter or self._share)
        fold = Fold(widened(model, result.posterior, kept, roughly=True), replace(kept), held_out)
        factors = factors_by_folds(model, [fold])
        trial = Trial(candidate, model, result, fold, factors, held_out_scores(fold, factors))
        self.note(candidate, model.function.n_basis, trial.score)
        return trial

    def _try_safe(self, model: MultiscaleModel, kept: Dataset, held_out: Dataset, starts: list[Values]) -> Trial:
        # "vfe" leads to nearly the same place as "tight", by the fast path.
        near = self.fit(model.variant(*Candidate("vfe")), kept, starts, self._share)
        return self._try(model, Candidate("tight"), kept, held_out, [near.posterior.draw(0)])

    def on_all_rows(
        self,
        model: MultiscaleModel,
        data: Dataset,
        starts: list[Values],
        max_iter: int | None = None,
        tol: float | None = None,
    ) -> Result:
        """Through samples of growing size. Beyond ample rows, only the weights are fitted again."""
        max_iter, sample = self.max_iter if max_iter is None else max_iter, self._first_sample(model, data)
        result = self.fit(model, sample, starts, max_iter, tol)
        if sample is not data:
            ample = data.sample(max(2 * SAMPLE, _AMPLE * count_parameters(model)[1]), self.seed)
            result = self.fit(model, ample, [result.posterior.draw(0)], max_iter)
            if ample is not data:
                last = self.fit(model, data, [result.posterior.draw(0)], 0)
                result = replace(last, losses=result.losses, converged=result.converged)
        return result

    def _first_sample(self, model: MultiscaleModel, data: Dataset) -> Dataset:
        return data.sample(max(SAMPLE, PLENTY * count_parameters(model)[1]), self.seed)

    def _no_worse(self, model: MultiscaleModel, result: Result, continued: list[Values]) -> Result:
        """MAP may trade a little of the objective for the priors, but not so as to end below the earlier fit."""
        if continued and model.collapsed:
            with contextlib.suppress(torch.linalg.LinAlgError):
                start = self.fit(model, self.data, continued[:1], 0)
                if start.log_objective > result.log_objective:
                    return replace(start, losses=result.losses, converged=result.converged)
        return result

    def _pilot(self, model: MultiscaleModel, data: Dataset) -> Values:
        if self.pilot is None:
            self.pilot = fit_pilot(model, data, self.seed)
        return self.pilot

    def _fresh(self, model: MultiscaleModel, data: Dataset) -> list[Values]:
        return fresh_starts(
            model, data, self._pilot(model, data) if needs_pilot(model, data) else self.pilot, self.seed
        )

    def _continued(self, model: MultiscaleModel) -> list[Values]:
        return [] if self.earlier is None else continued_starts(model, self.data, self.earlier, self.seed)

    def _can_judge(self, model: MultiscaleModel, held_out: Dataset) -> bool:
        return not model.likelihood.has_classes or held_out.n_minority >= _FEWEST_MINORITY

    def _split(self, data: Dataset, fold: int = 0) -> tuple[Dataset, Dataset]:
        return data.split(fold, FOLDS, MOST_HELD_OUT, self.seed)

    @property
    def _share(self) -> int:
        """Of ``max_iter``, for the rows that are kept."""
        return max(1, self.max_iter - max(1, self.max_iter // 10))


def _paying(model: MultiscaleModel, posterior: Posterior) -> list[int]:
    """The basis functions that add a nat of evidence for each of their parameters. The weakest go first."""
    (weights, total), m = count_parameters(model), posterior.n_basis
    if posterior.weights.ndim > 2 or posterior.precision_tril is None:
        return list(range(m))
    mean, kept = posterior.weights[0], list(range(m))
    roots = posterior.groups[0][0].precision_tril[0], posterior.precision_tril
    prior, covariance = (torch.cholesky_inverse(root)[:m, :m] for root in roots)
    while len(kept) > 1:
        variance = covariance.diagonal()[kept]
        gains = 0.5 * (mean[kept].square() / variance - (prior.diagonal()[kept] / variance).log()).nan_to_num()
        if gains.min() > (total - weights) / m:
            break
        # Dropping one is conditioning its weight on 0.
        weakest = kept.pop(int(gains.argmin()))
        mean = mean - covariance[weakest] * mean[weakest] / covariance[weakest, weakest]
        prior, covariance = (
            each - each[weakest].outer(each[weakest]) / each[weakest, weakest] for each in (prior, covariance)
        )
    return kept


def _best(*trials: Trial) -> Trial:
    return max(trials, key=lambda trial: trial.score)


def _standard_errors(gains: Tensor) -> float:
    """The mean, in units of its standard error."""
    return float(gains.mean() / gains.std() * math.sqrt(len(gains))) if len(gains) > 1 else 1.0
