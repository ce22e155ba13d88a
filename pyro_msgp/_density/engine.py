"""A model's log density as native code: when that pays, and the checks that it is the model's own."""

import contextlib
import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .._core.isolation import not_drawing
from .._native.marks import NotCompilable
from .._native.program import Interpreted, Program
from .._native.recorder import compile_function
from .._native.tape import MAX_NUMBERS
from .density import LogDensity

ENGINES = ("auto", "native", "torch")
MAX_VALUES = 2**17
"""With more basis values (n·m), an optimizer stays in torch: its few hundred steps do not repay compiling."""
_FEW_BASES, _THEIR_VALUES = 40, 2**22
"""A sampler compiles up to so many of both. A gradient was up to 8 times as quick as torch's with 3 or 10 bases,
and 2 to 5 times with 40. It computes up to 13 numbers for each value, which must stay under ``MAX_NUMBERS``."""
MAX_ROWS = 2**20
PATIENCE = 30
"""Compiling costs about as much as this many evaluations in torch."""
_MODEST = 2**22
"""If an evaluation computes more numbers, an optimizer gains too little."""
_MAX_ROUNDING = 0.05
"""A larger difference from the model, in nats, is never put down to rounding."""


def suits_native_code(density: LogDensity, is_brief: bool = False) -> bool:
    n_basis = sum(function.n_basis for function in density.functions)
    most = MAX_VALUES if is_brief or n_basis > _FEW_BASES else _THEIR_VALUES
    small = density.n_rows * n_basis <= most and density.n_rows <= MAX_ROWS
    return small and density.device.type == "cpu" and not (density.bound.is_distributed or density.bound.is_dense)


@dataclass(frozen=True)
class Compiled:
    """Called like ``LogDensity.value_and_gradient``."""

    density: LogDensity
    program: Program

    @classmethod
    def of(cls, density: LogDensity, z: Tensor, limit: int = MAX_NUMBERS) -> "Compiled":
        """From a run at ``z``, where the model must not fail. It raises ``NotCompilable``."""
        if density.device.type != "cpu":
            raise NotCompilable(f"it is on {density.device}")
        compiled = cls(density, compile_function(density, z, limit))
        compiled.check([z + 0.01 * torch.ones_like(z).cumsum(0).sin()])
        return compiled

    def __call__(self, z: Tensor) -> tuple[float, Tensor]:
        value, gradient = self.program(z.detach().numpy())
        return value, torch.from_numpy(gradient)

    def check(self, points: Iterable[Tensor]) -> None:
        """Recording cannot see what happens outside torch, such as NumPy's random numbers, or a counter."""
        rounding = self.density.rounding
        for z in points:
            (value, gradient), (expected, slope) = self(z), self.density.value_and_gradient(z)
            # Where torch fails in single precision, double precision may not.
            if math.isnan(expected) and (math.isnan(value) or rounding > 1e-10):
                continue
            allowed = 1e-3 + rounding * (abs(expected) + self.density.n_rows)
            gap, slope_gap = abs(value - expected), (gradient - slope).norm() - 0.05 * slope.norm() - 1e3 * allowed
            if slope_gap <= 0 and (gap <= allowed or gap <= min(4 * self._rounding_at(z), _MAX_ROUNDING)):
                continue
            repeats = self.density.value_and_gradient(z)[0] == expected
            in_value, in_slope = self._single_precision_at(z) if repeats else (0.0, 0.0)
            if not (gap <= allowed + 4 * in_value and slope_gap <= 4 * in_slope):
                raise NotCompilable(
                    f"at another point it gave {expected:.8g} and its recording {value:.8g}, or another gradient. "
                    "It may use random numbers or state outside torch"
                )

    def check_failures(self, points: Iterable[Tensor], least: float) -> None:
        """Where native code gave no value, the model must have none above the ``least`` that a chain met."""
        for z in points:
            if math.isnan(self(z)[0]) and (expected := self.density.value_and_gradient(z)[0]) > least:
                raise NotCompilable(f"its recording fails at a point where its log density is {expected:.8g}")

    def _single_precision_at(self, z: Tensor) -> tuple[float, float]:
        """How far float32, wherever the model uses it, moves the value and the gradient at some points near z."""
        near = [(z + 0.01 * torch.ones_like(z).cumsum(0).mul(k).sin()).numpy() for k in range(8)]
        pairs = [[program(point) for program in self._both_precisions] for point in near]
        gaps = [(abs(exact[0] - rough[0]), np.linalg.norm(exact[1] - rough[1])) for exact, rough in pairs]
        in_value, in_slope = np.nan_to_num(gaps).max(0)
        return in_value, in_slope

    @cached_property
    def _both_precisions(self) -> list[Program]:
        return [compile_function(self.density, self.density.start, rounded=each) for each in (False, True)]

    def _rounding_at(self, z: Tensor) -> float:
        """How far the value moves with the last digits of z, as it does under an ill-conditioned matrix."""
        values = [self(z * (1 + step * 1e-14))[0] for step in range(-4, 5)]
        return max(values) - min(values)


def fall_back(engine: str, reason: NotCompilable) -> None:
    """Say that the model is to run in torch; or refuse, if the user asked for native code."""
    if engine == "native":
        raise ValueError(f"The model cannot be compiled: {reason}.") from None
    warnings.warn(
        f"The model runs in torch, much more slowly, since {reason}. To accept that, pass engine='torch'.",
        stacklevel=4,
    )


def interpreted(density: LogDensity) -> Program:
    """The same value and gradient, from torch."""

    def evaluate(point: np.ndarray) -> np.ndarray:
        value, gradient = density.value_and_gradient(torch.from_numpy(point).to(density.start))
        return np.append(value, gradient.cpu().numpy())

    return Interpreted(evaluate, len(density.start), 1 + len(density.start))


class Adaptive:
    """A density that compiles itself, if it can, once it has been evaluated ``patience`` times."""

    def __init__(self, density: LogDensity, patience: float) -> None:
        self.density = density
        self.compiled: Compiled | None = None
        self.left = patience if len(density.start) and suits_native_code(density, patience > 0) else math.inf
        self.limit = _MODEST if patience else MAX_NUMBERS

    def __call__(self, z: Tensor) -> tuple[float, Tensor]:
        if self.compiled:
            return self.compiled(z)
        value, gradient = self.density.value_and_gradient(z)
        self.left -= 1
        if self.left <= 0 and not math.isnan(value):
            self.left = math.inf
            with contextlib.suppress(NotCompilable):
                self.compiled = Compiled.of(self.density, z, self.limit)
        return value, gradient

    @property
    def engine(self) -> str:
        return "native" if self.compiled else "torch"

    def holds_at(self, z: Tensor) -> bool:
        """If not, the native code is dropped, and the work that used it should be done again."""
        try:
            if self.compiled:
                self.compiled.check([z])
        except NotCompilable:
            self.compiled = None
            return False
        return True

    def as_tensor(self, z: Tensor) -> Tensor:
        """The value, whose gradient autograd finds ready."""
        with not_drawing() if self.compiled else contextlib.nullcontext():
            value, gradient = self(z.detach())
            return value + (z - z.detach()) @ gradient
