"""``summary``, ``predict_quantiles`` and ``plot_effect``."""

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
from kinds import KINDS, NEW, fitted
from scipy import integrate, stats
from sklearn.base import clone
from support import short_run, slow, tensor

import pyro_msgp as ms
from pyro_msgp import plots
from pyro_msgp._objectives.likelihoods import Component, find_likelihood
from pyro_msgp._predict.quantiles import mixture_quantiles
from pyro_msgp._runtime.arviz_data import import_arviz

AGE, LEVELS, QUIET = "age <b>$x$", np.array([0.025, 0.5, 0.9]), {"random_state": 0, "verbose": False}
EFFECTS = {"$a<i>$": 0.0, "Bern": 1.5, "Chur": 0.0}


def table(n, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({AGE: rng.uniform(0, 20 * np.pi, n), "town": rng.choice(list(EFFECTS), n)})
    X["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 700, n), "D")
    return X, np.sin(X[AGE] / 10) + X["town"].map(EFFECTS) + rng.normal(0, 0.5, n)


X, y = table(400, 0)


@pytest.fixture(scope="module")
def model():
    return ms.MultiscaleRegressor(**QUIET).fit(X, y)


@pytest.mark.medium
def test_it_finds_what_the_data_were_made_of(model):
    found = model.summary()
    # The wave and the towns each have the variance 0.5, and the noise 0.25.
    assert found.columns["importance"][[AGE, "town", "day"]].tolist() == pytest.approx([0.5, 0.5, 0], abs=0.1)
    assert found.columns["scale"][AGE] == pytest.approx(10, rel=0.2)
    assert np.isnan(found.columns["scale"]["town"])
    assert (found.shares["noise"], sum(found.shares.values())) == pytest.approx((0.2, 1), abs=0.04)
    held_out = model.summary(*table(3000, 1)).scores
    assert found.scores["RMSE"] == pytest.approx(held_out["RMSE"], rel=0.08)
    assert held_out["mean log density"] == pytest.approx(-stats.norm(0, 0.5).entropy(), abs=0.06)
    assert held_out["share within the 95% interval"] == pytest.approx(0.95, abs=0.025)


def test_users_text_stays_text(model):
    found = model.summary()
    assert AGE in str(found)
    assert "age &lt;b&gt;$x$" in found._repr_html_()
    ax = plots.plot_effect(model, [AGE, "town"])
    assert not any(each.get_parse_math() for each in [ax.xaxis.label, *ax.get_yticklabels()])


@pytest.mark.parametrize("settings", [{}, {"n_basis": 3}])
@pytest.mark.medium
def test_its_arguments_repeat_the_fit(settings):
    first = ms.MultiscaleRegressor(**QUIET, **settings).fit(X[[AGE, "day"]], y - X["town"].map(EFFECTS))
    arguments = first.summary().arguments
    assert arguments
    again = clone(first).set_params(**arguments).fit(X[[AGE, "day"]], y - X["town"].map(EFFECTS))
    np.testing.assert_allclose(again.predict(X[[AGE, "day"]]), first.predict(X[[AGE, "day"]]), atol=0.05)


@pytest.mark.parametrize("kind", [slow(kind) if kind.endswith("_jump") else kind for kind in KINDS])
@pytest.mark.medium
def test_every_kind_of_fit_has_one_also_when_loaded(kind, tmp_path):
    fitted(kind).save(tmp_path / "model")
    loaded = ms.load(tmp_path / "model")
    assert str(loaded.summary(NEW)).startswith(type(loaded).__name__)
    pd.testing.assert_frame_equal(loaded.summary(NEW).columns, fitted(kind).summary(NEW).columns)
    assert (loaded.summary().columns is None) == ("pass X" in loaded.summary().chosen)
    assert len(fitted(kind).summary().columns) == 2


@pytest.mark.medium
@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_a_samplers_score_is_arvizs_loo():
    with short_run():
        sampled = ms.MultiscaleRegressor(2, inference="nuts", num_chains=1, **QUIET).fit(X[[AGE]][:80], y[:80])
    loo = import_arviz().loo(sampled.to_arviz())
    expected = getattr(loo, "elpd_loo", None) or loo.elpd
    assert sampled.summary().scores["mean log density"] == pytest.approx(expected / 80, abs=1e-3)


@pytest.mark.medium
def test_the_effect_of_a_column(model):
    ax = plots.plot_effect(model, AGE)
    grid, mean = ax.lines[0].get_data()
    np.testing.assert_allclose(mean, np.sin(grid / 10) + 0.5, atol=0.25)
    edge = ax.collections[0].get_paths()[0].vertices
    assert 0.04 < np.median(np.abs(edge[:, 1] - np.interp(edge[:, 0], grid, mean))) < 0.2
    ax = plots.plot_effect(model, "town")
    assert [each.get_text() for each in ax.get_xticklabels()] == list(EFFECTS)
    np.testing.assert_allclose(np.diff(ax.lines[0].get_ydata()), [1.5, -1.5], atol=0.15)
    with pytest.raises(ValueError, match="one or two of"):
        plots.plot_effect(model, "height")


@pytest.mark.parametrize("kind", ["three_classes", "two_classes"])
def test_the_effect_on_classes_is_their_probability(kind):
    lines = plots.plot_effect(fitted(kind), 1).lines
    values = np.array([line.get_ydata() for line in lines])
    assert 0 <= values.min() < values.max() <= 1
    assert len(lines) == 1 or np.allclose(values.sum(0), 1)


class TestQuantiles:
    def test_gaussian_ones_are_those_of_predict(self, model):
        mean, std = model.predict(X[:20], return_std=True)
        np.testing.assert_allclose(
            model.predict_quantiles(X[:20], LEVELS), stats.norm.ppf(LEVELS, mean[:, None], std[:, None]), atol=1e-8
        )

    @pytest.mark.medium
    def test_a_gap_gives_those_of_the_mixture(self, model):
        row, grid = X[:1].assign(town=None), np.linspace(-4, 6, 2000)
        cdf = integrate.cumulative_trapezoid(
            np.exp(model.log_predictive_density(row.iloc[[0] * 2000], grid)), grid, initial=0
        )
        np.testing.assert_allclose(
            model.predict_quantiles(row, LEVELS)[0], np.interp(LEVELS, cdf, grid), atol=1e-3
        )

    @pytest.mark.parametrize("variance", [0.0, 0.01, 25.0])
    def test_student_t_against_quadrature(self, variance):
        part = Component(
            tensor([[1.0]]), tensor([[variance]]), {"noise_std": tensor([[0.5]]), "df": tensor([[2.5]])}
        )
        found = mixture_quantiles(find_likelihood("student_t"), [part], LEVELS)[0]
        f = 1 + variance**0.5 * stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)
        np.testing.assert_allclose(stats.t.cdf(found[:, None], 2.5, f, 0.5).mean(1), LEVELS, atol=2e-4)

    @pytest.mark.parametrize("likelihood", ["poisson", "negative_binomial"])
    def test_counts_are_whole_and_follow_the_exposure(self, likelihood):
        x = X[[AGE]][:100]
        counts = np.random.default_rng(0).negative_binomial(5, 1 / (1 + np.exp(np.sin(x[AGE] / 10))))
        fit = ms.MultiscaleRegressor(3, likelihood=likelihood, objective="tight", **QUIET).fit(x, counts)
        for exposure in (0.05, 30.0):
            chances = np.exp(fit.log_predictive_density(x.iloc[[0] * 5000], np.arange(5000), exposure=exposure))
            found = fit.predict_quantiles(x[:1], LEVELS, exposure=exposure)[0]
            assert found.tolist() == np.searchsorted(chances.cumsum(), LEVELS).tolist()

    @pytest.mark.medium
    def test_a_likelihood_of_ones_own(self):
        x = X[[AGE]][:150]
        times = np.random.default_rng(0).exponential(np.exp(np.sin(x[AGE] / 10)))
        fit = ms.MultiscaleRegressor(
            3, likelihood=lambda f: dist.Exponential((-f).exp()), objective="tight", **QUIET
        )
        found = fit.fit(x, times).predict_quantiles(x[:5], LEVELS)
        np.testing.assert_allclose(
            (fit.sample_y(x[:5], 20_000)[:, None] < found[..., None]).mean(-1), [LEVELS] * 5, atol=0.02
        )

    @pytest.mark.parametrize("levels", [[5, 95], [], [0.0], [[0.5]]])
    def test_what_is_no_quantile_is_refused(self, model, levels):
        with pytest.raises(ValueError, match="between 0 and 1"):
            model.predict_quantiles(X[:2], levels)
