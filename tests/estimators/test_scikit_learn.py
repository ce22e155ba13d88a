"""The estimators as scikit-learn expects them, and on any small ordinary table."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import make_moons
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from support import short_run, slow

from pyro_msgp import MultiscaleClassifier, MultiscaleKernelRidge, MultiscaleRegressor, MultiscaleSVC

ESTIMATORS = [MultiscaleRegressor, MultiscaleClassifier, MultiscaleSVC, MultiscaleKernelRidge]
EXPECTED_FAILURES = {
    "check_supervised_y_2d": "A y of shape (n, 1) is ordinary input here, and gets no warning.",
    "check_sample_weight_equivalence_on_dense_data": "Repeated rows move the starting centers; weights do not.",
    "check_dtype_object": "A table with an entry that is no number gets a ValueError, like all bad data here.",
}


@pytest.mark.parametrize(
    "kind", [MultiscaleRegressor, slow(MultiscaleClassifier), slow(MultiscaleSVC), slow(MultiscaleKernelRidge)]
)
@pytest.mark.parametrize("size", [{"n_basis": 6, "max_iter": 12}, slow({})], ids=["small", "full"])
@pytest.mark.medium
def test_check_estimator(kind, size):
    """With the default objective, basis and inference; in the slow tests, with the default sizes too."""
    with warnings.catch_warnings(action="ignore"):
        estimator = kind(random_state=0, verbose=False, **size)
        results = check_estimator(estimator, expected_failed_checks=EXPECTED_FAILURES, on_fail=None)
    assert len(results) > 40
    assert not [(each["check_name"], each["exception"]) for each in results if each["status"] == "failed"]


def test_in_a_pipeline_and_a_search():
    X, y = make_moons(80, noise=0.15, random_state=0)
    pipeline = make_pipeline(StandardScaler(), MultiscaleSVC(4, C=10, max_iter=15, random_state=0))
    with short_run():
        search = GridSearchCV(pipeline, {"multiscalesvc__gamma": [1e-5, 1.0]}, cv=2).fit(X, y)
    assert search.best_params_ == {"multiscalesvc__gamma": 1.0}
    assert search.score(X, y) > 0.9


@st.composite
def tables(draw):
    n, d = draw(st.integers(1, 60)), draw(st.sampled_from([1, 2, 3, 11, 30]))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    X = rng.normal(size=(draw(st.integers(1, n)), d))
    X = X[rng.integers(len(X), size=n)] * (rng.random(d) > 0.2)
    y = X.sum(1) + draw(st.sampled_from([0, 0.3])) * rng.normal(size=n)
    units = 10.0 ** rng.integers(-6, 7, d + 1)
    return (X + 100 * rng.integers(2, size=d)) * units[1:], y * units[0]


@pytest.mark.parametrize("kind", [ESTIMATORS[0], *map(slow, ESTIMATORS[1:])])
@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(table=tables(), basis=st.sampled_from(["axis", "rotated", "tied"]))
@pytest.mark.medium
def test_any_small_table_gives_finite_predictions(kind, table, basis):
    X, y = table
    estimator = kind(4, basis=basis, max_iter=4, random_state=0, verbose=False)
    if kind in (MultiscaleClassifier, MultiscaleSVC):
        y = y > np.median(y)
        if not y.any():
            with pytest.raises(ValueError, match="only one class"):
                estimator.fit(X, y)
            return
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        estimator.fit(X, y)
    method = next(name for name in ("predict_proba", "decision_function", "predict") if hasattr(kind, name))
    options = {"return_std": True} if kind is MultiscaleRegressor else {}
    assert np.isfinite(getattr(estimator, method)(np.r_[X, 2 * X], **options)).all()
