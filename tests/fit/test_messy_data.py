"""The default on data as they come: heavy tails, copies, few rows, gaps, seasons, classes and counts."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics import log_loss

from pyro_msgp import MultiscaleClassifier, MultiscaleRegressor, PeriodicKernel, RadialMaternKernel, load

pytestmark = pytest.mark.filterwarnings("ignore:There is a value of")
rng = np.random.default_rng


def regressor(**options):
    return MultiscaleRegressor(random_state=0, verbose=False, n_jobs=1, **options)


def curve(X):
    return np.cos(1.5 * X[:, 0]) + 0.3 * X[:, -1]


def rows(seed, n, d=4, noise=0.15):
    X = rng(seed).uniform(-2, 2, (n, d))
    return X, curve(X) + rng(seed + 100).normal(0, noise, n)


def rmse(a, b):
    return float(np.sqrt(np.mean((np.asarray(a) - np.asarray(b)) ** 2)))


def covered(model, X, y):
    mean, std = model.predict(X, True)
    return np.mean(abs(y - mean) < 1.96 * std)


@pytest.fixture
def by_neighbors(monkeypatch):
    """From 200 places on, as it is from 4,000."""
    monkeypatch.setattr("pyro_msgp._predict.background.MOST_EXACT", 200)
    monkeypatch.setattr("pyro_msgp._fit.validation._RIVALED", 0)


class TestHeavyTails:
    def test_rare_claims_count_in_the_mean_and_not_in_the_median(self):
        X, paid = rng(0).normal(size=(250, 4)), rng(1).random(250) < 0.08
        y = paid * rng(2).gamma(3, 200, 250)
        model, new = regressor().fit(X, y), rng(3).normal(size=(50, 4))
        assert model.predict(new).mean() == pytest.approx(y.mean(), rel=0.1)
        assert model.predict(new, True)[1].mean() == pytest.approx(y.std(), rel=0.2)
        assert abs(model.predict_quantiles(new, [0.5])).max() < 0.02 * y.mean()

    def test_claims_that_depend_on_an_input_keep_that(self):
        X = rng(0).normal(size=(500, 4))
        y = (rng(1).random(500) < special.expit(2 * X[:, 0] - 3)) * rng(2).gamma(5, 100, 500)
        low, high = regressor().fit(X, y).predict([[-1.5, 0, 0, 0], [1.5, 0, 0, 0]])
        assert low < 50
        assert high > 150

    @pytest.mark.parametrize("path", ["plain", "groups", "replicates", "neighbors"])
    def test_a_typo_spoils_neither_the_curve_nor_the_quartiles(self, path, request):
        if path == "neighbors":
            request.getfixturevalue("by_neighbors")
        X, y = rows(0, 240)
        if path == "replicates":
            X = X[:80].repeat(3, 0)
            y = curve(X) + rng(5).normal(0, 0.15, 240)
        y[11] -= 80
        model = regressor().fit(X, y, groups=np.arange(240) // 4 if path == "groups" else None)
        new = X[11] + rng(1).normal(0, 0.1, (30, 4))
        assert rmse(model.predict(new), curve(new)) < 0.12
        assert np.diff(model.predict_quantiles(new, [0.25, 0.75])).mean() == pytest.approx(0.21, abs=0.07)
        assert "[11]" in model.diagnose().findings[-1]

    def test_a_run_of_unusual_rows_is_a_feature(self):
        X, y = rows(0, 250)
        run = X[:, 2].argsort()[90:96]
        y[run] += [2, 4, 5, 5, 3, 1.5]
        assert regressor().fit(X, y).predict(X[run]).mean() == pytest.approx(y[run].mean(), rel=0.15)

    def test_two_wild_rows_on_a_map_give_nothing_beyond_the_data(self):
        X, y = rows(0, 150, 2)
        y[np.square(X - X[0]).sum(1).argsort()[:2]] += [40, 28]
        mean = regressor().fit(X, y).predict(rng(1).uniform(-2, 2, (3000, 2)))
        assert y.min() - 0.05 * np.ptp(y) < mean.min() < mean.max() < 1.05 * y.max()


class TestWeightsAndCopies:
    @pytest.mark.parametrize("weight", [2.0, 1e-3, 850.0])
    def test_a_common_weight_changes_nothing(self, weight):
        X, y = rows(0, 80)
        plain, weighted = regressor().fit(X, y), regressor().fit(X, y, sample_weight=np.full(80, weight))
        np.testing.assert_allclose(weighted.predict(X, True), plain.predict(X, True), atol=1e-3)

    def test_copies_are_weights_and_leave_the_noise(self):
        (X, y), counts = rows(0, 100), 1 + (np.arange(100) < 25)
        copied = regressor().fit(X.repeat(counts, 0), y.repeat(counts))
        assert copied.noise_std_ == pytest.approx(regressor().fit(X, y).noise_std_, rel=0.3)
        assert covered(copied, X, curve(X) + rng(7).normal(0, 0.15, 100)) > 0.88
        # With one smoothness, since a close choice of that can go either way.
        copied, weighted = (regressor(background=RadialMaternKernel(2.0)) for _ in range(2))
        copied.fit(X.repeat(counts, 0), y.repeat(counts))
        assert rmse(copied.predict(X), weighted.fit(X, y, sample_weight=counts).predict(X)) < 0.01

    def test_coarse_targets_that_repeat_by_chance_all_count(self):
        X = np.arange(4.0).repeat(500)[:, None]
        y = rng(0).integers(0, 5, 2000) + (rng(1).random(2000) < 0.25 * X[:, 0])
        std = regressor().fit(X, y).predict(X[::500], True, include_noise=False)[1]
        assert std.max() < 1.3 * y.std() / 500**0.5


class TestWhatANewRowLacks:
    def test_many_columns_of_noise(self):
        X, y = rng(1).normal(size=(445, 35)), rng(2).normal(size=445)
        model = regressor().fit(X[:45], y[:45])
        assert model.summary().scores["RMSE"] == pytest.approx(rmse(model.predict(X[45:]), y[45:]), rel=0.3)
        assert covered(model, X[45:], y[45:]) > 0.87

    def test_scores_are_those_of_new_groups(self):
        (X, y), groups = rows(0, 180, 1), np.arange(180) // 6
        effects = rng(3).normal(0, 2, 30)
        summary = regressor().fit(X, y + effects[groups], groups=groups).summary()
        assert summary.scores["RMSE"] == pytest.approx(effects.std(), rel=0.2)

    @pytest.mark.medium
    def test_the_band_between_survey_lines(self):
        def coverage(seed):
            X = np.c_[np.arange(5.0).repeat(60), np.tile(np.linspace(0, 4, 60), 5)]
            every = np.r_[X, rng(seed).uniform(0, 4, (300, 2))]
            y = np.linalg.cholesky(Matern(2.0, nu=1.5)(every) + 0.05**2 * np.eye(600)) @ rng(seed).normal(size=600)
            return covered(regressor().fit(X, y[:300]), every[300:], y[300:])

        assert np.mean([coverage(seed) for seed in range(6)]) > 0.88


@pytest.mark.usefixtures("by_neighbors")
@pytest.mark.medium
class TestNeighborsSeeFar:
    def test_across_survey_lines(self):
        X = np.c_[np.arange(4.0).repeat(200), np.tile(np.linspace(0, 1, 200), 4)]
        y, new = curve(X) + rng(0).normal(0, 0.1, 800), rng(1).uniform(0, 1, (50, 2)) * [3, 1]
        model = regressor(background=RadialMaternKernel(2.0), priors={"intercept": 0.0}).fit(X, y)
        kernel = model.variance_ * Matern(model.lengthscale_, nu=1.5)
        exact = GaussianProcessRegressor(kernel, alpha=model.noise_std_**2, optimizer=None).fit(X, y)
        assert rmse(model.predict(new), exact.predict(new)) < 0.01

    def test_across_periods(self):
        x, new = np.linspace(0, 6, 700)[:, None], np.linspace(6.3, 7, 20)[:, None]
        y = np.cos(2 * np.pi * x[:, 0]) + rng(0).normal(0, 0.1, 700)
        model = regressor(background=PeriodicKernel(0.3, period=1.0)).fit(x, y)
        assert rmse(model.predict(new), np.cos(2 * np.pi * new[:, 0])) < 0.03

    def test_classes(self):
        X = rng(0).normal(size=(2400, 4))
        p = special.expit(2 * curve(X))
        y = rng(1).random(2400) < p
        found = MultiscaleClassifier(random_state=0).fit(X[:1400], y[:1400]).predict_proba(X[1400:])
        assert log_loss(y[1400:], found) < log_loss(y[1400:], p[1400:]) + 0.02


class TestSeries:
    @staticmethod
    def forecast(dates, truth, noise, ahead):
        X, y = pd.DataFrame({"date": dates}), truth + noise * rng(0).normal(size=len(truth))
        model = regressor().fit(X[:-ahead], y[:-ahead])
        assert covered(model, X[-ahead:], y[-ahead:]) > 0.8
        return model, rmse(model.predict(X[-ahead:]), truth[-ahead:])

    def test_a_yearly_season_that_grows(self):
        t = np.arange(120)
        truth = 100 * np.exp(t / 100) * (1 + 0.2 * np.sin(np.pi * t / 6))
        model, error = self.forecast(pd.date_range("2001", periods=120, freq="MS"), truth, 0.02 * truth, 24)
        assert error < 0.05 * truth[-24:].mean()
        assert "a yearly season" in model.summary().chosen
        assert "growth" in model.summary().chosen

    def test_weekends_on_a_line(self):
        dates = pd.date_range("2024", periods=140)
        model, error = self.forecast(dates, 0.05 * np.arange(140) + 3.0 * (dates.day_of_week > 4), 0.3, 21)
        assert error < 0.4
        assert "a weekly season" in model.summary().chosen

    def test_a_cycle_that_no_calendar_has(self):
        model, error = self.forecast(
            pd.date_range("2024", periods=260), np.sin(np.arange(260) * 2 * np.pi / 17), 0.3, 34
        )
        assert error < 0.25
        assert "a cycle of 17 days" in model.summary().chosen


class TestUpdate:
    @staticmethod
    def table(seed, n, kinds):
        X = pd.DataFrame({"kind": rng(seed).choice(kinds, n), "x": rng(seed + 1).uniform(0, 3, n)})
        return X, X["x"] + X["kind"].map({"oak": 0, "elm": 1, "ash": -6}) + rng(seed + 2).normal(0, 0.1, n)

    def test_a_new_level_is_learned_or_named(self, tmp_path):
        model, more = regressor().fit(*self.table(0, 60, ["oak", "elm"])), self.table(5, 30, ["ash"])
        model.save(tmp_path / "model")
        new, y = self.table(10, 60, ["oak", "elm", "ash"])
        assert rmse(model.update(*more).predict(new), y) < 0.15
        with pytest.warns(UserWarning, match="did not see"), pytest.warns(UserWarning, match="Fit again"):
            load(tmp_path / "model").update(*more)

    @pytest.mark.parametrize("surprise", ["feature", "typo"])
    def test_a_surprise_among_the_rows(self, surprise):
        def f(X):
            return curve(X) + (surprise == "feature") * 2 * np.exp(-((X[:, 0] - 1) ** 2) / 0.005)

        X = np.linspace(-2, 2.2, 15)[:, None]
        model, more = regressor().fit(X, curve(X) + rng(0).normal(0, 0.05, 15)), np.linspace(0.5, 1.5, 81)[:, None]
        y = f(more) + rng(1).normal(0, 0.05, 81) + (surprise == "typo") * 50 * (np.arange(81) == 40)
        assert model.update(more, y).predict([[1.0]]) == pytest.approx(f(np.ones((1, 1))), abs=0.15)


@pytest.mark.medium
class TestOtherLikelihoods:
    def test_rates_keep_their_mean_where_the_background_is_unsure(self):
        X = rng(0).normal(size=(1300, 3))
        y = rng(1).poisson(np.exp(1 + X[:, 0] / 2 + rng(2).normal(size=1300)))
        model = regressor(likelihood="poisson").fit(X[:300], y[:300])
        assert model.predict(X[300:]).mean() == pytest.approx(y[:300].mean(), rel=0.12)

    def test_student_t_ignores_typos(self):
        X, y = rows(0, 150)
        y[:5] += 30
        assert rmse(regressor(likelihood="student_t").fit(X, y).predict(X), curve(X)) < 0.08

    @pytest.mark.parametrize("k", [2, 3])
    def test_probabilities_are_near_the_true_ones(self, k):
        X = rng(0).normal(size=(2250, 4))
        p = special.softmax(np.c_[2 * curve(X), 0 * X[:, 0], 2 * X[:, 1]][:, :k], 1)
        y = (rng(1).random((2250, 1)) > p.cumsum(1)).sum(1)
        model = MultiscaleClassifier(random_state=0).fit(X[:250], y[:250])
        assert model.background_ is not None
        assert log_loss(y[250:], model.predict_proba(X[250:])) < log_loss(y[250:], p[250:]) + 0.035 * k
        assert model.summary().scores["mean log density"] == pytest.approx(-log_loss(y[:250], p[:250]), abs=0.12)
        assert model.to_arviz()["posterior_predictive"]["obs"].shape[-1] == 250


@pytest.mark.slow
def test_between_survey_lines_the_error_is_krigings_and_the_band_holds():
    X, kernel, covered = np.array([(a, b) for a in range(6) for b in np.linspace(0, 5, 80)]), Matern(2.0), []
    for seed in range(6):
        new = rng(seed).uniform(0, 5, (400, 2))
        y = np.linalg.cholesky(kernel(np.r_[X, new]) + 0.05**2 * np.eye(880)) @ rng(seed + 50).normal(size=880)
        mean, std = regressor().fit(X, y[:480]).predict(new, return_std=True)
        exact = GaussianProcessRegressor(kernel, alpha=0.05**2, optimizer=None).fit(X, y[:480]).predict(new)
        assert rmse(mean, y[480:]) < 1.3 * rmse(exact, y[480:])
        covered.append(np.mean(np.abs(mean - y[480:]) < 1.96 * std))
    assert np.mean(covered) > 0.9
