"""Running chains side by side, so that an interrupt loses nothing.

Native chains run in threads. Those that call torch need processes, since Pyro's handlers belong to a whole one.
"""

import itertools
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import joblib
import numpy as np
import pyro
import torch
from joblib import Parallel, delayed
from pyro.params.param_store import StateDict
from tqdm import tqdm

from .._core.isolation import isolated, stored_params
from .._native.program import Interpreted, Program
from .._native.sampler import DONE, N_COUNTERS, N_STATISTICS, STOP
from .chain import Chain, Settings
from .density import LogDensity
from .optimize import one_blas_thread


def in_threads(program: Program, settings: Settings, seeds: list[int], n_jobs: int, bar: tqdm) -> list[np.ndarray]:
    """Each chain's rows, warm-up included: all of them, or fewer after an interrupt."""
    rows, counters = itertools.starmap(np.zeros, _layout(settings, len(seeds)))

    def run(k: int) -> None:
        Chain(program.for_thread(), settings, seeds[k], rows[k], counters[k]).run()

    side_by_side(run, list(counters), n_jobs, bar)
    return _done(rows, counters)


def side_by_side(run: Callable[[int], None], counters: list[np.ndarray], n_jobs: int, bar: tqdm) -> None:
    """Run chain k, which counts its draws in ``counters[k]`` and is stopped through them, in a thread."""
    with ThreadPoolExecutor(n_jobs) as pool, _shown(counters, bar):
        try:
            chains = [pool.submit(run, k) for k in range(len(counters))]
            while wait(chains, 0.1).not_done:
                pass
            for chain in chains:
                chain.result()
        finally:
            for each in counters:
                each[STOP] = 1


def count_workers(n_jobs: int | None, num_chains: int, on_cpu: bool = True) -> int:
    """By default one for each core, or one on a GPU."""
    return min(num_chains, joblib.effective_n_jobs((-1 if on_cpu else 1) if n_jobs is None else n_jobs))


def of_equal_length(chains: list[np.ndarray], wanted: int) -> np.ndarray:
    """The chains as one array. Of interrupted ones, take those and that length which keep the most draws."""
    lengths = [len(chain) for chain in chains]
    length = max(sorted(lengths), key=lambda n: n * sum(other >= n for other in lengths))
    if length == 0:
        raise KeyboardInterrupt("Sampling was interrupted during warm-up, before its first draw.")

    kept = np.stack([chain[:length] for chain in chains if len(chain) >= length])
    if min(lengths) < wanted:
        warnings.warn(
            f"Sampling was interrupted when its chains had {lengths} of {wanted} draws. The result holds "
            f"{len(kept)} chain(s) of {length}.",
            stacklevel=5,
        )
    return kept


def in_processes(
    density: LogDensity, settings: Settings, seeds: list[int], n_jobs: int, bar: tqdm
) -> list[np.ndarray]:
    """The same for a model in torch.

    joblib's workers, unlike Pyro's, accept models defined in a notebook. They write to shared files, since an
    interrupt ends them before they can return anything.
    """
    job = _Job(density, settings, stored_params(density.param_names))
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        paths = [Path(folder, name) for name in ("rows.npy", "counters.npy")]
        rows, counters = (
            np.lib.format.open_memmap(path, "w+", dtype, shape)
            for path, (shape, dtype) in zip(paths, _layout(settings, len(seeds)), strict=True)
        )
        # joblib starts no processes from a thread.
        n_jobs = n_jobs if threading.current_thread() is threading.main_thread() else 1
        with _shown(list(counters), bar):
            parallel = Parallel(n_jobs, backend="loky", max_nbytes=None)
            parallel(delayed(job.run)(seed, paths, k) for k, seed in enumerate(seeds))
        return _done(rows, counters)


@dataclass(frozen=True)
class _Job:
    density: LogDensity
    settings: Settings
    store: StateDict
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)

    def run(self, seed: int, paths: list[Path], k: int) -> None:
        rows, counters = (np.load(path, mmap_mode="r+")[k] for path in paths)
        program = Interpreted(self._evaluate, len(self.settings.mode), counters[STOP:])
        # Without validation, a parameter that overflows is a divergence and not an exception.
        unchecked = pyro.validation_enabled(False)
        with isolated(seed, self.store), unchecked, _default_dtype(self.default_dtype), one_blas_thread():
            Chain(program, self.settings, seed, rows, counters).run()

    def _evaluate(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self.density.value_and_gradient(torch.from_numpy(point).to(self.density.start))
        return value, gradient.cpu().numpy()


def _layout(settings: Settings, count: int) -> list[tuple[tuple[int, ...], type]]:
    shape = count, settings.num_warmup + settings.num_samples, N_STATISTICS + len(settings.mode)
    return [(shape, np.float64), ((count, N_COUNTERS), np.int64)]


def _done(rows: np.ndarray, counters: np.ndarray) -> list[np.ndarray]:
    return [np.array(part[:count]) for part, count in zip(rows, counters[:, DONE], strict=True)]


@contextmanager
def _shown(counters: list[np.ndarray], bar: tqdm) -> Iterator[None]:
    """Show the chains' progress, until they end or the user interrupts them."""
    done = threading.Event()

    def show() -> None:
        while not done.wait(0.25):
            bar.update(sum(int(each[DONE]) for each in counters) - bar.n)
        bar.update(sum(int(each[DONE]) for each in counters) - bar.n)

    watcher = threading.Thread(target=show, daemon=True)
    watcher.start()
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        done.set()
        watcher.join()


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """A model may count on the one that its user set. In the user's own process this changes nothing."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
