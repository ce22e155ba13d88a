"""Bases over the background: added one at a time where they pay, and then fitted together with it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.cells import median
from .._core.parameter import Values
from .._families.gaussian import GaussianBasis
from .._infer.starts import fit_pilot, fresh_starts
from .._model.auto_prior import MAX_INPUTS
from .._rkhs.basis import CENTERS, SIGMA
from .._rkhs.kernel import LENGTHSCALE
from .background import BackgroundFit
from .jumps import FREE
from .task import Task, Trial
from .validation import trial_of

_PLACES, _WIDTHS = 60, 7
"""Of the bases that are tried: at as many of the worst and of random places."""
_VALUES = 2**24
"""Of all that are tried, at all places."""

_ROUNDS, _AT_A_TIME, _STEPS = 4, 8, 60
_SUPPORT = 4.0
"""The rows that a basis function must cover. One that rests on fewer can rise far above them in between."""

_RUNS, _CLEAR, _FLAT = (5, 11), 4.0, 30.0
"""An event along one input: the places that it may span, the deviations by which their median must stray, and
its width along the other inputs, in their spreads."""


class _Bases(NamedTuple):
    centers: Tensor
    sigma: Tensor

    def joined(self, other: "_Bases") -> "_Bases":
        return _Bases(*map(torch.cat, zip(self, other, strict=True)))

    def values(self, X: Tensor) -> Tensor:
        return GaussianBasis(self.centers, self.sigma, "height")(X).mT


def bases_over_background(task: Task, best: Trial) -> list[Trial]:
    fit = best.fit
    bases = _Bases(fit.places.X[:0], fit.places.X[:0])
    for _ in range(_ROUNDS if task.n_basis is None else 1):
        more = _greedy(task, fit)
        if not len(more.centers) or (task.search.monitor.stopped and task.n_basis is None):
            break
        fit = _with(task, fit, bases.joined(more)).fitted(max_iter=_STEPS)
        bases = _Bases(fit.posterior.centers[0], fit.posterior.sigma[0])
    if fit is best.fit:
        return []
    return [
        trial_of(
            fit.restated(converged=best.fit.converged), "bases and background", -math.inf if task.n_basis else 0.0
        )
    ]


def own_bases_over_background(task: Task, best: Trial) -> list[Trial]:
    """Those of the user's kernel, basis or centers. They start where they would without a background."""
    alone, data, seed = task.bases, task.data, task.search.seed
    start = fresh_starts(alone, data, fit_pilot(alone, data, seed), seed)[0]
    start = {name: value for name, value in start.items() if name in alone.function.sites}
    model = task.over_background(task.n_basis)
    return [trial_of(best.fit.with_bases(model, start).fitted(), "bases and background", -math.inf)]


def _with(task: Task, fit: BackgroundFit, bases: _Bases) -> BackgroundFit:
    """No width can fall below half the narrowest, and each center stays within a few widths."""
    lengthscale = bases.sigma.amin(0).sqrt()
    priors = task.other_priors | {LENGTHSCALE.name: lengthscale}
    model = task.over_background(len(bases.centers), centers=bases.centers, priors=priors).variant(*FREE)
    model = model.with_centers_near(bases.sigma.sqrt())
    family = model.function.parts[0].family
    values: Values = {CENTERS.name: bases.centers, SIGMA.name: bases.sigma}
    return fit.with_bases(model, family.as_latent(values, family.kernel_at({LENGTHSCALE.name: lengthscale})))


def _greedy(task: Task, fit: BackgroundFit) -> _Bases:
    """Those that each raise the evidence by more than their numbers cost, by Schwarz's count."""
    background, posterior, count = fit.background, fit.posterior, task.n_basis or _AT_A_TIME
    X, whiten = background.X, background.factor.whiten
    z = torch.atleast_2d(background.coefficients) / background.factor.inverse_diagonal.sqrt()
    tried, n_numbers = _events(X, z[0], fit.model.function.spread), 1
    if X.shape[1] <= MAX_INPUTS or task.n_basis:
        tried, n_numbers = tried.joined(_bumps(task, X, z.norm(dim=0))), X.shape[1]
    if not len(tried.centers):
        return tried
    pool, left = whiten(tried.values(X)), whiten(torch.atleast_2d(background.residuals))
    present = torch.cat([torch.ones_like(X[:, 0])[None], posterior.groups[0][0].values(X)[0]])
    directions, height, chosen = torch.linalg.qr(whiten(present).mT).Q.mT, fit.model.size.square(), list[int]()
    while len(chosen) < min(count, len(pool)):
        pool, left = (each - (each @ directions.mT) @ directions for each in (pool, left))
        information = pool.square().sum(1)
        gains = (left @ pool.mT).square() / (information + 1 / height) - (height * information).log1p()
        gains = 0.5 * gains.sum(0)
        gains[chosen] = -math.inf
        if task.n_basis is None and gains.max() < (n_numbers + 1) / 2 * math.log(len(X)):
            break
        chosen.append(int(gains.argmax()))
        directions = pool[chosen[-1:]] / (information[chosen[-1]].sqrt() + 1e-300)
    return _Bases(tried.centers[chosen], tried.sigma[chosen])


def _bumps(task: Task, X: Tensor, errors: Tensor) -> _Bases:
    (n, d), spread = X.shape, task.model.function.spread
    count = max(1, min(_PLACES, n, _VALUES // (2 * _WIDTHS * n)))
    first = torch.arange(min(n, max(count, task.n_basis or 0)), device=X.device)
    places = X[torch.cat([errors.topk(count).indices, first]).unique()]
    narrowest = min(2 * (_SUPPORT / n) ** (1 / d) * math.sqrt(d), 0.5)
    widths = torch.logspace(math.log10(narrowest / 2), math.log10(math.sqrt(d)), _WIDTHS, device="cpu").to(spread)
    sigma = (widths[:, None] * spread).square().repeat_interleave(len(places), 0)
    bumps = _Bases(places.repeat(_WIDTHS, 1), sigma)
    kept = (bumps.values(X).sum(1) >= _SUPPORT) | (task.n_basis is not None)
    return _Bases(bumps.centers[kept], bumps.sigma[kept])


def _events(X: Tensor, z: Tensor, spread: Tensor) -> _Bases:
    """Narrow along one input and flat along the others, where the standardized errors ``z`` of a run stray."""
    events = _Bases(X[:0], X[:0])
    for j, length in (
        (j, length) for j in range(X.shape[1]) for length in _RUNS if X.shape[1] > 1 and length < len(X)
    ):
        column, order = X[:, j].sort(stable=True)
        size, first = median(z[order].unfold(0, length, 1).mT).abs().max(0)
        run = column[int(first) : int(first) + length]
        if size > _CLEAR and run.std() > 0:
            center, sigma = X.mean(0), (_FLAT * spread).square()
            center[j], sigma[j] = run.mean(), run.var()
            events = events.joined(_Bases(center[None], sigma[None]))
    return events
