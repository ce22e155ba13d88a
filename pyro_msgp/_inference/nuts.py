"""The No-U-Turn sampler."""

import warnings
from collections.abc import Callable, Iterable, Mapping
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
from .chain import STATISTICS, Chain
from .compiled import Differentiated, compiled, interpreted, repays_compiling
from .convergence import judge_result, warn_not_converged
from .draws import values_at
from .isolation import isolated, stored_params
from .mass import laplace_covariance
from .mode import find_mode
from .parallel import run_jobs
from .progress import progress_bar
from .result import Result
from .target import Call, Target

MAX_DRAWN = 5 * 10**8
"""The limit on chains × iterations × latent numbers."""

_STEPS = 15
"""Of a typical iteration."""


def run_nuts(
    model: Callable[..., Any],
    *args: Any,
    num_chains: int = 4,
    num_samples: int = 1000,
    num_warmup: int = 400,
    init: Mapping[str, Any] | Result | None = None,
    target_accept: float = 0.92,
    max_tree_depth: int = 10,
    n_jobs: int | None = None,
    random_state: Any = None,
    verbose: bool | None = None,
    **kwargs: Any,
) -> Result:
    """Sample the posterior of ``model(*args, **kwargs)`` with Pyro's NUTS.

    The chains start dispersed around the mode, with a dense mass matrix from the curvature there. A run that
    ``diagnose`` finds fault with gives a ``ConvergenceWarning``. An interrupt returns the draws so far.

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
        target, mode = find_mode(Call(model, args, kwargs), init, seed, verbose=verbose, for_sampling=True)
        target.require_all_rows("run_nuts")
        if not target.blocks:
            # Everything is fixed or integrated out, so the draws are exact.
            return Result("nuts", target, {}, later_seed, shape=(num_chains, num_samples))

        if num_chains * (num_warmup + num_samples) * len(mode.point) > MAX_DRAWN:
            raise ValueError(
                f"chains × iterations × {len(mode.point)} latent numbers may be at most {MAX_DRAWN:,}."
            )
        covariance = laplace_covariance(target, mode.point).cpu()
        log_density = _log_density(target, mode.point, covariance, num_chains * (num_warmup + num_samples))
        lengths, store = (num_warmup, num_samples), stored_params(target.param_names)
        plan = _Plan(log_density, store, mode.point.cpu(), covariance, *lengths, target_accept, max_tree_depth)
        if n_jobs is None:
            n_jobs = -1 if mode.point.device.type == "cpu" else 1
        shape = (num_warmup + num_samples, len(STATISTICS) + len(mode.point))
        with progress_bar("NUTS", num_chains * shape[0], verbose) as bar:
            jobs = [partial(plan.run, seed) for seed in seeds]
            chains = run_jobs(jobs, shape, min(joblib.effective_n_jobs(n_jobs), num_chains), bar)
        rows = _of_equal_length([chain[num_warmup:] for chain in chains], num_samples)

        stats: dict[str, np.ndarray] = {
            name: rows[..., k].astype(kind) for k, (name, kind) in enumerate(STATISTICS.items())
        }
        points = torch.from_numpy(rows[..., len(STATISTICS) :]).flatten(0, 1).to(mode.point)
        latent = values_at(target, points)
        result = Result("nuts", target, latent, later_seed, shape=rows.shape[:2], stats=stats)
    result._interrupted = rows.shape[:2] != (num_chains, num_samples)
    diagnosis = judge_result(result)
    if not diagnosis.ok:
        warn_not_converged(str(diagnosis))
    return result


@dataclass(frozen=True)
class _Plan:
    """All that a worker needs to run a chain."""

    log_density: Differentiated
    store: Any
    mode: Tensor
    covariance: Tensor
    num_warmup: int
    num_samples: int
    target_accept: float
    max_tree_depth: int

    def run(self, seed: int, write: Callable[[Iterable[np.ndarray]], None]) -> None:
        # Without validation, a parameter that overflows is a divergence and not an exception.
        with isolated(seed, self.store), pyro.validation_enabled(False):
            start = dispersed_start(self.log_density, self.mode, self.covariance)
            chain = Chain(self.log_density, self.covariance, self.target_accept, self.max_tree_depth)
            write(chain.run(start, self.num_warmup, self.num_samples))


def _log_density(target: Target, mode: Tensor, covariance: Tensor, iterations: int) -> Differentiated:
    """The sampler's density, of a vector on the CPU."""

    def function(z: Tensor) -> Tensor:
        return target.log_density(z.to(mode), jacobian=True)

    plain = interpreted(function)
    if not repays_compiling(target, _STEPS * iterations):
        return plain
    with pyro.validation_enabled(False):
        return compiled(function, mode, dispersed_start(plain, mode, covariance)) or plain


def dispersed_start(log_density: Differentiated, mode: Tensor, covariance: Tensor) -> Tensor:
    """A draw from twice the width of the Laplace approximation, so that R-hat has something to detect."""
    noise = torch.randn_like(mode)
    offset = 2 * (torch.linalg.cholesky(covariance) @ noise if covariance.ndim == 2 else covariance.sqrt() * noise)
    # Where the posterior is a curved ridge, a straight line leaves it; come back until the density is fair.
    lowest = log_density(mode)[0] - 3 * len(mode) - 10
    for _ in range(50):
        if log_density(mode + offset)[0] > lowest:
            break
        offset = 0.7 * offset
    return mode + offset


def _of_equal_length(chains: list[np.ndarray], wanted: int) -> np.ndarray:
    """The chains as one array. Of interrupted ones, take those and that length which keep the most draws."""
    lengths = [len(chain) for chain in chains]
    length = max(sorted(lengths), key=lambda n: n * sum(other >= n for other in lengths))
    if length == 0:
        raise KeyboardInterrupt("NUTS was interrupted during warm-up, before its first draw.")
    kept = np.stack([chain[:length] for chain in chains if len(chain) >= length])
    if min(lengths) < wanted:
        warnings.warn(
            f"NUTS was interrupted when its chains had {lengths} of {wanted} draws. The result holds "
            f"{len(kept)} chain(s) of {length}.",
            stacklevel=3,
        )
    return kept
