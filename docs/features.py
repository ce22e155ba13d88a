"""Draws features.png, the README's picture, from two seconds of matplotlib's sample of an EEG."""

from pathlib import Path

import numpy as np
from matplotlib import cbook
from matplotlib.figure import Figure

from pyro_msgp import MultiscaleRegressor

signal = np.fromfile(cbook.get_sample_data("eeg.dat", asfileobj=False)).reshape(800, 4)[620:780, 0]
ms = 12.5 * np.arange(len(signal))
model = MultiscaleRegressor(inference="jump", random_state=0).fit(ms[:, None], signal)
print(model.diagnose())

fine = np.linspace(0, ms[-1], 1500)
parts, posterior = model.predict_components(fine[:, None]), model.to_arviz()["posterior"]
figure = Figure(figsize=(11, 3.3), layout="constrained")
left, right = figure.subplots(1, 2, width_ratios=[2.3, 1])
left.plot(fine, model.predict(fine[:, None]), color="0.15", linewidth=1.2, label="basis functions + background")
left.plot(fine, parts["intercept"] + parts["background"], color="C2", linewidth=2, alpha=0.7, label="background")
left.plot(ms, signal, ".", color="0.45", markersize=4, label="data")
left.set(xlabel="time, ms", ylabel="EEG", title="The sampler finds what stands out from a GP")
for k, feature in enumerate(model.basis_table().itertuples()):
    left.axvspan(feature.center - feature.width, feature.center + feature.width, color=f"C{k}", alpha=0.3, lw=0)
    widths = np.sqrt(posterior["sigma"].values[:, :, k].ravel())
    right.hist(
        widths, np.arange(0, 70), density=True, color=f"C{k}", alpha=0.7, label=f"at {feature.center:.0f} ms"
    )
right.set(xlabel="√σᵢ, ms", yticks=[], title="The posterior of their widths")
left.legend(loc="upper left", frameon=False)
right.legend(frameon=False)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=100)
