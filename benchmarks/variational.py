"""SVI against NUTS, with and without minibatches."""

import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from common import header, options, row, timed

from pyro_msgp import MultiscaleFunction, diagnose, run_nuts, run_svi

BUMPS = torch.tensor([[-2.0, 0.5, 1.0], [0.3, 0.05, -0.8], [2.2, 0.2, 0.7]], dtype=torch.float64)
"""Each has a center, a sigma and a height."""


def bumps(X):
    return (-0.5 * (X - BUMPS[:, 0]) ** 2 / BUMPS[:, 1]).exp() @ BUMPS[:, 2]


def hills(X):
    first, second = (X + 1) ** 2 / X.new_tensor([0.3, 1.0]), (X - 1.2) ** 2 / X.new_tensor([0.8, 0.2])
    return (-0.5 * first.sum(1)).exp() - 0.8 * (-0.5 * second.sum(1)).exp()


PROBLEMS = {
    "three bumps": (bumps, 1, 3, False),
    "two hills": (hills, 2, 2, False),
    "counts": (lambda X: 2 * bumps(X), 1, 3, True),
}
"""The function, its inputs and basis functions, and whether it is a log rate."""


def simulate(name, n, seed):
    function, d, _, counts = PROBLEMS[name]
    random = np.random.default_rng(seed)
    X = torch.tensor(random.uniform(-3.5, 3.5, (n, d)))
    f = function(X)
    return X, torch.tensor(random.poisson((1 + f).exp()) if counts else random.normal(f, 0.1)).double(), f + counts


def own_model(name, X, batch):
    """As a user would write it, with a plate that may subsample."""
    f, counts = MultiscaleFunction("f", X, PROBLEMS[name][2]), PROBLEMS[name][3]

    def model(X, y=None):
        draw, level = f.sample(), pyro.sample("level", dist.Normal(X.new_zeros(()), 3.0))
        noise = None if counts else pyro.sample("noise", dist.LogNormal(X.new_tensor(-1.0), 1.0))
        with pyro.plate("rows", len(X), subsample_size=batch) as rows:
            mean = level + draw(X[rows])
            pyro.sample("y", dist.Poisson(mean.exp()) if counts else dist.Normal(mean, noise), obs=y[rows])

    return model


def error_and_widths(result, X, truth):
    """The error of the mean, and the standard deviations of log sigma, with the functions in order."""
    centers, sigma, weights = (result.samples[f"f.{name}"][::4] for name in ("centers", "sigma", "weights"))
    values = (-0.5 * ((X[:, None, None] - centers) ** 2 / sigma).sum(-1)).exp()
    mean = ((values * weights).sum(-1) + result.samples["level"][::4]).mean(1)
    ordered = sigma.take_along_dim(centers[..., :1].argsort(1), 1)
    return float((mean - truth).square().mean().sqrt()), ordered.log().std(0).flatten().numpy()


def against_nuts(chosen):
    header(
        "problem",
        "batch",
        "within twice NUTS's error",
        "passed",
        "passed, and not within",
        "widths' sd over NUTS's",
        "median k",
        "seconds",
    )
    for name in PROBLEMS:
        found = {None: [], 64: []}
        for seed in chosen.seeds:
            (X, y, _), (new, _, truth) = simulate(name, 1000, seed), simulate(name, 500, 1000 + seed)
            exact = run_nuts(
                own_model(name, X, None), X, y, num_chains=2, num_samples=600, random_state=seed, verbose=False
            )
            error, spread = error_and_widths(exact, new, truth)
            for batch, runs in found.items():
                result, seconds = timed(run_svi, own_model(name, X, batch), X, y, random_state=seed, verbose=False)
                own_error, own_spread = error_and_widths(result, new, truth)
                ratio = np.exp(np.log(own_spread / spread).mean())
                runs.append(
                    (own_error < 2 * error, diagnose(result).ok, ratio, result.pareto_k or np.inf, seconds)
                )
        for batch, runs in found.items():
            within, passed, ratio, k, seconds = np.transpose(runs)
            counts = (f"{each.sum():.0f} of {len(runs)}" for each in (within, passed, passed * (1 - within)))
            spreads = f"{np.median(ratio):.2f} ({ratio.min():.2f} to {ratio.max():.2f})"
            row(name, batch or "all", *counts, spreads, f"{np.median(k):.2f}", f"{np.median(seconds):.1f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    chosen = options(__doc__, ["against_nuts"])
    for part in chosen.only:
        globals()[part](chosen)
