"""Every public path on a second device: CUDA if there is one, and always a stand-in."""

import contextlib
import itertools
import re
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from second_device import COUNTS, second_device
from support import BRIEF, Cauchy, bumps, fit_briefly, short_run, slow, wave

import pyro_msgp as ms
from pyro_msgp._core.isolation import seeded
from pyro_msgp._infer.lockstep import Together
from pyro_msgp._infer.map import find_mode
from pyro_msgp._model.auto_prior import log_prior_m

X, y = wave(40, d=2)
KERNELS = [ms.GaussianKernel(1.0), ms.MaternKernel(1.0), Cauchy(1.0)]
SUM = ms.GaussianKernel(2.0).on(0) * ms.PeriodicKernel(1.0, period=3.0).on(1) + ms.MaternKernel(1.0)


@pytest.fixture(params=["stand-in", "cuda"][: 1 + torch.cuda.is_available()])
def device(request):
    with second_device() if request.param == "stand-in" else contextlib.nullcontext("cuda") as device, short_run():
        yield device


def test_the_stand_in_refuses_to_mix():
    with second_device() as device:
        assert (X.to(device) * torch.tensor(2.0)).sum().item() == pytest.approx(2 * X.sum())
        with pytest.raises(RuntimeError, match="same device"):
            X.to(device) + X
        with pytest.raises((RuntimeError, TypeError)):
            X.to(device).numpy()


@pytest.mark.parametrize(
    "options",
    [
        *({"kernel": kernel} for kernel in KERNELS),
        {"kernel": ms.PeriodicKernel(1.0, period=5.0), "basis": "wrapped"},
        {"basis": "rotated", "objective": "tight"},
        {"kernel": SUM, "trend": "linear", "objective": "tight", "noise": "varying"},
        {"priors": {"lengthscale": dist.Gamma(2.0, 2.0), "sigma": dist.LogNormal(0.0, 1.0), "variance": 1.0}},
        *({"likelihood": name} for name in ("student_t", "poisson", "bernoulli")),
    ],
)
def test_the_log_density(options, device):
    targets = (y > 0).double()
    found = []
    for place in ("cpu", device):
        data = X.to(place), targets.to(place)
        density = ms.log_density(ms.MultiscaleModel(data[0], 3, **options), *data)
        value, gradient = density.value_and_gradient(density.start + 0.1)
        found.append((value, gradient.cpu()))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("run", "options"),
    [
        (ms.run_map, {"max_iter": 2}),
        slow(ms.run_svi, BRIEF["svi"]),
        slow(ms.run_nuts, BRIEF["nuts"] | {"max_tree_depth": 1}),
    ],
)
@pytest.mark.medium
def test_a_model_of_ones_own_with_a_prior_on_the_cpu(run, options, device):
    f = ms.MultiscaleFunction("f", X.to(device), 1, priors={"centers": X[:1]}, basis="tied")

    def model(X, y):
        noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
        pyro.sample("obs", dist.Normal(f(X), noise.to(X)).to_event(1), obs=y)

    result = run(model, X.to(device), y.to(device), init={"noise": 0.3}, random_state=0, **options)
    assert result.samples["f.weights"].device.type == torch.device(device).type
    if run is not ms.run_map:
        assert np.isfinite(ms.to_arviz(result)["posterior_predictive"]["obs"]).all()


@pytest.mark.parametrize("options", [{}, slow({"likelihood": "poisson"}), slow({"inference": "svi"})])
def test_the_regressor(options, device, tmp_path):
    counts = y.abs().round() if "likelihood" in options else y
    model = fit_briefly(ms.MultiscaleRegressor, X, counts, 2, device=device, max_iter=3, **options)
    model.save(tmp_path / "model")
    for other in (ms.load(tmp_path / "model"), ms.load(tmp_path / "model", device)):
        np.testing.assert_allclose(model.predict(X, True), other.predict(X, True), atol=1e-9)
        np.testing.assert_allclose(*(each.log_predictive_density(X, counts) for each in (model, other)))
    assert np.isfinite(model.sample_y(X, 2)).all()
    if not options:
        assert np.isfinite(model.sample_functions()[0](X.numpy())).all()
        assert np.isfinite(model.update(X, y).predict(X, return_cov=True)[1]).all()


@pytest.mark.parametrize("options", [{"inference": "jump", "num_chains": 1}, slow({"inference": "map"})])
def test_a_fit_that_finds_its_size(options, device):
    rows, targets = bumps(60)
    model = fit_briefly(ms.MultiscaleRegressor, rows, targets, None, device=device, **options)
    assert model._result.posterior.weights.device.type == torch.device(device).type
    assert np.isfinite([*model.predict(rows[:2], True), model.local_lengthscale(rows[:2])[:, 0]]).all()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"kernel": SUM, "trend": "linear"}, {"noise": "varying", "n_basis": 4}])
