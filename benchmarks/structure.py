"""Sums of kernels, noise that varies, groups, and a table with a category."""

import warnings

import joblib
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from common import customary_split, fit_and_predict, header, measures, options, row, table, timed
from pyro.infer import Predictive
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ExpSineSquared, RationalQuadratic, WhiteKernel
from sklearn.model_selection import KFold

from pyro_msgp import (
    GaussianKernel,
    MultiscaleFunction,
    PeriodicKernel,
    RationalQuadraticKernel,
    diagnose,
    run_nuts,
)


def co2(chosen):
    """Both start from the same kernel: a trend, seasons that may drift, irregularities, and weather."""
    data = pd.read_csv(chosen.data / "co2.csv", parse_dates=["date"])
    X = 1970 + (data["date"] - pd.Timestamp("1970")).dt.days.to_numpy()[:, None] / 365.2425
    y, past = data["co2"].to_numpy(), X[:, 0] < 1992
    seasons = GaussianKernel(100.0, 4.0) * PeriodicKernel(1 / (2 * np.pi), period=1.0)
    ours = (
        GaussianKernel(50.0, 2500.0)
        + seasons
        + RationalQuadraticKernel(1.0, 0.25, 1.0)
        + GaussianKernel(0.1, 0.01)
    )
    theirs = 2500 * RBF(50.0) + 4 * RBF(100.0) * ExpSineSquared(1.0, 1.0, periodicity_bounds="fixed")
    theirs += 0.25 * RationalQuadratic(1.0, 1.0) + 0.01 * RBF(0.1) + WhiteKernel(0.01)

    def show(name, mean, std, seconds, *_):
        errors = mean - y[~past]
        row(
            name,
            f"{np.sqrt(np.mean(errors**2)):.2f}",
            f"{np.mean(abs(errors) < 1.96 * std):.0%}",
            f"{seconds:.1f}",
        )

    header("CO2 from 1992", "RMSE, ppm", "coverage", "seconds")
    show("ours", *fit_and_predict(X[past], y[past], X[~past], kernel=ours))
    peer, seconds = timed(GaussianProcessRegressor(theirs).fit, X[past], y[past] - y[past].mean())
    mean, std = peer.predict(X[~past], return_std=True)
    show("scikit-learn", mean + y[past].mean(), std, seconds)


NOISES = {
    "grows": lambda x: 0.03 + 0.5 * x,
    "one burst": lambda x: 0.1 + 0.5 * np.exp(-50 * (x - 0.6) ** 2),
    "constant": lambda x: 0.2 + 0 * x,
}


