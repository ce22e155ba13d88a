"""A pair from outside, and each further built-in one, works in every part of the package."""

import math

import numpy as np
import pyro.contrib.gp as gp
import pyro.distributions as dist
import pytest
import torch
from support import MaternBySpectrum, fit_briefly, log_joint, randn, short_run, slow, tensor, wave

from pyro_msgp import (
    GaussianBasis,
    GaussianKernel,
    Kernel,
    MultiscaleModel,
    MultiscaleRegressor,
    PeriodicKernel,
    PolynomialKernel,
    gram,
    plots,
    register_pair,
)

X, y = wave(45)


def stretched_kernel():
    """The Gaussian kernel with its variance multiplied by a parameter. Workers cannot import the class."""

    class Stretched(Kernel):
        priors = {"stretch": dist.Uniform(1.0, 3.0)}  # noqa: RUF012

        def correlation(self, x, other):
            return torch.exp(-0.5 * (torch.cdist(x, other) * self.stretch) ** 2)

    register_pair(
        Stretched,
        GaussianBasis,
        lambda kernel, basis: gram(GaussianKernel(kernel.lengthscale / kernel.stretch, kernel.variance), basis),
        min_ratio=0.5,
    )
    return Stretched(1.0, stretch=2.0)


def test_a_registered_pair_has_the_density_that_it_should():
    held = {"sigma": tensor([[0.7], [0.9], [1.3]]), "variance": 1.5, "noise_std": 0.3, "centers": randn(3, 1)}
    own = MultiscaleModel(X, kernel=stretched_kernel(), priors=held | {"lengthscale": 1.0}, objective="vfe")
    known = MultiscaleModel(X, priors=held | {"lengthscale": 0.4}, objective="vfe")
    expected = log_joint(known, {}, X, y) - math.log(2)
    torch.testing.assert_close(log_joint(own, {"stretch": tensor(2.5)}, X, y), expected)


@pytest.mark.parametrize("inference", ["map", slow("svi"), slow("nuts")])
@pytest.mark.medium
def test_a_registered_pair_under_every_method(inference):
    options = {"num_chains": 2, "n_jobs": 2} if inference == "nuts" else {}
    regressor = fit_briefly(MultiscaleRegressor, X, y, 3, inference, kernel=stretched_kernel(), **options)
    data = regressor.to_arviz()
    assert ((data["posterior"]["stretch"] > 1) & (data["posterior"]["stretch"] < 3)).all()
    assert data["prior"]["stretch"].std() == pytest.approx(2 / 12**0.5, rel=0.1)
    assert regressor.score(X, y) > 0.85
    assert len(plots.plot_basis(data, X).lines) == 3


@pytest.mark.parametrize(
    ("kernel", "basis"),
    [
        ("matern12", "axis"),
        ("matern52", "spline"),
        ("matern32", "kernel"),
        ("rational_quadratic", "axis"),
        (gp.kernels.Product(gp.kernels.RBF(1), gp.kernels.Matern52(1)), "axis"),
        (MaternBySpectrum(1.0, nu=1.5), "axis"),
        (PolynomialKernel(degree=5, offset=1.0), "polynomial"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_each_pair_fits(kernel, basis):
    with short_run():
        regressor = MultiscaleRegressor(6, kernel=kernel, basis=basis, max_iter=30, random_state=0).fit(X, y)
    new, truth = wave(200, seed=1)
    mean, std = regressor.predict(new, return_std=True)
    assert regressor.score(new, truth) > 0.93
    assert np.mean(np.abs(truth.numpy() - mean) < 2 * std) > 0.85


def test_a_periodic_kernel_finds_its_period_and_extrapolates():
    rows, targets = 3 * X, np.sin(6 * X[:, 0].numpy()) + 0.05 * np.random.default_rng(0).normal(size=45)
    regressor = MultiscaleRegressor(3, kernel=PeriodicKernel(0.7, period=3.1), basis="wrapped", random_state=0)
    mean, std = regressor.fit(rows, targets).predict(rows + 4 * math.pi, return_std=True)
    np.testing.assert_allclose(mean, np.sin(2 * rows[:, 0].numpy()), atol=0.15)
    assert std.max() < 0.2
