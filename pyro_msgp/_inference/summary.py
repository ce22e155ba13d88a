"""A result as a few tables, for notebooks."""

from collections.abc import Iterable, Sequence
from html import escape

import numpy as np
from torch import Tensor

from .._numpy.diagnosis import Diagnosis
from .._numpy.tables import Names
from .convergence import judge_result
from .result import Result

_MAX_BASIS, _MAX_FEATURES, _MAX_SCALARS = 12, 3, 12


def result_html(result: Result) -> str:
    tables = [
        function_tables(layout.name, layout.own(result._draws), layout.feature_names, layout.spread)
        for layout in result._layouts.values()
    ]
    return summary_html(f"Result of run_{result.method}", judge_result(result), result._draws, tables)


def summary_html(title: str, diagnosis: Diagnosis, draws: dict[str, Tensor], tables: Sequence[str]) -> str:
    parts = [f"<b>{escape(title)}</b>", diagnosis._repr_html_()]
    if any(len(values) > 1 for values in draws.values()):
        parts.append("<p>Posterior medians, with 90% intervals.</p>")
    scalars = [(name, _estimate(value)) for name, value in draws.items() if value.ndim == 1]
    parts.append(_table(["parameter", "value"], scalars[:_MAX_SCALARS]))
    return f"<div>{''.join([*parts, *tables])}</div>"


def function_tables(name: str, own: dict[str, Tensor], feature_names: Names, spread: Tensor) -> str:
    m, d = own["centers"].shape[1:]
    names, one_output = feature_names or range(d), own["weights"].ndim == 2
    lengthscale = own["lengthscale"].expand(-1, d)
    # The inputs along which the function changes fastest.
    features = sorted((lengthscale.median(0).values / spread).argsort()[:_MAX_FEATURES].tolist())
    keys = ("centers", "sigma", "sigma_ratio")
    header = ["basis", *["weight"] * one_output, *(f"{key}[{names[j]}]" for j in features for key in keys)]
    rows = [
        [
            str(i),
            *([_estimate(own["weights"][:, i])] if one_output else []),
            *(_estimate(own[key][:, i, j]) for j in features for key in keys),
        ]
        for i in range(min(m, _MAX_BASIS))
    ]
    caption = f"{name or 'f'}: {m} basis function(s) of {d} input(s); sigma is a variance."
    if m > _MAX_BASIS or d > _MAX_FEATURES:
        caption += f" Shown: the first {len(rows)}, along the {len(features)} input(s) of shortest lengthscale."
    lengthscales = [(str(names[j]), _estimate(lengthscale[:, j])) for j in features]
    return f"<p>{escape(caption)}</p>{_table(['input', 'lengthscale'], lengthscales)}{_table(header, rows)}"


def _estimate(draws: Tensor) -> str:
    low, median, high = np.quantile(draws.double().cpu().numpy(), [0.05, 0.5, 0.95])
    if low == high:
        return f"{median:.4g}"
    # Enough digits to tell the ends apart, as for time stamps.
    digits = 3 + max(0, int(np.log10(max(abs(median), 1e-300) / (high - low))))
    return f"{median:.{digits}g} ({low:.{digits}g} to {high:.{digits}g})"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    # These classes keep MathJax from reading a name with dollar signs as a formula.
    opening = '<table class="tex2jax_ignore mathjax_ignore">'
    return opening + line("th", header) + "".join(line("td", row) for row in rows) + "</table>"
