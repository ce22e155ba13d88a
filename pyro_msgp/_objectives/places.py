"""The distinct inputs of some rows. A background has one value at each, however many rows lie there."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.dataset import Dataset


class Pooled(NamedTuple):
    """One observation for each place, which tells as much about the function as the place's rows do."""

    values: Tensor
    variance: Tensor
    log_density: Tensor
    """Of its rows around that value."""


@dataclass(frozen=True)
class Places:
    """They are in random order, so the first few are a thinned set. Each group of rows has its own."""

    data: Dataset
    X: Tensor
    of_row: Tensor
    groups: Tensor | None
    weight: Tensor
    """Of each row under Gaussian noise; see ``_counted_once``."""

    @classmethod
    def of(cls, data: Dataset) -> "Places":
        if "places" not in data.scratch:
            keys = data.X if data.groups is None else torch.cat([data.X, data.groups[:, None]], 1)
            _, first, place = np.unique(keys.cpu().numpy(), axis=0, return_index=True, return_inverse=True)
            order, place = np.random.default_rng(0).permutation(len(first)), place.ravel()
            rows, of_row = (torch.from_numpy(a).to(data.X.device) for a in (first[order], order.argsort()[place]))
            groups = None if data.groups is None else data.groups[rows]
            data.scratch["places"] = data.X[rows], of_row, groups, _counted_once(data, place)
        return cls(data, *data.scratch["places"])

    def __len__(self) -> int:
        return len(self.X)

    def total(self, values: Tensor) -> Tensor:
        """From (..., rows) to (..., places)."""
        return values.new_zeros(*values.shape[:-1], len(self)).index_add(-1, self.of_row, values)

    def precisions(self, noise: Tensor) -> Tensor:
        """Of each row, given the variance of the fitted noise: (), or (n,)."""
        return self.weight / (noise if self.data.known_std is None else noise + self.data.known_std.square())

    def pooled(self, values: Tensor, noise: Tensor) -> Pooled:
        precisions = self.precisions(noise)
        variance = 1 / self.total(precisions)
        mean = variance * self.total(precisions * values)
        normalizers = self.weight * (precisions / (2 * math.pi * self.weight)).log()
        within = self.total(normalizers - precisions * (values - mean[self.of_row]).square())
        return Pooled(mean, variance, 0.5 * (within + (2 * math.pi * variance).log()))


def _counted_once(data: Dataset, place: np.ndarray) -> Tensor:
    """The rows' weights, scaled to add up to the number of distinct rows.

    A GP can pass through every row. So a row that counts twice, by its weight or by a copy, would be a perfect
    repeat of a measurement, and prove that there is no noise. Where most repeats disagree, the targets are only
    coarse, and whole weights stay as they are.
    """
    weight = torch.ones_like(data.y) if data.weight is None else data.weight
    if data.weight is None and place.max() + 1 == len(place):
        return weight
    amounts = weight.cpu().numpy()
    distinct = np.bincount(np.unique(np.c_[place, data.y.cpu().numpy()], axis=0)[:, 0].astype(int))
    agreeing = (distinct == 1) & (np.bincount(place, amounts) > 1)
    if (distinct > 1).sum() > agreeing.sum() and (amounts == amounts.round()).all():
        return weight
    return weight * (distinct.sum() / amounts.sum())
