"""Simulation-based calibration: the rank of a prior draw among the posterior draws for its data is uniform."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from scipy import stats
from support import short_run, slow

from pyro_msgp import MultiscaleModel, run_nuts

PRIORS = {
    "lengthscale": dist.LogNormal(-0.5, 0.3),
    "variance": dist.LogNormal(0.0, 0.5),
    "noise_std": dist.LogNormal(-1.2, 0.4),
    "intercept": dist.Normal(0.0, 1.0),
}


def ranks(seed, collapsed):
    X = torch.linspace(-2, 2, 30, dtype=torch.float64)[:, None]
    model = MultiscaleModel(X, 2, priors=PRIORS, collapsed=collapsed)
    torch.manual_seed(seed)
    truth = {
        name: site["value"] for name, site in poutine.trace(model).get_trace(X).nodes.items() if "value" in site
    }
    with short_run():
        # The start comes from the prior, which saves the search for a good basis.
        lengths = {"num_chains": 1, "num_warmup": 200, "num_samples": 495}
        result = run_nuts(
            model, X, truth["obs"], init={"lengthscale": 0.6}, **lengths, random_state=seed, verbose=False
        )
    return np.concatenate(
        [
            (result.samples[name][::5] < truth[name]).sum(0).reshape(-1)
            for name in ("sigma", "noise_std", "weights")
        ]
    )


@pytest.mark.parametrize("count", [20, slow(200)])
@pytest.mark.medium
def test_ranks_are_uniform(count):
    # Half of the data sets go to each way of treating the weights.
    found = np.array([ranks(seed, seed % 2 == 0) for seed in range(count)])
    p_values = [stats.chisquare(np.bincount(column // 20, minlength=5)).pvalue for column in found.T]
    print("p-values of sigma[0], sigma[1], noise_std, weights[0], weights[1]:", np.round(p_values, 3))
    assert min(p_values) > 0.01 / len(p_values)
    # Too narrow a posterior shows in the extreme ranks before it shows in five bins.
    assert stats.binomtest(int(((found < 5) | (found > 94)).sum()), found.size, 0.1).pvalue > 0.001
