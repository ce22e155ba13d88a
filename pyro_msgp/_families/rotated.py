"""Gaussian basis functions with full covariance matrices, under the Gaussian kernel."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._core.inputs import as_float
from .._core.parameter import Values
from .._rkhs.basis import CENTERS, COVARIANCE, Basis, Expansion, as_centers
from .._rkhs.gram import GramRule, InnerProducts, add_rule, find_rule, require_finite_basis
from .._rkhs.kernel import Kernel
from .._runtime.checks import one_of
from .energies import dense_energy, diagonal_energy
from .gaussian import GaussianKernel, GaussianRule, from_energy, in_lengthscales

MAX_TURNING = 10
"""Where lengthscales tell which inputs matter, rotation is among at most this many."""
_LIMIT = 12.0
"""On the entries of ``log_width``. Beyond it, rounding in a wide direction would swamp a narrow one."""


class RotatedBasis(Basis):
    """m Gaussians, each with its own center and its own covariance matrix.

    The Gaussian kernel permits those for which covariance − diag(lengthscale²)/2 is positive definite.

    Args:
        centers: (..., m, d), in the units of x.
        covariance: (..., m, d, d), or broadcastable to it. Its diagonal is the attribute ``sigma``.
        scale: "area" for normal densities; "height" for a peak of 1.

    Example:
        >>> basis = RotatedBasis([[0.0, 0.0]], covariance=[[1.0, 0.8], [0.8, 1.0]], scale="height")
        >>> basis([[1.0, 1.0], [1.0, -1.0]]).numpy().round(2)
        array([[0.57],
               [0.01]])
    """

    parameters = (CENTERS, COVARIANCE)

    def __init__(self, centers: ArrayLike, covariance: ArrayLike, scale: str = "area") -> None:
        self._assign({"centers": centers, "covariance": covariance})
        self.scale = one_of("scale", scale, ("area", "height"))

    def _assign(self, values: Mapping[str, ArrayLike]) -> None:
        centers = as_centers(values["centers"])
        covariance, (m, d) = as_float(values["covariance"], "covariance").to(centers), centers.shape[-2:]
        if covariance.shape[-2:] != (d, d) or covariance.shape[-3:-2] not in [(), (1,), (m,)]:
            raise ValueError(f"covariance must have shape (..., {m}, {d}, {d}); got {tuple(covariance.shape)}.")
        self.centers, self.sigma = torch.broadcast_tensors(centers, covariance.diagonal(dim1=-2, dim2=-1))
        self.covariance = covariance.expand(*self.centers.shape, d)
        # The inputs among which the covariance may be other than diagonal.
        self._turning = list(range(d))

    @classmethod
    def from_unconstrained(
        cls, kernel: Kernel, centers: ArrayLike, log_width: ArrayLike, scale: str = "area"
    ) -> Self:
        """A basis at ``centers`` (..., m, d) that ``kernel`` permits, for any real ``log_width``.

        With inputs in lengthscales, covariance = (I + exp A)/2 for a symmetric A. ``log_width`` has the shape
        (..., m, d(d + 1)/2), and holds A's diagonal, and then √2 times its upper triangle, row by row.
        ``scale`` is as for the class.
        """
        centers = as_centers(centers)
        log_width, d = as_float(log_width, "log_width").to(centers), centers.shape[-1]
        kernel.check_features(d)
        rule = find_rule(type(kernel), cls)
        if log_width.shape[-2:] != (shape := rule.width_shape(*centers.shape[-2:])):
            raise ValueError(f"log_width must end in the shape {shape}; got {tuple(log_width.shape)}.")
        return cls(centers, rule.widths(kernel, log_width), scale)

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


def inverse_and_log_determinant(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Through the Cholesky factor, whose accuracy does not depend on the units of the inputs."""
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    root = torch.linalg.solve_triangular(torch.linalg.cholesky(matrices), identity, upper=False)
    return root.mT @ root, -2 * root.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def _inverse(matrices: Tensor) -> Tensor:
    return inverse_and_log_determinant(matrices)[0]


