"""Running chains side by side, so that an interrupt loses nothing.

Native chains run in threads. Those that call torch need processes, since Pyro's handlers belong to a whole one.
"""

import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import joblib
import numpy as np
import torch
from joblib import Parallel, delayed
from pyro.params.param_store import StateDict
from tqdm import tqdm

from .._core.isolation import isolated, stored_params
from .._density.density import LogDensity
from .._density.engine import interpreted
from .._native.program import Program
from .._native.sampler import N_STATISTICS
from .._native.vectors import Progress
from .chain import Chain, Settings
from .optimize import one_blas_thread


def in_threads(
    program: Program, failures: list[np.ndarray], settings: Settings, seeds: list[int], n_jobs: int, bar: tqdm
) -> list[np.ndarray]:
    """Each chain's rows, warm-up included: all of them, or fewer after an interrupt.

    ``failures`` gets points at which the program gave no finite value.
    """
    rows, progress = np.zeros(rows_shape(settings, len(seeds))), [Progress() for _ in seeds]
    chains = [Chain(program.for_thread(), settings, *each) for each in zip(seeds, rows, progress, strict=True)]
    side_by_side([chain.run for chain in chains], progress, n_jobs, bar)
    failures += [chain.nuts.sampler.failed_at for chain in chains if chain.nuts.sampler.has_failed]
    return [part[: each.done] for part, each in zip(rows, progress, strict=True)]


def side_by_side(runs: Sequence[Callable[[], None]], progress: Sequence[Progress], n_jobs: int, bar: tqdm) -> bool:
    """Run chains in threads. Each counts its draws in its ``progress``. It is False after an interrupt."""

    def in_thread(run: Callable[[], None]) -> None:
        # Under some builds of BLAS the limit belongs to the process, and under others to each thread.
        with one_blas_thread():
            run()

    with one_blas_thread(), ThreadPoolExecutor(n_jobs) as pool, shown(progress, bar):
        try:
            chains = [pool.submit(in_thread, run) for run in runs]
            while wait(chains, 0.1).not_done:
                pass
            for chain in chains:
                chain.result()
            return True
        except BaseException:
            for each in progress:
                each.stop = True
            raise
    return False


def count_workers(n_jobs: int | None, num_chains: int) -> int:
    """By default one for each core."""
    return min(num_chains, joblib.effective_n_jobs(-1 if n_jobs is None else n_jobs))


def most_draws(lengths: list[int], wanted: int, cause: str = "was interrupted", keep_all: bool = False) -> int:
    """Of chains that may have been cut short: the length at which those that reach it hold the most draws."""
    length = max(sorted(lengths), key=lambda n: n * sum(other >= n for other in lengths))
    if keep_all:
        length = min(filter(None, lengths))
    if length == 0:
        raise KeyboardInterrupt("Sampling was interrupted during warm-up, before its first draw.")
    if min(lengths) < wanted:
        warnings.warn(
            f"Sampling {cause} when its chains had {lengths} of {wanted} draws. The result holds "
            f"{sum(each >= length for each in lengths)} chain(s) of {length}.",
            stacklevel=5,
        )
    return length


def in_processes(
    density: LogDensity, settings: Settings, seeds: list[int], n_jobs: int, bar: tqdm
) -> list[np.ndarray]:
    """The same for a model in torch.

    joblib's workers, unlike Pyro's, accept models defined in a notebook. They write to shared files, since an
    interrupt ends them before they can return anything.
    """
    job = _Job(density, settings, stored_params(density.param_names))
    # joblib starts no processes from a thread.
    n_jobs = n_jobs if threading.current_thread() is threading.main_thread() else 1
    with TemporaryDirectory() as folder:
        files = _Files(Path(folder, "rows.npy"), Path(folder, "progress.npy"))
        np.save(files.rows, np.zeros(rows_shape(settings, len(seeds))))
        np.save(files.progress, np.zeros((len(seeds), Progress.words), np.int64))
        try:
            with shown([_Watched(files.progress, k) for k in range(len(seeds))], bar):
                parallel = Parallel(n_jobs, backend="loky", max_nbytes=None)
                parallel(delayed(job.run)(seed, files, k) for k, seed in enumerate(seeds))
        except BaseException as error:
            # Its frames would keep the files mapped, and Windows removes no file that is.
            traceback.clear_frames(error.__traceback__)
            raise
        counts = [Progress.over(words).done for words in np.load(files.progress)]
        return [part[:count] for part, count in zip(np.load(files.rows), counts, strict=True)]


class _Files(NamedTuple):
    rows: Path
    progress: Path


class _Watched(NamedTuple):
    """The progress of a chain in another process. It is read, not mapped."""

    path: Path
    chain: int

    @property
    def done(self) -> int:
        return Progress.over(np.load(self.path)[self.chain]).done


@dataclass(frozen=True)
class _Job:
    density: LogDensity
    settings: Settings
    store: StateDict
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)

    def run(self, seed: int, files: _Files, k: int) -> None:
        rows, words = (np.load(path, mmap_mode="r+")[k] for path in files)
        with isolated(seed, self.store), _default_dtype(self.default_dtype), one_blas_thread():
            Chain(interpreted(self.density), self.settings, seed, rows, Progress.over(words)).run()


def rows_shape(settings: Settings, count: int) -> tuple[int, int, int]:
    return count, settings.num_warmup + settings.num_samples, N_STATISTICS + len(settings.mode)


@contextmanager
def shown(progress: Sequence[Progress | _Watched], bar: tqdm) -> Iterator[None]:
    """Show the chains' progress, until they end or the user interrupts them."""
    done = threading.Event()

    def show() -> None:
        while not done.wait(0.25):
            bar.update(sum(each.done for each in progress) - bar.n)
        bar.update(sum(each.done for each in progress) - bar.n)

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
