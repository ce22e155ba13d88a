"""A background's predictions in NumPy. Unless it is by neighbors, they use only what ONNX can record."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

Array = Any
HARMONICS = 12
SAME = 1e-13
"""Rows are equal if their squared distance is under this share of their squared norms, which is its rounding."""

JITTER = 1e-10
"""Of the diagonal. A Gaussian kernel on 4,000 rows without noise can then be factored."""
LANDMARK_JITTER = 1e-6
"""The same among landmarks, whose features must leave a covariance that is still positive."""


GROWTH_REACH = 6.0
"""In standard deviations of the times. Growth levels off there, or a far forecast would overflow."""


class _Embedded(NamedTuple):
    coordinates: Array
    effects: list[Array]
    """Groups of their features."""
    time: list[Array]
    """For a series: the time, and the size to which it has grown."""

    def at(self, index: Any) -> "_Embedded":
        return _Embedded(self.coordinates[index], *([each[index] for each in parts] for parts in self[1:]))


@dataclass(frozen=True)
class BackgroundFormulas:
    """``kernel`` has the attributes of a ``BackgroundKernel``, and the rest are those of a ``Background``."""

    kernel: dict[str, Any]
    X: np.ndarray
    residuals: np.ndarray
    noise: np.ndarray
    groups: np.ndarray | None
    shared: float
    n_neighbors: int | None
    coefficients: np.ndarray | None
    white: np.ndarray
    """(n, p): the whitened design of the weights at the rows."""
    scale: float
    """Of its variance."""
    landmarks: dict[str, np.ndarray] | None
    """By neighbors: the "root" that takes covariances with the first rows to features, the variance or
    "spread" of their weights, and the weights that the "residuals" and the "white" design give them."""
    rivals: list[dict[str, Any]]
    """Other values of the "kernel", each with its "coefficients"."""

    def mean(self, x: Array) -> Array:
        """(q, k)"""
        if self.coefficients is None:
            return self.moments(x)[0]
        return self._between(self._embed(x), self._rows) @ self.coefficients.T

    def moments(self, x: Array) -> tuple[Array, Array, Array]:
        """The mean (q, k), the variance (q, 1), and what it takes from the whitened design (q, p)."""
        embedded, kernel = self._embed(x), self.kernel
        prior = kernel["variance"] + kernel["wide_variance"] + kernel["seasons"].sum() + self._nugget(embedded)
        prior = prior + sum((part * part).sum(-1, keepdims=True) for part in embedded.effects)
        prior = prior * math.prod(each * each for each in embedded.time[1:])
        if self.coefficients is not None:
            cross = self._between(embedded, self._rows)
            half = cross @ self._root
            variance = np.maximum(prior - (half * half).sum(-1, keepdims=True), 0)
            mean = cross @ self.coefficients.T
            for change in (rival.mean(x) - mean for rival in self._rivals):
                variance = variance + change * change
            return mean, self.scale * variance, half @ (self._root.T @ self.white)
        near = self._nearest(embedded.coordinates.real)
        cross = self._between(embedded.at(np.s_[:, None]), self._rows.at(near))
        if self.landmarks:
            own, theirs = self._features(embedded), self._row_features[near]
            cross, prior = cross - own[:, None] @ theirs.swapaxes(1, 2), prior - (own * own).sum(1, keepdims=True)
        weights = np.linalg.solve(self._covariance(near), cross.swapaxes(1, 2)).swapaxes(1, 2)
        mean, taken = ((weights @ each[near])[:, 0] for each in (self.residuals.T, self.white))
        variance = np.maximum(prior - (weights * cross).sum(-1), 0)
        if far := self.landmarks:
            left = own - (weights @ theirs)[:, 0]
            mean, taken = mean + left @ far["residuals"], taken + left @ far["white"]
            variance = variance + (left * left) @ far["spread"][:, None]
        return mean, self.scale * variance, taken

    def _embed(self, x: Array) -> _Embedded:
        kernel = self.kernel
        numbers, d = np.array(kernel["numbers"], int), len(kernel["unit"])
        levels, select = np.setdiff1d(np.arange(d), numbers), np.diag(kernel["unit"] / kernel["lengthscale"])
        if d == 2:
            first, second = np.append(numbers, levels)
            slant, turn = float(kernel["slant"]), np.eye(2)
            turn[[first, second], second] = np.array([-slant, 1]) / math.sqrt(1 - slant**2)
            select = select @ turn
        z, parts = 0, []
        if len(levels):
            indicators = (x.take(levels, 1) - kernel["ends"][0, levels]) / kernel["unit"][levels]
            z, parts = indicators @ select[levels], [indicators * np.sqrt(kernel["effect"][levels])]
        if len(numbers):
            knots, steps, ends, unit, warp, effect = (
                kernel[name][..., numbers] for name in ("knots", "steps", "ends", "unit", "warp", "effect")
            )
            numeric = x.take(numbers, 1)
            plain = (numeric - knots[len(knots) // 2]) / unit
            below = np.maximum((numeric.reshape((-1, 1, len(numbers))) - knots) / steps, -500)
            rank = (1 / (1 + np.exp(0 - below))).sum(1) / len(knots)
            beyond = (np.maximum(numeric - ends[1], 0) - np.maximum(ends[0] - numeric, 0)) / unit
            z = z + ((1 - warp) * plain + warp * (math.sqrt(12) * (rank - 0.5) + beyond)) @ select[numbers]
            if kernel["has_curves"]:
                k = np.arange(1.0, HARMONICS + 1)[:, None]
                curves = np.sin(math.pi * (k * rank.reshape((-1, 1, len(numbers))) + 0.5)) * (np.sqrt(effect) / k)
                parts.append(curves.reshape((-1, HARMONICS * len(numbers))))
                parts += [each / np.sqrt(9 + each * each) * (1.5 * np.sqrt(effect)) for each in (plain, beyond)]
        if kernel["time_column"] is None:
            return _Embedded(z, parts, [])
        j = np.array([kernel["time_column"]])
        time = (x.take(j, 1) - kernel["knots"][len(kernel["knots"]) // 2, j]) / kernel["unit"][j]
        size = np.exp(kernel["growth"] * time / np.sqrt(1 + time * time / GROWTH_REACH**2))
        return _Embedded(
            z, [*parts, *(np.sqrt(kernel["trend"]) * each for each in (time, 0 * time + 1))], [time, size]
        )

    def _between(self, one: _Embedded, other: _Embedded) -> Array:
        kernel = self.kernel
        a, b, nu = one.coordinates, other.coordinates.swapaxes(-1, -2), kernel["nu"]
        norms = (a * a).sum(-1, keepdims=True) + (b * b).sum(-2, keepdims=True)
        if (d := b.shape[-2]) > 3 and nu > 0.5:
            squares = np.maximum(norms - (2 * a) @ b, 0)
        else:
            gaps = [a.take(np.array([j]), -1) - b[..., j : j + 1, :] for j in range(d)]
            squares = sum(gap * gap for gap in gaps)
        same = SAME * (norms + 1) >= squares
        if nu == math.inf:
            correlation = np.exp(-0.5 * squares)
        else:
            r = np.sqrt(2 * nu * squares + 1e-40)
            correlation = (1 + r * (nu > 1) + r * r * (nu > 2) / 3) * np.exp(0 - r)
        covariance = kernel["variance"] * correlation + self._nugget(one) * same
        for mine, theirs in zip(one.effects, other.effects, strict=True):
            covariance = covariance + mine @ theirs.swapaxes(-1, -2)
        if kernel["wide_variance"]:
            covariance = covariance + kernel["wide_variance"] * np.exp(
                np.sqrt(squares + 1e-40) / -kernel["wide_ratio"]
            )
        if not one.time:
            return covariance
        gap = one.time[0] - other.time[0].swapaxes(-1, -2)
        fading = np.sqrt(gap * gap + 1e-40) / -kernel["memory"]
        for period, season, width in zip(
            kernel["periods"], kernel["seasons"], kernel["season_widths"], strict=True
        ):
            phase = np.sin(math.pi / period * gap) / width
            covariance = covariance + season * np.exp(fading - 2 * phase * phase)
        return one.time[1] * covariance * other.time[1].swapaxes(-1, -2)

    def _nugget(self, embedded: _Embedded) -> Array:
        kernel = self.kernel
        if not kernel["blank"].any():
            return kernel["nugget"]
        levels = np.setdiff1d(np.arange(len(kernel["unit"])), kernel["numbers"])
        return (
            embedded.effects[0] @ (kernel["blank"][levels] / np.sqrt(kernel["effect"][levels]))[:, None]
            + kernel["nugget"]
        )

    def _covariance(self, index: np.ndarray) -> np.ndarray:
        points, diagonal = self._rows.at(index), (..., *np.diag_indices(index.shape[-1]))
        covariance = self._between(points, points)
        covariance[diagonal] += JITTER * covariance[diagonal] + self.noise[index]
        if self.groups is not None:
            covariance += self.shared * (self.groups[index][..., None] == self.groups[index][..., None, :])
        if self.landmarks:
            features = self._row_features[index]
            covariance -= features @ features.swapaxes(-1, -2)
        return covariance

    def _features(self, embedded: _Embedded) -> np.ndarray:
        assert self.landmarks is not None
        root = self.landmarks["root"]
        return self._between(embedded, self._rows.at(np.s_[: len(root)])) @ root

    @cached_property
    def _row_features(self) -> np.ndarray:
        parts = (np.s_[start : start + 2048] for start in range(0, len(self.X), 2048))
        return np.concatenate([self._features(self._rows.at(part)) for part in parts])

    @cached_property
    def _rivals(self) -> list["BackgroundFormulas"]:
        return [replace(self, **each) for each in self.rivals]

    @cached_property
    def _rows(self) -> _Embedded:
        return self._embed(self.X)

    @cached_property
    def _root(self) -> np.ndarray:
        # SciPy is imported only here and below, so that the mean of an exact background needs NumPy alone.
        from scipy.linalg import solve_triangular

        tril = np.linalg.cholesky(self._covariance(np.arange(len(self.X))))
        return solve_triangular(tril, np.eye(len(tril)), lower=True).T

    @cached_property
    def _nearest(self) -> Callable[[np.ndarray], np.ndarray]:
        from scipy.spatial import KDTree

        tree, count = KDTree(with_ties_broken(self._rows.coordinates)), min(len(self.X), self.n_neighbors or 1)
        return lambda points: tree.query(np.pad(points, [(0, 0), (0, 1)]), count)[1].reshape(-1, count)


def with_ties_broken(points: np.ndarray) -> np.ndarray:
    """Coordinates (n, d + 1) for a search of neighbors, in which a query's last one is 0.

    On a grid many rows are equally near, and rounding would choose among them. The further coordinate prefers the
    earlier row, by a hundredth of the rows' spacing at most.
    """
    n, d = points.shape
    spacing = np.sqrt(points.var(0).mean()) * n ** (-1 / d)
    return np.c_[points, 0.01 * spacing * np.sqrt(np.arange(n) / n)]
