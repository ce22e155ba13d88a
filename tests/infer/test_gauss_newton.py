"""The second-order optimizer, its curvature, and the error bars that come from that."""

import numpy as np
import pytest
import torch
from support import SIGMA, bump_signal, bumps, short_run, slow, tensor, wave

import pyro_msgp as ms
from pyro_msgp._core.dataset import Dataset
from pyro_msgp._infer.linearization import Linearization


@pytest.mark.parametrize(
    "options",
    [{}, {"basis": "rotated"}, {"basis": "tied"}, {"kernel": "matern32", "basis": "spline"}],
    ids=["axis", "rotated", "tied", "spline"],
)
def test_the_slopes_are_autograds(options):
    X, y = wave(20, d=2)
    model = ms.MultiscaleModel(X, 3, y=y, **options)
    density = ms.log_density(model, X, y)
    linear, weights = Linearization.of(model, Dataset(X, y), density), tensor([1.0, -2.0, 0.5])
    z = density.start + 0.3 * torch.randn_like(density.start)

    def f(z):
        return model.function.family.feature_map(model.function.filled(linear.values(z))).basis(X) @ weights

    expected, slopes = torch.autograd.functional.jacobian(f, z), linear.slopes(z)
    found = slopes.jacobian(slopes.at(X, torch.float64)[1] * weights[:, None, None])
    np.testing.assert_allclose(found.mT, expected[:, linear.places], atol=1e-4)
    assert expected.any(0).sum() == len(linear.places)


@pytest.mark.parametrize(
    "options",
    [
        {"basis": "rotated"},
        {"kernel": "matern52", "basis": "spline"},
        {"likelihood": "poisson"},
        {"likelihood": "categorical"},
        slow({"likelihood": "student_t"}),
    ],
    ids=lambda options: list(options.values())[-1],
)
def test_it_gets_further_than_lbfgs_in_as_many_steps(options):
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (400, 2))
    f = 3 * np.exp(-((X - 0.7) ** 2 @ [2, 0.5])) - 2 * np.exp(-((X + 0.8) ** 2 @ [0.5, 1.5]))
    targets = {
        "poisson": rng.poisson(np.exp(1 + f)),
        "categorical": np.digitize(f + rng.normal(0, 0.4, 400), [-0.5, 0.5]),
    }
    y = targets.get(options.get("likelihood"), f + rng.normal(0, 0.05, 400))
    model = ms.MultiscaleModel(X, 3, y=y, collapsed=True, priors={"centers": "exchangeable"}, **options)
    with short_run():
        first, second = (
            ms.run_map(model, X, y, init=[{"variance": 2.0}], optimizer=each, max_iter=12, tol=0).losses[-1]
            for each in ("lbfgs", "gauss_newton")
        )
    assert second < first


def test_both_reach_the_same_mode():
    X, y = bumps()
    first, second = (
        ms.run_map(ms.MultiscaleModel(X, 3), X, y, optimizer=each, tol=1e-4, random_state=0)
        for each in ("lbfgs", "gauss_newton")
    )
    assert second.losses[-1] == pytest.approx(first.losses[-1], abs=0.05)
    np.testing.assert_allclose(second.samples["sigma"], first.samples["sigma"], rtol=0.01)
    with pytest.raises(ValueError, match="needs a MultiscaleModel with its weights integrated out"):
        ms.run_map(ms.MultiscaleModel(X, 3, collapsed=False), X, y, optimizer="gauss_newton")


@pytest.mark.medium
def test_the_error_bars_of_a_map_fit_are_those_of_nuts():
    (X, y), new = bumps(), np.linspace(-4, 4, 40)[:, None]
    X, new = 1e3 * X + 5e4, 1e3 * new + 5e4
    fitted, sampled = (
        ms.MultiscaleRegressor(3, inference=each, random_state=0, verbose=False).fit(X, 7 * y)
        for each in ("map", "nuts")
    )
    order = fitted.centers_[:, 0].argsort()
    np.testing.assert_allclose(fitted.sigma_std_[order], sampled.sigma_std_, rtol=0.15)
    np.testing.assert_allclose(fitted.centers_std_[order], sampled.centers_std_, rtol=0.15)
    assert (np.abs(fitted.sigma_[order, 0] - 1e6 * SIGMA) < 3 * fitted.sigma_std_[order, 0]).all()
    np.testing.assert_allclose(
        *(each.predict(new, True, include_noise=False)[1] for each in (fitted, sampled)), rtol=0.15
    )

    mean, covariance = fitted.predict(new, return_cov=True, include_noise=False)
    np.testing.assert_allclose(
        covariance.diagonal() ** 0.5, fitted.predict(new, True, include_noise=False)[1], rtol=1e-6
    )
    for draws in (
        fitted.sample_y(new, 400, include_noise=False),
        np.transpose([f(new) for f in fitted.sample_functions(400)]),
    ):
        np.testing.assert_allclose(draws.std(1), covariance.diagonal() ** 0.5, rtol=0.15)
    assert np.abs(mean / 7 - bump_signal((new - 5e4) / 1e3)).max() < 0.06


def test_a_few_rows_take_a_shortcut_to_the_same_answer():
    X, y = (each.numpy() for each in wave(60, d=2))
    with short_run():
        model = ms.MultiscaleRegressor(4, max_iter=10, objective="vfe", random_state=0).fit(X, y)
    np.testing.assert_allclose(model.predict(X[:3]), model.predict(X)[:3], rtol=1e-10)
    np.testing.assert_allclose(model.update(X, y + 1).predict(X[:3]), model.predict(X)[:3], rtol=1e-10)
    with pytest.raises(ValueError, match="NaN in row 0"):
        model.predict(np.array([[np.nan, 0.0]]))
