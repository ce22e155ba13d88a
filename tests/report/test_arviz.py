"""``to_arviz``, the plots and the notebook summary, on real fits."""

import io

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure
from scipy import stats
from support import Dense, assert_moments, bumps, held_values, short_run, tensor, wave

from pyro_msgp import (
    MultiscaleFunction,
    MultiscaleModel,
    MultiscaleRegressor,
    diagnose,
    plots,
    run_map,
    run_svi,
    to_arviz,
)
from pyro_msgp._runtime.arviz_data import import_arviz

az = import_arviz()
NAME = "<b>cost $ (net) $"
X, y = bumps()
FRAME, Y = pd.DataFrame({NAME: 100 * X[:, 0]}), 10 * y + 50
OPTIONS = {
    "map": {},
    "svi": {"max_iter": 300, "num_samples": 200},
    "nuts": {"num_chains": 2, "num_warmup": 80, "num_samples": 100, "n_jobs": 1},
}
GROUPS = [
    "posterior",
    "predictions",
    "posterior_predictive",
    "prior",
    "prior_predictive",
    "observed_data",
]


@pytest.fixture(scope="module", params=OPTIONS)
def fitted(request):
    with short_run():
        regressor = MultiscaleRegressor(3, inference=request.param, random_state=0, **OPTIONS[request.param])
        return regressor.fit(FRAME, Y), regressor.to_arviz()


@pytest.fixture(scope="module")
def two_functions():
    rows, targets = wave(d=2)
    f, g = MultiscaleFunction("f", rows, 3), MultiscaleFunction("g", rows[:, :1], 2, zero_mean=True)

    def model(rows, targets=None):
        with pyro.plate("row_plate", len(rows)):
            mean = pyro.deterministic("total", f(rows) + g(rows[:, :1]), 0)
            pyro.sample("obs", dist.Normal(mean, 0.3), obs=targets)

    with short_run():
        return run_svi(model, rows, targets, max_iter=20, num_samples=50, random_state=0)


def function_values(group, x):
    centers, sigma, weights = (
        group[name].values.reshape(*group["weights"].shape, 1) for name in ("centers", "sigma", "weights")
    )
    return (weights * np.exp(-((x - centers) ** 2) / (2 * sigma))).sum(2) + group["intercept"].values[..., None]


def new_axes():
    return Figure().subplots()


