"""Sweeping many rows a tile at a time.

A model's work on its data is a chain of loops over the same rows: the basis values, the likelihood, and their
gradients. Run one after another, each loop would fetch from memory what the last has written. So the loops that do
not wait for a sum over all rows form one pass, which takes a tile through all of them while it is in the cache.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from . import kernels
from .jit import address
from .tape import BITS, TILED, Instruction

TILE = 512
"""Rows. A gradient of three bumps took within 5% of the same time with 128 to 1,024."""
_RESULT, _LENGTH, _STRIDE = 2, 4, 5
"""In the code of an instruction that sweeps. ``long_dots`` has, in place of a stride, whether it adds."""


@dataclass(frozen=True)
class Pass:
    """Instructions that share a loop over tiles; or one that runs once."""

    steps: list[Instruction]
    length: int = 0
    """Of the rows, if they are swept in tiles."""
    passing: set[int] = field(default_factory=set)
    """The blocks that only this pass reads, tile for tile. They have room for one tile."""

    def code(self, starts: np.ndarray) -> np.ndarray:
        """For ``kernels.run``, given where each block starts."""
        if not self.length:
            (step,) = self.steps
            return _encoded(step, starts, _offsets(step))
        tiles = np.arange(0, self.length, TILE)
        return np.hstack([self._for_tiles(step, starts, tiles) for step in self.steps]).ravel()

    def _for_tiles(self, step: Instruction, starts: np.ndarray, tiles: np.ndarray) -> np.ndarray:
        """A row of code for each of the tiles that begin at these rows."""
        offsets, are_passing = _offsets(step), np.isin(step.places >> BITS, list(self.passing))
        first = _encoded(step, starts, np.where(are_passing, offsets // self.length * TILE, offsets))
        code = np.tile(first, (len(tiles), 1))
        code[:, -len(offsets) :] += np.outer(tiles, step.are_rows & ~are_passing)
        code[:, _LENGTH] = np.minimum(TILE, self.length - tiles)
        if _adds_up(step):
            code[1:, _STRIDE] = 1
        elif step.block in self.passing:
            code[:, _STRIDE] = TILE
        else:
            code[:, _RESULT] += tiles
        return code


def in_passes(steps: list[Instruction]) -> list[Pass]:
    """The same work, in rounds. Each has the instructions that run once, and then a pass for each length."""
    swept = {step.block: _length(step) for step in steps if _length(step)}
    by_tile = {step.block: swept[step.block] for step in steps if _length(step) and not _adds_up(step)}
    readers: dict[int, list[tuple[int, bool]]] = defaultdict(list)
    """Of each block: those that are made from it, and whether they must wait for the end of its pass."""
    round_of: dict[int, int] = defaultdict(int)
    for step in steps:
        awaited = (step.reads & swept.keys()) - _read_by_tile(step, by_tile)
        for block in step.reads - {step.block}:
            readers[block].append((step.block, block in awaited))
            round_of[step.block] = max(round_of[step.block], round_of[block] + (block in awaited))
    # Rows are not made until they are needed, so that they need not be kept.
    for block in reversed(by_tile):
        round_of[block] = min(round_of[reader] - waits for reader, waits in readers[block])
    kept = {block for block in swept if any(round_of[reader] > round_of[block] for reader, _ in readers[block])}

    groups: dict[tuple[int, int], list[Instruction]] = defaultdict(list)
    for step in steps:
        groups[round_of[step.block], _length(step)].append(step)
    passes = []
    for (_, length), members in sorted(groups.items()):
        if length:
            passes.append(Pass(members, length, {step.block for step in members} - kept))
        else:
            passes += [Pass([step]) for step in members]
    return passes


def _adds_up(step: Instruction) -> bool:
    return step.kernel is kernels.long_dots


def _length(step: Instruction) -> int:
    """Of its rows, if it is to sweep them in tiles, or else 0."""
    return step.before[1] if step.are_rows.any() and step.before[1] >= TILED else 0


def _read_by_tile(step: Instruction, lengths: dict[int, int]) -> set[int]:
    """Of the blocks with rows of these ``lengths``: those of which each of its tiles reads only the same tile."""
    if not (length := _length(step)):
        return set()
    are_whole_rows = step.are_rows & (_offsets(step) % length == 0)
    otherwise = set((step.places[~are_whole_rows] >> BITS).tolist())
    return {block for block in step.reads - otherwise if lengths.get(block) == length}


def _offsets(step: Instruction) -> np.ndarray:
    return step.places & (1 << BITS) - 1


def _encoded(step: Instruction, starts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    size = 3 + len(step.before) + len(offsets) + len(step.after)
    head = [address(step.kernel), size, starts[step.block], *step.before]
    return np.concatenate([head, starts[step.places >> BITS] + offsets, np.array(step.after, np.int64)])
