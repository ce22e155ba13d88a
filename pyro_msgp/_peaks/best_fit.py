"""The least-squares fit of a spectrum's highest peaks, which shows how well their shape suits it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize
from scipy.sparse import csgraph

from .misfit import CORE, MOST, Envelopes
from .shapes import SHAPES, Form

_FREE = 6
"""The peaks whose places and widths are fitted. Of the others, only the heights are."""

_NUDGE = 1e-7
_CLEAR, _LESS = 25.0, 0.25
"""What a lean must take from the χ² under the peaks: at least, and as a share."""

CENTER, LOG_WIDTH, SHARE, TAIL, LEAN = range(5)


class Fitted(NamedTuple):
    peaks: np.ndarray
    """(m, 5)"""
    residuals: np.ndarray
    envelopes: Envelopes
    cost: float


def make_one_hump(peaks: np.ndarray) -> np.ndarray:
    """(m, m): the pairs of like widths that are under half a width apart."""
    widths, apart = np.exp(peaks[:, LOG_WIDTH]), np.abs(peaks[:, CENTER, None] - peaks[:, CENTER])
    wider, narrower = np.maximum.outer(widths, widths), np.minimum.outer(widths, widths)
    return (apart < 0.5 * wider) & (wider < 4 * narrower) & ~np.eye(len(peaks), dtype=bool)


@dataclass(frozen=True)
class BestFit:
    """``peaks`` (m, 5) are those of one draw, and have these ``heights``. ``baseline`` has its columns."""

    shape: str
    x: np.ndarray
    y: np.ndarray
    std: np.ndarray
    baseline: np.ndarray
    peaks: np.ndarray
    heights: np.ndarray

    @cached_property
    def is_free(self) -> np.ndarray:
        """A low peak must stay where it is, or it would move into a high one to mend that one's shape."""
        sizes = np.abs(self.heights)
        return (sizes > 3 * MOST * sizes.max(initial=0)) & ((-sizes).argsort().argsort() < _FREE)

    @cached_property
    def _held(self) -> np.ndarray:
        """An orthonormal basis of what the baseline and the other peaks can make."""
        others, free = self.peaks[~self.is_free], self.peaks[self.is_free]
        # A low peak on a high one is the very misfit that is to be measured.
        is_apart = (np.abs(others[:, CENTER, None] - free[:, CENTER]) > CORE * np.exp(free[:, LOG_WIDTH])).all(1)
        columns = np.concatenate([self.baseline, self._profiles(others[is_apart])])
        return np.linalg.qr((columns / self.std).T)[0]

    def merged(self) -> "BestFit":
        """With one peak for each hump, which has its parts' mean and variance."""
        count, humps = csgraph.connected_components(
            make_one_hump(self.peaks) & (np.outer(self.heights, self.heights) > 0)
        )
        if count == len(self.peaks):
            return self
        centers, widths = self.peaks[:, CENTER], np.exp(self.peaks[:, LOG_WIDTH])
        areas = (humps == np.arange(count)[:, None]) * self.heights * widths
        peaks, shares = self.peaks[np.abs(areas).argmax(1)], areas / areas.sum(1, keepdims=True)
        peaks[:, CENTER] = shares @ centers
        squares = widths**2 + 8 * np.log(2) * (centers - peaks[:, CENTER, None]) ** 2
        peaks[:, LOG_WIDTH] = np.log((shares * squares).sum(1)) / 2
        return replace(self, peaks=peaks, heights=areas.sum(1) / np.exp(peaks[:, LOG_WIDTH]))

    def best(self) -> Fitted:
        """A peak without a tail has no slope toward one, so each side is tried."""
        starts = [self.peaks[self.is_free]]
        if self.shape in ("auto", "skewed") and len(starts[0]) and abs(starts[0][0, TAIL]) < 0.5:
            starts += [_with_tail(starts[0], tail) for tail in (-0.7, 0.7)]
        return min(map(self._from, starts), key=lambda each: each.cost)

    def with_one_more(self, fitted: Fitted) -> Fitted:
        """The peak with the largest residuals, split in two."""
        peaks = fitted.peaks
        worst = (np.abs(self._distances(peaks)) < 1) @ np.square(fitted.residuals / self.std)
        k, starts = worst.argmax(), []
        for tail in (peaks[0, TAIL], 0.0):
            pair = (
                peaks[[k, k]]
                + np.outer([-1, 1], [0.25 * np.exp(peaks[k, LOG_WIDTH]), 0, 0, 0, 0])
                - [0, 0.15, 0, 0, 0]
            )
            starts.append(_with_tail(np.concatenate([np.delete(peaks, k, 0), pair]), tail))
        return min(map(self._from, starts), key=lambda each: each.cost)

    def _from(self, start: np.ndarray) -> Fitted:
        """Upright, unless a lean does clearly better."""
        upright = self._refined(start * (np.arange(start.shape[1]) != LEAN), [SHARE, TAIL])
        if self.shape != "auto" or not len(start):
            return upright
        leaning = self._refined(np.c_[upright.peaks[:, :LEAN], start[:, LEAN]], [SHARE, TAIL, LEAN])
        under = upright.envelopes.core > 0
        before, after = (np.square(each.residuals / self.std)[under].sum() for each in (upright, leaning))
        return leaning if before - after > max(_CLEAR, _LESS * before) else upright

    def _refined(self, start: np.ndarray, form: list[int]) -> Fitted:
        m, widths = len(start), np.exp(start[:, LOG_WIDTH])
        # Which entries of the peaks each number moves, and how far.
        moves = [
            np.outer(np.eye(m)[k], np.eye(5)[j]) * (widths[k] if j == CENTER else 1)
            for k in range(m)
            for j in (CENTER, LOG_WIDTH, *([SHARE] if self.shape == "voigt" else []))
        ]
        moves += [np.outer(np.ones(m), np.eye(5)[j]) for j in {"auto": form, "skewed": [TAIL]}.get(self.shape, [])]

        def peaks_at(steps: np.ndarray) -> np.ndarray:
            peaks = start + np.tensordot(steps, np.reshape(moves, (len(moves), m, 5)), 1)
            peaks[:, SHARE] = np.abs(peaks[:, SHARE]).clip(max=1)
            peaks[:, LEAN] = peaks[:, LEAN].clip(-0.9, 0.9)
            return peaks

        def slopes(steps: np.ndarray) -> np.ndarray:
            """By differences, from one evaluation of all the shapes, which is nearly all overhead."""
            nudged = np.concatenate(
                [peaks_at(steps + each) for each in _NUDGE * np.eye(len(steps) + 1, len(steps), -1)]
            )
            first, *others = (self._solved(each)[0] for each in self._profiles(nudged).reshape(-1, m, len(self.x)))
            return (np.array(others) - first).T / _NUDGE

        def residuals_at(steps: np.ndarray) -> np.ndarray:
            return self._solved(self._profiles(peaks_at(steps)))[0]

        steps = np.zeros(len(moves))
        if m:
            steps = optimize.least_squares(residuals_at, steps, slopes, (-3, 3), max_nfev=30, ftol=2e-4).x

        peaks = peaks_at(steps)
        residuals, heights = self._solved(self._profiles(peaks))
        every, heights = (
            np.concatenate([peaks, self.peaks[~self.is_free]]),
            np.append(heights, self.heights[~self.is_free]),
        )
        envelopes = Envelopes.of(
            self._distances(every), heights[:, None].clip(-np.ptp(self.y), np.ptp(self.y)), self._profiles(every)
        )
        return Fitted(peaks, residuals * self.std, envelopes, float(residuals @ residuals))

    def _solved(self, profiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The standardized residuals and the heights."""
        both = (np.concatenate([profiles, self.y[None]]) / self.std).T
        both -= self._held @ (self._held.T @ both)
        heights = np.linalg.lstsq(both[:, :-1], both[:, -1])[0]
        return both[:, -1] - both[:, :-1] @ heights, heights

    def _distances(self, peaks: np.ndarray) -> np.ndarray:
        return (self.x - peaks[:, CENTER, None]) / np.exp(peaks[:, LOG_WIDTH, None])

    def _profiles(self, peaks: np.ndarray) -> np.ndarray:
        z, *form = map(torch.from_numpy, (self._distances(peaks), *peaks.T[SHARE:, :, None]))
        return SHAPES[self.shape].profile(z, Form(*form)).numpy()


def _with_tail(peaks: np.ndarray, tail: float) -> np.ndarray:
    return np.where(np.arange(peaks.shape[1]) == TAIL, tail, peaks)
