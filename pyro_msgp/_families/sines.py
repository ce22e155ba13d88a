"""A stationary kernel as a series of fixed sines on a box: the explicit form of a background.

With ωⱼ = jπ/2L on a box of half-widths L, the GP is nearly Σ cⱼ ∏ sin(ωⱼ(x − middle + L)), with independent
weights of variance S(ωⱼ)/∏L (Solin and Särkkä, 2020). Only their prior depends on the kernel. Outside the box the
series would repeat, so there it is zero, and the kernel's variance counts as left out by the basis.
"""

import math
from typing import cast

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from .._core.cells import count_distinct
from .._core.parameter import Parameter, Values
from .._core.units import spread
from .._rkhs.basis import CENTERS, SIGMA, Basis, Layer
from .._rkhs.gram import GramRule, InnerProducts, add_rule, of_independent_weights
from .._rkhs.kernel import Kernel
from .._runtime.checks import whole_number
from .gaussian import GaussianBasis, GaussianKernel
from .matern import MaternKernel
from .radial import MAX_NU, RadialMaternKernel, radial_correlation
from .spectral import SpectralKernel, SpectralRule, density_of

BACKGROUND = "background"
"""The label of its term."""
MAX_INPUTS_OF_SINES = 3
_MARGINS = 1.4, 1.25, 1.25
"""The box over the range of the rows, for 1 to 3 inputs. At its walls the series is pinned to zero."""
_FEWEST, _MOST = 16, (256, 400, 400)
"""With 128 sines on 300 months of sea temperatures, bases took up the finer detail and passed for features."""
_MOST_VALUES = 3 * 10**7
"""Of all sines at all rows, which a chain holds."""
_LEAST_LOG_SHARE = -100.0
"""Of the variance, for one sine. Far less would overflow."""
NU = Parameter("nu", (), lambda scales: dist.LogNormal(scales.given.log(), 0.7), positive=True)


class FreeMaternKernel(Kernel):
    """The radial Matérn kernel whose smoothness is a parameter too. It is what ``background="auto"`` means."""

    parameters = (*Kernel.parameters, NU)
    known_stationary = True
    nu: Tensor

    def correlation(self, x: Tensor, other: Tensor) -> Tensor:
        return radial_correlation((x[:, None] - other).square().sum(-1), min(float(self.nu), MAX_NU))


def default_background(X: Tensor) -> Kernel:
    return FreeMaternKernel(spread(X), nu=1.5)


