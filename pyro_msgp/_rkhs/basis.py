"""What every kind of basis provides."""

import contextlib
import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import ClassVar, NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._core.distributions import CellPrior
from .._core.inputs import as_float
from .._core.parameter import Parameter, Parameterized, one_by_one

LOG_FLOOR = -200.0
"""Logarithms of Gaussians are raised to this. Products of smaller values would be denormal, which is slow."""

CENTERS = Parameter(
    "centers",
    ("basis", "feature"),
    lambda scales: CellPrior(scales.given, 0.5 * scales.cell, 2 * scales.spread),
    x_power=1,
    location=True,
)
SIGMA = Parameter("sigma", ("basis", "feature"), x_power=2, positive=True)
COVARIANCE = Parameter("covariance", ("basis", "feature", "other_feature"), x_power=2)
"""In place of ``SIGMA``, which is then its diagonal, for functions that are not aligned with the axes."""


class Expansion(NamedTuple):
    """The logarithm of the basis values as one matrix product, ``coefficients @ terms(x)``."""

    coefficients: Tensor
    """(..., m, k)"""
    terms: Callable[[Tensor], Tensor]
    """Takes rows (n, d) to (..., k, n). It has no parameters to differentiate."""

    def values(self, terms: Tensor, out: Tensor | None = None) -> Tensor:
        """The basis values (..., m, n), in ``out`` if that is given."""
        if torch.is_grad_enabled() and (self.coefficients.requires_grad or terms.requires_grad):
            exponents = self.coefficients @ terms
            # Autograd need not see the floor, where the gradient is as good as zero.
            exponents.detach().clamp_min_(LOG_FLOOR)
            return exponents.exp()
        # Powers of 2 are the quicker ones.
        exponents = torch.matmul(self.coefficients / math.log(2), terms, out=out)
        return exponents.clamp_min_(LOG_FLOOR / math.log(2)).exp2_()


class Layer(NamedTuple):
    """One factor of each of m basis functions, in a form that the NumPy predictor knows; see its ``LAYERS``."""

    kind: str
    centers: Tensor
    """(..., m, d)"""
    slopes: Tensor
    """(..., m, d). For "gaussian" and "rational", inverse widths, which may be (..., m, d, d)."""
    shape: Tensor
    """(..., m)"""


