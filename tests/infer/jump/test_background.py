"""Jumps over a background draw from the posterior that they claim, and report what stands out."""

import weakref

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
from infer.jump.test_sampler import PRIORS, X, Y, assert_shares, covariances, run
from kinds import NEW, fitted
from pyro.infer import Predictive
from scipy import stats
from support import short_run, slow, tensor

import pyro_msgp as ms
from pyro_msgp import plots
from pyro_msgp._core.dataset import Dataset
from pyro_msgp._infer.jump.driver import sample_gaussian
from pyro_msgp._model.auto_prior import UpTo
from pyro_msgp._rkhs.features import FeatureMap

BOTH = PRIORS | {
    "background.lengthscale": dist.LogNormal(0.0, 0.3),
    "background.variance": dist.LogNormal(-2.0, 0.7),
}
KERNEL = ms.GaussianKernel(1.0)


def with_sines(rng, count, m, rows):
    """As ``covariances``, with 16 sines on a box of half-width 2.8. It also gives their variance."""
    covariance, noise = covariances(rng, count, m, rows)
    scale, variance = rng.lognormal(0, 0.3, (count, 1, 1)), rng.lognormal(-2, 0.7, (count, 1, 1))
    omega = np.arange(1, 17) * np.pi / 5.6
    spectrum = variance * np.sqrt(2 * np.pi) * scale * np.exp(-0.5 * (scale * omega) ** 2) / 2.8
    sines = np.sin((rows[:, None] + 2.8) * omega)
    return covariance + sines * spectrum @ sines.T, noise, variance


def rank(rng, draws, truth):
    return (int((draws < truth).sum()) + rng.uniform()) / (len(draws) + 1)


@pytest.mark.medium
def test_the_posterior_is_that_of_numerical_integration():
    rng, evidences, variances = np.random.default_rng(0), [], []
    for m in range(4):
        covariance, noise, variance = with_sines(rng, 60_000, m, X[:, 0])
        covariance = tensor(covariance + noise[..., None] ** 2 * np.eye(12))
        normal = dist.MultivariateNormal(tensor(0 * Y), covariance, validate_args=False)
        weights = normal.log_prob(tensor(Y)).exp().numpy() * stats.poisson.pmf(m, 1.5)
        evidences.append(weights.mean())
        variances.append(np.mean(weights * np.log(variance).ravel()))

    model = ms.MultiscaleModel(X, UpTo(3), y=Y, priors=BOTH | {"n_basis": dist.Poisson(1.5)}, background=KERNEL)
    draws = sample_gaussian(model, Dataset(tensor(X), tensor(Y)), run(2, 50, 4000, 10)).draws
    assert_shares(draws["n_basis"].numpy(), evidences / np.sum(evidences), slack=0.005)
    assert draws["background.variance"].log().mean() == pytest.approx(sum(variances) / sum(evidences), abs=0.05)


@pytest.mark.parametrize(("size", "count"), [("sampled", 20), slow("sampled", 400), slow("fixed", 100)])
@pytest.mark.medium
def test_simulation_based_calibration(size, count):
    rng, ranks, is_fixed = np.random.default_rng(0), [], size == "fixed"
    priors = BOTH if is_fixed else BOTH | {"n_basis": dist.Poisson(2.0)}
    model = ms.MultiscaleModel(X, 1 if is_fixed else UpTo(30), y=Y, priors=priors, background=KERNEL)
    for seed in range(count):
        m = 1 if is_fixed else rng.poisson(2)
        covariance, noise, variance = with_sines(rng, 1, m, np.r_[0.3, X[:, 0]])
        f = rng.multivariate_normal(np.zeros(13), covariance[0], check_valid="ignore")
        data = Dataset(tensor(X), tensor(f[1:] + noise[0] * rng.standard_normal(12)))
        if is_fixed:
            with short_run():
                options = {"num_chains": 1, "num_warmup": 100, "num_samples": 196, "random_state": seed}
                posterior = ms.run_nuts(model, data.X, data.y, verbose=False, **options).posterior.thinned(49)
        else:
            posterior = sample_gaussian(model, data, run(1, 20, 49, 40, seed)).posterior
        counts = posterior.used.sum(1) + tensor(rng.uniform(size=49))
        ranks.append(
            [
                rank(rng, counts, m + rng.uniform()),
                rank(rng, posterior.draws["noise_std"], noise.item()),
                rank(rng, posterior.draws["background.variance"], variance.item()),
                rank(rng, posterior.each_draw(tensor([[0.3]])), f[0]),
            ]
        )
    assert stats.kstest(ranks, "uniform").pvalue.min() > 0.003


