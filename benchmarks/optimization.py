"""Bayesian optimization with our surrogate and with BoTorch's own, on two of its test functions."""

import warnings

import joblib
import numpy as np
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin, Hartmann
from common import header, options, row, timed
from gpytorch.mlls import ExactMarginalLogLikelihood

from pyro_msgp.botorch import MultiscaleSurrogate

FIRST, STEPS = 10, 25


def theirs(X, y):
    model = SingleTaskGP(X, y)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def ours(X, y):
    return MultiscaleSurrogate(X, y, random_state=0, n_jobs=1)


def regret(function, surrogate, seed):
    """Inputs are in the unit cube, for which BoTorch's priors are made."""
    torch.manual_seed(seed)
    low, high = function.bounds
    X, cube = torch.rand(FIRST, function.dim, dtype=torch.float64), torch.stack([0 * low, 0 * high + 1])
    with warnings.catch_warnings(action="ignore"):
        for _ in range(STEPS):
            y = function(low + (high - low) * X)[:, None]
            X = torch.cat([X, optimize_acqf(LogExpectedImprovement(surrogate(X, y), y.max()), cube, 1, 6, 256)[0]])
    return float(function.optimal_value - function(low + (high - low) * X).max())


if __name__ == "__main__":
    chosen = options(__doc__, ["regret"])
    header("function", "surrogate", *(f"regret, seed {seed}" for seed in chosen.seeds), "seconds a step")
    for function in (Branin(negate=True), Hartmann(negate=True)):
        for name, surrogate in [("`MultiscaleSurrogate`", ours), ("`SingleTaskGP`", theirs)]:
            runs = np.array(
                joblib.Parallel(-1)(joblib.delayed(timed)(regret, function, surrogate, s) for s in chosen.seeds)
            )
            row(
                type(function).__name__,
                name,
                *(f"{each:.2g}" for each in runs[:, 0]),
                f"{runs[:, 1].mean() / STEPS:.1f}",
            )
