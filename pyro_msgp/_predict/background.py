"""The background r in y = bases + r + noise: an ordinary GP, conditioned on what the bases leave of the rows.

With the kriging weights b(x), the mean is f(x) + b(x)ᵀ(y − f(X)). A change of the bases' weights therefore shows
only as u(x) − b(x)ᵀu(X), and the variance is the weights' along that, plus the kriging variance.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.units import Units
from .._objectives.kriging import Conditionals, Rows, in_parts
from .._rkhs.kernel import Kernel

MOST_EXACT = 4000
"""Rows. Their factor takes 128 MB and under a second, and a prediction's variance a millisecond."""

FIT_NEIGHBORS, NEIGHBORS = 25, 60
"""For each training row, and for each prediction."""


class Kriging(NamedTuple):
    """At q points."""

    weights: Tensor
    """(q, n); or (q, k), for the ``neighbors``."""
    neighbors: Tensor | None
    variance: Tensor

    def __call__(self, values: Tensor) -> Tensor:
        """From values (..., n) at the rows to (..., q)."""
        return (
            values @ self.weights.mT
            if self.neighbors is None
            else (values[..., self.neighbors] * self.weights).sum(-1)
        )


@dataclass(frozen=True)
class Background:
    kernel: Kernel
    X: Tensor
    """The distinct training rows, in random order."""
    residuals: Tensor
    """Their targets, less the posterior mean of the intercept and the bases."""
    noise: Tensor
    """The variance of each."""
    groups: Tensor | None = None
    shared: Tensor | float = 0.0
    """The variance that the rows of a group have in common."""
    n_neighbors: int | None = None
    """None if it is exact."""
    weight_scale: float = 1.0
    """Of the weights' variance. It stands for that of the bases' centers and widths, which were fitted too."""

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name in self.__dataclass_fields__}

    @cached_property
    def rows(self) -> Rows:
        return Rows(self.kernel, self.X, self.noise, self.groups, self.shared)

    @cached_property
    def factor(self) -> Tensor | Conditionals:
        """Of the rows' covariance: Cholesky's, or a sparse inverse of that."""
        with torch.no_grad():
            every = torch.arange(len(self.X), device=self.X.device)
            if self.n_neighbors is None:
                return torch.linalg.cholesky(self.rows.covariance(every))
            count = max(FIT_NEIGHBORS, self.n_neighbors * FIT_NEIGHBORS // NEIGHBORS)
            return self.rows.conditionals(self.rows.with_earlier(every, count))

    @cached_property
    def coefficients(self) -> Tensor:
        """If it is exact, its mean is the kernel times these."""
        return torch.cholesky_solve(self.residuals[:, None], self._tril)[:, 0]

    @property
    def _tril(self) -> Tensor:
        assert isinstance(self.factor, Tensor)
        return self.factor

    def leaving(self, residuals: Tensor, **changes: Any) -> "Background":
        """With other residuals, and the same factor."""
        changed = replace(self, residuals=residuals, **changes)
        vars(changed).update({name: vars(self)[name] for name in ("rows", "factor") if name in vars(self)})
        return changed

    def whiten(self, values: Tensor) -> Tensor:
        """Values (p, n) at the rows, such that the background and the noise would be standard normal."""
        if isinstance(self.factor, Conditionals):
            return self.factor(values)
        return torch.linalg.solve_triangular(self.factor.mT, values, upper=True, left=False)

    def left_out(self, chosen: Tensor) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        """With each of these rows left out: a function from values (n,) to their errors, and the variances."""
        if self.n_neighbors is not None:
            errors = self.rows.conditionals(self.rows.with_nearest(chosen, self.n_neighbors))
            return lambda values: errors(values) / errors.entries[:, -1], errors.entries[:, -1] ** -2
        variance = 1 / torch.cholesky_inverse(self._tril).diagonal()[chosen]
        return lambda values: variance * torch.cholesky_solve(values[:, None], self._tril)[chosen, 0], variance

    def mean(self, X: Tensor) -> Tensor:
        if self.n_neighbors is not None:
            return self.kriging(X)(self.residuals)
        return torch.cat([self._with_rows(part) @ self.coefficients for part in X.split(256)])

    def smoother(self, values: Tensor) -> Callable[[Tensor], Tensor]:
        """Takes rows to the means (p, q) that these ``values`` (p, n) would give in place of the residuals."""
        if self.n_neighbors is not None:
            return lambda X: torch.cat([self.kriging(part)(values) for part in X.split(256)], -1)
        coefficients = torch.cholesky_solve(values.mT, self._tril)
        return lambda X: torch.cat([self._with_rows(part) @ coefficients for part in X.split(256)]).mT

    def kriging(self, X: Tensor) -> Kriging:
        prior = self.kernel.variance_at(X).expand(len(X))
        if self.n_neighbors is None:
            half = self.whiten(self._with_rows(X))
            weights = torch.linalg.solve_triangular(self._tril, half, upper=False, left=False)
            return Kriging(weights, None, (prior - half.square().sum(-1)).clamp(min=0))
        embedded, parts = self.kernel.embed_rows(X), []
        index = self.rows.nearest(embedded, min(self.n_neighbors, len(self.X)))
        for near in in_parts(index):
            points, embedded = embedded[: len(near), None], embedded[len(near) :]
            cross = self.kernel.between_embedded(self.rows.embedded[near], points)
            weights = torch.cholesky_solve(cross, torch.linalg.cholesky(self.rows.covariance(near)))
            parts.append((weights[..., 0], (weights * cross).sum((1, 2))))
        weights, explained = map(torch.cat, zip(*parts, strict=True))
        return Kriging(weights, index, (prior - explained).clamp(min=0))

    def covariance(self, X: Tensor) -> Tensor:
        """(..., q, q) among the points (..., q, d), whose diagonal is the kriging variance.

        By neighbors, the correlations are those given as many of the points' nearest rows as can be factored.
        """
        flat = X.flatten(0, -2)
        if self.n_neighbors is None:
            half = self.whiten(self._with_rows(flat)).unflatten(0, X.shape[:-1])
            return self.kernel(X) - half @ half.mT
        kriging = self.kriging(flat)
        assert kriging.neighbors is not None
        count = kriging.neighbors.shape[1]
        while len(near := kriging.neighbors[:, :count].unique()) > MOST_EXACT and count > 1:
            count //= 2
        covariance = self.subset(near).covariance(X)
        tiny = torch.finfo(X.dtype).tiny
        scale = (
            (kriging.variance.view(X.shape[:-1]) + tiny) / covariance.diagonal(0, -2, -1).clamp(min=tiny)
        ).sqrt()
        return scale[..., None] * covariance * scale[..., None, :]

    def subset(self, index: Tensor, n_neighbors: int | None = None) -> "Background":
        by_row = {name: getattr(self, name) for name in ("X", "residuals", "noise", "groups")}
        kept = {name: values[index] for name, values in by_row.items() if values is not None}
        return replace(self, n_neighbors=n_neighbors, **kept)

    def extended(self, X: Tensor, residuals: Tensor, noise: Tensor) -> "Background":
        """With more rows, each a group of its own."""
        count, groups = len(self.X) + len(X), self.groups
        if groups is not None:
            groups = torch.cat([groups, groups.max() + 1 + torch.arange(len(X), device=groups.device)])
        X, residuals, noise = map(torch.cat, ([self.X, X], [self.residuals, residuals], [self.noise, noise]))
        return replace(
            self, X=X, residuals=residuals, noise=noise, groups=groups, n_neighbors=neighbors_for(count)
        )

    def in_users_units(self, units: Units) -> "Background":
        declared = {parameter.name: parameter for parameter in self.kernel.declared_parameters()}
        kernel, unit = self.kernel.with_values(**units.users(self.kernel.get_params(), declared)), units.y.unit
        scaled: dict[str, Any] = {
            "residuals": unit * self.residuals,
            "noise": unit**2 * self.noise,
            "shared": unit**2 * self.shared,
        }
        return replace(self, kernel=kernel, X=units.x.users(self.X), **scaled)

    def _with_rows(self, X: Tensor) -> Tensor:
        return self.kernel.between_embedded(self.kernel.embed_rows(X), self.rows.embedded)


def neighbors_for(n_rows: int) -> int | None:
    return None if n_rows <= MOST_EXACT else NEIGHBORS
