"""``inference="jump"``, the default fit that starts from it, and the local lengthscale."""

import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from matplotlib import pyplot
from support import CENTERS, SIGMA, bump_signal, bumps, fit_briefly, short_run, slow, tensor, wave

import pyro_msgp as ms
from pyro_msgp._runtime.arviz_data import import_arviz

X, y = bumps()
NEW = np.linspace(-4.9, 4.9, 200)[:, None]
SHORT = {"num_chains": 2, "num_warmup": 40, "num_samples": 40}


def fit(X, y, n_basis=None, **options):
    with short_run():
        return ms.MultiscaleRegressor(n_basis, random_state=0, verbose=False, **options).fit(X, y)


def error(model, X, truth):
    return np.sqrt(np.mean((model.predict(X) - truth) ** 2))


@pytest.fixture(scope="module")
def fitted():
    return fit(X, y, inference="jump", num_chains=2, num_warmup=100, num_samples=200)


def test_it_finds_three_bumps(fitted):
    assert fitted.diagnose().ok
    assert fitted.n_basis_ == 3
    np.testing.assert_allclose(fitted.centers_[:, 0], CENTERS, atol=0.06)
    np.testing.assert_allclose(fitted.sigma_[:, 0], SIGMA, rtol=0.3)
    mean, std = fitted.predict(NEW, True, include_noise=False)
    assert error(fitted, NEW, bump_signal(NEW)) < 0.018
    assert np.mean(np.abs(mean - bump_signal(NEW)) < 1.96 * std) > 0.9


@pytest.mark.medium
def test_arviz_and_the_plots(fitted):
    data = fitted.to_arviz()
    counts = data["posterior"]["n_basis"]
    assert counts.dims == ("chain", "draw")
    assert len(data["basis_functions"]["every_sigma"]) == counts.sum()
    summary = import_arviz().summary(data, var_names="sigma", round_to=4)
    np.testing.assert_allclose(summary["mean"], SIGMA, rtol=0.3)
    assert summary["r_hat"].max() < 1.05
    assert float(data["log_likelihood"]["obs"].mean()) == pytest.approx(np.log(10) - 1.42, abs=0.1)
    # A few hundred draws are too few for its tail estimates.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        loo = import_arviz().loo(data)
        assert 8 < (loo.p_loo if hasattr(loo, "p_loo") else loo.p) < 16  # ArviZ 1 calls it p.
    assert data["prior"]["n_basis"].std() > counts.std()
    assert str(ms.diagnose(data)) == str(fitted.diagnose())
    for source in (fitted, data):
        bars = ms.plots.plot_n_basis(source).patches
        assert max(bars, key=lambda bar: bar.get_height()).get_center()[0] == 3
        assert len(ms.plots.plot_basis(source, X).lines) == 3
    alone = fit(X, y, inference="jump", background=None, num_chains=1, num_warmup=100, num_samples=50)
    for source in (fitted, alone.to_arviz()):
        assert len(ms.plots.plot_fit(source, X, y).child_axes[0].collections) == 1
        line = ms.plots.plot_local_lengthscale(source, X).lines[0].get_xydata()
        assert line[line[:, 1].argmin(), 0] == pytest.approx(0.3, abs=0.8)
    pyplot.close("all")


def test_it_hands_its_basis_to_a_model_of_ones_own(fitted):
    f = ms.MultiscaleFunction("f", X, kernel=fitted.kernel_, basis=fitted.basis_)

    def model(X, y):
        pyro.sample("obs", dist.Normal(f(X), 0.1).to_event(1), obs=y)

    with short_run():
        result = ms.run_map(model, tensor(X), tensor(y), init=fitted, max_iter=1, random_state=0)
        np.testing.assert_allclose(result.samples["f.sigma"][0], fitted.sigma_, rtol=0.1)
        np.testing.assert_allclose(result.samples["f.weights"][0], fitted.weights_, rtol=0.1)
        result = ms.run_nuts(ms.MultiscaleModel(X, 3), X, y, init=fitted, random_state=0, **SHORT)
    np.testing.assert_allclose(result.samples["centers"].mean(0)[:, 0], CENTERS, atol=0.05)
    with pytest.raises(ValueError, match="init has 3 basis function"):
        ms.run_map(ms.MultiscaleModel(X, 4), X, y, init=fitted)


