import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from kinds import KINDS, NAMES, NEW, NOT_EXPORTED, fitted, outputs

from pyro_msgp import MultiscaleRegressor, load_predictor


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in NOT_EXPORTED])
def test_the_predictor_and_its_onnx_model_are_the_estimator(kind, tmp_path):
    model = fitted(kind)
    model.to_predictor().save(tmp_path / "predictor")
    predictor, expected = load_predictor(tmp_path / "predictor"), outputs(model)
    np.testing.assert_allclose(outputs(predictor, model), expected, rtol=1e-6, atol=1e-9)
    if hasattr(model, "classes_"):
        np.testing.assert_array_equal(predictor.predict(NEW[NAMES[::-1]]), model.predict(NEW), strict=True)

    predictor.to_onnx(tmp_path / "model.onnx")
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    regression = isinstance(model, MultiscaleRegressor)
    found = session.run(["mean", "std"] if regression else None, {"X": NEW.to_numpy()})
    np.testing.assert_allclose(found, expected[:2] if regression else [expected], rtol=1e-6, atol=1e-9)
    assert json.loads(session.get_modelmeta().custom_metadata_map["feature_names"]) == NAMES


@pytest.mark.parametrize("kind", ["map", "svi", "poisson"])
def test_gradients_are_finite_differences(kind):
    model, rows, steps = fitted(kind), NEW.to_numpy(), np.diag([2.0**-14, 2.0**-4])
    differences = [np.subtract(*(model.predict(rows + sign * step, True) for sign in (1, -1))) for step in steps]
    expected = np.stack(differences, -1) / (2 * steps.diagonal())
    for each in (model, model.to_predictor()):
        np.testing.assert_allclose(each.predict_gradient(NEW, True), expected, rtol=1e-4, atol=1e-7)
        np.testing.assert_allclose(each.predict_gradient(NEW), expected[0], rtol=1e-4, atol=1e-7)


def test_it_loads_without_torch(tmp_path):
    fitted("rotated").to_predictor().save(tmp_path / "predictor")
    script = f"""
import sys
from pyro_msgp import load_predictor
print(load_predictor(sys.argv[1]).predict({NEW.to_numpy().tolist()}, return_std=True)[1][0])
assert not {{"torch", "pyro", "sklearn", "scipy"}} & sys.modules.keys()
"""
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "predictor"])
    assert float(printed) == pytest.approx(fitted("rotated").predict(NEW, True)[1][0])


def test_many_rows_go_in_chunks():
    model, rows = fitted("nuts"), np.repeat(NEW.to_numpy(), 3000, 0)
    expected = np.repeat(model.predict(NEW, True), 3000, 1)
    for each in (model, model.to_predictor()):
        np.testing.assert_allclose(each.predict(rows, True), expected, rtol=1e-8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fitted("spline").to_predictor(), "SplineBasis cannot be exported"),
        (lambda: fitted("map").to_predictor().predict([1.0, 2.0]), "Reshape your data"),
        (lambda: fitted("map").to_predictor().predict(np.ones((2, 3))), "3 features"),
        (lambda: fitted("map").to_predictor().predict([[1.0, np.inf]]), "inf in row 0, column '<b>"),
        (lambda: fitted("map").to_predictor().predict_proba(NEW), "no probabilities"),
        (lambda: fitted("kernel_ridge").to_predictor().predict(NEW, True), "no standard deviation"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
