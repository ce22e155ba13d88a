"""The default fit on measured data, beside what people already use."""

import json
import time
import warnings
from pathlib import Path

import numpy as np
from common import customary_split, header, options, row, table
from league_peers import PEERS, standardized
from scipy.stats import norm

DEVELOPED = [
    "sic97",
    "walker",
    "gag",
    "mcycle",
    "sunspots",
    "autos",
    "concrete",
    "wine",
    "sml",
    "protein",
    "modis",
]
HELD_BACK = [
    "jura_cobalt",
    "sic2004_emergency",
    "snelson",
    "autompg",
    "stock",
    "pendulum",
    "airfoil",
    "skillcraft",
]
OFFICIAL = {"sic97", "walker", "jura_cobalt", "sic2004_emergency"}
APART = "sic2004_emergency"
GP_PEERS = "exact GP", "GPBoost", "PyKrige"


def splits(folder, name):
    """The set's own split; or, under 500 rows without an official one, ten at random."""
    given = None
    if (folder / f"{name}.csv").exists():
        X, y = table(folder, name)
    else:
        given = customary_split(folder / "real", name)
        X, y = np.concatenate(given[::2]), np.concatenate(given[1::2])
    if given and (name in OFFICIAL or len(X) >= 500):
        return [given]
    orders = [np.random.default_rng(seed).permutation(len(X)) for seed in range(10 if len(X) < 500 else 1)]
    cut = round(0.8 * len(X))
    return [(X[order[:cut]], y[order[:cut]], X[order[cut:]], y[order[cut:]]) for order in orders]


def ours(X, y, X_test):
    from pyro_msgp import MultiscaleRegressor

    return MultiscaleRegressor(random_state=0, verbose=False).fit(X, y).predict(X_test, return_std=True)


def scores(method, problems):
    """Means over the splits, or None where the method does not apply."""
    found = []
    for X, y, X_test, y_test in problems:
        began = time.perf_counter()
        predicted = ours(X, y, X_test) if method == "ours" else standardized(PEERS[method], X, y, X_test)
        if predicted is None:
            return None
        (mean, std), seconds = predicted, time.perf_counter() - began
        z = (y_test - mean) / std
        found.append(
            {
                "rmse": np.sqrt(np.mean((y_test - mean) ** 2)),
                "nlpd": np.mean(np.log(std / y.std()) - norm.logpdf(z)),
                "coverage": np.mean(np.abs(z) < 1.96),
                "crps": np.mean(std * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - np.pi**-0.5)),
                "seconds": seconds,
            }
        )
    return {key: float(np.mean([each[key] for each in found])) for key in found[0]}


def peer_scores(folder, name, kept):
    """The peers take most of an hour, so their scores can be ``kept`` in a folder."""
    path = kept / f"{name}.json" if kept else None
    if path and path.exists():
        return json.loads(path.read_text())
    found = {peer: each for peer in PEERS if (each := scores(peer, splits(folder, name)))}
    if path:
        path.write_text(json.dumps(found))
    return found


def main():
    chosen = options(__doc__, DEVELOPED + HELD_BACK, keep=(Path, "a folder in which to keep the peers' scores"))
    warnings.simplefilter("ignore")
    header("set", "RMSE", *PEERS, "over the best", "NLPD", "best GP's", "coverage", "CRPS", "seconds", "GPBoost's")
    summary = {}
    for name in chosen.only:
        peers, own = peer_scores(chosen.data, name, chosen.keep), scores("ours", splits(chosen.data, name))
        ratio = own["rmse"] / min(each["rmse"] for each in peers.values())
        nlpd = min(peers[peer]["nlpd"] for peer in GP_PEERS if peer in peers)
        row(
            name + " †" * (name in HELD_BACK),
            *(f"{each['rmse']:.3g}" if each else "" for each in (own, *map(peers.get, PEERS))),
            *(f"{each:.2f}" for each in (ratio, own["nlpd"], nlpd)),
            f"{own['coverage']:.0%}",
            *(f"{each:.3g}" for each in (own["crps"], own["seconds"], peers["GPBoost"]["seconds"])),
        )
        summary[name] = np.log(ratio), own["nlpd"] - nlpd, own["coverage"]
    header("sets", "RMSE over the best peer's", "worst", "NLPD less the best GP's", "coverage", "least")
    for title, names in {"developed on": DEVELOPED, "held back †": HELD_BACK, "all": list(summary)}.items():
        if found := [summary[name] for name in names if name in summary and name != APART]:
            log_ratio, excess, coverage = np.transpose(found)
            ratios = (f"{np.exp(each):.3f}" for each in (log_ratio.mean(), log_ratio.max()))
            row(title, *ratios, f"{excess.mean():+.3f}", f"{coverage.mean():.1%}", f"{coverage.min():.1%}")


if __name__ == "__main__":
    main()
