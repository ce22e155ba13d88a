"""What a chain needs to know of a model: a few torch functions, which are compiled."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from .._core.dataset import Dataset
from .._native.program import Program
from .._native.recorder import compile_values

MOST = 200
"""By default, the limit on the number of functions."""
MAX_ROWS, MAX_FUNCTIONS = 10**6, 1000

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
    """y = fixed columns · their weights + m functions · theirs + normal noise, all on the CPU.

    The model's other unknowns are two vectors. One is ``shared``. The other is each function's ``own``: first its
    center's coordinates, and all of them scaled so that their prior is not far from a standard normal.
    """

    data: Dataset
    fixed: Tensor
    """(k, n)"""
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
    batch = 32
    """The functions whose overlaps with one are computed at once."""

    @abstractmethod
    def describe_shared(self, shared: Tensor) -> list[Tensor]:
        """Their log prior, the noise variance, the prior variance of a function of unit norm, and the fixed
        weights' prior precisions (k,)."""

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

    def compile(self) -> list[Program]:
        """Those four. It raises ``NotCompilable``."""
        own, X = self.start.new_zeros(self.n_own), self.data.X[torch.arange(CHUNK) % len(self.data)]
        pairs = torch.linspace(-0.5, 0.5, 2 * self.batch, dtype=own.dtype, device=own.device).view(-1, 2, 1) + own
        return [
            _compiled(self.describe_shared, self.start),
            _compiled(self.describe_own, self.start, own),
            _compiled(self.column, self.start, own, X),
            _compiled(self.overlaps, self.start, pairs),
        ]


def log_prior_m(prior: Distribution | None, most: int) -> np.ndarray:
    """Up to a constant, for m from 0 to ``most``. By default each further function costs less."""
    if most > MAX_FUNCTIONS:
        raise ValueError(f"The sampler takes at most {MAX_FUNCTIONS:,} basis functions or peaks, not {most:,}.")
    if prior is None:
        return np.arange(most + 1) * math.log(0.97) - 1.5 * np.log(np.arange(most + 1) + 2)
    if (
        not (isinstance(prior, Distribution) and prior.support and prior.support.is_discrete)
        or prior.batch_shape + prior.event_shape
    ):
        raise ValueError(
            "The prior for 'n_basis' must be a distribution of one whole number, such as Poisson(5.0)."
        )

    counts = torch.arange(most + 1, dtype=torch.float64, device="cpu")
    counts = counts[prior.support.check(counts)]
    log_probs = prior.log_prob(counts)
    allowed, found = (each[log_probs > -1e6].numpy() for each in (counts, log_probs))
    if not len(allowed) or (np.diff(allowed) != 1).any():
        raise ValueError(f"The prior for 'n_basis' must allow one unbroken range of numbers up to {most}.")
    # Chains start at 0, and climb a steep slope to the first number that is allowed.
    m = np.arange(most + 1)
    return np.interp(m, allowed, found) - 1e6 * np.abs(m - m.clip(allowed[0], allowed[-1]))


def at_the_most(counts: Tensor, most: int, setting: str) -> list[str]:
    """A finding, if the draws press against the limit on their number."""
    share = float((counts >= most - most // 50).double().mean())
    finding = f"{share:.0%} of the draws are at the limit of {most}, so the data want more. Raise {setting}."
    return [finding] if share > 0.2 else []


def _compiled(method: Callable[..., list[Tensor]], *arguments: Tensor) -> Program:
    """Its arguments lie end to end, each with its first dimension running fastest. Its results follow."""

    def turned(values: Tensor) -> Tensor:
        return values.permute(*range(values.ndim)[::-1])

    def joined(point: Tensor) -> Tensor:
        parts = point.split([argument.numel() for argument in arguments])
        given = (turned(part.view(like.shape[::-1])) for part, like in zip(parts, arguments, strict=True))
        return torch.cat([result.reshape(-1) for result in method(*given)])

    return compile_values(joined, torch.cat([turned(argument).reshape(-1) for argument in arguments]))
