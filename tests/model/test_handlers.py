"""A function is one function, whichever of Pyro's handlers and guides surround it."""

import threading

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.contrib import autoname
from pyro.infer import Trace_ELBO, autoguide
from support import Dense, fit_briefly, held_values, log_joint, short_run, tensor, wave

import pyro_msgp as ms

X, y = wave(12)
SEEN, WEIGHTS = torch.arange(12) % 3 > 0, torch.linspace(0.5, 2, 12, dtype=torch.float64)
TINY = {"num_chains": 1, "num_warmup": 5, "num_samples": 10, "max_tree_depth": 2, "random_state": 0}


def regression(f):
    def model():
        with pyro.plate("data", 12):
            pyro.sample("obs", dist.Normal(f(X), 0.3), obs=y)

    return model


@pytest.fixture
def drawn():
    """A function, one draw of its sites, their log prior, and its values."""
    f = ms.MultiscaleFunction("f", X, 2)
    trace = poutine.trace(f).get_trace(X)
    sites = {name: site for name, site in trace.nodes.items() if site["type"] == "sample"}
    latent = {name: site["value"] for name, site in sites.items() if not site["is_observed"]}
    return f, latent, trace.log_prob_sum(), trace.nodes["_RETURN"]["value"]


@pytest.mark.parametrize(
    ("handler", "weights"),
    [
        (lambda: poutine.mask(mask=SEEN), SEEN),
        (lambda: poutine.scale(scale=WEIGHTS), WEIGHTS),
        (lambda: poutine.infer_config(config_fn=lambda site: {"note": 1}), 1),
        (lambda: poutine.markov(), 1),
    ],
)
def test_a_handler_over_rows_acts_on_rows_alone(handler, weights, drawn):
    f, latent, prior, values = drawn

    def model():
        with pyro.plate("data", 12), handler():
            pyro.sample("obs", dist.Normal(f(X), 0.3), obs=y)

    expected = prior + (weights * dist.Normal(values, 0.3).log_prob(y)).sum()
    torch.testing.assert_close(log_joint(model, latent), expected)


@pytest.mark.parametrize("sequential", [False, True])
def test_a_subsample_scales_the_rows_alone(sequential, drawn):
    (f, latent, prior, values), rows = drawn, torch.tensor([1, 4, 7])

    def model():
        plate = pyro.plate("data", 12, subsample=rows)
        if sequential:
            for i in plate:
                pyro.sample(f"obs{i}", dist.Normal(f(X)[i], 0.3), obs=y[i])
        else:
            with plate:
                pyro.sample("obs", dist.Normal(f(X)[rows], 0.3), obs=y[rows])

    expected = prior + 4 * dist.Normal(values, 0.3).log_prob(y)[rows].sum()
    torch.testing.assert_close(log_joint(model, latent), expected)


def test_the_collapsed_model_takes_a_mask_as_leaving_rows_out():
    held = held_values()
    model = ms.MultiscaleModel(X, 4, priors=held | {"intercept": 0.0}, objective="evidence")
    found = poutine.trace(poutine.mask(model, mask=SEEN)).get_trace(X, y).log_prob_sum()
    assert found.item() == pytest.approx(Dense(**held).objective("evidence", X[SEEN], y[SEEN]).item(), abs=1e-5)


def test_scopes_lengthen_the_names_and_nothing_else():
    model = regression(ms.MultiscaleFunction("f", X, 2))
    with short_run():
        plain, scoped = (ms.run_nuts(each, **TINY) for each in (model, autoname.scope(model, prefix="a")))
    torch.testing.assert_close(scoped.samples["a/f.sigma"], plain.samples["f.sigma"])
    assert "a.f.sigma" in ms.to_arviz(scoped)["posterior"]


def test_latent_inputs_with_a_dimension_for_particles(drawn):
    f, latent, _, _ = drawn
    shifts = tensor([0.0, 0.5, 1.0])
    at = poutine.condition(f, latent)
    with pyro.plate("particles", 3, dim=-2):
        found = at(X + shifts[:, None, None, None])
    torch.testing.assert_close(found.reshape(3, 12), torch.stack([at(X + shift) for shift in shifts]))


GUIDES = "Delta Normal DiagonalNormal MultivariateNormal LowRankMultivariateNormal LaplaceApproximation IAFNormal "
GUIDES += "NormalMessenger HierarchicalNormalMessenger RegressiveMessenger Structured Gaussian"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", GUIDES.split())
def test_every_autoguide_sees_one_function(name):
    model = regression(ms.MultiscaleFunction("f", X.float(), 2))
    guide = getattr(autoguide, f"Auto{name}")(model)
    assert np.isfinite(Trace_ELBO().loss_and_grads(model, guide))
    assert guide()["f.centers"].shape[-2:] == (2, 1)
    assert guide()["f.centers"].numel() == 2


@pytest.mark.parametrize("kind", ["conditioned", "outputs"])
def test_a_finished_run_is_not_lost(kind, tmp_path):
    f = ms.MultiscaleFunction("f", X, 2)

    def outputs():
        with pyro.plate("chain", 2, dim=-2), pyro.plate("data", 12):
            pyro.sample("obs", dist.Normal(f(X), 0.3), obs=torch.stack([y, -y]))

    model = outputs if kind == "outputs" else poutine.condition(regression(f), {"f.variance": tensor(1.0)})
    with short_run():
        result = ms.run_nuts(model, **TINY)
    assert result._repr_html_()
    assert result.samples["f.sigma"].numel() == 10 * 2 * (1 + (kind == "outputs"))
    ms.to_arviz(result).to_netcdf(tmp_path / "run.nc")


def test_threads_give_what_they_give_alone():
    def fit(seed):
        return fit_briefly(ms.MultiscaleRegressor, X, y, 2, random_state=seed).sample_y(X, random_state=seed)

    alone, found, done = [fit(0), fit(1)], {}, threading.Event()

    def work(seed):
        estimator = ms.MultiscaleRegressor(2, max_iter=15, random_state=seed, verbose=False)
        found[seed] = estimator.fit(X, y).sample_y(X, random_state=seed)

    def meddle():
        while not done.wait(0.001):
            torch.randn(3)

    threads = [threading.Thread(target=work, args=[seed]) for seed in range(2)] + [threading.Thread(target=meddle)]
    with short_run():
        for thread in threads:
            thread.start()
        for thread in threads[:2]:
            thread.join()
    done.set()
    np.testing.assert_array_equal([found[0], found[1]], alone)
    assert not poutine.runtime._PYRO_STACK


@pytest.mark.parametrize("ambient", [torch.inference_mode, torch.no_grad])
def test_a_fit_needs_no_gradients_from_its_surroundings(ambient):
    expected = fit_briefly(ms.MultiscaleRegressor, X, y, 2).predict(X)
    with ambient():
        np.testing.assert_array_equal(fit_briefly(ms.MultiscaleRegressor, X + 0, y + 0, 2).predict(X), expected)