class TestToArviz:
    def test_groups_names_and_units(self, fitted):
        regressor, data = fitted
        posterior = data["posterior"]
        assert all(group in data for group in GROUPS)
        is_honest = regressor.inference == "nuts" or (regressor.diagnose().pareto_k or 1) < 0.7
        assert ("log_likelihood" in data) == is_honest
        assert ("sample_stats" in data) == (regressor.inference == "nuts")
        names = {
            "weights",
            "intercept",
            "centers",
            "sigma",
            "sigma_ratio",
            "lengthscale",
            "variance",
            "noise_std",
            "width_deviation",
        }
        assert set(posterior.data_vars) == set(data["prior"].data_vars) == names
        assert posterior["sigma"].dims == ("chain", "draw", "basis", "feature")
        assert posterior["feature"].values.tolist() == [NAME]
        np.testing.assert_allclose(posterior["sigma"].median(("chain", "draw")), regressor.sigma_)
        np.testing.assert_allclose(np.sort(regressor.sigma_[:, 0]), [400, 1600, 3600], rtol=0.25)
        deviation = ((posterior["sigma"] - posterior["lengthscale"] ** 2) / FRAME[NAME].var(ddof=0)) ** 2
        np.testing.assert_allclose(posterior["width_deviation"], deviation.mean(("basis", "feature")))

    def test_pointwise_groups_follow_from_the_posterior(self, fitted):
        data = fitted[1]
        mean, noise = (
            function_values(data["posterior"], FRAME[NAME].values),
            data["posterior"]["noise_std"].values[..., None],
        )
        if fitted[0].inference == "nuts":
            np.testing.assert_allclose(data["log_likelihood"]["obs"], stats.norm.logpdf(Y, mean, noise), atol=1e-8)
        np.testing.assert_allclose(data["predictions"]["mean"], mean[..., data["predictions"]["row"].values])
        residuals = (data["posterior_predictive"]["obs"].values - mean) / noise
        assert stats.kstest(residuals.ravel()[:20_000], "norm").pvalue > 1e-3
        np.testing.assert_array_equal(data["observed_data"]["obs"], Y)

    def test_the_prior_ignores_the_data(self, fitted):
        prior = fitted[1]["prior"]
        log_width = np.log(2 * prior["sigma_ratio"].values.ravel() - 1)
        assert stats.kstest(log_width / fitted[0].width_prior_std_, "norm").pvalue > 1e-3
        assert stats.kstest(prior["intercept"].values[0], stats.norm(Y.mean(), 10 * Y.std()).cdf).pvalue > 1e-3
        residuals = fitted[1]["prior_predictive"]["obs"].values - function_values(prior, FRAME[NAME].values)
        assert stats.kstest((residuals / prior["noise_std"].values[..., None])[0, :, 0], "norm").pvalue > 1e-3

    @pytest.mark.filterwarnings("ignore:Estimated shape parameter")
    def test_loo_and_netcdf(self, fitted, tmp_path):
        regressor, data = fitted
        data.to_netcdf(str(tmp_path / "fit.nc"))
        loaded = az.from_netcdf(str(tmp_path / "fit.nc"))
        found, expected = diagnose(loaded), regressor.diagnose()
        assert str(found) == str(diagnose(data))
        assert (found.ok, found.divergences) == (expected.ok, expected.divergences)
        if expected.widths:
            # The estimator judges its draws in standard units, where ranks can tie differently.
            assert found.widths.r_hat == pytest.approx(expected.widths.r_hat, abs=0.003)
        if regressor.inference != "nuts" and "log_likelihood" not in loaded:
            assert "LOO would flatter it" in loaded["posterior"].attrs["no_log_likelihood"]
            return
        loo = az.loo(loaded)
        elpd = loo.elpd_loo if az.__version__.startswith("0.") else loo.elpd
        assert elpd / len(Y) == pytest.approx(-stats.norm.entropy(), abs=0.1)

    def test_a_map_fit_keeps_the_weights_covariance(self):
        rows, targets = wave()
        model = MultiscaleModel(rows, priors=held_values() | {"intercept": dist.Normal(0.0, 2.0)})
        posterior = to_arviz(run_map(model, rows, targets, random_state=0))["posterior"]
        draws = np.c_[posterior["weights"].values[0], posterior["intercept"].values[0]]
        assert_moments(torch.from_numpy(draws), *Dense(**held_values()).posterior(rows, targets, 2.0))

    def test_two_functions(self, two_functions):
        data = to_arviz(two_functions)
        assert data["posterior"]["g.sigma"].dims == ("chain", "draw", "g.basis", "g.feature")
        assert data["posterior_predictive"]["obs"].dims == ("chain", "draw", "row_plate")
        parts = data["predictions"]["f.values"] + data["predictions"]["g.values"]
        np.testing.assert_allclose(data["posterior"]["total"], parts, atol=1e-9)

    def test_a_model_that_does_not_vectorize_with_a_mask_and_a_guide_of_ones_own(self):
        values, seen = tensor([1.0, 2.0, 9.0]), torch.tensor([True, True, False])

        def model():
            loc = pyro.sample("loc", dist.Normal(tensor(0.0), 1.0))
            with pyro.plate("data", 3), pyro.poutine.mask(mask=seen):
                pyro.sample("obs", dist.StudentT(4.0, loc, 1.0 if loc.item() > 0 else 2.0), obs=values)

        def guide():
            pyro.sample("loc", dist.Normal(tensor(0.0), 1.0))

        data = to_arviz(guide, model=model, num_samples=50)
        loc = data["posterior"]["loc"].values[..., None]
        expected = stats.t.logpdf(values[seen], 4, loc, np.where(loc > 0, 1, 2))
        np.testing.assert_allclose(data["log_likelihood"]["obs"], expected)
        with pytest.raises(ValueError, match="model=model"):
            to_arviz(guide)

    def test_pointwise_groups_have_a_limit(self, two_functions, monkeypatch):
        monkeypatch.setattr("pyro_msgp._report.arviz.MAX_POINTWISE", 100)
        with pytest.warns(UserWarning, match="left out"):
            data = to_arviz(two_functions)
        assert [group for group in GROUPS if group in data] == [
            "posterior",
            "predictions",
            "prior",
            "observed_data",
        ]


