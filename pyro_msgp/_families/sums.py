"""The basis of a sum of products of kernels, and its Gram matrix.

Each summand is a function of its own, so G is block diagonal. In a product, a function is one of all its factors'
inputs, read on the diagonal. Its basis functions are products too, and so are their inner products: one for one
among factors that have centers, and each of those with every term of a series. So under a Gaussian kernel times a
periodic one they are Gabor functions, uᵢ(x) sin(ωₖx + φₖ), with G = G_Gaussian ⊗ diag(1/aₖ).
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._core.inputs import as_float
from .._core.parameter import Parameter, Values, with_prefix, without_prefix
from .._rkhs.basis import CENTERS, Basis, Layer
from .._rkhs.family import Family
from .._rkhs.features import WEIGHT_PARAMETERS, WEIGHTS, FeatureMap
from .._rkhs.gram import GramRule, InnerProducts, add_rule, find_rule, inner_products
from .._rkhs.kernel import SumKernel
from .series import count_terms

Join = Callable[[Tensor, Tensor], Tensor]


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
        values = {
            label: FeatureMap(self._kernel._factors[label], part).values(self._kernel._read(label, x).double()).mT
            for label, part in self.parts.items()
        }
        return _side_by_side(_products(self._kernel, values, operator.mul, _outer(operator.mul)))

    def get_params(self, deep: bool = True) -> Values:
        return {}

    @property
    def centers(self) -> Tensor:  # type: ignore[override]
        raise AttributeError("Each part of a sum has its own centers; see parts.")

    @property
    def _n_features(self) -> int:
        return self._d


@dataclass(frozen=True)
class SumRule(GramRule[SumKernel, SumBasis]):
    is_numerical: bool = False
    may_fail: bool = False
    basis_type = SumBasis

    def inner_products(self, kernel: SumKernel, basis: SumBasis) -> InnerProducts:
        found = {
            label: inner_products(kernel._factors[label], part, validate=False)
            for label, part in basis.parts.items()
        }
        blocks = _products(
            kernel, {label: each.correlation for label, each in found.items()}, operator.mul, _kronecker
        )
        norms = _products(
            kernel, {label: each.log_norm for label, each in found.items()}, operator.add, _outer(operator.add)
        )
        log_norm, strips, before = _side_by_side(norms), [], 0
        for block in blocks:
            strips.append(
                torch.nn.functional.pad(block, (before, log_norm.shape[-1] - before - block.shape[-1])).mT
            )
            before += block.shape[-1]
        permitted = reduce(operator.and_, (each.permitted for each in found.values()))
        return InnerProducts(_side_by_side(strips), log_norm, permitted)

    def check(self, kernel: SumKernel, basis: SumBasis) -> None:
        if kernel._products != basis._kernel._products:
            raise ValueError("This basis was made for another sum of kernels.")
        for label, part in basis.parts.items():
            find_rule(type(kernel._factors[label]), type(part)).check(kernel._factors[label], part)


@dataclass(frozen=True)
class SumFamily(Family):
    """A ``Family`` for each factor. Their parameters have its prefix, and the weights of all lie end to end."""

    kernel: SumKernel
    rules: dict[str, GramRule]
    n_features: int

    @classmethod
    def of(cls, kernel: SumKernel, parts: Mapping[str, Family], n_features: int) -> "SumFamily":
        kernel, rules = kernel.with_values(), {label: part.rule for label, part in parts.items()}
        kernel._factors = {label: part.kernel for label, part in parts.items()}
        rule = SumRule(any(r.is_numerical for r in rules.values()), any(r.may_fail for r in rules.values()))
        return cls(kernel, rule, rules, n_features)

    def __str__(self) -> str:
        return ", and ".join(map(str, self.parts.values()))

    def __getstate__(self) -> dict[str, object]:
        # Each part registers its rule when it is read.
        return {name: value for name, value in vars(self).items() if name != "parameters"} | {"parts": self.parts}

    @cached_property
    def parts(self) -> dict[str, Family]:
        return {label: Family(self.kernel._factors[label], rule) for label, rule in self.rules.items()}

    @property
    def located(self) -> list[str]:
        """The labels of the parts that have centers."""
        return [label for label, kernel in self.kernel._factors.items() if not kernel._is_series]

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        found = [
            self.kernel._own(label, p, shown=p.shown and (label in self.located or p in part.kernel_parameters))
            for label, part in self.parts.items()
            for p in part.parameters.values()
            if p not in WEIGHT_PARAMETERS
        ]
        return {p.name: p for p in (*found, *WEIGHT_PARAMETERS)}

    @property
    def prior_keys(self) -> list[str]:
        keys = (
            self.prefix(label) + key
            for label, part in self.parts.items()
            for key in (part.prior_keys if label in self.located else part.kernel.get_params())
            if key != WEIGHTS.name
        )
        return [WEIGHTS.name, *keys]

    @property
    def is_structured(self) -> bool:
        """Whether it is more than one kernel and a trend."""
        return all(self.kernel._prefixes.values())

    @property
    def extrapolates(self) -> bool:
        return not self.located

    def prefix(self, label: str) -> str:
        return self.kernel._prefixes[label]

    def columns(self, label: str) -> list[int]:
        return list(self.kernel._columns[label] or range(self.n_features))

    def own(self, label: str, values: Mapping[str, Tensor]) -> Values:
        return without_prefix(values, self.prefix(label))

    def sizes(self, values: Mapping[str, Tensor]) -> dict[str, int]:
        """Each part's number of centers or of harmonics, as ``n_basis`` takes them."""
        harmonics = {
            label: kernel._harmonics for label, kernel in self.kernel._factors.items() if kernel._harmonics
        }
        return harmonics | {label: self.own(label, values)[CENTERS.name].shape[-2] for label in self.located}

    def places(self, values: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
        """By summand and by factor: which of the factor's functions is in each of the summand's."""
        counts = {
            label: count_terms(kernel, len(self.columns(label))) for label, kernel in self.kernel._factors.items()
        } | {label: size for label, size in self.sizes(values).items() if label in self.located}
        found = {}
        for product in self.kernel._products:
            located, series = _split(self.kernel, product)
            ranges = [torch.arange(counts[label], device="cpu") for label in located[:1] + series]
            grids = [grid.flatten() for grid in torch.meshgrid(ranges, indexing="ij")]
            own = dict(zip(located[:1] + series, grids, strict=True))
            found["*".join(product)] = own | dict.fromkeys(located, grids[0])
        return found

    def spans(self, values: Mapping[str, Tensor]) -> dict[str, slice]:
        """Where each summand's weights lie."""
        found, end = {}, 0
        for name, places in self.places(values).items():
            found[name] = slice(end, end := end + len(next(iter(places.values()))))
        return found

    def with_kernel(self, values: Mapping[str, Tensor]) -> "SumFamily":
        return replace(self, kernel=self.kernel_at(values))  # type: ignore[arg-type]

    def feature_map(self, values: Mapping[str, Tensor]) -> FeatureMap:
        parts = {label: part.feature_map(self.own(label, values)) for label, part in self.parts.items()}

        kernel = self.kernel.with_values()
        kernel._factors = {label: part.kernel for label, part in parts.items()}
        return FeatureMap(
            kernel, SumBasis(kernel, {label: part.basis for label, part in parts.items()}, self.n_features)
        )

    def report(self, values: Mapping[str, Tensor]) -> Values:
        parts = (
            with_prefix(part.report(self.own(label, values)), self.prefix(label))
            for label, part in self.parts.items()
        )
        return reduce(operator.or_, parts)

    def layers(self, draws: Values) -> Iterator[tuple[slice, Layer] | None]:
        """Each factor over all the inputs, with the functions that it is in; None if it cannot be exported."""
        spans, count = self.spans(draws), len(draws[WEIGHTS.name])
        for name, places in self.places(draws).items():
            for label, place in (each for each in places.items() if len(each[1])):
                layers = self.parts[label].feature_map(self.own(label, draws)).basis._layers()
                lift = torch.diag(draws[WEIGHTS.name].new_ones(self.n_features))[self.columns(label)]
                yield from [None] * (layers is None)
                for kind, centers, slopes, shape in layers or ():
                    size = count, int(place.max()) + 1
                    if slopes.ndim == 4:
                        slopes = lift.mT @ slopes
                    centers, shape = centers.expand(*size, len(lift)) @ lift, shape.expand(size)
                    slopes = slopes.expand(*size, *slopes.shape[2:]) @ lift
                    yield spans[name], Layer(kind, centers[:, place], slopes[:, place], shape[:, place])

    def describe(self) -> dict[str, object]:
        return {}


def _split(kernel: SumKernel, product: list[str]) -> tuple[list[str], list[str]]:
    """The factors that have centers, and the series."""
    series = [label for label in product if kernel._factors[label]._is_series]
    return [label for label in product if label not in series], series


def _products(
    kernel: SumKernel, values: Mapping[str, Tensor], one_for_one: Join, each_with_each: Join
) -> list[Tensor]:
    found = []
    for product in kernel._products:
        located, series = ([values[label] for label in labels] for labels in _split(kernel, product))
        found.append(reduce(each_with_each, ([reduce(one_for_one, located)] if located else []) + series))
    return found


def _outer(join: Join) -> Join:
    return lambda first, second: join(first[..., None], second[..., None, :]).flatten(-2)


def _kronecker(first: Tensor, second: Tensor) -> Tensor:
    return (first[..., :, None, :, None] * second[..., None, :, None, :]).flatten(-2).flatten(-3, -2)


def _side_by_side(parts: list[Tensor]) -> Tensor:
    shape = torch.broadcast_shapes(*(part.shape[:-1] for part in parts))
    return torch.cat([part.expand(*shape, -1) for part in parts], -1)


add_rule(SumKernel, SumRule())
