"""Users' numbers, rows and targets as tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._numpy.tables import Names, read_numbers, require_finite


def as_float(value: Any, what: str, names: Names = None) -> Tensor:
    """A floating-point tensor unchanged; anything else as float64, whatever torch's default dtype."""
    if isinstance(value, Tensor):
        if value.is_complex():
            raise ValueError(f"{what} must be real; got {value.dtype}.")
        return value if value.is_floating_point() else value.double()
    return torch.from_numpy(np.require(read_numbers(value, what, names), requirements=["C", "W"]))


def as_rows(
    X: Any, n_features: int | None = None, names: Names = None, what: str = "X", *, check: bool = True
) -> Tensor:
    """Finite inputs of shape (n, d). A vector counts as one column."""
    rows = as_float(X, what, names)
    given = tuple(rows.shape)
    if rows.ndim == 1:
        rows = rows[:, None]
    if rows.ndim != 2 or rows.shape[1] == 0 or n_features not in (None, rows.shape[1]):
        raise ValueError(f"{what} must have shape (rows, {n_features or 'features'}); got {given}.")
    if check:
        check_finite(rows, what, names)
    return rows


def as_targets(y: Any, rows: Tensor) -> Tensor:
    """Finite targets of shape (n,), with the dtype and device of ``rows``."""
    targets = as_float(y, "y")
    check_one_for_each(targets, rows)
    check_finite(targets.reshape(-1), "y", None)
    return targets.reshape(-1).to(rows)


def check_one_for_each(targets: Tensor, rows: Tensor) -> None:
    if targets.shape not in [(len(rows),), (len(rows), 1)]:
        raise ValueError(
            f"y must hold one value for each row of X; X has shape {tuple(rows.shape)} "
            f"and y has shape {tuple(targets.shape)}."
        )


def as_known_std(known_std: Any, rows: Tensor, *, check: bool = True) -> Tensor:
    """Each row's known noise, (n,), from that or from one number."""
    values = as_float(known_std, "known_std")
    if values.shape not in [(), (len(rows),), (len(rows), 1)]:
        raise ValueError(
            f"known_std must be one number, or one for each of the {len(rows)} rows; got {tuple(values.shape)}."
        )
    values = values.reshape(-1).expand(len(rows))
    if check:
        check_finite(values, "known_std", None)
        if len(values) and values.min() < 0:
            raise ValueError("known_std cannot be negative.")
    return values


def spread(values: Tensor) -> Tensor:
    """The standard deviation of each column. One that is constant up to rounding gets its size, or 1."""
    size = values.amax(0).maximum(-values.amin(0))
    deviation = values.std(0, correction=0)
    constant = deviation <= 8 * torch.finfo(values.dtype).eps * size
    found = torch.where(constant, torch.where(size > 0, size, 1.0), deviation)
    if ((found < 1e-100) | (found > 1e100)).any():
        raise ValueError("The spread of each column must lie between 1e-100 and 1e100. Use other units.")
    return found


def check_finite(values: Tensor, what: str, names: Names) -> None:
    # Values with a gradient may depend on latent sites, where a NaN is the sampler's to reject.
    if values.is_floating_point() and not values.requires_grad and not values.sum().isfinite():
        require_finite(values.cpu().double().numpy(), what, names)
