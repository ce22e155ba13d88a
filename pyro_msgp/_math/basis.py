"""What every kind of basis provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Expansion(NamedTuple):
    """The logarithm of the basis values as one matrix product, ``coefficients @ terms(x)``."""

    coefficients: Tensor
    """(..., m, k)"""
    terms: Callable[[Tensor], Tensor]
    """Takes rows (n, d) to (..., k, n). It has no parameters to differentiate."""


class Basis(ABC):
    """m functions of d inputs, with ``centers`` (..., m, d) that set the batch shape, dtype and device."""

    centers: Tensor

    @abstractmethod
    def __call__(self, x: Any) -> Tensor:
        """The values (..., n, m) at the rows of ``x``."""

    def _expansion(self) -> Expansion | None:
        """The fast path, for a basis that has one."""
        return None
