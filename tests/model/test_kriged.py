"""A background that is integrated out on its rows, against dense formulas and peers."""

import numpy as np
import pyro
import pytest
import torch
from pyro.infer import Predictive
from scipy import optimize, special, stats
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import ConstantKernel, Matern
from support import randn, short_run

from pyro_msgp import MultiscaleModel, RadialMaternKernel, log_density, run_map, run_nuts, to_arviz
from pyro_msgp._families.background import BackgroundKernel

rng = np.random.default_rng
X = rng(0).normal(size=(30, 4))
SIGNAL = np.sin(X[:, 0]) + X[:, 1] / 2
KERNEL = RadialMaternKernel([1.5] * 4, 2.0)
HELD = {"background.lengthscale": 1.5, "background.variance": 2.0, "intercept": 0.0}
K = KERNEL(X).numpy()
TARGETS = {
    "gaussian": SIGNAL + rng(1).normal(0, 0.2, 30),
    "student_t": SIGNAL + 0.2 * rng(1).standard_t(3, 30),
    "poisson": rng(1).poisson(np.exp(SIGNAL + 1)),
    "negative_binomial": rng(1).poisson(np.exp(SIGNAL + 1)),
    "bernoulli": SIGNAL + rng(1).normal(0, 0.5, 30) > 0,
    "categorical": np.digitize(SIGNAL + rng(1).normal(0, 0.5, 30), [-0.5, 0.5]),
}


def model_of(likelihood, n_basis=0, **options):
    y = TARGETS[likelihood].astype(float)
    return MultiscaleModel(X, n_basis, y=y, likelihood=likelihood, collapsed=True, **options), X, y


def evidence_of(likelihood, **held):
    density = log_density(*model_of(likelihood, background=KERNEL, priors=HELD | held))
    return density.value_and_gradient(density.start)[0]


def test_the_evidence_is_the_normal_density_of_all_rows():
    rows, y, known = np.r_[X, X[:6]], rng(2).normal(size=36), rng(3).uniform(0, 0.3, 36)
    model = MultiscaleModel(rows, 0, y=y, background=KERNEL, priors=HELD | {"noise_std": 0.3})
    density = log_density(model, rows, y, known)
    expected = stats.multivariate_normal(cov=KERNEL(rows).numpy() + np.diag(0.09 + known**2)).logpdf(y)
    assert float(density(density.start)) == pytest.approx(expected)


def test_two_classes_have_scikit_learns_evidence():
    kernel = ConstantKernel(2.0) * Matern(1.5, nu=1.5)
    peer = GaussianProcessClassifier(kernel, optimizer=None).fit(X, TARGETS["bernoulli"])
    assert evidence_of("bernoulli") == pytest.approx(peer.log_marginal_likelihood_value_, abs=1e-4)


def test_three_classes_have_the_evidence_of_the_whole_hessian():
    y, precision = TARGETS["categorical"], np.kron(np.eye(3), np.linalg.inv(K))

    def loss(f):
        return f @ precision @ f / 2 - special.log_softmax(f.reshape(3, 30), 0)[y, np.arange(30)].sum()

    mode = optimize.minimize(loss, np.zeros(90), tol=1e-9)
    p = special.softmax(mode.x.reshape(3, 30), 0)
    stacked = np.concatenate([np.diag(each) for each in p])
    curvature = np.diag(p.ravel()) - stacked @ stacked.T
    expected = -mode.fun - np.linalg.slogdet(np.eye(90) + np.kron(np.eye(3), K) @ curvature)[1] / 2
    assert evidence_of("categorical") == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("likelihood", TARGETS)
def test_the_gradient_is_that_of_the_value(likelihood, monkeypatch):
    monkeypatch.setattr("pyro_msgp._objectives.dense_laplace._GAIN", 1e-12)
    density = log_density(*model_of(likelihood, 2, background="auto"))
    step = 1e-5 * randn(len(density.start))
    ahead, behind = (density.value_and_gradient(density.start + side * step)[0] for side in (1, -1))
    assert float(density.value_and_gradient(density.start)[1] @ step) == pytest.approx(
        (ahead - behind) / 2, rel=5e-3
    )


@pytest.mark.parametrize("d", [2, 5])
@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, np.inf])
def test_the_default_kernel_and_its_gradient(nu, d):
    rows, kernel = randn(6, d), BackgroundKernel.for_rows(randn(20, d), [], has_curves=False)
    scaled = (rows / kernel.lengthscale).numpy()
    expected = 2 * Matern(1.0, nu=nu)(scaled) + 0.3 * Matern(4.0, nu=0.5)(scaled)

    def covariance(lengthscale, sizes):
        names = "variance", "wide_variance", "wide_ratio"
        return kernel.with_values(lengthscale=lengthscale, nu=nu, **dict(zip(names, sizes, strict=True)))(rows)

    values = kernel.lengthscale.clone().requires_grad_(), torch.tensor([2, 0.3, 4]).double().requires_grad_()
    np.testing.assert_allclose(covariance(*values).detach(), expected, atol=1e-7)
    assert torch.autograd.gradcheck(covariance, values)


def test_pyros_predictive_draws_it_from_its_posterior():
    model, _, y = model_of("gaussian", background=KERNEL, priors=HELD)
    result, new = run_map(model, X, y, random_state=0), rng(4).normal(size=(3, 4))
    noise = result.samples["noise_std"]
    weights = np.linalg.solve(K + float(noise) ** 2 * np.eye(30), KERNEL(X, new).numpy())
    pyro.set_rng_seed(0)
    draws = Predictive(model, {"noise_std": noise.expand(200)})(new)["mean"].reshape(200, 3).numpy()
    std = np.sqrt(2 - (weights * KERNEL(X, new).numpy()).sum(0))
    assert (abs(draws.mean(0) - y @ weights) < 4 * std / 200**0.5).all()
    np.testing.assert_allclose(draws.std(0), std, rtol=0.2)


@pytest.mark.medium
def test_nuts_finds_the_posterior_of_its_variance():
    held = {"background.lengthscale": 1.5, "intercept": 0.0, "noise_std": 0.2}
    model, _, y = model_of("gaussian", background=KERNEL, priors=held)
    with short_run():
        result = run_nuts(model, X, y, num_chains=1, num_warmup=100, num_samples=400, random_state=0)
    logs = np.linspace(-4, 4, 300)
    evidences = [stats.multivariate_normal(cov=K / 2 * np.exp(v) + 0.04 * np.eye(30)).logpdf(y) for v in logs]
    weights = special.softmax(evidences + stats.norm(np.log(2), 2).logpdf(logs))
    mean, draws = weights @ logs, result.samples["background.variance"].log().numpy()
    assert draws.mean() == pytest.approx(mean, abs=0.1)
    assert draws.std() == pytest.approx(np.sqrt(weights @ (logs - mean) ** 2), rel=0.2)
    assert to_arviz(result)["log_likelihood"]["obs"].shape == (1, 400, 30)


def test_a_sampler_refuses_laplaces_approximation():
    with pytest.raises(ValueError, match="Gaussian noise"):
        run_nuts(*model_of("poisson", background="auto"))
