"""The sampler for an unknown number of basis functions: in users' own models, and its table."""

import warnings

import joblib
import numpy as np
from common import header, options, row, timed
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
            MultiscaleRegressor(inference="jump", background=None, random_state=seed, n_jobs=1, verbose=False)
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


def on_a_rough_field(seed):
    """Up to three bumps on a Matérn ½ field. It counts the bumps, those that are one row, those whose interval
    covers, and the false rows; and gives whether the run passes, and its seconds."""
    from pyro_msgp import MultiscaleRegressor

    rng, count = np.random.default_rng(seed), seed % 4
    x = rng.uniform(0, 12, 300)
    field = (
        0.5
        * np.linalg.cholesky(np.exp(-np.abs(x[:, None] - x) / 2) + 1e-9 * np.eye(len(x)))
        @ rng.normal(size=len(x))
    )
    centers = rng.permutation([2.0, 6.0, 10.0])[:count] + rng.uniform(-0.5, 0.5, count)
    stds, heights = (
        np.exp(rng.uniform(*np.log([0.08, 0.3]), count)),
        rng.choice([-1, 1], count) * rng.uniform(2, 3, count),
    )
    y = field + np.exp(-0.5 * ((x[:, None] - centers) / stds) ** 2) @ heights + rng.normal(0, 0.1, len(x))
    with warnings.catch_warnings(action="ignore"):
        model = MultiscaleRegressor(inference="jump", random_state=seed, n_jobs=1, verbose=False)
        seconds = timed(model.fit, x[:, None], y)[1]
    table = model.basis_table()
    near = np.abs(table["center"].to_numpy() - centers[:, None]) < 2 * stds[:, None]
    covers = (table["sigma_5%"].to_numpy() < stds[:, None] ** 2) & (
        stds[:, None] ** 2 < table["sigma_95%"].to_numpy()
    )
    is_one, n_false = near.sum(1) == 1, ((table["probability"] > 0.8) & ~near.any(0)).sum()
    return count, is_one.sum(), (near & covers)[is_one].sum(), n_false, model.diagnose().ok, seconds


def rough(chosen):
    header(
        "data sets",
        "bumps that are one row",
        "their 90% intervals that cover",
        "false rows above 0.8",
        "pass",
        "seconds",
    )
    runs = joblib.Parallel(-1)(joblib.delayed(on_a_rough_field)(seed) for seed in range(100, 150))
    (bumps, one, covered, false, passed, seconds), count = np.sum(runs, 0), len(runs)
    shares = f"{one / bumps:.0%}", f"{covered / one:.0%}"
    row(count, *shares, int(false), f"{passed / count:.0%}", f"{seconds / count:.0f}")


def own(chosen):
    from against_hsgp import compare

    compare(chosen)


if __name__ == "__main__":
    parts = {"own": own, "table": table, "rough": rough}
    chosen = options(__doc__, list(parts))
    for part in chosen.only:
        parts[part](chosen)
