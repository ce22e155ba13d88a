"""What the estimators accept as data and as a device."""

from typing import Any

import torch
from torch import Tensor

from .._math.tensors import as_float, as_rows, as_targets
from .._numpy.tables import Names, column_names
from .._pyro.layout import Layout


def read_training_data(X: Any, y: Any, device: torch.device) -> tuple[Tensor, Tensor, Names]:
    """Copies of X and y in float64, without the rows that are wholly empty, as spreadsheets leave them."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    names = column_names(X)
    rows, targets = _as_matrix(X, names), as_float(y, "y").detach().to(torch.float64)
    empty = torch.zeros(len(rows), dtype=torch.bool, device=rows.device)
    if targets.shape in [(len(rows),), (len(rows), 1)]:
        targets = targets.reshape(-1).to(rows)
        empty = rows.isnan().all(1) & targets.isnan()
        # They are filled for the checks below, so that an error gives the user's own row number.
        rows, targets = rows.masked_fill(empty[:, None], 0), targets.masked_fill(empty, 0)
    rows = as_rows(rows, names=names)
    return rows[~empty].to(device), as_targets(targets, rows)[~empty].to(device), names


def read_inputs(X: Any, layout: Layout) -> Tensor:
    return layout.read(_as_matrix(X, layout.feature_names))


def find_device(name: str | torch.device) -> torch.device:
    try:
        return torch.zeros((), dtype=torch.float64, device=name).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise ValueError(f"device={name!r} is not available here for float64 work: {error}") from error


def _as_matrix(X: Any, names: Names) -> Tensor:
    rows = as_float(X, "X", names).detach().to(torch.float64)
    if rows.ndim != 2:
        raise ValueError(
            f"X must have shape (rows, features); got {tuple(rows.shape)}. Reshape your data: "
            "X.reshape(-1, 1) for one feature, X.reshape(1, -1) for one row."
        )
    return rows
