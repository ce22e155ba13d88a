"""Data as people really have it, for every estimator under every kind of inference."""

import pickle
import random
import warnings
from functools import cache
from unittest import mock

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from sklearn.base import clone, is_classifier
from support import BRIEF, fit_briefly, short_run, slow

import pyro_msgp as ms
from pyro_msgp._infer.bound import bind
from pyro_msgp._infer.chain import Chain
from pyro_msgp._infer.curvature import laplace_covariance
from pyro_msgp._infer.map import find_mode
from pyro_msgp._objectives.likelihoods import NOISE_FLOOR

BAYESIAN = {"regressor": ms.MultiscaleRegressor, "classifier": ms.MultiscaleClassifier}
CASES = [f"{name} {inference}" for name in BAYESIAN for inference in BRIEF] + ["svc", "ridge"]
REGRESSORS = [f"regressor {inference}" for inference in BRIEF]
every_case = pytest.mark.parametrize(
    "case", [slow(case) if case in ("classifier svi", "classifier nuts") else case for case in CASES]
)

_rng = np.random.default_rng(0)
X = np.c_[np.arange(40), _rng.integers(0, 30, 40)].astype(float)
y = np.sin(X[:, 0] / 5) + X[:, 1] / 30 + 0.1 * _rng.normal(size=40)
NEW = np.array([[0.5, 3], [17.25, 20], [45, 12]])


def targets(case, values=y):
    return 1.0 * (values > 0.5) if case.startswith(("classifier", "svc")) else values


def fit(case, rows=X, values=None, n_basis=3, unit=1.0, **options):
    """Kernel machines do not scale their inputs, so their gamma follows the ``unit``."""
    values = targets(case) if values is None else values
    name, _, inference = case.partition(" ")
    if inference:
        return fit_briefly(BAYESIAN[name], rows, values, n_basis, inference, **options)
    options = {"gamma": 0.02 / np.square(unit), "max_iter": 15, "random_state": 0, "verbose": False} | options
    with short_run():
        if name == "svc":
            return ms.MultiscaleSVC(n_basis, **options).fit(rows, values)
        return ms.MultiscaleKernelRidge(n_basis, fit_intercept=True, **options).fit(rows, values)


plain = cache(fit)


def outputs(model, rows=NEW):
    if isinstance(model, ms.MultiscaleRegressor):
        return np.array(model.predict(rows, return_std=True))
    method = next(name for name in ("predict_proba", "decision_function", "predict") if hasattr(model, name))
    return getattr(model, method)(rows).T


@every_case
def test_time_stamps(case):
    offset = np.array([1.7e12, 0])
    stamped = fit(case, X + offset)
    for model in (stamped, stamped.to_predictor()):
        found = outputs(model, NEW + offset) if model is stamped else model.predict(NEW + offset)
        expected = outputs(plain(case)) if model is stamped else plain(case).predict(NEW)
        np.testing.assert_allclose(found, expected, atol=2e-4)
    np.testing.assert_allclose(stamped.centers_ - offset, plain(case).centers_, atol=3e-4)


@pytest.mark.parametrize("options", [{}, {"kernel": ms.GaussianKernel(8.0)}, {"basis": "exact"}])
def test_time_stamps_under_basis_functions_that_cancel(options):
    steps = X[:, :1]
    models = [fit("regressor map", steps + offset, n_basis=40, **options) for offset in (0, 1.7e12)]
    np.testing.assert_allclose(outputs(models[1], steps + 1.7e12), outputs(models[0], steps), atol=2e-4)


@every_case
def test_units(case):
    unit = np.array([1e6, 1e-6])
    factor, level = (1, 0) if is_classifier(plain(case)) else (1000, 5e4)
    scaled, expected = (
        fit(case, X * unit, factor * targets(case) + level, unit=unit),
        factor * outputs(plain(case)),
    )
    expected[0 if case in REGRESSORS else ...] += level
    np.testing.assert_allclose(outputs(scaled, NEW * unit), expected, atol=1e-7 * factor)
    np.testing.assert_allclose(scaled.centers_ / unit, plain(case).centers_, atol=1e-9)
    np.testing.assert_allclose(scaled.sigma_ / unit**2, plain(case).sigma_, rtol=1e-9)


@pytest.mark.parametrize("case", REGRESSORS)
def test_the_units_of_y_carry_through(case):
    model, scaled = plain(case), fit(case, values=1000 * y + 5e4)
    gradients = np.array(model.predict_gradient(NEW, True))
    np.testing.assert_allclose(scaled.predict_gradient(NEW, True), 1000 * gradients, atol=1e-5)
    np.testing.assert_allclose(scaled.sample_y(NEW[:2]), 1000 * model.sample_y(NEW[:2]) + 5e4, atol=1e-3)
    expected = model.log_predictive_density(X, y) - np.log(1000)
    np.testing.assert_allclose(scaled.log_predictive_density(X, 1000 * y + 5e4), expected, atol=1e-7)
    with pytest.raises(ValueError, match="NaN in row 0"):
        model.log_predictive_density([[np.nan, np.nan], [1, 2]], [np.nan, 0])


