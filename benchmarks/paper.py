"""The paper's experiments: error, NLPD and width deviation against m, beside the peers. It saves a picture."""

from pathlib import Path

import joblib
import numpy as np
from accuracy import fit
from common import customary_split, header, measures, options, row
from matplotlib.figure import Figure
from peers import ExactGP, GPyTorchSGPR, Network, PyroSGPR, good_start, in_gpflow, refined

from pyro_msgp import GaussianKernel

SIZES = {"kin40k": (10, 25, 50), "pumadyn32nm": (5, 10, 25)}
ITERATIONS = 200
TEST_ROWS = 3000
OURS = {
    "subset, vfe": {"basis": "tied", "centers": "subset", "objective": "vfe"},
    **{f"tied, {name}": {"basis": "tied", "objective": name} for name in ("vfe", "tight", "fitc", "evidence")},
    **{f"axis, {name}": {"objective": name} for name in ("vfe", "evidence")},
    "rotated, evidence": {"basis": "rotated", "objective": "evidence"},
}
PEERS = ["GPyTorch", "Pyro", "GPflow Multiscale", "network"]


def run(method, m, data, start, gpflow):
    """NMSE, NLPD and the width deviation."""
    X, y, X_test, y_test = data
    deviation = np.nan
    if method in OURS:
        kernel = GaussianKernel(start.lengthscale, start.variance)
        model, _ = fit(X, y, m, 0, "cpu", kernel=kernel, max_iter=ITERATIONS, **OURS[method])
        mean, std = model.predict(X_test, return_std=True)
        deviation = np.mean(((model.sigma_ - model.lengthscale_**2) / X.var(0)) ** 2)
    elif method == "network":
        turning = min(X.shape[1], 10)
        size = m * (1 + 2 * X.shape[1] + turning * (turning - 1) // 2)
        # Its steps are cheap, so it gets more of them.
        mean, std = Network(X, y, size).train(5 * ITERATIONS).predict(X_test)
    elif method == "GPflow Multiscale":
        found = in_gpflow(
            gpflow, "fit", X, y, start.centers(X, m), start, X_test, multiscale=True, max_iter=ITERATIONS
        )
        mean, std = found["mean"], found["std"]
    else:
        kind = GPyTorchSGPR if method == "GPyTorch" else PyroSGPR
        mean, std = kind(X, y, start.centers(X, m), start).train(ITERATIONS).predict(X_test)
    return *measures(mean, std, y_test, y)[:2], deviation


def against_m(chosen):
    figure = Figure(figsize=(13, 7), layout="constrained")
    methods = [*OURS, *(name for name in PEERS if chosen.gpflow or "GPflow" not in name)]
    for (name, sizes), axes in zip(SIZES.items(), figure.subplots(2, 3), strict=True):
        X, y, X_test, y_test = customary_split(chosen.data, name)
        data, start = (X, y, X_test[:TEST_ROWS], y_test[:TEST_ROWS]), good_start(X, y)
        exact = measures(*ExactGP(X, y, refined(start, X, y)).predict(data[2]), data[3], y)[:2]
        jobs = (joblib.delayed(run)(method, m, data, start, chosen.gpflow) for method in methods for m in sizes)
        found = np.reshape(joblib.Parallel(-1, max_nbytes=None)(jobs), (len(methods), len(sizes), 3))
        header(f"{name}: NMSE (NLPD)", *(f"m = {m}" for m in sizes))
        for k, (method, curves) in enumerate(zip(methods, found, strict=True)):
            row(method, *(f"{error:.4f} ({nlpd:.2f})" for error, nlpd, _ in curves))
            style = {
                "color": f"C{k % 10}",
                "marker": "o",
                "linestyle": "-" if method in OURS else ":",
                "label": method,
            }
            for ax, curve in zip(
                axes[: 3 if method.startswith(("axis", "rotated")) else 2], curves.T, strict=False
            ):
                ax.plot(sizes, curve, **style)
        row("exact GP, all rows", *[f"{exact[0]:.4f} ({exact[1]:.2f})"] * len(sizes))
        for ax, level in zip(axes, exact, strict=False):
            ax.axhline(level, color="black", linestyle="--", label="exact GP")
        for ax, label, scale in zip(
            axes, ("test NMSE", "test NLPD", "width deviation"), ("log", "linear", "log"), strict=True
        ):
            ax.set(title=name, xlabel="basis functions, m", ylabel=label, yscale=scale, xticks=sizes)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(Path(__file__).parents[1] / "docs" / "against_m.png", dpi=90)


def gain(d, seed):
    """Bumps of unequal widths in d dimensions: the test error with tied widths over that with free ones."""
    rng = np.random.default_rng(seed)
    X, centers = rng.uniform(-1, 1, (3000, d)), rng.uniform(-0.8, 0.8, (30, d))
    sigma = d * np.exp(rng.uniform(np.log(0.003), np.log(0.3), (30, 1)))
    f = np.exp(-0.5 * ((X[:, None] - centers) ** 2 / sigma).sum(-1)) @ rng.normal(size=30)
    y = f / f.std() + 0.05 * rng.normal(size=3000)
    fits = [
        fit(X[:1500], y[:1500], 10, seed, "cpu", basis=b, objective="evidence", max_iter=ITERATIONS)[0]
        for b in ("tied", "axis")
    ]
    tied, free = (np.mean((each.predict(X[1500:]) - y[1500:]) ** 2) for each in fits)
    return tied / free


def against_d(chosen, dimensions=(1, 2, 4, 8, 16)):
    ratios = joblib.Parallel(-1)(joblib.delayed(gain)(d, seed) for d in dimensions for seed in chosen.seeds)
    header("inputs", *dimensions)
    row(
        "tied error over free",
        *(f"{each:.2f}" for each in np.median(np.reshape(ratios, (len(dimensions), -1)), 1)),
    )


if __name__ == "__main__":
    parts = {"m": against_m, "d": against_d}
    chosen = options(__doc__, list(parts))
    for part in chosen.only:
        parts[part](chosen)
