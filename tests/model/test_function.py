import math
import pickle

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive
from scipy import integrate, stats
from support import Dense, assert_moments, held_values, log_joint, randn, tensor, wave
from torch.distributions import biject_to

from pyro_msgp import (
    GaussianBasis,
    GaussianKernel,
    MultiscaleFunction,
    MultiscalePrior,
    diagnose,
    run_map,
    run_nuts,
)

X, y = wave()


def sites(model, *args):
    nodes = poutine.trace(model).get_trace(*args).nodes
    return {name: site for name, site in nodes.items() if site["type"] == "sample"}


def latent(model, *args):
    return {name: site for name, site in sites(model, *args).items() if not site["is_observed"]}


def held(*keys, d=1):
    return {key: value for key, value in held_values(d).items() if key in keys}


BASIS = held("centers", "sigma", "lengthscale", "variance")


def test_sites_are_in_the_users_units():
    rows = wave(d=2)[0] * tensor([1e3, 1e-3]) + 5
    trace = poutine.trace(MultiscaleFunction("f", rows, 4)).get_trace(rows)
    value = {name[2:]: site["value"] for name, site in trace.nodes.items() if name.startswith("f.")}
    assert set(value) == {
        "centers",
        "lengthscale",
        "variance",
        "log_width",
        "white_weights",
        "sigma",
        "sigma_ratio",
        "weights",
    }
    expected = GaussianBasis(value["centers"], value["sigma"], scale="height")(rows) @ value["weights"]
    torch.testing.assert_close(trace.nodes["_RETURN"]["value"], expected)
    torch.testing.assert_close(value["sigma_ratio"], value["sigma"] / value["lengthscale"] ** 2)
    assert ((value["centers"] - rows.mean(0)).abs() < 4 * rows.std(0)).all()


def test_unconstrained_space_does_not_depend_on_the_units():
    def centers_at(z, rows):
        return biject_to(latent(MultiscaleFunction("f", rows, 4), rows)["f.centers"]["fn"].support)(z)

    z = randn(4, 1)
    torch.testing.assert_close(centers_at(z, 1e6 * X + 3e7), 1e6 * centers_at(z, X) + 3e7)
    assert (centers_at(torch.zeros(4, 1), X).diff(dim=0) > 0.5).all()


def test_whitening_is_the_multiscale_prior():
    f = MultiscaleFunction("f", X, priors=BASIS)
    weights = Predictive(f, num_samples=20_000, parallel=True)(X)["f.weights"]
    kernel, basis = (
        GaussianKernel(BASIS["lengthscale"], BASIS["variance"]),
        GaussianBasis(BASIS["centers"], BASIS["sigma"], "height"),
    )
    assert_moments(weights, torch.zeros(4), MultiscalePrior(kernel, basis).covariance_matrix)
    assert_moments(weights, torch.zeros(4), torch.linalg.inv(Dense(**held_values()).gram))


def test_calls_in_one_run_are_one_function_and_runs_differ():
    f = MultiscaleFunction("f", X, 4)

    def model():
        pyro.deterministic("all", f(X))
        with pyro.plate("rows", 5):
            pyro.deterministic("some", f(X[:5]), event_dim=0)

    draws = Predictive(model, num_samples=3)()
    torch.testing.assert_close(draws["all"].squeeze()[:, :5], draws["some"])
    assert not torch.allclose(draws["some"][0], draws["some"][1])
    kept = f.sample()
    torch.testing.assert_close(kept(X)[:5], kept(X[:5]))


def test_a_call_inside_the_data_plate_draws_one_function():
    f = MultiscaleFunction("f", X, 4)

    def model():
        with pyro.plate("data", len(X), subsample_size=10) as rows:
            return f(X[rows])

    trace = poutine.trace(model).get_trace()
    assert trace.nodes["_RETURN"]["value"].shape == (10,)
    assert trace.nodes["f.centers"]["value"].shape == (4, 1)
    assert trace.nodes["f.centers"]["scale"] == 1


def test_a_plate_over_outputs_gives_independent_functions():
    f = MultiscaleFunction("f", X, 4)
    with pyro.plate("outputs", 3, dim=-2):
        values = f(X)
    assert values.shape == (3, len(X))
    assert not torch.allclose(values[0], values[1])


def test_two_functions_share_a_model():
    rng = np.random.default_rng(0)
    rows = torch.linspace(-2, 2, 400, dtype=torch.float64)[:, None]
    noise = 0.3 * torch.exp(-1.2 * torch.exp(-2 * rows[:, 0] ** 2))
    targets = rows[:, 0].sin() + noise * torch.from_numpy(rng.standard_normal(400))
    mean, log_noise = MultiscaleFunction("mean", rows, 4), MultiscaleFunction("log_noise", rows, 2)

    def model(rows, targets=None):
        scale = pyro.deterministic("scale", 0.3 * log_noise(rows).exp())
        with pyro.plate("data", len(rows)):
            pyro.sample("obs", dist.Normal(pyro.deterministic("loc", mean(rows), 0), scale), obs=targets)

    fitted = Predictive(model, run_map(model, rows, targets, random_state=0).samples)(rows)
    assert (fitted["loc"] - rows[:, 0].sin()).square().mean().sqrt() < 0.05
    assert (fitted["scale"] / noise).log().abs().mean() < 0.15


