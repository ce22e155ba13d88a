"""A kernel gets its rows as they are, unless a shift makes no difference to it."""

import numpy as np
import pytest
import torch
from support import short_run, tensor

import pyro_msgp as ms


class Gibbs(ms.Kernel):
    def correlation(self, x, other):
        a, b = torch.exp(self.slope * x), torch.exp(self.slope * other.T)
        return torch.sqrt(2 * a * b / (a**2 + b**2)) * torch.exp(-((x - other.T) ** 2) / (a**2 + b**2))


class Brownian(ms.GaussianKernel):
    def correlation(self, x, other):
        return torch.minimum(x, other.T)


class Exponential(ms.Kernel):
    def correlation(self, x, other):
        return torch.exp(-torch.cdist(x, other))


RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(0.1, 6, (60, 1))
y = np.sin(12 * np.exp(-0.5 * X[:, 0])) + RANDOM.normal(0, 0.1, 60)


def fit(X, *args, **settings):
    with short_run():
        return ms.MultiscaleRegressor(*args, max_iter=20, random_state=0, **settings).fit(X, y)


def test_its_values_do_not_depend_on_the_other_rows():
    x = tensor([[0.0], [1.0], [4.0]])
    right = np.sqrt(2 * np.exp(0.5) / (1 + np.e)) * np.exp(-1 / (1 + np.e))
    assert [float(Gibbs(1.0, slope=0.5)(rows)[0, 1]) for rows in (x[:2], x)] == pytest.approx([right, right])
    assert Brownian(2.0)(x).diagonal().tolist() == [0, 0.5, 2]


@pytest.mark.parametrize("kernel", [Gibbs(1.0, slope=0.5), Brownian(1.0)], ids=["Gibbs", "Brownian"])
def test_a_background_is_the_dense_gp_of_that_kernel(kernel):
    model, new = fit(X, background=kernel, priors={"intercept": 0.0}), np.array([[1.0], [9.0]])
    fitted = model.background_
    np.testing.assert_allclose(model.predict(new[:1], True), np.array(model.predict(new, True))[:, :1])
    assert np.diag(model.predict(new, return_cov=True)[1]) == pytest.approx(model.predict(new, True)[1] ** 2)
    if not model.n_basis_:
        solved = np.linalg.solve(fitted(X).numpy() + model.noise_std_**2 * np.eye(60), y)
        np.testing.assert_allclose(model.predict(new), fitted(new, X).numpy() @ solved, atol=1e-4)


def test_copies_of_it_have_its_own_variance_far_away():
    model = fit(X, 10, kernel=Brownian(1.0), basis="kernel", objective="vfe")
    covariance = model.predict([[50.0], [100.0]], return_cov=True, include_noise=False)[1]
    assert np.sqrt(np.diag(covariance)) == pytest.approx(
        model.predict([[50.0], [100.0]], True, include_noise=False)[1]
    )


def test_a_stationary_one_is_found_out_and_takes_time_stamps():
    near, far = (fit(origin + 1000 * X.round(3), background=Exponential(500.0)) for origin in (0, 1.7e12))
    np.testing.assert_allclose(far.predict(1.7e12 + 1000 * X), near.predict(1000 * X), atol=1e-3)


@pytest.mark.parametrize("kernel", [Brownian(1.0), lambda a, b: torch.minimum(a, b.T)])
def test_a_basis_that_cannot_work_names_the_one_that_does(kernel):
    with pytest.raises((TypeError, ValueError), match="basis='kernel'"):
        fit(X, kernel=kernel)
