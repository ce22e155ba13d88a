"""Declared parameters: all that the package knows about the numbers that it fits."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Self, TypeVar

import pyro.distributions as dist
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Distribution

Values = dict[str, Tensor]
"""Sites' values by name, or draws of them along a first dimension."""

Priors = Mapping[str, Distribution | ArrayLike | None]
"""By a parameter's name: its prior, or a value to hold fixed."""

T = TypeVar("T")

_AXES = ("output", "basis", "feature", "other_feature")


@dataclass(frozen=True)
class Scales:
    """The sizes from which a ``Parameter``'s default prior is made, in the units of the model's data.

    Attributes:
        spread: (d,). The standard deviation of each column of X.
        cell: (d,). The same within one of m equal cells of the inputs: the reach of a typical basis function.
        size: (). The typical size of the function.
        given: The parameter's value in the kernel or basis that the user passed. If only a class of basis
            was passed, zeros of its shape.
    """

    spread: Tensor
    cell: Tensor
    size: Tensor
    given: Tensor


@dataclass(frozen=True)
class Parameter:
    """One entry in the ``parameters`` of a kernel or a basis.

    Its site, starting value, standardizing, saving, ArviZ dimensions and ``get_params`` follow from this.

    Args:
        name: Of the attribute that holds its value, of its site, and of its entry in ``priors``.
        axes: Its dimensions, in order: "basis" for m, and "feature" for d. None of them makes one number. A
            kernel's may begin with axes of your own, such as "peak", which are as long as the value given.
        prior: The default prior: a function from ``Scales`` to a distribution; or a distribution, in the user's
            units; or None, for a log-normal around the value given. It broadcasts to the parameter's shape.
        x_power: The power of the units of X that it has: 1 for a length, −1 for a frequency.
        y_power: Likewise for the units of the function.
        location: Whether it also moves with the origin, as a center does.
        positive: Whether to refuse values and priors that are not positive.
        shown: Whether ArviZ data and the estimators' attributes have it.

    Example:
        >>> rate = Parameter("rate", ("basis", "feature"), lambda s: dist.Normal(0, 1 / s.cell), x_power=-1)
        >>> rate.shape({"basis": 5, "feature": 2})
        (5, 2)
    """

    name: str
    axes: tuple[str, ...] = ()
    prior: Callable[[Scales], Distribution] | Distribution | None = None
    _: KW_ONLY
    x_power: float = 0
    y_power: float = 0
    location: bool = False
    positive: bool = False
    shown: bool = True

    def __post_init__(self) -> None:
        if self.axes != self.own_axes + tuple(axis for axis in _AXES if axis in self.axes):
            raise ValueError(
                f"The axes of {self.name!r} must be a tuple of names: any of your own, then 'basis', then "
                f"'feature'; got {self.axes!r}."
            )
        if self.x_power and "feature" not in self.axes:
            raise ValueError(f"{self.name!r} has units of X, and so needs the axis 'feature': columns differ.")

    @property
    def own_axes(self) -> tuple[str, ...]:
        """Those whose sizes the model does not set."""
        return tuple(axis for axis in self.axes if axis not in _AXES)

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """Its shape, for the ``sizes`` of the axes by name. An axis that has no size is left out."""
        return tuple(sizes[axis] for axis in self.axes if axis in sizes)

    def default_prior(self, scales: Scales) -> Distribution:
        """Its ``prior`` as a distribution, for data of these ``scales``."""
        if self.prior is None:
            return dist.LogNormal(scales.given.abs().log(), 1.0, validate_args=False)
        return self.prior if isinstance(self.prior, Distribution) else self.prior(scales)


@dataclass(frozen=True)
class PartParameter(Parameter):
    """One of a part of a model, such as a summand, which may read only some ``columns`` of the inputs."""

    columns: tuple[int, ...] | None = None

    @classmethod
    def of(cls, parameter: Parameter, prefix: str, **changes: Any) -> Self:
        return replace(cls(**vars(parameter)), name=prefix + parameter.name, **changes)


def are_equal(values: Values, others: Values) -> bool:
    return values.keys() == others.keys() and all(value.equal(others[name]) for name, value in values.items())


def with_prefix(values: Mapping[str, T], prefix: str) -> dict[str, T]:
    return {prefix + name: value for name, value in values.items()}


def without_prefix(values: Mapping[str, T], prefix: str) -> dict[str, T]:
    """Those that belong to one part, under their own names."""
    stripped = {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}
    return {name: value for name, value in stripped.items() if "." not in name}


class Parameterized(ABC):
    """A kernel or a basis: something whose attributes hold the values of its declared ``parameters``."""

    parameters: ClassVar[tuple[Parameter, ...]] = ()

    def get_params(self, deep: bool = True) -> Values:
        """Its parameters' values by name. ``deep`` is for scikit-learn, and changes nothing."""
        return {parameter.name: getattr(self, parameter.name) for parameter in self.declared_parameters()}

    def set_params(self, **values: ArrayLike) -> Self:
        """Change some ``values`` in place, as an estimator's ``set_params(kernel__lengthscale=...)`` does."""
        present = self.get_params()
        if unknown := values.keys() - present.keys():
            raise ValueError(f"{type(self).__name__} has no parameter {min(unknown)!r}; it has {list(present)}.")
        self._assign({**present, **values})
        return self

    def __sklearn_clone__(self) -> Self:
        return copy.copy(self)

    @abstractmethod
    def _assign(self, values: Mapping[str, ArrayLike]) -> None:
        """Convert a value for every parameter, and keep it."""

    def declared_parameters(self) -> tuple[Parameter, ...]:
        return type(self).parameters

    def with_values(self, **values: object) -> Self:
        """A copy with other attributes, which are not checked."""
        changed = copy.copy(self)
        vars(changed).update(values)
        return changed

    def _require_declared(self, names: Collection[str]) -> None:
        if missing := [parameter.name for parameter in type(self).parameters if parameter.name not in names]:
            raise TypeError(f"{type(self).__name__} needs a value for {missing[0]!r}.")

    def values_batch_shape(self) -> torch.Size:
        values = [(getattr(self, parameter.name), len(parameter.axes)) for parameter in self.declared_parameters()]
        return torch.broadcast_shapes(*(value.shape[: value.ndim - rank] for value, rank in values))

    def _members(self, shape: torch.Size) -> list[Self]:
        """One for each place in a batch of this shape."""
        batched = self.get_params()
        values = {p.name: _flattened(batched[p.name], shape, len(p.axes)) for p in self.declared_parameters()}
        return [
            self.with_values(**{name: value[k] for name, value in values.items()}) for k in range(shape.numel())
        ]


def one_by_one(function: Callable[..., Tensor], *arguments: Parameterized | Tensor) -> Tensor:
    """``function`` of each member of a batch, so that users' code need not broadcast. Tensors are matrices."""
    shape = torch.broadcast_shapes(
        *(a.shape[:-2] if isinstance(a, Tensor) else a.values_batch_shape() for a in arguments)
    )
    if not shape:
        return function(*arguments)
    members = (_flattened(a, shape, 2) if isinstance(a, Tensor) else a._members(shape) for a in arguments)
    return torch.stack([function(*each) for each in zip(*members, strict=True)]).unflatten(0, shape)


def _flattened(value: Tensor, batch_shape: torch.Size, rank: int) -> Tensor:
    event = value.shape[value.ndim - rank :]
    return value.expand(batch_shape + event).reshape(-1, *event)
