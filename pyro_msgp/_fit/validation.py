"""A candidate's trial, and its end: scores and error bars from leaving out what a new row would lack."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from .._families.background import BackgroundKernel
from .._objectives.likelihoods import NOISE_STD, Component
from .._predict.posterior import Posterior
from .._report.findings import Remedies, in_misfit
from .._report.result import Result
from .._runtime.diagnosis import judge_optimizer
from .background import BackgroundFit
from .calibration import with_shares
from .task import LeftOut

_FOLDS = 5
_PRIOR_ROWS = 10
"""Few left-out errors say little of the error bars, so the model's own variance counts as so many more."""
_ROWS_EACH, _MOST_REFITTED = 3, 400
"""With fewer places for each number of the kernel, and so few in all, each fold fits the kernel again. On 40 rows
of 50 columns of noise, the kernel that had seen a row gave it half the error of a new one."""
_MOST_RIVALS, _RIVALED = 20, 1500
"""Up to so many numbers of the kernel and so many places, the band has the kernel's own uncertainty. Each number
costs a factorization."""
_FUTURE = 0.15
_CHECKED = 4000


class Finished(NamedTuple):
    result: Result
    left_out: LeftOut
    how: str
    """What was left out; see ``Choice.held_out``."""


@dataclass(frozen=True)
class Trial:
    """A candidate that has run as far as it takes to judge it."""

    name: str
    left_out: LeftOut
    n_basis: int
    finish: Callable[[], Finished]
    fit: BackgroundFit
    """That of the background, from which other candidates go on."""
    handicap: float = 0.0
    """The standard errors by which it must win. If it is negative, it may lose by so many."""
    unsupported: Tensor | None = None
    """The rows on which alone some part of it rests. Nothing tells whether those are features or outliers."""
    rotates: bool = False
    """Whether it has rotated bases. Those are judged on places that were held out of their fit."""
    events: Tensor | None = None
    """The rows that have a basis function of their own."""


def trial_of(fit: BackgroundFit, name: str, handicap: float = 0.0) -> Trial:
    return Trial(name, fit.left_out(), fit.n_basis, lambda: finished(fit), fit, handicap)


def finished(fit: BackgroundFit) -> Finished:
    places, at_places, how = fit.places, fit.cavity, "each"
    n_numbers = sum(site.start.numel() for site in fit.prior.sites.values() if site.is_latent)
    has_time = not fit.task.search.monitor.stopped
    if places.groups is not None and len(labels := places.groups.unique(return_inverse=True)[1]) and labels.any():
        order = np.random.default_rng(0).permutation(int(labels.max()) + 1)
        at_places, how = fit.by_folds(order[labels.cpu().numpy()] % _FOLDS, refit=False), "groups"
    elif _is_overfitted(fit, n_numbers) and has_time:
        at_places, how = fit.by_folds(np.arange(len(places)) % _FOLDS, refit=True), "folds"
    posterior = fit.posterior
    if fit.model.is_gaussian and n_numbers <= _MOST_RIVALS and len(places) <= _RIVALED and has_time:
        posterior = replace(posterior, background=fit.background.leaving(rivals=fit.rivals()))
    result = calibrated(fit, posterior, at_places, 0 if how == "folds" else n_numbers)
    kernel = fit.prior.kernel
    is_series = isinstance(kernel, BackgroundKernel) and kernel.numeric_columns == [kernel.time_column]
    if is_series and how == "each" and len(places) >= 2 / _FUTURE and has_time:
        times = places.X[:, cast(BackgroundKernel, kernel).time_column].cpu().numpy()
        is_late = times > np.quantile(times, 1 - _FUTURE)
        if is_late.any():
            at_places, how = fit.by_folds(is_late - 1, refit=False), "future"
    return Finished(result, fit.left_out(at_places), how)


def _is_overfitted(fit: BackgroundFit, n_numbers: int) -> bool:
    count = len(fit.places)
    is_default = fit.task.kernel is None and fit.model.is_gaussian and not fit.n_basis
    return is_default and 2 * _FOLDS <= count < min(_ROWS_EACH * n_numbers, _MOST_REFITTED)


