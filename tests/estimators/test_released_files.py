"""Files that releases have written, which every later release must open. Never change or remove one.

For a new format version, run `python -m estimators.test_released_files` in tests: it adds a folder.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from kinds import KINDS, NAMES, NEW, X, fitted, outputs, targets
from sklearn.base import clone

from pyro_msgp import load, load_predictor
from pyro_msgp._runtime.files import FORMAT_VERSION

FOLDER = Path(__file__).parents[1] / "released"
RECORDS = sorted(FOLDER.glob("format_*/*.json"))
PREDICTORS = ["map", "svi", "poisson", "two_classes", "three_classes", "svc", "svc_three_classes"]


def describe(model):
    """What a user can read from a model, as JSON data."""
    public = {name: value for name, value in vars(model).items() if name.endswith("_")}
    found = {"outputs": outputs(model), "predictions": model.predict(NEW), "attributes": public}
    return json.loads(json.dumps(found, default=lambda value: value.tolist()))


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
        posterior = model.to_arviz()["posterior"]
        assert_matches({name: posterior[name].values.tolist() for name in expected["draws"]}, expected["draws"])
    if record.stem in ("map", "nuts"):
        assert np.isfinite(model.to_arviz(X, targets(record.stem))["log_likelihood"]["obs"]).all()
    if record.stem in PREDICTORS:
        predictor = load_predictor(record.with_suffix(".predictor.safetensors"))
        assert list(predictor.feature_names) == NAMES
        np.testing.assert_allclose(outputs(predictor, model), expected["model"]["outputs"], rtol=1e-6)


if __name__ == "__main__":
    folder = FOLDER / f"format_{FORMAT_VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    for kind in KINDS:
        path = folder / f"{kind}.json"
        if not path.exists():
            model = fitted(kind)
            record = {"model": describe(model), "settings": list(model.get_params())}
            if getattr(model, "inference", "map") != "map":
                posterior = model.to_arviz()["posterior"]
                record["draws"] = {name: posterior[name].values.tolist() for name in ("weights", "sigma")}
            path.write_text(json.dumps(record) + "\n", "utf-8")
            model.save(path.with_suffix(".safetensors"))
            if kind in PREDICTORS:
                model.to_predictor().save(path.with_suffix(".predictor.safetensors"))
