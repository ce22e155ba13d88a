"""The time to train and to predict beside the peers, and how time and memory grow with the rows."""

import multiprocessing
import subprocess
import sys
import timeit
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pyro
import torch
from common import customary_split, fit_and_predict, header, megabytes, nmse, options, row, timed, with_checkout
from peers import ExactGP, GPyTorchSGPR, PyroSGPR, good_start, in_gpflow, refined
from sklearn.exceptions import ConvergenceWarning

from pyro_msgp import MultiscaleModel, MultiscaleRegressor, log_density


def in_turns(functions, rounds, number=1):
    """The median seconds of each. Taking turns shares out the changes in a busy machine's speed."""
    times = [
        [timeit.timeit(function, number=number) for function in functions.values()] for _ in range(rounds + 1)
    ]
    return dict(zip(functions, np.median(times[1:], 0) / number, strict=True))


def our_step(X, y, m, objective="vfe"):
    model = MultiscaleModel(X[:50_000], m, y=y[:50_000], objective=objective, priors={"centers": "exchangeable"})
    density = log_density(model, X, y)

    def step():
        with pyro.validation_enabled(False):
            return density.value_and_gradient(density.start)[0]

    return step


def step_cost(chosen):
    X, y = customary_split(chosen.data, "kin40k")[:2]
    start, on_device = good_start(X, y), [torch.tensor(a, device=chosen.device) for a in (X, y)]
    header("m", "objective and gradient", "ms", "over ours")
    for m in (100, 400):
        values = torch.rand(m, len(X), dtype=torch.float64, device=chosen.device)
        square, product, centers = values[:, :m].clone(), torch.empty_like(values), start.centers(X, m)
        functions = {
            "ours, free widths": our_step(*on_device, m),
            "the two bare products": lambda v=values, s=square, p=product: (
                v @ v.mT + torch.mm(s, v, out=p)[0, 0]
            )[0, 0].item(),
            "GPyTorch, tied": GPyTorchSGPR(X, y, centers, start).step,
            "Pyro, tied": PyroSGPR(X, y, centers, start).step,
        }
        seconds = in_turns(functions, 11 if m == 100 else 5)
        for name, multiscale in [("GPflow, tied", False), ("GPflow, `Multiscale`", True)] * bool(chosen.gpflow):
            seconds[name] = in_gpflow(chosen.gpflow, "step", X, y, centers, start, multiscale=multiscale)[
                "seconds"
            ]
        for name, each in seconds.items():
            row(m, name, f"{1e3 * each:.1f}", f"{each / seconds['ours, free widths']:.2f}×")


def race(chosen, goal=0.04):
    """Each entry has the cheapest of its settings that reaches the goal, and is charged for that run alone."""
    X, y, X_test, y_test = customary_split(chosen.data, "kin40k")
    header("method", "NMSE", "seconds", "over ours")

    def first_to_reach(attempts):
        for attempt in attempts:
            name, mean, seconds = attempt()
            if (error := nmse(mean, y_test, y)) <= goal:
                break
        return name, error, seconds

    def ours(max_iter):
        settings = {"objective": "evidence", "max_iter": max_iter, "device": chosen.device, "verbose": False}
        model, seconds = timed(MultiscaleRegressor(20, basis="rotated", random_state=0, **settings).fit, X, y)
        return f"ours, 20 rotated, `max_iter={max_iter}`", model.predict(X_test), seconds

    ours(1)  # As for the peers, the imports are not counted.
    start, set_up = timed(good_start, X, y)

    def exact():
        model, seconds = timed(ExactGP, X, y, start)
        return "exact GP, all rows", model.mean(X_test), set_up + seconds

    def untrained(m):
        model = GPyTorchSGPR(X, y, X[:m], start)
        seconds = timed(model.mean, X_test[:1])[1]
        return f"GPyTorch, {m:,} rows as inducing points, untrained", model.mean(X_test), set_up + seconds

    def trained(limit=120):
        found = in_gpflow(chosen.gpflow, "fit", X, y, start.centers(X, 500), start, X_test, seconds=limit)
        return f"GPflow, 500 inducing points, trained for {limit} s", found["mean"], set_up + found["seconds"]

    entries = [[lambda k=k: ours(k) for k in (12, 14, 16, 19, 24, 30, 50)], [exact]]
    entries += [[lambda m=m: untrained(m) for m in (2000, 2500, 3000, 4000)]] + [[trained]] * bool(chosen.gpflow)
    first = None
    for name, error, seconds in map(first_to_reach, entries):
        first = first or seconds
        row(name, f"{error:.4f}", f"{seconds:.1f}", f"{seconds / first:.1f}×")


def prediction(chosen):
    X, y, X_test, y_test = customary_split(chosen.data, "kin40k")
    settings, start = {"objective": "evidence", "random_state": 0, "verbose": False}, good_start(X, y)
    axis = MultiscaleRegressor(100, max_iter=20, **settings).fit(X, y)
    rotated = MultiscaleRegressor(50, basis="rotated", max_iter=60, **settings).fit(X, y)
    predictor, peer, exact = (
        axis.to_predictor(),
        GPyTorchSGPR(X, y, start.centers(X, 100), start),
        ExactGP(X, y, refined(start, X, y)),
    )
    centers, curvature, weights, one = axis.centers_, -0.5 / axis.sigma_, np.ones(100), X_test[:1]
    cases = {
        "1 point, 100 basis functions": in_turns(
            {
                "predictor": lambda: predictor.predict(one),
                "estimator": lambda: axis.predict(one),
                "bare NumPy": lambda: np.exp(((one - centers) ** 2 * curvature).sum(1)) @ weights + 1.0,
                "GPyTorch": lambda: peer.mean(one),
            },
            7,
            30,
        ),
        "30,000 points, 100 basis functions": in_turns(
            {
                "estimator": lambda: axis.predict(X_test),
                "predictor": lambda: predictor.predict(X_test),
                "GPyTorch": lambda: peer.mean(X_test),
            },
            7,
        ),
    }
    errors = [f"NMSE {nmse(mean(X_test), y_test, y):.4f}" for mean in (rotated.predict, exact.mean)]
    functions = {
        f"estimator, 50 rotated, {errors[0]}": lambda: rotated.predict(X_test),
        f"exact GP, {errors[1]}": lambda: exact.mean(X_test),
    }
    header("mean of", "by", "ms", "over the first")
    for case, seconds in (cases | {"30,000 points": in_turns(functions, 2)}).items():
        for name, each in seconds.items():
            row(case, name, f"{1e3 * each:.3g}", f"{each / next(iter(seconds.values())):.3g}×")


