"""What a MAP fit of a sum does not know of its kernel. A forecast can turn on that."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._core.parameter import Values
from .._core.units import Units
from .._rkhs.family import Family
from .._rkhs.features import INTERCEPT, WEIGHTS


@dataclass(frozen=True)
class KernelLaplace:
    """It is used as a ``BasisLaplace`` is."""

    family: Family
    draws: Values
    """The fit, and then fits under kernels that stand for Laplace's approximation of their posterior."""

    @property
    def size(self) -> int:
        return len(self.draws[WEIGHTS.name]) - 1

    def in_users_units(self, units: Units) -> "KernelLaplace":
        return replace(self, draws=units.users(self.draws, self.family.parameters))

    def white(self, X: Tensor) -> Iterator[Tensor]:
        """E, of shape (size, n). The covariance that it adds is EᵀE."""
        groups = self.family.feature_maps(self.draws)
        means = torch.cat(
            [each.evaluate(part[WEIGHTS.name], X) + part[INTERCEPT.name][:, None] for each, part in groups]
        )
        yield (means[1:] - means[0]) / self.size**0.5

    def deviations(self) -> Values:
        return {}
