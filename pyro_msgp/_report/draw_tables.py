"""Draws as a few tables, for notebooks."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape

import numpy as np
from torch import Tensor

from .._core.cells import median
from .._core.parameter import Values
from .._predict.lasting import Lasting
from .._predict.posterior import LOG_POSTERIOR, Posterior
from .._rkhs.basis import CENTERS
from .._rkhs.kernel import LENGTHSCALE
from .._runtime.diagnosis import Diagnosis

_MAX_BASIS, _MAX_FEATURES, _MAX_SCALARS = 12, 3, 12


def summary_html(title: str, diagnosis: Diagnosis, draws: Values, posteriors: Mapping[str, Posterior]) -> str:
    parts = [f"<b>{escape(title)}</b>", diagnosis._repr_html_()]
    if any(len(values) > 1 for values in draws.values()):
        parts.append("<p>Posterior medians, with 90% intervals.</p>")
    scalars = [
        (name, _estimate(value)) for name, value in draws.items() if value.ndim == 1 and name != LOG_POSTERIOR
    ]
    parts.append(_table(["parameter", "value"], scalars[:_MAX_SCALARS]))
    for name, posterior in posteriors.items():
        parts += [_function_tables(f"{name}.{prefix}".strip("."), part) for prefix, _, part in posterior.parts()]
    return f"<div>{''.join(parts)}</div>"


def _function_tables(name: str, posterior: Posterior) -> str:
    which, posterior = (" that are in most draws" if posterior.varies else ""), Lasting.of(posterior, 1).posterior
    draws, m, d = posterior.draws, posterior.n_basis, posterior.n_features
    names, one_output = posterior.feature_names or range(d), posterior.weights.ndim == 2
    lengthscale = draws[LENGTHSCALE.name].expand(-1, d)
    # The inputs along which the function changes fastest.
    features = sorted((median(lengthscale) / posterior.spread).argsort()[:_MAX_FEATURES].tolist())
    keys = [name for name, p in posterior.family.parameters.items() if p.shown and p.axes == CENTERS.axes]
    header = [
        "basis",
        *(["weight"] if one_output else []),
        *(f"{key}[{names[j]}]" for j in features for key in keys),
    ]
    rows = [
        [
            str(i),
            *([_estimate(posterior.weights[:, i])] if one_output else []),
            *(_estimate(draws[key][:, i, j]) for j in features for key in keys),
        ]
        for i in range(min(m, _MAX_BASIS))
    ]
    caption = f"{name or 'f'}: {m} basis function(s) of {d} input(s){which}; sigma is a variance."
    if not m:
        caption = f"{name or 'f'}: no basis function."
    elif m > _MAX_BASIS or d > _MAX_FEATURES:
        caption += f" Shown: the first {len(rows)}, along the {len(features)} input(s) of shortest lengthscale."
    lengthscales = [(str(names[j]), _estimate(lengthscale[:, j])) for j in features]
    bases = _table(header, rows) if m else ""
    return f"<p>{escape(caption)}</p>{_table(['input', LENGTHSCALE.name], lengthscales)}{bases}"


def _estimate(draws: Tensor) -> str:
    low, middle, high = np.quantile(draws.double().cpu().numpy(), [0.05, 0.5, 0.95])
    if low == high:
        return f"{middle:.4g}"
    # Enough digits to tell the ends apart, as for time stamps.
    digits = 3 + max(0, int(np.log10(max(abs(middle), 1e-300) / (high - low))))
    return f"{middle:.{digits}g} ({low:.{digits}g} to {high:.{digits}g})"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    # These classes keep MathJax from reading a name with dollar signs as a formula.
    opening = '<table class="tex2jax_ignore mathjax_ignore">'
    return opening + line("th", header) + "".join(line("td", row) for row in rows) + "</table>"
