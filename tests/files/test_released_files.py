"""Files that releases have written, which every later release must open. Never change or remove one.

For a new format version, run `python -m files.test_released_files` in tests: it adds a folder.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from infer.jump.test_any_model import WIDE, Y, poisson, sample
from kinds import KINDS, NAMES, NEW, X, fitted, outputs, targets
from sklearn.base import clone
from support import bumps

from pyro_msgp import (
    MultiscaleModel,
    MultiscalePeaks,
    MultiscaleRegressor,
    load,
    load_predictor,
    run_svi,
    to_arviz,
)
from pyro_msgp._runtime.files import FORMAT_VERSION

FOLDER = Path(__file__).parents[1] / "released"
RECORDS = sorted(FOLDER.glob("format_*/*.json"))
SPREADS = json.loads((FOLDER / "spreads.json").read_text("utf-8"))
"""By format and kind: the quantiles and covariances of each regressor."""
PREDICTORS = [
    "sines_jump",
    "map",
    "svi",
    "poisson",
    "negative_binomial",
    "two_classes",
    "three_classes",
    "svc",
    "svc_three_classes",
    "sum",
    "varying",
    "background",
    "background_and_bases",
    "background_counts",
    "background_outliers",
    "background_three_classes",
]


def describe(model):
    """What a user can read from a model, as JSON data."""
    public = {name: value for name, value in vars(model).items() if name.endswith("_")}
    found = {"outputs": outputs(model), "predictions": model.predict(NEW), "attributes": public}
    return json.loads(json.dumps(found, default=lambda value: value.tolist()))


def spreads_of(model):
    found = {"quantiles": model.predict_quantiles(NEW[::3], [0.1, 0.9]).tolist()}
    if model.likelihood in ("gaussian", "student_t"):
        found["covariance"] = model.predict(NEW[::3], return_cov=True)[1].tolist()
    return found


def draws_of(model, names):
    """Of a jump fit, every basis function of each draw, padded with NaN."""
    data = model.to_arviz()
    found = {name: data["posterior"][name].values for name in names if name in data["posterior"]}
    if "n_basis" in data["posterior"]:
        counts = data["posterior"]["n_basis"].values
        used = np.arange(max(1, counts.max())) < counts[..., None]
        for name in names:
            every = data["basis_functions"][f"every_{name}"].values
            found[name] = np.full(used.shape + every.shape[1:], np.nan)
            found[name][used] = every
    return {name: values.tolist() for name, values in found.items()}


def assert_matches(found, expected):
    """A later release may add entries."""
    if isinstance(expected, dict | list):
        assert len(found) == len(expected) or isinstance(expected, dict)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_matches(found[key], expected[key])
    else:
        assert found == (
            pytest.approx(expected, rel=1e-6, abs=1e-9, nan_ok=True) if type(expected) is float else expected
        )


def test_the_present_format_has_its_files():
    assert {path.stem for path in RECORDS if path.parent.name == f"format_{FORMAT_VERSION}"} >= set(KINDS)


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_file_opens_whole(record, tmp_path):
    expected, model = json.loads(record.read_text("utf-8")), load(record.with_suffix(".safetensors"))
    model.save(tmp_path / "again")
    for each in (model, load(tmp_path / "again")):
        assert_matches(describe(each), expected["model"])
    assert clone(model).get_params().keys() >= set(expected["settings"])
    if "draws" in expected:
        assert_matches(draws_of(model, expected["draws"]), expected["draws"])
    for name, values in SPREADS.get(f"{record.parent.name}/{record.stem}", {}).items():
        np.testing.assert_allclose(spreads_of(model)[name], values, rtol=1e-6, atol=1e-7)
    if record.stem in ("map", "nuts"):
        assert np.isfinite(model.to_arviz(X, targets(record.stem))["posterior_predictive"]["obs"]).all()
    if record.stem in PREDICTORS:
        predictor = load_predictor(record.with_suffix(".predictor.safetensors"))
        assert list(predictor.feature_names) == NAMES
        np.testing.assert_allclose(outputs(predictor, model), expected["model"]["outputs"], rtol=1e-6)


@pytest.mark.parametrize("kind", ["map", "jump", "calibrated", "background", "background_and_bases"])
def test_an_upgrade_finds_the_choice_that_a_fit_now_records(kind):
    old, new = (load(FOLDER / f"format_{number}" / f"{kind}.safetensors") for number in (4, 5))
    unscored = {"rmse": None, "log_density": None}
    assert replace(old._recipe.choice, **unscored) == replace(new._recipe.choice, **unscored)
    assert old._recipe.choice.scores.scores.keys() == new._recipe.choice.scores.scores.keys()


TABLE = pd.DataFrame(
    {"kind": list("abc") * 10, "day": pd.date_range("2020", periods=30), "x": np.arange(30.0) % 7}
)
OTHERS = {
    "table": (
        lambda: MultiscaleRegressor(random_state=0).fit(TABLE, np.sin(np.arange(30)) + np.arange(30) % 3),
        lambda fit: fit.predict(TABLE[:4].mask(np.eye(4, 3, dtype=bool)), True),
    ),
    "peaks": (
        lambda: MultiscalePeaks(num_chains=1, num_samples=20, num_warmup=40, random_state=0).fit(*bumps(100)),
        lambda fit: [fit.peaks_.to_numpy(), fit.predict([0.0, 1.0])],
    ),
    "table_with_blanks": (
        lambda: MultiscaleRegressor(random_state=0).fit(
            TABLE.mask(np.arange(90).reshape(30, 3) % 7 == 0), np.sin(np.arange(30)) + np.arange(30) % 3
        ),
        lambda fit: fit.predict(TABLE[:4].mask(np.eye(4, 3, dtype=bool)), True),
    ),
    "peaks_of_counts": (
        lambda: MultiscalePeaks(
            "skewed", likelihood="poisson", num_chains=1, num_samples=20, num_warmup=40, random_state=0
        ).fit(bumps(100)[0], (50 * bumps(100)[1].clip(0)).round()),
        lambda fit: [fit.peaks_.to_numpy(), *fit.predict([0.0, 1.0], True), np.array([fit.tail_, fit.misfit_])],
    ),
    "result": (
        lambda: run_svi(MultiscaleModel(bumps(100)[0], 3), *bumps(100), num_samples=5, random_state=0),
        lambda fit: [fit.samples["sigma"].numpy(), to_arviz(fit)["posterior"]["weights"].values],
    ),
    "auto_result": (
        lambda: sample(poisson, WIDE, Y, num_samples=10),
        lambda fit: [fit.samples["f.weights"].numpy(), fit.basis_table().to_numpy()],
    ),
}
"""How to make each, and what to read from it."""


@pytest.mark.parametrize("name", OTHERS)
def test_the_other_kinds_of_file_open(name):
    paths = sorted(FOLDER.glob(f"format_*/others/{name}.json"))
    assert paths[-1].parts[-3] == f"format_{FORMAT_VERSION}"
    for path in paths:
        found = [each.tolist() for each in OTHERS[name][1](load(path.with_suffix(".safetensors")))]
        assert_matches(found, json.loads(path.read_text("utf-8")))


if __name__ == "__main__":
    folder = FOLDER / f"format_{FORMAT_VERSION}"
    (folder / "others").mkdir(parents=True, exist_ok=True)
    for name, (make, read) in OTHERS.items():
        if not (path := folder / "others" / f"{name}.json").exists():
            model = make()
            path.write_text(json.dumps([each.tolist() for each in read(model)]) + "\n", "utf-8")
            model.save(path.with_suffix(".safetensors"))
    for kind in KINDS:
        path = folder / f"{kind}.json"
        if not path.exists():
            model = fitted(kind)
            record = {"model": describe(model), "settings": list(model.get_params())}
            if getattr(model, "inference", "map") != "map":
                record["draws"] = draws_of(model, ["weights", "sigma"])
            path.write_text(json.dumps(record) + "\n", "utf-8")
            model.save(path.with_suffix(".safetensors"))
            if kind in PREDICTORS:
                model.to_predictor().save(path.with_suffix(".predictor.safetensors"))
            if isinstance(model, MultiscaleRegressor):
                SPREADS[f"{folder.name}/{kind}"] = spreads_of(model)
    (FOLDER / "spreads.json").write_text(json.dumps(SPREADS) + "\n", "utf-8")
