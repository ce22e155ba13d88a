"""(kernel, basis) pairs: the only place where the rest of the library learns about either."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .basis import Basis
from .kernels import Kernel


class InnerProducts(NamedTuple):
    """G[i,j] = correlation[i,j] · exp(log_norm[i] + log_norm[j]), a form that cannot overflow."""

    correlation: Tensor
    """(..., m, m), with a unit diagonal."""
    log_norm: Tensor
    """(..., m)"""
    permitted: Tensor
    """(...). Where it is false some norm is infinite, and the other fields are finite placeholders."""


class Pair(ABC):
    """The RKHS inner products and the permitted widths of one kind of basis under one kind of kernel.

    The concrete methods serve bases with a width in each dimension, permitted above ``min_ratio``.
    """

    min_ratio: float = 0.0
    """Widths must exceed ``min_ratio`` · lengthscale²."""

    @abstractmethod
    def inner_products(self, kernel: Any, basis: Any) -> InnerProducts: ...

    @abstractmethod
    def check(self, kernel: Any, basis: Any) -> None:
        """Raise a ``ValueError`` that says why, if a basis function lies outside the RKHS."""

    @abstractmethod
    def basis(self, centers: Tensor, sigma: Tensor) -> Basis:
        """The basis functions with these parameters and a peak of 1."""

    def width_shape(self, n_basis: int, n_features: int) -> tuple[int, ...]:
        """The shape of ``log_width``."""
        return (n_basis, n_features)

    def sigma(self, kernel: Kernel, log_width: Tensor) -> Tensor:
        """Permitted widths from any real numbers. Zero gives the kernel's own width."""
        # Beyond this range the width would round onto its bound, or overflow.
        limit = -math.log(16 * torch.finfo(log_width.dtype).eps)
        excess = log_width.clamp(-limit, 2 * limit).exp()
        return self.kernel_sigma(kernel, log_width) * (self.min_ratio + (1 - self.min_ratio) * excess)

    def log_width(self, kernel: Kernel, sigma: Tensor) -> Tensor:
        """The inverse of ``sigma``."""
        return ((sigma / self.kernel_sigma(kernel, sigma) - self.min_ratio) / (1 - self.min_ratio)).log()

    def kernel_sigma(self, kernel: Kernel, like: Tensor) -> Tensor:
        """lengthscale², shaped (..., 1, d) to broadcast against widths."""
        return kernel.lengthscale.to(like).square()[..., None, :]

    def report(self, kernel: Kernel, sigma: Tensor) -> dict[str, Tensor]:
        """The quantities (..., m, d) that describe the widths to the user."""
        return {"sigma": sigma, "sigma_ratio": sigma / self.kernel_sigma(kernel, sigma)}


_PAIRS: dict[tuple[type, type], Pair] = {}


def add_pair(kernel_type: type[Kernel], basis_type: type[Basis], pair: Pair) -> None:
    _PAIRS[kernel_type, basis_type] = pair


def find_pair(kernel_type: type, basis_type: type) -> Pair:
    # Exact types only: a subclass may change the formula, and would then inherit wrong inner products.
    if (kernel_type, basis_type) not in _PAIRS:
        known = ", ".join(f"({kernel.__name__}, {basis.__name__})" for kernel, basis in _PAIRS)
        raise TypeError(
            f"No inner product is known for ({kernel_type.__name__}, {basis_type.__name__}). "
            f"The supported (kernel, basis) pairs are: {known}."
        )
    return _PAIRS[kernel_type, basis_type]


def inner_products(kernel: Kernel, basis: Basis, *, validate: bool) -> InnerProducts:
    pair = find_pair(type(kernel), type(basis))
    kernel._check_features(basis.centers.shape[-1])
    if validate:
        kernel._check_values()
        pair.check(kernel, basis)
    return pair.inner_products(kernel, basis)


def gram(kernel: Kernel, basis: Basis) -> Tensor:
    """The inner products G[i,j] = ⟨uᵢ, uⱼ⟩ in the kernel's RKHS, of shape (..., m, m).

    For Gaussians of unit area, G = U_Ψ / c with U_Ψ[i,j] = g(vᵢ, vⱼ, σᵢ + σⱼ − σ). It is the precision
    matrix of the weights. A width that the kernel does not permit raises a ``ValueError``.
    """
    correlation, log_norm, _ = inner_products(kernel, basis, validate=True)
    return correlation * (log_norm[..., :, None] + log_norm[..., None, :]).exp()


def correlation_factor(correlation: Tensor, jitter: float) -> Tensor:
    """The Cholesky factor of ``correlation`` + jitter · I.

    A failure raises torch's ``LinAlgError``, which Pyro's NUTS counts as a divergence.
    """
    identity = torch.eye(correlation.shape[-1], dtype=correlation.dtype, device=correlation.device)
    return torch.linalg.cholesky(correlation.add(identity, alpha=jitter))
