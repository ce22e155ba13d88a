"""Test error and error bars of MAP fits with default settings."""

import warnings

import joblib
import numpy as np
from common import (
    customary_split,
    doppler,
    header,
    measures,
    options,
    row,
    timed,
)
from sklearn.exceptions import ConvergenceWarning

from pyro_msgp import MultiscaleRegressor


def fit(X, y, m, seed, device, **settings):
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return timed(MultiscaleRegressor(m, device=device, random_state=seed, verbose=False, **settings).fit, X, y)


def shown(nmse, nlpd, coverage):
    return f"{nmse:.4f}", f"{nlpd:.2f}", f"{coverage:.1%}"


def large(chosen, name, cases):
    header("data", "arguments", "chosen", "NMSE", "NLPD", "coverage", "sd far away", "seconds")
    X, y, X_test, y_test = customary_split(chosen.data, name)
    far = X[:100] + 10 * np.ptp(X, axis=0) * np.eye(X.shape[1])[np.arange(100) % X.shape[1]]
    for m, basis in cases:
        model, seconds = fit(X, y, m, chosen.seeds[0], chosen.device, basis=basis)
        found = shown(*measures(*model.predict(X_test, return_std=True), y_test, y))
        least = model.predict(far, return_std=True)[1].min() / y.std()
        winner = next((each["name"] for each in model.candidates_ if each.get("chosen")), None)
        row(
            name,
            "none" if m is None else f"{m} {basis}",
            f"{model.n_basis_}: {winner}" if winner else f"`{model.objective_}`, {model.width_prior_std_}",
            *found,
            f"{least:.2f}",
            f"{seconds:.0f}",
        )


def kin40k(chosen):
    large(chosen, "kin40k", [(None, "axis"), (25, "rotated"), (50, "rotated"), (100, "axis")])


def pumadyn(chosen):
    large(chosen, "pumadyn32nm", [(None, "axis"), (25, "axis"), (25, "rotated")])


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
        "doppler": varying_scale,
    }
    chosen = options(__doc__, list(parts))
    for part in chosen.only:
        parts[part](chosen)
