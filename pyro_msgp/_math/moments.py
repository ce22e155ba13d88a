"""The fast path: sums of products of basis values, taken over chunks of rows."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .basis import Expansion
from .span import LOG_FLOOR


def row_chunks(X: Tensor, width: int) -> list[slice]:
    """Slices of the rows, sized so that ``width`` numbers a row stay in a CPU's cache or keep a GPU busy."""
    size = max(256, (2**18 if X.device.type == "cpu" else 2**25) // width)
    return [slice(start, start + size) for start in range(0, len(X), size)]


def moments(expansion: Expansion, X: Tensor, extra: Tensor) -> Tensor:
    """AAᵀ, where A stacks the basis values (m, n) on the rows ``extra`` (k, n).

    Neither pass holds more than one chunk of A. There are no batch dimensions, no gradient for ``X``,
    and no second derivatives.
    """
    return _Moments.apply(expansion.coefficients, extra, X, expansion.terms)


def _blocks(
    coefficients: Tensor, extra: Tensor, X: Tensor, terms: Callable[[Tensor], Tensor]
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each chunk's rows, its terms, and its columns of A."""
    m = len(coefficients)
    for rows in row_chunks(X, m):
        chunk_terms = terms(X[rows])
        block = X.new_empty(m + len(extra), chunk_terms.shape[1])
        torch.mm(coefficients, chunk_terms, out=block[:m]).clamp_(min=LOG_FLOOR).exp_()
        block[m:] = extra[:, rows]
        yield rows, chunk_terms, block


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, coefficients: Tensor, extra: Tensor, X: Tensor, terms: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.save_for_backward(coefficients, extra, X)
        ctx.terms = terms
        size = len(coefficients) + len(extra)
        total = X.new_zeros(size, size)
        for _, _, block in _blocks(coefficients, extra, X, terms):
            total.addmm_(block, block.mT)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None, None]:
        coefficients, extra, X = ctx.saved_tensors
        m = len(coefficients)
        symmetric = grads[0] + grads[0].mT
        grad_coefficients, grad_extra = torch.zeros_like(coefficients), torch.empty_like(extra)
        for rows, chunk_terms, block in _blocks(coefficients, extra, X, ctx.terms):
            grad_block = symmetric @ block
            grad_coefficients.addmm_(grad_block[:m].mul_(block[:m]), chunk_terms.mT)
            grad_extra[:, rows] = grad_block[m:]
        return grad_coefficients, grad_extra, None, None
