"""The pictures of a finished fit."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from .._core.inputs import read_targets
from .._objectives.likelihoods import NOISE_STD
from .._predict.lasting import Lasting
from .._predict.parameters import medians_of
from .._predict.posterior import Posterior
from .._predict.predictive import Predictive
from .._rkhs.basis import CENTERS, COVARIANCE, SIGMA
from .._rkhs.features import WEIGHTS
from .._rkhs.gram import SIGMA_RATIO
from .._rkhs.kernel import LENGTHSCALE
from ._axes import as_array, column_of, feature_name, limits_of, new_axes, rows_of, say_no_basis, use_log_scale
from ._sources import basis_of, posterior_of, prior_widths

_INTERVAL = (0.05, 0.5, 0.95)


def plot_fit(
    fit: object,
    X: ArrayLike | None = None,
    y: ArrayLike | None = None,
    *,
    name: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A function of one input: its mean with ±2 sd, over the range of ``X``, and the data if ``y`` is given.

    A strip along the bottom, ``ax.child_axes[0]``, marks each basis function at (vᵢ, σᵢ) with 90% intervals,
    and has lines at the kernel's own width σ and at the bound σ/2. A dashed line is the mean without the bases,
    if they stand on a background.

    Args:
        fit, name, ax: As for all the plots.
        X, y: Rows (n, 1) and targets (n,). Without ``X`` the range is that of the basis functions.

    Returns:
        The axes.

    Example:
        >>> plots.plot_fit(run_map(MultiscaleModel(X, 1), X, y), X, y).get_xlabel()
        'x'
    """
    posterior = _one_function(_posterior(fit, name, n_features=1))
    rows = rows_of(posterior, X)
    grid = torch.linspace(*limits_of(rows)[0], 400, dtype=torch.float64, device=rows.device)[:, None]
    mean = posterior.in_chunks(Predictive(posterior).mean, grid)
    ax = ax or new_axes()
    if y is not None:
        if X is None:
            raise ValueError("To draw y, plot_fit needs X too.")
        ax.plot(
            as_array(rows[:, 0]), as_array(read_targets(y, rows)), ".", color="0.35", markersize=3, label="data"
        )
    bands = ([(True, 0.15, "±2 sd, with noise")] if NOISE_STD.name in posterior.draws else []) + [
        (False, 0.35, "±2 sd")
    ]
    for include_noise, alpha, label in bands:
        reach = (
            2
            * posterior.in_chunks(partial(Predictive(posterior).mean_and_std, include_noise=include_noise), grid)[
                1
            ]
        )
        low, high = as_array(mean - reach), as_array(mean + reach)
        ax.fill_between(as_array(grid[:, 0]), low, high, color="C0", alpha=alpha, linewidth=0, label=label)
    ax.plot(as_array(grid[:, 0]), as_array(mean), color="C0", label="mean")
    if posterior.n_basis and posterior.parts() and (posterior.sines or posterior.background):
        beneath = posterior.in_chunks(Predictive(posterior.without_bases).mean, grid)
        ax.plot(as_array(grid[:, 0]), as_array(beneath), "--", color="C2", linewidth=1, label="background")
    ax.set_xlabel(feature_name(posterior, 0), parse_math=False)
    ax.set_ylabel(name or "y", parse_math=False)
    if len(parts := posterior.parts()) == 1 and parts[0][2].n_basis:
        _draw_width_strip(ax, parts[0][2])
    ax.legend(loc="upper center", ncols=5, columnspacing=1.0, fontsize="small", frameon=False)
    return ax


def plot_surface(
    fit: object,
    X: ArrayLike | None = None,
    *,
    name: str | None = None,
    ax: Axes | None = None,
    colorbar: bool = True,
    **style: Any,
) -> Axes:
    """A function of two inputs: its mean over the range of ``X``, and an ellipse for each basis function.

    An ellipse reaches one standard deviation from the center; it is dashed if the weight is negative. For two
    classes the mean is the probability or the decision value, and for more the predicted class is shown.

    Args:
        fit, name, ax: As for all the plots.
        X: Rows (n, 2). Without them the range is that of the basis functions.
        colorbar: Whether to add one.
        style: Goes to ``pcolormesh``.

    Returns:
        The axes.

    Example:
        >>> plane = np.c_[X, X**2]
        >>> len(plots.plot_surface(run_map(MultiscaleModel(plane, 2), plane, y), plane).lines)
        2
    """
    posterior = _posterior(fit, name, n_features=2)
    rows = rows_of(posterior, X)
    limits = limits_of(rows)
    sides = [torch.linspace(*ends, 100, dtype=torch.float64, device=rows.device) for ends in limits]
    grid = torch.cartesian_prod(*sides)
    mean = posterior.in_chunks(Predictive(posterior).mean, grid)
    if several := mean.ndim > 1:
        surface = (
            np.searchsorted(fit.classes_, fit.predict(grid))
            if hasattr(fit, "classes_") and hasattr(fit, "predict")
            else None
        )
        mean = mean.argmax(0) if surface is None else torch.from_numpy(surface)
    mean = mean.reshape(100, 100)
    ax = ax or new_axes()
    image = ax.pcolormesh(as_array(sides[0]), as_array(sides[1]), as_array(mean.T), **style)
    for _, columns, part in posterior.parts():
        if columns == [0, 1]:
            draw_ellipses(ax, medians_of(Lasting.of(part, 1).posterior))
    ax.set(xlim=limits[0], ylim=limits[1])
    ax.set_xlabel(feature_name(posterior, 0), parse_math=False)
    ax.set_ylabel(feature_name(posterior, 1), parse_math=False)
    if colorbar:
        ax.figure.colorbar(image, ax=ax).set_label(
            name or ("class number" if several else "mean"), parse_math=False
        )
    return ax


