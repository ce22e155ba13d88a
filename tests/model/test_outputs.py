"""Several functions on one basis, and the part of the GP that a basis cannot carry."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive
from support import Dense, assert_moments, held_values, rbf, short_run, slow, tensor, wave

import pyro_msgp as ms

HELD = {name: value for name, value in held_values().items() if name != "noise_std"}


def draws_of(function, count=4000):
    return Predictive(lambda: pyro.deterministic("values", function()), num_samples=count, parallel=True)()[
        "values"
    ]


def subjects(k, n, seed=0):
    """Curves that are one bump and one dip, of heights that differ a little."""
    rng, heights = np.random.default_rng(seed), np.random.default_rng(9).normal([1.5, -1], 0.25, (k, 2))
    x, who = rng.uniform(-3, 3, (k * n, 1)), np.arange(k).repeat(n)
    f = (np.exp(-((x - [-1, 1.2]) ** 2) / [1.0, 0.4]) * heights[who]).sum(1)
    return tensor(x), torch.from_numpy(who), tensor(f + rng.normal(0, 0.3, k * n))


def model_of(f, noise=None):
    def model(X, who, y=None):
        std = pyro.sample("noise", dist.LogNormal(tensor(-1.0), 1.0)) if noise is None else noise
        values = f(X)
        with pyro.plate("data", len(X)):
            pyro.sample("obs", dist.Normal(values[..., torch.arange(len(X)), who], std), obs=y)

    return model


@pytest.mark.parametrize("pooled", [False, True])
def test_the_posterior_of_several_outputs_is_the_dense_one(pooled):
    X, who, y = subjects(3, 8)
    f = ms.MultiscaleFunction(
        "f", X, priors=HELD | ({"output_spread": 0.4} if pooled else {}), n_outputs=3, pooled=pooled
    )
    assert f(X).shape == f.sample()(X).shape == (24, 3)
    result = ms.run_nuts(model_of(f, 0.3), X, who, y, num_chains=2, num_warmup=100, random_state=0)

    dense, between = Dense(**held_values()), 0.16 * torch.eye(3) + 1 if pooled else torch.eye(3)
    design = (torch.eye(3)[who][..., None] * dense.values(X)[:, None]).flatten(1)
    precision = torch.kron(torch.linalg.inv(between.double()).contiguous(), dense.gram) + design.T @ design / 0.09
    covariance = torch.linalg.inv(precision)
    assert_moments(
        result.samples["f.weights"].flatten(1), covariance @ design.T @ y / 0.09, covariance, effective=800
    )
    assert ms.to_arviz(result)["posterior"]["f.weights"].dims[2:] == ("output", "basis")


def held_out_error(seed, k, pooled):
    (X, who, y), (X_new, who_new, y_new) = subjects(14, 20, seed), subjects(14, 100, seed + 1)
    model = model_of(ms.MultiscaleFunction("f", X, 2, n_outputs=k, pooled=pooled))
    with short_run():
        result = ms.run_nuts(model, X, who % k, y, random_state=0)
    found = ms.diagnose(result)
    assert k == 1 or max(each.r_hat for each in (found.predictions, found.widths, found.other)) <= 1.05
    mean = Predictive(model, result.samples, parallel=True)(X_new, who_new % k)["obs"].mean(0)
    return float((mean - y_new).square().mean())


@pytest.mark.slow
def test_fourteen_subjects_converge_and_gain_by_pooling():
    """The gain over independent weights is small enough for one data set to hide it."""
    pooled, independent, common = (
        np.mean([held_out_error(seed, *setting) for seed in range(0, 10, 2)])
        for setting in [(14, True), (14, False), (1, False)]
    )
    assert pooled < min(independent, common)


@pytest.mark.parametrize("run", [ms.run_map, slow(ms.run_svi)])
def test_the_other_methods_take_them(run):
    X, who, y = subjects(4, 20)
    model = model_of(ms.MultiscaleFunction("f", X, 2, n_outputs=4, pooled=True, zero_mean=True))
    with short_run():
        samples = run(model, X, who, y, max_iter=100, random_state=0).samples
    assert samples["f.weights"].shape[1:] == (4, 2)
    assert samples["noise"].mean() < 0.5


@pytest.mark.parametrize(
    ("options", "message"), [({"pooled": True}, "needs n_outputs"), ({"n_outputs": 0}, "n_outputs must")]
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ms.MultiscaleFunction("f", wave()[0], 2, **options)


class TestResidual:
    def test_it_is_the_rest_of_the_gp_given_that_it_is_0_at_the_rows(self):
        X, new = tensor([[-1.0], [0.3], [1.0], [1.5]]), tensor([[0.0], [2.0], [2.3], [30.0]])
        f, both = ms.MultiscaleFunction("f", X, priors=HELD), torch.cat([X, new])
        rest = rbf(both, both, HELD["lengthscale"], 1.5) - Dense(**held_values()).covariance(both)
        expected = rest[4:, 4:] - rest[4:, :4] @ torch.linalg.solve(rest[:4, :4], rest[:4, 4:])

        found = draws_of(lambda: f(both, residual=True) - f(both)).reshape(-1, 8)
        assert not found[:, :4].any()
        assert_moments(found[:, 4:], 0 * new[:, 0], expected)
        assert expected[-1, -1] == 1.5

    def test_a_forecast_widens_and_the_fit_stays(self):
        X, y = wave()
        f = ms.MultiscaleFunction("f", X, 4)

        def model(X, y=None, residual=True):
            with pyro.plate("data", len(X)):
                pyro.sample("obs", dist.Normal(f(X, residual=residual), 0.1), obs=y)

        with short_run():
            one, other = (
                ms.run_map(model, X, y, residual=each, max_iter=60, random_state=0).samples
                for each in (True, False)
            )
        torch.testing.assert_close(one, other)
        samples = {name: value.expand(400, *value.shape[1:]) for name, value in one.items()}
        near, far = Predictive(model, samples, parallel=True)(tensor([[0.1], [50.0]]))["obs"].std(0).flatten()
        assert near == pytest.approx(0.1, rel=0.15)
        assert far == pytest.approx((one["f.variance"].item() + 0.01) ** 0.5, rel=0.15)

    def test_pooled_outputs_share_it_and_two_calls_cannot(self):
        f = ms.MultiscaleFunction("f", wave()[0], priors=HELD | {"output_spread": 0.5}, n_outputs=2, pooled=True)
        found = draws_of(lambda: f([[40.0]], residual=True)).reshape(-1, 2)
        assert_moments(found, tensor([0.0, 0.0]), 1.5 * (1 + 0.25 * torch.eye(2).double()))
        with pytest.raises(ValueError, match="in one call"):
            draws_of(lambda: f([[40.0]], residual=True) + f([[41.0]], residual=True))


def test_many_draws_at_once_need_little_more_memory_than_their_values():
    class Largest(torch.overrides.TorchFunctionMode):
        size = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            found = function(*args, **kwargs or {})
            if isinstance(found, torch.Tensor):
                self.size = max(self.size, found.untyped_storage().nbytes())
            return found

    rows = torch.linspace(0, 1, 20, dtype=torch.float64)[:, None]
    f, far = ms.MultiscaleFunction("f", rows, 2, n_outputs=10), 2 + rows.repeat(20, 1)

    def model(X):
        return pyro.deterministic("values", f(X))

    draws = Predictive(model, num_samples=200, parallel=True)(rows)
    del draws["values"]
    with Largest() as largest:
        values = Predictive(model, draws, parallel=True, return_sites=["values"])(far)["values"]
    assert values.std(0).min() > 0.1
    assert largest.size < 2 * values.nbytes
