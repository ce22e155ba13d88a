"""Jumps inside a user's model, and under other likelihoods, draw from the posterior that they claim."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from infer.jump.test_sampler import PRIORS, X, assert_shares, covariances
from matplotlib.figure import Figure
from pyro.infer import Predictive
from scipy import special, stats
from support import CENTERS, SIGMA, bump_signal, bumps, fit_briefly, short_run, slow, tensor

import pyro_msgp as ms
from pyro_msgp import plots
from pyro_msgp._report.judging import convergence_of
from pyro_msgp._runtime.arviz_data import import_arviz

ROWS, ZERO = tensor(X), tensor(0.0)
COUNTS = tensor([1, 0, 2, 4, 7, 3, 1, 1, 0, 0, 1, 2])
OWN = {name: PRIORS[name] for name in ("centers", "log_width", "lengthscale", "variance")}
UP_TO_THREE = {"n_basis": dist.Categorical(tensor([0.3, 0.3, 0.25, 0.15]))}
BRIEF = {"num_chains": 1, "num_warmup": 10, "num_samples": 10, "random_state": 0}


def sample(model, *args, **options):
    with short_run():
        return ms.run_nuts(model, *args, **{"num_chains": 2, "num_warmup": 60, "random_state": 0} | options)


def prior_values(rng, count, m, outputs=1):
    """(count, outputs, rows), from the paper's formulas."""
    values, vectors = np.linalg.eigh(covariances(rng, count, m, X[:, 0])[0] - 0.25)
    return rng.standard_normal((count, outputs, 12)) @ (vectors * values.clip(0)[:, None] ** 0.5).swapaxes(1, 2)


def counts_model(f):
    level = pyro.sample("level", dist.Normal(ZERO, 0.5))
    pyro.sample("y", dist.Poisson((level + f(ROWS)).exp()).to_event(1), obs=COUNTS)


def counts_density(f, level):
    return stats.poisson.logpmf(COUNTS, np.exp(level + f[:, 0])).sum(1)


def events_model(f):
    level = pyro.sample("level", dist.Normal(ZERO, 0.5))
    pyro.factor("events", (level + f(ROWS[[3, 4, 4, 4, 5, 11]])).sum() - 0.4 * (level + f(ROWS)).exp().sum())


def events_density(f, level):
    return (level + f[:, 0, [3, 4, 4, 4, 5, 11]]).sum(1) - 0.4 * np.exp(level + f[:, 0]).sum(1)


def classes_model(f):
    level = pyro.sample("level", dist.Normal(ZERO, 0.5))
    pyro.sample(
        "y", dist.Categorical(logits=2 * f(ROWS) + level * tensor([1, 0])).to_event(1), obs=(COUNTS > 1).long()
    )


def classes_density(f, level):
    return special.log_expit(np.where(COUNTS > 1, -1, 1) * (2 * (f[:, 0] - f[:, 1]) + level)).sum(1)


def heavy_model(f):
    # With less noise, a few of the prior's draws would carry the whole numerical integral.
    scale = (pyro.sample("level", dist.Normal(ZERO, 0.5)) / 4).exp()
    pyro.sample("y", dist.StudentT(2.0, f(ROWS), scale).to_event(1), obs=COUNTS / 3)


def heavy_density(f, level):
    return stats.t.logpdf(COUNTS / 3, 2, f[:, 0], np.exp(level / 4)).sum(1)