@pytest.mark.parametrize(
    "options",
    [
        {"basis": "rotated"},
        {"kernel": "matern32"},
        {"basis": "tied", "priors": {"intercept": 0.0, "noise_std": 0.1}},
        slow({"kernel": "rational_quadratic", "basis": "kernel"}),
        slow({"kernel": "rational_quadratic"}),
        slow({"priors": {"sigma": dist.LogNormal(-1.0, 1.0), "lengthscale": 0.2}}),
        slow(
            {"kernel": ms.PeriodicKernel(0.5, period=np.pi), "basis": "wrapped", "num_warmup": 8, "num_samples": 8}
        ),
    ],
    ids=["rotated", "matern", "tied", "sections", "rational", "sigma", "periodic"],
)
def test_other_pairs_and_priors(options):
    d = 1 + (options.get("basis") == "rotated")
    model = fit(
        *wave(150, d), inference="jump", **{"num_chains": 1, "num_warmup": 30, "num_samples": 20} | options
    )
    assert model.score(*wave(300, d, seed=1)) > 0.95


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "matern32", "basis": "spline"}, "cannot take a MaternKernel and a SplineBasis: it uses sort"),
        ({"kernel": lambda a, b: 1 / (1 + torch.cdist(a, b) ** 2)}, "come from a grid"),
        ({"kernel": ms.GaussianKernel(1.0) + ms.MaternKernel(1.0)}, "needs one plain kernel"),
        ({"objective": "vfe"}, "needs the objective 'evidence'"),
        ({"centers": [[0.0]]}, "needs centers that are left to it"),
        ({"priors": {"n_basis": dist.Normal(3.0, 1.0)}}, "one whole number"),
        ({"n_basis": 5000}, "at most 1,000"),
    ],
)
def test_what_it_cannot_take_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit(X, y, inference="jump", **options)


def test_many_inputs_and_a_low_limit_are_reported():
    with pytest.warns(UserWarning, match="built for 1 to 3 inputs"):
        model = fit(*wave(100, 4), 2, inference="jump", num_chains=1, num_warmup=10, num_samples=10)
    assert any("at the limit of 2" in finding for finding in model.diagnose().findings)


def test_noise_needs_no_basis_function_and_threads_change_nothing():
    noise = np.random.default_rng(0).normal(size=300)
    one, other = (fit(X, noise, inference="jump", n_jobs=n_jobs, **SHORT) for n_jobs in (1, 2))
    assert one.centers_.shape == (0, 1)
    assert np.abs(one.predict(NEW)).max() < 0.2
    np.testing.assert_array_equal(one.predict(NEW, True), other.predict(NEW, True))


