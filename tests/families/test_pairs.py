"""Kernels and bases beyond the Gaussian pair, each against a computation that shares no code with it."""

import math

import numpy as np
import pyro
import pyro.contrib.gp as gp
import pytest
import torch
from scipy import integrate, interpolate, special, stats
from support import Cauchy, MaternBySpectrum, paper_gram, rand, randn, rbf, slow, tensor

from pyro_msgp import (
    Basis,
    GaussianBasis,
    GaussianKernel,
    Kernel,
    MaternKernel,
    MultiscaleFunction,
    MultiscalePrior,
    PeriodicKernel,
    PolynomialBasis,
    PolynomialKernel,
    RationalQuadraticKernel,
    RotatedBasis,
    SpectralKernel,
    SplineBasis,
    WrappedBasis,
    check_pair,
    gram,
    register_pair,
)
from pyro_msgp._families.rotated import RotatedRule

CENTERS, SIGMA = tensor([[-0.4], [0.1], [0.9]]), tensor([[0.3], [0.5], [0.22]])
BUMPS = GaussianBasis(CENTERS, SIGMA, "height")


def assert_same_gram(found, expected, tolerance):
    expected = torch.as_tensor(expected)
    norms = expected.diagonal().sqrt()
    assert ((found - expected) / (norms[:, None] * norms)).abs().max() < tolerance


def on_grid(covariance, values, jitter=0.0):
    return values.T @ torch.linalg.solve(covariance + jitter * torch.eye(len(covariance)), values)


class TestRotated:
    kernel = GaussianKernel(tensor([0.5, 0.8, 1.3]), 1.7)

    def basis(self, m=4, scale="area"):
        return RotatedBasis.from_unconstrained(self.kernel, randn(m, 3), 0.7 * randn(m, 6), scale)

    @pytest.mark.parametrize("m", [1, 4, 5])
    def test_values_and_gram_are_normal_densities(self, m):
        basis, x = self.basis(m), randn(7, 3)
        v, S, own = basis.centers.numpy(), basis.covariance.numpy(), np.diag(self.kernel.sigma)
        expected = [stats.multivariate_normal(v[i], S[i]).pdf(x) for i in range(m)]
        np.testing.assert_allclose(basis(x).T, expected, rtol=1e-9)
        c = 1.7 * np.sqrt(np.linalg.det(2 * np.pi * own))
        expected = [
            [stats.multivariate_normal(v[i], S[i] + S[j] - own).pdf(v[j]) / c for j in range(m)] for i in range(m)
        ]
        np.testing.assert_allclose(gram(self.kernel, basis), expected, rtol=1e-9)

    @pytest.mark.parametrize("few", [0, 10**6])
    def test_batches_and_both_derivatives(self, few, monkeypatch):
        monkeypatch.setattr("pyro_msgp._families.energies._FEW", few)
        centers, log_width = randn(2, 3, 3).requires_grad_(), (0.5 * randn(3, 6)).requires_grad_()

        def of(centers, log_width):
            return gram(self.kernel, RotatedBasis.from_unconstrained(self.kernel, centers, log_width, "height"))

        torch.testing.assert_close(of(centers, log_width)[1], of(centers[1], log_width))
        assert torch.autograd.gradcheck(of, (centers, log_width), fast_mode=True)
        assert torch.autograd.gradgradcheck(of, (centers, log_width), fast_mode=True)

    def test_turning_among_some_inputs_is_a_special_case_of_all(self):
        pair, centers, log_width, x = RotatedRule((0, 2)), randn(4, 3), randn(4, 4), randn(5, 3)
        covariance = pair.widths(self.kernel, log_width)
        assert not covariance[:, 1, [0, 2]].any()
        assert covariance[:, 0, 2].all()
        some, full = pair.basis(self.kernel, centers, covariance), RotatedBasis(centers, covariance, "height")
        torch.testing.assert_close(gram(self.kernel, some), gram(self.kernel, full))
        torch.testing.assert_close(some(x), full(x))
        torch.testing.assert_close(pair.log_width(self.kernel, covariance), log_width)

    def test_a_narrow_direction_is_refused_though_the_diagonal_is_wide(self):
        basis = RotatedBasis(randn(2, 2), tensor([[[1, 0], [0, 1]], [[1, 0.6], [0.6, 1]]]))
        with pytest.raises(ValueError, match="function 1 is too narrow in some direction"):
            gram(GaussianKernel(1.0), basis)
        assert MultiscalePrior(GaussianKernel(1.0), basis, validate_args=False).log_prob(randn(2)) == -math.inf


