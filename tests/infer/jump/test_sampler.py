"""The jump sampler draws from the posterior that it claims."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from support import slow, tensor

from pyro_msgp import MultiscaleModel
from pyro_msgp._core.dataset import Dataset
from pyro_msgp._infer.chain import RunLength
from pyro_msgp._infer.jump.bases import Bases
from pyro_msgp._infer.jump.chains import Run, sample_regression
from pyro_msgp._infer.jump.driver import sample_gaussian
from pyro_msgp._infer.jump.space import Regression
from pyro_msgp._model.auto_prior import UpTo
from pyro_msgp._peaks.space import Peaks

X = np.linspace(-2, 2, 12)[:, None]
Y = np.array([0.1, -0.3, 0.2, 0.9, 1.3, 0.4, 0.1, -0.2, -0.6, -0.7, 0.1, 0.2])
PRIORS = {
    "centers": dist.Uniform(-2.0, 2.0),
    "log_width": dist.Normal(0.5, 1.0),
    "lengthscale": dist.LogNormal(-0.7, 0.3),
    "variance": dist.LogNormal(0.0, 0.5),
    "noise_std": dist.LogNormal(-1.0, 0.3),
    "intercept": dist.Normal(0.0, 0.5),
}


def run(chains, warmup, samples, visits, seed=0):
    return Run(RunLength(chains, warmup, samples), seed, visits=visits)


def assert_shares(counts, expected, slack=0.0):
    """Within the error that batches of successive draws show."""
    batches = (counts.reshape(40, -1, 1) == np.arange(len(expected))).mean(1)
    assert (np.abs(batches.mean(0) - expected) < 4 * batches.std(0) / np.sqrt(40) + slack).all()
    assert batches.std(0).max() / np.sqrt(40) < 0.012


def covariances(rng, count, m, rows):
    """Of intercept + f at the rows, and the noise, for draws from ``PRIORS``. It uses the paper's formulas."""
    own, variance, noise = (rng.lognormal(*each, (count, 1, 1)) for each in [(-1.4, 0.6), (0, 0.5), (-1, 0.3)])
    centers, sigma = rng.uniform(-2, 2, (count, m, 1)), own * (1 + rng.lognormal(0.5, 1, (count, m, 1))) / 2

    def g(a, b, variances):
        return np.exp(-((a - b) ** 2) / (2 * variances)) / np.sqrt(2 * np.pi * variances)

    gram = g(centers, centers.swapaxes(1, 2), sigma + sigma.swapaxes(1, 2) - own) / (
        variance * np.sqrt(2 * np.pi * own)
    )
    values = g(rows, centers, sigma)
    return values.swapaxes(1, 2) @ np.linalg.solve(gram, values) + 0.25, noise[:, 0]


@pytest.mark.parametrize(("d", "basis"), [(1, "axis"), slow(2, "axis"), slow(2, "rotated")])
def test_without_the_likelihood_it_returns_the_prior(d, basis):
    rows, y = tensor(np.c_[X, X[::-1] ** 3][:, :d]), tensor(Y)
    model = MultiscaleModel(rows, UpTo(6), y=y, basis=basis)
    space, regression = (
        Bases(model.function, rows, model.other_sites["noise_std"], y[:0]),
        Regression(Dataset(rows, y), rows.T[:0]),
    )
    found = sample_regression(
        space, regression, run(2, 50, 2000 * d, 15), lambda draws, _: draws, inverse_temperature=0.0
    )
    prior = 0.97 ** np.arange(7) * (np.arange(7) + 2) ** -1.5
    assert_shares(found.stats["n_basis"], prior / prior.sum())

    values, used = (
        space.values(found.shared[::8], found.own[::8]),
        found.own.new_ones(found.own.shape[1]).cumsum(0) <= found.n_basis[::8, None],
    )
    white = (values["log_width"][..., :d].mean(-1) - values["width_mean"][:, None]) / values["width_spread"][
        :, None
    ]
    assert stats.kstest(white[used], "norm").pvalue > 1e-3
    centers = values["centers"][used][:, 0]
    assert stats.kstest(centers[centers.abs() < 2], "uniform", (-2, 4)).pvalue > 1e-3
    assert (centers.abs() > 2).double().mean() == pytest.approx(1 - 1 / (1 + 0.08 * np.sqrt(2 * np.pi)), abs=0.04)
    assert (values["width_mean"].mean(), values["width_mean"].std()) == pytest.approx((2.5, 1.5), abs=0.3)


