"""Choosing basis functions one at a time, over places, widths and whatever else a basis declares.

A fit with features of very different sizes gains nothing from free widths if it starts evenly spread.
"""

import math

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from .._core.cells import median, some_rows
from .._core.dataset import Dataset
from .._core.isolation import seeded
from .._core.parameter import Values
from .._rkhs.basis import CENTERS, SIGMA
from .._rkhs.family import Family
from .._rkhs.kernel import LENGTHSCALE, Kernel
from .part_prior import PartPrior

MANY_ROWS = 3000
"""The rows that a proposal looks at."""

_PLACES = 400
_SCALES = (0.125, 0.18, 0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 2.8, 4.0, 8.0)
"""The greedy candidates' standard deviations, as multiples of a first guess."""
_ROUNDS = 8
"""Of the selection, where further parameters are drawn at random."""


def greedy_basis(
    part: PartPrior,
    data: Dataset,
    kernel: Kernel,
    seed: int,
    present: Values | None = None,
    narrow: bool = True,
) -> Values:
    """Latent values for the basis ``present``, filled up to the part's number; none if the rows allow too few.

    ``data.y`` is (n,) or (n, k). With ``narrow`` the lengthscale may shrink.
    """
    family, X = Family(kernel, part.family.rule), data.X
    narrow = narrow and part.sites[LENGTHSCALE.name].is_latent and family.decays
    taken = X.new_zeros(0, len(X)) if present is None else family.feature_map(present).values(X)
    precision, count = (
        torch.ones_like(X[:, 0]) if data.weight is None else data.weight,
        part.n_basis - len(taken),
    )
    grid, picks = _grid(part, family, X, present, narrow, seed), None
    size = len(grid[CENTERS.name])
    for attempt in range(_ROUNDS if family.further_parameters else 1):
        candidates = grid | further_values(part, size, seed + attempt)
        if picks is not None:
            # The earlier picks stay, and lend their further values to every other candidate.
            lent = family.select(picks, [k % len(picks[CENTERS.name]) for k in range(size)])
            mixed = family.select(
                family.joined(candidates, lent | grid), [k + size * (k % 2) for k in range(size)]
            )
            candidates = family.joined(picks, mixed)
        feature_map = Family(kernel, family.rule.aligned).feature_map(candidates)
        values = feature_map.values_in_chunks(X)
        chosen = forward_selection(values, data.y, precision, count, taken)
        if present is not None:
            # Where nothing new is left to add, more of the same keeps the fit as good as it was.
            chosen += [k for k in range(len(values)) if k not in chosen][: count - len(chosen)]
        if len(chosen) < count:
            return {}
        picks = family.select(candidates, chosen)

    assert picks is not None
    lengthscale, basis = kernel.lengthscale, family.joined(present or {}, family.basis_in(picks))
    if narrow:
        # The narrowest pick sets the lengthscale, so that all are permitted.
        shrink = (picks[SIGMA.name] / lengthscale.square()).min().sqrt()
        lengthscale = lengthscale * (shrink.clamp(max=1) if present else shrink)
    if narrow and family.further_parameters:
        # These functions may change faster than their widths say. Their norms tell which lengthscale suits them.
        options = (lengthscale / 2**k for k in range(8))
        lengthscale = min(
            options, key=lambda each: family.feature_map(basis | {LENGTHSCALE.name: each}).log_size()
        )
    return family.as_latent(basis, family.kernel_at({LENGTHSCALE.name: lengthscale})) | {
        LENGTHSCALE.name: lengthscale
    }


def further_values(part: PartPrior, count: int, seed: int) -> Values:
    """The basis's further parameters for ``count`` functions: draws from their priors, or their fixed values."""
    values, rounds = {}, math.ceil(count / part.n_basis)
    for parameter in part.family.further_parameters:
        site = part.sites[parameter.name]
        values[parameter.name] = site.start.double()
        if "basis" in parameter.axes:
            with seeded(seed):
                draws = site.prior.sample([rounds]) if site.prior else site.start.expand(rounds, *site.start.shape)
            values[parameter.name] = draws.flatten(0, 1)[:count].double()
    return values


def match_priors(part: PartPrior, start: Values) -> Values:
    """Number the proposed basis functions so that each lies as near as it can to its own prior."""
    if CENTERS.name not in start:
        return start
    anchors = part.sites[CENTERS.name].start.double()
    distances = torch.cdist(*((points - anchors[0]) / part.cell for points in (anchors, start[CENTERS.name])))
    return part.family.select(start, linear_sum_assignment(distances.square().cpu().numpy())[1].tolist())


def _grid(part: PartPrior, family: Family, X: Tensor, present: Values | None, narrow: bool, seed: int) -> Values:
    places = X[some_rows(X, max(_PLACES, 2 * part.n_basis), seed)]
    kernel_sigma = typical = family.kernel.lengthscale.square().expand(1, X.shape[1])
    if present is not None and part.widths.is_free:
        typical = median(family.feature_map(present).basis.sigma)[None]
    scales = X.new_tensor(_SCALES if part.widths.is_free else (1.0,))
    options = scales[:, None].square() * typical
    options = (
        options
        if narrow
        else options[(options > 1.02 * family.rule.min_ratio * kernel_sigma).all(1) | (scales == 1)]
    )
    return {CENTERS.name: places.repeat(len(options), 1), SIGMA.name: options.repeat_interleave(len(places), 0)}


def forward_selection(candidates: Tensor, y: Tensor, precision: Tensor, count: int, present: Tensor) -> list[int]:
    """Orthogonal least squares: the rows of ``candidates`` (k, n) that best explain ``y`` (n,) or (n, j).

    They join a constant and the rows of ``present``. Each of the n values counts with its ``precision``.
    Fewer than ``count`` are returned if the others add nothing new. The ``candidates`` are overwritten.
    """
    root = precision.sqrt()
    candidates, y = candidates.mul_(root), y.reshape(len(y), -1) * root[:, None]
    directions = new = torch.linalg.qr(torch.cat([root[None], present * root]).mT).Q.mT
    size = torch.linalg.vector_norm(candidates, dim=-1).square()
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
