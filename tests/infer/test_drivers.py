import math
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive
from pyro.infer.autoguide import AutoDiagonalNormal, AutoNormal
from scipy import integrate, stats
from sklearn.exceptions import ConvergenceWarning
from support import Dense, assert_moments, bumps, held_values, log_joint, randn, short_run, slow, tensor, wave

from pyro_msgp import (
    MultiscaleFunction,
    MultiscaleModel,
    diagnose,
    log_density,
    run_map,
    run_nuts,
    run_svi,
    to_arviz,
)
from pyro_msgp._infer import chain
from pyro_msgp._infer.weight_reparam import fit_reparams

X, y = wave()
SERIAL = {"num_chains": 2, "num_warmup": 150, "n_jobs": 1, "random_state": 0}
TINY = {"num_chains": 2, "num_warmup": 10, "num_samples": 10, "n_jobs": 1, "max_tree_depth": 3}
COUNTS = tensor([3.0, 5, 2, 7])


def counts_model(counts):
    """The posterior of the rate is Gamma(19, 5)."""
    rate = pyro.sample("rate", dist.Gamma(tensor(2.0), 1.0))
    pyro.deterministic("double", 2 * rate)
    with pyro.plate("data", len(counts)):
        pyro.sample("obs", dist.Poisson(rate), obs=counts)


def mixture_model(values):
    loc = pyro.sample("loc", dist.Normal(tensor(2.0), 2.0))
    with pyro.plate("data", len(values)):
        on = pyro.sample("on", dist.Bernoulli(tensor(0.5)))
        pyro.sample("obs", dist.Normal(on * loc, 0.3), obs=values)


class TestClosedFormWeights:
    """With the centers and widths held fixed, the posterior of the weights is normal."""

    mean, covariance = Dense(**held_values()).posterior(X, y, intercept_std=2.0)

    def model(self, collapsed=False):
        return MultiscaleModel(X, priors=held_values() | {"intercept": dist.Normal(0.0, 2.0)}, collapsed=collapsed)

    def joint(self, result):
        return torch.cat([result.samples["weights"], result.samples["intercept"][:, None]], 1)

    @pytest.mark.parametrize("collapsed", [True, False])
    def test_map(self, collapsed):
        result = run_map(self.model(collapsed), X, y, tol=1e-9)
        torch.testing.assert_close(self.joint(result)[0], self.mean, atol=1e-6, rtol=0)

    def test_nuts(self):
        assert_moments(
            self.joint(run_nuts(self.model(), X, y, **SERIAL)), self.mean, self.covariance, effective=1000
        )

    @pytest.mark.parametrize("batch_size", [None, slow(20)])
    @pytest.mark.medium
    def test_svi(self, batch_size):
        result = run_svi(
            self.model(), X, y, guide="full_rank", batch_size=batch_size, num_samples=2000, random_state=0
        )
        assert result.converged
        assert_moments(self.joint(result), self.mean, self.covariance, effective=300)

    @pytest.mark.parametrize("run", [run_svi, run_nuts])
    def test_collapsed_draws_are_exact(self, run):
        result = run(self.model(collapsed=True), X, y, num_samples=3000, random_state=0)
        assert_moments(self.joint(result), self.mean, self.covariance)


