import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from kinds import KINDS, NAMES, NEW, X, fitted, outputs, targets, y
from safetensors import safe_open
from safetensors.numpy import save_file
from sklearn.base import clone
from support import BRIEF, fit_briefly, rbf, short_run, slow, wave

import pyro_msgp as ms
from pyro_msgp import MultiscaleRegressor, load, load_predictor, plots


@pytest.fixture
def path(tmp_path):
    return tmp_path / "温度 model.safetensors"


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_comes_back_whole(kind, path):
    model = fitted(kind)
    model.save(path)
    loaded = load(path)
    for each in (loaded, pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(outputs(each), outputs(model))
    torch.testing.assert_close(loaded._result.posterior.draws, model._result.posterior.draws, rtol=0, atol=0)
    np.testing.assert_equal(
        *({k: v for k, v in vars(each).items() if k.endswith("_")} for each in (loaded, model))
    )
    assert repr(clone(loaded)) == repr(model)
    assert "&lt;b&gt;温度" in loaded._repr_html_inner()
    if kind != "exact" and not kind.startswith("background"):
        assert not any(row.tobytes() in path.read_bytes() for row in np.ascontiguousarray(X))


@pytest.mark.parametrize("kind", ["map", "nuts", slow("three_classes"), "three_classes_svi"])
def test_arviz_data_after_loading(kind, path):
    model = fitted(kind)
    model.save(path)
    loaded, expected = load(path), model.to_arviz()
    assert loaded.diagnose() == model.diagnose()
    bare, restored = loaded.to_arviz(), loaded.to_arviz(X, targets(kind))
    assert "log_likelihood" not in bare
    assert bare["posterior"]["sigma"].coords["feature"].values.tolist() == NAMES
    assert bare["posterior"]["weights"].dims == expected["posterior"]["weights"].dims
    assert set(restored) == set(expected)
    pointwise = "log_likelihood" if kind == "nuts" else "posterior_predictive"
    for group, name in [("posterior", "weights"), (pointwise, "obs"), ("observed_data", "obs")]:
        np.testing.assert_allclose(restored[group][name], expected[group][name], rtol=1e-9)
    if "classes" in kind:
        assert restored["posterior"]["class"].values.tolist() == ["low", "middle", "top"]
    assert plots.plot_surface(loaded).get_xlabel() == NAMES[0]
    assert len(plots.plot_widths(loaded, ratio=True).lines) == 3


@pytest.mark.slow
def test_a_kernel_of_ones_own_must_be_registered_first(path):
    fitted("own_kernel").save(path)
    script = f"""
import sys, pyro_msgp
try:
    pyro_msgp.load(sys.argv[1])
except ValueError as error:
    print(error)
import support
print(repr(float(pyro_msgp.load(sys.argv[1]).predict({NEW.to_numpy().tolist()})[0])))
"""
    command = [sys.executable, "-c", script, path]
    error, number = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True).splitlines()
    assert "MaternBySpectrum, which is not registered" in error
    assert float(number) == pytest.approx(fitted("own_kernel").predict(NEW)[0], rel=1e-12)


@pytest.mark.parametrize(
    "setting",
    [
        {"likelihood": lambda f: dist.Normal(f, pyro.sample("scale", dist.HalfNormal(f.new_ones(()))))},
        {"kernel": lambda x, other: rbf(x, other, 0.8, 1.0)},
    ],
    ids=["likelihood", "kernel"],
)
def test_a_function_is_passed_again(setting, path):
    rows, values = wave(40)
    model = fit_briefly(MultiscaleRegressor, rows, values, 3, max_iter=3, **setting)
    model.save(path)
    with pytest.raises(ValueError, match=rf"load\(path, {next(iter(setting))}=\.\.\.\)"):
        load(path)
    np.testing.assert_array_equal(load(path, **setting).predict(rows, True), model.predict(rows, True))


def rewrite(path, change):
    with safe_open(path, "numpy") as file:
        arrays, header = {key: file.get_tensor(key).copy() for key in file.keys()}, file.metadata()  # noqa: SIM118
    save_file(arrays, path, change(header))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_bytes(pickle.dumps(fitted("map"))), "not saved by pyro_msgp"),
        (lambda path: rewrite(path, lambda header: {"format": "pt"}), "not saved by pyro_msgp"),
        (lambda path: rewrite(path, lambda header: header | {"format": "99"}), "version 99, from a newer"),
        (
            lambda path: rewrite(path, lambda h: h | {"tree": h["tree"].replace("Gamma", "enable_validation")}),
            "damaged",
        ),
        (lambda path: fitted("map").to_predictor().save(path), "Open it with load_predictor"),
    ],
)
def test_a_bad_file_is_named(spoil, message, path):
    fitted("map").save(path)
    spoil(path)
    with pytest.raises(ValueError, match=message):
        load(path)


def test_a_failed_write_keeps_the_earlier_file(path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    fitted("map").to_predictor().save(path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        fitted("nuts").save(path)
    assert list(path.parent.iterdir()) == [path]
    np.testing.assert_allclose(load_predictor(path).predict(X), fitted("map").predict(X))


def test_a_loaded_model_takes_more_rows(path):
    fitted("map").save(path)
    assert (
        load(path).update(X, y).predict(X, True, include_noise=False)[1] < fitted("map").predict(X, True)[1]
    ).all()


@pytest.mark.parametrize("method", ["map", "nuts"])
def test_a_result_comes_back_without_its_model(method, tmp_path):
    rows, targets = wave(30)
    f = ms.MultiscaleFunction("f", rows, 2)

    def model(rows, targets=None):
        with pyro.plate("data", len(rows)):
            pyro.sample("obs", pyro.distributions.Normal(pyro.deterministic("mean", f(rows), 0), 0.3), obs=targets)

    with short_run():
        result = getattr(ms, f"run_{method}")(model, rows, targets, random_state=0, **BRIEF[method])
        result.save(tmp_path / "result")
        loaded = ms.load(tmp_path / "result")
        assert ms.run_map(model, rows, targets, init=loaded, max_iter=1).samples.keys() == result.samples.keys()
    assert loaded.samples.keys() == result.samples.keys()
    assert ms.to_arviz(loaded)["posterior"].equals(ms.to_arviz(result)["posterior"])
    assert str(ms.diagnose(loaded)) == str(ms.diagnose(result))
    assert len(ms.plots.plot_basis(loaded).lines) == 2
