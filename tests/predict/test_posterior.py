"""Known noise, joint predictions, sampled functions, densities and updates."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from scipy import integrate, stats
from support import BRIEF, Dense, assert_moments, fit_briefly, held_values, slow, tensor, wave

from pyro_msgp import MultiscaleRegressor

X, y = wave()
HELD = held_values() | {"intercept": dist.Normal(0.0, 2.0)}
NEW = tensor([[-1.5], [0.0], [0.4], [3.0], [3.4], [30.0]])


def held(rows=X, targets=y, known_std=None, **options):
    return MultiscaleRegressor(priors=HELD, random_state=0, **options).fit(rows, targets, known_std)


@pytest.mark.parametrize(
    "options", [{}, {"inference": "nuts", "num_samples": 3000}, slow({"inference": "svi", "batch_size": 30})]
)
def test_known_noise_weights_the_rows(options):
    known, dense = torch.where(X[:, 0] > 0, 2.0, 0.0), Dense(**held_values())
    dense.noise = dense.noise + known**2
    mean, covariance = dense.posterior(X, y, 2.0)
    design = torch.cat([dense.values(NEW[:3]), torch.ones(3, 1)], 1)
    std = (design @ covariance @ design.T).diagonal().sqrt().numpy()
    found = held(known_std=known, objective="evidence", **options).predict(NEW[:3])
    assert (np.abs(found - (design @ mean).numpy()) < (0.3 if options else 1e-6) * std).all()


def test_the_fitted_noise_is_what_the_known_noise_leaves():
    rows, targets = (a.numpy() for a in wave(400))
    known = np.random.default_rng(1).uniform(0, 0.5, 400)
    noisy = targets + known * np.random.default_rng(2).normal(size=400)
    regressor = MultiscaleRegressor(5, random_state=0).fit(rows, noisy, known)
    assert regressor.noise_std_ == pytest.approx(0.1, abs=0.03)
    with pytest.raises(ValueError, match="one for each of the 400 rows"):
        regressor.fit(rows, noisy, known[:5])


@pytest.mark.parametrize(("inference", "objective"), [("map", "evidence"), ("map", "vfe"), ("svi", "evidence")])
def test_samples_have_the_predicted_mean_and_covariance(inference, objective):
    regressor = fit_briefly(MultiscaleRegressor, X, y, 3, inference, objective=objective)
    for noise in (True, False):
        mean, covariance = regressor.predict(NEW, return_cov=True, include_noise=noise)
        np.testing.assert_allclose(
            np.diag(covariance) ** 0.5, regressor.predict(NEW, True, include_noise=noise)[1], rtol=1e-6
        )
        draws = regressor.sample_y(NEW, 3000, include_noise=noise).T
        assert_moments(*map(torch.from_numpy, (draws, mean, covariance)))

    values = np.array([f(NEW) for f in regressor.sample_functions(200)])
    z = (values - mean) / np.diag(covariance) ** 0.5
    assert np.abs(z.mean(0)).max() < 0.3
    np.testing.assert_allclose(z.std(0), 1, atol=0.2)


def test_too_many_joint_points_are_refused():
    with pytest.raises(ValueError, match="at most 5,000 points"):
        held().predict(np.zeros((5001, 1)), return_cov=True)


def test_a_sampled_function_is_one_differentiable_function():
    (f,) = held(objective="vfe").sample_functions(1)
    np.testing.assert_allclose(f(NEW.numpy()[2:3]), f(NEW)[2:3])
    assert torch.autograd.gradcheck(f, NEW.clone().requires_grad_())


@pytest.mark.parametrize("inference", BRIEF)
@pytest.mark.parametrize("likelihood", ["gaussian", slow("student_t")])
def test_the_predictive_density_has_the_predicted_moments(inference, likelihood):
    priors = {"df": 8.0} if likelihood == "student_t" else None
    regressor = fit_briefly(MultiscaleRegressor, X, y, 4, inference, likelihood=likelihood, priors=priors)
    (mean,), (std,) = regressor.predict([[0.5]], True)
    grid = mean + std * np.linspace(-25, 25, 1001)
    density = np.exp(regressor.log_predictive_density(np.full((1001, 1), 0.5), grid))
    moments = [integrate.trapezoid(density * ((grid - mean) / std) ** k, grid) for k in range(3)]
    np.testing.assert_allclose(moments, [1, 0, 1], atol=1e-3)


def test_the_density_of_a_map_fit_is_normal():
    regressor = fit_briefly(MultiscaleRegressor, X, y, 2)
    expected = stats.norm.logpdf(y, *regressor.predict(X, True))
    np.testing.assert_allclose(regressor.log_predictive_density(X, y), expected, atol=1e-9)


@pytest.mark.parametrize("objective", ["evidence", "fitc", "vfe"])
def test_updating_equals_one_fit(objective):
    known = torch.linspace(0, 1, 60)
    regressor = held(X[:20], y[:20], known[:20], objective=objective)
    regressor.update(X[20:21], y[20:21], known[20:21]).update(X[21:], y[21:], known[21:])
    np.testing.assert_allclose(
        regressor.predict(X[:9], True), held(X, y, known, objective=objective).predict(X[:9], True), atol=1e-9
    )
    with pytest.raises(ValueError, match="needs a MAP fit"):
        held(inference="nuts").update(X, y)
