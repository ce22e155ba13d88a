"""Cubic B-splines as basis functions."""

import math

from torch import Tensor

from .basis import Basis

KNOT_SPACING = math.sqrt(3)
"""In standard deviations."""


class SplineBasis(Basis):
    """Products of cubic B-splines with a peak of 1, for the Matérn kernels. Each is 0 beyond 2√3 √sigma.

    Args:
        centers: (..., m, d), in the units of x.
        sigma: (..., m, d), or broadcastable to it: the variances of the splines, taken as densities.
    """

    def profile(self, z: Tensor) -> Tensor:
        return spline(z / KNOT_SPACING, 0)


def spline(t: Tensor, order: int) -> Tensor:
    """A derivative of ¼(2 − |t|)₊³ − (1 − |t|)₊³, whose knots are −2, ..., 2."""
    outer, inner = ((edge - t.abs()).clamp(min=0) for edge in (2, 1))
    power = 3 - order
    values = 0.25 * outer**power - inner**power if power else 0.25 * outer.sign() - inner.sign()
    return math.perm(3, order) * (values * -t.sign() if order % 2 else values)