def simulated(name, n, seed, noise):
    """The NLPD, and the coverage in each fifth of the rows by their noise."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=n + 10_000)
    x[n:] = x[n:][NOISES[name](x[n:]).argsort(kind="stable")]
    y = np.sin(8 * x) + NOISES[name](x) * rng.normal(size=len(x))
    mean, std, *_ = fit_and_predict(x[:n, None], y[:n], x[n:, None], noise=noise, n_jobs=1)
    return measures(mean, std, y[n:], y[:n])[1], *(abs(mean - y[n:]) < 1.96 * std).reshape(5, -1).mean(1)


def by_folds(X, y, seed, **settings):
    """NMSE, NLPD and coverage, over ten folds."""
    folds = list(KFold(10, shuffle=True, random_state=seed).split(y))
    rows = X.iloc if isinstance(X, pd.DataFrame) else X
    runs = joblib.Parallel(-1)(
        joblib.delayed(fit_and_predict)(rows[a], y[a], rows[b], **settings) for a, b in folds
    )
    return np.mean([measures(*run[:2], y[b], y[a]) for run, (a, b) in zip(runs, folds, strict=True)], 0)


def shown(nmse, nlpd, coverage):
    return f"{nmse:.4f}", f"{nlpd:.2f}", f"{coverage:.1%}"


def noise(chosen):
    header("noise", "rows", "NLPD, constant", "varying", "coverage by fifths, constant", "varying")
    for name, n in [("grows", 200), ("grows", 1000), ("one burst", 1000), ("constant", 1000)]:
        both = [
            np.mean(
                joblib.Parallel(-1)(joblib.delayed(simulated)(name, n, seed, each) for seed in chosen.seeds), 0
            )
            for each in ("constant", "varying")
        ]
        row(
            name,
            n,
            *(f"{each[0]:.3f}" for each in both),
            *(", ".join(f"{100 * c:.0f}" for c in each[1:]) for each in both),
        )
    header("data", "noise", "NMSE", "NLPD", "coverage")
    for each in ("constant", "varying"):
        row(
            "mcycle", each, *shown(*by_folds(*table(chosen.data, "mcycle"), chosen.seeds[0], noise=each, n_jobs=1))
        )


def kin40k(chosen):
    X, y, X_test, y_test = customary_split(chosen.data, "kin40k")
    header("kin40k", "noise", "NMSE", "NLPD", "coverage", "seconds")
    for m in (25, 50):
        for each in ("constant", "varying"):
            mean, std, seconds, _ = fit_and_predict(X, y, X_test, n_basis=m, basis="rotated", noise=each)
            row(f"{m} rotated", each, *shown(*measures(mean, std, y_test, y)), f"{seconds:.0f}")


def on_one_basis(X, who, y, X_new, who_new, k, pooled):
    """The predictions of k curves on two basis functions, and the largest R-hat."""
    f = MultiscaleFunction("f", X, 2, n_outputs=k, pooled=pooled)

    def model(X, who, y=None):
        std = pyro.sample("noise", dist.LogNormal(-1.0, 1.0))
        mean = f(X)[..., torch.arange(len(X)), who % k]
        with pyro.plate("data", len(X)):
            pyro.sample("obs", dist.Normal(mean, std), obs=y)

    result = run_nuts(model, X, who, y, n_jobs=1, random_state=0)
    found = diagnose(result)
    mean = Predictive(model, result.samples, parallel=True)(X_new, who_new)["obs"].mean(0)
    return mean, max(each.r_hat for each in (found.predictions, found.widths, found.other))


def subjects(seed):
    """The RMSE against the true curves and the R-hat of each way to fit them."""
    rng = np.random.default_rng(seed)
    heights = rng.normal([1.5, -1], 0.25, (14, 2))

    def points(n):
        x, who = rng.uniform(-3, 3, (14 * n, 1)), np.arange(14).repeat(n)
        f = (np.exp(-((x - [-1, 1.2]) ** 2) / [1.0, 0.4]) * heights[who]).sum(1)
        return map(torch.from_numpy, (x, who, f))

    (X, who, f), (X_new, who_new, f_new) = points(20), points(100)
    y = f + torch.from_numpy(rng.normal(0, 0.3, len(f)))
    fits = [on_one_basis(X, who, y, X_new, who_new, *each) for each in [(14, True), (14, False), (1, False)]]
    apart = [fit_and_predict(X[who == i], y[who == i], X_new[who_new == i], n_jobs=1)[0] for i in range(14)]
    fits.append((torch.from_numpy(np.concatenate(apart)), np.nan))
    return [(float((mean - f_new).square().mean().sqrt()), r_hat) for mean, r_hat in fits]


def groups(chosen):
    errors, r_hats = np.array(joblib.Parallel(-1)(map(joblib.delayed(subjects), range(10)))).T
    header("14 subjects", "RMSE", "seeds on which pooling is better", "largest R-hat")
    names = ["pooled", "independent weights", "one common curve", "a default regressor for each"]
    for name, error, r_hat in zip(names, errors, r_hats.max(1), strict=True):
        wins = "" if name == "pooled" else (errors[0] < error).sum()
        row(name, f"{error.mean():.3f}", wins, "" if np.isnan(r_hat) else f"{r_hat:.2f}")


def tables(chosen):
    X, y = table(chosen.data, "autompg")
    origin = np.array(["USA", "Europe", "Japan"])[np.unique(X[:, 6], return_inverse=True)[1]]
    text = pd.DataFrame(X[:, :6]).rename(columns=str).assign(origin=origin)
    gaps = text.mask(np.random.default_rng(0).random(text.shape) < 0.1)
    header("autompg", "NMSE", "NLPD", "coverage")
    for name, rows, basis in [
        ("origin as text", text, "axis"),
        ("exact GP on one-hot columns", pd.get_dummies(text).to_numpy(float), "exact"),
        ("origin as text, a tenth of all entries missing", gaps, "axis"),
    ]:
        row(name, *shown(*by_folds(rows, y, chosen.seeds[0], basis=basis)))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = {"co2": co2, "noise": noise, "kin40k": kin40k, "groups": groups, "tables": tables}
    chosen = options(__doc__, list(parts))
    for part in chosen.only:
        parts[part](chosen)
