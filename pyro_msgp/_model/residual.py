"""The part of the GP that a basis cannot carry.

Given the weights, that is a GP with the covariance K − Q. A fit takes it to be 0 at the training rows. So it is
drawn under that condition: it leaves the fit as it is, and grows to the whole prior far from those rows.

``residual_tril`` does that exactly, for a few thousand rows at once. ``LeftOut`` takes any rows in any number of
calls. It has about the right variance at each, and only roughly the right correlation.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import spatial
from torch import Tensor

from .._core.cells import cell_centers, count_distinct
from .._families.gaussian import GaussianKernel
from .._families.sines import BACKGROUND
from .._families.sums import SumFeatureMap
from .._rkhs.features import FeatureMap
from .function_prior import FunctionPrior

INPUT_RANGE = "input_range"
"""The corners of a ``Box``: among a fit's samples, where the inputs are learned, and in a ``state_dict``."""
MAX_NEW_ROWS = 5000
_ANCHORS, _FEW_ANCHORS, _WAVES = 256, 64, 32
_VALUES = 2**20
"""Of the waves, in memory at a time."""
_JITTER = 1e-6
"""As a share of the prior variance."""
_SLACK = 1e-4
"""The share of the prior variance to which the few anchors know the residual."""


class Box(NamedTuple):
    """Stands for training rows that are not known one by one. The residual is 0 all over it."""

    corners: Tensor
    """(..., 2, d): the least and the greatest value of each input."""

    @property
    def anchors(self) -> None:
        return None

    @classmethod
    def around(cls, rows: Tensor, earlier: "Box | None" = None) -> "Box":
        rows = rows.detach().flatten(0, -2)
        rows = rows if earlier is None else torch.cat([rows, earlier.corners])
        return cls(torch.stack([rows.amin(0), rows.amax(0)]))

    def offsets(self, rows: Tensor) -> Tensor | None:
        """As for ``TrainingRows``."""
        apart = rows - rows.clamp(self.corners[..., :1, :], self.corners[..., 1:, :])
        return apart if apart.any() else None


