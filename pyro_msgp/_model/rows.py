"""The arguments of a ``MultiscaleModel``, checked and gathered in a ``Dataset``.

Under inference the checks are skipped, since an earlier run has passed them.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._core.dataset import Dataset, require_exposed
from .._core.handlers import density_only
from .._core.inputs import read_amounts, read_targets
from .._objectives.likelihoods import Likelihood
from .._runtime.checks import Names


def training_rows(
    likelihood: Likelihood,
    X: Tensor,
    names: Names,
    y: ArrayLike,
    known_std: ArrayLike | None = None,
    weight: Tensor | None = None,
    exposure: ArrayLike | None = None,
) -> Dataset:
    """``X`` has been read already."""
    if weight is not None:
        # What a row that does not count holds, even NaN, must have no effect.
        y = read_targets(y, X, check=False).to(X)
        y = torch.where(weight > 0, y, y[weight.argmax()[None]])
    targets = read_targets(y, X, check=not density_only()).to(X)
    if not len(targets):
        raise ValueError("X and y have no rows.")
    if not density_only():
        likelihood.check(targets)
    return replace(new_rows(likelihood, X, known_std, exposure), y=targets, weight=weight, names=names)


def new_rows(
    likelihood: Likelihood, X: Tensor, known_std: ArrayLike | None, exposure: ArrayLike | None
) -> Dataset:
    """Rows to predict at. Their targets are placeholders."""
    likelihood.check_known_std(known_std)
    likelihood.check_exposure(exposure)
    known = None if known_std is None else read_amounts(known_std, X, "known_std", check=not density_only()).to(X)
    exposed = None if exposure is None else read_amounts(exposure, X, "exposure", check=not density_only()).to(X)
    require_exposed(None if density_only() else exposed)
    return Dataset(X, X[:, 0], known, exposure=exposed)


def row_weights(X: Tensor, sample_weight: ArrayLike | None, amounts: Sequence[Tensor] = ()) -> Tensor | None:
    """The product of ``sample_weight`` and the ``amounts`` of any masks and scales over the rows."""
    factors = [read_amounts(amount, X, "A mask or scale over the rows", check=False) for amount in amounts]
    if sample_weight is not None:
        factors.append(read_amounts(sample_weight, X, "sample_weight", check=not density_only()))
    return reduce(operator.mul, (each.to(X) for each in factors)) if factors else None
