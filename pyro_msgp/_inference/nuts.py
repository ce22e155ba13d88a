"""The No-U-Turn sampler."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import joblib
import numpy as np
import pyro
import torch
from torch import Tensor

from .._numpy.arguments import whole_number
from .._pyro.randomness import spawn_seeds
from .chain import Chain
from .draws import Values, complete, stack
from .isolation import isolated
from .lbfgs import value_and_gradient
from .map import MAX_ITER
from .mass import laplace_covariance
from .mode import find_mode
from .parallel import run_jobs
from .progress import progress_bar
from .result import Result
from .target import Call, Target


def run_nuts(
    model: Callable[..., Any],
    *args: Any,
    num_chains: int = 4,
    num_samples: int = 500,
    num_warmup: int = 500,
    init: Mapping[str, Any] | None = None,
    target_accept: float = 0.8,
    max_tree_depth: int = 10,
    n_jobs: int | None = None,
    random_state: Any = None,
    verbose: bool | None = None,
    **kwargs: Any,
) -> Result:
    """Sample the posterior of ``model(*args, **kwargs)`` with Pyro's NUTS.

    The chains start dispersed around the mode, with a dense mass matrix from the curvature there.

    Args:
        num_samples, num_warmup: The iterations of each chain that are kept, and that tune the sampler.
        init: Where the search for the mode starts; see ``run_map``.
        target_accept: Raise it toward 1 for smaller steps and fewer divergences.
        max_tree_depth: An iteration takes fewer than 2 to this power leapfrog steps.
        n_jobs: Worker processes. By default one for each core, or none on a GPU.
        random_state, verbose: As for ``run_map``. Each chain gets an independent seed.
    """
    num_chains, num_samples = whole_number("num_chains", num_chains), whole_number("num_samples", num_samples)
    num_warmup = whole_number("num_warmup", num_warmup, 0)
    max_tree_depth = whole_number("max_tree_depth", max_tree_depth)
    if not 0 < target_accept < 1:
        raise ValueError(f"target_accept must lie between 0 and 1; got {target_accept!r}.")
    seed, later_seed, *seeds = spawn_seeds(random_state, 2 + num_chains)
    with isolated(seed):
        target, mode = find_mode(
            Call(model, args, kwargs), init, seed, max_iter=MAX_ITER, verbose=verbose, for_sampling=True
        )
        target.require_all_rows("run_nuts")
        if n_jobs is None:
            n_jobs = -1 if target.start.device.type == "cpu" and target.blocks else 1
        covariance = None
        if target.blocks:
            coarsest = max(torch.finfo(block.dtype).eps for block in target.blocks.values())
            with pyro.validation_enabled(False):
                covariance = laplace_covariance(
                    partial(target.log_density, jacobian=True), mode.point, coarsest**0.35
                )
        store = pyro.get_param_store().get_state()
        plan = _Plan(
            target, store, mode.point, covariance, num_warmup, num_samples, target_accept, max_tree_depth
        )
        with progress_bar("NUTS", num_chains * (num_warmup + num_samples), verbose) as bar:
            jobs = [partial(plan.run, seed) for seed in seeds]
            chains = run_jobs(jobs, min(joblib.effective_n_jobs(n_jobs), num_chains), bar)
        stats = {key: np.array([[row[key] for row in rows] for _, rows in chains]) for key in chains[0][1][0]}
        return Result("nuts", target, stack(draws for draws, _ in chains), later_seed, stats=stats)


@dataclass(frozen=True)
class _Plan:
    """All that a worker needs to run a chain."""

    target: Target
    store: Any
    mode: Tensor
    covariance: Tensor | None
    num_warmup: int
    num_samples: int
    target_accept: float
    max_tree_depth: int

    def run(self, seed: int, tick: Callable[[], None]) -> tuple[Values, list[dict[str, Any]]]:
        target = self.target
        # Without validation, a parameter that overflows is a divergence and not an exception.
        with isolated(seed, self.store), pyro.validation_enabled(False):
            if self.covariance is None:
                return stack(complete(target, {}) for _ in range(self.num_samples)), [{}]
            log_density = partial(target.log_density, jacobian=True)
            chain = Chain(log_density, self.covariance, self.target_accept, self.max_tree_depth)
            start = _dispersed(log_density, self.mode, self.covariance)
            draws, stats = [], []
            for step, (z, statistics) in enumerate(chain.run(start, self.num_warmup, self.num_samples)):
                if step >= self.num_warmup:
                    draws.append(complete(target, target.values(z)))
                    stats.append(statistics)
                tick()
        return stack(draws), stats


def _dispersed(log_density: Callable[[Tensor], Tensor], mode: Tensor, covariance: Tensor) -> Tensor:
    """A draw from twice the width of the Laplace approximation, so that R-hat has something to detect."""
    noise = torch.randn_like(mode)
    offset = 2 * (
        torch.linalg.cholesky(covariance) @ noise if covariance.ndim == 2 else covariance.sqrt() * noise
    )
    # Where the posterior is a curved ridge, a straight line leaves it; come back until the density is fair.
    lowest = log_density(mode).item() - 10 * len(mode) - 10
    for _ in range(50):
        evaluation = value_and_gradient(log_density, mode + offset)
        if evaluation and evaluation[0] > lowest:
            break
        offset = 0.7 * offset
    return mode + offset
