"""Bases over the background: added one at a time where they pay, and then refined together."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from .._core.parameter import Values
from .._density.density import differentiate
from .._families.gaussian import GaussianBasis
from .._infer.optimize import descend
from .._predict.background import Background
from .._rkhs.basis import CENTERS, SIGMA
from .._rkhs.kernel import LENGTHSCALE, VARIANCE
from .background import BackgroundFit
from .task import Task, Trial

_ROWS = 20_000
_PLACES, _WIDTHS = 60, 7
"""Of the bases that are tried: at as many of the worst and of random places."""

_ROUNDS, _AT_A_TIME = 4, 8
_SUPPORT = 4.0
"""The rows that a basis function must cover. One that rests on fewer can rise far above them in between."""


def bases_over_background(task: Task, best: Trial | None) -> list[Trial]:
    assert best is not None
    assert isinstance(best.state, BackgroundFit)
    fit, errors, X = best.state, best.errors.nan_to_num(0) / best.variance.sqrt(), task.places.X
    centers = sigma = X[:0]
    for _ in range(_ROUNDS if task.n_basis is None else 1):
        whole = fit.background
        few = whole if len(X) <= _ROWS else whole.subset(torch.arange(_ROWS, device=X.device), whole.n_neighbors)
        more = _greedy(task, fit, few, errors, _values(centers, sigma, few.X))
        if not len(more[0]) or (task.search.monitor.stopped and task.n_basis is None):
            break
        basis = _polished(task, fit, few, torch.cat([centers, more[0]]), torch.cat([sigma, more[1]]))
        centers, sigma, fit = basis[CENTERS.name], basis[SIGMA.name], replace(fit, basis=basis)
        bases = fit.posterior.without_background
        fit = replace(fit, explained=bases.in_chunks(bases.latent, task.places.data.X)).fitted()
        trial = fit.trial("bases and background")
        errors = trial.errors / trial.variance.sqrt() * best.errors.isfinite()
    if not len(centers):
        return []
    # The places that have no say for the best so far, such as its outliers, have none here.
    return [replace(trial, errors=trial.errors.masked_fill(best.errors.isnan(), math.nan))]


def _values(centers: Tensor, sigma: Tensor, X: Tensor) -> Tensor:
    return GaussianBasis(centers, sigma, "height")(X).mT


def _greedy(
    task: Task, fit: BackgroundFit, rows: Background, errors: Tensor, present: Tensor
) -> tuple[Tensor, Tensor]:
    """Centers and widths that each raise the evidence by more than their numbers cost, by Schwarz's count."""
    (n, d), spread, count = rows.X.shape, task.model.function.spread, task.n_basis or _AT_A_TIME
    worst = errors.abs().topk(min(_PLACES, len(errors))).indices
    places = rows.X[torch.cat([worst, torch.arange(min(n, max(_PLACES, count)), device=worst.device)]).unique()]
    narrowest = min(2 * (_SUPPORT / n) ** (1 / d) * math.sqrt(d), 0.5)
    widths = torch.logspace(math.log10(narrowest / 2), math.log10(math.sqrt(d)), _WIDTHS, device="cpu").to(spread)
    centers, sigma = (
        places.repeat(_WIDTHS, 1),
        (widths[:, None] * spread).square().repeat_interleave(len(places), 0),
    )
    values, trend = _values(centers, sigma, rows.X), fit.family.feature_map(fit.draw({})).values(rows.X)
    kept = (values.sum(1) >= _SUPPORT) | (task.n_basis is not None)
    centers, sigma, pool = centers[kept], sigma[kept], rows.whiten(values[kept])
    fixed = rows.whiten(torch.cat([torch.ones_like(values[:1]), trend, present]))
    directions, left = torch.linalg.qr(fixed.mT).Q.mT, rows.whiten(rows.residuals[None])[0]
    height, chosen = task.model.size.square(), list[int]()
    while len(chosen) < min(count, len(pool)):
        pool, left = pool - (pool @ directions.mT) @ directions, left - (directions @ left) @ directions
        information = pool.square().sum(1)
        gains = 0.5 * ((pool @ left).square() / (information + 1 / height) - (height * information).log1p())
        gains[chosen] = -math.inf
        if task.n_basis is None and gains.max() < (d + 1) / 2 * math.log(n):
            break
        chosen.append(int(gains.argmax()))
        directions = pool[chosen[-1:]] / (information[chosen[-1]].sqrt() + 1e-300)
    return centers[chosen], sigma[chosen]


def _polished(task: Task, fit: BackgroundFit, rows: Background, centers: Tensor, sigma: Tensor) -> Values:
    """At the mode of the evidence, under the paper's prior. No width falls below half the narrowest given."""
    family, search, least, (m, d) = task.model.function.family, task.search, sigma.amin(0), centers.shape
    level, std = task.model.intercept.prior
    constant = rows.whiten(torch.ones_like(rows.residuals)[None]) * (0 if std is None else std)
    white = rows.whiten(rows.residuals[None] - level)[0]

    def basis(z: Tensor) -> Values:
        moves, stretches = z[:-1].view(2, m, d)
        return {
            CENTERS.name: centers + sigma.sqrt() * moves,
            SIGMA.name: least / 2 + (sigma - least / 2) * stretches.exp(),
            LENGTHSCALE.name: least.sqrt(),
            VARIANCE.name: task.model.size.square() * z[-1].exp(),
        }

    def log_posterior(z: Tensor) -> Tensor:
        features = torch.cat([rows.whiten(family.feature_map(fit.draw(basis(z))).features(rows.X)), constant])
        factor = torch.linalg.cholesky(features @ features.mT + torch.diag(z.new_ones(len(features))))
        half = torch.linalg.solve_triangular(factor, (features @ white)[:, None], upper=False)
        return 0.5 * half.square().sum() - factor.diagonal().log().sum() - 0.5 * (z / 1.5).square().sum()

    def report(loss: float, z: Tensor) -> bool:
        return search.monitor.step(loss, lambda: replace(fit, basis=basis(z)).posterior.draw(0))

    start = centers.new_zeros(2 * m * d + 1)
    return basis(
        descend(lambda z: differentiate(log_posterior, z), [start], min(60, search.max_iter), 0.5, report).point
    )
