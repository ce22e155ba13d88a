"""Test error and error bars of MAP fits with default settings."""

import warnings

import joblib
import numpy as np
from common import customary_split, doppler, header, measures, options, row, table, timed
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold

from pyro_msgp import MultiscaleRegressor

TIED = {"basis": "tied", "objective": "vfe"}


def fit(X, y, m, seed, device, **settings):
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return timed(MultiscaleRegressor(m, device=device, random_state=seed, verbose=False, **settings).fit, X, y)


def shown(nmse, nlpd, coverage):
    return f"{nmse:.4f}", f"{nlpd:.2f}", f"{coverage:.1%}"


def large(chosen, name, cases):
    header("data", "m", "basis", "chosen", "NMSE", "NLPD", "coverage", "sd far away", "seconds")
    X, y, X_test, y_test = customary_split(chosen.data, name)
    far = X[:100] + 10 * np.ptp(X, axis=0) * np.eye(X.shape[1])[np.arange(100) % X.shape[1]]
    for m, basis in cases:
        model, seconds = fit(X, y, m, chosen.seeds[0], chosen.device, basis=basis)
        found = shown(*measures(*model.predict(X_test, return_std=True), y_test, y))
        least = model.predict(far, return_std=True)[1].min() / y.std()
        row(
            name,
            m,
            basis,
            f"`{model.objective_}`, {model.width_prior_std_}",
            *found,
            f"{least:.2f}",
            f"{seconds:.0f}",
        )


def kin40k(chosen):
    large(chosen, "kin40k", [(25, "rotated"), (50, "rotated"), (100, "rotated"), (100, "axis")])


def pumadyn(chosen):
    large(chosen, "pumadyn32nm", [(25, "axis"), (25, "rotated")])


def fold(X, y, train, test, m, seed, device, settings):
    model, _ = fit(X[train], y[train], m, seed, device, **settings)
    return *measures(*model.predict(X[test], return_std=True), y[test], y[train]), model.objective_ == "evidence"


def tables(chosen):
    """Five folds, each fitted on one core."""
    header("data", "m", "basis", "NMSE", "NLPD", "coverage", "folds with `evidence`")
    seed = chosen.seeds[0]
    cases = [(m, settings) for m in (25, 50) for settings in (TIED, {"basis": "axis"}, {"basis": "rotated"})]
    for name in ("autompg", "concrete", "airfoil"):
        X, y = table(chosen.data, name)
        folds = list(KFold(5, shuffle=True, random_state=seed).split(X))
        jobs = (joblib.delayed(fold)(X, y, *rows, m, seed, chosen.device, s) for m, s in cases for rows in folds)
        found = np.reshape(joblib.Parallel(-1)(jobs), (len(cases), 5, -1))
        for (m, settings), each in zip(cases, found, strict=True):
            basis = "tied, `vfe`" if settings is TIED else settings["basis"]
            row(name, m, basis, *shown(*each.mean(0)[:3]), int(each[:, 3].sum()))


def doppler_error(seed, device, **settings):
    X, y, grid, truth = doppler(seed)
    return np.mean((fit(X, y, 30, seed, device, **settings)[0].predict(grid) - truth) ** 2) / truth.var()


def varying_scale(chosen):
    header("Doppler, 30 basis functions", *(f"seed {seed}" for seed in range(5)), "mean")
    for basis in ("axis", "tied"):
        errors = joblib.Parallel(-1)(
            joblib.delayed(doppler_error)(k, chosen.device, basis=basis) for k in range(5)
        )
        row(basis, *(f"{error:.4f}" for error in [*errors, np.mean(errors)]))


if __name__ == "__main__":
    parts = {"kin40k": kin40k, "pumadyn": pumadyn, "tables": tables, "doppler": varying_scale}
    chosen = options(__doc__, list(parts))
    for part in chosen.only:
        parts[part](chosen)
