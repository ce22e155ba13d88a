import numpy as np
import pytest
import torch
from pyro.infer import Predictive
from support import Dense, held_values, log_joint, short_run, slow, tensor, wave

import pyro_msgp as ms


def std_at(x):
    return 0.04 + 0.4 * x


def rows(n, seed=0, std=std_at):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=n)
    return x[:, None], np.sin(6 * x) + std(x) * rng.normal(size=n)


def regressor(n_basis=6, **options):
    return ms.MultiscaleRegressor(n_basis, **{"noise": "varying", "random_state": 0, "verbose": False} | options)


@pytest.fixture(scope="module")
def fit():
    return regressor().fit(*rows(500))


@pytest.mark.parametrize("objective", ["evidence", "tight"])
def test_the_collapsed_density_is_the_dense_one(objective):
    (X, y), own = (
        wave(),
        {"centers": [[0.5]], "sigma": [[1.0]], "lengthscale": 1.0, "variance": 1.0, "weights": [0.8]},
    )
    priors = held_values() | {"intercept": 0.0} | {f"noise.{name}": value for name, value in own.items()}
    model = ms.MultiscaleModel(X, priors=priors, noise="varying", n_noise_basis=1, objective=objective)
    g = 0.8 * (-0.5 * (X[:, 0] - 0.5) ** 2).exp()
    dense = Dense(**held_values() | {"noise_std": 0.3 * (g - g.mean()).exp()})
    assert log_joint(model, {}, X, y).item() == pytest.approx(dense.objective(objective, X, y).item(), abs=1e-4)


@pytest.mark.parametrize("inference", ["map", slow("svi"), slow("nuts")])
def test_every_fifth_is_covered(fit, inference):
    model = fit if inference == "map" else regressor(4, inference=inference, target_accept=0.97).fit(*rows(500))
    X, y = rows(10_000, seed=1)
    mean, std = model.predict(X, return_std=True)
    coverage = (abs(y - mean) < 1.96 * std)[X[:, 0].argsort()].reshape(5, -1).mean(1)
    assert ((coverage > 0.9) & (coverage < 0.99)).all()
    x = np.linspace(0.1, 0.9, 5)
    np.testing.assert_allclose(model.predict_noise(x[:, None]), std_at(x), rtol=0.25)
    assert model.noise_ == "varying"
    assert not any("spread" in each for each in model.diagnose().findings)


@pytest.mark.medium
def test_constant_noise_is_left_constant():
    data = rows(400, std=lambda x: 0.2)
    one, other = (regressor(noise=each).fit(*data) for each in ("varying", "constant"))
    assert one.noise_ == "constant"
    np.testing.assert_array_equal(one.predict(data[0], True), other.predict(data[0], True))


@pytest.mark.medium
def test_known_noise_is_not_counted_twice():
    X, y = rows(500)
    known = np.where(np.arange(500) % 2, 0.5, 0)
    model = regressor().fit(X, y + known * np.random.default_rng(5).normal(size=500), known)
    np.testing.assert_allclose(model.predict_noise([[0.2], [0.8]]), std_at(np.array([0.2, 0.8])), rtol=0.3)


def test_samples_densities_and_arviz_have_that_noise(fit):
    new = np.array([[0.1], [0.9]])
    mean, std = fit.predict(new, return_std=True)
    np.testing.assert_allclose(fit.sample_y(new, 4000).std(1), std, rtol=0.06)
    np.testing.assert_allclose(fit.predict(new, return_cov=True)[1].diagonal(), std**2)
    np.testing.assert_allclose(fit.log_predictive_density(new, mean), -np.log(std * np.sqrt(2 * np.pi)))
    replicates = fit.to_arviz()["posterior_predictive"]["obs"].std(("chain", "draw"))
    np.testing.assert_allclose(replicates, fit.predict_noise(rows(500)[0]), rtol=0.2)


def test_the_model_runs_under_predictive():
    X, y = map(torch.from_numpy, rows(200))
    model = ms.MultiscaleModel(X, 4, noise="varying")
    with short_run():
        samples = ms.run_svi(model, X, y, max_iter=50, num_samples=300, random_state=0).samples
    low, high = Predictive(model, samples, parallel=True)(tensor([[0.1], [0.9]]))["obs"].std(0).flatten()
    assert high > 2 * low


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": "changing"}, "noise must"),
        ({"likelihood": "student_t"}, "Gaussian likelihood"),
        ({"priors": {"noise_std": 0.1}}, "no prior for 'noise_std'"),
        ({"priors": {"noise.length": 0.1}}, "no entry 'length'"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        regressor(**options).fit(*rows(30))
