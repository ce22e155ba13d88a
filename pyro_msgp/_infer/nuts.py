"""The No-U-Turn sampler: its chains, run side by side so that an interrupt loses nothing."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import joblib
import numpy as np
import pyro
import torch
from joblib import Parallel, delayed
from pyro.params.param_store import StateDict
from torch import Tensor
from tqdm import tqdm

from .._core.isolation import RandomState, isolated, spawn_seeds, stored_params
from .._runtime.checks import whole_number
from .bound import bind
from .chain import STATISTICS, Chain
from .curvature import laplace_covariance
from .density import Differentiated, LogDensity, Model, differentiate
from .draws import values_at
from .map import Starts, find_mode
from .progress import progress_bar, warn_not_converged
from .replay import compiled, repays_compiling
from .result import Result

MAX_DRAWN = 5 * 10**8
"""The limit on chains × iterations × latent numbers."""
_STEPS = 15
"""Of a typical iteration."""


def run_nuts(
    model: Model,
    *args: object,
    num_chains: int = 4,
    num_samples: int = 1000,
    num_warmup: int = 400,
    init: Starts = None,
    target_accept: float = 0.92,
    max_tree_depth: int = 10,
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
        n_jobs: Worker processes. By default one for each core, or none on a GPU.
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
    if not 0 < target_accept < 1:
        raise ValueError(f"target_accept must lie between 0 and 1; got {target_accept!r}.")
    seed, later_seed, *seeds = spawn_seeds(random_state, 2 + num_chains)
    with isolated(seed):
        density, mode = find_mode(bind(model, args, kwargs), init, seed, verbose)
        density.require_all_rows("run_nuts")
        if not density.blocks:
            # Everything is fixed or integrated out, so the draws are exact.
            return Result.collect("nuts", density, {}, later_seed, (num_chains, num_samples))

        if num_chains * (num_warmup + num_samples) * len(mode) > MAX_DRAWN:
            raise ValueError(f"chains × iterations × {len(mode)} latent numbers may be at most {MAX_DRAWN:,}.")
        covariance = laplace_covariance(density, mode).cpu()
        differentiated = _on_the_cpu(density, mode, covariance, num_chains * (num_warmup + num_samples))
        lengths, store = (num_warmup, num_samples), stored_params(density.param_names)
        plan = _Plan(differentiated, store, mode.cpu(), covariance, *lengths, target_accept, max_tree_depth)
        if threading.current_thread() is not threading.main_thread():
            # joblib starts no processes from a thread, and threads would share Pyro's handlers.
            n_jobs = 1
        if n_jobs is None:
            n_jobs = -1 if mode.device.type == "cpu" else 1
        shape = (num_warmup + num_samples, len(STATISTICS) + len(mode))
        with progress_bar("NUTS", num_chains * shape[0], verbose) as bar:
            chains = _run_chains(plan, seeds, shape, min(joblib.effective_n_jobs(n_jobs), num_chains), bar)
        rows = _of_equal_length([chain[num_warmup:] for chain in chains], num_samples)

        stats: dict[str, np.ndarray] = {
            name: rows[..., k].astype(kind) for k, (name, kind) in enumerate(STATISTICS.items())
        }
        points = torch.from_numpy(rows[..., len(STATISTICS) :]).flatten(0, 1).to(mode)
        kept, latent = (len(rows), rows.shape[1]), values_at(density, points)
        interrupted = kept != (num_chains, num_samples)
        result = Result.collect("nuts", density, latent, later_seed, kept, stats=stats, interrupted=interrupted)
    convergence = result.convergence()
    result.diagnosis = convergence.with_findings(result.findings)
    if not convergence.ok:
        warn_not_converged(str(result.diagnosis))
    return result


@dataclass(frozen=True)
class _Plan:
    """All that a worker needs to run a chain."""

    differentiated: Differentiated
    store: StateDict
    mode: Tensor
    covariance: Tensor
    num_warmup: int
    num_samples: int
    target_accept: float
    max_tree_depth: int
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)

    def run(self, seed: int, folder: str, index: int) -> None:
        rows, counts = (np.load(Path(folder, name), mmap_mode="r+") for name in ("rows.npy", "counts.npy"))
        # Without validation, a parameter that overflows is a divergence and not an exception.
        with isolated(seed, self.store), pyro.validation_enabled(False), _default_dtype(self.default_dtype):
            start = dispersed_start(self.differentiated, self.mode, self.covariance)
            chain = Chain(self.differentiated, self.covariance, self.target_accept, self.max_tree_depth)
            for step, row in enumerate(chain.run(start, self.num_warmup, self.num_samples)):
                rows[index, step], counts[index] = row, step + 1


def dispersed_start(differentiated: Differentiated, mode: Tensor, covariance: Tensor) -> Tensor:
    """A draw from twice the width of the Laplace approximation, so that R-hat has something to detect."""
    noise = torch.randn_like(mode)
    offset = 2 * (torch.linalg.cholesky(covariance) @ noise if covariance.ndim == 2 else covariance.sqrt() * noise)
    # Where the posterior is a curved ridge, a straight line leaves it; come back until the density is fair.
    lowest = differentiated(mode)[0] - 3 * len(mode) - 10
    for _ in range(50):
        if differentiated(mode + offset)[0] > lowest:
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


def _on_the_cpu(density: LogDensity, mode: Tensor, covariance: Tensor, iterations: int) -> Differentiated:
    """The sampler's density, of a vector on the CPU wherever the model is."""
    plain = partial(differentiate, lambda z: density(z.to(mode)))
    if not repays_compiling(density, _STEPS * iterations):
        return plain
    with pyro.validation_enabled(False):
        return compiled(density, mode, dispersed_start(plain, mode, covariance)) or plain


def _run_chains(plan: _Plan, seeds: list[int], shape: tuple[int, int], n_jobs: int, bar: tqdm) -> list[np.ndarray]:
    """Each chain's rows: ``shape`` of them, or fewer after an interrupt.

    joblib's workers, unlike Pyro's, accept models defined in a notebook, and use both of two cores. They write
    to a shared file, since an interrupt ends them before they can return anything.
    """
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        rows = np.lib.format.open_memmap(Path(folder, "rows.npy"), "w+", np.float64, (len(seeds), *shape))
        counts = np.lib.format.open_memmap(Path(folder, "counts.npy"), "w+", np.int64, (len(seeds),))
        done = threading.Event()

        def show() -> None:
            while not done.wait(0.25):
                bar.update(int(counts.sum()) - bar.n)
            bar.update(int(counts.sum()) - bar.n)

        watcher = threading.Thread(target=show, daemon=True)
        watcher.start()
        try:
            Parallel(n_jobs, backend="loky", max_nbytes=None)(
                delayed(plan.run)(seed, folder, k) for k, seed in enumerate(seeds)
            )
        except KeyboardInterrupt:
            pass
        finally:
            done.set()
            watcher.join()
        return [np.array(part[:count]) for part, count in zip(rows, counts, strict=True)]


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """A model may count on the one that its user set. In the user's own process this changes nothing."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
