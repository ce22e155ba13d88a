"""The fast path of "evidence" and "vfe": sums of products of basis values over chunks of rows, then m×m algebra.

The algebra's gradient takes two inverses, where autograd's takes a dozen solves. Let C be G with a unit diagonal,
S = AΛ⁻¹Aᵀ for the basis values that go with it, and J = diag(C, I) + S = FFᵀ. With ℓ the last diagonal entry of F
and v = ℓ² J⁻¹e, for the last unit vector e,

    value = ½ log|C| + fit_term(F)    has the gradient ½C⁻¹ in C, and −½(J⁻¹ + (1 − 1/ℓ²) vvᵀ) in J
    tr(C⁻¹S) = Σ diag(Q) / s²         has the gradient −C⁻¹SC⁻¹ in C, and C⁻¹ in S
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.cells import some_rows
from .._core.dataset import Dataset
from .._rkhs.basis import Expansion
from .._rkhs.features import FeatureMap

KEPT_VALUES = 2**23
"""Up to this many basis values (n·m) are kept for the backward pass, and as many terms for later evaluations."""


def moments(feature_map: FeatureMap, data: Dataset, offset: Tensor) -> Tensor | None:
    """AAᵀ, where A stacks the basis values (m, n) on a row of ones and on y − ``offset``.

    It is None for a basis without an expansion. There are no batch dimensions, and only the basis gets a gradient.
    """
    if "origin" not in data.scratch:
        # About an origin that stays put, the terms are the same in every evaluation.
        data.scratch["origin"] = data.X[some_rows(data.X, 1000)].to(offset).mean(0, keepdim=True)
    expansion = feature_map.expansion_about(data.scratch["origin"])
    return None if expansion is None else _Moments.apply(expansion.coefficients, expansion.terms, data, offset)


def _terms(expansion: Expansion, data: Dataset) -> Iterable[tuple[Tensor, Tensor]]:
    """Each chunk's terms and targets."""
    (m, k), device = expansion.coefficients.shape, expansion.coefficients.device
    chunks = ((expansion.terms(chunk.X), chunk.y) for chunk in data.chunks(m, device))
    if len(data) * k > KEPT_VALUES:
        return chunks
    if data.scratch.get("shape") != (m, k):
        data.scratch.update(shape=(m, k), terms=list(chunks))
    return data.scratch["terms"]


def _blocks(
    expansion: Expansion, data: Dataset, offset: Tensor, space: Tensor, keep: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each chunk's terms, and its columns of A, written into ``space``: one after another if they are kept."""
    m, used = len(expansion.coefficients), 0
    for terms, y in _terms(expansion, data):
        block = space[used : used + (m + 2) * len(y)].view(m + 2, -1)
        used += keep * block.numel()
        expansion.values(terms, out=block[:m])
        block[m] = 1
        torch.sub(y, offset, out=block[m + 1])
        yield terms, block


def add_upper_triangle(total: Tensor, block: Tensor) -> None:
    """Of block · blockᵀ. Torch has no symmetric product; NumPy has, but not on torch's threads."""
    if block.is_cpu and torch.get_num_threads() == 1:
        array = block.numpy()
        total += torch.from_numpy(array @ array.T)
        return
    height = 4 * math.ceil(len(block) / (4 * min(6, max(1, round(len(block) / 50)))))
    for top in range(0, len(block), height):
        total[top : top + height, top:].addmm_(block[top : top + height], block[top:].mT)


def _borrow(data: Dataset, name: str, size: int, like: Tensor) -> Tensor:
    """Memory that an earlier evaluation gave back. Fresh pages cost as much as the arithmetic on them."""
    space = data.scratch.pop(name, None)
    return like.new_empty(size) if space is None or len(space) < size else space


def _pull(expansion: Expansion, symmetric: Tensor, terms: Tensor, y: Tensor, offset: Tensor) -> Tensor:
    """One chunk's share of the gradient in the coefficients."""
    values = expansion.values(terms)
    block = torch.cat([values, torch.stack([torch.ones_like(y), y - offset])])
    return (symmetric[: len(values)] @ block * values) @ terms.mT


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, coefficients: Tensor, terms: Callable[[Tensor], Tensor], data: Dataset, offset: Tensor
    ) -> Tensor:
        m, expansion = len(coefficients), Expansion(coefficients.detach(), terms)
        keep = ctx.needs_input_grad[0] and len(data) * m <= KEPT_VALUES
        ctx.chunk = data.chunk_length(m, coefficients.device)
        space = _borrow(data, "blocks", (m + 2) * (len(data) if keep else ctx.chunk), coefficients)
        ctx.save_for_backward(coefficients)
        ctx.data, ctx.kept, ctx.space = (expansion, data, offset), [], space

        total = coefficients.new_zeros(m + 2, m + 2)
        for pieces in _blocks(expansion, data, offset, space, keep):
            add_upper_triangle(total, pieces[1])
            ctx.kept += [pieces] if keep else []
        return total.triu() + total.triu(1).mT

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        expansion, data, offset = ctx.data
        if torch.is_grad_enabled():
            # Second derivatives are wanted, which the work in place below would not give.
            live, symmetric = Expansion(ctx.saved_tensors[0], expansion.terms), grads[0] + grads[0].mT
            return (
                sum(_pull(live, symmetric, *chunk, offset) for chunk in _terms(expansion, data)),
                None,
                None,
                None,
            )  # type: ignore[return-value]
        coefficients, m = expansion.coefficients, len(expansion.coefficients)
        # A second backward pass finds the memory given back, and computes the blocks again.
        space = _borrow(data, "blocks", (m + 2) * ctx.chunk, coefficients) if ctx.space is None else ctx.space
        products = _borrow(data, "products", m * ctx.chunk, coefficients)
        symmetric = (grads[0] + grads[0].mT)[:m]
        gradient = coefficients.new_zeros(coefficients.shape[1], m)
        for terms, block in ctx.kept or _blocks(expansion, data, offset, space, keep=False):
            product = torch.mm(symmetric, block, out=products[: block[:m].numel()].view(m, -1))
            gradient.addmm_(terms, product.mul_(block[:m]).mT)
        data.scratch.update(blocks=space, products=products)
        ctx.kept, ctx.space = [], None
        return gradient.mT, None, None, None


