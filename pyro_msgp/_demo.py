"""The demo: a function with many scales, three bumps of known widths, and what free widths gain on terrain."""

import textwrap
import time
import warnings
from typing import Any

import numpy as np
from matplotlib import cbook
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from sklearn.exceptions import ConvergenceWarning

from . import MultiscaleRegressor, plots
from ._runtime.arviz_data import import_arviz

CENTERS = np.array([-2.5, 0.3, 2.6])
SIGMA = np.array([0.36, 0.04, 0.16])
HEIGHTS = np.array([1.0, 1.2, 0.8])


def scales(quick: bool) -> Figure:
    def doppler(X: np.ndarray) -> np.ndarray:
        return (np.sqrt(X * (1 - X)) * np.sin(2.1 * np.pi / (X + 0.15)))[:, 0]

    rng, grid = np.random.default_rng(0), np.linspace(0, 1, 1000)[:, None]
    X = rng.uniform(size=(500, 1))
    y = doppler(X) + 0.05 * rng.standard_normal(len(X))
    print("1. A Doppler signal: 500 points, and as many basis functions as they call for")

    count, began = 10 if quick else 120, time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        regressor = MultiscaleRegressor(
            inference="jump", num_chains=2, num_warmup=count, num_samples=count, random_state=0
        ).fit(X, y)
    seconds, error = time.perf_counter() - began, np.std(regressor.predict(grid) - doppler(grid))
    print(f"   RMSE {error:.3f} against the truth, from two short chains in {seconds:.0f} s\n")

    figure = Figure(figsize=(12, 6), layout="constrained")
    axes = figure.subplot_mosaic([["fit", "scale"], ["fit", "count"]], width_ratios=[3, 2])
    plots.plot_fit(regressor, X, y, ax=axes["fit"]).set_title("The fit, over the basis functions of its draws")
    plots.plot_local_lengthscale(regressor, X, ax=axes["scale"]).set_title("How wide, where")
    plots.plot_n_basis(regressor, ax=axes["count"]).set_title("How many")
    return figure


def bumps(quick: bool) -> Figure:
    rng = np.random.default_rng(0)
    X = rng.uniform(-5, 5, (300, 1))
    y = np.exp(-((X - CENTERS) ** 2) / (2 * SIGMA)) @ HEIGHTS + 0.1 * rng.standard_normal(len(X))
    print("2. Three bumps in noise: 3 basis functions, 300 points")

    began = time.perf_counter()
    fitted = MultiscaleRegressor(3, random_state=0).fit(X, y)
    options = (
        {"num_warmup": 20, "num_samples": 20, "n_jobs": 1} if quick else {"num_warmup": 250, "num_samples": 500}
    )
    # The diagnosis is printed below in any case.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        sampled = MultiscaleRegressor(3, inference="nuts", random_state=0).set_params(**options).fit(X, y)
    print(f"   MAP and NUTS took {time.perf_counter() - began:.0f} s")
    data = sampled.to_arviz()

    table = import_arviz().summary(data, var_names=["sigma"], round_to=3)
    table = table.drop(columns=[name for name in table.columns if name.startswith("mcse")])
    table.insert(0, "true", SIGMA)
    table.insert(1, "MAP", fitted.sigma_[:, 0].round(3))
    print("\n   The widths (variances): the truth, the MAP fit, and ArviZ's summary of the NUTS draws\n")
    print(textwrap.indent(f"{table.to_string()}\n\n{sampled.diagnose()}", "   "))

    figure = Figure(figsize=(14, 4.8), layout="constrained")
    axes = figure.subplots(1, 3, width_ratios=[3, 3, 2])
    for ax, regressor, title in zip(axes, [fitted, sampled], ["MAP", "NUTS"], strict=False):
        plots.plot_fit(regressor, X, y, ax=ax).set_title(title)
    ax = axes[2]
    draws = data["posterior"]["sigma"].values.reshape(-1, len(SIGMA))
    for i, truth in enumerate(SIGMA):
        ax.hist(draws[:, i], bins=30, color=f"C{i}", alpha=0.7, label=f"basis function {i}")
        ax.axvline(truth, color="black", linestyle="--", linewidth=1, label="true" if i == 2 else None)
    ax.set(xscale="log", xlabel="σᵢ", ylabel="draws", title="Posterior of the widths")
    ax.set_xticks(SIGMA, map(str, SIGMA))
    ax.set_xticks([], minor=True)
    ax.margins(y=0.3)
    ax.legend(loc="upper center", ncols=2, fontsize="small", framealpha=1)
    return figure


def terrain(quick: bool) -> Figure:
    with np.load(str(cbook.get_sample_data("topobathy.npz", asfileobj=False))) as sample:
        longitude, latitude, height = sample["longitude"] - 360, sample["latitude"], sample["topo"]
    X = np.stack(np.meshgrid(longitude, latitude), -1).reshape(-1, 2)
    y = height.ravel()
    train, test = np.split(np.random.default_rng(0).permutation(len(y)), [1000 if quick else len(y) // 2])
    n_basis = 10 if quick else 60
    print(f"\n3. Terrain around Vancouver Island: {n_basis} basis functions, {len(train):,} training heights")

    figure = Figure(figsize=(14, 4.4), layout="constrained")
    axes = figure.subplots(1, 3, sharex=True, sharey=True)
    colors: dict[str, Any] = {"cmap": "BrBG_r", "norm": TwoSlopeNorm(0, y.min(), y.max())}
    image = axes[0].pcolormesh(longitude, latitude, height, **colors)
    axes[0].set_title("Measured")
    for ax, title, basis in zip(axes[1:], ["Tied widths", "Multiscale"], ["tied", "axis"], strict=True):
        began = time.perf_counter()
        regressor = MultiscaleRegressor(n_basis, basis=basis, objective="evidence", random_state=0).fit(
            X[train], y[train]
        )
        seconds = time.perf_counter() - began
        squared_error = np.mean((regressor.predict(X[test]) - y[test]) ** 2)
        nmse = squared_error / np.mean((y[train].mean() - y[test]) ** 2)
        print(f"   {title:<12} test RMSE {squared_error**0.5:.0f} m, NMSE {nmse:.3f}, fitted in {seconds:.0f} s")
        plots.plot_surface(regressor, X, ax=ax, colorbar=False, **colors)
        ax.set(title=f"{title}: test RMSE {squared_error**0.5:.0f} m", ylabel="")
    for ax in axes:
        ax.set_xlabel("longitude (°E)")
        ax.locator_params(nbins=5)
    axes[0].set_ylabel("latitude (°N)")
    figure.colorbar(image, ax=axes, label="height (m)")
    return figure
