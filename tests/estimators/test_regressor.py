import numpy as np
import pyro.distributions as dist
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import cross_val_score
from support import (
    BRIEF,
    CENTERS,
    SIGMA,
    Dense,
    bump_signal,
    bumps,
    held_values,
    short_run,
    slow,
    wave,
    without_floor,
)

from pyro_msgp import MultiscaleModel, MultiscaleRegressor, load, run_map
from pyro_msgp._infer import progress
from pyro_msgp._predict.predictive import Predictive

X, y = bumps()
NEW = np.linspace(-4.5, 4.5, 50)[:, None]


def fit(X, y, n_basis=3, **options):
    return MultiscaleRegressor(n_basis, **{"random_state": 0, "verbose": False} | options).fit(X, y)


@pytest.fixture(scope="module")
def fitted():
    return fit(X, y)


def assert_same(regressor, expected, rows=NEW, tolerance=1e-4):
    np.testing.assert_allclose(
        regressor.predict(rows, return_std=True), expected.predict(NEW, return_std=True), atol=tolerance
    )


class TestFits:
    @pytest.mark.parametrize("centers", [CENTERS, np.array([-4.0, -2.6, -1.2]), np.array([1.0, 4.4, 3.0])])
    def test_map_finds_bumps_wherever_they_are(self, centers):
        regressor, order = fit(*bumps(centers=centers)), centers.argsort()
        found = regressor.centers_[:, 0].argsort()
        np.testing.assert_allclose(regressor.centers_[found, 0], centers[order], atol=0.1)
        np.testing.assert_allclose(regressor.sigma_[found, 0], SIGMA[order], rtol=0.3)
        assert regressor.noise_std_ == pytest.approx(0.1, rel=0.1)

    @pytest.mark.parametrize(
        "options",
        [
            slow({"inference": "svi"}),
            slow({"inference": "svi", "batch_size": 100, "guide": "low_rank"}),
            {"inference": "nuts", "num_chains": 2, "num_warmup": 100, "num_samples": 400, "n_jobs": 1},
        ],
        ids=["svi", "minibatches", "nuts"],
    )
    def test_posteriors_find_the_bumps_and_cover_new_data(self, options):
        regressor = fit(X, y, **options)
        assert regressor.diagnose().ok
        np.testing.assert_allclose(regressor.sigma_[:, 0], SIGMA, rtol=0.25)
        X_test, y_test = bumps(3000, seed=1)
        mean, std = regressor.predict(X_test, return_std=True)
        assert 0.93 < np.mean(np.abs(y_test - mean) < 1.96 * std) < 0.98
        mean, std = regressor.predict(NEW, return_std=True, include_noise=False)
        assert np.abs((mean - bump_signal(NEW)) / std).max() < 4
        assert std.max() < 0.08

    @pytest.mark.parametrize("objective", ["evidence", "fitc", "vfe", "tight"])
    @pytest.mark.parametrize("basis", ["tied", "axis"])
    def test_every_objective_and_basis(self, objective, basis):
        regressor = fit(*wave(150), 6, objective=objective, basis=basis)
        assert regressor.score(*wave(300, seed=1)) > 0.96
        assert regressor.objective_ == objective
        assert np.allclose(regressor.sigma_, regressor.lengthscale_**2) == (basis == "tied")

    def test_free_widths_beat_tied_ones(self, fitted):
        errors = [
            np.mean((each.predict(NEW) - bump_signal(NEW)) ** 2) for each in (fitted, fit(X, y, basis="tied"))
        ]
        assert errors[0] < 0.2 * errors[1]

    @pytest.mark.slow
    def test_the_start_finds_the_inputs_that_matter(self):
        rng = np.random.default_rng(0)
        rows = rng.normal(size=(1500, 12))
        targets = np.sin(2 * rows[:, 3]) * rows[:, 7] + 0.1 * rng.normal(size=1500)
        with short_run():
            assert fit(rows[:600], targets[:600], 12, max_iter=100).score(rows[600:], targets[600:]) > 0.85

    def test_auto(self, fitted):
        assert (fitted.objective_, fit(X[:20], y[:20]).objective_) == ("evidence", "tight")
        with short_run():
            assert fit(X[:20], y[:20], inference="svi", **BRIEF["svi"]).objective_ == "evidence"

    @pytest.mark.parametrize("objective", ["evidence", "vfe"])
    def test_predictions_are_the_dense_posterior(self, objective):
        rows, targets = wave()
        new, dense = torch.from_numpy(NEW), Dense(**held_values())
        regressor = fit(
            rows, targets, None, objective=objective, priors=held_values() | {"intercept": dist.Normal(0.0, 2.0)}
        )
        mean, covariance = dense.posterior(rows, targets, 2.0)
        design = torch.cat([dense.values(new), torch.ones_like(new)], 1)
        variance = (design @ covariance @ design.T).diagonal() + (objective == "vfe") * dense.residual(new)
        plain, inside = without_floor(regressor), np.abs(NEW[:, 0]) < 1.5
        np.testing.assert_allclose(
            Predictive(plain).mean_and_std(new, True), (design @ mean, (variance + 0.09).sqrt()), atol=1e-7
        )
        found = regressor.predict(NEW[inside], True, include_noise=False)[1]
        np.testing.assert_allclose(found, variance[inside].sqrt(), atol=1e-6)

        sampled = clone(regressor).set_params(inference="nuts", num_samples=5000).fit(rows, targets)
        np.testing.assert_allclose(sampled.predict(NEW, True), regressor.predict(NEW, True), atol=0.005)


