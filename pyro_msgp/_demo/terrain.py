"""Real terrain: tied against free widths, with as many basis functions."""

import time
from typing import Any

import numpy as np
from matplotlib import cbook
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure

from .. import MultiscaleRegressor, plots


def run(quick: bool) -> Figure:
    with np.load(str(cbook.get_sample_data("topobathy.npz", asfileobj=False))) as sample:
        longitude, latitude, height = sample["longitude"] - 360, sample["latitude"], sample["topo"]
    X = np.stack(np.meshgrid(longitude, latitude), -1).reshape(-1, 2)
    y = height.ravel()
    train, test = np.split(np.random.default_rng(0).permutation(len(y)), [1000 if quick else len(y) // 2])
    n_basis = 10 if quick else 60
    print(f"\n2. Terrain around Vancouver Island: {n_basis} basis functions, {len(train):,} training heights")

    figure = Figure(figsize=(14, 4.4), layout="constrained")
    axes = figure.subplots(1, 3, sharex=True, sharey=True)
    colors: dict[str, Any] = {"cmap": "BrBG_r", "norm": TwoSlopeNorm(0, y.min(), y.max())}
    image = axes[0].pcolormesh(longitude, latitude, height, **colors)
    axes[0].set_title("Measured")
    for ax, title, basis in zip(axes[1:], ["Tied widths", "Multiscale"], ["tied", "axis"], strict=True):
        began = time.perf_counter()
        regressor = MultiscaleRegressor(n_basis, basis=basis, random_state=0).fit(X[train], y[train])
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
