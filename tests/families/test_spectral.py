"""Any spectrum with any profile, and the radial Matérn kernel, against closed forms and SciPy's quadrature."""

import math

import numpy as np
import pyro.contrib.gp as gp
import pytest
import torch
from scipy import integrate, special
from support import Cauchy, rand, randn, short_run, tensor, wave

from pyro_msgp import (
    Basis,
    GaussianBasis,
    Kernel,
    MaternKernel,
    MultiscaleModel,
    MultiscaleRegressor,
    Parameter,
    RadialMaternKernel,
    RationalQuadraticKernel,
    RotatedBasis,
    SpectralKernel,
    SplineBasis,
    check_pair,
    gram,
    load,
    log_density,
    register_pair,
)
from pyro_msgp._density.engine import Compiled
from pyro_msgp._families.spectral import SpectralRule
from pyro_msgp._rkhs.gram import as_gram

X, y = wave(45)


class Oscillator(SpectralKernel):
    def spectral_density(self, omega):
        return 1 / ((omega**2 - 1) ** 2 + (omega / self.quality) ** 2)


class Mixture(SpectralKernel):
    parameters = (*Kernel.parameters, *(Parameter(name, ("peak",), positive=True) for name in ("at", "width")))

    def spectral_density(self, omega):
        return sum(
            (self.width / (self.width**2 + (omega[:, None] + at) ** 2)).sum(1) for at in (self.at, -self.at)
        )


class Lines(Mixture):
    def spectral_density(self, omega):
        return ((-0.5 * ((omega[:, None] - self.at) / self.width) ** 2).exp() / self.width).sum(1)


class Logistic(Basis):
    def profile(self, z):
        return torch.cosh(z) ** -2


class Leaning(Basis):
    def profile(self, z):
        return torch.exp(-0.5 * z**2) * (1 + 0.5 * z)


def difference(found, expected):
    return ((found - expected) / expected.diag().outer(expected.diag()).sqrt()).abs().max()


@pytest.mark.parametrize("quality", [0.6, 2.0, 30.0, 300.0])
def test_the_oscillator_has_its_closed_form_on_the_rule_that_a_model_takes(quality):
    centers, sigma = 5 * randn(12, 1), 10 ** (5 * rand(12, 1) - 3)
    total = sigma + sigma.T
    z2 = (centers - centers.T) ** 2 / total
    series = 1 + (quality**-2 - 2) * (1 - z2) / total + (z2**2 - 6 * z2 + 3) / total**2
    expected = quality / 2 * series * (2 * math.pi * sigma * sigma.T / total).sqrt() * (-z2 / 2).exp()
    # The rule is chosen at one quality, and a sampler then moves to others.
    kernel = MultiscaleModel(X, 2, kernel=Oscillator(1.0, quality=2.0)).function.family.kernel
    assert (
        difference(gram(kernel.set_params(quality=quality), GaussianBasis(centers, sigma, "height")), expected)
        < 1e-5
    )


@pytest.mark.parametrize("rows", [20, 150])
def test_several_sharp_peaks_give_their_correlation(rows):
    x = torch.linspace(0, 30, rows).double()[:, None]
    lag, at, width = (x - x.T).abs()[..., None], tensor([1.0, 3.0, 3.3]), tensor([0.03, 0.01, 0.02])
    for kind, decay in ((Mixture, width * lag), (Lines, 0.5 * (width * lag) ** 2)):
        found = kind(1.0, at=at, width=width)(x)
        torch.testing.assert_close(found, ((-decay).exp() * (at * lag).cos()).mean(-1), atol=2e-3, rtol=0)
        assert torch.linalg.eigvalsh(found)[0] > -1e-9


def test_a_mixture_against_quadrature():
    kernel = Mixture(1.0, at=[1.0, 3.0], width=[0.03, 0.05])

    def integrand(omega):
        return math.exp(-0.25 * omega**2) * math.cos(1.5 * omega) / float(kernel.spectral_density(tensor([omega])))

    # Each peak has a mass of 1.
    expected = 2 * 2 * math.sqrt(0.2 * 0.3) * integrate.quad(integrand, 0, 20, points=[1, 3], limit=200)[0]
    assert gram(kernel, GaussianBasis([[0.0], [1.5]], [[0.2], [0.3]], "height"))[0, 1] == pytest.approx(
        expected, rel=1e-6
    )


