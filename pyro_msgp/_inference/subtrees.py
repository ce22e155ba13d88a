"""The subtrees of a NUTS trajectory, on NumPy arrays. The rules are those of Pyro's multinomial sampler."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class Leaf(NamedTuple):
    point: np.ndarray
    momentum: np.ndarray
    white: np.ndarray
    """The momentum in coordinates where it is standard normal."""
    gradient: np.ndarray
    log_density: float
    energy: float


class Tree(NamedTuple):
    first: Leaf
    last: Leaf
    proposal: Leaf
    total_white: np.ndarray
    log_weight: float
    turning: bool
    diverging: bool


@dataclass
class Grower:
    """Takes leapfrog steps in one direction. The two matrices are dense, or the diagonals alone."""

    log_density: Callable[[np.ndarray], tuple[float, np.ndarray]]
    covariance: np.ndarray
    whitener: np.ndarray
    step: float
    first_energy: float
    max_error: float
    random: np.random.Generator
    energies: list[float] = field(default_factory=list)
    """Of every step taken."""

    def grow(self, point: np.ndarray, momentum: np.ndarray, gradient: np.ndarray, depth: int) -> Tree:
        """2 to the power ``depth`` steps, or fewer if they turn back or diverge."""
        if depth == 0:
            leaf = self._leapfrog(point, momentum, gradient)
            error = leaf.energy - self.first_energy
            return Tree(leaf, leaf, leaf, leaf.white, -error, False, error > self.max_error)
        near = self.grow(point, momentum, gradient, depth - 1)
        if near.turning or near.diverging:
            return near
        far = self.grow(near.last.point, near.last.momentum, near.last.gradient, depth - 1)
        log_weight = float(np.logaddexp(near.log_weight, far.log_weight))
        proposal = far.proposal if self.random.random() < math.exp(far.log_weight - log_weight) else near.proposal
        total, ends = near.total_white + far.total_white, (near.first.white, far.last.white)
        turning = far.turning or far.diverging or _is_turning(*ends, total)
        return Tree(near.first, far.last, proposal, total, log_weight, turning, far.diverging)

    def _leapfrog(self, point: np.ndarray, momentum: np.ndarray, gradient: np.ndarray) -> Leaf:
        apply = np.dot if self.covariance.ndim == 2 else np.multiply
        with np.errstate(all="ignore"):
            momentum = momentum + 0.5 * self.step * gradient
            point = point + self.step * apply(self.covariance, momentum)
            log_density, gradient = self.log_density(point)
            momentum = momentum + 0.5 * self.step * gradient
            white = apply(self.whitener, momentum)
            energy = 0.5 * float(white.dot(white)) - log_density
        self.energies.append(math.inf if math.isnan(energy) else energy)
        return Leaf(point, momentum, white, gradient, log_density, self.energies[-1])


def _is_turning(first: np.ndarray, last: np.ndarray, total: np.ndarray) -> bool:
    inner = total - 0.5 * (first + last)
    return bool(first.dot(inner) <= 0 or last.dot(inner) <= 0)
