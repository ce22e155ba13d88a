"""A background's predictions in NumPy. Unless it is by neighbors, they use only what ONNX can record."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

Array = Any
HARMONICS = 12
SAME = 1e-13
"""Rows are equal if their squared distance is under this share of their squared norms, which is its rounding."""

JITTER = 1e-10
"""Of the diagonal. A Gaussian kernel on 4,000 rows without noise can then be factored."""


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

    def mean(self, x: Array) -> Array:
        """(q, 1)"""
        if self.coefficients is None:
            return self.moments(x)[0]
        return self._between(self._embed(x), self._rows) @ self.coefficients[:, None]

    def moments(self, x: Array) -> tuple[Array, Array, Array]:
        """The mean and the variance (q, 1), and what it takes from the whitened design (q, p)."""
        embedded = self._embed(x)
        prior = self.kernel["variance"] + self.kernel["wide_variance"] + self._nugget(embedded)
        prior = prior + sum((part * part).sum(-1, keepdims=True) for part in embedded[1:])
        if self.coefficients is not None:
            cross = self._between(embedded, self._rows)
            half = cross @ self._root
            mean, explained = cross @ self.coefficients[:, None], (half * half).sum(-1, keepdims=True)
            taken = half @ (self._root.T @ self.white)
        else:
            near = self._nearest(embedded[0].real)
            points = [part[near] for part in self._rows]
            cross = self._between([part[:, None] for part in embedded], points)
            weights = np.linalg.solve(self._covariance(near, points), cross.swapaxes(1, 2)).swapaxes(1, 2)
            mean, explained = (weights @ self.residuals[near, None])[:, 0], (weights * cross).sum(-1)
            taken = (weights @ self.white[near])[:, 0]
        return mean, self.scale * np.maximum(prior - explained, 0), taken

    def _embed(self, x: Array) -> list[Array]:
        """The coordinates, and then groups of the effects' features."""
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
        return [z, *parts]

    def _between(self, one: list[Array], other: list[np.ndarray]) -> Array:
        a, b, nu = one[0], other[0].swapaxes(-1, -2), self.kernel["nu"]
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
        effects = sum(mine @ theirs.swapaxes(-1, -2) for mine, theirs in zip(one[1:], other[1:], strict=True))
        if self.kernel["wide_variance"]:
            effects = effects + self.kernel["wide_variance"] * np.exp(
                0 - np.sqrt(squares + 1e-40) / self.kernel["wide_ratio"]
            )
        return self.kernel["variance"] * correlation + self._nugget(one) * same + effects

    def _nugget(self, embedded: list[Array]) -> Array:
        kernel = self.kernel
        if not kernel["blank"].any():
            return kernel["nugget"]
        levels = np.setdiff1d(np.arange(len(kernel["unit"])), kernel["numbers"])
        return (
            embedded[1] @ (kernel["blank"][levels] / np.sqrt(kernel["effect"][levels]))[:, None] + kernel["nugget"]
        )

    def _covariance(self, index: np.ndarray, points: list[np.ndarray]) -> np.ndarray:
        covariance, diagonal = self._between(points, points), np.arange(index.shape[-1])
        if self.groups is not None:
            covariance += self.shared * (self.groups[index][..., None] == self.groups[index][..., None, :])
        covariance[..., diagonal, diagonal] = (1 + JITTER) * covariance[..., diagonal, diagonal] + self.noise[
            index
        ]
        return covariance

    @cached_property
    def _rows(self) -> list[np.ndarray]:
        return self._embed(self.X)

    @cached_property
    def _root(self) -> np.ndarray:
        # SciPy is imported only here and below, so that the mean of an exact background needs NumPy alone.
        from scipy.linalg import solve_triangular

        tril = np.linalg.cholesky(self._covariance(np.arange(len(self.X)), self._rows))
        return solve_triangular(tril, np.eye(len(tril)), lower=True).T

    @cached_property
    def _nearest(self) -> Callable[[np.ndarray], np.ndarray]:
        from scipy.spatial import KDTree

        tree, count = KDTree(with_ties_broken(self._rows[0])), min(len(self.X), self.n_neighbors or 1)
        return lambda points: tree.query(np.pad(points, [(0, 0), (0, 1)]), count)[1].reshape(-1, count)


def with_ties_broken(points: np.ndarray) -> np.ndarray:
    """Coordinates (n, d + 1) for a search of neighbors, in which a query's last one is 0.

    On a grid many rows are equally near, and rounding would choose among them. The further coordinate prefers the
    earlier row, by a hundredth of the rows' spacing at most.
    """
    n, d = points.shape
    spacing = np.sqrt(points.var(0).mean()) * n ** (-1 / d)
    return np.c_[points, 0.01 * spacing * np.sqrt(np.arange(n) / n)]
