"""The exponentially modified Gaussian: a peak with a tail, by its maximum and its width at half of that.

With x in the Gaussian's standard deviations, and a tail that falls by e every k of those, it is
exp(−x²/2) · erfcx((1/k − x)/√2), whose area is 2k.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor

SHORTEST, LONGEST = 0.01, 12.0
"""Of k. At the first it is a Gaussian to six digits."""

BEND = 0.8
"""A lean stretches x smoothly, by a hyperbola whose squared radius is this. Gamma, log-normal, skew-normal and
two-sided Gaussian peaks then leave a tenth to a twentieth of the squared error that a tail alone leaves."""
_ENTRIES = 2048


class Landmarks(NamedTuple):
    """In x."""

    mode: Tensor
    left: Tensor
    right: Tensor
    """From the mode to half the maximum."""
    top: Tensor
    """The maximum."""
    bent: Tensor
    """The mean slope of ``bend`` over its area, with x measured from the maximum."""


def modified_gaussian(x: Tensor, k: Tensor) -> Tensor:
    argument = (1 / k - x) * math.sqrt(0.5)
    core = (-0.5 * x * x).exp() * _erfcx(argument.abs())
    return torch.where(argument > 0, core, 2 * (0.5 / (k * k) - x / k).clamp(max=0).exp() - core)


def bend(x: Tensor) -> Tensor:
    return (x * x + BEND).sqrt() - math.sqrt(BEND)


def unbent(stretched: Tensor, lean: Tensor) -> Tensor:
    """The x at which x + lean · bend(x) has this value."""
    shifted, rest = stretched + lean * math.sqrt(BEND), 1 - lean * lean
    return (shifted - lean * (shifted * shifted + BEND * rest).sqrt()) / rest


def landmarks(k: Tensor) -> Landmarks:
    """Read from a table, in a straight line between its entries."""
    place = ((k / SHORTEST).log() * ((_ENTRIES - 1) / math.log(LONGEST / SHORTEST))).clamp(0, _ENTRIES - 1.000001)
    index, share = place.floor().long(), place - place.floor()
    *lengths, top, bent = (torch.lerp(row.take(index), row.take(index + 1), share) for row in _table().to(k))
    return Landmarks(*lengths, top * k, bent)  # type: ignore[call-arg]


@cache
def _table() -> Tensor:
    k = np.geomspace(SHORTEST, LONGEST, _ENTRIES)

    def log_height(x: np.ndarray) -> np.ndarray:
        return 0.5 / k**2 - x / k + special.log_ndtr(x - 1 / k) + math.log(2)

    def bisect(is_below: object, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        for _ in range(50):
            middle = (low + high) / 2
            below = is_below(middle)  # type: ignore[operator]
            low, high = np.where(below, middle, low), np.where(below, high, middle)
        return low

    # At the mode the curve crosses the Gaussian that it was made from.
    mode = bisect(
        lambda x: special.erfcx((1 / k - x) / math.sqrt(2)) < k * math.sqrt(2 / math.pi), 0 * k, 0 * k + 5
    )
    half = log_height(mode) - math.log(2)
    left = mode - bisect(lambda x: log_height(x) < half, mode - 5, mode)
    right = bisect(lambda x: log_height(x) > half, mode, mode + 20) - mode
    (normal, weights), (unit, shares) = np.polynomial.hermite_e.hermegauss(32), np.polynomial.legendre.leggauss(64)
    x = normal[:, None] - k[:, None, None] * np.log((1 + unit) / 2) - mode[:, None, None]
    bent = weights / weights.sum() @ (x / np.sqrt(x * x + BEND)) @ shares / 2
    return torch.from_numpy(np.stack([mode, left, right, 2 * np.exp(half) / k, bent]))


def _erfcx(z: Tensor) -> Tensor:
    """For z ≥ 0, to nine digits. A polynomial can be vectorized, where a call of SciPy's cannot."""
    t = 1 / (1 + 0.4 * z)
    total = 0 * t
    for coefficient in _coefficients():
        total = total * t + coefficient
    return total * t


@cache
def _coefficients() -> list[float]:
    fitted = np.polynomial.Chebyshev.interpolate(lambda t: special.erfcx((1 / t - 1) / 0.4) / t, 13, [0, 1])
    return fitted.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()
