"""The peaks and dips of the whole curve, against curves whose features are known."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from support import CENTERS, HEIGHTS, SIGMA, bumps, short_run

import pyro_msgp as ms

FWHM = 2 * np.sqrt(2 * np.log(2))
SHORT = {"num_chains": 2, "num_warmup": 150, "num_samples": 150, "random_state": 0, "verbose": False}


def assert_covers(table, **truth):
    for name, values in truth.items():
        assert (abs(table[name] - values) < 3.5 * table[f"{name}_std"]).all(), table.T
        assert (table[f"{name}_5%"] < table[name]).all()


@pytest.mark.parametrize("settings", [{"n_basis": 3, "inference": "nuts", **SHORT}, {"random_state": 0}])
def test_three_bumps_are_three_rows_also_when_loaded(settings, tmp_path):
    X, y = bumps()
    with short_run():
        model = ms.MultiscaleRegressor(**settings).fit(1000 + 10 * X, 50 + y)
    table, draws = model.feature_table(return_draws=True)
    std = 10 * np.sqrt(SIGMA)
    assert len(table) == 3
    assert_covers(table, center=1000 + 10 * CENTERS, height=HEIGHTS, fwhm=FWHM * std)
    assert_covers(table, area=np.sqrt(2 * np.pi) * HEIGHTS * std)
    assert (table["fwhm_std"] < 0.1 * table["fwhm"]).all()
    assert draws["fwhm"].groupby("feature").median().tolist() == pytest.approx(table["fwhm"].tolist())
    model.save(tmp_path / "model")
    assert ms.load(tmp_path / "model").feature_table().equals(table)
    assert len(model.feature_table([[996.0], [1010.0]])) == 1


@pytest.mark.medium
def test_a_wave_has_its_troughs_and_noise_has_nothing():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 4.4 * np.pi, (200, 1))
    wave, noise = (
        ms.MultiscaleRegressor(random_state=0).fit(x, size * np.sin(x[:, 0]) + rng.normal(0, 0.1, 200))
        for size in (1, 0)
    )
    table = wave.feature_table()
    assert np.sign(table["height"]).tolist() == [1, -1, 1, -1]
    assert_covers(table, center=np.pi * (np.arange(4) + 0.5))
    assert noise.feature_table().empty


@pytest.mark.medium
def test_a_tailing_bump_is_one_row():
    x = np.linspace(-4, 12, 300)
    curve = 4 * stats.exponnorm(3, 0, 0.4).pdf(x)
    with short_run():
        model = ms.MultiscaleRegressor(inference="jump", **SHORT)
        model.fit(x[:, None], curve + np.random.default_rng(0).normal(0, 0.01, 300))
    table = model.feature_table().query("abs(height) > 0.1")
    assert len(model.basis_table()) > len(table) == 1
    assert table["fwhm"].item() == pytest.approx(np.ptp(x[curve > curve.max() / 2]), abs=0.06)
    assert table["area"].item() == pytest.approx(4, rel=0.06)


def test_a_link_gives_the_width_of_the_rate_and_not_of_its_logarithm():
    X = torch.linspace(-4, 4, 80).double()[:, None]
    log_rate = 2 + 3 * torch.exp(-0.5 * X[:, 0] ** 2)
    y, f = torch.poisson(log_rate.exp()), ms.MultiscaleFunction("f", X, 1)

    def model():
        level = pyro.sample("level", dist.Normal(X.new_zeros(()), 3.0))
        pyro.sample("y", dist.Poisson((level + f(X)).exp()).to_event(1), obs=y)

    with short_run():
        result = ms.run_nuts(model, **SHORT)
    half = np.log((np.exp(3) + 1) / 2)
    table = result.feature_table(name="f", link=lambda f: (result.samples["level"][:, None] + f).exp())
    assert_covers(table, fwhm=2 * np.sqrt(2 * np.log(3 / half)), height=np.exp(5) - np.exp(2))
    assert_covers(result.feature_table(), fwhm=FWHM)
    assert result.basis_table().columns.name == result.feature_table().columns.name == "on the scale of 'f'"


@pytest.mark.medium
def test_counts_name_their_scale_and_two_inputs_are_refused():
    X, y = bumps(80)
    model = ms.MultiscaleRegressor(3, likelihood="poisson", objective="evidence", random_state=0)
    model.fit(X, np.round(np.exp(2 + 2 * y)))
    assert model.basis_table().columns.name == "on the scale of the log rate"
    assert model.feature_table().columns.name == "on the scale of the response"
    assert "effect on the log rate" in " ".join(str(model.summary()).split())
    with pytest.raises(ValueError, match="one input"):
        ms.MultiscaleRegressor(random_state=0).fit(np.c_[X, y][:15], y[:15] + X[:15, 0] ** 2).feature_table()
