"""Spans from draws of their parameters."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from .kernels import Kernel
from .pairs import Pair
from .span import Span


@dataclass(frozen=True)
class Family:
    """A kind of kernel with a kind of basis. The kernel's own values do not matter."""

    kernel: Kernel
    pair: Pair

    def span(self, values: Mapping[str, Tensor]) -> Span:
        kernel = self.kernel._replace(**{key: values[key] for key in self.kernel._parameters()})
        return Span(kernel, self.pair.basis(values["centers"], values["sigma"]))

    def spans(self, draws: Mapping[str, Tensor]) -> Iterator[tuple[Span, dict[str, Tensor]]]:
        """The draws in groups that are small enough to handle at once, each with its batch of spans."""
        count, m, d = draws["centers"].shape
        size = max(1, min(128, 2**12 // m, 2**22 // (m * m * d)))
        for first in range(0, count, size):
            part = {name: value[first : first + size] for name, value in draws.items()}
            yield self.span(part), part