def test_sums_varying_noise_and_gaps(options, device):
    table = pd.DataFrame(X.numpy()).mask(np.eye(40, 2, dtype=bool))
    targets = (X[:, 0] + 0.05 * y * (3 * X[:, 1]).exp()).numpy()
    cpu, other = (
        ms.MultiscaleRegressor(device=place, max_iter=3, random_state=0, **options).fit(table, targets)
        for place in ("cpu", device)
    )
    assert other.noise_ == options.get("noise", "constant")
    for each in (other, other.to_predictor()):
        np.testing.assert_allclose(each.predict(table, True), cpu.predict(table, True), rtol=0.05, atol=0.05)
    assert np.isfinite([other.sample_y(table)[:, 0], other.log_predictive_density(table, targets)]).all()


def test_gauss_newton(device):
    def loss(place):
        data = X.to(place), y.to(place)
        model = ms.MultiscaleModel(data[0], 3, basis="rotated")
        return ms.run_map(model, *data, init={"variance": 1.0}, optimizer="gauss_newton", max_iter=2).losses[-1]

    assert loss(device) == pytest.approx(loss("cpu"), abs=0.01)


@pytest.mark.parametrize("kind", [slow(ms.MultiscaleClassifier), ms.MultiscaleSVC, ms.MultiscaleKernelRidge])
@pytest.mark.slow
def test_the_other_estimators(kind, device):
    labels = y.round().clamp(-1, 1).numpy()
    fits = [kind(2, max_iter=3, random_state=0, device=place).fit(X, labels) for place in ("cpu", device)]
    np.testing.assert_allclose(*(fit.predict(X) for fit in fits), atol=1e-6)


@pytest.mark.parametrize("run", [slow(ms.run_map), ms.run_nuts])
def test_a_function_that_finds_its_size_is_sampled_on_the_host(run, device, caplog):
    rows, targets = (torch.as_tensor(each).to(device) for each in bumps(60))
    f = ms.MultiscaleFunction("f", rows, "auto")

    def model(X, y=None):
        level = pyro.sample("level", dist.Normal(targets.new_zeros(()), 1.0))
        pyro.sample("y", dist.Normal(level + f(X), targets.new_tensor(0.1)).to_event(1), obs=y)

    options = {"max_iter": 2} if run is ms.run_map else {"num_chains": 1, "num_warmup": 30, "num_samples": 8}
    result = run(model, rows, targets, random_state=0, **options)
    assert "on the CPU" in caplog.text
    drawn = pyro.infer.Predictive(model, result.samples)(rows)["y"]
    assert drawn.device == targets.device
    assert (drawn.mean(0) - targets).std() < 0.7 * targets.std()


@pytest.mark.medium
@pytest.mark.parametrize("run", [ms.run_svi, ms.run_nuts])
def test_a_sample_of_many_rows_and_chains_in_one_batch(run, device, monkeypatch, caplog):
    monkeypatch.setattr("pyro_msgp._infer.many_rows.SEARCHED", 100)
    monkeypatch.setattr("pyro_msgp._infer.svi._TEST_DRAWS", 200)
    targets = torch.linspace(0, 4, 400, dtype=torch.float64).to(device)

    def model(y):
        level = pyro.sample("level", dist.Normal(y.new_zeros(()), y.new_ones(())))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(level, y.new_ones(())), obs=y)

    options = {"num_chains": 3, "num_warmup": 20} if run is ms.run_nuts else {}
    result = run(model, targets, num_samples=30, random_state=0, **options)
    assert result.density.rows is not None
    assert not caplog.text
    assert result.samples["level"].mean().item() == pytest.approx(2, abs=0.04)


def counts_of_an_iteration(driver, n):
    """The least of a few iterations, since a line search may take further steps. That of NUTS is one gradient."""
    seen = []
    with second_device() as device, short_run():
        data = [each.to(device) for each in wave(n, d=2)]
        model = ms.MultiscaleModel(data[0][:40], 3, y=data[1][:40])
        options = {"init": {"variance": 1.0}, "max_iter": 4, "callback": lambda state: seen.append(COUNTS.copy())}
        if driver.startswith("nuts"):
            density = ms.log_density(model, *data, jacobian=True)
            for _ in range(3):
                Together(density)(np.tile(density.start.cpu().numpy(), (4 if "chains" in driver else 1, 1)))
                seen.append(COUNTS.copy())
        elif driver == "svi":
            with mock.patch("pyro_msgp._infer.svi.find_mode", partial(find_mode, max_iter=1)):
                ms.run_svi(model, *data, num_samples=2, random_state=0, **options)
        else:
            ms.run_map(model, *data, optimizer=driver, random_state=0, **options)
    steps = [after - before for before, after in itertools.pairwise(seen)]
    return {name: min(step[name] for step in steps) for name in ("reads", "operations")}


