"""An estimator's MAP fit: settling the objective, the width prior and m from the training rows alone.

No objective wins everywhere: "evidence" is far the most accurate where the rows can pay for the basis, and
overfits where they cannot. So unless rows are plentiful, it must beat the safe "tight" on held-out rows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._math.cells import count_distinct, some_rows
from .._math.rows import Rows
from .._pyro.model import MultiscaleModel
from .calibration import calibrated, count_parameters, scales_by_counting
from .fitter import Stage, fit_stage
from .posterior import Posterior
from .progress import Monitor
from .starts import continued_starts, latent_only, model_starts
from .target import Values

PLENTY = 20
"""With this many rows for each parameter of the basis, nothing needs holding out."""
SIZES = (4, 6, 9, 14, 20, 30, 45, 68, 100, 150, 200)
"""The numbers of basis functions that ``n_basis="auto"`` tries in turn."""
SAMPLE = 25_000
"""A fit to many more rows than this starts on that many."""

_FEWEST_ROWS = 50
_FOLDS = 5
_MOST_HELD_OUT = 1000
_MARGIN = 1.5
"""The standard errors by which "evidence" must win."""


class Setting(NamedTuple):
    objective: str
    width_std: float = 1.0
    """Of the normal prior on ``log_width``, unless the user gave another."""


_CAUTIOUS = Setting("evidence", 0.25)

Build = Callable[[int | None, Setting], MultiscaleModel]


@dataclass(frozen=True)
class Outcome:
    setting: Setting
    stage: Stage
    posterior: Posterior
    """With calibrated error bars."""
    scores: Tensor = field(default_factory=lambda: torch.zeros(0, device="cpu"))
    """The log density of each row that was held out."""

    @property
    def score(self) -> float:
        return float(self.scores.mean())

    @property
    def scales(self) -> dict[str, Any]:
        return {"noise_scale": self.posterior.noise_scale, "function_scale": self.posterior.function_scale}


@dataclass
class Search:
    build: Build
    rows: Rows
    objective: str
    pilot: Callable[[MultiscaleModel, Rows], Values]
    max_iter: int
    monitor: Monitor
    seed: int
    earlier: Values | None = None
    """A fit to go on from."""
    tried: list[Outcome] = field(default_factory=list)

    def run(self, first: MultiscaleModel, grow: bool) -> Outcome:
        """``first`` is the model under the first setting, or with ``grow`` at the first size."""
        n, (weights, total) = self.rows.count, count_parameters(first)
        may_hold_out = n >= _FEWEST_ROWS and self.rows.team.size == 1 and first.collapsed
        in_doubt = self.objective == "auto" or (self.objective == "evidence" and total > weights)
        if may_hold_out and (grow or (in_doubt and n < PLENTY * total)):
            return self._finish(self._grow(first) if grow else self._compare(first))
        plenty = n >= PLENTY * total or not first.collapsed
        objective = self.objective if self.objective != "auto" else "evidence" if plenty else "tight"
        setting = Setting(objective, 3.0 if objective == "evidence" and n >= PLENTY * total else 1.0)
        model = self.build(first._layout.n_basis, setting)
        sample = self._sample(max(SAMPLE, PLENTY * total))
        starts = self._continued(model)
        stage = self._on_all_rows(model, sample, starts or self._fresh(model, sample), self.max_iter)
        stage = self._no_worse(stage, starts)
        return Outcome(setting, stage, replace(stage.posterior, **scales_by_counting(model, n)))

    def _compare(self, first: MultiscaleModel) -> Outcome:
        (kept, held_out), m = self._split(self.rows), first._layout.n_basis
        starts = self._fresh(first, kept)
        safe = self._try_safe(m, kept, held_out, starts) if self.objective == "auto" else None
        bold = self._try(m, Setting("evidence"), kept, held_out, starts)
        if first._layout.has_default_width_prior:
            if bold.stage.values["log_width"].square().mean() > 1:
                bold = _best(bold, self._try(m, Setting("evidence", 3.0), kept, held_out, [bold.stage.values]))
            if len(kept) < SAMPLE // 5 or (safe is not None and bold.score < safe.score):
                starts = starts if safe is None else [safe.stage.values]
                bold = _best(bold, self._try(m, _CAUTIOUS, kept, held_out, starts))
        return bold if safe is None else self._confirm(bold, safe)

    def _confirm(self, bold: Outcome, safe: Outcome) -> Outcome:
        """A narrow win on few rows is often luck, so further folds are tried until the answer is clear."""
        gains, m, listed = bold.scores - safe.scores, bold.stage.model._layout.n_basis, len(self.tried)
        for fold in range(1, _FOLDS):
            clear = 3 if len(gains) >= 150 else 6
            if not 0 < _standard_errors(gains) < clear or len(gains) >= _MOST_HELD_OUT or self.monitor.stopped:
                break
            kept, held_out = self._split(self.rows, fold)
            starts = self._fresh(bold.stage.model, kept)
            other_safe = self._try_safe(m, kept, held_out, starts)
            starts = [other_safe.stage.values] if bold.setting == _CAUTIOUS else starts
            other_bold = self._try(m, bold.setting, kept, held_out, starts)
            # The first fold's factors, since factors fitted to these rows would flatter an overfitted model.
            scores = [
                replace(again.posterior, **first.scales).log_density(held_out)
                for again, first in [(other_bold, bold), (other_safe, safe)]
            ]
            gains = torch.cat([gains, scores[0] - scores[1]])
        del self.tried[listed:]
        return bold if _standard_errors(gains) > _MARGIN else safe

    def _try_safe(self, m: int, kept: Rows, held_out: Rows, starts: list[Values]) -> Outcome:
        # "vfe" leads to nearly the same place as "tight", by the fast path.
        near = fit_stage(self.build(m, Setting("vfe")), kept, starts, self._share, self.monitor)
        return self._try(m, Setting("tight"), kept, held_out, [near.values])

    def _grow(self, first: MultiscaleModel) -> Outcome:
        """Under each objective, add basis functions until two sizes in a row gain under 0.01 nats a row."""
        kept, held_out = self._split(self._sample(SAMPLE))
        most = min(count_distinct(kept.X, SIZES[-1]), first._layout.max_basis)
        found: list[Outcome] = []
        for objective in ("evidence", "tight") if self.objective == "auto" else (self.objective,):
            setting = Setting(objective)
            best = last = self._try(first._layout.n_basis, setting, kept, held_out, self._fresh(first, kept))
            misses = 0
            for m in [m for m in SIZES if first._layout.n_basis < m <= most]:
                starts = continued_starts(self.build(m, setting), kept, last.stage.values, self.seed)
                if not starts or misses == 2 or self.monitor.stopped:
                    break
                last = self._try(m, setting, kept, held_out, starts)
                best, misses = (last, 0) if last.score > best.score + 0.01 else (best, misses + 1)
                # Rows that pay for this many basis functions have no need of the safe objective.
                if found and m >= found[0].stage.model._layout.n_basis and last.score < found[0].score - 0.3:
                    break
            found.append(best)
        return found[0] if _standard_errors(found[0].scores - found[-1].scores) > _MARGIN else found[-1]

    def _finish(self, chosen: Outcome) -> Outcome:
        """Go on with all rows, and keep the factors found on those that were held out."""
        model, before = chosen.stage.model, chosen.stage.optimum
        continued = self._continued(model)
        starts = [latent_only(model, chosen.stage.values), *continued]
        left = self.max_iter - len(before.losses[1:])
        if chosen.setting.objective == "evidence":
            # A long run would overfit beyond what the held-out rows have vouched for.
            left = min(left, 5 + len(before.losses) // 4)
        stage = self._on_all_rows(model, self._sample(SAMPLE), starts, left)
        after = stage.optimum
        optimum = replace(after, losses=before.losses + after.losses[1:], converged=before.converged)
        stage = self._no_worse(replace(stage, optimum=optimum), continued)
        return Outcome(chosen.setting, stage, replace(stage.posterior, **chosen.scales), chosen.scores)

    def _try(self, m: int, setting: Setting, kept: Rows, held_out: Rows, starts: list[Values]) -> Outcome:
        model = self.build(m, setting)
        stage = fit_stage(model, kept, [latent_only(model, start) for start in starts], self._share, self.monitor)
        posterior = calibrated(stage, len(kept), held_out)
        self.tried.append(Outcome(setting, stage, posterior, posterior.log_density(held_out)))
        return self.tried[-1]

    def _on_all_rows(self, model: MultiscaleModel, sample: Rows, starts: list[Values], max_iter: int) -> Stage:
        """Through samples of growing size, so that few iterations need every row."""
        stage = fit_stage(model, sample, starts, max_iter, self.monitor)
        while sample is not self.rows:
            sample = self._sample(8 * SAMPLE) if sample.count < 2 * SAMPLE else self.rows
            stage = fit_stage(model, sample, [latent_only(model, stage.values)], max_iter, self.monitor)
        return stage

    def _no_worse(self, stage: Stage, continued: list[Values]) -> Stage:
        """MAP may trade a little of the objective for the priors, but not so as to end below the earlier fit."""
        if continued and stage.model.collapsed:
            start = fit_stage(stage.model, self.rows, continued[:1], 0, self.monitor)
            if start.log_objective > stage.log_objective:
                return replace(start, optimum=stage.optimum)
        return stage

    def _fresh(self, model: MultiscaleModel, rows: Rows) -> list[Values]:
        pilot = self.pilot(model, rows)
        starts = model_starts(model, rows.alone(), pilot, self.seed)
        if rows.team.size == 1:
            return starts
        # One shard may cover only part of the inputs, but the model's anchors cover all.
        largest = int(np.argmax(rows.team.gather(len(rows))))
        starts = [
            {key: value.cpu() for key, value in start.items()} for start in [*starts, latent_only(model, pilot)]
        ]
        return rows.team.gather(starts)[largest]

    def _continued(self, model: MultiscaleModel) -> list[Values]:
        if self.earlier is None or len(self.earlier["centers"]) > model._layout.n_basis:
            return []
        starts = continued_starts(model, self.rows, self.earlier, self.seed)
        return self.rows.team.gather([{key: value.cpu() for key, value in start.items()} for start in starts])[0]

    def _sample(self, count: int) -> Rows:
        rows = self.rows
        if rows.count <= 2 * count:
            return rows
        return rows[some_rows(rows.X, math.ceil(len(rows) * count / rows.count), self.seed)]

    def _split(self, rows: Rows, fold: int = 0) -> tuple[Rows, Rows]:
        order = torch.from_numpy(np.random.default_rng(self.seed).permutation(len(rows))).to(rows.X.device)
        size = min(len(rows) // _FOLDS, _MOST_HELD_OUT)
        order = order.roll(-fold * size)
        return rows[order[size:]], rows[order[:size]]

    @property
    def _share(self) -> int:
        """Of ``max_iter``, for the rows that are kept."""
        return max(1, self.max_iter - max(1, self.max_iter // 10))


def _best(*outcomes: Outcome) -> Outcome:
    return max(outcomes, key=lambda outcome: outcome.score)


def _standard_errors(gains: Tensor) -> float:
    """The mean, in units of its standard error."""
    return float(gains.mean() / gains.std() * math.sqrt(len(gains)))
