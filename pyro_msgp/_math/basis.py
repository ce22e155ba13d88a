"""What every kind of basis provides."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .kernels import LOG_FLOOR
from .tensors import as_float


class Expansion(NamedTuple):
    """The logarithm of the basis values as one matrix product, ``coefficients @ terms(x)``."""

    coefficients: Tensor
    """(..., m, k)"""
    terms: Callable[[Tensor], Tensor]
    """Takes rows (n, d) to (..., k, n). It has no parameters to differentiate."""

    def values(self, terms: Tensor, out: Tensor | None = None) -> Tensor:
        """The basis values (..., m, n), in ``out`` if that is given."""
        if torch.is_grad_enabled() and (self.coefficients.requires_grad or terms.requires_grad):
            return (self.coefficients @ terms).clamp(min=LOG_FLOOR).exp()
        # Powers of 2 are the quicker ones.
        exponents = torch.matmul(self.coefficients / math.log(2), terms, out=out)
        return exponents.clamp_min_(LOG_FLOOR / math.log(2)).exp2_()


class Basis:
    """m translated and dilated copies of one shape: uᵢ(x) = ∏ profile((x − centers[i]) / √sigma[i]).

    To add a kind, subclass it, write ``profile``, and call ``register_pair``; see docs/extending.md.

    Args:
        centers: (..., m, d), in the units of x. They set the dtype and the device.
        sigma: (..., m, d), or broadcastable to it. These are variances, in the squared units of x.
    """

    def __init__(self, centers: Any, sigma: Any) -> None:
        centers = as_centers(centers)
        self.centers, self.sigma = broadcast(centers, as_float(sigma, "sigma").to(centers), "sigma")

    def __call__(self, x: Any) -> Tensor:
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
        """The shape in one dimension, elementwise. It should have a peak of 1 at 0, and a variance of about 1."""
        raise NotImplementedError(f"{type(self).__name__} must define profile(z).")

    def _values(self, x: Tensor) -> Tensor:
        values = self._along(x, 0)
        for j in range(1, x.shape[-1]):
            values = values * self._along(x, j)
        return values

    def _along(self, x: Tensor, j: int) -> Tensor:
        """The factors (..., n, m) of dimension ``j``."""
        return self.profile(
            (x[..., :, None, j] - self.centers[..., None, :, j]) / self.sigma[..., None, :, j].sqrt()
        )

    def _expansion(self, origin: Tensor | None = None) -> Expansion | None:
        """The fast path, for a basis that has one. It is about ``origin`` (1, d), or else the centers' mean."""
        return None

    def _gaussian_precision(self) -> Tensor | None:
        """For Gaussians, which alone can be exported: their inverse widths, (..., m, d) or (..., m, d, d)."""
        return None


def as_centers(centers: Any) -> Tensor:
    centers = as_float(centers, "centers")
    if centers.ndim < 2 or 0 in centers.shape[-2:]:
        raise ValueError(f"centers must have shape (..., m, d); got {tuple(centers.shape)}.")
    return centers


def broadcast(centers: Tensor, widths: Tensor, name: str) -> tuple[Tensor, Tensor]:
    if centers.shape == widths.shape:
        return centers, widths
    mismatch = ValueError(
        f"{name} of shape {tuple(widths.shape)} does not fit centers of shape {tuple(centers.shape)}."
    )
    try:
        shape = torch.broadcast_shapes(centers.shape, widths.shape)
    except RuntimeError:
        raise mismatch from None
    # Widths (m,) against centers (m, 1) would otherwise invent m dimensions.
    if shape[-2:] != centers.shape[-2:]:
        raise mismatch
    return centers.expand(shape), widths.expand(shape)
