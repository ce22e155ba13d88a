"""The default fit on measured data, beside what people already use."""

import json
import time
import warnings
from pathlib import Path

import numpy as np
from common import customary_split, header, options, row, table, with_checkout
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


def with_typos(problems):
    """In a hundredth of the training targets, each off by 5 to 20 of their deviations, to either side."""
    rng, spoiled = np.random.default_rng(0), []
    for X, y, *test in problems:
        rows, wrong = rng.choice(len(y), max(1, len(y) // 100), replace=False), y.copy()
        wrong[rows] += rng.choice([-1, 1], len(rows)) * rng.uniform(5, 20, len(rows)) * y.std()
        spoiled.append((X, wrong, *test))
    return spoiled


def ours(X, y, X_test):
    from pyro_msgp import MultiscaleRegressor

    warnings.simplefilter("ignore")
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
    import league

    chosen = options(__doc__, DEVELOPED + HELD_BACK, keep=(Path, "a folder in which to keep the peers' scores"))
    warnings.simplefilter("ignore")
    columns = "over the best", "NLPD", "best GP's", "coverage", "CRPS", "with typos", "seconds", "GPBoost's"
    header("set", "RMSE", *PEERS, *columns)
    summary, seconds = {}, np.zeros(2)
    for name in chosen.only:
        peers, own = peer_scores(chosen.data, name, chosen.keep), scores("ours", splits(chosen.data, name))
        ratio = own["rmse"] / min(each["rmse"] for each in peers.values())
        nlpd = min(peers[peer]["nlpd"] for peer in GP_PEERS if peer in peers)
        typos = scores("ours", with_typos(splits(chosen.data, name)))["rmse"] / own["rmse"]
        if chosen.earlier:
            seconds += (
                own["seconds"],
                with_checkout(chosen.earlier, league.scores, "ours", splits(chosen.data, name))["seconds"],
            )
        row(
            name + " †" * (name in HELD_BACK),
            *(f"{each['rmse']:.3g}" if each else "" for each in (own, *map(peers.get, PEERS))),
            *(f"{each:.2f}" for each in (ratio, own["nlpd"], nlpd)),
            f"{own['coverage']:.0%}",
            f"{own['crps']:.3g}",
            f"{typos:.2f}",
            *(f"{each:.3g}" for each in (own["seconds"], peers["GPBoost"]["seconds"])),
        )
        summary[name] = np.log(ratio), own["nlpd"] - nlpd, own["coverage"], np.log(typos)
    header(
        "sets", "RMSE over the best peer's", "worst", "NLPD less the best GP's", "coverage", "least", "with typos"
    )
    for title, names in {"developed on": DEVELOPED, "held back †": HELD_BACK, "all": list(summary)}.items():
        if found := [summary[name] for name in names if name in summary and name != APART]:
            log_ratio, excess, coverage, typos = np.transpose(found)
            ratios = (f"{np.exp(each):.3f}" for each in (log_ratio.mean(), log_ratio.max()))
            row(
                title,
                *ratios,
                f"{excess.mean():+.3f}",
                f"{coverage.mean():.1%}",
                f"{coverage.min():.1%}",
                f"{np.exp(typos.mean()):.3f}",
            )
    if chosen.earlier:
        print(f"\nAll sets took {seconds[0]:.0f} seconds, and {seconds[1]:.0f} in the earlier checkout.")


if __name__ == "__main__":
    main()
