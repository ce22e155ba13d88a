import numpy as np
import pytest

from pyro_msgp import MultiscaleRegressor, load

SHORT = {"num_warmup": 100, "num_samples": 100, "num_chains": 2}


def subjects(seed, count):
    """Each has four nearly equal rows, and a level of its own that is ten times the noise."""
    rng, group = np.random.default_rng(seed), np.repeat(np.arange(count), 4)
    X = rng.uniform(-3, 3, (count, 2))[group] + rng.normal(0, 0.01, (len(group), 2))
    return X, np.sin(X[:, 0]) + rng.normal(0, 0.5, count)[group] + rng.normal(0, 0.05, len(X)), group


def coverage(model):
    X, y, _ = subjects(1, 300)
    mean, std = model.predict(X, return_std=True)
    return np.mean(np.abs(y - mean) < 1.96 * std)


@pytest.mark.medium
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {"basis": "exact"},
        {"n_basis": 5, "inference": "svi", "max_iter": 300},
        {"n_basis": 4, "inference": "nuts", **SHORT},
        pytest.param({"inference": "jump", **SHORT}, marks=pytest.mark.slow),
    ],
    ids=["exact", "svi", "nuts", "jump"],
)
def test_every_method_covers_new_groups(settings, tmp_path):
    X, y, group = subjects(0, 50)
    model = MultiscaleRegressor(random_state=0, verbose=False, n_jobs=1, **settings)
    mean, without_groups = model.fit(X, y).predict(X), coverage(model)
    model.fit(X, y, groups=group).save(tmp_path / "model")
    assert max(0.9, without_groups + 0.03) < coverage(model) < 0.998
    np.testing.assert_allclose(model.predict(X), mean, atol=1e-6)
    for copy in (load(tmp_path / "model"), model.to_predictor()):
        np.testing.assert_allclose(copy.predict(X, True)[1], model.predict(X, True)[1], rtol=0.1)


def test_too_few_groups_are_not_ignored_silently():
    X, y, group = subjects(0, 4)
    with pytest.warns(UserWarning, match="groups had no effect"):
        MultiscaleRegressor(basis="exact", random_state=0, verbose=False).fit(X, y, groups=group)
