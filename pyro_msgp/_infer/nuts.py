"""The No-U-Turn sampler."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from .._core.isolation import RandomState, isolated, spawn_seeds
from .._core.parameter import Values
from .._density.density import BoundModel, Differentiated, LogDensity, Model
from .._density.draws import values_at
from .._density.engine import ENGINES, Compiled, fall_back, suits_native_code
from .._model.function_prior import FunctionPrior
from .._native.marks import NotCompilable
from .._native.sampler import LP, N_STATISTICS, STATISTICS
from .._report.judging import convergence_of, findings_of, remarks_of
from .._report.result import HoldsResult, Result
from .._rkhs.features import INTERCEPT
from .._runtime.checks import one_of, whole_number
from .bound import bind
from .chain import RunLength, Settings
from .curvature import laplace_covariance, square_root
from .jump import chains
from .jump.driver import run_jumps
from .lockstep import in_lockstep
from .many_rows import Mode, guiding_stand_in
from .map import Starts, candidate_inits, find_mode
from .optimize import one_blas_thread
from .progress import deadline_after, progress_bar, warn_not_converged
from .weight_reparam import MANY_FOR_SAMPLING
from .workers import count_workers, in_processes, in_threads, most_draws

_CHECKS = 12
_DEEPEST = 30
"""A billion steps for one draw."""


NUM_WARMUP, NUM_SAMPLES = 400, 1000


def run_nuts(
    model: Model,
    *args: object,
    num_chains: int = 4,
    num_samples: int | None = None,
    num_warmup: int | None = None,
    init: Starts = None,
    target_accept: float = 0.92,
    max_tree_depth: int = 10,
    engine: str = "auto",
    time_limit: float | None = None,
    n_jobs: int | None = None,
    random_state: RandomState = None,
    verbose: bool | None = None,
    **kwargs: object,
) -> Result:
    """Sample the posterior of a Pyro model with NUTS.

    The chains start dispersed around the mode, with a dense mass matrix from the curvature there. A run that
    has not converged gives a ``ConvergenceWarning``. An interrupt returns the draws so far.

    From 40,000 rows on, a sample of them may guide the trajectories. All rows still accept or reject each draw.

    A function with ``n_basis="auto"`` is sampled by reversible jumps, in turn with NUTS for the other sites.

    Args:
        model, args, kwargs: The model, which is called as ``model(*args, **kwargs)``.
        num_chains: The number of independent chains.
        num_samples, num_warmup: The iterations of each chain that are kept, and that tune the sampler. By default
            1,000 and 400; or with jumps 500 and 250, and up to four times as many, thinned, if the diagnosis
            fails.
        init: Where the search for the mode starts; see ``run_map``.
        target_accept: Raise it toward 1 for smaller steps and fewer divergences.
        max_tree_depth: An iteration takes fewer than 2 to this power leapfrog steps.
        engine: "native" compiles the model to machine code, and raises a ``ValueError`` if it cannot. "torch"
            runs it as written. "auto" compiles, unless the model is huge or on a GPU; if that fails, it warns
            and runs in torch.
        time_limit: In seconds. Chains that reach it end early, with a warning. Collecting their draws takes
            longer.
        n_jobs: How many chains run at once. By default one for each core; the draws are the same. On a GPU they
            all do by default, as one batch.
        random_state, verbose: As for ``run_map``. Each chain gets an independent seed.

    Returns:
        A ``Result`` whose samples have the shape (num_chains · num_samples, ...).

    Example:
        >>> model = MultiscaleModel(X, 1)
        >>> result = run_nuts(model, X, y, num_chains=1, num_warmup=30, num_samples=30, random_state=0)
        >>> result.samples["sigma"].shape
        torch.Size([30, 1, 1])
    """
    engine, deadline = one_of("engine", engine, ENGINES), deadline_after(time_limit)
    if not 0 < target_accept < 1:
        raise ValueError(f"target_accept must lie between 0 and 1; got {target_accept!r}.")
    if whole_number("max_tree_depth", max_tree_depth) > _DEEPEST:
        raise ValueError(f"max_tree_depth may be at most {_DEEPEST}; got {max_tree_depth}.")
    RunLength(num_chains, 0, 1)
    bound, (seed, later_seed, *seeds) = bind(model, args, kwargs), spawn_seeds(random_state, 2 + num_chains)
    with isolated(seed), one_blas_thread():
        auto = bound.auto_functions()
        warmup, samples = (chains.NUM_WARMUP, chains.NUM_SAMPLES) if auto else (NUM_WARMUP, NUM_SAMPLES)
        length = RunLength(
            num_chains,
            warmup if num_warmup is None else num_warmup,
            samples if num_samples is None else num_samples,
        )
        settings = Settings(
            np.zeros(0), np.zeros(0), length.num_warmup, length.num_samples, target_accept, max_tree_depth
        )
        if auto:
            may_grow = num_warmup is None and num_samples is None
            run = chains.Run(length, later_seed, n_jobs, verbose, may_grow=may_grow, deadline=deadline)
            result = run_jumps(bound.prepared(True), auto, run, settings, engine, _other_sites(init, bound, auto))
        else:
            mode = find_mode(bound, init, seed, verbose, may_compile=engine != "torch")
            mode = mode.in_plain_coordinates() if mode.density.n_rows >= MANY_FOR_SAMPLING else mode
            density = mode.density
            density.require_all_rows("run_nuts")
            length.require_room(density.numbers_of_a_draw)
            if not density.blocks:
                # Everything is fixed or integrated out, so the draws are exact.
                return Result.collect("nuts", density, {}, later_seed, (num_chains, length.num_samples))
            as_batch = n_jobs is None and density.device.type != "cpu"
            workers = num_chains if as_batch else count_workers(n_jobs, num_chains)

            def run_with(runner: Callable[..., list[np.ndarray]], tuned: Settings) -> np.ndarray:
                # Chains that wait for a core must get their share of the time too.
                seconds = (deadline - time.monotonic()) / math.ceil(num_chains / workers)
                with progress_bar("NUTS", num_chains * (length.num_warmup + length.num_samples), verbose) as bar:
                    sampled = runner(replace(tuned, seconds=seconds), seeds, workers, bar)
                return _of_equal_length(sampled, length, is_late=time.monotonic() > deadline - seconds / 2)

            rows, engine = _sample(mode, engine, settings, run_with, in_lockstep if as_batch else in_processes)
            is_short = rows.shape[:2] != (num_chains, length.num_samples)
            result = _collect(
                density, rows, later_seed, interrupted=is_short and time_limit is None, engine=engine
            )
    convergence = convergence_of(result)
    result.diagnosis = convergence.with_findings(findings_of(result)).with_remarks(remarks_of(result))
    if not convergence.ok:
        warn_not_converged(str(result.diagnosis))
    return result


def _other_sites(init: Starts, bound: BoundModel, auto: Sequence[FunctionPrior]) -> Values:
    """Jumps start from no basis function, so only the other sites take starting values."""
    if isinstance(init, HoldsResult):
        raise ValueError("Jumps start from no basis function, so init cannot be a fitted estimator.")
    given = dict(next(iter(candidate_inits(init, bound)), {}))
    ours = {function.prefix + name for function in auto for name in function.family.parameters} - {INTERCEPT.name}
    return {name: value for name, value in given.items() if not (isinstance(init, Result) and name in ours)}  # type: ignore[misc]


def _of_equal_length(found: list[np.ndarray], length: RunLength, is_late: bool) -> np.ndarray:
    kept = [chain[length.num_warmup :] for chain in found]
    if is_late and not any(map(len, kept)):
        raise ValueError("time_limit was reached in the warm-up, before any draw. Raise it, or lower num_warmup.")
    cause = "reached time_limit, so its seed will not repeat it," if is_late else "was interrupted"
    # Chains differ in speed, and a timed run must still compare them all.
    lengths = [len(chain) for chain in kept]
    count = most_draws(lengths, length.num_samples, cause, keep_all=is_late)
    return np.stack([chain[:count] for chain in kept if len(chain) >= count])


def _collect(density: LogDensity, rows: np.ndarray, seed: int, **fields: Any) -> Result:
    stats: dict[str, np.ndarray] = {
        name: rows[..., k].astype(kind) for k, (name, kind) in enumerate(STATISTICS.items())
    }
    points = torch.from_numpy(rows[..., N_STATISTICS:]).flatten(0, 1).to(density.start)
    return Result.collect(
        "nuts", density, values_at(density, points), seed, (len(rows), rows.shape[1]), stats=stats, **fields
    )


def _sample(
    mode: Mode,
    engine: str,
    settings: Settings,
    run: Callable[..., np.ndarray],
    in_torch: Callable[..., list[np.ndarray]],
) -> tuple[np.ndarray, str]:
    """The kept rows (chains, draws, ...), and the engine that made them."""
    density, point, _ = mode

    def tuned(evaluate: Differentiated) -> Settings:
        scale = square_root(laplace_covariance(density, point, evaluate).cpu())
        return replace(settings, mode=point.cpu().numpy(), scale=scale.numpy())

    if engine == "native" or (engine == "auto" and suits_native_code(density)):
        try:
            compiled = Compiled.of(density, point)
            failures: list[np.ndarray] = []
            if guiding := guiding_stand_in(mode):
                settings = replace(settings, stand_in=guiding[0].as_program())
            rows = run(partial(in_threads, compiled.program, failures), tuned(compiled))
            compiled.check_failures(map(torch.from_numpy, failures), rows[..., LP].min() - 10)
            compiled.check(torch.from_numpy(_spread_over(rows[..., N_STATISTICS:].reshape(-1, len(point)))))
            return rows, "native"
        except NotCompilable as reason:
            fall_back(engine, reason)
            settings = replace(settings, stand_in=None)
    return run(partial(in_torch, density), tuned(density.value_and_gradient)), "torch"


def _spread_over(points: np.ndarray) -> np.ndarray:
    """A few from across the run, and the farthest out, where a recording is the likeliest to be wrong."""
    distances = (points - points.mean(0)) / (points.std(0) + 1e-300)
    extremes = np.abs(distances).max(1).argsort()[-_CHECKS:]
    return points[np.union1d(np.linspace(0, len(points) - 1, _CHECKS).astype(int), extremes)]
