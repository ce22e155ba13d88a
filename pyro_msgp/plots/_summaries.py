"""Pictures of what needs no labels: the number of basis functions, the local lengthscale, and peaks."""

from dataclasses import replace

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from .._core.dataset import read_dataset
from .._core.inputs import read_inputs
from .._core.units import spread
from .._peaks.estimator import MultiscalePeaks
from .._predict.local_scale import local_lengthscale
from .._predict.posterior import N_BASIS
from .._rkhs.features import by_output
from ._axes import as_array, column_of, feature_name, limits_of, new_axes, rows_of, use_log_scale
from ._sources import basis_of, posterior_of


def plot_n_basis(fit: object, *, name: str | None = None, ax: Axes | None = None) -> Axes:
    """The posterior probability of each number of basis functions, where that was sampled.

    Args:
        fit, name, ax: As for all the plots.

    Returns:
        The axes.

    Example:
        >>> model = MultiscaleRegressor(inference="jump", num_chains=1, num_warmup=20, num_samples=20).fit(X, y)
        >>> round(float(sum(bar.get_height() for bar in plots.plot_n_basis(model).patches)), 6)
        1.0
    """
    posterior = posterior_of(fit, name, whole=False)
    if not posterior.varies:
        raise ValueError(
            f"This fit always has {posterior.n_basis} basis function(s). NUTS with n_basis='auto' samples that."
        )
    sizes, counts = np.unique(as_array(posterior.draws[N_BASIS]), return_counts=True)

    ax = ax or new_axes()
    ax.bar(sizes, counts / counts.sum(), color="C1")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="number of basis functions", ylabel="posterior probability")
    return ax


def plot_basis_table(
    fit: object, *, feature: int | str = 0, name: str | None = None, ax: Axes | None = None
) -> Axes:
    """The rows of ``basis_table``, each at its center and its width √σᵢ, with 90% intervals and its number.

    A triangle points down if the height is negative. A probability under 95% follows the number.

    Args:
        fit, name, ax: As for all the plots.
        feature: The number or name of the input along which to show them.

    Returns:
        The axes.

    Example:
        >>> plots.plot_basis_table(run_map(MultiscaleModel(X, 1), X, y)).texts[0].get_text()
        '0'
    """
    lasting, ax = basis_of(fit, name), ax or new_axes()
    posterior, column = lasting.posterior, column_of(lasting.posterior, feature)
    centers, widths = as_array(posterior.centers[..., column]), as_array(posterior.sigma[..., column].sqrt())
    heights = as_array(by_output(posterior.weights)[:, 0])
    for k, present in enumerate(lasting.present.T):
        x, y = (np.quantile(each[present, k], [0.05, 0.5, 0.95]) for each in (centers, widths))
        marker = "^" if np.median(heights[present, k]) > 0 else "v"
        ax.errorbar(x[1], y[1], np.diff(y)[:, None], np.diff(x)[:, None], marker, color="C1", linewidth=1)
        text = f"{k} ({present.mean():.0%})" if present.mean() < 0.95 else str(k)
        ax.annotate(text, (x[1], y[1]), (5, 5), textcoords="offset points", fontsize="small")
    if posterior.n_basis:
        use_log_scale(ax)
    ax.margins(0.12)
    ax.set_xlabel(f"center along {feature_name(posterior, column)}", parse_math=False)
    ax.set_ylabel("width √σᵢ")
    return ax


def plot_local_lengthscale(
    fit: object,
    X: ArrayLike | None = None,
    *,
    feature: int | str = 0,
    name: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The local lengthscale: for one input its median with a 90% band, and for two a map of its median.

    With more inputs, the others are held at the middle of their ranges.

    Args:
        fit, name, ax: As for all the plots.
        X: Rows (n, d) that set the range. Without them it is that of the basis functions.
        feature: The number or name of the input along which the lengthscale is measured.

    Returns:
        The axes.

    Example:
        >>> plots.plot_local_lengthscale(run_map(MultiscaleModel(X, 1), X, y), X).get_ylabel()
        'local lengthscale'
    """
    posterior = posterior_of(fit, name)
    column, rows = column_of(posterior, feature), rows_of(posterior, X)
    if posterior.spread.isnan().any():
        posterior = replace(posterior, spread=spread(rows))
    is_map, ax = posterior.n_features == 2, ax or new_axes()
    sides = [
        torch.linspace(*ends, 24 if is_map else 150, dtype=rows.dtype, device=rows.device)
        for ends in limits_of(rows)
    ]

    if is_map:
        median = local_lengthscale(posterior.thinned(25), torch.cartesian_prod(*sides), (0.5,))[0, :, column]
        image = ax.pcolormesh(*map(as_array, sides), as_array(median.view(24, 24).T), norm="log")
        ax.figure.colorbar(image, ax=ax).set_label(
            f"local lengthscale along {feature_name(posterior, column)}", parse_math=False
        )
        ax.set_xlabel(feature_name(posterior, 0), parse_math=False)
        ax.set_ylabel(feature_name(posterior, 1), parse_math=False)
        return ax

    line = torch.stack([side if j == column else side.mean().expand_as(side) for j, side in enumerate(sides)], 1)
    low, median, high = as_array(local_lengthscale(posterior, line, (0.05, 0.5, 0.95))[..., column])
    ax.fill_between(as_array(sides[column]), low, high, color="C2", alpha=0.3, linewidth=0, label="90% interval")
    ax.plot(as_array(sides[column]), median, color="C2", label="median")
    use_log_scale(ax)
    ax.set_xlabel(feature_name(posterior, column), parse_math=False)
    ax.set_ylabel("local lengthscale")
    ax.legend(fontsize="small", frameon=False)
    return ax


def plot_peaks(fit: MultiscalePeaks, x: ArrayLike, y: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """The data, the fit and its baseline, with each peak's height and width, and its probability if that is low.

    Args:
        fit: A fitted ``MultiscalePeaks``.
        x, y: As for its ``fit``.
        ax: As for all the plots.

    Returns:
        The axes.

    Example:
        >>> fit = MultiscalePeaks(num_chains=1, num_samples=20, num_warmup=20, random_state=0).fit(X, y)
        >>> [line.get_label() for line in plots.plot_peaks(fit, X, y).lines]
        ['data', 'fit', 'baseline']
    """
    data, peaks = read_dataset(read_inputs(x, 1, what="x", check=False), y, None), fit.peaks_
    grid = np.union1d(np.linspace(*limits_of(data.X)[0], 1500), peaks["center"])
    foot = fit.predict_baseline(peaks["center"])

    ax = ax or new_axes()
    ax.plot(as_array(data.X[:, 0]), as_array(data.y), ".", color="0.5", markersize=3, label="data")
    ax.plot(grid, fit.predict(grid), color="C0", label="fit")
    ax.plot(grid, fit.predict_baseline(grid), "--", color="C2", label="baseline")
    ax.vlines(peaks["center"], foot, foot + peaks["height"], color="C1", linewidth=1, label="peaks")
    ends = (peaks["center"] + side * peaks["fwhm"] / 2 for side in (-1, 1))
    ax.hlines(foot + peaks["height"] / 2, *ends, color="C1", linewidth=1)
    for probability, center, top in zip(
        peaks["probability"], peaks["center"], foot + peaks["height"], strict=True
    ):
        if probability < 0.95:
            ax.annotate(
                f"{probability:.0%}",
                (center, top),
                (0, 6),
                textcoords="offset points",
                ha="center",
                fontsize="small",
            )
    ax.set(xlabel="x", ylabel="y", xlim=grid[[0, -1]])
    ax.legend(fontsize="small", frameon=False)
    return ax
