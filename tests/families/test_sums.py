"""Sums and products of kernels, against scikit-learn's kernels and dense algebra."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from matplotlib import pyplot
from pyro import poutine
from pyro.infer import Predictive
from sklearn.base import clone
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, DotProduct, ExpSineSquared, Matern
from support import fit_briefly, short_run, slow, tensor

import pyro_msgp as ms
from pyro_msgp import GaussianKernel, LinearKernel, MaternKernel, PeriodicKernel, plots

SEASONS = GaussianKernel(4.0, 2.0) + GaussianKernel(6.0, 0.5) * PeriodicKernel(0.2, period=1.0)
THEIRS = 2.0 * RBF(4.0) + 0.5 * RBF(6.0) * ExpSineSquared(2 * np.pi * 0.2, 1.0)


def series(n=120, end=6, seed=0):
    rng = np.random.default_rng(seed)
    x = np.sort(rng.uniform(0, end, n))
    return x[:, None], sum(parts_of(x)) + 0.1 * rng.normal(size=n)


def parts_of(x):
    return 2 * np.sin(0.3 * x), np.sin(2 * np.pi * x) + 0.3 * np.cos(4 * np.pi * x)


def prior_covariance(kernel, X, **options):
    """Q, of the basis that a function builds, at its start."""
    function = ms.MultiscaleFunction("f", X, kernel=kernel, **options)._prior
    features = function.family.feature_map(function.filled({})).features(X)
    return features.T @ features


class TestKernels:
    def test_they_combine_as_scikit_learns_do(self):
        X = series(20)[0]
        ours = SEASONS + 3 * (MaternKernel(2.0) + LinearKernel(1.0, 1.0, 0.0)) * GaussianKernel(5.0)
        theirs = THEIRS + 3 * (Matern(2.0) + DotProduct(0.0)) * RBF(5.0)
        np.testing.assert_allclose(ours(X), theirs(X), atol=1e-12)
        np.testing.assert_allclose(ours.variance_at(torch.from_numpy(X)), theirs.diag(X))

    def test_a_part_reads_only_its_columns(self):
        X = np.random.default_rng(0).normal(size=(8, 3))
        kernel = GaussianKernel([1.0, 2.0]).on([2, 0]) + LinearKernel().on(-2)
        np.testing.assert_allclose(kernel(X), RBF([1, 2])(X[:, [2, 0]]) + np.outer(X[:, 1], X[:, 1]), atol=1e-12)

    def test_its_parameters_are_nested_ones(self):
        model = clone(ms.MultiscaleRegressor(kernel=SEASONS)).set_params(**{"kernel__periodic.period": 2.0})
        assert model.kernel.get_params()["periodic.period"] == 2
        assert SEASONS.get_params()["periodic.period"] == 1


class TestGram:
    @pytest.mark.parametrize(
        "kernel",
        [
            SEASONS,
            GaussianKernel(2.0).on(0) * GaussianKernel(3.0).on(1),
            GaussianKernel(3.0).on(0) * LinearKernel(2.0, 0.5, 1.0).on(1) + LinearKernel(1.0, 1.0, 0.0),
            PeriodicKernel([0.5, 0.6], period=[2.0, 3.0]).on([0, 1]),
        ],
    )
    def test_the_default_basis_carries_the_whole_kernel(self, kernel):
        X = 4 * torch.rand(200, 1 if kernel is SEASONS else 2, dtype=torch.float64)
        torch.testing.assert_close(prior_covariance(kernel, X), kernel(X), atol=2e-3, rtol=0)

    def test_a_small_basis_never_carries_more(self):
        X, kernel = torch.linspace(0, 5, 60).double()[:, None], SEASONS + MaternKernel(1.0) * GaussianKernel(2.0)
        rest = kernel(X) - prior_covariance(kernel, X, n_basis=2, priors={"gaussian2.log_width": 1.0})
        assert torch.linalg.eigvalsh(rest).min() > -1e-9
        assert rest.diagonal().max() > 0.1

    def test_the_gabor_gram_matrix_is_the_limit_of_a_grid(self):
        kernel = GaussianKernel(3.0, 0.5) * PeriodicKernel(0.15, period=1.0)
        held = {"gaussian.centers": [[-1.0], [2.0]], "gaussian.sigma": [[7.0], [12.0]]}
        grid = torch.arange(-22, 22, 0.05, dtype=torch.float64)[:, None]
        function = ms.MultiscaleFunction("f", grid, {"periodic": 2}, kernel=kernel, priors=held)._prior
        basis = function.family.feature_map(function.filled({})).basis
        values = basis(grid)
        limit = values.T @ torch.linalg.solve(kernel(grid) + 1e-9 * torch.eye(len(grid)), values)
        torch.testing.assert_close(ms.gram(kernel, basis), limit, atol=2e-3, rtol=1e-3)


@pytest.fixture(scope="module")
def fit():
    return ms.MultiscaleRegressor(kernel=SEASONS, random_state=0).fit(*series())


class TestFit:
    def test_with_its_kernel_held_it_is_the_exact_gp(self):
        (X, y), new = series(), np.linspace(-1, 9, 30)[:, None]
        priors = SEASONS.get_params() | {"noise_std": 0.1, "intercept": 0.0}
        model = ms.MultiscaleRegressor(kernel=SEASONS, priors=priors).fit(X, y)
        exact = GaussianProcessRegressor(THEIRS, alpha=0.01, optimizer=None).fit(X, y)
        np.testing.assert_allclose(
            model.predict(new, True, include_noise=False), exact.predict(new, True), atol=0.03
        )
        assert model.log_objective_ == pytest.approx(exact.log_marginal_likelihood_value_, abs=0.2)

    def test_it_forecasts_the_seasons(self, fit):
        x = np.linspace(6, 8, 50)
        mean, std = fit.predict(x[:, None], return_std=True)
        assert (abs(mean - sum(parts_of(x))) < 2 * std).all()
        assert std.max() < 0.7
        assert fit.period_["periodic"] == pytest.approx(1, abs=0.01)

    def test_the_parts_add_up_and_are_the_true_ones(self, fit):
        X = series()[0]
        parts = fit.predict_components(X)
        assert list(parts) == ["intercept", "gaussian1", "gaussian2*periodic"]
        np.testing.assert_allclose(sum(parts.values()), fit.predict(X))
        for found, truth in zip(list(parts.values())[1:], parts_of(X[:, 0]), strict=True):
            assert np.std(found - truth) < 0.08
        np.testing.assert_allclose(fit.basis_(X) @ tensor(fit.weights_) + fit.intercept_, fit.predict(X))

    def test_the_quick_optimizer_finds_the_plain_ones_mode(self, fit):
        X, y = series()
        priors = {f"{label}.centers": centers for label, centers in fit.centers_.items()}
        model = ms.MultiscaleModel(X, y=y, kernel=SEASONS, basis="kernel", priors=priors, objective="tight")
        quick, plain = (
            ms.run_map(model, X, y, optimizer=each, tol=1e-3, random_state=0) for each in ("auto", "lbfgs")
        )
        assert quick.losses[-1] == pytest.approx(plain.losses[-1], abs=0.05)
        assert len(quick.losses) < len(plain.losses)

    @pytest.mark.slow
    def test_a_map_forecast_is_about_as_wide_as_that_of_nuts(self, fit):
        sampled = clone(fit).set_params(inference="nuts", verbose=False).fit(*series())
        assert sampled.diagnose().ok
        np.testing.assert_allclose(*(each.predict([[7.0], [9.0]], True)[1] for each in (fit, sampled)), rtol=0.3)

    @pytest.mark.parametrize("inference", ["map", slow("svi"), slow("nuts")])
    def test_a_trend_goes_on_in_any_units(self, inference):
        x = np.linspace(0, 10, 80)
        y = 0.7 * x + np.exp(-((x - 4) ** 2)) + np.random.default_rng(0).normal(0, 0.05, 80)
        model = ms.MultiscaleRegressor(
            None if inference == "map" else 2, trend="linear", inference=inference, random_state=0
        )
        with short_run():
            one, other = clone(model).fit(x[:, None], y), model.fit(1e6 + 1e3 * x[:, None], 5 + 100 * y)
        assert one.predict([[20.0]]) == pytest.approx(14, abs=0.5)
        assert other.predict([[1.02e6]]) == pytest.approx(5 + 100 * one.predict([[20.0]]))
        assert list(one.predict_components([[1.0]])) == ["intercept", "gaussian", "trend"] + ["background"] * (
            inference == "map"
        )
        assert one.sigma_.shape == (one.n_basis_ - 1, 1)

    def test_variances_far_below_that_of_y_are_left_behind(self, fit):
        X, y = series()
        assert clone(fit).fit(X, 1e4 * y).noise_std_ == pytest.approx(1e3, rel=0.25)

    def test_a_function_beside_a_trend_is_passed_to_load_again(self, tmp_path):
        def kernel(x, other):
            return torch.exp(-((x - other.T) ** 2) / 0.2)

        X, y = series(40)
        model = ms.MultiscaleRegressor(kernel=kernel, trend="linear", random_state=0).fit(X, y)
        model.save(tmp_path / "model")
        np.testing.assert_allclose(
            ms.load(tmp_path / "model", kernel=kernel).predict(X, True), model.predict(X, True)
        )

    def test_time_stamps_keep_their_digits(self, fit):
        X, y = series()
        shifted = clone(fit).fit(X + 1e9, y)
        np.testing.assert_allclose(shifted.predict(X + 1e9, True), fit.predict(X, True), atol=2e-3)

    def test_a_part_is_plotted_by_its_label(self, fit):
        assert plots.plot_fit(fit, *series()).get_xlabel() == "x"
        assert len(plots.plot_basis(fit, series()[0], name="gaussian1").lines) == len(fit.centers_["gaussian1"])
        with pytest.raises(ValueError, match="one of \\['gaussian1', 'gaussian2'\\]"):
            plots.plot_widths(fit)
        pyplot.close("all")

    def test_classes_take_a_sum(self):
        X = np.random.default_rng(0).uniform(-2, 2, (45, 2))
        labels, kernel = np.digitize(X[:, 1], [-0.7, 0.7]), GaussianKernel(1.0).on(0) + LinearKernel().on(1)
        model = fit_briefly(ms.MultiscaleClassifier, X, labels, 2, kernel=kernel)
        assert model.score(X, labels) > 0.85
        np.testing.assert_allclose(model.to_predictor().predict_proba(X), model.predict_proba(X))


class TestOwnModel:
    def test_each_factor_has_its_sites_and_priors(self):
        f = ms.MultiscaleFunction("f", series()[0], 3, kernel=SEASONS, priors={"periodic.period": 1.0})
        latent = set(poutine.trace(f).get_trace(series()[0]).stochastic_nodes)
        own = {
            f"f.gaussian{k}.{name}" for k in (1, 2) for name in ("lengthscale", "variance", "centers", "log_width")
        }
        assert latent == own | {"f.periodic.lengthscale", "f.white_weights"}

    def test_it_starts_from_a_fit_and_widens_beyond_the_data(self, fit):
        X, y = map(torch.from_numpy, series())
        f = ms.MultiscaleFunction("f", X, 4, kernel=fit.kernel_)

        def model(X, y=None):
            with pyro.plate("data", len(X)):
                pyro.sample("obs", dist.Normal(f(X, residual=True), 0.1), obs=y)

        with short_run():
            result = ms.run_svi(model, X, y, max_iter=50, num_samples=200, random_state=0)
        draws = Predictive(model, result.samples, parallel=True)(tensor([[3.25], [300.0]]))["obs"].flatten(0, -2)
        assert draws[:, 0].mean() == pytest.approx(sum(parts_of(3.25)), abs=0.2)
        assert draws[:, 1].std() > 0.7
        assert ms.to_arviz(result)["posterior"]["f.gaussian1.sigma"].shape == (1, 200, 4, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": GaussianKernel(1.0).on(2)}, "column 2 .* only 2"),
        ({"kernel": GaussianKernel(1.0).on("c")}, "'c', but the columns are"),
        ({"kernel": GaussianKernel([1.0, 1.0]).on("a")}, "for 2 input"),
        ({"kernel": SEASONS, "n_basis": {"gaussian": 3}}, "parts are"),
        ({"kernel": SEASONS, "priors": {"lengthscale": 1.0}}, "gaussian1.lengthscale"),
        ({"kernel": SEASONS, "centers": [[0.0, 0.0]]}, "which part"),
        ({"kernel": SEASONS, "n_basis": {"periodic": 60}}, "limit is 5,000"),
        ({"kernel": SEASONS, "basis": "exact"}, "one plain kernel"),
        ({"trend": "cubic"}, "trend must"),
    ],
)
def test_mistakes_are_named(options, message):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)), columns=["a", "b"])
    with pytest.raises(ValueError, match=message):
        ms.MultiscaleRegressor(**options).fit(X, X["a"])
