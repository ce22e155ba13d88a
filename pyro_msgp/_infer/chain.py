"""One chain of Pyro's NUTS, with our subtrees and a mass matrix that starts from the curvature."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from pyro.infer import NUTS
from pyro.infer.mcmc.adaptation import BlockMassMatrix
from pyro.infer.mcmc.nuts import _TreeInfo
from torch import Tensor

from .._core.parameter import Values
from .density import Differentiated
from .replay import with_gradient

STATISTICS = {
    "diverging": bool,
    "energy": float,
    "lp": float,
    "step_size": float,
    "tree_depth": int,
    "n_steps": int,
    "acceptance_rate": float,
}
_EARLY_DEPTH = 6
BLOCK = ("z",)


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
    """Grows a subtree by the rules of Pyro's multinomial sampler. The matrices are dense, or diagonals."""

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


class GuidedMassMatrix(BlockMassMatrix):
    """Starts from ``covariance``, and shrinks each window's estimate toward the one before.

    Pyro's own starts from the identity, and needs long windows before a dense estimate has full rank.
    """

    def __init__(self, covariance: Tensor) -> None:
        super().__init__()
        self.covariance = covariance
        self.window: list[Tensor] = []

    def configure(self, mass_matrix_shape: object, adapt_mass_matrix: bool = True, options: object = None) -> None:
        super().configure(mass_matrix_shape, False, options)
        self.inverse_mass_matrix = {BLOCK: self.covariance}

    @property
    def whitener(self) -> Tensor:
        """Takes a momentum to a standard normal."""
        return self._mass_matrix_sqrt_inverse[BLOCK]

    def update(self, z: Values, z_grad: Values) -> None:
        self.window.append(z["z"].detach())

    def end_adaptation(self) -> None:
        draws, self.window = torch.stack(self.window), []
        draws = draws - draws.mean(0)
        dense = self.covariance.ndim == 2
        scatter = draws.mT @ draws if dense else draws.square().sum(0)
        weight = max(5, len(self.covariance)) if dense else 5
        self.covariance = (scatter + weight * self.covariance) / (len(draws) + weight)
        self.inverse_mass_matrix = {BLOCK: self.covariance}


class Chain(NUTS):
    """NUTS on one vector, from a ready gradient, with the statistics that ArviZ expects.

    Pyro doubles the trajectory and tunes the step size. The subtrees are ours, since Pyro's would cost as much
    as the model, and report nothing. The vector is on the CPU, wherever the model is.
    """

    def __init__(
        self, density: Differentiated, covariance: Tensor, target_accept: float, max_tree_depth: int
    ) -> None:
        super().__init__(
            potential_fn=lambda params: -with_gradient(density, params["z"]),
            full_mass=covariance.ndim == 2,
            target_accept_prob=target_accept,
            max_tree_depth=max_tree_depth,
        )
        self._log_density = density
        self._random = np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))
        self._metric = self.mass_matrix_adapter = GuidedMassMatrix(covariance)
        self._energies: list[float] = []
        self._proposals: list[tuple[Tensor, float]] = []

    def run(self, start: Tensor, num_warmup: int, num_samples: int) -> Iterator[np.ndarray]:
        """Every iteration's ``STATISTICS`` followed by its point, warm-up included."""
        self.initial_params = {"z": start}
        # The chain starts near the mode, so it can adapt early; the time saved goes to a steadier step size.
        self._adapter._adapt_start_buffer = self._adapter._adapt_initial_window = max(num_warmup // 20, 5)
        self._adapter._adapt_end_buffer = num_warmup // 4
        self.setup(num_warmup)
        params, depth = self.initial_params, self._max_tree_depth
        for iteration in range(num_warmup + num_samples):
            # Until the metric is fair, long trajectories cost much and teach little.
            self._max_tree_depth = min(depth, _EARLY_DEPTH) if iteration < 0.4 * num_warmup else depth
            self._energies, self._proposals = [], []
            step_size = self.step_size
            params = self.sample(params)
            statistics = self._statistics(params["z"], step_size)
            yield np.concatenate([[statistics[name] for name in STATISTICS], params["z"].detach().numpy()])

    def _build_tree(
        self, z: Values, r: Values, z_grads: Values, log_slice: Tensor, direction: int, depth: int, energy: Tensor
    ) -> _TreeInfo:
        self._first_energy = float(energy)
        grower = Grower(
            lambda point: _on_arrays(self._log_density, point),
            self._metric.covariance.numpy(),
            self._metric.whitener.numpy(),
            self.step_size if direction == 1 else -self.step_size,
            self._first_energy,
            self._max_sliced_energy,
            self._random,
        )
        tree = grower.grow(z["z"].detach().numpy(), r["z"].numpy(), -z_grads["z"].numpy(), depth)
        self._energies += grower.energies

        def end(leaf: Leaf) -> tuple[dict[object, Tensor], ...]:
            point, momentum, white, slope = map(torch.from_numpy, (*leaf[:3], -leaf.gradient))
            return {"z": point}, {"z": momentum}, {BLOCK: white}, {"z": slope}

        # Pyro reads only the far end of a new subtree.
        far, (point, _, _, slope) = end(tree.last), end(tree.proposal)
        self._proposals.append((point["z"], tree.proposal.energy))
        numbers = [-tree.proposal.log_density, tree.log_weight, sum(map(self._acceptance, grower.energies))]
        potential, weight, accept = point["z"].new_tensor(numbers).unbind()
        total = {BLOCK: torch.from_numpy(tree.total_white)}
        ending = tree.turning, tree.diverging, accept, len(grower.energies)
        return _TreeInfo._make([*far, *far, point, potential, slope, total, weight, *ending])

    def _acceptance(self, energy: float) -> float:
        return math.exp(min(self._first_energy - energy, 0))

    def _statistics(self, z: Tensor, step_size: float) -> dict[str, float]:
        steps = len(self._energies)
        return {
            "diverging": max(self._energies) - self._first_energy > self._max_sliced_energy,
            "energy": next((energy for point, energy in self._proposals if point is z), self._first_energy),
            "lp": -float(self._fetch_from_cache()[1]),
            "step_size": step_size,
            "tree_depth": steps.bit_length(),
            "n_steps": steps,
            "acceptance_rate": sum(map(self._acceptance, self._energies)) / steps,
        }


def _on_arrays(density: Differentiated, point: np.ndarray) -> tuple[float, np.ndarray]:
    value, gradient = density(torch.from_numpy(point))
    return value, gradient.numpy()
