"""What every kernel provides, and how kernels combine."""

import copy
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyro.distributions as dist
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Distribution

from .._core.cells import some_rows
from .._core.inputs import as_float
from .._core.parameter import (
    Parameter,
    Parameterized,
    PartParameter,
    Values,
    one_by_one,
    with_prefix,
    without_prefix,
)
from .._runtime.checks import Names, find_column

LENGTHSCALE = Parameter(
    "lengthscale",
    ("feature",),
    lambda scales: dist.LogNormal(scales.given.abs().log(), 1.5, validate_args=False),
    x_power=1,
    positive=True,
)
VARIANCE = Parameter(
    "variance", (), lambda scales: dist.LogNormal(scales.given.log(), 2.0), y_power=2, positive=True
)


_PROBES, _DIAGONAL_ROWS = 64, 128


class Kernel(Parameterized):
    """A covariance function. To add one, subclass it, write ``correlation``, and call ``register_pair``.

    With ``basis="kernel"``, or as a background, it needs no registering.

    Kernels combine: ``k1 + k2``, ``k1 * k2``, ``2.0 * k`` and ``k.on(columns)``; see docs/sums.md.

    Values are not checked on construction, which happens at every step of a sampler, but where they are used.

    Args:
        lengthscale: (..., d), in the units of x. A single number is shared by all dimensions.
        variance: (...), in the squared units of the function.
        parameters: The values of any further ones. Each becomes an attribute, and in a model a site. One that
            the class does not declare is a positive number without units, log-normal around the value given.
            A vector must be declared, with an axis.

    Attributes:
        parameters: On the class: its ``Parameter``s. Extend it as ``(*Kernel.parameters, Parameter(...))``.
        priors: On the class: default priors by name, for parameters that need no more declaring than that.

    Example:
        >>> class Exponential(Kernel):
        ...     def correlation(self, x, other):
        ...         return torch.exp(-(torch.cdist(x, other) ** self.power))
        >>> Exponential(2.0, power=1.5).set_params(variance=3.0)
        Exponential(lengthscale=[2.0], variance=3.0, power=1.5)
    """

    parameters: ClassVar[tuple[Parameter, ...]] = (LENGTHSCALE, VARIANCE)
    priors: Mapping[str, Distribution] = {}
    _decays = True
    """Whether the kernel is enough like a Gaussian one to take its starting values from that."""
    _is_series = False
    """Whether, as a part of a sum, its basis is a fixed series with no centers."""
    series_harmonics = 0
    """How many that series has, if it is periodic."""
    sine_orders: np.ndarray | None = None
    """(j, d), if it is a series of sines on a box."""
    left_to_the_data: Sequence[str] = ()
    """The parameters of that series which the user has left out."""
    _refusal: str | None = None
    """Why the bases that it has no rule with are impossible, and not merely missing."""
    known_stationary = False
    """Whether it is known to depend only on the difference between two rows. A model tests a user's for that."""

    def __init_subclass__(cls) -> None:
        # What a parent knows of its own formula does not hold for another.
        if "correlation" in vars(cls) and not cls.__module__.startswith("pyro_msgp."):
            cls.known_stationary = False
            for name in {"_correlations", "_covariance", "variance_at"} - vars(cls).keys():
                setattr(cls, name, getattr(Kernel, name))

    def __init__(self, lengthscale: ArrayLike, variance: ArrayLike = 1.0, **parameters: ArrayLike) -> None:
        self._further = tuple(parameters)
        self._assign({"lengthscale": lengthscale, "variance": variance, **parameters})

    def __call__(self, x: ArrayLike, other: ArrayLike | None = None) -> Tensor:
        """The covariances (..., n, n′) between the rows of ``x`` (..., n, d) and of ``other`` (or ``x``)."""
        x = as_float(x, "x")
        other = x if other is None else as_float(other, "other").to(x)
        if x.ndim < 2 or other.ndim < 2 or x.shape[-1] != other.shape[-1]:
            raise ValueError(f"Inputs must be (..., rows, d); got {tuple(x.shape)} and {tuple(other.shape)}.")
        self.check_features(x.shape[-1])
        return self._covariance(x, other)

    def __repr__(self) -> str:
        values = {name: value.tolist() for name, value in self.get_params().items()} | self._settings()
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in values.items())})"

    def __add__(self, other: "Kernel") -> "Kernel":
        return (
            SumKernel([*self.as_products(), *other.as_products()]) if isinstance(other, Kernel) else NotImplemented
        )

    def __mul__(self, other: "Kernel | float") -> "Kernel":
        if isinstance(other, Real):
            return self._scaled(float(other))
        if not isinstance(other, Kernel):
            return NotImplemented
        return SumKernel([mine + theirs for mine in self.as_products() for theirs in other.as_products()])

    __rmul__ = __mul__

    def on(self, columns: Sequence[int | str] | int | str) -> "Kernel":
        """The same kernel, as one that reads only these ``columns`` of X, given by number or by name."""
        chosen = tuple(np.atleast_1d(np.array(columns, object)).tolist())
        valid = all(isinstance(each, str | Integral) and not isinstance(each, bool) for each in chosen)
        if not (valid and 0 < len(chosen) == len(set(chosen))):
            raise ValueError(f"on takes the numbers or names of one or more different columns; got {columns!r}.")
        if any(factor.columns for term in self.as_products() for factor in term):
            raise ValueError("This kernel already has its columns. Call on once for each part.")
        return SumKernel([[factor._replace(columns=chosen) for factor in term] for term in self.as_products()])

    def correlation(self, x: Tensor, other: Tensor) -> Tensor:
        """The kernel over its ``variance``, (n, n′), between ``x`` (n, d) and ``other`` (n′, d).

        Those are your rows divided by the lengthscale. They are shifted too, but only if that makes no difference.
        """
        raise NotImplementedError(f"{type(self).__name__} must define correlation(x, other).")

    # What the package's other folders use, besides ``Parameterized``'s methods. A user's kernel inherits it all.

    def as_products(self) -> "list[list[Factor]]":
        """As a sum of products."""
        return [[Factor(self)]]

    def map_factors(self, change: "Callable[[Factor], Factor]") -> "Kernel":
        """The same sum of products, with each factor changed."""
        return change(Factor(self)).kernel

    def with_numbered_columns(self, names: Names, n_features: int) -> Self:
        """With any columns that it is ``on`` as numbers from 0."""
        return self

    def without_series(self) -> Self:
        """Of a background: the kernel that its sines stand for."""
        return self.with_values(_is_series=False, sine_orders=None)

    def declared_parameters(self) -> tuple[Parameter, ...]:
        if not (self._further or self.priors):
            return type(self).parameters
        known = {parameter.name: parameter for parameter in type(self).parameters}
        declared = (
            known.get(name) or Parameter(name, positive=True)
            for name in ("lengthscale", "variance", *self._further)
        )
        return tuple(
            replace(p, prior=self.priors[p.name], positive=False) if p.name in self.priors else p for p in declared
        )

    def variance_at(self, x: Tensor) -> Tensor:
        """k(x, x) for each row, broadcastable to (..., n)."""
        if self.known_stationary:
            return self.variance[..., None]
        parts = x.split(_DIAGONAL_ROWS, -2)
        return torch.cat([self._covariance(part, part).diagonal(dim1=-2, dim2=-1) for part in parts], -1)

    def embed_rows(self, x: Tensor) -> Tensor:
        """What ``between_embedded`` needs of each row, so that work on rows is done once and not for each pair."""
        return x

    def between_embedded(self, one: Tensor, other: Tensor) -> Tensor:
        return self._covariance(one, other)

    def neighbor_coordinates(self, embedded: Tensor) -> Tensor:
        """In which the nearest rows are the most correlated."""
        return embedded / getattr(self, "lengthscale", 1.0)

    def tested_on(self, X: Tensor) -> Self:
        """A copy that knows whether it is stationary around the rows ``X``."""
        if type(self).known_stationary or type(self)._covariance is not Kernel._covariance:
            return self
        plain = self.with_values(
            known_stationary=False, **{k: v.detach().to(X) for k, v in self.get_params().items()}
        )
        # It may be stationary only where a parameter starts, such as a slope of 0.
        moved = plain.with_values(
            **{p.name: 0.9 * getattr(plain, p.name) + 0.05 for p in self.declared_parameters()[2:]}
        )
        rows = X[some_rows(X, _PROBES)]
        has_unit_diagonal = torch.allclose(plain.variance_at(rows - rows.mean(0)), plain.variance, rtol=1e-6)
        is_stationary = has_unit_diagonal and all(_ignores_shifts(each, rows) for each in (plain, moved))
        return self.with_values(known_stationary=is_stationary)

    def check_features(self, n_features: int) -> None:
        if self.lengthscale.shape[-1] != n_features and not self._shares_lengthscale:
            raise ValueError(
                f"The kernel is for {self.lengthscale.shape[-1]} input dimension(s), not {n_features}."
            )

    def check_values(self) -> None:
        for parameter in self.declared_parameters():
            value = getattr(self, parameter.name)
            if parameter.positive and not ((value > 0) & value.isfinite()).all():
                raise ValueError(
                    f"The kernel's {parameter.name} must be positive and finite; got {value.tolist()}."
                )

    def _scaled(self, factor: float) -> "Kernel":
        return self.with_values(variance=factor * self.variance)

    def _assign(self, values: Mapping[str, ArrayLike]) -> None:
        self._require_declared(values)
        self.lengthscale = torch.atleast_1d(as_float(values["lengthscale"], "lengthscale"))
        self.variance = as_float(values["variance"], "variance").to(self.lengthscale)
        self._shares_lengthscale = self.lengthscale.shape[-1] == 1
        for parameter in self.declared_parameters()[2:]:
            value = as_float(values[parameter.name], parameter.name).to(self.lengthscale)
            missing = max(0, len(parameter.axes) - value.ndim)
            setattr(self, parameter.name, value.reshape(value.shape + (1,) * missing) if missing else value)

    def _covariance(self, x: Tensor, other: Tensor) -> Tensor:
        if self.known_stationary:
            # A large offset, as time stamps have, would cost digits.
            origin = x.detach().mean(-2, keepdim=True)
            x, other = x - origin, other - origin
        unit = self.lengthscale.to(x)[..., None, :]
        return self.variance.to(x)[..., None, None] * self._correlations(x / unit, other / unit)

    def _correlations(self, x: Tensor, other: Tensor) -> Tensor:
        """``correlation`` with batch dimensions."""
        return one_by_one(type(self).correlation, self, x, other)

    def _settings(self) -> dict[str, Any]:
        """The attributes that are not fitted, such as a Matérn kernel's ν."""
        others = {*dir(Kernel), *self.get_params()}
        return {name: value for name, value in vars(self).items() if name[0] != "_" and name not in others}


