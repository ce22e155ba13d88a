"""Native code is the model's own density, or the user is told why there is none."""

import contextlib
import itertools
import subprocess
import sys
import warnings
from unittest import mock

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from support import assert_moments, randn, short_run, tensor, wave

from pyro_msgp import MaternKernel, MultiscaleFunction, MultiscaleModel, log_density, run_map, run_nuts, run_svi
from pyro_msgp._density.engine import Compiled
from pyro_msgp._native import jit
from pyro_msgp._native.marks import NotCompilable
from pyro_msgp._native.stand_ins import STAND_INS
from pyro_msgp._runtime.arviz_data import import_arviz
from pyro_msgp._runtime.chains import r_hat_and_ess

X, y = wave()
TINY = {"num_chains": 1, "num_warmup": 5, "num_samples": 5, "max_tree_depth": 2, "random_state": 0}
T = torch.linspace(-1, 1, 9, dtype=torch.float64)


def with_factor(function):
    def model():
        pyro.factor("extra", function(pyro.sample("z", dist.Normal(tensor([0.0, 0.0]), 1.0).to_event(1))))

    return model


def caught(z):
    try:
        return torch.linalg.cholesky((3 - z[0]).view(1, 1)).sum()
    except torch.linalg.LinAlgError:
        return z[0]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda z: z[0] if z[0] > 9 else z[1], r"branches on a latent value.*test_engine.py:\d+ .*z\[0\] > 9"),
        (lambda z: 0 * z[0] + z[1].item(), "Python number"),
        (lambda z: z[0] * (z.tolist()[0] > 9), "through tolist"),
        (lambda z: z[0] * (z.detach().numpy()[0] > 9), "through numpy"),
        (lambda z: z[0] + torch.tensor([z[0].detach(), z[1].detach()]).sum(), "copies latent values"),
        (lambda z: T[z[0] + 9 > T].sum() * z[1], "shape depends"),
        (lambda z: T[z[0].clamp(0, 1).long()] * z[1], "index or a shape|Python number"),
        (lambda z: z[0] + 1e-9 * torch.rand(()), "random numbers with rand"),
        (lambda z, noise=np.random.default_rng(0): z[0] + noise.normal(), "outside torch"),  # noqa: B008
        (caught, "catches the error.*cholesky"),
        (lambda z: torch.linalg.eigvalsh(z.diag()).sum(), "linalg_eigh"),
    ],
)
def test_a_model_that_is_not_static_gets_one_warning(function, cause):
    with pytest.raises(ValueError, match=f"cannot be compiled.*({cause})"):
        run_nuts(with_factor(function), engine="native", **TINY)
    with pytest.warns(UserWarning) as seen:  # noqa: PT030
        assert run_nuts(with_factor(function), **TINY).engine == "torch"
    (warning,) = [each for each in seen if "runs in torch" in str(each.message)]
    assert warning.filename == __file__


