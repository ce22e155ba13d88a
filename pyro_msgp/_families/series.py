"""Kernels that are a short series, k(x, x′) = Σ aₖ uₖ(x) uₖ(x′): the linear one, and nearly the periodic one.

Their terms uₖ are the basis, with the Gram matrix diag(1/aₖ). Nothing about it is left to fit.
"""

import math
from functools import reduce
from typing import Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._core.parameter import Parameter
from .._rkhs.basis import Basis, Layer
from .._rkhs.gram import GramRule, InnerProducts, add_rule, of_independent_weights
from .._rkhs.kernel import Kernel
from .periodic import PeriodicKernel, log_bessel

ORIGIN = Parameter("origin", ("feature",), x_power=1, location=True)
MOST_HARMONICS = 100


class LinearKernel(Kernel):
    """k(x, x′) = variance · Σ (x − origin)(x′ − origin) / lengthscale²: a line, or a plane.

    In a model only the variance is fitted. What is left out is then taken from the data. Outside a model, those
    values are 1, 1 and 0.

    Args:
        lengthscale: (..., d), or one number. By default each column's standard deviation.
        variance: (...). By default that of y.
        origin: (..., d), or one number: where its functions are 0. By default each column's mean.

    Example:
        >>> LinearKernel(2.0, origin=1.0)([[3.0]], [[1.0], [5.0]]).tolist()
        [[0.0, 2.0]]
    """

    parameters = (*Kernel.parameters, ORIGIN)
    _decays, _is_series = False, True
    origin: Tensor

    def __init__(
        self,
        lengthscale: ArrayLike | None = None,
        variance: ArrayLike | None = None,
        origin: ArrayLike | None = None,
    ) -> None:
        given = {"lengthscale": lengthscale, "variance": variance, "origin": origin}
        super().__init__(
            **{name: float(name != "origin") if value is None else value for name, value in given.items()}
        )
        self.left_to_the_data = [name for name, value in given.items() if value is None]

    def set_params(self, **values: ArrayLike) -> Self:
        self.left_to_the_data = [name for name in self.left_to_the_data if name not in values]
        return super().set_params(**values)

    def with_values(self, **values: object) -> Self:
        return super().with_values(
            **values, left_to_the_data=[name for name in self.left_to_the_data if name not in values]
        )

    def _covariance(self, x: Tensor, other: Tensor) -> Tensor:
        return self.variance.to(x)[..., None, None] * (self._standard(x) @ self._standard(other).mT)

    def variance_at(self, x: Tensor) -> Tensor:
        return self.variance[..., None] * self._standard(x).square().sum(-1)

    def _standard(self, x: Tensor) -> Tensor:
        return (x - self.origin.to(x)[..., None, :]) / self.lengthscale.to(x)[..., None, :]


class SeriesBasis(Basis):
    """A kernel's terms. Its one center, (..., 1, d), is where the phases of waves are counted from."""

    def __init__(self, kernel: Kernel, centers: Tensor, sigma: Tensor) -> None:
        super().__init__(centers, sigma)
        self.kernel = kernel

    def _values(self, x: Tensor) -> Tensor:
        total = x.new_ones(())
        for kind, centers, slopes, shape in self._layers():
            z = (x - centers[..., :1, :]) @ slopes.mT + shape[..., None, :]
            total = total * (z.sin() if kind == "wave" else z)
        return total

    def _layers(self) -> list[Layer]:
        kernel, axes = self.kernel, torch.diag(self.centers.new_ones(self.n_inputs))
        if isinstance(kernel, LinearKernel):
            return [
                Layer("line", kernel.origin[..., None, :], axes / kernel.lengthscale[..., None, :], 0 * axes[0])
            ]
        assert isinstance(kernel, PeriodicKernel)
        slopes = 2 * math.pi * axes / kernel.period[..., None, :]
        return [
            Layer(
                "wave", self.centers, ((k + 1) // 2)[:, None] * slopes[..., j, None, :], (1 - k % 2) * math.pi / 2
            )
            for j, k in enumerate(self._places().to(axes))
        ]

    def _log_shares(self) -> Tensor:
        """log(aₖ / variance), (..., terms)."""
        if not isinstance(self.kernel, PeriodicKernel):
            return torch.zeros_like(self.centers[..., 0, :])
        n = (torch.arange(2 * self.kernel.series_harmonics + 1, device=self.centers.device) + 1) // 2
        shares = log_shares(self.kernel, n.to(self.centers))
        by_input = shares.expand(*shares.shape[:-2], self.n_inputs, -1).unbind(-2)
        return reduce(lambda total, each: (total[..., None] + each[..., None, :]).flatten(-2), by_input)

    def _places(self) -> Tensor:
        """(d, terms): along each input, 0 for the constant, then the sine and the cosine of each harmonic."""
        along = torch.arange(2 * self.kernel.series_harmonics + 1, device=self.centers.device)
        return torch.stack(torch.meshgrid([along] * self.n_inputs, indexing="ij")).flatten(1)


def log_shares(kernel: PeriodicKernel, n: Tensor) -> Tensor:
    """The share of the variance in each of the harmonics ``n``, (..., d, len(n)). Far less would overflow."""
    return (log_bessel(kernel._sharpness().double(), n) + math.log(2) * n.sign()).clamp(min=-100)


def count_harmonics(kernel: PeriodicKernel, left: float) -> int:
    """The fewest that leave this share of the variance; at least 4 for one input, and else 2."""
    n = torch.arange(MOST_HARMONICS, device="cpu").to(kernel.lengthscale)
    needed = int((1 - log_shares(kernel, n).exp().cumsum(-1) > left).sum(-1).max())
    return max(needed, 4 if kernel._sharpness().shape[-1] == 1 else 2)


def count_terms(kernel: Kernel, n_features: int) -> int:
    if kernel.sine_orders is not None:
        return len(kernel.sine_orders)
    return (2 * kernel.series_harmonics + 1) ** n_features if isinstance(kernel, PeriodicKernel) else n_features


class SeriesRule(GramRule[Kernel, SeriesBasis]):
    basis_type = SeriesBasis
    has_widths, follows_kernel = False, True

    def inner_products(self, kernel: Kernel, basis: SeriesBasis) -> InnerProducts:
        return of_independent_weights(basis._log_shares(), kernel.variance)

    def basis(self, kernel: Kernel, centers: Tensor, widths: Tensor, **further: Tensor) -> SeriesBasis:
        return SeriesBasis(kernel, centers, widths)


add_rule(LinearKernel, SeriesRule())
add_rule(PeriodicKernel, SeriesRule())
