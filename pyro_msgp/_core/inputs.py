"""The one place that checks users' numbers, rows and targets, and makes tensors of them."""

import math
import warnings
from types import SimpleNamespace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._runtime.checks import Names, check_columns, read_numbers, require_finite
from .handlers import plate_shape

Device = str | torch.device


def as_float(value: ArrayLike, what: str, names: Names = None) -> Tensor:
    """A floating-point tensor unchanged; anything else as float64, whatever torch's default dtype."""
    if isinstance(value, Tensor):
        if value.is_complex():
            raise ValueError(f"{what} must be real; got {value.dtype}.")
        # A tensor that was made in inference mode cannot be used where gradients are taken.
        value = value.clone() if value.is_inference() else value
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
    batched: bool = False,
) -> Tensor:
    """Finite inputs (n, d), with their columns in the order of ``names``; or if ``batched``, (..., n, d).

    For a model, a vector counts as one column and a tensor keeps its gradient. For the named ``estimator``, the
    shape is as strict as in scikit-learn, and an array keeps its dtype and its memory.
    """
    if estimator is not None:
        rows = _in_place(X, what, names)
        check_columns(rows.shape, n_features, estimator)
    else:
        given = as_float(X, what, names)
        vectors = batched and n_features == 1 and given.ndim > 1 and given.shape[-1] > 1 and bool(plate_shape())
        rows = given[..., None] if given.ndim == 1 or vectors else given
        if (
            not 2 <= rows.ndim <= (math.inf if batched else 2)
            or not rows.shape[-1]
            or n_features not in (None, rows.shape[-1])
        ):
            raise ValueError(
                f"{what} must have shape (rows, {n_features or 'features'}); got {tuple(given.shape)}."
            )
    if check:
        check_finite(rows, what, names)
    return rows


def read_targets(y: ArrayLike, rows: Tensor, *, check: bool = True) -> Tensor:
    """Finite targets (n,), on the device of ``rows``."""
    targets = as_float(y, "y") if isinstance(y, Tensor) else _in_place(y, "y", None)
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
        require_finite((values.flatten(0, -2) if values.ndim > 2 else values).cpu().double().numpy(), what, names)


def warn_of_sentinels(values: Tensor, what: str, names: Names = None) -> None:
    """One code for "missing", such as 1e9 or −999, sets the scale of a whole column (of ``values``, (n, d))."""
    sample = torch.cat([values[:: 1 + len(values) // 10_000], values.amin(0)[None], values.amax(0)[None]])
    for j, column in enumerate(sample.double().cpu().numpy().T):
        distinct = np.unique(column)
        if len(distinct) < 8:
            continue
        # Up to two codes at each end.
        low, high = distinct[2], distinct[-3]
        if far := distinct[(distinct < low - 20 * (high - low)) | (distinct > high + 20 * (high - low))].tolist():
            place = what if what == "y" else f"column {names[j] if names else j!r} of {what}"
            warnings.warn(
                f"There is a value of {max(far, key=abs):g} in {place}, whose others lie from about {low:g} to "
                f"{high:g}. It can ruin the fit. If it stands for a missing value, drop or fill those rows; if "
                "it is real, transform the column, say by a logarithm.",
                stacklevel=4,
            )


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
            # Torch warns of an array that cannot be written to, so it is shown one that claims it can.
            interface = values.__array_interface__ | {"data": (values.ctypes.data, False)}
            return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, owner=values)))
    return as_float(values, what, names).detach()
