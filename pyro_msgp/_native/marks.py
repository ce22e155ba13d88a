"""What native code says of itself, without importing numba.

Native code is Python that numba compiles, along with every function that it calls. Unless it calls a C function it
also runs as it is, which is how NUTS samples a model in torch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

_F = TypeVar("_F", bound=Callable[..., Any])


class NotCompilable(Exception):
    """Its message says why, as a clause about "it", the function."""


@dataclass(frozen=True)
class SciPyFunction:
    """A C function that one of SciPy's Cython modules exports."""

    module: str
    name: str
    arguments: str
    """A letter for each: "d" for a number, "F" for ``Floats``, "I" for ``Ints``. Only one of numbers has a
    value."""

    def __call__(self, *arguments: object) -> float:
        raise TypeError(f"{self.name} runs only in machine code.")


def in_python(quick: Callable[..., Any]) -> Callable[[_F], _F]:
    """Decorates native code that Python should not run as it is, with the function to run in its place."""

    def decorate(function: _F) -> _F:
        def run(*arguments: object) -> object:
            return quick(*arguments)

        run.native = function  # type: ignore[attr-defined]
        return cast(_F, run)

    return decorate


def in_any_order(function: _F) -> _F:
    """Decorates native code whose sums may be taken in any order, which lets them be vectorized."""
    function.sums_in_any_order = True  # type: ignore[attr-defined]
    return function


def call(address: int, operands: object, workspace: object) -> None:
    """Call the kernel whose machine code starts at this address."""
    raise TypeError("This runs only in machine code.")
