"""SVI is right, or says that it is not; and LOO is offered only where it is honest."""

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from support import randn, tensor

from pyro_msgp import (
    MultiscaleFunction,
    MultiscaleModel,
    diagnose,
    log_density,
    plots,
    run_map,
    run_nuts,
    run_svi,
    to_arviz,
)
from pyro_msgp._density.importance import smoothed
from pyro_msgp._infer.width_reparam import with_plain_widths

RANDOM = np.random.default_rng(0)
X = torch.tensor(RANDOM.uniform(-3, 3, (400, 1)))
y = torch.exp(-2 * X[:, 0] ** 2) + torch.tensor(RANDOM.normal(0, 0.1, 400))


@pytest.mark.skipif(not hasattr(az, "psislw"), reason="ArviZ 1 has no psislw")
@pytest.mark.parametrize("shape", [0.3, 1.5])
def test_pareto_smoothing_is_arvizs(shape):
    log_ratios = shape * RANDOM.exponential(size=2000)
    (log_weights, k), ours = az.psislw(log_ratios), smoothed(log_ratios)
    assert ours.pareto_k == pytest.approx(float(k), abs=1e-6)
    np.testing.assert_allclose(ours.weights, np.exp(log_weights), rtol=1e-5)


@pytest.mark.parametrize(("level", "spread"), [(5000.0, 100.0), (3e-4, 1e-4)])
@pytest.mark.medium
def test_a_parameter_is_found_at_any_scale(level, spread):
    values = level + spread * randn(50)

    def model():
        loc = pyro.param("level", tensor(0.0))
        scale = pyro.sample("spread", dist.LogNormal(tensor(spread).log(), 0.1))
        pyro.sample("y", dist.Normal(loc, scale).expand([50]).to_event(1), obs=values)

    result = run_svi(model, num_samples=10, random_state=0)
    assert result.converged
    assert result.params["level"].item() == pytest.approx(values.mean().item(), abs=0.2 * spread)


def test_a_guide_that_misses_correlations_says_so_and_gives_no_log_likelihood():
    def model():
        pair = pyro.sample("pair", dist.Normal(tensor([0.0] * 4), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(pair.sum(), 0.01), obs=tensor(1.0))

    poor, good = (run_svi(model, guide=guide, random_state=0) for guide in ("mean_field", "auto"))
    assert "move to NUTS" in " ".join(str(diagnose(poor)).split())
    assert not diagnose(poor)
    assert not diagnose(to_arviz(poor))
    assert "log_likelihood" not in to_arviz(poor)
    assert diagnose(good).pareto_k < 0.5
    assert "log_likelihood" in to_arviz(good)
    assert good.samples["pair"].std(0).mean() == pytest.approx(0.75**0.5, rel=0.07)


def test_the_ratios_correct_the_draws():
    """A normal guide has no skew, and this posterior has one of 0.63."""
    model = lambda: pyro.sample("x", dist.Gamma(tensor(3.0), 1.0))  # noqa: E731
    logs = run_svi(model, num_samples=4000, random_state=0).samples["x"].log()
    assert ((logs - logs.mean()) ** 3).mean() / logs.std() ** 3 < -0.3


def test_the_widths_coordinates_keep_the_density():
    rows = torch.cat([X, X.flip(0)], 1)
    density = log_density(MultiscaleModel(rows, 3), rows, y, jacobian=True)
    point = density.start + 0.3 * randn(len(density.start))
    changed, there = with_plain_widths(density, point)
    torch.testing.assert_close(changed.values(there), density.values(point))
    steps = 1e-6 * torch.eye(len(point)).double()
    jacobian = torch.stack([density.pack(changed.values(there + step)) - point for step in steps]) / 1e-6
    assert float(changed(there) - density(point)) == pytest.approx(float(jacobian.slogdet()[1]), abs=1e-3)


def bump_model(batch):
    f = MultiscaleFunction("f", X, 1)

    def model():
        draw = f.sample()
        with pyro.plate("rows", len(X), subsample_size=batch) as rows:
            pyro.sample("y", dist.Normal(draw(X[rows]), 0.1), obs=y[rows])

    return model


@pytest.mark.medium
def test_a_plate_that_subsamples_gives_the_widths_of_nuts():
    exact = run_nuts(bump_model(None), num_chains=2, random_state=0).samples["f.sigma"].log()
    found = run_svi(bump_model(32), random_state=0).samples["f.sigma"].log()
    assert abs(found.mean() - exact.mean()) < 0.3 * exact.std()
    assert abs(found.std() / exact.std() - 1) < 0.2
    with pyro.plate("rows", 10, subsample_size=3) as rows:
        assert len(rows) == 3


@pytest.mark.medium
def test_an_autoguide_from_pyros_own_loop_is_read_without_its_arguments():
    model = MultiscaleModel(X[:50], 1)
    guide = AutoNormal(model)
    SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), Trace_ELBO()).step(X[:50], y[:50])
    data = to_arviz(guide, num_samples=20)
    assert data["posterior"]["sigma"].shape == (1, 20, 1, 1)
    assert not diagnose(data)
    assert plots.plot_widths(guide).collections


def test_map_has_a_log_likelihood_only_if_nothing_was_fitted():
    data = to_arviz(run_map(MultiscaleModel(X, 1), X, y, random_state=0))
    assert "log_likelihood" not in data
    assert "held out" in data["posterior"].attrs["no_log_likelihood"]
    held = {"centers": [[0.0]], "sigma": 0.25, "lengthscale": 0.4, "variance": 1.0, "noise_std": 0.1}
    assert "log_likelihood" in to_arviz(run_map(MultiscaleModel(X, priors=held), X, y))
