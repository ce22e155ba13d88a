"""One chain of NUTS: where it starts, and how its warm-up tunes the metric and the step size."""

import math
import threading
from dataclasses import dataclass

import numpy as np

from .._native.jit import native
from .._native.program import Interpreted, Program
from .._native.sampler import ACCEPTANCE, N_STATISTICS, Metric, Sampler, State, Tree, Tuning, advance
from .._native.vectors import Progress, Random
from .._runtime.checks import whole_number
from .._runtime.memory import require_room

_EARLY_DEPTH = 6


@dataclass(frozen=True)
class RunLength:
    num_chains: int
    num_warmup: int
    num_samples: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            whole_number(name, value, 0 if name == "num_warmup" else 1)
        self.require_room(0)

    def require_room(self, numbers_of_a_draw: int) -> None:
        """A chain also has its statistics, and about 10,000 numbers' worth of Python objects."""
        each = 10_000 + (float(self.num_warmup) + self.num_samples) * (N_STATISTICS + numbers_of_a_draw)
        require_room(self.num_chains * each, **vars(self))


@dataclass(frozen=True)
class Settings:
    mode: np.ndarray
    scale: np.ndarray
    """S (d, d), or its diagonal, where SSᵀ is the covariance of the Laplace approximation."""
    num_warmup: int
    num_samples: int
    target_accept: float
    max_tree_depth: int
    seconds: float = math.inf
    """That each chain may take."""
    stand_in: Program | None = None
    """A cheaper density for the trajectories to follow."""


class Nuts:
    """Transitions of the numbers at some ``places`` of a program's point, which are written to ``rows``."""

    def __init__(
        self,
        program: Program,
        places: np.ndarray,
        settings: Settings,
        seed: int,
        rows: np.ndarray,
        progress: Progress,
    ) -> None:
        d = len(places)
        self.sampler = Sampler(
            program=program if settings.stand_in is None else settings.stand_in.for_thread(),
            exact=program,
            has_stand_in=settings.stand_in is not None,
            places=places,
            size=d,
            metric=Metric(settings.scale),
            random=Random(seed),
            progress=progress,
            rows=rows,
            step_size=1.0,
            tuning=Tuning(target=settings.target_accept),
            ahead=State(d),
            behind=State(d),
            origin=State(d),
            trees=[Tree(d) for _ in range(settings.max_tree_depth + 2)],
            scratch=np.zeros(d),
            failed_at=np.zeros(d),
        )
        self.point = self.sampler.ahead.point
        self._advance = advance if isinstance(program, Interpreted) else native(advance)

    def run(self, until: int, depth: int, adapt: bool) -> None:
        sampler = self.sampler
        sampler.until, sampler.max_depth, sampler.adapts = until, depth, adapt
        if not sampler.progress.stop:
            with np.errstate(all="ignore"):  # A trajectory that overflows is a divergence.
                self._advance(sampler)

    def find_step_size(self) -> None:
        """Halve it until a single step is likely to be accepted."""
        sampler, done = self.sampler, self.sampler.progress.done
        for _ in range(60):
            self.run(done + 1, 1, adapt=False)
            sampler.progress.done = done
            if sampler.progress.stop or sampler.rows[done, ACCEPTANCE] > sampler.tuning.target:
                return
            sampler.step_size /= 2

    def restart_tuning(self) -> None:
        """From the average step size so far, which is also the one to keep after the warm-up."""
        sampler, tuning = self.sampler, self.sampler.tuning
        if tuning.count:
            sampler.step_size = math.exp(tuning.average)
        tuning.count, tuning.shortfall, tuning.center = 0, 0.0, math.log(2 * sampler.step_size)


class Chain:
    """It writes to ``rows`` and ``progress``, where another thread or process can watch it, and stop it."""

    def __init__(self, program: Program, settings: Settings, seed: int, rows: np.ndarray, progress: Progress):
        self.settings, self.rows, self.progress = settings, rows, progress
        random = np.random.default_rng(seed)
        self.nuts = Nuts(
            program, np.arange(len(settings.mode)), settings, int(random.integers(2**62)), rows, progress
        )
        self.nuts.point[:] = dispersed_start(program, settings.mode, settings.scale, random)

    def run(self) -> None:
        timer = threading.Timer(
            min(self.settings.seconds, threading.TIMEOUT_MAX), setattr, (self.progress, "stop", True)
        )
        timer.start()
        try:
            self._sample()
        finally:
            timer.cancel()
            timer.join()

    def _sample(self) -> None:
        """The chain starts near the mode, so it can adapt early. The time saved goes to a steadier step size."""
        nuts, scale = self.nuts, self.settings.scale
        warmup, depth = self.settings.num_warmup, self.settings.max_tree_depth
        nuts.find_step_size()
        nuts.restart_tuning()
        for start, end in windows(warmup):
            # Until the metric is fair, long trajectories cost much and teach little.
            nuts.run(end, min(depth, _EARLY_DEPTH) if end <= 0.4 * warmup else depth, adapt=True)
            if self.progress.stop:
                return
            nuts.restart_tuning()
            scale = refitted(scale, self.rows[start:end, N_STATISTICS:])
            nuts.sampler.metric = Metric(scale)
        nuts.run(warmup, depth, adapt=True)
        nuts.restart_tuning()
        nuts.sampler.has_failed = False
        nuts.run(len(self.rows), depth, adapt=False)


def windows(num_warmup: int) -> list[tuple[int, int]]:
    """The iterations that each metric is fitted to. They double, and leave the last quarter to the step size."""
    start = size = max(num_warmup // 20, 5)
    last, lengths = num_warmup - num_warmup // 4, []
    while start + size <= last:
        end = last if start + 3 * size > last else start + size
        lengths.append((start, end))
        start, size = end, 2 * size
    return lengths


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
