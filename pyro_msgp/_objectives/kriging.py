"""The covariance of a GP's noisy rows, and its factors: dense, or by neighbors (Vecchia 1988)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import spatial
from torch import Tensor

from .._rkhs.kernel import Kernel
from .._runtime.background import JITTER, LANDMARK_JITTER, with_ties_broken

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
    n_landmarks: int = 0
    """What the GP's values at the first so many rows explain is taken out of it, as ``features``."""

    def __len__(self) -> int:
        return len(self.X)

    @cached_property
    def embedded(self) -> Tensor:
        return torch.cat([self.kernel.embed_rows(part) for part in self.X.split(2**15)])

    @cached_property
    def features(self) -> Tensor:
        """(n, landmarks)"""
        return torch.cat([self.features_at(part) for part in self.embedded.split(2048)])

    def features_at(self, embedded: Tensor) -> Tensor:
        covariances = self.kernel.between_embedded(embedded, self.embedded[: self.n_landmarks])
        return torch.linalg.solve_triangular(self.landmark_tril.mT, covariances, upper=True, left=False)

    @cached_property
    def landmark_tril(self) -> Tensor:
        landmarks = self.embedded[: self.n_landmarks]
        covariance = self.kernel.between_embedded(landmarks, landmarks)
        return torch.linalg.cholesky(covariance + LANDMARK_JITTER * covariance.diagonal().diag())

    def covariance(self, index: Tensor) -> Tensor:
        """(..., k, k), among the rows ``index`` (..., k). Where that is −1 stands a row that tells nothing."""
        points = self.embedded[index]
        covariance = self.kernel.between_embedded(points, points)
        diagonal = self.noise[index] + JITTER * covariance.diagonal(dim1=-2, dim2=-1).detach()
        if self.n_landmarks:
            features = self.features[index]
            covariance = covariance - features @ features.mT
        if self.groups is not None:
            groups = self.groups[index]
            covariance = covariance + self.shared * (groups[..., None] == groups[..., None, :])
        if (absent := index < 0).any():
            covariance = covariance * ~(absent[..., None] | absent[..., None, :])
        return covariance + torch.diag_embed(diagonal)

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

    def with_earlier(self, count: int) -> Tensor:
        """(n, count + 1): each row, after its nearest earlier ones.

        One search serves all rows up to a quarter further on, which therefore do not see each other.
        """
        count = min(count, len(self) - 1)
        every, start = torch.arange(len(self), device=self.X.device), count + 1
        blocks = every[:, None].repeat(1, count + 1)
        blocks[:start, :-1] = torch.where(every[:count] < every[:start, None], every[:count], -1)
        while start < len(self):
            end = math.ceil(_GROWTH * start)
            blocks[start:end, :-1] = self.nearest(self.embedded[start:end], count, start)
            start = end
        return blocks


@dataclass(frozen=True)
class Dense:
    """A covariance Σ of n rows, by its Cholesky factor. The methods take and give values (p, n)."""

    tril: Tensor

    @classmethod
    def of(cls, rows: Rows) -> "Dense":
        return cls(torch.linalg.cholesky(rows.covariance(torch.arange(len(rows), device=rows.X.device))))

    @property
    def log_det(self) -> Tensor:
        return 2 * self.tril.diagonal().log().sum()

    @cached_property
    def inverse_diagonal(self) -> Tensor:
        return torch.cholesky_inverse(self.tril).diagonal().clone()

    def whiten(self, values: Tensor) -> Tensor:
        """Such that values with the covariance Σ would be standard normal."""
        return torch.linalg.solve_triangular(self.tril.mT, values, upper=True, left=False)

    def solve(self, values: Tensor) -> Tensor:
        """Times Σ⁻¹."""
        return torch.linalg.solve_triangular(self.tril, self.whiten(values), upper=False, left=False)


@dataclass(frozen=True)
class ByNeighbors:
    """The same for Σ = FFᵀ + (UᵀU)⁻¹, in time and memory that grow in proportion to the rows.

    The landmarks' features F carry what reaches far: a slow field, a season, the effect of a category. In what
    they leave, each row depends on its nearest earlier ones, so U is sparse. Gyger, Furrer and Sigrist (2025) call
    this a full-scale Vecchia approximation.
    """

    rows: Rows
    places: Tensor
    entries: Tensor
    """With the ``places``, (n, neighbors + 1): the rows of U, whose diagonal comes last."""

    @classmethod
    def of(cls, rows: Rows, n_neighbors: int) -> "ByNeighbors":
        places = rows.with_earlier(n_neighbors)
        # Results that are kept between the parts' large arrays would keep their memory from being used again.
        entries = rows.X.new_empty(places.shape)
        for part, part_entries in zip(in_parts(places), in_parts(entries), strict=True):
            tril = torch.linalg.cholesky(rows.covariance(part))
            end = torch.zeros_like(tril[..., :1])
            end[..., -1, :] = 1
            part_entries[:] = torch.linalg.solve_triangular(tril.mT, end, upper=True)[..., 0]
        return cls(rows, places.clamp(min=0), entries)

    @cached_property
    def landmarks(self) -> tuple[Tensor, Tensor, Tensor]:
        """V and λ, with FᵀUᵀUF = V diag(λ) Vᵀ; and UᵀUFV, of shape (n, landmarks)."""
        if not self.rows.n_landmarks:
            none = self.entries[:, :0]
            return none[:0], none[0], none
        white = self._times(self.rows.features)
        information, directions = torch.linalg.eigh(white.mT @ white)
        return directions, information.clamp(min=0), self._transposed_times(white @ directions)

    @property
    def log_det(self) -> Tensor:
        return self.landmarks[1].log1p().sum() - 2 * self.entries[:, -1].log().sum()

    @cached_property
    def inverse_diagonal(self) -> Tensor:
        _, information, pulls = self.landmarks
        sparse = self.entries.new_zeros(len(self.rows))
        sparse.index_add_(0, self.places.flatten(), self.entries.square().flatten())
        return sparse - pulls.square() @ (1 / (1 + information))

    def whiten(self, values: Tensor) -> Tensor:
        directions, information, pulls = self.landmarks
        if len(information):
            root = (1 + information).sqrt()
            values = values - (values @ pulls / (root * (1 + root))) @ directions.mT @ self.rows.features.mT
        return self._times(values.mT).mT

    def solve(self, values: Tensor) -> Tensor:
        _, information, pulls = self.landmarks
        return self._transposed_times(self._times(values.mT)).mT - (values @ pulls / (1 + information)) @ pulls.mT

    def _times(self, columns: Tensor) -> Tensor:
        return torch.nn.functional.embedding_bag(
            self.places, columns.contiguous(), per_sample_weights=self.entries, mode="sum"
        )

    def _transposed_times(self, columns: Tensor) -> Tensor:
        total = torch.zeros_like(columns)
        for places, entries, part in zip(
            *(a.split(2048) for a in (self.places, self.entries, columns)), strict=True
        ):
            for k in range(places.shape[1]):
                total.index_add_(0, places[:, k], entries[:, k, None] * part)
        return total


RowCovariance = Dense | ByNeighbors


def in_parts(blocks: Tensor) -> Iterator[Tensor]:
    return iter(blocks.split(max(1, _VALUES * (1 if blocks.is_cpu else 64) // blocks.shape[1] ** 2)))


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