@dataclass(frozen=True)
class RotatedRule(GramRule[Kernel, RotatedBasis]):
    """``GaussianRule`` with determinants in place of products, and Tᵢ = exp Aᵢ for a symmetric Aᵢ.

    With independent normal ``log_width``, the prior of Aᵢ is the same in every direction and for every order of
    the columns, which that of a Cholesky factor is not.
    """

    turning: tuple[int, ...] | None = None
    """The inputs among which basis functions rotate; by default all."""

    basis_type = RotatedBasis
    widths_parameter = COVARIANCE
    min_ratio = 0.5

    @property
    def aligned(self) -> GramRule:
        return GaussianRule()

    def chooses_inputs(self, n_features: int) -> bool:
        return n_features > MAX_TURNING

    def for_inputs(self, lengthscales: Tensor) -> "RotatedRule":
        if not self.chooses_inputs(len(lengthscales)) or lengthscales.max() < 1.001 * lengthscales.min():
            return self
        return type(self)(tuple(sorted(lengthscales.argsort()[:MAX_TURNING].tolist())))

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
        require_finite_basis(basis.centers, basis.covariance)
        relative = basis.covariance / self._units(kernel, basis.sigma)
        if not torch.allclose(relative, relative.mT, atol=1e-5 * float(relative.detach().abs().max())):
            raise ValueError("Every covariance matrix must be symmetric.")
        narrow = (torch.linalg.eigvalsh(relative)[..., 0] <= self.min_ratio).nonzero()
        if len(narrow):
            raise ValueError(
                f"Basis function {narrow[0, -1].item()} is too narrow in some direction: covariance − "
                f"{self.min_ratio:g} · diag(lengthscale²) must be positive definite, or the norm is infinite. "
                "Widen it, shorten the lengthscale, or use RotatedBasis.from_unconstrained."
            )

    def basis(self, kernel: Kernel, centers: Tensor, widths: Tensor, **further: Tensor) -> RotatedBasis:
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
        return self._units(kernel, log_width[..., :d]) * (
            (1 - self.min_ratio) / 2 * (t + t.mT) + self.min_ratio * identity
        )

    def log_width(self, kernel: Kernel, widths: Tensor) -> Tensor:
        d = widths.shape[-1]
        identity = torch.eye(d, dtype=widths.dtype, device=widths.device)
        excess = widths / self._units(kernel, widths[..., 0]) - self.min_ratio * identity
        values, vectors = torch.linalg.eigh(excess / (1 - self.min_ratio))
        logarithm = vectors * values.log()[..., None, :] @ vectors.mT
        rows, columns = self._upper(d, widths.device)
        return torch.cat([logarithm.diagonal(dim1=-2, dim2=-1), 2**0.5 * logarithm[..., rows, columns]], -1)

    def from_sigma(self, sigma: Tensor) -> Tensor:
        return torch.diag_embed(sigma) if sigma.ndim == 2 else sigma

    def report(self, kernel: Kernel, widths: Tensor) -> Values:
        return super().report(kernel, widths.diagonal(dim1=-2, dim2=-1)) | {"covariance": widths}

    def _turning(self, n_features: int) -> list[int]:
        return list(range(n_features) if self.turning is None else self.turning)

    def _upper(self, n_features: int, device: torch.device) -> Tensor:
        turning = torch.tensor(self._turning(n_features), device=device)
        return turning[torch.triu_indices(len(turning), len(turning), 1, device=device)]

    def _units(self, kernel: Kernel, like: Tensor) -> Tensor:
        lengthscale = kernel.lengthscale.to(like)[..., None, :]
        return lengthscale[..., :, None] * lengthscale[..., None, :]


add_rule(GaussianKernel, RotatedRule())