class Basis(Parameterized):
    """m functions of one shape, each with its own center and widths.

    To add a kind, subclass it, write ``profile`` or ``evaluate``, and call ``register_pair``.

    Args:
        centers: (..., m, d), in the units of x. They set the dtype and the device.
        sigma: (..., m, d), or broadcastable to it. These are variances, in the squared units of x.
        parameters: The values of the further ones that the class declares. Each becomes an attribute.

    Attributes:
        parameters: On the class: its ``Parameter``s. Extend it as ``(*Basis.parameters, Parameter(...))``.

    Example:
        >>> class Logistic(Basis):
        ...     def profile(self, z):
        ...         return torch.cosh(z) ** -2
        >>> Logistic(centers=[[0.0], [2.0]], sigma=1.0)([[0.0]]).numpy().round(2)
        array([[1.  , 0.07]])
    """

    parameters: ClassVar[tuple[Parameter, ...]] = (CENTERS, SIGMA)

    def __init__(self, centers: ArrayLike, sigma: ArrayLike, **parameters: ArrayLike) -> None:
        self._assign({"centers": centers, "sigma": sigma, **parameters})

    def __call__(self, x: ArrayLike) -> Tensor:
        """The values (..., n, m) at the rows of ``x`` (..., n, d)."""
        x = as_float(x, "x")
        if x.ndim < 2 or x.shape[-1] != self.centers.shape[-1]:
            raise ValueError(f"x must have shape (..., n, {self.centers.shape[-1]}); got {tuple(x.shape)}.")
        expansion = self._expansion()
        if expansion is None:
            return self._values(x.to(self.centers))
        return (expansion.coefficients @ expansion.terms(x.to(expansion.coefficients))).exp().mT.to(self.centers)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(centers of shape {tuple(self.centers.shape)})"

    def profile(self, z: Tensor) -> Tensor:
        """The shape in one dimension, elementwise in ``z``, with a peak of 1 at 0 and a variance of about 1.

        A basis function is then ∏ profile((x − centers[i]) / √sigma[i]).
        """
        raise NotImplementedError(f"{type(self).__name__} must define profile(z) or evaluate(x).")

    def evaluate(self, x: Tensor) -> Tensor:
        """In place of ``profile``: the values (n, m) at the rows ``x`` (n, d), with peaks of about 1.

        Neither ``x`` nor the parameters have batch dimensions. It must depend on x − centers, not on x itself.
        """
        raise NotImplementedError(f"{type(self).__name__} must define profile(z) or evaluate(x).")

    def _assign(self, values: Mapping[str, ArrayLike]) -> None:
        self._require_declared(values)
        if unknown := values.keys() - {parameter.name for parameter in self.declared_parameters()}:
            raise TypeError(f"{type(self).__name__} declares no parameter {min(unknown)!r}.")
        centers = as_centers(values["centers"])
        self.centers, self.sigma = broadcast(centers, as_float(values["sigma"], "sigma").to(centers), "sigma")
        sizes = {"basis": centers.shape[-2], "feature": centers.shape[-1]}
        for parameter in self.declared_parameters()[2:]:
            value, shape = as_float(values[parameter.name], parameter.name).to(centers), parameter.shape(sizes)
            setattr(self, parameter.name, broadcast(value.new_zeros(shape), value, parameter.name, len(shape))[1])

    def _values(self, x: Tensor) -> Tensor:
        if type(self).profile is Basis.profile:
            return one_by_one(type(self).evaluate, self, x)
        z = (
            (x[..., :, None, j] - self.centers[..., None, :, j]) / self.sigma[..., None, :, j].sqrt()
            for j in range(x.shape[-1])
        )
        return reduce(operator.mul, map(self.profile, z))

    def _log_height(self) -> Tensor | float:
        """Of each function's peak, for a basis that can be scaled otherwise than to 1."""
        return 0.0

    def _expansion(self, origin: Tensor | None = None) -> Expansion | None:
        """The fast path, for a basis that has one. It is about ``origin`` (1, d), or else the centers' mean."""
        return None

    def _gaussian_precision(self) -> Tensor | None:
        """For Gaussians, which alone can be exported: their inverse widths, (..., m, d) or (..., m, d, d)."""
        return None

    def _layers(self) -> list[Layer] | None:
        """For export as a part of a sum."""
        precision = self._gaussian_precision()
        return (
            None if precision is None else [Layer("gaussian", self.centers, precision, 0 * self.centers[..., 0])]
        )

    @property
    def n_inputs(self) -> int:
        return self.centers.shape[-1]


def as_centers(centers: ArrayLike) -> Tensor:
    centers = as_float(centers, "centers")
    if centers.ndim < 2 or not centers.shape[-1]:
        raise ValueError(f"centers must have shape (..., m, d); got {tuple(centers.shape)}.")
    return centers


def broadcast(like: Tensor, values: Tensor, name: str, rank: int = 2) -> tuple[Tensor, Tensor]:
    """Both at their common shape, in which the last ``rank`` dimensions must be those of ``like``."""
    if like.shape == values.shape:
        return like, values
    wanted = like.shape[like.ndim - rank :]
    # Widths (m,) against centers (m, 1) would otherwise invent m dimensions.
    with contextlib.suppress(RuntimeError):
        shape = torch.broadcast_shapes(like.shape, values.shape)
        if shape[len(shape) - rank :] == wanted:
            return like.expand(shape), values.expand(shape)
    raise ValueError(
        f"{name} of shape {tuple(values.shape)} does not fit the centers, which need {tuple(like.shape)}."
    )


BasisLike = str | type[Basis] | Basis
