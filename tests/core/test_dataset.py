"""Many rows, mapped files, and several processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import fit_briefly, slow, wave
from torch.utils._python_dispatch import TorchDispatchMode

from pyro_msgp import GaussianBasis, GaussianKernel, MultiscaleRegressor
from pyro_msgp._core import dataset
from pyro_msgp._objectives import fast_path as moments
from pyro_msgp._objectives import gaussian_noise as objectives
from pyro_msgp._rkhs.features import FeatureMap


class LargestNewTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not operation.is_view:
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize("objective", ["evidence", "fitc", "vfe", "tight"])
@pytest.mark.medium
def test_a_mapped_file_is_read_in_pieces(objective, tmp_path, monkeypatch):
    X, y = (a.float().numpy() for a in wave(300_000))
    np.save(tmp_path / "X.npy", X), np.save(tmp_path / "y.npy", y)
    mapped = [np.load(tmp_path / name, mmap_mode="r") for name in ("X.npy", "y.npy")]
    # The limits are shrunk, so that these rows are many.
    monkeypatch.setattr(dataset, "row_chunks", lambda n, *_: (slice(k, k + 20_000) for k in range(0, n, 20_000)))
    for name, module in list(sys.modules.items()):
        if name.startswith("pyro_msgp.") and "SAMPLE" in vars(module):
            monkeypatch.setattr(module, "SAMPLE", 100)
    monkeypatch.setattr(dataset, "COPIED_VALUES", 0)
    monkeypatch.setattr(moments, "KEPT_VALUES", 0)
    with LargestNewTensor() as largest:
        regressor = fit_briefly(MultiscaleRegressor, *mapped, 2, objective=objective, basis="tied", max_iter=2)
    assert 20_000 < largest.size < len(X) / 2
    held = {
        key: value[0]
        for key, value in regressor._result.posterior.draws.items()
        if key not in ("weights", "sigma_ratio", "sigma")
    }
    del held["intercept"]
    monkeypatch.undo()
    whole = fit_briefly(MultiscaleRegressor, X.astype(float), y, 2, objective=objective, basis="tied", priors=held)
    np.testing.assert_allclose(regressor.predict(mapped[0][:50]), whole.predict(X[:50]), atol=1e-5)


@pytest.mark.parametrize("objective", ["evidence", "fitc", "vfe", "tight"])
def test_autograd_keeps_nothing_that_grows_with_the_rows(objective, monkeypatch):
    monkeypatch.setattr(objectives, "_MANY_VALUES", 3000)
    monkeypatch.setattr(moments, "KEPT_VALUES", 3000)

    def kept(n):
        (X, y), sizes = wave(n), []
        span = FeatureMap(GaussianKernel(1.0), GaussianBasis(X[:3].clone().requires_grad_(), 1.0, "height"))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            objectives.collapse(span, dataset.Dataset(X, y), y.new_tensor(0.3), objective, y.new_tensor(0.0))
        return sum(sizes)

    assert kept(25_000) == kept(50_000) < 1000


@pytest.mark.medium
def test_float32_results():
    regressor = fit_briefly(MultiscaleRegressor, *wave(), 3, dtype=torch.float32)
    results = [*regressor.predict([[0.0]], True), regressor.centers_, regressor.sample_y([[0.0]])]
    assert {each.dtype for each in results} == {np.dtype("float32")}
    with pytest.raises(ValueError, match="float32 or float64"):
        regressor.set_params(dtype="int8").fit(*wave())


def test_distributed_needs_a_process_group():
    with pytest.raises(ValueError, match="torchrun"):
        MultiscaleRegressor(3, distributed=True).fit(*wave())


@pytest.mark.parametrize("n_rows", [600, slow(14_000)])
@pytest.mark.medium
def test_two_processes_match_one(n_rows, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    options = f"--nproc-per-node 2 --master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port {port}".split()
    script = Path(__file__).with_name("two_processes.py")
    command = [sys.executable, "-m", "torch.distributed.run", *options, script, tmp_path, str(n_rows)]
    done = subprocess.run(
        command,
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(script.parents[1])},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr[-3000:]

    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    for objective in objectives.OBJECTIVES:
        torch.testing.assert_close(first[objective], first[f"{objective} alone"], rtol=1e-8, atol=1e-7)
        torch.testing.assert_close(first[objective], second[objective], rtol=0, atol=0)
    torch.testing.assert_close(first["predictions"], second["predictions"], rtol=0, atol=0)
    torch.testing.assert_close(first["predictions"], first["predictions alone"], rtol=0, atol=0.02)
    assert first["largest message"] <= 128**2
    assert "In process 1: y has NaN in row 3" in first["error"]


@pytest.mark.parametrize("threads", [1, 2])
def test_both_symmetric_products_give_the_plain_sums(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    X, y = wave(3000, d=2)
    data = dataset.Dataset(X, y)
    # The second basis finds the terms that the first has left.
    for centers in (X[:130], X[-130:] + 1):
        values = torch.exp(-((X - centers[:, None]) ** 2).sum(-1))
        stacked = torch.cat([values, torch.stack([torch.ones_like(y), y - 2])])
        found = moments.moments(
            FeatureMap(GaussianKernel(0.5), GaussianBasis(centers, 0.5, "height")), data, y.new_tensor(2.0)
        )
        torch.testing.assert_close(found, stacked @ stacked.T)
