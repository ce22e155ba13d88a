"""What a MAP fit settles for itself, its error bars, and the method's forerunners."""

import numpy as np
import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from support import BRIEF, bump_signal, bumps, fit_briefly, short_run, slow, wave

from pyro_msgp import MultiscaleRegressor, plots


def fit(X, y, n_basis, **options):
    return MultiscaleRegressor(n_basis, random_state=0, verbose=False, **options).fit(X, y)


def ridge(n, d=2, seed=0):
    """One thin Gaussian along the diagonal of the first two inputs."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (n, d))
    covariance = np.array([[0.6, 0.54], [0.54, 0.6]])
    signal = np.exp(-0.5 * (X[:, :2] @ np.linalg.inv(covariance) * X[:, :2]).sum(1))
    return X, signal + 0.03 * rng.standard_normal(n), covariance


class TestRotated:
    @pytest.mark.parametrize(
        "options",
        [
            {},
            slow({"inference": "svi"}),
            slow({"inference": "nuts", "num_chains": 1, "num_warmup": 60, "num_samples": 60}),
        ],
        ids=["map", "svi", "nuts"],
    )
    def test_it_finds_a_covariance(self, options):
        X, y, covariance = ridge(300)
        with short_run():
            regressor = fit(X, y, 1, basis="rotated", **options)
        np.testing.assert_allclose(regressor.covariance_[0], covariance, rtol=0.1)
        np.testing.assert_allclose(regressor.sigma_[0], np.diag(regressor.covariance_[0]))
        data = regressor.to_arviz()
        assert data["posterior"]["covariance"].dims[2:] == ("basis", "feature", "other_feature")
        outline = plots.plot_surface(data, X).lines[0].get_xydata() - regressor.centers_[0]
        np.testing.assert_allclose((outline @ np.linalg.inv(covariance) * outline).sum(1), 1, atol=0.15)
        assert len(plots.plot_basis(regressor, X).lines) == 1

    @pytest.mark.slow
    def test_among_many_inputs_those_that_matter_turn(self):
        X, y, covariance = ridge(400, 12)
        with short_run():
            regressor = fit(X[:, ::-1], y, 1, basis="rotated", objective="evidence", max_iter=200)
        found = regressor.covariance_[0]
        np.testing.assert_allclose(found[-2:, -2:], covariance, rtol=0.25)
        assert np.count_nonzero(found) == 10 * 10 + 2


class TestAuto:
    def test_noise_gets_the_safe_objective(self):
        rng = np.random.default_rng(0)
        X = rng.normal(size=(1100, 5))
        y = X[:, 0] + rng.normal(size=1100)
        regressor = fit(X[:100], y[:100], 10)
        assert (regressor.objective_, regressor.width_prior_std_) == ("tight", 1.0)
        assert {each["objective"] for each in regressor.candidates_} == {"tight", "evidence"}
        assert np.mean((regressor.predict(X[100:]) - y[100:]) ** 2) < 1.15

    @pytest.mark.slow
    def test_structure_gets_the_evidence_with_calibrated_error_bars(self):
        regressor = fit(*bumps(150), 3)
        assert regressor.objective_ == "evidence"
        assert len(regressor.candidates_) > 1
        X, y = bumps(3000, seed=1)
        mean, std = regressor.predict(X, return_std=True)
        assert 0.91 < np.mean(np.abs(y - mean) < 1.96 * std) < 0.985

    def test_an_overfitted_evidence_fit_knows_it(self):
        (X, y), (X_test, y_test) = wave(200, d=3), wave(2000, d=3, seed=1)
        with short_run():
            regressor = fit(X, y, 20, objective="evidence", max_iter=200)
        mean, std = regressor.predict(X_test, return_std=True)
        errors = np.abs(y_test.numpy() - mean)
        assert np.mean(errors < 1.96 * regressor.noise_std_) < 0.85
        assert np.mean(errors < 1.96 * std) > 0.89

    @pytest.mark.slow
    def test_n_basis_grows_until_it_stops_helping(self):
        X, y = wave(300)
        # With groups, the jump sampler leaves it to the held-out rows.
        regressor = MultiscaleRegressor("auto", objective="evidence", random_state=0, verbose=False)
        regressor.fit(3 * X, np.sin(6 * X[:, 0].numpy()) + y.numpy(), groups=np.arange(300))
        assert 4 < regressor.n_basis_ < max(each["n_basis"] for each in regressor.candidates_) <= 45
        assert regressor.noise_std_ == pytest.approx(0.1, rel=0.2)
        with pytest.raises(ValueError, match="needs inference='map'"):
            fit(X, y, "auto", inference="svi")


class TestWarmStart:
    @pytest.mark.parametrize("objective", ["evidence", "vfe", "tight"])
    def test_freeing_the_widths_never_does_worse(self, objective):
        X, y = wave(120, d=2)
        found = []
        regressor = MultiscaleRegressor(5, objective=objective, warm_start=True, random_state=0)
        for basis, max_iter in [("tied", 60), ("axis", 2), ("rotated", 20)]:
            with short_run():
                found.append(regressor.set_params(basis=basis, max_iter=max_iter).fit(X, y).log_objective_)
        assert found[0] - 1e-6 <= found[1] <= found[2] + 1e-6
        assert found[2] > found[0] + 0.01

    def test_a_new_basis_function_goes_where_it_helps_most(self):
        X, y = bumps()
        regressor = fit(X, y, 2, warm_start=True)
        before = regressor.centers_
        with short_run():
            regressor.set_params(n_basis=3, max_iter=1).fit(X, y)
        np.testing.assert_allclose(regressor.centers_[:2], before, atol=0.1)
        assert np.mean((regressor.predict(X) - bump_signal(X)) ** 2) < 0.003

    def test_growing_a_basis_that_has_nothing_to_gain(self):
        X, y = bumps(100)
        regressor = fit(X, X[:, 0] + y - bump_signal(X), 8, objective="vfe", warm_start=True)
        before = regressor.log_objective_
        with short_run():
            regressor.set_params(n_basis=30, max_iter=3).fit(X, X[:, 0] + y - bump_signal(X))
        assert regressor.log_objective_ > before - 1e-3


class TestErrorBars:
    @pytest.mark.parametrize("inference", BRIEF)
    def test_they_grow_in_a_gap_and_far_away(self, inference):
        X, y = (a.numpy() for a in wave(200))
        X, y = np.c_[X + 2 * np.sign(X), X[::-1]], y
        regressor = fit_briefly(MultiscaleRegressor, X, y, 6, inference, objective="evidence")
        near, gap, *far = regressor.predict([[3, 0], [0, 0], [90, 0], [3, -45]], True, include_noise=False)[1]
        assert gap > 3 * near
        assert min(far) > 0.9 * y.std()

    def test_they_leave_the_draws_alone(self):
        X, y = bumps()
        regressor = fit(X, y, 3)
        assert regressor._result.posterior.laplace is not None
        design = np.c_[np.exp(-((X - regressor.centers_.T) ** 2) / (2 * regressor.sigma_.T)), np.ones(len(X))]
        expected = regressor.noise_std_ * np.sqrt(np.diag(np.linalg.inv(design.T @ design)))[:3]
        np.testing.assert_allclose(
            regressor.to_arviz()["posterior"]["weights"].std(("chain", "draw")), expected, rtol=0.1
        )


class TestForerunners:
    def test_a_subset_of_the_rows(self):
        X, y = wave(80, d=2)
        regressor = fit(X, y, 30, basis="tied", centers="subset", objective="vfe")
        assert torch.cdist(torch.from_numpy(regressor.centers_), X).amin(1).max() < 1e-7
        assert len(np.unique(regressor.centers_, axis=0)) == 30
        assert regressor.score(X, y) > 0.9

    def test_the_exact_gp_is_scikit_learns(self):
        X, y = (a.numpy() for a in wave(80, d=2))
        regressor = fit(X, y, None, basis="exact", priors={"intercept": 0.0})
        variance = regressor._result.posterior.draws["variance"].item()
        kernel = ConstantKernel(variance) * RBF(regressor.lengthscale_) + WhiteKernel(regressor.noise_std_**2)
        peer, new = GaussianProcessRegressor(kernel, optimizer=None).fit(X, y), 0.8 * X[:20]
        np.testing.assert_allclose(
            regressor.predict(new, return_cov=True)[1], peer.predict(new, return_cov=True)[1], atol=1e-6
        )
        np.testing.assert_allclose(regressor.predict(new), peer.predict(new), atol=1e-4)
        assert regressor.log_objective_ == pytest.approx(peer.log_marginal_likelihood_value_, abs=1e-3)
        assert (
            regressor.log_objective_
            > GaussianProcessRegressor(kernel).fit(X, y).log_marginal_likelihood_value_ - 1
        )

    def test_the_exact_gp_refuses_many_rows(self):
        with pytest.raises(ValueError, match="at most 5,000 rows"):
            fit(*wave(5001), None, basis="exact")
