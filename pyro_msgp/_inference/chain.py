"""One chain of Pyro's NUTS."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from pyro.infer import NUTS
from pyro.infer.mcmc.nuts import _TreeInfo
from torch import Tensor

from .compiled import Differentiated, with_gradient
from .mass import BLOCK, GuidedMassMatrix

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

    Pyro builds the trees and tunes the step size. Only the leapfrog step is replaced, since Pyro's takes the
    gradient by autograd and reports nothing.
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
        self._metric = self.mass_matrix_adapter = GuidedMassMatrix(covariance)
        self._leaves: list[tuple[Tensor, float, float, bool]] = []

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
            self._leaves.clear()
            step_size = self.step_size
            params = self.sample(params)
            statistics = self._statistics(params["z"], step_size)
            yield np.concatenate([[statistics[name] for name in STATISTICS], params["z"].detach().cpu().numpy()])

    def _build_basetree(self, z: Any, r: Any, z_grads: Any, log_slice: Any, direction: Any, start: Any) -> Any:
        step = self.step_size if direction == 1 else -self.step_size
        momentum = r["z"].add(z_grads["z"], alpha=-0.5 * step)
        point = z["z"].add(self._metric.velocity(momentum), alpha=step)
        log_density, gradient = self._log_density(point)
        momentum = momentum.add(gradient, alpha=0.5 * step)
        white = self._metric.whiten(momentum)

        self._first_energy = float(start)
        energy = 0.5 * float(white @ white) - log_density
        error = math.inf if math.isnan(energy) else energy - self._first_energy
        accept, diverging = math.exp(-max(error, 0)), error > self._max_sliced_energy
        self._leaves.append((point, energy, accept, diverging))

        potential, weight, accept_tensor = point.new_tensor([-log_density, -error, accept]).unbind()
        end = {"z": point}, {"z": momentum}, {BLOCK: white}, {"z": -gradient}
        proposal = end[0], potential, end[3]
        return _TreeInfo(*end, *end, *proposal, end[2], weight, False, diverging, accept_tensor, 1)

    def _statistics(self, z: Tensor, step_size: float) -> dict[str, Any]:
        points, energies, accepts, diverging = zip(*self._leaves, strict=True)
        return {
            "diverging": any(diverging),
            "energy": next(
                (e for point, e in zip(points, energies, strict=True) if point is z), self._first_energy
            ),
            "lp": -float(self._fetch_from_cache()[1]),
            "step_size": step_size,
            "tree_depth": len(points).bit_length(),
            "n_steps": len(points),
            "acceptance_rate": sum(accepts) / len(accepts),
        }
