"""Axis-aligned Gaussian basis functions."""

from typing import Any, Self

import torch
from torch import Tensor

from .._numpy.arguments import one_of
from .basis import Basis, Expansion, as_centers, broadcast
from .kernels import Kernel, log_peak
from .pairs import find_pair
from .tensors import as_float


class GaussianBasis(Basis):
    """m Gaussians, each with its own center and its own width in every dimension.

    Args:
        centers: (..., m, d), in the units of x.
        sigma: (..., m, d), or broadcastable to it. These are variances, in the squared units of x.
        scale: "area" for the normal densities g(x, centers[i], sigma[i]); "height" for a peak of 1.
            Unit-area values underflow as d grows, so the models use heights.
    """

    def __init__(self, centers: Any, sigma: Any, scale: str = "area") -> None:
        super().__init__(centers, sigma)
        self.scale = one_of("scale", scale, ("area", "height"))

    @classmethod
    def from_unconstrained(cls, kernel: Kernel, centers: Any, log_width: Any, scale: str = "area") -> Self:
        """A basis whose widths ``kernel`` permits, for any real ``log_width`` (..., m, d).

        Zero gives the kernel's own width. For the Gaussian kernel, sigma = lengthscale² (1 + e^log_width) / 2.
        """
        centers = as_centers(centers)
        centers, log_width = broadcast(centers, as_float(log_width, "log_width").to(centers), "log_width")
        kernel._check_features(centers.shape[-1])
        return cls(centers, find_pair(type(kernel), cls).widths(kernel, log_width), scale)

    def __repr__(self) -> str:
        return f"GaussianBasis(centers and sigma of shape {tuple(self.centers.shape)}, scale={self.scale!r})"

    def _log_height(self) -> Tensor | float:
        return log_peak(self.sigma) if self.scale == "area" else 0.0

    def _gaussian_precision(self) -> Tensor:
        return 1 / self.sigma

    def _expansion(self, origin: Tensor | None = None) -> Expansion:
        # Expanding (x − v)² cancels badly far from the origin and in float32, so avoid both.
        centers = self.centers.double()
        origin = centers.detach().mean(-2, keepdim=True) if origin is None else origin
        offset = centers - origin
        curvature = -0.5 / self.sigma.double()
        slope = curvature * offset
        constant = (slope * offset).sum(-1) + self._log_height()

        def terms(x: Tensor) -> Tensor:
            x = (x - origin).mT.contiguous()
            return torch.cat([x * x, x, torch.ones_like(x[..., :1, :])], -2)

        return Expansion(torch.cat([curvature, -2 * slope, constant[..., None]], -1), terms)