def test_zero_mean():
    f = MultiscaleFunction("f", X, 4, zero_mean=True)
    draws = Predictive(lambda: pyro.deterministic("values", f(X), 1), num_samples=5, parallel=True)()
    assert draws["values"].mean(-1).abs().max() < 1e-10 < draws["f.intercept"].abs().min()


def test_float32_rows_give_float32_sites():
    f = MultiscaleFunction("f", X.float(), 4)
    assert {site["value"].dtype for site in sites(f, X.float()).values()} == {torch.float32}
    assert f(X.float()).dtype == torch.float32


def test_data_frames_are_realigned_and_functions_pickle():
    frame = pd.DataFrame(wave(d=2)[0].numpy(), columns=["a", "b"])
    f = MultiscaleFunction("f", frame, 4, priors={"lengthscale": dist.LogNormal(0.0, 1.0)})
    values = {name: site["value"] for name, site in latent(f, frame).items()}
    copy = pickle.loads(pickle.dumps(f))
    torch.testing.assert_close(
        poutine.condition(copy, values)(frame[["b", "a"]]), poutine.condition(f, values)(frame)
    )
    torch.testing.assert_close(log_joint(copy, values, frame), log_joint(f, values, frame))


class TestPriors:
    def test_fixed_values_leave_no_latent_site_and_are_reported(self):
        f = MultiscaleFunction("f", X, priors=BASIS | {"weights": [1.0, 0.0, 0.0, 0.0]})
        assert not latent(f, X)
        torch.testing.assert_close(sites(f, X)["f.sigma"]["value"], BASIS["sigma"])
        torch.testing.assert_close(f(X), torch.exp(-((X[:, 0] + 1.6) ** 2) / 0.6))

    @pytest.mark.parametrize(
        ("key", "prior", "expected"),
        [
            ("lengthscale", dist.Gamma(3.0, 2.0), stats.gamma(3, scale=0.5)),
            ("variance", dist.HalfNormal(2.0), stats.halfnorm(scale=2)),
            ("centers", dist.Uniform(10.0, 12.0), stats.uniform(10, 2)),
            ("centers", dist.MultivariateNormal(torch.zeros(1), 4 * torch.eye(1)), stats.norm(0, 2)),
            ("log_width", dist.Normal(0.0, 0.5), stats.norm(0, 0.5)),
            ("weights", dist.Laplace(0.0, 2.0), stats.laplace(0, 2)),
        ],
    )
    def test_a_users_prior_is_the_sites_density_in_float64(self, key, prior, expected):
        site = latent(MultiscaleFunction("f", X, 3, priors={key: prior}), X)[f"f.{key}"]
        assert site["value"].dtype == torch.float64
        assert site["fn"].log_prob(site["value"]).item() == pytest.approx(
            expected.logpdf(site["value"]).sum(), rel=1e-12
        )
        start = biject_to(site["fn"].support)(torch.zeros_like(site["value"]))
        assert np.isfinite(expected.logpdf(start)).all()
        assert key != "centers" or len(start.unique()) == 3

    def test_a_kernel_sets_the_medians_and_may_share_its_lengthscale(self):
        rows = wave(d=3)[0]
        nodes = latent(MultiscaleFunction("f", rows, 3, kernel=GaussianKernel(0.7, 50.0)), rows)
        lengthscales, variances = (nodes[name]["fn"].sample((20_000,)) for name in ("f.lengthscale", "f.variance"))
        assert lengthscales.shape == (20_000, 1)
        assert (lengthscales.median().item(), variances.median().item()) == pytest.approx((0.7, 50), rel=0.06)

    def test_the_default_prior_of_a_center_is_a_density_that_reaches_everywhere(self):
        prior = latent(MultiscaleFunction("f", X, 1), X)["f.centers"]["fn"]
        grid = torch.linspace(-20, 20, 20_001, dtype=torch.float64)
        density = prior.log_prob(grid[:, None, None]).exp()
        assert integrate.trapezoid(density, grid) == pytest.approx(1, abs=1e-9)
        cdf = integrate.cumulative_trapezoid(density, grid, initial=0)
        assert stats.kstest(prior.sample((5000,)).flatten(), lambda x: np.interp(x, grid, cdf)).pvalue > 1e-3

        prior = latent(MultiscaleFunction("f", X, 30), X)["f.centers"]["fn"]
        start = prior.support.start
        moved = torch.cat([X.max().reshape(1, 1), start[1:]])
        assert 10 < prior.log_prob(start) - prior.log_prob(moved) < 20

    @pytest.mark.parametrize("prior", [dist.LogNormal(-1.0, 1.0), dist.Gamma(2.0, 4.0)])
    def test_a_prior_on_sigma_is_cut_at_the_bound(self, prior):
        f = MultiscaleFunction("f", X, 1, priors={"sigma": prior, "lengthscale": 0.8})
        log_width = latent(f, X)["f.log_width"]["fn"]
        below = prior.cdf(torch.tensor(0.32)).item()
        draws = Predictive(f, num_samples=4000, parallel=True)(X)["f.sigma"].flatten()
        assert (
            stats.kstest(draws, lambda s: (prior.cdf(torch.tensor(s)).numpy() - below) / (1 - below)).pvalue > 1e-3
        )
        grid = torch.linspace(-25, 10, 5001, dtype=torch.float64)
        density = log_width.log_prob(grid[:, None, None]).exp()
        assert integrate.trapezoid(density, grid) == pytest.approx(1, abs=1e-5)
        mean = integrate.trapezoid(density * 0.32 * (1 + grid.exp()), grid)
        assert mean == pytest.approx(draws.mean().item(), rel=0.05)

    def test_fixed_widths_cap_the_lengthscale(self):
        prior = latent(MultiscaleFunction("f", X, priors=held("centers", "sigma")), X)["f.lengthscale"]["fn"]
        cap = math.sqrt(2 * 0.2)
        assert 0.98 * cap < prior.sample((2000,)).max() < cap
        assert 0.98 * cap < biject_to(prior.support)(tensor([10.0])) < cap

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"priors": {"lenghtscale": 1.0}}, "no entry 'lenghtscale'.*lengthscale"),
            ({"priors": {"lengthscale": dist.Normal(1.0, 1.0)}}, "negative values"),
            ({"priors": {"lengthscale": dist.Poisson(1.0)}}, "continuous"),
            ({"priors": {"variance": -1.0}}, "positive"),
            ({"priors": {"weights": [1.0, 2.0]}}, r"shape \(2,\), not \(4,\)"),
            ({"priors": {"centers": dist.Normal(torch.zeros(3), 1.0)}}, r"shape \(3,\), not \(4, 1\)"),
            ({"priors": {"centers": "anywhere"}}, "exchangeable"),
            ({"priors": {"sigma": 0.1, "lengthscale": 1.0}}, "infinite norm"),
            ({"priors": {"sigma": 0.1, "lengthscale": dist.Uniform(1.0, 2.0)}}, "allows no value"),
            ({"priors": {"sigma": dist.Uniform(0.1, 2.0)}}, "log_width"),
            ({"priors": {"sigma": 1.0}, "basis": "tied"}, "give only one"),
            ({"centers": X[:3]}, "n_basis is 4, but 3"),
            ({"centers": X[:4], "priors": {"centers": X[:4]}}, "not both"),
            ({"basis": "round"}, "'axis', 'rotated', 'tied'"),
            ({"kernel": "rbf"}, "'gaussian'"),
        ],
    )
    def test_mistakes_are_named(self, options, message):
        with pytest.raises(ValueError, match=message):
            MultiscaleFunction("f", X, 4, **options)


