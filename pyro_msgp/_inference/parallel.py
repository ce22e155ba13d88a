"""Running chains in worker processes, under one progress bar."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numpy as np
from joblib import Parallel, delayed

T = TypeVar("T")
Job = Callable[[Callable[[], None]], T]
"""Takes a function to call after each step."""


def run_jobs(jobs: Sequence[Job[T]], n_jobs: int, bar: Any) -> list[T]:
    """joblib's workers, unlike Pyro's, accept models defined in a notebook, and use both of two cores."""
    if n_jobs == 1:
        return [job(bar.update) for job in jobs]
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "steps")
        steps = np.memmap(path, np.int64, "w+", shape=len(jobs))
        done = threading.Event()

        def show() -> None:
            while not done.wait(0.2):
                bar.update(int(steps.sum()) - bar.n)
            bar.update(int(steps.sum()) - bar.n)

        watcher = threading.Thread(target=show, daemon=True)
        watcher.start()
        try:
            return Parallel(n_jobs, max_nbytes=None)(
                delayed(_work)(job, path, k) for k, job in enumerate(jobs)
            )
        finally:
            done.set()
            watcher.join()


def _work(job: Job[T], path: Path, index: int) -> T:
    steps = np.memmap(path, np.int64, "r+")

    def tick() -> None:
        steps[index] += 1

    return job(tick)
