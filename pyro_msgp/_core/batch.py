"""A run of a model on some of its rows, whose observations are scaled up to stand for all."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from .handlers import without_subsampling


@dataclass(frozen=True, eq=False)
class Batch:
    n_rows: int
    """Of the whole model."""
    rows: np.ndarray | range | int
    """The ones to take; or how many, for other random ones in each run."""
    per_row: frozenset[str] | None = frozenset()
    """The sites to scale up, once every array of that length among the arguments is cut. With None the arguments
    stay whole, and a plate that subsamples takes the rows."""

    def __len__(self) -> int:
        return self.rows if isinstance(self.rows, int) else len(self.rows)

    def run(self, model: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]) -> object:
        rows = self._indices()
        if self.per_row is None:
            with without_subsampling({self.n_rows: rows}):
                return model(*args, **kwargs)

        def cut(argument: Any) -> Any:
            if tuple(getattr(argument, "shape", ()))[:1] != (self.n_rows,):
                return argument
            if isinstance(argument, Tensor):
                return argument[rows]
            return getattr(argument, "iloc", argument)[rows.numpy()]

        with _ScaleUp(self.per_row, self.n_rows / len(rows)):
            return model(*map(cut, args), **{name: cut(value) for name, value in kwargs.items()})

    def _indices(self) -> Tensor:
        if isinstance(self.rows, range):
            return torch.arange(self.rows.start, self.rows.stop, device="cpu")
        if not isinstance(self.rows, int):
            return torch.from_numpy(self.rows)
        # A permutation of very many rows would take longer than the step, and a repeat among them is rare.
        if self.n_rows > 100 * self.rows:
            return torch.randint(self.n_rows, (self.rows,), device="cpu")
        return torch.randperm(self.n_rows, device="cpu")[: self.rows]


class _ScaleUp(Messenger):
    def __init__(self, names: frozenset[str], scale: float) -> None:
        super().__init__()
        self.names, self.scale = names, scale

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.names:
            msg["scale"] = msg["scale"] * self.scale
