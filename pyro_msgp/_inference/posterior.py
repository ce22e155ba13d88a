"""Prediction from draws of one function, without the training rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.family import Family, by_output
from .._math.remoteness import Remoteness
from .._math.rows import Rows, row_chunks
from .._math.span import Span
from .._numpy.tables import Names
from .._pyro.likelihoods import Gaussian, Likelihood, quadrature
from .._pyro.model import MultiscaleModel
from .result import Result
from .target import Values


class Moments(NamedTuple):
    """Each is (n,), or (k, n) for k classes."""

    mean: Tensor
    variance: Tensor
    """Of the function, without the floor."""
    noise: Tensor


@dataclass(frozen=True)
class Posterior:
    """A mixture over draws. For a MAP fit there is one draw, whose collapsed weights keep their covariance.

    The last three fields change predictions alone; see "Error bars" in docs/method.md.
    """

    family: Family
    draws: Values
    feature_names: Names
    likelihood: Likelihood = field(default_factory=Gaussian)
    objective: str = "evidence"
    precision_tril: Tensor | None = None
    """Of each function's weights and then its intercept, if that was integrated out."""
    function_scale: float = 1.0
    noise_scale: float = 1.0
    remoteness: Remoteness | None = None

    @classmethod
    def of(cls, result: Result, name: str = "") -> "Posterior":
        layout, call = result._layouts[name], result._target.call
        draws, model = layout.own(result._draws), call.model
        if not isinstance(model, MultiscaleModel):
            return cls(layout.family, draws, layout.feature_names)
        tril = result._precision_tril
        if result.method == "map" and model.collapsed and tril is None:
            X, y, known_std = model._read(*call.args, **call.kwargs)
            assert y is not None
            point = {
                key: value[0] for key, value in draws.items() if key != "intercept" or not model._intercept_prior
            }
            tril = model._collapse(layout.family.span(point), Rows(X, y, known_std), point).posterior()[1]
        return cls(layout.family, draws, layout.feature_names, model._likelihood, model.objective, tril)

    @property
    def n_features(self) -> int:
        return self.draws["centers"].shape[-1]

    @property
    def n_draws(self) -> int:
        return len(self.draws["centers"])

    @property
    def sharpness(self) -> float:
        """What multiplies f. A class is chosen by f plus logistic noise, so less noise is the same as more f."""
        return self.noise_scale**-0.5 if self.likelihood.has_classes else 1.0

    @cached_property
    def groups(self) -> list[tuple[Span, Values]]:
        return list(self.family.spans(self.draws))

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "groups"}

    def in_chunks(self, function: Callable[[Tensor], Tensor], X: Tensor) -> Tensor:
        """``function`` of the rows, a few at a time, so that memory grows with neither rows nor draws."""
        like, result = self.draws["centers"], None
        for rows in self._chunks(len(X)):
            part = function(X[rows].to(like))
            result = part.new_empty(*part.shape[:-1], len(X)) if result is None else result
            result[..., rows] = part
        assert result is not None
        return result

    def latent(self, X: Tensor) -> Tensor:
        """The posterior mean of intercept + f."""
        return sum(self.values(span, draws, X).sum(0) for span, draws in self.groups) / self.n_draws  # type: ignore

    def mean(self, X: Tensor) -> Tensor:
        """The posterior mean of y."""
        return self.latent(X) if self.likelihood.link == "identity" else self.moments(X).mean

    def moments(self, X: Tensor) -> Moments:
        """From the spread between the draws, and the mean variance within one."""
        shift, sums = None, X.new_zeros(())
        for mean, variance, values in self._components(X):
            level, spread, noise = torch.broadcast_tensors(*self.likelihood.moments(mean, variance, values))
            shift = level[0].detach() if shift is None else shift
            sums = sums + torch.stack([level - shift, (level - shift).square() + spread, noise]).sum(1)
        first, second, noise = sums / self.n_draws
        variance = (second - first.square()).clamp(min=0) if self.n_draws > 1 else spread[0]
        return Moments(shift + first, variance, self.noise_scale * noise)

    def mean_and_std(self, X: Tensor, include_noise: bool) -> Tensor:
        mean, variance, noise = self.moments(X)
        variance = variance + self.shortfall(X, variance) + (noise if include_noise else 0)
        return torch.stack([mean, variance.sqrt()])

    def shortfall(self, X: Tensor, variance: Tensor) -> Tensor:
        """What the function's ``variance`` lacks of the floor, away from the data."""
        if self.remoteness is None:
            return torch.zeros_like(variance)
        return (self.remoteness.floor(X) - variance).clamp(min=0)

    def log_density(self, rows: Rows) -> Tensor:
        """log p(y | x) for each row."""
        parts = [
            self._log_density(rows[part].to(self.draws["centers"].device)) for part in self._chunks(len(rows))
        ]
        return torch.cat(parts)

    def values(self, span: Span, draws: Values, X: Tensor) -> Tensor:
        """intercept + f for a group of draws: (draws, n), or (draws, k, n)."""
        values = span.evaluate_outputs(by_output(draws["weights"]), X)
        return values.view(*draws["intercept"].shape, len(X)) + draws["intercept"][..., None]

    def scalars(self, draws: Values) -> Values:
        """The draws' scalar sites as columns. A kernel machine has no noise."""
        found = {"noise_std": torch.zeros_like(draws["variance"])} | draws
        return {key: value[:, None] for key, value in found.items() if value.ndim == 1}

    def noise_variances(self) -> Tensor:
        """Each draw's, for a likelihood whose noise does not depend on f."""
        zeros = torch.zeros_like(self.draws["variance"][:, None])
        return self.likelihood.moments(zeros, zeros, self.scalars(self.draws))[2][:, 0]

    def white_design(self, span: Span, X: Tensor) -> Tensor:
        """B (k, p, n), such that the collapsed weights give function j the covariance BⱼᵀBⱼ."""
        assert self.precision_tril is not None
        k = by_output(self.draws["weights"]).shape[1]
        values = span.values(X)[0]
        design = torch.cat([values, torch.ones_like(values[:1])])[: len(self.precision_tril) // k]
        if k == 1:
            return torch.linalg.solve_triangular(self.precision_tril, design, upper=False)[None]
        return self.contrast_roots @ design

    @property
    def contrast_roots(self) -> Tensor:
        """(k, p, p/k). Only differences between the classes matter, so their common part is taken out."""
        assert self.precision_tril is not None
        identity = torch.diag(torch.ones_like(self.precision_tril[0]))
        inverse = torch.linalg.solve_triangular(self.precision_tril, identity, upper=False)
        roots = inverse.unflatten(1, (by_output(self.draws["weights"]).shape[1], -1)).transpose(0, 1)
        return roots - roots.mean(0) if len(roots) > 1 else roots

    def _log_density(self, rows: Rows) -> Tensor:
        X, y, likelihood = rows.X, rows.y, self.likelihood
        if likelihood.has_classes:
            p = self.mean(X)
            p = torch.stack([1 - p, p]) if p.ndim == 1 else p
            return p.gather(0, y.long()[None])[0].clamp(min=1e-300).log()
        identity = likelihood.link == "identity" and self.remoteness is not None
        extra, parts = self.shortfall(X, self.moments(X).variance) if identity else 0.0, []
        for mean, variance, values in self._components(X):
            if likelihood.name == "gaussian":
                known = 0 if rows.known_std is None else rows.known_std.square()
                total = variance + extra + self.noise_scale * values["noise_std"].square() + known
                terms = likelihood.distribution(mean, {"noise_std": total.sqrt()}).log_prob(y)
            else:
                f, weights = quadrature(mean, variance + extra)
                terms = (likelihood.distribution(f, values).log_prob(y) + weights.log()).logsumexp(0)
            parts.append(terms.logsumexp(0))
        return torch.stack(parts).logsumexp(0) - math.log(self.n_draws)

    def _components(self, X: Tensor) -> Iterator[tuple[Tensor, Tensor, Values]]:
        """For each group of draws: the mean and the variance of f within a draw, and the scalar sites."""
        for span, draws in self.groups:
            mean = self.values(span, draws, X)
            variance = torch.zeros_like(mean)
            if self.objective != "evidence":
                # These objectives stand for the exact GP, which also varies outside the span of the basis.
                residual = span.residual_variance(X, span.features(X))
                variance = variance + (residual[:, None] if mean.ndim == 3 else residual)
            if self.precision_tril is not None:
                variance = variance + self.white_design(span, X).square().sum(1)
            yield self.sharpness * mean, self.sharpness**2 * self.function_scale * variance, self.scalars(draws)

    def _chunks(self, n_rows: int) -> Iterator[slice]:
        return row_chunks(n_rows, self.groups[0][1]["weights"].numel(), self.draws["centers"].device)
