"""A MAP fit that is given no number of basis functions.

With few inputs, a short run of the jump sampler finds how many there should be, and how wide. Its rival, and the
choice for a small table of more inputs, is a basis that is just large enough to stand for the exact GP.
"""

import contextlib
import math
import warnings
from dataclasses import dataclass, replace

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from .._core.cells import count_distinct
from .._core.dataset import Dataset
from .._core.parameter import Values
from .._infer.exact import ExactGP
from .._infer.findings import CANCELLING, cancelling
from .._infer.jump.chains import Run
from .._infer.jump.driver import SHORT, SHORT_VISITS, sample_gaussian
from .._infer.progress import Monitor, Step
from .._infer.result import Result
from .._infer.starts import continued_starts, fit_pilot
from .._model.auto_prior import MAX_INPUTS, MOST, UpTo
from .._model.model import MultiscaleModel
from .._native.language import NotCompilable
from .._objectives.likelihoods import NOISE_STD
from .._predict.posterior import Posterior
from .._rkhs.basis import CENTERS
from .config import ModelConfig
from .search import Candidate, Search

EXACT_ROWS = 2000
"""The most to which an exact GP is fitted."""
_JUMP_ROWS = 4000
FEWEST_SIZED = 20
_FREE = Candidate("evidence", 3.0)
_CALM = 0.8 * CANCELLING
_LEFT = 0.001
"""The share of the noise variance that a basis may leave unexplained of the GP's, at any training row."""


