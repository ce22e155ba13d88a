"""A computation on numbers, written down as instructions.

An array is represented by the places of its entries. So whatever only moves entries about, from a transpose to an
assignment through an index, is done once on the places, and costs nothing when the program runs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from . import kernels
from .kernels import Kernel
from .marks import NotCompilable

Places = np.ndarray
"""Each is the number of a block, shifted by ``BITS``, plus an offset in it. Constants have the even blocks."""
Operand = Places | Tensor | float
"""A tensor or a number is a constant."""

BITS = 26
ZERO, ONE = 0, 1
MAX_NUMBERS = 2**26
"""The limit on the numbers that one evaluation computes."""
_LONG = 24
"""From this length, a vectorized loop repays its start."""
_FEW = 12
"""Up to this many long rows, our loops multiply faster than BLAS."""
TILED = 2048
"""Rows of this length are swept a tile at a time; see ``tiles.py``."""
_FEW_IN_TILES = 40
"""Up to this many of those, a product joins the tiles. 40 bases then took 0.6 of the time, but 50 columns 1.2."""
_NEUTRAL = {"a + b": (ZERO, ZERO), "a - b": (-1, ZERO), "a * b": (ONE, ONE), "a / b": (-1, ONE)}


@dataclass(frozen=True, eq=False)
class Instruction:
    kernel: Kernel
    block: int
    before: tuple[int, ...]
    places: Places
    after: tuple[int, ...]
    """The kernel's operands are the start of ``block``, and these three in turn."""
    are_rows: np.ndarray | np.bool_ = np.False_
    """For a kernel that sweeps along rows: which of the ``places`` are the start of one."""

    @cached_property
    def reads(self) -> set[int]:
        """The blocks that hold its operands."""
        blocks = self.places >> BITS
        return set((np.unique(blocks) if len(blocks) > 100 else blocks).tolist())


