"""The peaks of measured and of simulated spectra, beside lmfit."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import header, options, row, table, timed, with_checkout
from lmfit.models import ExponentialGaussianModel, LinearModel
from scipy.stats import exponnorm

import pyro_msgp

# NIST's certified centers, their deviations, and the heights and widths b that give the areas.
CERTIFIED = {
    "gauss1": [(67.48, 0.105, 100.49, 23.13), (179.00, 0.124, 72.00, 18.39)],
    "gauss2": [(107.03, 0.150, 101.88, 23.58), (153.27, 0.195, 72.05, 19.53)],
    "gauss3": [(111.64, 0.353, 100.70, 23.30), (147.76, 0.405, 73.71, 19.67)],
}


def ours(x, y, **settings):
    """The fit and its seconds."""
    warnings.simplefilter("ignore")
    return timed(pyro_msgp.MultiscalePeaks(random_state=0, verbose=False, **settings).fit, x, y)


def rows_and_seconds(x, y):
    fit, seconds = ours(x, y)
    return len(fit.peaks_), seconds


def by_lmfit(x, y, width, weights=None):
    """The area of one tailing peak on a straight baseline, from a start at the maximum, and the seconds."""
    model = ExponentialGaussianModel() + LinearModel()
    area, middle = np.trapezoid(y - np.median(y), x), x[y.argmax()]
    start = model.make_params(
        amplitude=area, center=0.0, sigma=width / 3, gamma=3 / width, slope=0.0, intercept=np.median(y)
    )
    fit, seconds = timed(model.fit, y, start, x=x - middle, weights=weights)
    return fit.params["amplitude"].value, seconds


def off_the_line(areas, concentrations):
    line = np.polyval(np.polyfit(concentrations, areas, 1), concentrations)
    return np.asarray(areas) / line - 1


def lactose(chosen):
    runs = pd.read_csv(chosen.data / "spectra" / "lactose.csv", index_col=0).astype(float)
    x, concentrations = runs.index.to_numpy(), [float(name.split()[0]) for name in runs]
    fits = [ours(x, runs[name]) for name in runs]
    peer, peer_seconds = np.transpose([by_lmfit(x, runs[name].to_numpy(), 0.45) for name in runs])
    areas = [fit.peaks_["area"].max() for fit, _ in fits]
    lines = off_the_line(areas, concentrations), off_the_line(peer, concentrations)
    header("run", "peaks", "area", "against lmfit's", "off a straight line", "lmfit's", "seconds", "lmfit's")
    for k, (name, (fit, seconds)) in enumerate(zip(runs, fits, strict=True)):
        shares = (f"{each:+.1%}" for each in (areas[k] / peer[k] - 1, lines[0][k], lines[1][k]))
        row(name, len(fit.peaks_), f"{areas[k]:.0f}", *shares, f"{seconds:.1f}", f"{peer_seconds[k]:.2f}")
    if chosen.earlier:
        import peaks

        header("checkout", "peaks", "seconds")
        for name, checkout in {"this": Path(__file__).parents[1], "earlier": chosen.earlier}.items():
            count, seconds = with_checkout(checkout, peaks.rows_and_seconds, x, runs["1 mM"].to_numpy())
            row(name, count, f"{seconds:.1f}")


def potassium(chosen):
    x, counts = pd.read_csv(chosen.data / "spectra" / "gamma.csv").to_numpy().T
    window = slice((middle := np.abs(x - 1461).argmin()) - 100, middle + 100)
    x, counts = x[window], counts[window]
    # The line's tail is on its low side, and lmfit's is on the high one.
    peer, _ = by_lmfit(-x[::-1], counts[::-1], 2.0, (counts[::-1] + 1) ** -0.5)
    header("likelihood", "peaks", "center", "area", "against lmfit's", "seconds")
    for likelihood in ("poisson", "gaussian"):
        fit, seconds = ours(x, counts, likelihood=likelihood)
        main = fit.peaks_.loc[fit.peaks_["area"].idxmax()]
        figures = f"{main['center']:.2f}", f"{main['area']:.0f}", f"{main['area'] / peer - 1:+.1%}"
        row(likelihood, len(fit.peaks_), *figures, f"{seconds:.1f}")


FLAWS = "none", "uneven axis", "spikes", "saturation"


def simulated_spectrum(seed, flaw):
    """300 channels with one to five tailing peaks. Returns the counts, and each peak's mode, width and area."""
    rng, x, fine = np.random.default_rng(seed), np.arange(300.0), np.arange(0, 300, 0.01)
    if flaw == "uneven axis":
        x = np.geomspace(10, 310, 300) - 10
    count, tail, std = rng.integers(1, 6), rng.uniform(0.3, 2), rng.uniform(1.5, 3.5)
    level = np.exp(rng.uniform(np.log(0.3), np.log(100)))
    rate, truth = level * np.exp(-x / rng.uniform(200, 1000)), []
    for start in rng.uniform(20, 260, count):
        # An instrument's lines are about as many channels wide everywhere.
        start = np.interp(start, np.arange(300), x)
        shape = exponnorm(tail, start, std * rng.uniform(0.8, 1.25) * np.interp(start, x, np.gradient(x)))
        area = np.sqrt(1 + level) * np.exp(rng.uniform(np.log(20), np.log(2000)))
        curve, rate = shape.pdf(fine), rate + area * shape.pdf(x)
        truth.append((fine[curve.argmax()], np.ptp(fine[curve > curve.max() / 2]), area))
    counts = rng.poisson(rate)
    if flaw == "spikes":
        counts[rng.choice(300, 3)] += (rng.uniform(0.5, 3, 3) * rate.max()).astype(int) + 30
        counts[rng.choice(300)] = 0
    if flaw == "saturation":
        counts = counts.clip(max=int(level + 5 * np.sqrt(level) + 0.6 * rate.max()))
    return x, counts, np.array(truth)


