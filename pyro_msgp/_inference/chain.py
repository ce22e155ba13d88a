"""One chain of Pyro's NUTS."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from pyro.infer import NUTS
from torch import Tensor

from .mass import GuidedMassMatrix


class Chain(NUTS):
    """NUTS on one vector, which also records the statistics that ArviZ expects."""

    def __init__(
        self,
        log_density: Callable[[Tensor], Tensor],
        covariance: Tensor,
        target_accept: float,
        max_tree_depth: int,
    ) -> None:
        def potential(params: dict[str, Tensor]) -> Tensor:
            value = -log_density(params["z"])
            # Pyro takes NaN for a divergence, but would jump to an infinite density.
            return value if value > -math.inf else value * math.nan

        super().__init__(
            potential_fn=potential,
            full_mass=covariance.ndim == 2,
            target_accept_prob=target_accept,
            max_tree_depth=max_tree_depth,
        )
        self.mass_matrix_adapter = GuidedMassMatrix(covariance)
        self._leaves: list[Any] = []

    def run(
        self, start: Tensor, num_warmup: int, num_samples: int
    ) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        """Every iteration's point and statistics, warm-up included."""
        self.initial_params = {"z": start}
        self.setup(num_warmup)
        params = self.initial_params
        for _ in range(num_warmup + num_samples):
            self._leaves.clear()
            step_size = self.step_size
            params = self.sample(params)
            yield params["z"].detach(), self._statistics(params["z"], step_size)

    def _build_basetree(
        self, z: Any, r: Any, z_grads: Any, log_slice: Any, direction: Any, energy: Any
    ) -> Any:
        leaf = super()._build_basetree(z, r, z_grads, log_slice, direction, energy)
        self._leaves.append(leaf)
        self._first_energy = energy
        return leaf

    def _statistics(self, z: Tensor, step_size: float) -> dict[str, Any]:
        leaves = self._leaves
        # A leaf's weight is the energy that the trajectory lost on the way to it.
        loss = next((leaf.weight for leaf in leaves if leaf.z_proposal["z"] is z), 0.0)
        return {
            "diverging": bool(leaves[-1].diverging),
            "energy": float(self._first_energy - loss),
            "lp": -float(self._fetch_from_cache()[1]),
            "step_size": step_size,
            "tree_depth": len(leaves).bit_length(),
            "n_steps": len(leaves),
            "acceptance_rate": float(torch.stack([leaf.sum_accept_probs for leaf in leaves]).mean()),
        }
