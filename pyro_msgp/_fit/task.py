"""What every candidate is given, and what it gives back."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .._core.dataset import Dataset
from .._model.model import MultiscaleModel
from .._predict.background import MOST_EXACT
from .._report.result import Result
from .._rkhs.kernel import Kernel
from .search import Search

_COPIES = 0.05
"""From this share of the rows, exact copies are taken as a property of the data, and not as a slip."""


@dataclass(frozen=True)
class Places:
    """The distinct inputs of some rows, in random order. A place is left out with all its rows."""

    data: Dataset
    X: Tensor
    of_row: Tensor
    groups: Tensor | None
    has_copies: bool
    """Whether many rows repeat both the inputs and the target of another, which noise would not do."""

    @classmethod
    def of(cls, data: Dataset, seed: int) -> "Places":
        keys = (data.X if data.groups is None else torch.cat([data.X, data.groups[:, None]], 1)).cpu().numpy()
        _, first, place = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        place, y = place.ravel(), data.y.cpu().numpy()
        copies = len(y) - len(np.unique(np.c_[place, y], axis=0)) if len(first) < len(y) else 0
        if 0 < copies == len(y) - len(first) and copies < _COPIES * len(y):
            return cls.of(data[torch.from_numpy(np.sort(first)).to(data.X.device)], seed)
        order = np.random.default_rng(seed).permutation(len(first))
        rows, of_row = (
            torch.from_numpy(each).to(data.X.device) for each in (first[order], order.argsort()[place])
        )
        return cls(
            data,
            data.X[rows],
            of_row,
            None if data.groups is None else data.groups[rows],
            copies >= _COPIES * len(y),
        )

    def __len__(self) -> int:
        return len(self.X)

    def total(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self)).index_add(0, self.of_row, values)

    def precisions(self, noise: Tensor) -> Tensor:
        """Of each row, given the variance of the fitted noise: (), or (n,)."""
        data = self.data
        known = torch.zeros_like(data.y) if data.known_std is None else data.known_std.square()
        return (1.0 if data.weight is None else data.weight) / (noise + known)

    def pooled(self, values: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The rows' values as one for each place, its noise variance, and its rows' log density around it."""
        precisions, weight = self.precisions(noise), 1.0 if self.data.weight is None else self.data.weight
        variance = 1 / self.total(precisions)
        mean = variance * self.total(precisions * values)
        terms = (
            weight * (precisions / weight / (2 * math.pi)).log() - precisions * (values - mean[self.of_row]) ** 2
        )
        return mean, variance, 0.5 * (self.total(terms) + variance.log())


@dataclass(frozen=True)
class Task:
    """All is in the units of the fit."""

    search: Search
    """It has the rows, the seed, the limit on iterations, and the monitor."""
    build: Callable[..., MultiscaleModel]
    """Takes ``n_basis``, and any other arguments of the model that are to differ from the user's."""
    kernel: Kernel | None = None
    """The user's, for the background."""
    n_basis: int | None = None
    """If the user has set it."""
    levels: tuple[tuple[int, ...], ...] = ()
    """The indicator columns of each category."""
    n_jobs: int | None = None

    @cached_property
    def model(self) -> MultiscaleModel:
        """With one basis function. It has the priors of the noise, the intercept and any trend."""
        return self.build(1)

    @cached_property
    def places(self) -> Places:
        return Places.of(self.search.data.to(self.model.function.device), self.search.seed)

    @cached_property
    def scored(self) -> Tensor:
        """The places at which candidates are compared."""
        return torch.arange(min(len(self.places), MOST_EXACT), device=self.places.X.device)

    @cached_property
    def blanks(self) -> Tensor:
        """(d + 1,): a row's number of blank categories is these times its encoded columns and a 1."""
        encoding, counts = self.search.data.encoding, self.places.X.new_zeros(self.places.X.shape[1] + 1)
        for column, at in zip(encoding.columns, encoding.places, strict=True) if encoding else ():
            if "" not in column.get("levels", ()):
                continue
            # The blank is the first level. Of two levels, only the second has an indicator.
            if len(at) > 1:
                counts[at[0]] = 1
            else:
                counts[at[0]] = -1
                counts[-1] += 1
        return counts

    def rows_at(self, places: Tensor) -> Dataset:
        return replace(self.places.data[torch.isin(self.places.of_row, places)], groups=None)


@dataclass(frozen=True)
class Trial:
    """A candidate that has run as far as it takes to judge it."""

    name: str
    errors: Tensor
    """At each of the task's scored places, as if that had been left out. NaN where it cannot say."""
    variance: Tensor
    """What it expects of their squares."""
    n_basis: int
    size: float
    """Its effective number of parameters."""
    finish: Callable[[], Result]
    state: object = None
    """For candidates that go on from it."""
    unsupported: Tensor | None = None
    """The places on which alone some part of it rests. Nothing tells whether those are features or outliers."""
    rotates: bool = False
    """Whether it has rotated bases. Those are judged on places that were held out of their fit."""

    @property
    def rmse(self) -> float:
        return float(self.errors.square().nanmean().sqrt())

    @property
    def log_density(self) -> float:
        return -0.5 * float(((2 * math.pi * self.variance).log() + self.errors.square() / self.variance).nanmean())
