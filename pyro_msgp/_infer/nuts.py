"""The No-U-Turn sampler."""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .._core.isolation import RandomState, isolated, spawn_seeds
from .._native.sampler import N_STATISTICS, STATISTICS
from .._native.tape import NotCompilable
from .._runtime.checks import one_of, whole_number
from .bound import bind
from .chain import Settings
from .curvature import laplace_covariance
from .density import Differentiated, LogDensity, Model
from .draws import values_at
from .engine import ENGINES, Compiled, is_small
from .map import Starts, find_mode
from .optimize import one_blas_thread
from .progress import progress_bar, warn_not_converged
from .result import Result
from .workers import count_workers, in_processes, in_threads, of_equal_length

MAX_DRAWN = 5 * 10**8
"""The limit on chains × iterations × latent numbers."""
_CHECKS = 12


def run_nuts(
    model: Model,
    *args: object,
    num_chains: int = 4,
    num_samples: int = 1000,
    num_warmup: int = 400,
    init: Starts = None,
    target_accept: float = 0.92,
    max_tree_depth: int = 10,
    engine: str = "auto",
    n_jobs: int | None = None,
    random_state: RandomState = None,
    verbose: bool | None = None,
    **kwargs: object,
) -> Result:
    """Sample the posterior of a Pyro model with NUTS.

    The chains start dispersed around the mode, with a dense mass matrix from the curvature there. A run that
    has not converged gives a ``ConvergenceWarning``. An interrupt returns the draws so far.

    Args:
        model, args, kwargs: The model, which is called as ``model(*args, **kwargs)``.
        num_chains: The number of independent chains.
        num_samples, num_warmup: The iterations of each chain that are kept, and that tune the sampler.
        init: Where the search for the mode starts; see ``run_map``.
        target_accept: Raise it toward 1 for smaller steps and fewer divergences.
        max_tree_depth: An iteration takes fewer than 2 to this power leapfrog steps.
        engine: "native" compiles the model to machine code, and raises a ``ValueError`` if it cannot. "torch"
            runs it as written. "auto" compiles, unless the model is large or on a GPU; if that fails, it warns
            and runs in torch.
        n_jobs: How many chains run at once. By default one for each core, or one on a GPU. The draws are the same.
        random_state, verbose: As for ``run_map``. Each chain gets an independent seed.

    Returns:
        A ``Result`` whose samples have the shape (num_chains · num_samples, ...).

    Example:
        >>> model = MultiscaleModel(X, 1)
        >>> result = run_nuts(model, X, y, num_chains=1, num_warmup=30, num_samples=30, random_state=0)
        >>> result.samples["sigma"].shape
        torch.Size([30, 1, 1])
    """
    num_chains, num_samples = whole_number("num_chains", num_chains), whole_number("num_samples", num_samples)
    num_warmup = whole_number("num_warmup", num_warmup, 0)
    max_tree_depth = whole_number("max_tree_depth", max_tree_depth)
    engine = one_of("engine", engine, ENGINES)
    if not 0 < target_accept < 1:
        raise ValueError(f"target_accept must lie between 0 and 1; got {target_accept!r}.")
    seed, later_seed, *seeds = spawn_seeds(random_state, 2 + num_chains)
    with isolated(seed), one_blas_thread():
        density, mode = find_mode(bind(model, args, kwargs), init, seed, verbose, may_compile=engine != "torch")
        density.require_all_rows("run_nuts")
        if not density.blocks:
            # Everything is fixed or integrated out, so the draws are exact.
            return Result.collect("nuts", density, {}, later_seed, (num_chains, num_samples))

        if num_chains * (num_warmup + num_samples) * len(mode) > MAX_DRAWN:
            raise ValueError(f"chains × iterations × {len(mode)} latent numbers may be at most {MAX_DRAWN:,}.")
        workers = count_workers(n_jobs, num_chains, mode.device.type == "cpu")
        settings = partial(
            Settings,
            num_warmup=num_warmup,
            num_samples=num_samples,
            target_accept=target_accept,
            max_tree_depth=max_tree_depth,
        )

        def run(runner: Callable[..., list[np.ndarray]], settings: Settings) -> np.ndarray:
            with progress_bar("NUTS", num_chains * (num_warmup + num_samples), verbose) as bar:
                chains = runner(settings, seeds, workers, bar)
            return of_equal_length([chain[num_warmup:] for chain in chains], num_samples)

        rows, engine = _sample(density, mode, engine, settings, run)
        stats: dict[str, np.ndarray] = {
            name: rows[..., k].astype(kind) for k, (name, kind) in enumerate(STATISTICS.items())
        }
        points = torch.from_numpy(rows[..., N_STATISTICS:]).flatten(0, 1).to(mode)
        kept, latent = (len(rows), rows.shape[1]), values_at(density, points)
        interrupted = kept != (num_chains, num_samples)
        result = Result.collect(
            "nuts", density, latent, later_seed, kept, stats=stats, interrupted=interrupted, engine=engine
        )
    convergence = result.convergence()
    result.diagnosis = convergence.with_findings(result.findings)
    if not convergence.ok:
        warn_not_converged(str(result.diagnosis))
    return result


def _sample(
    density: LogDensity,
    mode: Tensor,
    engine: str,
    settings: Callable[..., Settings],
    run: Callable[..., np.ndarray],
) -> tuple[np.ndarray, str]:
    """The kept rows (chains, draws, ...), and the engine that made them."""

    def tuned(evaluate: Differentiated) -> Settings:
        covariance = laplace_covariance(density, mode, evaluate).cpu()
        scale = torch.linalg.cholesky(covariance).contiguous() if covariance.ndim == 2 else covariance.sqrt()
        return settings(mode.cpu().numpy(), scale.numpy())

    if engine == "native" or (engine == "auto" and is_small(density)):
        try:
            compiled = Compiled.of(density, mode)
            rows = run(partial(in_threads, compiled.program), tuned(compiled))
            compiled.check(torch.from_numpy(_spread_over(rows[..., N_STATISTICS:].reshape(-1, len(mode)))))
            return rows, "native"
        except NotCompilable as reason:
            if engine == "native":
                raise ValueError(f"The model cannot be compiled: {reason}.") from None
            warnings.warn(
                f"The model runs in torch, much more slowly, since {reason}. To accept that, pass engine='torch'.",
                stacklevel=3,
            )
    return run(partial(in_processes, density), tuned(density.value_and_gradient)), "torch"


def _spread_over(points: np.ndarray) -> np.ndarray:
    """A few from across the run, and the farthest out, where a recording is the likeliest to be wrong."""
    distances = (points - points.mean(0)) / (points.std(0) + 1e-300)
    extremes = np.abs(distances).max(1).argsort()[-_CHECKS:]
    return points[np.union1d(np.linspace(0, len(points) - 1, _CHECKS).astype(int), extremes)]
