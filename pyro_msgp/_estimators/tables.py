"""Fitting to a table: learning its ``Encoding`` with scikit-learn's transformers, and allowing for its gaps."""

import contextlib
import re
import warnings
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.covariance import ledoit_wolf
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from .._core.dataset import SAMPLE, Dataset
from .._predict.posterior import Posterior
from .._rkhs.kernel import Kernel, SumKernel
from .._runtime.checks import as_table, column_names
from .._runtime.encoding import (
    CATEGORY,
    DATE,
    NUMBER,
    Encoding,
    days_of,
    encode,
    level_key,
    numbers_of,
    table_columns,
    texts_of,
    width_of,
)

MAX_LEVELS = 40
_NUMERALS = re.compile(r"[-+$€£]?\d[\d\s.,/:%-]*")


def learn_encoding(X: ArrayLike) -> tuple[Encoding, np.ndarray] | None:
    """With the encoded rows; None for what is no table, or an empty one."""
    frame, names = as_table(X), column_names(X)
    if frame is None or len(frame.shape) == 1 or 0 in frame.shape:
        return None
    given = table_columns(X, names, None, "")
    columns = [_describe(values, f"Column {values.name!r} of X") for values in given]
    x = encode(given, columns, names)
    if not x.shape[1]:
        raise ValueError("X has no column that can be used: each is empty, or text that never repeats.")

    for column, values in zip(
        columns, np.split(x, np.cumsum([width_of(each) for each in columns[:-1]], dtype=int), 1), strict=True
    ):
        if (
            column["kind"] == NUMBER
            and len(counts := np.unique(values[np.isfinite(values)], return_counts=True)[1]) == 2
        ):
            column["shares"] = (counts / counts.sum()).tolist()

    # inf is refused later, with its row.
    sample = np.where(np.isfinite(x), x, np.nan)[~np.isnan(x).all(1)]
    bounds = np.nan_to_num(np.stack([np.fmin.reduce(sample), np.fmax.reduce(sample)]))
    sample = sample[:: 1 + len(sample) // SAMPLE].repeat(1 + (len(sample) == 1), 0)
    sample = np.where(np.isnan(sample).all(0), bounds.mean(0), sample)
    scaler = StandardScaler().fit(sample)
    z = SimpleImputer().fit_transform(scaler.transform(sample))
    correlation = 0.999 * ledoit_wolf(z)[0]
    np.fill_diagonal(correlation, np.maximum(1, correlation.diagonal() + 1e-3))
    return Encoding(names, columns, scaler.mean_, scaler.scale_, correlation, bounds), x


def on_encoded_columns(kernel: Kernel, encoding: Encoding) -> Kernel:
    """A kernel that speaks of the table's own columns, where a category is one."""
    places = encoding.places

    def widened(factor: Kernel, columns: tuple[int, ...] | None) -> Kernel:
        widths = torch.tensor(
            [len(places[j]) for j in columns or range(len(places))], device=factor.lengthscale.device
        )
        along = [p.name for p in factor._declared() if p.axes == ("feature",)]
        values = {
            name: getattr(factor, name) for name in along if 1 < len(widths) == getattr(factor, name).shape[-1]
        }
        return factor._replace(**{name: value.repeat_interleave(widths, -1) for name, value in values.items()})

    if not isinstance(kernel, SumKernel):
        return widened(kernel, None)
    kernel = kernel._numbered(encoding.names, len(places))
    if any(columns and not any(places[j] for j in columns) for columns in kernel._columns.values()):
        raise ValueError("A part of the kernel is only on columns that are left out.")
    kernel._factors = {label: widened(factor, kernel._columns[label]) for label, factor in kernel._factors.items()}
    kernel._columns = {
        label: own and tuple(k for j in own for k in places[j]) for label, own in kernel._columns.items()
    }
    return kernel


def with_gaps_as_noise(data: Dataset, filled: Dataset, fit: Posterior) -> Dataset:
    """The ``filled`` rows, whose known noise has how far the ``fit`` moves as their gaps are completed."""
    assert data.encoding is not None
    variance = torch.zeros_like(filled.X[:, 0]) if data.known_std is None else data.known_std.double().square()
    for places, completions in data.encoding.completions(data.X.cpu().numpy()):
        points = torch.cat([filled.X[places].cpu(), torch.from_numpy(completions).flatten(0, 1)])
        means = fit.in_chunks(fit.latent, points).view(-1, len(places))
        variance[places] += (means[1:] - means[0]).square().mean(0).to(variance)
    return replace(filled, known_std=variance.sqrt())


def _describe(values: Any, what: str) -> dict[str, Any]:
    kind = type(values.dtype).__name__
    if values.dtype.is_nested() or kind in ("Time", "Binary"):
        raise ValueError(f"{what} has the type {values.dtype}. Give numbers, text, categories, booleans or dates.")
    if values.dtype.is_numeric() or values.dtype.is_temporal() or kind == "Boolean":
        read = days_of if values.dtype.is_temporal() else numbers_of
        if not np.isnan(read(values, what)).all():
            return {"kind": DATE if read is days_of else NUMBER}

    texts = texts_of(values)
    texts = texts[texts != ""]
    if len(texts) and kind not in ("Categorical", "Enum"):
        for found, read in ((NUMBER, numbers_of), (DATE, days_of)):
            with contextlib.suppress(ValueError):
                read(texts, what)
                return {"kind": found}
        distinct = set(texts)
        if len(distinct) > 12 and sum(bool(_NUMERALS.fullmatch(each)) for each in distinct) > 0.8 * len(distinct):
            odd = min(distinct, key=lambda each: (bool(re.fullmatch(r"[-+]?[\d.]+", each)), each))
            raise ValueError(
                f"{what} looks like numbers or dates, but {odd!r} cannot be read as one. Convert it, say with "
                "pandas.to_numeric or pandas.to_datetime, or give it a categorical type."
            )
    return _category(texts, what)


def _category(texts: np.ndarray, what: str) -> dict[str, Any]:
    keys = np.array([level_key(each) for each in texts], object)
    kept, many = [], len(set(keys)) > MAX_LEVELS
    if len(keys):
        limits = {"max_categories": MAX_LEVELS + 1, "min_frequency": 3} if many else {}
        encoder = OneHotEncoder(**limits).fit(keys[:, None])
        rare = encoder.infrequent_categories_[0] if many else None
        kept = sorted(set(encoder.categories_[0]) - set(() if rare is None else rare))
    counts, spellings = Counter(keys), Counter(texts)
    if many and sum(counts[key] for key in kept) < 0.2 * len(keys):
        kept = []
    if not kept:
        warnings.warn(
            f"{what} is left out: it is {'text that seldom repeats' if many else 'empty'}.", stacklevel=7
        )
    elif many:
        warnings.warn(
            f"{what} has {len(counts)} levels. The commonest {len(kept)} are used; the rest count as missing.",
            stacklevel=7,
        )
    # Each level is shown in its commonest spelling.
    shown = {level_key(text): text for text, _ in reversed(spellings.most_common())}
    shares = np.array([counts[key] for key in kept], float)
    return {
        "kind": CATEGORY,
        "levels": [shown[key] for key in kept],
        "shares": (shares / shares.sum()).tolist(),
        "left_out": many or not kept,
    }