def judged(seed, flaw):
    """For each peak above 0.9: whether it is false, and whether its 95% interval has the true peak's area, and
    that of all true peaks that it stands for. With the number of true peaks."""
    x, counts, truth = simulated_spectrum(seed, flaw)
    fit = ours(x, counts, likelihood="poisson")[0]
    peaks, areas, found = fit.peaks_, fit.to_arviz()["posterior"]["area"].values, []
    near = np.abs(peaks["center"].to_numpy()[:, None] - truth[:, 0]) < truth[:, 1] / 2
    is_taken = np.zeros(len(truth), bool)
    for k in peaks.query("probability > 0.9").sort_values("area", ascending=False).index:
        if not (free := near[k] & ~is_taken).any():
            found.append((True, False, False))
            continue
        match, (low, high) = np.where(free, truth[:, 2], 0).argmax(), np.nanquantile(areas[..., k], [0.025, 0.975])
        merged = free & (near.sum(0) == 1)
        merged[match] = is_taken[match] = True
        found.append((False, low < truth[match, 2] < high, low < truth[merged, 2].sum() < high))
    return len(truth), found, fit.diagnose().predictions.ok


def simulated(chosen):
    columns = "true peaks", "listed above 0.9", "false", "areas covered", "counting merged peaks as one"
    header("flaw", "spectra", *columns, "converged", "seconds each")
    for flaw in FLAWS:
        runs, seconds = timed(lambda flaw=flaw: [judged(seed, flaw) for seed in range(chosen.spectra or 25)])
        counts, found, converged = zip(*runs, strict=True)
        false, alone, together = np.transpose([each for of_run in found for each in of_run])
        shares = (f"{np.mean(each):.1%}" for each in (false, alone[~false], together[~false], converged))
        row(flaw, len(runs), sum(counts), len(false), *shares, f"{seconds / len(runs):.1f}")


def nist(chosen):
    header("data", "peaks", "least probability", "centers off by, in certified sd", "areas off by", "seconds")
    for name, certified in CERTIFIED.items():
        fit, seconds = ours(*table(chosen.data, name))
        (center, std, height, width), found = np.transpose(certified), fit.peaks_
        off = ", ".join(f"{each:.1f}" for each in abs(found["center"] - center) / std)
        areas = ", ".join(f"{each:+.1%}" for each in found["area"] / (height * width * np.sqrt(np.pi)) - 1)
        row(name, len(found), f"{found['probability'].min():.2f}", off, areas, f"{seconds:.1f}")
    noise = [np.random.default_rng(seed).normal(size=250) for seed in range(10)]
    row("10 sets of pure noise", sum(len(ours(np.arange(250), y)[0].peaks_) for y in noise), "", "", "", "")


if __name__ == "__main__":
    parts = {"lactose": lactose, "potassium": potassium, "simulated": simulated, "nist": nist}
    chosen = options(__doc__, list(parts), spectra=(int, "how many to simulate with each flaw"))
    for part in chosen.only:
        parts[part](chosen)
