"""A fitted model's predictions in NumPy: the one second copy of the package's formulas.

They use only what ``onnx_export.Symbol`` can record, and also take complex inputs, which is how they are
differentiated. There are D draws, m basis functions, k functions and n rows.
"""

import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from .background import BackgroundFormulas

Array = Any


class Kind(NamedTuple):
    """A factor of basis functions, as a function of a number z and of a ``shape``."""

    function: Callable[[Array, np.ndarray], Array]
    neutral: float
    """The shape that makes it 1 where z is 0."""
    is_radial: bool = False
    """Whether z is the exponent of a Gaussian, and not (x − center) · slopes."""


def _matern(z: Array, nu: np.ndarray) -> Array:
    # Unlike abs, a root can be differentiated by an imaginary step.
    r = np.sqrt(z * z + 1e-40)
    return (1 + r * (nu > 1) + r * r * (nu > 2) / 3) * np.exp(0 - r)


def _arch(z: Array, reach: np.ndarray) -> Array:
    """A sine from −reach to reach, and zero beyond. A complex z is compared by its real part."""
    return np.sin(z + reach) * (z + reach >= 0) * (reach - z >= 0)


LAYERS = {
    "gaussian": Kind(lambda z, _: np.exp(z), 0, True),
    "rational": Kind(lambda z, alpha: np.exp(-alpha * np.log(1 - z / alpha)), 1, True),
    "matern": Kind(_matern, 0),
    "wave": Kind(lambda z, phase: np.sin(z + phase), math.pi / 2),
    "arch": Kind(_arch, math.pi / 2),
    "line": Kind(lambda z, level: z + level, 1),
}


def layer(kind: str, centers: np.ndarray, slopes: np.ndarray, shape: np.ndarray) -> Callable[[Array], Array]:
    """Takes rows to (n, D·m). The arrays begin with (D, m)."""
    (function, _, is_radial), (centers, slopes, shape) = (
        LAYERS[kind],
        map(np.concatenate, (centers, slopes, shape)),
    )
    if is_radial:
        exponent = Gaussians(centers, slopes).exponent
        return lambda x: function(exponent(x), shape)
    origin = centers[np.abs(slopes).argmax(0), np.arange(centers.shape[1])]
    constant = ((origin - centers) * slopes).sum(1)
    return lambda x: function((x - origin) @ slopes.T + constant, shape)


@dataclass(frozen=True)
class Gaussians:
    """Values exp(−½ (x − center)ᵀ precision (x − center)), by one matrix product."""

    centers: np.ndarray
    """(m, d)"""
    precision: np.ndarray
    """(m, d) or (m, d, d)"""

    def __call__(self, x: Array) -> Array:
        return np.exp(self.exponent(x))

    def exponent(self, x: Array) -> Array:
        origin, pairs, quadratic, linear, constant = self._expansion
        z = x - origin
        products = z * z if pairs is None else z.take(pairs[0], 1) * z.take(pairs[1], 1)
        exponent = products @ quadratic
        exponent += z @ linear
        exponent += constant
        return exponent

    @cached_property
    def _expansion(self) -> tuple[Any, ...]:
        origin = self.centers.mean(0)
        offset, pairs, curvature = self.centers - origin, None, self.precision
        if self.precision.ndim == 2:
            slope = self.precision * offset
        else:
            slope, pairs = (
                np.einsum("mij,mj->mi", self.precision, offset),
                np.triu(self.precision.any(0)).nonzero(),
            )
            curvature = self.precision[:, pairs[0], pairs[1]] * np.where(pairs[0] == pairs[1], 1, 2)
        return origin, pairs, (-0.5 * curvature.T).copy(), slope.T.copy(), -0.5 * (slope * offset).sum(1)


