"""The m×m algebra of the fast path. Its gradient takes two inverses, where autograd's takes a dozen solves.

Let C be G with a unit diagonal, S = AΛ⁻¹Aᵀ for the basis values that go with it, and J = diag(C, I) + S = FFᵀ.
With ℓ the last diagonal entry of F and v = ℓ² J⁻¹e, for the last unit vector e,

    value = ½ log|C| + fit_term(F)    has the gradient ½C⁻¹ in C, and −½(J⁻¹ + (1 − 1/ℓ²) vvᵀ) in J
    tr(C⁻¹S) = Σ diag(Q) / s²         has the gradient −C⁻¹SC⁻¹ in C, and C⁻¹ in S
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def fit_term(factor: Tensor) -> Tensor:
    """What the evidence takes from the factor F: its log determinant but for the last entry, and that squared."""
    diagonal = factor.diagonal(dim1=-2, dim2=-1)
    return -diagonal[..., :-1].log().sum(-1) - 0.5 * diagonal[..., -1].square()


class Prior(NamedTuple):
    half_log_det: Tensor
    inverse: Tensor

    @classmethod
    def of(cls, correlation: Tensor) -> "Prior":
        factor = torch.linalg.cholesky(correlation.detach())
        return cls(factor.diagonal().log().sum(), torch.cholesky_inverse(factor))


def unwhitened_terms(correlation: Tensor, products: Tensor, prior: Prior, with_trace: bool) -> tuple[Tensor, ...]:
    """The value, the trace (or 0) and F, which has no gradient."""
    return _Terms.apply(correlation, products, prior, with_trace)


class _Terms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, correlation: Tensor, products: Tensor, prior: Prior, with_trace: bool) -> Any:
        m, joint = len(correlation), products.clone()
        joint[:m, :m] += correlation
        joint.diagonal()[m:] += 1
        factor = torch.linalg.cholesky(joint)
        trace = (prior.inverse * products[:m, :m]).sum() if with_trace else joint.new_zeros(())
        ctx.save_for_backward(products, factor)
        ctx.inverse, ctx.with_trace = prior.inverse, with_trace
        ctx.mark_non_differentiable(factor)
        return prior.half_log_det + fit_term(factor), trace, factor

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (products, factor), inverse = ctx.saved_tensors, ctx.inverse
        m, square = len(inverse), factor[-1, -1].square()
        in_joint = torch.cholesky_inverse(factor)
        v = square * in_joint[-1]
        in_joint.addr_((1 - 1 / square) * v, v).mul_(-0.5 * grads[0])
        in_correlation = in_joint[:m, :m] + 0.5 * grads[0] * inverse
        if ctx.with_trace:
            scaled = grads[1] * inverse
            in_correlation.addmm_(scaled @ products[:m, :m], inverse, alpha=-1)
            in_joint[:m, :m] += scaled
        return in_correlation, in_joint, None, None
