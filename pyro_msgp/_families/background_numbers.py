"""The free numbers of the default background's kernel: their priors, and how its parameters follow from them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.dataset import Dataset
from .._runtime.encoding import Encoding
from .background import BackgroundKernel
from .calendar import Calendar

SHARED = "groups"
"""The variance of what the rows of a group have in common."""

_FIELD_INPUTS = 3
_CURVED_VALUES = 500_000
"""The most inputs, in all rows, that get curves. Each takes fourteen numbers."""


class Spread(NamedTuple):
    """The normal prior of some free numbers: they lie ``std`` around their mean, and that ``common``."""

    median: float
    std: float
    common: float | None = None

    def covariance(self, count: int, like: Tensor) -> Tensor:
        independent = torch.diag(like.new_full((count,), self.std**2))
        return independent if self.common is None else independent + self.common**2 - self.std**2 / count


SPREADS = {
    # Logarithms. Lengths are in the input's own spread, and variances are shares of that of y.
    "lengthscale": Spread(0.0, 1.5, 2.5),
    "effect": Spread(-5.0, 2.0, 2.5),
    "variance": Spread(0.0, 2.0),
    "wide_variance": Spread(-1.0, 3.0),
    "wide_ratio": Spread(2.0, 2.0),
    "blank": Spread(-3.0, 3.0),
    SHARED: Spread(-2.0, 2.0),
    "trend": Spread(-2.0, 2.0),
    "seasons": Spread(-2.0, 2.0),
    "season_widths": Spread(0.0, 0.7),
    "memory": Spread(3.0, 1.5),
    # Log odds, an inverse hyperbolic tangent, and a plain rate.
    "warp": Spread(-1.0, 2.0),
    "slant": Spread(0.0, 0.5),
    "growth": Spread(0.0, 0.3),
}
"""Lengthscales lie around a common one, and so do effects. Few rows then leave them alike."""

COARSE_SPREADS = SPREADS | {"lengthscale": Spread(0.0, 1.0, 1.0), "effect": Spread(-3.0, 1.0, 1.5)}
"""For classes and counts, whose rows tell less."""


FINE, ADDITIVE = {"lengthscale": -2.5}, {"lengthscale": -1.0, "variance": -1.0, "effect": 2.0}
"""Starts, as steps from the medians. From those, fine detail can pass for noise, and among many inputs a large
smooth field can stand in for their own effects."""


class Free(NamedTuple):
    """How one of the kernel's parameters follows from so many free numbers."""

    size: int
    value: Callable[[Tensor], Tensor]
    shift: float = 0.0
    """Of their median."""
    follows: str | None = None
    """The parameter whose numbers it takes, if it has none of its own."""


def default_kernel(data: Dataset, distinct: Tensor, scale: Tensor) -> tuple[BackgroundKernel, dict[str, Free]]:
    """For a function of the variance ``scale``, and some ``distinct`` rows. A category counts as one input."""
    X, categories, calendar = data.X, data.encoding.levels if data.encoding else (), Calendar.of(data)
    source = torch.arange(X.shape[1], device=X.device)
    for columns in categories:
        source[list(columns)] = columns[0]
    inputs, source = source.unique(return_inverse=True)
    d, levels = len(inputs), [j for columns in categories for j in columns]
    kernel = BackgroundKernel.for_rows(distinct, levels, has_curves=d > 1 and data.count * d <= _CURVED_VALUES)
    unit, has_effect, is_warped = kernel.unit, kernel.has_effect, torch.ones_like(kernel.unit)
    is_field = int(X.shape[1] <= _FIELD_INPUTS)

    def variance(z: Tensor) -> Tensor:
        return scale * z[0].exp()

    # Distances grow as √d. One or two inputs can show finer detail than their spread.
    free = {
        "lengthscale": Free(d, lambda z: unit * z[source].exp(), 0.5 * math.log(d) - (d <= 2)),
        "variance": Free(1, variance),
        "warp": Free(d, lambda z: is_warped * z[source].sigmoid()),
        "effect": Free(d * bool(has_effect.any()), lambda z: scale * has_effect * z[source].exp()),
        "slant": Free(int(X.shape[1] == 2), lambda z: 0.99 * z[0].tanh()),
        "wide_variance": Free(is_field, variance),
        "wide_ratio": Free(is_field, lambda z: 1 + z[0].exp()),
    }
    if data.encoding and any(counts := _blanks(data.encoding)):
        free["blank"] = Free(1, lambda z: variance(z) * unit.new_tensor(counts[:-1]))
        free["nugget"] = Free(0, lambda z: variance(z) * counts[-1], follows="blank")
    if calendar is not None:
        is_warped[calendar.column], count = 0, len(calendar.periods)
        periods, nothing = unit.new_tensor(calendar.periods) / unit[calendar.column], unit.new_zeros(count)
        kernel = kernel.with_values(
            time_column=calendar.column, periods=periods, seasons=nothing, season_widths=nothing + 1
        )
        free |= {
            "trend": Free(1, variance),
            "growth": Free(1, lambda z: z[0]),
            "seasons": Free(count, lambda z: scale * z.exp()),
            "season_widths": Free(count, torch.exp),
            "memory": Free(min(1, count), lambda z: z[0].exp()),
        }
    return kernel, free


def _blanks(encoding: Encoding) -> list[int]:
    """A row's number of blank categories is these times its encoded columns and a 1."""
    counts = [0] * (len(encoding.mean) + 1)
    for column, at in zip(encoding.columns, encoding.places, strict=True):
        if "" not in column.get("levels", ()):
            continue
        # The blank is the first level. Of two levels, only the second has an indicator.
        if len(at) > 1:
            counts[at[0]] = 1
        else:
            counts[at[0]] = -1
            counts[-1] += 1
    return counts
