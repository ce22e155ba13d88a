"""Every built-in (kernel, basis) pair under the evidence, on the Doppler function and on terrain."""

import warnings

import joblib
import numpy as np
from accuracy import fit
from common import doppler, header, nmse, options, row
from matplotlib import cbook

from pyro_msgp import PeriodicKernel, PolynomialKernel

PAIRS = [
    ("gaussian", "tied"),
    ("gaussian", "axis"),
    ("gaussian", "rotated"),
    *[(kernel, basis) for basis in ("axis", "spline") for kernel in ("matern12", "matern32", "matern52")],
    ("matern32", "kernel"),
    ("rational_quadratic", "axis"),
    ("periodic", "wrapped"),
    ("polynomial", "polynomial"),
]


def terrain(seed):
    with np.load(cbook.get_sample_data("topobathy.npz", asfileobj=False)) as sample:
        X, y = (
            np.stack(np.meshgrid(sample["longitude"], sample["latitude"]), -1).reshape(-1, 2),
            sample["topo"].ravel(),
        )
    train, test = np.split(np.random.default_rng(seed).permutation(len(y)), [3000])
    return X[train].astype(float), y[train].astype(float), X[test].astype(float), y[test].astype(float)


def error(data, seed, kernel, basis, max_iter):
    X, y, X_test, y_test = data(seed)
    X, X_test = X - X.mean(0), X_test - X.mean(0)
    if kernel == "periodic":
        # Neither data set is periodic, so the period is made longer than the data.
        kernel = PeriodicKernel(X.std(0) / 4, y.var(), 1.3 * np.ptp(X, axis=0))
    elif kernel == "polynomial":
        kernel = PolynomialKernel(2 * X.std(0), y.var(), degree=12, offset=1.0)
    with warnings.catch_warnings(record=True) as caught:
        try:
            model, _ = fit(
                X, y, 30, seed, "cpu", kernel=kernel, basis=basis, objective="evidence", max_iter=max_iter
            )
        except ValueError:
            return np.nan, False
    return nmse(model.predict(X_test), y_test, y), any("inexact" in str(each.message) for each in caught)


def all_pairs(chosen):
    """The grid in two dimensions takes about a second a step, so it gets few."""
    cases = [(doppler, seed) for seed in chosen.seeds] + [(terrain, chosen.seeds[0])]
    jobs = (
        joblib.delayed(error)(data, seed, *pair, 30 if data is terrain and "rational" in pair[0] else 300)
        for pair in PAIRS
        for data, seed in cases
    )
    header("kernel", "basis", "Doppler, NMSE against the true function", "terrain, test NMSE")
    for pair, found in zip(PAIRS, np.reshape(joblib.Parallel(-1)(jobs), (len(PAIRS), -1, 2)), strict=True):
        cells = [(part[:, 0].mean(), part[:, 1].any()) for part in (found[:-1], found[-1:])]
        row(
            *pair,
            *(
                "refused" if np.isnan(mean) else f"{mean:.4f}" + " (warned)" * bool(warned)
                for mean, warned in cells
            ),
        )


if __name__ == "__main__":
    all_pairs(options(__doc__, ["pairs"]))