@pytest.mark.parametrize(
    ("model", "density", "options"),
    [
        (counts_model, counts_density, {}),
        (events_model, events_density, {"zero_mean": True}),
        slow(counts_model, counts_density, {"zero_mean": True}),
        slow(classes_model, classes_density, {"n_outputs": 2}),
        slow(heavy_model, heavy_density, {}),
    ],
)
@pytest.mark.medium
def test_the_number_of_basis_functions_is_that_of_numerical_integration(model, density, options):
    rng, weights, levels = np.random.default_rng(0), [], []
    for m, chance in enumerate(UP_TO_THREE["n_basis"].probs.numpy()):
        f, level = prior_values(rng, 100_000, m, options.get("n_outputs", 1)), rng.normal(0, 0.5, (100_000, 1))
        weights.append(chance * np.exp(density(f - f.mean(2, keepdims=True) * ("zero_mean" in options), level)))
        levels.append(level[:, 0])

    result = sample(
        model, ms.MultiscaleFunction("f", X, "auto", priors=OWN | UP_TO_THREE, **options), num_samples=1500
    )
    assert_shares(result.samples["f.n_basis"].numpy(), np.sum(weights, 1) / np.sum(weights), slack=0.01)
    assert result.samples["level"].mean() == pytest.approx(np.average(levels, weights=weights), abs=0.03)


@pytest.mark.medium
def test_without_the_likelihood_it_returns_the_prior():
    f, g = (ms.MultiscaleFunction(name, X, "auto", priors=OWN | UP_TO_THREE) for name in "fg")

    def model():
        rate = pyro.sample("rate", dist.Gamma(ZERO + 3, 1.0))
        pyro.sample("y", dist.Poisson(rate * (f(ROWS) + g(ROWS)).exp()).mask(COUNTS < 0).to_event(1), obs=COUNTS)

    draws = sample(model, num_samples=1000).samples
    assert stats.kstest(draws["rate"][::3], stats.gamma(3).cdf).pvalue > 1e-3
    for name in "fg":
        assert_shares(draws[f"{name}.n_basis"].numpy(), UP_TO_THREE["n_basis"].probs.numpy())
    rng = np.random.default_rng(0)
    expected = np.concatenate(
        [prior_values(rng, count, m)[:, 0, 4] for m, count in enumerate([1200, 1200, 1000, 600])]
    )
    for given in ({name: value[:400] for name, value in draws.items()}, {}):
        found = Predictive(lambda: pyro.deterministic("v", f(ROWS)[4]), given, num_samples=400)()["v"]
        assert stats.ks_2samp(found.flatten().numpy().round(6), expected.round(6)).pvalue > 1e-3


@pytest.mark.slow
def test_simulation_based_calibration_of_counts():
    rng, ranks = np.random.default_rng(0), []
    f = ms.MultiscaleFunction("f", X, "auto", priors=OWN | {"n_basis": dist.Poisson(2.0)})

    def model(y):
        level = pyro.sample("level", dist.Normal(ZERO + 1, 0.5))
        log_rate = pyro.deterministic("log_rate", level + f(ROWS))
        pyro.sample("y", dist.Poisson(log_rate.exp()).to_event(1), obs=y)

    for seed in range(200):
        m, level = rng.poisson(2), rng.normal(1, 0.5)
        log_rate = level + prior_values(rng, 1, m)[0, 0]
        y = tensor(rng.poisson(np.exp(log_rate)))
        draws = sample(model, y, num_chains=1, num_warmup=40, num_samples=98, random_state=seed).draws
        found = draws["f.n_basis"] + tensor(rng.uniform(size=98)), draws["level"], draws["log_rate"][:, 4]
        pairs = zip(found, (m + rng.uniform(), level, log_rate[4]), strict=True)
        ranks.append([(int((each[::2] < truth).sum()) + rng.uniform()) / 50 for each, truth in pairs])
    assert stats.kstest(ranks, "uniform").pvalue.min() > 0.003


WIDE = tensor(bumps(200)[0])
Y = tensor(np.random.default_rng(0).poisson(np.exp(1.5 + 1.5 * bump_signal(WIDE))))
F = ms.MultiscaleFunction("f", WIDE, "auto")


def poisson(X, y=None):
    level = pyro.sample("level", dist.Normal(ZERO, 5.0))
    with pyro.plate("rows", len(X)):
        pyro.sample("y", dist.Poisson(pyro.deterministic("log_rate", level + F(X)).exp()), obs=y)


