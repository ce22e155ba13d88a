import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, special, stats
from support import short_run, slow, tensor

import pyro_msgp as ms
from pyro_msgp._peaks.detector import bad_points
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
    y = NOISE + bump(x[100], 300, 1.2 * 1.255) - 5 * (np.arange(240) == 30)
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


@pytest.mark.parametrize("lean", [0.0, 0.5, -0.4])
def test_a_tail_with_a_lorentzian_share_keeps_its_width_and_has_its_area(lean):
    form, z = Form(tensor(0.3), tensor(1.5), tensor(lean)), np.sinh(np.linspace(-12, 12, 200_001))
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
    assert found.tail_ + found.lean_ > 0.5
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


@pytest.mark.parametrize("axis", [np.geomspace(1, 3000, 400), 1 / np.linspace(1 / 900, 1 / 30, 400)])
def test_the_least_width_follows_an_uneven_axis(axis):
    at = np.array([40, 200, 370])
    widths = 3.5 * np.abs(np.gradient(axis)[at])
    y = 30 * 0.5 ** ((2 * (axis[:, None] - axis[at]) / widths) ** 2) @ np.ones(3)
    found = fit(axis, y + np.random.default_rng(0).normal(size=400)).peaks_
    np.testing.assert_allclose(found["area"], np.sort(30 * 1.0645 * widths), rtol=0.12)


@pytest.mark.parametrize(
    "faults", [{123: 400}, {120: 0}, {30: 90, 31: 150, 118: 0}], ids=["spike", "dead", "several"]
)
def test_bad_points_are_set_apart_and_listed(faults):
    y = 4 + bump(550, 60, 20) + NOISE
    y[list(faults)] = list(faults.values())
    found = fit(x, y)
    assert found.peaks_["area"].tolist() == pytest.approx([60 * 20 * 1.0645], rel=0.04)
    assert found.bad_points_.tolist() == x[list(faults)].tolist()
    assert f"{x[min(faults)]:.6g}" in str(found.diagnose())


@pytest.mark.parametrize("height", [10, 1e3, 1e6])
def test_a_narrow_peak_is_no_bad_point(height):
    for center in np.linspace(550, 551.25, 6):
        for spacings in (1.3, 2, 3):
            assert not bad_points(x, bump(center, height, spacings * 1.255) + NOISE, None, "positive").any()


@pytest.mark.parametrize("kind", ["ceiling", "floor", "counts", "baseline"])
def test_points_at_a_limit_are_censored(kind):
    curve = 20 + bump(550, 400, 25)
    y, options = {
        "ceiling": (np.minimum(curve + NOISE, 200), {}),
        "floor": (np.maximum(-curve + NOISE, -200), {"sign": "negative"}),
        "counts": (np.minimum(np.random.default_rng(0).poisson(curve), 250), {"likelihood": "poisson"}),
        "baseline": (np.maximum(curve - 20 + 4 * NOISE, 0), {}),
    }[kind]
    found = fit(x, y, **options)
    assert found.peaks_["area"].abs().tolist() == pytest.approx([400 * 25 * 1.0645], rel=0.06)
    assert "saturated" in str(found.diagnose())


def test_a_million_counts_leave_the_baseline():
    found = fit(x, np.random.default_rng(0).poisson(50 + bump(520, 1e6, 10)), likelihood="poisson")
    assert found.predict_baseline([650.0]) == pytest.approx(50, rel=0.05)
    assert found.peaks_["height"].tolist() == pytest.approx([1e6], rel=0.005)


def test_a_peak_that_counts_as_a_foot_is_named():
    found = fit(x, bump(520, 5000, 12) + bump(545, 100, 30) + NOISE)
    assert len(found.peaks_) == 1
    assert any("A low peak at 54" in each for each in found.diagnose().findings)


@pytest.mark.parametrize(
    "curve", [stats.skewnorm(6, 500, 30), slow(stats.gamma(2.5, 490, 12))], ids=["normal", "gamma"]
)
@pytest.mark.medium
def test_a_skewed_peak_of_another_family_is_one_row(curve):
    area = 100 / curve.pdf(x).max()
    assert fit(x, area * curve.pdf(x) + NOISE, "auto").peaks_["area"].tolist() == pytest.approx([area], rel=0.05)


def test_a_dead_pixel_among_modest_counts_is_set_apart():
    channels, counts = np.arange(200.0), np.random.default_rng(0).poisson(40, 200)
    counts[77] = 0
    with short_run():
        found = ms.MultiscalePeaks(likelihood="poisson", num_chains=1, num_warmup=8, num_samples=8, random_state=0)
        assert found.fit(channels, counts).bad_points_.tolist() == [77]
