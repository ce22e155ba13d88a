"""The one distribution that every way to predict reads.

It is a mixture over the fit's draws. Within a draw, f is normal: a mean, plus the parts of ``variance.py``. The
likelihood then takes f to y.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.dataset import Dataset
from .._core.parameter import Values
from .._objectives.likelihoods import NOISE_STD, Component
from .._rkhs.features import WEIGHTS
from .further import further_at
from .posterior import Posterior
from .variance import Floor, Points, VariancePart, products

MAX_JOINT = 5000
"""The limit on points for a covariance matrix, and on distinct points for joint samples."""
_ROUNDS = 8
"""In which the floor's variance is carried back through a link of the user's own. Each halves the log error."""


class Moments(NamedTuple):
    """Each is (n,), or (k, n) for k outputs."""

    mean: Tensor
    variance: Tensor
    """Of E[y | f], without the floor."""
    noise: Tensor


@dataclass(frozen=True)
class Predictive:
    posterior: Posterior

    def __post_init__(self) -> None:
        object.__setattr__(self, "posterior", self.posterior.for_predicting)

    @property
    def sharpness(self) -> float:
        """What multiplies f. A class is chosen by f plus logistic noise, so less noise is the same as more f."""
        return self.posterior.noise_scale**-0.5 if self.posterior.likelihood.has_classes else 1.0

    @property
    def scale(self) -> float:
        """What multiplies the variance of every part but the floor."""
        return self.sharpness**2 * self.posterior.function_scale

    @property
    def parts(self) -> list[tuple[VariancePart, float]]:
        """All that makes f vary within a draw, each with the factor on its variance."""
        parts, floor = [(part, self.scale) for part in self.posterior.variance_parts], self.posterior.floor
        return parts if floor is None else [*parts, (Floor(floor, self.floor_variance), 1.0)]

    def points(self, X: Tensor) -> Iterator[tuple[Points, Values]]:
        """The rows, for each group of draws."""
        for (feature_map, draws), background in zip(
            self.posterior.groups, self.posterior.backgrounds(), strict=True
        ):
            yield Points(X, feature_map, background, None if background is None else background.kriging(X)), draws

    # f within each draw.

    def components(self, X: Tensor) -> Iterator[Component]:
        """For each group of draws, as the model has it: before any calibration, and without the floor."""
        posterior = self.posterior
        for points, draws in self.points(X):
            mean = posterior.values(points.feature_map, draws, X)
            if points.kriging is not None and points.background is not None:
                mean = mean + points.kriging(points.background.residuals)
                if posterior.likelihood.has_counts:
                    # The likelihood reads this as the log of the mean rate, and the background is log-normal.
                    mean = mean + points.kriging.variance / 2
            variance = torch.zeros_like(mean if mean.ndim == 3 else mean[:, None])
            for part in posterior.variance_parts:
                variance = variance + part.diagonal(points)
            yield Component(mean, variance.view_as(mean), self.likelihood_values(draws, X))

    def calibrated(self, component: Component) -> Component:
        offset = self.posterior.offset
        offset = offset[..., None] if isinstance(offset, Tensor) else offset
        return Component(
            self.sharpness * component.mean + offset, self.scale * component.variance, component.values
        )

    def observed(
        self,
        component: Component,
        floor_variance: Tensor,
        log_exposure: Tensor | float,
        known_std: Tensor | None = None,
    ) -> Component:
        """A component as a new observation sees it, with all that widens f and the noise."""
        posterior = self.posterior
        mean, variance, values = posterior.likelihood.widened(self.calibrated(component), floor_variance)
        known = posterior.known_variance if known_std is None else known_std.square()
        noise = posterior.noise_scale * values[NOISE_STD.name].square() + known
        return Component(mean + log_exposure, variance, values | {NOISE_STD.name: noise.sqrt()})

    def likelihood_values(self, draws: Values, X: Tensor | None = None) -> Values:
        """The draws' scalar sites as columns, and the noise at each row of ``X``. A kernel machine has none."""
        values = {NOISE_STD.name: draws[WEIGHTS.name].new_zeros(len(draws[WEIGHTS.name]))} | draws
        values = {name: value[:, None] for name, value in values.items() if value.ndim == 1}
        if X is None:
            return values
        return self.posterior.likelihood.at_rows(values, further_at(self.posterior.further, draws, X))

    # The mixture.

    def mean(self, X: Tensor) -> Tensor:
        """Of y."""
        return self.posterior.latent(X) if self.posterior.likelihood.link == "identity" else self.moments(X).mean

    def mean_and_std(self, X: Tensor, include_noise: bool) -> Tensor:
        moments = self.moments(X)
        variance = moments.variance + self.shortfall(X, moments) + (moments.noise if include_noise else 0)
        return torch.stack([moments.mean, variance.sqrt()])

    def moments(self, X: Tensor) -> Moments:
        return self.moments_given(self.components(X))

    def moments_of(self, data: Dataset) -> Moments:
        """At its rows, with their exposure."""
        parts = []
        for chunk in self._chunks(data):
            exposed = (each._replace(mean=each.mean + chunk.log_exposure) for each in self.components(chunk.X))
            parts.append(torch.stack(self.moments_given(exposed)))
        return Moments(*torch.cat(parts, -1))

    def moments_given(self, components: Iterable[Component]) -> Moments:
        """From the spread between the draws, and the mean variance within one."""
        posterior, likelihood = self.posterior, self.posterior.likelihood
        shift, sums = None, posterior.weights.new_zeros(())
        for component in components:
            level, spread, noise = torch.broadcast_tensors(*likelihood.moments(*self.calibrated(component)))
            if likelihood.link == "own" and posterior.function_scale != 1:
                # Wider error bars must not move the mean.
                level = likelihood.moments(*component)[0]
            shift = level[0].detach() if shift is None else shift
            sums = sums + torch.stack([level - shift, (level - shift).square() + spread, noise]).sum(1)
        first, second, noise = sums / posterior.n_draws
        variance = (second - first.square()).clamp(min=0) if posterior.n_draws > 1 else spread[0]
        return Moments(shift + first, variance, posterior.noise_scale * noise + posterior.further_noise)

    def covariance(self, X: Tensor, without: tuple[type, ...] = ()) -> Tensor:
        """Of intercept + f, as (b, q, q) for sets of rows (b, q, d). It can be differentiated.

        It leaves out the parts of the kinds ``without``.
        """
        posterior, rows, size = self.posterior, X.flatten(0, 1), X.shape[1]
        total = self.covariance_within(X, [each for each in self.parts if not isinstance(each[0], without)])
        if posterior.n_draws > 1:
            mean = posterior.latent(rows)
            for values in posterior.by_group(rows):
                total = total + products(values - mean, size) / posterior.n_draws
        return total

    def covariance_within(self, X: Tensor, parts: Sequence[tuple[VariancePart, float]]) -> Tensor:
        """The same for these parts alone, as a mean over the draws."""
        if (size := X.shape[1]) > MAX_JOINT:
            raise ValueError(
                f"A joint distribution may have at most {MAX_JOINT:,} points, not {size:,}. sample_functions "
                "gives draws that take any number."
            )
        total = X.new_zeros(len(X), size, size)
        for group, (points, draws) in enumerate(self.points(X.flatten(0, 1))):
            for part, scale in parts:
                if not isinstance(part, Floor):
                    share = len(draws[WEIGHTS.name]) / self.posterior.n_draws
                    total.add_(part.covariance(points, size), alpha=scale * share)
                elif group == 0:
                    # The floor belongs to the mixture, and is the same in every draw.
                    total.add_(part.covariance(points, size))
        return total

    def log_density(self, data: Dataset) -> Tensor:
        """log p(y | x) for each row."""
        chunks = self._chunks(data)
        return torch.cat([self.log_density_given(chunk, list(self.components(chunk.X))) for chunk in chunks])

    def log_density_given(self, data: Dataset, components: list[Component]) -> Tensor:
        likelihood = self.posterior.likelihood
        if likelihood.has_classes:
            p = self.moments_given(components).mean
            p = torch.stack([1 - p, p]) if p.ndim == 1 else p
            return p.gather(0, data.y.long()[None])[0].clamp(min=1e-300).log()
        floor_variance, terms = self.floor_variance(data.X, components), []
        for component in components:
            mean, variance, values = self.observed(component, floor_variance, data.log_exposure, data.known_std)
            terms.append(likelihood.log_predictive(mean, variance, data.y, values).logsumexp(0))
        return torch.stack(terms).logsumexp(0) - math.log(self.posterior.n_draws)

    # The floor and the noise.

    def shortfall(self, X: Tensor, moments: Moments) -> Tensor:
        """What the variance of E[y | f] lacks of the floor, away from the data."""
        if self.posterior.floor is None:
            return torch.zeros_like(moments.variance)
        return (self.posterior.floor(X, moments.mean) - moments.variance).clamp(min=0)

    def floor_variance(self, X: Tensor, components: list[Component] | None = None) -> Tensor:
        """(n,): the variance that, added to f in every draw, makes up the ``shortfall``."""
        posterior, likelihood = self.posterior, self.posterior.likelihood
        if posterior.floor is None:
            return X.new_zeros(len(X))
        if components is None:
            return posterior.in_chunks(lambda rows: self.floor_variance(rows, list(self.components(rows))), X)
        shortfall = self.shortfall(X, self.moments_given(components))
        if likelihood.link == "identity":
            return shortfall

        def needed(tried: Tensor) -> Tensor:
            """If the gain from the variance that is ``tried`` were in proportion to it, as it is for counts."""
            gains = (
                likelihood.moments(*likelihood.widened(each, tried))[1] - likelihood.moments(*each)[1]
                for each in map(self.calibrated, components)
            )
            return tried * shortfall / (torch.cat(list(gains)).mean(0).clamp(min=0) + 1e-300)

        tried = torch.ones_like(shortfall)
        for _ in range(0 if likelihood.has_counts else _ROUNDS):
            tried = (tried * needed(tried)).sqrt().clamp(min=1e-12 * tried, max=1e6 * tried)
        return needed(tried)

    def fitted_noise(self, X: Tensor | None = None) -> Tensor:
        """Its variance: (draws, n), or (draws, 1) if it is constant or there are no rows. It must not depend on
        f."""
        zeros = self.posterior.weights.new_zeros(self.posterior.n_draws, 1)
        return self.posterior.likelihood.moments(zeros, zeros, self.likelihood_values(self.posterior.draws, X))[2]

    def new_noise(self, X: Tensor | None = None) -> Tensor:
        """The same for a new observation, with all that widens it."""
        return self.posterior.noise_scale * self.fitted_noise(X) + self.posterior.further_noise

    def _chunks(self, data: Dataset) -> Iterator[Dataset]:
        return (data[rows].to(self.posterior.device) for rows in self.posterior.row_chunks(len(data)))