@pytest.fixture(scope="module")
def result():
    return sample(poisson, WIDE, Y, num_warmup=100, num_samples=150)


def test_each_bump_is_one_row_of_the_table_and_of_arviz(result):
    table, data = result.basis_table(), ms.to_arviz(result)
    np.testing.assert_allclose(table["center"], CENTERS, atol=0.1)
    assert (abs(table["sigma"] - SIGMA) < 3 * table["sigma_std"]).all()
    np.testing.assert_allclose(table["fwhm"], 2.3548 * table["sigma"] ** 0.5, rtol=1e-3)
    summary = import_arviz().summary(data, var_names="f.sigma", round_to=4)
    np.testing.assert_allclose(summary["mean"], table["sigma"], rtol=0.1)
    assert max(summary["r_hat"].max(), table["r_hat"].max()) < 1.1
    np.testing.assert_allclose(data["posterior"]["f.present"].mean(("chain", "draw")), table["probability"])
    assert str(ms.diagnose(data)) == str(ms.diagnose(result))
    for source in (result, data):
        np.testing.assert_allclose(ms.plots.plot_widths(source).lines[0].get_ydata(), table["sigma"])
        assert [text.get_text()[0] for text in ms.plots.plot_basis_table(source).texts] == ["0", "1", "2"]
    expected = dist.Poisson(result.draws["log_rate"].exp()).log_prob(Y)
    np.testing.assert_allclose(data["log_likelihood"]["y"].values.reshape(expected.shape), expected)


@pytest.mark.parametrize("plot", ["plot_fit", "plot_basis", "plot_local_lengthscale"])
def test_the_plots_take_a_users_function(result, plot):
    assert getattr(plots, plot)(result, WIDE, ax=Figure().subplots()).lines


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_repeats_the_draws_and_widens_beyond_the_data(result, parallel, tmp_path):
    result.save(tmp_path / "result")
    loaded = ms.load(tmp_path / "result")
    predictive = Predictive(
        poisson, {name: value[:100] for name, value in loaded.samples.items()}, parallel=parallel
    )
    torch.testing.assert_close(predictive(WIDE)["log_rate"].view(100, -1), result.draws["log_rate"][:100])
    assert 0.3 < predictive(WIDE[:5] + 20)["log_rate"].std(0).min() < 1.5
    assert loaded.basis_table().equals(result.basis_table())
    np.testing.assert_allclose(loaded.local_lengthscale(CENTERS[1:2], "f"), 1.3 * SIGMA[1] ** 0.5, rtol=0.4)


@pytest.mark.parametrize("run", [ms.run_map, slow(ms.run_svi)])
def test_map_and_svi_choose_a_size_first(run):
    found = run(poisson, WIDE, Y, random_state=0)
    assert 3 <= found.samples["f.n_basis"][0] == len(found.basis_table()) <= 6
    log_rate = Predictive(poisson, {name: value[:50] for name, value in found.samples.items()})(WIDE)["log_rate"]
    # Thirteen parameters from 200 such counts leave about 0.1. A constant leaves 0.5.
    assert np.std(log_rate.mean(0).flatten().numpy() - 1.5 * bump_signal(WIDE)) < 0.13


def test_a_point_process_does_not_rise_between_the_nodes_of_its_quadrature():
    # Tied events are the worst case: one spike is rewarded for all of them.
    events = tensor(np.repeat(np.random.default_rng(0).uniform(0.25, 9.75, 20), 5))[:, None]
    nodes = torch.arange(0.25, 10, 0.5, dtype=torch.float64)[:, None]
    f = ms.MultiscaleFunction("f", nodes, "auto")

    def model():
        level = pyro.sample("level", dist.Normal(ZERO + 2, 1.0))
        pyro.factor("events", (level + f(events)).sum() - 0.5 * (level + f(nodes)).exp().sum())
        pyro.deterministic("expected", 0.01 * (level + f(torch.arange(0.005, 10, 0.01)[:, None])).exp().sum())

    result = sample(model, num_samples=60, num_chains=1)
    assert result.draws["expected"].median().item() == pytest.approx(len(events), rel=0.2)
    assert "kept above 1." in str(ms.diagnose(result))


