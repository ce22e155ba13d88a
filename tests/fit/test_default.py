"""The default fit: bases over a background."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern
from support import randn, short_run

from pyro_msgp import (
    MultiscaleFunction,
    MultiscaleModel,
    MultiscaleRegressor,
    RadialMaternKernel,
    load,
    plots,
    run_map,
)
from pyro_msgp._fit import policy
from pyro_msgp._objectives.kriging import ByNeighbors
from pyro_msgp._predict.background import Background
from pyro_msgp._predict.predictive import Predictive

rng = np.random.default_rng


def fit(X, y, *known, groups=None, **options):
    return MultiscaleRegressor(random_state=0, verbose=False, n_jobs=1, **options).fit(X, y, *known, groups=groups)


def rmse(a, b):
    return float(np.sqrt(np.mean((np.asarray(a) - b) ** 2)))


def rough_field(n, spot=0.0, d=2):
    """A draw under the exponential kernel, with a sharp spot and noise."""
    X = rng(0).uniform(0, 1, (n, d))
    f = np.linalg.cholesky(Matern(0.4, nu=0.5)(X)) @ rng(1).normal(size=n)
    return X, 5 + f + spot * np.exp(-((X - 0.3) ** 2).sum(1) / 0.01) + rng(2).normal(0, 0.1, n)


NEW = rng(3).uniform(0, 1, (7, 2))


def table():
    X = pd.DataFrame({"a": rng(0).lognormal(size=120), "b": rng(1).normal(size=120), "kind": list("abc") * 40})
    X = pd.concat([X, X[:20]])
    return X, np.log(X["a"]) + X["b"] * (X["kind"] == "a") + np.tile(rng(2).normal(0, 0.2, 120), 2)[:140]


@pytest.fixture(scope="module", params=["alone", "both", "trend", "table", "neighbors"])
def fitted(request):
    X, y = table() if request.param == "table" else rough_field(150, spot=20.0 * (request.param == "both"))
    options = {"both": {"background": RadialMaternKernel(0.4, nu=0.5)}, "trend": {"trend": "linear"}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy, "jump_bases", lambda task, best: [])
        patch.setattr("pyro_msgp._predict.background.MOST_EXACT", 100 if request.param == "neighbors" else 4000)
        patch.setattr("pyro_msgp._fit.validation._RIVALED", 0 if request.param == "neighbors" else 1500)

        model = fit(X, y, **options.get(request.param, {}))
    assert model.background_ is not None
    assert (model.n_basis_ > 0) == (request.param in ("both", "trend"))
    return (
        request.param,
        model,
        X,
        y,
        pd.concat([X[:2], X[20:25].assign(a=1.3)]) if request.param == "table" else NEW,
    )


class TestWhatWorksOnAnyFit:
    def test_files_and_the_predictor(self, fitted, tmp_path):
        kind, model, _, _, new = fitted
        expected, predictor = model.predict(new, True), model.to_predictor()
        model.save(tmp_path / "model")
        for other in (load(tmp_path / "model"), predictor):
            np.testing.assert_allclose(other.predict(new, True), expected, atol=1e-5)
            np.testing.assert_allclose(other.predict(new), expected[0], atol=1e-5)
        np.testing.assert_allclose(
            predictor.predict_gradient(new[2:], True), model.predict_gradient(new[2:], True), rtol=1e-4, atol=1e-7
        )
        if kind == "neighbors":
            with pytest.raises(ValueError, match="background=None"):
                predictor.to_onnx(tmp_path / "model.onnx")
            return
        predictor.to_onnx(tmp_path / "model.onnx")
        session = pytest.importorskip("onnxruntime", minversion="1.26").InferenceSession(tmp_path / "model.onnx")
        np.testing.assert_allclose(session.run(None, {"X": model._read(new).numpy()}), expected, atol=1e-5)

    def test_joint_draws_agree_with_the_band(self, fitted):
        _, model, _, _, new = fitted
        (mean, std), covariance = model.predict(new, True), model.predict(new, return_cov=True)[1]
        np.testing.assert_allclose(np.diag(covariance), std**2, rtol=1e-6)
        np.testing.assert_allclose(np.cov(model.sample_y(new, 4000)), covariance, atol=0.1 * std.max() ** 2)
        np.testing.assert_allclose(sum(model.predict_components(new).values()), mean)
        paths = np.array([function(new[2:]) for function in model.sample_functions(150)])
        inner = model.predict(new[2:], True, include_noise=False)[1]
        assert (np.abs(paths.mean(0) - mean[2:]) < 0.4 * std[2:]).all()
        if fitted[0] != "table":
            assert (paths.std(0) / inner).mean() == pytest.approx(1, abs=0.15)

    def test_reading_it(self, fitted):
        kind, model, X, y, new = fitted
        data = model.to_arviz()
        assert data["posterior"]["background.lengthscale"].shape[:2] == (1, 1000)
        assert rmse(data["posterior_predictive"]["obs"].mean(("chain", "draw")), model.predict(X)) < 0.05
        assert np.isfinite(model.local_lengthscale(new[:2], True)).all()
        assert len(model.basis_table()) == len(model.centers_)
        assert "MAP" in model._repr_html_inner()
        for plot in (plots.plot_widths, plots.plot_basis, plots.plot_basis_table):
            assert plot(model).figure
        if kind != "table":
            assert plots.plot_surface(model).collections
        if kind in ("alone", "both"):
            assert MultiscaleFunction("f", X, kernel=model.kernel_, basis=model.basis_)
            with short_run():
                assert run_map(MultiscaleModel(X, model.n_basis_ or 3), X, y, init=model, max_iter=2).samples


def test_the_joint_posterior_and_update_are_one_dense_gp():
    X, y = rough_field(120, spot=8.0)
    model = fit(X[:90], y[:90], n_basis=2, background=RadialMaternKernel(0.4)).update(X[90:], y[90:])
    posterior, kernel = model._result.posterior, model.background_
    feature_map = posterior.family.feature_map(posterior.draw(0))
    rows = torch.tensor(np.r_[X, NEW])
    features = feature_map.features(rows)
    prior = (features.T @ features + kernel(rows)).numpy() + (10 * y[:90].std()) ** 2
    weights = np.linalg.solve(prior[:120, :120] + model.noise_std_**2 * np.eye(120), prior[:120, 120:])
    unwidened = replace(
        posterior, function_scale=1.0, background=replace(posterior.background, weight_scale=1.0, rivals=())
    )
    mean, covariance = model.predict(NEW), Predictive(unwidened).covariance(rows[None, 120:])[0]
    np.testing.assert_allclose(mean, y[:90].mean() + (y - y[:90].mean()) @ weights, atol=1e-4)
    np.testing.assert_allclose(covariance, prior[120:, 120:] - prior[120:, :120] @ weights, atol=1e-5)


def test_a_background_alone_is_scikit_learns_gp():
    X, y = rough_field(100)
    model = fit(X, y, background=RadialMaternKernel([0.4, 0.4], nu=0.5), priors={"intercept": 5.0})
    kernel = ConstantKernel(model.variance_) * Matern(model.lengthscale_, nu=0.5)
    peer = GaussianProcessRegressor(kernel, alpha=model.noise_std_**2, optimizer=None).fit(X, y - 5)
    np.testing.assert_allclose(model.predict(NEW), 5 + peer.predict(NEW), atol=1e-6)
    assert model.log_objective_ == pytest.approx(peer.log_marginal_likelihood_value_, abs=1e-4)


@pytest.mark.parametrize("n_landmarks", [0, 12])
def test_with_enough_neighbors_it_is_exact(n_landmarks):
    X, values, new = randn(40, 2), randn(40), randn(5, 2)
    exact = Background(RadialMaternKernel([0.7, 1.2]), X, values, torch.full((40,), 0.1).double())
    near = replace(exact, n_neighbors=200, n_landmarks=n_landmarks)
    assert isinstance(near.factor, ByNeighbors)
    for found in (
        lambda each: each.mean(new),
        lambda each: each.kriging(new).variance,
        lambda each: each.covariance(new),
        lambda each: each.factor.log_det,
        lambda each: each.factor.solve(X.T),
        lambda each: each.factor.whiten(X.T) @ each.factor.whiten(X.T).T,
        lambda each: each.left_out(X.T),
    ):
        torch.testing.assert_close(found(near), found(exact))


def test_leaving_out_is_a_fit_to_the_other_rows():
    X, values, noise = randn(20, 2), randn(20), torch.full((20,), 0.1).double()
    covariance = RadialMaternKernel(0.7)(X) + X @ X.T + torch.diag(noise)
    weights = torch.linalg.solve(covariance[1:, 1:], covariance[1:, 0])
    residuals = values - X @ X.T @ torch.linalg.solve(covariance, values)
    errors, variances = Background(RadialMaternKernel(0.7), X, residuals, noise).left_out(X.T)
    assert errors[0] == pytest.approx(values[0] - weights @ values[1:])
    assert variances[0] == pytest.approx(covariance[0, 0] - weights @ covariance[1:, 0])


def test_a_size_means_no_background():
    with short_run():
        assert fit(*rough_field(40), n_basis=3, max_iter=3).background_ is None


def test_time_limit_gives_the_best_so_far():
    X, y = rough_field(150)
    with pytest.warns(UserWarning, match="time_limit"):
        model = fit(X, y, time_limit=1e-3)
    assert len(model.candidates_) == 1
    assert model.score(X, y) > 0.5


def test_groups_share_an_effect_that_new_groups_have_too():
    def rows(seed, count):
        X, group = np.repeat(rng(seed).uniform(-3, 3, (count, 1)), 8, 0), np.repeat(np.arange(count), 8)
        X = X + rng(seed + 1).normal(0, 0.02, X.shape)
        return (
            X,
            np.sin(X[:, 0]) + rng(seed + 2).normal(0, 0.5, count)[group] + rng(seed + 3).normal(0, 0.05, len(X)),
            group,
        )

    (X, y, group), (new, targets, _) = rows(0, 30), rows(10, 200)
    mean, std = fit(X, y, groups=group).predict(new, True)
    assert 0.88 < np.mean(np.abs(targets - mean) < 1.96 * std) < 0.995
    assert rmse(mean, np.sin(new[:, 0])) < 0.3


class TestOrdinaryData:
    X, noise, grid = (
        rng(0).uniform(-3, 3, (150, 1)),
        rng(1).normal(0, 0.1, 150),
        np.linspace(-2.9, 2.9, 300)[:, None],
    )

    def test_outliers_are_named_and_make_no_spikes(self):
        model = fit(self.X, np.sin(2 * self.X[:, 0]) + self.noise + 5 * np.isin(np.arange(150), [4, 70, 99]))
        assert rmse(model.predict(self.grid), np.sin(2 * self.grid[:, 0])) < 0.06
        assert "[4, 70, 99]" in model.diagnose().findings[-1]

    @pytest.mark.filterwarnings("ignore:There is a value")
    def test_one_far_input(self):
        X = np.r_[[[1e6]], self.X[1:]]
        assert (
            rmse(fit(X, np.sin(2 * self.X[:, 0]) + self.noise).predict(self.grid), np.sin(2 * self.grid[:, 0]))
            < 0.06
        )

    @pytest.mark.parametrize("n_basis", [None, 5])
    def test_a_common_known_noise_stays_in_the_band(self, n_basis):
        model = fit(
            self.X,
            np.sin(self.X[:, 0]) + 5 * self.noise,
            0.5,
            n_basis=n_basis,
            objective="auto" if n_basis is None else "vfe",
        )
        assert model.predict(self.grid, True)[1].mean() == pytest.approx(0.52, abs=0.07)
        np.testing.assert_allclose(
            model.log_predictive_density(self.X, self.noise), model.log_predictive_density(self.X, self.noise, 0.5)
        )

    @pytest.mark.medium
    def test_update_learns_a_new_region_also_after_bases_alone(self, monkeypatch):
        monkeypatch.setattr(policy, "candidates", lambda task: [policy.jump_bases])

        def f(X):
            return np.exp(-20 * X[:, 0] ** 2) + np.exp(-20 * (X[:, 0] - 7) ** 2)

        model = fit(self.X, f(self.X) + 0.5 * self.noise)
        assert model.background_ is None
        model.update(self.X + 7, f(self.X + 7) + 0.5 * self.noise[::-1])
        assert rmse(model.predict(self.grid + 7), f(self.grid + 7)) < 0.04

    @pytest.mark.filterwarnings("ignore:The data look free")
    def test_repeats_with_equal_outcomes(self):
        prices, plan = rng(0).uniform(0, 50, 12), np.repeat(np.arange(12), 30)
        X = pd.DataFrame({"plan": [f"plan {chr(97 + i)}" for i in plan]})
        assert fit(X, prices[plan]).score(X, prices[plan]) > 0.99

    def test_many_levels_are_pooled(self):
        effect, shop = rng(0).normal(0, 1, 100), np.repeat(np.arange(100), 3)
        X, y = pd.DataFrame({"shop": [f"shop {i}" for i in shop]}), effect[shop] + rng(2).normal(0, 1.5, 300)
        assert rmse(fit(X, y).predict(X), effect[shop]) < 0.85 * rmse(y.reshape(100, 3).mean(1), effect)

    @pytest.mark.parametrize("present", ["yes", 1.5])
    @pytest.mark.medium
    def test_a_blank_carries_information(self, present):
        member = np.arange(150) % 2
        X = pd.DataFrame({"x": self.X[:, 0], "member": [present if each else None for each in member]})
        truth = np.sin(self.X[:, 0]) + 5 * member
        assert rmse(fit(X, truth + self.noise).predict(X), truth) < 0.1


@pytest.mark.medium
def test_rotated_bases_beside_a_background_are_unsure_far_away(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1300, 4))
    y = np.sin(3 * X @ [1, -0.7, 0.5, 0.4]) + 0.5 * np.abs(X[:, 0]) + rng.normal(0, 0.1, 1300)
    model = MultiscaleRegressor(random_state=0, verbose=False).fit(X, y)
    assert (model.n_basis_ > 0, model.background_ is not None) == (True, True)
    rows = np.r_[X[:3] + 0.01, X[:3] + np.array([0, 50, 50, 0])]
    mean, std = model.predict(rows, return_std=True)
    assert std[3:].min() > 0.9 * y.std()
    np.testing.assert_allclose(model.sample_y(rows, 3000).std(1), std, rtol=0.08)
    model.save(tmp_path / "model")
    np.testing.assert_allclose(load(tmp_path / "model").to_predictor().predict(rows, True), (mean, std), atol=1e-5)


@pytest.mark.medium
def test_a_kernel_that_is_fitted_in_blocks_sees_a_slow_drift(monkeypatch):
    x = np.arange(450.0)[:, None]
    y = x[:, 0] / 40 + np.sin(x[:, 0] / 2) + rng(0).normal(0, 0.1, len(x))
    monkeypatch.setattr(policy, "candidates", lambda task: [])
    whole = fit(x, y)
    for name in ("_ONE_BLOCK", "_MAP_BLOCK"):
        monkeypatch.setattr(f"pyro_msgp._fit.background.{name}", 100)
    in_blocks = fit(x, y)
    assert in_blocks.log_objective_ == pytest.approx(whole.log_objective_, abs=3)
    far = [each.predict([[1e5]], return_std=True)[1] for each in (in_blocks, whole)]
    assert 0.7 < far[0] / far[1] < 1.5