@dataclass(frozen=True)
class Formulas:
    """The fields are the arrays of a saved predictor; docs/deployment.md lists them."""

    link: str
    centers: np.ndarray
    precision: np.ndarray
    weights: np.ndarray
    intercept: np.ndarray
    noise_variance: np.ndarray
    weight_root: np.ndarray | None = None
    residual_root: np.ndarray | None = None
    prior_variance: np.ndarray | None = None
    floor: dict[str, np.ndarray] | None = None
    doubt: dict[str, np.ndarray] | None = None
    """The Laplace variance of the centers and the widths."""
    layers: list[dict[str, Any]] | None = None
    prior: dict[str, Any] | None = None
    noise: dict[str, Any] | None = None
    rivals: dict[str, Any] | None = None
    """The Laplace variance of a sum's kernel, as fits under other values of it."""
    background: dict[str, Any] | None = None
    known_variance: float = 0.0

    def tree(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def has_std(self) -> bool:
        return self.link in ("exp", "rate") or bool(self.noise_variance.any())

    def latent(self, x: Array) -> Array:
        """The mean of intercept + f, (n, k)."""
        weights, intercept = self._averaged
        bases = self._basis(x) @ weights + intercept
        return bases if self._background is None else bases + self._background.mean(x)

    def mean(self, x: Array) -> Array:
        """The mean of y, the probabilities of the classes, or their scores, (n, k)."""
        if self.link == "votes":
            return scores_from_votes(self.latent(x), self.weights.shape[-1])
        return self.latent(x) if self.link in ("identity", "sign") else self._moments(x)[0]

    def mean_and_std(self, x: Array, include_noise: bool) -> tuple[Array, Array]:
        mean, variance, noise = self._moments(x)
        if self.floor is not None:
            ratio = 1 - _squares(self._anchors(x) @ self.floor["root"].T)
            excess = np.maximum((ratio - self.floor["threshold"]) / (1 - self.floor["threshold"]), 0)
            strayed = mean - self.floor["level"] if "level" in self.floor else 0
            variance = np.maximum(variance, (self.floor["variance"] + strayed * strayed) * excess * excess)
        return mean, np.sqrt(variance + noise if include_noise else variance)

    def _moments(self, x: Array) -> tuple[Array, Array, Array]:
        count, m, k = self.weights.shape
        values = self._basis(x)
        by_draw = values.reshape((-1, count, m)).transpose((1, 0, 2))
        level, within = by_draw @ self.weights + self.intercept[:, None], np.zeros((1, 1, 1))
        if self.weight_root is not None:
            white = values @ self.weight_root[:m] + self.weight_root[m]
            if self._background is not None:
                mean, variance, taken = self._background.moments(x)
                mean = mean + variance / 2 if self.link == "rate" else mean
                level, within, white = level + mean, within + variance, white - taken
            white = white.reshape((-1, k, self.weight_root.shape[1] // k))
            within = within + _squares(white).reshape((1, -1, k))
        if self.residual_root is not None and self.prior_variance is not None:
            prior = self.prior_variance[:, None, None]
            if self.prior is not None:
                lines = (
                    reduce(operator.mul, (each(x) for each in self._lines))
                    .reshape((-1, count, m))
                    .transpose((1, 0, 2))
                )
                prior = prior + (lines * lines) @ self.prior["weights"][..., None]
            within = within + np.maximum(prior - _squares(by_draw @ self.residual_root), 0)
        if self.doubt is not None:
            within = within + _laplace_variance(x, **self.doubt).reshape((1, -1, 1))
        noise = self.noise_variance.mean()
        if "noise" in self._nested:
            factors = np.exp(2 * self._nested["noise"]._each_draw(x))
            noise = (self.noise_variance[:, None, None] * factors).sum(0) / count
        if "rivals" in self._nested:
            means = self._nested["rivals"]._each_draw(x)
            changes = means - means.take(np.zeros(1, int), 0)
            within = within + (changes * changes).sum(0, keepdims=True)
        if self.link == "exp":
            level = np.exp(level + 0.5 * within)
            within, noise = level * level * (np.exp(within) - 1), level.sum(0) / count
        elif self.link == "rate":
            level = np.exp(level)
            overdispersion = level * level * (1 + within) * self.noise_variance[:, None, None]
            within, noise = level * level * within, (level + overdispersion).sum(0) / count
        elif self.link != "identity":
            level = level / np.sqrt(1 + math.pi / 8 * within)
            level = level @ np.array([[0.0, 1.0]]) if k == 1 else level
            level = np.exp(level - level.max(-1, keepdims=True))
            level = level / level.sum(-1, keepdims=True)
        mean = level.sum(0) / count
        return mean, ((level - mean) * (level - mean) + within).sum(0) / count, noise + self.known_variance

    @cached_property
    def _basis(self) -> Callable[[Array], Array]:
        first = Gaussians(np.concatenate(self.centers), np.concatenate(self.precision))
        others = [layer(**each) for each in self.layers or ()]
        return (lambda x: math.prod((each(x) for each in others), start=first(x))) if others else first

    @cached_property
    def _background(self) -> BackgroundFormulas | None:
        return None if self.background is None else BackgroundFormulas(**self.background)

    @cached_property
    def _lines(self) -> list[Callable[[Array], Array]]:
        return [layer(**each) for each in (self.prior or {}).get("layers", ())]

    @cached_property
    def _nested(self) -> dict[str, "Formulas"]:
        return {name: Formulas(**tree) for name in ("noise", "rivals") if (tree := getattr(self, name))}

    def _each_draw(self, x: Array) -> Array:
        """(D, n, k)"""
        values = self._basis(x).reshape((-1, *self.weights.shape[:2])).transpose((1, 0, 2))
        return values @ self.weights + self.intercept[:, None]

    def __getstate__(self) -> dict[str, Any]:
        return self.tree()

    @cached_property
    def _anchors(self) -> Gaussians:
        assert self.floor is not None
        anchors = self.floor["anchors"]
        return Gaussians(anchors, np.broadcast_to(self.floor["lengthscale"] ** -2, anchors.shape))

    @cached_property
    def _averaged(self) -> tuple[np.ndarray, np.ndarray]:
        return np.concatenate(self.weights) / len(self.weights), self.intercept.mean(0)


def class_pairs(n_classes: int) -> np.ndarray:
    """(pairs, classes): +1 for the first class of each pair and −1 for the second, in scikit-learn's order."""
    identity = np.eye(n_classes)
    return np.array([identity[i] - identity[j] for i, j in itertools.combinations(range(n_classes), 2)])


def scores_from_votes(decisions: Array, n_pairs: int) -> Array:
    """Each class's wins among the pairs, with ties broken by the margins, as in scikit-learn's ``SVC``."""
    signs = class_pairs(math.isqrt(2 * n_pairs) + 1)
    margins = decisions @ signs
    votes = (decisions >= 0) @ signs + (signs < 0).sum(0)
    return votes + margins / (3 * (np.maximum(margins, 0 - margins) + 1))


def _laplace_variance(
    x: Array, origin: Array, lift: Array, shift: Array, pairs: Array, coefficients: Array, root: Array
) -> Array:
    z, (k, m) = (x - origin) @ lift + shift, coefficients.shape
    terms = z.take(pairs[0], 1) * z.take(pairs[1], 1)
    design = np.exp(terms @ coefficients).reshape((-1, m, 1)) * terms.reshape((-1, 1, k))
    return _squares(design.reshape((-1, m * k)) @ root[:-1] + root[-1])


def _squares(values: Array) -> Array:
    return (values * values).sum(-1, keepdims=True)


def with_exposure(mean: Array, std: Array, exposure: Array, include_noise: bool) -> tuple[Array, Array]:
    """From those at an exposure of 1. A Poisson variance grows with the exposure, and the rest as its square."""
    poisson = mean * include_noise
    return exposure * mean, np.sqrt(exposure**2 * np.maximum(std**2 - poisson, 0) + exposure * poisson)
