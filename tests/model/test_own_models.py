"""What a user's own model needs after its fit: bands, a log likelihood, parameters, a checkpoint."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO, autoguide
from pyro.nn import PyroModule
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from support import assert_moments, held_values, randn, short_run, tensor

import pyro_msgp as ms

SHORT = {"num_chains": 2, "num_warmup": 150, "num_samples": 100, "random_state": 0}


def nuts(model, *args):
    with short_run():
        return ms.run_nuts(model, *args, **SHORT)


def observe(mean, y):
    with pyro.plate("rows", mean.shape[-1]):
        pyro.sample("y", dist.Normal(mean, 0.1), obs=y)


class TestBands:
    t = torch.linspace(0, 6, 40).double()
    X, second = t.repeat(2)[:, None], torch.cat([0 * t, 0 * t + 1])[:, None]
    y = torch.sin(X + 1.5 * second)[:, 0] + torch.tensor(np.random.default_rng(0).normal(0, 0.1, 80))

    def lagged(self):
        f = ms.MultiscaleFunction("f", self.X, 3)

        def model(X, y=None):
            lag = pyro.sample("lag", dist.Normal(tensor(1.0), 0.5))
            observe(f(X + lag[..., None] * self.second), y)

        return model

    @pytest.mark.medium
    def test_a_learned_lag_adds_nothing_at_the_rows_also_for_a_loaded_result(self, tmp_path):
        model = self.lagged()
        result = nuts(model, self.X, self.y)
        result.save(tmp_path / "fit")
        expected = ms.to_arviz(result)["posterior_predictive"]["y"].std(("chain", "draw")).values
        for each, parallel in ((model, False), (self.lagged(), True)):
            predictive = Predictive(each, ms.load(tmp_path / "fit").samples, parallel=parallel)
            np.testing.assert_allclose(predictive(self.X)["y"].std(0).flatten(), expected, rtol=0.3)
            assert predictive(self.X + 50)["y"].std(0).min() > 0.5

    def test_a_network_under_pyros_own_loop(self):
        f, layer = ms.MultiscaleFunction("f", self.X, 3), torch.nn.Linear(1, 1).double()
        torch.nn.init.constant_(layer.bias, 4.0)

        def model(X, y=None):
            return pyro.deterministic("v", f(pyro.module("layer", layer)(X)) - f(layer(X), residual=False))

        guide = autoguide.AutoNormal(model)
        SVI(model, guide, pyro.optim.Adam({"lr": 0.0}), Trace_ELBO()).step(self.X)
        predictive = Predictive(model, guide=guide, num_samples=20)
        assert not predictive(self.X)["v"].any()
        assert predictive(self.X + 1000)["v"].std() > 0.5

    @pytest.mark.parametrize("n_basis", [6, pytest.param("auto", marks=pytest.mark.medium)])
    @pytest.mark.medium
    def test_in_a_gap_it_is_near_the_exact_gps_and_arviz_has_the_same(self, n_basis):
        rng = np.random.default_rng(1)
        X, new = tensor(np.r_[rng.uniform(0, 4, 60), rng.uniform(6, 10, 60)][:, None]), tensor([[5.0], [30.0]])
        y, f = X[:, 0].sin() + tensor(rng.normal(0, 0.1, 120)), ms.MultiscaleFunction("f", X, n_basis)

        def model():
            observe(f(X), y)
            pyro.deterministic("new", f(new))

        result = nuts(model)
        exact = GaussianProcessRegressor(kernels.ConstantKernel() * kernels.RBF(), alpha=0.01).fit(X, y)
        gap, far = Predictive(model, result.samples)()["new"].reshape(-1, 2).std(0)
        assert 0.6 < gap / exact.predict(new, True)[1][0] < (1.8 if n_basis == 6 else 4)
        assert far > 0.5
        in_arviz = ms.to_arviz(result)["posterior"]["new"].std(("chain", "draw")).values
        np.testing.assert_allclose(in_arviz, [gap, far], rtol=0.4)


X = torch.linspace(-3, 3, 40).double()[:, None]
Y = torch.exp(-2 * X[:, 0] ** 2) + torch.tensor(np.random.default_rng(0).normal(0, 0.1, 40))


@pytest.mark.medium
def test_a_factor_in_a_plate_is_a_likelihood_unless_it_is_a_prior():
    f = ms.MultiscaleFunction("f", X, 1)

    def model():
        with pyro.plate("groups", 3):
            pyro.factor("penalty", -pyro.sample("effect", dist.Normal(X.new_zeros(()), 1.0)).square())
        with pyro.plate("rows", 40):
            mean = pyro.deterministic("mean", f(X), 0)
            with poutine.mask(mask=Y < 0.8):
                pyro.sample("y", dist.Normal(mean, 0.1), obs=Y)
            with poutine.mask(mask=Y >= 0.8):
                pyro.factor("censored", torch.special.log_ndtr((mean - 0.8) / 0.1))

    data = ms.to_arviz(nuts(model))
    assert set(data["log_likelihood"]) == {"y", "censored"}
    assert set(data["observed_data"]) == set(data["posterior_predictive"]) == {"y"}
    mean = tensor(data["posterior"]["mean"].values)[..., Y >= 0.8]
    np.testing.assert_allclose(data["log_likelihood"]["censored"], torch.special.log_ndtr((mean - 0.8) / 0.1))


@pytest.mark.parametrize("n_basis", [1, "auto", "model"])
@pytest.mark.medium
def test_a_loaded_result_takes_its_model_again(n_basis, tmp_path):
    def build():
        if n_basis == "model":
            return ms.MultiscaleModel(X, 1)
        f = ms.MultiscaleFunction("f", X, n_basis)
        return lambda X, y: observe(f(X), y)

    result = nuts(build(), X, Y)
    result.save(tmp_path / "fit")
    again, first = ms.to_arviz(ms.load(tmp_path / "fit"), X, Y, model=build()), ms.to_arviz(result)
    assert again["log_likelihood"].equals(first["log_likelihood"])
    assert set(again["posterior"]) == set(first["posterior"])
    with pytest.raises(ValueError, match="not the model of the fit"):
        ms.to_arviz(ms.load(tmp_path / "fit"), model=lambda: pyro.sample("other", dist.Normal(0.0, 1.0)))


def test_fitted_parameters_reach_predictive():
    f = ms.MultiscaleFunction("f", X, 1)

    def model(X, y=None):
        observe(pyro.deterministic("mean", pyro.param("level", tensor(0.0)) + f(X)), y)

    result = ms.run_map(model, X, Y + 5, random_state=0)
    mean = Predictive(poutine.substitute(model, result.params), result.samples)(X)["mean"]
    assert (mean - Y - 5).std() < 0.12
    assert (mean - Y - 5).mean().abs() < 0.01


class Curve(PyroModule):
    def __init__(self, X, **options):
        super().__init__()
        self.f = ms.MultiscaleFunction("f", X, 2, **options)

    def forward(self, X, y=None):
        observe(pyro.deterministic("mean", self.f(X)), y)


class TestStateDict:
    @pytest.mark.parametrize("kernel", ["gaussian", ms.GaussianKernel(1.0) + ms.LinearKernel()])
    def test_a_function_built_on_other_rows_has_the_same_sites_and_density(self, kernel):
        model, again = Curve(X, kernel=kernel), Curve(5 + 0.01 * randn(9, 1), kernel=kernel)
        again.load_state_dict(model.state_dict())
        one, other = (ms.log_density(each, X, Y, jacobian=True) for each in (model, again))
        z = one.start + 0.3 * randn(len(one.start))
        torch.testing.assert_close(other.values(z), one.values(z))
        torch.testing.assert_close(other(z), one(z))
        assert max(value.numel() for value in model.state_dict().values()) < 5

    def test_what_needs_the_rows_says_so(self):
        state = Curve(X, zero_mean=True).state_dict()
        Curve(X, zero_mean=True).load_state_dict(state)
        with pytest.raises(RuntimeError, match="built on other rows"):
            Curve(X + 1, zero_mean=True).load_state_dict(state)


@pytest.mark.parametrize("parallel", [True, False])
def test_pooled_outputs_give_the_common_curve_and_a_new_one(parallel):
    held = {name: value for name, value in held_values().items() if name != "noise_std"} | {"output_spread": 0.5}
    f, count = ms.MultiscaleFunction("f", X, priors=held, n_outputs=3, pooled=True), 4000 if parallel else 400
    common = randn(4)
    samples = {"f.common_white_weights": common.expand(count, 4), "f.white_weights": randn(count, 3, 4)}

    def model():
        for curve in ("common", "new"):
            pyro.deterministic(curve, f(X[[10, 25]], curve=curve))
        pyro.deterministic("own", f(X[[10, 25]])[..., 0])

    draws = Predictive(model, samples, parallel=parallel)()
    shared, new, own = (draws[name].reshape(count, 2) for name in ("common", "new", "own"))
    assert shared.std(0).max() < 1e-12
    # Here the old outputs' own parts are draws from the prior too.
    assert_moments(new, shared[0], own.T.cov(), effective=count // 2)
    assert_moments(own, shared[0], own.T.cov())
    with pytest.raises(ValueError, match="pooled=True"):
        ms.MultiscaleFunction("g", X, 1)(X, curve="new")
