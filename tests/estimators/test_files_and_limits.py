"""Permissions, unusual arrays, settings that make no sense, and work that would not fit in memory."""

import contextlib
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
from support import bumps, fit_briefly, short_run
from tqdm import tqdm

import pyro_msgp as ms
from pyro_msgp._infer.workers import side_by_side
from pyro_msgp._native.vectors import Progress
from pyro_msgp._peaks.chains import PeakChain

X, y = bumps(60)
PEAKS = {"num_chains": 1, "num_warmup": 10, "num_samples": 30, "random_state": 0}


@pytest.fixture(scope="module")
def model():
    return fit_briefly(ms.MultiscaleRegressor, X, y, 3, objective="tight")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such permissions")
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_writing_over_a_file_keeps_its_permissions(model, mode, tmp_path):
    for write in (model.save, model.to_predictor().save, model.to_predictor().to_onnx):
        (path := tmp_path / "file").touch()
        path.chmod(mode)
        write(path)
        assert path.stat().st_mode & 0o777 == mode


@pytest.mark.parametrize("dtype", [">f8", ">f4", ">i4", np.longdouble, np.float16])
def test_arrays_of_any_byte_order_and_precision_are_saved(dtype, tmp_path):
    centers, one = np.array([[-2], [0], [2]], dtype), np.ones(1, dtype)[0]
    model = fit_briefly(
        ms.MultiscaleClassifier, X, (y > 0.3).astype(dtype), 3, centers=centers, priors={"variance": one}
    )
    model.save(tmp_path / "model")
    loaded = ms.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.centers, centers)
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        *(
            (ms.MultiscaleRegressor, {name: value})
            for name, value in {
                "engine": "nonsense",
                "guide": "nonsense",
                "num_chains": -3,
                "num_samples": 0,
                "num_warmup": 1.5,
                "batch_size": -1,
                "target_accept": 2,
                "n_jobs": 0,
                "warm_start": "no",
                "time_limit": -1,
            }.items()
        ),
        (ms.MultiscaleClassifier, {"max_iter": 0, "inference": "nuts"}),
        (ms.MultiscaleKernelRidge, {"epsilon": -1}),
        (ms.MultiscalePeaks, {"n_jobs": "all"}),
    ],
)
def test_a_setting_that_makes_no_sense_is_refused_even_if_unused(kind, setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} must be"):
        kind(**setting).fit(X, y > 0.3)


MANY = np.random.default_rng(0).normal(size=(3000, 2)), np.arange(3000) % 1000


@pytest.mark.parametrize(
    ("work", "name"),
    [
        (lambda _: ms.MultiscaleClassifier().fit(*MANY), "classes in y=1000"),
        (lambda _: ms.MultiscaleSVC().fit(*MANY), "classes in y=1000"),
        (lambda _: ms.MultiscaleFunction("f", X, 3, n_outputs=10**9), "n_outputs"),
        (lambda _: ms.run_nuts(ms.MultiscaleModel(X, 1), X, y, num_samples=10**12), "num_samples"),
        (lambda _: ms.run_nuts(ms.MultiscaleModel(X, 1), X, y, num_chains=10**10), "num_chains"),
        (lambda _: ms.run_svi(ms.MultiscaleModel(X, 1), X, y, num_samples=2 * 10**8), "num_samples"),
        (lambda _: ms.MultiscaleRegressor(inference="jump", num_warmup=10**6).fit(X, y), "num_warmup"),
        (lambda _: ms.MultiscalePeaks(baseline_degree=10**5).fit(X, y), "baseline_degree"),
        (lambda _: ms.MultiscalePeaks(baseline_degree=10**12).fit(X, y), "baseline_degree"),
        (lambda model: model.sample_y(X, 10**9), "n_samples"),
        (lambda model: model.sample_functions(10**9), "n_samples"),
    ],
)
def test_work_that_would_not_fit_in_memory_is_refused_by_name(work, name, model):
    with pytest.raises(ValueError, match=f"{name}.* GB of memory"):
        work(model)


def test_the_local_lengthscale_is_the_same_in_chunks(model, monkeypatch):
    whole = model.local_lengthscale(X)
    monkeypatch.setattr("pyro_msgp._predict.local_scale._ROWS", 7)
    np.testing.assert_allclose(model.local_lengthscale(X), whole)


def test_an_interrupted_refit_of_peaks_keeps_the_earlier_one(monkeypatch):
    with short_run():
        fit = ms.MultiscalePeaks(**PEAKS).fit(X, y)
    before, advance = fit.predict(X), PeakChain.advance

    def cut_short(chain, until):
        if until > 25:
            raise KeyboardInterrupt
        advance(chain, until)

    monkeypatch.setattr(PeakChain, "advance", cut_short)
    with (
        pytest.warns(UserWarning, match="interrupted"),
        pytest.raises(KeyboardInterrupt, match="interrupted_fit_"),
    ):
        fit.fit(X, y + 5)
    np.testing.assert_array_equal(fit.predict(X), before)
    assert fit.interrupted_fit_.predict(X).mean() > 4


def test_each_chains_thread_limits_blas_itself(monkeypatch):
    limited = []
    monkeypatch.setattr(
        "pyro_msgp._infer.workers.one_blas_thread",
        lambda: limited.append(threading.get_ident()) or contextlib.nullcontext(),
    )
    ran = []
    side_by_side([lambda: ran.append(threading.get_ident())] * 2, [Progress()] * 2, 2, tqdm(disable=True))
    assert set(ran) <= set(limited) - {threading.get_ident()}


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_file_is_mapped_when_the_chains_folder_is_removed(monkeypatch):
    mapped, remove = [], tempfile.TemporaryDirectory.cleanup

    def cleanup(folder):
        mapped.append(folder.name in Path("/proc/self/maps").read_text())
        remove(folder)

    monkeypatch.setattr(tempfile.TemporaryDirectory, "cleanup", cleanup)
    with short_run():
        ms.run_nuts(ms.MultiscaleModel(X, 1), X, y, engine="torch", num_chains=1, num_warmup=2, num_samples=2)
    assert mapped == [False]
