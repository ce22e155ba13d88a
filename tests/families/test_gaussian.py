import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import normal_density, paper_gram, rand, randn, rbf, tensor

from pyro_msgp import GaussianBasis, GaussianKernel, gram


@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize("scale", ["area", "height"])
def test_gram_is_the_grid_limit(d, scale):
    lengthscale = tensor([1.0, 0.8][:d])
    sigma = lengthscale**2 * tensor([[0.75, 1.3], [1.0, 0.8], [1.8, 1.0]])[:, :d]
    basis = GaussianBasis(tensor([[-0.5, 0.2], [0.3, -0.4], [0.8, 0.5]])[:, :d], sigma, scale=scale)
    side = torch.linspace(-8, 8, 35, dtype=torch.float64)
    grid = torch.cartesian_prod(*(side * length for length in lengthscale)).reshape(-1, d)
    K = rbf(grid, grid, lengthscale, 2.0) + 1e-11 * torch.eye(len(grid))
    limit = basis(grid).T @ torch.linalg.solve(K, basis(grid))
    torch.testing.assert_close(gram(GaussianKernel(lengthscale, 2.0), basis), limit, rtol=1e-5, atol=0)


def test_gram_is_the_papers_formula():
    centers, sigma, own = randn(5, 3), 0.4 + rand(5, 3), tensor([0.5, 0.7, 0.3])
    expected = normal_density(centers, centers, sigma[:, None] + sigma - own) / 2.5
    torch.testing.assert_close(gram(GaussianKernel.from_sigma(own, 2.5), GaussianBasis(centers, sigma)), expected)


def test_kernel_in_both_parameterizations():
    x, other, sigma = randn(4, 2), randn(3, 2), tensor([0.5, 2.0])
    kernel = GaussianKernel.from_sigma(sigma, 3.0)
    torch.testing.assert_close(kernel(x, other), 3.0 * normal_density(x, other, sigma))
    torch.testing.assert_close(kernel.sigma, sigma)
    torch.testing.assert_close(GaussianKernel(0.7, 2.0)(x), rbf(x, x, 0.7, 2.0))


def test_basis_values_are_normal_densities():
    centers, sigma, x = randn(2, 5, 3), 0.2 + rand(2, 5, 3), randn(7, 3)
    values = GaussianBasis(centers, sigma)(x)
    assert values.shape == (2, 7, 5)
    torch.testing.assert_close(values[1], normal_density(x, centers[1], sigma[1]))
    peaks = GaussianBasis(centers[0], sigma[0], scale="height")(centers[0]).diagonal()
    torch.testing.assert_close(peaks, torch.ones_like(peaks))


@pytest.mark.parametrize(
    ("offset", "dtype", "tolerance"), [(1.7e12, torch.float64, 1e-12), (500, torch.float32, 1e-6)]
)
def test_the_expansion_survives_uncentered_inputs(offset, dtype, tolerance):
    x, centers = (offset + 3 * rand(50, 2)).to(dtype), (offset + 3 * rand(4, 2)).to(dtype)
    values = GaussianBasis(centers, 0.25)(x)
    assert values.dtype == dtype
    expected = normal_density(x.double(), centers.double(), tensor(0.25))
    torch.testing.assert_close(values.double(), expected, rtol=tolerance, atol=1e-30)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.floats(-1e6, 1e6), st.floats(1e-4, 1e4), st.sampled_from([torch.float32, torch.float64]))
def test_every_unconstrained_width_is_permitted(log_width, lengthscale, dtype):
    kernel = GaussianKernel([lengthscale])
    basis = GaussianBasis.from_unconstrained(kernel, torch.zeros(1, 1, dtype=dtype), log_width, scale="height")
    assert 0 < gram(kernel, basis).item() < math.inf


def test_unconstrained_widths_follow_the_documented_map():
    kernel, log_width = GaussianKernel([0.5, 2.0]), tensor([[0.0, 1.0], [-2.0, 0.0]])
    basis = GaussianBasis.from_unconstrained(kernel, randn(2, 2), log_width)
    torch.testing.assert_close(basis.sigma, tensor([0.25, 4.0]) * (1 + log_width.exp()) / 2)


def test_gram_takes_batches_lists_and_arrays():
    lengthscales, centers = 0.5 + rand(3, 1, 2), randn(4, 5, 2)
    batch = gram(GaussianKernel(lengthscales.numpy(), [[2]]), GaussianBasis(centers.tolist(), np.full(2, 1.5)))
    assert batch.shape == (3, 4, 5, 5)
    torch.testing.assert_close(
        batch[2, 1], paper_gram(centers[1], torch.full((5, 2), 1.5), lengthscales[2, 0], 2.0)
    )


def test_gradients_of_gram_and_values():
    def both(lengthscale, variance, centers, sigma, x):
        basis = GaussianBasis(centers, sigma)
        return gram(GaussianKernel(lengthscale, variance), basis), basis(x)

    inputs = [
        t.requires_grad_() for t in (0.5 + rand(2) / 2, 1 + rand(), randn(3, 2), 0.6 + rand(3, 2), randn(4, 2))
    ]
    assert torch.autograd.gradcheck(both, inputs)
    assert torch.autograd.gradgradcheck(both, inputs)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: GaussianBasis([0.0, 1.0], 1.0), r"shape \(\.\.\., m, d\)"),
        (lambda: GaussianBasis([[0.0], [1.0]], [1.0, 2.0]), "does not fit"),
        (lambda: GaussianBasis([[0.0]], 1.0, scale="peak"), "'area', 'height'"),
        (lambda: GaussianBasis([[0.0]], 1.0)(randn(3, 2)), r"\(\.\.\., n, 1\)"),
        (lambda: gram(GaussianKernel([1.0, 1.0]), GaussianBasis([[0.0]], 1.0)), "2 input dimension"),
        (lambda: gram(GaussianKernel.from_sigma(1.0, 1.0), GaussianBasis([[0.0, 0.0]], 1.0)), "1 input dimension"),
        (lambda: gram(GaussianKernel(-1.0), GaussianBasis([[0.0]], 1.0)), "lengthscale must be positive"),
        (lambda: gram(GaussianKernel(1.0), GaussianBasis([[math.nan]], 1.0)), "NaN"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_swapped_arguments_are_named():
    with pytest.raises(TypeError, match="kernel and then a basis"):
        gram(GaussianBasis([[0.0]], 1.0), GaussianKernel(1.0))
