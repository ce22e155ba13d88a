"""Categories, dates and gaps."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import fit_briefly, short_run

import pyro_msgp as ms
from pyro_msgp._estimators import tables

EFFECTS = {"Europe": 1.0, "Japan": -1.0, "USA": 0.0}


def learn_encoding(X):
    return tables.learn_encoding(X, np.zeros(len(X)))


def table(n=150, seed=0):
    rng = np.random.default_rng(seed)
    days = rng.integers(0, 700, n)
    X = pd.DataFrame(
        {"size": rng.uniform(0, 3, n), "origin": rng.choice(list(EFFECTS), n), "new": rng.random(n) < 0.5}
    )
    X["sold"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")
    return X, np.sin(2 * X["size"]) + X["origin"].map(EFFECTS) + 0.5 * X["new"] + days / 500 + 0.1 * rng.normal(
        size=n
    )


def with_gaps(X, seed=0):
    return X.astype({"new": "boolean"}).mask(np.random.default_rng(seed).random(X.shape) < 0.08)


def fitted(X, y, **options):
    return ms.MultiscaleRegressor(random_state=0, verbose=False, **options).fit(X, y)


@pytest.fixture(scope="module")
def fit():
    return fitted(*table())


NEW, TRUTH = table(400, seed=1)
GAPS = with_gaps(NEW)[lambda frame: frame.notna().any(axis=1)]


def test_it_is_the_fit_to_columns_that_were_encoded_by_hand(fit):
    def by_hand(X):
        days = (X["sold"] - pd.Timestamp("1970-01-01")).dt.days
        return np.c_[X["size"], pd.get_dummies(X["origin"]), X["new"], days].astype(float)

    X, y = table()
    # A background would pool the levels, which it cannot do for columns that it is not told of.
    encoded, plain = (fitted(each, y, n_basis=4, objective="evidence") for each in (X, by_hand(X)))
    np.testing.assert_allclose(encoded.predict(NEW, True), plain.predict(by_hand(NEW), True))
    assert fit.encoded_names_.tolist() == ["size", "origin=Europe", "origin=Japan", "origin=USA", "new", "sold"]
    assert (fit.n_features_in_, fit.feature_names_in_.tolist()) == (4, list(X))


@pytest.mark.parametrize(
    "change",
    [
        pl.from_pandas,
        pa.Table.from_pandas,
        lambda X: X.iloc[:, ::-1].rename(columns=str.upper),
        lambda X: X.astype({"origin": pd.CategoricalDtype(["USA", "Mars", "Japan", "Europe"])}),
        lambda X: X.assign(origin=(" " + X["origin"].str.lower()).fillna("")),
        lambda X: X.assign(sold=X["sold"].dt.strftime("%Y-%m-%d"), size=X["size"].astype(object)),
        lambda X: X.assign(sold=X["sold"].dt.date, new=X["new"].astype("string")),
    ],
)
def test_the_same_table_in_another_form_gives_the_same(fit, change):
    np.testing.assert_allclose(fit.predict(change(GAPS), True), fit.predict(GAPS, True))
    other = fitted(change(table()[0]), table()[1])
    np.testing.assert_allclose(other.predict(NEW, True), fit.predict(NEW, True), atol=0.01)


def test_an_unseen_level_is_the_mixture_of_the_known_ones(fit):
    rows, shares = NEW[:5], table()[0]["origin"].value_counts(normalize=True)
    with pytest.warns(UserWarning, match="'origin' of X has \\['Mars'\\]"):
        mean, std = fit.predict(rows.assign(origin="Mars"), return_std=True)
    means, stds = np.stack([fit.predict(rows.assign(origin=each), True) for each in shares.index], 1)
    np.testing.assert_allclose(mean, shares @ means, atol=0.05)
    np.testing.assert_allclose(std**2, shares @ ((means - mean) ** 2 + stds**2), rtol=0.1)


@pytest.mark.parametrize("column", list(NEW))
@pytest.mark.medium
def test_a_gap_gives_a_wider_band_that_covers(fit, column):
    mean, std = fit.predict(NEW.assign(**{column: None}), return_std=True)
    assert (std > fit.predict(NEW, return_std=True)[1]).all()
    assert np.mean(abs(mean - TRUTH) < 1.96 * std) > 0.93
    assert std.mean() < 1.3 * np.std(mean - TRUTH)


def test_gaps_in_training_rows_do_not_pass_for_noise(fit):
    X, y = table()
    model = fitted(with_gaps(X), y)
    assert model.noise_std_ == pytest.approx(0.1, rel=0.25)
    assert np.std(model.predict(NEW) - TRUTH) < 1.25 * np.std(fit.predict(NEW) - TRUTH)
    mean, std = model.predict(blank := NEW.assign(origin=None), return_std=True)
    assert np.mean(abs(mean - TRUTH) < 1.96 * std) > 0.7  # A dozen rows are blank.
    np.testing.assert_allclose(model.to_predictor().predict(blank, True), (mean, std), atol=1e-5)


def test_a_blank_beside_one_level_has_its_own_spread():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.uniform(0, 3, 200), "checked": ["yes", None] * 100})
    model = fitted(X, np.sin(X["x"]) + rng.normal(0, [0.1, 0.5] * 100))
    np.testing.assert_allclose(model.predict(X[:2].assign(x=1.0), True)[1], [0.1, 0.5], rtol=0.25)


def test_every_kind_of_prediction_has_the_gaps(fit):
    rows = GAPS[:40]
    mean, std = fit.predict(rows, return_std=True)
    np.testing.assert_allclose(fit.predict(rows[7:8], True), [mean[7:8], std[7:8]])
    np.testing.assert_allclose(fit.predict(rows, return_cov=True)[1].diagonal(), std**2)
    np.testing.assert_allclose(fit.sample_y(rows, 3000).std(1), std, rtol=0.08)
    np.testing.assert_allclose(sum(fit.predict_components(rows).values()), mean)
    grid = np.linspace(-4, 6, 400)
    density = np.exp(fit.log_predictive_density(NEW.iloc[[0] * 400].assign(origin=None), grid))
    assert density.sum() * (grid[1] - grid[0]) == pytest.approx(1, abs=1e-3)


def test_files_and_the_predictor_remember_the_encoding(fit, tmp_path):
    fit.save(tmp_path / "model")
    loaded = ms.load(tmp_path / "model")
    loaded.to_predictor().save(tmp_path / "predictor")
    for each in (loaded, ms.load_predictor(tmp_path / "predictor")):
        np.testing.assert_allclose(each.predict(GAPS, True), fit.predict(GAPS, True), atol=1e-6)
        np.testing.assert_allclose(
            each.predict([[1.0, "usa", True, "2020-05-01"]]),
            fit.predict(NEW[:1].assign(size=1.0, origin="USA", new=True, sold=pd.Timestamp("2020-05-01"))),
            atol=1e-6,
        )
    assert loaded.to_arviz(*table())["posterior"]["feature"].values.tolist() == fit.encoded_names_.tolist()


def test_a_kernel_speaks_of_the_tables_own_columns():
    kernel = ms.GaussianKernel([1.0, 2.0]).on(["size", 1]) + ms.LinearKernel().on([2, "sold"])
    model = fitted(*table(), kernel=kernel)
    assert model.lengthscale_["gaussian"].shape == (4,)
    assert np.std(model.predict(NEW) - TRUTH) < 0.13


@pytest.mark.parametrize("inference", ["svi", "nuts"])
@pytest.mark.medium
def test_sampling_takes_a_table(inference):
    X, y = table(60)
    model = fit_briefly(ms.MultiscaleRegressor, with_gaps(X), y, 3, inference)
    np.testing.assert_allclose(model.to_predictor().predict(GAPS, True), model.predict(GAPS, True), rtol=1e-6)


def test_classifiers_take_a_table():
    X, y = table(45)
    X, new = with_gaps(X[["size", "origin", "new"]]), GAPS[["size", "origin", "new"]]
    with short_run():
        models = (
            fit_briefly(ms.MultiscaleClassifier, X, y > 1, 3),
            ms.MultiscaleSVC(3, max_iter=15, random_state=0).fit(X, y > 1),
        )
    for model in models:
        assert model.score(new, TRUTH[new.index] > 1) > 0.65
        np.testing.assert_array_equal(model.to_predictor().predict(new), model.predict(new))


def test_columns_that_say_nothing_are_left_out_with_a_word(fit):
    X, y = table()
    with pytest.warns(UserWarning, match="is left out") as caught:
        model = fitted(X.assign(name=[f"car {k}" for k in range(150)], blank=np.nan), y)
    assert len(caught) == 2
    np.testing.assert_allclose(model.predict(NEW.assign(name="other", blank=1.0)), fit.predict(NEW))


def test_rare_levels_are_kept():
    towns = ["big"] * 30 + ["small"] * 20 + [f"village {k}" for k in range(50)]
    encoding, rows = learn_encoding(pd.DataFrame({"town": towns}))
    assert (len(encoding.columns[0]["levels"]), rows.shape) == (52, (100, 52))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X, y: (X, y.mask(y.index.isin([3, 8]))), r"y has NaN in row 3 .*rows 3, 8"),
        (lambda X, y: (X.assign(size=X["size"].mask(X.index == 4, np.inf)), y), "inf in row 4, column 'size'"),
        (lambda X, y: (X.assign(size=X["size"].astype(str).mask(X.index == 4, "?")), y), "'size'.*'\\?'"),
        (
            lambda X, y: (X.assign(size=X["size"].round(2).astype(str).str.replace(".", ",")), y),
            "looks like numbers",
        ),
        (lambda X, y: (X.assign(sold=X["sold"].dt.strftime("%d/%m/%Y")), y), "'sold'.*to_datetime"),
    ],
)
def test_what_is_ambiguous_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        fitted(*change(*table()))


def test_a_column_that_has_changed_its_kind_is_refused(fit):
    for changed, message in [
        ({"size": "big"}, "'size' of X must hold numbers"),
        ({"sold": 3.5}, "must hold dates"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.predict(NEW.assign(**changed))


def test_fine_detail_beside_a_category_is_not_taken_for_noise():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.uniform(0, 6, 150), "kind": rng.choice(list("abc"), 150)})
    y = np.sin(2 * np.pi * X["x"]) + 0.3 * X["x"] + (X["kind"] == "a") + 0.1 * rng.normal(size=150)
    assert fitted(X, y).noise_std_ == pytest.approx(0.1, rel=0.25)


def test_empty_rows_change_nothing(fit):
    X, y = table()
    rows = [*range(70), -1, *range(70, 150), -2]
    np.testing.assert_allclose(
        fitted(X.reindex(rows), y.reindex(rows)).predict(GAPS, True), fit.predict(GAPS, True)
    )


def test_centers_may_be_rows_of_the_table():
    X, y = table(40)
    assert fit_briefly(ms.MultiscaleRegressor, X, y, None, centers=X[:3]).centers_.shape == (3, 6)


def names_of(**columns):
    X = pd.DataFrame(
        {
            "x": np.linspace(0, 1, 60),
            **{name: list(values) * (60 // len(values)) for name, values in columns.items()},
        }
    )
    return learn_encoding(X)[0]


@pytest.mark.parametrize(
    "texts",
    [
        ["0,5", "1,5", "2,5"],
        ["12 kg", "500 g", "3 kg"],
        ["12kg", "5kg", "3kg"],
        ["$5", "$1,200"],
        ["5%", "10%", "12.5%"],
        ["\u22121.5", "2", "3"],
        ["1", "2", "3", "?"],
        ["1 200", "3 400", "900"],
        ["31-01-2020", "01-02-2020"],
        ["01-Jan-2020", "02-Feb-2020"],
        ["2020-01-01 10:00", "2020-01-01 10:00+02:00"],
        ["10:30", "11:45"],
    ],
)
def test_text_that_is_nearly_numbers_is_refused_unless_declared(texts):
    with pytest.raises(ValueError, match="'typed' of X looks like numbers or dates"):
        names_of(typed=texts)
    assert learn_encoding(pd.DataFrame({"typed": pd.Categorical(texts)}))[0].columns[0]["levels"] == sorted(texts)


@pytest.mark.parametrize(
    "texts",
    [["1st", "2nd", "3rd"], ["18-25", "26-35"], ["4a", "4b", "5a", "5b"], ["a", "A"], ["2020Q1", "2020Q2"]],
)
def test_labels_with_digits_are_labels(texts):
    assert names_of(typed=texts).columns[1]["levels"] == sorted(texts)


@pytest.mark.parametrize("texts", [["AA", "Aa", "aa"], ["3.1", "3.10", "3.9"], ["007", "7"]])
def test_distinct_labels_are_never_merged(texts):
    with pytest.warns(UserWarning, match="'typed' of X.*(letter case|several ways)"):
        encoding = names_of(typed=texts)
    declared = learn_encoding(pl.DataFrame({"x": 1.0, "typed": pl.Series(texts, dtype=pl.Categorical)}))[0]
    for each in (encoding, declared):
        assert len(np.unique(each.read([[0.0, text] for text in texts], ""), axis=0)) == len(texts)


def test_one_label_in_two_unicode_forms_is_one_level():
    assert names_of(town=["Z\u00fcrich", "Zu\u0308rich", "Basel"]).columns[1]["levels"] == ["Basel", "Z\u00fcrich"]


@pytest.mark.parametrize("labels", [["dose", 2020], [2020, 2021], [0, 1], [1, 0], [("a", 1), ("a", 2)]])
def test_columns_are_matched_by_any_kind_of_label(labels):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(9, 2)), columns=labels)
    encoding, rows = learn_encoding(X)
    np.testing.assert_array_equal(encoding.read(X.iloc[:, ::-1], ""), rows)


HOURS = pd.Series(pd.date_range("2021-06-01", periods=5, freq="h"))
TIMES = {
    "naive": HOURS,
    "zoned": HOURS.dt.tz_localize("America/New_York"),
    "durations": pd.Series(pd.to_timedelta(10 * np.arange(5), "ns")),
    "periods": pd.Series(pd.period_range("1950", periods=5, freq="Q")),
    "numbers": pd.Series([1, None, 3, 4, 5], dtype="Int64"),
}


@pytest.mark.parametrize("kind", TIMES)
def test_a_column_is_read_in_its_own_forms_and_no_other_kind(kind):
    X = pd.DataFrame({"t": TIMES[kind]})
    encoding, rows = learn_encoding(X)
    assert len(np.unique(rows)) == 5
    forms = [X.to_numpy(), X.astype(object)] + [pl.from_pandas(X), pa.Table.from_pandas(X)] * (kind != "periods")
    if kind == "zoned":
        forms += [X.assign(t=X["t"].dt.tz_convert("Asia/Tokyo")), X.astype(str)]
    for form in forms:
        np.testing.assert_array_equal(encoding.read(form, ""), rows)
    for other in TIMES.keys() - {kind} - ({"naive", "periods"} if kind in ("naive", "periods") else set()):
        with pytest.raises(ValueError, match="Column 't' of X"):
            encoding.read(pd.DataFrame({"t": TIMES[other]}), "")