@pytest.mark.parametrize("d", [1, 4, 20])
def test_the_likeliest_single_gaussian_has_the_kernels_width(d):
    ratios = tensor([0.5001, 0.8, 0.99, 1.0, 1.01, 1.5])

    def log_prior(d):
        basis = GaussianBasis(torch.zeros(1, d).double(), ratios[:, None, None].expand(-1, 1, d), "height")
        return MultiscalePrior(GaussianKernel(1.0), basis, normalized=False).log_prob(tensor([1.0]))

    assert log_prior(d).argmax() == 3
    assert log_prior(d)[0].exp() < 1e-7
    assert ((log_prior(d + 1) - log_prior(d))[[0, 1, 5]] < 0).all()


class TestMatern:
    @pytest.mark.parametrize(("nu", "peer"), [(0.5, "Exponential"), (1.5, "Matern32"), (2.5, "Matern52")])
    def test_the_kernel_is_a_product_of_pyros(self, nu, peer):
        x, lengthscale = randn(6, 2), tensor([0.7, 1.5])
        factors = [
            getattr(gp.kernels, peer)(1, tensor(1.0), lengthscale[j]).forward(x[:, j, None]) for j in (0, 1)
        ]
        torch.testing.assert_close(
            MaternKernel(lengthscale, 2.0, nu)(x), 2 * math.prod(factors), atol=1e-5, rtol=0
        )

    @pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
    @pytest.mark.parametrize("narrowing", [1, 1e-3])
    def test_gaussians_against_the_spectral_integral(self, nu, narrowing):
        lengthscale, sigma, centers = 0.8, narrowing * SIGMA[:, 0].numpy(), narrowing**0.5 * CENTERS[:, 0].numpy()
        rate = 2 * nu / lengthscale**2
        constant = 2 * np.sqrt(np.pi) * special.gamma(nu + 0.5) / special.gamma(nu) * rate**nu

        def product(i, j):
            total = sigma[i] + sigma[j]
            return integrate.quad(
                lambda w: (
                    np.exp(-total * w * w / 2)
                    * np.cos(w * (centers[i] - centers[j]))
                    * (rate + w * w) ** (nu + 0.5)
                ),
                0,
                15 / np.sqrt(total),
            )[0] / (np.pi * 1.5 * constant)

        found = gram(MaternKernel(lengthscale, 1.5, nu), GaussianBasis(centers[:, None], sigma[:, None]))
        assert_same_gram(found, [[product(i, j) for j in range(3)] for i in range(3)], 1e-6)

    @pytest.mark.parametrize(
        ("nu", "points", "tolerance"), [(0.5, 1200, 1e-4), (1.5, 900, 1e-4), (2.5, 1601, 1e-4)]
    )
    def test_splines_against_the_grid_limit(self, nu, points, tolerance):
        # With knots on the grid, the limit is reached quickly even for the third derivative.
        basis = SplineBasis([[-0.4], [0.1], [0.9]], tensor([[1.0], [1.2], [0.7]]) ** 2 / 3)
        kernel, grid = MaternKernel(0.3, 1.5, nu), torch.linspace(-4, 4, points, dtype=torch.float64)[:, None]
        assert_same_gram(gram(kernel, basis), on_grid(kernel(grid), basis(grid)), tolerance)

    def test_a_spline_is_scipys_and_has_compact_support(self):
        x = np.linspace(-5, 5, 101)
        expected = 1.5 * interpolate.BSpline.basis_element(1 + 1.5 * np.arange(-2, 3), extrapolate=False)(x)
        np.testing.assert_allclose(
            SplineBasis([[1.0]], 0.75)(x[:, None])[:, 0], np.nan_to_num(expected), atol=1e-12
        )

    @pytest.mark.parametrize("kind", [SplineBasis, lambda *args: GaussianBasis(*args, "height")])
    def test_dimensions_multiply(self, kind):
        centers, sigma, lengthscale = randn(2, 3, 2), 0.2 + rand(3, 2), tensor([0.6, 1.1])
        each = [
            gram(MaternKernel(lengthscale[j]), kind(centers[1, :, j, None], sigma[:, j, None])) for j in (0, 1)
        ]
        torch.testing.assert_close(
            gram(MaternKernel(lengthscale, 2.0), kind(centers, sigma))[1], math.prod(each) / 2
        )


class Smooth(SpectralKernel):
    def spectral_density(self, omega):
        return torch.exp(-(omega**2) / 2)


