"""Choosing basis functions one at a time."""

import torch
from torch import Tensor


def forward_selection(candidates: Tensor, y: Tensor, precision: Tensor, count: int) -> list[int]:
    """Orthogonal least squares: the rows of ``candidates`` (k, n) that, with a constant, best explain ``y``.

    Each of the n values counts with its ``precision``. Fewer than ``count`` are returned if the others add
    nothing new.
    """
    root = precision.sqrt()
    candidates, y = candidates * root, y * root
    directions = y.new_zeros(count + 1, len(y))
    direction = root / root.norm()
    size = candidates.square().sum(-1)
    unexplained, overlap = size.clone(), candidates @ y
    chosen: list[int] = []
    for step in range(count):
        directions[step] = direction
        along = candidates @ direction
        unexplained -= along.square()
        overlap -= along * (direction @ y)
        # A candidate close to the span of the chosen ones would need huge, cancelling weights.
        fresh = unexplained > 1e-4 * size
        if not fresh.any():
            break
        chosen.append(int(torch.where(fresh, overlap.square() / unexplained, -1).argmax()))
        direction = candidates[chosen[-1]]
        direction = direction - (directions @ direction) @ directions
        direction = direction / direction.norm()
    return chosen
