"""One chain of NUTS: where it starts, and how its warm-up tunes the metric and the step size."""

import math
from dataclasses import dataclass

import numpy as np

from .._native import sampler
from .._native.jit import native
from .._native.program import Program
from .._native.sampler import DONE, N_STATISTICS, STEP_SIZE, STOP

_EARLY_DEPTH = 6
_ACCEPTANCE = list(sampler.STATISTICS).index("acceptance_rate")


@dataclass(frozen=True)
class Settings:
    mode: np.ndarray
    scale: np.ndarray
    """S (d, d), or its diagonal, where SSᵀ is the covariance of the Laplace approximation."""
    num_warmup: int
    num_samples: int
    target_accept: float
    max_tree_depth: int


class Chain:
    """It writes to ``rows`` and ``counters``, where another thread or process can watch it, and stop it."""

    def __init__(self, program: Program, settings: Settings, seed: int, rows: np.ndarray, counters: np.ndarray):
        self.program, self.settings, self.rows, self.n = program, settings, rows, counters
        self.random, self.scale, d = np.random.default_rng(seed), settings.scale, len(settings.mode)
        self.n[[sampler.SIZE, sampler.DENSE, sampler.UNIT]] = d, self.scale.ndim == 2, 1
        # BLAS sees the transpose.
        self.n[[sampler.PLAIN, sampler.TRANSPOSED, sampler.RANDOM]] = *b"TN", self.random.integers(2**62)
        self.x = np.zeros(sampler.floats_needed(d, settings.max_tree_depth))
        self.x[[STEP_SIZE, sampler.TARGET]] = 1.0, settings.target_accept
        self.x[sampler.VECTORS :][:d] = dispersed_start(program, settings.mode, self.scale, self.random)
        self._advance = native(sampler.advance)

    def run(self) -> None:
        """The chain starts near the mode, so it can adapt early. The time saved goes to a steadier step size."""
        warmup, depth = self.settings.num_warmup, self.settings.max_tree_depth
        self._find_step_size()
        for start, end in windows(warmup):
            # Until the metric is fair, long trajectories cost much and teach little.
            self._tune(end, min(depth, _EARLY_DEPTH) if end <= 0.4 * warmup else depth)
            if self.n[STOP]:
                return
            self.scale = refitted(self.scale, self.rows[start:end, N_STATISTICS:])
        self._tune(warmup, depth)
        self._run(len(self.rows), depth, adapt=False)

    def _find_step_size(self) -> None:
        """Halve it until a single step is likely to be accepted."""
        for _ in range(60):
            self._run(1, 1, adapt=False)
            self.n[DONE] = 0
            if self.n[STOP] or self.rows[0, _ACCEPTANCE] > self.settings.target_accept:
                return
            self.x[STEP_SIZE] /= 2

    def _tune(self, until: int, depth: int) -> None:
        self.x[[sampler.COUNT, sampler.SHORTFALL, sampler.CENTER]] = 0, 0, math.log(2 * self.x[STEP_SIZE])
        self._run(until, depth, adapt=True)
        if self.x[sampler.COUNT]:
            self.x[STEP_SIZE] = math.exp(self.x[sampler.AVERAGE])

    def _run(self, until: int, depth: int, adapt: bool) -> None:
        self.n[[sampler.UNTIL, sampler.MAX_DEPTH, sampler.ADAPT]] = until, depth, adapt
        if not self.n[STOP]:
            self._advance(self.n, self.x, self.scale, self.rows, self.program.code, self.program.workspace)
        self.program.raise_any_error()


def windows(num_warmup: int) -> list[tuple[int, int]]:
    """The iterations that each metric is fitted to. They double, and leave the last quarter to the step size."""
    start = size = max(num_warmup // 20, 5)
    last, found = num_warmup - num_warmup // 4, []
    while start + size <= last:
        end = last if start + 3 * size > last else start + size
        found.append((start, end))
        start, size = end, 2 * size
    return found


def refitted(scale: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """A new S, from the draws' covariance shrunk toward the earlier one, so that short windows will do."""
    draws = draws - draws.mean(0)
    if scale.ndim == 1:
        return np.sqrt((np.square(draws).sum(0) + 5 * scale**2) / (len(draws) + 5))
    white, weight = np.linalg.solve(scale, draws.T), max(5, len(scale))
    return scale @ np.linalg.cholesky((white @ white.T + weight * np.eye(len(scale))) / (len(draws) + weight))


def dispersed_start(
    program: Program, mode: np.ndarray, scale: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """A draw from twice the width of the Laplace approximation, so that R-hat has something to detect."""
    noise = 2 * random.standard_normal(len(mode))
    offset = scale @ noise if scale.ndim == 2 else scale * noise
    # Where the posterior is a curved ridge, a straight line leaves it; come back until the density is fair.
    lowest = program(mode)[0] - 3 * len(mode) - 10
    for _ in range(50):
        if program(mode + offset)[0] > lowest:
            return mode + offset
        offset = 0.7 * offset
    return mode
