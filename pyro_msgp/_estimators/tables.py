"""Fitting to a table: learning its ``Encoding``, and allowing for its gaps."""

import contextlib
import re
import warnings
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.covariance import ledoit_wolf
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import StandardScaler

from .._core.dataset import SAMPLE, Dataset
from .._predict.posterior import Posterior
from .._rkhs.kernel import Factor, Kernel
from .._runtime.checks import CATEGORY, DATE, NUMBER, Names, as_table, column_names, loosely
from .._runtime.columns import TEXT, columns_of, dates_of, kind_of, labels_of, numbers_of
from .._runtime.encoding import Encoding, codes_of, encode, encoded_names, unseen_labels, width_of

MAX_LEVELS, _MAX_INDICATORS = 1000, 2 * 10**7
"""Of one column; and its levels times the rows, which then take 160 MB."""

_FEW_LEVELS = 40
_FEWEST_GAPS = 3
"""From so many gaps in a column of numbers, a further column marks them."""

_QUANTITY = re.compile(
    r"[^\w\s]{0,2} ?\d[\d\s.,'/:]*(?:[eE][-+−]?\d+|-\d+-\d.*|-[A-Za-z]{3}-\d+)?\s*(?P<unit>[^\d]*)"
)
"""Digits with a sign, separators or a unit, such as "0,5", "$12", "12 kg" or "31/01/2020"."""


def learn_encoding(X: ArrayLike, y: ArrayLike) -> tuple[Encoding, np.ndarray] | None:
    """With the encoded rows; None for what is no table, or an empty one."""
    frame, names = as_table(X), column_names(X)
    if frame is None or len(frame.shape) == 1 or 0 in frame.shape:
        return None
    given = columns_of(X, names, None, "")
    # Rows without a target are skipped or refused later, and must not make blanks seem to occur.
    used = ~np.asarray(pd.isna(y.detach().cpu().numpy() if isinstance(y, torch.Tensor) else np.asarray(y))).ravel()
    kept = [values[used] if len(used) == len(values) and used.any() else values for values in given]
    columns = [_describe(values, f"Column {names[j] if names else j!r} of X") for j, values in enumerate(kept)]
    x = encode(given, columns, names)
    if not x.shape[1]:
        raise ValueError("X has no column that can be used: each is empty, or text that never repeats.")

    for column, values in zip(
        columns, np.split(x, np.cumsum([width_of(each) for each in columns[:-1]], dtype=int), 1), strict=True
    ):
        if (
            column["kind"] == NUMBER
            and len(counts := np.unique(values[np.isfinite(values[:, 0]), 0], return_counts=True)[1]) == 2
        ):
            column["shares"] = (counts / counts.sum()).tolist()

    return _encoding_of(names, columns, x), x


def with_new_levels(data: Dataset, X: ArrayLike) -> Dataset | None:
    """The rows under an encoding that also has the levels which only the table ``X`` has; None if it has none."""
    old = data.encoding
    if old is None or not old.levels or isinstance(X, torch.Tensor):
        return None
    columns, parts, x = [], [], data.X.cpu().numpy()
    for column, at, values in zip(
        old.columns,
        old.places,
        columns_of(X, old.names and tuple(old.names), len(old.columns), "update"),
        strict=True,
    ):
        part = x[:, at]
        if at and column["kind"] == CATEGORY and not column["left_out"]:
            labels = labels_of(values)
            if new := unseen_labels(labels, column):
                counts = [*(len(x) * np.array(column["shares"])), *(np.sum(labels == label) for label in new)]
                whole = np.c_[1 - part, part] if len(column["levels"]) == 2 else part
                column = column | {
                    "levels": [*column["levels"], *new],
                    "shares": (np.array(counts) / sum(counts)).tolist(),
                }
                part = whole @ codes_of(column)[: whole.shape[1]]
        columns.append(column)
        parts.append(part)
    if columns == old.columns:
        return None
    x = np.concatenate(parts, 1)
    more = encode(columns_of(X, old.names and tuple(old.names), len(columns), "update"), columns, old.names)
    encoding = _encoding_of(old.names, columns, np.r_[x, more])
    return replace(data, X=data.X.new_tensor(x), names=encoded_names(columns, old.names), encoding=encoding)


