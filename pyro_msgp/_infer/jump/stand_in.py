"""A Gaussian that stands in for the rest of a model, as a density over one function's values v.

It is the model's own slope and curvature around the mean of v in the warm-up. It follows the model's other numbers
from draw to draw, but not v itself, so it only proposes, and the sampler stays exact.

Some of those numbers act like more weights: an intercept θ enters as v + θ·1, and a covariate's slope as v + θ·x.
Held still, they would hinder every move that changes the function's level. So they become fixed columns.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .walker import Walker

Gradient = Callable[[np.ndarray], np.ndarray]

_MOST_LINEAR, _MOST_TRIED = 16, 500
_NUDGE = 1e-3
"""Of a typical change, for differences of gradients."""
_MEMORY = 50
"""The draws that the mean of v is over, late in the warm-up."""


class Linear(NamedTuple):
    """A number of the model that moves one output's values by ``column`` times itself."""

    place: int
    column: np.ndarray
    step: float


def linear_numbers(
    gradient: Gradient, z: np.ndarray, places: np.ndarray, size: float, others: np.ndarray, steps: np.ndarray
) -> list[Linear]:
    """For one output, whose values are at ``places`` and of about this ``size``. ``others`` have typical
    ``steps``."""
    random, linear = np.random.default_rng(0), []
    elsewhere = z.copy()
    elsewhere[others] += steps * random.standard_normal(len(others))
    signs = random.choice([-1.0, 1.0], len(places))
    curvatures = [_change(gradient, each, places, _NUDGE * size * signs)[places] for each in (z, elsewhere)]
    here, there = (curvature / (-_NUDGE * size * signs) for curvature in curvatures)
    for place, step in list(zip(others, _NUDGE * steps, strict=True))[:_MOST_TRIED]:
        coupling = -_change(gradient, z, place, step) / step
        column = _ratio(coupling[places], here)
        # Its own curvature is that of its column, plus a prior's that is the smaller part.
        if 0.5 * abs(coupling[place]) < abs(column**2 @ here) < 1.05 * abs(coupling[place]):
            again = _ratio(-_change(gradient, elsewhere, place, step)[places] / step, there)
            if np.abs(again - column) @ np.abs(here) < 0.01 * np.abs(column) @ np.abs(here):
                linear.append(Linear(int(place), column, float(step)))
    return sorted(linear, key=lambda each: -np.count_nonzero(each.column))[:_MOST_LINEAR]


class StandIn:
    """It keeps a walker's outputs up to date. ``places`` (outputs, n) are in the order of the space's rows."""

    def __init__(self, walker: Walker, places: np.ndarray, linear: list[list[Linear]], size: float, z: np.ndarray):
        self.outputs, self.places, self.linear, self.size = (
            walker.chain.outputs,
            places[:, walker.order],
            linear,
            size,
        )
        self.first = walker.chain.n_own_fixed
        """The number of its first fixed column."""
        for output, place, numbers in zip(self.outputs, self.places, linear, strict=True):
            output.places[:] = place
            for j, number in enumerate(numbers, self.first):
                output.fixed_places[j], output.fixed[j] = number.place, number.column[walker.order]
        self.moved = np.array([*self.places.ravel(), *(number.place for each in linear for number in each)])
        self.mean, self.variance, self.count = z[self.moved], np.full(len(self.moved), (0.1 * size) ** 2), 0
        # With random signs, one difference finds each row's own curvature even where rows are coupled.
        self.signs = np.random.default_rng(0).choice([-1.0, 1.0], self.places.shape)

    def learn(self, z: np.ndarray, settling: bool) -> None:
        """From a draw of the warm-up. While that is ``settling``, only the last one counts."""
        self.count = 0 if settling else self.count + 1
        rate, change = 1 / min(1 + self.count, _MEMORY), z[self.moved] - self.mean
        self.mean += rate * change
        if not settling:
            self.variance += rate * (change**2 * (1 - rate) - self.variance)

    def follow(self, gradient: Gradient, z: np.ndarray, settling: bool) -> None:
        """Take the model's other numbers from z."""
        center = z.copy()
        center[self.moved] = self.mean
        spreads = np.sqrt(self.variance[: self.places.size]).reshape(self.places.shape) + _NUDGE**2 * self.size
        for output, places, offsets, numbers in zip(
            self.outputs, self.places, spreads * self.signs, self.linear, strict=True
        ):
            # A secant over the posterior's own spread suits it better than a tangent would.
            up, down = (_moved(gradient, center, places, side * offsets) for side in (1, -1))
            slope, curvature = (up + down) / 2, ((down - up)[places] / (2 * offsets)).clip(min=0)
            if settling:
                # Far from the posterior, a full Newton step can overshoot by orders of magnitude.
                curvature = np.maximum(curvature, np.abs(slope[places]) / (3 * self.size))
            output.precisions[:], output.shifts[:] = curvature, slope[places] + curvature * center[places]
            for j, (place, _, step) in enumerate(numbers, self.first):
                column, change = output.fixed[j], _change(gradient, center, place, step) / step
                # What its column does not explain of its slope and curvature is its prior's.
                output.fixed_shifts[j] = slope[place] - column @ slope[places]
                least = 1e-8 * (column**2 @ curvature) + 1e-8 * (_NUDGE / step) ** 2
                output.fixed_precisions[j] = max(column @ change[places] - change[place], least)
                output.fixed_origins[j], output.weights[j] = center[place], z[place] - center[place]


def _moved(gradient: Gradient, z: np.ndarray, places: np.ndarray | int, offsets: np.ndarray | float) -> np.ndarray:
    moved = z.copy()
    moved[places] += offsets
    return gradient(moved)


def _change(
    gradient: Gradient, z: np.ndarray, places: np.ndarray | int, offsets: np.ndarray | float
) -> np.ndarray:
    return (_moved(gradient, z, places, offsets) - _moved(gradient, z, places, -offsets)) / 2


def _ratio(coupling: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """Zero on rows without curvature, such as the events of a point process."""
    curved = np.abs(curvature) > 1e-9 * np.abs(curvature).max()
    return np.where(curved, coupling / np.where(curved, curvature, 1), 0)
