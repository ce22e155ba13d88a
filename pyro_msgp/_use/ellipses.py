"""Basis functions of two inputs, as ellipses."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes


def covariances_in(values: Mapping[str, np.ndarray]) -> np.ndarray:
    return values["covariance"] if "covariance" in values else values["sigma"][:, None] * np.eye(2)


def draw_ellipses(ax: Axes, values: Mapping[str, np.ndarray]) -> None:
    """One standard deviation around each center; dashed where the one function's weight is negative."""
    covariances, turn = covariances_in(values), np.linspace(0, 2 * np.pi, 80)
    negative = values["weights"] < 0 if values["weights"].ndim == 1 else [False] * len(covariances)
    for center, covariance, dashed in zip(values["centers"], covariances, negative, strict=True):
        # Entrywise medians of definite matrices need not be definite.
        std = np.sqrt(np.diag(covariance))
        lag = np.arccos(np.clip(covariance[0, 1] / std.prod(), -1, 1))
        outline = center[:, None] + std[:, None] * np.cos([turn, turn + lag])
        ax.plot(
            *outline, "--" if dashed else "-", color="black", linewidth=0.7, alpha=0.7, scalex=False, scaley=False
        )
