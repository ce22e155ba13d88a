"""A fit in its user's words, as text and in a notebook."""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING

import numpy as np

from .._runtime.diagnosis import Diagnosis

if TYPE_CHECKING:
    from pandas import DataFrame

_MOST_ROWS = 30
_COLUMNS = (
    "importance: the share of the variance of the fit to {0} in which a column has a part.\n"
    "scale: how far the column must move, in its own units, for its effect on {0} to change."
)


@dataclass(frozen=True, repr=False)
class Summary:
    """What an estimator's ``summary`` returns. Print it, or let a notebook show it.

    Attributes:
        title: The estimator, with the arguments that you gave it.
        chosen: What the fit is made of, in a sentence.
        arguments: What to add to your own arguments, to make the fit's choices yourself.
        noise: Its distribution and size, in a sentence.
        shares: The share of each part in the variance, over the rows. They add up to 1. A part that works against
            another can have a share below 0. "uncertainty" is the posterior variance of the function.
        columns: A pandas table with a row for each of your columns, the most important first. ``importance`` is
            the share of the function's variance in which the column has a part, alone or with others. It is
            estimated by shuffling every column, to about a tenth of its size. Where columns are correlated, that
            takes in rows that could not occur. ``scale`` is how far the column must move for its effect to change,
            in your units or in days: the effect's standard deviation over its typical slope.
        peaks: For ``MultiscalePeaks``, its table.
        scores, scored_on: How well it predicts rows that it has not seen, and which rows those were.
        diagnosis: As from ``diagnose``.
        measured_on: The scale of ``shares`` and ``columns``, such as "y" or "the log rate".
    """

    title: str
    chosen: str
    diagnosis: Diagnosis
    arguments: dict[str, object] = field(default_factory=dict)
    noise: str = ""
    shares: dict[str, float] = field(default_factory=dict)
    columns: "DataFrame | None" = None
    peaks: "DataFrame | None" = None
    scores: dict[str, float] = field(default_factory=dict)
    scored_on: str = ""
    measured_on: str = "y"

    def __repr__(self) -> str:
        lines = [self.title]
        for heading, content in self._sections():
            if isinstance(content, str):
                text = "\n".join(
                    line if heading == "Diagnosis" else textwrap.fill(line, 100) for line in content.splitlines()
                )
            else:
                text = _readable(content).to_string()
            lines += ["", heading, textwrap.indent(text, "  ")]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        parts = [f"<p><code>{escape(self.title)}</code></p>"]
        for heading, content in self._sections():
            if isinstance(content, str):
                body = f'<p style="white-space: pre-wrap">{escape(content)}</p>'
            else:
                body = _readable(content).to_html(border=0)
            parts.append(f"<p><b>{escape(heading)}</b></p>{body}")
        # These classes keep MathJax from reading a name with dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def _sections(self) -> "Iterator[tuple[str, str | DataFrame]]":
        again = ", ".join(f"{name}={_spelled(name, value)}" for name, value in self.arguments.items())
        yield "Model", self.chosen + (f"\nTo choose this yourself: {again}" if again else "")
        if self.noise:
            yield "Noise", self.noise
        if self.shares:
            yield f"Shares of the variance of {self.measured_on}", _listed(self.shares, ".1%")
        for heading, table in {"Columns": self.columns, "Peaks": self.peaks}.items():
            if table is not None and len(table):
                cut = f" (the first {_MOST_ROWS} of {len(table)})" if len(table) > _MOST_ROWS else ""
                yield heading + cut, table.head(_MOST_ROWS)
        if self.columns is not None:
            yield "How to read the columns", _COLUMNS.format(self.measured_on)
        if self.scored_on:
            yield "Scores", "\n".join(filter(None, [self.scored_on, _listed(self.scores, ".3g")]))
        yield "Diagnosis", self.diagnosis.message


def _spelled(name: str, value: object) -> str:
    if name == "background" and value is not None:
        return "model.background_"
    if isinstance(value, Mapping) and name == "priors":
        return "{" + ", ".join(f"{key!r}: Normal(0.0, {float(each.scale):g})" for key, each in value.items()) + "}"
    return repr(value)


def _listed(values: Mapping[str, float], form: str) -> str:
    return ", ".join(f"{name} {value:{form}}" for name, value in values.items())


def _readable(table: "DataFrame") -> "DataFrame":
    def cell(name: str, value: object) -> str:
        if isinstance(value, str):
            return value
        if np.isnan(value):  # type: ignore[call-overload]
            return ""
        return format(value, {"importance": ".3f", "center": ".6g"}.get(name, ".3g"))

    return table.apply(lambda column: column.map(lambda value: cell(column.name, value)))
