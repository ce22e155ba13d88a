"""The function and the model under a user's own calls to Pyro."""

import pyro
import pyro.distributions as dist
import pyro.infer.autoguide
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoMultivariateNormal, AutoNormal
from support import Dense, assert_moments, held_values, log_joint, slow, tensor, wave

from pyro_msgp import MultiscaleFunction, MultiscaleModel, diagnose, log_density, to_arviz

X, y = wave(n=80)
NEW = torch.linspace(-1.8, 1.8, 7, dtype=torch.float64)[:, None]
# Far from unit scale, since stock guides and samplers must not notice.
RAW, RAW_NEW = 1e3 * X + 1e5, 1e3 * NEW + 1e5


def own_model(rows):
    f = MultiscaleFunction("f", rows, 4)

    def model(rows, targets=None):
        mean = f(rows)
        with pyro.plate("data", len(rows)):
            pyro.sample("obs", dist.Normal(pyro.deterministic("mean", mean, 0), 0.1), obs=targets)

    return model


MODELS = {
    "own": own_model,
    "collapsed": lambda rows: MultiscaleModel(rows, 4),
    "explicit": lambda rows: MultiscaleModel(rows, 4, collapsed=False),
}


def assert_predicts(draws, tolerance):
    assert draws["obs"].shape == draws["mean"].shape == (len(draws["obs"]), len(NEW))
    assert (draws["mean"].mean(0) - torch.sin(2 * NEW[:, 0])).abs().max() < tolerance


def train(model, guide, *args, steps=250, elbo=None):
    svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.08, "lrd": 0.1 ** (1 / steps)}), elbo or Trace_ELBO())
    return [svi.step(*args) for _ in range(steps)]


@pytest.mark.parametrize("guide_type", [slow(AutoDelta), slow(AutoNormal), AutoMultivariateNormal])
@pytest.mark.parametrize("kind", [slow(kind) if kind == "explicit" else kind for kind in MODELS])
@pytest.mark.medium
def test_autoguides_and_predictive(kind, guide_type):
    model = MODELS[kind](RAW)
    guide = guide_type(model)
    train(model, guide, RAW, y)
    for parallel in (False, True):
        assert_predicts(Predictive(model, guide=guide, num_samples=30, parallel=parallel)(RAW_NEW), 0.25)

    data = to_arviz(guide, RAW, y, num_samples=30)
    assert "see for yourself" in str(diagnose(data))
    fitted = data["predictions"]["f.values" if kind == "own" else "mean"].mean(("chain", "draw")).values
    assert (torch.from_numpy(fitted) - y).square().mean().sqrt() < 0.2


@pytest.mark.parametrize("kind", [slow(kind) if kind in ("own", "explicit") else kind for kind in MODELS])
@pytest.mark.medium
def test_nuts_and_predictive(kind):
    model = MODELS[kind](RAW)
    mcmc = MCMC(NUTS(model, max_tree_depth=4), num_samples=20, warmup_steps=60, disable_progbar=True)
    mcmc.run(RAW, y)
    for parallel in (False, True):
        assert_predicts(Predictive(model, mcmc.get_samples(), parallel=parallel)(RAW_NEW), 0.35)

    data, prefix = to_arviz(mcmc), "f." * (kind == "own")
    assert data["posterior"][f"{prefix}weights"].shape == (1, 20, 4)
    assert (
        data["posterior"][f"{prefix}centers"].values[0] == mcmc.get_samples()[f"{prefix}centers"].numpy()
    ).all()
    params = {name: mcmc.transforms[name](value[3]) for name, value in mcmc.get_samples().items()}
    assert data["sample_stats"]["lp"][0, 3] == pytest.approx(-mcmc.kernel.potential_fn(params).item())
    assert not diagnose(mcmc).ok


@pytest.mark.parametrize("kind", ["own", "collapsed", "explicit"])
def test_vectorized_particles_give_the_same_density(kind):
    model = MODELS[kind](X)
    guide = AutoNormal(model, init_scale=0.5)
    guide(X, y)
    with pyro.plate("num_particles_vectorized", 3, dim=-2):
        drawn = poutine.trace(guide).get_trace(X, y)
    particles = drawn.nodes["_RETURN"]["value"]
    with poutine.trace() as tracer, pyro.plate("num_particles_vectorized", 3, dim=-2):
        poutine.condition(model, particles)(X, y)
    tracer.trace.compute_log_prob()
    terms = [site["log_prob"] for site in tracer.trace.nodes.values() if site["log_prob"].ndim]
    found = sum(term.reshape(3, -1).sum(1) for term in terms)
    expected = [log_joint(model, {name: value[k, 0] for name, value in particles.items()}, X, y) for k in range(3)]
    assert found.std() > 1
    torch.testing.assert_close(found, torch.stack(expected))


