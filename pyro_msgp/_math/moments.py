"""The fast path: sums of products of basis values, taken over chunks of rows."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .basis import Basis, Expansion
from .cells import some_rows
from .rows import Rows

KEPT_VALUES = 2**23
"""Up to this many basis values (n·m) are kept for the backward pass, and as many terms for later evaluations."""


def moments(basis: Basis, rows: Rows, offset: Tensor) -> Tensor | None:
    """AAᵀ, where A stacks the basis values (m, n) on a row of ones and on y − ``offset``.

    It is None for a basis without an expansion. There are no batch dimensions, only the basis gets a gradient, and
    there are no second derivatives.
    """
    if "origin" not in rows.scratch:
        # About an origin that stays put, the terms are the same in every evaluation.
        rows.scratch["origin"] = rows.X[some_rows(rows.X, 1000)].to(offset).mean(0, keepdim=True)
    expansion = basis._expansion(rows.scratch["origin"])
    return None if expansion is None else _Moments.apply(expansion.coefficients, expansion.terms, rows, offset)


def _terms(expansion: Expansion, rows: Rows) -> Iterable[tuple[Tensor, Tensor]]:
    """Each chunk's terms and targets."""
    (m, k), device = expansion.coefficients.shape, expansion.coefficients.device
    chunks = ((expansion.terms(chunk.X), chunk.y) for chunk in rows.chunks(m, device))
    if len(rows) * k > KEPT_VALUES:
        return chunks
    if rows.scratch.get("shape") != (m, k):
        rows.scratch.update(shape=(m, k), terms=list(chunks))
    return rows.scratch["terms"]


def _blocks(
    expansion: Expansion, rows: Rows, offset: Tensor, space: Tensor, keep: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each chunk's terms, and its columns of A, written into ``space``: one after another if they are kept."""
    m, used = len(expansion.coefficients), 0
    for terms, y in _terms(expansion, rows):
        block = space[used : used + (m + 2) * len(y)].view(m + 2, -1)
        used += keep * block.numel()
        expansion.values(terms, out=block[:m])
        block[m] = 1
        torch.sub(y, offset, out=block[m + 1])
        yield terms, block


def _add_upper_triangle(total: Tensor, block: Tensor) -> None:
    """Of block · blockᵀ. Torch has no symmetric product; NumPy has, but not on torch's threads."""
    if block.is_cpu and torch.get_num_threads() == 1:
        array = block.numpy()
        total += torch.from_numpy(array @ array.T)
        return
    height = 4 * math.ceil(len(block) / (4 * min(6, max(1, round(len(block) / 50)))))
    for top in range(0, len(block), height):
        total[top : top + height, top:].addmm_(block[top : top + height], block[top:].mT)


def _borrow(rows: Rows, name: str, size: int, like: Tensor) -> Tensor:
    """Memory that an earlier evaluation gave back. Fresh pages cost as much as the arithmetic on them."""
    space = rows.scratch.pop(name, None)
    return like.new_empty(size) if space is None or len(space) < size else space


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, coefficients: Tensor, terms: Any, rows: Rows, offset: Tensor) -> Tensor:
        m, expansion = len(coefficients), Expansion(coefficients.detach(), terms)
        keep = ctx.needs_input_grad[0] and len(rows) * m <= KEPT_VALUES
        ctx.chunk = rows.chunk_length(m, coefficients.device)
        space = _borrow(rows, "blocks", (m + 2) * (len(rows) if keep else ctx.chunk), coefficients)
        ctx.data, ctx.kept, ctx.space = (expansion, rows, offset), [], space

        total = coefficients.new_zeros(m + 2, m + 2)
        for pieces in _blocks(expansion, rows, offset, space, keep):
            _add_upper_triangle(total, pieces[1])
            ctx.kept += [pieces] * keep
        return total.triu() + total.triu(1).mT

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        expansion, rows, offset = ctx.data
        coefficients, m = expansion.coefficients, len(expansion.coefficients)
        # A second backward pass finds the memory given back, and computes the blocks again.
        space = _borrow(rows, "blocks", (m + 2) * ctx.chunk, coefficients) if ctx.space is None else ctx.space
        products = _borrow(rows, "products", m * ctx.chunk, coefficients)
        symmetric = (grads[0] + grads[0].mT)[:m]
        gradient = coefficients.new_zeros(coefficients.shape[1], m)
        for terms, block in ctx.kept or _blocks(expansion, rows, offset, space, keep=False):
            product = torch.mm(symmetric, block, out=products[: block[:m].numel()].view(m, -1))
            gradient.addmm_(terms, product.mul_(block[:m]).mT)
        rows.scratch.update(blocks=space, products=products)
        ctx.kept, ctx.space = [], None
        return gradient.mT, None, None, None
