"""Kernels that are given by a spectral density, and their inner products with any profile.

In one dimension, ⟨uᵢ, uⱼ⟩ = (1/π) ∫₀^∞ Re(ûᵢ conj ûⱼ) / S dω. Each pair gets the same number of Gauss nodes, up to
the frequency where its integrand has died away. So the work is a fixed graph, whatever the widths.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core.parameter import one_by_one
from .._rkhs.basis import LOG_FLOOR, Basis
from .._rkhs.gram import GramRule, InnerProducts, add_rule, product_over_dimensions, symmetric
from .._rkhs.kernel import Kernel
from .gaussian import GaussianBasis, in_lengthscales, unit_height
from .matern import MaternKernel
from .profiles import HIGHEST, has_profile, transform_of
from .spectra import FINEST, MESHES, Mesh, correlation_at, gauss_legendre, mass

NODES = 48, 96, 192, 384
"""A model takes the first that is right to ``_AIM``. Where 1/S is a polynomial, that is the first of all."""

TOLERANCE = 1e-3
"""Inner products that a finer rule changes by more than this share of the norms are refused."""

_AIM = 1e-6
FINER = 4 * NODES[-1]
_PROBES = 32
_NEGLIGIBLE, _CONVERGED = 1e-13, 1e-4
"""Shares of an integrand's peak: where the nodes end, and what it must fall to before the probes do."""


class SpectralKernel(Kernel):
    """A stationary kernel of which you write only ``spectral_density``; in several dimensions, a product.

    A subclass works at once with ``GaussianBasis``, and with any basis that is given by a ``profile``. If narrow
    Gaussians have infinite norm under it, as when the density falls like a Gaussian, set the class attribute
    ``min_ratio``: widths then stay above that share of lengthscale².

    Args:
        lengthscale, variance, parameters: As for ``Kernel``.

    Example:
        >>> class Cauchy(SpectralKernel):
        ...     def spectral_density(self, omega):
        ...         return torch.exp(-omega)
        >>> Cauchy(1.0)([[0.0]], [[1.0], [2.0]]).numpy().round(2)
        array([[0.5, 0.2]])
    """

    min_ratio = 0.0
    known_stationary = True

    def __init_subclass__(cls) -> None:
        for basis_type in (GaussianBasis, Basis):
            add_rule(cls, SpectralRule(basis_type, cls.min_ratio))

    def spectral_density(self, omega: Tensor) -> Tensor:
        """S(ω) for a lengthscale of 1, at a vector ``omega`` ≥ 0 in radians. Any constant factor will do."""
        raise NotImplementedError(f"{type(self).__name__} must define spectral_density(omega).")

    def correlation(self, x: Tensor, other: Tensor) -> Tensor:
        return correlation_at(self.spectral_density, (x[:, None] - other).double()).prod(-1).to(x)


