"""A basis with a parameter of its own, declared outside the package, works everywhere in it."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from gabor import GaborBasis
from support import BRIEF, fit_briefly, short_run, slow, tensor

import pyro_msgp as ms

_rng = np.random.default_rng(0)
X = _rng.uniform(-4, 4, (150, 1))
y = np.exp(-((X[:, 0] - 1) ** 2) / 2) * np.cos(5 * (X[:, 0] - 1)) + _rng.normal(0, 0.05, 150)


@pytest.fixture(scope="module")
def fitted():
    return ms.MultiscaleRegressor(1, basis=GaborBasis, objective="evidence", random_state=0).fit(X, y)


@pytest.mark.parametrize("lengthscale", [[0.4], [0.4, 0.7]])
def test_its_closed_form_is_the_grid_limit(lengthscale):
    assert ms.check_pair(ms.GaussianKernel(lengthscale, 2.0), GaborBasis)["grid"] < 1e-3


@pytest.mark.parametrize(
    ("run", "options"),
    [
        (ms.run_map, {}),
        slow(ms.run_svi, {"max_iter": 100, "num_samples": 50}),
        slow(ms.run_nuts, {"num_chains": 1, "num_warmup": 40, "num_samples": 40, "max_tree_depth": 4}),
    ],
)
@pytest.mark.medium
def test_each_driver_finds_the_frequency(run, options):
    with short_run():
        data = ms.to_arviz(run(ms.MultiscaleModel(X, 1, basis=GaborBasis), X, y, random_state=0, **options))
    frequency = data["posterior"]["frequency"]
    assert frequency.dims == ("chain", "draw", "basis", "feature")
    assert frequency.mean() == pytest.approx(5, abs=0.1)
    assert np.log(data["prior"]["frequency"] * X.std() / 2).std() == pytest.approx(1, abs=0.1)


def test_in_a_model_of_ones_own():
    rows, targets = torch.from_numpy(X), torch.from_numpy(y)
    f = ms.MultiscaleFunction("f", rows, 1, basis=GaborBasis)
    result = ms.run_map(
        lambda: pyro.sample("y", dist.Normal(f(rows), 0.05).to_event(1), obs=targets), random_state=0
    )
    assert result.samples["f.frequency"].item() == pytest.approx(5, abs=0.1)


def test_the_regressor_converts_its_units(fitted):
    assert fitted.frequency_.item() == pytest.approx(5, abs=0.1)
    assert fitted.noise_std_ == pytest.approx(0.05, rel=0.2)
    other = ms.MultiscaleRegressor(**fitted.get_params()).fit(1e3 * X + 1e6, y)
    np.testing.assert_allclose(1e3 * other.frequency_, fitted.frequency_, rtol=1e-9)
    np.testing.assert_allclose(other.predict(1e3 * X + 1e6), fitted.predict(X), atol=1e-8)


def test_a_prior_or_a_start_in_the_users_units():
    held = fit_briefly(ms.MultiscaleRegressor, X[:45], y[:45], 1, basis=GaborBasis, priors={"frequency": 4.5})
    assert held.frequency_.item() == 4.5
    model = ms.MultiscaleModel(X, basis=GaborBasis([[1.0]], 100.0, frequency=3.0))
    density = ms.log_density(model, X, y)
    assert density.values(density.start)["frequency"].item() == pytest.approx(3.0)


@pytest.mark.parametrize("inference", BRIEF)
def test_it_is_saved(inference, tmp_path):
    model = fit_briefly(ms.MultiscaleRegressor, X[:45], y[:45], 2, inference, basis=GaborBasis)
    model.save(tmp_path / "model")
    loaded = ms.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(X, True), model.predict(X, True))
    assert loaded.basis.__name__ == "GaborBasis"
    assert loaded.to_arviz()["posterior"]["frequency"].dims[2:] == ("basis", "feature")


@pytest.mark.slow
def test_it_grows_and_is_plotted(fitted):
    grown = ms.MultiscaleRegressor(**fitted.get_params() | {"warm_start": True}).fit(X, y)
    with short_run():
        grown.set_params(n_basis=2, max_iter=2).fit(X, y)
    assert grown.frequency_[0, 0] == pytest.approx(5, abs=0.1)
    curve = ms.plots.plot_basis(fitted.to_arviz(), X).lines[0].get_ydata()
    assert (curve.max(), curve.min()) == pytest.approx((1, -np.exp(-0.19)), abs=0.1)


def test_get_params_and_set_params_follow_the_declaration():
    basis = GaborBasis([[0.0], [1.0]], 1.0, frequency=2.0)
    assert list(basis.get_params()) == ["centers", "sigma", "frequency"]
    torch.testing.assert_close(basis.set_params(frequency=3.0).frequency, tensor([[3.0], [3.0]]))
    with pytest.raises(TypeError, match="needs a value for 'frequency'"):
        GaborBasis([[0.0]], 1.0)
    with pytest.raises(ValueError, match="no parameter 'phase'"):
        basis.set_params(phase=0.0)
