"""Test error and error bars of MAP fits with default settings."""

import warnings

import joblib
import numpy as np
from common import (
    customary_split,
    doppler,
    fit_and_predict,
    header,
    measures,
    options,
    row,
    table,
    timed,
    with_checkout,
)
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold

from pyro_msgp import MultiscaleRegressor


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


def tables(chosen):
    """Ten folds, each fitted on one core. The earlier commit, which is slow, gets only the first."""
    header("data", "fit", "folds", "m", "NMSE", "NLPD", "coverage", "seconds")
    for name in ("autompg", "concrete", "airfoil"):
        X, y = table(chosen.data, name)
        folds = list(KFold(10, shuffle=True, random_state=chosen.seeds[0]).split(X))

        def show(title, runs, X=X, y=y, name=name, folds=folds):
            found = [
                [*measures(*run[:2], y[test], y[train]), *run[2:]]
                for run, (train, test) in zip(runs, folds, strict=False)
            ]
            *errors, seconds, m = np.mean(found, 0)
            row(name, title, len(runs), f"{m:.0f}", *shown(*errors), f"{seconds:.1f}")

        for title, basis in [("default", "axis"), ("exact GP", "exact")]:
            jobs = (
                joblib.delayed(fit_and_predict)(X[a], y[a], X[b], basis=basis, device=chosen.device)
                for a, b in folds
            )
            show(title, joblib.Parallel(-1)(jobs))
        if chosen.earlier:
            train, test = folds[0]
            show("default, two cores", [fit_and_predict(X[train], y[train], X[test])])
            show(
                "earlier default, two cores",
                [with_checkout(chosen.earlier, fit_and_predict, X[train], y[train], X[test])],
            )


def against_earlier(chosen):
    """Default settings but for the basis."""
    X, y, X_test, y_test = customary_split(chosen.data, "kin40k")
    header("kin40k", "NMSE", "NLPD", "coverage", "seconds")
    runs = {
        f"{m} rotated" if m != "auto" else "auto, rotated": fit_and_predict(
            X, y, X_test, n_basis=m, basis="rotated"
        )
        for m in (25, "auto")
    }
    if chosen.earlier:
        runs["25 rotated, earlier"] = with_checkout(
            chosen.earlier, fit_and_predict, X, y, X_test, n_basis=25, basis="rotated"
        )
    for title, (mean, std, seconds, m) in runs.items():
        row(f"{title} (m = {m})", *shown(*measures(mean, std, y_test, y)), f"{seconds:.0f}")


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
    parts = {
        "kin40k": kin40k,
        "pumadyn": pumadyn,
        "tables": tables,
        "doppler": varying_scale,
        "earlier": against_earlier,
    }
    chosen = options(__doc__, list(parts))
    for part in chosen.only:
        parts[part](chosen)
