"""Samplers on many rows: in other coordinates, from a sample, in parts, and with their chains in one batch."""

import itertools
import threading
from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import optimize, special, stats
from tqdm import tqdm

from pyro_msgp import MultiscaleFunction, diagnose, log_density, run_nuts, run_svi
from pyro_msgp._core.isolation import isolated
from pyro_msgp._density.density import BoundModel
from pyro_msgp._density.engine import interpreted
from pyro_msgp._infer.chain import Settings
from pyro_msgp._infer.lockstep import Together, in_lockstep
from pyro_msgp._infer.many_rows import guiding_stand_in
from pyro_msgp._infer.map import find_mode
from pyro_msgp._infer.workers import in_processes, in_threads
from pyro_msgp._native.recorder import compile_function
from pyro_msgp._native.sampler import LP, N_STATISTICS


def bump(x, center, sigma, height):
    return height * np.exp(-0.5 * (x - center) ** 2 / sigma)


def bump_rows(n):
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, n)
    return torch.tensor(x)[:, None], torch.tensor(bump(x, 0.5, 0.2, 1.0) + rng.normal(0, 0.1, n))


def in_least_squares_deviations(result, X, y):
    mean, covariance = optimize.curve_fit(
        bump, X[:, 0].numpy(), y.numpy(), [0.5, 0.2, 1.0], np.full(len(y), 0.1), True
    )
    draws = torch.stack([result.samples[f"f.{name}"].ravel() for name in ("centers", "sigma", "weights")], 1)
    return (draws.numpy() - mean) / np.sqrt(covariance.diagonal())


def written(style, X, y, sizes):
    """The model and its arguments. ``sizes`` gets the rows of each run that keeps a graph."""
    f = MultiscaleFunction("f", X, 1)

    def observe(X, y):
        sizes.extend([len(X)] * (mean := f(X)).requires_grad)
        pyro.sample("y", dist.Normal(mean, 0.1), obs=y)

    def with_arguments(X, y):
        with pyro.plate("rows", len(X)):
            observe(X, y)

    def with_a_plate():
        with pyro.plate("rows", len(X), subsample_size=256):
            observe(pyro.subsample(X, event_dim=1), pyro.subsample(y, event_dim=0))

    return (with_a_plate,) if style == "plate" else (with_arguments, X, y)


@pytest.mark.medium
def test_many_rows_take_few_gradients_and_give_the_posterior_of_least_squares():
    X, y = bump_rows(6000)
    result = run_nuts(*written("arguments", X, y, []), num_chains=2, num_warmup=200, random_state=0)
    z = in_least_squares_deviations(result, X, y)
    np.testing.assert_allclose([z.mean(0), z.std(0) - 1], 0, atol=0.15)
    assert result.stats["n_steps"].mean() < 16


@pytest.mark.medium
@pytest.mark.parametrize(("run", "style"), [(run_nuts, "arguments"), (run_svi, "arguments"), (run_svi, "plate")])
def test_a_sample_leads_to_the_posterior_of_all_rows(run, style):
    (X, y), sizes = bump_rows(400_000 if run is run_svi else 45_000), []
    options = {"num_chains": 2, "num_warmup": 200, "num_samples": 500} if run is run_nuts else {}
    result = run(*written(style, X, y, sizes), random_state=0, **options)
    z = in_least_squares_deviations(result, X, y)
    np.testing.assert_allclose([z.mean(0), z.std(0) - 1], 0, atol=0.15)
    assert result.engine == "native"
    assert result.n_observations == len(y)
    if run is run_svi:
        assert max(sizes) < len(y), "No gradient may hold all rows at once."


@pytest.mark.medium
@pytest.mark.parametrize("style", ["arguments", "plate"])
def test_the_parts_of_a_model_add_up_to_it(style, monkeypatch):
    monkeypatch.setattr("pyro_msgp._infer.many_rows.SEARCHED", 500)
    monkeypatch.setattr("pyro_msgp._density.density.row_chunks", lambda *_: [slice(0, 700), slice(700, 9000)])
    model, *arguments = written(style, *bump_rows(2500), [])
    with isolated(0):
        density, mode, _ = find_mode(BoundModel(model, arguments, all_rows=style == "plate"), None, 0, False)
        z, whole = mode + 0.01, replace(density, rows=None)
        assert [share for share, _ in density.parts()] == [0.28, 0.72]
        torch.testing.assert_close(density.value_and_gradient(z), whole.value_and_gradient(z))
        assert density.value(z) == pytest.approx(whole.value(z), abs=1e-8)
        torch.testing.assert_close(density.values(z), whole.values(z))