class TestWeightReparam:
    """A function in a user's model, whose weights are explicit."""

    def bump_model(self, rows):
        f = MultiscaleFunction("f", rows, 3)

        def model(rows, targets):
            level = pyro.sample("level", dist.Normal(tensor(0.0), 1.0))
            with pyro.plate("data", len(rows)):
                pyro.sample("obs", dist.Normal(level + f(rows), 0.1), obs=targets)

        return model

    def test_bumps_far_from_their_cells_are_found(self):
        rows, targets = map(torch.from_numpy, bumps(centers=np.array([-3.9, -2.2, -0.9])))
        samples = run_map(self.bump_model(rows), rows, targets, random_state=0).samples
        order = samples["f.centers"].flatten().argsort()
        np.testing.assert_allclose(samples["f.sigma"].flatten()[order], [0.36, 0.04, 0.16], rtol=0.3)

    def test_the_change_of_variables(self):
        rows, targets = map(torch.from_numpy, bumps(60))
        plain = log_density(self.bump_model(rows), rows, targets, jacobian=True)
        target = replace(plain, reparams=fit_reparams(plain, plain.start, plain.functions))
        z, part = 0.5 * randn(len(plain.start)), plain.blocks["f.white_weights"].part

        def to_plain(z):
            return plain.pack(target.values(z))

        jacobian = torch.stack(
            [(to_plain(z + 1e-6 * e) - to_plain(z - 1e-6 * e)) / 2e-6 for e in torch.eye(len(z)).double()]
        )
        expected = plain(to_plain(z)) + jacobian.slogdet()[1]
        torch.testing.assert_close(target(z), expected, atol=1e-5, rtol=0)

        # For Gaussian noise the approximation is exact, so ε is standard normal whatever the basis and the level.
        gradient = target.value_and_gradient(z)[1]
        torch.testing.assert_close(gradient[part], -z[part], atol=1e-5, rtol=0)


def test_nuts_matches_quadrature_over_a_width_and_a_lengthscale():
    values = {"centers": tensor([[0.8]]), "variance": tensor(1.0), "noise_std": tensor(0.7)}
    model = MultiscaleModel(X, priors=values | {"intercept": 0.0, "lengthscale": dist.LogNormal(-1.0, 0.5)})
    ratio = run_nuts(model, X, y, **SERIAL).samples["sigma_ratio"].flatten()

    log_t, log_length = np.linspace(-4.5, 4.5, 37), np.linspace(-3, 1, 25)

    def log_density(u, v):
        sigma = tensor([[math.exp(2 * v) * (1 + math.exp(u)) / 2]])
        evidence = Dense(**values, sigma=sigma, lengthscale=tensor([math.exp(v)])).objective("evidence", X, y)
        return evidence.item() - u**2 / 2 - 2 * (v + 1) ** 2

    grid = np.array([[log_density(u, v) for v in log_length] for u in log_t])
    cdf = integrate.cumulative_trapezoid(np.exp(grid - grid.max()).sum(1), log_t, initial=0)
    assert stats.kstest((2 * ratio[::4] - 1).log(), lambda u: np.interp(u, log_t, cdf / cdf[-1])).pvalue > 1e-3


