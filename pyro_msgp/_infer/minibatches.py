"""Minibatches: of a model that is written for all its rows, and of one that subsamples in a plate."""

from collections.abc import Callable
from typing import Any

import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor

from .._core.handlers import sample_sites
from .._core.isolation import not_drawing, seeded
from .._density.density import BoundModel, LogDensity, is_deterministic


def anchored(batches: LogDensity, whole: LogDensity, anchor: Tensor) -> Callable[[Tensor], Tensor]:
    """The log density on a minibatch, less that batch's error at the ``anchor`` (Johnson and Zhang 2013).

    A plain minibatch's gradient has √(rows / batch size) posterior deviations of noise, which drowns the guide's
    covariance. What is left here does not grow with the rows.
    """
    value, gradient = whole.value_and_gradient(anchor)

    def log_density(z: Tensor) -> Tensor:
        seed = int(torch.randint(2**62, (), device="cpu"))
        with not_drawing():
            with seeded(seed):
                seen, slope = batches.value_and_gradient(anchor)
            with seeded(seed):
                return batches(z) + (value - seen) + (z - anchor) @ (gradient - slope)

    return log_density


class Minibatches:
    """The model on random rows of its arguments, with the observations scaled up to stand for all rows.

    The rows are those of the first array among the arguments; every array of that length is cut alike.
    """

    def __init__(self, density: LogDensity, batch_size: int) -> None:
        self.call, self.batch_size = density.bound, batch_size
        self.call.check_minibatches()
        lengths = self.call.row_counts()
        if not lengths:
            raise ValueError("batch_size needs the data among the model's arguments, as arrays.")
        self.n_rows = lengths[0]
        self.batch_size = min(batch_size, self.n_rows)

        values = density.values(density.start)
        whole, part = (
            sample_sites(poutine.trace(poutine.condition(call, values)).get_trace())
            for call in (self.call, self._next())
        )
        self.per_row = {
            name
            for name, site in part.items()
            if not is_deterministic(site) and site["fn"].shape() != whole[name]["fn"].shape()
        }
        if local := sorted(self.per_row & {*density.blocks, *density.discrete}):
            raise ValueError(f"batch_size cannot cut {local}, with a latent value for each row. Use pyro.plate's.")
        # A factor over all rows, as from a collapsed model, changes with the rows but keeps its shape.
        others = [name for name in part.keys() - self.per_row if not is_deterministic(part[name])]
        summed = [name for name in others if not torch.allclose(_log_prob(part[name]), _log_prob(whole[name]))]
        if summed or (not self.per_row and self.batch_size < self.n_rows):
            raise ValueError(f"batch_size needs a likelihood with one term for each row; {summed} has none.")

    def __call__(self) -> None:
        with _ScaleUp(self.per_row, self.n_rows / self.batch_size):
            self._next()()

    def _next(self) -> BoundModel:
        # A permutation of very many rows would take longer than the step, and a repeat among them is rare.
        if self.n_rows > 100 * self.batch_size:
            rows = torch.randint(self.n_rows, (self.batch_size,), device="cpu").numpy()
        else:
            rows = torch.randperm(self.n_rows, device="cpu")[: self.batch_size].numpy()

        def cut(argument: Any) -> Any:
            if tuple(getattr(argument, "shape", ()))[:1] != (self.n_rows,):
                return argument
            return getattr(argument, "iloc", argument)[rows]

        call = self.call
        kwargs = {key: cut(value) for key, value in call.kwargs.items()}
        return BoundModel(call.model, tuple(map(cut, call.args)), kwargs, call.substitutes)


def _log_prob(site: Any) -> torch.Tensor:
    return site["fn"].log_prob(site["value"])


class _ScaleUp(Messenger):
    def __init__(self, names: set[str], scale: float) -> None:
        super().__init__()
        self.names, self.scale = names, scale

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.names:
            msg["scale"] = msg["scale"] * self.scale
