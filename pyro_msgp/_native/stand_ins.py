"""Functions that cannot be recorded as torch computes or differentiates them, in terms of others that can."""

from collections.abc import Callable

import torch
from torch import Tensor

_SQUARINGS = 64
ALIASES = {"axis": "dim", "keepdims": "keepdim"}
"""torch also takes NumPy's names for arguments."""


def _cumprod(x: Tensor, dim: int) -> Tensor:
    """By doubling, which is right at zeros too."""
    result, reach = torch.atleast_1d(x if x.is_floating_point() else x.long()).movedim(dim, 0), 1
    while reach < len(result):
        result, reach = torch.cat([result[:reach], result[reach:] * result[:-reach]]), 2 * reach
    return result.movedim(0, dim).reshape(x.shape)


def _prod(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is None or not x.ndim:
        x, dim, keepdim = x.flatten(), 0, False
    last = _cumprod(x, dim).narrow(dim, -1, 1) if x.shape[dim] else 1 + x.sum(dim, keepdim=True)
    return last if keepdim else last.squeeze(dim)


def _solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        return (torch.linalg.inv(A) @ B[..., None])[..., 0]
    return torch.linalg.inv(A) @ B if left else B @ torch.linalg.inv(A)


def _matrix_exp(A: Tensor) -> Tensor:
    """A series for exp(A / 2⁶⁴) − I, squared 64 times. Kept apart from I, so small a matrix loses no digits.

    It is NaN beyond a norm of 10¹⁵, where the series is no longer exact.
    """
    small = A.double() / 2.0**_SQUARINGS
    excess = small + small @ (small + small @ (small + small @ small / 4) / 3) / 2
    for _ in range(_SQUARINGS):
        excess = 2 * excess + excess @ excess
    exact = small.detach().abs().sum(-1, keepdim=True) < 1e-4
    return (excess.where(exact, torch.nan) + torch.eye(A.shape[-1], device=A.device)).to(A)


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    return torch.linalg.vector_norm(x1[..., :, None, :] - x2[..., None, :, :], p, -1)


STAND_INS: dict[Callable, Callable[..., Tensor]] = {
    torch.cdist: _cdist,
    torch.cumprod: _cumprod,
    Tensor.cumprod: _cumprod,
    torch.prod: _prod,
    Tensor.prod: _prod,
    torch.matrix_exp: _matrix_exp,
    Tensor.matrix_exp: _matrix_exp,
    torch.linalg.matrix_exp: _matrix_exp,
    torch.linalg.solve: _solve,
}