def plot_widths(
    fit: object, *, feature: int | str = 0, ratio: bool = False, name: str | None = None, ax: Axes | None = None
) -> Axes:
    """The posterior of each σᵢ along one input, against its prior given the fitted lengthscale.

    Where the two look alike, the data say little about that width. A MAP fit shows as points. Where the number
    of basis functions was sampled, it shows the rows of ``basis_table``, and no prior.

    Args:
        fit, name, ax: As for all the plots.
        feature: The input's number or name.
        ratio: Whether to show σᵢ/σ, in place of σᵢ in the squared units of the input. The ratio is loose
            whenever the lengthscale is, however well the data fix σᵢ.

    Returns:
        The axes.

    Example:
        >>> plots.plot_widths(run_map(MultiscaleModel(X, 1), X, y)).get_xlabel()
        'basis function'
    """
    lasting, ax = basis_of(fit, name), ax or new_axes()
    posterior, column = lasting.posterior, column_of(lasting.posterior, feature)
    if not posterior.n_basis:
        return say_no_basis(ax)
    widths = as_array(posterior.draws[SIGMA_RATIO.name if ratio else SIGMA.name])[..., column]
    prior = None if lasting.is_sampled else prior_widths(fit, name, posterior, ratio)
    if prior is not None:
        _draw_densities(ax, list(prior[..., column].T), -1, color="0.75", label="prior")
    columns = [each[present] for each, present in zip(widths.T, lasting.present.T, strict=True)]
    _draw_densities(ax, columns, 1, color="C0", label="posterior")
    label = "posterior median" if posterior.n_draws > 1 else "MAP fit"
    ax.plot([np.median(each) for each in columns], "o", color="black", markersize=3, label=label)
    if ratio:
        _draw_width_lines(ax, 1.0, posterior.family.rule.min_ratio)
    use_log_scale(ax)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set_xlabel("basis function")
    ax.set_ylabel(f"{'σᵢ/σ' if ratio else 'σᵢ'} along {feature_name(posterior, column)}", parse_math=False)
    ax.margins(y=0.12)
    ax.legend(loc="upper center", ncols=3, fontsize="small", frameon=False)
    return ax


