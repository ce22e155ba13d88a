"""An estimator's MAP fit: settling the objective, the width prior and m from the training rows alone.

No objective wins everywhere: "evidence" is far the most accurate where the rows can pay for the basis, and
overfits where they cannot. So unless rows are plentiful, it must beat the safe "tight" on held-out rows.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.cells import count_distinct
from .._core.dataset import SAMPLE, Dataset
from .._core.parameter import Values
from .._infer.map import run_quietly
from .._infer.progress import Monitor
from .._infer.result import Result
from .._infer.starts import continued_starts, fit_pilot, fresh_starts
from .._model.model import MultiscaleModel
from .calibration import (
    Factors,
    Fold,
    calibrated,
    carried_over,
    count_parameters,
    factors_by_counting,
    factors_by_folds,
    held_out_scores,
)

PLENTY = 20
"""With this many rows for each parameter of the basis, nothing needs holding out."""
SIZES = (4, 6, 9, 14, 20, 30, 45, 68, 100, 150, 200)
"""The numbers of basis functions that ``n_basis="auto"`` tries in turn."""

FEWEST_ROWS = 50
_FOLDS = 5
_MOST_HELD_OUT = 1000
_FEWEST_MINORITY = 5
"""With fewer held-out rows outside the commonest class, a fit wins by denying that there are others."""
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
    tried: list[Trial] = field(default_factory=list)

    def run(self, model: MultiscaleModel, grow: bool) -> tuple[Candidate, Result]:
        """With ``grow``, ``model`` has the first size to try."""
        n, (weights, total) = self.data.n_groups, count_parameters(model)
        may_hold_out = (
            n >= (_FOLDS if self.grouped else FEWEST_ROWS)
            and len(self.data) == self.data.count
            and model.collapsed
        )
        # What a classifier can learn is limited by the rows of its rare classes.
        n = min(n, 10 * self.data.n_minority) if model.likelihood.has_classes else n
        in_doubt = self.objective == "auto" or (self.objective == "evidence" and total > weights)
        if may_hold_out and (grow or self.grouped or (in_doubt and n < PLENTY * total)):
            chosen = self._grow(model) if grow else self._compare(model)
            return chosen.candidate, self._finish(chosen)
        plenty = n >= PLENTY * total or not model.collapsed
        objective = self.objective if self.objective != "auto" else "evidence" if plenty else "tight"
        candidate = Candidate(objective, 3.0 if objective == "evidence" and n >= PLENTY * total else 1.0)
        model, sample = model.variant(*candidate), self.data.sample(max(SAMPLE, PLENTY * total), self.seed)
        continued = self._continued(model)
        result = self._on_all_rows(model, sample, continued or self._fresh(model, sample), self.max_iter)
        result = self._no_worse(model, result, continued)
        return candidate, result.with_posterior(
            calibrated(result.posterior, factors_by_counting(model, n), self.data)
        )

    def run_exact(self, model: MultiscaleModel) -> tuple[Candidate, Result]:
        model, start = model.variant("vfe", 1.0, exact=True), self._pilot(model, self.data)
        return Candidate("vfe"), self._fit(model, self.data, [start], self.max_iter, tol=0.1)

    def _fit(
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
        for fold in range(1, _FOLDS):
            clear = 3 if len(gains) >= 150 else 6
            if not 0 < _standard_errors(gains) < clear or len(gains) >= _MOST_HELD_OUT or self.monitor.stopped:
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
        """Under each objective, add basis functions until two sizes in a row gain under 0.01 nats a row."""
        kept, held_out = self._split(self.data.sample(SAMPLE, self.seed))
        most, build = min(count_distinct(kept.X, SIZES[-1]), first.function.max_basis), cache(self.build)
        found: list[Trial] = []
        rivals = ("evidence", "tight") if self._can_judge(first, held_out) else ("tight",)
        for objective in rivals if self.objective == "auto" else (self.objective,):
            best = last = self._try(first, Candidate(objective), kept, held_out, self._fresh(first, kept))
            misses = 0
            for m in [m for m in SIZES if first.function.n_basis < m <= most]:
                if (
                    misses == 2
                    or self.monitor.stopped
                    or not (starts := continued_starts(build(m), kept, last.values, self.seed))
                ):
                    break
                last = self._try(build(m), Candidate(objective), kept, held_out, starts)
                best, misses = (last, 0) if last.score > best.score + 0.01 else (best, misses + 1)
                # Rows that pay for this many basis functions have no need of the safe objective.
                if found and m >= found[0].model.function.n_basis and last.score < found[0].score - 0.3:
                    break
            found.append(best)
        return found[0] if _standard_errors(found[0].scores - found[-1].scores) > _MARGIN else found[-1]

    def _finish(self, chosen: Trial) -> Result:
        """Go on with all rows, and keep the factors found on those that were held out."""
        model, before = chosen.model, chosen.result
        continued, left = self._continued(model), self.max_iter - len(before.losses)
        if chosen.candidate.objective == "evidence":
            # A long run would overfit beyond what the held-out rows have vouched for.
            left = min(left, 5 + (1 + len(before.losses)) // 4)
        after = self._on_all_rows(model, self.data.sample(SAMPLE, self.seed), [chosen.values, *continued], left)
        after = replace(after, losses=np.concatenate([before.losses, after.losses]), converged=before.converged)
        after = self._no_worse(model, after, continued)
        factors = self._cross_validated(chosen) if self.grouped else chosen.factors
        factors = carried_over(factors, chosen.fold, after.posterior)
        return after.with_posterior(calibrated(after.posterior, factors, self.data))

    def _cross_validated(self, chosen: Trial) -> Factors:
        """One fold has too few groups to say how far new ones lie from the fit."""
        folds = [chosen.fold]
        for kept, held_out in (
            self._split(self.data.sample(SAMPLE, self.seed), fold) for fold in range(1, _FOLDS)
        ):
            if len(held_out) and not self.monitor.stopped:
                result = self._fit(chosen.model, kept, self._fresh(chosen.model, kept), self._share)
                folds.append(Fold(result.posterior, kept, held_out))
        return factors_by_folds(chosen.model, folds)

    def _try(
        self, model: MultiscaleModel, candidate: Candidate, kept: Dataset, held_out: Dataset, starts: list[Values]
    ) -> Trial:
        model = model.variant(*candidate)
        result = self._fit(model, kept, starts, self._share)
        fold = Fold(result.posterior, replace(kept), held_out)
        factors = factors_by_folds(model, [fold])
        self.tried.append(Trial(candidate, model, result, fold, factors, held_out_scores(fold, factors)))
        return self.tried[-1]

    def _try_safe(self, model: MultiscaleModel, kept: Dataset, held_out: Dataset, starts: list[Values]) -> Trial:
        # "vfe" leads to nearly the same place as "tight", by the fast path.
        near = self._fit(model.variant(*Candidate("vfe")), kept, starts, self._share)
        return self._try(model, Candidate("tight"), kept, held_out, [near.posterior.draw(0)])

    def _on_all_rows(self, model: MultiscaleModel, sample: Dataset, starts: list[Values], max_iter: int) -> Result:
        """Through samples of growing size, so that few iterations need every row."""
        result = self._fit(model, sample, starts, max_iter)
        while sample is not self.data:
            sample = self.data.sample(8 * SAMPLE, self.seed) if sample.count < 2 * SAMPLE else self.data
            result = self._fit(model, sample, [result.posterior.draw(0)], max_iter)
        return result

    def _no_worse(self, model: MultiscaleModel, result: Result, continued: list[Values]) -> Result:
        """MAP may trade a little of the objective for the priors, but not so as to end below the earlier fit."""
        if continued and model.collapsed:
            with contextlib.suppress(torch.linalg.LinAlgError):
                start = self._fit(model, self.data, continued[:1], 0)
                if start.log_objective > result.log_objective:
                    return replace(start, losses=result.losses, converged=result.converged)
        return result

    def _pilot(self, model: MultiscaleModel, data: Dataset) -> Values:
        if self.pilot is None:
            self.pilot = fit_pilot(model, data, self.seed)
        return self.pilot

    def _fresh(self, model: MultiscaleModel, data: Dataset) -> list[Values]:
        return fresh_starts(model, data, self._pilot(model, data), self.seed)

    def _continued(self, model: MultiscaleModel) -> list[Values]:
        return [] if self.earlier is None else continued_starts(model, self.data, self.earlier, self.seed)

    def _can_judge(self, model: MultiscaleModel, held_out: Dataset) -> bool:
        return not model.likelihood.has_classes or held_out.n_minority >= _FEWEST_MINORITY

    def _split(self, data: Dataset, fold: int = 0) -> tuple[Dataset, Dataset]:
        return data.split(fold, _FOLDS, _MOST_HELD_OUT, self.seed)

    @property
    def _share(self) -> int:
        """Of ``max_iter``, for the rows that are kept."""
        return max(1, self.max_iter - max(1, self.max_iter // 10))


def _best(*trials: Trial) -> Trial:
    return max(trials, key=lambda trial: trial.score)


def _standard_errors(gains: Tensor) -> float:
    """The mean, in units of its standard error."""
    return float(gains.mean() / gains.std() * math.sqrt(len(gains))) if len(gains) > 1 else 1.0
