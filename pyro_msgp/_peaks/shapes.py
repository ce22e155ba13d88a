"""The shapes of peaks. Each has a height of 1, and a full width at half maximum of 1, and its maximum at 0."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .tails import LONGEST, SHORTEST, bend, landmarks, modified_gaussian, unbent

_POLES = (
    (0.3723407830, 1.5818807860, -2.3532143827, 0.9382587821),
    (1.1426331647, 1.5610306258, 0.3566578552, -0.7086367305),
    (2.0192780778, 1.5128313083, 0.0055263659, 0.0524725824),
)
"""(x, y, a, b), with which exp(−z²) is Σ (au + by)/(u² + y²) over u = ±z − x, to within 10⁻⁵. They are a
least-squares fit. Convolving such a term with a Lorentzian only adds to its y."""
_GAUSSIAN_RATE = 2 * math.sqrt(math.log(2))


_GAUSSIAN_REACH = 2.8


class Form(NamedTuple):
    """What shapes a peak besides its place and size."""

    share: Tensor
    """The Lorentzian's: of the width in a Voigt shape, and else of the height."""
    tail: Tensor
    """The length of an exponential tail, in the Gaussian's standard deviations; negative for one in front."""
    lean: Tensor | float = 0.0
    """From −1 to 1: how far one side is stretched and the other squeezed. It skews a peak without a long tail."""


class Shape(NamedTuple):
    profile: Callable[[Tensor, Form], Tensor]
    area: Callable[[Form], Tensor | float]
    reach: Callable[[Form], Tensor | float] = lambda form: math.inf
    """Beyond this distance it is negligible."""
    middle: Callable[[Form], Tensor | float] = lambda form: 0.0
    """Halfway between the two places where it halves."""


def _gaussian(z: Tensor, form: Form) -> Tensor:
    return torch.exp(z * z * -(_GAUSSIAN_RATE**2))


def _lorentzian(z: Tensor, form: Form) -> Tensor:
    return 0.25 / (0.25 + z * z)


def _voigt(z: Tensor, form: Form) -> Tensor:
    rate, damping = _parts(form.share)
    return _convolved(rate * z, damping) / _convolved(0 * damping, damping)


def _voigt_area(form: Form) -> Tensor:
    rate, damping = _parts(form.share)
    return math.sqrt(math.pi) / (rate * _convolved(0 * damping, damping))


def _tailed(z: Tensor, form: Form) -> Tensor:
    """A modified Gaussian, plus a Lorentzian that has the same maximum and halves at the same two places."""
    k, (lean, front, back) = _length(form), _leaning(form)
    mode, _, _, top, _ = landmarks(k)
    x = z * torch.where(form.tail < 0, -(front + back), front + back)
    wings = 1 / (1 + (x * torch.where(x < 0, 1 / front, 1 / back)).square())
    return (1 - form.share) / top * modified_gaussian(unbent(x, lean) + mode, k) + form.share * wings


def _leaning(form: Form) -> tuple[Tensor, Tensor, Tensor]:
    """The lean toward the tail; and how far it is to half the maximum, away from the tail and along it."""
    lean, (_, left, right, _, _) = form.lean * torch.where(form.tail < 0, -1.0, 1.0), landmarks(_length(form))
    return lean, left - lean * bend(left), right + lean * bend(right)


def _tailed_area(form: Form) -> Tensor:
    (lean, front, back), (*_, top, bent) = _leaning(form), landmarks(_length(form))
    core = 2 * _length(form) * (1 + lean * bent) / (top * (front + back))
    return (1 - form.share) * core + form.share * math.pi / 2


def _tailed_middle(form: Form) -> Tensor:
    _, front, back = _leaning(form)
    return (back - front) / (back + front) * torch.where(form.tail < 0, -0.5, 0.5)


def _tailed_reach(form: Form) -> Tensor:
    lean, front, back = _leaning(form)
    return ((1 + lean.abs()) * (_GAUSSIAN_REACH + 18 * _length(form) / (front + back))).maximum(
        1000 * form.share.sqrt()
    )


def _length(form: Form) -> Tensor:
    return form.tail.abs().clamp(SHORTEST, LONGEST)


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
    "auto": Shape(_tailed, _tailed_area, _tailed_reach, _tailed_middle),
    "gaussian": Shape(_gaussian, lambda form: math.sqrt(math.pi) / _GAUSSIAN_RATE, lambda form: _GAUSSIAN_REACH),
    "lorentzian": Shape(_lorentzian, lambda form: math.pi / 2),
    "voigt": Shape(_voigt, _voigt_area),
    "skewed": Shape(_tailed, _tailed_area, _tailed_reach, _tailed_middle),
}
