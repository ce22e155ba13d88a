"""A small fitted model of each kind."""

from functools import cache

import numpy as np
import pandas as pd
import pyro.distributions as dist
from sklearn.svm import SVC
from support import BRIEF, MaternBySpectrum, fit_briefly, short_run

import pyro_msgp as ms

NAMES = ["cost $ (net) $", "<b>温度 a/b"]
_rng = np.random.default_rng(0)
X = pd.DataFrame(_rng.uniform(-2, 2, (45, 2)) * [1, 1e3] + [1e6, 0], columns=NAMES)
NEW = pd.DataFrame(np.linspace([-1, 1.5], [5, -1], 7) * [1, 1e3] + [1e6, 0], columns=NAMES)
_signal = np.sin(X[NAMES[0]].to_numpy() - 1e6) + 1e-3 * X[NAMES[1]].to_numpy()
y = 50 + _signal + 0.2 * _rng.normal(size=45)
TWO, THREE = _signal > 0, np.array(["low", "middle", "top"])[np.digitize(_signal, [-0.6, 0.6])]
_SCALES = [1, 1e3]
_SUM = (
    ms.GaussianKernel(3.0).on(0) * ms.PeriodicKernel(1.0, period=6.0).on(0)
    + ms.MaternKernel(2.0).on(0) * ms.GaussianKernel(2e3).on(1)
    + ms.RationalQuadraticKernel(_SCALES, 0.1) * ms.LinearKernel().on(1)
)

_BAYESIAN = {
    "map": (ms.MultiscaleRegressor, y, {"objective": "evidence", "priors": {"variance": dist.Gamma(2.0, 1.0)}}),
    "rotated": (ms.MultiscaleRegressor, y, {"basis": "rotated"}),
    "svi": (ms.MultiscaleRegressor, y, {"inference": "svi", "basis": "rotated", "objective": "vfe"}),
    "nuts": (ms.MultiscaleRegressor, y, {"inference": "nuts", "num_chains": 2, "n_jobs": 1}),
    "jump": (ms.MultiscaleRegressor, y, {"inference": "jump"}),
    "sines_nuts": (
        ms.MultiscaleRegressor,
        y,
        {"inference": "nuts", "background": ms.RadialMaternKernel(_SCALES), "n_jobs": 1},
    ),
    "sines_counts": (
        ms.MultiscaleRegressor,
        np.exp(_signal).round(),
        {"likelihood": "poisson", "background": ms.GaussianKernel(_SCALES), "objective": "evidence"},
    ),
    "laplace_rotated": (ms.MultiscaleRegressor, y, {"basis": "rotated", "objective": "evidence"}),
    "exact": (ms.MultiscaleRegressor, y, {"basis": "exact", "priors": {"intercept": 50.0}}),
    "matern": (ms.MultiscaleRegressor, y, {"kernel": "matern32"}),
    "student_t": (ms.MultiscaleRegressor, y, {"likelihood": "student_t"}),
    "poisson": (ms.MultiscaleRegressor, np.exp(_signal).round(), {"likelihood": "poisson"}),
    "counts_jump": (
        ms.MultiscaleRegressor,
        np.exp(_signal).round(),
        {"likelihood": "negative_binomial", "inference": "jump"},
    ),
    "negative_binomial": (ms.MultiscaleRegressor, np.exp(_signal).round(), {"likelihood": "negative_binomial"}),
    "three_classes_jump": (ms.MultiscaleClassifier, THREE, {"inference": "jump"}),
    "varying_jump": (ms.MultiscaleRegressor, y, {"noise": "varying", "inference": "jump"}),
    "two_classes": (ms.MultiscaleClassifier, TWO, {}),
    "three_classes": (ms.MultiscaleClassifier, THREE, {}),
    "three_classes_svi": (ms.MultiscaleClassifier, THREE, {"inference": "svi"}),
    "spline": (ms.MultiscaleRegressor, y, {"kernel": "matern52", "basis": "spline"}),
    "periodic": (
        ms.MultiscaleRegressor,
        y,
        {"kernel": ms.PeriodicKernel(_SCALES, 1, [6, 9e3]), "basis": "wrapped"},
    ),
    "rational_quadratic": (ms.MultiscaleRegressor, y, {"kernel": "rational_quadratic", "basis": "kernel"}),
    "polynomial": (ms.MultiscaleRegressor, y, {"kernel": ms.PolynomialKernel([1e6, 1e3]), "basis": "polynomial"}),
    "own_kernel": (ms.MultiscaleRegressor, y, {"kernel": MaternBySpectrum(_SCALES, nu=1.5)}),
    "sum": (ms.MultiscaleRegressor, y, {"kernel": _SUM}),
    "sum_nuts": (ms.MultiscaleRegressor, y, {"kernel": _SUM, "inference": "nuts", "n_jobs": 1}),
    "trend": (ms.MultiscaleRegressor, y, {"trend": "linear", "basis": "rotated", "objective": "evidence"}),
    "varying": (
        ms.MultiscaleRegressor,
        _signal * (1 + _signal.clip(0) * _rng.normal(size=45)),
        {"noise": "varying"},
    ),
    "varying_svi": (ms.MultiscaleRegressor, y, {"noise": "varying", "inference": "svi"}),
}
_MACHINES = {
    "svc": (ms.MultiscaleSVC, TWO, {}),
    "svc_three_classes": (ms.MultiscaleSVC, THREE, {"class_weight": {"low": 2.0}, "basis": "rotated"}),
    "kernel_ridge": (ms.MultiscaleKernelRidge, y, {"fit_intercept": True}),
}
_DEFAULTS = {
    "background": {},
    "sines_jump": {
        "inference": "jump",
        "trend": "linear",
        "background": ms.RadialMaternKernel(_SCALES),
        **BRIEF["nuts"],
    },
    "background_and_bases": {"n_basis": 2, "background": ms.RadialMaternKernel(_SCALES), "trend": "linear"},
}
_BY_LIKELIHOOD = {
    "background_counts": (ms.MultiscaleRegressor, np.exp(_signal).round(), {"likelihood": "negative_binomial"}),
    "background_student_t": (ms.MultiscaleRegressor, y, {"likelihood": "student_t"}),
    "background_outliers": (ms.MultiscaleRegressor, y + 20 * np.isin(np.arange(45), [5, 9, 30]), {}),
    "background_two_classes": (ms.MultiscaleClassifier, TWO, {}),
    "background_three_classes": (ms.MultiscaleClassifier, THREE, {}),
}
KINDS = [*_BAYESIAN, *_MACHINES, *_DEFAULTS, *_BY_LIKELIHOOD, "sparsified", "calibrated"]
NOT_EXPORTED = ["spline", "periodic", "rational_quadratic", "polynomial"]


