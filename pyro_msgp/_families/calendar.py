"""The seasons of a series, from its dates and its periodogram."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage, signal
from torch import Tensor

from .._core.dataset import Dataset
from .._runtime.checks import DATE

_ROWS = 2000
"""The latest times, which the periodogram reads."""
_FEWEST_TIMES, _OVERSAMPLING = 8, 8
_STANDS_OUT = 30.0
"""A peak's power over the median around it. A false season costs little, since its variance is fitted."""
CALENDAR = {"daily": 1.0, "weekly": 7.0, "yearly": 365.25}


@dataclass(frozen=True)
class Calendar:
    """The seasons that a series may have. Whether it has them is left to the fit of their variances."""

    column: int
    """The first of a table's columns that holds dates."""
    periods: list[float]
    """In the units of the rows."""

    @classmethod
    def of(cls, data: Dataset) -> "Calendar | None":
        """Those of a day, a week and a year that the dates can show, and any other clear cycle."""
        encoding = data.encoding
        if encoding is None or DATE not in (kinds := [column["kind"] for column in encoding.columns]):
            return None
        (j,) = encoding.places[kinds.index(DATE)]
        times, place, counts = data.X[:, j].unique(return_inverse=True, return_counts=True)
        if len(times) < _FEWEST_TIMES:
            return None
        # Whatever units the rows are in, the encoding has the range of the dates in days.
        span, spacing = float(times[-1] - times[0]), float(times.diff().median())
        days = float(encoding.bounds[1, j] - encoding.bounds[0, j]) / span
        periods = [each / days for each in CALENDAR.values() if 1.9 * spacing < each / days < span / 1.5]
        means = torch.zeros_like(times).index_add(0, place, data.y) / counts
        return cls(j, periods + _cycle(times - times[0], means, periods))


def _cycle(x: Tensor, y: Tensor, known: list[float]) -> list[float]:
    """The period of the periodogram's highest peak above its surroundings, if that is no known one's harmonic."""
    times, values = (each[-_ROWS:].cpu().numpy() for each in (x, y))
    span = times[-1] - times[0]
    cycles = np.arange(3, span / np.median(np.diff(times)) / 2.2, 1 / _OVERSAMPLING)[: _OVERSAMPLING * _ROWS]
    if len(cycles) < 10 * _OVERSAMPLING:
        return []
    values = values - np.polynomial.Polynomial.fit(times, values, 2)(times)
    tapered = values * np.sin(np.pi * (times - times[0]) / span)
    power = signal.lombscargle(times - times[0], tapered, 2 * np.pi * cycles / span)
    ratios = power / (ndimage.median_filter(power, 20 * _OVERSAMPLING + 1, mode="mirror") + 1e-300)
    for period in known:
        harmonics = cycles * period / span
        ratios[np.abs(harmonics - harmonics.round()) * span / period < 2.5] = 0
    best = ratios.argmax()
    return [float(span / cycles[best])] if ratios[best] > _STANDS_OUT else []
