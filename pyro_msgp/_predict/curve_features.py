"""The peaks and dips of the whole curve, for one input: found in each draw, and matched across the draws.

A basis function is a building block, and a feature may take several. Under a link, its width is not even on the
scale of the response. So these are measured on the curve itself.
"""

import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.isolation import seeded
from .matching import recurring
from .posterior import Posterior
from .predictive import MAX_JOINT, Predictive
from .sampling import draws_of_the_mean

if TYPE_CHECKING:
    from pandas import DataFrame

Link = Callable[[Tensor], Tensor]
_MAP_DRAWS = 1000
_FEWEST_POINTS, _POINTS_EACH = 1000, 5
"""Of the grid: at least, and in the narrowest basis function's deviation. A width is then right to 0.3%."""
_CLEAR = 2.0
"""A peak counts if it rises by this many posterior deviations of the curve. Lower ones are a draw's own
ripples."""
_NEGLIGIBLE = 0.002
"""It must also rise by this share of the curve's range. A chromatogram's rounded counts gave 19 peaks of
0.0008."""
_FOOT = 2.0
"""An area ends at most so many full widths beyond the half height. That is all of a Gaussian's."""


class Feature(NamedTuple):
    center: float
    height: float
    fwhm: float
    area: float


def feature_tables(
    posterior: Posterior, extent: tuple[float, float], link: Link | None, least: float
) -> "tuple[DataFrame, DataFrame]":
    """The features that are in a share of at least ``least`` of the draws, and their values in each draw."""
    # Importing pandas takes a second.
    from pandas import concat

    grid = _grid(posterior, extent)
    curves, x = _curves(posterior, grid[:, None], link).cpu().numpy(), grid.cpu().numpy()
    if curves.ndim == 2:
        return _tables(x, curves, least)
    names = posterior.output_names or range(curves.shape[1])
    by_output = {name: _tables(x, curves[:, k], least) for k, name in enumerate(names)}
    table, draws = (concat({name: both[k] for name, both in by_output.items()}, names=["output"]) for k in (0, 1))
    return table, draws


def _grid(posterior: Posterior, extent: tuple[float, float]) -> Tensor:
    def narrow(part: Posterior) -> Tensor:
        return part.sigma[part.used].sqrt().quantile(0.02, 0) if part.used.any() else part.spread

    count = _POINTS_EACH * (extent[1] - extent[0]) / float(posterior.narrowest(narrow))
    if posterior.background is not None:
        count = max(count, 2 * len(posterior.background.X))
    if count > 2 * MAX_JOINT:
        warnings.warn(
            f"The curve has finer detail than {MAX_JOINT:,} points show, so narrow features may be missed or seem "
            "too wide. Pass X to look at a part of the range.",
            stacklevel=5,
        )
    count = min(MAX_JOINT, max(_FEWEST_POINTS, math.ceil(count)))
    return torch.linspace(*extent, count, dtype=torch.float64, device=posterior.device)


@torch.no_grad()
def _curves(posterior: Posterior, grid: Tensor, link: Link | None) -> Tensor:
    """(draws, n), or (draws, k, n). Those of a sampler or a guide keep their order."""
    if posterior.n_draws == 1 and posterior.precision_tril is None:
        raise ValueError("One point gives no probabilities or intervals of features. Use SVI or NUTS.")
    if posterior.n_draws == 1:
        if link is not None:
            raise ValueError("This fit knows the scale of its response, so it takes no link.")
        with seeded(0):
            return draws_of_the_mean(posterior, grid, _MAP_DRAWS)
    f = posterior.in_chunks(posterior.each_draw, grid)
    if link is None:
        return posterior.likelihood.moments(f, 0 * f, Predictive(posterior).likelihood_values(posterior.draws))[0]
    curves = torch.as_tensor(link(f))
    if curves.shape != f.shape:
        raise ValueError(f"link must keep the shape {tuple(f.shape)} of the draws; it gave {tuple(curves.shape)}.")
    return curves


