"""The periodic kernel, with Gaussians that are wrapped around its period."""

import math
import operator
from functools import reduce

import pyro.distributions as dist
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._core.inputs import as_float
from .._core.parameter import Parameter
from .._rkhs.basis import LOG_FLOOR, Basis
from .._rkhs.gram import GramRule, InnerProducts, add_rule, product_over_dimensions
from .._rkhs.kernel import Kernel

_HARMONICS = 256
_TERMS = 200
_SHORTEST = 1 / 100
"""Of lengthscale / period. Those two numbers of terms suffice down to here."""

# The evidence has a narrow peak in the period, and many false ones.
PERIOD = Parameter(
    "period", ("feature",), lambda scales: dist.LogNormal(scales.given.log(), 0.02), x_power=1, positive=True
)


class PeriodicKernel(Kernel):
    """k(x, x′) = variance · exp(−2 Σ sin²(π(x − x′)/period) · (period / 2π lengthscale)²).

    The lengthscale is in the units of x, so that a short one means what it does in ``GaussianKernel``. Pyro's
    ``Periodic`` has 2π lengthscale / period in its place. Alone, use it with ``basis="wrapped"``. In a
    sum or a product its basis is its Fourier series.

    Args:
        lengthscale, period: (..., d), or one number for all dimensions. The lengthscale must be at least a
            hundredth of the period. A model's default prior keeps the period within a few percent of this one.
        variance: (...).

    Example:
        >>> PeriodicKernel(0.5, period=2.0)([[0.0]], [[1.0], [2.0]]).numpy().round(2)
        array([[0.44, 1.  ]])
    """

    parameters = (*Kernel.parameters, PERIOD)
    _decays, _is_series, known_stationary = False, True, True
    _refusal = (
        "A plain bump lies outside the RKHS of a periodic kernel, which holds only periodic functions. "
        "Use basis='wrapped', or a WrappedBasis."
    )
    period: Tensor

    def __init__(self, lengthscale: ArrayLike, variance: ArrayLike = 1.0, period: ArrayLike = 1.0) -> None:
        super().__init__(lengthscale, variance, period=period)

    def _covariance(self, x: Tensor, other: Tensor) -> Tensor:
        period, sharpness = self.period.to(x)[..., None, None, :], self._sharpness().to(x)[..., None, None, :]
        angles = (math.pi * (x[..., :, None, j] - other[..., None, :, j]) for j in range(x.shape[-1]))
        period, sharpness = (each.expand(*each.shape[:-1], x.shape[-1]) for each in (period, sharpness))
        exponent = sum(
            sharpness[..., j] * (angle / period[..., j]).sin().square() for j, angle in enumerate(angles)
        )
        return self.variance.to(x)[..., None, None] * (-2 * torch.as_tensor(exponent, device=x.device)).exp()

    def _sharpness(self) -> Tensor:
        return (self.period / (2 * math.pi * self.lengthscale)).square()


class WrappedBasis(Basis):
    """Gaussians of height 1, each summed over all its shifts by whole periods.

    Args:
        centers, sigma: As for ``GaussianBasis``.
        period: (..., d), or one number. It must be the kernel's.

    Example:
        >>> WrappedBasis([[0.0]], sigma=0.1, period=2.0)([[0.0], [1.0], [6.0]]).T.numpy().round(2)
        array([[1.  , 0.01, 1.  ]])
    """

    def __init__(self, centers: ArrayLike, sigma: ArrayLike, period: ArrayLike) -> None:
        super().__init__(centers, sigma)
        periods = torch.atleast_1d(as_float(period, "period")).to(self.centers)
        self.period = periods.expand(*periods.shape[:-1], self.centers.shape[-1])

    def _values(self, x: Tensor) -> Tensor:
        return reduce(operator.mul, (self._along(x, j) for j in range(x.shape[-1])))

    def _along(self, x: Tensor, j: int) -> Tensor:
        period = self.period[..., None, None, j]
        turns, size = (
            (x[..., :, None, j] - self.centers[..., None, :, j]) / period,
            self.sigma[..., None, :, j] / period**2,
        )
        turns = turns - turns.round()
        # Few images reach a narrow one, and few harmonics make a wide one.
        images = sum((-0.5 * (turns + k).square() / size).clamp(min=LOG_FLOOR).exp() for k in range(-2, 3))
        waves = sum((-2 * (math.pi * k) ** 2 * size).exp() * (2 * math.pi * k * turns).cos() for k in range(1, 5))
        return torch.where(size < 1 / 16, images, (2 * math.pi * size).sqrt() * (1 + 2 * waves))


