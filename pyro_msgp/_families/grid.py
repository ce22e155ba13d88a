"""Inner products for any kernel and basis: uᵢ(Z)ᵀ K(Z, Z)⁻¹ uⱼ(Z) on a grid Z, in up to three dimensions.

That is the inner product of the functions' interpolants. It rises toward the true one as the grid fills space.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._rkhs.basis import Basis
from .._rkhs.gram import GramRule, InnerProducts, from_gram
from .._rkhs.kernel import Kernel
from .gaussian import unit_height

POINTS = {1: 240, 2: 36, 3: 12}
"""Along each axis, by the number of dimensions."""
TOLERANCE = 0.02
"""A squared norm that a finer grid changes by more than this share has not converged."""
_JITTER = 1e-9
_REACH = 3.5
"""The grid reaches this many standard deviations beyond each center."""


def grid_around(basis: Basis, points: int, reach: float = _REACH) -> Tensor:
    """(..., points^d, d). It moves with the basis, so that gradients are those of the numbers computed."""
    low, high = _ends(basis, reach)
    steps = torch.linspace(0, 1, points, dtype=low.dtype, device=low.device)
    unit = torch.cartesian_prod(*[steps] * low.shape[-1]).view(-1, low.shape[-1])
    return low[..., None, :] + (high - low)[..., None, :] * unit


def grid_gram(kernel: Kernel, basis: Basis, grid: Tensor, jitter: float = _JITTER) -> Tensor:
    covariance = kernel(grid)
    ridge = torch.diag_embed(
        jitter * covariance.diagonal(dim1=-2, dim2=-1).mean(-1, keepdim=True).expand(covariance.shape[:-1])
    )
    white = torch.linalg.solve_triangular(
        torch.linalg.cholesky(covariance + ridge), basis(grid).to(grid), upper=False
    )
    return white.mT @ white


@dataclass(frozen=True)
class GridRule(GramRule[Kernel, Basis]):
    basis_type: type[Basis] = Basis
    min_ratio: float = 0.5

    is_numerical = True

    def gram_terms(self, n_basis: int, n_features: int) -> int:
        # This also keeps batches of draws small, each of which has a kernel matrix of its own.
        return n_basis**2 * n_features if n_basis == 1 else POINTS[n_features] ** (2 * n_features)

    def basis(self, kernel: Kernel, centers: Tensor, widths: Tensor, **further: Tensor) -> Basis:
        return unit_height(self.basis_type, centers, widths, **further)

    def check_features(self, n_features: int) -> None:
        if n_features not in POINTS:
            raise ValueError(
                f"Inner products on a grid work in up to three dimensions, not {n_features}. Use basis='kernel', "
                "or a kernel with a closed form or a spectral density."
            )

    def inner_products(self, kernel: Kernel, basis: Basis) -> InnerProducts:
        self.check_features(basis.centers.shape[-1])
        points = POINTS[basis.centers.shape[-1]]
        correlation, log_norm, finite = from_gram(
            grid_gram(kernel, basis, grid_around(basis, points)).to(basis.centers)
        )
        return InnerProducts(correlation, log_norm, finite & _is_resolved(basis, points))

    @torch.no_grad()
    def check(self, kernel: Kernel, basis: Basis) -> None:
        d = basis.centers.shape[-1]
        self.check_features(d)
        GramRule.check(replace(self, min_ratio=0), kernel, basis)
        if not _is_resolved(basis, POINTS[d]).all():
            raise ValueError(
                f"The grid, of {POINTS[d]} points along each axis, is too coarse for the narrowest basis function "
                "across the span of all. Use fewer or wider ones, a longer lengthscale, or basis='kernel'."
            )

        def norms(more_points: float, reach: float, jitter: float) -> Tensor:
            grid = grid_around(basis, math.ceil(more_points ** (1 / d) * POINTS[d]), reach)
            try:
                return grid_gram(kernel, basis, grid, jitter).diagonal(dim1=-2, dim2=-1)
            except torch.linalg.LinAlgError:
                raise ValueError(
                    "The kernel is not positive definite on a grid around the basis functions, which reaches "
                    "beyond the data. Use basis='kernel', which needs no grid."
                ) from None

        usual, finer = norms(1, _REACH, _JITTER), norms(2, _REACH, _JITTER / 10)
        # A function that the kernel cannot make is held up by the jitter alone, and its norm follows that.
        wide = [norms(1, reach, _JITTER / 10) / norms(1, reach, _JITTER) for reach in (3 * _REACH, 30 * _REACH)]
        if max(ratio.max() for ratio in [finer / usual, *wide]) > 3:
            raise ValueError(
                "A basis function lies outside the kernel's RKHS: its norm grows without limit as the grid is "
                "refined. It may be too narrow or too rough for so smooth a kernel, or lack a symmetry that the "
                "kernel demands, as a plain bump does under a periodic kernel. basis='kernel' suits any kernel."
            )
        if (change := float((finer / usual - 1).abs().max())) > TOLERANCE:
            raise ValueError(
                f"The inner products on the grid have not converged: a finer grid changes a norm by {change:.0%}. "
                "Use wider basis functions, basis='kernel', or a kernel with a closed form or a spectral density."
            )


def _ends(basis: Basis, reach: float) -> tuple[Tensor, Tensor]:
    centers, margin = basis.centers.double(), reach * basis.sigma.double().sqrt()
    return (centers - margin).amin(-2), (centers + margin).amax(-2)


def _is_resolved(basis: Basis, points: int) -> Tensor:
    """A function between the grid's points would seem to have no norm at all."""
    low, high = _ends(basis, _REACH)
    return ((high - low) / (points - 1) <= 1.25 * basis.sigma.amin(-2).sqrt()).all(-1)