class TrainingRows:
    def __init__(self, X: Tensor, unit: Tensor) -> None:
        self._X, self._unit, self.box = X, unit, Box.around(X)
        self._last: tuple[Tensor, Tensor] | None = None
        """Rows with their nearest training rows, since ``Predictive`` asks about the same ones for every draw."""

    def are_among(self, rows: Tensor) -> Tensor:
        """(..., n). Rows that depend on latent sites never are."""
        is_known = torch.isin(self._fingerprints(rows.detach()), self._own_fingerprints)
        return is_known & (not rows.requires_grad)

    def offsets(self, rows: Tensor) -> Tensor | None:
        """(..., n, d): how far each lies from its nearest training row, beyond their own usual gap.

        It is None if all lie among them.
        """
        if self._last is None or self._last[0].shape != rows.shape or not torch.equal(self._last[0], rows):
            nearest = self._tree.query(self._standard(rows))[1]
            self._last = rows.detach().clone(), self._X[torch.from_numpy(nearest).to(rows.device)]
        apart = rows - self._last[1]
        beyond = 1 - self._gap / (apart / self._unit).square().sum(-1, keepdim=True).clamp(min=1e-300).sqrt()
        return apart * beyond.clamp(min=0) if (beyond > 0).any() else None

    @cached_property
    def _tree(self) -> spatial.KDTree:
        return spatial.KDTree(self._standard(self._X))

    @cached_property
    def _gap(self) -> float:
        """The distance within which 95% of the distinct rows have a neighbor."""
        distinct = np.unique(self._tree.data, axis=0)
        distances = spatial.KDTree(distinct).query(distinct[:: 1 + len(distinct) // MAX_NEW_ROWS], 2)[0][:, 1]
        return max(1e-6, float(np.quantile(np.nan_to_num(distances, posinf=0), 0.95)))

    def _standard(self, rows: Tensor) -> np.ndarray:
        return ((rows.detach() - self._X[0]) / self._unit).cpu().numpy()

    def residual_tril(self, feature_map: FeatureMap, rows: Tensor) -> Tensor:
        """The Cholesky factor (..., n, n) of its covariance at the rows (n, d)."""
        if rows.ndim > 2 or len(rows) > MAX_NEW_ROWS:
            raise ValueError(
                f"residual=True takes one matrix of at most {MAX_NEW_ROWS:,} rows; got {tuple(rows.shape)}."
            )
        both, known = torch.cat([self._many_anchors, rows]), len(self._many_anchors)
        features, prior = feature_map.features(both), feature_map.kernel(both)
        jitter = torch.diag_embed(_JITTER * prior.diagonal(dim1=-2, dim2=-1))
        return torch.linalg.cholesky(prior - features.mT @ features + jitter)[..., known:, known:]

    @cached_property
    def anchors(self) -> Tensor:
        """A few cluster means, given which the residual has about its variance given all rows."""
        return cell_centers(self._X, count_distinct(self._X, _FEW_ANCHORS), self._unit)

    @cached_property
    def _many_anchors(self) -> Tensor:
        """All the rows or, of many, cluster means that stand for them."""
        return cell_centers(self._X, count_distinct(self._X, _ANCHORS), self._unit)

    @cached_property
    def _own_fingerprints(self) -> Tensor:
        return self._fingerprints(self._X)

    def _fingerprints(self, rows: Tensor) -> Tensor:
        """A number for each row, which two different rows all but never share."""
        columns = ((rows - self._X[0]) / self._unit).unbind(-1)
        return sum((column * math.exp(1 / (j + 2)) for j, column in enumerate(columns[1:])), columns[0])


class Waves(NamedTuple):
    """A random function of unit variance, with about the correlation of a Gaussian kernel of unit lengthscale."""

    frequencies: Tensor
    phases: Tensor

    @classmethod
    def draw(cls, shape: tuple[int, ...], row: Tensor) -> "Waves":
        frequencies = torch.randn_like(row.new_empty(*shape, len(row), _WAVES))
        return cls(frequencies, 2 * math.pi * torch.rand_like(frequencies[..., :1, :]))

    def __call__(self, points: Tensor) -> Tensor:
        # Under a parallel ``Predictive``, each row has a value for every draw, output and wave.
        chunks = points.split(max(1, _VALUES // self.phases.numel()), -2)
        parts = [(chunk @ self.frequencies + self.phases).cos().sum(-1) for chunk in chunks]
        return torch.cat(parts, -1) * math.sqrt(2 / _WAVES)


Covariance = Callable[[Tensor, Tensor], Tensor]


class LeftOut(NamedTuple):
    """The residual of k functions, before it is conditioned on the training rows."""

    covariance: Covariance
    variance: Callable[[Tensor], Tensor]
    """Its diagonal at some rows, broadcastable to (..., n)."""
    scale: Tensor | float
    """(..., k, 1): what multiplies both, for each function."""
    lengthscale: Tensor
    """(..., d)"""
    origin: Tensor

    @classmethod
    def parts_of(
        cls, function: FunctionPrior, feature_map: FeatureMap, weights: Tensor, scale: Tensor | float
    ) -> list["LeftOut"]:
        """Independent parts, for the functions with ``weights`` (..., k, m), whose prior variance is ``scale``
        times the kernel's."""
        if not function.is_auto:
            return [
                cls._of_kernel(function, feature_map, scale, function.shortest_lengthscale(feature_map.kernel))
            ]
        if not isinstance(feature_map, SumFeatureMap):
            return [cls._of_sampled_bases(function, feature_map, weights)]
        bases = feature_map.part(function.parts[0].label)
        parts = [cls._of_sampled_bases(function, bases, weights[..., : bases.basis.centers.shape[-2]])]
        if BACKGROUND in feature_map.basis.parts:
            sines = feature_map.part(BACKGROUND)
            parts.append(cls._of_kernel(function, sines, scale, sines.kernel.lengthscale))
        return parts

    @classmethod
    def _of_sampled_bases(cls, function: FunctionPrior, feature_map: FeatureMap, weights: Tensor) -> "LeftOut":
        # Here the kernel's lengthscale is only a floor under the widths, and its variance goes with that. So both
        # come from the function itself.
        values = feature_map.values(function.probes)
        variance = (weights @ values).var(-1, correction=0, keepdim=True)
        shares = (weights.square().sum(-2) * values.var(-1, correction=0)).sqrt()[..., None] + 1e-300
        lengthscale = (0.5 * (shares * feature_map.basis.sigma.log()).sum(-2) / shares.sum(-2)).exp()
        kernel = GaussianKernel(lengthscale.minimum(function.spread))
        return cls(kernel, kernel.variance_at, variance, kernel.lengthscale, function.probes[0])

    @classmethod
    def _of_kernel(
        cls, function: FunctionPrior, feature_map: FeatureMap, scale: Tensor | float, lengthscale: Tensor
    ) -> "LeftOut":
        """K − Q."""

        def covariance(rows: Tensor, others: Tensor) -> Tensor:
            return feature_map.kernel(rows, others) - feature_map.features(rows).mT @ feature_map.features(others)

        def variance_at(rows: Tensor) -> Tensor:
            return feature_map.residual_variance(rows, feature_map.features(rows))

        return cls(covariance, variance_at, scale, lengthscale, function.probes[0])

    def at(self, rows: Tensor, offsets: Tensor, anchors: Tensor | None, waves: Waves) -> Tensor:
        """A draw (..., k, n). Its variance is the smaller of that given the nearest row, and given the anchors."""
        # Most rows lie among the training rows, and get nothing.
        beyond = offsets.any(-1).reshape(-1, rows.shape[-2]).any(0)
        rows, offsets, unit = rows[..., beyond, :], offsets[..., beyond, :], self.lengthscale[..., None, :]
        prior = self.variance(rows)
        variance = prior * -(-(offsets / unit).square().sum(-1)).expm1()
        if anchors is not None:
            variance = variance.minimum((prior - self._explained(anchors, rows)).clamp(min=0))
        std = (self.scale * variance[..., None, :] + 1e-300).sqrt()
        values = std * waves(((rows - self.origin) / unit)[..., None, :, :])
        spread_out = values.new_zeros(*values.shape[:-1], len(beyond))
        spread_out[..., beyond] = values
        return spread_out

    def _explained(self, anchors: Tensor, rows: Tensor) -> Tensor:
        """The variance (..., n) at the rows that its values at the anchors account for."""
        # Numerical inner products can leave K − Q a little indefinite, which a Cholesky factor would not bear.
        sizes, directions = torch.linalg.eigh(self.covariance(anchors, anchors).detach())
        root = directions / (sizes.clamp(min=0) + _SLACK * sizes[..., -1:].abs() + 1e-300).sqrt()[..., None, :]
        chunks = rows.split(max(1, _VALUES // sizes.numel()), -2)
        return torch.cat([(root.mT @ self.covariance(anchors, chunk)).square().sum(-2) for chunk in chunks], -1)
