"""The part of the GP that a basis cannot carry.

Given the weights, that is a GP with the covariance K − Q. A fit takes it to be 0 at the training rows. So it is
drawn under that condition: it leaves the fit as it is, and grows to the whole prior far from those rows.

``residual_tril`` does that exactly, for a few thousand rows at once. ``LeftOut`` takes any rows in any number of
calls. It conditions each on its nearest training row alone, and has only roughly the right correlation.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import spatial
from torch import Tensor

from .._core.cells import cell_centers, count_distinct
from .._rkhs.features import OUTPUT_SPREAD, FeatureMap
from .function_prior import FunctionPrior

MAX_NEW_ROWS = 5000
_ANCHORS, _WAVES = 256, 32
_VALUES = 2**20
"""Of the waves, in memory at a time."""
_JITTER = 1e-6
"""As a share of the prior variance."""


class TrainingRows:
    def __init__(self, X: Tensor, unit: Tensor) -> None:
        self._X, self._unit = X, unit
        self._last: tuple[Tensor, Tensor] | None = None
        """Rows with their nearest training rows, since ``Predictive`` asks about the same ones for every draw."""

    def are_among(self, rows: Tensor) -> Tensor:
        """(..., n). Rows that depend on latent sites never are."""
        found = torch.isin(self._fingerprints(rows.detach()), self._own_fingerprints)
        return found & (not rows.requires_grad)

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
        both, known = torch.cat([self._anchors, rows]), len(self._anchors)
        features, prior = feature_map.features(both), feature_map.kernel(both)
        jitter = torch.diag_embed(_JITTER * prior.diagonal(dim1=-2, dim2=-1))
        return torch.linalg.cholesky(prior - features.mT @ features + jitter)[..., known:, known:]

    @cached_property
    def _anchors(self) -> Tensor:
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


class LeftOut(NamedTuple):
    """Of k functions, far from the training rows."""

    variance: Tensor
    """(..., k or 1, n or 1)"""
    lengthscale: Tensor
    """(..., 1, 1, d)"""
    origin: Tensor

    @classmethod
    def of(cls, function: FunctionPrior, feature_map: FeatureMap, weights: Tensor, rows: Tensor) -> "LeftOut":
        if function.is_auto:
            # Here the kernel's lengthscale is only a floor under the widths, and its variance goes with that. So
            # both come from the function itself.
            values = feature_map.values(function.probes)
            variance = (weights @ values).var(-1, correction=0, keepdim=True)
            shares = (weights.square().sum(-2) * values.var(-1, correction=0)).sqrt()[..., None] + 1e-300
            lengthscale = (0.5 * (shares * feature_map.basis.sigma.log()).sum(-2) / shares.sum(-2)).exp()
            lengthscale = lengthscale.minimum(function.spread)
        else:
            variance = feature_map.residual_variance(rows, feature_map.features(rows))[..., None, :]
            if function.is_pooled:
                variance = (
                    variance * (1 + function.current_pooling()[OUTPUT_SPREAD.name].square())[..., None, None]
                )
            lengthscale = function.shortest_lengthscale(feature_map.kernel)
        return cls(variance, lengthscale[..., None, None, :], function.probes[0])

    def at(self, rows: Tensor, offsets: Tensor, waves: Waves) -> Tensor:
        """(..., k, n)"""
        # Most rows lie among the training rows, and get nothing.
        beyond = offsets.any(-1).reshape(-1, rows.shape[-2]).any(0)
        variance = self.variance.expand(*self.variance.shape[:-1], len(beyond))[..., beyond]
        rows, offsets = rows[..., None, beyond, :], offsets[..., None, beyond, :]
        unexplained = -(-(offsets / self.lengthscale).square().sum(-1)).expm1()
        values = (variance * unexplained + 1e-300).sqrt() * waves((rows - self.origin) / self.lengthscale)
        found = values.new_zeros(*values.shape[:-1], len(beyond))
        found[..., beyond] = values
        return found
