"""The overlap of every two Gaussians: energy[i,j] = δᵀS⁻¹δ + ½ log|S|, with δ = vᵢ − vⱼ and S = Tᵢ + Tⱼ.

Its derivatives are 2α in δ and ½S⁻¹ − ααᵀ in S, where α = S⁻¹δ. Written by hand they are several times cheaper
than autograd's. Second derivatives are right too.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_GROUP = 2**14
"""Dimensions are taken in groups of about this many terms, which stay in the cache."""
_FEW = 2**11


def diagonal_energy(v: Tensor, t: Tensor) -> Tensor:
    """(..., m, m), for centers and diagonals of T that are both (..., m, d)."""
    return _Diagonal.apply(*(x.mT.contiguous() for x in torch.broadcast_tensors(v, t)))


def dense_energy(v: Tensor, t: Tensor) -> Tensor:
    """(..., m, m), for centers (..., m, d) and matrices T (..., m, d, d). It is NaN unless S is definite."""
    m = v.shape[-2]
    # Pairs (i, i + s) around a circle, for s up to m/2, are all of them, and need no gathering.
    v = v.expand(torch.broadcast_shapes(v.shape, t.shape[:-1]))
    v, t = v.mT.contiguous(), t.expand(*v.shape, -1).movedim(-3, -1).contiguous()
    delta, total = v[..., None, :] - _shifts(v), t[..., None, :] + _shifts(t)
    # For a few pairs, autograd's own backward pass has the fewer operations.
    energy = (_Dense.apply if total.numel() > _FEW else _Dense.forward)(delta.flatten(-2), total.flatten(-2))
    i = torch.arange(m, device=v.device)
    s = (i - i[:, None]) % m
    place = torch.where(s <= m // 2, s * m + i[:, None], (m - s) * m + i)
    return energy[..., place.minimum(place.mT)]


def _shifts(values: Tensor) -> Tensor:
    m = values.shape[-1]
    return torch.cat([values, values[..., : m // 2]], -1).unfold(-1, m, 1)


class _FromInputs(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)


class _Diagonal(_FromInputs):
    @staticmethod
    def forward(v: Tensor, t: Tensor) -> Tensor:
        parts = (total.log().addcmul(delta, delta / total, value=2).sum(-3) for delta, total in _groups(v, t))
        return 0.5 * sum(parts, next(parts))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        both = (grads[0] + grads[0].mT)[..., None, :, :]
        in_v, in_t = [], []
        for delta, total in _groups(*ctx.saved_tensors):
            alpha = delta / total
            pull = both * alpha
            in_v.append(2 * pull.sum(-1))
            in_t.append(0.5 * (both / total).addcmul(pull, alpha, value=-2).sum(-1))
        return torch.cat(in_v, -2), torch.cat(in_t, -2)


def _groups(v: Tensor, t: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    size = max(1, _GROUP // max(1, v.shape[-1]) ** 2)
    for centers, widths in zip(v.split(size, -2), t.split(size, -2), strict=True):
        yield centers[..., :, None] - centers[..., None, :], widths[..., :, None] + widths[..., None, :]


class _Dense(_FromInputs):
    """Gaussian elimination, with the pairs along the last dimension. LAPACK would take them one at a time."""

    @staticmethod
    def forward(delta: Tensor, total: Tensor) -> Tensor:
        parts = (head * head / pivot + 0.5 * pivot.log() for pivot, _, head in _eliminate(delta, total))
        return sum(parts, next(parts))[..., 0, :]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        delta, total = ctx.saved_tensors
        if torch.is_grad_enabled():
            # Second derivatives are wanted, which the work in place below would not give.
            return torch.func.vjp(_Dense.forward, delta, total)[1](grads[0])
        alpha, inverse = torch.empty_like(delta), torch.empty_like(total)
        for j, (pivot, ratios, head) in reversed(list(enumerate(_eliminate(delta, total)))):
            edge = torch.zeros_like(ratios)
            for k in range(ratios.shape[-2]):
                edge.addcmul_(inverse[..., j + 1 + k, j + 1 :, :], ratios[..., k : k + 1, :], value=-1)
            inverse[..., j, j + 1 :, :] = inverse[..., j + 1 :, j, :] = edge
            inverse[..., j, j : j + 1, :] = 1 / pivot - (edge * ratios).sum(-2, keepdim=True)
            alpha[..., j : j + 1, :] = head / pivot - (ratios * alpha[..., j + 1 :, :]).sum(-2, keepdim=True)
        pull = grads[0][..., None, :] * alpha
        inverse.mul_(0.5 * grads[0][..., None, None, :])
        return 2 * pull, inverse.addcmul_(pull[..., None, :], alpha[..., None, :, :], value=-1)


def _eliminate(delta: Tensor, total: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each step: the pivot, the column below it over the pivot, and what is left of δ's entry."""
    for _ in range(delta.shape[-2]):
        pivot, column, head = total[..., :1, 0, :], total[..., 1:, 0, :], delta[..., :1, :]
        ratios = column / pivot
        yield pivot, ratios, head
        total = total[..., 1:, 1:, :].addcmul(ratios[..., None, :], column[..., None, :, :], value=-1)
        delta = delta[..., 1:, :].addcmul(ratios, head, value=-1)
