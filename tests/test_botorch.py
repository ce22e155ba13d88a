import doctest
import inspect
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import short_run, slow, tensor, wave

from pyro_msgp._predict.predictive import Predictive

# BoTorch's dependencies use parts of torch that it has deprecated.
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "`torch.jit.script`")
    from botorch.acquisition import LogExpectedImprovement, qLogNoisyExpectedImprovement
    from botorch.optim import optimize_acqf

    from pyro_msgp.botorch import MultiscaleSurrogate


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "evidence"},
        {"objective": "tight"},
        slow({"inference": "jump", "num_samples": 10, "num_warmup": 10}),
    ],
    ids=["evidence", "tight", "jump"],
)
def test_its_posterior_is_the_regressors_and_has_a_gradient(options):
    X, y = wave(40, d=2)
    with short_run():
        surrogate = MultiscaleSurrogate(X, y[:, None], n_basis=4, max_iter=10, random_state=0, **options)
    new = 1.5 * wave(12, d=2, seed=1)[0].view(2, 2, 3, 2)
    found = surrogate.posterior(new, observation_noise=True).distribution
    mean, covariance = surrogate.regressor.predict(new[1, 0], return_cov=True)
    np.testing.assert_allclose(found.mean[1, 0], mean, atol=1e-9)
    np.testing.assert_allclose(found.covariance_matrix[1, 0], covariance, rtol=2e-3, atol=1e-9)

    def covariances(rows):
        return surrogate.posterior(rows).distribution.covariance_matrix

    assert torch.autograd.gradcheck(covariances, new[0, 0].requires_grad_(), eps=1e-5, atol=1e-4)


@pytest.mark.parametrize("q", [1, slow(2)])
def test_botorchs_own_loop_finds_a_maximum(q):
    X = tensor([[0.0], [0.15], [0.5], [0.8], [1.0]])
    for _ in range(3):
        y = -((X - 0.3) ** 2)
        surrogate = MultiscaleSurrogate(X, y, random_state=0)
        acquisition = (
            LogExpectedImprovement(surrogate, y.max()) if q == 1 else qLogNoisyExpectedImprovement(surrogate, X)
        )
        with warnings.catch_warnings(action="ignore"):
            X = torch.cat([X, optimize_acqf(acquisition, tensor([[0.0], [1.0]]), q, 2, 32)[0]])
    assert (X - 0.3).abs().min() < 0.01


def test_the_kernel_of_its_background_is_taken_as_known():
    (X, y), new = wave(15, d=2), 2 * wave(5, d=2, seed=1)[0]
    surrogate = MultiscaleSurrogate(X, y[:, None], random_state=0)
    fit = surrogate.regressor.__msgp_result__(False).posterior
    known = Predictive(replace(fit, background=replace(fit.background, rivals=()))).moments(new).variance
    torch.testing.assert_close(surrogate.posterior(new).variance[:, 0], known, rtol=1e-2, atol=0)
    assert (Predictive(fit).moments(new).variance > 1.02 * known).any()


def test_the_example_and_a_mistake():
    X, y = (each.numpy() for each in wave(40))
    example = doctest.DocTestParser().get_doctest(
        inspect.getdoc(MultiscaleSurrogate), {"X": X, "y": y, "torch": torch}, "", "", 0
    )
    assert doctest.DocTestRunner().run(example) == (0, 3)
    with pytest.raises(ValueError, match="use a ModelList"):
        MultiscaleSurrogate(tensor(X), tensor(np.c_[y, y]))


def noisy(seed, std):
    X = torch.linspace(0, 1, 15, dtype=torch.float64)[:, None]
    Y = (6 * X).sin() + std * tensor(np.random.default_rng(seed).normal(size=(15, 1)))
    return MultiscaleSurrogate(X, Y, torch.full_like(Y, std**2), random_state=0), X


def test_observation_noise_has_the_known_noise():
    model, X = noisy(0, 0.4)
    added = model.posterior(X, observation_noise=True).variance - model.posterior(X).variance
    np.testing.assert_allclose(added[:, 0], model.regressor.predict_noise(X) ** 2)
    assert (added > 0.16).all()


def test_a_state_dict_restores_the_fit(tmp_path):
    (saved, X), (other, _) = noisy(0, 0.4), noisy(1, 0.1)
    torch.save(saved.state_dict(), tmp_path / "state")
    other.load_state_dict(torch.load(tmp_path / "state"))
    found, expected = (each.posterior(X, observation_noise=True) for each in (other, saved))
    torch.testing.assert_close((found.mean, found.variance), (expected.mean, expected.variance))


def test_the_plain_background_follows_the_units_and_takes_a_constant_input():
    X = tensor(np.c_[np.random.default_rng(0).uniform(size=(12, 2)), np.ones(12)])
    y, new = (3 * X[:, :1]).sin() * X[:, 1:2], X[:4] * tensor([0.9, 0.9, 1.0])
    plain, scaled = (MultiscaleSurrogate(a * X, b * y, random_state=0) for a, b in [(1, 1), (1e3, 1e-4)])
    assert plain.regressor.background_.nu == 2.5
    torch.testing.assert_close(
        1e4 * scaled.posterior(1e3 * new).mean, plain.posterior(new).mean, atol=1e-3, rtol=0
    )