def test_standard_units_change_nothing():
    """A setting in the user's units keeps the fit in those."""
    held = {"centers": X[[5, 20, 35]], "sigma": 60.0, "lengthscale": 8.0}
    values, known = 1000 * y + 5e4, np.linspace(0, 200, 40)
    models = [
        ms.MultiscaleRegressor(priors=held | more, objective="vfe", random_state=0).fit(X, values, known)
        for more in ({}, {"intercept": dist.Normal(values.mean(), 10 * values.std())})
    ]
    np.testing.assert_allclose(*map(outputs, models), rtol=1e-3)
    assert models[0].log_objective_ == pytest.approx(models[1].log_objective_, abs=0.01)


@every_case
def test_other_containers(case):
    values = targets(case)
    with_gaps = np.insert(X, [0, 9], np.nan, 0), np.insert(values, [0, 9], np.nan)
    for rows, given in [
        (torch.tensor(X, dtype=torch.float32, requires_grad=True), values[:, None].tolist()),
        (pd.DataFrame(with_gaps[0]).astype("Int64"), pd.Series(with_gaps[1])),
    ]:
        np.testing.assert_array_equal(outputs(fit(case, rows, given)), outputs(plain(case)))
    read_only = np.broadcast_to(NEW[::-1].copy(), NEW.shape)[::-1]
    for new in (NEW.tolist(), torch.tensor(NEW, requires_grad=True), read_only, NEW.astype("float32")):
        np.testing.assert_array_equal(outputs(plain(case), new), outputs(plain(case)))


@every_case
def test_float32_far_from_zero(case):
    rows = (500 + X / 64).astype("float32")
    found = outputs(fit(case, rows, unit=1 / 64), (500 + NEW / 64).astype("float32"))
    np.testing.assert_allclose(found, outputs(plain(case)), atol=1e-7)


@every_case
def test_columns_are_matched_by_name(case):
    frame = pd.DataFrame(X.astype(int), columns=["Depth", "cost $ (net) $"])
    model = fit(case, frame)
    assert model.feature_names_in_.tolist() == frame.columns.tolist()
    np.testing.assert_array_equal(
        outputs(model, frame.iloc[:, ::-1].rename(columns=str.upper)), outputs(plain(case), X)
    )
    with pytest.raises(ValueError, match=r"missing \['Depth'\], unexpected \['height'\]"):
        model.predict(frame.rename(columns={"Depth": "height"}))


