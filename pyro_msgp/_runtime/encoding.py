"""A table's columns as numbers, and predictions for rows in which some are not known.

It is all plain data, so that a file can hold it and the NumPy predictor can apply it. An unknown entry is NaN, and
a prediction there is averaged over completions of the row.
"""

import itertools
import math
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .checks import Names, align, as_table, check_columns, column_names, read_column, read_numbers, require_finite

NUMBER, DATE, CATEGORY = "number", "date", "category"
COMPLETIONS = 31
_GENERATOR = 12
"""Of a lattice, so that every unknown entry takes each of its quantiles once, with no random numbers."""
_DAY = 86_400e6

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
    "left_out". A number that takes only two values, such as a boolean, has their "shares"."""
    mean: np.ndarray
    """This and the rest describe the encoded columns."""
    std: np.ndarray
    correlation: np.ndarray
    bounds: np.ndarray

    def tree(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in self.__dataclass_fields__}

    @cached_property
    def is_plain(self) -> bool:
        return all(column["kind"] == NUMBER for column in self.columns)

    @cached_property
    def places(self) -> list[list[int]]:
        """Of each column among the encoded ones."""
        ends = np.cumsum([0, *map(width_of, self.columns)]).tolist()
        return [list(range(*each)) for each in itertools.pairwise(ends)]

    def read(self, X: ArrayLike, who: str) -> np.ndarray:
        """(n, encoded columns), with NaN for what is not known."""
        names = tuple(self.names) if self.names else None
        if self.is_plain and as_table(X) is None:
            x = read_numbers(X, "X")
            check_columns(x.shape, len(self.columns), who)
        else:
            x = encode(table_columns(X, names, len(self.columns), who), self.columns, names)
        if np.isinf(x).any():
            require_finite(np.where(np.isnan(x), 0, x), "X", encoded_names(self.columns, names))
        return x

    def filled(self, x: np.ndarray) -> np.ndarray:
        """With the mean of the completions for what is not known."""
        filled = x.copy() if np.isnan(x).any() else x
        for rows, completions in self.completions(x):
            filled[rows] = np.where(np.isnan(x[rows]), completions.mean(0), x[rows])
        return filled

    def apply(self, function: Combine, x: np.ndarray, combine: Combine = mean_of) -> np.ndarray:
        """A function of rows, which are its result's first dimension. It is ``combine``d over any completions."""
        found = function(self.filled(x))
        for rows, completions in self.completions(x):
            values = function(completions.reshape(-1, x.shape[1]))
            found[rows] = combine(values.reshape(*completions.shape[:2], *values.shape[1:]))
        return found

    def completions(self, x: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some rows' numbers at a time, with their completions (completions, rows, columns)."""
        incomplete = np.flatnonzero(np.isnan(x).any(1))
        for start in range(0, len(incomplete), 1024):
            rows = incomplete[start : start + 1024]
            patterns, which = np.unique(np.isnan(x[rows]), axis=0, return_inverse=True)
            found = np.empty((COMPLETIONS, len(rows), x.shape[1]))
            for k, unknown in enumerate(patterns):
                found[:, which.ravel() == k] = self._complete(x[rows[which.ravel() == k]], unknown)
            yield rows, found

    def _complete(self, x: np.ndarray, unknown: np.ndarray) -> np.ndarray:
        """Levels are taken by their shares, and numbers from a normal, given the entries that are known."""
        found, numbers, normals = np.repeat(x[None], COMPLETIONS, 0), [], []
        gaps = [(column, at) for column, at in zip(self.columns, self.places, strict=True) if unknown[at].any()]
        for k, (column, at) in enumerate(gaps):
            quantiles = (
                np.arange(COMPLETIONS) * pow(_GENERATOR, k, COMPLETIONS) % COMPLETIONS + 0.5
            ) / COMPLETIONS
            if "shares" in column:
                codes = codes_of(column) if column["kind"] == CATEGORY else self.bounds[:, at]
                found[..., at] = codes[np.searchsorted(np.cumsum(column["shares"]), quantiles)][:, None]
            else:
                numbers += at
                normals.append([NormalDist().inv_cdf(each) for each in quantiles])
        if numbers:
            known, within = np.flatnonzero(~unknown), self.correlation
            slopes = np.linalg.solve(within[known][:, known], within[known][:, numbers])
            left = within[numbers][:, numbers] - within[numbers][:, known] @ slopes
            z = (x[:, known] - self.mean[known]) / self.std[known] @ slopes
            z = z + (np.linalg.cholesky(left) @ normals).T[:, None]
            found[..., numbers] = (self.mean[numbers] + self.std[numbers] * z).clip(*self.bounds[:, numbers])
        return found


def codes_of(column: dict[str, Any]) -> np.ndarray:
    """Each level's row of indicators. Two levels need only one."""
    count = len(column["levels"])
    return np.eye(count)[:, count == 2 :]


def width_of(column: dict[str, Any]) -> int:
    return codes_of(column).shape[1] if column["kind"] == CATEGORY else 1


def encoded_names(columns: list[dict[str, Any]], names: Names) -> Names:
    def own(name: str, column: dict[str, Any]) -> list[str]:
        if column["kind"] != CATEGORY:
            return [name]
        return [f"{name}={level}" for level in column["levels"][len(column["levels"]) == 2 :]]

    return names and tuple(each for pair in zip(names, columns, strict=True) for each in own(*pair))


def table_columns(X: ArrayLike, names: Names, count: int | None, who: str) -> list[Any]:
    """narwhals Series in the order of ``names``; or the columns of plain rows, as arrays of objects."""
    frame = as_table(X)
    if frame is None or len(frame.shape) == 1:
        rows = np.asarray(X, object)
        check_columns(rows.shape, count, who)
        return list(rows.T)
    found, given = column_names(X), list(frame.iter_columns())
    given = [given[j] for j in align(found, names, "X")] if found and names else given
    check_columns((len(frame), len(given)), count, who)
    return given


def encode(given: list[Any], columns: list[dict[str, Any]], names: Names) -> np.ndarray:
    parts = []
    for j, (values, column) in enumerate(zip(given, columns, strict=True)):
        what = f"Column {names[j] if names else j!r} of X"
        if column["kind"] == CATEGORY:
            parts.append(_indicators(texts_of(values), column, what))
        else:
            parts.append((days_of if column["kind"] == DATE else numbers_of)(values, what)[:, None])
    return np.concatenate(parts, 1)


def texts_of(values: Any) -> np.ndarray:
    """Without padding, and "" where it is missing. 1 and 1.0 are the same."""

    def text(value: object) -> str:
        if isinstance(value, Real) and not isinstance(value, bool):
            return "" if math.isnan(value) else str(int(value) if value % 1 == 0 else value)  # type: ignore[call-overload]
        return "" if value is None else str(value).strip()

    if not isinstance(values, np.ndarray):
        values = [
            None if gone else each for each, gone in zip(values.to_list(), values.is_null().to_list(), strict=True)
        ]
    return np.array([text(each) for each in values], object)


def level_key(text: str) -> str:
    """Letter case counts only in single letters, which are often codes."""
    return text.casefold() if len(text) > 1 else text


def numbers_of(values: Any, what: str) -> np.ndarray:
    if not isinstance(values, np.ndarray) and str(values.dtype) not in ("String", "Object"):
        return read_column(values, what)
    words = {"": "nan", "true": "1", "false": "0"}
    try:
        return np.array([words.get(each.lower(), each) for each in texts_of(values)], object).astype(float)
    except ValueError as error:
        raise ValueError(f"{what} must hold numbers, as it did in the fit ({error}).") from error


def days_of(values: Any, what: str) -> np.ndarray:
    """Since 1970, in UTC where there is a time zone; or a duration's length."""
    kind = "" if isinstance(values, np.ndarray) else type(values.dtype).__name__
    if kind in ("Date", "Datetime", "Duration"):
        ticks = values.dt.total_microseconds() if kind == "Duration" else values.dt.timestamp("us")
        return np.where(values.is_null().to_numpy(), np.nan, read_column(ticks, what) / _DAY)
    texts = texts_of(values)
    if odd := [each for each in texts if each not in ("", "NaT") and not re.match(r"\d{4}-\d\d", each)]:
        raise ValueError(f"{what} must hold dates, such as 2020-01-31, as it did in the fit; it has {odd[0]!r}.")
    return (texts.astype(str).astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def _indicators(texts: np.ndarray, column: dict[str, Any], what: str) -> np.ndarray:
    places = {level_key(level): k for k, level in enumerate(column["levels"])}
    found = np.array([places.get(level_key(each), -1) for each in texts], int)
    if (unseen := sorted(set(texts[found < 0]) - {""})) and not column["left_out"]:
        warnings.warn(
            f"{what} has {unseen[:5]}, which the fit did not see. Those rows are averaged over the known levels, "
            "and get wider error bars.",
            stacklevel=6,
        )
    return np.concatenate([codes_of(column), np.full((1, width_of(column)), np.nan)])[found]