class Tape:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.constants: dict[int, np.ndarray] = {0: np.array([0.0, 1.0])}
        self.sizes: dict[int, int] = {}
        """Of the blocks that are not constant."""
        self.instructions: list[Instruction] = []
        self.failures: list[Places] = []
        """If any of these is not zero, the function would have raised an error."""
        self._known: dict[object, int] = {np.float64(0).tobytes(): ZERO, np.float64(1).tobytes(): ONE}
        self._total = 0

    def block(self, size: int) -> Places:
        """Room for new numbers."""
        self._total += size
        if self._total >= self.limit:
            raise NotCompilable(f"it computes over {self.limit:,} numbers")
        number = 2 * len(self.sizes) + 1
        self.sizes[number] = size
        return (number << BITS) + np.arange(size)

    def place(self, operand: Operand) -> Places:
        if isinstance(operand, np.ndarray | np.integer):
            return np.asarray(operand)
        if not isinstance(operand, Tensor):
            return self._constant(np.array(operand, dtype=float))
        if operand.is_complex():
            raise NotCompilable("it uses complex numbers")
        values = operand.detach().double().numpy(force=True)
        if values.size > 1 and (values == values.flat[0]).all():
            return np.broadcast_to(self._constant(np.array(values.flat[0])), values.shape)
        distinct = values[tuple(slice(None if stride else 1) for stride in values.strides)]
        return np.broadcast_to(self._constant(np.array(distinct)), values.shape)

    def map(self, formula: str, *operands: Operand) -> Places:
        """A formula in a, b, c and so on, entry by entry."""
        arrays = list(np.broadcast_arrays(*map(self.place, operands)))
        shape = arrays[0].shape
        if arrays[0].size >= _LONG:
            for axis in range(len(shape)):
                if shape[axis] > 1 and all(_step(array, axis) == 0 for array in arrays):
                    arrays = [array.take([0], axis) for array in arrays]
        if formula not in _NEUTRAL:
            return np.broadcast_to(self._each(formula, arrays), shape)
        (a, b), (left, right) = arrays, _NEUTRAL[formula]
        result, needed = np.where(a == left, b, a), (a != left) & (b != right)
        if needed.all() or needed.sum() > 4 * _LONG:
            return np.broadcast_to(self._each(formula, arrays), shape)
        result[needed] = self._each(formula, [a[needed], b[needed]])
        return np.broadcast_to(result, shape)

    def scan(self, formula: str, x: Places) -> Places:
        """The running result of a formula in a, the result so far, and b, along the last axis."""
        return self.emit(kernels.scan(formula), x.size, (math.prod(x.shape[:-1]), x.shape[-1]), x).reshape(x.shape)

    def sum(self, x: Places) -> Places:
        """Along the last axis."""
        shape, n = x.shape[:-1], x.shape[-1]
        x = x.reshape(math.prod(shape), n)
        if x.size >= 4 * _LONG and n > 1 and (_step(x, 1) == 1 or (len(x) > 1 and _step(x, 0) == 1)):
            return self.product(x, np.full((n, 1), ONE)).reshape(shape)
        return self.sum_into(len(x), np.arange(len(x)).repeat(n), x.ravel()).reshape(shape)

    def sum_into(self, size: int, targets: np.ndarray, terms: Places) -> Places:
        """(size,): for each target, the sum of its terms."""
        order = np.flatnonzero(terms != ZERO)
        order = order[targets[order].argsort(kind="stable")]
        targets, terms, result = targets[order], terms[order], np.full(size, ZERO)
        counts = np.bincount(targets, minlength=size)
        result[targets], several = terms, counts > 1
        operands = int(several.sum()), *counts[several].tolist()
        result[several] = self.emit(kernels.sums, operands[0], operands, terms[several[targets]])
        return result

    def product(self, a: Places, b: Places) -> Places:
        """Of matrices with the same batch dimensions."""
        *batch, m, k = a.shape
        n = b.shape[-1]
        if k == 1:
            return self.map("a * b", a, b)
        if m * n * k < 4 * _LONG:
            pairs = np.stack(np.broadcast_arrays(a[..., :, None, :], b.swapaxes(-1, -2)[..., None, :, :]), -1)
            size = math.prod(batch) * m * n
            return self.emit(kernels.dots, size, (size, k), pairs).reshape(*batch, m, n)
        if batch:
            return np.stack([self.product(*pair) for pair in zip(a, b, strict=True)])
        if m > n:
            # The longer side of the result is the one that later loops will run along.
            return self.product(b.T, a.T).T
        if min(m, k) <= _FEW and max(m, k) <= (_FEW_IN_TILES if n >= TILED else _FEW) and n >= _LONG:
            starts = self._starts(b)
            return self._combine([(weights, starts) for weights in a], n, self.block(m * n))
        if n <= _FEW and k >= _LONG:
            return self._long_dots(self._starts(a), self._starts(b.T), k)
        if m <= _FEW and n <= _FEW_IN_TILES and k >= TILED:
            return self._long_dots(self._starts(b.T), self._starts(a), k).T
        start, letter, stride = self._matrix(b.T)
        if m == 1:
            sizes = (n, k) if letter == ord("N") else (k, n)
            starts = np.array([start, self.in_order(a).flat[0]])
            return self.emit(kernels.gemv, n, (), starts, (letter, *sizes, stride, 1))[None]
        other, other_letter, other_stride = self._matrix(a.T)
        rest = letter, other_letter, n, m, k, stride, other_stride
        return self.emit(kernels.gemm, m * n, (), np.array([start, other]), rest).reshape(m, n)

    def solve_lower(self, tril: Places, b: Places) -> Places:
        """L⁻¹B, for matrices with the same batch dimensions."""
        if b.ndim > 2:
            return np.stack([self.solve_lower(*pair) for pair in zip(tril, b, strict=True)])
        m, n = b.shape
        if m <= 2 * _FEW and n >= _LONG:
            # Row i is (bᵢ − Σ Lᵢₖ rowₖ) / Lᵢᵢ.
            weights = self.map(
                "a / b", np.where(np.eye(m), ONE, self.map("-a", np.tril(tril))), tril.diagonal()[:, None]
            )
            given, out = self._starts(b), self.block(m * n)
            terms = [(weights[i, : i + 1], np.append(out[: i * n : n], given[i])) for i in range(m)]
            return self._combine(terms, n, out)
        if m * m * n <= _FEW**3:
            places = np.append(np.tril(tril), b)
            return self.emit(kernels.substitute, m * n, (m, n), places).reshape(m, n)
        starts = np.array([self.in_order(tril).flat[0], self.in_order(b).flat[0]])
        return self.emit(kernels.trsm, m * n, (), starts, (*b"RUNN", n, m, m * n, 1)).reshape(m, n)

    def cholesky(self, a: Places) -> tuple[Places, Places]:
        """The lower factors, and a status that is zero for those that exist."""
        m = a.shape[-1]
        starts, rest = self.in_order(a)[..., 0, 0].ravel(), (ord("U"), m, m * m, 1)
        out = np.stack([self.emit(kernels.potrf, m * m + 1, (), start, rest) for start in starts])
        return np.tril(out[:, :-1].reshape(a.shape)), out[:, -1].reshape(a.shape[:-2])

    def solve(self, a: Places, b: Places) -> tuple[Places, Places]:
        """A⁻¹B for matrices with the same batch dimensions, and a status that is zero unless A is singular."""
        *batch, m, n = b.shape
        size, kernel = m * (m + n), kernels.gesv
        starts = self.in_order(np.concatenate([a, b], -1).swapaxes(-1, -2))[..., 0, 0].ravel()
        out = np.stack([self.emit(kernel, size + 1 + m, (), start, (m, n, size, 1)) for start in starts])
        return out[:, m * m : size].reshape(*batch, n, m).swapaxes(-1, -2), out[:, size].reshape(batch)

    def in_order(self, x: Places) -> Places:
        """The same numbers, one after another in memory."""
        if x.size == 1 or _step(x.ravel(), 0) == 1:
            return x
        if not ((x >> BITS) & 1).any():
            values = np.empty(x.shape)
            for block in np.unique(x >> BITS).tolist():
                here = x >> BITS == block
                values[here] = self.constants[block][x[here] - (block << BITS)]
            return self._constant(values)
        if x.shape[-1] >= _LONG and (step := _step(x, -1)) is not None:
            return self._rows("a", [x], (step,))
        return self.emit(kernels.each("a", 1), x.size, (x.size,), x).reshape(x.shape)

    def emit(
        self,
        kernel: Kernel,
        size: int,
        before: tuple[int, ...],
        places: Places,
        after: tuple[int, ...] = (),
        are_rows: np.ndarray | np.bool_ = np.False_,
    ) -> Places:
        """The places (size,) of a kernel's result. The same work is done only once."""
        if not size:
            return np.arange(0)
        key = kernel, before, places.tobytes(), after
        if key not in self._known:
            self._known[key] = start = int(self.block(size)[0])
            self.instructions.append(
                Instruction(kernel, start >> BITS, before, np.array(places).ravel(), after, are_rows)
            )
        return self._known[key] + np.arange(size)

    def _constant(self, values: np.ndarray) -> Places:
        key = values.tobytes()
        if key not in self._known:
            number = 2 * len(self.constants)
            self.constants[number], self._known[key] = values.ravel(), number << BITS
        return np.asarray(self._known[key] + np.arange(values.size).reshape(values.shape))

    def _each(self, formula: str, arrays: Sequence[Places]) -> Places:
        shape, size = arrays[0].shape, arrays[0].size
        if size >= 4 * _LONG or (size >= 2 * _LONG and len(shape) > 2):
            axis = int(np.argmax(shape))
            moved = [np.moveaxis(array, axis, -1) for array in arrays]
            along = [_step(array, -1) for array in moved]
            # One loop over everything starts less often, but tiles need each row apart.
            if shape[axis] < TILED or None in along:
                flat = [array.ravel() for array in arrays]
                if None not in (steps := [_step(array, 0) for array in flat]):
                    return self._rows(formula, flat, steps).reshape(shape)
            if shape[axis] >= _LONG and 1 in along:
                moved = [self.in_order(x) if step is None else x for x, step in zip(moved, along, strict=True)]
                steps = [1 if step is None else step for step in along]
                return np.moveaxis(self._rows(formula, moved, steps), -1, axis)
        return self.emit(kernels.each(formula, len(arrays)), size, (size,), np.stack(arrays, -1)).reshape(shape)

    def _rows(self, formula: str, arrays: Sequence[Places], steps: Sequence[int | None]) -> Places:
        like, starts = arrays[0], np.stack([array[..., 0] for array in arrays], -1)
        count, length = like.size // like.shape[-1], like.shape[-1]
        kernel, are_rows = kernels.rows(formula, tuple(steps)), np.tile(np.array(steps, bool), count)
        return self.emit(kernel, like.size, (count, length, length), starts, (), are_rows).reshape(like.shape)

    def _starts(self, x: Places) -> Places:
        """Of the rows, once each lies in one piece."""
        return x[:, 0] if _step(x, 1) == 1 else np.array([self.in_order(row)[0] for row in x])

    def _combine(self, terms: list[tuple[Places, Places]], n: int, out: Places) -> Places:
        """For each row of the new block ``out``, its weights and the starts of the rows that they multiply."""
        groups = [np.hstack([_in_fours(weights, ZERO), _in_fours(rows, rows[0])]) for weights, rows in terms]
        places, block = np.concatenate(groups).ravel(), int(out[0] >> BITS)
        key = "combine", n, np.where(places >> BITS == block, -1, places).tobytes()
        if self._known.setdefault(key, int(out[0])) == out[0]:
            sizes, are_rows = (len(terms), n, n, *map(len, groups)), np.arange(len(places)) % 8 >= 4
            self.instructions.append(Instruction(kernels.combine, block, sizes, places, (), are_rows))
        return (out - out[0] + self._known[key]).reshape(-1, n)

    def _long_dots(self, left: Places, right: Places, length: int) -> Places:
        symmetric, result = np.array_equal(left, right), np.zeros((len(left), len(right) + 3), int)
        groups: list[list[int]] = []
        for i, row in enumerate(left):
            for k, four in enumerate(_in_fours(right[: i + 1] if symmetric else right, right[0])):
                result[i, 4 * k : 4 * k + 4] = 4 * len(groups) + np.arange(4)
                groups.append([row, *four])
        result = result[:, : len(right)]
        sizes, are_rows = (len(groups), length, 0), np.ones(5 * len(groups), bool)
        out = self.emit(kernels.long_dots, 4 * len(groups), sizes, np.array(groups), (), are_rows)
        return out[np.tril(result) + np.tril(result, -1).T if symmetric else result]

    def _matrix(self, x: Places) -> tuple[int, int, int]:
        """As BLAS wants it: the start, whether it is transposed, and the stride between columns."""
        for letter, stored in (("N", x.T), ("T", x)):
            count, length = stored.shape
            stride = int(stored[1, 0] - stored[0, 0]) if count > 1 else length
            regular = x[0, 0] + stride * np.arange(count)[:, None] + np.arange(length)
            if stride >= length and x[0, 0] >> BITS == x[-1, -1] >> BITS and np.array_equal(stored, regular):
                return int(x[0, 0]), ord(letter), stride
        return self._matrix(self.in_order(x.T).T if len(x) > x.shape[1] else self.in_order(x))


def _in_fours(x: Places, filler: int) -> Places:
    return np.append(x, np.full(-len(x) % 4, filler)).reshape(-1, 4)


def _step(x: Places, axis: int) -> int | None:
    """0 or 1, if the places move by that along the axis."""
    if not x.strides[axis]:
        return 0
    step = int(x.take(1, axis).flat[0] - x.flat[0])
    return step if step in (0, 1) and (np.diff(x, axis=axis) == step).all() else None
