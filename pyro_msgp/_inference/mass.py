"""The sampler's metric: taken from the curvature at the mode, then adapted during warm-up."""

from typing import Any

import pyro
import torch
from pyro.infer.mcmc.adaptation import BlockMassMatrix
from torch import Tensor

from .lbfgs import value_and_gradient
from .target import Target

BLOCK = ("z",)
MAX_DENSE = 500
"""With more latent numbers than this, the metric is diagonal."""


def laplace_covariance(target: Target, point: Tensor) -> Tensor:
    """The inverse curvature at ``point``, bounded in flat directions; a vector beyond ``MAX_DENSE`` numbers.

    It takes differences of gradients, since the fast path has no second derivatives.
    """
    step = max(torch.finfo(block.dtype).eps for block in target.blocks.values()) ** 0.35
    step = max([step, *(100 * prior.support.resolution for prior in target.fixed_priors.values())])

    def log_density(z: Tensor) -> Tensor:
        with pyro.validation_enabled(False):
            return target.log_density(z, jacobian=True)

    def curvature_along(direction: Tensor) -> Tensor:
        ahead, behind = (value_and_gradient(log_density, point + sign * step * direction) for sign in (1, -1))
        return (behind[1] - ahead[1]) / (2 * step) if ahead and behind else direction

    if len(point) > MAX_DENSE:
        signs = torch.randint(2, (50, len(point)), device=point.device).to(point) * 2 - 1
        curvature = torch.stack([sign * curvature_along(sign) for sign in signs]).mean(0).abs()
        return 1 / curvature.maximum(_widest(target, curvature) ** -2)
    hessian = torch.stack([curvature_along(axis) for axis in torch.diag(torch.ones_like(point))])
    widest = _widest(target, hessian.diagonal())
    units = widest[:, None] * widest
    values, vectors = torch.linalg.eigh(units * (hessian + hessian.mT) / 2)
    return units * (vectors / values.abs().clamp(1, 1e12) @ vectors.mT)


def _widest(target: Target, curvature: Tensor) -> Tensor:
    """The largest standard deviation to believe: 1 for our standardized sites, and more for a user's wide one."""
    widest = torch.where(curvature > 1e-16, curvature.rsqrt(), 1.0).clamp(min=1)
    for name in target.ours:
        widest[target.blocks[name].part] = 1
    return widest


class GuidedMassMatrix(BlockMassMatrix):
    """Starts from ``covariance``, and shrinks each window's estimate toward the one before.

    Pyro's own starts from the identity, and needs long windows before a dense estimate has full rank.
    """

    def __init__(self, covariance: Tensor) -> None:
        super().__init__()
        self.covariance = covariance
        self.window: list[Tensor] = []

    def configure(self, mass_matrix_shape: Any, adapt_mass_matrix: bool = True, options: Any = None) -> None:
        super().configure(mass_matrix_shape, False, options)
        self.inverse_mass_matrix = {BLOCK: self.covariance}

    @property
    def whitener(self) -> Tensor:
        """Takes a momentum to a standard normal."""
        return self._mass_matrix_sqrt_inverse[BLOCK]

    def update(self, z: dict[str, Tensor], z_grad: Any) -> None:
        self.window.append(z["z"].detach())

    def end_adaptation(self) -> None:
        draws, self.window = torch.stack(self.window), []
        draws = draws - draws.mean(0)
        dense = self.covariance.ndim == 2
        scatter = draws.mT @ draws if dense else draws.square().sum(0)
        weight = max(5, len(self.covariance)) if dense else 5
        self.covariance = (scatter + weight * self.covariance) / (len(draws) + weight)
        self.inverse_mass_matrix = {BLOCK: self.covariance}