class TestAnyModel:
    def test_map_has_no_jacobian(self):
        result = run_map(counts_model, counts=COUNTS, random_state=0)
        assert result.samples["rate"].item() == pytest.approx(18 / 5, rel=1e-4)
        assert list(result.samples) == ["rate"]
        assert result.losses[-1] == pytest.approx(-log_joint(counts_model, result.samples, COUNTS).item())

    def test_nuts_has_it(self):
        draws = run_nuts(counts_model, COUNTS, **SERIAL).samples["rate"]
        assert stats.kstest(draws[::3], stats.gamma(19, scale=1 / 5).cdf).pvalue > 1e-3

    @pytest.mark.parametrize("guide", ["mean_field", slow("low_rank"), slow(AutoNormal), slow("own")])
    @pytest.mark.medium
    def test_svi(self, guide):
        def own(counts):
            shape = pyro.param("shape", tensor([10.0, 10.0]), dist.constraints.positive)
            pyro.sample("rate", dist.Gamma(shape[0], shape[0] / shape[1]))

        result = run_svi(counts_model, COUNTS, guide=own if guide == "own" else guide, random_state=0)
        assert result.samples["rate"].mean() == pytest.approx(19 / 5, rel=0.05)
        assert result.samples["rate"].std() == pytest.approx(19**0.5 / 5, rel=0.15)
        assert not pyro.get_param_store().keys()

    def test_map_fits_parameters_and_modules(self):
        layer = torch.nn.Linear(1, 1).double()

        def model():
            pyro.module("layer", layer)
            scale = pyro.param("scale", tensor(1.0), dist.constraints.positive)
            pyro.sample("obs", dist.Normal(layer(X)[:, 0], scale).to_event(1), obs=y)

        result = run_map(model, tol=1e-9)
        slope, intercept = np.polyfit(X[:, 0], y, 1)
        assert (layer.weight.item(), layer.bias.item()) == pytest.approx((slope, intercept), abs=1e-5)
        assert result.params["scale"].item() == pytest.approx(
            (y - slope * X[:, 0] - intercept).std(correction=0).item(), rel=1e-5
        )
        assert not pyro.get_param_store().keys()

    @pytest.mark.parametrize("method", ["map", "svi", "nuts"])
    def test_discrete_sites_are_summed_out(self, method):
        values = tensor([0.1, 3.1, -0.2, 2.9, 3.0])
        run, options = {
            "map": (run_map, {}),
            "svi": (run_svi, {"num_samples": 60, "max_iter": 100}),
            "nuts": (run_nuts, TINY),
        }[method]
        with short_run():
            samples = run(mixture_model, values, init={"loc": 2.0}, random_state=0, **options).samples
        assert samples["loc"].mean() == pytest.approx(3.0, abs=0.2)
        assert (samples["on"] == tensor([0.0, 1, 0, 1, 1])).all()

    @pytest.mark.parametrize(("run", "options"), [slow(run_svi, {"random_state": 0}), (run_nuts, SERIAL)])
    def test_sites_far_from_unit_scale(self, run, options):
        loc, scale = tensor([1e6, 0.0]), tensor([1e4, 1e-3])
        draws = run(lambda: pyro.sample("x", dist.Normal(loc, scale).to_event(1)), **options).samples["x"]
        assert_moments(draws, loc, scale.square().diag(), effective=500)

    @pytest.mark.slow
    def test_a_support_that_depends_on_another_site(self):
        def model():
            bound = pyro.sample("bound", dist.Uniform(tensor(1.0), 5.0))
            pyro.sample("below", dist.Uniform(tensor(0.0), bound))

        samples = run_nuts(model, **SERIAL).samples
        assert stats.kstest((samples["below"] / samples["bound"])[::3], "uniform").pvalue > 1e-3
        assert stats.kstest(samples["bound"][::3], stats.uniform(1, 4).cdf).pvalue > 1e-3

    def test_chains_do_not_start_in_the_neck_of_a_funnel(self):
        def model():
            scale = pyro.sample("scale", dist.HalfCauchy(5.0))
            with pyro.plate("groups", 8):
                pyro.sample(
                    "obs", dist.Normal(pyro.sample("effect", dist.Normal(0.0, scale)), 10.0), obs=torch.zeros(8)
                )

        with short_run():
            scale = run_nuts(model, **TINY, random_state=0).samples["scale"]
        assert scale.dtype == torch.float32
        assert scale.median() > 0.1

    @pytest.mark.slow
    def test_a_model_that_subsamples_is_for_svi(self):
        def model():
            loc = pyro.sample("loc", dist.Normal(tensor(0.0), 10.0))
            with pyro.plate("data", len(y), subsample_size=20) as rows:
                pyro.sample("obs", dist.Normal(loc, 1.0), obs=y[rows] + 2)

        result = run_svi(model, random_state=0)
        assert to_arviz(result)["posterior"]["loc"].mean() == pytest.approx(y.mean().item() + 2, abs=0.05)
        for run in (run_map, run_nuts):
            with pytest.raises(ValueError, match="subsamples"):
                run(model)

    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (lambda: run_map(counts_model, tensor([0.5])), "support"),
            (lambda: run_map(counts_model, COUNTS, init={"rat": 1.0}), r"'rat'.*\['rate'\]"),
            (lambda: run_map(counts_model, COUNTS, init={"rate": -1.0}), "starting value of 'rate'"),
            (lambda: run_map(counts_model, COUNTS, max_iter=0), "max_iter"),
            (lambda: run_map(counts_model, COUNTS, random_state="a"), "random_state"),
            (lambda: run_map(lambda: pyro.sample("n", dist.Poisson(1.0))), "cannot be enumerated"),
            (lambda: run_map(lambda: pyro.factor("no", tensor(-math.inf))), "not finite"),
            (lambda: run_nuts(MultiscaleModel(X, 3), X), "needs targets"),
            (lambda: run_nuts(counts_model, COUNTS, target_accept=90), "target_accept"),
            (lambda: run_svi(counts_model, COUNTS, guide="wide"), "mean_field"),
            (lambda: run_svi(MultiscaleModel(X, 3), X, y, batch_size=10), "collapsed=False"),
            (lambda: run_svi(mixture_model, COUNTS, batch_size=2), "latent value for each row"),
        ],
    )
    def test_mistakes_are_named(self, call, message):
        with pytest.raises(ValueError, match=message):
            call()


