"""What a MAP fit does not know of its own basis: Laplace's approximation over the centers and the widths.

The function is taken as linear in them, with slopes J(x). The weights make up for part of any change, K·[u(x), 1].
With the parameters' precision SSᵀ, what is left adds the covariance EᵀE, where E(x) = S⁻¹(J(x) − K·[u(x), 1]).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._core.parameter import Values
from .._core.units import Units
from .._objectives.linearized import NUDGE, Slopes
from .._rkhs.basis import CENTERS, SIGMA
from .._rkhs.family import Family

_VALUES = 2**21
"""Of E, at a time."""


@dataclass(frozen=True)
class BasisLaplace:
    """It keeps the basis and the weights of the fit, in the units of the fit, whatever becomes of them later."""

    family: Family
    nudged: Values
    """The values behind ``Slopes.nudged``."""
    n_own: int
    weights: Tensor
    coupling: Tensor
    """K"""
    tril: Tensor
    """S"""
    origin: Tensor | float = 0.0
    """This and the rest lead to the user's units."""
    unit: Tensor | float = 1.0
    y_unit: Tensor | float = 1.0

    @property
    def slopes(self) -> Slopes:
        return Slopes(self.family.feature_map(self.nudged), self.n_own)

    @property
    def size(self) -> int:
        return len(self.tril)

    def in_users_units(self, units: Units) -> "BasisLaplace":
        return replace(self, origin=units.x.origin, unit=units.x.unit, y_unit=units.y.unit)

    def white(self, X: Tensor) -> Iterator[Tensor]:
        """E, of shape (p, n), for a few rows at a time."""
        slopes = self.slopes
        for rows in X.split(max(1, _VALUES // len(self.tril))):
            values, changes = slopes.at((rows - self.origin) / self.unit, X.dtype)
            yield self.whiten(
                slopes.jacobian(changes * self.weights[:, None, None]),
                torch.cat([values, torch.ones_like(values[:1])]),
            )

    def whiten(self, jacobian: Tensor, design: Tensor) -> Tensor:
        return self.y_unit * torch.linalg.solve_triangular(
            self.tril, jacobian - self.coupling @ design, upper=False
        )

    def deviations(self) -> Values:
        """Of the centers and of σᵢ, each (m, d), in the user's units."""
        reported, m = self.nudged | self.family.report(self.nudged), len(self.weights)
        root = torch.linalg.solve_triangular(self.tril, torch.diag(torch.ones_like(self.tril[0])), upper=False)
        of_each, shared = root[:, : m * self.n_own].unflatten(1, (m, self.n_own)), root[:, m * self.n_own :]
        deviations = {}
        for parameter in (CENTERS, SIGMA):
            values = reported[parameter.name].expand_as(reported[CENTERS.name])
            changes = (values[1:] - values[0]) / NUDGE
            white = torch.einsum("pmq,qmd->pmd", of_each, changes[: self.n_own]) + torch.einsum(
                "ps,smd->pmd", shared, changes[self.n_own :]
            )
            deviations[parameter.name] = white.norm(dim=0) * self.unit**parameter.x_power
        return deviations
