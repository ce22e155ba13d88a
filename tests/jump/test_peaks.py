import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special
from support import short_run, slow, tensor

import pyro_msgp as ms
from pyro_msgp._infer.jump.shapes import SHAPES, Form

x = np.linspace(400, 700, 240)
NOISE = np.random.default_rng(0).normal(0, 1, 240)
BASELINE = 60 * np.exp(-(x - 400) / 150)


def fit(x, y, shape="gaussian", known_std=None, **options):
    with short_run():
        options = {
            "num_chains": 2,
            "num_warmup": 60,
            "num_samples": 100,
            "random_state": 0,
            "verbose": False,
        } | options
        return ms.MultiscalePeaks(shape, **options).fit(x, y, known_std)


@pytest.mark.parametrize("share", [0.0, 0.3, 0.8, 0.9999])
def test_the_voigt_shape_is_scipys(share):
    z = np.r_[0.5, np.linspace(-30, 30, 601)]
    lorentzian = share / 2
    std = np.sqrt((1 - 0.5346 * share) ** 2 - 0.2166 * share**2 + 1e-5) / 2.35482
    top = special.voigt_profile(0, std, lorentzian)
    found = SHAPES["voigt"].profile(tensor(z), Form(tensor(share), None))
    np.testing.assert_allclose(found, special.voigt_profile(z, std, lorentzian) / top, atol=2e-5)
    assert found[0] == pytest.approx(0.5, abs=3e-4)
    assert SHAPES["voigt"].area(Form(tensor(share), None)) == pytest.approx(1 / top, rel=1e-4)


@pytest.mark.parametrize("name", ["gaussian", "lorentzian"])
def test_the_plain_shapes_have_their_width_and_area(name):
    shape = SHAPES[name]
    assert shape.profile(tensor([0.0, 0.5]), None).tolist() == pytest.approx([1, 0.5])
    assert integrate.quad(lambda z: float(shape.profile(tensor(z), None)), -np.inf, np.inf)[0] == pytest.approx(
        shape.area(None)
    )


@pytest.mark.parametrize(
    ("shape", "std", "gamma"), [("gaussian", 8, 0), slow("lorentzian", 0, 7), slow("voigt", 5, 4)]
)
def test_two_blended_peaks_on_a_baseline(shape, std, gamma):
    y = BASELINE + special.voigt_profile(x[:, None] - [520, 543], std, gamma) @ [1000, 600] + NOISE
    found = fit(x, y, shape)
    peaks = found.peaks_
    assert list(peaks)[:6] == ["probability", "center", "height", "fwhm", "area", "center_std"]
    assert (peaks["probability"] > 0.9).tolist() == [True, True]
    assert (abs(peaks["center"] - [520, 543]) < np.minimum(4 * peaks["center_std"], 1)).all()
    np.testing.assert_allclose(peaks["area"], [1000, 600], rtol=0.1)
    assert np.abs(found.predict_baseline(x) - BASELINE).mean() < 0.7
    assert found.noise_std_ == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize("y", [NOISE, BASELINE + NOISE, np.full(240, 3.0)], ids=["noise", "baseline", "constant"])
def test_where_there_is_no_peak_it_finds_none(y):
    assert fit(x, y).peaks_.shape == (0, 9)


def test_a_dip_is_no_peak_and_a_width_at_its_limit_is_reported():
    y = NOISE + 30 * (np.arange(240) == 100) - 5 * (np.arange(240) == 30)
    with pytest.warns(UserWarning, match="peak at 525.* is at its lower limit"):
        found = fit(x, y)
    assert len(found.peaks_) == 1
    assert not found.diagnose()


def test_order_units_and_files_change_nothing(tmp_path):
    y = 20 * np.exp(-(((x - 500) / 9) ** 2)) + NOISE
    found = fit(x, y)
    other = fit(pd.DataFrame({"nm": 1e-9 * x[::-1]}), pd.Series(1e4 * y[::-1]))
    np.testing.assert_allclose(
        other.peaks_[["center", "area"]] / [1e-9, 1e-5], found.peaks_[["center", "area"]], rtol=1e-6
    )

    found.save(tmp_path / "peaks")
    loaded = ms.load(tmp_path / "peaks")
    pd.testing.assert_frame_equal(loaded.peaks_, found.peaks_)
    np.testing.assert_array_equal(loaded.predict(x, True), found.predict(x, True))
    assert loaded.to_arviz()["posterior"]["area"].dims == ("chain", "draw", "peak")
    assert ms.diagnose(found.to_arviz()).predictions == found.diagnose().predictions


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.c_[x, x], NOISE), r"x must have shape \(rows, 1\)"),
        ((x[:5], NOISE[:5]), "at least 10 distinct"),
        ((x, np.where(x > 699, np.nan, NOISE)), "NaN in row 239"),
        ((x, NOISE, "square"), "'gaussian', 'lorentzian', 'voigt'"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        fit(*arguments)
