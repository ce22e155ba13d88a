"""The one standardizer: between the user's units and those in which an estimator works.

L-BFGS and NUTS amplify a change in the last digit into another path. So the data are standardized and rounded,
after which any units and any offset give the very same numbers, and so the same fit.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .cells import median
from .dataset import Dataset
from .inputs import read_inputs
from .parameter import Parameter, Values

_BITS = 26
"""Kept of each value's distance from the median: eight digits, far more than the noise floor lets a fit use."""
_FAR = 1e5
"""In standard deviations: an offset at which the centers run short of digits."""


IGNORED = 1e6
"""The unit of an input that was constant, in its own size. The data say nothing of its effect."""


def is_constant(values: Tensor) -> Tensor:
    """For each column, up to rounding."""
    size = values.amax(0).maximum(-values.amin(0))
    return values.std(0, correction=0) <= 8 * torch.finfo(values.dtype).eps * size


def idle_columns(X: Tensor) -> Tensor:
    """(d,): the constant ones, where others vary."""
    return is_constant(X) & ~is_constant(X).all()


def extent_of(X: Tensor) -> tuple[float, float] | None:
    """The least and the greatest value of a single input."""
    return (float(X.min()), float(X.max())) if X.shape[1] == 1 else None


def spread(values: Tensor) -> Tensor:
    """The standard deviation of each column. One that is constant up to rounding gets its size, or 1."""
    size = values.amax(0).maximum(-values.amin(0))
    deviations = torch.where(is_constant(values), torch.where(size > 0, size, 1.0), values.std(0, correction=0))
    if ((deviations < 1e-100) | (deviations > 1e100)).any():
        raise ValueError("The spread of each column must lie between 1e-100 and 1e100. Use other units.")
    return deviations


@dataclass(frozen=True)
class Scale:
    """user's value = origin + unit · standard value"""

    origin: Tensor | float = 0.0
    unit: Tensor | float = 1.0
    rounds: bool = False

    @classmethod
    def of(cls, values: Tensor, unit: Tensor | None = None) -> "Scale":
        # The median is one of the values, so subtracting it is exact, and an outlier does not move it.
        origin = median(values)
        if unit is None:
            # The second has every digit, but only the first can tell a column that is constant up to rounding.
            rough, exact = spread(values), spread(values - origin)
            unit = torch.where(torch.isclose(rough, exact, rtol=0.5, atol=0), exact, rough)
            if values.ndim == 2:
                unit = torch.where(idle_columns(values), IGNORED * unit, unit)
        return cls(origin, unit, rounds=True)

    @classmethod
    def shifting(cls, X: Tensor) -> "Scale":
        """Only takes away an offset, and only a large one, as time stamps have."""
        origin = median(X)
        return cls(torch.where(origin.abs() > _FAR * spread(X), origin, 0))

    def of_columns(self, columns: Sequence[int] | None) -> "Scale":
        origin, unit = (
            each[list(columns)] if columns and isinstance(each, Tensor) else each
            for each in (self.origin, self.unit)
        )
        return Scale(origin, unit, self.rounds)

    def standard(self, values: Tensor) -> Tensor:
        values = (values - self.origin) / self.unit
        if not self.rounds:
            return values
        step = (torch.frexp(values).exponent.to(values) - _BITS).clamp(min=-45).exp2()
        return (values / step).round() * step

    def users(self, values: Tensor) -> Tensor:
        return self.origin + self.unit * values


@dataclass(frozen=True)
class Units:
    """The scales of the inputs and of the targets; by default the user's own."""

    x: Scale = Scale()
    y: Scale = Scale()

    def standard_data(self, data: Dataset) -> Dataset:
        if self.x is Units.x and self.y is Units.y:
            return data
        known = None if data.known_std is None else replace(self.y, origin=0.0).standard(data.known_std)
        return replace(data, X=self.x.standard(data.X), y=self.y.standard(data.y), known_std=known)

    def standard_points(
        self, points: ArrayLike, like: Dataset, what: str, columns: Sequence[int] | None = None
    ) -> Tensor:
        """Points that the user gave among the inputs of ``like``, or some of its ``columns``, such as centers."""
        count, names = (len(columns), None) if columns else (like.X.shape[1], like.names)
        return self.x.of_columns(columns).standard(read_inputs(points, count, names, what).detach().to(like.X))

    def standard(self, values: Values, declared: Mapping[str, Parameter]) -> Values:
        """Values, or draws of them, in standard units. Those that are not ``declared`` have no units."""
        return values | {
            name: self._scale(declared[name]).standard(values[name]) for name in values.keys() & declared
        }

    def users(self, values: Values, declared: Mapping[str, Parameter]) -> Values:
        """The inverse of ``standard``."""
        return values | {
            name: self._scale(declared[name]).users(values[name]) for name in values.keys() & declared
        }

    def rounded_positions(self, values: Values, declared: Mapping[str, Parameter]) -> Values:
        """Standard ones, as they will be once a large offset has been added and has cost them digits."""
        scales = {
            name: self._scale(p) for name, p in declared.items() if p.location and p.x_power and name in values
        }
        return {name: (each.users(values[name]) - each.origin) / each.unit for name, each in scales.items()}

    @property
    def log_jacobian(self) -> float:
        """What the log density of one standard target gains in the user's units."""
        return -math.log(self.y.unit)

    def _scale(self, parameter: Parameter) -> Scale:
        scale, power = self.x.of_columns(getattr(parameter, "columns", None)), parameter.x_power
        x = scale.unit
        unit = x**power if power else 1.0
        if "other_feature" in parameter.axes and isinstance(x, Tensor):
            unit = torch.outer(x ** (power / 2), x ** (power / 2))
        origin = (scale if power else self.y).origin if parameter.location else 0.0
        return Scale(origin, unit * self.y.unit**parameter.y_power)
