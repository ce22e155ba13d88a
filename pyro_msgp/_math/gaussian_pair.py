"""Gaussian basis functions under the Gaussian kernel."""

import torch
from torch import Tensor

from .gaussian_basis import GaussianBasis
from .kernels import GaussianKernel
from .pairs import InnerProducts, Pair, add_pair


class GaussianPair(Pair):
    """⟨uᵢ, uⱼ⟩ = g(vᵢ, vⱼ, σᵢ + σⱼ − σ) / c, computed without the normal densities, which overflow.

    Measure inputs in lengthscales and let wᵢ = σᵢ/σ and tᵢ = 2wᵢ − 1. With products over dimensions,

        correlation[i,j] = ∏ (2tᵢ)^¼ (2tⱼ)^¼ (tᵢ + tⱼ)^-½ exp(−(vᵢ − vⱼ)² / (tᵢ + tⱼ))
        ‖uᵢ‖ = peak of uᵢ · variance^-½ ∏ (2wᵢ)^½ (2tᵢ)^-¼ 2^-¼
    """

    min_ratio = 0.5

    def inner_products(self, kernel: GaussianKernel, basis: GaussianBasis) -> InnerProducts:
        centers = basis.centers
        lengthscale = kernel.lengthscale.to(centers)[..., None, :]
        t = 2 * basis.sigma / lengthscale.square() - 1
        valid = t > 0
        t = torch.where(valid, t, 1.0)

        v = (centers - centers.detach()[..., :1, :]) / lengthscale
        total = t[..., :, None, :] + t[..., None, :, :]
        distance = (v[..., :, None, :] - v[..., None, :, :]).square() / total
        energy = distance.add(total.log(), alpha=0.5).sum(-1)
        # Normalizing by the computed diagonal makes it exactly 1.
        own = 0.5 * energy.diagonal(dim1=-2, dim2=-1)
        correlation = (own[..., :, None] + own[..., None, :] - energy).exp()

        log_volume = (0.5**0.5 * (t + 1)).log().sum(-1) - kernel.variance.to(centers).log()[..., None]
        log_norm = 0.5 * log_volume - own + basis._log_height()
        return InnerProducts(correlation, log_norm, valid.all(-1).all(-1))

    def check(self, kernel: GaussianKernel, basis: GaussianBasis) -> None:
        if not (basis.centers.isfinite().all() and basis.sigma.isfinite().all()):
            raise ValueError("The basis has a center or a width that is NaN or infinite.")
        bound = self.min_ratio * self.kernel_sigma(kernel, basis.sigma)
        sigma, bound = torch.broadcast_tensors(basis.sigma, bound)
        narrow = (sigma <= bound).nonzero()
        if len(narrow):
            index = tuple(narrow[0].tolist())
            raise ValueError(
                f"Basis function {index[-2]} has sigma = {sigma[index].item():.6g} in dimension {index[-1]}, "
                f"which is not above half the kernel's width, lengthscale²/2 = {bound[index].item():.6g}. "
                "So narrow a Gaussian has infinite norm under this kernel, and so prior density zero. "
                "Widen it (sigma is a variance), shorten the lengthscale, or use "
                "GaussianBasis.from_unconstrained."
            )

    def basis(self, centers: Tensor, sigma: Tensor) -> GaussianBasis:
        return GaussianBasis(centers, sigma, scale="height")


add_pair(GaussianKernel, GaussianBasis, GaussianPair())
