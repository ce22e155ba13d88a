import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, special, stats
from support import short_run, slow, tensor

import pyro_msgp as ms
from pyro_msgp._peaks.shapes import SHAPES, Form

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


@pytest.mark.parametrize("tail", [0.02, 0.7, -2.0, 9.0])
def test_the_skewed_shape_is_scipys_modified_gaussian(tail):
    curve = stats.exponnorm(abs(tail)).pdf
    mode = optimize.minimize_scalar(lambda t: -curve(t), bounds=(-1, 4), options={"xatol": 1e-9}).x
    left, right = (optimize.brentq(lambda t: curve(t) - curve(mode) / 2, mode, end) for end in (-5, 30))
    z, form = np.linspace(-6, 6, 241), Form(tensor(0.0), tensor(tail))
    expected = curve(mode + np.sign(tail) * z * (right - left)) / curve(mode)
    np.testing.assert_allclose(SHAPES["skewed"].profile(tensor(z), form), expected, atol=1e-5)
    assert SHAPES["skewed"].area(form) == pytest.approx(1 / (curve(mode) * (right - left)), rel=1e-5)


def test_a_tail_with_a_lorentzian_share_keeps_its_width_and_has_its_area():
    form, z = Form(tensor(0.3), tensor(1.5)), np.sinh(np.linspace(-12, 12, 200_001))
    values = SHAPES["auto"].profile(tensor(z), form).numpy()
    assert (z[values.argmax()], values.max(), np.ptp(z[values > 0.5])) == pytest.approx((0, 1, 1), abs=1e-3)
    assert np.trapezoid(values, z) == pytest.approx(float(SHAPES["auto"].area(form)), rel=1e-4)


def bump(center, height, fwhm):
    return height * 0.5 ** ((2 * (x - center) / fwhm) ** 2)


def test_a_tailing_peak_is_one_row_even_if_its_shape_is_not_ours():
    # A log-normal peak, at 3,000 times the noise.
    curve = stats.lognorm(0.35, 490, 30)
    found = fit(x, 1e5 * curve.pdf(x) + NOISE, "auto")
    assert found.peaks_["area"].tolist() == pytest.approx([1e5], rel=0.03)
    assert found.peaks_["center"][0] == pytest.approx(490 + 30 * np.exp(-(0.35**2)), abs=0.7)
    assert found.tail_ > 0.5
    assert 0 < found.misfit_ < 0.045


@pytest.mark.medium
def test_two_peaks_without_noise_are_two():
    found = fit(x, bump(480, 10, 12) + bump(600, 5, 25), "auto").peaks_
    np.testing.assert_allclose(found[["center", "height", "fwhm"]], [[480, 10, 12], [600, 5, 25]], rtol=1e-3)


def test_a_peak_of_ten_deviations_is_found_beside_one_far_higher():
    found = fit(x, bump(480, 1e6, 12) + bump(620, 10, 12) + NOISE)
    assert found.peaks_["height"].tolist() == pytest.approx([1e6, 10], rel=0.15)
    assert found.noise_std_ == pytest.approx(1, rel=0.2)


@pytest.mark.parametrize(("sign", "heights"), [("both", [20, -10]), ("negative", [-20, -10])])
def test_dips(sign, heights):
    found = fit(x, bump(480, heights[0], 12) + bump(600, heights[1], 12) + NOISE, sign=sign)
    assert found.peaks_["height"].tolist() == pytest.approx(heights, rel=0.12)


def test_under_one_count_a_channel(tmp_path):
    counts = np.random.default_rng(0).poisson(0.4 + bump(550, 4, 20))
    found = fit(x, counts, likelihood="poisson")
    assert found.peaks_["area"].tolist() == pytest.approx([4 * 20 * 1.0645], abs=2.5 * found.peaks_["area_std"][0])
    assert found.predict_baseline(x).mean() == pytest.approx(counts[abs(x - 550) > 40].mean(), abs=0.05)
    assert found.predict_quantiles([420.0], [0.5, 0.95]).tolist() == [[0, 2]]
    with pytest.warns(UserWarning, match="likelihood='poisson' is used"):
        assert fit(x, counts, known_std=np.sqrt(counts)).peaks_.equals(found.peaks_)
    found.save(tmp_path / "peaks")
    np.testing.assert_array_equal(ms.load(tmp_path / "peaks").predict(x, True), found.predict(x, True))


def test_smoothed_noise_makes_no_peaks_and_is_reported():
    noise = np.convolve(np.random.default_rng(0).normal(size=249), np.full(10, 10**-0.5), "valid")
    found = fit(x, bump(550, 12, 15) + noise)
    assert len(found.peaks_) == 1
    assert any("structure" in each for each in found.diagnose().findings)


@pytest.mark.medium
def test_a_shape_that_does_not_suit_is_reported():
    found = fit(x, 3e3 * stats.exponnorm.pdf(x, 4, 500, 4) + 0.1 * NOISE, "gaussian")
    assert any("another shape" in each for each in found.diagnose().findings)
