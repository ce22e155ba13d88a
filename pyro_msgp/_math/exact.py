"""The exact GP, whose fit to a few rows supplies starting values."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .kernels import Kernel


def exact_log_evidence(kernel: Kernel, X: Tensor, y: Tensor, noise_std: Tensor) -> Tensor:
    """log N(y; 0, K + noise_std² I)."""
    return _LogNormalDensity.apply(kernel(X) + torch.diag(noise_std.square().expand(len(X))), y)


class _LogNormalDensity(torch.autograd.Function):
    """Its gradient ½(ααᵀ − C⁻¹), with α = C⁻¹y, is several times cheaper than autograd's."""

    @staticmethod
    def forward(ctx: Any, covariance: Tensor, y: Tensor) -> Tensor:
        factor = torch.linalg.cholesky(covariance)
        alpha = torch.cholesky_solve(y[:, None], factor)[:, 0]
        ctx.save_for_backward(factor, alpha)
        return -0.5 * (y @ alpha + len(y) * math.log(2 * math.pi)) - factor.diagonal().log().sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        factor, alpha = ctx.saved_tensors
        difference = torch.cholesky_inverse(factor).addr_(alpha, alpha, alpha=-1)
        return difference.mul_(-0.5 * grads[0]), -grads[0] * alpha