def calibrated(fit: BackgroundFit, posterior: Posterior, at_places: Component, n_numbers: int) -> Result:
    """With error bars that suit the left-out errors. The kernel's ``n_numbers`` have seen those places."""
    findings = []
    if fit.model.is_gaussian:
        places, noise = fit.places, posterior.draws[NOISE_STD.name][0].square()
        pooled = places.pooled(places.data.y, noise)
        z = (pooled.values - at_places.mean) / (at_places.variance + pooled.variance).sqrt()
        is_usual = torch.ones_like(places.data.y, dtype=torch.bool)
        for rows in (fit.apart, fit.events):
            is_usual = is_usual if rows is None else is_usual & ~rows
        known = z.isfinite() & (places.total((~is_usual).to(z)) == 0)
        count = int(known.sum())
        scale = (float(z[known].square().sum()) + _PRIOR_ROWS) / (count + _PRIOR_ROWS)
        used = min(n_numbers / 2, count / 4) * min(1, count / len(places))
        scale *= (count + used + 1) / (count - used + 1)
        background = posterior.background
        assert background is not None
        # As in a linear regression, each number of a basis function adds as much variance as its weight does.
        widening = 1.0 + 2 * places.X.shape[1] * bool(fit.n_basis or posterior.family is not fit.posterior.family)
        posterior = replace(
            fit.with_outliers(posterior),
            function_scale=scale,
            noise_scale=scale * float(1 + background.shared / noise),
            background=background.leaving(weight_scale=widening),
        )
        findings = _in_left_out(fit, at_places if places.groups is None else fit.cavity, known)
    elif fit.likelihood.has_classes and fit.model.intercept.site.is_latent:
        posterior = _with_observed_shares(fit, posterior)
    return Result.of(
        posterior,
        diagnosis=judge_optimizer("map", fit.converged).with_findings(findings + on_outliers(fit)),
        losses=np.array(fit.losses[1:]),
        converged=fit.converged,
        log_objective=fit.conditioned[1],
    )


def _with_observed_shares(fit: BackgroundFit, posterior: Posterior) -> Posterior:
    """MacKay's approximation is too high in the tails. It gave a class of 1 to 3% up to 1.7 times its share."""
    y, (mean, variance, _) = fit.data.y, fit.cavity
    weight = torch.ones_like(y) if fit.data.weight is None else fit.data.weight
    is_member = y if mean.ndim == 1 else (y == torch.arange(len(mean), device=y.device)[:, None]).to(y)
    left_out = Component(mean[None], variance.expand_as(mean)[None], {})
    return with_shares(posterior, left_out, fit.places.total(weight), is_member @ weight / weight.sum())


def _in_left_out(fit: BackgroundFit, at_places: Component, known: Tensor) -> list[str]:
    places, chosen = fit.places, known.nonzero()[:_CHECKED, 0]
    pooled = places.pooled(places.data.y, at_places.values[NOISE_STD.name].square())
    z = (pooled.values - at_places.mean) / (at_places.variance + pooled.variance).sqrt()
    rows = replace(places.data, X=places.X[chosen], y=z[chosen], known_std=None, weight=None, groups=None)
    remedies = Remedies.open_to(fit.model, may_add_bases=False)
    return in_misfit(rows, fit.model.function.spread.cpu().numpy(), True, remedies)


def on_outliers(fit: BackgroundFit) -> list[str]:
    treatments = [
        (fit.apart, "They count as a heavy tail of the noise, which the curve does not follow."),
        (fit.events, "They lie together, so each has a narrow basis function. The event's shape is a guess."),
    ]
    return [
        f"{int(rows.sum())} row(s) lie far from what the others suggest: "
        f"{fit.data.numbers(rows.nonzero()[:20, 0].tolist())}. {treatment} Check them. If they are features, "
        "use background=None."
        for rows, treatment in treatments
        if rows is not None
    ]