def _encoding_of(names: Names, columns: list[dict[str, Any]], x: np.ndarray) -> Encoding:
    # inf is refused later, with its row.
    sample = np.where(np.isfinite(x), x, np.nan)[~np.isnan(x).all(1)]
    bounds = np.nan_to_num(np.stack([np.fmin.reduce(sample), np.fmax.reduce(sample)]))
    sample = sample[:: 1 + len(sample) // SAMPLE].repeat(1 + (len(sample) == 1), 0)
    sample = np.where(np.isnan(sample).all(0), bounds.mean(0), sample)
    scaler = StandardScaler().fit(sample)
    z = SimpleImputer().fit_transform(scaler.transform(sample))
    correlation = 0.999 * ledoit_wolf(z)[0]
    np.fill_diagonal(correlation, np.maximum(1, correlation.diagonal() + 1e-3))
    return Encoding(names, columns, scaler.mean_, scaler.scale_, correlation, bounds)


def on_encoded_columns(kernel: Kernel, encoding: Encoding) -> Kernel:
    """The kernel for the encoded columns, from one that speaks of the table's own, where a category is one."""

    def encoded(factor: Factor) -> Factor:
        places = [encoding.places[j] for j in factor.columns or range(len(encoding.places))]
        if not any(places):
            raise ValueError("A part of the kernel is only on columns that are left out.")
        values = factor.kernel.get_params()
        widths = torch.tensor([len(each) for each in places], device=factor.kernel.lengthscale.device)
        widened = {
            p.name: values[p.name].repeat_interleave(widths, -1)
            for p in factor.kernel.declared_parameters()
            if p.axes == ("feature",) and 1 < len(widths) == values[p.name].shape[-1]
        }
        columns = factor.columns and tuple(k for each in places for k in each)
        return Factor(factor.kernel.with_values(**widened), columns)

    return kernel.with_numbered_columns(encoding.names, len(encoding.places)).map_factors(encoded)


def with_gaps_as_noise(data: Dataset, filled: Dataset, fit: Posterior) -> Dataset:
    """The ``filled`` rows, whose known noise has how far the ``fit`` moves as their gaps are completed."""
    assert data.encoding is not None
    variance = torch.zeros_like(filled.X[:, 0]) if data.known_std is None else data.known_std.double().square()
    for places, completions in data.encoding.completions(data.X.cpu().numpy()):
        points = torch.cat([filled.X[places].cpu(), torch.from_numpy(completions).flatten(0, 1)])
        means = fit.in_chunks(fit.latent, points).view(-1, len(places))
        variance[places] += (means[1:] - means[0]).square().mean(0).to(variance)
    return replace(filled, known_std=variance.sqrt())


def _describe(values: pd.Series, what: str) -> dict[str, Any]:
    kind = CATEGORY if values.isna().all() else kind_of(values, what)
    if kind == TEXT:
        kind = _kind_of_text(values, what)
    if kind == DATE:
        return {"kind": DATE, "zoned": dates_of(values, what).dt.tz is not None}
    if kind == CATEGORY:
        return _category(labels_of(values), what)
    marks_gaps = kind == NUMBER and np.isnan(numbers_of(values, what)).sum() >= _FEWEST_GAPS
    return {"kind": kind} | ({"marks_gaps": True} if marks_gaps else {})


def _kind_of_text(values: pd.Series, what: str) -> str:
    """Numbers or dates if every entry reads as one, and else labels. What is nearly a number is refused."""
    distinct = pd.Series(sorted(set(labels_of(values)) - {""}), dtype=object)
    if distinct.empty:
        return CATEGORY
    with contextlib.suppress(ValueError):
        dates_of(distinct, what)
        return DATE
    with contextlib.suppress(ValueError):
        numbers = pd.Series(numbers_of(distinct, what))
        same = distinct[numbers.duplicated(keep=False) & pd.to_numeric(distinct, errors="coerce").notna()].tolist()
        kind = CATEGORY if same and len(distinct) <= _FEW_LEVELS else NUMBER
        if same:
            warnings.warn(
                f"{what} is text that spells a number in several ways, {same[:4]}. Each spelling is read as a "
                f"{kind}. To say which you mean, use pandas.to_numeric or astype('category').",
                stacklevel=7,
            )
        return kind

    quantities = [match for each in distinct if (match := _QUANTITY.fullmatch(each))]
    # "1st", "2nd" and "3rd", or "4a" and "4b", are labels: no ending is common enough to be a unit.
    units = Counter("" if match["unit"] and " " in match[0] else match["unit"] for match in quantities)
    if 2 * max(units.values(), default=0) > max(2, len(distinct)):
        odd = distinct[pd.to_numeric(distinct, errors="coerce").isna()].tolist()
        raise ValueError(
            f"{what} looks like numbers or dates, but {min(odd, key=lambda each: each[0].isdigit())!r} cannot be "
            "read as one. Convert it, say with pandas.to_numeric or pandas.to_datetime. If it holds labels, "
            "declare that with astype('category')."
        )
    if alike := distinct[distinct.map(loosely).duplicated(keep=False) & (distinct.str.len() > 1)].tolist():
        warnings.warn(
            f"{what} has labels that differ only in letter case, {alike[:4]}. They are kept apart. Spell them "
            "alike if they are one; if they are not, astype('category') says so.",
            stacklevel=7,
        )
    return CATEGORY


def _category(labels: np.ndarray, what: str) -> dict[str, Any]:
    counts, most = Counter(labels), min(MAX_LEVELS, max(_FEW_LEVELS, _MAX_INDICATORS // len(labels)))
    kept, many = sorted(label for label, _ in counts.most_common(most)), len(counts) > most
    repeated = sum(counts[label] for label in kept if label and counts[label] > 1)
    if kept == [""] or (len(counts) > _FEW_LEVELS and repeated < 0.2 * (len(labels) - counts[""])):
        kept, many = [], kept != [""]
    if not kept:
        warnings.warn(
            f"{what} is left out: it is {'text that seldom repeats' if many else 'empty'}.", stacklevel=7
        )
    elif many:
        warnings.warn(
            f"{what} has {len(counts)} levels. The commonest {len(kept)} are used; the rest count as missing.",
            stacklevel=7,
        )
    shares = np.array([counts[label] for label in kept], float)
    return {
        "kind": CATEGORY,
        "levels": kept,
        "shares": (shares / shares.sum()).tolist(),
        "left_out": many or not kept,
    }