class TestSpectral:
    @pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
    def test_a_matern_density_gives_the_closed_form(self, nu):
        basis = GaussianBasis(
            [[-1.0], [0.0], [0.01], [0.5], [40.0], [1e6]], [[2.0], [1e-4], [3e-4], [0.1], [0.01], [1]]
        )
        ours, exact, x = MaternBySpectrum(0.7, 1.5, nu=nu), MaternKernel(0.7, 1.5, nu), 2 * randn(9, 2)
        assert_same_gram(gram(ours, basis), gram(exact, basis), 1e-6)
        torch.testing.assert_close(ours(x), exact(x), atol=1e-4, rtol=0)

    def test_a_gaussian_density_gives_the_papers_gram(self):
        found = gram(Smooth(0.6, 2.0), GaussianBasis(CENTERS, SIGMA))
        assert_same_gram(found, paper_gram(CENTERS, SIGMA, tensor([0.6]), 2.0), 1e-6)

    def test_a_divergent_integral_is_reported(self):
        with pytest.raises(ValueError, match=r"diverges.*min_ratio"):
            gram(Smooth(0.7), BUMPS)

    def test_it_stays_positive_definite(self):
        basis = GaussianBasis(torch.cat([1e3 * randn(10, 1), 1e-3 * randn(20, 1)]), 10 ** (-9 * rand(30, 1)))
        matrix = gram(MaternBySpectrum(1.0, nu=1.2), basis)
        norms = matrix.diagonal().sqrt()
        assert torch.linalg.eigvalsh(matrix / norms / norms[:, None])[0] > -1e-13

    def test_batches(self):
        both = gram(MaternBySpectrum([[0.5], [0.9]], nu=[0.5, 2.5]), BUMPS)
        torch.testing.assert_close(both[1], gram(MaternBySpectrum(0.9, nu=2.5), BUMPS))


class TestPeriodic:
    @pytest.mark.parametrize("sigma", [0.02, 0.24, 0.26, 3.0])
    def test_wrapped_values_are_the_sum_of_images(self, sigma):
        x = 5 * randn(20, 1)
        expected = torch.exp(-((x - 0.3 + 2 * torch.arange(-60, 61)) ** 2) / (2 * sigma)).sum(1)
        torch.testing.assert_close(WrappedBasis([[0.3]], sigma, 2.0)(x)[:, 0], expected, atol=1e-12, rtol=1e-10)

    @pytest.mark.parametrize(("lengthscale", "points"), [(0.4, 20), (0.021, 220)])
    def test_the_fourier_sum_is_the_limit_on_a_circle(self, lengthscale, points):
        peer = gp.kernels.Periodic(1, tensor(1.5), tensor(math.pi * lengthscale), tensor(2.0))
        basis = WrappedBasis(lengthscale * CENTERS, lengthscale**2 * tensor([[1.0], [2.0], [0.9]]), 2.0)
        grid = torch.arange(points, dtype=torch.float64)[:, None] * 2 / points
        expected = on_grid(peer.forward(grid).detach(), basis(grid))
        assert_same_gram(gram(peer, basis), expected, 1e-4)
        torch.testing.assert_close(PeriodicKernel(lengthscale, 1.5, 2.0)(grid), peer.forward(grid).detach())

    @pytest.mark.parametrize(
        "kernel",
        [
            PeriodicKernel(0.4, period=2.0),
            gp.kernels.Periodic(1),
            lambda x, other: torch.exp(-2 * torch.sin(x - other.T) ** 2),
        ],
    )
    def test_a_plain_bump_is_refused(self, kernel):
        with pytest.raises(ValueError, match=r"outside the.*RKHS.*periodic"):
            gram(kernel, BUMPS)
        with pytest.raises(ValueError, match=r"outside the.*RKHS.*periodic"):
            MultiscaleFunction("f", torch.linspace(0, 9, 30).double(), 4, kernel=kernel)


def test_polynomial_bases_against_explicit_features():
    z, lengthscale = randn(3, 2), tensor([0.5, 2.0])
    kernel, basis, x = PolynomialKernel(lengthscale, 1.5, 3), PolynomialBasis(z, 3), randn(4, 2)
    torch.testing.assert_close(basis(x), (x @ z.T) ** 3)
    # Cubic forms in two variables have four coefficients, so four points are the grid limit.
    torch.testing.assert_close(gram(kernel, basis), on_grid(1.5 * (x / lengthscale**2 @ x.T) ** 3, basis(x)))


