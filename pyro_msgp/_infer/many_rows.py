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
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.batch import Batch
from .._core.isolation import seeded
from .._core.parameter import are_equal
from .._density.density import BoundModel, LogDensity
from .._density.engine import Adaptive
from .._native.program import Program
from .._native.recorder import compile_function
from .curvature import Whitened, laplace_covariance, square_root
from .minibatches import in_minibatches
from .optimize import Loop
from .weight_reparam import on_few_rows
from .width_reparam import with_plain_widths

SEARCHED = 10_000
"""The rows on which the mode is searched for, if there are at least four times as many."""
_PASSES = 8
"""The most that the mode may take. Three bumps took two, each of which cut the distance 15 to 20 times."""
COMPARED = 4
"""The draws at which a stand-in is compared with all rows."""
_GUIDING, FAITHFUL = 0.3, 0.15
"""The error in nats that a stand-in may have: to guide draws that are corrected later, and to weigh them. For
three bumps 10,000 rows had about the second, and NUTS rejected 3 to 9% of its draws."""


class Mode(NamedTuple):
    density: LogDensity
    point: Tensor
    stand_in: "Anchored | None" = None
    """The sample that led to it, if one did."""

    def in_plain_coordinates(self) -> "Mode":
        """Those in which a posterior that many rows have pinned down is all but normal. A stand-in has them."""
        return self if self.stand_in else Mode(*with_plain_widths(on_few_rows(self.density), self.point))


def on_samples(bound: BoundModel, seed: int) -> list[BoundModel]:
    """The model on ``SEARCHED`` rows, and on four times as many. There are none if it cannot be run on some."""
    # A model that was not written for this may fail in any way. If it fails on all rows too, that is raised later.
    with seeded(0), contextlib.suppress(Exception):
        bound.check_minibatches()
        whole = LogDensity.of(bound)
        reads_all = any(function.is_auto or function.zero_mean_over is not None for function in whole.functions)
        if whole.n_rows < 4 * SEARCHED or whole.subsampled or reads_all:
            return []
        batch: Batch | None
        if bound.all_rows:
            sites = LogDensity.of(replace(bound, all_rows=False)).sites.values()
            frames = [frame for site in sites for frame in site["cond_indep_stack"] if frame.vectorized]
            batch = Batch(max(frame.full_size for frame in frames if frame.size < frame.full_size), 0, None)
        else:
            batch = in_minibatches(whole, 16).batch
        assert batch is not None
        sizes = [size for size in (SEARCHED, 4 * SEARCHED) if 4 * size <= batch.n_rows]
        return [replace(bound, batch=replace(batch, rows=_some(batch.n_rows, size, seed))) for size in sizes]
    return []


def in_parts(whole: LogDensity, rows: Batch | None, z: Tensor) -> LogDensity:
    """The density, to be taken a part at a time if at ``z`` that changes nothing.

    It would for a model that centers its targets, say, or that takes the bound of a prior from them.
    """
    parted = replace(whole, rows=rows)
    with contextlib.suppress(Exception):  # As above.
        if rows is not None and are_equal(parted.values(z), whole.values(z)):
            rounding = 1e-3 + 10 * whole.rounding * math.sqrt(rows.n_rows)
            if math.isclose(parted.value(z), whole.value(z), rel_tol=1e-11, abs_tol=rounding):
                return parted
    return whole


def on_all_rows(of_sample: Mode, may_compile: bool) -> Mode | None:
    """From the mode of a sample to that of all rows.

    It is None if the sample is no guide to them, as when spare basis functions have fitted its noise.
    """
    sample, z, _ = of_sample.in_plain_coordinates()
    whole = LogDensity.of(replace(sample.bound, batch=None), sample.values(z), jacobian=True)
    whole = in_parts(replace(whole, reparams=sample.reparams), sample.bound.batch, z)
    whole.validate(z)
    stand_in = Anchored(sample.holding([]), whole, z, 0 if may_compile else math.inf)
    places = torch.arange(len(z), device=z.device)
    places = places if sample.moving is None else places[sample.moving]
    scale = square_root(laplace_covariance(sample, z, stand_in, places))
    for _ in range(_PASSES):
        coordinates = Whitened(stand_in, z, places, scale)
        descent = Loop(coordinates, 0.01, 5, lambda *_: False).run(z.new_zeros(len(places)), 200)
        before, z = stand_in.value, coordinates.point(descent.point)
        # A draw from the posterior lies half a nat for each number below the mode.
        if descent.losses[0] - descent.losses[-1] < len(places) / 2:
            return Mode(whole, z, stand_in) if stand_in.holds_at(z) else None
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

    def as_program(self) -> Program:
        return compile_function(
            lambda z: self.density(z) + self._offset + (z - self.anchor) @ self._tilt, self.anchor
        )

    def is_within(self, nats: float, points: Tensor) -> bool:
        """Whether its error at these points (k, size) is so small, as a root mean square."""
        errors = []
        for z in points:
            errors.append(self(z)[0] - self.whole.value(z))
            if not np.square(errors).sum() <= len(points) * nats**2:
                return False
        return True


def stand_ins(mode: Mode) -> Iterator[Anchored]:
    """From the one that it has, on more and more rows, as long as that saves most of the work."""
    (whole, z, stand_in), size = mode, SEARCHED if mode.stand_in is None else mode.stand_in.density.n_rows
    while whole.rows is not None and 3 * size < whole.rows.n_rows:
        yield stand_in or Anchored(whole.on(_some(whole.rows.n_rows, size, 0)), whole, z)
        stand_in, size = None, 4 * size


def guiding_stand_in(mode: Mode) -> tuple[Anchored, Tensor] | None:
    """The least that is near all rows at draws from Laplace's approximation, and the covariance of that."""
    for stand_in in stand_ins(mode):
        covariance = laplace_covariance(mode.density, mode.point, stand_in)
        scale, noise = square_root(covariance), torch.randn_like(mode.point.expand(COMPARED, -1))
        if stand_in.is_within(_GUIDING, mode.point + (noise @ scale.mT if scale.ndim == 2 else noise * scale)):
            return stand_in, covariance
    return None


def _some(n_rows: int, count: int, seed: int) -> np.ndarray:
    return np.sort(np.random.default_rng(seed).choice(n_rows, count, replace=False))
