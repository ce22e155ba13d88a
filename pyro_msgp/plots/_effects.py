"""The effect of one or two columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.ticker import FixedLocator, MaxNLocator
from numpy.typing import ArrayLike
from torch import Tensor

from .._core.dataset import SAMPLE
from .._core.isolation import seeded
from .._estimators.base import Estimator
from .._predict.effects import Column, Effect, own_columns, partial_dependence
from .._predict.posterior import Posterior
from .._runtime.checks import DATE
from ._axes import as_array, new_axes
from ._sources import posterior_of


@torch.inference_mode(False)
def plot_effect(
    fit: Any,
    columns: int | str | Sequence[int | str] = 0,
    X: ArrayLike | None = None,
    *,
    name: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The mean prediction as one or two columns vary, averaged over the others: their partial dependence.

    One column gives a curve with a 90% band, or a point with an interval for each of a category's 30 commonest
    levels. Two give a map, with contours of its standard deviation. Where columns are strongly correlated, the
    average takes in rows that could not occur.

    Args:
        fit, name, ax: As for all the plots.
        columns: The name or number of one of your own columns, or a list of two.
        X: The rows to average over. By default an estimator's training rows, if it has them.

    Returns:
        The axes.

    Example:
        >>> plots.plot_effect(MultiscaleRegressor(1, objective="evidence").fit(X, y)).get_ylabel()
        'mean prediction'
    """
    posterior = posterior_of(fit, name)
    chosen, rows = _find(posterior, columns), _rows(fit, posterior, X)
    with seeded(0):
        effect = partial_dependence(posterior.thinned(400), rows, chosen)
    ax, label = ax or new_axes(), "mean prediction"
    if posterior.likelihood.has_classes:
        label = "probability" if len(effect.mean) > 1 else f"probability of {(posterior.output_names or [1])[-1]}"
    places = [_places(*each) for each in zip(chosen, effect.grids, (ax.xaxis, ax.yaxis), strict=False)]
    if len(chosen) == 2:
        _draw_map(ax, places, effect, label, is_smooth=not any(each.levels for each in chosen))
        ax.set_ylabel(chosen[1].name, parse_math=False)
    else:
        _draw_curves(ax, places[0], effect, posterior.output_names, bool(chosen[0].levels) or len(places[0]) < 3)
        ax.set_ylabel(label, parse_math=False)
    ax.set_xlabel(chosen[0].name, parse_math=False)
    return ax


def _find(posterior: Posterior, given: int | str | Sequence[int | str]) -> list[Column]:
    columns, keys = own_columns(posterior), np.ravel(np.array(given, object)).tolist()
    known: dict[int | str, Column] = {
        key: each for j, each in enumerate(columns) if each.places for key in (each.name, j)
    }
    if not (
        0 < len(keys) <= 2 and set(keys) <= set(known) and len({known[key].name for key in keys}) == len(keys)
    ):
        names = [each.name for each in columns if each.places]
        raise ValueError(f"columns must be one or two of {names}, by name or by number; got {given!r}.")
    return [known[key] for key in keys]


def _rows(fit: object, posterior: Posterior, X: ArrayLike | None) -> Tensor:
    if isinstance(fit, Estimator) and (rows := fit._typical_rows(X, SAMPLE)) is not None:
        return rows
    if X is None:
        raise ValueError("This fit does not hold its rows. Pass X, the rows to average over.")
    rows = posterior.read(X).detach().to(posterior.spread)
    return rows[torch.from_numpy(np.random.default_rng(0).permutation(len(rows))).to(rows.device)]


def _places(column: Column, grid: Tensor, axis: Axis) -> np.ndarray:
    """Of the grid along the axis, whose ticks it sets."""
    if column.levels:
        is_crowded = axis is axis.axes.xaxis and len("".join(column.levels)) > 50
        axis.set_ticks(range(len(grid)), column.levels, parse_math=False, rotation=90 * is_crowded)
        return np.arange(len(grid))
    if column.kind == DATE:
        axis.set_major_locator(locator := AutoDateLocator())
        axis.set_major_formatter(ConciseDateFormatter(locator))
        return as_array(grid[:, 0]) + date2num(np.datetime64("1970-01-01"))
    axis.set_major_locator(FixedLocator(grid[:, 0].tolist()) if len(grid) < 3 else MaxNLocator(6, steps=[1, 2, 5]))
    return as_array(grid[:, 0])


def _draw_curves(ax: Axes, x: np.ndarray, effect: Effect, names: Sequence[object] | None, as_points: bool) -> None:
    lows, highs = effect.mean + np.quantile(effect.deviations, [0.05, 0.95], 0)
    lines = []
    for k, (mean, low, high) in enumerate(zip(effect.mean, lows, highs, strict=True)):
        lines += ax.plot(x, mean, "o" if as_points else "-", color=f"C{k}")
        if as_points:
            ax.vlines(x, low, high, color=f"C{k}")
            ax.margins(x=0.5 / len(x))
        else:
            ax.fill_between(x, low, high, color=f"C{k}", alpha=0.25, linewidth=0)
    if len(lines) > 1:
        for text in ax.legend(lines, list(map(str, names or range(len(lines)))), frameon=False).get_texts():
            text.set_parse_math(False)


def _draw_map(ax: Axes, places: list[np.ndarray], effect: Effect, label: str, is_smooth: bool) -> None:
    if len(effect.mean) > 1:
        raise ValueError(
            "A map shows one function, and a fit to more than two classes has several. Give one column."
        )
    image, std = ax.pcolormesh(*places, effect.mean[0].T, shading="nearest"), effect.deviations[:, 0].std(0)
    if is_smooth and min(std.shape) > 2 and np.ptp(std) > 1e-9 * np.abs(effect.mean).max():
        ax.clabel(ax.contour(*places, std.T, 3, colors="white", linewidths=0.7), fmt="±%.2g", fontsize="small")
    elif std.max() > 1e-9 * np.abs(effect.mean).max():
        label += f" (standard deviation {std.min():.2g} to {std.max():.2g})"
    ax.figure.colorbar(image, ax=ax).set_label(label, parse_math=False)