@pytest.mark.parametrize("known", [None, slow(np.linspace(0.05, 0.4, 12))], ids=["plain", "known_std"])
@pytest.mark.medium
def test_the_number_of_basis_functions_is_that_of_numerical_integration(known):
    rng, evidences = np.random.default_rng(0), []
    for m in range(4):
        covariance, noise = covariances(rng, 60_000, m, X[:, 0])
        covariance = covariance + (noise**2 + (0 if known is None else known**2))[..., None] * np.eye(12)
        normal = dist.MultivariateNormal(tensor(0 * Y), tensor(covariance), validate_args=False)
        evidences.append(float(normal.log_prob(tensor(Y)).exp().mean()) * stats.poisson.pmf(m, 1.5))

    data = Dataset(tensor(X), tensor(Y), None if known is None else tensor(known))
    model = MultiscaleModel(X, UpTo(3), y=Y, priors=PRIORS | {"n_basis": dist.Poisson(1.5)})
    counts = sample_gaussian(model, data, run(2, 50, 4000, 10)).draws["n_basis"]
    assert_shares(counts.numpy(), evidences / np.sum(evidences), slack=0.005)


def test_so_is_the_number_of_positive_peaks():
    x, rng, count, evidences = X[:, 0] / 2, np.random.default_rng(0), 300_000, []
    space = Peaks(Dataset(tensor(x[:, None]), tensor(2 * Y)), "gaussian", "positive", 0, 2, None)
    low, high = space.log_heights
    for m in range(3):
        center, width = rng.uniform(-1, 1, (m, count, 1)), np.exp(rng.uniform(np.log(2 / 11), 0, (m, count, 1)))
        scale = rng.lognormal((low + high) / 2, 0.3 + (high - low) / 4, (m, count, 1))
        errors = 2 * Y - (np.abs(rng.normal(0, scale)) * 0.5 ** ((2 * (x - center) / width) ** 2)).sum(0)
        noise = (space.least_noise + space.noise * rng.lognormal(0, 2, count)) ** 2
        # With a level that is N(0, 10²) integrated out.
        squares = (errors.var(1) * 12) / noise + 12 * errors.mean(1) ** 2 / (noise + 1200)
        evidences.append(np.mean(np.exp(-0.5 * squares) * noise**-5.5 / np.sqrt(noise + 1200)) * 0.5**m)

    found = sample_regression(space, space.regression, run(2, 50, 4000, 10), lambda draws, _: draws)
    assert_shares(found.stats["n_basis"], evidences / np.sum(evidences), slack=0.01)
    assert found.weights.min() >= 0


@pytest.mark.parametrize("count", [20, slow(500)])
@pytest.mark.medium
def test_simulation_based_calibration(count):
    rng, ranks, new = np.random.default_rng(0), [], tensor([[0.3]])
    model = MultiscaleModel(X, UpTo(30), y=Y, priors=PRIORS | {"n_basis": dist.Poisson(2.0)})
    for seed in range(count):
        m = rng.poisson(2)
        covariance, noise = covariances(rng, 1, m, np.r_[0.3, X[:, 0]])
        f = rng.multivariate_normal(np.zeros(13), covariance[0], check_valid="ignore")
        data = Dataset(tensor(X), tensor(f[1:] + noise[0] * rng.standard_normal(12)))
        posterior = sample_gaussian(model, data, run(1, 20, 49, 40, seed)).posterior
        draws = (
            posterior.draws["n_basis"] + tensor(rng.uniform(size=49)),
            posterior.draws["noise_std"],
            posterior.each_draw(new),
        )
        truths = m + rng.uniform(), noise.item(), f[0]
        ranks.append(
            [
                (int(torch.sum(each < truth)) + rng.uniform()) / 50
                for each, truth in zip(draws, truths, strict=True)
            ]
        )
    assert stats.kstest(ranks, "uniform").pvalue.min() > 0.003
