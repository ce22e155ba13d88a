"""How the function depends on each of the user's own columns."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._runtime.checks import CATEGORY, NUMBER
from .._runtime.encoding import codes_of
from .posterior import Posterior
from .predictive import Predictive
from .sampling import draws_of_the_mean

TYPICAL_ROWS = 500
"""Averages over so many rows give a share to about a tenth of its size."""

_MOST_LEVELS, _JOINT_POINTS, _DRAWS = 30, 1500, 400


class Column(NamedTuple):
    name: str
    kind: str
    places: list[int]
    """Among the encoded columns."""
    levels: list[str]
    """Of a category: the commonest, in their order."""
    codes: np.ndarray | None
    """Those, encoded."""

    def grid(self, rows: Tensor, count: int) -> Tensor:
        """Encoded values (g, places) that cover it: its levels, its two values, or ``count`` in a row."""
        if self.codes is not None:
            return rows.new_tensor(self.codes)
        values = rows[:, self.places[0]].unique()
        if len(values) > 2:
            # Halfway to the quantiles, so that a skewed column has points where its rows are.
            shares = torch.linspace(0, 1, count, dtype=rows.dtype, device=rows.device)
            values = (values[0].lerp(values[-1], shares) + values.quantile(shares)) / 2
        # A second place marks the gaps, and these are none.
        return torch.nn.functional.pad(values[:, None], (0, len(self.places) - 1))


def own_columns(posterior: Posterior) -> list[Column]:
    encoding, d = posterior.encoding, posterior.n_features
    described = encoding.columns if encoding else [{"kind": NUMBER}] * d
    names = (encoding.names if encoding else posterior.feature_names) or [f"x[{j}]" for j in range(len(described))]
    columns = []
    for j, (name, column) in enumerate(zip(["x"] if names == ["x[0]"] else names, described, strict=True)):
        levels, codes = [], None
        if column["kind"] == CATEGORY:
            common = np.sort(np.argsort(-np.array(column["shares"]), kind="stable")[:_MOST_LEVELS])
            levels, codes = [column["levels"][k] or "(blank)" for k in common], codes_of(column)[common]
        columns.append(Column(name, column["kind"], encoding.places[j] if encoding else [j], levels, codes))
    return columns


def with_independent_columns(posterior: Posterior, rows: Tensor) -> Tensor:
    """At least 1,000 rows, in which each column is shuffled by itself. Only then do shares of a variance exist."""
    random, rows = np.random.default_rng(0), rows.repeat(math.ceil(1000 / len(rows)), 1)
    for column in own_columns(posterior):
        order = torch.from_numpy(random.permutation(len(rows))).to(rows.device)
        rows[:, column.places] = rows[order][:, column.places]
    return rows


@torch.no_grad()
def importances(posterior: Posterior, rows: Tensor) -> list[float]:
    """Each column's total Sobol index: the share of the function's variance that it has a part in.

    The ``rows`` have independent columns. The index is the mean squared change when a column is taken from another
    row (Jansen 1999), over twice the variance. Sampling error can take that above 1, where it is cut.
    """
    values, others, shares = posterior.in_chunks(posterior.latent, rows), rows.roll(1, 0), []
    whole = (values.roll(1, -1) - values).square().mean()
    for column in own_columns(posterior):
        changed = rows.clone()
        changed[:, column.places] = others[:, column.places]
        change = posterior.in_chunks(posterior.latent, changed) - values
        shares.append(min(1.0, float(change.square().mean() / whole)) if whole > 0 else 0.0)
    return shares


def scales(posterior: Posterior, rows: Tensor, shares: list[float]) -> list[float]:
    """The size of each column's effect over its typical slope, given the columns' ``importances``.

    For a draw of a GP with a Gaussian kernel that is about the lengthscale, and for a straight line the column's
    standard deviation. It is NaN for a column that has under three values, or next to no effect.
    """

    @torch.enable_grad()
    def squared_slopes(chunk: Tensor) -> Tensor:
        chunk = chunk.clone().requires_grad_()
        outputs = posterior.latent(chunk).view(-1, len(chunk)) + 0 * chunk.sum(1)
        slopes = [torch.autograd.grad(each.sum(), chunk, retain_graph=True)[0].mT for each in outputs]
        return torch.stack(slopes).square().mean(0)

    with torch.no_grad():
        values = posterior.in_chunks(posterior.latent, rows)
        ratios = (values.var(-1, correction=0).mean() / posterior.in_chunks(squared_slopes, rows).mean(1)).sqrt()
    return [
        float(ratios[each.places[0]]) * share**0.5
        if share > 0.002 and each.kind != CATEGORY and len(each.grid(rows, 3)) > 2
        else np.nan
        for each, share in zip(own_columns(posterior), shares, strict=True)
    ]


class Effect(NamedTuple):
    grids: list[Tensor]
    """One for each column."""
    mean: np.ndarray
    """(outputs, *grid)"""
    deviations: np.ndarray
    """(draws, outputs, *grid): how far draws from the posterior lie from that."""


@torch.no_grad()
def partial_dependence(posterior: Posterior, rows: Tensor, columns: list[Column]) -> Effect:
    """The mean prediction over the ``rows``, with the ``columns`` set to each point of a grid (Friedman 2001).

    Its shape comes from the first hundred rows, so they must be in random order. Its level comes from all.
    """
    is_whole = len(columns) == len(own_columns(posterior))
    counts = (200, 40) if is_whole else (50, 16)
    grids = [column.grid(rows, counts[len(columns) - 1]) for column in columns]
    shape = [len(grid) for grid in grids]
    points = rows[: 1 if is_whole else 100].repeat(*shape, 1, 1)
    for axis, (column, grid) in enumerate(zip(columns, grids, strict=True)):
        points.movedim(axis, -3)[..., column.places] = grid[:, None]
    mean = (
        posterior.in_chunks(Predictive(posterior).mean, points.flatten(0, -2))
        .view(-1, *points.shape[:-1])
        .mean(-1)
    )

    if not is_whole:
        middle, every = tuple(size // 2 for size in shape), rows.clone()
        for column, grid, place in zip(columns, grids, middle, strict=True):
            every[:, column.places] = grid[place]
        level = posterior.in_chunks(Predictive(posterior).mean, every).view(len(mean), -1).mean(1)
        mean += (level - mean.movedim(0, -1)[middle]).view(-1, *[1] * len(shape))
    few = points[..., : max(2, _JOINT_POINTS // mean[0].numel()), :]
    draws = draws_of_the_mean(posterior, few.flatten(0, -2), _DRAWS).view(_DRAWS, -1, *few.shape[:-1]).mean(-1)
    return Effect(grids, mean.cpu().numpy(), (draws - draws.mean(0)).cpu().numpy())
