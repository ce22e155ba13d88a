"""The basis of a sum of products of kernels, and its Gram matrix.

Each summand is a function of its own, so G is block diagonal. In a product, a function is one of all its factors'
inputs, read on the diagonal. Its basis functions are products too, and so are their inner products: one for one
among factors that have centers, and each of those with every term of a series. So under a Gaussian kernel times a
periodic one they are Gabor functions, uᵢ(x) sin(ωₖx + φₖ), with G = G_Gaussian ⊗ diag(1/aₖ).
"""

import copy
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._core.inputs import as_float
from .._core.parameter import Parameter, Values, with_prefix, without_prefix
from .._rkhs.basis import CENTERS, Basis, Layer
from .._rkhs.family import Family, Part, Term
from .._rkhs.features import WEIGHT_PARAMETERS, WEIGHTS, FeatureMap
from .._rkhs.gram import GramRule, InnerProducts, add_rule, find_rule, inner_products
from .._rkhs.kernel import SumKernel
from .series import count_terms
from .sines import BACKGROUND

Join = Callable[[Tensor, Tensor], Tensor]
BASES_ALONE = "bases_alone"
"""Marks a description that leaves out a trend or a background."""


class SumBasis(Basis):
    """The basis functions of one summand after another. ``parts`` has each factor's own, by its label."""

    def __init__(self, kernel: SumKernel, parts: dict[str, Basis], n_features: int) -> None:
        self._kernel, self.parts, self._d = kernel, parts, n_features

    def __repr__(self) -> str:
        return f"SumBasis({self.parts})"

    def __call__(self, x: ArrayLike) -> Tensor:
        x = as_float(x, "x")
        if x.ndim < 2 or x.shape[-1] != self._d:
            raise ValueError(f"x must have shape (..., n, {self._d}); got {tuple(x.shape)}.")
        values = _side_by_side(self.by_term(x))
        batches = (part.centers.shape[:-2] for part in self.parts.values())
        return values.expand(*np.broadcast_shapes(values.shape[:-2], *batches), -1, -1)

    def by_term(self, x: Tensor) -> list[Tensor]:
        """The values (..., n, m) of each term's functions. Those that are the same in every draw have no batch."""
        values = {
            label: FeatureMap(self._kernel.factors[label], part).values(self._kernel.read(label, x).double()).mT
            for label, part in self.parts.items()
        }
        return _products(self._kernel, values, operator.mul, _outer(operator.mul))

    def get_params(self, deep: bool = True) -> Values:
        return {}

    @property
    def centers(self) -> Tensor:  # type: ignore[override]
        raise AttributeError("Each part of a sum has its own centers; see parts.")

    @property
    def n_inputs(self) -> int:
        return self._d


class SumFeatureMap(FeatureMap):
    kernel: SumKernel
    basis: SumBasis

    def part(self, label: str) -> FeatureMap:
        return FeatureMap(self.kernel.factors[label], self.basis.parts[label])

    def weighted_sums(self, weights: Tensor, X: Tensor) -> Tensor:
        # Term by term, so that a background's sines are not copied for every draw.
        blocks = self.basis.by_term(X)
        parts = weights.split([block.shape[-1] for block in blocks], -1)
        return reduce(operator.add, (part @ block.mT for part, block in zip(parts, blocks, strict=True)))


@dataclass(frozen=True)
class SumRule(GramRule[SumKernel, SumBasis]):
    is_numerical: bool = False
    may_fail: bool = False
    basis_type = SumBasis

    def inner_products(self, kernel: SumKernel, basis: SumBasis) -> InnerProducts:
        of_parts = {
            label: inner_products(kernel.factors[label], part, validate=False)
            for label, part in basis.parts.items()
        }
        blocks = _products(
            kernel, {label: each.correlation for label, each in of_parts.items()}, operator.mul, _kronecker
        )
        norms = _products(
            kernel, {label: each.log_norm for label, each in of_parts.items()}, operator.add, _outer(operator.add)
        )
        log_norm, strips, before = _side_by_side(norms), [], 0
        for block in blocks:
            strips.append(
                torch.nn.functional.pad(block, (before, log_norm.shape[-1] - before - block.shape[-1])).mT
            )
            before += block.shape[-1]
        permitted = reduce(operator.and_, (each.permitted for each in of_parts.values()))
        return InnerProducts(_side_by_side(strips), log_norm, permitted)

    def check(self, kernel: SumKernel, basis: SumBasis) -> None:
        if kernel.products != basis._kernel.products:
            raise ValueError("This basis was made for another sum of kernels.")
        for label, part in basis.parts.items():
            find_rule(type(kernel.factors[label]), type(part)).check(kernel.factors[label], part)


