"""Models as a user would write them around ``MultiscaleFunction``."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch

from pyro_msgp import MultiscaleFunction


def varying_noise(X, n_basis=6, n_noise_basis=6):
    """A mean and a log noise level, for standardized targets."""
    mean = MultiscaleFunction("mean", X, n_basis, zero_mean=True)
    log_noise = MultiscaleFunction("log_noise", X, n_noise_basis, zero_mean=True)

    def model(X, y=None):
        level = pyro.sample("level", dist.Normal(X.new_tensor(0.0), 1.0))
        noise_level = pyro.sample("noise_level", dist.Normal(X.new_tensor(-1.0), 1.0))
        with pyro.plate("data", len(X)):
            pyro.sample("obs", dist.Normal(level + mean(X), (noise_level + log_noise(X)).exp()), obs=y)

    return model


def poisson_data(seed, n=500):
    """Sites in the unit square, with an exposure, two covariates and counts."""
    rng = np.random.default_rng(seed)
    X, covariates, exposure = rng.uniform(size=(n, 2)), rng.normal(size=(n, 2)), rng.uniform(0.5, 2, n)
    field = 0.8 * np.sin(5 * X[:, 0]) * np.cos(4 * X[:, 1]) + np.exp(-((X - [0.7, 0.3]) ** 2).sum(1) / 0.02)
    counts = rng.poisson(exposure * np.exp(1 + field + covariates @ [0.3, -0.2]))
    return tuple(torch.from_numpy(a).double() for a in (X, covariates, exposure, counts))


def poisson_field(X, kernel, n_basis=9):
    field = MultiscaleFunction("field", X, n_basis, kernel=kernel, zero_mean=True)

    def model(X, covariates, exposure, counts=None):
        intercept = pyro.sample("intercept", dist.Normal(X.new_tensor(0.0), 3.0))
        effects = pyro.sample("effects", dist.Normal(X.new_zeros(2), 1.0).to_event(1))
        with pyro.plate("sites", len(X)):
            rate = exposure * torch.exp(intercept + covariates @ effects + field(X))
            pyro.sample("obs", dist.Poisson(rate), obs=counts)

    return model
