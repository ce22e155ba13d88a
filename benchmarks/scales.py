"""Functions with several scales: the jump sampler and the default fit, beside an exact GP, wavelets and BART."""

import warnings

import joblib
import numpy as np
import pywt
from common import header, options, row, timed
from functions import ONE_SCALE, REAL, SEVERAL_SCALES, problem
from scipy import linalg, optimize, spatial
from stochtree import BARTModel

from pyro_msgp import MultiscaleRegressor


def exact_gp(X, y, X_test):
    """The Gaussian kernel and a constant, by the evidence, from the best of five lengthscales."""

    def kernel(rows, logs):
        unit = np.ptp(X, axis=0) * np.exp(logs[1:])
        return np.exp(-0.5 * spatial.distance.cdist(rows / unit, X / unit, "sqeuclidean").clip(max=200)) + 1

    def solved(logs):
        factor = linalg.cho_factor(kernel(X, logs) + (np.exp(logs[0]) + 1e-9) * np.eye(len(y)))
        return linalg.cho_solve(factor, y - y.mean()), np.log(factor[0].diagonal()).sum()

    def loss(logs):
        alpha, half_log_det = solved(logs)
        return 0.5 * len(y) * np.log((y - y.mean()) @ alpha) + half_log_det

    start = min((np.r_[-4, [log] * X.shape[1]] for log in (-5.5, -4.5, -3.5, -2.5, -1.5)), key=loss)
    settings = {"xatol": 0.05, "fatol": 0.2, "initial_simplex": [start, *(start + 0.5 * np.eye(len(start)))]}
    logs = optimize.minimize(loss, start, method="Nelder-Mead", options=settings).x
    return y.mean() + kernel(X_test, logs) @ solved(logs)[0]


def wavelets(X, y, X_test, wavelet):
    """Hard shrinkage of the rows in order, at the universal threshold, averaged over all shifts."""
    order = X[:, 0].argsort()
    padded = np.pad(y[order], (len(y), len(y) + -3 * len(y) % 64), "symmetric")
    smooth, *details = pywt.swt(padded, wavelet, 6, trim_approx=True)
    threshold = np.median(np.abs(details[-1])) / 0.6745 * np.sqrt(2 * np.log(len(y)))
    kept = pywt.iswt([smooth, *(pywt.threshold(each, threshold, "hard") for each in details)], wavelet)
    return np.interp(X_test[:, 0], X[order, 0], kept[len(y) : 2 * len(y)])


def bart(X, y, X_test, seed):
    model = BARTModel()
    settings = {"random_seed": seed, "num_threads": 1, "cutpoint_grid_size": len(y)}
    model.sample(X, y, X_test=X_test, num_gfr=10, num_mcmc=300, general_params=settings)
    return model.y_hat_test.mean(1)


def one_run(folder, name, seed):
    """The errors of jump, the default, wavelets, BART and the exact GP; two coverages; two sizes; and of
    the sampler its seconds, its worst R-hat and whether it passes its diagnosis."""
    X, y, X_test, truth = problem(folder, name, seed)

    def error(mean):
        return np.sqrt(np.mean((mean - truth) ** 2))

    with warnings.catch_warnings(action="ignore"):
        settings = {"random_state": seed, "n_jobs": 1, "verbose": False}
        sampled, seconds = timed(MultiscaleRegressor(inference="jump", **settings).fit, X, y)
        fits, diagnosis = [sampled, MultiscaleRegressor(**settings).fit(X, y)], sampled.diagnose()
        trees = error(bart(X, y, X_test, seed))
    found = [fit.predict(X_test, True, include_noise=name in REAL) for fit in fits]
    # The wavelet is chosen with knowledge of the truth, which flatters it.
    shrunk = (
        min(error(wavelets(X, y, X_test, each)) for each in ("haar", "db2", "sym8")) if X.shape[1] == 1 else np.nan
    )
    errors = [*(error(mean) for mean, _ in found), shrunk, trees, error(exact_gp(X, y, X_test))]
    coverage = [np.mean(np.abs(mean - truth) < 1.96 * std) for mean, std in found]
    r_hat = max(diagnosis.predictions.r_hat, diagnosis.widths.r_hat)
    return [*errors, *coverage, *(fit.n_basis_ for fit in fits), seconds, r_hat, diagnosis.ok]


def accuracy(chosen):
    columns = ["jump", "default", "wavelets", "BART", "exact GP's RMSE", "coverage, jump", "default"]
    header("function", *columns, "m, jump", "default", "jump's seconds", "R-hat", "passes")
    means = {}
    for name in [*SEVERAL_SCALES, *ONE_SCALE, *REAL]:
        seeds = chosen.seeds[:1] if name == "terrain" else chosen.seeds
        runs = np.array(joblib.Parallel(-1)(joblib.delayed(one_run)(chosen.data, name, seed) for seed in seeds))
        mean, median = runs.mean(0), np.median(runs, 0)
        means[name] = np.r_[mean[:4] / mean[4], mean[5:7]]
        ratios = ["" if np.isnan(ratio) else f"{ratio:.2f}" for ratio in means[name][:4]]
        row(
            name,
            *ratios,
            f"{mean[4]:.3g}",
            *(f"{share:.0%}" for share in mean[5:7]),
            *(f"{m:.0f}" for m in median[7:10]),
            f"{median[10]:.2f}",
            f"{runs[:, 11].sum():.0f} of {len(runs)}",
        )
        if name == SEVERAL_SCALES[-1]:
            mean = np.nanmean(list(means.values()), 0)
            row(
                "**mean of those**",
                *(f"{ratio:.2f}" for ratio in mean[:4]),
                "",
                *(f"{share:.0%}" for share in mean[4:]),
                *[""] * 5,
            )


def default(chosen):
    """Its columns of that table alone, in a tenth of the time."""
    header("function", "default", "coverage", "m", "chosen")
    for name in [*SEVERAL_SCALES, *ONE_SCALE, *REAL]:
        runs = []
        for seed in chosen.seeds[:1] if name == "terrain" else chosen.seeds:
            X, y, X_test, truth = problem(chosen.data, name, seed)
            fit = MultiscaleRegressor(random_state=seed, n_jobs=1, verbose=False).fit(X, y)
            mean, std = fit.predict(X_test, True, include_noise=name in REAL)
            errors = (np.sqrt(np.mean((each - truth) ** 2)) for each in (mean, exact_gp(X, y, X_test)))
            runs.append([*errors, np.mean(np.abs(mean - truth) < 1.96 * std), fit.n_basis_])
        (own, exact, coverage, m), winner = (
            np.mean(runs, 0),
            next(each for each in fit.candidates_ if each["chosen"]),
        )
        row(name, f"{own / exact:.2f}", f"{coverage:.0%}", f"{m:.0f}", winner["name"])


if __name__ == "__main__":
    chosen = options(__doc__, ["accuracy", "default"])
    for part in chosen.only:
        globals()[part](chosen)
