"""Small kernel machines and the classifier beside scikit-learn, and robustness to outliers."""

import timeit
import warnings

import joblib
import numpy as np
from common import header, options, row
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from pyro_msgp import MultiscaleClassifier, MultiscaleRegressor, MultiscaleSVC, sparsify


def in_parallel(function, cases):
    def quietly(case):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return function(*case)

    return joblib.Parallel(-1)(joblib.delayed(quietly)(case) for case in cases)


def moons_for(seed):
    X, y = datasets.make_moons(2000, noise=0.25, random_state=seed)
    X_test, y_test = datasets.make_moons(20_000, noise=0.25, random_state=100 + seed)
    peer = SVC(C=10, gamma=1).fit(X, y)
    models = {"`SVC`": peer}
    for basis in ("axis", "tied"):
        settings = {"basis": basis, "random_state": seed, "verbose": False}
        models[f"4 {basis}, trained"] = MultiscaleSVC(4, C=10, gamma=1, **settings).fit(X, y)
        models[f"4 {basis}, `sparsify` with X"] = sparsify(peer, 4, X, **settings)
        models[f"10 {basis}, `sparsify` without data"] = sparsify(peer, 10, **settings)
    return {name: (model.score(X_test, y_test), model) for name, model in models.items()}


def moons(chosen):
    found = in_parallel(moons_for, [(seed,) for seed in range(5)])
    X = datasets.make_moons(20_000, noise=0.25, random_state=0)[0]
    seconds = {
        name: min(timeit.repeat(lambda m=model: m.predict(X), number=1, repeat=9))
        for name, (_, model) in found[0].items()
    }
    header("two moons", "accuracy", "20,000 predictions, speed over `SVC`")
    for name in found[0]:
        row(name, f"{np.mean([each[name][0] for each in found]):.2%}", f"{seconds['`SVC`'] / seconds[name]:.0f}×")


def fold_of(name, X, y, train, test, m, bayesian):
    # The digits' pixels share a unit already, and some hardly vary.
    scaler = StandardScaler(with_std=name != "digits").fit(X[train])
    scale = 1 if name != "digits" else X[train].std()
    (X, X_test), (y, y_test) = (scaler.transform(X[rows]) / scale for rows in (train, test)), (y[train], y[test])
    settings = {"random_state": 0, "verbose": False}
    if bayesian:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            peer = LogisticRegressionCV(Cs=np.logspace(-2, 2, 9), cv=3, scoring="neg_log_loss", max_iter=1000).fit(
                X, y
            )
        models = {
            "tuned logistic regression": peer,
            "`MultiscaleClassifier`": MultiscaleClassifier(m, **settings).fit(X, y),
        }
        return {
            key: (np.mean(each.predict(X_test) == y_test), log_loss(y_test, each.predict_proba(X_test)))
            for key, each in models.items()
        }
    search = GridSearchCV(SVC(), {"C": [1, 10, 100], "gamma": np.array([0.1, 0.3, 1, 3]) / X.shape[1]}, cv=3).fit(
        X, y
    )
    models = {
        "tuned `SVC`": search,
        "`MultiscaleSVC`": MultiscaleSVC(m, **search.best_params_, **settings).fit(X, y),
        "`sparsify` with X": sparsify(search.best_estimator_, m, X, **settings),
    }
    return {key: (each.score(X_test, y_test), np.nan) for key, each in models.items()}


def real(name, m, bayesian):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    folds = StratifiedKFold(5, shuffle=True, random_state=0).split(X, y)
    found = in_parallel(fold_of, [(name, X, y, *rows, m, bayesian) for rows in folds])
    header(f"{name}, m = {m}", "accuracy", "log loss")
    for key in found[0]:
        accuracy, loss = np.mean([each[key] for each in found], 0)
        row(key, f"{accuracy:.2%}", "" if np.isnan(loss) else f"{loss:.3f}")


def robust_error(seed, likelihood):
    rng = np.random.default_rng(seed)
    X, grid = rng.uniform(-3, 3, (400, 1)), np.linspace(-2.9, 2.9, 500)[:, None]
    y = np.sinc(X[:, 0]) + rng.normal(0, 0.1, 400) + (np.arange(400) < 20) * rng.normal(0, 3, 400)
    model = MultiscaleRegressor(8, likelihood=likelihood, random_state=seed, verbose=False).fit(X, y)
    return np.sqrt(np.mean((model.predict(grid) - np.sinc(grid[:, 0])) ** 2))


def outliers(chosen):
    header("5% outliers", *(f"RMSE, seed {seed}" for seed in chosen.seeds))
    for likelihood in ("gaussian", "student_t"):
        row(
            likelihood,
            *(f"{each:.3f}" for each in in_parallel(robust_error, [(k, likelihood) for k in chosen.seeds])),
        )


if __name__ == "__main__":
    parts = {
        "moons": moons,
        "cancer": lambda _: [real("breast_cancer", 2, bayesian) for bayesian in (False, True)],
        "digits": lambda _: real("digits", 20, False),
        "digits_bayesian": lambda _: real("digits", 20, True),
        "outliers": outliers,
    }
    chosen = options(__doc__, list(parts))
    for part in chosen.only:
        parts[part](chosen)
