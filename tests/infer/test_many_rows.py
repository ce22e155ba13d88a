"""NUTS on so many rows that it moves in other coordinates."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import optimize

from pyro_msgp import MultiscaleFunction, run_nuts


@pytest.mark.medium
def test_many_rows_take_few_gradients_and_give_the_posterior_of_least_squares():

    def bump(x, center, sigma, height):
        return height * np.exp(-0.5 * (x - center) ** 2 / sigma)

    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, 6000)
    targets = bump(x, 0.5, 0.2, 1.0) + rng.normal(0, 0.1, 6000)
    rows, observed = torch.tensor(x)[:, None], torch.tensor(targets)
    f = MultiscaleFunction("f", rows, 1)

    def model():
        pyro.sample("y", dist.Normal(f(rows), 0.1).to_event(1), obs=observed)

    result = run_nuts(model, num_chains=2, num_warmup=200, random_state=0)
    mean, covariance = optimize.curve_fit(bump, x, targets, [0.5, 0.2, 1.0], np.full(6000, 0.1), True)
    draws = torch.stack([result.samples[f"f.{name}"].ravel() for name in ("centers", "sigma", "weights")], 1)
    z = (draws.numpy() - mean) / np.sqrt(covariance.diagonal())
    np.testing.assert_allclose([z.mean(0), z.std(0) - 1], 0, atol=0.15)
    assert result.stats["n_steps"].mean() < 16
