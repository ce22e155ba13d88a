"""The shapes of peaks. Each has a height of 1, and a full width at half maximum of 1."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_POLES = (
    (0.3723407830, 1.5818807860, -2.3532143827, 0.9382587821),
    (1.1426331647, 1.5610306258, 0.3566578552, -0.7086367305),
    (2.0192780778, 1.5128313083, 0.0055263659, 0.0524725824),
)
"""(x, y, a, b), with which exp(−z²) is Σ (au + by)/(u² + y²) over u = ±z − x, to within 10⁻⁵. They are a
least-squares fit. Convolving such a term with a Lorentzian only adds to its y."""
_GAUSSIAN_RATE = 2 * math.sqrt(math.log(2))


class Shape(NamedTuple):
    """Its functions also take the Lorentzian's share of the width, which only a mixed shape reads."""

    profile: Callable[[Tensor, Tensor], Tensor]
    area: Callable[[Tensor], Tensor | float]
    reach: float = math.inf
    """Beyond this distance it is negligible."""
    is_mixed: bool = False


def _gaussian(z: Tensor, share: Tensor) -> Tensor:
    return torch.exp(z * z * -(_GAUSSIAN_RATE**2))


def _lorentzian(z: Tensor, share: Tensor) -> Tensor:
    return 0.25 / (0.25 + z * z)


def _voigt(z: Tensor, share: Tensor) -> Tensor:
    rate, damping = _parts(share)
    return _convolved(rate * z, damping) / _convolved(0 * damping, damping)


def _voigt_area(share: Tensor) -> Tensor:
    rate, damping = _parts(share)
    return math.sqrt(math.pi) / (rate * _convolved(0 * damping, damping))


def _parts(share: Tensor) -> tuple[Tensor, Tensor]:
    """The r of the Gaussian exp(−(rz)²), and the Lorentzian's half width times r.

    The two widths give a whole one of 1 by the formula of Olivero and Longbothum (1977), which holds to 0.02%.
    """
    rate = _GAUSSIAN_RATE * ((1 - 0.5346 * share).square() - (0.4654 * share).square() + 1e-6).rsqrt()
    return rate, 0.5 * share * rate


def _convolved(z: Tensor, damping: Tensor) -> Tensor:
    terms = [(side - x, y + damping, a, b) for x, y, a, b in _POLES for side in (z, -z)]
    first, *others = ((a * u + b * y) / (u * u + y * y) for u, y, a, b in terms)
    return sum(others, first)


SHAPES = {
    "gaussian": Shape(_gaussian, lambda share: math.sqrt(math.pi) / _GAUSSIAN_RATE, reach=2.8),
    "lorentzian": Shape(_lorentzian, lambda share: math.pi / 2),
    "voigt": Shape(_voigt, _voigt_area, is_mixed=True),
}