@pytest.mark.medium
@pytest.mark.parametrize(
    ("driver", "reads", "operations"),
    [
        ("lbfgs", 6, 480),
        ("gauss_newton", 14, 1000),
        ("svi", 8, 680),
        ("nuts", 6, 480),
        ("nuts, four chains", 6, 600),
    ],
)
def test_the_host_reads_no_more_for_more_chunks(driver, reads, operations, monkeypatch):
    monkeypatch.setattr("pyro_msgp._core.dataset._DEVICE_NUMBERS", 1)
    few, many = counts_of_an_iteration(driver, 2 * 2048), counts_of_an_iteration(driver, 6 * 2048)
    assert many["operations"] > few["operations"], "The rows must come in more chunks."
    assert many["reads"] == few["reads"] <= reads
    assert few["operations"] <= operations


@pytest.mark.medium
def test_the_benchmark_for_a_gpu_runs():
    script = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
    printed = subprocess.check_output([sys.executable, script, "--device", "cpu", "--share", "0.001"], text=True)
    seconds = [float(line.split("|")[2]) for line in printed.splitlines() if "rows" in line]
    assert len(seconds) == 6
    assert min(seconds) > 0


def test_check_pair(device):
    basis = ms.GaussianBasis(X[:3].to(device), 1.5)
    assert max(ms.check_pair(ms.GaussianKernel(torch.ones(2).double().to(device)), basis).values()) < 1e-3


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_peaks_load_whatever_the_device(device):
    path = Path(__file__).parents[1] / "released" / "format_3" / "others" / "peaks.safetensors"
    np.testing.assert_array_equal(ms.load(path, device).predict([0.0]), ms.load(path).predict([0.0]))


def test_score_takes_targets_on_the_device(device):
    for kind, targets in [(ms.MultiscaleKernelRidge, y), (ms.MultiscaleSVC, (y > 0).long())]:
        model = kind(2, max_iter=2, random_state=0).fit(X, targets)
        assert model.score(X, targets.to(device), y.abs().to(device)) == model.score(X, targets, y.abs())


def test_a_prior_on_the_number_of_basis_functions_may_live_there(device):
    found, expected = (log_prior_m(dist.Poisson(torch.tensor(3.0).to(place)), 9) for place in (device, "cpu"))
    np.testing.assert_allclose(found, expected)


def test_data_on_the_device_are_no_cpu_model_whatever_the_priors(device):
    targets = y.to(device)

    def model():
        pyro.sample("y", dist.Normal(pyro.sample("level", dist.Normal(0.0, 1.0)).to(targets), 1.0), obs=targets)

    with warnings.catch_warnings(action="error", category=UserWarning), short_run():
        assert ms.run_nuts(model, max_tree_depth=1, **BRIEF["nuts"]).engine == "torch"


def test_no_median_along_a_dimension_is_torchs():
    """It has no deterministic version on a GPU."""
    sources = (path.read_text("utf-8") for path in Path(ms.__file__).parent.rglob("*.py"))
    assert not [found for source in sources for found in re.findall(r"(?<!np)\.(?:nan)?median\([^)]", source)]


@needs_gpu
def test_deterministic_algorithms(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        assert np.isfinite(fit_briefly(ms.MultiscaleRegressor, X, y, 2, device="cuda").predict(X)).all()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_dropout_is_seeded_without_touching_any_global_generator(place):
    def states():
        return [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]

    before, draws = states(), []
    for _ in range(2):
        with seeded(0), mock.patch("torch.cuda.manual_seed_all", side_effect=AssertionError):
            draws.append(torch.nn.functional.dropout(X.to(place)))
    torch.testing.assert_close(*draws)
    torch.testing.assert_close(states(), before)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_two_spellings_of_a_device_share_one_generator(place):
    with seeded(0):
        assert not torch.equal(torch.randn(5, device=place), torch.randn(5, device=f"{place}:0"))


@pytest.mark.parametrize("default", ["meta", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(
    "fit",
    [
        lambda: fit_briefly(ms.MultiscaleRegressor, *bumps(60), None, "jump"),
        lambda: fit_briefly(ms.MultiscaleRegressor, *bumps(60), None, "jump", likelihood="student_t"),
        lambda: fit_briefly(ms.MultiscaleRegressor, X, y, 2, kernel=SUM, max_iter=2),
        lambda: ms.MultiscalePeaks(num_chains=1, num_samples=8, num_warmup=8, random_state=0).fit(*bumps(60)),
    ],
    ids=["jump", "stand-in", "sum", "peaks"],
)
@pytest.mark.medium
def test_a_default_device_changes_nothing(fit, default):
    with short_run():
        expected = fit()
        rows = X[:, : getattr(expected, "n_features_in_", 1)]
        with torch.device(default):
            found = fit().predict(rows, True)
    np.testing.assert_array_equal(found, expected.predict(rows, True))


@needs_gpu
def test_a_model_that_is_written_for_the_default_device():
    with torch.device("cuda"), short_run():
        result = ms.run_nuts(lambda: pyro.sample("x", dist.Normal(0.0, 1.0)), **BRIEF["nuts"])
    assert result.samples["x"].is_cuda
