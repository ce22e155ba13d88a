"""What a chain needs to know of a model: a few torch functions, which are compiled."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._core.dataset import Dataset
from ..._native.marks import NotCompilable
from ..._native.program import Program
from ..._native.recorder import compile_values

MAX_ROWS = 10**6
CHUNK = 128
"""The rows at which a function is evaluated at once."""


class Shift(NamedTuple):
    """A direction in which to move the shared numbers and, with them, every function's own."""

    shared: Tensor
    own: Tensor | None = None
    """None if the functions' columns and correlations stay as they are."""
    changes_noise: bool = False
    waits: bool = False
    """Whether it is left out early in the warm-up."""


class Space(ABC):
    """A sum of m functions with weights, at some rows. All is on the CPU.

    Its other unknowns are two vectors. One is ``shared``. The other is each function's ``own``: first its
    center's coordinates, and all of them scaled so that their prior is not far from a standard normal.
    """

    X: Tensor
    log_prior_m: np.ndarray
    """From m = 0 to the most that are allowed."""
    start: Tensor
    """Of the shared numbers."""
    n_own: int
    widening: Tensor
    """The change of a function's own numbers that makes its variance about e times as large."""
    shifts: list[Shift]
    positive = False
    """Whether the functions' weights must be. They must then be independent under the prior."""
    has_background = False
    batch = 32
    """The functions whose overlaps with one are computed at once."""

    @abstractmethod
    def describe_shared(self, shared: Tensor) -> list[Tensor]:
        """Their log prior, and the prior variance of a function of unit norm. Then the variance of any Gaussian
        noise, and the prior precisions (k,) of the weights of its own fixed columns."""

    @abstractmethod
    def describe_own(self, shared: Tensor, own: Tensor) -> list[Tensor]:
        """Their log prior; the values of the first input between which the function is not negligible; and its
        width along each input (d,), in the units of ``own``."""

    @abstractmethod
    def column(self, shared: Tensor, own: Tensor, X: Tensor) -> list[Tensor]:
        """The function's values (n,)."""

    @abstractmethod
    def overlaps(self, shared: Tensor, pairs: Tensor) -> list[Tensor]:
        """For pairs (b, 2, n_own): one over the first function's norm, and each pair's correlation in the prior
        precision of the weights."""

    def compile(self) -> "Programs":
        """It raises ``NotCompilable``."""
        if len(self.X) > MAX_ROWS:
            raise ValueError(
                f"The sampler takes at most {MAX_ROWS:,} rows, not {len(self.X):,}. Average neighboring ones."
            )
        calls = self._calls(self.start, self.start.new_zeros(1, self.n_own))
        programs = Programs(*(compile_values(*_joined(*call)) for call in calls))
        self.check(programs, self.start + 0.01, self.start.new_full((1, self.n_own), 0.01))
        return programs

    def check(self, programs: "Programs", shared: Tensor, own: Tensor) -> None:
        """Compare them with torch, at shared numbers and some functions (m, n_own). It raises
        ``NotCompilable``."""
        for program, call in zip(programs, self._calls(shared, own), strict=True):
            function, point = _joined(*call)
            with torch.no_grad():
                expected = function(point).numpy()
            if not np.allclose(program.at(point.numpy()), expected, rtol=1e-6, atol=1e-8, equal_nan=True):
                raise NotCompilable(
                    f"the recording of its {call[0].__name__} differs from torch at another point. It may use "
                    "random numbers or state outside torch"
                )

    def check_draws(self, programs: "Programs", shared: Tensor, own: Tensor) -> None:
        """At some draws from across a run, and those with the most extreme functions."""
        across = torch.linspace(0, len(own) - 1, 3, device="cpu").long()
        for k in {*across.tolist(), int(own.amax((1, 2)).argmax()), int(own.amin((1, 2)).argmin())}:
            self.check(programs, shared[k], own[k][own[k].abs().amax(1).argsort(descending=True)])

    def _calls(self, shared: Tensor, own: Tensor) -> list[tuple[Any, ...]]:
        """Each of the four methods, with arguments of the shapes that a chain gives it."""
        X = self.X[torch.arange(CHUNK, device="cpu") * max(1, len(self.X) // CHUNK) % len(self.X)]
        others = own[torch.arange(self.batch, device="cpu") % len(own)]
        others = others + torch.linspace(-0.5, 0.5, self.batch, dtype=own.dtype, device="cpu")[:, None]
        return [
            (self.describe_shared, shared),
            (self.describe_own, shared, own[0]),
            (self.column, shared, own[0], X),
            (self.overlaps, shared, torch.stack([own[0].expand_as(others), others], 1)),
        ]


class Programs(NamedTuple):
    describe_shared: Program
    describe_own: Program
    column: Program
    overlaps: Program


class Regression(NamedTuple):
    """y = fixed columns (k, n) · their weights + the functions + Gaussian noise."""

    data: Dataset
    fixed: Tensor


def _joined(method: Callable[..., list[Tensor]], *arguments: Tensor) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """As a function of one vector, with that vector. The arguments lie end to end, first dimension fastest."""

    def turned(values: Tensor) -> Tensor:
        return values.permute(*range(values.ndim)[::-1])

    def joined(point: Tensor) -> Tensor:
        parts = point.split([argument.numel() for argument in arguments])
        given = (turned(part.view(like.shape[::-1])) for part, like in zip(parts, arguments, strict=True))
        return torch.cat([result.reshape(-1) for result in method(*given)])

    return joined, torch.cat([turned(argument).reshape(-1) for argument in arguments])