@pytest.mark.parametrize("kind", [Logistic, Leaning])
def test_a_profile_has_the_norm_of_its_derivatives(kind):
    basis, x = kind([[0.0], [0.7], [3.0]], [[0.2], [1.0], [0.5]]), torch.linspace(-25, 25, 100_001).double()
    values, rate = basis(x[:, None]), 1 / 0.5
    slopes = torch.gradient(values, spacing=5e-4, dim=0)[0]
    expected = 5e-4 * (rate**2 * values.T @ values + slopes.T @ slopes) / (2 * rate)
    assert difference(gram(MaternKernel(0.5, nu=0.5), basis), expected) < 1e-5


def test_a_spline_by_its_transform_has_its_closed_form():
    kernel, basis = MaternKernel(0.5), SplineBasis([[0.0], [0.4]], [[0.2], [0.5]])
    assert difference(as_gram(SpectralRule(SplineBasis).inner_products(kernel, basis)), gram(kernel, basis)) < 1e-4


@pytest.mark.parametrize(
    ("kernel", "basis"),
    [
        (Oscillator(0.5, quality=50.0), Logistic),
        (Mixture(1.0, at=[1.0, 3.0], width=[0.1, 0.1]), "axis"),
        (Oscillator(0.5, quality=3.0) + Cauchy(3.0), "axis"),
        (RadialMaternKernel(0.5, nu=1.0), "axis"),
    ],
    ids=["profile", "vectors", "sum", "radial"],
)
def test_it_compiles(kernel, basis):
    density = log_density(MultiscaleModel(X, 2, kernel=kernel, basis=basis), X, y)
    point = density.start + 0.3 * randn(len(density.start))
    torch.testing.assert_close(
        Compiled.of(density, density.start)(point), density.value_and_gradient(point), rtol=1e-5, atol=1e-5
    )


@pytest.mark.medium
def test_jumps_keep_the_priors_scale():
    """A Matérn density that is written with a large factor gives the built-in kernel's posterior."""

    class Scaled(SpectralKernel):
        def spectral_density(self, omega):
            return 1e6 / (3 + omega**2) ** 2

    def fit(kernel):
        settings = {
            "num_chains": 1,
            "num_warmup": 40,
            "num_samples": 60,
            "priors": {"lengthscale": 1.0, "variance": 1e-3},
        }
        with short_run():
            return MultiscaleRegressor(6, kernel=kernel, inference="jump", random_state=0, **settings).fit(X, y)

    np.testing.assert_allclose(fit(Scaled(1.0)).predict(X), fit(MaternKernel(1.0)).predict(X), atol=0.06)


@pytest.mark.medium
def test_a_vector_has_its_dimension_and_is_saved(tmp_path):
    with short_run():
        kernel = Mixture(1.0, at=[1.0, 3.0], width=[0.3, 0.3])
        model = MultiscaleRegressor(
            3, kernel=kernel, basis=Logistic, objective="tight", max_iter=5, random_state=0
        ).fit(X, y)
    assert model.to_arviz()["posterior"]["at"].dims == ("chain", "draw", "peak")
    model.save(tmp_path / "model")
    np.testing.assert_allclose(load(tmp_path / "model").predict(X, True), model.predict(X, True))
    with pytest.raises(ValueError, match="Declare a parameter that is a vector"):
        MultiscaleModel(X, 2, kernel=Oscillator(1.0, quality=[1.0, 2.0]))


