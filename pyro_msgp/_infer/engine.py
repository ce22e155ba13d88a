"""A model's log density as native code: when that pays, and the checks that it is the model's own."""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass

import pyro
import torch
from torch import Tensor

from .._native.program import Program
from .._native.recorder import compile_function
from .._native.tape import MAX_NUMBERS, NotCompilable
from .density import LogDensity

ENGINES = ("auto", "native", "torch")
MAX_VALUES = 2**17
"""With more basis values (n·m), matrix products are all the cost, and torch's fast path has fewer of them."""
MAX_ROWS = 2**19
PATIENCE = 30
"""Compiling costs about as much as this many evaluations in torch."""
_MODEST = 2**22
"""If an evaluation computes more numbers, an optimizer gains too little."""
_MAX_ROUNDING = 0.05
"""A larger difference from the model, in nats, is never put down to rounding."""


def is_small(density: LogDensity) -> bool:
    n_basis = sum(function.n_basis for function in density.functions)
    small = density.n_rows * n_basis <= MAX_VALUES and density.n_rows <= MAX_ROWS
    return small and density.start.device.type == "cpu" and not density.bound.is_distributed


@dataclass(frozen=True)
class Compiled:
    """Called like ``LogDensity.value_and_gradient``."""

    density: LogDensity
    program: Program

    @classmethod
    def of(cls, density: LogDensity, z: Tensor, limit: int = MAX_NUMBERS) -> "Compiled":
        """From a run at ``z``, where the model must not fail. It raises ``NotCompilable``."""
        if z.device.type != "cpu":
            raise NotCompilable(f"it is on {z.device}")
        with pyro.validation_enabled(False):
            compiled = cls(density, compile_function(density, z, limit))
        compiled.check([z + 0.01 * torch.ones_like(z).cumsum(0).sin()])
        return compiled

    def __call__(self, z: Tensor) -> tuple[float, Tensor]:
        value, gradient = self.program(z.detach().numpy())
        return value, torch.from_numpy(gradient)

    def check(self, points: Iterable[Tensor]) -> None:
        """Recording cannot see what happens outside torch, such as NumPy's random numbers, or a counter."""
        kinds = {site["value"].dtype for site in self.density.sites.values() if site["value"].is_floating_point()}
        rounding = 100 * max(torch.finfo(kind).eps for kind in {torch.float64, *kinds})
        for z in points:
            with pyro.validation_enabled(False):
                (value, gradient), (expected, slope) = self(z), self.density.value_and_gradient(z)
            # Where torch fails in single precision, double precision may not.
            if math.isnan(expected) and (math.isnan(value) or rounding > 1e-10):
                continue
            allowed = 1e-3 + rounding * (abs(expected) + self.density.n_rows)
            gap = abs(value - expected)
            same_value = gap <= allowed or gap <= min(4 * self._rounding_at(z), _MAX_ROUNDING)
            if not same_value or (gradient - slope).norm() > 0.05 * slope.norm() + 1e3 * allowed:
                raise NotCompilable(
                    f"at another point it gave {expected:.8g} and its recording {value:.8g}, or another gradient. "
                    "It may use random numbers or state outside torch"
                )

    def _rounding_at(self, z: Tensor) -> float:
        """How far the value moves with the last digits of z, as it does under an ill-conditioned matrix."""
        values = [self(z * (1 + step * 1e-14))[0] for step in range(-4, 5)]
        return max(values) - min(values)


class Adaptive:
    """A density that compiles itself, if it can, once it has been evaluated ``patience`` times."""

    def __init__(self, density: LogDensity, patience: float) -> None:
        self.density = density
        self.compiled: Compiled | None = None
        self.left = patience if len(density.start) and is_small(density) else math.inf

    def __call__(self, z: Tensor) -> tuple[float, Tensor]:
        if self.compiled:
            return self.compiled(z)
        value, gradient = self.density.value_and_gradient(z)
        self.left -= 1
        if self.left <= 0 and not math.isnan(value):
            self.left = math.inf
            with contextlib.suppress(NotCompilable):
                self.compiled = Compiled.of(self.density, z, _MODEST)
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
        value, gradient = self(z.detach())
        return value + (z - z.detach()) @ gradient