class TestSettings:
    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"inference": "mcmc"}, "'map', 'svi', 'nuts'"),
            ({"objective": "elbo"}, "'auto', 'evidence'"),
            ({"n_basis": 2.5}, "n_basis must be an integer"),
            ({"device": "cuda:99"}, "device='cuda:99' is not available"),
        ],
    )
    def test_bad_options_are_named(self, options, message):
        with pytest.raises(ValueError, match=message):
            fit(X, y, **options)

    def test_a_basis_that_cannot_fit_in_memory_is_refused(self):
        with pytest.raises(ValueError, match="allows 5000 basis functions of this kind, not 20000"):
            fit(np.arange(20_000.0)[:, None], np.zeros(20_000), 20_000)


@pytest.mark.parametrize("inference", BRIEF)
def test_no_tensor_is_made_on_the_default_device(inference):
    with short_run():
        expected = fit(X, y, inference=inference, **BRIEF[inference])
        with torch.device("meta"):
            assert_same(fit(X, y, inference=inference, **BRIEF[inference]), expected, tolerance=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("basis", ["axis", "rotated"])
@pytest.mark.parametrize("inference", BRIEF)
def test_on_a_gpu(inference, basis, fitted, tmp_path):
    with short_run():
        regressor = fit(
            X, y, basis=basis, inference=inference, device="cuda", num_chains=2, num_warmup=100, num_samples=200
        )
    assert regressor._result.posterior.draws["weights"].is_cuda
    assert_same(regressor, fitted, tolerance=0.03)
    assert np.isfinite(regressor.to_arviz()["posterior_predictive"]["obs"]).all()
    regressor.save(tmp_path / "model")
    assert_same(load(tmp_path / "model"), regressor, tolerance=1e-9)


def test_the_estimator_is_the_model(fitted):
    priors = {"centers": "exchangeable", "log_width": dist.Normal(0.0, fitted.width_prior_std_)}
    result = run_map(MultiscaleModel(X, 3, priors=priors, objective=fitted.objective_), X, y, random_state=0)
    np.testing.assert_allclose(result.samples["sigma"][0], fitted.sigma_, rtol=0.01)


@pytest.mark.slow
def test_scikit_learn_protocol(fitted):
    assert cross_val_score(clone(fitted).set_params(objective="evidence"), X, y, cv=2).min() > 0.85
    with pytest.raises(NotFittedError):
        clone(fitted).predict(NEW)


def test_warnings_and_progress(capsys, monkeypatch):
    def shown(verbose):
        with pytest.warns(ConvergenceWarning, match="max_iter=3"):
            fit(X, y, max_iter=3, verbose=verbose)
        return "MAP" in capsys.readouterr().err

    monkeypatch.setattr(progress, "_PATIENCE", 1e6)
    assert [shown(True), shown(None)] == [True, False]
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    assert [shown(None), shown(False)] == [True, False]
    with pytest.warns(ConvergenceWarning, match="Do not rely"):
        fit(X, y, inference="nuts", **BRIEF["nuts"])
