"""A table's columns, each as numbers or as labels. A declared type is trusted, and pandas does the parsing."""

import unicodedata
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from .checks import CATEGORY, DATE, DURATION, NUMBER, Names, as_table, check_columns, column_order, parse_numbers

TEXT = "text"

_KINDS = {
    **dict.fromkeys(["floating", "integer", "mixed-integer-float", "decimal", "boolean"], NUMBER),
    **dict.fromkeys(["datetime64", "datetime", "date", "period"], DATE),
    **dict.fromkeys(["timedelta64", "timedelta"], DURATION),
    **dict.fromkeys(["string", "empty", "mixed-integer"], TEXT),
    "categorical": CATEGORY,
}
"""By the name that pandas infers."""


def columns_of(X: ArrayLike, names: Names, count: int | None, who: str) -> list[pd.Series]:
    """Those of a table, in the order of ``names``; or those of plain rows."""
    frame = as_table(X)
    if frame is None or len(frame.shape) == 1:
        rows = np.ma.filled(X.astype(object), np.nan) if isinstance(X, np.ma.MaskedArray) else X
        rows = rows if isinstance(rows, np.ndarray) else np.asarray(rows, object)
        check_columns(rows.shape, count, who)
        return [pd.Series(column).infer_objects() for column in rows.T]
    given = list(frame.iter_columns())
    given = [given[j] for j in column_order(frame, names, "X")]
    check_columns((len(frame), len(given)), count, who)
    return [_as_pandas(each) for each in given]


def kind_of(values: pd.Series, what: str) -> str:
    """The kind that its type declares."""
    inferred = pd.api.types.infer_dtype(values.dropna())
    if inferred == "mixed" and all(isinstance(each, str | Real) for each in values.dropna()):
        return TEXT
    if inferred not in _KINDS:
        raise ValueError(f"{what} holds {inferred} values. Give numbers, text, categories, booleans or dates.")
    return _KINDS[inferred]


def labels_of(values: pd.Series) -> np.ndarray:
    """As text in one Unicode form, with "" where it is missing. The numbers 1 and 1.0 are one label."""
    places, distinct = pd.factorize(values)
    labels = [int(each) if isinstance(each, float) and each.is_integer() else each for each in distinct]
    texts = [unicodedata.normalize("NFC", str(each)) for each in labels]
    if not isinstance(values.dtype, pd.CategoricalDtype):
        texts = [each.strip() for each in texts]
    return np.array([*texts, ""], object)[places]


def numbers_of(values: pd.Series, what: str) -> np.ndarray:
    kind = kind_of(values, what)
    if kind == NUMBER:
        return values.to_numpy(float, na_value=np.nan)
    if kind in (DATE, DURATION):
        raise ValueError(f"{what} must hold numbers, as it did in the fit; it has {kind}s.")
    words = {"": np.nan, "nan": np.nan, "true": 1, "false": 0}
    try:
        return parse_numbers(np.array([words.get(each.lower(), each) for each in labels_of(values)], object))
    except ValueError as error:
        raise ValueError(f"{what} must hold numbers, as it did in the fit ({error}).") from error


def dates_of(values: pd.Series, what: str) -> pd.Series:
    """A period is its start. Text must be in ISO form, the only one in which day and month cannot be confused."""
    values, wanted = values.infer_objects(), f"{what} must hold dates, such as 2020-01-31, as it did in the fit"
    if isinstance(values.dtype, pd.PeriodDtype):
        return values.dt.start_time
    if values.dtype.kind == "M":
        return pd.to_datetime(values)
    texts = pd.Series(labels_of(values)).replace("NaT", "")
    if len(odd := texts[~texts.str.match(r"\d{4}-\d\d|$")]):
        raise ValueError(f"{wanted}; it has {odd.iloc[0]!r}.")
    zoned = texts[texts != ""].str.contains(r":\d\d.*(?:Z|[-+]\d\d:?\d*)$")
    if zoned.any() != zoned.all() and len(zoned):
        raise ValueError(f"{what} has times both with and without a time zone. Give all of them one.")
    try:
        return pd.to_datetime(texts, format="ISO8601", utc=bool(zoned.any()))
    except ValueError as error:
        raise ValueError(f"{wanted} ({error}).") from error


def days_of(values: pd.Series, column: dict[str, Any], what: str) -> np.ndarray:
    """Since 1970, in UTC where there is a time zone; or a duration's length."""
    if values.isna().all():
        return np.full(len(values), np.nan)
    if kind_of(values, what) == DURATION and column.get("zoned") is None:
        return (pd.to_timedelta(values) / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)
    if column["kind"] == DURATION:
        raise ValueError(f"{what} must hold durations, as it did in the fit. Convert it with pandas.to_timedelta.")
    dates = dates_of(values, what)
    zoned = dates.dt.tz is not None
    if column["zoned"] not in (None, zoned) and dates.notna().any():
        raise ValueError(
            f"{what} has {'a' if zoned else 'no'} time zone, unlike in the fit, so its times could be hours off. "
            "Add or remove the zone with .dt.tz_localize."
        )
    instants = (dates.dt.tz_convert(None) if zoned else dates).to_numpy()
    return (instants - np.datetime64(0, "s")) / np.timedelta64(1, "D")


def _as_pandas(series: Any) -> pd.Series:
    """From a narwhals Series. Its own ``to_pandas`` would need pyarrow."""
    is_category = type(series.dtype).__name__ in ("Categorical", "Enum")
    if isinstance(native := series.to_native(), pd.Series) and not (
        is_category and isinstance(native.dtype, pd.ArrowDtype)
    ):
        return native
    if series.dtype.is_numeric() or type(series.dtype).__name__ == "Duration":
        return pd.Series(series.to_numpy())
    return pd.Series(series.to_list(), dtype="category" if is_category else None)