def targets(kind):
    return (_BAYESIAN | _MACHINES)[kind][1]


@cache
def fitted(kind):
    if kind == "calibrated":
        # With enough rows to hold some out.
        return fit_briefly(ms.MultiscaleClassifier, pd.concat([X, X + 0.01]), np.tile(TWO, 2), 3)
    if kind in _DEFAULTS:
        with short_run():
            return ms.MultiscaleRegressor(random_state=0, **_DEFAULTS[kind]).fit(
                X, y + (X[NAMES[1]] > 0), known_std=0.1
            )
    if kind in _BY_LIKELIHOOD:
        estimator, own, options = _BY_LIKELIHOOD[kind]
        return estimator(random_state=0, **options).fit(X, own)
    if kind == "sparsified":
        with short_run():
            return ms.sparsify(SVC(gamma=1e-6).fit(X, TWO), 3, max_iter=15, random_state=0)
    estimator, own, options = (_BAYESIAN | _MACHINES)[kind]
    if kind in _BAYESIAN:
        return fit_briefly(estimator, X, own, 3, **options)
    with short_run():
        return estimator(3, gamma=[0.5, 5e-7], max_iter=15, random_state=0, **options).fit(X, own)


def outputs(model, like=None):
    """All the numbers that an estimator predicts, or that a predictor does which was made from ``like``."""
    like = model if like is None else like
    if isinstance(like, ms.MultiscaleRegressor):
        return np.array([*model.predict(NEW, True), model.predict(NEW, True, include_noise=False)[1]])
    method = next(name for name in ("predict_proba", "decision_function", "predict") if hasattr(like, name))
    return getattr(model, method)(NEW)
