"""A Gabor basis: Gaussians times cosines, each with a learned frequency. It uses public names alone."""

import pyro.distributions as dist
import torch

from pyro_msgp import Basis, GaussianKernel, Parameter, register_pair


def frequency_prior(scales):
    """Around two radians for each standard deviation of a cell."""
    return dist.LogNormal((2 / scales.cell).log(), 1.0)


class GaborBasis(Basis):
    """uᵢ(x) = exp(−½ Σ (x − centers[i])² / sigma[i]) · cos(Σ frequency[i] · (x − centers[i]))"""

    parameters = (*Basis.parameters, Parameter("frequency", ("basis", "feature"), frequency_prior, x_power=-1))

    def evaluate(self, x):
        offset = x[:, None] - self.centers
        return torch.exp(-0.5 * (offset**2 / self.sigma).sum(-1)) * torch.cos((self.frequency * offset).sum(-1))


def inner_product(kernel, basis):
    """The integral of ûᵢ ûⱼ over the spectral density. Each û is two Gaussians, at ± the frequency."""
    sigma, own = basis.sigma, kernel.lengthscale**2
    total, gap = sigma[:, None] + sigma - own, basis.centers[:, None] - basis.centers
    pull, energy = sigma * basis.frequency, sigma * basis.frequency**2
    size = torch.log(sigma[:, None] * sigma / (total * own)) - energy[:, None] - energy
    terms = (
        torch.exp(0.5 * (size + (both**2 - gap**2) / total).sum(-1)) * torch.cos((both * gap / total).sum(-1))
        for both in (pull[:, None] + pull, pull[:, None] - pull)
    )
    return sum(terms) / (2 * kernel.variance)


register_pair(GaussianKernel, GaborBasis, inner_product, min_ratio=0.5)
