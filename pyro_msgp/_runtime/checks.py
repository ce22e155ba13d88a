"""Checks on what users pass: options, arrays and DataFrames."""

import unicodedata
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

Names = tuple[str, ...] | None

NUMBER, DATE, DURATION, CATEGORY = "number", "date", "duration", "category"
"""The kinds of a table's columns."""


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    """The choice that ``value`` names, in any letter case."""
    if isinstance(value, str) and value.lower() in choices:
        return value.lower()
    raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def whole_number(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= minimum:
        return int(value)
    raise ValueError(f"{name} must be an integer of at least {minimum}; got {value!r}.")


def as_table(table: object) -> Any:
    """A narwhals DataFrame or Series for one of any library, such as pandas, polars or Arrow; else None."""
    if isinstance(table, np.ndarray | list | tuple | Real) or hasattr(table, "requires_grad"):
        return None
    # Plain arrays, which a deployed predictor mostly gets, need not wait for this import.
    import narwhals

    frame: object = narwhals.from_native(cast(Any, table), eager_only=True, allow_series=True, pass_through=True)
    return frame if isinstance(frame, narwhals.DataFrame | narwhals.Series) else None


def column_names(table: object) -> Names:
    """A DataFrame's labels as text. Other input has none, and nor have columns that are numbered 0, 1, 2, ..."""
    labels = list(getattr(as_table(table), "columns", ()))
    return None if labels == list(range(len(labels))) else tuple(map(str, labels))


def column_order(frame: Any, names: Names, what: str) -> Sequence[int]:
    """Where the columns of these ``names`` are. If only one side has names, they are taken in order."""
    given, numbers = column_names(frame), tuple(map(str, range(frame.shape[1])))
    present, wanted = given or numbers, names or numbers
    return (
        _align(present, wanted, what) if (given and names) or set(present) == set(wanted) else range(len(present))
    )


def loosely(label: str) -> str:
    """Without the differences that typing makes: of padding, letter case and Unicode form."""
    return unicodedata.normalize("NFC", label.strip().casefold())


def find_column(column: int | str, names: Names, n_features: int) -> int:
    if not isinstance(column, str):
        if not -n_features <= column < n_features:
            raise ValueError(f"The kernel is on column {column} (counting from 0), but X has only {n_features}.")
        return int(column) % n_features
    for spell in (str, loosely):
        if len(matches := [j for j, name in enumerate(names or ()) if spell(name) == spell(column)]) == 1:
            return matches[0]
    have = f"the columns are {list(names)}" if names else "these rows have no column names"
    raise ValueError(f"The kernel is on the column {column!r}, but {have}.")


def read_numbers(table: ArrayLike, what: str, names: Names = None) -> np.ndarray:
    """``table`` as float64, with missing values as NaN, and its columns in the order of ``names``."""
    if hasattr(table, "toarray"):
        raise TypeError(f"{what} is a sparse matrix; pass a dense one, {what}.toarray().")
    frame = as_table(table)
    if frame is None or len(frame.shape) == 1:
        return _read_array(table, what) if frame is None else read_column(frame, what)
    given, order = list(frame.iter_columns()), column_order(frame, names, what)
    columns = [read_column(given[j], f"Column {given[j].name!r} of {what}") for j in order]
    return np.stack(columns, -1) if columns else np.empty(frame.shape)


def read_exposure(exposure: ArrayLike, n_rows: int, has_counts: bool) -> np.ndarray:
    """(n,), for a prediction."""
    if not has_counts:
        raise ValueError("exposure needs the likelihood 'poisson' or 'negative_binomial'.")
    values = read_numbers(exposure.detach().cpu() if hasattr(exposure, "detach") else exposure, "exposure")
    if values.shape not in [(), (n_rows,), (n_rows, 1)] or not (np.isfinite(values) & (values >= 0)).all():
        raise ValueError(
            f"exposure must be one number, or one for each of the {n_rows} rows; none may be negative."
        )
    return np.broadcast_to(values.reshape(-1), n_rows)


def check_columns(shape: Sequence[int], n_features: int | None, who: str) -> None:
    """The wording is scikit-learn's, which its users and its checks know."""
    if len(shape) != 2:
        raise ValueError(
            f"X must have shape (rows, features); got {tuple(shape)}. Reshape your data: "
            "X.reshape(-1, 1) for one feature, X.reshape(1, -1) for one row."
        )
    if n_features is None and not shape[1]:
        raise ValueError(f"X has 0 feature(s) (shape={tuple(shape)}) while a minimum of 1 is required.")
    if n_features not in (None, shape[1]):
        raise ValueError(f"X has {shape[1]} features, but {who} is expecting {n_features} features as input.")


def require_finite(values: np.ndarray, what: str, names: Names = None) -> None:
    bad = np.argwhere(~np.isfinite(values))
    if not len(bad):
        return
    row, *column = bad[0].tolist()
    place = f"row {row}"
    if column:
        place += f", column {names[column[0]] if names else column[0]!r}"
    value = "NaN" if np.isnan(values[tuple(bad[0])]) else "inf"
    rows = [str(each) for each in np.unique(bad[:, 0])[:9]]
    listed = f" (rows {', '.join(rows[:8])}{', ...' if len(rows) > 8 else ''})"
    others = f", and in {len(bad) - 1} more places{listed}" if len(bad) > 1 else ""
    raise ValueError(f"{what} has {value} in {place} (counting from 0){others}. Drop or fill those rows.")


def _read_array(table: ArrayLike, what: str) -> np.ndarray:
    array = np.asanyarray(table)
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {what} must be real.")
    if array.dtype.kind not in "biufO":
        raise ValueError(_not_numeric(what, array.dtype))
    try:
        return np.ma.filled(parse_numbers(array), np.nan).view(np.ndarray)
    except (TypeError, ValueError) as error:
        raise ValueError(_not_numeric(what, array.dtype)) from error


def parse_numbers(array: np.ndarray) -> np.ndarray:
    """As float64. Text must be a number as people write one: Python's own ``float`` reads "1_10" as 110."""
    if array.dtype.kind == "O" and (
        texts := [each for each in array.flat if isinstance(each, str) and "_" in each]
    ):
        raise ValueError(f"{texts[0]!r} is no number")
    return array.astype(np.float64, copy=False)


def read_column(series: Any, what: str) -> np.ndarray:
    dtype = series.dtype
    if dtype.is_temporal() or dtype.is_nested() or type(dtype).__name__ in ("Categorical", "Enum"):
        raise ValueError(_not_numeric(what, dtype))
    values, missing = series.to_numpy(), series.is_null().to_numpy()
    return _read_array(np.where(missing, None, values) if values.dtype.kind not in "biufc" else values, what)


def _not_numeric(what: str, dtype: object) -> str:
    return (
        f"{what} does not hold real numbers (its type is {dtype}). An estimator takes text, categories and "
        "dates in a DataFrame X. Elsewhere, encode them, for instance with pandas.get_dummies."
    )


def _align(found: Sequence[str], wanted: Sequence[str], what: str) -> Sequence[int]:
    """Positions in ``found`` of the ``wanted`` names. Letter case and padding count only if they must."""
    if tuple(found) == tuple(wanted):
        return range(len(found))
    for spell in (str, loosely):
        positions = {spell(name): j for j, name in enumerate(found)}
        if len(positions) == len(found) and sorted(positions) == sorted(map(spell, wanted)):
            return [positions[spell(name)] for name in wanted]
    missing = [name for name in wanted if name not in found]
    unknown = [name for name in found if name not in wanted]
    cause = f"missing {missing}, unexpected {unknown}" if missing or unknown else "some names are repeated"
    raise ValueError(f"The columns of {what} do not match the training columns {list(wanted)}: {cause}.")
