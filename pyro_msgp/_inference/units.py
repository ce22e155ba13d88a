"""The units in which an estimator works.

L-BFGS and NUTS amplify a change in the last digit into another path. So the data are standardized and rounded,
after which any units and any offset give the very same numbers, and so the same fit.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._math.family import by_output
from .._math.rows import Rows
from .._math.tensors import spread
from .posterior import Posterior
from .progress import Callback
from .target import Values

_BITS = 26
"""Kept of each value's distance from the median: eight digits, far more than the noise floor lets a fit use."""

_FAR = 1e5
"""In standard deviations: an offset at which the centers run short of digits."""


@dataclass(frozen=True)
class Scale:
    """user's value = origin + unit · standard value"""

    origin: Tensor | float = 0.0
    unit: Tensor | float = 1.0
    rounds: bool = False

    @classmethod
    def of(cls, values: Tensor, unit: Tensor | None = None) -> "Scale":
        # The median is one of the values, so subtracting it is exact, and an outlier does not move it.
        origin = values.median(0).values
        if unit is None:
            # The second has every digit, but only the first can tell a column that is constant up to rounding.
            rough, exact = spread(values), spread(values - origin)
            unit = torch.where(torch.isclose(rough, exact, rtol=0.5, atol=0), exact, rough)
        return cls(origin, unit, rounds=True)

    @classmethod
    def shifting(cls, X: Tensor) -> "Scale":
        """Only takes away an offset, and only a large one, as time stamps have."""
        origin = X.median(0).values
        return cls(torch.where(origin.abs() > _FAR * spread(X), origin, 0))

    def standard(self, values: Tensor) -> Tensor:
        values = (values - self.origin) / self.unit
        if not self.rounds:
            return values
        step = (torch.frexp(values).exponent.to(values) - _BITS).clamp(min=-45).exp2()
        return (values / step).round() * step

    def users(self, values: Tensor) -> Tensor:
        return self.origin + self.unit * values

    @property
    def inverse(self) -> "Scale":
        return Scale(-self.origin / self.unit, 1 / self.unit)


@dataclass(frozen=True)
class Units:
    """By default the user's own."""

    x: Scale = Scale()
    y: Scale = Scale()

    def rows(self, rows: Rows) -> Rows:
        if self.x is Units.x and self.y is Units.y:
            return rows
        known = None if rows.known_std is None else replace(self.y, origin=0.0).standard(rows.known_std)
        return Rows(self.x.standard(rows.X), self.y.standard(rows.y), known, rows.team)

    def users(self, values: Mapping[str, Tensor]) -> Values:
        """Sites' values, or draws of them, in the user's units."""
        x, y = self.x.unit, self.y.unit
        factors = {"lengthscale": x, "sigma": x * x, "variance": y * y, "weights": y, "noise_std": y}
        factors["covariance"] = x[:, None] * x if isinstance(x, Tensor) else x * x
        scales = {name: Scale(0.0, factor) for name, factor in factors.items()}
        scales |= {"centers": self.x, "intercept": self.y}
        return {name: scales[name].users(value) if name in scales else value for name, value in values.items()}

    def standard(self, values: Mapping[str, Tensor]) -> Values:
        return Units(self.x.inverse, self.y.inverse).users(values)

    def posterior(self, posterior: Posterior) -> Posterior:
        """In the user's units."""
        posterior = _moved(posterior, self.x.users(posterior.draws["centers"]), self.x)
        tril, floor = posterior.precision_tril, posterior.remoteness
        if floor is not None:
            moved = self.users(
                {"centers": floor.anchors, "lengthscale": floor.lengthscale, "variance": floor.variance}
            )
            floor = replace(floor, anchors=moved.pop("centers"), **moved)
        tril = None if tril is None else tril / self.y.unit
        return replace(posterior, draws=self.users(posterior.draws), precision_tril=tril, remoteness=floor)

    def callback(self, callback: Callback | None) -> Callback | None:
        """The user's, shown values in the user's units."""
        if not callable(callback):
            return callback
        return lambda step: callback(replace(step, _values=lambda: self.users(step.values)))

    @property
    def log_jacobian(self) -> float:
        """What the log density of one standard target gains in the user's units."""
        return -math.log(self.y.unit)


def _moved(posterior: Posterior, users_centers: Tensor, scale: Scale) -> Posterior:
    """Onto centers that a large offset has rounded.

    Weights can be large and cancel, so keeping them would change the function. Keeping the whitened ones does not.
    """
    draws = posterior.draws | {"centers": (users_centers - scale.origin) / scale.unit}
    if ((draws["centers"] - posterior.draws["centers"]).abs() <= 1e-12 * draws["sigma"].sqrt()).all():
        return posterior
    moved, weights, tril = replace(posterior, draws=draws), [], posterior.precision_tril
    for (old, part), (new, _) in zip(posterior.groups, moved.groups, strict=True):
        weights.append(new.unwhiten(by_output(part["weights"]) @ old.precision_tril))
    if tril is not None:
        blocks = tril.unflatten(0, (weights[0].shape[1], -1)).clone()
        m = weights[0].shape[2]
        blocks[:, :m] = new.precision_tril @ old.whiten(blocks[:, :m])
        tril = blocks.flatten(0, 1)
    return replace(
        moved, draws=draws | {"weights": torch.cat(weights).view_as(draws["weights"])}, precision_tril=tril
    )