class TestDefault:
    def test_a_burst_on_a_trend_is_not_lost(self):
        def signal(x):
            return 2 * x + 0.5 * np.exp(-0.5 * ((x - 0.6) / 0.015) ** 2) * np.sin(200 * x)

        x, grid = np.random.default_rng(0).uniform(size=(400, 1)), np.linspace(0.55, 0.65, 100)[:, None]
        model = fit(x, signal(x[:, 0]) + np.random.default_rng(1).normal(0, 0.05, 400))
        assert model.objective_ == "evidence"
        assert model.n_basis_ < 20
        assert error(model, grid, signal(grid[:, 0])) < 0.05

    def test_one_bump_gets_one_basis_function(self):
        x = X[:200] / 2.5
        model = fit(x, np.exp(-4 * x[:, 0] ** 2) + np.random.default_rng(0).normal(0, 0.1, 200))
        assert model.n_basis_ <= 2
        assert error(model, x, np.exp(-4 * x[:, 0] ** 2)) < 0.016

    def test_a_stationary_function_gets_the_exact_gp(self):
        rng = np.random.default_rng(3)
        x = rng.uniform(0, 12, (120, 1))
        targets = rng.multivariate_normal(np.zeros(120), np.exp(-0.5 * (x - x.T) ** 2) + 0.04 * np.eye(120))
        model, exact = fit(x, targets), fit(x, targets, basis="exact")
        assert (model.n_basis_, len(model.loss_curve_) > 0) == (0, True)
        np.testing.assert_allclose(model.predict(x, True), exact.predict(x, True), atol=0.04)

    def test_a_small_table_is_predicted_as_well_as_by_the_exact_gp(self):
        (rows, targets), new = wave(250, d=4), wave(500, d=4, seed=1)
        assert fit(rows, targets).score(*new) > fit(rows, targets, basis="exact").score(*new) - 0.002

    @pytest.mark.parametrize(
        "priors", [{"intercept": dist.Laplace(0.0, 1.0)}, {"centers": dist.Normal(tensor(np.zeros((50, 1))), 3.0)}]
    )
    def test_priors_that_jumps_cannot_take_keep_their_fifty(self, priors):
        assert fit(X[:80], y[:80], priors=priors, objective="evidence", max_iter=2).n_basis_ == 50

    @pytest.mark.parametrize("n_basis", [None, "auto"])
    def test_a_few_rows_without_noise(self, n_basis):
        rows = np.random.default_rng(0).uniform(size=(20, 2))
        targets = (rows[:, 1] - 3 * rows[:, 0] ** 2) ** 2 + np.cos(9 * rows[:, 0])
        model = fit(rows, targets, n_basis)
        assert model.n_basis_ <= 20
        assert model.score(rows, targets) > 0.8

    def test_a_noise_level_too_low_for_the_exact_gp_is_no_error(self):
        rows = wave(40, d=4)[0]
        model = fit(rows, rows[:, 0], priors={"noise_std": 1e-9, "lengthscale": 1e3}, max_iter=2)
        assert np.isfinite(model.predict(rows)).all()

    def test_auto_gives_no_basis_functions_that_cancel(self):
        x = np.random.default_rng(0).uniform(-2, 2, (200, 1))
        model = fit(x, x[:, 0] + np.sin(4 * x[:, 0]) + np.random.default_rng(1).normal(0, 0.1, 200), "auto")
        parts = model.basis_(x).numpy() * model.weights_
        assert np.sqrt(parts.var(0).sum()) < 10 * parts.sum(1).std()
        assert model.noise_std_ == pytest.approx(0.1, rel=0.2)


class TestLocalLengthscale:
    @pytest.mark.parametrize("lengthscales", [[0.5], slow([0.8, 2.4])])
    def test_it_is_a_stationary_gps_own(self, lengthscales):
        rng, d = np.random.default_rng(0), len(lengthscales)
        x = rng.uniform(0, 20 / d, (300 * d, d))
        covariance = ms.GaussianKernel(lengthscales)(x).numpy() + 0.01 * np.eye(len(x))
        model = fit(x, np.linalg.cholesky(covariance) @ rng.standard_normal(len(x)), basis="exact")
        scale, std = model.local_lengthscale(x[:60], return_std=True)
        assert scale.shape == std.shape == (60, d)
        np.testing.assert_allclose(np.median(scale, 0), lengthscales, rtol=0.2)

    @pytest.mark.parametrize("inference", [slow("map"), "jump", slow("svi"), slow("nuts")])
    def test_it_follows_a_chirp(self, inference):
        x = np.random.default_rng(0).uniform(1, 5, (300, 1))
        targets = np.sin(x[:, 0] ** 2) + np.random.default_rng(1).normal(0, 0.05, 300)
        model, places = (
            fit(1e3 * x, targets, None if inference == "jump" else 10, inference=inference, **SHORT),
            np.array([[2.5], [4.0]]),
        )
        # A wave of frequency ω bends as a GP of lengthscale 1.7/ω does.
        np.testing.assert_allclose(model.local_lengthscale(1e3 * places), 1e3 * 1.7 / (2 * places), rtol=0.2)

    def test_a_classifier_has_one(self):
        model = fit_briefly(ms.MultiscaleClassifier, X, np.digitize(y, [0.3, 0.7]), 3)
        assert (model.local_lengthscale(NEW[::50]) > 0).all()
