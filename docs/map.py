"""Draws map.png, the README's picture, from 1,500 heights of matplotlib's sample of the Jacksboro fault."""

from pathlib import Path

import numpy as np
from matplotlib import cbook
from matplotlib.figure import Figure

from pyro_msgp import MultiscaleRegressor, RadialMaternKernel

heights = cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"][::-2, ::2]
X, y = np.indices(heights.shape).reshape(2, -1).T, heights.ravel()
seen = np.random.default_rng(0).permutation(len(y))[:1500]
# Left to itself, the fit finds that the background alone does as well on this terrain.
model = MultiscaleRegressor(6, background=RadialMaternKernel(5.0, y.var()), random_state=0).fit(X[seen], y[seen])

parts = model.predict_components(X)
panels = {
    "Predicted height": (model.predict(X), "terrain", 200, 1050),
    "= a level and 6 basis functions": (parts["intercept"] + parts["gaussian"], "terrain", 200, 1050),
    "+ a Gaussian-process background": (parts["background"], "RdBu_r", -350, 350),
}
figure = Figure(figsize=(12, 3.1), layout="constrained")
for ax, (title, (values, colors, low, high)) in zip(figure.subplots(1, 3), panels.items(), strict=True):
    image = ax.imshow(values.reshape(heights.shape), colors, vmin=low, vmax=high, origin="lower")
    ax.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, label="m")
figure.savefig(Path(__file__).with_suffix(".png"), dpi=90)