def with_sines(kernel: Kernel, X: Tensor, count: int | None) -> Kernel:
    """The kernel as the series of its ``count`` slowest sines. By default that follows from the rows ``X``."""
    (n, d), limit = X.shape, _MOST[-1] * 10
    if d > MAX_INPUTS_OF_SINES:
        raise ValueError(f"A background of sines takes 1 to {MAX_INPUTS_OF_SINES} inputs, and X has {d}.")
    log_spectrum(kernel, X.new_ones(1, d))
    if count is None:
        # Within the range of the rows, they are about half as many as those.
        count = math.ceil(0.5 * _MARGINS[d - 1] ** d * count_distinct(X, 2 * _MOST[d - 1]))
        count = max(_FEWEST, min(count, _MOST[d - 1], _MOST_VALUES // n))
    elif whole_number("n_basis", count) > limit:
        raise ValueError(f"A background may have at most {limit:,} sines, not {count:,}.")
    # Inputs may have any units, so they get the same orders.
    along = np.arange(1, 2 + math.ceil(math.sqrt(d) * count ** (1 / d)))
    orders = np.stack(np.meshgrid(*[along] * d, indexing="ij"), -1).reshape(-1, d)
    slowest = orders[np.argsort((orders**2).sum(1), kind="stable")[:count]]
    return kernel.with_values(_is_series=True, sine_orders=slowest)


def box_around(X: Tensor) -> Values:
    """What to hold as the series' one center and its ``sigma``: the box's middle and squared half-widths."""
    low, high = X.amin(0, keepdim=True), X.amax(0, keepdim=True)
    half = torch.where(high > low, (high - low) / 2, spread(X))
    return {CENTERS.name: (low + high) / 2, SIGMA.name: (_MARGINS[X.shape[1] - 1] * half).square()}


def log_spectrum(kernel: Kernel, omega: Tensor) -> Tensor:
    """log S (..., j) at frequencies (..., j, d), for a variance and lengthscales of 1. S integrates to (2π)ᵈ."""
    kind, d = type(kernel), omega.shape[-1]
    if kind is GaussianKernel:
        return 0.5 * d * math.log(2 * math.pi) - 0.5 * omega.square().sum(-1)
    if isinstance(kernel, FreeMaternKernel):
        return _log_matern(omega.square().sum(-1), kernel.nu[..., None], d)
    if kind in (RadialMaternKernel, MaternKernel):
        nu = omega.new_tensor(cast(MaternKernel, kernel).nu)
        if kind is MaternKernel:
            return _log_matern(omega.square(), nu, 1).sum(-1)
        return _log_matern(omega.square().sum(-1), nu, d)
    if isinstance(kernel, SpectralKernel):
        densities = density_of(kernel, omega.expand(*kernel.values_batch_shape(), *omega.shape[-2:]))
        return densities.clamp(min=1e-300).log().sum(-1) - d * SpectralRule(Basis).mass(kernel).log()[..., None]
    raise ValueError(
        f"A background of sines needs a spectral density, which a {kind.__name__} does not give. Use 'auto', "
        "a GaussianKernel, a Matérn kernel or a SpectralKernel; or add this one to the kernel, as a summand."
    )


def _log_matern(squares: Tensor, nu: Tensor, d: int) -> Tensor:
    constant = 0.5 * d * (2 * math.pi / nu).log() + (nu + d / 2).lgamma() - nu.lgamma()
    return constant - (nu + d / 2) * (squares / (2 * nu)).log1p()


class SineBasis(Basis):
    """Its one center (..., 1, d) is the box's middle, and ``sigma`` has its squared half-widths.

    The box is held, so its values are the same throughout a batch, and have none.
    """

    def __init__(self, kernel: Kernel, centers: Tensor, sigma: Tensor) -> None:
        super().__init__(centers, sigma)
        self.kernel = kernel

    @property
    def half_widths(self) -> Tensor:
        return self.sigma.flatten(0, -2)[0].sqrt()

    @property
    def frequencies(self) -> Tensor:
        """(j, d)"""
        return self.centers.new_tensor(self.kernel.sine_orders) * (math.pi / 2) / self.half_widths

    def _values(self, x: Tensor) -> Tensor:
        offsets, total = x - self.centers.flatten(0, -2)[0], x.new_ones(())
        for j, frequencies in enumerate(self.frequencies.mT):
            total = total * ((offsets[..., j, None] + self.half_widths[j]) * frequencies).sin()
        return total * (offsets.abs() <= self.half_widths).all(-1, keepdim=True)

    def _layers(self) -> list[Layer]:
        frequencies, axes = self.frequencies, torch.diag(self.centers.new_ones(self.n_inputs))
        phases = frequencies * self.half_widths
        return [
            Layer("arch", self.centers, (frequencies * axis)[None], phases[:, j]) for j, axis in enumerate(axes)
        ]

    def log_shares(self) -> Tensor:
        """The log of each weight's prior variance over the kernel's, (..., j)."""
        lengthscale = self.kernel.lengthscale[..., None, :]
        volume = (lengthscale / self.half_widths).log().sum(-1)
        return (log_spectrum(self.kernel, self.frequencies * lengthscale) + volume).clamp(min=_LEAST_LOG_SHARE)

    def share_left_out(self) -> Tensor:
        """Of the kernel's variance (...), in what is finer than its sines, or much wider than its box."""
        return 1 - self.log_shares().exp().sum(-1) / 2**self.n_inputs


class SineRule(GramRule[Kernel, SineBasis]):
    basis_type = SineBasis

    def prepared(self, kernel: Kernel) -> Kernel:
        return SpectralRule(GaussianBasis).prepared(kernel) if isinstance(kernel, SpectralKernel) else kernel

    def inner_products(self, kernel: Kernel, basis: SineBasis) -> InnerProducts:
        return of_independent_weights(basis.log_shares(), kernel.variance)

    def basis(self, kernel: Kernel, centers: Tensor, widths: Tensor, **further: Tensor) -> SineBasis:
        return SineBasis(kernel, centers, widths)


add_rule(Kernel, SineRule())
