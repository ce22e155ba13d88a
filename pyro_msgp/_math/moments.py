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
    coefficients: Tensor, terms: Callable[[Tensor], Tensor], rows: Rows, offset: Tensor, space: Tensor, keep: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each chunk's terms, and its columns of A, written into ``space``: one after another if they are kept."""
    m, used = len(coefficients), 0
    # Powers of 2 are the quicker ones.
    coefficients = coefficients / math.log(2)
    for chunk in rows.chunks(m, coefficients.device):
        chunk_terms = terms(chunk.X)
        block = space[used : used + (m + 2) * len(chunk)].view(m + 2, -1)
        used += keep * block.numel()
        torch.mm(coefficients, chunk_terms, out=block[:m]).clamp_(min=LOG_FLOOR / math.log(2)).exp2_()
        block[m] = 1
        torch.sub(chunk.y, offset, out=block[m + 1])
        yield chunk_terms, block


def _borrow(rows: Rows, name: str, size: int, like: Tensor) -> Tensor:
    """Memory that an earlier evaluation gave back. Fresh pages cost as much as the arithmetic on them."""
    space = rows.scratch.pop(name, None)
    return like.new_empty(size) if space is None or len(space) < size else space


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, coefficients: Tensor, *data: Any) -> Tensor:
        ctx.save_for_backward(coefficients)
        m, rows = len(coefficients), data[1]
        keep = ctx.needs_input_grad[0] and len(rows) * m <= KEPT_VALUES
        ctx.chunk = rows.chunk_length(m, coefficients.device)
        space = _borrow(rows, "blocks", (m + 2) * (len(rows) if keep else ctx.chunk), coefficients)
        ctx.data, ctx.kept, ctx.space = data, [], space
        total = coefficients.new_zeros(m + 2, m + 2)
        # Torch has no symmetric product, so take the upper triangle in strips.
        height = 4 * math.ceil((m + 2) / (4 * min(6, max(1, round(m / 50)))))
        for pieces in _blocks(coefficients, *data, space, keep):  # type: ignore[call-arg]
            block = pieces[1]
            for top in range(0, m + 2, height):
                total[top : top + height, top:].addmm_(block[top : top + height], block[top:].mT)
            ctx.kept += [pieces] * keep
        return total.triu() + total.triu(1).mT

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        (coefficients,), (terms, rows, offset) = ctx.saved_tensors, ctx.data
        m = len(coefficients)
        # A second backward pass finds the memory given back, and computes the blocks again.
        space = _borrow(rows, "blocks", (m + 2) * ctx.chunk, coefficients) if ctx.space is None else ctx.space
        products = _borrow(rows, "products", m * ctx.chunk, coefficients)
        symmetric = (grads[0] + grads[0].mT)[:m]
        gradient = coefficients.new_zeros(coefficients.shape[1], m)
        for chunk_terms, block in ctx.kept or _blocks(coefficients, terms, rows, offset, space, keep=False):
            product = torch.mm(symmetric, block, out=products[: block[:m].numel()].view(m, -1))
            gradient.addmm_(chunk_terms, product.mul_(block[:m]).mT)
        rows.scratch.update(blocks=space, products=products)
        ctx.kept, ctx.space = [], None
        return gradient.mT, None, None, None
