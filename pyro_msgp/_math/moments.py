"""The fast path: sums of products of basis values, taken over chunks of rows."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .basis import Expansion
from .kernels import LOG_FLOOR
from .rows import Rows

KEPT_VALUES = 2**23
"""Up to this many basis values (n·m) are kept for the backward pass. More are computed again."""


def moments(expansion: Expansion, rows: Rows, offset: Tensor) -> Tensor:
    """AAᵀ, where A stacks the basis values (m, n) on a row of ones and on y − ``offset``.

    There are no batch dimensions, only the coefficients get a gradient, and there are no second derivatives.
    """
    return _Moments.apply(expansion.coefficients, expansion.terms, rows, offset)


def _blocks(
    coefficients: Tensor, terms: Callable[[Tensor], Tensor], rows: Rows, offset: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each chunk's terms, and its columns of A."""
    m = len(coefficients)
    # Powers of 2 are the quicker ones.
    coefficients = coefficients / math.log(2)
    for chunk in rows.chunks(m, coefficients.device):
        chunk_terms = terms(chunk.X)
        block = coefficients.new_empty(m + 2, len(chunk))
        torch.mm(coefficients, chunk_terms, out=block[:m]).clamp_(min=LOG_FLOOR / math.log(2)).exp2_()
        block[m] = 1
        torch.sub(chunk.y, offset, out=block[m + 1])
        yield chunk_terms, block


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, coefficients: Tensor, *data: Any) -> Tensor:
        ctx.save_for_backward(coefficients)
        m, n = len(coefficients), len(data[1])
        ctx.data, ctx.kept = data, [] if ctx.needs_input_grad[0] and n * m <= KEPT_VALUES else None
        total = coefficients.new_zeros(m + 2, m + 2)
        # Torch has no symmetric product, so take the upper triangle in strips.
        height = 4 * math.ceil((m + 2) / (4 * min(6, max(1, round(m / 50)))))
        for pieces in _blocks(coefficients, *data):
            block = pieces[1]
            for top in range(0, m + 2, height):
                total[top : top + height, top:].addmm_(block[top : top + height], block[top:].mT)
            if ctx.kept is not None:
                ctx.kept.append(pieces)
        return total.triu() + total.triu(1).mT

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        (coefficients,) = ctx.saved_tensors
        m = len(coefficients)
        symmetric = (grads[0] + grads[0].mT)[:m]
        gradient = coefficients.new_zeros(coefficients.shape[1], m)
        for terms, block in ctx.kept or _blocks(coefficients, *ctx.data):
            gradient.addmm_(terms, (symmetric @ block).mul_(block[:m]).mT)
        return gradient.mT, None, None, None