@dataclass(frozen=True)
class SpectralRule(GramRule[Kernel, Basis]):
    """The kernel keeps the sizes of the two quadratures, as ``_nodes`` and ``_mesh``."""

    basis_type: type[Basis]
    min_ratio: float = 0.0
    is_numerical, batch = True, 1

    def takes(self, basis_type: type[Basis]) -> bool:
        return has_profile(basis_type)

    def basis(self, kernel: Kernel, centers: Tensor, widths: Tensor, **further: Tensor) -> Basis:
        return unit_height(self.basis_type, centers, widths)

    def gram_terms(self, n_basis: int, n_features: int) -> int:
        return n_basis**2 * n_features * NODES[-1] // 2

    def inner_products(self, kernel: Kernel, basis: Basis) -> InnerProducts:
        v, ratio = torch.broadcast_tensors(*in_lengthscales(kernel, basis))
        nodes = getattr(kernel, "_nodes", NODES[-1])
        grams = self._grams(kernel, v.double().mT, ratio.double().mT, nodes)
        if getattr(kernel, "_is_normalized", True):
            grams = grams * self.mass(kernel)[..., None, None, None]
        return product_over_dimensions(grams.to(v), kernel, (ratio > 0).all(-1).all(-1), basis._log_height())

    def mass(self, kernel: Kernel, mesh: Mesh | None = None) -> Tensor:
        """The variance of a kernel with the density as it was written."""
        shape = kernel.values_batch_shape() if _further_batch(kernel) else ()
        mesh = mesh or Mesh(*getattr(kernel, "_mesh", MESHES[-1]))
        return mass(partial(density_of, kernel), kernel.lengthscale.new_zeros(shape), mesh)

    def unnormalized(self, kernel: Kernel, n_features: int) -> tuple[Kernel, Tensor | float]:
        return kernel.with_values(_is_normalized=False), self.mass(kernel) ** n_features

    @torch.no_grad()
    def prepared(self, kernel: Kernel) -> Kernel:
        """With as few nodes as serve pairs of all widths and distances, also under somewhat other parameters."""
        options = {"dtype": torch.float64, "device": kernel.lengthscale.device}
        narrow, wider, distance = torch.cartesian_prod(
            self.min_ratio + torch.logspace(-3, 2, 6, **options),
            torch.tensor([1.0, 30.0], **options),
            torch.logspace(0, 2, 12, **options),
        ).mT
        sigma = torch.stack([narrow, narrow * wider], -1)
        centers = torch.stack([0 * narrow, distance * sigma.sum(-1).sqrt()], -1)
        # A Matérn density is a polynomial's inverse at ν = 1.5, but not where a sampler takes ν from there.
        further = {p.name: getattr(kernel, p.name) for p in kernel.declared_parameters()[2:]}
        moved = [
            kernel.with_values(**{name: factor * value for name, value in further.items()})
            for factor in ((1.0, 1.13, 0.9, 1.07, 0.96) if further else (1.0,))
        ]
        masses = torch.stack([torch.stack([self.mass(each, mesh) for mesh in MESHES]) for each in moved])
        errors = (masses / masses[:, -1:] - 1).nan_to_num(0).abs().amax(0)
        mesh = next(mesh for mesh, error in zip(MESHES, errors, strict=True) if error < 10 * _AIM)
        grams = [partial(self._grams, each, centers, sigma) for each in moved[:2]]
        finer = [gram(FINER) for gram in grams]
        for nodes in NODES:
            if all(_difference(gram(nodes), fine) < _AIM for gram, fine in zip(grams, finer, strict=True)):
                break
        return kernel.with_values(_nodes=nodes, _mesh=tuple(mesh))

    @torch.no_grad()
    def check(self, kernel: Kernel, basis: Basis) -> None:
        GramRule.check(self, kernel, basis)
        name, ratio = type(kernel).__name__, in_lengthscales(kernel, basis)[1]
        if not (change := float((self.mass(kernel, FINEST) / self.mass(kernel) - 1).abs().max())) < TOLERANCE:
            raise ValueError(
                f"The spectral density of {name} cannot be normalized: a finer rule changes its integral by "
                f"{change:.2%}. It must be positive and fall faster than 1/ω. If it has a very narrow peak, widen "
                "that, or give the kernel a closed form."
            )
        if not self.inner_products(kernel, basis).permitted.all():
            raise ValueError(
                f"The integral of |û|²/S diverges for a basis function of sigma = {float(ratio.min()):.3g} · "
                f"lengthscale², so that lies outside the RKHS of {name}: the spectral density falls faster than "
                "the function's spectrum, or is not positive. Use wider or smoother basis functions, and set the "
                "kernel's min_ratio so that models keep to them; or use basis='kernel'."
            )
        if (change := self.error(kernel, basis)) > TOLERANCE:
            raise ValueError(
                f"The quadrature cannot resolve the spectral density of {name} for these basis functions: a finer "
                f"rule changes an inner product by {change:.2%} of the norms. 1/S has too sharp a feature. Use "
                "wider basis functions or basis='kernel', or register a closed form."
            )

    def error(self, kernel: Kernel, basis: Basis) -> float:
        """How far a finer rule moves the inner products of the widest and the narrowest functions."""
        v, ratio = (each.double().mT for each in torch.broadcast_tensors(*in_lengthscales(kernel, basis)))
        order = ratio.argsort(-1)
        ends = order if order.shape[-1] <= 24 else torch.cat([order[..., :16], order[..., -8:]], -1)
        gram = partial(self._grams, kernel, v.take_along_dim(ends, -1), ratio.take_along_dim(ends, -1))
        return _difference(gram(getattr(kernel, "_nodes", NODES[-1])), gram(FINER))

    def _grams(self, kernel: Kernel, centers: Tensor, sigma: Tensor, nodes: int) -> Tensor:
        """(..., m, m) under the density as it was written, from (..., m) in lengthscales. NaN if it diverges."""
        m, std = sigma.shape[-1], sigma.clamp(min=1e-300).sqrt()
        highest, converges = self._highest_frequency(kernel, std.detach())
        i, j = torch.triu_indices(m, m, device=sigma.device)
        top = (2 / (highest[..., i] ** -2 + highest[..., j] ** -2)).sqrt()[..., None]
        steps, weights = map(top.new_tensor, gauss_legendre(nodes))
        omega, gap = top * steps, (centers[..., i] - centers[..., j])[..., None]
        # Farther apart the nodes cannot follow the cosine, and the functions have no overlap to speak of.
        is_near = gap.detach().abs() * top < 3.6 * nodes - 85
        phase, log_density = omega * torch.where(is_near, gap, 0.0), density_of(kernel, omega).log()
        if self.basis_type is GaussianBasis:
            exponent = -0.5 * (sigma[..., i] + sigma[..., j])[..., None] * omega.square() - log_density
            terms, factor = exponent.clamp(min=LOG_FLOOR).exp() * phase.cos(), 2.0
        else:
            one, other = (transform_of(self.basis_type)(omega * std[..., k, None]) for k in (i, j))
            terms = sum(a * b for a, b in zip(one, other, strict=True)) * phase.cos()
            if len(one) > 1:
                terms = terms + (one[1] * other[0] - one[0] * other[1]) * phase.sin()
            terms, factor = terms * (-log_density).exp(), 1 / math.pi
        pairs = factor * std[..., i] * std[..., j] * (top * is_near)[..., 0] * (terms @ weights)
        return torch.where(converges[..., None], symmetric(pairs, m), math.nan)

    @torch.no_grad()
    def _highest_frequency(self, kernel: Kernel, std: Tensor) -> tuple[Tensor, Tensor]:
        """Where the integrand of each function's norm has died away, and whether it does."""
        transform = None if self.basis_type is GaussianBasis else transform_of(self.basis_type)
        end = HIGHEST if transform is None else 0.99 * transform.end
        t = torch.logspace(0, math.log10(end), _PROBES, dtype=std.dtype, device=std.device)
        log_power = -t.square() if transform is None else sum(part.square() for part in transform(t)).log()  # type: ignore[union-attr]
        density = density_of(kernel, t / std[..., None])
        # Where S has underflowed there is nothing to go by.
        known = density > 1e-300
        size = torch.where(known, log_power + t.log() - density.log(), -math.inf)
        size = size - size.amax(-1, keepdim=True)

        def last(chosen: Tensor) -> Tensor:
            return torch.where(chosen, t, 1.0).amax(-1)

        furthest = last(known)
        highest = (last(size > math.log(_NEGLIGIBLE)) * t[1]).minimum(furthest)
        return highest / std, last(size > math.log(_CONVERGED)) < furthest


def density_of(kernel: Any, omega: Tensor) -> Tensor:
    """S at frequencies whose leading dimensions are the kernel's batch, with any number after those."""
    batch = _further_batch(kernel)
    if not batch:
        return kernel.spectral_density(omega.flatten()).view(omega.shape)

    def of_one(member: Any, row: Tensor) -> Tensor:
        return member.spectral_density(row[0])

    shape = kernel.values_batch_shape()
    rows = omega.reshape(*omega.shape[: len(shape)], 1, -1)
    return one_by_one(of_one, kernel, rows).view(*shape, *omega.shape[len(shape) :])


def _further_batch(kernel: Kernel) -> bool:
    """Whether the members of a batch differ in more than their lengthscale and variance."""
    return any(getattr(kernel, p.name).ndim > len(p.axes) for p in kernel.declared_parameters()[2:])


def _difference(gram: Tensor, finer: Tensor) -> float:
    """The largest, as a share of the norms. Those that do not exist are left out."""
    norms = finer.diagonal(dim1=-2, dim2=-1).sqrt()
    return float(((gram - finer) / (norms[..., None] * norms[..., None, :])).nan_to_num(0).abs().max())


add_rule(MaternKernel, SpectralRule(Basis))
