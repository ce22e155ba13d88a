"""The Fourier transform of a basis's ``profile``, as a table that is made once."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

from .._rkhs.basis import Basis

HIGHEST = 150.0
"""The highest frequency that is looked at, in radians for each standard deviation."""

_POINTS, _STEP = 2**17, 2**-7
_ROUNDING = 1e-13


class Transform(NamedTuple):
    """p̂(t) = ∫ profile(z) exp(−itz) dz, as cubic pieces."""

    step: float
    pieces: Tensor
    """(parts, 4, pieces): the real part, and the imaginary one unless the profile is even."""
    is_smooth: bool
    """Whether it dies away fast enough for inner products to six digits, as that of a cubic spline does."""

    @property
    def end(self) -> float:
        return self.step * self.pieces.shape[-1]

    def __call__(self, t: Tensor) -> list[Tensor]:
        """Its parts, for t from 0. Beyond the ``end`` they are 0."""
        place = (t.detach() / self.step).clamp(max=self.pieces.shape[-1] - 1).nan_to_num(0).floor()
        index, offset, parts = place.long(), t - self.step * place, []
        for part in self.pieces.to(t):
            cubic, square, linear, constant = (each.take(index) for each in part)
            parts.append(((cubic * offset + square) * offset + linear) * offset + constant)
        return parts


def has_profile(kind: type[Basis]) -> bool:
    """Whether its functions are one fixed shape, moved and stretched."""
    return kind.profile is not Basis.profile and kind.parameters == Basis.parameters


@cache
@torch.no_grad()
def transform_of(kind: type[Basis]) -> Transform:
    z = torch.from_numpy(np.fft.fftfreq(_POINTS, 1 / (_POINTS * _STEP)))
    # Far out a formula may overflow on its way to 0, and a heavy tail must end smoothly.
    values = kind(z.new_zeros(1, 1), 1.0).profile(z).nan_to_num(0) * (-((z / 300) ** 8)).exp()
    step = 2 * math.pi / (_POINTS * _STEP)
    spectrum = _STEP * np.fft.rfft(values.numpy())[: math.ceil(HIGHEST / step)]
    size = np.abs(spectrum) / np.abs(spectrum).max()
    spectrum = spectrum[: np.flatnonzero(size > _ROUNDING)[-1] + 1]
    is_even = np.abs(spectrum.imag).max() < _ROUNDING * np.abs(spectrum).max()
    parts = [spectrum.real] if is_even else [spectrum.real, spectrum.imag]
    pieces = np.stack([CubicSpline(step * np.arange(len(spectrum)), part).c for part in parts])
    pieces[..., -1] = 0
    return Transform(step, torch.from_numpy(pieces), bool(size[-len(size) // 10 :].max() < 1e-6))
