"""Data, measures and output for the benchmarks."""

import argparse
import os
import pickle
import platform
import re
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pyro
import torch
from scipy.stats import norm


def options(description, parts, **further):
    """``further`` options each have a type and a help text."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets; see docs/benchmarks.md")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="the parts to run")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--gpflow", help="a Python that has GPflow; without one, its rows are left out")
    parser.add_argument("--earlier", type=Path, help="a checkout of another commit, to compare with")
    for name, (kind, text) in further.items():
        parser.add_argument(f"--{name}", type=kind, help=text)
    chosen = parser.parse_args()
    if not chosen.data.is_dir():
        parser.error(f"{chosen.data} is not a folder")
    card = f", {torch.cuda.get_device_name(chosen.device)}" if chosen.device.startswith("cuda") else ""
    print(
        f"{os.cpu_count()} cores, {torch.get_num_threads()} thread(s) ({platform.machine()}){card}, "
        f"torch {torch.__version__}, Pyro {pyro.__version__}"
    )
    return chosen


def customary_split(folder, name):
    with np.load(folder / f"{name}.npz") as data:
        X, y, X_test, y_test = (data[key].astype(float) for key in ("x_train", "y_train", "x_test", "y_test"))
    return X, y.ravel(), X_test, y_test.ravel()


def table(folder, name):
    values = np.loadtxt(folder / f"{name}.csv", delimiter=",", skiprows=1)
    return values[:, :-1], values[:, -1]


def nmse(predicted, y_test, y_train):
    return np.mean((predicted - y_test) ** 2) / np.mean((y_train.mean() - y_test) ** 2)


def measures(mean, std, y_test, y_train):
    """NMSE, NLPD and coverage."""
    nlpd = -norm.logpdf(y_test, mean, std).mean() - np.log(y_train.std())
    return nmse(mean, y_test, y_train), nlpd, np.mean(np.abs(y_test - mean) < norm.ppf(0.975) * std)


def doppler(seed):
    """Donoho and Johnstone's function at 2,000 random points with noise, and on a grid without."""
    rng = np.random.default_rng(seed)
    x = np.concatenate([rng.uniform(size=2000), np.linspace(0, 1, 5000)])
    f = np.sqrt(x * (1 - x)) * np.sin(2.1 * np.pi / (x + 0.05))
    return x[:2000, None], f[:2000] + 0.1 * rng.standard_normal(2000), x[2000:, None], f[2000:]


def timed(function, *args, **kwargs):
    began = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - began


def megabytes(key):
    """Linux only. ``getrusage`` would start from the parent's size."""
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def fit_and_predict(X, y, X_test, **settings):
    """The mean, the standard deviation, the seconds of the fit, and the size of its basis."""
    from pyro_msgp import MultiscaleRegressor

    warnings.simplefilter("ignore")
    MultiscaleRegressor(2, max_iter=1, verbose=False).fit(X[:20], y[:20])  # This loads what is imported late.
    model, seconds = timed(MultiscaleRegressor(**{"random_state": 0, "verbose": False} | settings).fit, X, y)
    return *model.predict(X_test, return_std=True), seconds, model.n_basis_


def with_checkout(checkout, function, *args, **kwargs):
    """Call it in a new process, whose pyro_msgp is that of the checkout."""
    script = (
        f"import pickle, sys; sys.path[:0] = {[str(checkout), str(Path(__file__).parent)]}; "
        "function, args, kwargs = pickle.load(sys.stdin.buffer); "
        "pickle.dump(function(*args, **kwargs), sys.stdout.buffer)"
    )
    given = pickle.dumps((function, args, kwargs))
    return pickle.loads(subprocess.check_output([sys.executable, "-c", script], input=given))


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
