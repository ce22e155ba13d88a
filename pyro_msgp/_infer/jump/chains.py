"""Running chains side by side: through their warm-up, and then for as long as they are wanted."""

import math
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from ..._core.isolation import spawn_seeds
from ..._native.vectors import Progress
from ..._runtime.diagnosis import Diagnosis
from ..._runtime.memory import require_room
from ..chain import RunLength
from ..progress import progress_bar
from ..workers import count_workers, most_draws, shown, side_by_side
from .space import Regression, Space
from .walker import Draws, Walker, draws_of, numbers_of_a_walker

NUM_WARMUP, NUM_SAMPLES = 250, 500
LONGEST = 4
"""A run whose length was left open may grow to so many times that."""
STAGES = 40
"""Of the warm-up."""
_BATCH = 10
"""The draws between two looks at the clock."""


@dataclass(frozen=True)
class Run:
    length: RunLength
    seed: int
    n_jobs: int | None = None
    verbose: bool | None = False
    visits: int = 100
    """To the end of the list, for each draw. A visit is about seven moves."""
    may_grow: bool = False
    deadline: float = math.inf
    """On the clock of ``time.monotonic``."""

    @property
    def capacity(self) -> int:
        """The most draws that a chain may make."""
        return (self.length.num_warmup + self.length.num_samples) * (LONGEST if self.may_grow else 1)

    @property
    def seeds(self) -> list[int]:
        return spawn_seeds(self.seed, self.length.num_chains)


class Chain(ABC):
    """It has a ``Walker`` for each function."""

    walkers: list[Walker]
    progress: Progress
    """Counts whole draws."""
    needs_pyro = False
    """Whether it calls a model in torch, and so must run in the thread that holds Pyro's lock."""

    def __init__(self) -> None:
        self.warmed = -1
        """The draws that the warm-up took, once it is over."""

    @abstractmethod
    def warm(self, stage: int) -> None:
        """Prepare for a stage of the warm-up, from 0; or with ``STAGES``, for the draws that are kept."""

    @abstractmethod
    def advance(self, until: int) -> None: ...

    def run(self, num_warmup: int, num_more: int, seconds: float) -> None:
        """Make so many draws after the warm-up. That gets at most half of the ``seconds``."""
        began, progress = time.monotonic(), self.progress
        if self.warmed < 0:
            for stage in range(STAGES):
                self.warm(stage)
                if time.monotonic() - began < seconds / 2 * (stage + 1) / STAGES:
                    self.advance(
                        min(num_warmup * (stage + 1) // STAGES, progress.done + math.ceil(num_warmup / STAGES))
                    )
            self.warm(STAGES)
            self.warmed = progress.done
        until = self.warmed + num_more
        while progress.done < until and not progress.stop:
            self.advance(min(until, progress.done + _BATCH))
            if time.monotonic() - began > seconds:
                return


class RegressionChain(Chain):
    """Under Gaussian noise the weights and the fixed columns are integrated out exactly."""

    def __init__(self, walker: Walker, inverse_temperature: float) -> None:
        super().__init__()
        self.walkers, self.progress, self.inverse_temperature = (
            [walker],
            walker.chain.progress,
            inverse_temperature,
        )

    def warm(self, stage: int) -> None:
        self.walkers[0].warm(stage / STAGES, self.inverse_temperature)

    def advance(self, until: int) -> None:
        self.walkers[0].advance(until)


C = TypeVar("C", bound=Chain)
T = TypeVar("T")


@dataclass(frozen=True)
class Kept(Generic[C]):
    """The same number of draws from each of some chains."""

    chains: list[C]
    rows: list[slice]
    interrupted: bool

    def draws(self, function: int) -> Draws:
        return draws_of([chain.walkers[function] for chain in self.chains], self.rows)


def run_chains(
    chains: Sequence[C], run: Run, collect: Callable[[Kept[C]], T], judge: Callable[[T], Diagnosis] | None
) -> T:
    """If it may grow, a run that fails its diagnosis doubles its length.

    It then keeps the same share of each chain as at first, thinned to the same number of draws.
    """
    _, num_warmup, num_samples = vars(run.length).values()
    workers = 1 if chains[0].needs_pyro else count_workers(run.n_jobs, len(chains))
    progress, growth = [chain.progress for chain in chains], 1
    with progress_bar("Jump", None, run.verbose) as bar:
        while True:
            bar.total = growth * len(chains) * (num_warmup + num_samples)
            wanted = growth * (num_warmup + num_samples) - num_warmup
            seconds = (run.deadline - time.monotonic()) / math.ceil(len(chains) / workers)
            runs = [partial(chain.run, num_warmup, wanted, seconds) for chain in chains]
            finished = False
            if chains[0].needs_pyro:
                with shown(progress, bar):
                    for each in runs:
                        each()
                    finished = True
            else:
                finished = side_by_side(runs, progress, workers, bar)
            kept, made = _kept(chains, num_warmup, num_samples, not finished)
            collected = collect(kept)
            if made < wanted and finished:
                warnings.warn(
                    f"time_limit ended the run at {made} draws of each chain after the warm-up, so its seed will "
                    "not repeat it.",
                    stacklevel=2,
                )
            if (
                made < wanted
                or not (run.may_grow and judge)
                or growth == LONGEST
                or (diagnosis := judge(collected)).ok
            ):
                return collected
            bar.set_postfix_str(f"going on: {diagnosis.nearness}")
            growth *= 2


def _kept(chains: Sequence[C], num_warmup: int, num_samples: int, interrupted: bool) -> tuple[Kept[C], int]:
    """And the draws that each of those chains has made after its warm-up."""
    lengths = [chain.progress.done - chain.warmed if chain.warmed >= 0 else 0 for chain in chains]
    made = most_draws(lengths, num_samples) if interrupted else min(lengths)
    step = max(1, (made + num_warmup) // (num_warmup + num_samples))
    chosen = [chain for chain, length in zip(chains, lengths, strict=True) if length >= made]
    first = max(0, made - step * num_samples) + step - 1
    return Kept(
        chosen, [slice(each.warmed + first, each.warmed + made, step) for each in chosen], interrupted
    ), made


def sample_regression(
    space: Space,
    regression: Regression,
    run: Run,
    collect: Callable[[Draws, bool], T],
    judge: Callable[[T], Diagnosis] | None = None,
    inverse_temperature: float = 1.0,
) -> T:
    """``collect`` is told whether the run was interrupted. An ``inverse_temperature`` of 0 switches the likelihood
    off.

    It raises ``NotCompilable``.
    """
    n_fixed = len(regression.fixed)
    require_room(run.length.num_chains * numbers_of_a_walker(space, n_fixed, 1, run.capacity), **vars(run.length))
    programs, chains = space.compile(), []
    for seed in run.seeds:
        walker = Walker(space, programs, run.capacity, run.visits, seed, n_fixed)
        walker.observe(regression)
        chains.append(RegressionChain(walker, inverse_temperature))

    def checked(kept: Kept[RegressionChain]) -> T:
        draws = kept.draws(0)
        space.check_draws(programs, draws.shared, draws.own)
        return collect(draws, kept.interrupted)

    return run_chains(chains, run, checked, judge)
