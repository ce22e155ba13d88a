"""Every pair of the regressor's settings either fits, or is refused for a reason that docs/inference.md lists."""

import itertools
import warnings

import numpy as np
import pytest
from support import short_run

from pyro_msgp import MultiscaleRegressor, RadialMaternKernel

rng = np.random.default_rng(0)
X = rng.uniform(-2, 2, (40, 4))
Y = rng.poisson(np.exp(1 + np.sin(X[:, 0]))).astype(float)
BRIEFLY = {"num_chains": 1, "num_warmup": 5, "num_samples": 5}
SETTINGS = {
    "svi": {"inference": "svi", "num_samples": 5},
    "nuts": {"inference": "nuts", **BRIEFLY},
    "jump": {"inference": "jump", **BRIEFLY},
    "background": {"background": RadialMaternKernel(1.0)},
    "auto": {"n_basis": "auto"},
    "rotated": {"basis": "rotated"},
    "exact": {"basis": "exact"},
    "matern": {"kernel": "matern32"},
    "vfe": {"objective": "vfe"},
    "trend": {"trend": "linear"},
    "varying": {"noise": "varying"},
    "student_t": {"likelihood": "student_t"},
    "poisson": {"likelihood": "poisson"},
    "centers": {"centers": None},
    "known_std": {"known_std": np.full(40, 0.1)},
    "groups": {"groups": np.arange(40) // 4},
    "weights": {"sample_weight": 1.0 + np.arange(40) % 2},
}
OF_FIT = "known_std", "groups", "sample_weight"
PAIRS = [(a, b) for a, b in itertools.combinations(SETTINGS, 2) if not {*SETTINGS[a]} & {*SETTINGS[b]}]
REFUSED = {
    *[
        ("svi", "auto"),
        ("jump", "exact"),
        ("jump", "vfe"),
        ("jump", "centers"),
        ("auto", "exact"),
        ("auto", "centers"),
    ],
    *[
        ("background", "exact"),
        ("exact", "trend"),
        ("exact", "student_t"),
        ("exact", "poisson"),
        ("rotated", "matern"),
    ],
    *[("varying", "student_t"), ("varying", "poisson"), ("student_t", "known_std"), ("poisson", "known_std")],
}
REFUSED_ON_FOUR_INPUTS = {("jump", "background"), ("background", "vfe")}


def fit(pair, d):
    settings = SETTINGS[pair[0]] | SETTINGS[pair[1]]
    arguments = {name: settings.pop(name) for name in OF_FIT if name in settings}
    if "centers" in settings:
        settings["centers"] = X[:3, :d]
    elif not {"exact", "jump"} & {*pair}:
        settings.setdefault("n_basis", 3)
    with short_run(), warnings.catch_warnings(action="ignore"):
        model = MultiscaleRegressor(max_iter=3, random_state=0, n_jobs=1, **settings).fit(X[:, :d], Y, **arguments)
        assert np.isfinite(model.predict(X[:3, :d], True)).all()
    assert "background" not in pair or model.background_ is not None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pair", "d"),
    [(pair, d) for pair in PAIRS for d in (2, 4) if d == 2 or "background" in pair],
    ids=lambda each: "-".join(each) if isinstance(each, tuple) else str(each),
)
def test_a_pair_fits_or_is_refused(pair, d):
    if pair in REFUSED or (d == 4 and pair in REFUSED_ON_FOUR_INPUTS):
        with pytest.raises((ValueError, TypeError), match=r"need|take|No inner product"):
            fit(pair, d)
    else:
        fit(pair, d)