@pytest.mark.medium
def test_a_model_of_ones_own_has_the_same_posterior():
    """It goes through the stand-in, where the other integrates the weights out."""
    priors = {key: prior for key, prior in BOTH.items() if key not in ("noise_std", "intercept")}
    priors["n_basis"] = dist.Poisson(1.5)
    f = ms.MultiscaleFunction("f", X, "auto", priors=priors, background=KERNEL)

    def model(X, y=None):
        level, noise = (pyro.sample(name, PRIORS[name]) for name in ("intercept", "noise_std"))
        values = pyro.deterministic("values", level + f(X))
        with pyro.plate("rows", len(X)):
            pyro.sample("y", dist.Normal(values, noise), obs=y)

    own = ms.run_nuts(model, tensor(X), tensor(Y), num_chains=2, num_warmup=100, num_samples=1500, random_state=0)
    plain = ms.MultiscaleModel(X, UpTo(30), y=Y, priors=BOTH | priors, background=KERNEL)
    expected = sample_gaussian(plain, Dataset(tensor(X), tensor(Y)), run(2, 50, 3000, 10)).posterior
    assert own.samples["f.n_basis"].mean() == pytest.approx(expected.draws["n_basis"].mean().item(), abs=0.15)
    few = {name: value[::3] for name, value in own.samples.items()}
    values = Predictive(model, few, parallel=True)(tensor(np.r_[X, [[30.0]]]))["values"].squeeze()
    np.testing.assert_allclose(values[:, :-1].mean(0), expected.each_draw(tensor(X)).mean(0), atol=0.04)
    np.testing.assert_allclose(values[:, :-1].std(0), expected.each_draw(tensor(X)).std(0), rtol=0.12)
    # Far away, there is at least the background's own variance besides the intercept's.
    assert values[:, -1].var() > few["f.background.variance"].mean() + few["intercept"].var()


@pytest.fixture(scope="module")
def rough():
    rng = np.random.default_rng(1)
    x = np.sort(rng.uniform(0, 10, 300))
    field = 0.5 * np.linalg.cholesky(np.exp(-np.abs(x[:, None] - x) / 2)) @ rng.normal(size=300)
    bumps = 2.5 * np.exp(-0.5 * ((x - 3) / 0.1) ** 2) - 2.5 * np.exp(-0.5 * ((x - 7) / 0.2) ** 2)
    y = field + bumps + rng.normal(0, 0.1, 300)
    return ms.MultiscaleRegressor(inference="jump", random_state=0).fit(x[:, None], y), x[:, None], field


@pytest.mark.medium
def test_features_on_a_rough_field_are_a_row_each(rough):
    model, x, field = rough
    table = model.basis_table().query("probability > 0.8")
    np.testing.assert_allclose(table["center"], [3, 7], atol=0.1)
    assert (abs(table["width"] - [0.1, 0.2]) < 3 * table["width_std"]).all()
    assert model.diagnose().ok
    parts = model.predict_components(x)
    np.testing.assert_allclose(sum(parts[name] for name in parts), model.predict(x))
    assert np.std(parts["background"] - field) < 0.4 * field.std()
    assert 0.3 < float(model.background_.nu) < 1.5
    assert "background of 210 sines" in " ".join(str(model.summary()).split())


@pytest.mark.medium
def test_the_plots_show_the_two_apart_and_read_the_bases_from_arviz_data(rough):
    model, x, field = rough
    (line,) = (line for line in plots.plot_fit(model, x).lines if line.get_label() == "background")
    assert np.std(np.interp(x[:, 0], *line.get_data()) - field) < 0.4 * field.std()
    data = model.to_arviz()
    np.testing.assert_allclose(plots.plot_widths(data).lines[0].get_ydata(), model.basis_table()["sigma"])
    assert sum(bar.get_height() for bar in plots.plot_n_basis(data).patches) == pytest.approx(1)
    with pytest.raises(ValueError, match="cannot rebuild a background"):
        plots.plot_fit(data, x)
    plt.close("all")


@pytest.mark.parametrize(
    "options", [{"background": None}, {"n_basis": 5}, {"kernel": "matern32"}, {"likelihood": "student_t"}]
)
def test_these_settings_give_the_bases_alone(options):
    with short_run():
        model = ms.MultiscaleRegressor(inference="jump", num_chains=1, num_warmup=3, num_samples=5, **options)
        assert model.set_params(random_state=0).fit(X, Y).background_ is None


def test_the_fitted_attributes_are_those_of_the_bases_and_the_trend():
    model = fitted("sines_jump")
    assert isinstance(model.kernel_.factors["trend"], ms.LinearKernel)
    assert model.basis_(NEW.to_numpy()).shape[1] == len(model.weights_) == len(model.centers_) + 2


def test_rounded_centers_do_not_keep_a_factor_for_every_draw(monkeypatch):
    alive, most, factor = weakref.WeakSet(), [], FeatureMap.unwhiten

    def unwhiten(self, white):
        alive.add(self)
        most.append(len(alive))
        return factor(self, white)

    monkeypatch.setattr(FeatureMap, "unwhiten", unwhiten)
    with short_run():
        options = {"num_chains": 1, "num_warmup": 5, "num_samples": 600, "random_state": 0}
        ms.MultiscaleRegressor(inference="jump", **options).fit(X + 1e9, Y)
    assert len(most) > 3
    assert max(most) <= 2
