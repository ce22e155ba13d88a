"""The exact GP's evidence."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .kernels import Kernel


def exact_log_evidence(
    kernel: Kernel, X: Tensor, y: Tensor, noise_std: Tensor, intercept_std: Tensor | None = None
) -> Tensor:
    """log N(y; 0, K + diag(noise_std²) + intercept_std²), summed over the columns of ``y`` if it has several."""
    covariance = kernel(X) if intercept_std is None else kernel(X) + intercept_std.square()
    covariance = covariance + torch.diag(noise_std.square().expand(len(X)))
    return _LogNormalDensity.apply(covariance, y.reshape(len(X), -1))


class _LogNormalDensity(torch.autograd.Function):
    """Its gradient ½(ααᵀ − C⁻¹), with α = C⁻¹y, is several times cheaper than autograd's."""

    @staticmethod
    def forward(ctx: Any, covariance: Tensor, y: Tensor) -> Tensor:
        factor = torch.linalg.cholesky(covariance)
        alpha = torch.cholesky_solve(y, factor)
        ctx.save_for_backward(factor, alpha)
        return (
            -0.5 * ((y * alpha).sum() + y.numel() * math.log(2 * math.pi))
            - y.shape[1] * factor.diagonal().log().sum()
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        factor, alpha = ctx.saved_tensors
        difference = torch.cholesky_inverse(factor).addmm_(alpha, alpha.mT, beta=alpha.shape[1], alpha=-1)
        return difference.mul_(-0.5 * grads[0]), -grads[0] * alpha
