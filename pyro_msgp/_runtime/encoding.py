"""A table's columns as numbers, and predictions for rows in which some are not known.

It is all plain data, so that a file can hold it and the NumPy predictor can apply it. An unknown entry is NaN, and
a prediction there is averaged over completions of the row.
"""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .checks import (
    CATEGORY,
    NUMBER,
    Names,
    as_table,
    check_columns,
    loosely,
    read_numbers,
    require_finite,
)

COMPLETIONS = 31
_GENERATOR = 12
"""Of a lattice, so that every unknown entry takes each of its quantiles once, with no random numbers."""

Combine = Callable[[np.ndarray], np.ndarray]


def mean_of(values: np.ndarray) -> np.ndarray:
    return values.mean(0)


def mean_and_std_of(values: np.ndarray) -> np.ndarray:
    """From those of each completion, (completions, n, 2). With the max, a gap cannot narrow the band."""
    mean, std = values[..., 0], values[..., 1]
    return np.stack([mean.mean(0), np.sqrt(mean.var(0) + std.max(0) ** 2)], -1)


@dataclass(frozen=True)
class Encoding:
    names: Names
    """Of the table's own columns."""
    columns: list[dict[str, Any]]
    """Each has its "kind". A category has its "levels", their "shares", and whether rarer ones were
    "left_out". A number that takes only two values, such as a boolean, has their "shares". Dates say whether
    they are "zoned"; None takes either kind, or durations. If a number "marks_gaps", a second encoded column is 1
    where it is missing."""
    mean: np.ndarray
    """This and the rest describe the encoded columns."""
    std: np.ndarray
    correlation: np.ndarray
    bounds: np.ndarray

    def tree(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in self.__dataclass_fields__}

    @cached_property
    def is_plain(self) -> bool:
        return all(column["kind"] == NUMBER and width_of(column) == 1 for column in self.columns)

    @cached_property
    def places(self) -> list[list[int]]:
        """Of each column among the encoded ones."""
        ends = np.cumsum([0, *map(width_of, self.columns)]).tolist()
        return [list(range(*each)) for each in itertools.pairwise(ends)]

    @property
    def levels(self) -> tuple[tuple[int, ...], ...]:
        """The indicator columns of each category."""
        pairs = zip(self.columns, self.places, strict=True)
        return tuple(tuple(at) for column, at in pairs if column["kind"] == CATEGORY and at)

    def read(self, X: ArrayLike, who: str) -> np.ndarray:
        """(n, encoded columns), with NaN for what is not known."""
        names = tuple(self.names) if self.names else None
        if self.is_plain and as_table(X) is None and np.asarray(X).dtype.kind != "O":
            x = read_numbers(X, "X")
            check_columns(x.shape, len(self.columns), who)
        else:
            # Importing pandas takes a second, which a predictor of plain numbers need not wait.
            from .columns import columns_of

            x = encode(columns_of(X, names, len(self.columns), who), self.columns, names)
        if np.isinf(x).any():
            require_finite(np.where(np.isnan(x), 0, x), "X", encoded_names(self.columns, names))
        return x

    @property
    def blank_row(self) -> np.ndarray:
        """A row that is empty in every column, encoded."""
        row = np.full(len(self.mean), np.nan)
        for column, at in zip(self.columns, self.places, strict=True):
            if "" in column.get("levels", ()):
                row[at] = codes_of(column)[column["levels"].index("")]
            elif column.get("marks_gaps"):
                row[at[1]] = 1
        return row

    def filled(self, x: np.ndarray) -> np.ndarray:
        """With the mean of the completions for what is not known."""
        filled = x.copy() if np.isnan(x).any() else x
        for rows, completions in self.completions(x):
            filled[rows] = np.where(np.isnan(x[rows]), completions.mean(0), x[rows])
        return filled

    def apply(self, function: Combine, x: np.ndarray, combine: Combine = mean_of) -> np.ndarray:
        """A function of rows, which are its result's first dimension. It is ``combine``d over any completions."""
        results = function(self.filled(x))
        for rows, completions in self.completions(x):
            values = function(completions.reshape(-1, x.shape[1]))
            results[rows] = combine(values.reshape(*completions.shape[:2], *values.shape[1:]))
        return results

    def completions(self, x: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some rows' numbers at a time, with their completions (completions, rows, columns)."""
        incomplete = np.flatnonzero(np.isnan(x).any(1))
        for start in range(0, len(incomplete), 1024):
            rows = incomplete[start : start + 1024]
            patterns, which = np.unique(np.isnan(x[rows]), axis=0, return_inverse=True)
            completions = np.empty((COMPLETIONS, len(rows), x.shape[1]))
            for k, unknown in enumerate(patterns):
                completions[:, which.ravel() == k] = self._complete(x[rows[which.ravel() == k]], unknown)
            yield rows, completions

    def _complete(self, x: np.ndarray, unknown: np.ndarray) -> np.ndarray:
        """Levels are taken by their shares, and numbers from a normal, given the entries that are known."""
        completed, numbers, normals = np.repeat(x[None], COMPLETIONS, 0), [], []
        gaps = [(column, at) for column, at in zip(self.columns, self.places, strict=True) if unknown[at].any()]
        for k, (column, at) in enumerate(gaps):
            at = at if column["kind"] == CATEGORY else at[:1]
            quantiles = (
                np.arange(COMPLETIONS) * pow(_GENERATOR, k, COMPLETIONS) % COMPLETIONS + 0.5
            ) / COMPLETIONS
            if "shares" in column:
                codes = codes_of(column) if column["kind"] == CATEGORY else self.bounds[:, at]
                completed[..., at] = codes[np.searchsorted(np.cumsum(column["shares"]), quantiles)][:, None]
            else:
                numbers += at
                normals.append([NormalDist().inv_cdf(each) for each in quantiles])
        if numbers:
            known, within = np.flatnonzero(~unknown), self.correlation
            slopes = np.linalg.solve(within[known][:, known], within[known][:, numbers])
            left = within[numbers][:, numbers] - within[numbers][:, known] @ slopes
            z = (x[:, known] - self.mean[known]) / self.std[known] @ slopes
            z = z + (np.linalg.cholesky(left) @ normals).T[:, None]
            completed[..., numbers] = (self.mean[numbers] + self.std[numbers] * z).clip(*self.bounds[:, numbers])
        return completed


def codes_of(column: dict[str, Any]) -> np.ndarray:
    """Each level's row of indicators. Two levels need only one."""
    count = len(column["levels"])
    return np.eye(count)[:, count == 2 :]


def width_of(column: dict[str, Any]) -> int:
    return codes_of(column).shape[1] if column["kind"] == CATEGORY else 1 + column.get("marks_gaps", False)


def encoded_names(columns: list[dict[str, Any]], names: Names) -> Names:
    def own(name: str, column: dict[str, Any]) -> list[str]:
        if column["kind"] != CATEGORY:
            return [name, f"{name}=(blank)"][: width_of(column)]
        return [f"{name}={level or '(blank)'}" for level in column["levels"][len(column["levels"]) == 2 :]]

    return names and tuple(each for pair in zip(names, columns, strict=True) for each in own(*pair))


def encode(given: list[Any], columns: list[dict[str, Any]], names: Names) -> np.ndarray:
    """From pandas Series."""
    from .columns import days_of, labels_of, numbers_of

    parts = []
    for j, (values, column) in enumerate(zip(given, columns, strict=True)):
        what = f"Column {names[j] if names else j!r} of X"
        if column["kind"] == CATEGORY:
            parts.append(_indicators(labels_of(values), column, what))
        elif column["kind"] == NUMBER:
            numbers = numbers_of(values, what)
            parts.append(np.stack([numbers, np.isnan(numbers)], 1)[:, : width_of(column)])
        else:
            parts.append(days_of(values, column, what)[:, None])
    return np.concatenate(parts, 1)


def _level_numbers(labels: np.ndarray, column: dict[str, Any]) -> np.ndarray:
    """−1 for a label that is no level, unless just one level is spelled much like it."""
    alike = Counter(map(loosely, column["levels"]))
    places = {level: k for k, level in enumerate(column["levels"])}
    # Single letters are often codes, in which case counts.
    loose = {loosely(level): k for level, k in places.items() if alike[loosely(level)] == 1 and len(level) > 1}
    return np.array([places.get(each, loose.get(loosely(each), -1)) for each in labels], int)


def unseen_labels(labels: np.ndarray, column: dict[str, Any]) -> list[str]:
    distinct = np.array(sorted(set(labels) - {""}), object)
    return distinct[_level_numbers(distinct, column) < 0].tolist()


def _indicators(labels: np.ndarray, column: dict[str, Any], what: str) -> np.ndarray:
    numbers = _level_numbers(labels, column)
    if (numbers < 0).any() and not column["left_out"] and (unseen := unseen_labels(labels, column)):
        warnings.warn(
            f"{what} has {unseen[:5]}, which the fit did not see. Those rows are averaged over the known levels, "
            "and get wider error bars.",
            stacklevel=6,
        )
    return np.concatenate([codes_of(column), np.full((1, width_of(column)), np.nan)])[numbers]