@dataclass(frozen=True)
class SumFamily(Family):
    """A ``Family`` for each factor. Their parameters have its prefix, and the weights of all lie end to end."""

    kernel: SumKernel
    rules: dict[str, GramRule]
    n_features: int

    is_single: ClassVar[bool] = False
    weights_dim: ClassVar[str] = "weight"

    @classmethod
    def of(cls, kernel: SumKernel, parts: Mapping[str, Family], n_features: int) -> "SumFamily":
        kernel = kernel.with_factors({label: part.kernel for label, part in parts.items()})
        rules = {label: part.rule for label, part in parts.items()}
        rule = SumRule(any(r.is_numerical for r in rules.values()), any(r.may_fail for r in rules.values()))
        return cls(kernel, rule, rules, n_features)

    def __str__(self) -> str:
        return ", and ".join(str(part.family) for part in self.parts.values())

    def __getstate__(self) -> dict[str, object]:
        # Each part registers its rule when it is read.
        return {name: value for name, value in vars(self).items() if name != "parameters"} | {"parts": self.parts}

    @cached_property
    def parts(self) -> dict[str, Part]:
        kernel = self.kernel
        return {
            label: Part(
                label,
                kernel.prefixes[label],
                list(kernel.columns[label] or range(self.n_features)),
                Family(factor, self.rules[label]),
                has_centers=not factor._is_series,
            )
            for label, factor in kernel.factors.items()
        }

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        of_parts = [
            self.kernel.parameter_of(
                label, p, shown=p.shown and (part.has_centers or p in part.family.kernel_parameters)
            )
            for label, part in self.parts.items()
            for p in part.family.parameters.values()
            if p not in WEIGHT_PARAMETERS
        ]
        return {p.name: p for p in (*of_parts, *WEIGHT_PARAMETERS)}

    @property
    def prior_keys(self) -> list[str]:
        keys = (
            part.prefix + key
            for part in self.parts.values()
            for key in (part.family.prior_keys if part.has_centers else part.family.kernel.get_params())
            if key != WEIGHTS.name
        )
        return [WEIGHTS.name, *keys]

    @property
    def is_structured(self) -> bool:
        return all(self.kernel.prefixes.values()) and BACKGROUND not in self.parts

    @property
    def extrapolates(self) -> bool:
        return all(not part.has_centers and part.family.rule.follows_kernel for part in self.parts.values())

    def sizes(self, values: Mapping[str, Tensor]) -> dict[str, int]:
        """Each part's number of centers, of harmonics or of sines."""
        sizes = {}
        for label, part in self.parts.items():
            if part.has_centers:
                sizes[label] = values[part.prefix + CENTERS.name].shape[-2]
            elif part.family.kernel.series_harmonics:
                sizes[label] = part.family.kernel.series_harmonics
            elif part.family.kernel.sine_orders is not None:
                sizes[label] = len(part.family.kernel.sine_orders)
        return sizes

    def terms(self, values: Mapping[str, Tensor]) -> list[Term]:
        sizes, terms, start = self.sizes(values), [], 0
        for product in self.kernel.products:
            located, series = _split(self.kernel, product)
            counts = [sizes[label] for label in located[:1]]
            counts += [count_terms(self.kernel.factors[label], len(self.parts[label].columns)) for label in series]
            ranges = [torch.arange(count, device="cpu") for count in counts]
            grids = [grid.flatten() for grid in torch.meshgrid(ranges, indexing="ij")]
            places = dict(zip(located[:1] + series, grids, strict=True)) | dict.fromkeys(located, grids[0])
            span = slice(start, start + math.prod(counts))
            terms.append(Term("*".join(product), span, [self.parts[label] for label in product], places))
            start = span.stop
        return terms

    def with_kernel(self, values: Mapping[str, Tensor]) -> "SumFamily":
        return replace(self, kernel=self.kernel_at(values))  # type: ignore[arg-type]

    def feature_map(self, values: Mapping[str, Tensor]) -> FeatureMap:
        maps = {
            label: part.family.feature_map(without_prefix(values, part.prefix))
            for label, part in self.parts.items()
        }
        kernel = self.kernel.with_factors({label: each.kernel for label, each in maps.items()})
        return SumFeatureMap(
            kernel, SumBasis(kernel, {label: each.basis for label, each in maps.items()}, self.n_features)
        )

    def report(self, values: Mapping[str, Tensor]) -> Values:
        reported: Values = {}
        for part in self.parts.values():
            reported |= with_prefix(part.family.report(without_prefix(values, part.prefix)), part.prefix)
        return reported

    def select(self, values: Values, index: list[int], dim: int = 0) -> Values:
        """For those of the first term's basis functions alone, and all of the other terms."""
        first = self.terms(values)[0]
        (part,), weights = first.parts, values[WEIGHTS.name]
        chosen = part.family.select(without_prefix(values, part.prefix), index, dim)
        weights = torch.cat([weights[..., index], weights[..., first.span.stop :]], -1)
        return values | with_prefix(chosen, part.prefix) | {WEIGHTS.name: weights}

    def without_background(self) -> Family:
        """That of its other terms."""
        parts = {label: part for label, part in self.parts.items() if label != BACKGROUND}
        first = next(iter(parts.values()))
        if len(parts) == 1 and first.has_centers and self.kernel.columns[first.label] is None:
            return first.family
        kernel = copy.copy(self.kernel)
        kernel.products = kernel.products[:-1]
        kernel.prefixes = {label: part.prefix for label, part in parts.items()}
        return SumFamily.of(kernel, {label: part.family for label, part in parts.items()}, self.n_features)

    def layers(self, draws: Values) -> list[tuple[slice, Layer]] | None:
        if any(part.has_centers and not part.family.is_stationary for part in self.parts.values()):
            return None
        factors, identity = [], torch.diag(draws[WEIGHTS.name].new_ones(self.n_features))
        for term in self.terms(draws):
            for label, place in (each for each in term.places.items() if len(each[1])):
                part = self.parts[label]
                layers = part.family.feature_map(without_prefix(draws, part.prefix)).basis._layers()
                if layers is None:
                    return None
                size, lift = (len(draws[WEIGHTS.name]), int(place.max()) + 1), identity[part.columns]
                for kind, centers, slopes, shape in layers:
                    if slopes.ndim == 4:
                        slopes = lift.mT @ slopes
                    centers, shape = centers.expand(*size, len(lift)) @ lift, shape.expand(size)
                    slopes = slopes.expand(*size, *slopes.shape[2:]) @ lift
                    factors.append((term.span, Layer(kind, centers[:, place], slopes[:, place], shape[:, place])))
        return factors

    def describe(self) -> dict[str, object]:
        """Its bases, if it is one kernel with a trend or a background; or else nothing."""
        part = next(iter(self.parts.values()))
        return part.family.describe() | {BASES_ALONE: True} if part.has_centers and not part.prefix else {}


def _split(kernel: SumKernel, product: list[str]) -> tuple[list[str], list[str]]:
    """The factors that have centers, and the series."""
    series = [label for label in product if kernel.factors[label]._is_series]
    return [label for label in product if label not in series], series


def _products(
    kernel: SumKernel, values: Mapping[str, Tensor], one_for_one: Join, each_with_each: Join
) -> list[Tensor]:
    blocks = []
    for product in kernel.products:
        located, series = ([values[label] for label in labels] for labels in _split(kernel, product))
        blocks.append(reduce(each_with_each, ([reduce(one_for_one, located)] if located else []) + series))
    return blocks


def _outer(join: Join) -> Join:
    return lambda first, second: join(first[..., None], second[..., None, :]).flatten(-2)


def _kronecker(first: Tensor, second: Tensor) -> Tensor:
    return (first[..., :, None, :, None] * second[..., None, :, None, :]).flatten(-2).flatten(-3, -2)


def _side_by_side(parts: list[Tensor]) -> Tensor:
    shape = torch.broadcast_shapes(*(part.shape[:-1] for part in parts))
    return torch.cat([part.expand(*shape, -1) for part in parts], -1)


add_rule(SumKernel, SumRule())
