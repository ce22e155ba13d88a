"""The sampler for an unknown number of basis functions: in users' own models, and its table."""

import warnings

import joblib
import numpy as np
from common import header, options, row
from functions import bump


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
    found = np.array(joblib.Parallel(-1)(joblib.delayed(one_table)(seed) for seed in range(100, 150)))
    header("data sets", "each bump is one row", "rows that are no bump", "90% intervals of σᵢ that cover")
    row(len(found), f"{found[:, 0].mean():.0%}", int(found[:, 1].sum()), f"{found[:, 2].mean():.1%}")


def own(chosen):
    from against_hsgp import compare

    compare(chosen)


if __name__ == "__main__":
    parts = {"own": own, "table": table}
    chosen = options(__doc__, list(parts))
    for part in chosen.only:
        parts[part](chosen)
