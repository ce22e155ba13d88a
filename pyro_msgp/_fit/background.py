"""The MAP fit of a model with a background, and what it predicts of rows that it has not seen."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.dataset import Dataset
from .._core.parameter import Values
from .._density.density import LogDensity
from .._families.background_numbers import ADDITIVE, FINE
from .._infer.bound import bind
from .._infer.optimize import Maximizer
from .._model.auto_prior import MAX_INPUTS
from .._model.background_prior import BackgroundPrior
from .._model.kriged import Cut
from .._model.model import MultiscaleModel
from .._objectives.likelihoods import Component, Contaminated, Likelihood, Outliers
from .._objectives.places import Places
from .._predict.background import MOST_EXACT, Background
from .._predict.posterior import Posterior
from .._predict.predictive import Predictive
from .._rkhs.basis import CENTERS
from .._rkhs.features import INTERCEPT, by_output
from .._rkhs.kernel import Kernel
from .task import LeftOut, Task

_ONE_BLOCK = 600
_BLOCK, _MAP_BLOCK = 400, 200
"""More places than the first are cut into blocks: of the second size, or with up to three inputs of the third."""
_ENOUGH = 4000
"""The places to which a kernel is fitted."""
_TOL, _TOL_EACH, _WINDOW = 0.5, 0.002, 5
"""The nats that five iterations must gain: at least, and for each place. Less moves the error by 0.2% at most."""
BRIEF = 8
"""The iterations after which two starts, or two smoothnesses, are compared."""

_NUDGE, _FLATTEST = 1e-3, 1 / 9
"""A step for the curvature; and the least of that, which is the broadest prior's."""
_SPARSER = 0.7
"""Of the background's effective parameters."""


