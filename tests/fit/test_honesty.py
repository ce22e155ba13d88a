"""Means and error bars in awkward but ordinary cases, and a diagnosis that says when they fail."""

import numpy as np
import polars as pl
import pyarrow as pa
import pyro
import pyro.distributions as dist
import pytest
from support import fit_briefly, short_run, slow, tensor, wave

import pyro_msgp as ms


def fit(X, y, n_basis, kind=ms.MultiscaleRegressor, rows=None, **options):
    with short_run():
        return kind(n_basis, random_state=0, verbose=False, **options).fit(X, y, **rows or {})


def coverage(model, X, y):
    mean, std = model.predict(X, return_std=True)
    return np.mean(abs(y - mean) < 1.96 * std)


@pytest.mark.parametrize(("seed", "n_basis"), [(0, 8), slow(2, None), slow(3, None)])
@pytest.mark.medium
def test_a_rare_class_keeps_its_share(seed, n_basis):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(1400, 5)), rng.random(1400) < 0.03
    chance = fit(X[:400], y[:400], n_basis, ms.MultiscaleClassifier).predict_proba(X[400:])[:, 1]
    assert chance.mean() == pytest.approx(y[:400].mean(), rel=0.25)


@pytest.mark.medium
@pytest.mark.parametrize("shares", [[0.985, 0.015], [0.7, 0.28, 0.02]])
def test_the_default_gives_rare_classes_their_shares(shares):
    rng = np.random.default_rng(5)
    X, y = rng.normal(size=(1400, 5)), rng.choice(len(shares), 400, p=shares)
    chances = fit(X[:400], y, None, ms.MultiscaleClassifier).predict_proba(X[400:])
    np.testing.assert_allclose(chances.mean(0), np.bincount(y) / 400, rtol=0.15)


@pytest.mark.medium
def test_counts_that_are_all_zero_in_a_region():
    rng = np.random.default_rng(1)
    X = rng.uniform(0, 6, (150, 1))
    model = fit(X, rng.poisson(12.0 * (X[:, 0] < 3)), 6, likelihood="poisson", objective="evidence", max_iter=40)
    mean, std = model.predict([[4.0], [5.0]], return_std=True)
    assert mean.max() < 0.5
    assert std.max() < 3
    assert model.sample_y([[4.0], [5.0]], 2000).mean() < 0.5


@pytest.mark.slow
def test_many_columns():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(900, 100))
    y = X @ rng.normal(size=100) / 10 + rng.normal(0, 0.1, 900)
    mean, std = fit(X[:400], y[:400], 10).predict(X[400:], return_std=True)
    assert 0.5 < np.median(std) / np.sqrt(np.mean((mean - y[400:]) ** 2)) < 2.5


@pytest.mark.parametrize(("seed", "n_basis"), [(0, 5), slow(1, None), slow(2, None)])
@pytest.mark.medium
def test_the_band_holds_past_the_end_of_the_data(seed, n_basis):
    rng = np.random.default_rng(seed)
    X, beyond = rng.uniform(-3, 3, (100, 1)), np.r_[-5:-3:25j, 3:5:25j][:, None]
    model = fit(X, np.sin(3 * X[:, 0]) + rng.normal(0, 0.1, 100), n_basis)
    assert coverage(model, beyond, np.sin(3 * beyond[:, 0])) > 0.85


@pytest.mark.medium
def test_groups_are_held_out_whole():
    rng = np.random.default_rng(0)
    groups = np.arange(300).repeat(6)
    X = rng.uniform(-2, 2, (300, 2))[groups] + rng.normal(0, 0.01, (1800, 2))
    y = np.sin(X[:, 0]) + rng.normal(0, 0.5, 300)[groups] + rng.normal(0, 0.03, 1800)
    model = fit(X[:180], y[:180], 12, max_iter=100, rows={"groups": groups[:180].astype(str)})
    assert model.n_groups_ == 30
    assert coverage(model, X[180:], y[180:]) > 0.85


@pytest.mark.medium
def test_copies_of_rows_and_weights_of_zero_change_nothing():
    X, y = (each.numpy() for each in wave(60))
    expected = fit(X, y, 3, max_iter=15).predict(X, True)
    np.testing.assert_allclose(fit(X.repeat(4, 0), y.repeat(4), 3, max_iter=15).predict(X, True), expected)
    weights = {"sample_weight": np.arange(65) < 60}
    padded = fit(np.r_[X, X[:5] + 0.1], np.r_[y, 5 + y[:5]], 3, max_iter=15, rows=weights)
    np.testing.assert_allclose(padded.predict(X, True), expected, atol=1e-4)


@pytest.mark.parametrize("table", [pl.DataFrame, pa.table])
def test_columns_are_read_by_name(table):
    X, y = (each.numpy() for each in wave(30, d=2))
    model = fit_briefly(ms.MultiscaleRegressor, table({"a": X[:, 0], "b": X[:, 1]}), y, 2)
    found = [model.predict(table({name: X[:, "ab".index(name)] for name in order})) for order in ("ab", "ba")]
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize("column", ["b", slow("y")])
def test_a_sentinel_is_named(column):
    X, y = (each.numpy() for each in wave(60, d=2))
    columns = {"a": X[:, 0], "b": X[:, 1], "y": y}
    columns[column][3] = -9999999
    with pytest.warns(UserWarning) as seen:  # noqa: PT030
        fit_briefly(ms.MultiscaleRegressor, pl.DataFrame(columns).drop("y"), y, 2)
    assert any(
        "missing value" in str(w.message) and {"b": "in column 'b'", "y": "in y"}[column] in str(w.message)
        for w in seen
    )


def test_one_changed_bit_is_noticed(tmp_path):
    fit_briefly(ms.MultiscaleRegressor, *wave(), 2).save(path := tmp_path / "model")
    content = bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        ms.load(path)


class TestFindings:
    X = np.linspace(-3, 3, 300)[:, None]
    noise = np.random.default_rng(0).normal(0, 0.1, 300)

    @pytest.mark.parametrize(
        ("y", "finding"),
        [
            (np.exp(-(X[:, 0] ** 2)) + noise, None),
            (np.exp(-(X[:, 0] ** 2)) + 0.2 * np.sin(12 * X[:, 0]) + noise, "structure"),
            (np.exp(-(X[:, 0] ** 2)) + noise * np.exp(X[:, 0] / 2), "spread changes"),
        ],
    )
    def test_in_the_residuals(self, y, finding):
        diagnosis = fit(self.X, y, 1).diagnose()
        assert bool(diagnosis) == diagnosis.ok == (finding is None)
        assert finding is None or finding in " ".join(diagnosis.findings)

    def test_a_parameter_at_its_bound(self):
        def model():
            level = pyro.sample("level", dist.Uniform(tensor(0.0), 1.0))
            pyro.sample("obs", dist.Normal(level, 0.1), obs=tensor(3.0))

        assert "level is stuck at the upper bound" in str(ms.diagnose(ms.run_map(model, random_state=0)))

    def test_a_mirror_mode_that_no_chain_saw(self):
        def model():
            pyro.sample(
                "obs", dist.Normal(pyro.sample("x", dist.Normal(tensor(0.0), 3.0)) ** 2, 0.1), obs=tensor(4.0)
            )

        diagnosis = ms.diagnose(ms.run_nuts(model, init={"x": 2.0}, random_state=0))
        assert not diagnosis
        assert "mirror image" in diagnosis.findings[0]