def plot_basis(
    fit: object,
    X: ArrayLike | None = None,
    *,
    feature: int | str = 0,
    name: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The basis functions one by one, each times its weight, as medians with 90% bands.

    Where their number was sampled, they are the rows of ``basis_table``.

    Args:
        fit, name, ax: As for all the plots.
        X: Rows (n, d) that set the range. Without them it is that of the basis functions.
        feature: The number or name of the input along which each function is cut, through its own center.

    Returns:
        The axes.

    Example:
        >>> len(plots.plot_basis(run_map(MultiscaleModel(X, 2), X, y), X).lines)
        2
    """
    posterior = basis_of(fit, name).posterior
    if not posterior.n_basis:
        return say_no_basis(ax or new_axes())
    column = column_of(posterior, feature)
    rows = rows_of(posterior, X)
    grid = torch.linspace(*limits_of(rows)[column], 300, dtype=torch.float64, device=rows.device)
    posterior = _one_function(posterior).thinned(500)
    draws, weights = posterior.draws, posterior.weights
    ax = ax or new_axes()
    for i in range(weights.shape[1]):
        single = posterior.family.select(draws, [i], dim=1)
        cut = single[CENTERS.name].repeat(1, len(grid), 1)
        cut[..., column] = grid
        values = posterior.family.feature_map(single).basis(cut)[..., 0]
        low, median, high = np.quantile(as_array(weights[:, i, None] * values), _INTERVAL, 0)
        (line,) = ax.plot(as_array(grid), median, label=str(i))
        ax.fill_between(as_array(grid), low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    ax.set_xlabel(feature_name(posterior, column), parse_math=False)
    ax.set_ylabel("weight × basis function")
    if 0 < weights.shape[1] <= 10:
        ax.legend(title="basis", fontsize="small", ncols=2)
    return ax


def _draw_width_strip(ax: Axes, posterior: Posterior) -> None:
    low, high = ax.get_ylim()
    ax.set_ylim(low - 0.45 * (high - low), high + 0.08 * (high - low))
    ax.set_yticks([tick for tick in ax.get_yticks() if low <= tick <= high])
    strip = ax.inset_axes((0, 0, 1, 0.28), sharex=ax, facecolor="0.96")
    if posterior.varies:
        few, limits = posterior.thinned(300), ax.get_xlim()
        centers, sigma = (as_array(draws[few.used]).T.repeat(3, 0) for draws in (few.centers, few.sigma))
        # Those that are wider than the picture would only squeeze the rest.
        shown = sigma[1] < np.ptp(limits) ** 2
        strip.scatter(centers[1, shown], sigma[1, shown], s=4, color="C1", alpha=0.2, linewidths=0)
        ax.set_xlim(limits)
    else:
        centers, sigma = (
            np.quantile(as_array(draws[..., 0]), _INTERVAL, 0) for draws in (posterior.centers, posterior.sigma)
        )
        errors = {"xerr": np.diff(centers, axis=0), "yerr": np.diff(sigma, axis=0)}
        strip.errorbar(centers[1], sigma[1], **errors, fmt="o", color="C1", markersize=4, linewidth=1)  # type: ignore
    _draw_width_lines(
        strip, float(medians_of(posterior)[LENGTHSCALE.name][0] ** 2), posterior.family.rule.min_ratio
    )
    # Within less than a decade, the ticks would crowd the strip.
    strip.update_datalim(
        [
            (np.mean(ax.get_xlim()), sigma[1].min(initial=float(posterior.sigma.max())) * factor)
            for factor in (0.45, 3)
        ]
    )
    use_log_scale(strip)
    strip.margins(y=0.2)
    strip.tick_params(axis="x", labelbottom=False)
    strip.tick_params(axis="y", labelsize="small")
    strip.set_ylabel("σᵢ")


def _draw_width_lines(ax: Axes, sigma: float, min_ratio: float) -> None:
    bound = " σ/2" if min_ratio == 0.5 else f" {min_ratio:g}σ"
    for value, line, label in [(sigma, "-", " σ"), (min_ratio * sigma, "--", bound)][: 1 + (min_ratio > 0)]:
        ax.axhline(value, color="0.4", linestyle=line, linewidth=0.8)
        side = "baseline" if line == "-" else "top"
        ax.text(1, value, label, transform=ax.get_yaxis_transform(), va=side, fontsize="small")


def _draw_densities(ax: Axes, columns: list[np.ndarray], side: int, color: str, label: str) -> None:
    """Half a violin for each column, of the logarithm's density."""
    for i, column in enumerate(map(np.log, columns)):
        low, high = np.quantile(column, [0.002, 0.998])
        if high > low:
            counts, edges = np.histogram(column, 40, (low, high))
            height = np.convolve(counts, [1, 4, 6, 4, 1], "same")
            outline = i + side * 0.45 * height / height.max()
            middles = np.exp((edges[1:] + edges[:-1]) / 2)
            ax.fill_betweenx(middles, i, outline, color=color, linewidth=0, label=label if i == 0 else None)


def _posterior(fit: object, name: str | None, n_features: int) -> Posterior:
    posterior = posterior_of(fit, name)
    if posterior.n_features != n_features:
        raise ValueError(
            f"This plot is for {n_features} input(s), and the function has {posterior.n_features}. plot_fit takes "
            "one, plot_surface two, and plot_widths and plot_basis any number."
        )
    return posterior


def _one_function(posterior: Posterior) -> Posterior:
    if posterior.weights.ndim > 2:
        raise ValueError("This plot shows one function, and a fit to more than two classes has several.")
    return posterior


def covariances_in(values: Mapping[str, np.ndarray]) -> np.ndarray:
    return values[COVARIANCE.name] if COVARIANCE.name in values else values[SIGMA.name][:, None] * np.eye(2)


def draw_ellipses(ax: Axes, values: Mapping[str, np.ndarray]) -> None:
    """One standard deviation around each center; dashed where the one function's weight is negative."""
    covariances, turn = covariances_in(values), np.linspace(0, 2 * np.pi, 80)
    negative = values[WEIGHTS.name] < 0 if values[WEIGHTS.name].ndim == 1 else [False] * len(covariances)
    for center, covariance, dashed in zip(values[CENTERS.name], covariances, negative, strict=True):
        # Entrywise medians of definite matrices need not be definite.
        std = np.sqrt(np.diag(covariance))
        lag = np.arccos(np.clip(covariance[0, 1] / std.prod(), -1, 1))
        outline = center[:, None] + std[:, None] * np.cos([turn, turn + lag])
        ax.plot(
            *outline, "--" if dashed else "-", color="black", linewidth=0.7, alpha=0.7, scalex=False, scaley=False
        )
