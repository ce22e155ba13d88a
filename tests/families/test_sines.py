"""A background of sines stands for its kernel."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive
from support import MaternBySpectrum, rbf, short_run, tensor, wave

import pyro_msgp as ms
from pyro_msgp._families.sines import FreeMaternKernel, SineBasis, box_around, with_sines

KERNELS = {
    "gaussian": lambda scales: ms.GaussianKernel(scales, 2.0),
    "radial": lambda scales: ms.RadialMaternKernel(scales, 2.0, nu=2.5),
    "product": lambda scales: ms.MaternKernel(scales, 2.0, nu=2.5),
    "free": lambda scales: FreeMaternKernel(scales, 2.0, nu=3.2),
    "own": lambda scales: MaternBySpectrum(scales, 2.0, nu=2.5),
}


@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize("name", KERNELS)
def test_the_series_has_the_covariance_of_its_kernel(name, d):
    unit = tensor([1.0, 30.0][:d])
    X, kernel = 1e3 + wave(30, d)[0] * unit, KERNELS[name](0.4 * unit)
    sines = SineBasis(with_sines(kernel, X, [100, 2500][d - 1]), *box_around(X).values())
    rows = X.mean(0) + 0.6 * (X - X.mean(0))
    values = sines(rows) * (0.5 * sines.log_shares()).exp()
    np.testing.assert_allclose(2 * values @ values.T, kernel(rows), atol=0.005)
    assert not sines(X + 10 * unit).any()


def regression(f):
    def model(X, y=None):
        values = pyro.deterministic("values", f(X))
        with pyro.plate("rows", len(X)):
            pyro.sample("y", dist.Normal(values, 0.1), obs=y)

    return model


@pytest.mark.medium
def test_with_no_bases_it_is_the_exact_gp_and_returns_to_the_prior():
    (X, y), new = wave(40), tensor([[-1.0], [0.3], [1.2], [40.0]])
    held = {"background.lengthscale": 0.5, "background.variance": 1.5}
    model = regression(ms.MultiscaleFunction("f", X, 0, background=ms.GaussianKernel(0.5), priors=held))
    result = ms.run_nuts(model, X, y, num_chains=2, num_samples=500, num_warmup=150, random_state=0)
    values = Predictive(model, result.samples, parallel=True)(new)["values"].squeeze()

    gain = torch.linalg.solve(rbf(X, X, 0.5, 1.5) + 0.01 * torch.eye(40), rbf(X, new, 0.5, 1.5))
    std = (1.5 - (gain * rbf(X, new, 0.5, 1.5)).sum(0)).sqrt()
    assert ((values.mean(0) - y @ gain).abs() < 0.2 * std).all()
    np.testing.assert_allclose(values.std(0), std, rtol=0.12)


@pytest.mark.medium
def test_a_map_fit_has_the_kernel_of_the_marginal_likelihood():
    X, y = wave(40)
    priors = {"background.lengthscale": dist.Uniform(0.2, 1.0), "background.variance": 0.1}
    f = ms.MultiscaleFunction("f", X, 0, background=ms.GaussianKernel(0.5), priors=priors)
    fitted = ms.run_map(regression(f), X, y, random_state=0).samples["f.background.lengthscale"]

    half = 1.4 * (X.max() - X.min()) / 2
    omega = torch.arange(1, 29) * np.pi / (2 * half)
    sines = ((X - (X.max() + X.min()) / 2 + half) * omega).sin()

    def evidence(scale):
        spectrum = 0.1 * np.sqrt(2 * np.pi) * scale * (-0.5 * (scale * omega) ** 2).exp() / half
        return dist.MultivariateNormal(0 * y, sines * spectrum @ sines.T + 0.01 * torch.eye(40)).log_prob(y)

    assert fitted.item() == pytest.approx(max(np.linspace(0.2, 1, 161), key=evidence), abs=0.01)


@pytest.mark.medium
def test_too_few_sines_are_diagnosed():
    X = torch.linspace(0, 10, 200, dtype=torch.float64)[:, None]
    y = (2 * X[:, 0]).sin() + (9 * X[:, 0]).sin()
    held = {"background.lengthscale": 0.15, "background.nu": 1.5}
    for count, is_coarse in [(12, True), (100, False)]:
        f = ms.MultiscaleFunction("f", X, {"background": count, "gaussian": 1}, background="auto", priors=held)
        with short_run():
            result = ms.run_map(regression(f), X, y, max_iter=30, random_state=0)
        assert ("too coarse" in str(ms.diagnose(result))) == is_coarse


def test_what_cannot_be_a_series_is_refused():
    with pytest.raises(ValueError, match="1 to 3 inputs, and X has 4"):
        ms.MultiscaleFunction("f", wave(20, 4)[0], 2, background="auto")
    with pytest.raises(ValueError, match="needs a spectral density"):
        ms.MultiscaleFunction("f", wave(20)[0], 2, background=ms.PeriodicKernel(1.0, period=2.0))
    with pytest.raises(ValueError, match="background"):
        ms.MultiscaleFunction("f", wave(20)[0], 2, background="matern")
