"""The NumPy layer's ArviZ output and diagnosis. It needs no torch, so it also runs beside ArviZ 1.x alone."""

import subprocess
import sys

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from scipy import stats

from pyro_msgp._runtime.arviz_data import import_arviz, inference_data
from pyro_msgp._runtime.diagnosis import judge

matplotlib.use("Agg")
az = import_arviz()
OLD = az.__version__.startswith("0.")
NAMES = ["cost $ (net) $", "a/b 温度"]
BASIS, FEATURE = ("basis", range(3)), ("feature", NAMES)
AXES = {"sigma": (BASIS, FEATURE), "weights": (BASIS,), "obs": (("data", range(30)),)}


def groups(shift=0.0, chains=4):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.normal(size=(chains, 500, *shape))

    y, mean = rng.normal(size=30), 0.18 * normal(1) + shift
    return {
        "posterior": {"sigma": np.exp(normal(3, 2)), "weights": normal(3), "noise_std": np.exp(normal())},
        "predictions": {"mean": normal(5)},
        "sample_stats": {"diverging": normal() > 9, "energy": normal()},
        "log_likelihood": {"obs": stats.norm.logpdf(y, mean)},
        "posterior_predictive": {"obs": mean + normal(30)},
        "prior": {"weights": normal(3)[:1]},
        "observed_data": {"obs": y},
    }


def convert(arrays, axes=AXES):
    return inference_data(arrays, axes, {"method": "nuts"})


def test_the_layer_needs_no_torch():
    script = (
        "import sys, pyro_msgp._runtime.diagnosis, pyro_msgp._runtime.checks; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_dimensions_and_netcdf(tmp_path):
    arrays = groups()
    convert(arrays).to_netcdf(str(tmp_path / "fit.nc"))
    data = az.from_netcdf(str(tmp_path / "fit.nc"))
    assert data["posterior"]["sigma"].dims == ("chain", "draw", "basis", "feature")
    assert data["observed_data"]["obs"].dims == ("data",)
    assert data["predictions"]["mean"].dims == ("chain", "draw", "mean_dim_0")
    np.testing.assert_array_equal(
        data["posterior"]["sigma"].sel(feature=NAMES[1]), arrays["posterior"]["sigma"][..., 1]
    )
    assert judge(data).ok


def test_functions_of_different_sizes_get_their_own_dimensions():
    posterior = {"f.weights": np.zeros((1, 2, 3)), "g.weights": np.zeros((1, 2, 4))}
    data = convert({"posterior": posterior}, {"f.weights": (BASIS,), "g.weights": (("basis", range(4)),)})
    assert dict(data["posterior"].sizes) == {"chain": 1, "draw": 2, "f.basis": 3, "g.basis": 4}


def test_summary_loo_and_compare():
    good, bad = convert(groups()), convert(groups(shift=1.0))
    assert f"sigma[2, {NAMES[0]}]" in az.summary(good).index
    likelihood = groups()["log_likelihood"]["obs"]
    loo = az.loo(good)
    assert (loo.elpd_loo if OLD else loo.elpd) == pytest.approx(
        -np.log(np.exp(-likelihood).mean((0, 1))).sum(), abs=0.05
    )
    assert az.compare({"bad": bad, "good": good}).index[0] == "good"


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("plot", ["plot_trace", "plot_energy", "plot_ppc" if OLD else "plot_ppc_dist"])
def test_plots(plot):
    options = {"plot_trace": {"var_names": ["weights"]}, "plot_ppc": {"num_pp_samples": 10}}.get(plot, {})
    getattr(az, plot)(convert(groups()), **options)
    assert any(ax.lines or ax.collections for ax in pyplot.gcf().axes)
    pyplot.close("all")


class TestDiagnosis:
    def test_good_draws(self):
        data = convert(groups())
        diagnosis = judge(data)
        assert diagnosis.ok
        assert diagnosis.widths.r_hat == pytest.approx(az.rhat(data)["sigma"].values.max())
        assert diagnosis.widths.ess == pytest.approx(az.ess(data)["sigma"].values.min())
        tails = az.ess(data, method="tail", prob=(0.05, 0.95))["sigma"].values.min()
        assert diagnosis.widths.tail_ess == pytest.approx(tails)

    def test_widths_fail_apart_from_predictions(self):
        arrays = groups()
        arrays["posterior"]["sigma"][0, :, 2, 1] *= 50
        diagnosis = judge(convert(arrays))
        assert (diagnosis.ok, diagnosis.predictions.ok, diagnosis.widths.ok, diagnosis.other.ok) == (
            False,
            True,
            False,
            True,
        )
        for words in (f"sigma[2, {NAMES[1]}]", "You can use the predictions", "try fewer"):
            assert words in " ".join(str(diagnosis).split())

    def test_noise_counts_as_a_prediction(self):
        arrays = groups()
        arrays["posterior"]["noise_std"][0] *= 50
        assert not judge(convert(arrays)).predictions.ok

    def test_divergences(self):
        arrays = groups()
        arrays["sample_stats"]["diverging"][0, :25] = True
        diagnosis = judge(convert(arrays))
        assert (diagnosis.ok, diagnosis.divergences) == (False, 25)
        assert "target_accept" in str(diagnosis)

    def test_fixed_values_are_skipped_but_stuck_chains_are_not(self):
        arrays = groups()
        arrays["posterior"]["sigma"][:] = 1.0
        assert judge(convert(arrays)).ok
        assert judge(convert(arrays)).widths is None
        arrays["posterior"]["sigma"][0] = 2.0
        assert not judge(convert(arrays)).widths.ok

    def test_one_chain(self):
        arrays = groups(chains=1)
        arrays["posterior"]["weights"][0, 250:] += 3
        diagnosis = judge(convert(arrays))
        assert not diagnosis.other.ok
        assert "With one chain" in str(diagnosis)
