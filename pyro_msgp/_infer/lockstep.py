"""Chains on a GPU, whose gradients are taken as one batch.

A small model keeps a card waiting for its next operation, so several points cost little more than one. Each chain
runs in a thread that only asks for gradients. The calling thread waits until all have asked, and answers together.
"""

import contextlib
import logging
import math
from concurrent.futures import CancelledError, ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import torch
from tqdm import tqdm

from .._density.density import LogDensity
from .._density.engine import interpreted
from .._native.program import Interpreted
from .._native.vectors import Progress
from .chain import Chain, Settings
from .workers import rows_shape, shown


def in_lockstep(
    density: LogDensity, settings: Settings, seeds: list[int], n_jobs: int, bar: tqdm
) -> list[np.ndarray]:
    """Each chain's rows, as from ``in_threads``."""
    rows, progress, size = (
        np.zeros(rows_shape(settings, len(seeds))),
        [Progress() for _ in seeds],
        len(settings.mode),
    )
    questions: SimpleQueue[tuple[int, np.ndarray] | None] = SimpleQueue()
    answers: list[SimpleQueue[np.ndarray | None]] = [SimpleQueue() for _ in seeds]

    def run(k: int) -> None:
        def ask(point: np.ndarray) -> np.ndarray:
            questions.put((k, point))
            if (answer := answers[k].get()) is None:
                raise CancelledError
            return answer

        try:
            with contextlib.suppress(CancelledError):
                Chain(Interpreted(ask, size, 1 + size), settings, seeds[k], rows[k], progress[k]).run()
        finally:
            questions.put(None)

    evaluate, running = Together(density), len(seeds)
    with ThreadPoolExecutor(running) as pool, shown(progress, bar):
        try:
            chains = [pool.submit(run, k) for k in range(running)]
            while asked := dict(filter(None, [questions.get() for _ in range(running)])):
                running, order = len(asked), sorted(asked)
                for k, answer in zip(order, evaluate(np.stack([asked[k] for k in order])), strict=True):
                    answers[k].put(answer)
            for chain in chains:
                chain.result()
        finally:
            for answer_queue in answers:
                answer_queue.put(None)
    return [part[: each.done] for part, each in zip(rows, progress, strict=True)]


class Together:
    """Takes points (k, size) to the log density and the gradient of each, (k, 1 + size)."""

    def __init__(self, density: LogDensity) -> None:
        self.density, self.alone, self.may_batch = density, interpreted(density), not density.bound.is_dense

    def __call__(self, points: np.ndarray) -> np.ndarray:
        if self.may_batch and len(points) > 1:
            try:
                return self._batched(points)
            except torch.linalg.LinAlgError:
                pass  # One point is impossible, and the others must not suffer for it.
            except Exception as error:  # A real fault is raised again below.
                self.may_batch = False
                logging.getLogger("pyro_msgp").warning(
                    f"The chains take turns, since vmap cannot run the model: {error}"
                )
        return np.stack([self.alone.at(point).copy() for point in points])

    @torch.enable_grad()
    def _batched(self, points: np.ndarray) -> np.ndarray:
        z, parts = torch.from_numpy(points).to(self.density.start).requires_grad_(), []
        for share, part in self.density.parts():
            values = share * torch.vmap(part)(z)
            parts.append(torch.column_stack([values.detach(), torch.autograd.grad(values.sum(), z)[0]]))
        results = torch.stack(parts).sum(0).cpu().numpy()
        results[~np.isfinite(results).all(1)] = [math.nan] + [0] * z.shape[1]
        return results
