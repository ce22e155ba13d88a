"""One chain of Pyro's NUTS."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pyro.infer import NUTS
from pyro.infer.mcmc.nuts import _TreeInfo
from torch import Tensor

from .compiled import Differentiated, with_gradient
from .mass import BLOCK, GuidedMassMatrix
from .subtrees import Grower, Leaf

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


class Chain(NUTS):
    """NUTS on one vector, from a ready gradient, with the statistics that ArviZ expects.

    Pyro doubles the trajectory and tunes the step size. The subtrees are ours, since Pyro's would cost as much
    as the model, and report nothing. The vector is on the CPU, wherever the model is.
    """

    def __init__(
        self, log_density: Differentiated, covariance: Tensor, target_accept: float, max_tree_depth: int
    ) -> None:
        super().__init__(
            potential_fn=lambda params: -with_gradient(log_density, params["z"]),
            full_mass=covariance.ndim == 2,
            target_accept_prob=target_accept,
            max_tree_depth=max_tree_depth,
        )
        self._log_density = log_density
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
        self, z: Any, r: Any, z_grads: Any, log_slice: Any, direction: int, depth: int, energy: Any
    ) -> Any:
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

        def end(leaf: Leaf) -> tuple[dict[Any, Tensor], ...]:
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

    def _statistics(self, z: Tensor, step_size: float) -> dict[str, Any]:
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


def _on_arrays(log_density: Differentiated, point: np.ndarray) -> tuple[float, np.ndarray]:
    value, gradient = log_density(torch.from_numpy(point))
    return value, gradient.numpy()
