"""The parts of a prediction's variance. They are independent normals of mean zero, which add to one draw of f.

Each gives its diagonal, its covariance and a draw, so that the three cannot come from different lists of parts.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .._families.background import BackgroundKernel
from .._families.gaussian import GaussianKernel
from .._families.radial import RadialMaternKernel
from .._rkhs.features import FeatureMap
from .._rkhs.kernel import LENGTHSCALE
from .background import Background, Kriging
from .basis_laplace import BasisLaplace
from .floor import VarianceFloor
from .kernel_laplace import KernelLaplace

Function = Callable[[Tensor], Tensor]
"""Takes rows (n, d) to values (n,), and can be differentiated."""
WAVES = 256
_LANDMARKS = 256
_TINY = torch.finfo(torch.float64).tiny
"""Under a root, whose slope at 0 is infinite."""


class Points(NamedTuple):
    """The rows of a prediction, with the work on them that the parts share."""

    X: Tensor
    feature_map: FeatureMap
    """Of the group of draws at hand."""
    background: Background | None
    kriging: Kriging | None


class Reach(NamedTuple):
    """Of the random waves that stand for a part whose correlation is known only roughly."""

    origin: Tensor
    lengthscale: Tensor


class VariancePart(ABC):
    @abstractmethod
    def diagonal(self, points: Points) -> Tensor:
        """The variance at each row, broadcastable to (draws, outputs, n)."""

    @abstractmethod
    def covariance(self, points: Points, size: int) -> Tensor:
        """(n / size, size, size), within each run of ``size`` rows, as a mean over the group's draws."""

    @abstractmethod
    def draw(self, feature_map: FeatureMap, reach: Reach) -> Function:
        """One random function with that diagonal, for the one draw of the fit that has this ``feature_map``."""


class LowRankPart(VariancePart):
    """One whose covariance is BᵀB."""

    @abstractmethod
    def white(self, points: Points) -> Tensor:
        """B, of shape (outputs, p, n)."""

    def diagonal(self, points: Points) -> Tensor:
        return self.white(points).square().sum(1)

    def covariance(self, points: Points, size: int) -> Tensor:
        return products(self.white(points)[0], size)


