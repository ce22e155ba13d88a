"""Every guide that Pyro has is right, or is refused by name."""

import copy
import inspect
from functools import cache

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO, autoguide
from support import short_run

import pyro_msgp as ms
from pyro_msgp._density.importance import smoothed
from pyro_msgp._runtime.diagnosis import GuideTest

Y = torch.tensor(np.random.default_rng(0).normal(2, 1, 30))
CLASSES = [each for name in autoguide.__all__ if inspect.isclass(each := getattr(autoguide, name))]


def model(y):
    mu = pyro.sample("mu", dist.Normal(y.new_zeros(()), 3.0))
    s = pyro.sample("s", dist.LogNormal(y.new_zeros(()), 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mu, s), obs=y)


@cache
def by_nuts():
    return ms.run_nuts(model, Y, random_state=0).samples


def assert_right(samples):
    for name, exact in by_nuts().items():
        assert abs(samples[name].mean() - exact.mean()) < 0.3 * exact.std()
        assert float(samples[name].std() / exact.std()) == pytest.approx(1, abs=0.2)


@pytest.mark.medium
@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_each_class_gives_the_posterior_of_nuts_or_is_refused(kind):
    refused = "Callable Continuous Delta DiscreteParallel Guide GuideList Messenger NormalizingFlow".split()  # noqa: SIM905
    before = torch.get_rng_state()
    if kind.__name__.removeprefix("Auto") in refused:
        with pytest.raises(ValueError, match=f"guide cannot be the class {kind.__name__}"):
            ms.run_svi(model, Y, guide=kind)
    else:
        y = Y
        if kind in (autoguide.AutoGaussian, autoguide.AutoStructured):
            with pytest.raises(ValueError, match=f"class {kind.__name__}: it computes in torch.float32"):
                ms.run_svi(model, Y, guide=kind)
            y = Y.float()
        result = ms.run_svi(model, y, guide=kind, random_state=0)
        assert_right(result.samples)
        assert result.pareto_k is not None
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.medium
@pytest.mark.parametrize("kind", [autoguide.AutoNormalMessenger, autoguide.AutoLaplaceApproximation])
def test_the_same_for_a_guide_that_the_user_has_built(kind):
    guide = kind(model)
    assert_right(ms.run_svi(model, Y, guide=guide, random_state=0).samples)
    posterior = ms.to_arviz(guide, Y)["posterior"]
    assert_right({name: torch.tensor(posterior[name].values) for name in ("mu", "s")})


@pytest.mark.medium
def test_a_site_that_is_one_point_fails():
    def guide(y):
        pyro.sample("mu", dist.Normal(pyro.param("loc", y.mean()), 0.2))
        pyro.sample("s", dist.Delta(y.std()))

    result = ms.run_svi(model, Y, guide=guide, num_samples=20, random_state=0)
    assert result.pareto_k is None
    assert ms.diagnose(result).findings[0].startswith("The guide holds s at one point")
    assert not ms.diagnose(ms.to_arviz(result))


def test_ratios_that_hardly_vary_pass_whatever_their_tail():
    tail = np.random.default_rng(0).pareto(0.8, 4000)
    even, uneven = smoothed(np.log1p(1e-4 * tail)).test, smoothed(np.log1p(tail)).test
    assert min(even.pareto_k, uneven.pareto_k) > 1
    assert even.passed
    assert not uneven.passed
    assert [GuideTest(0.6, 0.3, count).passed for count in (200, 4000)] == [False, True]


@pytest.mark.parametrize("kind", [autoguide.AutoNormal, autoguide.AutoMultivariateNormal])
@pytest.mark.medium
def test_a_guide_is_read_in_batches_which_agree_with_single_draws(kind, monkeypatch):
    X, calls = torch.linspace(-2, 2, 30).double()[:, None], []
    f = ms.MultiscaleFunction("f", X, 2)

    def curve():
        calls.append(None)
        pyro.sample("y", dist.Normal(f(X), 1.0).to_event(1), obs=Y)

    guide = kind(curve)
    SVI(curve, guide, pyro.optim.Adam({}), Trace_ELBO()).step()
    batched = ms.to_arviz(guide)["posterior"]["f.lengthscale"].values
    assert len(calls) < 60
    assert batched.std() / batched.mean() == pytest.approx(0.1, rel=0.15)
    copy.deepcopy(guide.state_dict())

    monkeypatch.setattr(torch, "vmap", None)
    with short_run():
        single = ms.to_arviz(guide, num_samples=200)["posterior"]["f.lengthscale"].values
    assert single.mean() == pytest.approx(batched.mean(), rel=0.03)
