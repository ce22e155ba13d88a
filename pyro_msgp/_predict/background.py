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

from .._core.parameter import Values, without_prefix
from .._core.units import Units
from .._families.sines import BACKGROUND
from .._objectives.kriging import ByNeighbors, Dense, RowCovariance, Rows, in_parts
from .._objectives.likelihoods import NOISE_STD
from .._rkhs.kernel import Kernel

MOST_EXACT = 4000
"""Rows. Their factor takes 128 MB and under a second, and a prediction's variance a millisecond."""

FIT_NEIGHBORS, NEIGHBORS = 25, 60
"""For each training row, and for each prediction."""

_LANDMARKS, _FEATURES = 400, 2**24
"""The most landmarks; and the most of their features at all rows, which take 128 MB."""


class Kriging(NamedTuple):
    """At q points."""

    weights: Tensor
    """(q, n); or (q, k), for the ``neighbors``."""
    neighbors: Tensor | None
    variance: Tensor
    far: tuple[Tensor, Tensor] | None = None
    """What all rows add by way of the landmarks, as a product (n, landmarks) × (landmarks, q)."""

    def __call__(self, values: Tensor) -> Tensor:
        """From values (..., n) at the rows to (..., q)."""
        if self.neighbors is None:
            return values @ self.weights.mT
        near = (values[..., self.neighbors] * self.weights).sum(-1)
        return near if self.far is None else near + values @ self.far[0] @ self.far[1]


