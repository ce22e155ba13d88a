"""A function's value and gradient, as instructions for ``kernels.run`` and the workspace that they start from."""

import ctypes
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from . import kernels
from .jit import native
from .kernels import run
from .marks import in_python
from .records import Floats, Ints, Record
from .tape import BITS, Instruction, Places, Tape
from .tiles import TILE, Pass, in_passes

POINT = 8
"""Where the point starts in a workspace. The value follows it, and then the gradient."""


class Program(Record):
    """It reads its ``point`` and writes its ``results``. Each thread needs its own; see ``for_thread``."""

    code: Ints
    workspace: Floats
    point: Floats
    results: Floats

    def __init__(self, code: np.ndarray, workspace: np.ndarray, size: int, n_results: int) -> None:
        point, results = workspace[POINT:][:size], workspace[POINT + size :][:n_results]
        super().__init__(code=code, workspace=workspace, point=point, results=results)

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """For a function with its gradient. Where it fails they are NaN and zeros."""
        results = self.at(point)
        if not (np.isfinite(results).all() and np.isfinite(point).all()):
            return math.nan, np.zeros(len(point))
        return float(results[0]), results[1:].copy()

    def at(self, point: np.ndarray) -> np.ndarray:
        """Its ``results``, which the next run overwrites."""
        self.point[:] = point
        self.run()
        return self.results

    def run(self) -> None:
        _runner()(self.code, self.workspace)

    def raise_any_error(self) -> None:
        """After native code has run it."""

    def for_thread(self) -> "Program":
        return Program(self.code, _aligned(self.workspace), len(self.point), len(self.results))


@in_python(lambda program: program.run())
def execute(program: Program) -> None:
    run(program.code, program.workspace)


@cache
def _runner() -> Callable[..., None]:
    return native(run)


class Interpreted(Program):
    """A Python function as a program. For native code, its one instruction calls back into Python."""

    def __init__(self, function: Callable[[np.ndarray], ArrayLike], size: int, n_results: int) -> None:
        self.error: BaseException | None = None

        def instruction(*_: int) -> None:
            # An exception cannot pass through native code, so it is kept for later.
            try:
                self.results[0] = math.nan
                if self.error is None:
                    self.run()
            except BaseException as error:
                self.error = error

        self.function = function
        self._callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(instruction)
        code = np.array([ctypes.cast(self._callback, ctypes.c_void_p).value, 2, 0], np.int64)
        super().__init__(code, np.zeros(POINT + size + n_results), size, n_results)

    def run(self) -> None:
        self.results[:] = self.function(self.point.copy())

    def raise_any_error(self) -> None:
        if self.error is not None:
            raise self.error

    def for_thread(self) -> Program:
        return Interpreted(self.function, len(self.point), len(self.results))


def link(tape: Tape, point: Places, results: Places) -> Program:
    """Drop what the results do not need, give every block its place, and compile any kernel that is new.

    The first result is NaN where the function would have raised an error.
    """
    if tape.failures:
        failed = tape.sum(np.concatenate([x.ravel() for x in tape.failures]))
        results = np.append(tape.map("NAN if b else a", results[:1], failed), results[1:])
    last = int(tape.block(len(results))[0] >> BITS)
    needed, steps = {last}, []
    for step in reversed(
        [*tape.instructions, Instruction(kernels.each("a", 1), last, (len(results),), results, ())]
    ):
        if step.block in needed:
            needed |= step.reads
            steps.append(step)
    passes = in_passes(steps[::-1])

    fixed = {0: 0, int(point[0] >> BITS): POINT, last: POINT + len(point)}
    memory = _Memory(tape, fixed, _round_up(POINT + len(point) + len(results)))
    constants = sorted(needed & tape.constants.keys() - {0})
    for block in constants:
        memory.reserve(block, len(tape.constants[block]))
    last_read = {block: step for each in passes for step in each.steps for block in step.reads}
    for each in passes:
        memory.arrange(each, last_read)

    workspace = aligned_zeros(memory.end)
    for block in (0, *constants):
        workspace[memory.starts[block] :][: len(tape.constants[block])] = tape.constants[block]
    code = np.concatenate([*(each.code(memory.starts) for each in passes), np.zeros(1, np.int64)])
    return Program(code, workspace, len(point), len(results))


class _Memory:
    """Where each block starts. A block takes over one that is no longer read, and so is still in the cache."""

    def __init__(self, tape: Tape, fixed: dict[int, int], end: int) -> None:
        self.sizes, self.fixed, self.end = tape.sizes, fixed, end
        self.starts = np.zeros(2 * max(len(tape.sizes), len(tape.constants)), dtype=np.int64)
        self.starts[list(fixed)] = list(fixed.values())
        self._free: dict[int, list[int]] = defaultdict(list)
        self._held: dict[int, int] = {}

    def reserve(self, block: int, size: int) -> None:
        if self._free[size := _round_up(size)]:
            self.starts[block] = self._free[size].pop()
        else:
            self.starts[block], self.end = self.end, self.end + size
        if block in self.sizes:
            self._held[block] = size

    def arrange(self, work: Pass, last_read: dict[int, Instruction]) -> None:
        """Every tile repeats the steps, so only what lives within a tile may change hands during them."""
        for step in work.steps:
            if step.block not in work.passing and step.block not in self.fixed:
                self.reserve(step.block, self.sizes[step.block])
        ended: list[int] = []
        for step in work.steps:
            if step.block in work.passing:
                self.reserve(step.block, step.before[0] * TILE)
            ending = sorted(block for block in step.reads if last_read[block] is step)
            self._release(block for block in ending if block in work.passing)
            ended += ending
        self._release(ended)

    def _release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block in self._held:
                self._free[self._held.pop(block)].append(self.starts[block])


def _round_up(size: int) -> int:
    return -(-size // 8) * 8


def aligned_zeros(size: int) -> np.ndarray:
    """At a multiple of 64 bytes. BLAS may round differently at other addresses."""
    room = np.zeros(size + 8)
    return room[-room.ctypes.data % 64 // 8 :][:size]


def _aligned(numbers: np.ndarray) -> np.ndarray:
    copy = aligned_zeros(len(numbers))
    copy[:] = numbers
    return copy
