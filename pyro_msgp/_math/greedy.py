"""Choosing basis functions one at a time."""

import torch
from torch import Tensor


def forward_selection(candidates: Tensor, y: Tensor, precision: Tensor, count: int, present: Tensor) -> list[int]:
    """Orthogonal least squares: the rows of ``candidates`` (k, n) that best explain ``y`` (n,) or (n, j).

    They join a constant and the rows of ``present``. Each of the n values counts with its ``precision``.
    Fewer than ``count`` are returned if the others add nothing new.
    """
    root = precision.sqrt()
    candidates, y = candidates * root, y.reshape(len(y), -1) * root[:, None]
    directions = new = torch.linalg.qr(torch.cat([root[None], present * root]).mT).Q.mT
    size = candidates.square().sum(-1)
    unexplained, overlap = size.clone(), candidates @ y
    chosen: list[int] = []
    for _ in range(count):
        along = candidates @ new.mT
        unexplained -= along.square().sum(-1)
        overlap -= along @ (new @ y)
        # A candidate close to the span of the chosen ones would need huge, cancelling weights.
        fresh = unexplained > 1e-4 * size
        if not fresh.any():
            break
        chosen.append(int(torch.where(fresh, overlap.square().sum(-1) / unexplained, -1).argmax()))
        direction = candidates[chosen[-1]]
        direction = direction - (directions @ direction) @ directions
        new = (direction / direction.norm())[None]
        directions = torch.cat([directions, new])
    return chosen