def _ignores_shifts(kernel: Kernel, rows: Tensor) -> bool:
    """Whether moving all rows alike changes it by no more than its own rounding does, for near and far pairs."""
    middle, unit = rows.mean(0), kernel.lengthscale
    extent = (rows.amax(0) - rows.amin(0)).maximum(unit)
    for pattern in (rows - middle, (rows - middle) * unit / extent):
        expected = kernel._covariance(pattern, pattern)
        for shift in (middle, middle + 0.37 * extent, 0.61 * extent, -2.3 * extent):
            there, nearby = (kernel._covariance(*[pattern + each] * 2) for each in (shift, shift + 1e-4 * unit))
            rounding = 10 * (there - nearby).abs().max() + 1e-9 * kernel.variance
            if not (there - expected).abs().max() <= rounding:
                return False
    return True


class Factor(NamedTuple):
    kernel: Kernel
    columns: tuple[Any, ...] | None = None
    label: str | None = None
    """By default its kind, with a number if there are several."""


class SumKernel(Kernel):
    """A sum of products of kernels, each on its own columns. Parameters are named "<label>.<name>"."""

    def __init__(self, terms: Sequence[Sequence[Factor]]) -> None:
        factors = [factor for term in terms for factor in term]
        kinds = [factor.label or kind_of(factor.kernel) for factor in factors]
        labels = [kind + str(kinds[: k + 1].count(kind)) * (kinds.count(kind) > 1) for k, kind in enumerate(kinds)]
        self._further, places = (), iter(labels)
        self.factors = {label: copy.copy(factor.kernel) for label, factor in zip(labels, factors, strict=True)}
        self.columns = {label: factor.columns for label, factor in zip(labels, factors, strict=True)}
        self.products = [[next(places) for _ in term] for term in terms]
        # One kernel keeps its plain names, also beside a trend.
        plain = [label for label, factor in zip(labels, factors, strict=True) if not factor.label]
        self.prefixes = {label: "" if [label] == plain else f"{label}." for label in labels}

    def __repr__(self) -> str:
        shown = {
            label: repr(kernel) + (f".on({list(columns)})" if (columns := self.columns[label]) else "")
            for label, kernel in self.factors.items()
        }
        return " + ".join(" * ".join(shown[label] for label in product) for product in self.products)

    @property
    def variance(self) -> Tensor:  # type: ignore[override]
        return self._combined(lambda label, kernel: kernel.variance)

    def get_params(self, deep: bool = True) -> Values:
        parts = (with_prefix(kernel.get_params(), self.prefixes[label]) for label, kernel in self.factors.items())
        return reduce(operator.or_, parts)

    def as_products(self) -> list[list[Factor]]:
        return [
            [Factor(self.factors[label], self.columns[label]) for label in product] for product in self.products
        ]

    def _scaled(self, factor: float) -> Kernel:
        return SumKernel(
            [[first._replace(kernel=first.kernel._scaled(factor)), *rest] for first, *rest in self.as_products()]
        )

    def _assign(self, values: Mapping[str, ArrayLike]) -> None:
        self.factors = {
            label: copy.copy(kernel).set_params(**without_prefix(values, self.prefixes[label]))
            for label, kernel in self.factors.items()
        }

    def with_values(self, **values: object) -> Self:
        by_label = {label: without_prefix(values, prefix) for label, prefix in self.prefixes.items()}
        return self.with_factors(
            {label: each.with_values(**by_label[label]) for label, each in self.factors.items()}
        )

    def declared_parameters(self) -> tuple[Parameter, ...]:
        return tuple(
            self.parameter_of(label, p)
            for label, kernel in self.factors.items()
            for p in kernel.declared_parameters()
        )

    def parameter_of(self, label: str, parameter: Parameter, **changes: object) -> Parameter:
        return PartParameter.of(parameter, self.prefixes[label], columns=self.columns[label], **changes)

    def values_batch_shape(self) -> torch.Size:
        return torch.broadcast_shapes(*(kernel.values_batch_shape() for kernel in self.factors.values()))

    def read(self, label: str, x: Tensor) -> Tensor:
        """The columns that one factor reads."""
        columns = self.columns[label]
        return x if columns is None else torch.stack([x[..., j] for j in columns], -1)

    def _combined(self, function: Callable[[str, Kernel], Tensor]) -> Tensor:
        products = ([function(label, self.factors[label]) for label in product] for product in self.products)
        return reduce(operator.add, (reduce(operator.mul, product) for product in products))

    def _covariance(self, x: Tensor, other: Tensor) -> Tensor:
        return self._combined(
            lambda label, kernel: kernel._covariance(self.read(label, x), self.read(label, other))
        )

    def variance_at(self, x: Tensor) -> Tensor:
        return self._combined(lambda label, kernel: kernel.variance_at(self.read(label, x)))

    @property
    def known_stationary(self) -> bool:  # type: ignore[override]
        return all(kernel.known_stationary for kernel in self.factors.values())

    def map_factors(self, change: Callable[[Factor], Factor]) -> Self:
        factors = {
            label: change(Factor(kernel, self.columns[label], label)) for label, kernel in self.factors.items()
        }
        changed = self.with_factors({label: factor.kernel for label, factor in factors.items()})
        changed.columns = {label: factor.columns for label, factor in factors.items()}
        return changed

    def with_factors(self, factors: dict[str, Kernel]) -> Self:
        changed = copy.copy(self)
        changed.factors = factors
        return changed

    def tested_on(self, X: Tensor) -> Self:
        return self.with_factors(
            {label: each.tested_on(self.read(label, X)) for label, each in self.factors.items()}
        )

    def with_numbered_columns(self, names: Names, n_features: int) -> Self:
        def numbered(factor: Factor) -> Factor:
            columns = factor.columns and tuple(find_column(each, names, n_features) for each in factor.columns)
            return factor._replace(columns=columns)

        return self.map_factors(numbered)

    def check_features(self, n_features: int) -> None:
        for label, columns in self.with_numbered_columns(None, n_features).columns.items():
            self.factors[label].check_features(len(columns) if columns else n_features)

    def check_values(self) -> None:
        for kernel in self.factors.values():
            kernel.check_values()


def kind_of(kernel: Kernel) -> str:
    """ "rational_quadratic" for a ``RationalQuadraticKernel``."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(kernel).__name__.removesuffix("Kernel") or "kernel").lower()


KernelLike = Kernel | Callable[[Tensor, Tensor], Tensor]
"""One of ours, a ``pyro.contrib.gp`` kernel, or a covariance function."""
