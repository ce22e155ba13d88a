"""Prediction from a fitted ``MultiscaleModel``, without its training rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .._inference.result import Result
from .._math.moments import row_chunks
from .._math.span import Span
from .._pyro.layout import Layout
from .._pyro.model import MultiscaleModel

_DRAWS_AT_ONCE = 16


@dataclass(frozen=True)
class Posterior:
    """A mixture over draws. For a MAP fit there is one draw, whose weights keep their covariance."""

    layout: Layout
    objective: str
    draws: dict[str, Tensor]
    precision_tril: Tensor | None = None
    """Of the weights and then the intercept, if that was integrated out."""

    @classmethod
    def of(cls, result: Result) -> "Posterior":
        model = result._target.call.model
        assert isinstance(model, MultiscaleModel)
        tril = None
        if result.method == "map" and model.collapsed:
            X, y = result._target.call.args
            point = {name: value[0] for name, value in result.samples.items()}
            intercept = point["intercept"] if model._intercept_prior is None else None
            tril = model._collapse(
                model._layout.span_at(point), X, y, point["noise_std"], intercept
            ).posterior()[1]
        return cls(model._layout, model.objective, result.samples, tril)

    @torch.no_grad()
    def mean(self, X: Tensor) -> Tensor:
        total = X.new_zeros(len(X))
        for span, draws, rows in self._pieces(X):
            total[rows] += span.evaluate(draws["weights"], X[rows]).sum(0)
        return total / len(self.draws["weights"]) + self.draws["intercept"].mean()

    @torch.no_grad()
    def variance(self, X: Tensor, mean: Tensor, include_noise: bool) -> Tensor:
        """The spread between the draws, plus the mean variance within one."""
        total = X.new_zeros(len(X))
        for span, draws, rows in self._pieces(X):
            deviation = span.evaluate(draws["weights"], X[rows]) + (draws["intercept"][:, None] - mean[rows])
            total[rows] += (deviation.square() + self._variance_within(span, X[rows])).sum(0)
        noise = self.draws["noise_std"].square().mean() if include_noise else 0.0
        return total / len(self.draws["weights"]) + noise

    def _variance_within(self, span: Span, X: Tensor) -> Tensor | float:
        variance: Tensor | float = 0.0
        if self.objective != "evidence":
            # These objectives stand for the exact GP, which also varies outside the span of the basis.
            variance = span.residual_variance(X, span.features(X))
        if self.precision_tril is not None:
            values = span.values(X)[0]
            values = torch.cat([values, torch.ones_like(values[:1])])[: len(self.precision_tril)]
            white = torch.linalg.solve_triangular(self.precision_tril, values, upper=False)
            variance = variance + white.square().sum(0)
        return variance

    def _pieces(self, X: Tensor) -> Iterator[tuple[Span, dict[str, Tensor], slice]]:
        """Groups of draws against chunks of rows, so that memory grows with neither."""
        m, d = self.layout.n_basis, self.layout.n_features
        size = max(1, min(_DRAWS_AT_ONCE, 2**22 // (m * m * d)))
        for first in range(0, len(self.draws["weights"]), size):
            draws = {name: value[first : first + size] for name, value in self.draws.items()}
            span = self.layout.span_at(draws)
            for rows in row_chunks(X, m * len(draws["weights"])):
                yield span, draws, rows