@dataclass(frozen=True)
class Sizing:
    search: Search
    model: MultiscaleModel
    """Of any size."""
    config: ModelConfig
    n_jobs: int | None

    def run(self, sparse: bool) -> tuple[Candidate, Result] | None:
        """None where it does not apply. If the basis is to be ``sparse``, the exact GP is no rival."""
        search, function = self.search, self.model.function
        if not self._applies():
            return None
        rule, few_rows = function.family.rule, len(search.data) <= EXACT_ROWS
        may_be_exact = few_rows and not sparse and search.objective == "auto" and rule.holds_kernel
        if function.n_features > MAX_INPUTS:
            exact = self._exact_gp() if may_be_exact and rule.aligned is rule else None
            return None if exact is None else self._like_exact_gp(exact)
        if search.objective not in ("auto", "evidence"):
            return None

        rows = search.data.few(_JUMP_ROWS, search.seed, function.device)
        # The sampler has a prior of its own for the centers.
        config = replace(
            self.config, priors={k: v for k, v in self.config.priors.items() if k != CENTERS.name}, collapsed=None
        )
        model = config.build(search.data.stand_in(1, torch.device("cpu")), UpTo(count_distinct(rows.X, MOST)))
        try:
            found = sample_gaussian(model, rows, Run(SHORT, search.seed, self.n_jobs, visits=SHORT_VISITS))
        except NotCompilable as reason:
            warnings.warn(
                f"The number of basis functions is not found by jumps, since {reason}. The fit may be less "
                "accurate.",
                stacklevel=6,
            )
            exact = self._exact_gp() if may_be_exact else None
            return None if exact is None else self._like_exact_gp(exact)
        if found.interrupted:
            raise KeyboardInterrupt
        jumps = found.posterior.to(function.device)

        scores, size = _left_out(jumps, rows)
        search.note(_FREE, jumps.labelled().n_basis, float(scores.mean()))
        if may_be_exact and (rival := self._exact_gp()):
            rival_scores, rival_size = rival.left_out
            gains = scores - rival_scores
            # In a close race, a fit that needs far fewer parameters is the better bet.
            margin = (-1 if size < 0.7 * rival_size else 1) * gains.std() * math.sqrt(len(gains))
            # The jumps' score is far too kind where they all but interpolate.
            if gains.sum() < margin or size > len(rows) / 2:
                return self._like_exact_gp(rival)
            search.note(Candidate("tight"), len(rows), float(rival_scores.mean()))
        return _FREE, self._one_basis(jumps, rows, sparse)

    def _applies(self) -> bool:
        model, function, data = self.model, self.model.function, self.search.data
        # A prior of the user's for the basis may have been made for some number of functions.
        own_priors = any("basis" in p.axes for name, p in model.parameters.items() if name in function.priors)
        return (
            model.is_gaussian
            and not (
                own_priors
                or not model.has_normal_intercept
                or self.search.grouped
                or function.family.rule.is_numerical
            )
            and function.may_place_centers
            and function.widths.is_default
            and function.family.decays
            and len(data) == data.count
            and data.n_groups >= FEWEST_SIZED
        )

    def _one_basis(self, jumps: Posterior, rows: Dataset, must_be_calm: bool) -> Result:
        """One draw's basis, polished. Its functions do not cancel, unless that would cost much accuracy."""
        search, draws = self.search, jumps.each_draw(rows.X)
        noise, target = {NOISE_STD.name: jumps.draws[NOISE_STD.name].median()}, draws.mean(0)
        misses = (draws - target).square().mean(1)

        def attempt(limit: float) -> tuple[float, MultiscaleModel, Result]:
            model, start = self._start(jumps, rows, misses, limit)
            if len(rows) < len(search.data):
                result = self._polished(model, search.data, start, rows, limit)
            else:
                # On the noisy targets it would overfit, so it is given the chains' mean, and their noise.
                polished = self._polished(model.holding(noise), replace(rows, y=target), start, rows, limit)
                result = search.fit(model, search.data, [polished.posterior.draw(0)], 0)
                result = replace(result, losses=polished.losses, converged=polished.converged)
            return float((result.posterior.latent(rows.X) - target).square().mean()), model, result

        found = attempt(_CALM)
        if must_be_calm and cancelling(found[2].posterior, rows.X) > CANCELLING:
            # The weights for the noisy targets can cancel more than those that it was polished with.
            found = attempt(_CALM / 2)
        if found[0] > 0.6 * misses.mean() and not (must_be_calm or search.monitor.stopped):
            found = min(found, attempt(math.inf), key=lambda each: each[0] * (1 if each is found else 1.3))
        result = search.widened(*found[1:])
        if len(rows) < len(search.data):
            return result

        # One basis knows nothing of the others that would do as well. Its band is made to hold 95% of theirs.
        mean, variance, _ = replace(result.posterior, function_scale=1.0).moments(rows.X)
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
            model = self.search.build(len(kept)).variant(*_FREE)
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

    def _exact_gp(self) -> ExactGP | None:
        """None if the noise is held too low for it."""
        search, rows = self.search, self.search.data.to(self.model.function.device)

        def on_step(step: Step) -> bool:
            return search.monitor.step(
                step.loss, lambda: self._tied(ExactGP(self.model, rows, step.values)).posterior.draw(0)
            )

        pilot = fit_pilot(self.model, rows, search.seed)
        with contextlib.suppress(torch.linalg.LinAlgError):
            return ExactGP(self.model, rows, pilot).refined(search.max_iter, Monitor(None, on_step))
        return None

    def _like_exact_gp(self, exact: ExactGP) -> tuple[Candidate, Result]:
        result = self._tied(exact)
        self.search.note(Candidate("tight"), result.posterior.n_basis, float(exact.left_out[0].mean()))
        return Candidate("tight"), replace(result, losses=np.array(exact.losses), converged=exact.converged)

    def _tied(self, exact: ExactGP) -> Result:
        centers = exact.data.X[exact.pivots(_LEFT, self.model.function.max_basis)]
        model = self.search.build(len(centers)).variant(*Candidate("tight"))
        return self.search.fit(model, self.search.data, [exact.values | {CENTERS.name: centers}], 0)


def _left_out(posterior: Posterior, rows: Dataset) -> tuple[Tensor, float]:
    """As ``ExactGP.left_out``, by Watanabe's approximation (WAIC)."""
    std, weight = posterior.draws[NOISE_STD.name][:, None], 1 if rows.weight is None else rows.weight
    observed = dist.Normal(
        posterior.each_draw(rows.X), std if rows.known_std is None else std.hypot(rows.known_std)
    )
    terms = observed.log_prob(rows.y)
    size = (weight * observed.mean.var(0) / observed.variance.mean(0)).sum()
    return terms.logsumexp(0) - math.log(len(terms)) - weight * terms.var(0), float(size)