class TestGrid:
    @pytest.mark.parametrize("d", [1, 2, slow(3)])
    def test_a_covariance_function_gives_the_closed_form(self, d):
        basis = GaussianBasis(0.2 * randn(3, d), 0.35 + 0.1 * rand(3, d))
        found = gram(lambda x, other: rbf(x, other, 0.6, 1.5), basis)
        assert_same_gram(found, gram(GaussianKernel(0.6, 1.5), basis), 1e-3)

    def test_the_rational_quadratic_against_its_spectral_density(self):
        """With alpha = 1 it is 1 / (1 + r²/2), whose density is exp(−√2 |ω|)."""
        peer = gp.kernels.RationalQuadratic(1, tensor(1.5), tensor(0.6), tensor(1.0))
        assert_same_gram(gram(peer, BUMPS), gram(Cauchy(0.6 * 2**0.5, 1.5), BUMPS), 2e-3)

    def test_a_sum_of_pyro_kernels_leaves_the_parameter_store_alone(self):
        parts = gp.kernels.RBF(1, tensor(1.0), tensor(0.5)), gp.kernels.RBF(1, tensor(2.0), tensor(0.5))
        assert_same_gram(gram(gp.kernels.Sum(*parts), BUMPS), gram(GaussianKernel(0.5, 3.0), BUMPS), 1e-4)
        assert not pyro.get_param_store().keys()

    @pytest.mark.parametrize(
        ("basis", "message"),
        [
            (GaussianBasis(CENTERS, 0.2 * SIGMA), "outside the kernel's RKHS"),
            (GaussianBasis(1000 * CENTERS, SIGMA), "too coarse"),
            (GaussianBasis(randn(2, 4), 1.0), "up to three dimensions"),
        ],
    )
    def test_its_limits_are_reported(self, basis, message):
        with pytest.raises(ValueError, match=message):
            gram(lambda x, other: rbf(x, other, 0.6, 1.0), basis)


def register_copy(change):
    """The Gaussian kernel under another name, with ``change`` applied to its inner products."""

    class Copy(Kernel):
        def correlation(self, x, other):
            return rbf(x, other, 1.0, 1.0)

    def inner_product(kernel, basis):
        area = (2 * math.pi * basis.sigma).sqrt().prod(-1)
        return change(
            paper_gram(basis.centers, basis.sigma, kernel.lengthscale, kernel.variance) * area * area[:, None]
        )

    register_pair(Copy, GaussianBasis, inner_product, min_ratio=0.5)
    return Copy(0.6, 1.5)


class TestCheckPair:
    @pytest.mark.parametrize(
        ("kernel", "basis"),
        [
            (GaussianKernel([0.5, 1.0], 2.0), GaussianBasis),
            (GaussianKernel([0.5, 1.0], 2.0), RotatedBasis),
            *[
                (MaternKernel(0.5, 2.0, nu), kind)
                for nu in (0.5, 1.5, 2.5)
                for kind in (GaussianBasis, SplineBasis)
            ],
            (PeriodicKernel(0.3, 2.0, 2.0), WrappedBasis),
            (PolynomialKernel([0.5, 1.0], 2.0, 3, 1.0), PolynomialBasis),
            (RationalQuadraticKernel(0.5, 2.0), GaussianBasis),
            (MaternBySpectrum(0.5, 2.0, nu=1.0), GaussianBasis),
        ],
        ids=str,
    )
    def test_built_in_pairs_pass(self, kernel, basis):
        assert check_pair(kernel, basis).keys() == {"symmetry", "definiteness", "gradients", "bound", "grid"}

    def test_a_right_pair_passes_and_is_the_built_in_one(self):
        kernel, basis = register_copy(lambda G: G), GaussianBasis(randn(2, 3, 1), SIGMA)
        assert check_pair(kernel, BUMPS)["grid"] < 1e-3
        torch.testing.assert_close(gram(kernel, basis), gram(GaussianKernel(0.6, 1.5), basis))

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda G: 1.05 * G, r"1\.05 times"),
            (lambda G: G / 2, r"Q exceeds K.*0\.5 times"),
            (lambda G: G + 1e-3 * G.triu(1), "not symmetric"),
            (lambda G: G * (3 - 2 * torch.eye(3)), "not positive definite"),
            (lambda G: G.detach(), "gradients"),
        ],
    )
    def test_faults_are_caught(self, change, message):
        with pytest.raises(ValueError, match=message):
            check_pair(register_copy(change), BUMPS)


def test_an_unsupported_pair_lists_the_others_and_the_guide():
    with pytest.raises(TypeError, match=r"\(MaternKernel, SplineBasis\).*docs/extending\.md"):
        gram(GaussianKernel(1.0), SplineBasis(CENTERS, SIGMA))
    with pytest.raises(ValueError, match="built in"):
        register_pair(GaussianKernel, GaussianBasis)


def test_a_basis_of_ones_own_through_the_grid():
    class Logistic(Basis):
        def profile(self, z):
            return torch.cosh(z) ** -2

    register_pair(MaternKernel, Logistic)
    kernel, basis = MaternKernel(0.5), Logistic(CENTERS, SIGMA)
    grid = torch.linspace(-8, 8, 800, dtype=torch.float64)[:, None]
    assert_same_gram(gram(kernel, basis), on_grid(kernel(grid), basis(grid)), 1e-3)
