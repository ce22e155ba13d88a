import pickle
import random
import warnings

import numpy as np
import pandas as pd
import pyro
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
from pyro_msgp._inference import progress
from pyro_msgp._pyro.likelihoods import NOISE_FLOOR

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
            {"inference": "svi"},
            slow({"inference": "svi", "batch_size": 100, "guide": "low_rank"}),
            slow({"inference": "nuts", "num_chains": 2, "num_warmup": 100, "num_samples": 400, "n_jobs": 1}),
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
            plain.mean_and_std(new, True), (design @ mean, (variance + 0.09).sqrt()), atol=1e-7
        )
        found = regressor.predict(NEW[inside], True, include_noise=False)[1]
        np.testing.assert_allclose(found, variance[inside].sqrt(), atol=1e-6)

        sampled = clone(regressor).set_params(inference="nuts", num_samples=5000).fit(rows, targets)
        np.testing.assert_allclose(sampled.predict(NEW, True), regressor.predict(NEW, True), atol=0.005)


class TestOrdinaryInput:
    @pytest.mark.slow
    def test_time_stamps(self):
        steps = np.arange(50.0)[:, None]
        targets = np.sin(steps[:, 0] / 5) + 0.1 * np.random.default_rng(0).normal(size=50)
        plain, stamped = fit(steps, targets), fit(1.7e12 + steps, targets)
        np.testing.assert_allclose(stamped.predict(1.7e12 + steps, True), plain.predict(steps, True), atol=1e-2)

    def test_units(self):
        rows, targets = (a.numpy() for a in wave(150, d=2))
        units, targets = np.array([1e6, 1e-6]), np.exp(-((rows - 0.5) ** 2).sum(1)) + 0.05 * targets
        plain, scaled = fit(rows, targets, 1), fit(rows * units, 1000 * targets + 5e4, 1)
        mean, std = plain.predict(rows, True)
        np.testing.assert_allclose(scaled.predict(rows * units, True), (1000 * mean + 5e4, 1000 * std), atol=0.01)
        np.testing.assert_allclose(scaled.centers_, plain.centers_ * units, rtol=1e-4)
        np.testing.assert_allclose(scaled.sigma_, plain.sigma_ * units**2, rtol=1e-4)

    @pytest.mark.parametrize(
        "convert",
        [
            lambda X, y: (X.tolist(), y[:, None]),
            lambda X, y: (torch.tensor(X, requires_grad=True), torch.tensor(y)),
            lambda X, y: (pd.DataFrame(X).astype("Float64"), pd.Series(y)),
            lambda X, y: (np.insert(X, [0, 9], np.nan, 0), np.insert(y, [0, 9], np.nan)),
            lambda X, y: (X.astype("float32"), y.astype("float32")),
            lambda X, y: (np.broadcast_to(X, X.shape)[::-1], y[::-1]),
        ],
        ids=["lists", "tensors", "pandas", "empty rows", "float32", "read-only and reversed"],
    )
    def test_other_containers(self, convert, fitted):
        assert_same(fit(*convert(X, y)), fitted)

    def test_columns_are_matched_by_name(self):
        rows, targets = wave(d=2)
        frame = pd.DataFrame((10 * rows).long().numpy(), columns=["Depth", "cost $"])
        regressor = fit(frame, targets, objective="vfe")
        expected = regressor.predict(frame.to_numpy())
        assert regressor.feature_names_in_.tolist() == ["Depth", "cost $"]
        np.testing.assert_array_equal(
            regressor.predict(frame[["cost $", "Depth"]].rename(columns=str.upper)), expected
        )
        with pytest.raises(ValueError, match=r"missing \['Depth'\], unexpected \['height'\]"):
            regressor.predict(frame.rename(columns={"Depth": "height"}))

    @pytest.mark.parametrize(
        ("rows", "targets", "message"),
        [
            (X, np.tile(y[:, None], 3), r"\(300, 1\).*\(300, 3\)"),
            (X, y[:-1], r"\(300, 1\).*\(299,\)"),
            (X[:, 0], y, "Reshape your data"),
            (X[:0], y[:0], "no rows"),
            (pd.DataFrame({"a": [1.0, 2], "town": ["x", "y"]}), [1, 2], "'town'.*get_dummies"),
            (pd.DataFrame({"kind": pd.Categorical([1, 2])}), [1, 2], "'kind'"),
            (pd.DataFrame({"day": pd.date_range("2020", periods=2)}), [1, 2], "'day'.*dates"),
            (pd.DataFrame({"a": [None, 1, 2], "b": [None, 1, None]}), [None, 1, 2], "NaN in row 2, column 'b'"),
            ([[1.0], [2.0]], [1, np.inf], "y has inf in row 1"),
        ],
    )
    def test_bad_data_is_named_and_the_earlier_fit_kept(self, rows, targets, message, fitted):
        expected = fitted.predict(NEW)
        with pytest.raises(ValueError, match=message):
            fitted.fit(rows, targets)
        np.testing.assert_array_equal(fitted.predict(NEW), expected)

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
    @pytest.mark.parametrize(
        ("rows", "targets"),
        [(X[:30], np.full(30, 0.1)), (np.c_[X[:30], np.full(30, 7.0)], y[:30]), (X[:1], y[:1])],
        ids=["constant target", "constant column", "one row"],
    )
    def test_degenerate_data_gives_finite_results(self, rows, targets, inference):
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            regressor = fit(rows, targets, 2, inference=inference, **BRIEF[inference])
        mean, std = regressor.predict(rows, return_std=True)
        assert np.isfinite(std).all()
        assert (np.abs(mean - targets) < 5 * std).all()

    def test_more_basis_functions_than_distinct_rows(self):
        with pytest.warns(UserWarning, match="only 4 distinct"):
            assert fit(np.tile(X[:4], (5, 1)), y[:20], 10).centers_.shape == (4, 1)

    def test_no_noise(self):
        rows = wave(80, d=2)[0].numpy()
        with short_run(), pytest.warns(UserWarning, match="at its floor"):
            regressor = fit(rows, rows.sum(1), 15)
        assert regressor.score(rows * 0.9, 0.9 * rows.sum(1)) > 0.99999
        assert regressor.noise_std_ > NOISE_FLOOR * rows.sum(1).std()
        assert (regressor.predict(regressor.centers_, True, include_noise=False)[1] >= 0).all()

    def test_a_straight_line(self):
        regressor = fit(X, 2 * X[:, 0] + y - bump_signal(X), 10)
        np.testing.assert_allclose(regressor.predict(NEW), 2 * NEW[:, 0], atol=0.08)

    def test_a_prediction_does_not_depend_on_its_company(self, fitted):
        assert fitted.predict([[0.5]])[0] == pytest.approx(fitted.predict([[0.5], [1e9]])[0], rel=1e-14)
        assert fitted.predict(np.empty((0, 1))).shape == (0,)

    def test_the_users_arrays_stay_theirs(self):
        rows, targets = X.copy(), y.copy()
        regressor = fit(rows, targets, None, centers=rows[:4])
        np.testing.assert_array_equal(rows, X)
        expected = regressor.predict(NEW)
        rows[:], targets[:], regressor.centers_[:] = 0, 0, 0
        np.testing.assert_array_equal(regressor.predict(NEW), expected)
        np.testing.assert_array_equal(regressor.to_arviz()["observed_data"]["obs"], y)


