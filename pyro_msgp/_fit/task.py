"""What every candidate of a default fit is given, and how it is scored."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.dataset import Dataset
from .._model.model import MultiscaleModel
from .._objectives.likelihoods import NOISE_STD, Component, Likelihood
from .._objectives.places import Places
from .._rkhs.kernel import Kernel
from .search import Search


@dataclass(frozen=True)
class Task:
    """All is in the units of the fit."""

    search: Search
    """It has the rows, the seed, the limit on iterations, and the monitor."""
    build: Callable[..., MultiscaleModel]
    """Takes ``n_basis``, and any other arguments of the model that are to differ from the user's."""
    bases: MultiscaleModel
    """The user's model, without a background."""
    kernel: Kernel | None = None
    """The user's, for the background."""
    n_basis: int | None = None
    """If the user has set it."""
    n_jobs: int | None = None
    has_own_bases: bool = False
    """Whether the user has said more of them than their number."""

    @cached_property
    def model(self) -> MultiscaleModel:
        """The background alone, with the intercept and any trend."""
        return self.over_background(0, kernel="gaussian", basis="axis", centers=None, priors=self.other_priors)

    @cached_property
    def other_priors(self) -> dict[str, object]:
        """The user's, of all but the bases."""
        return {key: each for key, each in self.bases.function.priors.items() if key in self.bases.other_sites}

    def over_background(self, n_basis: object, **changes: object) -> MultiscaleModel:
        model = self.build(n_basis, background=self.kernel or "auto", kriged=True, **changes)
        return model.on_table(self.data)

    @cached_property
    def data(self) -> Dataset:
        return self.search.data.to(self.bases.function.device)

    @property
    def places(self) -> Places:
        return Places.of(self.data)

    def rows_at(self, places: Tensor) -> Dataset:
        """For bases alone, with weights on the background's scale."""
        weight = None if self.data.weight is None else self.places.weight
        return replace(self.data, weight=weight, groups=None)[torch.isin(self.places.of_row, places)]


class LeftOut(NamedTuple):
    """What a candidate predicts of each row that it has not seen. Each is (n,), and NaN where it cannot say."""

    errors: Tensor
    """Of the mean of y; for classes, there are none."""
    log_densities: Tensor

    @classmethod
    def of(cls, places: Places, likelihood: Likelihood, at_places: Component) -> "LeftOut":
        """From the mean and the variance of f at each place, (places,) or (k, places)."""
        data, values = places.data, at_places.values
        mean, variance = (each.expand_as(at_places.mean)[..., places.of_row] for each in at_places[:2])
        if likelihood.has_classes:
            p = likelihood.moments(mean, variance, values)[0]
            p = torch.stack([1 - p, p]) if p.ndim == 1 else p
            return cls(
                torch.full_like(data.y, math.nan), p.gather(0, data.y.long()[None])[0].clamp(min=1e-300).log()
            )
        if likelihood.name == "gaussian":
            values = {NOISE_STD.name: places.precisions(values[NOISE_STD.name].square()).rsqrt()}
        mean, is_known = mean.nan_to_num(0) + data.log_exposure, mean.isfinite()
        errors = data.y - likelihood.moments(mean, variance, values)[0]
        log_densities = likelihood.log_predictive(mean, variance, data.y, values)
        return cls(*(each.masked_fill(~is_known, math.nan) for each in (errors, log_densities)))

    def means(self, weight: Tensor) -> tuple[float | None, float]:
        """The RMSE, if there are errors, and the mean log density."""
        weight = weight * self.log_densities.isfinite()
        rmse = float(((weight * self.errors.square()).nansum() / weight.sum()).sqrt())
        return rmse if self.errors.isfinite().any() else None, float(
            (weight * self.log_densities).nansum() / weight.sum()
        )