def level_of(y):
    level = pyro.sample("level", dist.Normal(y.new_zeros(()), 3.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(level, 1.0), obs=y)
    return level


@pytest.fixture
def sorted_targets(monkeypatch):
    monkeypatch.setattr("pyro_msgp._infer.many_rows.SEARCHED", 500)
    monkeypatch.setattr("pyro_msgp._density.density.row_chunks", lambda *_: [slice(0, 700), slice(700, 9000)])
    return torch.tensor(np.sort(np.random.default_rng(0).normal(2, 1, 2500)))


@pytest.mark.medium
@pytest.mark.parametrize("change", [lambda y: y - y.min(), lambda y: y.diff(), lambda y: y + torch.ones(2500)])
def test_a_model_that_is_no_sum_over_its_rows_gets_them_all(change, sorted_targets):
    result = run_svi(lambda y: level_of(change(y)), sorted_targets, random_state=0)
    assert result.density.rows is None
    assert result.samples["level"].mean() == pytest.approx(change(sorted_targets).mean().item(), abs=0.003)
    assert result.samples["level"].std() == pytest.approx(0.02, rel=0.1)


@pytest.mark.medium
def test_a_bound_that_comes_from_the_data_is_that_of_all_rows(sorted_targets, monkeypatch):
    monkeypatch.setattr("pyro_msgp._density.density.row_chunks", lambda *_: [slice(0, 9000)])

    def model(y):
        level = pyro.sample("level", dist.Uniform(y.min(), y.max()))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(level, 1.0), obs=y)

    draws = run_svi(model, sorted_targets, random_state=0).samples["level"]
    assert draws.mean() == pytest.approx(sorted_targets.mean().item(), abs=0.003)


def test_a_deterministic_site_sees_all_rows(sorted_targets):
    result = run_svi(lambda y: pyro.deterministic("top", y.max() - level_of(y)), sorted_targets, random_state=0)
    assert result.density.rows is not None
    torch.testing.assert_close(result.draws["top"], sorted_targets.max() - result.samples["level"])


