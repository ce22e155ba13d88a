"""Prediction from draws of one function, without the training rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .._inference.result import Result
from .._math.family import Family
from .._math.moments import row_chunks
from .._math.span import Span
from .._numpy.tables import Names
from .._pyro.model import MultiscaleModel


@dataclass(frozen=True)
class Posterior:
    """A mixture over draws. For a MAP fit there is one draw, whose collapsed weights keep their covariance."""

    family: Family
    draws: dict[str, Tensor]
    feature_names: Names
    objective: str = "evidence"
    precision_tril: Tensor | None = None
    """Of the weights and then the intercept, if that was integrated out."""

    @classmethod
    def of(cls, result: Result, name: str = "") -> "Posterior":
        layout, call = result._layouts[name], result._target.call
        draws, model = layout.own(result._draws), call.model
        if not isinstance(model, MultiscaleModel):
            return cls(layout.family, draws, layout.feature_names)
        tril = None
        if result.method == "map" and model.collapsed:
            X, y = model._read(*call.args)
            assert y is not None
            point = {key: value[0] for key, value in draws.items()}
            intercept = point["intercept"] if model._intercept_prior is None else None
            tril = model._collapse(layout.family.span(point), X, y, point["noise_std"], intercept).posterior()[1]
        return cls(layout.family, draws, layout.feature_names, model.objective, tril)

    @property
    def n_features(self) -> int:
        return self.draws["centers"].shape[-1]

    @torch.no_grad()
    def mean(self, X: Tensor) -> Tensor:
        total = X.new_zeros(len(X))
        for span, draws, rows in self._pieces(X):
            total[rows] += span.evaluate(draws["weights"], X[rows]).sum(0)
        return total / len(self.draws["weights"]) + self.draws["intercept"].mean()

    @torch.no_grad()
    def std(self, X: Tensor, mean: Tensor, include_noise: bool) -> Tensor:
        """From the spread between the draws, and the mean variance within one."""
        total = X.new_zeros(len(X))
        for span, draws, rows in self._pieces(X):
            deviation = span.evaluate(draws["weights"], X[rows]) + (draws["intercept"][:, None] - mean[rows])
            total[rows] += (deviation.square() + self._variance_within(span, X[rows])).sum(0)
        noise = self.draws["noise_std"].square().mean() if include_noise else 0.0
        return (total / len(self.draws["weights"]) + noise).sqrt()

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
        for span, draws in self.family.spans(self.draws):
            for rows in row_chunks(X, draws["weights"].numel()):
                yield span, draws, rows
