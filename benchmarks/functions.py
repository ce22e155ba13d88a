"""Functions of known truth, with noisy rows of each."""

from typing import NamedTuple

import numpy as np
from common import table
from matplotlib import cbook


class Problem(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    truth: np.ndarray
    """At the test rows: the function itself or, for real data, its noisy measurements."""


def bump(X, center, std):
    return np.exp(-0.5 * (((X - center) / std) ** 2).sum(1))


# Donoho and Johnstone (1994) give these places, heights and widths.
_PLACES = np.array([0.1, 0.13, 0.15, 0.23, 0.25, 0.4, 0.44, 0.65, 0.76, 0.78, 0.81])
_STEPS = np.array([4, -5, 3, -4, 5, -4.2, 2.1, 4.3, -3.1, 2.1, -4.2])
_HEIGHTS = np.array([4, 5, 3, 4, 5, 4.2, 2.1, 4.3, 3.1, 5.1, 4.2])
_WIDTHS = np.array([0.005, 0.005, 0.006, 0.01, 0.01, 0.03, 0.01, 0.01, 0.005, 0.008, 0.005])
_DONOHO = {
    "Blocks": lambda x: (x > _PLACES) @ _STEPS,
    "Bumps": lambda x: (1 + np.abs(x - _PLACES) / _WIDTHS) ** -4 @ _HEIGHTS,
    "HeaviSine": lambda x: (4 * np.sin(4 * np.pi * x) - np.sign(x - 0.3) - np.sign(0.72 - x))[:, 0],
    "Doppler, fast": lambda x: (np.sqrt(x * (1 - x)) * np.sin(2.1 * np.pi / (x + 0.05)))[:, 0],
}


def gp_draw(rng, lengthscale, d=1):
    """Of unit variance under the Gaussian kernel, as a sum of many random waves."""
    frequencies, phases = rng.standard_normal((d, 2000)) / lengthscale, rng.uniform(0, 2 * np.pi, 2000)
    heights = rng.standard_normal(2000) / np.sqrt(1000)
    return lambda X: np.cos(X @ frequencies + phases) @ heights


def varying_lengthscale(X):
    """From 0.01 at 0 to 0.2 at 1."""
    return 0.01 * 20**X


def _warped(rng):
    f = gp_draw(rng, 1.0)
    return lambda X: f(-1 / (np.log(20) * varying_lengthscale(X)))


def _three_bumps(X):
    return bump(X, -2.5, 0.6) + 1.2 * bump(X, 0.3, 0.2) + 0.8 * bump(X, 2.6, 0.4)


def _three_scales(X):
    waves = np.sin(3 * X[:, 0] + 1) * np.cos(3 * X[:, 1])
    return waves + 1.5 * bump(X, [0.75, 0.3], 0.04) - 1.5 * bump(X, [0.25, 0.7], 0.07)


def _doppler(X):
    return (np.sqrt(X * (1 - X)) * np.sin(2.1 * np.pi / (X + 0.15)))[:, 0]


def _burst(X):
    return 2 * X[:, 0] + np.sin(3 * X[:, 0]) + 0.5 * bump(X, 0.6, 0.015) * np.sin(250 * X[:, 0])


# The maker of the function, the rows, the inputs, and the noise.
_SYNTHETIC = {
    "three bumps": (lambda rng: lambda X: _three_bumps(10 * X - 5), 300, 1, 0.1),
    "Doppler": (lambda rng: _doppler, 500, 1, 0.05),
    "2-D, three scales": (lambda rng: _three_scales, 1000, 2, 0.2),
    "trend and burst": (lambda rng: _burst, 1000, 1, 0.1),
    "varying GP": (_warped, 1000, 1, 0.2),
    "stationary GP": (lambda rng: gp_draw(rng, 0.05), 500, 1, 0.2),
    "stationary GP, 2-D": (lambda rng: gp_draw(rng, 0.2, 2), 1000, 2, 0.2),
}
SEVERAL_SCALES = ["three bumps", "Doppler", "2-D, three scales", "trend and burst", *_DONOHO, "varying GP"]
ONE_SCALE = ["stationary GP", "stationary GP, 2-D"]
REAL = ["mcycle", "terrain"]


def synthetic(name, seed, n_rows=None):
    """Donoho and Johnstone's four have their even spacing and their signal of seven times the noise."""
    rng = np.random.default_rng(seed)
    if name in _DONOHO:
        X = np.linspace(0, 1, n_rows or 1024, endpoint=False)[:, None]
        truth = _DONOHO[name](X)
        return Problem(X, truth + truth.std() / 7 * rng.standard_normal(len(X)), X, truth)
    make, rows, d, noise = _SYNTHETIC[name]
    X = rng.uniform(size=(n_rows or rows, d))
    errors, f, X_test = noise * rng.standard_normal(len(X)), make(rng), rng.uniform(size=(1000, d))
    return Problem(X, f(X) + errors, X_test, f(X_test))


def problem(folder, name, seed):
    if name not in REAL:
        return synthetic(name, seed)
    if name == "mcycle":
        X, y = table(folder, name)
    else:
        with np.load(cbook.get_sample_data("topobathy.npz", asfileobj=False)) as sample:
            X = np.stack(np.meshgrid(sample["longitude"], sample["latitude"]), -1).reshape(-1, 2).astype(float)
            y = sample["topo"].ravel().astype(float)
    train, test = np.split(np.random.default_rng(seed).permutation(len(y))[:3000], [min(1000, 4 * len(y) // 5)])
    return Problem(X[train], y[train], X[test], y[test])