@pytest.mark.medium
def test_a_few_rows_that_no_sample_holds_still_count(sorted_targets):
    """Only the last two rows tell of the step."""

    def model(is_late, y):
        level, step = pyro.sample("both", dist.Normal(y.new_zeros(2), 3.0).to_event(1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(level + step * is_late, 1.0), obs=y)

    for first in (2496, 2497, 2498):
        design = torch.stack([torch.ones(2500), torch.arange(2500) >= first], 1).double()
        covariance = torch.linalg.inv(design.T @ design + torch.eye(2) / 9)
        draws = run_svi(model, design[:, 1], sorted_targets, random_state=first).samples["both"]
        z = (draws - covariance @ design.T @ sorted_targets) / covariance.diagonal().sqrt()
        np.testing.assert_allclose([z.mean(0), z.std(0) - 1], 0, atol=0.12)


def test_a_bad_observation_outside_the_sample_is_refused(sorted_targets):
    def model(y):
        rate = pyro.sample("rate", dist.LogNormal(y.new_zeros(()), 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Poisson(rate), obs=y)

    counts = sorted_targets.abs().round().index_fill(0, torch.tensor(1234), 0.5)
    with pytest.raises(ValueError, match="support"):
        run_svi(model, counts, random_state=0)


@pytest.mark.parametrize("error", [lambda z: 0.3 * z, lambda z: 0.15 * z**2, lambda z: 0.7 * (3 * z).sin()])
def test_a_poor_stand_in_still_gives_the_exact_density(error):
    def exact(z):
        return (3 * z - z.exp()).sum()

    start = torch.ones(2, dtype=torch.float64)
    stand_in = compile_function(lambda z: exact(z) + error(z).sum(), start)
    settings = Settings(np.ones(2), np.ones(2), 200, 40_000, 0.8, 6, stand_in=stand_in)
    (rows,) = in_threads(compile_function(exact, start), [], settings, [0], 1, tqdm(disable=True))
    points = rows[200:, N_STATISTICS:]
    assert stats.kstest(np.exp(points[::10]).ravel(), "gamma", (3,)).pvalue > 1e-3
    np.testing.assert_allclose([np.exp(points).mean(), np.exp(points).var()], 3, rtol=0.04)
    np.testing.assert_allclose(rows[200:, LP], (3 * points - np.exp(points)).sum(1), atol=1e-9)


def test_chains_in_one_batch_get_their_own_gradients(caplog):
    X, y = bump_rows(50)
    density = log_density(*written("arguments", X, y, []), jacobian=True)
    points = density.start.numpy() + np.random.default_rng(0).normal(0, 0.3, (3, len(density.start)))
    alone = interpreted(density)
    for spoiled in (0.0, np.nan):
        points[1] += spoiled
        np.testing.assert_allclose(Together(density)(points), [alone.at(each).copy() for each in points], 1e-9)
    assert "take turns" not in caplog.text


def test_chains_take_turns_on_a_model_that_branches(caplog):
    def model():
        x = pyro.sample("x", dist.Normal(torch.zeros((), dtype=torch.float64), 1.0))
        pyro.factor("tilt", x if x > 0 else 0 * x)

    slopes = Together(log_density(model))(np.array([[2.0], [-2.0]]))[:, 1]
    np.testing.assert_allclose(slopes, [-1, 2])
    assert "take turns" in caplog.text


@pytest.mark.parametrize("error", [None, KeyboardInterrupt, ZeroDivisionError])
def test_chains_in_lockstep_are_those_that_run_alone(error):
    runs = itertools.count()

    def model():
        pyro.sample("x", dist.Gamma(torch.full((2,), 3.0, dtype=torch.float64), 1.0).to_event(1))
        if error and next(runs) > 100:
            raise error

    density, settings = log_density(model, jacobian=True), Settings(np.ones(2), np.ones(2), 10, 30, 0.8, 4)
    arguments = density, settings, [1, 2, 3], 1, tqdm(disable=True)
    if error is ZeroDivisionError:
        with pytest.raises(error):
            in_lockstep(*arguments)
    elif error:
        assert all(0 < len(rows) < 40 for rows in in_lockstep(*arguments))
    else:
        np.testing.assert_allclose(in_lockstep(*arguments), in_processes(*arguments), atol=1e-6)
    assert not [each for each in threading.enumerate() if each.name.startswith("ThreadPoolExecutor")]


@pytest.mark.medium
@pytest.mark.parametrize("run", [run_svi, run_nuts])
def test_a_scale_that_the_search_holds_is_free_afterwards(run, monkeypatch):
    """The rows pin the ten effects down, so their squared scale has an inverse gamma posterior."""
    monkeypatch.setattr("pyro_msgp._infer.many_rows.SEARCHED", 5000)
    group, effects = torch.arange(20_000) % 10, torch.linspace(-3, 3, 10, dtype=torch.float64)
    y = effects[group] + torch.tensor(np.random.default_rng(0).normal(0, 0.1, 20_000))

    def model(group, y):
        variance = pyro.sample("variance", dist.InverseGamma(y.new_tensor(2.0), 1.0))
        effect = pyro.sample("effect", dist.Normal(y.new_zeros(10), variance.sqrt()).to_event(1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(effect[group], 0.1), obs=y)

    with isolated(0):
        assert guiding_stand_in(find_mode(BoundModel(model, (group, y)), None, 0, False))
    result = run(model, group, y, random_state=0)
    logs, rate = result.samples["variance"].log(), 1 + effects.square().sum().item() / 2
    assert logs.mean() == pytest.approx(np.log(rate) - special.digamma(7), abs=0.05)
    assert logs.std() == pytest.approx(special.polygamma(1, 7) ** 0.5, rel=0.12)
    assert diagnose(result).ok
    assert run is run_svi or result.stats["n_steps"].mean() < 16
