"""Training data, read a chunk at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .team import SOLO, Team


def row_chunks(n_rows: int, width: int, device: torch.device) -> Iterator[slice]:
    """Slices of the rows, sized so that ``width`` numbers a row stay in a CPU's cache or keep a GPU busy."""
    size = max(2048 if width <= 1000 else 256, (2**18 if device.type == "cpu" else 2**25) // width)
    return (slice(start, start + size) for start in range(0, max(1, n_rows), size))


@dataclass(frozen=True, eq=False)
class Rows:
    """This process's rows. They may be of any dtype and on any device, such as a view of a mapped file."""

    X: Tensor
    y: Tensor
    known_std: Tensor | None = None
    """Each row's known noise, which adds to the fitted noise."""
    team: Team = SOLO
    scratch: dict[str, Any] = field(default_factory=dict, init=False)
    """What one evaluation on these rows leaves for the next: memory, or where an inner iteration ended."""

    def __len__(self) -> int:
        return len(self.X)

    def __getitem__(self, index: Any) -> "Rows":
        known = None if self.known_std is None else self.known_std[index]
        return Rows(self.X[index], self.y[index], known, self.team)

    @cached_property
    def count(self) -> int:
        """The number of rows in all processes."""
        return sum(self.team.gather(len(self)))

    def to(self, device: torch.device) -> "Rows":
        """In float64, on ``device``."""
        X, y = self.X.to(device, torch.float64), self.y.to(device, torch.float64)
        return Rows(X, y, None if self.known_std is None else self.known_std.to(X), self.team)

    def alone(self) -> "Rows":
        return replace(self, team=SOLO)

    def chunk_length(self, width: int, device: torch.device) -> int:
        return min(len(self), next(iter(row_chunks(len(self), width, device))).stop)

    def chunks(self, width: int, device: torch.device) -> Iterator["Rows"]:
        return (self[rows].to(device) for rows in row_chunks(len(self), width, device))
