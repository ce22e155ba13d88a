"""A function's slopes in its basis's parameters, and the Gauss-Newton curvature that they give.

Basis function i depends on no other's own parameters. So nudging the jth of those in all functions at once gives m
slopes, and the whole Jacobian takes as many nudges as one function has parameters. That holds for any basis. For
one with an ``Expansion``, it is enough to nudge the coefficients.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from .._core.cells import median
from .._core.dataset import Dataset
from .._rkhs.basis import Expansion
from .._rkhs.features import FeatureMap
from .fast_path import add_upper_triangle

NUDGE = 1e-6


@dataclass(frozen=True)
class Slopes:
    """``nudged`` is a batch: the basis as it is, with each own parameter nudged, and with each shared one."""

    nudged: FeatureMap
    n_own: int

    def at(self, X: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The basis values (m, n), and their slopes (m, nudges, n) in ``dtype``."""
        if self.expansion is None:
            values = self.nudged.values(X)
            return values[0], ((values[1:] - values[0]) / NUDGE).transpose(0, 1).to(dtype)
        expansion, changes = self.expansion
        terms = expansion.terms(X)
        values = expansion.values(terms)
        return values, changes.to(dtype) @ terms.to(dtype) * _flushed(values, dtype)[:, None]

    def jacobian(self, weighted: Tensor) -> Tensor:
        """(p, n) from the slopes times their weights: each function's own parameters, and then the shared ones."""
        return torch.cat([weighted[:, : self.n_own].flatten(0, 1), weighted[:, self.n_own :].sum(0)])

    @cached_property
    def expansion(self) -> tuple[Expansion, Tensor] | None:
        """Of the basis as it is, with its coefficients' slopes (m, nudges, k)."""
        expansion = self.nudged.expansion_about(self._origin)
        if expansion is None:
            return None
        changes = (expansion.coefficients[1:] - expansion.coefficients[0]) / NUDGE
        return Expansion(expansion.coefficients[0], expansion.terms), changes.transpose(0, 1).contiguous()

    def coefficients_of(self, other: FeatureMap) -> Tensor:
        """For the same terms."""
        return cast(Expansion, other.expansion_about(self._origin)).coefficients

    @cached_property
    def _origin(self) -> Tensor:
        return median(self.nudged.basis.centers[0])[None]


def _flushed(values: Tensor, dtype: torch.dtype) -> Tensor:
    """In single precision, tiny values would have denormal products, which are slow."""
    return values if dtype == values.dtype else torch.nn.functional.hardshrink(values.to(dtype), 1e-12)


def ridged_cholesky(matrix: Tensor, ridge: float) -> Tensor:
    """Of a matrix that is definite but for rounding. Its diagonal is raised in place by this share or more."""
    for more in range(6):
        matrix.diagonal().mul_(1 + ridge * 30**more)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if not failed:
            return factor
    return torch.linalg.cholesky(matrix)


def information(
    slopes: Slopes, weights: Tensor, data: Dataset, roots: Callable[[Dataset, Tensor], Tensor], dtype: torch.dtype
) -> Tensor:
    """JᵀHJ over these rows, for k functions with ``weights`` (k, m).

    Its rows are each function's weights and intercept, each basis function's own parameters, and the shared ones.
    ``roots`` takes some rows and their basis values to R (k, k, n), with each row's Fisher information H = RRᵀ.
    """
    m, total = weights.shape[1], None
    for chunk in data.chunks(min(1000, m * len(slopes.nudged.basis.centers)), weights.device):
        values, changes = slopes.at(chunk.X, dtype)
        design = torch.cat([values, torch.ones_like(values[:1])])
        for root in roots(chunk, values).unbind(1):
            jacobian = slopes.jacobian(changes * (weights.mT @ root).to(dtype)[:, None])
            block = torch.cat([_flushed((root[:, None] * design).flatten(0, 1), dtype), jacobian])
            total = block.new_zeros(len(block), len(block)) if total is None else total
            add_upper_triangle(total, block)
    assert total is not None
    return data.total(total.triu_() + total.triu(1).mT)
