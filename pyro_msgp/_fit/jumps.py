"""Bases alone, for up to three inputs. A short run of the jump sampler finds their number and widths."""

import math
import time
import warnings
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.cells import count_distinct
from .._core.dataset import Dataset
from .._core.parameter import Values
from .._infer.jump.chains import Run
from .._infer.jump.driver import SHORT, SHORT_VISITS, sample_gaussian
from .._infer.progress import Monitor, Step
from .._infer.starts import continued_starts
from .._model.auto_prior import MAX_INPUTS, MOST, UpTo
from .._model.model import MultiscaleModel
from .._native.marks import NotCompilable
from .._objectives.likelihoods import NOISE_STD, Component
from .._predict.posterior import Posterior
from .._predict.predictive import Predictive
from .._report.findings import CANCELLING, cancelling
from .._report.result import Result
from .background import BackgroundFit
from .search import Candidate, Search
from .task import LeftOut, Task
from .validation import Finished, Trial

_JUMP_ROWS = 4000
FEWEST_SIZED = 20
FREE = Candidate("evidence", 3.0)
_CALM = 0.8 * CANCELLING
_NEAR = 0.6
"""A basis is near enough to the chains' mean if it misses that by this share of what a typical draw does."""
_WORTH_CANCELLING = 1.3
"""A basis whose functions cancel is taken only if the calm one misses by so many times more."""
_HOPELESS = 3.0
"""A basis from some of the rows is fitted to all of them, unless its error is so many times the best."""

_MOST_DETAIL = 10_000
"""A background of more effective parameters is ten times what the most basis functions have."""

_PROBES, _AT_ODDS = 300, 0.5
"""The mean squared distance of the draws from the background, in its variances. On twelve evenly sampled functions
it was up to 0.4. Between survey lines it was 0.6 to 4, and bases that won there had six times the error."""
_SUPPORTED = 0.7
"""From this leverage, a place decides its own prediction, and the draws cannot tell how it would fare."""
_BEYOND = 0.1
"""Of the targets' range."""
_MOST_UNSUPPORTED = 0.1
"""The share of such places. Bases that truly win had up to 0.06. At 0.25 they seemed to beat the background on
100 rain gauges, and had 1.45 times its error."""


def suits_jumps(model: MultiscaleModel, search: Search) -> bool:
    function, data = model.function, search.data
    # A prior of the user's for the basis may have been made for some number of functions.
    own_priors = any("basis" in p.axes for name, p in model.parameters.items() if name in function.priors)
    return (
        model.is_gaussian
        and model.intercept.is_normal_or_fixed
        and not (own_priors or search.grouped or function.family.rule.is_numerical)
        and function.may_place_centers
        and function.widths.is_default
        and function.family.decays
        and function.n_features <= MAX_INPUTS
        and search.objective in ("auto", "evidence")
        and len(data) == data.count
        and data.n_groups >= FEWEST_SIZED
    )


