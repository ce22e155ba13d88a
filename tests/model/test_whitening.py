"""The weights' prior is ``MultiscalePrior``, with or without the reparameterizer."""

import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoDelta, init_to_value
from support import Dense, assert_moments, held_values, log_joint, randn, wave

import pyro_msgp as ms

X, y = wave()
BASIS = {key: value for key, value in held_values().items() if key != "noise_std"}
DENSE = torch.distributions.MultivariateNormal(
    torch.zeros(4).double(), precision_matrix=Dense(**held_values()).gram
)


@pytest.mark.parametrize("whiten", [True, False])
@pytest.mark.parametrize("prefix", ["f.", ""])
def test_the_trace_has_the_prior(prefix, whiten):
    options = {"priors": BASIS, "whiten": whiten}
    model = (
        ms.MultiscaleFunction("f", X, **options) if prefix else ms.MultiscaleModel(X, collapsed=False, **options)
    )
    trace = poutine.trace(model).get_trace(X)
    trace.compute_log_prob()
    site = trace.nodes[f"{prefix}weights"]
    assert isinstance(site["fn"], ms.MultiscalePrior)
    torch.testing.assert_close(site["fn"].log_prob(site["value"]), DENSE.log_prob(site["value"]))
    # It counts once: there, or at the whitened weights.
    assert (f"{prefix}white_weights" in trace.nodes) == site["is_observed"] == (site["log_prob"] == 0) == whiten


def test_both_forms_are_one_density():
    white, plain = (ms.MultiscaleFunction("f", X, priors=BASIS, whiten=whiten) for whiten in (True, False))
    for whitened in (white, poutine.reparam(plain, config={"f.weights": ms.WhitenReparam()})):
        trace = poutine.trace(whitened).get_trace(X)
        assert trace.stochastic_nodes == ["f.white_weights"]
        weights = {"f.weights": trace.nodes["f.weights"]["value"]}
        expected = log_joint(plain, weights, X) - 0.5 * DENSE.precision_matrix.logdet()
        torch.testing.assert_close(trace.log_prob_sum(), expected)
        torch.testing.assert_close(trace.nodes["_RETURN"]["value"], poutine.condition(plain, weights)(X))


def test_conditioning_on_the_weights_gives_them_their_prior():
    f, weights = ms.MultiscaleFunction("f", X, priors=BASIS), randn(4)
    torch.testing.assert_close(log_joint(f, {"f.weights": weights}, X), DENSE.log_prob(weights))
    values = poutine.condition(f, {"f.weights": weights})(X)
    torch.testing.assert_close(values, Dense(**held_values()).values(X) @ weights)


def test_unwhitened_weights_have_the_closed_form_posterior():
    model = ms.MultiscaleModel(X, priors=held_values() | {"intercept": 0.0}, collapsed=False, whiten=False)
    result = ms.run_nuts(model, X, y, num_chains=1, num_warmup=100, num_samples=600, random_state=0)
    assert_moments(result.samples["weights"], *Dense(**held_values()).posterior(X, y), effective=400)


def test_several_outputs_have_a_prior_each():
    model = ms.MultiscaleModel(X, y=torch.arange(60) % 3, likelihood="categorical", priors=BASIS, whiten=False)
    site = poutine.trace(model).get_trace(X).nodes["weights"]
    assert site["value"].shape == (3, 4)
    torch.testing.assert_close(site["fn"].log_prob(site["value"]), DENSE.log_prob(site["value"]).sum())


def test_the_reparameterizer_keeps_a_starting_value_and_names_a_misuse():
    f, weights = ms.MultiscaleFunction("f", X, priors=BASIS, whiten=False), randn(4)
    model = poutine.reparam(f, config={"f.weights": ms.WhitenReparam()})
    white = AutoDelta(model, init_loc_fn=init_to_value(values={"f.weights": weights}))(X)["f.white_weights"]
    torch.testing.assert_close(white.square().sum(), weights @ DENSE.precision_matrix @ weights)
    with pytest.raises(TypeError, match="'x' has a Normal"), poutine.reparam(config={"x": ms.WhitenReparam()}):
        pyro.sample("x", pyro.distributions.Normal(0.0, 1.0))