def _tables(x: np.ndarray, curves: np.ndarray, least: float) -> "tuple[DataFrame, DataFrame]":
    from pandas import DataFrame, MultiIndex

    if not np.isfinite(curves).all():
        raise ValueError("Some draws of the curve are not finite. Check the link.")
    low, middle, high = np.quantile(curves, [0.16, 0.5, 0.84], 0)
    clear = _CLEAR * (high - low) / 2 + _NEGLIGIBLE * np.ptp(middle) + 1e-300
    per_draw = [_peaks(x, curve, clear) + _dips(x, curve, clear) for curve in curves]
    padded = np.full((len(curves), max(1, *map(len, per_draw)), len(Feature._fields)), Feature(0, 0, 1, 0), float)
    for row, features in zip(padded, per_draw, strict=True):
        row[: len(features)] = np.reshape(features, (-1, len(Feature._fields)))
    center, height, fwhm, _ = np.moveaxis(padded, -1, 0)
    places = recurring(center[..., None], fwhm[..., None], height, least)
    values = np.where(places[..., None] < 0, np.nan, np.take_along_axis(padded, places[..., None], 1))
    values = values[:, ~_are_gaps(x, middle, [Feature(*row) for row in np.nanmedian(values, 0)])]

    table = {"probability": np.isfinite(values[..., 0]).mean(0)}
    levels = np.nanquantile(values, [0.05, 0.16, 0.5, 0.84, 0.95], 0).reshape(5, -1, len(Feature._fields))
    for name, (lowest, low, median, high, highest) in zip(
        Feature._fields, np.moveaxis(levels, -1, 0), strict=True
    ):
        table |= {name: median, f"{name}_std": (high - low) / 2, f"{name}_5%": lowest, f"{name}_95%": highest}
    index = MultiIndex.from_product([range(values.shape[1]), range(len(values))], names=["feature", "draw"])
    draws = DataFrame(values.swapaxes(0, 1).reshape(-1, len(Feature._fields)), index, list(Feature._fields))
    return DataFrame(table).rename_axis("feature"), draws.dropna()


def _peaks(x: np.ndarray, curve: np.ndarray, clear: np.ndarray) -> list[Feature]:
    """Those whose prominence exceeds ``clear``. That is the height, and the width is at half of it."""
    # Importing it takes a third of a second.
    from scipy.signal import find_peaks

    tops, measures = find_peaks(curve, prominence=clear, width=0)
    heights, step, features = measures["prominences"], x[1] - x[0], []
    for k, top in enumerate(tops):
        left, right, width = (measures[name][k] for name in ("left_ips", "right_ips", "widths"))
        # Its area ends at the lowest point before the next peak that is more than a ripple on its flank.
        others = tops[heights > 0.1 * heights[k]]
        first = math.floor(max(0, left - _FOOT * width, *others[others < left]))
        last = math.ceil(min(len(x) - 1, right + _FOOT * width, *others[others > right]))
        start, end = first + curve[first : top + 1].argmin(), top + curve[top : last + 1].argmin()
        above = (curve[start : end + 1] - (curve[top] - heights[k])).clip(min=0)
        before, at, after = curve[top - 1 : top + 2]
        # The vertex of a parabola, since the data may fix a center far more finely than the grid does.
        shift = 0.5 * (before - after) / min(before - 2 * at + after, -1e-300)
        features.append(Feature(x[top] + step * shift, heights[k], step * width, np.trapezoid(above, dx=step)))
    return features


def _dips(x: np.ndarray, curve: np.ndarray, clear: np.ndarray) -> list[Feature]:
    return [peak._replace(height=-peak.height, area=-peak.area) for peak in _peaks(x, -curve, clear)]


def _are_gaps(x: np.ndarray, curve: np.ndarray, features: list[Feature]) -> np.ndarray:
    """Which are only the baseline between two features of the other sign.

    Such a one ends at the curve's usual level around it. A wave's trough lies half its depth below that level.
    """
    gaps = np.zeros(len(features), bool)
    for k in range(1, len(features) - 1):
        before, middle, after = features[k - 1 : k + 2]
        level = np.median(curve[np.abs(x - middle.center) < 3 * middle.fwhm])
        is_level = abs(np.interp(middle.center, x, curve) - level) < 0.25 * abs(middle.height)
        is_between = before.height * middle.height < 0 and after.height * middle.height < 0
        gaps[k] = is_level and is_between and not gaps[k - 1] and middle.fwhm > min(before.fwhm, after.fwhm)
    return gaps
