"""Supports that move with a latent site, masked rows, angles, and outcomes in any unit."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS, Predictive
from pyro.infer.reparam import LocScaleReparam
from scipy import stats
from support import short_run, slow, tensor

import pyro_msgp as ms

RNG = np.random.default_rng(0)
Y = tensor(10 * (1 + RNG.pareto(3, 20)))
ZERO = tensor(0.0)


def nuts(model, *args, **options):
    with short_run():
        return ms.run_nuts(model, *args, **{"num_chains": 2, "num_warmup": 200, "random_state": 0} | options)


def shifted(start):
    return dist.TransformedDistribution(dist.Exponential(ZERO + 1), dist.transforms.AffineTransform(start, 5.0))


def mixture(start):
    return dist.MixtureSameFamily(
        dist.Categorical(tensor([0.5, 0.5])), dist.Pareto(start * tensor([1.0, 1.5]), 3.0)
    )


EDGES = {
    "pareto": (lambda s: (dist.Pareto(s, 3.0), Y), lambda s, y: stats.pareto.pdf(y, 3, scale=s)),
    "shifted": (lambda s: (shifted(s), Y), lambda s, y: stats.expon.pdf(y, s, 5)),
    "value": (lambda s: (dist.Exponential(ZERO + 0.2), Y - s), lambda s, y: stats.expon.pdf(y, s, 5)),
    "uniform": (lambda s: (dist.Uniform(ZERO, s), Y), lambda s, y: stats.uniform.pdf(y, 0, s)),
    "mixture": (
        lambda s: (mixture(s), Y),
        lambda s, y: stats.pareto.pdf(y, 3, scale=s) + stats.pareto.pdf(y, 3, scale=1.5 * s),
    ),
    "rate": (lambda s: (dist.Poisson((5 - s) / 10), 0 * Y), lambda s, y: (s < 5) * np.exp(s / 10 + 0 * y)),
}


def with_edge(name):
    def model():
        fn, value = EDGES[name][0](pyro.sample("s", dist.LogNormal(ZERO + 1, 1.0)))
        with pyro.plate("rows", 20):
            pyro.sample("y", fn, obs=value)

    return model


@pytest.mark.parametrize("name", [slow(name) if name == "mixture" else name for name in EDGES])
def test_the_posterior_ends_at_the_edge(name):
    grid = np.geomspace(0.01, 200, 40_000)
    density = EDGES[name][1](grid[:, None], Y.numpy()).prod(1) * stats.lognorm.pdf(grid, 1, scale=math.e)
    levels = grid[np.searchsorted(np.cumsum(density * grid) / (density @ grid), [0.25, 0.5, 0.75])]
    # The mixture has a step at each observation, which chains are slow to cross.
    draws = nuts(with_edge(name), num_samples=8000 if name == "mixture" else 2000).samples["s"].numpy()
    np.testing.assert_allclose((draws[:, None] < levels).mean(0), [0.25, 0.5, 0.75], atol=0.08)
    assert ms.run_map(with_edge(name)).samples["s"].item() == pytest.approx(grid[density.argmax()], rel=2e-3)


def test_the_edge_holds_where_a_discrete_site_is_summed_out():
    def model():
        scale, kind = (
            pyro.sample("s", dist.LogNormal(ZERO + 1, 1.0)),
            pyro.sample("kind", dist.Bernoulli(ZERO + 0.5)),
        )
        with pyro.plate("rows", 20):
            pyro.sample("y", dist.Pareto(scale, 3 + kind), obs=Y)

    density = ms.log_density(model)
    below, beyond = (density.value_and_gradient(Y.min().log()[None] + side)[0] for side in (-0.01, 0.01))
    assert math.isfinite(below)
    assert math.isnan(beyond)
    assert 9 < ms.run_map(model, random_state=0).samples["s"].item() <= Y.min()


def test_a_mode_at_an_edge_is_followed_along_it():
    def model():
        scale, shape = (pyro.sample(name, dist.Uniform(ZERO, 50.0)) for name in ("scale", "shape"))
        pyro.sample("y", dist.Pareto(scale, shape).expand([20]).to_event(1), obs=Y)

    found = ms.run_map(model, random_state=0).samples
    assert found["scale"].item() == pytest.approx(Y.min().item(), rel=1e-4)
    assert found["shape"].item() == pytest.approx(1 / (Y / Y.min()).log().mean().item(), rel=5e-3)


def test_a_start_is_found_where_many_bounds_must_all_move():
    y = tensor(RNG.uniform(0, 1, (5, 40)) * np.geomspace(1, 1e4, 40))

    def model():
        top = pyro.sample("top", dist.HalfCauchy(torch.ones(40).double()).to_event(1))
        pyro.sample("y", dist.Uniform(0 * top, top).expand([5, 40]).to_event(2), obs=y)

    assert math.isfinite(ms.log_density(model).value_and_gradient(ms.log_density(model).start)[0])


def test_data_that_no_latent_value_permits_get_the_distributions_own_error():
    def model():
        pyro.sample("y", dist.Exponential(pyro.sample("rate", dist.LogNormal(ZERO, 1.0))), obs=ZERO - 1)

    with pytest.raises(ValueError, match="within the support"):
        ms.run_map(model)


@pytest.mark.parametrize("guide", ["mean_field", pyro.infer.autoguide.AutoNormal])
@pytest.mark.medium
def test_svi_gives_no_draw_beyond_the_edge(guide):
    with pytest.raises(ValueError, match=r"hard limit.*run_nuts"):
        ms.run_svi(with_edge("pareto"), guide=guide, random_state=0)


@pytest.mark.parametrize("padding", [-1.0, 0.5, math.nan])
@pytest.mark.parametrize("way", ["method", "handler", "event"])
def test_masked_rows_may_hold_anything(way, padding):
    y, counts = tensor([3.0, 5.0, 4.0, 4.0, padding, padding]), torch.arange(6) < 4

    def model():
        fn = dist.Poisson(pyro.sample("rate", dist.Gamma(ZERO + 2, 1.0))).expand([6])
        with pyro.poutine.mask(mask=counts if way == "handler" else True):
            pyro.sample("y", fn if way == "handler" else fn.mask(counts).to_event(way == "event"), obs=y)

    assert ms.run_map(model, tol=1e-9).samples["rate"].item() == pytest.approx(17 / 5, rel=1e-4)


def test_angles_cross_the_cut_and_stay_within_one_turn():
    result = nuts(lambda: pyro.sample("angle", dist.VonMises(ZERO + 3, ZERO + 2)), num_samples=4000)
    angles = result.samples["angle"].numpy()
    assert np.abs(angles).max() <= math.pi
    assert stats.kstest((angles[::5] - 3 + math.pi) % (2 * math.pi) - math.pi, stats.vonmises(2).cdf).pvalue > 1e-3
    assert ms.diagnose(result)


def schools():
    mean, spread = pyro.sample("mean", dist.Normal(ZERO, 5.0)), pyro.sample("spread", dist.HalfCauchy(ZERO + 5))
    with pyro.plate("schools", 8):
        fn = dist.Normal(pyro.sample("effect", dist.Normal(mean, spread)), tensor([15, 10, 16, 11, 9, 11, 10, 18]))
        pyro.sample("y", fn, obs=tensor([28, 8, -3, 7, -1, 1, 18, 12]))


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 14))])
def test_a_funnel_is_named_with_its_remedy(seed):
    result = nuts(schools, num_chains=4, num_warmup=400, random_state=seed)
    assert not ms.diagnose(result)
    assert "'effect' depends on 'spread'" in ms.diagnose(result).findings[0]
    assert str(ms.diagnose(ms.to_arviz(result))) == str(ms.diagnose(result))
    mended = pyro.poutine.reparam(schools, config={"effect": LocScaleReparam(0.0)})
    assert "BFMI" not in str(ms.diagnose(nuts(mended, random_state=seed)))


def test_trees_at_their_limit_are_reported():
    diagnosis = ms.diagnose(nuts(lambda: pyro.sample("x", dist.Normal(ZERO, 1.0)), max_tree_depth=1))
    assert not diagnosis
    assert "Raise max_tree_depth" in str(diagnosis)


def test_a_time_limit_gives_each_chain_its_share():
    with pytest.warns(UserWarning, match="time_limit"):
        result = nuts(schools, num_chains=2, n_jobs=1, num_samples=10**6, time_limit=1.5, num_warmup=50)
    assert result.num_chains == 2


X = torch.linspace(-3, 3, 100, dtype=torch.float64)[:, None]
BUMP = torch.exp(-2 * X[:, 0] ** 2) + tensor(np.random.default_rng(0).normal(0, 0.1, 100))


def in_unit(unit, n_basis=2, likelihood=dist.Normal, **options):
    f = ms.MultiscaleFunction("f", X, n_basis, **options)

    def model(X, y=None):
        level = pyro.sample("level", dist.Normal(ZERO, 100 * unit))
        mean = pyro.deterministic("mean", level + f(X))
        noise = pyro.sample("noise", dist.LogNormal(ZERO + math.log(0.3 * unit), 2.0))
        pyro.sample("y", likelihood(mean, noise).to_event(1), obs=y)

    return model


@pytest.mark.parametrize(
    ("run", "unit", "options"),
    [
        (ms.run_map, 3e3, {}),
        (ms.run_map, 1e-7, {"likelihood": dist.Laplace}),
        slow(ms.run_map, 1e12, {"likelihood": lambda *both: dist.StudentT(4.0, *both)}),
        slow(ms.run_svi, 1e6, {}),
        slow(nuts, 1e-5, {}),
        slow(nuts, 1e6, {"n_basis": "auto"}),
    ],
)
def test_a_function_works_in_any_unit_of_the_outcome(run, unit, options):
    model = in_unit(unit, **options)
    result = run(model, X, unit * (BUMP + 5), random_state=0)
    mean = Predictive(model, {name: value[:50] for name, value in result.samples.items()})(X)["mean"].mean(0)
    assert (mean.flatten() / unit - 5 - torch.exp(-2 * X[:, 0] ** 2)).abs().max() < 0.2
    assert "was scaled to a size" in str(ms.diagnose(result))


def test_a_log_link_keeps_its_prior_however_large_the_counts():
    f = ms.MultiscaleFunction("f", X, 1)
    result = ms.run_map(
        lambda: pyro.sample("y", dist.Poisson(f(X).exp()).to_event(1), obs=(1e4 * BUMP.exp()).round()),
        max_iter=5,
        warn_unconverged=False,
    )
    assert "scaled" not in str(ms.diagnose(result))


@pytest.mark.medium
def test_a_function_that_its_prior_holds_down_is_reported():
    f = ms.MultiscaleFunction("f", X, 1)
    mcmc = MCMC(
        NUTS(lambda: pyro.sample("y", dist.Normal(f(X), 3e4).to_event(1), obs=3e5 * BUMP), max_tree_depth=2),
        10,
        5,
        disable_progbar=True,
    )
    mcmc.run()
    assert any("its prior expects 1" in finding for finding in ms.diagnose(mcmc).findings)


def test_a_call_without_a_gradient_does_not_take_it_from_later_ones():
    f = ms.MultiscaleFunction("f", X, 2)

    def gradient(peek):
        def model():
            with torch.set_grad_enabled(not peek):
                f(X)
            pyro.sample("y", dist.Normal(f(X), 0.1).to_event(1), obs=BUMP)

        density = ms.log_density(model)
        return density.value_and_gradient(density.start + 0.3)[1]

    torch.testing.assert_close(gradient(True), gradient(False))