def test_lbfgs_backs_away_from_failures():
    def model():
        z = pyro.sample("z", dist.Normal(tensor([0.0, 0.0]), 1.0).to_event(1).mask(False))
        torch.linalg.cholesky((2.5 - z[0]).reshape(1, 1))
        pyro.factor("fit", -100 * (z[0] - 2) ** 2 - (z[1] + 1) ** 2 + 1e-9 * (z[1] + 1.5).log())

    result = run_map(model, init={"z": [1.9, 5.0]}, max_iter=200, tol=1e-12)
    assert result.converged
    torch.testing.assert_close(result.samples["z"][0], tensor([2.0, -1.0]), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("run", "steps"), [(run_map, 2), (run_svi, 20)])
def test_stopping_early_is_announced(run, steps):
    with pytest.warns(ConvergenceWarning, match=f"max_iter={steps}"):
        result = run(MultiscaleModel(X, 3), X, y, max_iter=steps, random_state=0)
    assert (result.converged, len(result.losses), diagnose(result).ok) == (False, steps, False)


class TestChains:
    def test_a_failed_factorization_is_a_divergence(self):
        def model():
            x = pyro.sample("x", dist.Normal(tensor(0.0), 1.0))
            pyro.factor("wall", 0 * torch.linalg.cholesky((1.5 - x).reshape(1, 1)).sum())

        with pytest.warns(ConvergenceWarning, match="Divergences.*TOO MANY"):
            result = run_nuts(model, **SERIAL, num_samples=500)
        assert stats.kstest(result.samples["x"][::5], stats.truncnorm(-9, 1.5).cdf).pvalue > 1e-3

    def test_statistics(self):
        def model():
            pyro.sample("x", dist.Normal(torch.zeros(10).double(), 1.0).to_event(1))

        data = to_arviz(run_nuts(model, **SERIAL, num_samples=400))
        found = {name: value.values for name, value in data["sample_stats"].data_vars.items()}
        np.testing.assert_allclose(found["lp"], stats.norm.logpdf(data["posterior"]["x"]).sum(-1))
        assert stats.kstest(2 * (found["energy"] + found["lp"]).ravel(), stats.chi2(10).cdf).pvalue > 1e-3
        assert (
            (2 ** (found["tree_depth"] - 1) <= found["n_steps"]) & (found["n_steps"] < 2 ** found["tree_depth"])
        ).all()
        assert 0.85 < found["acceptance_rate"].mean() < 0.98
        assert np.ptp(found["step_size"], axis=1).max() == 0

    def test_seeds_and_workers(self):
        def rates(seed, **options):
            with short_run():
                return run_nuts(counts_model, COUNTS, **TINY | options, random_state=seed).samples["rate"]

        assert torch.equal(rates(0), rates(0))
        assert not np.isin(rates(0), rates(1)).any()
        assert not np.isin(rates(0)[:10], rates(0)[10:]).any()
        assert not torch.equal(rates(None), rates(None))
        assert torch.equal(rates(0), rates(0, n_jobs=2))

    def test_workers_have_the_users_default_dtype(self):
        def model():
            pyro.factor(
                "sum", -((pyro.sample("x", dist.Normal(torch.zeros(2), 1.0).to_event(1)) @ torch.ones(2)) ** 2)
            )

        torch.set_default_dtype(torch.float64)
        try:
            with short_run():
                assert run_nuts(model, **TINY | {"n_jobs": 2}).samples["x"].dtype == torch.float64
        finally:
            torch.set_default_dtype(torch.float32)

    def test_chains_start_dispersed_also_from_a_fit(self, monkeypatch):
        starts, original = [], chain.dispersed_start
        monkeypatch.setattr(chain, "dispersed_start", lambda *args: starts.append(original(*args)) or starts[-1])
        with short_run():
            run_nuts(
                counts_model,
                COUNTS,
                init=run_map(counts_model, COUNTS),
                **TINY | {"num_chains": 20},
                random_state=0,
            )
        assert np.std(starts) > 1.3 / 19**0.5

    def test_exchangeable_basis_functions_are_matched(self):
        rows, targets = map(torch.from_numpy, bumps())
        model = MultiscaleModel(rows, 3, priors={"centers": "exchangeable"}, collapsed=False)
        fit = run_map(model, rows, targets, random_state=0)
        draws = {name: fit.samples[name].repeat_interleave(12, 0) for name in fit.density.blocks}
        for k in range(12):
            order = torch.randperm(3)
            for name in ("centers", "log_width", "white_weights"):
                draws[name][k] = draws[name][k, order] + 0.01 * randn(*draws[name].shape[1:])
        before = Predictive(model, draws)(rows)["mean"]

        matched = fit.collect("nuts", fit.density, draws, 0, (2, 6)).samples
        np.testing.assert_allclose(matched["centers"][..., 0], [[-2.5, 0.3, 2.6]] * 12, atol=0.1)
        np.testing.assert_allclose(matched["sigma"][..., 0], [[0.36, 0.04, 0.16]] * 12, rtol=0.25)
        torch.testing.assert_close(
            Predictive(model, {name: matched[name] for name in draws})(rows)["mean"], before
        )

    def test_only_exchangeable_priors_are_matched(self):
        def exchangeable(**priors):
            return MultiscaleFunction("f", X, 3, priors=priors)._prior.is_exchangeable()

        assert exchangeable(centers="exchangeable")
        assert exchangeable(centers=dist.Uniform(-2.0, 2.0), sigma=dist.LogNormal(0.0, 1.0))
        assert not exchangeable()
        assert not exchangeable(centers="exchangeable", log_width=[0.0, 0.0, 1.0])

    @pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
    @pytest.mark.parametrize(("engine", "n_jobs"), [("native", 2), slow("torch", 1), slow("torch", 2)])
    @pytest.mark.medium
    def test_an_interrupt_keeps_the_draws(self, engine, n_jobs, tmp_path):
        script = f"""
            import signal, pyro, pyro.distributions as dist
            from pyro_msgp import run_nuts
            signal.signal(signal.SIGINT, signal.default_int_handler)
            result = run_nuts(
                lambda: pyro.sample("x", dist.Normal(5.0, 1.0)),
                num_chains=2, num_warmup=50, num_samples=10**7, n_jobs={n_jobs}, random_state=0, verbose=True,
                engine="{engine}",
            )
            print(len(result.samples["x"]), result.samples["x"].mean().item())
        """
        log = tmp_path / "log"
        with log.open("w") as stderr:
            command = [sys.executable, "-c", textwrap.dedent(script)]
            process = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=stderr, text=True, start_new_session=True
            )
            try:
                deadline = time.monotonic() + 120
                while (
                    not re.search(r"\d{4}/20000100", log.read_text(errors="replace"))
                    and time.monotonic() < deadline
                ):
                    time.sleep(0.2)
                os.killpg(process.pid, signal.SIGINT)
                count, mean = process.communicate(timeout=60)[0].split()
            finally:
                process.kill()
        assert int(count) > 400
        assert float(mean) == pytest.approx(5, abs=0.4)
        assert "Sampling was interrupted" in log.read_text(errors="replace")


@pytest.mark.parametrize(("guide", "earlier"), [("mean_field", AutoDiagonalNormal), (AutoNormal, AutoNormal)])
def test_an_earlier_guides_parameters_are_neither_used_nor_changed(guide, earlier):
    def draws():
        with short_run():
            return run_svi(counts_model, COUNTS, guide=guide, max_iter=5, num_samples=5, random_state=0).samples[
                "rate"
            ]

    expected = draws()
    # This guide's parameters have the names that ours will have.
    earlier(counts_model)(COUNTS)
    before = {name: value.clone() for name, value in pyro.get_param_store().items()}
    assert torch.equal(draws(), expected)
    torch.testing.assert_close(dict(pyro.get_param_store().items()), before)
