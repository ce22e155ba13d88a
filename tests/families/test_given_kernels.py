"""A covariance function that is not stationary, and a period that starts a little off."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from support import rand, randn, short_run, slow

import pyro_msgp as ms
from pyro_msgp._families.catalog import as_kernel


def on_a_sphere(a, b):
    a, b = (
        torch.stack([x[:, 0].cos() * x[:, 1].cos(), x[:, 0].cos() * x[:, 1].sin(), x[:, 0].sin()], 1)
        for x in (a, b)
    )
    return (4 * (a @ b.T - 1)).exp()


@pytest.mark.parametrize(
    ("function", "is_stationary"),
    [
        (on_a_sphere, False),
        (lambda a, b: torch.minimum(a[:, :1], b[:, 0]), False),
        (lambda a, b: a @ b.T, False),
        (lambda a, b: (-torch.cdist(a.log(), b.log()).square()).exp(), False),
        (lambda a, b: (-(a[:, None] - b).abs().sum(-1)).exp(), True),
    ],
    ids=["sphere", "Brownian", "linear", "warped", "exponential"],
)
def test_only_a_stationary_function_is_stretched(function, is_stationary):
    X = 0.1 + rand(50, 2)
    kernel = as_kernel(function, X)
    torch.testing.assert_close(kernel(X), function(X, X))
    longer = kernel.set_params(lengthscale=2 * kernel.lengthscale)
    torch.testing.assert_close(longer(X), function(X / 2, X / 2) if is_stationary else function(X, X))


T = torch.linspace(0, 40, 200, dtype=torch.float64)[:, None]


@pytest.mark.parametrize("start", [1.03, slow(0.94)])
@pytest.mark.parametrize("way", ["sum", slow("alone"), slow("own model")])
def test_a_period_that_starts_a_few_percent_off_is_found(way, start):
    y, kernel = (2 * np.pi * T[:, 0]).sin() + 0.2 * randn(200), ms.PeriodicKernel(0.17, period=start)
    if way == "sum":
        found = (
            ms.MultiscaleRegressor(kernel=kernel + ms.LinearKernel(), random_state=0)
            .fit(T, y + 0.3 * T[:, 0])
            .period_["periodic"]
        )
    elif way == "alone":
        with short_run():
            found = (
                ms.MultiscaleRegressor(
                    4, kernel=kernel, basis="wrapped", objective="evidence", max_iter=50, random_state=0
                )
                .fit(T, y)
                .period_
            )
    else:
        f = ms.MultiscaleFunction("f", T, kernel=kernel + ms.LinearKernel())
        result = ms.run_map(lambda: pyro.sample("y", dist.Normal(f(T), 0.2).to_event(1), obs=y), random_state=0)
        found = result.samples["f.periodic.period"]
    assert found.item() == pytest.approx(1, abs=0.002)
