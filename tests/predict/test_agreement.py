"""Every way to predict describes one distribution, for every kind of fit, among the data and far from them."""

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from kinds import KINDS, NAMES, NOT_EXPORTED, X, fitted, y
from support import MaternBySpectrum, short_run

import pyro_msgp as ms

ROWS = pd.DataFrame(
    np.array([X.iloc[3], X.mean(), X.mean()]) + np.array([[0.05, 30], [0, 2.6e3], [14, -9e3]]), columns=NAMES
)
PERIODIC = ms.PeriodicKernel([1.0, 1e3], period=[6.0, 9e3])
OTHERS = {
    "periodic_background": ({"background": PERIODIC}, {}),
    "sum_background": ({"background": PERIODIC + ms.LinearKernel([1.0, 1e3], 1.0, [1e6, 0])}, {}),
    "own_background": ({"background": MaternBySpectrum([1.0, 1e3], nu=1.5), "max_iter": 3}, {}),
    "groups": ({}, {"groups": np.arange(45) % 9}),
    "copies": ({}, {}),
    "own_likelihood": ({"n_basis": 3, "likelihood": lambda f: dist.Normal(50 + 2 * f, 0.4)}, {}),
}
NO_REGRESSORS = "classes", "svc", "ridge", "sparsified", "calibrated"
REGRESSORS = [kind for kind in KINDS if not any(word in kind for word in NO_REGRESSORS)]
QUICK = "map", "poisson", "student_t", "background", "periodic_background"


def fit_of(kind):
    if kind not in OTHERS:
        return fitted(kind)
    (settings, arguments), repeats = OTHERS[kind], np.arange(45).repeat(2 if kind == "copies" else 1)
    with short_run():
        model = ms.MultiscaleRegressor(**{"max_iter": 15, "random_state": 0} | settings)
        return model.fit(X.iloc[repeats], y[repeats], **arguments)


def assert_draws_have(draws, mean, std):
    """Within 4.5 standard errors, for (rows, draws)."""
    count, squares = draws.shape[1], (draws - mean[:, None]) ** 2
    assert (abs(draws.mean(1) - mean) <= 4.5 * std / count**0.5 + 1e-9).all()
    assert (abs(squares.mean(1) - std**2) <= 4.5 * squares.std(1) / count**0.5 + 1e-3 * std**2).all()


@pytest.mark.parametrize(
    "kind",
    [kind if kind in QUICK else pytest.param(kind, marks=pytest.mark.medium) for kind in [*REGRESSORS, *OTHERS]],
)
def test_all_ways_to_predict_agree(kind, tmp_path):
    assert_all_agree(fit_of(kind), ROWS, tmp_path, not (kind in NOT_EXPORTED or kind.endswith("_background")))


@pytest.mark.medium
def test_they_agree_for_a_series(tmp_path):
    dates, months = pd.date_range("2010", periods=80, freq="MS"), np.arange(60)
    values = np.exp(months / 40) * (5 + np.sin(np.pi * months / 6)) + np.random.default_rng(0).normal(0, 0.2, 60)
    model = ms.MultiscaleRegressor(random_state=0).fit(pd.DataFrame({"date": dates[:60]}), values)
    assert_all_agree(model, pd.DataFrame({"date": dates[[30, 62, 79]]}), tmp_path, True)


@pytest.mark.medium
def test_they_agree_for_a_background_whose_kernel_is_sampled(tmp_path):
    rows = np.random.default_rng(0).normal(size=(48, 4))
    with short_run():
        model = ms.MultiscaleRegressor(
            2, inference="svi", background=ms.RadialMaternKernel(2.0), max_iter=60, num_samples=12, random_state=0
        ).fit(rows[3:], np.sin(rows[3:]).sum(1))
    assert_all_agree(model, pd.DataFrame(rows[:3]), tmp_path, False)


def assert_all_agree(model, ROWS, tmp_path, is_exported):
    has_counts, is_own = model.likelihood in ("poisson", "negative_binomial"), callable(model.likelihood)
    (mean, std), inner = model.predict(ROWS, True), model.predict(ROWS, True, include_noise=False)[1]
    np.testing.assert_allclose(model.predict(ROWS), mean, rtol=1e-9)

    draws = model.sample_y(ROWS, 20_000)
    assert_draws_have(draws, mean, std)
    means = model.sample_y(ROWS, 20_000, include_noise=False)
    assert_draws_have(means, mean, inner)
    functions = np.array([f(ROWS) for f in model.sample_functions(300)]).T
    assert_draws_have(
        np.exp(functions) if has_counts else 50 + 2 * functions if is_own else functions, mean, inner
    )

    if not (has_counts or is_own):
        covariance = model.predict(ROWS, return_cov=True, include_noise=False)[1]
        np.testing.assert_allclose(np.diag(covariance), inner**2, rtol=1e-6)
        np.testing.assert_allclose(np.diag(model.predict(ROWS, return_cov=True)[1]), std**2, rtol=1e-6)
        np.testing.assert_allclose(np.corrcoef(means), covariance / np.outer(inner, inner), atol=0.06)

    levels = np.array([0.1, 0.5, 0.9])
    for row, sample, quantiles in zip(range(3), draws, model.predict_quantiles(ROWS, levels), strict=True):
        below, up_to = (compare(sample[:, None], quantiles).mean(0) for compare in (np.less, np.less_equal))
        assert (below < levels + 0.025).all()
        assert (up_to > levels - 0.025).all()
        if is_own and row:
            continue  # Its density is a sum over 40 values of f, which is too coarse where f is wide.
        grid = np.arange(quantiles[0], quantiles[2] + 1) if has_counts else np.linspace(*quantiles[::2], 400)
        density = np.exp(model.log_predictive_density(ROWS.iloc[[row] * len(grid)], grid))
        mass = density.sum() if has_counts else np.trapezoid(density, grid)
        assert mass == pytest.approx(up_to[2] - below[0], abs=0.025)

    model.save(tmp_path / "model")
    loaded = ms.load(tmp_path / "model", **({"likelihood": model.likelihood} if is_own else {}))
    np.testing.assert_array_equal(loaded.predict(ROWS, True), (mean, std))
    np.testing.assert_array_equal(loaded.sample_y(ROWS, 3), model.sample_y(ROWS, 3))
    if is_exported and not is_own:
        np.testing.assert_allclose(model.to_predictor().predict(ROWS, True), (mean, std), rtol=1e-6)


def test_a_drawn_log_rate_has_its_slope():
    (function,), rows = fitted("poisson").sample_functions(1), torch.tensor(ROWS.to_numpy())
    (slope,) = torch.autograd.grad(function(rows.requires_grad_()).sum(), rows)
    step = torch.tensor([0, 1e-2]).double()
    np.testing.assert_allclose(
        slope[:, 1], (function(rows + step) - function(rows - step)).detach() / 2e-2, rtol=5e-3
    )


@pytest.mark.medium
def test_the_predictor_takes_the_same_neighbors_on_a_grid():
    grid = np.stack(np.meshgrid(*[np.arange(66.0)] * 2), -1).reshape(-1, 2)
    targets = np.sin(grid[:, 0] / 3) * np.cos(grid[:, 1] / 4) + np.random.default_rng(0).normal(0, 0.3, len(grid))
    with short_run():
        model = ms.MultiscaleRegressor(
            background=ms.RadialMaternKernel([5.0, 5.0]), max_iter=5, random_state=0
        ).fit(grid, targets)
    np.testing.assert_allclose(
        model.to_predictor().predict(grid[::7]), model.predict(grid[::7]), rtol=0, atol=1e-8
    )
