"""How far a point is from the training data, as the least variance that a prediction there should have.

A sparse model's own variance falls to nothing where no basis function reaches. So a small ordinary GP is
conditioned on where the rows are, and its ratio ρ of posterior to prior variance measures distance:

    floor(x) = E[(y − mean(x))²] · [max(0, ρ(x) − ρ₀) / (1 − ρ₀)]²

ρ₀ is the 95th percentile of ρ on the training rows, so that near the data the floor is 0. The first factor is the
error of the prediction if y there is like y anywhere: it grows where the mean strays from the data's.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from .._core.cells import cell_centers
from .._core.dataset import Dataset
from .._core.units import Units
from .._families.gaussian import GaussianKernel

_ANCHORS = 128
_GROUP = 4
"""An anchor is the mean of at least so many distinct rows, so that a saved model does not give one away."""
_NOISE = 0.1
"""The small GP's noise variance, over its prior variance."""
_MAX_RANGES = 2
"""Its lengthscale is at most this many ranges of the data, so that ρ grows along every input."""


@dataclass(frozen=True)
class VarianceFloor:
    """ρ(x) = 1 − ‖root · k(anchors, x)‖², for a Gaussian kernel k of unit variance."""

    anchors: Tensor
    lengthscale: Tensor
    root: Tensor
    threshold: Tensor
    variance: Tensor
    level: Tensor | None
    """The mean of y, if it is known."""

    def __call__(self, X: Tensor, mean: Tensor) -> Tensor:
        excess = (_ratio(self.root, self.correlation(self.anchors, X)) - self.threshold) / (1 - self.threshold)
        strayed = 0 if self.level is None else (mean - self.level).square()
        return (self.variance + strayed) * excess.clamp(min=0).square()

    def in_users_units(self, units: Units) -> "VarianceFloor":
        lengthscale, variance = units.x.unit * self.lengthscale, units.y.unit**2 * self.variance
        anchors, level = units.x.users(self.anchors), None if self.level is None else units.y.users(self.level)
        return replace(self, anchors=anchors, lengthscale=lengthscale, variance=variance, level=level)

    def correlation(self, X: Tensor, other: Tensor) -> Tensor:
        return GaussianKernel(self.lengthscale)(X, other)


def measure_floor(X: Tensor, reach: Tensor, spread: Tensor, y: Tensor, data: Dataset) -> VarianceFloor:
    """From samples ``X`` and ``y`` of the ``data``, and the ``reach`` (d,) of the narrower basis functions."""
    ends = data.pooled(torch.stack([X.amin(0), X.amax(0)]))
    longest = _MAX_RANGES * (ends.amax(0) - ends.amin(0)).maximum(spread)
    lengthscale = reach.minimum(longest)
    anchors = data.pooled(_group_means(X, max(1, _ANCHORS * len(data) // data.count), lengthscale))

    def percentile(values: Tensor) -> Tensor:
        return data.pooled(values.quantile(0.95)[None]).max()

    # The anchors must reach nearly all rows.
    distances = torch.cdist((X - ends[0]) / lengthscale, (anchors - ends[0]) / lengthscale).amin(1)
    kernel = GaussianKernel((lengthscale * percentile(distances).clamp(min=1)).minimum(longest))
    identity = torch.diag(X.new_ones(len(anchors)))
    whitener = torch.linalg.solve_triangular(
        torch.linalg.cholesky(kernel(anchors) + 1e-6 * identity), identity, upper=False
    )
    covariances = kernel(anchors, X)
    features = whitener @ covariances
    information, directions = torch.linalg.eigh(data.total(features @ features.mT))
    root = (information.clamp(min=0) / (information + _NOISE)).sqrt()[:, None] * (directions.mT @ whitener)
    threshold = percentile(_ratio(root, covariances)).clamp(max=0.9)
    return VarianceFloor(anchors, kernel.lengthscale, root, threshold, y.var(correction=0), y.mean())


def _group_means(X: Tensor, most: int, unit: Tensor) -> Tensor:
    """Up to ``most`` cluster means. That of a small cluster takes in the nearest other rows."""
    places = X[torch.from_numpy(np.unique(X.cpu().numpy(), axis=0, return_index=True)[1]).to(X.device)]
    centers = cell_centers(places, max(1, min(most, len(places) // _GROUP)), unit)
    distances = torch.cdist((centers - places[0]) / unit, (places - places[0]) / unit)
    is_member = distances.argmin(0) == torch.arange(len(centers), device=X.device)[:, None]
    nearest = distances.topk(min(_GROUP, len(places)), largest=False).indices
    return torch.where(is_member.sum(1, keepdim=True) >= _GROUP, centers, places[nearest].mean(1))


def _ratio(root: Tensor, covariances: Tensor) -> Tensor:
    return 1 - (root @ covariances).square().sum(0)