def inside(handler):
    def model(f):
        with handler:
            counts_model(f)

    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            lambda f: counts_model(lambda X: f(X + pyro.sample("shift", dist.Normal(ZERO, 1.0)))),
            "inputs are latent",
        ),
        (lambda f: counts_model(lambda X: f(X + torch.rand(()))), "change from run to run"),
        (inside(pyro.poutine.condition(data={"f.variance": ZERO + 1})), "sets its site 'variance'"),
        (inside(pyro.poutine.scale(scale=0.5)), "scales or masks"),
        (lambda f: inside(pyro.plate("groups", 2, dim=-2))(f), "plate over independent functions"),
    ],
)
def test_what_cannot_be_sampled_exactly_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        ms.run_nuts(model, ms.MultiscaleFunction("f", X, "auto"), **BRIEF)


def test_so_are_pyros_own_samplers_and_functions_that_it_cannot_take():
    with pytest.raises(ValueError, match="Use run_nuts"):
        pyro.infer.MCMC(pyro.infer.NUTS(poisson), 1).run(WIDE, Y)
    for options, message in [
        ({"X": np.eye(5, 4)}, "1 to 3 inputs"),
        ({"n_outputs": 2, "pooled": True}, "not pooled"),
        ({"kernel": ms.GaussianKernel(1.0) + ms.LinearKernel()}, "one plain kernel"),
    ]:
        with pytest.raises(ValueError, match=message):
            ms.MultiscaleFunction("f", **{"X": X, "n_basis": "auto"} | options)


@pytest.mark.medium
def test_other_sites_of_any_kind_and_a_model_that_cannot_be_compiled():
    f, g = ms.MultiscaleFunction("f", ROWS.float(), "auto"), ms.MultiscaleFunction("g", X, 1)

    def model(branches):
        shares = pyro.sample("shares", dist.Dirichlet(tensor([2.0, 2.0])))
        log_rate = f(ROWS) + g(ROWS) + (0.1 if branches and shares[0] > 0.5 else 0)
        with pyro.plate("rows", 12):
            kind = pyro.sample("kind", dist.Categorical(shares))
            pyro.sample("y", dist.Poisson((log_rate + kind).exp()), obs=COUNTS)

    assert sample(model, False, **BRIEF).samples["kind"].shape == (10, 12)
    with pytest.warns(UserWarning, match="runs in torch"):
        assert sample(model, True, **BRIEF | {"num_warmup": 1, "num_samples": 2}).engine == "torch"


@pytest.mark.medium
def test_a_run_that_fails_goes_on_unless_its_length_is_given(monkeypatch):
    monkeypatch.setattr("pyro_msgp._infer.jump.chains.NUM_SAMPLES", 20)
    monkeypatch.setattr("pyro_msgp._infer.jump.chains.NUM_WARMUP", 10)
    lengths = []
    judge = convergence_of
    monkeypatch.setattr(
        "pyro_msgp._infer.jump.chains.Kept.draws",
        lambda kept, k, draws=ms._infer.jump.chains.Kept.draws: (
            lengths.append(kept.rows[0].stop) or draws(kept, k)
        ),
    )
    assert not judge(sample(poisson, WIDE, Y, num_warmup=None))
    assert sample(poisson, WIDE, Y, num_warmup=10).n_draws == 40
    assert lengths == [30, 60, 120, 30]
    with pytest.warns(UserWarning, match="time_limit ended the run"):
        assert sample(poisson, WIDE, Y, num_samples=10**4, time_limit=2).n_draws < 2 * 10**4


RNG = np.random.default_rng(1)
X1, EXPOSURE = bumps(300)[0], RNG.uniform(0.5, 20, 300)
RATE = np.exp(1.5 * bump_signal(X1))