def jump_bases(task: Task, best: Trial) -> list[Trial]:
    """As a candidate. A place's error is scaled up by its leverage, as for a linear model."""
    if best.fit.size > _MOST_DETAIL:
        return []
    places = task.places
    scored = torch.arange(min(len(places), _JUMP_ROWS), device=places.X.device)
    rows = task.rows_at(scored)
    sizing = Sizing(task, rows.few(_JUMP_ROWS, task.search.seed, places.X.device))
    if (jumps := sizing.sample()) is None:
        return []
    noise, draws = jumps.draws[NOISE_STD.name].square().mean(), jumps.each_draw(places.X[scored])
    targets, variance, _ = (each[scored] for each in places.pooled(places.data.y, noise))
    leverage = draws.var(0) / variance * len(sizing.rows) / len(rows)
    free, size = (1 - leverage).clamp(min=1 - _SUPPORTED), float(leverage.sum())
    errors, unsupported = (targets - draws.mean(0)) / free, leverage > _SUPPORTED
    if unsupported.double().mean() > _MOST_UNSUPPORTED or (unsupported.any() and _overshoots(jumps, rows)):
        return []
    one_basis = cache(lambda: sizing.one_basis(jumps, must_be_calm=False))
    if len(scored) < len(places) and errors.square().mean() < _HOPELESS * best.left_out.errors.square().nanmean():
        errors = (targets - one_basis().posterior.latent(places.X[scored])) / (1 - size / len(places))
        unsupported = torch.zeros_like(unsupported)

    def at_all_places(values: Tensor, otherwise: float) -> Tensor:
        return torch.nn.functional.pad(values, (0, len(places) - len(scored)), value=otherwise)

    moments = at_all_places(targets - errors, math.nan), at_all_places(variance * (1 / free - 1), 0)
    left_out = LeftOut.of(places, jumps.likelihood, Component(*moments, {NOISE_STD.name: noise.sqrt()}))
    is_plain = best.fit.apart is None and best.events is None
    handicap = best.fit.handicap_of_bases(size) if is_plain and _agrees_in_gaps(jumps, best.fit) else 1.0
    return [
        Trial(
            "bases",
            left_out,
            jumps.labelled().n_basis,
            lambda: Finished(one_basis(), left_out, "each"),
            best.fit,
            handicap,
            at_all_places(unsupported, False)[places.of_row],
        )
    ]


def _agrees_in_gaps(jumps: Posterior, fit: BackgroundFit) -> bool:
    """Halfway between random pairs of places. Leaving out one says nothing of the gaps between survey lines."""
    X = fit.places.X[:_PROBES]
    halfway = (X + X.roll(1, 0)) / 2
    (background,) = Predictive(fit.posterior).components(halfway)
    variance = background.variance + fit.posterior.draws[NOISE_STD.name][0].square()
    return bool(((jumps.each_draw(halfway) - background.mean).square() / variance).mean() < _AT_ODDS)


def _overshoots(jumps: Posterior, rows: Dataset) -> bool:
    """Whether the mean goes well beyond all targets between the rows, as a bump through two wild rows can."""
    centers = jumps.labelled().centers[0].clamp(rows.X.amin(0), rows.X.amax(0))
    low, high = rows.y.aminmax()
    return bool(((jumps.latent(centers) - (low + high) / 2).abs() > (0.5 + _BEYOND) * (high - low)).any())


class _Attempt(NamedTuple):
    miss: float
    """The mean square of its distance from the chains' mean."""
    model: MultiscaleModel
    result: Result


