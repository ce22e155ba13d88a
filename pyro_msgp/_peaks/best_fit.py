"""The least-squares fit of a spectrum's highest peaks, which shows how well their shape suits it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize

from .misfit import CORE, MOST, Envelopes
from .shapes import SHAPES, Form

_FREE = 6
"""The peaks whose places and widths are fitted. Of the others, only the heights are."""

CENTER, LOG_WIDTH, SHARE, TAIL, LEAN = range(5)


class Fitted(NamedTuple):
    peaks: np.ndarray
    """(m, 5)"""
    residuals: np.ndarray
    envelopes: Envelopes
    cost: float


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
        m, widths = len(start), np.exp(start[:, LOG_WIDTH])
        # Which entries of the peaks each number moves, and how far.
        moves = [
            np.outer(np.eye(m)[k], np.eye(5)[j]) * (widths[k] if j == CENTER else 1)
            for k in range(m)
            for j in (CENTER, LOG_WIDTH, *([SHARE] if self.shape == "voigt" else []))
        ]
        moves += [
            np.outer(np.ones(m), np.eye(5)[j])
            for j in {"auto": [SHARE, TAIL, LEAN], "skewed": [TAIL]}.get(self.shape, [])
        ]

        def peaks_at(steps: np.ndarray) -> np.ndarray:
            peaks = start + np.tensordot(steps, np.reshape(moves, (len(moves), m, 5)), 1)
            peaks[:, SHARE] = np.abs(peaks[:, SHARE]).clip(max=1)
            peaks[:, LEAN] = peaks[:, LEAN].clip(-0.9, 0.9)
            return peaks

        steps = np.zeros(len(moves))
        if m:
            steps = optimize.least_squares(
                lambda z: self._solved(peaks_at(z))[0], steps, bounds=(-3, 3), max_nfev=30, ftol=1e-4
            ).x
        peaks = peaks_at(steps)
        residuals, heights = self._solved(peaks)
        every, heights = (
            np.concatenate([peaks, self.peaks[~self.is_free]]),
            np.append(heights, self.heights[~self.is_free]),
        )
        envelopes = Envelopes.of(
            self._distances(every), heights[:, None].clip(-np.ptp(self.y), np.ptp(self.y)), self._profiles(every)
        )
        return Fitted(peaks, residuals * self.std, envelopes, float(residuals @ residuals))

    def _solved(self, peaks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The standardized residuals and the heights."""
        both = (np.concatenate([self._profiles(peaks), self.y[None]]) / self.std).T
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