@dataclass(frozen=True)
class BackgroundFit:
    task: Task
    model: MultiscaleModel
    data: Dataset
    """The task's rows. Outliers have the wide part of the noise as their known noise."""
    values: Values = field(default_factory=dict)
    """Of the model's latent sites."""
    losses: tuple[float, ...] = ()
    converged: bool = True
    outliers: Outliers | None = None
    apart: Tensor | None = None
    """(n,): which rows those are."""
    events: Tensor | None = None
    """(n,): the rows that have a basis function of their own, whose center and widths are held."""

    @classmethod
    def first(cls, task: Task) -> "BackgroundFit":
        return cls(task, task.model, task.data).cut_anew()

    @property
    def prior(self) -> BackgroundPrior:
        assert self.model.background is not None
        return self.model.background

    @property
    def places(self) -> Places:
        return Places.of(self.data)

    @property
    def likelihood(self) -> Likelihood:
        return self.model.likelihood if self.outliers is None else Contaminated(self.outliers)

    def cut_anew(self, around: Tensor | None = None) -> "BackgroundFit":
        """Which places lie together depends on the kernel."""
        size, k = _BLOCK if self.data.X.shape[1] > MAX_INPUTS else _MAP_BLOCK, self.model.function.n_outputs or 1
        # Each class has a factor of its own.
        size = (
            _ONE_BLOCK
            if len(self.places) <= _ONE_BLOCK / math.sqrt(k)
            else min(size, int(_ONE_BLOCK / math.sqrt(k)))
        )
        cut = Cut(self.prior.kernel_at(self.values), size, max(2 * size, _ENOUGH // k), around)
        return replace(self, model=self.model.with_background(self.prior, cut))

    def with_smoothness(self, nu: float) -> "BackgroundFit":
        prior = replace(self.prior, kernel=self.prior.kernel.with_values(nu=nu))
        return replace(self, model=self.model.with_background(prior, self.model.cut))

    def with_bases(self, model: MultiscaleModel, start: Values) -> "BackgroundFit":
        """In a ``model`` that has the same background."""
        joined = replace(self, model=model.with_background(self.prior, self.model.cut), values=self.values | start)
        return joined.cut_anew(start.get(CENTERS.name))

    def fitted(self, max_iter: int | None = None) -> "BackgroundFit":
        """At the mode, in the coordinates in which the sites are unconstrained."""
        search, density = self.task.search, self._density()

        def describe(density: LogDensity, z: Tensor) -> Values:
            return replace(self, values=density.values(z)).posterior.draw(0)

        tol = max(_TOL, _TOL_EACH * min(len(self.places), _ENOUGH))
        limit = min(search.max_iter, max_iter or search.max_iter)
        descent = Maximizer(density, limit, tol, search.monitor, describe, window=_WINDOW).run([density.start])
        losses = (*self.losses, *descent.losses[bool(self.losses) :])
        return replace(self, values=density.values(descent.point), losses=losses, converged=descent.converged)

    def settled(self) -> "BackgroundFit":
        return self if self.converged else self.fitted()

    def _density(self) -> LogDensity:
        return LogDensity.of(
            bind(self.model, (self.data,), {}), self.model.latent_only(self.values), jacobian=True
        )

    def rivals(self) -> tuple[Kernel, ...]:
        """√2 standard deviations from the fitted kernel, by the symmetric root of its posterior's covariance.

        Their means' spread so counts twice: once for the error of the mean, and once since the variance under a
        fitted kernel is too small by as much (Prasad and Rao 1990).
        """
        density = self._density()
        names = [site.name for site in self.prior.sites.values() if site.is_latent]
        numbers = torch.arange(len(density.start), device=density.start.device)
        own = torch.cat([numbers[:0], *(numbers[density.blocks[name].part] for name in names)])
        slope, steps = (
            density.value_and_gradient(density.start)[1],
            torch.diag(torch.ones_like(density.start))[own],
        )
        if not len(own):
            return ()
        slopes = torch.stack([density.value_and_gradient(density.start + _NUDGE * step)[1] for step in steps])
        curvature = (slope - slopes)[:, own] / _NUDGE
        sizes, directions = torch.linalg.eigh((curvature + curvature.mT) / 2)
        moves = (directions * (2 / sizes.clamp(min=_FLATTEST)).sqrt()) @ directions.mT @ steps
        return tuple(self.prior.kernel_at(density.values(density.start + move)) for move in moves)

    def fitted_afresh(self) -> "BackgroundFit":
        """For up to three inputs, from the better of two starts after a few steps of each."""
        starts = [Values()]
        if self.task.kernel is None and self.model.is_gaussian:
            is_field = self.data.X.shape[1] <= MAX_INPUTS
            starts = [{}, self.prior.moved(FINE)] if is_field else [self.prior.moved(ADDITIVE)]
        trials = [replace(self, values=start).fitted(BRIEF) for start in starts]
        return min(trials, key=lambda trial: trial.losses[-1]).cut_anew().fitted()

    @cached_property
    def conditioned(self) -> tuple[Posterior, float]:
        """With the log evidence."""
        medians = {name: site.start for name, site in self.model.sites.items() if site.is_latent}
        return self.model.posterior_at(self.data, medians | self.model.latent_only(self.values))

    def restated(self, **changes: Any) -> "BackgroundFit":
        """With changes that leave the model and its rows as they are, and so keep the work on those."""
        changed = replace(self, **changes)
        vars(changed).update(conditioned=self.conditioned, cavity=self.cavity)
        return changed

    @property
    def posterior(self) -> Posterior:
        """As the model has it: its intercept is that of the rows that are no outliers."""
        return self.conditioned[0]

    @property
    def background(self) -> Background:
        assert self.posterior.background is not None
        return self.posterior.background

    @property
    def n_basis(self) -> int:
        return self.model.function.parts[0].n_basis

    @cached_property
    @torch.no_grad()
    def cavity(self) -> Component:
        """f at each place, had that been left out. The centers and the widths would then have moved a little."""
        posterior, background = self.posterior, self.background
        feature_map, X, std = posterior.groups[0][0], background.X, self.model.intercept.prior[1]
        features = [feature_map.features(X)[0], *([] if std is None else [std.expand(1, len(X))])]
        if m := 0 if self.task.has_own_bases or self.events is not None else self.n_basis:
            sizes = by_output(posterior.weights)[0, :, :m].abs().amax(0)[:, None] * feature_map.values(X)[0, :m]
            for column, centers, sigma in zip(X.mT, posterior.centers[0].mT, posterior.sigma[0].mT, strict=True):
                z = (column - centers[:, None]) / sigma[:, None].sqrt()
                features += [sizes * z, sizes * z.square() / 2]
        errors, variance = background.left_out(torch.cat(features))
        mean = posterior.without_background.latent(X) + background.residuals - errors
        values = {p.name: posterior.draws[p.name][0] for p in self.model.likelihood.parameters}
        variance = (variance - background.noise).clamp(min=0)
        return Component(mean + variance / 2 if self.likelihood.has_counts else mean, variance, values)

    @property
    def size(self) -> float:
        """Its effective number of parameters."""
        return float((self.cavity.variance / (self.cavity.variance + self.background.noise)).sum())

    def handicap_of_bases(self, size: float) -> float:
        """Bases alone predict in microseconds and hold no rows, so if they are sparse they win a close race."""
        is_sparse = size < _SPARSER * self.size or len(self.places) > MOST_EXACT
        return -1.0 if is_sparse else 1.0

    def left_out(self, at_places: Component | None = None) -> LeftOut:
        """On the task's own rows, by default from the ``cavity``."""
        mean, variance, values = self.cavity if at_places is None else at_places
        return LeftOut.of(self.task.places, self.likelihood, Component(mean + self.shift, variance, values))

    @property
    def shift(self) -> float:
        """What the outliers add to the mean."""
        return 0.0 if self.outliers is None else self.outliers.share * self.outliers.mean

    def with_outliers(self, posterior: Posterior) -> Posterior:
        draws = posterior.draws | {INTERCEPT.name: posterior.intercept + self.shift}
        return replace(posterior, draws=draws, likelihood=self.likelihood)

    def by_folds(self, fold_of_place: np.ndarray, refit: bool) -> Component:
        """f at the places of each fold from 0, as the others predict it. It is NaN at those of fold −1."""
        places = self.places
        folds, (mean, variance, values) = torch.from_numpy(fold_of_place).to(places.X.device), self.cavity
        mean, variance = torch.full_like(mean, math.nan), variance.clone()
        for fold in range(fold_of_place.max() + 1):
            is_held = folds == fold
            fit = replace(self, data=self.data[~is_held[places.of_row]])
            posterior = (fit.fitted_afresh() if refit else fit).posterior
            moments = posterior.in_chunks(partial(_moments_of_f, posterior), places.X[is_held])
            mean[..., is_held], variance[is_held] = (
                moments[0],
                torch.atleast_2d(moments[1])[0] + self.background.shared,
            )
        return Component(mean, variance, values)


def _moments_of_f(posterior: Posterior, X: Tensor) -> Tensor:
    (component,) = Predictive(posterior).components(X)
    return torch.cat([component.mean, component.variance])
