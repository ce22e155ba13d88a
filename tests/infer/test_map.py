"""The one MAP loop, and the log density that it works on."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from sklearn.svm import SVC
from support import fit_briefly, log_joint, short_run, tensor, wave

import pyro_msgp as ms
from pyro_msgp._infer import map as driver

X, y = wave(45)


def two_hills():
    x = pyro.sample("x", dist.Normal(tensor(0.0), 5.0))
    pyro.factor("hills", torch.logaddexp(-8 * (x + 2) ** 2, 3 - 8 * (x - 2) ** 2))


def test_the_best_of_candidate_starts_goes_on():
    found = [
        ms.run_map(two_hills, init=init).samples["x"].item() for init in ({"x": -2.5}, [{"x": -2.5}, {"x": 1.0}])
    ]
    assert found == pytest.approx([-2, 2], abs=0.01)
    with pytest.raises(TypeError, match="init must be a dict"):
        ms.run_map(two_hills, init=[1.0])


def test_an_optimizer_of_ones_own():
    def descend(loss, z, step):
        while True:
            z = z - 0.02 * loss(z)[1]
            if step():
                return

    own, default = (ms.run_map(two_hills, init={"x": 1.0}, tol=1e-10, **k) for k in ({"optimizer": descend}, {}))
    assert own.converged
    assert len(own.losses) > 3 * len(default.losses)
    torch.testing.assert_close(own.samples, default.samples, atol=1e-5, rtol=0)


def test_the_warning_can_be_left_to_the_caller():
    assert not ms.run_map(ms.MultiscaleModel(X, 3), X, y, max_iter=2, warn_unconverged=False).converged


@pytest.mark.parametrize(
    "fit",
    [
        lambda: fit_briefly(ms.MultiscaleRegressor, X, y, 2),
        lambda: fit_briefly(ms.MultiscaleRegressor, X, y, None, basis="exact"),
        lambda: fit_briefly(ms.MultiscaleClassifier, X, y > 0, 2),
        lambda: ms.MultiscaleKernelRidge(2, max_iter=5).fit(X, y),
        lambda: ms.sparsify(SVC().fit(X, y > 0), 2, max_iter=5),
    ],
    ids=["regressor", "exact", "classifier", "machine", "sparsify"],
)
def test_every_estimator_fits_through_run_map(fit, monkeypatch):
    results = []
    original = ms.run_map
    monkeypatch.setattr(driver, "run_map", lambda *a, **k: results.append(original(*a, **k)) or results[-1])
    with short_run():
        estimator = fit()
    assert estimator.n_iter_ == sum(len(result.losses) for result in results) > 0


@pytest.mark.parametrize("collapsed", [True, False])
def test_the_log_density_is_the_models(collapsed):
    model, state = ms.MultiscaleModel(X, 3, collapsed=collapsed), torch.get_rng_state()
    density = ms.log_density(model, X, y)
    assert torch.equal(torch.get_rng_state(), state)
    z = (density.start + 0.3).requires_grad_()
    value, gradient = density.value_and_gradient(z)
    assert value == pytest.approx(log_joint(model, density.values(z), X, y).item())
    assert torch.autograd.gradcheck(density, z, fast_mode=True)
    torch.testing.assert_close(gradient, torch.autograd.grad(density(z), z)[0])
    with pyro.validation_enabled(False):
        assert math.isnan(density.value_and_gradient(z + 1e4)[0])


def test_the_jacobian():
    def model():
        pyro.sample("rate", dist.Gamma(tensor(2.0), 1.0))

    plain, full = (ms.log_density(model, jacobian=jacobian)(tensor([0.7])) for jacobian in (False, True))
    np.testing.assert_allclose([plain, full], [0.7 - math.exp(0.7), 1.4 - math.exp(0.7)])