def imports(chosen):
    def run(statement):
        return lambda: subprocess.run([sys.executable, "-W", "error", "-c", statement], check=True)

    statements = ["import pyro, sklearn.base", "import pyro_msgp"]
    statements += [f"from pyro_msgp import {name}" for name in ("load_predictor", "MultiscaleRegressor")]
    seconds = in_turns({statement: run(statement) for statement in statements}, 3)
    header("a new process", "seconds", "over the first")
    for statement, each in seconds.items():
        row(f"`{statement}`", f"{each:.2f}", f"{each / seconds[statements[0]]:.2f}×")


def synthetic(n):
    rng = np.random.default_rng(0)
    X, y = rng.random((n, 4)), rng.normal(0, 0.1, n)
    for start in range(0, n, 10**5):
        x = X[start : start + 10**5].T
        y[start : start + 10**5] += np.sin(6 * x[0] * x[1]) + np.cos(4 * x[2]) * x[3]
    return X, y


def measure_rows(n, objective):
    """In a new process, so that the peak is this work's own."""
    X, y = synthetic(n)
    before = megabytes("VmRSS")
    if objective == "auto":
        model, seconds = timed(MultiscaleRegressor(100, random_state=0, verbose=False).fit, X, y)
        return f"a whole fit, to noise {model.noise_std_:.4f} (true 0.1)", seconds, megabytes("VmHWM") - before
    step = our_step(torch.from_numpy(X), torch.from_numpy(y), 100, objective)
    seconds = np.median([timed(step)[1] for _ in range(max(1, min(9, 3 * 10**6 // n)))])
    return f"`{objective}` and gradient", seconds, megabytes("VmHWM") - before


def measure_map(n):
    """A default fit to a rough field of two inputs, and 10,000 predictions with error bars."""
    rng = np.random.default_rng(0)
    X, frequencies = rng.random((n + 10**4, 2)), rng.standard_t(2, (2, 100)) * 15
    f = sum(np.cos(X @ each + rng.uniform(0, 7)) for each in frequencies.T) / np.sqrt(50)
    y, before = f + rng.normal(0, 0.1, len(f)), megabytes("VmRSS")
    model, seconds = timed(MultiscaleRegressor(random_state=0, verbose=False).fit, X[:n], y[:n])
    (mean, std), later = timed(model.predict, X[n:], return_std=True)
    return (
        seconds,
        later,
        timed(model.predict, X[n:] + 1e-3, return_std=True)[1],
        megabytes("VmHWM") - before,
        np.std(y[n:] - mean),
        np.mean(abs(y[n:] - mean) < 1.96 * std),
    )


def default(chosen):
    header(
        "rows",
        "seconds to fit",
        "to predict 10,000",
        "again",
        "peak MB beyond the data",
        "RMSE (noise 0.1)",
        "coverage",
    )
    for n in (10**5, 10**6):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, later, again, peak, error, coverage = pool.submit(measure_map, n).result()
        row(
            f"{n:,}",
            f"{seconds:.0f}",
            f"{later:.1f}",
            f"{again:.1f}",
            f"{peak:.0f}",
            f"{error:.4f}",
            f"{coverage:.1%}",
        )
    if chosen.earlier:
        header("6,000 rows", "seconds", "the checkout's", "NMSE", "the checkout's")
        for folder, name in [(chosen.data / "real", "protein"), (chosen.data, "kin40k")]:
            X, y, X_test, y_test = customary_split(folder, name)
            rows = X[:6000], y[:6000], X_test[:2000]
            runs = fit_and_predict(*rows), with_checkout(chosen.earlier, fit_and_predict, *rows)
            row(
                name,
                *(f"{run[2]:.0f}" for run in runs),
                *(f"{nmse(run[0], y_test[:2000], y):.3g}" for run in runs),
            )


def many_rows(chosen):
    header("rows", "work", "seconds", "µs a row", "peak MB beyond the data")
    for n, objective in [(10**5, "vfe"), (10**6, "vfe"), (10**7, "vfe"), (10**6, "tight"), (10**6, "auto")]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            work, seconds, peak = pool.submit(measure_rows, n, objective).result()
        row(f"{n:,}", work, f"{seconds:.3g}", f"{1e6 * seconds / n:.3g}", f"{peak:.0f}")


if __name__ == "__main__":
    parts = {
        "step": step_cost,
        "race": race,
        "prediction": prediction,
        "import": imports,
        "rows": many_rows,
        "default": default,
    }
    chosen = options(__doc__, list(parts))
    # Some fits here are cut short on purpose.
    warnings.simplefilter("ignore", ConvergenceWarning)
    for part in chosen.only:
        parts[part](chosen)