@every_case
def test_bad_data_is_named_and_the_earlier_fit_kept(case):
    model, values = plain(case), targets(case)
    expected = outputs(model)
    for rows, given, message in [
        (X, np.tile(values[:, None], 3), r"\(40, 2\).*\(40, 3\)"),
        (X, values[:-1], r"\(40, 2\).*\(39,\)"),
        (X[:, 0], values, "Reshape your data"),
        (X[:0], values[:0], "no rows"),
        (1e200 * X, values, "Use other units"),
        (np.array([["x"], ["y"]]), [1, 2], "in a DataFrame"),
        ([[np.nan, np.nan], [1, 1], [2, np.nan]], [None, 1, 2], "NaN in row 2, column 1"),
        ([[1.0], [2.0], [3.0]], [1, np.inf, 2], "y has inf in row 1"),
        ([[1.0], [2.0], [3.0]], [1, 2, np.nan], "y has NaN in row 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(rows, given)
    with pytest.raises(ValueError, match="inf in row 0, column 1"):
        model.predict([[0, np.inf]])
    np.testing.assert_array_equal(outputs(model), expected)


@every_case
def test_an_interrupt_keeps_the_earlier_fit(case):
    model, rows = pickle.loads(pickle.dumps(plain(case))), X.copy()
    with mock.patch("tqdm.tqdm.set_postfix_str", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        model.fit(rows, targets(case, 1 - y))
    np.testing.assert_array_equal(outputs(model), outputs(plain(case)))
    np.testing.assert_array_equal(rows, X)


def test_interrupted_sampling_loses_neither_the_fit_nor_the_draws(monkeypatch):
    model, run = pickle.loads(pickle.dumps(plain("regressor nuts"))), Chain.run

    def cut_short(self):
        self.rows = self.rows[: self.settings.num_warmup + 5]
        run(self)
        raise KeyboardInterrupt

    monkeypatch.setattr(Chain, "run", cut_short)
    with short_run(), pytest.warns(UserWarning, match="interrupted when"):  # noqa: PT031
        assert clone(model).fit(X, -y).n_iter_ == 5
        with pytest.raises(KeyboardInterrupt, match="interrupted_fit_"):
            model.fit(X, -y)
    np.testing.assert_array_equal(outputs(model), outputs(plain("regressor nuts")))
    assert model.interrupted_fit_.n_iter_ == 5
    assert model.interrupted_fit_.score(X, -y) > 0


@every_case
def test_a_constant_column_and_too_few_distinct_rows(case):
    rows = np.c_[np.tile(X[[0, 7, 22, 30]], (5, 1)), np.full(20, 7.0)]
    with pytest.warns(UserWarning, match="only 4 distinct"):
        model = fit(case, rows, targets(case, np.tile(y[[0, 7, 22, 30]], 5) + 0.1 * np.sin(range(20))), 10)
    assert model.centers_.shape == (4, 3)
    assert np.isfinite(outputs(model, np.r_[rows, rows + 1])).all()


@every_case
@pytest.mark.parametrize("count", [1, 30], ids=["one row", "constant target"])
def test_one_value_of_y(case, count):
    values = targets(case, np.full(count, 0.1))
    if is_classifier(plain(case)):
        with pytest.raises(ValueError, match="only one class"):
            fit(case, X[:count], values)
        return
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        model = fit(case, X[:count], values)
    mean, std = outputs(model, X[:count]) if case in REGRESSORS else (model.predict(X[:count]), 1e-6)
    assert np.isfinite(std).all()
    assert (np.abs(mean - 0.1) < 5 * std).all()


def fit_well(case, rows, values, n_basis):
    options = {"num_chains": 1, "num_warmup": 60, "num_samples": 40, "max_iter": 600, "verbose": False}
    with short_run():
        return ms.MultiscaleRegressor(n_basis, inference=case.split()[1], random_state=0, **options).fit(
            rows, values
        )


@pytest.mark.parametrize("case", [REGRESSORS[0], *map(slow, REGRESSORS[1:])])
def test_no_noise(case):
    with pytest.warns(UserWarning, match="at its floor"):
        model = fit_well(case, X, X.sum(1), 10)
    assert model.score(0.9 * X + 1, 0.9 * X.sum(1) + 2) > 0.9999
    assert model.noise_std_ > 0.999 * NOISE_FLOOR * X.sum(1).std()
    assert (model.predict(model.centers_, True, include_noise=False)[1] >= 0).all()


@pytest.mark.parametrize("case", [REGRESSORS[0], *map(slow, REGRESSORS[1:])])
@pytest.mark.medium
def test_a_straight_line(case):
    rows = np.linspace(-5, 5, 300)[:, None]
    model = fit_well(case, rows, 2 * rows[:, 0] + np.random.default_rng(0).normal(0, 0.1, 300), 10)
    np.testing.assert_allclose(model.predict(rows), 2 * rows[:, 0], atol=0.08)


@pytest.mark.parametrize("case", REGRESSORS)
def test_repeated_points_get_equal_samples(case):
    rows = np.linspace([-5, 0], [45, 30], 400)[np.r_[0:400, 0:100]]
    draws = plain(case).sample_y(rows, 3, include_noise=False)
    assert np.isfinite(draws).all()
    np.testing.assert_array_equal(draws[:100], draws[400:])


@every_case
def test_a_prediction_does_not_depend_on_its_company(case):
    alone, together = (outputs(plain(case), rows) for rows in (NEW[:1], [NEW[0], [1e9, 100]]))
    np.testing.assert_allclose(alone, together[..., :1], rtol=1e-12)
    assert plain(case).predict(np.empty((0, 2))).shape == (0,)


@every_case
def test_the_users_arrays_stay_theirs(case):
    rows, values = X.copy(), targets(case).copy()
    model = fit(case, rows, values, None, centers=rows[::10])
    np.testing.assert_array_equal(rows, X)
    expected = outputs(model)
    rows[:], values[:], model.centers_[:] = 0, 0, 0
    np.testing.assert_array_equal(outputs(model), expected)
    if case.startswith("regressor"):
        np.testing.assert_array_equal(model.to_arviz()["observed_data"]["obs"], y)


@every_case
def test_fits_are_reproducible_and_touch_no_global_state(case):
    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()  # noqa: NPY002
        settings = torch.get_default_dtype(), torch.get_num_threads(), dist.is_validation_enabled()
        return generators, settings, list(pyro.get_param_store().keys()), list(warnings.filters)

    expected = outputs(plain(case))
    torch.manual_seed(1)
    before = state()
    fit(case, X[::2], targets(case)[::2], 2, random_state=None)
    np.testing.assert_array_equal(outputs(fit(case)), expected)
    assert state() == before


def test_the_samplers_metric_allows_for_time_stamps():
    def covariance(offset):
        rows = X[:, :1] + offset
        bound = bind(ms.MultiscaleModel(rows, 2), (rows, y), {})
        density, mode, _ = find_mode(bound, None, 0, verbose=False)
        return laplace_covariance(density, mode, density.value_and_gradient).diagonal()

    torch.testing.assert_close(covariance(1.7e12), covariance(0), rtol=0.2, atol=0)


@pytest.mark.medium
def test_a_start_that_the_grid_cannot_resolve_is_passed_over():
    rows = np.linspace(0, 1, 2000)[:, None]
    values = np.sqrt(rows * (1 - rows))[:, 0] * np.sin(2.1 * np.pi / (rows[:, 0] + 0.05))
    values += np.random.default_rng(0).normal(0, 0.1, 2000)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        model = fit("regressor map", rows, values, 30, kernel="rational_quadratic", max_iter=2)
    assert model.score(rows, values) > 0.5
