"""Copies of the kernel itself as a basis: the usual sparse GP, for any kernel."""

import torch
from torch import Tensor

from .._rkhs.basis import Basis, Expansion, Layer
from .._rkhs.gram import GramRule, InnerProducts, add_rule, from_gram
from .._rkhs.kernel import Kernel
from .gaussian import GaussianBasis, GaussianKernel
from .matern import MaternKernel
from .rational import RationalQuadraticKernel


class SectionBasis(Basis):
    """uᵢ = k(·, centers[i]) / variance."""

    def __init__(self, kernel: Kernel, centers: Tensor, sigma: Tensor) -> None:
        super().__init__(centers, sigma)
        self.kernel = kernel.with_values(variance=torch.ones_like(kernel.variance))
        self._gaussians = GaussianBasis(centers, sigma, "height") if type(kernel) is GaussianKernel else None

    def _values(self, x: Tensor) -> Tensor:
        return self.kernel(self.centers, x).mT

    def _expansion(self, origin: Tensor | None = None) -> Expansion | None:
        return None if self._gaussians is None else self._gaussians._expansion(origin)

    def _gaussian_precision(self) -> Tensor | None:
        return None if self._gaussians is None else self._gaussians._gaussian_precision()

    def _layers(self) -> list[Layer] | None:
        kernel, (centers, sigma) = self.kernel, (self.centers, self.sigma)
        ones = torch.ones_like(centers[..., 0])
        if type(kernel) is RationalQuadraticKernel:
            return [Layer("rational", centers, 1 / sigma, kernel.alpha[..., None] * ones)]
        if type(kernel) is MaternKernel:
            axes = torch.diag(centers.new_ones(centers.shape[-1]))
            return [
                Layer("matern", centers, axis * (2 * kernel.nu / sigma).sqrt(), kernel.nu * ones) for axis in axes
            ]
        return super()._layers()


class SectionRule(GramRule[Kernel, SectionBasis]):
    """By the reproducing property, ⟨k(·, v), k(·, v′)⟩ = k(v, v′)."""

    basis_type = SectionBasis
    has_widths, follows_kernel = False, True

    def gram_terms(self, n_basis: int, n_features: int) -> int:
        return n_basis**2

    def inner_products(self, kernel: Kernel, basis: SectionBasis) -> InnerProducts:
        return from_gram(basis.kernel(basis.centers) / kernel.variance[..., None, None])

    def basis(self, kernel: Kernel, centers: Tensor, widths: Tensor, **further: Tensor) -> SectionBasis:
        return SectionBasis(kernel, centers, widths)


add_rule(Kernel, SectionRule())
