"""The curvature at the mode, which scales the sampler and the guides."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._density.density import Differentiated, LogDensity
from .._model.prior import MultiscalePrior

MAX_DENSE = 500
"""With more latent numbers than this, the metric is diagonal."""


def laplace_covariance(
    density: LogDensity, point: Tensor, evaluate: Differentiated, places: Tensor | None = None
) -> Tensor:
    """The inverse curvature at ``point``, bounded in flat directions; a vector beyond ``MAX_DENSE`` numbers.

    With ``places``, it is that of those numbers alone. It takes differences of gradients, since the fast path has
    no second derivatives.
    """
    places = torch.arange(len(point), device=point.device) if places is None else places
    if not len(places):
        return point[:0]
    step = max(torch.finfo(block.dtype).eps for block in density.blocks.values()) ** 0.35
    step = max([step, *(100 * prior.support.resolution for prior in density.fixed_priors.values())])

    def curvature_along(direction: Tensor) -> Tensor:
        ahead, behind = (evaluate(point.index_add(0, places, sign * step * direction)) for sign in (1, -1))
        return direction if math.isnan(ahead[0] + behind[0]) else (behind[1] - ahead[1])[places] / (2 * step)

    if len(places) > MAX_DENSE:
        signs = torch.randint(2, (50, len(places)), device=point.device).to(point) * 2 - 1
        curvature = torch.stack([sign * curvature_along(sign) for sign in signs]).mean(0).abs()
        return 1 / curvature.maximum(_widest(density, curvature, places) ** -2)
    hessian = torch.stack([curvature_along(axis) for axis in torch.diag(point.new_ones(len(places)))])
    widest = _widest(density, hessian.diagonal(), places)
    units = widest[:, None] * widest
    values, vectors = torch.linalg.eigh(units * (hessian + hessian.mT) / 2)
    return units * (vectors / values.abs().clamp(1, 1e12) @ vectors.mT)


def square_root(covariance: Tensor) -> Tensor:
    """The lower factor S of SSᵀ; or for a diagonal, as a vector, its root."""
    return torch.linalg.cholesky(covariance).contiguous() if covariance.ndim == 2 else covariance.sqrt()


@dataclass(frozen=True)
class Whitened:
    """A function of u, where the point is the ``origin`` plus ``scale`` · u in some ``places``."""

    function: Differentiated
    origin: Tensor
    places: Tensor
    scale: Tensor
    """A matrix, or its diagonal."""

    def point(self, u: Tensor) -> Tensor:
        return self.origin.index_add(0, self.places, self.scale @ u if self.scale.ndim == 2 else self.scale * u)

    def __call__(self, u: Tensor) -> tuple[float, Tensor]:
        value, gradient = self.function(self.point(u))
        gradient = gradient[self.places]
        return value, gradient @ self.scale if self.scale.ndim == 2 else gradient * self.scale


def _widest(density: LogDensity, curvature: Tensor, places: Tensor) -> Tensor:
    """The largest standard deviation to believe: 1 for our standardized sites, and more for a user's wide one."""
    widest = torch.where(curvature > 1e-16, curvature.rsqrt(), 1.0).clamp(min=1)
    for name in density.labels.keys() & density.blocks.keys():
        if not isinstance(density.sites[name]["fn"], MultiscalePrior):
            part = density.blocks[name].part
            widest = widest.masked_fill((places >= part.start) & (places < part.stop), 1)
    return widest
