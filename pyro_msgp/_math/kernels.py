"""Covariance functions."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Distribution

from .tensors import as_float


class Kernel:
    """A stationary kernel with a ``lengthscale`` (..., d), a ``variance`` (...), and any further ``parameters``.

    To add one, subclass it, write ``correlation``, and call ``register_pair``; see docs/extending.md. Each further
    parameter is a number, becomes an attribute, and in a model becomes a site. Its default prior is its entry in
    ``priors``, or else log-normal around the value given, with a log sd of 1.

    Values are not checked on construction, which happens at every step of a sampler, but where they are used.
    """

    priors: Mapping[str, Distribution] = {}
    _vectors: tuple[str, ...] = ("lengthscale",)
    """The parameters that have a value for each dimension."""
    _decays = True
    """Whether the kernel is enough like a Gaussian one to take its starting values from that."""
    _refusal: str | None = None
    """Why the bases that it has no pair with are impossible, and not merely missing."""

    def __init__(self, lengthscale: Any, variance: Any = 1.0, **parameters: Any) -> None:
        self.lengthscale = torch.atleast_1d(as_float(lengthscale, "lengthscale"))
        self.variance = as_float(variance, "variance").to(self.lengthscale)
        self._shares_lengthscale = self.lengthscale.shape[-1] == 1
        self._further = tuple(parameters)
        for name, value in parameters.items():
            value = as_float(value, name).to(self.lengthscale)
            setattr(self, name, torch.atleast_1d(value) if name in self._vectors else value)

    def __call__(self, x: Any, other: Any = None) -> Tensor:
        """The covariances (..., n, n′) between the rows of ``x`` (..., n, d) and of ``other`` (or ``x``)."""
        x = as_float(x, "x")
        other = x if other is None else as_float(other, "other").to(x)
        if x.ndim < 2 or other.ndim < 2 or x.shape[-1] != other.shape[-1]:
            raise ValueError(f"Inputs must be (..., rows, d); got {tuple(x.shape)} and {tuple(other.shape)}.")
        self._check_features(x.shape[-1])
        return self._covariance(x, other)

    def __repr__(self) -> str:
        values = {name: value.tolist() for name, value in self._parameters().items()} | self._settings()
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in values.items())})"

    def correlation(self, x: Tensor, other: Tensor) -> Tensor:
        """The kernel of unit variance, (n, n′), between rows (n, d) and (n′, d) measured in lengthscales."""
        raise NotImplementedError(f"{type(self).__name__} must define correlation(x, other).")

    def _covariance(self, x: Tensor, other: Tensor) -> Tensor:
        origin, unit = x.detach().mean(-2, keepdim=True), self.lengthscale.to(x)[..., None, :]
        return self.variance.to(x)[..., None, None] * self._correlations(
            (x - origin) / unit, (other - origin) / unit
        )

    def _correlations(self, x: Tensor, other: Tensor) -> Tensor:
        """``correlation`` with batch dimensions."""
        return self._one_by_one(type(self).correlation, x, other)

    def _one_by_one(self, function: Callable[..., Tensor], *matrices: Tensor) -> Tensor:
        """``function(kernel, *matrices)`` for each member of the batch, so that users' code need not broadcast."""
        shape = torch.broadcast_shapes(self._batch_shape, *(matrix.shape[:-2] for matrix in matrices))
        if not shape:
            return function(self, *matrices)

        def members(value: Tensor, event_dim: int) -> Tensor:
            event = value.shape[value.ndim - event_dim :]
            return value.expand(shape + event).reshape(-1, *event)

        values = {name: members(value, int(name in self._vectors)) for name, value in self._parameters().items()}
        results = [
            function(self._replace(**{name: value[k] for name, value in values.items()}), *each)
            for k, each in enumerate(zip(*(members(matrix, 2) for matrix in matrices), strict=True))
        ]
        return torch.stack(results).unflatten(0, shape)

    def _diagonal(self, x: Tensor) -> Tensor:
        """k(x, x) for each row, broadcastable to (..., n)."""
        return self.variance[..., None]

    @property
    def _is_stationary(self) -> bool:
        return type(self)._diagonal is Kernel._diagonal

    @property
    def _batch_shape(self) -> torch.Size:
        values = self._parameters().items()
        return torch.broadcast_shapes(*(v.shape[:-1] if k in self._vectors else v.shape for k, v in values))

    def _parameters(self) -> dict[str, Tensor]:
        """Each becomes a sample site."""
        return {name: getattr(self, name) for name in ("lengthscale", "variance", *self._further)}

    def _settings(self) -> dict[str, Any]:
        """The attributes that are not fitted, such as a Matérn kernel's ν."""
        fitted = {"priors", *self._parameters()}
        return {name: value for name, value in vars(self).items() if name[0] != "_" and name not in fitted}

    def _log_prior_std(self, name: str) -> float:
        return 1.5 if name == "lengthscale" else 1.0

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
            if name not in self.priors and not ((value > 0) & value.isfinite()).all():
                raise ValueError(f"The kernel's {name} must be positive and finite; got {value.tolist()}.")


class GaussianKernel(Kernel):
    """k(x, x′) = variance · exp(−½ Σ (x − x′)² / lengthscale²).

    Args:
        lengthscale: (..., d), in the units of x. A single number is shared by all dimensions.
        variance: (...), in the squared units of the function.
    """

    def __init__(self, lengthscale: Any, variance: Any = 1.0) -> None:
        super().__init__(lengthscale, variance)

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

    def correlation(self, x: Tensor, other: Tensor) -> Tensor:
        squares = x.square().sum(-1)[..., :, None] + other.square().sum(-1)[..., None, :]
        return (x @ other.mT - 0.5 * squares).clamp(LOG_FLOOR, 0).exp()

    _correlations = correlation


LOG_FLOOR = -200.0
"""Logarithms of Gaussians are raised to this. Products of smaller values would be denormal, which is slow."""


def log_peak(sigma: Tensor) -> Tensor:
    """log g(v, v, sigma): the height of a normal density with variances ``sigma`` (..., d)."""
    return -0.5 * (2 * math.pi * sigma).log().sum(-1)