@dataclass(frozen=True)
class Background:
    """Under another likelihood than the Gaussian, its targets and their noise are those of Laplace's last step."""

    kernel: Kernel
    X: Tensor
    """The distinct training rows, in random order."""
    residuals: Tensor
    """Their targets, less the posterior mean of the intercept and the bases: (n,), or (k, n) for k classes."""
    noise: Tensor
    """The variance of each."""
    groups: Tensor | None = None
    shared: Tensor | float = 0.0
    """The variance that the rows of a group have in common."""
    n_neighbors: int | None = None
    """None if it is exact."""
    weight_scale: float = 1.0
    """Of the weights' variance. It stands for that of the bases' centers and widths, which were fitted too."""
    n_landmarks: int = 0
    noise_shares: Tensor | None = None
    """If its kernel was sampled: what multiplies the noise's variance in each row. It then holds the targets and
    their known noise, and predicts only ``given`` a draw."""
    rivals: tuple[Kernel, ...] = ()
    """Kernels that fit nearly as well. The squares of their means' changes add up to the kernel's uncertainty."""

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name in self.__dataclass_fields__}

    def sized(self) -> "Background":
        """Exact if its rows are few enough, and else by neighbors and landmarks."""
        if len(self.X) <= MOST_EXACT:
            return self
        count = min(_LANDMARKS, MOST_EXACT // 2, _FEATURES // len(self.X))
        return replace(self, n_neighbors=NEIGHBORS, n_landmarks=count, rivals=())

    def given(self, draw: Values, explained: Tensor) -> "Background":
        """For one ``draw`` of the sites, whose intercept and bases have ``explained`` so much of the targets."""
        assert self.noise_shares is not None
        noise = self.noise + draw[NOISE_STD.name].square() * self.noise_shares
        kernel = self.kernel.with_values(**without_prefix(draw, f"{BACKGROUND}."))
        return replace(self, kernel=kernel, residuals=self.residuals - explained, noise=noise, noise_shares=None)

    @cached_property
    def rows(self) -> Rows:
        return Rows(self.kernel, self.X, self.noise, self.groups, self.shared, self.n_landmarks)

    @cached_property
    @torch.no_grad()
    def factor(self) -> RowCovariance:
        """The covariance of the background and the noise at its rows."""
        if self.n_neighbors is None:
            return Dense.of(self.rows)
        return ByNeighbors.of(self.rows, max(FIT_NEIGHBORS, self.n_neighbors * FIT_NEIGHBORS // NEIGHBORS))

    @cached_property
    def coefficients(self) -> Tensor:
        """Σ⁻¹ residuals. If it is exact, its mean is the kernel times these."""
        return self.factor.solve(torch.atleast_2d(self.residuals)).view_as(self.residuals)

    @cached_property
    def under_rivals(self) -> list["Background"]:
        """They keep their coefficients, but not their factors."""
        others = [replace(self, kernel=kernel, rivals=()) for kernel in self.rivals]
        for other in others:
            _ = other.coefficients
            del vars(other)["factor"]
        return others

    def leaving(self, residuals: Tensor | None = None, **changes: Any) -> "Background":
        """With other residuals or other ``changes`` that leave its factor as it is."""
        changed = replace(self, residuals=self.residuals if residuals is None else residuals, **changes)
        vars(changed).update({name: vars(self)[name] for name in ("rows", "factor") if name in vars(self)})
        return changed

    def left_out(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The errors and their variances (n,), with each row left out in turn.

        The ``features`` (p, n) are of all else that was fitted, with weights whose prior is standard normal.
        """
        pulls = self.factor.solve(features)
        tril = torch.linalg.cholesky(pulls @ features.mT + torch.diag(pulls.new_ones(len(pulls))))
        taken = torch.linalg.solve_triangular(tril, pulls, upper=False).square().sum(0)
        variance = 1 / (self.factor.inverse_diagonal - taken).clamp(min=1e-9 * self.factor.inverse_diagonal)
        return variance * self.coefficients, variance

    def mean(self, X: Tensor) -> Tensor:
        if self.n_neighbors is not None:
            return self.kriging(X)(self.residuals)
        return torch.cat([self.coefficients @ self._with_rows(part).mT for part in X.split(256)], -1)

    def smoother(self, values: Tensor) -> Callable[[Tensor], Tensor]:
        """Takes rows to the means (p, q) that these ``values`` (p, n) would give in place of the residuals."""
        if self.n_neighbors is not None:
            return lambda X: torch.cat([self.kriging(part)(values) for part in X.split(256)], -1)
        return self.leaving(values).mean

    def kriging(self, X: Tensor) -> Kriging:
        prior, factor = self.kernel.variance_at(X).expand(len(X)), self.factor
        if isinstance(factor, Dense):
            half = factor.whiten(self._with_rows(X))
            weights = torch.linalg.solve_triangular(factor.tril, half, upper=False, left=False)
            return Kriging(weights, None, (prior - half.square().sum(-1)).clamp(min=0))
        rows, embedded = self.rows, self.kernel.embed_rows(X)
        index = rows.nearest(embedded, min(self.n_neighbors or 1, len(self.X)))
        sizes = [len(part) for part in in_parts(index)]
        parts = map(self._among_neighbors, embedded.split(sizes), index.split(sizes))
        weights, explained, left = map(torch.cat, zip(*parts, strict=True))
        directions, information, pulls = factor.landmarks
        left = left @ directions
        variance = (prior - explained).clamp(min=0) + left.square() @ (1 / (1 + information))
        return Kriging(weights, index, variance, (pulls, (left / (1 + information)).mT))

    def _among_neighbors(self, embedded: Tensor, near: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The weights, the variance that is explained, and what the weights leave of the landmarks' features."""
        rows = self.rows
        cross = self.kernel.between_embedded(rows.embedded[near], embedded[:, None])
        own, theirs = embedded[:, :0], cross[..., :0]
        if self.n_landmarks:
            own, theirs = rows.features_at(embedded), rows.features[near]
        cross = cross - theirs @ own[..., None]
        weights = torch.cholesky_solve(cross, torch.linalg.cholesky(rows.covariance(near)))
        explained = (weights * cross).sum((1, 2)) + own.square().sum(1)
        return weights[..., 0], explained, own - (weights.mT @ theirs)[:, 0]

    def covariance(self, X: Tensor) -> Tensor:
        """(..., q, q) among the points (..., q, d), whose diagonal is the kriging variance.

        By neighbors, the correlations are those given as many of the points' nearest rows as can be factored.
        """
        flat = X.flatten(0, -2)
        if self.n_neighbors is None:
            half = self.factor.whiten(self._with_rows(flat)).unflatten(0, X.shape[:-1])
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

    def subset(self, index: Tensor) -> "Background":
        """The exact one of these rows."""
        by_row = {name: getattr(self, name) for name in ("residuals", "noise", "groups")}
        kept = {name: values[..., index] for name, values in by_row.items() if values is not None}
        return replace(self, X=self.X[index], n_neighbors=None, n_landmarks=0, **kept)

    def extended(self, X: Tensor, residuals: Tensor, noise: Tensor) -> "Background":
        """With more rows, each a group of its own."""
        groups = self.groups
        if groups is not None:
            groups = torch.cat([groups, groups.max() + 1 + torch.arange(len(X), device=groups.device)])
        X, residuals, noise = map(torch.cat, ([self.X, X], [self.residuals, residuals], [self.noise, noise]))
        return replace(self, X=X, residuals=residuals, noise=noise, groups=groups).sized()

    def in_users_units(self, units: Units) -> "Background":
        declared = {parameter.name: parameter for parameter in self.kernel.declared_parameters()}
        kernel, *rivals = (
            k.with_values(**units.users(k.get_params(), declared)) for k in (self.kernel, *self.rivals)
        )
        unit = units.y.unit
        scaled: dict[str, Any] = {
            "residuals": unit * self.residuals,
            "noise": unit**2 * self.noise,
            "shared": unit**2 * self.shared,
        }
        if self.noise_shares is not None:
            scaled["residuals"] = units.y.users(self.residuals)
        return replace(self, kernel=kernel, rivals=tuple(rivals), X=units.x.users(self.X), **scaled)

    def _with_rows(self, X: Tensor) -> Tensor:
        return self.kernel.between_embedded(self.kernel.embed_rows(X), self.rows.embedded)
