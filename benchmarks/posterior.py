"""Whether NUTS converges with default settings, and whether its intervals cover."""

import warnings

import numpy as np
import torch
from common import header, nmse, options, row, table, timed
from own_models import poisson_data, poisson_field, varying_noise
from scipy.stats import binomtest
from sklearn.exceptions import ConvergenceWarning

from pyro_msgp import GaussianKernel, MultiscaleModel, MultiscaleRegressor, diagnose, run_nuts, to_arviz

with warnings.catch_warnings(action="ignore", category=FutureWarning):
    import arviz as az

SIGMA = np.array([0.36, 0.04, 0.16])
COLUMNS = "R-hat, predictions", "R-hat, σᵢ", "ESS, σᵢ", "divergences", "seconds"


def measures(fit, seconds, draws=4000):
    found = diagnose(fit)
    r_hats = f"{found.predictions.r_hat:.3f}", f"{found.widths.r_hat:.3f}"
    return *r_hats, f"{found.widths.ess:.0f}", f"{found.divergences / draws:.2%}", f"{seconds:.1f}"


def real(chosen):
    """Six basis functions, on a random four fifths of the rows."""
    header("data", "seed", *COLUMNS, "NMSE, NUTS", "NMSE, MAP")
    for name in ("snelson", "mcycle"):
        X, y = table(chosen.data, name)
        for seed in chosen.seeds:
            test, train = np.split(np.random.default_rng(seed).permutation(len(y)), [len(y) // 5])
            settings = {"device": chosen.device, "random_state": seed, "verbose": False}
            sampled, seconds = timed(MultiscaleRegressor(6, inference="nuts", **settings).fit, X[train], y[train])
            fits = sampled, MultiscaleRegressor(6, **settings).fit(X[train], y[train])
            errors = [f"{nmse(fit.predict(X[test]), y[test], y[train]):.3f}" for fit in fits]
            row(name, seed, *measures(sampled, seconds), *errors)


def sample_bumps(seed, **settings):
    """Three positive bumps at random places, at least the sum of their standard deviations apart, times two."""
    rng = np.random.default_rng(seed)
    reach = 2 * np.sqrt(SIGMA)
    while True:
        centers = rng.uniform(-5 + reach, 5 - reach)
        if (np.abs(centers[:, None] - centers) + 99 * np.eye(3) > reach[:, None] + reach).all():
            break
    X = rng.uniform(-5, 5, (300, 1))
    y = np.exp(-((X - centers) ** 2) / (2 * SIGMA)) @ rng.uniform(0.7, 1.5, 3) + 0.1 * rng.standard_normal(300)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result, seconds = timed(
            run_nuts, MultiscaleModel(X, 3), X, y, random_state=seed, verbose=False, **settings
        )
    # Basis functions are paired with bumps from left to right, without looking at their widths.
    order = np.argsort(result.samples["centers"][..., 0].median(0).values.numpy())[centers.argsort().argsort()]
    return result, seconds, result.samples["sigma"][:, order, 0].numpy()


def bumps(chosen):
    header("seed", *COLUMNS, *(f"90% interval, true {value}" for value in SIGMA))
    for seed in chosen.seeds:
        result, seconds, sigma = sample_bumps(seed)
        intervals = [f"{low:.3f} to {high:.3f}" for low, high in np.quantile(sigma, [0.05, 0.95], axis=0).T]
        row(seed, *measures(result, seconds), *intervals)


def ranks_of_truth(seed):
    return (sample_bumps(seed, num_chains=1, num_warmup=150, num_samples=300)[2] < SIGMA).mean(0)


def coverage(chosen, count=40):
    """One short chain for each of many data sets."""
    ranks = np.array([ranks_of_truth(100 + k) for k in range(count)])
    header("interval", *(f"true {value}" for value in SIGMA), "all", "95% range of that rate")
    for level in (0.5, 0.9):
        covered = np.abs(ranks - 0.5) < level / 2
        low, high = binomtest(int(covered.sum()), covered.size).proportion_ci()
        counts = [f"{hits} of {count}" for hits in covered.sum(0)]
        row(f"{level:.0%}", *counts, f"{covered.mean():.0%}", f"{low:.0%} to {high:.0%}")


def elpd(fit):
    loo = az.loo(to_arviz(fit))
    return loo.elpd_loo if az.__version__.startswith("0.") else loo.elpd


def noise(chosen):
    X, y = map(torch.from_numpy, table(chosen.data, "mcycle"))
    y = (y - y.mean()) / y.std()
    constant = elpd(run_nuts(MultiscaleModel(X, 6), X, y, random_state=0, verbose=False))
    header("model", "seed", *COLUMNS, "LOO gain over constant noise")
    for seed in chosen.seeds:
        result, seconds = timed(run_nuts, varying_noise(X), X, y, random_state=seed, verbose=False)
        row("mcycle, varying noise", seed, *measures(result, seconds), f"{elpd(result) - constant:.1f}")


def poisson(chosen):
    header("model", "seed", *COLUMNS)
    for seed in chosen.seeds:
        data = poisson_data(seed)
        model = poisson_field(data[0], GaussianKernel(0.2))
        row("Poisson field", seed, *measures(*timed(run_nuts, model, *data, random_state=seed, verbose=False)))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (real, bumps, coverage, noise, poisson)}
    chosen = options(__doc__, list(parts))
    # The tables report convergence themselves.
    warnings.simplefilter("ignore", ConvergenceWarning)
    for part in chosen.only:
        parts[part](chosen)
