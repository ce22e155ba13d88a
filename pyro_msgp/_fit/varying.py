"""A MAP fit of noise that depends on x: the function and the noise are fitted in turn.

Their joint mode would give no noise to any row that the function can pass through. So the noise is fitted to
residuals that allow for each row's leverage, as in restricted maximum likelihood, with its weights integrated out.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._core.cells import count_distinct
from .._core.dataset import SAMPLE, Dataset
from .._core.inputs import as_float
from .._core.parameter import Priors, Values, with_prefix, without_prefix
from .._core.units import spread
from .._density.density import LogDensity
from .._infer.bound import bind
from .._infer.map import run_quietly
from .._infer.progress import Monitor
from .._infer.starts import continued_starts, fit_pilot, fresh_starts
from .._model.auto_prior import MAX_INPUTS
from .._model.model import MultiscaleModel
from .._objectives.likelihoods import NOISE, NOISE_FLOOR, NOISE_PREFIX, NOISE_STD, LogScale, VaryingGaussian
from .._predict.posterior import Posterior
from .._predict.predictive import Predictive
from .._rkhs.basis import CENTERS
from .._rkhs.features import INTERCEPT, WEIGHTS, WHITE_WEIGHTS
from .plan import Plan
from .recipe import Fit
from .search import PLENTY, Search
from .stages import run_stage

_ROUNDS = 3
_SMOOTH, _MOST = 12, 40
"""Basis functions under the safe objective, and the limit where rows are plentiful."""
_CLEAR = 3.0
"""The nats by which varying noise must beat constant noise."""
_SETTLED = 0.1
"""The change in the log deviation, as a root mean square, that is not worth another fit of the function."""

Refit = Callable[[Dataset, Posterior], Posterior]
"""Fits the function again, to rows whose noise is all in ``known_std``. It is given the last fit."""


def with_varying_noise(plan: Plan, data: Dataset) -> tuple[Plan, Fit]:
    """The fit and its plan; or those of constant noise, if the rows do not show that it varies."""
    spec, constant = plan.spec, plan.with_noise("constant")
    first = last = run_stage(constant, data)
    negligible = {NOISE_STD.name: NOISE_FLOOR * plan.model.size}
    # A size that the fit chose is chosen again, since it depends on the noise.
    is_sized_by_jumps = plan.model.function.n_features <= MAX_INPUTS and (spec.grows or spec.asked_size is None)
    afresh = bool(spec.background) or (is_sized_by_jumps and plan.earlier is None)

    def refit(rows: Dataset, before: Posterior) -> Posterior:
        nonlocal last
        if afresh:
            last = run_stage(constant.holding(negligible), rows)
            return last.posterior
        again = constant.going_on_from(before).holding(negligible)
        search = Search(again.build, rows, before.objective, spec.max_iter, spec.seed)
        result = search.go_on(again.model.variant(before.objective, last.choice.width_std or 1.0), before.draw(0))
        last = replace(last, result=replace(result, losses=last.result.losses, converged=last.result.converged))
        return result.posterior

    posterior = VaryingNoise(data, plan.sample, plan.standard.priors, spec.seed).fit(first.posterior, refit)
    if posterior is None:
        return constant, first
    n_noise_basis, result = posterior.further_functions[NOISE].n_basis, last.result.with_posterior(posterior)
    if spec.background:
        result = replace(result, diagnosis=last.result.judged())
        return plan.with_noise("varying", n_noise_basis), replace(last, result=result)
    plan = plan.going_on_from(posterior).with_noise("varying", n_noise_basis)
    model = plan.model.variant(posterior.objective, last.choice.width_std or 1.0)
    density = LogDensity.of(bind(model, (data,), {}), model.latent_only(posterior.draw(0)))
    return plan, replace(last, result=replace(result, density=density))


@dataclass
class VaryingNoise:
    data: Dataset
    sample: Dataset
    """The rows over which the log deviation has mean zero."""
    priors: Priors
    seed: int

    @property
    def n_basis(self) -> int | None:
        """If the user has held the centers."""
        held = self.priors.get(NOISE_PREFIX + CENTERS.name)
        return None if isinstance(held, str | Distribution | None) else len(as_float(held, CENTERS.name))

    def fit(self, constant: Posterior, refit: Refit) -> Posterior | None:
        """None if the rows do not show that the noise varies."""
        data, rows = self.data, self.data.few(SAMPLE, self.seed, constant.device)
        posterior, noise = constant, None
        before = constant.draws[NOISE_STD.name].expand(len(rows))
        for done in range(_ROUNDS):
            noise = self._fit_noise(_residuals(posterior, rows, before), noise)
            if noise is None:
                return None
            after = noise.latent(rows.X).exp()
            if done + 1 == _ROUNDS or (done and (after / before).log().square().mean().sqrt() < _SETTLED):
                break
            std = noise.in_chunks(noise.latent, data.X).exp().to(data.y.device)
            known = std if data.known_std is None else std.hypot(data.known_std.double())
            posterior, before = refit(replace(data, known_std=known), posterior), after
        assert noise is not None
        # The mean of exp(2g), over what is not known of g.
        widening = math.exp(
            2 * float(noise.in_chunks(lambda X: next(Predictive(noise).components(X)).variance, rows.X).mean())
        )
        return replace(
            posterior,
            draws=posterior.draws | self._draws(noise),
            noise_scale=widening,
            likelihood=VaryingGaussian(),
            further={NOISE: noise.family},
        )

    def _fit_noise(self, rows: Dataset, earlier: Posterior | None) -> Posterior | None:
        if earlier is not None:
            model = self._model(rows, earlier.n_basis, earlier.objective)
            return self._run(model, rows, [model.latent_only(earlier.draw(0))])[0]

        model = self._model(rows, self.n_basis or _SMOOTH, "tight")
        best, score = self._run(
            model, rows, fresh_starts(model, rows, fit_pilot(model, rows, self.seed), self.seed)
        )
        assert rows.weight is not None
        level = (rows.weight @ rows.y.square() / rows.mass).sqrt()
        # With the same price for its level as the varying noise pays.
        constant = -rows.mass * (0.5 + float(level.log()) + 0.5 * math.log(2 * math.pi)) - 0.5 * math.log(
            200 * rows.mass
        )
        if score < constant + _CLEAR:
            return None

        each = 2 * rows.X.shape[1] + 1
        count = self.n_basis or min(_MOST, len(rows) // (PLENTY * each))
        if count >= best.n_basis and len(rows) >= PLENTY * each * count and rows.X.shape[1] > 1:
            model = self._model(rows, count, "evidence")
            if starts := continued_starts(model, rows, best.draw(0), self.seed):
                bold, bold_score = self._run(model, rows, starts)
                return bold if bold_score > score + each * count else best
        return best

    def _model(self, rows: Dataset, n_basis: int, objective: str) -> MultiscaleModel:
        priors = {CENTERS.name: "exchangeable", **without_prefix(self.priors, NOISE_PREFIX)}
        return MultiscaleModel(
            self.sample.X,
            count_distinct(rows.X, n_basis),
            likelihood=LogScale(float(rows.y.square().mean().sqrt())),
            priors=priors,
            collapsed=True,
            objective=objective,
        )

    def _run(self, model: MultiscaleModel, rows: Dataset, starts: list[Values]) -> tuple[Posterior, float]:
        result = run_quietly(model, starts, 200, Monitor(), self.seed, 0.3 + 3e-4 * len(rows), replace(rows))
        return result.posterior, result.log_objective

    def _draws(self, noise: Posterior) -> Values:
        """As the model of both functions has them."""
        level = noise.in_chunks(noise.latent, self.sample.X).mean()[None]
        draws = noise.draws | {INTERCEPT.name: noise.intercept - level}
        draws[WHITE_WEIGHTS.name] = noise.draws[WEIGHTS.name] @ noise.groups[0][0].precision_tril[0]
        return with_prefix(draws, NOISE_PREFIX) | {NOISE_STD.name: level.exp()}


@torch.no_grad()
def _residuals(posterior: Posterior, rows: Dataset, noise_std: Tensor) -> Dataset:
    """Scaled and weighted so that their likelihood has the slope of that of each row given all the others."""
    plain = replace(posterior, objective="evidence", function_scale=1.0)
    mean, variance = plain.in_chunks(lambda X: torch.stack(Predictive(plain).moments(X)[:2]), rows.X)
    total, counts = noise_std.square() + (0 if rows.known_std is None else rows.known_std.square()), rows.weight
    counts = torch.ones_like(total) if counts is None else counts
    leverage = counts * variance / total
    if posterior.laplace is None:
        # The basis's share is then known only through the factors on the error bars.
        leverage *= max(1, min(posterior.function_scale / posterior.noise_scale, 0.5 / float(leverage.mean())))
    free, share = (1 - leverage).clamp(min=0.1), noise_std.square() / total
    sizes = ((rows.y - mean).abs() * (share / free).sqrt()).clamp(min=NOISE_FLOOR * float(spread(rows.y)))
    return replace(rows, y=sizes, known_std=None, weight=counts * free * share, groups=None)
