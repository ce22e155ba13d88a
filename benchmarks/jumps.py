"""The sampler for an unknown number of basis functions: how it mixes, in users' own models, and its table."""

import warnings
from pathlib import Path

import joblib
import numpy as np
from common import header, options, row, timed, with_checkout
from functions import ONE_SCALE, REAL, SEVERAL_SCALES, bump, problem

ROUGH = ["Blocks", "Bumps", "HeaviSine", "Doppler, fast", "terrain"]
"""Those with jumps or cusps, or with waves too short for their rows."""
NAMES = [*SEVERAL_SCALES, *ONE_SCALE, *REAL]
MEASURES = ["seconds", "ess_f", "ess_scale", "r_hat", "passes", "error"]


def default_runs(folder, seed):
    """On each function, with whichever pyro_msgp this process finds."""
    import torch

    from pyro_msgp import MultiscaleRegressor

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    settings, found = {"inference": "jump", "random_state": seed, "n_jobs": 1, "verbose": False}, []
    for name in NAMES:
        X, y, X_test, truth = problem(folder, name, seed)
        if not found:
            MultiscaleRegressor(**settings, num_warmup=5, num_samples=5).fit(X, y)  # It compiles the sampler.
        fit, seconds = timed(MultiscaleRegressor(**settings).fit, X, y)
        diagnosis, error = fit.diagnose(), np.sqrt(np.mean((fit.predict(X_test) - truth) ** 2))
        f, scale = diagnosis.predictions, diagnosis.widths
        found.append((seconds, f.ess, scale.ess, max(f.r_hat, scale.r_hat), diagnosis.ok, error))
    return np.array(found, [(name, float) for name in MEASURES])


def mixing(chosen):
    from jumps import default_runs  # Another process cannot find it under the name __main__.

    checkouts = [Path(__file__).parents[1], *([chosen.earlier] if chosen.earlier else [])]
    jobs = [
        joblib.delayed(with_checkout)(each, default_runs, chosen.data, seed)
        for each in checkouts
        for seed in chosen.seeds
    ]
    runs = np.reshape(joblib.Parallel(-1, prefer="threads")(jobs), (len(checkouts), len(chosen.seeds), -1))

    def cells(runs):
        speeds = (geometric_mean(runs[each] / runs["seconds"], (1, 2)) for each in ("ess_f", "ess_scale"))
        errors = geometric_mean(runs["error"].mean(1) / runs["error"][-1].mean(0), 1)
        return [
            *(both(speed, "{:.3g}") for speed in speeds),
            both(geometric_mean(runs["seconds"], (1, 2)), "{:.0f}"),
            both(np.median(runs["r_hat"], (1, 2)), "{:.2f}"),
            both(runs["passes"].sum((1, 2)), "{:.0f}") + f" of {runs[0].size}",
            f"{errors[0]:.2f}",
        ]

    header("now (earlier)", "ESS/s, f", "ESS/s, local scale", "seconds", "R-hat", "pass", "error over earlier")
    for k, name in enumerate(NAMES):
        row(name, *cells(runs[..., [k]]))
    is_rough = np.isin(NAMES, ROUGH)
    for name, among in {"smooth": ~is_rough, "rough": is_rough, "all": slice(None)}.items():
        row(f"**{name}**", *cells(runs[..., among]))


def geometric_mean(values, axis):
    return np.exp(np.log(values).mean(axis))


def both(values, style):
    return style.format(values[0]) + "".join(f" ({style.format(each)})" for each in values[1:])


def one_table(seed):
    """Whether each of three bumps is one row and there is no other, and whether each one's interval covers."""
    from pyro_msgp import MultiscaleRegressor

    rng = np.random.default_rng(seed)
    centers, stds = np.array([-6, 0, 6]) + rng.uniform(-0.5, 0.5, 3), np.exp(rng.uniform(*np.log([0.15, 0.8]), 3))
    X = rng.uniform(-9, 9, (400, 1))
    heights = rng.choice([-1, 1], 3) * rng.uniform(0.8, 1.5, 3)
    y = heights @ [bump(X, *each) for each in zip(centers, stds, strict=True)] + rng.normal(0, 0.1, len(X))
    with warnings.catch_warnings(action="ignore"):
        table = (
            MultiscaleRegressor(inference="jump", random_state=seed, n_jobs=1, verbose=False)
            .fit(X, y)
            .basis_table()
        )
    near = np.abs(table["center"].to_numpy() - centers[:, None]) < stds[:, None]
    rows = table.iloc[np.where(near, table["probability"], 0).argmax(1)]
    covers = (rows["sigma_5%"] < stds**2) & (stds**2 < rows["sigma_95%"]) & near.any(1)
    return (near.sum(1) == 1).all(), len(table) - near.any(0).sum(), covers.mean()


def table(chosen):
    found = np.array(joblib.Parallel(-1)(joblib.delayed(one_table)(seed) for seed in range(100, 200)))
    header("data sets", "each bump is one row", "rows that are no bump", "90% intervals of σᵢ that cover")
    row(len(found), f"{found[:, 0].mean():.0%}", int(found[:, 1].sum()), f"{found[:, 2].mean():.1%}")


def own(chosen):
    from against_hsgp import compare

    compare(chosen)


if __name__ == "__main__":
    parts = {"mixing": mixing, "own": own, "table": table}
    chosen = options(__doc__, list(parts))
    for part in chosen.only:
        parts[part](chosen)
