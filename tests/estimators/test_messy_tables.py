"""Tables, scores, files and messages, one step beyond the plain case."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyro.distributions as dist
import pytest
import sklearn
import torch
from safetensors.numpy import load_file
from support import bumps, short_run

import pyro_msgp as ms
from pyro_msgp import plots

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-2, 2, (120, 4))
y = np.sin(2 * X[:, 0]) + X[:, 1] ** 2 / 2 + RANDOM.normal(0, 0.1, 120)
SHORT = {"inference": "nuts", "num_chains": 2, "num_warmup": 150, "num_samples": 200}


def fit(X, y, *args, exposure=None, **settings):
    with short_run():
        return ms.MultiscaleRegressor(*args, random_state=0, verbose=False, **settings).fit(
            X, y, exposure=exposure
        )


def said(thing):
    return " ".join(str(thing).split())


@pytest.fixture(scope="module")
def model():
    return fit(X, y)


@pytest.mark.parametrize("dtype", [object, pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string()))])
def test_labels_with_underscores_are_levels(dtype):
    table = pd.DataFrame({"plot": pd.Series(["1_10", "11_0", "2_1"] * 10, dtype=dtype)})
    found = fit(table, np.tile([0.0, 5.0, 1.0], 10) + 0.1 * X[:30, 0])
    np.testing.assert_allclose(found.predict(table[:3]), [0, 5, 1], atol=0.15)
    with pytest.raises(ValueError, match="real numbers"):
        ms.MultiscaleModel(np.array([["1_10"], ["2"]], object), 1)


@pytest.mark.filterwarnings("ignore:The data look free of noise")
def test_a_few_rows_are_predicted_as_among_many():
    exact = fit(X, np.sin(X).sum(1))
    np.testing.assert_allclose(exact.predict(X[:16] + 0.1), exact.predict(X + 0.1)[:16], rtol=0, atol=1e-8)


def test_a_rough_background_stays_definite_on_rows_that_nearly_coincide(model):
    kernel = model.background_.with_values(nu=0.5, lengthscale=torch.tensor([1.0, 1, 1e7, 1e7]).double())
    rows = np.c_[X[:60, :2].round(), X[:60, 2:]]
    assert torch.linalg.eigvalsh(kernel(rows))[0] > -1e-11 * kernel.variance


@pytest.mark.parametrize("call", ["load", "predict_quantiles", "sample_y", "predict_components", "to_predictor"])
def test_inference_mode_leaves_gradients_working(model, call, tmp_path):
    model.save(tmp_path / "model")
    loaded, arguments = ms.load(tmp_path / "model"), {"predict_quantiles": (X[:2], [0.5]), "to_predictor": ()}
    with torch.inference_mode():
        if call == "load":
            loaded = ms.load(tmp_path / "model")
        else:
            getattr(loaded, call)(*arguments.get(call, (X[:2],)))
    np.testing.assert_allclose(loaded.predict_gradient(X[:2], True), model.predict_gradient(X[:2], True))


def test_display_text_is_respected(model):
    with sklearn.config_context(display="text"):
        assert list(model._repr_mimebundle_()) == ["text/plain"]


@pytest.mark.parametrize("prior", [dist.Geometric(0.3), dist.Binomial(9, logits=torch.tensor(0.1))])
def test_a_discrete_prior_is_saved(prior, tmp_path):
    brief = {"num_chains": 1, "num_warmup": 5, "num_samples": 10}
    fit(*bumps(40), inference="jump", priors={"n_basis": prior}, **brief).save(tmp_path / "model")
    assert float(ms.load(tmp_path / "model").priors["n_basis"].probs) == pytest.approx(float(prior.probs))


def test_counts_are_scored_with_their_exposure():
    x, exposure = X[:, :1], 10 ** (X[:, 1] / 2 + 5)
    counts = np.random.default_rng(0).poisson(1e-4 * exposure * np.exp(np.sin(x[:, 0])))
    found = fit(x, counts, 3, exposure=exposure, likelihood="poisson", objective="tight")
    right = 1 - np.mean((counts - exposure * found.predict(x)) ** 2) / counts.var()
    scores = found.summary(x, counts, exposure=exposure).scores
    assert found.score(x, counts, exposure=exposure) == scores["R²"] == pytest.approx(right)
    assert scores["share within the 95% interval"] > 0.9


@pytest.mark.parametrize("n", [15, 60])
def test_a_file_without_a_background_holds_no_row(n, tmp_path):
    fit(X[:n], y[:n], background=None).save(tmp_path / "model")
    points = [each.reshape(-1, 4) for each in load_file(tmp_path / "model").values() if each.shape[-1:] == (4,)]
    assert abs(np.concatenate(points)[:, None] - X[:n]).max(-1).min() > 0.05 * X.std()


def test_the_time_limit_covers_the_fit_that_fills_gaps(monkeypatch):
    limits, plain = [], ms.MultiscaleRegressor._fit
    monkeypatch.setattr(
        ms.MultiscaleRegressor, "_fit", lambda self, *args: limits.append(self.time_limit) or plain(self, *args)
    )
    fit(pd.DataFrame(X[:30]).mask(np.eye(30, 4, dtype=bool)), y[:30], time_limit=900)
    assert limits == [300, 900]


@pytest.mark.parametrize("settings", [{}, {"n_basis": 8, "objective": "evidence", "max_iter": 30}])
def test_a_column_that_was_constant_has_no_effect(settings):
    found = fit(np.c_[X[:, :2], np.zeros(120)], y, **settings)
    before, after = (found.predict(np.c_[X[:, :2], np.full(120, value)]) for value in (0, 1))
    np.testing.assert_allclose(after, before, atol=1e-3)
    assert "[2] of X are constant" in said(found.diagnose())


def test_importance_is_a_share_where_columns_are_correlated():
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 0] + 0.1 * X[:, 1]})
    found = fit(table, 10 * (table["a"] - table["b"]) + 0.05 * X[:, 2], trend="linear")
    assert found.summary().columns["importance"].tolist() == pytest.approx([0.5, 0.5], abs=0.1)


def test_an_effect_is_averaged_over_all_rows(model):
    x, drawn = plots.plot_effect(model, 0).lines[0].get_data()
    assert drawn[10] == pytest.approx(model.predict(np.c_[np.full(120, x[10]), X[:, 1:]]).mean(), abs=0.005)


@pytest.mark.parametrize("seed", [3, 5, 6])
def test_replicates_with_white_noise_have_no_structure(seed):
    grid = np.stack(np.meshgrid(*[np.arange(3.0)] * 2), -1).reshape(-1, 2).repeat(50, 0)
    targets = np.exp(-((grid - 1) ** 2).sum(1) / 2) + np.random.default_rng(seed).normal(0, 0.1, len(grid))
    assert fit(grid, targets, 1, objective="evidence").diagnose().findings == ()


@pytest.mark.medium
@pytest.mark.parametrize("noise", [lambda f: dist.Laplace(f, 0.1), lambda f: dist.AsymmetricLaplace(f, 0.1, 1.2)])
def test_a_likelihood_with_a_corner_gives_the_function_and_an_honest_band(noise):
    x = X[:, :1]
    targets = noise(torch.from_numpy(np.sin(2 * x[:, 0]))).sample().numpy()
    mean, std = fit(x, targets, 5, objective="evidence", likelihood=noise).predict(x, True, include_noise=False)
    error = np.sqrt(np.mean((mean - noise(torch.from_numpy(np.sin(2 * x[:, 0]))).mean.numpy()) ** 2))
    assert error < 0.06
    assert 0.015 < np.median(std) < 0.07


class TestMessages:
    x = np.linspace(-5, 5, 200)[:, None]
    bump = np.exp(-2 * x[:, 0] ** 2) + np.random.default_rng(0).normal(0, 0.02, 200)

    def test_a_width_that_the_data_fix_is_not_called_its_prior_nor_drawn_so(self):
        found = fit(10 * self.x, self.bump, 1, **SHORT)
        assert "their prior" not in said(found.diagnose())
        ax = plots.plot_widths(found)
        prior, posterior = (np.ptp(np.log(each.get_paths()[0].vertices[:, 1])) for each in ax.collections)
        assert posterior < 0.1 * prior
        assert ax.lines[0].get_ydata() == pytest.approx([25], rel=0.05)
        assert plots.plot_widths(found, ratio=True).get_ylabel().startswith("σᵢ/σ")

    def test_tied_widths_get_no_verdict(self):
        diagnosis = fit(self.x, self.bump, 1, basis="tied", **SHORT).diagnose()
        assert diagnosis.widths is None
        assert "Widths" not in said(diagnosis)

    def test_one_basis_function_is_never_too_many(self):
        diagnosis = fit(self.x, X[:100, :2].ravel(), 1, **SHORT | {"num_warmup": 0}).diagnose()
        assert "ewer" not in said(diagnosis)

    def test_a_fit_without_bases_says_nothing_of_widths(self, model):
        assert not model.n_basis_
        assert "width" not in said(model.summary())
        assert "importance: the share" in said(model.summary())

    @pytest.mark.parametrize(("likelihood", "is_advised"), [("gaussian", True), ("student_t", False)])
    def test_varying_noise_is_advised_only_where_it_is_taken(self, likelihood, is_advised):
        targets = np.exp(self.x[:, 0] / 3) * np.random.default_rng(0).normal(size=200)
        advice = said(fit(self.x, targets, 2, objective="tight", likelihood=likelihood).diagnose().findings)
        assert "spread changes" in advice
        assert ("noise='varying'" in advice) == is_advised
