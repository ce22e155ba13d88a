"""The part of the GP that a basis cannot carry.

Given the weights, that is a GP with the covariance K − Q. A fit takes it to be 0 at the training rows. So it is
drawn under that condition: it leaves the fit as it is, and grows to the whole prior far from those rows.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from .._core.cells import cell_centers, count_distinct
from .._rkhs.features import FeatureMap

MAX_NEW_ROWS = 5000
_ANCHORS = 256
_JITTER = 1e-6
"""As a share of the prior variance."""


class TrainingRows:
    def __init__(self, X: Tensor, unit: Tensor) -> None:
        self._X, self._unit = X, unit

    def are_among(self, rows: Tensor) -> Tensor:
        """(..., n). Rows that depend on latent sites never are."""
        found = torch.isin(self._fingerprints(rows.detach()), self._own_fingerprints)
        return found & (not rows.requires_grad)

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