@pytest.mark.parametrize("inference", ["map", "svi", slow("nuts")])
def test_fits_are_reproducible_and_touch_no_global_state(inference):
    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()  # noqa: NPY002
        settings = torch.get_default_dtype(), torch.get_num_threads(), dist.is_validation_enabled()
        return generators, settings, list(pyro.get_param_store().keys()), list(warnings.filters)

    with short_run():
        first = fit(X, y, inference=inference, **BRIEF[inference])
        torch.manual_seed(1)
        before = state()
        fit(*wave(), 2, inference=inference, **BRIEF[inference], random_state=None).to_arviz()
        again = fit(X, y, inference=inference, **BRIEF[inference])
        assert state() == before
    assert_same(pickle.loads(pickle.dumps(again)), first, tolerance=0)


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
    assert regressor._fit.posterior.draws["weights"].is_cuda
    assert_same(regressor, fitted, tolerance=0.03)
    assert np.isfinite(regressor.to_arviz()["log_likelihood"]["obs"]).all()
    regressor.save(tmp_path / "model")
    assert_same(load(tmp_path / "model"), regressor, tolerance=1e-9)


def test_the_estimator_is_the_model(fitted):
    priors = {"centers": "exchangeable", "log_width": dist.Normal(0.0, fitted.width_prior_std_)}
    result = run_map(MultiscaleModel(X, 3, priors=priors, objective=fitted.objective_), X, y, random_state=0)
    np.testing.assert_allclose(result.samples["sigma"][0], fitted.sigma_, rtol=0.01)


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
