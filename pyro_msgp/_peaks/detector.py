"""What a detector gets wrong: single bad points, and points at its ceiling or its floor."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from .._objectives.outliers import MAD, in_wide_part

_FINEST = 1e-6
"""The least noise, as a share of the targets' range."""
_AROUND = 3
"""The points on each side from which a bad one is predicted."""
_ROUGHNESS = {1: 3.0, 2: 8.0}
"""By the length of a run: what multiplies its neighbors' own distance from a parabola. A Gaussian peak of any
height then passes, if its full width is over 1.2 spacings."""
_PLAIN = 30.0
"""In deviations. Larger errors count as this, or one huge spike would hide the modest ones."""
_FLAT = 3
"""So many neighbors at the very same extreme are no accident."""


def bad_points(x: np.ndarray, y: np.ndarray, variance: np.ndarray | None, sign: str) -> np.ndarray:
    """(n,), for ascending x: spikes and dead pixels, in runs of one or two, too narrow for a peak.

    The ``variance`` is the least noise of each point, if that is known. ``sign`` is that of the peaks.
    """
    is_bad = np.zeros(len(x), bool)
    for length, roughness in _ROUGHNESS.items():
        kept = np.flatnonzero(~is_bad)
        if len(kept) < 4 * _AROUND + length:
            break
        errors, leverage, scatter = _left_out(x[kept], y[kept], length)
        noise = (MAD * np.median(np.abs(errors[:, 0]) / np.sqrt(1 + leverage[:, 0]))) ** 2
        # Where most steps are zero, the targets were rounded or clipped.
        steps = np.abs(np.diff(y))
        noise = max(noise, steps[steps > 0].min(initial=np.ptp(y) + 1) ** 2, (_FINEST * np.ptp(y)) ** 2)

        if variance is not None:
            noise = np.maximum(noise, variance[kept][: len(errors)])
        may_be_peak = {"positive": errors[:, 0] > 0, "negative": errors[:, 0] < 0}.get(sign, True) | (length > 1)
        spread = np.maximum(noise, scatter) + may_be_peak * roughness**2 * (scatter - 3 * noise).clip(min=0)
        z = errors / np.sqrt(spread[:, None] * (1 + leverage))
        # A run counts by its best point, and all must stray the same way.
        first = np.flatnonzero(in_wide_part(np.maximum(z.min(1), -z.max(1)).clip(0, _PLAIN)))
        is_bad[kept[first[:, None] + np.arange(length)]] = True
    return is_bad


def _left_out(x: np.ndarray, y: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each run: its errors from a parabola through the points around, their leverage, and those points' own
    variance about it."""
    runs = np.arange(len(x) - length + 1)[:, None] + np.arange(length)
    window = (runs[:, :1] - _AROUND).clip(0, len(x) - length - 2 * _AROUND) + np.arange(length + 2 * _AROUND)
    around = window[(window < runs[:, :1]) | (window > runs[:, -1:])].reshape(len(runs), -1)
    unit = x[window[:, -1:]] - x[window[:, :1]] + 1e-300
    theirs, own = (((x[each] - x[runs[:, :1]]) / unit)[..., None] ** np.arange(3) for each in (around, runs))
    inverse = np.linalg.pinv(theirs)
    coefficients = inverse @ y[around, None]
    scatter = np.square(y[around] - (theirs @ coefficients)[..., 0]).sum(1) / (2 * _AROUND - 3)
    return y[runs] - (own @ coefficients)[..., 0], np.square(own @ inverse).sum(-1), scatter


class Censoring(NamedTuple):
    """Points that say only that the signal was at least, or at most, so large."""

    side: np.ndarray
    """(n,): 1 at the ceiling, −1 at the floor, and 0 elsewhere."""

    @classmethod
    def of(cls, y: np.ndarray, has_counts: bool) -> "Censoring":
        """For targets in the order of x. A value that rounding repeats as often as its neighbors is no limit."""
        values, counts = np.unique(y, return_counts=True)
        side = np.zeros(len(y))
        for sign, end, inner in [(1, -1, counts[-4:-1]), (-1, 0, counts[1:4])][: 1 if has_counts else 2]:
            is_at = y == values[end]
            is_flat = np.convolve(is_at, np.ones(_FLAT), "valid").max() == _FLAT
            if len(values) > 4 and is_flat and counts[end] >= _FLAT * inner.max():
                side[is_at] = sign
        return cls(side)

    def completed(
        self, y: np.ndarray, mean: np.ndarray, std: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The targets with a draw of each censored one, and a further variance for each.

        That is large where the ``mean`` lies far beyond the limit, since such a point says next to nothing.
        """
        at, targets = self.side != 0, y.copy()
        side, beyond = self.side[at], (self.side * (mean - y)).clip(min=0)
        least = side * (y - mean)[at] / std[at]
        targets[at] = mean[at] + side * std[at] * stats.truncnorm.ppf(
            random.uniform(size=len(side)), least, np.inf
        )
        return targets, (beyond**2 / std).clip(max=10 * np.ptp(y)) ** 2
