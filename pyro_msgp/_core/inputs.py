"""The one place that checks users' numbers, rows and targets, and makes tensors of them."""

import warnings

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._runtime.checks import Names, check_columns, read_numbers, require_finite

Device = str | torch.device


def as_float(value: ArrayLike, what: str, names: Names = None) -> Tensor:
    """A floating-point tensor unchanged; anything else as float64, whatever torch's default dtype."""
    if isinstance(value, Tensor):
        if value.is_complex():
            raise ValueError(f"{what} must be real; got {value.dtype}.")
        return value if value.is_floating_point() else value.double()
    return torch.from_numpy(np.require(read_numbers(value, what, names), requirements=["C", "W"]))


def read_inputs(
    X: ArrayLike,
    n_features: int | None = None,
    names: Names = None,
    what: str = "X",
    *,
    estimator: str | None = None,
    check: bool = True,
) -> Tensor:
    """Finite inputs (n, d), with their columns in the order of ``names``.

    For a model, a vector counts as one column and a tensor keeps its gradient. For the named ``estimator``, the
    shape is as strict as in scikit-learn, and an array keeps its dtype and its memory.
    """
    if estimator is not None:
        rows = _in_place(X, what, names)
        check_columns(rows.shape, n_features, estimator)
    else:
        given = as_float(X, what, names)
        rows = given[:, None] if given.ndim == 1 else given
        if rows.ndim != 2 or rows.shape[1] == 0 or n_features not in (None, rows.shape[1]):
            raise ValueError(
                f"{what} must have shape (rows, {n_features or 'features'}); got {tuple(given.shape)}."
            )
    if check:
        check_finite(rows, what, names)
    return rows


def read_targets(y: ArrayLike, rows: Tensor, *, check: bool = True) -> Tensor:
    """Finite targets (n,), on the device of ``rows``."""
    targets = y if isinstance(y, Tensor) and y.is_floating_point() else _in_place(y, "y", None)
    if targets.shape not in [(len(rows),), (len(rows), 1)]:
        raise ValueError(
            f"y must hold one value for each row of X; X has shape {tuple(rows.shape)} "
            f"and y has shape {tuple(targets.shape)}."
        )
    targets = targets.reshape(-1)
    if check:
        check_finite(targets, "y")
    return targets.to(rows.device)


def read_amounts(amounts: ArrayLike, rows: Tensor, what: str, *, check: bool = True) -> Tensor:
    """Each row's weight or known noise, (n,), from that or from one number."""
    values = as_float(amounts, what)
    if values.shape not in [(), (len(rows),), (len(rows), 1)]:
        raise ValueError(
            f"{what} must be one number, or one for each of the {len(rows)} rows; got {tuple(values.shape)}."
        )
    values = values.reshape(-1).expand(len(rows))
    if check:
        check_finite(values, what)
        if len(values) and values.min() < 0:
            raise ValueError(f"{what} cannot be negative.")
    return values.to(rows.device)


def check_finite(values: Tensor, what: str, names: Names = None) -> None:
    # Values with a gradient may depend on latent sites, where a NaN is the sampler's to reject.
    if values.is_floating_point() and not values.requires_grad and not values.sum().isfinite():
        require_finite(values.cpu().double().numpy(), what, names)


def find_device(name: Device) -> torch.device:
    try:
        return torch.zeros((), dtype=torch.float64, device=name).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise ValueError(f"device={name!r} is not available here for float64 work: {error}") from error


def find_dtype(dtype: object) -> str:
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.").lower()
    if name not in ("float", "float32", "float64"):
        raise ValueError(f"dtype must be float32 or float64; got {dtype!r}.")
    return np.dtype(name).name


def _in_place(values: ArrayLike, what: str, names: Names) -> Tensor:
    """Arrays of numbers are not copied, so that a mapped file stays on disk. Nothing here writes to them."""
    if isinstance(values, np.ndarray) and not np.ma.isMaskedArray(values):
        whole_steps = all(stride >= 0 and stride % values.itemsize == 0 for stride in values.strides)
        if whole_steps and values.dtype in (np.float32, np.float64, np.int16, np.int32, np.int64):
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                return torch.from_numpy(values)
    return as_float(values, what, names).detach()
