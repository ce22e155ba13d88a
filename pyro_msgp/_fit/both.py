"""Bases over the background: added one at a time where they pay, and then fitted together with it."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.parameter import Values
from .._families.gaussian import GaussianBasis
from .._infer.starts import fit_pilot, fresh_starts
from .._rkhs.basis import CENTERS, SIGMA
from .._rkhs.kernel import LENGTHSCALE
from .background import BackgroundFit
from .jumps import FREE
from .task import Task
from .validation import Trial, trial_of

_PLACES, _WIDTHS = 60, 7
"""Of the bases that are tried: at as many of the worst and of random places."""
_VALUES = 2**24
"""Of all that are tried, at all places."""

_ROUNDS, _AT_A_TIME, _STEPS = 4, 8, 60
_WORTHWHILE = 1e-3
"""Nats for each place. Less lowers the error by under a thousandth."""
_SUPPORT = 4.0
"""The rows that a basis function must cover. One that rests on fewer can rise far above them in between."""


class Bases(NamedTuple):
    centers: Tensor
    sigma: Tensor

    def joined(self, other: "Bases") -> "Bases":
        return Bases(*map(torch.cat, zip(self, other, strict=True)))

    def values(self, X: Tensor) -> Tensor:
        return GaussianBasis(self.centers, self.sigma, "height")(X).mT


def bases_over_background(task: Task, best: Trial) -> list[Trial]:
    fit = best.fit
    for _ in range(_ROUNDS if task.n_basis is None else 1):
        more = _greedy(task, fit)
        if not len(more.centers) or (task.search.monitor.stopped and task.n_basis is None):
            break
        bases = Bases(fit.posterior.centers[0], fit.posterior.sigma[0]).joined(more)
        fit = with_bases(fit, bases, {}).fitted(_STEPS)
    if fit is best.fit:
        return []
    return [
        trial_of(
            replace(fit, converged=best.fit.converged), "bases and background", -math.inf if task.n_basis else 0.0
        )
    ]


def own_bases_over_background(task: Task, best: Trial) -> list[Trial]:
    """Those of the user's kernel, basis or centers. They start where they would without a background."""
    alone, data, seed = task.bases, task.data, task.search.seed
    start = fresh_starts(alone, data, fit_pilot(alone, data, seed), seed)[0]
    start = {name: value for name, value in start.items() if name in alone.function.sites}
    model = task.over_background(task.n_basis)
    return [trial_of(best.fit.with_bases(model, start).fitted(), "bases and background", -math.inf)]


def with_bases(fit: BackgroundFit, bases: Bases, start: Values) -> BackgroundFit:
    """No width can fall below half the narrowest, and each center stays within a few widths."""
    task, lengthscale = fit.task, bases.sigma.amin(0).sqrt()
    priors = task.other_priors | {LENGTHSCALE.name: lengthscale}
    model = task.over_background(len(bases.centers), centers=bases.centers, priors=priors).variant(*FREE)
    model = model.with_centers_near(bases.sigma.sqrt())
    family = model.function.parts[0].family
    values: Values = {CENTERS.name: bases.centers, SIGMA.name: bases.sigma}
    return fit.with_bases(
        model, family.as_latent(values, family.kernel_at({LENGTHSCALE.name: lengthscale})) | start
    )


def _greedy(task: Task, fit: BackgroundFit) -> Bases:
    """Those that each raise the evidence by more than their numbers cost, by Schwarz's count."""
    background, posterior, count = fit.background, fit.posterior, task.n_basis or _AT_A_TIME
    X, whiten = background.X, background.factor.whiten
    z = torch.atleast_2d(background.coefficients) / background.factor.inverse_diagonal.sqrt()
    tried = _bumps(task, X, z.norm(dim=0), torch.atleast_2d(background.coefficients))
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
        if task.n_basis is None and gains.max() < max(
            (X.shape[1] + 1) / 2 * math.log(len(X)), _WORTHWHILE * len(X)
        ):
            break
        chosen.append(int(gains.argmax()))
        directions = pool[chosen[-1:]] / (information[chosen[-1]].sqrt() + 1e-300)
    return Bases(tried.centers[chosen], tried.sigma[chosen])


def _bumps(task: Task, X: Tensor, errors: Tensor, coefficients: Tensor) -> Bases:
    (n, d), spread = X.shape, task.model.function.spread
    count = max(1, min(_PLACES, n, _VALUES // (2 * _WIDTHS * n)))
    first = torch.arange(min(n, max(count, task.n_basis or 0)), device=X.device)
    places = X[torch.cat([errors.topk(count).indices, first]).unique()]
    narrowest = min(2 * (_SUPPORT / n) ** (1 / d) * math.sqrt(d), 0.5)
    widths = torch.logspace(math.log10(narrowest / 2), math.log10(math.sqrt(d)), _WIDTHS, device="cpu").to(spread)
    sigma = (widths[:, None] * spread).square().repeat_interleave(len(places), 0)
    bumps, screened = Bases(places.repeat(_WIDTHS, 1), sigma), X[: max(1, _VALUES // (_WIDTHS * n))]
    # A broad feature has no large error at any one place, and random places may all miss its middle.
    for width in widths:
        alike = Bases(screened, (width * spread).square().expand_as(screened))
        best = (alike.values(X) @ coefficients.mT).norm(dim=1).topk(min(count // 10, len(screened))).indices
        bumps = bumps.joined(Bases(alike.centers[best], alike.sigma[best]))
    kept = (bumps.values(X).sum(1) >= _SUPPORT) | (task.n_basis is not None)
    return Bases(bumps.centers[kept], bumps.sigma[kept])