@dataclass(frozen=True)
class Sizing:
    task: Task
    rows: Dataset
    """Those that the sampler sees."""

    @classmethod
    def of(cls, task: Task) -> "Sizing":
        return cls(task, task.search.data.few(_JUMP_ROWS, task.search.seed, task.bases.function.device))

    @property
    def search(self) -> Search:
        return self.task.search

    def sample(self) -> Posterior | None:
        """None, with a warning, if the sampler cannot run."""
        search, rows = self.search, self.rows
        model = self.task.build(UpTo(count_distinct(rows.X, MOST)))
        # The fit of one basis needs about as long again.
        deadline = (time.monotonic() + search.monitor.deadline) / 2
        try:
            chains = sample_gaussian(
                model, rows, Run(SHORT, search.seed, self.task.n_jobs, visits=SHORT_VISITS, deadline=deadline)
            )
        except NotCompilable as reason:
            warnings.warn(
                f"The number of basis functions is not found by jumps, since {reason}. The fit may be less "
                "accurate.",
                stacklevel=6,
            )
            return None
        if chains.interrupted:
            raise KeyboardInterrupt
        return chains.posterior.to(self.task.bases.function.device)

    def one_basis(self, jumps: Posterior, must_be_calm: bool) -> Result:
        result = self._one_basis(jumps, self.rows, must_be_calm)
        return self.search.judged(self.search.build(result.posterior.n_basis).variant(*FREE), result)

    def _one_basis(self, jumps: Posterior, rows: Dataset, must_be_calm: bool) -> Result:
        """One draw's basis, polished. Its functions do not cancel, unless that would cost much accuracy."""
        search, draws = self.search, jumps.each_draw(rows.X)
        noise, target = {NOISE_STD.name: jumps.draws[NOISE_STD.name].median()}, draws.mean(0)
        misses = (draws - target).square().mean(1)

        def attempt(limit: float) -> _Attempt:
            model, start = self._start(jumps, rows, misses, limit)
            if len(rows) < len(search.data):
                result = self._polished(model, search.data, start, rows, limit)
            else:
                # On the noisy targets it would overfit, so it is given the chains' mean, and their noise.
                polished = self._polished(model.holding(noise), replace(rows, y=target), start, rows, limit)
                result = search.fit(model, search.data, [polished.posterior.draw(0)], 0)
                result = replace(result, losses=polished.losses, converged=polished.converged)
            return _Attempt(float((result.posterior.latent(rows.X) - target).square().mean()), model, result)

        best = attempt(_CALM)
        if must_be_calm and cancelling(best.result.posterior, rows.X) > CANCELLING:
            # The weights for the noisy targets can cancel more than those that it was polished with.
            best = attempt(_CALM / 2)
        if best.miss > _NEAR * misses.mean() and not (must_be_calm or search.monitor.stopped):
            unchecked = attempt(math.inf)
            if _WORTH_CANCELLING * unchecked.miss < best.miss:
                best = unchecked
        result = search.widened(best.model, best.result)
        if len(rows) < len(search.data):
            return result

        # One basis knows nothing of the others that would do as well. Its band is made to hold 95% of theirs.
        mean, variance, _ = Predictive(replace(result.posterior, function_scale=1.0)).moments(rows.X)
        scale = float(((draws - mean).square() / (variance + 1e-300)).quantile(0.95)) / 1.96**2
        return result.with_posterior(replace(result.posterior, noise_scale=1.0, function_scale=max(1.0, scale)))

    def _start(
        self, jumps: Posterior, rows: Dataset, misses: Tensor, limit: float
    ) -> tuple[MultiscaleModel, Values]:
        """From the draw that misses the mean least, without basis functions that cancel beyond the ``limit``."""
        counts, excess = jumps.used.sum(1), (cancelling(jumps, rows.X) / limit).clamp(min=1)
        best = int(torch.where(counts > 0, misses * excess**2, math.inf).argmin())
        kept = list(range(max(1, int(counts[best]))))
        while True:
            model = self.search.build(len(kept)).variant(*FREE)
            start = continued_starts(model, rows, jumps.family.select(jumps.draw(best), kept), self.search.seed)[0]
            posterior = self.search.fit(model, rows, [start], 0).posterior
            if len(kept) == 1 or cancelling(posterior, rows.X) < limit:
                return model, start
            del kept[int((posterior.weights.abs() * posterior.groups[0][0].values(rows.X).std(-1)).argmax())]

    def _polished(
        self, model: MultiscaleModel, data: Dataset, start: Values, rows: Dataset, limit: float
    ) -> Result:
        """It ends early if basis functions come to cancel, which makes their widths meaningless."""
        search, calm = self.search, [start]

        def cancels(values: Values) -> bool:
            return bool(
                cancelling(model.posterior({name: value[None] for name, value in values.items()}), rows.X) > limit
            )

        def on_step(step: Step) -> bool:
            if step.iteration % 8 == 0:
                if cancels(step.values):
                    return True
                calm.append(step.values)
            return search.monitor(step)

        watched = replace(search, monitor=Monitor(None, on_step))
        result = watched.on_all_rows(model, data, [start], tol=0.1 if data.count <= _JUMP_ROWS else None)
        converged = result.converged or (watched.monitor.stopped and not search.monitor.stopped)
        last = search.fit(model, data, calm[-1:], 0) if cancels(result.posterior.draw(0)) else result
        return replace(last, losses=result.losses, converged=converged)