class TestBeyondTheData:
    X = torch.linspace(0, 3, 40, dtype=torch.float64)[:, None]

    def predictive(self, call, count=2000, **options):
        f = MultiscaleFunction(
            "f",
            self.X,
            3,
            kernel=GaussianKernel(0.5, 4.0),
            priors={"lengthscale": 0.5, "variance": 4.0},
            **options,
        )
        draw = poutine.trace(f).get_trace(self.X).nodes
        samples = {
            name: site["value"].expand(count, *site["value"].shape)
            for name, site in draw.items()
            if site["type"] == "sample" and not site["is_observed"]
        }
        return Predictive(lambda: pyro.deterministic("v", call(f)), samples, parallel=True)()["v"].squeeze()

    @pytest.mark.parametrize("options", [{}, {"n_outputs": 2}])
    def test_a_prediction_has_the_priors_variance_far_away_and_none_among_the_rows(self, options):
        rows = torch.cat([self.X[[7]] + 0.01, self.X[[-1]] + 0.3, self.X[[-1]] + 30])
        among, near, far = self.predictive(lambda f: f(rows), **options).std(0).reshape(3, -1).mean(1)
        assert among < 1e-9 < near < 1.2
        assert far == pytest.approx(2, rel=0.06)
        assert self.predictive(lambda f: f(rows, residual=False), 9, **options).std(0).max() < 1e-9

    def test_it_is_one_function_in_every_call(self):
        assert self.predictive(lambda f: f(self.X + 9)[..., 5:] - f(self.X[5:] + 9), 9).abs().max() < 1e-9


@pytest.mark.parametrize(("noise", "is_prior"), [(30.0, True), (0.02, False)])
def test_widths_that_are_only_their_prior_are_called_so(noise, is_prior):
    X = torch.linspace(-3, 3, 40, dtype=torch.float64)[:, None]
    f = MultiscaleFunction("f", X, 1, priors={"lengthscale": 0.7, "variance": 1.0})
    y = torch.exp(-(X[:, 0] ** 2))
    diagnosis = diagnose(
        run_nuts(lambda: pyro.sample("y", dist.Normal(f(X), noise).to_event(1), obs=y), random_state=0)
    )
    assert diagnosis.ok
    assert ("widths of all basis functions of 'f' are little more than their prior" in str(diagnosis)) == is_prior
