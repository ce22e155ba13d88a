"""A sample of a model's rows, standing in for very many.

Scaled up, a sample has nearly the curvature of all rows, but its mode is √(rows / sample) posterior deviations
off. So it is anchored: a linear term gives it the value and the gradient of all rows at one point. What is then
left of its error, within the posterior, does not grow with the rows.

Maximizing it and anchoring it anew leads to the mode of all rows in a few passes over them (Shamir et al. 2014).
Whatever else it is used for, it is first compared with all rows.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from .._core.batch import Batch
from .._core.isolation import seeded
from .._density.density import BoundModel, LogDensity
from .._density.engine import Adaptive
from .curvature import laplace_covariance, square_root
from .minibatches import in_minibatches
from .optimize import Loop

SEARCHED = 10_000
"""The rows on which the mode is searched for, if there are at least four times as many."""
_PASSES = 8
"""The most that the mode may take. Three bumps took two, each of which cut the distance 15 to 20 times."""
_FAITHFUL = 0.15
"""The error in nats, as a root mean square, that a stand-in may have. Guides that pass their test have more."""


def on_a_sample(bound: BoundModel, seed: int) -> BoundModel | None:
    """The model on ``SEARCHED`` rows; or None, if it has few or cannot be run on some."""
    # A model that was not written for this may fail in any way. If it fails on all rows too, that is raised later.
    with seeded(0), contextlib.suppress(Exception):
        bound.check_minibatches()
        whole = LogDensity.of(bound)
        reads_all = any(function.is_auto or function.zero_mean_over is not None for function in whole.functions)
        if whole.n_rows < 4 * SEARCHED or whole.subsampled or reads_all:
            return None
        batch: Batch | None
        if bound.all_rows:
            sites = LogDensity.of(replace(bound, all_rows=False)).sites.values()
            frames = [frame for site in sites for frame in site["cond_indep_stack"] if frame.vectorized]
            batch = Batch(max(frame.full_size for frame in frames if frame.size < frame.full_size), 0, None)
        else:
            batch = in_minibatches(whole, 16).batch
        if batch is not None and batch.n_rows >= 4 * SEARCHED:
            return replace(bound, batch=replace(batch, rows=_some(batch.n_rows, SEARCHED, seed)))
    return None


def on_all_rows(sample: LogDensity, z: Tensor, may_compile: bool) -> tuple[LogDensity, Tensor | None]:
    """From the density of a sample and its mode to those of all rows.

    There is no mode if the sample is no guide to it, as when spare basis functions have fitted its noise.
    """
    whole = LogDensity.of(replace(sample.bound, batch=None), sample.values(z), jacobian=True)
    uncut = replace(whole, reparams=sample.reparams)
    whole = replace(uncut, rows=sample.bound.batch)
    stand_in = Anchored(sample, whole, z, 0 if may_compile else math.inf)
    # A model that, say, centers its targets is another model on each part of its rows.
    if not math.isclose(stand_in.value, uncut.value(z), rel_tol=whole.rounding, abs_tol=1e-3):
        return uncut, None
    whole.validate(z)
    return whole, _mode_of_all_rows(stand_in)


def _mode_of_all_rows(stand_in: "Anchored") -> Tensor | None:
    sample, z = stand_in.density, stand_in.anchor
    places = torch.arange(len(z), device=z.device)
    places = places if sample.moving is None else places[sample.moving]
    scale = square_root(laplace_covariance(sample, z, stand_in, places))

    def moved(u: Tensor) -> Tensor:
        return stand_in.anchor.index_add(0, places, scale @ u if scale.ndim == 2 else scale * u)

    def whitened(u: Tensor) -> tuple[float, Tensor]:
        value, gradient = stand_in(moved(u))
        return value, gradient[places] @ scale if scale.ndim == 2 else gradient[places] * scale

    for _ in range(_PASSES):
        descent = Loop(whitened, 0.01, 5, lambda *_: False).run(z.new_zeros(len(places)), 200)
        before, z = stand_in.value, moved(descent.point)
        # A draw from the posterior lies half a nat for each number below the mode.
        if descent.losses[0] - descent.losses[-1] < len(places) / 2:
            return z if stand_in.holds_at(z) else None
        stand_in.anchor_at(z)
        if not stand_in.value > before:
            break
    return None


class Anchored(Adaptive):
    """A ``sample``'s density, with the value and the gradient of the ``whole`` at the ``anchor``."""

    def __init__(self, sample: LogDensity, whole: LogDensity, anchor: Tensor, patience: float = 0) -> None:
        super().__init__(sample, patience)
        self.whole = whole
        self.anchor_at(anchor)

    def anchor_at(self, z: Tensor) -> None:
        (self.value, gradient), (seen, slope) = self.whole.value_and_gradient(z), super().__call__(z)
        self.anchor, self._offset, self._tilt = z, self.value - seen, gradient - slope

    def __call__(self, z: Tensor) -> tuple[float, Tensor]:
        value, gradient = super().__call__(z)
        return value + self._offset + float((z - self.anchor) @ self._tilt), gradient + self._tilt

    def is_faithful(self, points: Tensor) -> bool:
        """Whether it has the density of all rows at these points (k, size)."""
        errors = []
        for z in points:
            errors.append(self(z)[0] - self.whole.value(z))
            if not np.square(errors).sum() <= len(points) * _FAITHFUL**2:
                return False
        return True


def stand_ins(whole: LogDensity, anchor: Tensor) -> Iterator[Anchored]:
    """On more and more of its rows, as long as that saves most of the work."""
    size = SEARCHED
    while whole.rows is not None and 3 * size < whole.rows.n_rows:
        yield Anchored(whole.on(_some(whole.rows.n_rows, size, 0)), whole, anchor)
        size *= 4


def _some(n_rows: int, count: int, seed: int) -> np.ndarray:
    return np.sort(np.random.default_rng(seed).choice(n_rows, count, replace=False))
