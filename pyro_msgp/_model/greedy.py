"""Choosing basis functions one at a time, over places, widths and whatever else a basis declares.

A fit with features of very different sizes gains nothing from free widths if it starts evenly spread.
"""

import math

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from .._core.cells import some_rows
from .._core.dataset import Dataset
from .._core.isolation import seeded
from .._core.parameter import Values
from .._rkhs.basis import CENTERS, SIGMA
from .._rkhs.family import Family
from .._rkhs.kernel import LENGTHSCALE, Kernel
from .function_prior import FunctionPrior

MANY_ROWS = 3000
"""The rows that a proposal looks at."""

_PLACES = 400
_SCALES = (0.125, 0.18, 0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 2.8, 4.0, 8.0)
"""The greedy candidates' standard deviations, as multiples of a first guess."""


def greedy_basis(
    function: FunctionPrior,
    data: Dataset,
    kernel: Kernel,
    seed: int,
    present: Values | None = None,
    narrow: bool = True,
) -> Values:
    """Latent values for the basis ``present``, filled up to the function's number; none if the rows allow too few.

    ``data.y`` is (n,) or (n, k). With ``narrow`` the lengthscale may shrink.
    """
    family, X = Family(kernel, function.family.rule), data.X
    narrow = narrow and function.sites[LENGTHSCALE.name].is_latent and family.decays
    candidates = _candidates(function, family, X, present, narrow, seed)
    values = Family(kernel, family.rule.aligned).feature_map(candidates).values(X)
    taken = values[:0] if present is None else family.feature_map(present).values(X)
    count = function.n_basis - len(taken)
    chosen = forward_selection(
        values, data.y, torch.ones_like(X[:, 0]) if data.weight is None else data.weight, count, taken
    )
    if present is not None:
        # Where nothing new is left to add, more of the same keeps the fit as good as it was.
        chosen += [k for k in range(len(values)) if k not in chosen][: count - len(chosen)]
    if len(chosen) < count:
        return {}

    picks, lengthscale = family.select(candidates, chosen), kernel.lengthscale
    if narrow:
        # The narrowest pick sets the lengthscale, so that all are permitted. It may grow only where the widths
        # alone say how fast the functions change.
        shrink = (picks[SIGMA.name] / lengthscale.square()).min().sqrt()
        lengthscale = lengthscale * (shrink.clamp(max=1) if present or family.further_parameters else shrink)
    basis = family.basis_in(picks)
    for name, value in (present or {}).items():
        basis[name] = torch.cat([value, basis[name]]) if "basis" in family.parameters[name].axes else value
    return family.as_latent(basis, family.kernel_at({LENGTHSCALE.name: lengthscale})) | {
        LENGTHSCALE.name: lengthscale
    }


def further_values(function: FunctionPrior, count: int, seed: int) -> Values:
    """The basis's further parameters for ``count`` functions: draws from their priors, or their fixed values."""
    values, rounds = {}, math.ceil(count / function.n_basis)
    for parameter in function.family.further_parameters:
        site = function.sites[parameter.name]
        values[parameter.name] = site.start.double()
        if "basis" in parameter.axes:
            with seeded(seed):
                draws = site.prior.sample([rounds]) if site.prior else site.start.expand(rounds, *site.start.shape)
            values[parameter.name] = draws.flatten(0, 1)[:count].double()
    return values


def match_priors(function: FunctionPrior, start: Values) -> Values:
    """Number the proposed basis functions so that each lies as near as it can to its own prior."""
    if CENTERS.name not in start:
        return start
    anchors = function.sites[CENTERS.name].start.double()
    distances = torch.cdist(*((points - anchors[0]) / function.cell for points in (anchors, start[CENTERS.name])))
    return function.family.select(start, linear_sum_assignment(distances.square().cpu().numpy())[1].tolist())


def _candidates(
    function: FunctionPrior, family: Family, X: Tensor, present: Values | None, narrow: bool, seed: int
) -> Values:
    places = X[some_rows(X, max(_PLACES, 2 * function.n_basis), seed)]
    own = typical = family.kernel.lengthscale.square().expand(1, X.shape[1])
    if present is not None and function.widths.is_free:
        typical = family.feature_map(present).basis.sigma.median(0, keepdim=True).values
    scales = X.new_tensor(_SCALES if function.widths.is_free else (1.0,))
    options = scales[:, None].square() * typical
    options = options if narrow else options[(options > 1.02 * family.rule.min_ratio * own).all(1) | (scales == 1)]
    grid = {CENTERS.name: places.repeat(len(options), 1), SIGMA.name: options.repeat_interleave(len(places), 0)}
    return grid | further_values(function, len(places) * len(options), seed)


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
