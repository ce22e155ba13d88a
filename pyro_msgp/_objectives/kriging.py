"""An ordinary GP on its rows: exactly, or with each row depending on its nearest earlier ones (Vecchia 1988)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import spatial
from torch import Tensor

from .._rkhs.kernel import Kernel
from .._runtime.background import JITTER, with_ties_broken

_VALUES = 2**19
"""Of the small covariance matrices at a time, on a CPU."""

_TREE_INPUTS = 12
"""With more, a search of all rows by matrix products is quicker than a tree."""

_GROWTH = 1.25


@dataclass(frozen=True)
class Rows:
    """Noisy values of a GP. Rows of one group share a further term, whose variance is ``shared``."""

    kernel: Kernel
    X: Tensor
    noise: Tensor
    """Each row's variance."""
    groups: Tensor | None = None
    shared: Tensor | float = 0.0

    def __len__(self) -> int:
        return len(self.X)

    @cached_property
    def embedded(self) -> Tensor:
        return torch.cat([self.kernel.embed_rows(part) for part in self.X.split(2**15)])

    def covariance(self, index: Tensor) -> Tensor:
        """(..., k, k), among the rows ``index`` (..., k). Where that is −1 stands a row that tells nothing."""
        points = self.embedded[index]
        covariance = self.kernel.between_embedded(points, points)
        if self.groups is not None:
            covariance = covariance + self.shared * (
                self.groups[index][..., None] == self.groups[index][..., None, :]
            )
        if (absent := index < 0).any():
            covariance = covariance * ~(absent[..., None] | absent[..., None, :])
        return covariance + torch.diag_embed(
            self.noise[index] + JITTER * covariance.diagonal(dim1=-2, dim2=-1).detach()
        )

    def nearest(self, embedded: Tensor, count: int, among: int | None = None) -> Tensor:
        """(q, count): the rows nearest to some points, ``among`` the first so many."""
        points, wanted = self.neighbor_coordinates[:among], self.kernel.neighbor_coordinates(embedded).detach()
        wanted = torch.nn.functional.pad(wanted, (0, 1))
        if points.shape[1] > _TREE_INPUTS + 1:
            parts = wanted.split(max(1, 2**23 // len(points)))
            return torch.cat([torch.cdist(part, points).topk(count, largest=False).indices for part in parts])
        tree = self._tree if among is None else spatial.KDTree(points.cpu().numpy())
        return torch.from_numpy(tree.query(wanted.cpu().numpy(), count)[1].reshape(-1, count)).to(points.device)

    @cached_property
    def neighbor_coordinates(self) -> Tensor:
        coordinates = self.kernel.neighbor_coordinates(self.embedded).detach()
        return torch.from_numpy(with_ties_broken(coordinates.cpu().numpy())).to(coordinates)

    @cached_property
    def _tree(self) -> spatial.KDTree:
        return spatial.KDTree(self.neighbor_coordinates.cpu().numpy())

    def with_earlier(self, chosen: Tensor, count: int) -> Tensor:
        """(len(chosen), count + 1): each of these ascending rows, after its nearest earlier ones.

        One search serves all rows up to a quarter further on, which therefore do not see each other.
        """
        count, start = min(count, len(self) - 1), min(count, len(self) - 1) + 1
        first, every = chosen[chosen < start, None], torch.arange(count, device=chosen.device)
        blocks = chosen[:, None].repeat(1, count + 1)
        blocks[: len(first), :-1] = torch.where(every < first, every, -1)
        while start < len(self):
            end = math.ceil(_GROWTH * start)
            if (is_within := (chosen >= start) & (chosen < end)).any():
                blocks[is_within, :-1] = self.nearest(self.embedded[chosen[is_within]], count, start)
            start = end
        return blocks

    def with_nearest(self, chosen: Tensor, count: int) -> Tensor:
        """The same, after its nearest other ones."""
        nearest = self.nearest(self.embedded[chosen], min(count + 1, len(self)))
        return torch.cat([torch.where(nearest == chosen[:, None], -1, nearest), chosen[:, None]], 1)

    def conditionals(self, blocks: Tensor) -> "Conditionals":
        """Of each block's last row, given its others."""
        # Results that are kept between the parts' large arrays would keep their memory from being used again.
        entries = self.X.new_empty(blocks.shape)
        for part, part_entries in zip(in_parts(blocks), in_parts(entries), strict=True):
            part_entries[:] = _last_row(torch.linalg.cholesky(self.covariance(part))).detach()
        return Conditionals(blocks, entries)


class Conditionals(NamedTuple):
    """Rows of a sparse matrix, which takes values to their errors of prediction, in standard deviations."""

    places: Tensor
    entries: Tensor

    def __call__(self, values: Tensor) -> Tensor:
        """From (..., n) to (..., rows of this)."""
        flat = values.reshape(-1, values.shape[-1]).mT.contiguous()
        sums = torch.nn.functional.embedding_bag(
            self.places.clamp(min=0), flat, per_sample_weights=self.entries, mode="sum"
        )
        return sums.mT.reshape(*values.shape[:-1], len(self.places))


def in_parts(blocks: Tensor) -> Iterator[Tensor]:
    return iter(blocks.split(max(1, _VALUES * (1 if blocks.is_cpu else 64) // blocks.shape[1] ** 2)))


def log_evidence(rows: Rows, values: Tensor, index: Tensor, level: float) -> Tensor:
    """log N(values; 0, covariance + level) of the rows ``index``, but for a constant.

    Its gradient in the covariance is written out, which is several times cheaper than autograd's.
    """
    covariance = rows.covariance(index)
    with torch.no_grad():
        tril = torch.linalg.cholesky(covariance + level)
        inverse = torch.cholesky_inverse(tril)
        weights = torch.cholesky_solve(values[index, None], tril)[:, 0]
        value = -0.5 * weights @ values[index] - tril.diagonal().log().sum()
        slope = inverse.addr_(weights, weights, beta=-0.5, alpha=0.5)
    return _with_slopes(value, (covariance, slope), (values[index], -weights))


def log_conditionals(rows: Rows, values: Tensor, blocks: Tensor) -> Tensor:
    """The same for each block's last row given its others, summed."""
    covariance, targets = rows.covariance(blocks), values[blocks] * (blocks >= 0)
    with torch.no_grad():
        tril = torch.linalg.cholesky(covariance)
        last = _last_row(tril)
        z = (last * targets).sum(-1, keepdim=True)
        value = last[:, -1].log().sum() - 0.5 * z.square().sum()
        earlier = torch.cholesky_solve(targets[..., None], tril)[..., 0] - z * last
        slope = (z * earlier + 0.5 * (z.square() - 1) * last)[..., None] * last[:, None]
    return _with_slopes(value, (covariance, slope), (targets, -z * last))


def _last_row(tril: Tensor) -> Tensor:
    """Of the inverse."""
    end = torch.zeros_like(tril[..., :1])
    end[..., -1, :] = 1
    return torch.linalg.solve_triangular(tril.mT, end, upper=True)[..., 0]


def _with_slopes(value: Tensor, *pairs: tuple[Tensor, Tensor]) -> Tensor:
    linear = sum(tensor.flatten() @ slope.flatten() for tensor, slope in pairs)
    return value + (linear - torch.as_tensor(linear, device=value.device).detach())


def compact_blocks(coordinates: Tensor, most: int) -> list[Tensor]:
    """The rows in groups of up to ``most`` that lie together, from cuts across their longest direction."""
    points = coordinates.detach().cpu().numpy()

    def split(index: np.ndarray, count: int) -> list[np.ndarray]:
        if count == 1:
            return [index]
        order, first = index[points[index, points[index].std(0).argmax()].argsort(kind="stable")], count // 2
        cut = len(index) * first // count
        return split(order[:cut], first) + split(order[cut:], count - first)

    blocks = split(np.arange(len(points)), math.ceil(len(points) / most))
    return [torch.from_numpy(block).to(coordinates.device) for block in blocks]
