"""Minibatches for a model that is written for all its rows."""

from typing import Any

import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger

from .._pyro.model import MultiscaleModel
from .target import Call, Target, is_deterministic, sample_sites


class Minibatches:
    """The model on random rows of its arguments, with the observations scaled up to stand for all rows.

    The rows are those of the first array among the arguments; every array of that length is cut alike.
    """

    def __init__(self, target: Target, batch_size: int) -> None:
        self.call, self.batch_size = target.call, batch_size
        if isinstance(self.call.model, MultiscaleModel) and self.call.model.collapsed:
            raise ValueError("Minibatches need explicit weights: use MultiscaleModel(..., collapsed=False).")
        lengths = target.argument_lengths()
        if not lengths:
            raise ValueError("batch_size needs the data among the model's arguments, as arrays.")
        self.n_rows = lengths[0]
        self.batch_size = min(batch_size, self.n_rows)
        self._left = torch.empty(0, device="cpu")

        values = target.values(target.start)
        whole, part = (
            sample_sites(poutine.trace(poutine.condition(call, values)).get_trace())
            for call in (self.call, self._next())
        )
        self.per_row = {
            name
            for name, site in part.items()
            if not is_deterministic(site) and site["fn"].shape() != whole[name]["fn"].shape()
        }
        if local := sorted(self.per_row & {*target.blocks, *target.discrete}):
            raise ValueError(f"batch_size cannot cut {local}, with a latent value for each row. Use pyro.plate's.")
        # A factor over all rows, as from a collapsed model, changes with the rows but keeps its shape.
        others = [name for name in part.keys() - self.per_row if not is_deterministic(part[name])]
        summed = [name for name in others if not torch.allclose(_log_prob(part[name]), _log_prob(whole[name]))]
        if summed or (not self.per_row and self.batch_size < self.n_rows):
            raise ValueError(f"batch_size needs a likelihood with one term for each row; {summed} has none.")

    def __call__(self) -> None:
        with _ScaleUp(self.per_row, self.n_rows / self.batch_size):
            self._next()()

    def _next(self) -> Call:
        if len(self._left) < self.batch_size:
            self._left = torch.randperm(self.n_rows, device="cpu")
        rows, self._left = self._left[: self.batch_size].numpy(), self._left[self.batch_size :]

        def cut(argument: Any) -> Any:
            if tuple(getattr(argument, "shape", ()))[:1] != (self.n_rows,):
                return argument
            return getattr(argument, "iloc", argument)[rows]

        call = self.call
        return Call(
            call.model, tuple(map(cut, call.args)), {key: cut(value) for key, value in call.kwargs.items()}
        )


def _log_prob(site: Any) -> torch.Tensor:
    return site["fn"].log_prob(site["value"])


class _ScaleUp(Messenger):
    def __init__(self, names: set[str], scale: float) -> None:
        super().__init__()
        self.names, self.scale = names, scale

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.names:
            msg["scale"] = msg["scale"] * self.scale