class PeriodicRule(GramRule[PeriodicKernel, WrappedBasis]):
    """⟨uᵢ, uⱼ⟩ = Σₙ ûᵢₙ conj(ûⱼₙ) / k̂ₙ, where k̂ₙ = e⁻ᶻ Iₙ(z) and z = (period / 2π lengthscale)².

    Every width has a finite norm, but below lengthscale²/2 it soon becomes astronomically large.
    """

    basis_type = WrappedBasis
    min_ratio = 0.5
    is_numerical = follows_kernel = True
    batch = 4

    def basis(self, kernel: PeriodicKernel, centers: Tensor, widths: Tensor, **further: Tensor) -> WrappedBasis:
        return WrappedBasis(centers, widths, kernel.period)

    def inner_products(self, kernel: PeriodicKernel, basis: WrappedBasis) -> InnerProducts:
        period = basis.period.double()[..., None, :]
        turns = ((basis.centers - basis.centers.detach()[..., :1, :]) / period).mT[..., None]
        size = (basis.sigma.clamp(min=1e-30) / period.square()).mT[..., None]
        n = torch.arange(_HARMONICS, dtype=turns.dtype, device=turns.device)
        log_power = (2 * math.pi * size).log() - (2 * math.pi * n) ** 2 * size
        log_terms = (
            log_power + (1 + (n > 0)).log().to(n) - log_bessel(kernel._sharpness().double(), n)[..., None, :]
        )
        amplitude, phase = (0.5 * log_terms).clamp(LOG_FLOOR, -LOG_FLOOR).exp(), 2 * math.pi * n * turns
        features = torch.cat([amplitude * phase.cos(), amplitude * phase.sin()], -1)
        converged = (log_terms[..., -1] < log_terms.amax(-1) - 20).all(-1).all(-1)
        permitted = (
            converged
            & (kernel.lengthscale >= _SHORTEST * kernel.period).all(-1)
            & (basis.sigma > 0).all(-1).all(-1)
        )
        return product_over_dimensions((features @ features.mT).to(basis.centers), kernel, permitted)

    def check(self, kernel: PeriodicKernel, basis: WrappedBasis) -> None:
        super().check(kernel, basis)
        if not torch.allclose(*torch.broadcast_tensors(kernel.period.to(basis.period), basis.period)):
            raise ValueError("A basis function with another period than the kernel's lies outside its RKHS.")
        if not self.inner_products(kernel, basis).permitted.all():
            raise ValueError(
                "The Fourier sum has not converged: the lengthscale must be at least a hundredth of the period, "
                "and the widths clear of lengthscale²/2."
            )


def log_bessel(z: Tensor, n: Tensor) -> Tensor:
    """log(e⁻ᶻ Iₙ(z)), (..., len(n)). A Fourier transform would lose the tiny ones, which matter most here."""
    k = torch.arange(_TERMS, dtype=z.dtype, device=z.device)[:, None]
    return ((2 * k + n) * (z / 2).log()[..., None, None] - (k + 1).lgamma() - (k + n + 1).lgamma()).logsumexp(
        -2
    ) - z[..., None]


add_rule(PeriodicKernel, PeriodicRule())
