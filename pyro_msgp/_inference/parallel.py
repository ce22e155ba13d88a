"""Running chains in worker processes, under one progress bar, so that an interrupt loses nothing."""

import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from joblib import Parallel, delayed

Job = Callable[[Callable[[Iterable[np.ndarray]], None]], None]
"""Hands its rows of numbers, as it makes them, to the function that it is given."""


def run_jobs(jobs: Sequence[Job], shape: tuple[int, int], n_jobs: int, bar: Any) -> list[np.ndarray]:
    """Each job's rows: ``shape`` of them, or fewer after an interrupt.

    joblib's workers, unlike Pyro's, accept models defined in a notebook, and use both of two cores. They write
    to a shared file, since an interrupt ends them before they can return anything.
    """
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        rows = np.lib.format.open_memmap(Path(folder, "rows.npy"), "w+", np.float64, (len(jobs), *shape))
        counts = np.lib.format.open_memmap(Path(folder, "counts.npy"), "w+", np.int64, (len(jobs),))
        done = threading.Event()

        def show() -> None:
            while not done.wait(0.25):
                bar.update(int(counts.sum()) - bar.n)
            bar.update(int(counts.sum()) - bar.n)

        watcher = threading.Thread(target=show, daemon=True)
        watcher.start()
        try:
            Parallel(n_jobs, max_nbytes=None)(
                delayed(_work)(job, folder, k, torch.get_default_dtype()) for k, job in enumerate(jobs)
            )
        except KeyboardInterrupt:
            pass
        finally:
            done.set()
            watcher.join()
        return [np.array(part[:count]) for part, count in zip(rows, counts, strict=True)]


def _work(job: Job, folder: str, index: int, default_dtype: torch.dtype) -> None:
    rows, counts = (np.load(Path(folder, name), mmap_mode="r+") for name in ("rows.npy", "counts.npy"))

    def write(made: Iterable[np.ndarray]) -> None:
        for step, row in enumerate(made):
            rows[index, step] = row
            counts[index] = step + 1

    # A model may count on the default dtype that its user set. In the user's own process this changes nothing.
    before = torch.get_default_dtype()
    torch.set_default_dtype(default_dtype)
    try:
        job(write)
    finally:
        torch.set_default_dtype(before)
