"""Rows that stand for the others: random ones, medians, pivots and cluster means."""

import numpy as np
import torch
from scipy.linalg import lapack
from torch import Tensor

_MAX_ROWS = 20_000


def some_rows(X: Tensor, count: int, seed: int = 0) -> Tensor:
    """The indices of ``count`` random rows, or of all rows if there are no more."""
    chosen = np.random.default_rng(seed).choice(len(X), min(count, len(X)), replace=False)
    return torch.from_numpy(np.sort(chosen)).to(X.device)


def median(values: Tensor) -> Tensor:
    """The lower median along the first dimension. On a GPU, deterministic algorithms rule out torch's own."""
    return values.sort(0).values[(len(values) - 1) // 2]


def count_distinct(X: Tensor, limit: int) -> int:
    """The number of distinct rows, counted up to ``limit``."""
    # The first rows nearly always settle it.
    for rows in (X[: 10 * limit], X):
        count = len(np.unique(rows.cpu().numpy(), axis=0))
        if count >= limit:
            return limit
    return count


def pivot_rows(covariance: Tensor, left: float) -> list[int]:
    """Rows whose copies of a kernel leave no more than this variance at any row. ``covariance`` is overwritten.

    They are the pivots of a Cholesky factorization that always takes the row with the most left.
    """
    _, order, rank, _ = lapack.dpstrf(covariance.cpu().numpy().T, left, overwrite_a=True)
    return (order[: max(1, rank)] - 1).tolist()


def cell_centers(X: Tensor, count: int, unit: Tensor, seed: int = 0) -> Tensor:
    """k-means centers of the rows, with distances measured in ``unit`` (d,), sorted by their coordinates."""
    # scikit-learn's clustering is slow to import.
    from sklearn.cluster import KMeans

    rows = X[some_rows(X, max(_MAX_ROWS, 10 * count), seed)].to(unit)
    origin = rows.mean(0)
    # Rounding makes ties, which gridded inputs are full of, fall the same way in any units.
    scaled = ((rows - origin) / unit).cpu().numpy().round(9)
    distinct = np.unique(scaled, axis=0)
    if len(distinct) <= count:
        centers = np.resize(distinct, (count, X.shape[1]))
    else:
        centers = KMeans(count, n_init=1, random_state=seed).fit(scaled).cluster_centers_.round(9)
    return origin + unit * torch.from_numpy(centers[np.lexsort(centers.T[::-1])]).to(unit)
