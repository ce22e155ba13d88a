"""Rotated Gaussians under the Gaussian kernel."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .energies import dense_energy, diagonal_energy
from .gaussian_pair import GaussianPair, from_energy, in_lengthscales
from .kernels import Kernel
from .pairs import InnerProducts, Pair, require_finite
from .rotated_basis import RotatedBasis

MAX_TURNING = 10
"""Where lengthscales tell which inputs matter, rotation is among at most this many."""

_LIMIT = 12.0
"""On the entries of ``log_width``. Beyond it, rounding in a wide direction would swamp a narrow one."""


@dataclass(frozen=True)
class RotatedPair(Pair):
    """``GaussianPair`` with determinants in place of products, and Tᵢ = exp Aᵢ for a symmetric Aᵢ.

    With independent normal ``log_width``, the prior of Aᵢ is the same in every direction and for every order of
    the columns, which that of a Cholesky factor is not.
    """

    turning: tuple[int, ...] | None = None
    """The inputs among which basis functions rotate; by default all."""

    basis_type = RotatedBasis
    width_key = "covariance"
    min_ratio = 0.5

    @property
    def aligned(self) -> Pair:
        return GaussianPair()

    def for_inputs(self, lengthscales: Tensor) -> "RotatedPair":
        if len(lengthscales) <= MAX_TURNING or lengthscales.max() < 1.001 * lengthscales.min():
            return self
        return RotatedPair(tuple(sorted(lengthscales.argsort()[:MAX_TURNING].tolist())))

    def gram_terms(self, n_basis: int, n_features: int) -> int:
        return n_basis**2 * max(n_features, len(self._turning(n_features)) ** 2)

    def width_shape(self, n_basis: int, n_features: int) -> tuple[int, int]:
        return (n_basis, n_features + math.comb(len(self._turning(n_features)), 2))

    def inner_products(self, kernel: Kernel, basis: RotatedBasis) -> InnerProducts:
        v, ratio = in_lengthscales(kernel, basis)
        unit = basis._split(kernel.lengthscale.to(v)[..., None, :].expand_as(v))[0]
        (turned, plain), ratio = basis._split(v), basis._split(ratio)[1]
        identity = torch.eye(turned.shape[-1], dtype=v.dtype, device=v.device)
        block = basis._block() / (unit[..., :, None] * unit[..., None, :])

        valid = (torch.linalg.cholesky_ex(2 * block.detach() - identity).info == 0) & (ratio > 0.5).all(-1)
        block, ratio = (
            torch.where(valid[..., None, None], block, identity),
            torch.where(valid[..., None], ratio, 1),
        )
        energy = dense_energy(turned, 2 * block - identity)
        log_size = 2 * torch.linalg.cholesky(block).diagonal(dim1=-2, dim2=-1).log().sum(-1)
        if plain.shape[-1]:
            energy, log_size = energy + diagonal_energy(plain, 2 * ratio - 1), log_size + ratio.log().sum(-1)
        return from_energy(kernel, basis, energy, log_size, valid.all(-1))

    def check(self, kernel: Kernel, basis: RotatedBasis) -> None:
        require_finite(basis.centers, basis.covariance)
        relative = basis.covariance / self._units(kernel, basis.sigma)
        if not torch.allclose(relative, relative.mT, atol=1e-5 * float(relative.detach().abs().max())):
            raise ValueError("Every covariance matrix must be symmetric.")
        narrow = (torch.linalg.eigvalsh(relative)[..., 0] <= 0.5).nonzero()
        if len(narrow):
            raise ValueError(
                f"Basis function {narrow[0, -1].item()} is too narrow in some direction: covariance − "
                "diag(lengthscale²)/2 must be positive definite, or the norm is infinite. Widen it, shorten the "
                "lengthscale, or use RotatedBasis.from_unconstrained."
            )

    def basis(self, kernel: Kernel, centers: Tensor, widths: Tensor) -> RotatedBasis:
        basis = RotatedBasis(centers, widths, scale="height")
        basis._turning = self._turning(centers.shape[-1])
        return basis

    def widths(self, kernel: Kernel, log_width: Tensor) -> Tensor:
        size = log_width.shape[-1]
        d = math.isqrt(2 * size) if self.turning is None else size - math.comb(len(self.turning), 2)
        turning, (rows, columns) = self._turning(d), self._upper(d, log_width.device)
        log_width = log_width.clamp(-_LIMIT, _LIMIT)
        place = rows.new_zeros(d, d).diagonal_scatter(torch.arange(d, device=rows.device))
        place[rows, columns] = place[columns, rows] = torch.arange(d, size, device=rows.device)
        entries = torch.cat([log_width[..., :d], log_width[..., d:] * 0.5**0.5], -1)
        t = torch.linalg.matrix_exp(entries[..., place[turning][:, turning]])
        identity = torch.eye(d, dtype=t.dtype, device=t.device)
        if len(turning) < d:
            chosen = identity[turning]
            t = chosen.mT @ t @ chosen + torch.diag_embed(log_width[..., :d].exp() * (1 - chosen.sum(0)))
        return self._units(kernel, log_width[..., :d]) * (0.25 * (t + t.mT) + 0.5 * identity)

    def log_width(self, kernel: Kernel, widths: Tensor) -> Tensor:
        d = widths.shape[-1]
        identity = torch.eye(d, dtype=widths.dtype, device=widths.device)
        values, vectors = torch.linalg.eigh(2 * widths / self._units(kernel, widths[..., 0]) - identity)
        logarithm = vectors * values.log()[..., None, :] @ vectors.mT
        rows, columns = self._upper(d, widths.device)
        return torch.cat([logarithm.diagonal(dim1=-2, dim2=-1), 2**0.5 * logarithm[..., rows, columns]], -1)

    def from_sigma(self, sigma: Tensor) -> Tensor:
        return torch.diag_embed(sigma) if sigma.ndim == 2 else sigma

    def report(self, kernel: Kernel, widths: Tensor) -> dict[str, Tensor]:
        return super().report(kernel, widths.diagonal(dim1=-2, dim2=-1)) | {"covariance": widths}

    def _turning(self, n_features: int) -> list[int]:
        return list(range(n_features) if self.turning is None else self.turning)

    def _upper(self, n_features: int, device: torch.device) -> Tensor:
        turning = torch.tensor(self._turning(n_features), device=device)
        return turning[torch.triu_indices(len(turning), len(turning), 1, device=device)]

    def _units(self, kernel: Kernel, like: Tensor) -> Tensor:
        lengthscale = kernel.lengthscale.to(like)[..., None, :]
        return lengthscale[..., :, None] * lengthscale[..., None, :]
