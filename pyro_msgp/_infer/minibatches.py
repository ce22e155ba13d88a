"""Minibatches: of a model that is written for all its rows, and of one that subsamples in a plate."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from .._core.batch import Batch
from .._core.handlers import sample_sites
from .._core.isolation import not_drawing, seeded
from .._density.density import BoundModel, Differentiated, LogDensity, is_deterministic


def anchored(batches: LogDensity, whole: Differentiated, anchor: Tensor) -> Callable[[Tensor], Tensor]:
    """The log density on a minibatch, less that batch's error at the ``anchor`` (Johnson and Zhang 2013).

    A plain minibatch's gradient has √(rows / batch size) posterior deviations of noise, which drowns the guide's
    covariance. What is left here does not grow with the rows.
    """
    value, gradient = whole(anchor)

    def log_density(z: Tensor) -> Tensor:
        seed = int(torch.randint(2**62, (), device="cpu"))
        with not_drawing():
            with seeded(seed):
                seen, slope = batches.value_and_gradient(anchor)
            with seeded(seed):
                return batches(z) + (value - seen) + (z - anchor) @ (gradient - slope)

    return log_density


def in_minibatches(density: LogDensity, batch_size: int | None) -> BoundModel:
    """The model as it is written or, with a ``batch_size``, on so many random rows of its arguments.

    The rows are those of the first array among the arguments. It raises a ``ValueError`` if they cannot be cut.
    """
    call = replace(density.bound, all_rows=False)
    if batch_size is None:
        return call
    call.check_minibatches()
    if not (lengths := call.row_counts()):
        raise ValueError("batch_size needs the data among the model's arguments, as arrays.")
    batch, values = Batch(lengths[0], min(batch_size, lengths[0])), density.values(density.start)
    whole, part = (
        sample_sites(poutine.trace(poutine.condition(each, values)).get_trace())
        for each in (call, replace(call, batch=batch))
    )
    scored = {name for name, site in part.items() if not is_deterministic(site)}
    per_row = frozenset(name for name in scored if part[name]["fn"].shape() != whole[name]["fn"].shape())
    if local := sorted(per_row & {*density.blocks, *density.discrete}):
        raise ValueError(f"batch_size cannot cut {local}, with a latent value for each row. Use pyro.plate's.")
    # A factor over all rows, as from a collapsed model, changes with the rows but keeps its shape.
    summed = [
        name for name in scored - per_row if not torch.allclose(_log_prob(part[name]), _log_prob(whole[name]))
    ]
    if summed or (not per_row and len(batch) < batch.n_rows):
        raise ValueError(f"batch_size needs a likelihood with one term for each row; {summed} has none.")
    return replace(call, batch=replace(batch, per_row=per_row))


def _log_prob(site: Any) -> Tensor:
    return site["fn"].log_prob(site["value"])