@pytest.mark.parametrize("objective", ["evidence", "fitc"])
def test_collapsed_weights_are_drawn_exactly(objective):
    values = held_values()
    model = MultiscaleModel(X, priors=values | {"intercept": dist.Normal(0.5, 2.0)}, objective=objective)
    draws = Predictive(model, num_samples=20_000, parallel=True)(X, y)
    joint = torch.cat([draws["weights"].reshape(-1, 4), draws["intercept"].reshape(-1, 1) - 0.5], 1)
    assert_moments(joint, *Dense(**values).posterior(X, y - 0.5, 2.0, objective))


def test_without_samples_predictive_draws_from_the_prior():
    values = held_values()
    model = MultiscaleModel(X, y=y, priors=values | {"noise_std": None})
    weights = Predictive(model, num_samples=20_000, parallel=True)(X)["weights"].reshape(-1, 4)
    assert_moments(weights, torch.zeros(4), torch.linalg.inv(Dense(**values).gram))


def test_after_several_data_sets_predictive_asks_which():
    model, samples = (
        MultiscaleModel(X, priors=held_values() | {"noise_std": None}),
        {"noise_std": tensor([0.1] * 20)},
    )
    for targets in (y, -y):
        log_joint(model, {}, X, targets)
    with pytest.raises(ValueError, match="several data sets"):
        Predictive(model, samples)(NEW)
    samples |= Predictive(model, samples, return_sites=["weights", "intercept"])(X, y)
    dense = Dense(**held_values() | {"noise_std": 0.1})
    mean, _ = dense.posterior(X, y, intercept_std=10.0)
    expected = dense.values(NEW) @ mean[:-1] + mean[-1]
    torch.testing.assert_close(Predictive(model, samples)(NEW)["mean"].mean(0), expected, atol=0.04, rtol=0)


def test_default_priors_follow_the_training_targets_alone():
    model, values = MultiscaleModel(X, priors=held_values() | {"noise_std": None}), {"noise_std": tensor(0.2)}
    expected = log_joint(MultiscaleModel(X, y=y, priors=held_values() | {"noise_std": None}), values, X, y)
    log_joint(model, values, X, 1000 * y)
    assert log_joint(model, values, X, y) == expected
    log_joint(model, values, X[:5], 1000 * y[:5])
    assert log_joint(model, values, X, y) == expected


def test_conditioning_on_obs_is_passing_y():
    model = MultiscaleModel(X, 3, y=y, collapsed=False, objective="vfe")
    trace = poutine.trace(model).get_trace(X, y)
    values = {name: trace.nodes[name]["value"] for name in [*trace.stochastic_nodes, "obs"] if name != "data"}
    torch.testing.assert_close(log_joint(model, values, X), trace.log_prob_sum())


@pytest.mark.parametrize("collapsed", [True, False])
def test_calling_a_model_does_not_change_its_priors(collapsed):
    X, y = wave(30)
    model, y = MultiscaleModel(X, 2, collapsed=collapsed), 5000 + 1000 * y

    def prior_draw():
        torch.manual_seed(1)
        return poutine.trace(model).get_trace(X).nodes["obs"]["value"]

    def noise_start(each):
        density = log_density(each, X, y)
        return density.values(density.start)["noise_std"]

    before = prior_draw()
    poutine.trace(model).get_trace(X, y)
    # Inference is scaled to the targets all the same.
    assert noise_start(model) == noise_start(MultiscaleModel(X, 2, y=y, collapsed=collapsed)) > 10
    assert torch.equal(prior_draw(), before)


def test_a_messenger_guide_predicts_in_the_units_of_the_targets_that_it_was_fitted_to():
    X, y = wave(30)
    y = 5000 + 1000 * y
    guide = pyro.infer.autoguide.AutoNormalMessenger(MultiscaleModel(X, 2, collapsed=False), init_scale=0.01)
    guide(X, y)
    assert abs(guide(X[:5])["intercept"] - y.mean()) < 1000