class TestPlots:
    def test_fit(self, fitted):
        regressor = fitted[0]
        for source in fitted:
            ax = new_axes()
            assert plots.plot_fit(source, FRAME, Y, ax=ax) is ax
            grid, mean = ax.lines[-1].get_data()
            expected, std = regressor.predict(grid[:, None], return_std=True)
            np.testing.assert_allclose(mean, expected, atol=0.05)
            # ArviZ data hold the model's own draws, without the estimator's widening.
            top = ax.collections[0].get_paths()[0].vertices[:, 1].max()
            assert top == pytest.approx(max(expected + 2 * std), abs=1e-6 if source is regressor else 0.3)
            marks, own, half = ax.child_axes[0].lines
            np.testing.assert_allclose(
                np.array(marks.get_xydata(), float), np.c_[regressor.centers_, regressor.sigma_]
            )
            assert own.get_ydata()[0] == 2 * half.get_ydata()[0] == pytest.approx(regressor.lengthscale_[0] ** 2)

    def test_widths_and_basis(self, fitted):
        regressor, data = fitted
        ax = plots.plot_widths(data, feature=NAME, ax=new_axes())
        np.testing.assert_allclose(
            ax.lines[0].get_ydata(), data["posterior"]["sigma"].median(("chain", "draw"))[:, 0]
        )
        assert len(ax.collections) == (3 if regressor.inference == "map" else 6)
        peaks = [
            line.get_xydata()[line.get_ydata().argmax()]
            for line in plots.plot_basis(regressor, ax=new_axes()).lines
        ]
        np.testing.assert_allclose(sorted(map(tuple, peaks)), [(-250, 10), (30, 12), (260, 8)], rtol=0.2)

    @pytest.mark.parametrize("plot", [plots.plot_fit, plots.plot_widths, plots.plot_basis])
    def test_names_stay_text(self, fitted, plot):
        ax, svg = plot(fitted[0]), io.StringIO()
        with pyplot.rc_context({"svg.fonttype": "none"}):
            ax.figure.savefig(svg, format="svg")
        pyplot.close(ax.figure)
        assert "&lt;b&gt;cost $ (net) $" in svg.getvalue()

    def test_surface(self, two_functions):
        ax = plots.plot_surface(two_functions, wave(d=2)[0], name="f", ax=new_axes())
        centers, sigma = (np.median(two_functions.samples[name], 0) for name in ("f.centers", "f.sigma"))
        outlines = np.array([line.get_xydata() for line in ax.lines])
        np.testing.assert_allclose(((outlines - centers[:, None]) ** 2 / sigma[:, None]).sum(-1), 1)
        corner = tensor([[ax.get_xlim()[1], ax.get_ylim()[0]]])
        draws = two_functions.samples
        values = (
            draws["f.weights"] * (-((corner - draws["f.centers"]) ** 2 / (2 * draws["f.sigma"])).sum(-1)).exp()
        ).sum(-1)
        assert ax.collections[0].get_array()[0, -1] == pytest.approx(values.mean().item())

    def test_mistakes_are_named(self, two_functions):
        with pytest.raises(ValueError, match=r"one of \['f', 'g'\]"):
            plots.plot_widths(two_functions)
        with pytest.raises(ValueError, match="plot_surface two"):
            plots.plot_fit(two_functions, name="f")
        with pytest.raises(ValueError, match="feature must be"):
            plots.plot_basis(two_functions, name="f", feature=2)
        with pytest.raises(TypeError, match="Expected ArviZ data"):
            plots.plot_fit(X)


def test_the_notebook_summary(fitted, two_functions):
    regressor = fitted[0]
    html = regressor._repr_mimebundle_()["text/html"]
    assert "sigma[&lt;b&gt;cost $ (net) $]" in html
    assert NAME not in html
    assert f"<td>{regressor.noise_std_:.3f}"[:7] in html
    assert "g: 2 basis function(s)" in two_functions._repr_html_()
    assert "MultiscaleRegressor" in MultiscaleRegressor()._repr_mimebundle_()["text/html"]
