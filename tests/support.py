"""Data, and textbook formulas that share no code with the package."""

import math
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from pyro import poutine
from sklearn.exceptions import ConvergenceWarning

from pyro_msgp import SpectralKernel

CENTERS = np.array([-2.5, 0.3, 2.6])
SIGMA = np.array([0.36, 0.04, 0.16])
HEIGHTS = np.array([1.0, 1.2, 0.8])


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def rand(*shape):
    return torch.rand(shape, dtype=torch.float64)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def slow(*values):
    """A case of a parametrized test that is left to ``make test-slow``."""
    return pytest.param(*values, marks=pytest.mark.slow)


def short_run():
    """Silences the warning that a run is rightly given when a test cuts it short."""
    return warnings.catch_warnings(action="ignore", category=ConvergenceWarning)


def without_floor(estimator):
    """Its posterior, without the variance that is added away from the data."""
    return replace(estimator._result.posterior, floor=None)


BRIEF = {
    "map": {"max_iter": 15},
    "svi": {"max_iter": 15, "num_samples": 20},
    "nuts": {"num_chains": 1, "num_warmup": 3, "num_samples": 8},
}
_BRIEF = BRIEF | {"jump": {"num_chains": 2, "num_warmup": 5, "num_samples": 8}}


def fit_briefly(kind, X, y, n_basis, inference="map", **options):
    """For tests of what a fit gives, and not of how good it is."""
    options = {"inference": inference, "random_state": 0, "verbose": False} | _BRIEF[inference] | options
    with short_run():
        return kind(n_basis, **options).fit(X, y)


def bump_signal(X, centers=CENTERS):
    return np.exp(-((np.asarray(X) - centers) ** 2) / (2 * SIGMA)) @ HEIGHTS


def bumps(n=300, seed=0, centers=CENTERS):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-5, 5, (n, 1))
    return X, bump_signal(X, centers) + 0.1 * rng.standard_normal(n)


def wave(n=60, d=1, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (n, d))
    return torch.from_numpy(X), torch.from_numpy(np.sin(2 * X).sum(1) + 0.1 * rng.standard_normal(n))


def normal_density(x, mean, variances):
    """g(x, v, σ) between all rows of ``x`` and of ``mean``."""
    terms = torch.exp(-((x[:, None] - mean) ** 2) / (2 * variances)) / torch.sqrt(2 * math.pi * variances)
    return terms.prod(-1)


def rbf(x, other, lengthscale, variance):
    return variance * torch.exp(-0.5 * (((x[:, None] - other) / lengthscale) ** 2).sum(-1))


def paper_gram(centers, sigma, lengthscale, variance):
    """U_Ψ / c, for unit-area basis functions."""
    c = variance * torch.sqrt(2 * math.pi * lengthscale**2).prod()
    return normal_density(centers, centers, sigma[:, None] + sigma - lengthscale**2) / c


class Dense:
    """The sparse GP with n×n matrices. Weights are heights."""

    def __init__(self, centers, sigma, lengthscale, variance, noise_std):
        self.centers, self.sigma, self.variance, self.noise = centers, sigma, variance, noise_std**2
        self.area = torch.sqrt(2 * math.pi * sigma).prod(-1)
        self.gram = paper_gram(centers, sigma, lengthscale, variance) * self.area * self.area[:, None]

    def values(self, X):
        return normal_density(X, self.centers, self.sigma) * self.area

    def covariance(self, X):
        return self.values(X) @ torch.linalg.solve(self.gram, self.values(X).T)

    def residual(self, X):
        return self.variance - self.covariance(X).diagonal()

    def objective(self, name, X, y, intercept_std=0.0):
        r = self.residual(X)
        covariance = self.covariance(X) + intercept_std**2 + torch.diag(self.noise + r * (name == "fitc"))
        value = torch.distributions.MultivariateNormal(torch.zeros_like(y), covariance).log_prob(y)
        penalty = {"vfe": (r / self.noise).sum(), "tight": (r / self.noise).log1p().sum()}.get(name, 0.0)
        return value - 0.5 * penalty

    def posterior(self, X, y, intercept_std=None, objective="evidence"):
        """The mean and covariance of the weights, followed by a zero-mean intercept if it has a prior."""
        design, precision = self.values(X), self.gram
        if intercept_std is not None:
            design = torch.cat([design, torch.ones_like(y)[:, None]], 1)
            precision = torch.block_diag(precision, tensor([[intercept_std**-2]]))
        weighted = design.T / (self.noise + self.residual(X) * (objective == "fitc"))
        covariance = torch.linalg.inv(precision + weighted @ design)
        return covariance @ weighted @ y, covariance


def held_values(d=1):
    """A basis, a kernel and a noise level to hold fixed."""
    return {
        "centers": torch.linspace(-1.6, 1.6, 4 * d, dtype=torch.float64).reshape(d, 4).T * tensor([1, -1][:d]),
        "sigma": tensor([[0.3], [0.5], [0.2], [0.7]]).expand(4, d),
        "lengthscale": tensor([0.5, 0.6][:d]),
        "variance": tensor(1.5),
        "noise_std": tensor(0.3),
    }


def log_joint(model, values, *args):
    return poutine.trace(poutine.condition(model, values)).get_trace(*args).log_prob_sum()


def assert_moments(draws, mean, covariance, effective=None, sigmas=4.5):
    """Sample moments within their Monte Carlo error, in the coordinates that whiten the expected ones."""
    count = effective or len(draws)
    white = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), (draws - mean).T, upper=False)
    assert white.mean(1).abs().max() < sigmas / math.sqrt(count)
    assert (white.cov() - torch.eye(len(mean))).abs().max() < sigmas * math.sqrt(2 / count)


class MaternBySpectrum(SpectralKernel):
    """A kernel as a user would add it, with a parameter of its own."""

    def spectral_density(self, omega):
        return (2 * self.nu + omega**2) ** -(self.nu + 0.5)


class Cauchy(SpectralKernel):
    def spectral_density(self, omega):
        return torch.exp(-omega)