def test_a_recording_that_is_wrong_only_in_the_tails_is_found_after_the_run():
    class Wall(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            # This way out of torch is hidden from the recorder.
            with torch._C.DisableTorchFunction():
                return z.new_tensor(-50.0 * (z.tolist()[0] > 1.5))

        @staticmethod
        def backward(ctx, _):
            return torch.zeros(2, dtype=torch.float64)

    with pytest.raises(ValueError, match="at another point"):
        run_nuts(with_factor(Wall.apply), engine="native", random_state=0)


@pytest.mark.parametrize(
    ("rounding", "error", "passes"), [(0.003, 0.005, True), (0.0, 0.005, False), (1.0, 0.1, False)]
)
def test_a_recording_may_differ_by_the_models_own_rounding(rounding, error, passes):
    density = log_density(with_factor(lambda z: rounding * torch.sin(1e15 * z.detach()).sum()))
    program = Compiled.of(density, density.start).program
    shifted = Compiled(density, lambda z: (program(z)[0] + error, program(z)[1]))
    with contextlib.nullcontext() if passes else pytest.raises(NotCompilable, match="at another point"):
        shifted.check([density.start + 0.3])


def own_model():
    f = MultiscaleFunction("f", X, 3, zero_mean=True)
    return lambda X, y: pyro.sample("obs", dist.Poisson(f(X).exp()).to_event(1), obs=y.abs().round())


@pytest.mark.parametrize(
    "model",
    [
        *(MultiscaleModel(X, 3, objective=name) for name in ("evidence", "fitc", "vfe", "tight")),
        *(MultiscaleModel(X, 3, basis=name) for name in ("rotated", "tied")),
        MultiscaleModel(X, 3, collapsed=False, likelihood="student_t"),
        MultiscaleModel(X, 3, kernel=MaternKernel(1.0), basis="kernel"),
        own_model(),
    ],
)
def test_our_models_compile(model):
    density = log_density(model, X, y, jacobian=True)
    compiled = Compiled.of(density, density.start)
    with pyro.validation_enabled(False):
        for z in randn(3, len(density.start)):
            torch.testing.assert_close(compiled(z), density.value_and_gradient(z), rtol=1e-6, atol=1e-6)
    assert np.isnan(compiled(torch.full_like(density.start, 1e4))[0])


def test_the_fast_path_gives_way_to_the_recorder():
    X, y = wave(9000)
    density = log_density(MultiscaleModel(X, 8, objective="vfe"), X, y)
    z = density.start + 0.1
    torch.testing.assert_close(
        Compiled.of(density, density.start)(z), density.value_and_gradient(z), rtol=1e-5, atol=1e-4
    )


def test_both_engines_and_any_number_of_jobs_give_the_same_draws():
    model, options = with_factor(lambda z: -(z[0] * z[1]).square()), TINY | {"num_chains": 3, "max_tree_depth": 5}
    with short_run():
        one, three = (run_nuts(model, **options, n_jobs=jobs) for jobs in (1, 3))
        plain = run_nuts(model, **options, n_jobs=1, engine="torch")
    assert (one.engine, plain.engine) == ("native", "torch")
    assert torch.equal(one.samples["z"], three.samples["z"])
    torch.testing.assert_close(one.samples["z"], plain.samples["z"])


def test_a_second_run_compiles_nothing_yet_sees_new_data():
    data = tensor([1.0, 2.0])
    model = with_factor(lambda z: -50 * (z - data).square().sum())
    run_nuts(model, random_state=0)
    data += 3
    with mock.patch.object(jit, "_compiled", side_effect=AssertionError):
        draws = run_nuts(model, random_state=0).samples["z"]
    assert_moments(draws, data * 100 / 101, torch.eye(2).double() / 101, effective=1500)


def test_an_error_of_the_model_comes_out_of_the_sampler():
    calls = itertools.count()
    with pytest.raises(ZeroDivisionError):
        run_nuts(with_factor(lambda z: z[0] * (1 // (next(calls) < 150))), engine="torch", num_chains=1)


@pytest.mark.parametrize("size", [5, 600])
def test_a_normal_with_scales_far_apart(size):
    """The larger one has a diagonal metric."""
    scale = torch.logspace(-3, 3, size, dtype=torch.float64)
    result = run_nuts(lambda: pyro.sample("x", dist.Normal(scale, scale).to_event(1)), random_state=0)
    white = result.samples["x"] / scale - 1
    assert white.mean(0).abs().max() < 0.09
    assert white.var().item() == pytest.approx(1, abs=0.12 / size**0.5)
    assert result.stats["n_steps"].mean() < 32


def test_skewed_and_heavy_tails():
    def model():
        pyro.sample("gamma", dist.Gamma(tensor(0.7), 2.0))
        pyro.sample("t", dist.StudentT(tensor(3.0)))
        pyro.sample("shares", dist.Dirichlet(tensor([0.8, 2.0, 5.0])))

    draws = run_nuts(model, num_samples=10_000, random_state=0).samples
    found = draws["gamma"], draws["t"], draws["shares"][:, 0]
    for values, truth in zip(found, [stats.gamma(0.7, scale=0.5), stats.t(3), stats.beta(0.8, 7)], strict=True):
        assert stats.kstest(values[::8], truth.cdf).pvalue > 1e-3


def test_eight_schools():
    effects, errors = tensor([28, 8, -3, 7, -1, 1, 18, 12]), tensor([15, 10, 16, 11, 9, 11, 10, 18])

    def model():
        mu, tau = (
            pyro.sample("mu", dist.Normal(tensor(0.0), 5.0)),
            pyro.sample("tau", dist.HalfCauchy(tensor(5.0))),
        )
        with pyro.plate("schools", 8):
            pyro.sample(
                "obs", dist.Normal(mu + tau * pyro.sample("z", dist.Normal(0 * mu, 1)), errors), obs=effects
            )

    draws = run_nuts(model, num_samples=5000, random_state=0, engine="native").samples
    first = draws["mu"] + draws["tau"] * draws["z"][:, 0]
    # The reference posterior of posteriordb, "eight_schools-eight_schools_noncentered".
    assert [draws["mu"].mean(), draws["tau"].mean(), first.mean()] == pytest.approx([4.41, 3.60, 6.15], abs=0.2)
    assert [draws["mu"].std(), draws["tau"].std(), first.std()] == pytest.approx([3.31, 3.20, 5.62], abs=0.25)


@pytest.mark.medium
def test_map_and_svi_compile_when_it_repays():
    model = MultiscaleModel(X, 3)
    fast = run_map(model, X, y, random_state=0, tol=1e-7)
    with mock.patch("pyro_msgp._density.engine.MAX_VALUES", 0):
        plain = run_map(model, X, y, random_state=0, tol=1e-7)
    assert (fast.engine, plain.engine) == ("native", "torch")
    assert fast.losses[-1] == pytest.approx(plain.losses[-1], abs=1e-4)
    with short_run():
        assert run_svi(model, X, y, random_state=0, max_iter=50, num_samples=5).engine == "native"


@pytest.mark.slow
def test_numba_and_arviz_are_not_loaded_before_they_are_needed():
    script = """import sys, pyro, pyro_msgp
pyro_msgp.run_nuts
assert 'numba' not in sys.modules
pyro_msgp.run_nuts(lambda: pyro.sample('x', pyro.distributions.Normal(0.0, 1.0)), random_state=0)
assert not {'arviz', 'torch._dynamo'} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("chains", "n", "memory"), [(4, 1000, 0.9), (2, 101, -0.5), (3, 9, 0.0), (4, 60, 0.999)])
def test_r_hat_and_ess_are_those_of_arviz(chains, n, memory):
    draws = np.random.default_rng(n).normal(size=(6, chains, n))
    for k in range(1, n):
        draws[..., k] += memory * draws[..., k - 1]
    draws[0], draws[1, 0] = draws[0].round(), 4 * draws[1, 0]
    arviz = import_arviz()
    np.testing.assert_allclose(r_hat_and_ess(draws), [list(map(f, draws)) for f in (arviz.rhat, arviz.ess)], 0.01)


def slope_of(z):
    x = T.clone().requires_grad_()
    return torch.autograd.grad((z[0] * x).sin().sum(), x, create_graph=True)[0].sum()


@pytest.mark.parametrize(
    "function",
    [
        lambda z: z.sigmoid().prod(axis=0),
        lambda z: torch.prod(z.sigmoid(), 0, keepdims=True).sum(),
        lambda z: ((1 - (z > 0.1).cumprod(0)) * z.sin()).sum(),
        lambda z: z[:0].mean().nan_to_num() + z[0],
        lambda z: torch.prod(input=z.sigmoid()),
        lambda z: torch.linalg.solve(A=z.exp().diag(), B=z).sum().tanh(),
        slope_of,
    ],
)
def test_a_model_that_runs_in_torch_runs_here(function):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        result = run_nuts(with_factor(function), **TINY)
    assert sum("runs in torch" in str(each.message) for each in said) == (result.engine == "torch")
    assert result.samples["z"].shape == (5, 2)


def test_a_recording_that_fails_where_the_model_does_not_is_found(monkeypatch):
    monkeypatch.setitem(STAND_INS, torch.tanh, lambda x: torch.where(x < 1, x.tanh(), torch.nan))
    with pytest.raises(ValueError, match="recording fails at a point"):
        run_nuts(with_factor(lambda z: -torch.tanh(z).square().sum()), engine="native", random_state=0)


def test_a_float32_model_with_an_offset_compiles():
    x = torch.linspace(0, 1, 1000)
    y = 1e5 + 2 * x + torch.randn(1000)

    def model():
        a, b = pyro.sample("a", dist.Normal(1e5, 10.0)), pyro.sample("b", dist.Normal(0.0, 10.0))
        pyro.sample("y", dist.Normal(a + b * x, 1.0).to_event(1), obs=y)

    assert run_nuts(model, engine="native", random_state=0).samples["b"].mean() == pytest.approx(2, abs=0.4)


@pytest.mark.parametrize(
    ("breakage", "cause"),
    [
        ("sys.modules['numba'] = None", "cannot be compiled on this machine"),
        ("import llvmlite.binding as b; b.check_jit_execution = lambda: open('/no/such/file')", "on this machine"),
    ],
    ids=["no numba", "no executable memory"],
)
@pytest.mark.medium
def test_a_machine_that_cannot_compile_falls_back(breakage, cause):
    script = f"""import sys, warnings, numpy as np, pyro
{breakage}
from pyro_msgp import MultiscaleRegressor, run_nuts
with warnings.catch_warnings(record=True) as said:
    warnings.simplefilter("always")
    model = lambda: pyro.sample("x", pyro.distributions.Normal(3.0, 1.0))
    result = run_nuts(model, num_chains=1, num_warmup=50, num_samples=100, random_state=0)
    assert result.engine == "torch" and abs(result.samples["x"].mean() - 3) < 0.7
    X = np.linspace(-3, 3, 60)[:, None]
    y = np.sin(X[:, 0]) + np.random.default_rng(0).normal(0, 0.1, 60)
    assert MultiscaleRegressor(random_state=0).fit(X, y).score(X, y) > 0.95
assert sum({cause!r} in str(each.message) for each in said) == 2, said"""
    subprocess.run([sys.executable, "-c", script], check=True)
