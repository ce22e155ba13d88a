"""What the plots share: ranges, labels and scales."""

import numpy as np
import torch
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter
from numpy.typing import ArrayLike
from torch import Tensor

from .._core.cells import median
from .._predict.posterior import Posterior


def use_log_scale(ax: Axes) -> None:
    ax.set_yscale("log")
    decades = np.ptp(np.log10(ax.get_ylim()))
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 1.8 else (1,)))
    ax.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    ax.yaxis.set_minor_formatter(NullFormatter())


def rows_of(posterior: Posterior, X: ArrayLike | None) -> Tensor:
    """The rows of ``X`` or, without it, points that reach two standard deviations beyond each center."""
    posterior = posterior.labelled()
    if X is not None:
        return posterior.read(X).detach().to(posterior.weights)
    if posterior.background is not None:
        return posterior.background.X
    if not posterior.family.is_single:
        raise ValueError("For a sum of kernels, pass X to set the range.")
    centers = median(posterior.centers)
    reach = 2 * median(posterior.sigma).sqrt()
    return torch.cat([centers - reach, centers + reach])


def limits_of(rows: Tensor) -> list[tuple[float, float]]:
    return list(zip(rows.amin(0).tolist(), rows.amax(0).tolist(), strict=True))


def column_of(posterior: Posterior, feature: int | str) -> int:
    names = posterior.feature_names or ()
    if feature in names:
        return names.index(feature)
    if isinstance(feature, str) or feature not in range(posterior.n_features):
        raise ValueError(f"feature must be one of {[*names, *range(posterior.n_features)]}; got {feature!r}.")
    return feature


def feature_name(posterior: Posterior, column: int) -> str:
    if posterior.feature_names:
        return posterior.feature_names[column]
    return "x" if posterior.n_features == 1 else f"x[{column}]"


def as_array(values: Tensor) -> np.ndarray:
    return values.detach().cpu().numpy()


def say_no_basis(ax: Axes) -> Axes:
    ax.text(0.5, 0.5, "This fit has no basis function that lasts.", ha="center", transform=ax.transAxes)
    return ax


def new_axes() -> Axes:
    return pyplot.subplots(figsize=(7.5, 4.5), layout="constrained")[1]
