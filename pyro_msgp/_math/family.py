"""Spans from draws of their parameters."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .kernels import Kernel
from .pairs import Pair, find_pair, known_pairs, registered_type
from .span import Span


def by_output(weights: Tensor) -> Tensor:
    """Draws of weights as (draws, k, m), also where there is one function."""
    return weights if weights.ndim == 3 else weights[:, None]


@dataclass(frozen=True)
class Family:
    """A kind of kernel with a kind of basis. The kernel's own values do not matter."""

    kernel: Kernel
    pair: Pair

    def __str__(self) -> str:
        return f"a {type(self.kernel).__name__} and a {self.pair.basis_type.__name__}"

    def describe(self) -> dict[str, Any]:
        """As JSON data."""
        settings = {
            key: value for key, value in self.kernel._settings().items() if isinstance(value, int | float | str)
        }
        kinds = {"kernel": type(self.kernel).__name__, "basis": self.pair.basis_type.__name__}
        return kinds | {"parameters": self.kernel._further, "settings": settings}

    @classmethod
    def described(cls, description: Mapping[str, Any]) -> "Family":
        kernel: Any = object.__new__(registered_type(description["kernel"]))
        Kernel.__init__(kernel, 1.0, **dict.fromkeys(description["parameters"], 1.0))
        vars(kernel).update(description["settings"])
        return cls(kernel, find_pair(type(kernel), registered_type(description["basis"])))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A worker process, or one that reads a pickle, has not run the user's call of ``register_pair``.
        vars(self).update(state)
        known_pairs().setdefault((type(self.kernel), self.pair.basis_type), self.pair)

    def span(self, values: Mapping[str, Tensor]) -> Span:
        kernel = self.kernel._replace(**{key: values[key] for key in self.kernel._parameters()})
        return Span(kernel, self.pair.basis(kernel, values["centers"], values[self.pair.width_key]))

    def spans(self, draws: Mapping[str, Tensor]) -> Iterator[tuple[Span, dict[str, Tensor]]]:
        """The draws in groups that are small enough to handle at once, each with its batch of spans."""
        count, m, d = draws["centers"].shape
        size = max(1, min(128, 2**12 // m, 2**22 // self.pair.gram_terms(m, d)))
        for first in range(0, count, size):
            part = {name: value[first : first + size] for name, value in draws.items()}
            yield self.span(part), part