@pytest.mark.parametrize("inference", ["map", "jump", slow("svi"), slow("nuts")])
@pytest.mark.parametrize("likelihood", [slow("poisson"), "negative_binomial"])
@pytest.mark.medium
def test_counts_with_an_exposure(likelihood, inference, tmp_path):
    rng, overdispersed = np.random.default_rng(2), likelihood != "poisson"
    y, new = rng.poisson(EXPOSURE * RATE * (rng.gamma(8, 1 / 8, (2, 300)) if overdispersed else np.ones((2, 1))))
    options = {"num_chains": 2, "num_warmup": 100, "num_samples": 100, "random_state": 0}
    model = ms.MultiscaleRegressor(
        None if inference == "jump" else 4, likelihood=likelihood, inference=inference, **options
    )
    with short_run():
        model.fit(X1, y, exposure=EXPOSURE).save(tmp_path / "model")
    assert np.sqrt(np.mean(np.log(model.predict(X1) / RATE) ** 2)) < 0.14
    assert not overdispersed or 5 < model.concentration_ < 13

    mean, std = model.predict(X1, True, exposure=EXPOSURE)
    assert np.std((new - mean) / std) == pytest.approx(1, abs=0.15)
    np.testing.assert_allclose(model.sample_y(X1[:20], 4000, exposure=EXPOSURE[:20]).std(1), std[:20], rtol=0.1)
    for other in (ms.load(tmp_path / "model"), model.to_predictor()):
        np.testing.assert_allclose(other.predict(X1, True, exposure=EXPOSURE), (mean, std), rtol=1e-6)
    counts = np.arange(600)
    chances = np.exp(model.log_predictive_density(X1[[0] * 600], counts, exposure=EXPOSURE[0]))
    assert (chances.sum(), chances @ counts) == pytest.approx((1, mean[0]), rel=1e-3)
    replicates = model.to_arviz()["posterior_predictive"]["obs"].mean(("chain", "draw"))
    np.testing.assert_allclose(replicates.sum(), y.sum(), rtol=0.05)


def test_an_exposure_needs_counts_and_must_be_positive():
    with pytest.raises(ValueError, match="exposure needs the likelihood"):
        ms.MultiscaleRegressor(2).fit(X, COUNTS, exposure=2.0)
    with pytest.raises(ValueError, match="above zero"):
        ms.MultiscaleRegressor(2, likelihood="poisson").fit(X, COUNTS, exposure=COUNTS)


@pytest.mark.parametrize("kind", ["student_t", "varying", "two classes", "three classes"])
@pytest.mark.medium
def test_the_estimators_other_likelihoods(kind, tmp_path):
    rng, signal = np.random.default_rng(3), bump_signal(X1)
    options = {"inference": "jump", "num_chains": 2, "num_warmup": 80, "num_samples": 40}
    if kind == "student_t":
        model = fit_briefly(
            ms.MultiscaleRegressor, X1, signal + 0.1 * rng.standard_t(2, 300), None, likelihood=kind, **options
        )
        assert np.std(model.predict(X1) - signal) < 0.04
    elif kind == "varying":
        std = 0.1 * np.exp(0.3 * X1[:, 0])
        model = fit_briefly(
            ms.MultiscaleRegressor, X1, signal + std * rng.normal(size=300), None, noise=kind, **options
        )
        assert np.abs(np.log(model.predict_noise(X1) / std)).mean() < 0.15
    else:
        logits = np.stack([0 * signal, 6 * signal - 2, X1[:, 0] - 2], 1)[:, : 2 + (kind == "three classes")]
        model = fit_briefly(
            ms.MultiscaleClassifier, X1, (logits + rng.gumbel(size=logits.shape)).argmax(1), None, **options
        )
        assert np.abs(model.predict_proba(X1) - special.softmax(logits, 1)).mean() < 0.08
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(ms.load(tmp_path / "model").predict(X1), model.predict(X1))
    assert len(model.basis_table(0.2))
    assert np.isfinite(model.to_arviz()["log_likelihood"]["obs"]).all()