def fit_term(factor: Tensor) -> Tensor:
    """What the evidence takes from the factor F: its log determinant but for the last entry, and that squared."""
    diagonal = factor.diagonal(dim1=-2, dim2=-1)
    return -diagonal[..., :-1].log().sum(-1) - 0.5 * diagonal[..., -1].square()


class GramInverse(NamedTuple):
    half_log_det: Tensor
    inverse: Tensor

    @classmethod
    def of(cls, correlation: Tensor) -> "GramInverse":
        factor = torch.linalg.cholesky(correlation.detach())
        return cls(factor.diagonal().log().sum(), torch.cholesky_inverse(factor))


def unwhitened_terms(
    correlation: Tensor, products: Tensor, prior: GramInverse, with_trace: bool
) -> tuple[Tensor, ...]:
    """The value, the trace (or 0) and F, which has no gradient."""
    return _Terms.apply(correlation, products, prior, with_trace)


def _joint_factor(correlation: Tensor, products: Tensor) -> Tensor:
    m, joint = len(correlation), products.clone()
    joint[:m, :m] += correlation
    joint.diagonal()[m:] += 1
    return torch.linalg.cholesky(joint)


class _Terms(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, correlation: Tensor, products: Tensor, prior: GramInverse, with_trace: bool
    ) -> tuple[Tensor, ...]:
        m, factor = len(correlation), _joint_factor(correlation, products)
        trace = (prior.inverse * products[:m, :m]).sum() if with_trace else factor.new_zeros(())
        ctx.save_for_backward(correlation, products, factor)
        ctx.inverse, ctx.with_trace = prior.inverse, with_trace
        ctx.mark_non_differentiable(factor)
        return prior.half_log_det + fit_term(factor), trace, factor

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (correlation, products, factor), inverse = ctx.saved_tensors, ctx.inverse
        if torch.is_grad_enabled():
            # Second derivatives are wanted, so these must depend on the inputs.
            factor, inverse = _joint_factor(correlation, products), torch.linalg.inv(correlation)
        m, square = len(inverse), factor[-1, -1].square()
        joint_inverse = torch.cholesky_inverse(factor)
        v = square * joint_inverse[-1]
        in_joint = torch.addr(joint_inverse, (1 - 1 / square) * v, v) * (-0.5 * grads[0])
        in_correlation = in_joint[:m, :m] + 0.5 * grads[0] * inverse
        if ctx.with_trace:
            scaled = grads[1] * inverse
            in_correlation.addmm_(scaled @ products[:m, :m], inverse, alpha=-1)
            in_joint[:m, :m] += scaled
        return in_correlation, in_joint, None, None
