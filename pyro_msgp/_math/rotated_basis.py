"""Gaussian basis functions with full covariance matrices."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from .._numpy.arguments import one_of
from .basis import Basis, Expansion, as_centers
from .kernels import Kernel
from .pairs import find_pair
from .tensors import as_float


class RotatedBasis(Basis):
    """m Gaussians, each with its own center and its own covariance matrix.

    The Gaussian kernel permits those for which covariance − diag(lengthscale²)/2 is positive definite.

    Args:
        centers: (..., m, d), in the units of x.
        covariance: (..., m, d, d), or broadcastable to it. Its diagonal is the attribute ``sigma``.
        scale: "area" for normal densities; "height" for a peak of 1.
    """

    def __init__(self, centers: Any, covariance: Any, scale: str = "area") -> None:
        centers = as_centers(centers)
        covariance, (m, d) = as_float(covariance, "covariance").to(centers), centers.shape[-2:]
        if covariance.shape[-2:] != (d, d) or covariance.shape[-3:-2] not in [(), (1,), (m,)]:
            raise ValueError(f"covariance must have shape (..., {m}, {d}, {d}); got {tuple(covariance.shape)}.")
        self.centers, self.sigma = torch.broadcast_tensors(centers, covariance.diagonal(dim1=-2, dim2=-1))
        self.covariance = covariance.expand(*self.centers.shape, d)
        self.scale = one_of("scale", scale, ("area", "height"))
        # The inputs among which the covariance may be other than diagonal.
        self._turning = list(range(d))

    @classmethod
    def from_unconstrained(cls, kernel: Kernel, centers: Any, log_width: Any, scale: str = "area") -> Self:
        """A basis that ``kernel`` permits, for any real ``log_width`` (..., m, d(d + 1)/2).

        With inputs in lengthscales, covariance = (I + exp A)/2 for a symmetric A. ``log_width`` holds A's
        diagonal, and then √2 times its upper triangle, row by row.
        """
        centers = as_centers(centers)
        log_width, d = as_float(log_width, "log_width").to(centers), centers.shape[-1]
        kernel._check_features(d)
        pair = find_pair(type(kernel), cls)
        if log_width.shape[-2:] != (shape := pair.width_shape(*centers.shape[-2:])):
            raise ValueError(f"log_width must end in the shape {shape}; got {tuple(log_width.shape)}.")
        return cls(centers, pair.widths(kernel, log_width), scale)

    def _split(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The entries of the turning inputs, and of the others."""
        others = [j for j in range(vectors.shape[-1]) if j not in self._turning]
        return (vectors[..., self._turning], vectors[..., others]) if others else (vectors, vectors[..., :0])

    def _block(self) -> Tensor:
        """The covariance among the turning inputs."""
        return self._split(self._split(self.covariance)[0].mT)[0]

    def _log_determinant(self) -> Tensor:
        diagonal = torch.linalg.cholesky(self._block()).diagonal(dim1=-2, dim2=-1)
        return 2 * diagonal.log().sum(-1) + self._split(self.sigma)[1].log().sum(-1)

    def _log_height(self) -> Tensor | float:
        if self.scale == "height":
            return 0.0
        return -0.5 * (self._log_determinant() + self.centers.shape[-1] * math.log(2 * math.pi))

    def _gaussian_precision(self) -> Tensor:
        return _inverse(self.covariance)

    def _expansion(self, origin: Tensor | None = None) -> Expansion:
        centers = self.centers.double()
        origin = centers.detach().mean(-2, keepdim=True) if origin is None else origin
        turned, plain = self._split(centers - origin)
        block, diagonal = _inverse(self._block().double()), 1 / self._split(self.sigma)[1].double()
        slope = torch.cat([(block @ turned[..., None])[..., 0], diagonal * plain], -1)
        constant = -0.5 * (slope * torch.cat([turned, plain], -1)).sum(-1) + self._log_height()
        rows, columns = torch.triu_indices(*block.shape[-2:], device=block.device)
        products = block[..., rows, columns] * torch.where(rows == columns, -0.5, -1.0)

        def terms(x: Tensor) -> Tensor:
            turned, plain = (part.mT.contiguous() for part in self._split(x - origin))
            products = [turned[..., j : j + 1, :] * turned[..., j:, :] for j in range(turned.shape[-2])]
            return torch.cat([*products, plain * plain, turned, plain, torch.ones_like(turned[..., :1, :])], -2)

        return Expansion(torch.cat([products, -0.5 * diagonal, slope, constant[..., None]], -1), terms)


def _inverse(matrices: Tensor) -> Tensor:
    """Through the Cholesky factor, whose accuracy does not depend on the units of the inputs."""
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    root = torch.linalg.solve_triangular(torch.linalg.cholesky(matrices), identity, upper=False)
    return root.mT @ root