@pytest.mark.parametrize(
    "kernel",
    [
        Oscillator(0.5, quality=50.0),
        Mixture(0.5, at=[1.0, 3.0], width=[0.03, 0.03]),
        Lines(1.0, at=[0.5, 1.0], width=[0.4, 0.4]),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_check_pair_passes_a_right_pair(kernel):
    assert check_pair(kernel, GaussianBasis)["grid"] < 1e-6


@pytest.mark.medium
def test_what_is_wrong_or_cannot_be_resolved_is_named():
    class Heavy(SpectralKernel):
        def spectral_density(self, omega):
            return 1 / (1 + omega)

    class Notched(SpectralKernel):
        def spectral_density(self, omega):
            return (1e-8 + (omega - 1) ** 2) / (1 + omega**2) ** 3

    class Wrong(Oscillator):
        pass

    class Indefinite(Kernel):
        def correlation(self, x, other):
            return (torch.cdist(x, other) < 1).double()

    register_pair(Wrong, GaussianBasis, lambda kernel, basis: 2 * gram(Oscillator(1.0, quality=5.0), basis))
    register_pair(Indefinite, GaussianBasis, lambda kernel, basis: gram(MaternKernel(kernel.lengthscale), basis))
    for kernel, message in [
        (Heavy(1.0), "cannot be normalized"),
        (Notched(1.0), "cannot resolve the spectral density of Notched"),
        (Wrong(1.0, quality=5.0), "differs from the spectral integral: its diagonal is 2 times"),
        (Indefinite(1.0), "kernel itself is not positive definite"),
    ]:
        with pytest.raises(ValueError, match=message):
            check_pair(kernel, GaussianBasis)


class TestRadialMatern:
    @pytest.mark.parametrize("d", [2, 3])
    @pytest.mark.parametrize("nu", [0.5, 1.0, 1.5, 2.5])
    def test_round_gaussians_against_a_hankel_transform(self, d, nu):
        alpha, centers, sigma = nu + d / 2, 0.5 * randn(3, d), tensor([0.01, 0.3, 4.0])
        constant = (4 * math.pi) ** (d / 2) * math.gamma(alpha) / math.gamma(nu) * (2 * nu) ** nu

        def entry(i, j):
            gap, total = float((centers[i] - centers[j]).norm()), float(sigma[i] + sigma[j])

            def integrand(w):
                shell = (
                    2 * math.pi * w * special.j0(w * gap)
                    if d == 2
                    else 4 * math.pi * w**2 * np.sinc(w * gap / math.pi)
                )
                return shell * math.exp(-total * w**2 / 2) * (2 * nu + w**2) ** alpha

            return integrate.quad(integrand, 0, 12 / total**0.5, limit=300)[0] / (2 * math.pi) ** d / constant

        expected = tensor([[entry(i, j) for j in range(3)] for i in range(3)])
        assert (
            difference(gram(RadialMaternKernel(1.0, nu=nu), GaussianBasis(centers, sigma[:, None])), expected)
            < 1e-5
        )

    @pytest.mark.parametrize("d", [2, 3])
    def test_turning_everything_changes_nothing(self, d):
        kernel, turn = RadialMaternKernel(0.7, 2.0), torch.linalg.qr(randn(d, d)).Q
        centers, sigma, x = randn(4, d), 0.1 + rand(4, d), randn(5, d)
        turned = RotatedBasis(centers @ turn.T, turn @ torch.diag_embed(sigma) @ turn.T)
        assert difference(gram(kernel, turned), gram(kernel, GaussianBasis(centers, sigma))) < 1e-10
        torch.testing.assert_close(kernel(x @ turn.T), kernel(x))

    def test_any_smoothness_is_the_bessel_formula(self):
        r = torch.linspace(0.01, 5, 30).double()[:, None]
        z = 1.6**0.5 * r.numpy()
        expected = 2**0.2 / math.gamma(0.8) * z**0.8 * special.kv(0.8, z)
        np.testing.assert_allclose(RadialMaternKernel(1.0, nu=0.8)(r, 0 * r[:1]), expected, atol=1e-7)

    def test_pyros_kernel_becomes_it(self):
        peer = gp.kernels.Matern52(2, tensor(1.5), tensor([0.5, 2.0]))
        x = randn(20, 2)
        kernel = MultiscaleModel(x, 2, kernel=peer).function.family.kernel
        assert isinstance(kernel, RadialMaternKernel)
        torch.testing.assert_close(kernel(x), peer.forward(x).detach())

    def test_check_pair_allows_for_a_coarse_grid(self):
        assert check_pair(RadialMaternKernel([0.5, 0.5], nu=0.5), GaussianBasis)["grid"] < 0.02


@pytest.mark.parametrize("alpha", [0.3, 2.0, 50.0])
def test_the_rational_quadratics_density_is_a_bessel_function(alpha):
    omega, nu = np.geomspace(0.05, 12, 30), alpha - 0.5
    z = np.sqrt(2 * alpha) * omega
    logs = alpha * np.log(alpha) - special.gammaln(alpha) + nu * np.log(omega / np.sqrt(2 * alpha)) - z
    kernel = RationalQuadraticKernel(torch.ones(1).double(), alpha=alpha)
    expected = np.sqrt(8 * np.pi) * np.exp(logs) * special.kve(nu, z)
    np.testing.assert_allclose(kernel.spectral_density(torch.from_numpy(omega)), expected, rtol=1e-3)