@dataclass(frozen=True)
class Weights(LowRankPart):
    """What a MAP fit does not know of the weights and the intercept that it has integrated out."""

    precision_tril: Tensor
    feature_map: FeatureMap
    n_outputs: int
    background: Background | None

    @property
    def widening(self) -> float:
        return 1.0 if self.background is None else self.background.weight_scale

    def design(self, X: Tensor) -> Tensor:
        """(p, n): what one function's weights and intercept multiply."""
        design = torch.cat([self.feature_map.values(X)[0], X.new_ones(1, len(X))])
        return design[: len(self.precision_tril) // self.n_outputs]

    @property
    def contrast_roots(self) -> Tensor:
        """(k, p, p/k). Only differences between the outputs matter, so their common part is taken out."""
        identity = torch.diag(torch.ones_like(self.precision_tril[0]))
        inverse = torch.linalg.solve_triangular(self.precision_tril, identity, upper=False)
        roots = inverse.unflatten(1, (self.n_outputs, len(inverse) // self.n_outputs)).transpose(0, 1)
        return roots - roots.mean(0) if len(roots) > 1 else roots

    def changes(self, count: int) -> Tensor:
        """So many draws (count, p) of how far the weights and intercepts lie from their means."""
        white = torch.randn_like(self.precision_tril.new_empty(count, len(self.precision_tril)))
        return self.widening**0.5 * torch.linalg.solve_triangular(
            self.precision_tril, white, upper=False, left=False
        )

    def white(self, points: Points) -> Tensor:
        design = self.design(points.X)
        if points.kriging is not None:
            # The background makes up for most of any change in the weights.
            design = self.widening**0.5 * (design - points.kriging(self._design_at_rows))
        if self.n_outputs == 1:
            return torch.linalg.solve_triangular(self.precision_tril, design, upper=False)[None]
        return self.contrast_roots @ design

    def draw(self, feature_map: FeatureMap, reach: Reach) -> Function:
        change = self.changes(1)[0]
        if self.background is None:
            return lambda X: change @ self.design(X)
        made_up = self.background.smoother((change @ self._design_at_rows)[None])
        return lambda X: change @ self.design(X) - made_up(X)[0]

    @cached_property
    def _design_at_rows(self) -> Tensor:
        assert self.background is not None
        return self.design(self.background.X).detach()


@dataclass(frozen=True)
class Tuning(LowRankPart):
    """What a MAP fit does not know of its centers and widths, or of its kernel."""

    laplace: BasisLaplace | KernelLaplace

    def white(self, points: Points) -> Tensor:
        return torch.cat(list(self.laplace.white(points.X)), 1)[None]

    def diagonal(self, points: Points) -> Tensor:
        return torch.cat([white.square().sum(0) for white in self.laplace.white(points.X)])

    def draw(self, feature_map: FeatureMap, reach: Reach) -> Function:
        change = torch.randn_like(reach.origin.new_empty(self.laplace.size))
        return lambda X: torch.cat([change @ white for white in self.laplace.white(X)])


class Residual(VariancePart):
    """K − Q. An objective that stands for the exact GP also varies outside the span of the basis."""

    def diagonal(self, points: Points) -> Tensor:
        return points.feature_map.residual_variance(points.X, points.feature_map.features(points.X))[:, None]

    def covariance(self, points: Points, size: int) -> Tensor:
        features, sets = points.feature_map.features(points.X), points.X.unflatten(0, (-1, size))
        total = -products(features.flatten(0, 1), size)
        for kernel in points.feature_map.kernel._members(features.shape[:1]):
            total = total + kernel(sets)
        return total / len(features)

    def draw(self, feature_map: FeatureMap, reach: Reach) -> Function:
        waves = random_waves(reach)
        return lambda X: (feature_map.residuals(X)[0] + _TINY).sqrt() * waves(X)


@dataclass(frozen=True)
class Floor(VariancePart):
    """What the other parts lack of the ``floor``, away from the data."""

    floor: VarianceFloor
    variance: Function

    def diagonal(self, points: Points) -> Tensor:
        return self.variance(points.X)

    def covariance(self, points: Points, size: int) -> Tensor:
        std, sets = (self.diagonal(points) + _TINY).sqrt().view(-1, size), points.X.unflatten(0, (-1, size))
        return std[..., None] * self.floor.correlation(sets, sets) * std[:, None]

    def draw(self, feature_map: FeatureMap, reach: Reach) -> Function:
        waves = random_waves(reach)
        return lambda X: (self.variance(X) + _TINY).sqrt() * waves(X)


@dataclass(frozen=True)
class Kriged(VariancePart):
    """What the rows leave open of the background."""

    background: Background

    def diagonal(self, points: Points) -> Tensor:
        assert points.kriging is not None
        return points.kriging.variance

    def covariance(self, points: Points, size: int) -> Tensor:
        assert points.background is not None
        return points.background.covariance(points.X.unflatten(0, (-1, size)))

    def draw(self, feature_map: FeatureMap, reach: Reach) -> Function:
        background = self.background
        noise = background.noise.sqrt() * torch.randn_like(background.noise)
        is_series = getattr(background.kernel, "time_column", None) is not None
        if is_series or type(background.kernel) not in (BackgroundKernel, GaussianKernel, RadialMaternKernel):
            return self._by_its_variance(noise)
        if background.groups is not None:
            effects = torch.randn_like(noise.new_empty(int(background.groups.max()) + 1))
            noise = noise + background.shared**0.5 * effects[background.groups.long()]
        return self._by_its_spectrum(noise)

    def _by_its_spectrum(self, noise: Tensor) -> Function:
        """A draw from the prior, less what the rows would make of it (Matheron's rule)."""
        kernel, rows = self.background.kernel, self.background.rows.embedded
        n_coordinates, count = kernel.neighbor_coordinates(rows).shape[1], 4 * WAVES
        fields: list[tuple[Tensor, float, Tensor | float]] = [
            (kernel.variance, getattr(kernel, "nu", math.inf), 1.0)
        ]
        if isinstance(kernel, BackgroundKernel) and kernel.wide_variance > 0:
            fields.append((kernel.wide_variance, 0.5, kernel.wide_ratio))
        like = rows.new_empty(n_coordinates, count)
        frequencies = torch.cat([_matern_frequencies(like, nu) / ratio for _, nu, ratio in fields], 1)
        heights = torch.cat([(2 * variance / count).sqrt().expand(count) for variance, _, _ in fields])
        phases, effects = 2 * math.pi * torch.rand_like(heights), torch.randn_like(rows[0, n_coordinates:])
        # So short that only equal rows have the same value.
        hiss = random_waves(Reach(kernel.neighbor_coordinates(rows[0]), torch.full_like(like[:, 0], 1e-5)))

        def prior(embedded: Tensor) -> Tensor:
            waves = (kernel.neighbor_coordinates(embedded - rows[0]) @ frequencies + phases).cos()
            values = waves @ heights + embedded[:, n_coordinates:] @ effects
            if isinstance(kernel, BackgroundKernel):
                nugget = kernel.nugget_at(embedded.detach()).clamp(min=0)
                values = values + nugget.sqrt() * hiss(kernel.neighbor_coordinates(embedded.detach()))
            return values

        seen = torch.cat([prior(part) for part in rows.split(2048)]) + noise
        made_up = self.background.smoother(seen[None])
        return lambda X: prior(kernel.embed_rows(X)) - made_up(X)[0]

    def _by_its_variance(self, noise: Tensor) -> Function:
        """For any kernel: what the rows' noise does to the mean, and the rest in the shape of a prior draw."""
        background, kernel = self.background, self.background.kernel
        landmarks, root = self._landmarks
        weights = root @ torch.randn_like(root[0])
        lengthscale = getattr(kernel, LENGTHSCALE.name, landmarks.std(0).nan_to_num(0) / 10 + 1e-100)
        waves = random_waves(Reach(landmarks[0], lengthscale.expand_as(landmarks[0])))

        def draw(X: Tensor) -> Tensor:
            kriging, covariances, prior = background.kriging(X), kernel(X, landmarks), kernel.variance_at(X)
            unreached = (prior - (covariances @ root).square().sum(1)).clamp(min=0)
            shape = (covariances @ weights + (unreached + _TINY).sqrt() * waves(X)) / (prior + _TINY).sqrt()
            from_noise = kriging._replace(weights=kriging.weights.square(), far=None)(background.noise)
            return kriging(noise) + ((kriging.variance - from_noise).clamp(min=0) + _TINY).sqrt() * shape

        return draw

    @cached_property
    def _landmarks(self) -> tuple[Tensor, Tensor]:
        """Some rows Z, and R with RRᵀ = K(Z, Z)⁻¹ on all but its negligible directions."""
        landmarks = self.background.X[:_LANDMARKS]
        sizes, directions = torch.linalg.eigh(self.background.kernel(landmarks))
        kept = sizes > 1e-12 * sizes[-1]
        return landmarks, directions[:, kept] / sizes[kept].sqrt()


@dataclass(frozen=True)
class Rivals(LowRankPart):
    """What a MAP fit does not know of its background's kernel."""

    background: Background

    def changes(self, X: Tensor) -> Tensor:
        return torch.stack([other.mean(X) for other in self.background.under_rivals]) - self.background.mean(X)

    def white(self, points: Points) -> Tensor:
        return self.changes(points.X)[None]

    def draw(self, feature_map: FeatureMap, reach: Reach) -> Function:
        amounts = torch.randn_like(reach.origin.new_empty(len(self.background.rivals)))
        return lambda X: amounts @ self.changes(X)


def products(white: Tensor, size: int) -> Tensor:
    """BᵀB within each run of ``size`` columns of B."""
    sets = white.unflatten(1, (white.shape[1] // size, size)).transpose(0, 1)
    return sets.mT @ sets


def random_waves(reach: Reach) -> Function:
    """A function of unit variance, with about the correlation of a Gaussian kernel."""
    frequencies = torch.randn_like(reach.origin.new_empty(len(reach.origin), WAVES)) / reach.lengthscale[:, None]
    phases = 2 * math.pi * torch.rand_like(frequencies[0])
    return lambda X: ((X - reach.origin) @ frequencies + phases).cos().sum(-1) * math.sqrt(2 / WAVES)


def _matern_frequencies(like: Tensor, nu: float) -> Tensor:
    """(d, count), like ``like``. They have Student's distribution."""
    normal = torch.randn_like(like)
    if nu == math.inf:
        return normal
    return normal / torch.distributions.Gamma(like.new_tensor(nu), nu).sample(like.shape[1:]).sqrt()
