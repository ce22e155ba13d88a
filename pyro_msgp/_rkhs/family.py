"""A kind of kernel with a kind of basis: all that the rest of the package asks about either.

A function is a list of terms, and one kernel is a list of one. A trend, a periodic series and a summand are terms.
A term is a product of parts, each of which is one kernel with its basis.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._core.cells import median
from .._core.isolation import seeded
from .._core.parameter import Parameter, Scales, Values
from .._core.sites import adopt
from .basis import CENTERS, COVARIANCE, SIGMA, Layer
from .features import (
    WEIGHT_PARAMETERS,
    WEIGHTS,
    FeatureMap,
)
from .gram import LOG_WIDTH, SIGMA_RATIO, GramRule, find_rule, known_rules, registered_type
from .kernel import Kernel, kind_of


class Part(NamedTuple):
    """One kernel with its basis, on some columns."""

    label: str
    prefix: str
    """Of its parameters' names."""
    columns: list[int]
    family: "Family"
    has_centers: bool = True
    """If not, its basis is a fixed series."""


class Term(NamedTuple):
    """One summand of a function."""

    name: str
    span: slice
    """Where its weights lie among all."""
    parts: list[Part]
    places: dict[str, Tensor]
    """By a part's label: which of its functions is in each of the term's."""


@dataclass(frozen=True)
class Family:
    """It lists the parameters, and goes between their values and a ``FeatureMap``."""

    kernel: Kernel
    rule: GramRule

    is_single: ClassVar[bool] = True
    """Whether it is one part on all columns, so that its basis functions can be added, dropped and renumbered."""
    weights_dim: ClassVar[str] = "basis"
    """What ArviZ calls the dimension of the weights."""

    def __str__(self) -> str:
        return f"a {type(self.kernel).__name__} and a {self.rule.basis_type.__name__}"

    def __setstate__(self, state: dict[str, object]) -> None:
        # A worker process, or one that reads a pickle, has not run the user's call of ``register_pair``.
        vars(self).update(state)
        known_rules().setdefault((type(self.kernel), self.rule.basis_type), self.rule)

    @property
    def kernel_parameters(self) -> tuple[Parameter, ...]:
        return self.kernel.declared_parameters()

    @property
    def further_parameters(self) -> tuple[Parameter, ...]:
        """The basis's, beyond its centers and widths."""
        return self.rule.basis_type.parameters[2:]

    @property
    def parameters(self) -> dict[str, Parameter]:
        """All that a draw of a function may hold."""
        widths = LOG_WIDTH, SIGMA, SIGMA_RATIO, self.rule.widths_parameter
        return {
            p.name: p
            for p in (*self.kernel_parameters, CENTERS, *widths, *self.further_parameters, *WEIGHT_PARAMETERS)
        }

    @property
    def prior_keys(self) -> list[str]:
        """The entries that ``priors`` may have."""
        return [
            p.name for p in (WEIGHTS, CENTERS, SIGMA, LOG_WIDTH, *self.kernel_parameters, *self.further_parameters)
        ]

    @property
    def decays(self) -> bool:
        """Whether correlations fall with distance, much as under the Gaussian kernel."""
        return self.kernel._decays

    @property
    def extrapolates(self) -> bool:
        """Whether its functions go on away from the data as the kernel means them to, as periodic ones do."""
        return self.rule.follows_kernel and not self.decays

    @property
    def is_stationary(self) -> bool:
        return self.kernel.known_stationary

    @property
    def is_structured(self) -> bool:
        """Whether its kernel is a sum, apart from any trend and background."""
        return False

    def terms(self, values: Mapping[str, Tensor]) -> list[Term]:
        """Of the function with these values, in one draw or in several."""
        (m, d), label = values[CENTERS.name].shape[-2:], kind_of(self.kernel)
        return [
            Term(
                label, slice(0, m), [Part(label, "", list(range(d)), self)], {label: torch.arange(m, device="cpu")}
            )
        ]

    def sizes(self, values: Mapping[str, Tensor]) -> int | dict[str, int]:
        """The ``n_basis`` that gives a function of the size of these values."""
        return values[CENTERS.name].shape[-2]

    def layers(self, draws: Values) -> list[tuple[slice, Layer]] | None:
        """For export: each factor over all the inputs, with the functions that it is in. None if impossible."""
        precision = self.feature_map(draws).basis._gaussian_precision()
        if precision is None or not self.is_stationary:
            return None
        return [(slice(None), Layer("gaussian", draws[CENTERS.name], precision, 0 * draws[CENTERS.name][..., 0]))]

    def typical(self, parameter: Parameter, scales: Scales) -> Tensor:
        """A start for a further parameter: the median of a few draws. ``scales.given`` holds the centers."""
        sizes = dict(zip(CENTERS.axes, scales.given.shape, strict=True))
        zeros = scales.given.new_zeros(parameter.shape(sizes))
        with seeded(0):
            prior = adopt(parameter.name, parameter.default_prior(replace(scales, given=zeros)), zeros)
            return median(prior.sample(torch.Size([15])))

    def with_kernel(self, values: Mapping[str, Tensor]) -> "Family":
        return Family(self.kernel_at(values), self.rule)

    def kernel_at(self, values: Mapping[str, Tensor]) -> Kernel:
        return self.kernel.with_values(
            **{p.name: values[p.name] for p in self.kernel_parameters if p.name in values}
        )

    def feature_map(self, values: Mapping[str, Tensor]) -> FeatureMap:
        """From values that hold the widths in full, or as ``log_width``."""
        kernel, rule = self.kernel_at(values), self.rule
        key = rule.widths_parameter.name
        widths = values[key] if key in values else rule.widths(kernel, values[LOG_WIDTH.name])
        further = {p.name: values[p.name] for p in self.further_parameters}
        return FeatureMap(kernel, rule.basis(kernel, values[CENTERS.name], widths, **further))

    def feature_maps(self, draws: Mapping[str, Tensor]) -> Iterator[tuple[FeatureMap, Values]]:
        """The draws in groups that are small enough to handle at once, each with its batch of feature maps."""
        count, m = len(draws[WEIGHTS.name]), max(1, draws[WEIGHTS.name].shape[-1])
        d = max(draws[name].shape[-1] for name in self.parameters if name.endswith(CENTERS.name))
        size = max(1, min(128, 2**12 // m, 2**22 // self.rule.gram_terms(m, d)))
        for first in range(0, count, size):
            part = {name: value[first : first + size] for name, value in draws.items()}
            yield self.feature_map(part), part

    def report(self, values: Mapping[str, Tensor]) -> Values:
        """What describes the widths to the user, from the values that ``feature_map`` takes."""
        kernel, key = self.kernel_at(values), self.rule.widths_parameter.name
        return self.rule.report(
            kernel, values[key] if key in values else self.rule.widths(kernel, values[LOG_WIDTH.name])
        )

    def basis_in(self, values: Mapping[str, Tensor]) -> Values:
        """The basis in one draw, perhaps of another family, with the widths as this one has them."""
        full = values.get(COVARIANCE.name, values[SIGMA.name])
        kept = {p.name: values[p.name] for p in (CENTERS, *self.further_parameters) if p.name in values}
        return kept | {self.rule.widths_parameter.name: self.rule.from_sigma(full)}

    def as_latent(self, basis: Values, kernel: Kernel) -> Values:
        """The values of the latent sites that give ``basis`` under ``kernel``."""
        key = self.rule.widths_parameter.name
        rest = {name: value for name, value in basis.items() if name != key}
        return rest | {LOG_WIDTH.name: self.rule.log_width(kernel, basis[key])}

    def select(self, values: Values, index: list[int], dim: int = 0) -> Values:
        """For those basis functions alone, in that order. They lie along ``dim``: 0 in one draw, 1 in several."""
        places = {
            name: (slice(None),) * dim + (index,) if p.axes[0] == "basis" else (..., index)
            for name, p in self.parameters.items()
            if "basis" in p.axes
        }
        return values | {name: value[places[name]] for name, value in values.items() if name in places}

    def joined(self, first: Values, second: Values) -> Values:
        """The basis functions of one draw, followed by those of another."""
        along = [name for name in first if self.parameters[name].axes[:1] == ("basis",)]
        return second | first | {name: torch.cat([first[name], second[name]]) for name in along}

    def without_background(self) -> "Family":
        return self

    def describe(self) -> dict[str, object]:
        """As JSON data."""
        settings = {
            key: value for key, value in self.kernel._settings().items() if isinstance(value, int | float | str)
        }
        kinds = {"kernel": type(self.kernel).__name__, "basis": self.rule.basis_type.__name__}
        return {**kinds, "parameters": self.kernel._further, "settings": settings}

    @classmethod
    def described(cls, description: Mapping[str, Any]) -> "Family":
        if not description:
            raise ValueError(
                "ArviZ data cannot rebuild a sum of kernels. Pass the estimator or the result itself."
            )
        kernel: Kernel = object.__new__(registered_type(description["kernel"]))
        Kernel.__init__(kernel, 1.0, **dict.fromkeys(description["parameters"], 1.0))
        vars(kernel).update(description["settings"])
        return cls(kernel, find_rule(type(kernel), registered_type(description["basis"])))
