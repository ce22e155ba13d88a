"""The integrals of a spectral density: its mass, and its Fourier transform, which is the kernel.

A peak may be sharp, and may move with a latent parameter. So the nodes move too, by a fixed number of operations,
which native code can record.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.isolation import RECORDING

Density = Callable[[Tensor], Tensor]
"""Takes frequencies (..., n) to S (..., n). The leading dimensions are the kernel's batch."""


class Mesh(NamedTuple):
    """The sizes of a rule whose panels move to where the density changes."""

    first: int
    """The panels of the first look. A Lorentzian peak shows from afar, but a Gaussian one must be hit."""
    panels: int
    rounds: int
    reach: float = 25.0
    """In log ω, to each side."""


MESHES = Mesh(16, 16, 4), Mesh(64, 64, 5), Mesh(512, 64, 5), Mesh(4096, 128, 5)
"""The first gives the mass of an oscillator of quality 300 to 10⁻⁵, and the second that of five peaks."""

FINEST = Mesh(16384, 160, 6, 40.0)
_NODES = 8
_FEW_LAGS, _SIDE = 1024, 64
"""More lags than the first are read from a table, whose length is the square of the second."""


@cache
def gauss_legendre(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2


def mass(density: Density, like: Tensor, mesh: Mesh) -> Tensor:
    """(1/π) ∫₀^∞ S dω, which is the variance of a kernel with that density. ``like`` has the batch shape."""
    edges = _edges(density, like, mesh)
    nodes, weights = map(edges.new_tensor, gauss_legendre(_NODES))
    widths = edges.diff()[..., None]
    omega = (edges[..., :-1, None] + widths * nodes).flatten(-2).exp()
    return (_finite(density, omega) * omega * (widths * weights).flatten(-2)).sum(-1) / math.pi


def correlation_at(density: Density, lags: Tensor) -> Tensor:
    """The kernel of unit variance at ``lags`` of any shape, for a density without batch dimensions.

    It is the transform of an S that is linear between nodes. That is a sum of sinc², which is exact at any lag.
    """
    flat, (omega, weights) = lags.abs().flatten(), _kinks(density, lags)
    if len(flat) <= _FEW_LAGS or RECORDING.get():
        angles = ((part[:, None] * (omega / 2)).clamp(min=1e-100) for part in flat.split(256))
        return torch.cat([(angle.sin() / angle).square() @ weights for angle in angles]).view(lags.shape)
    # A cubic B-spline through a table keeps the kernel positive definite, and so does the sharpening.
    step = flat.detach().max().clamp(min=1e-12) / (_SIDE**2 - 4)
    table = _table(omega, weights, step)
    table = torch.cat([table[1:3].flip(0), table])
    table = (8 * table[1:-1] - table[:-2] - table[2:]) / 6
    place = (flat.detach() / step).long()
    t = flat / step - place
    shares = (1 - t) ** 3, (3 * t - 6) * t * t + 4, ((3 - 3 * t) * t + 3) * t + 1, t**3
    interpolated = sum(share * table[place + k] for k, share in enumerate(shares)) / 6
    return torch.where(flat == 0, 1.0, interpolated).view(lags.shape)


def _table(omega: Tensor, weights: Tensor, step: Tensor) -> Tensor:
    """At multiples of ``step``. Each angle is a coarse one plus a fine one, so the sines are matrix products."""
    counts = torch.arange(_SIDE**2, device=omega.device)
    fine = counts[:_SIDE, None] * (step * omega / 2)
    (s, c), (t, d) = ((angle.sin(), angle.cos()) for angle in (_SIDE * fine, fine))
    coarse = torch.cat([s * s, 2 * s * c, c * c], 1) * (weights / omega.square()).repeat(3)
    sums = (coarse @ torch.cat([d * d, t * d, t * t], 1).mT).flatten()
    return torch.cat([sums.new_ones(1), sums[1:] / (counts[1:] * step / 2).square()])


def _kinks(density: Density, like: Tensor) -> tuple[Tensor, Tensor]:
    """The nodes, and the weight of each one's sinc²."""
    edges = _edges(density, like.new_zeros(()), MESHES[-1])
    inner = torch.arange(_NODES, device=like.device) / _NODES
    omega = (edges[:-1, None] + edges.diff()[:, None] * inner).flatten().exp()
    values, middles = _finite(density, omega), _finite(density, (omega[1:] + omega[:-1]) / 2)
    # A chord misses the curve by about the same on both sides of a node. Moving the node takes that error away.
    sag = torch.nn.functional.pad(middles - (values[1:] + values[:-1]) / 2, (1, 1))
    values = (values + (sag[1:] + sag[:-1]) / 3).maximum(values / 2)
    values = torch.cat([values[:-1], values.new_zeros(1)])
    weights = torch.nn.functional.pad(values.diff() / omega.diff(), (1, 1)).diff() * omega.square()
    return omega, weights / weights.sum()


def _finite(density: Density, omega: Tensor) -> Tensor:
    """Far out, a formula may overflow on its way to 0. That must not reach the gradient."""
    with torch.no_grad():
        usable = density(omega) > 0
    return torch.where(usable, density(torch.where(usable, omega, 1.0)), 0.0)


@torch.no_grad()
def _edges(density: Density, like: Tensor, mesh: Mesh) -> Tensor:
    """Edges (..., panels + 1) in log ω, between which a low power of ωS changes by equal amounts."""
    even, first = (
        torch.linspace(0, 1, k + 1, dtype=torch.float64, device=like.device) for k in (mesh.panels, mesh.first)
    )
    edges = ((2 * first - 1) * math.asinh(mesh.reach)).sinh().expand(*like.shape, -1)
    for _ in range(mesh.rounds):
        omega = torch.cat([edges, (edges[..., 1:] + edges[..., :-1]) / 2], -1).exp()
        heights = (density(omega).nan_to_num(0, 0, 0).clamp(min=0) * omega).sqrt().sqrt().sqrt()
        ends, middles = heights.tensor_split([edges.shape[-1]], -1)
        change = (ends[..., :-1] - middles).abs() + (ends[..., 1:] - middles).abs()
        # Every panel keeps a share, so that a flat top or a valley is not starved.
        change = change + 0.3 * change.mean(-1, keepdim=True) + 1e-300
        after = change.cumsum(-1)
        wanted = (even * after[..., -1:])[..., None]
        passed = ((wanted - (after - change)[..., None, :]) * (1 / change)[..., None, :]).clamp(0, 1)
        edges = edges[..., :1] + (passed @ edges.diff()[..., None])[..., 0]
    return edges
