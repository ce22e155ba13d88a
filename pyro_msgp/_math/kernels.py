"""Covariance functions."""

import copy
import math
from abc import ABC, abstractmethod
from typing import Any, Self

import torch
from torch import Tensor

from .tensors import as_float


class Kernel(ABC):
    """A stationary kernel with a ``lengthscale`` (..., d) and a ``variance`` (...).

    Values are not checked on construction, which happens at every step of a sampler; see ``_check_values``.
    """

    def __init__(self, lengthscale: Any, variance: Any = 1.0) -> None:
        self.lengthscale = torch.atleast_1d(as_float(lengthscale, "lengthscale"))
        self.variance = as_float(variance, "variance").to(self.lengthscale)
        self._shares_lengthscale = self.lengthscale.shape[-1] == 1

    def __call__(self, x: Any, other: Any = None) -> Tensor:
        """The covariances (..., n, n′) between the rows of ``x`` (..., n, d) and of ``other`` (or ``x``)."""
        x = as_float(x, "x")
        other = x if other is None else as_float(other, "other").to(x)
        if x.ndim < 2 or other.ndim < 2 or x.shape[-1] != other.shape[-1]:
            raise ValueError(f"Inputs must be (..., rows, d); got {tuple(x.shape)} and {tuple(other.shape)}.")
        self._check_features(x.shape[-1])
        origin, unit = x.detach().mean(-2, keepdim=True), self.lengthscale.to(x)[..., None, :]
        correlation = self._correlation((x - origin) / unit, (other - origin) / unit)
        return self.variance.to(x)[..., None, None] * correlation

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value.tolist()}" for name, value in self._parameters().items())
        return f"{type(self).__name__}({values})"

    @abstractmethod
    def _correlation(self, x: Tensor, other: Tensor) -> Tensor:
        """The kernel of unit variance, between rows measured in lengthscales."""

    def _diagonal(self, x: Tensor) -> Tensor:
        """k(x, x) for each row, broadcastable to (..., n)."""
        return self.variance[..., None]

    @property
    def _batch_shape(self) -> torch.Size:
        return torch.broadcast_shapes(self.lengthscale.shape[:-1], self.variance.shape)

    def _parameters(self) -> dict[str, Tensor]:
        """The positive parameters. Each becomes a sample site."""
        return {"lengthscale": self.lengthscale, "variance": self.variance}

    def _replace(self, **values: Tensor) -> Self:
        kernel = copy.copy(self)
        vars(kernel).update(values)
        return kernel

    def _check_features(self, n_features: int) -> None:
        if self.lengthscale.shape[-1] != n_features and not self._shares_lengthscale:
            raise ValueError(
                f"The kernel is for {self.lengthscale.shape[-1]} input dimension(s), not {n_features}."
            )

    def _check_values(self) -> None:
        for name, value in self._parameters().items():
            if not ((value > 0) & value.isfinite()).all():
                raise ValueError(f"The kernel's {name} must be positive and finite; got {value.tolist()}.")


class GaussianKernel(Kernel):
    """k(x, x′) = variance · exp(−½ Σ (x − x′)² / lengthscale²).

    Args:
        lengthscale: (..., d), in the units of x. A single number is shared by all dimensions.
        variance: (...), in the squared units of the function.
    """

    @classmethod
    def from_sigma(cls, sigma: Any, c: Any) -> Self:
        """The paper's form, k = c · g(x, x′, sigma), where ``sigma`` (..., d) holds variances."""
        sigma = torch.atleast_1d(as_float(sigma, "sigma"))
        log_variance = as_float(c, "c").to(sigma).log() + log_peak(sigma)
        kernel = cls(sigma.sqrt(), log_variance.exp())
        # What c means depends on d, so this kernel serves no other dimension.
        kernel._shares_lengthscale = False
        return kernel

    @property
    def sigma(self) -> Tensor:
        """The kernel's own width, lengthscale²."""
        return self.lengthscale.square()

    def _correlation(self, x: Tensor, other: Tensor) -> Tensor:
        squares = x.square().sum(-1)[..., :, None] + other.square().sum(-1)[..., None, :]
        return (x @ other.mT - 0.5 * squares).clamp(max=0).exp()


def log_peak(sigma: Tensor) -> Tensor:
    """log g(v, v, sigma): the height of a normal density with variances ``sigma`` (..., d)."""
    return -0.5 * (2 * math.pi * sigma).log().sum(-1)


KERNELS: dict[str, type[Kernel]] = {"gaussian": GaussianKernel}
