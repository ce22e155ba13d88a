"""What the estimators accept as data, as a device and as a dtype."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._math.rows import Rows
from .._math.tensors import as_float, as_known_std, check_finite, check_one_for_each
from .._numpy.tables import Names, check_columns, column_names

COPIED_VALUES = 10**6


def is_small(rows: Rows) -> bool:
    """Whether to copy and standardize the rows, and keep them for ``to_arviz``. Others are read where they lie."""
    return rows.X.numel() <= COPIED_VALUES and rows.team.size == 1


def read_training_data(
    X: Any, y: Any, known_std: Any, device: torch.device, encode: Callable[[Any], Any] = lambda y: y
) -> tuple[Rows, Names]:
    """Checked rows, without those that are wholly empty, as spreadsheets leave them."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    names = column_names(X)
    inputs = _view(X, "X", names)
    check_columns(inputs.shape, None, "")
    rows = _checked(inputs, encode(y), known_std, names)
    if not len(rows):
        raise ValueError(
            f"X has no rows: 0 sample(s) (shape={tuple(rows.X.shape)}) while a minimum of 1 is required."
        )
    if is_small(rows):
        return rows[torch.arange(len(rows), device=rows.X.device)].to(device), names
    return (rows if isinstance(X, np.memmap) or device.type == "cpu" else rows.to(device)), names


def read_inputs(X: Any, n_features: int, names: Names, who: str) -> Tensor:
    inputs = _view(X, "X", names)
    check_columns(inputs.shape, n_features, who)
    check_finite(inputs, "X", names)
    return inputs


def read_rows(X: Any, y: Any, known_std: Any, n_features: int, names: Names, who: str) -> Rows:
    inputs = _view(X, "X", names)
    check_columns(inputs.shape, n_features, who)
    return _checked(inputs, y, known_std, names)


def find_device(name: str | torch.device) -> torch.device:
    try:
        return torch.zeros((), dtype=torch.float64, device=name).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise ValueError(f"device={name!r} is not available here for float64 work: {error}") from error


def find_dtype(dtype: Any) -> str:
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.").lower()
    if name not in ("float", "float32", "float64"):
        raise ValueError(f"dtype must be float32 or float64; got {dtype!r}.")
    return np.dtype(name).name


def _checked(X: Tensor, y: Any, known_std: Any, names: Names) -> Rows:
    targets = _view(y, "y", None).to(X.device)
    check_one_for_each(targets, X)
    known = None if known_std is None else as_known_std(known_std, X, check=False).detach().to(X.device)
    rows, kept = Rows(X, targets.reshape(-1), known), None
    if rows.y.sum().isnan():
        empty = X.isnan().all(1) & rows.y.isnan()
        # They are filled for the checks below, so that an error gives the user's own row number.
        known = None if known is None else known.masked_fill(empty, 0)
        rows, kept = Rows(X.masked_fill(empty[:, None], 0), rows.y.masked_fill(empty, 0), known), ~empty
    check_finite(rows.X, "X", names)
    check_finite(rows.y, "y", None)
    if known is not None:
        as_known_std(known, X)
    return rows if kept is None else rows[kept]


def _view(values: Any, what: str, names: Names) -> Tensor:
    """Arrays of numbers are not copied, so that a mapped file stays on disk. Nothing here writes to them."""
    if isinstance(values, np.ndarray) and not np.ma.isMaskedArray(values):
        whole_steps = all(stride >= 0 and stride % values.itemsize == 0 for stride in values.strides)
        if whole_steps and values.dtype in (np.float32, np.float64, np.int16, np.int32, np.int64):
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                return torch.from_numpy(values)
    return as_float(values, what, names).detach()
