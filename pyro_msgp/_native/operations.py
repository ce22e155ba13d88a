"""What each of torch's operations writes on a tape. To support another, add it here or to ``FORMULAS``.

A rule takes the tape and the operation's arguments in the order of its schema. Those that depend on the point come
as places, and the others as they were given.
"""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from .formulas import DIVISIONS, FORMULAS, POWERS, SCANS
from .kernels import LETTERS, look_up
from .marks import NotCompilable
from .tape import ONE, ZERO, Operand, Places, Tape

Dims = int | Sequence[int] | None
Rule = Callable[..., Places | Sequence[Places]]
_R = TypeVar("_R", bound=Rule)
RULES: dict[str, Rule] = {}
"""By name, or by name and overload."""

VARYING_INDEX = "an index or a shape depends on a latent value"

MOVES = {
    **dict.fromkeys(["cat", "stack", "flip", "roll", "repeat", "tril", "triu", "diag_embed", "block_diag"], (0,)),
    **dict.fromkeys(["index", "_unsafe_index", "index_select", "gather", "masked_select"], (0,)),
    **dict.fromkeys(["select_backward", "slice_backward", "diagonal_backward", "embedding"], (0,)),
    **dict.fromkeys(["slice_scatter", "select_scatter", "diagonal_scatter"], (0, 1)),
    **dict.fromkeys(["constant_pad_nd", "masked_scatter", "index_put", "_index_put_impl"], (0, 2)),
    **dict.fromkeys(["scatter", "index_fill", "index_copy"], (0, 3)),
}
"""The operations that only move entries, and which of their arguments those come from."""


def move(tape: Tape, operation: Callable[..., Tensor], data: tuple[int, ...], *arguments: Any) -> Places:
    """torch itself moves the places, which float64 holds exactly. Where it fills in zeros, those mean ``ZERO``."""

    def convert(x: Any) -> object:
        if isinstance(x, list | tuple):
            return [convert(each) for each in x]
        return (
            float(tape.place(x)) if isinstance(x, int | float) else torch.from_numpy(tape.place(x).astype(float))
        )

    moved = operation(*(convert(x) if k in data else _fixed(x) for k, x in enumerate(arguments)))
    return moved.numpy().astype(np.int64)


def rule(*names: str) -> Callable[[_R], _R]:
    def enter(function: _R) -> _R:
        RULES.update(dict.fromkeys(names, function))
        return function

    return enter


def _fixed(x: Any) -> Any:
    if any(isinstance(each, np.ndarray) for each in (x if isinstance(x, list | tuple) else [x])):
        raise NotCompilable(VARYING_INDEX)
    return x


# Entry by entry


def _apply(formula: str, count: int, tape: Tape, *arguments: Operand) -> Places:
    return tape.map(formula, *arguments[:count])


for _name, _formula in FORMULAS.items():
    RULES[_name] = partial(_apply, _formula, 1 + LETTERS.index(max(re.findall(r"\b[a-f]\b", _formula))))


def _scaled(tape: Tape, x: Operand, factor: float) -> Operand:
    return x if factor == 1 else tape.map("a * b", x, factor)


@rule("where")
def _where(tape: Tape, mask: Operand, a: Operand, b: Operand) -> Places:
    if isinstance(mask, Tensor):
        return np.where(mask.numpy(), tape.place(a), tape.place(b))
    return tape.map("b if a else c", mask, a, b)


@rule("clamp")
def _clamp(tape: Tape, x: Operand, low: Operand | None, high: Operand | None) -> Places:
    x = x if low is None else tape.map(FORMULAS["maximum"], x, low)
    return tape.place(x) if high is None else tape.map(FORMULAS["minimum"], x, high)


@rule("pow")
def _pow(tape: Tape, x: Operand, exponent: Operand) -> Places:
    if isinstance(exponent, int | float) and exponent in (1, *POWERS):
        return tape.place(x) if exponent == 1 else tape.map(POWERS[exponent], x)
    return tape.map("power(a, b)", x, exponent)


@rule("polygamma")
def _polygamma(tape: Tape, order: int, x: Places) -> Places:
    if order > 1:
        raise NotCompilable("it uses polygamma above order 1")
    return tape.map("trigamma(a)" if order else "psi(a)", x)


@rule("mvlgamma")
def _mvlgamma(tape: Tape, x: Places, p: int) -> Places:
    terms = tape.map("lgamma(a)", tape.map("a - b", x[..., None], torch.from_numpy(np.arange(p) / 2)))
    return tape.map("a + b", tape.sum(terms), p * (p - 1) / 4 * math.log(math.pi))


@rule("nan_to_num")
def _nan_to_num(tape: Tape, x: Places, nan: float | None, high: float | None, low: float | None) -> Places:
    most = float(np.finfo(float).max)
    ends = most if high is None else high, -most if low is None else low
    return tape.map("b if a != a else c if a == INF else d if a == -INF else a", x, nan or 0, *ends)


@rule("binary_cross_entropy_with_logits")
def _cross_entropy(
    tape: Tape, x: Operand, y: Operand, weight: Operand | None, positive: Operand | None, reduction: int
) -> Places:
    factor = 1 if positive is None else tape.map("1 + (a - 1) * b", positive, y)
    loss = tape.map("(1 - b) * a + c * softplus(-a)", x, y, factor)
    loss = loss if weight is None else tape.map("a * b", loss, weight)
    return (_mean if reduction == 1 else _sum)(tape, loss) if reduction else loss


RULES |= {
    "add": lambda t, a, b, alpha: t.map("a + b", a, _scaled(t, b, alpha)),
    "sub": lambda t, a, b, alpha: t.map("a - b", a, _scaled(t, b, alpha)),
    "rsub": lambda t, a, b, alpha: t.map("a - b", b, _scaled(t, a, alpha)),
    "div": lambda t, a, b, mode=None: t.map(DIVISIONS[mode], a, b),
    "round.default": lambda t, a: t.map("rint(a)", a),
    "masked_fill": lambda t, a, mask, value: _where(t, mask, value, a),
    "clone": lambda t, a, *_: a,
    "_to_copy": lambda t, a, *_: a,
    "copy": lambda t, a, source, *_: t.place(source),
    "fill": lambda t, a, value: t.place(value),
    "zero": lambda t, a: np.array(ZERO),
    "log_sigmoid_forward": lambda t, a: (t.map("-softplus(-a)", a), np.array(ZERO)),
    "logit": lambda t, a, eps: t.map("log(a / (1 - a))", _clamp(t, a, eps, eps and 1 - eps)),
    "logit_backward": lambda t, g, a, eps: t.map("0.0 if b < c or b > 1 - c else a / (b - b * b)", g, a, eps or 0),
}


# Along dimensions


def _reduce(along_last: Callable[[Places], Places], x: Places, dims: Dims, keep: bool) -> Places:
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    axes = sorted(axis % x.ndim for axis in listed) if x.ndim else []
    moved = np.moveaxis(x, axes, range(-len(axes), 0))
    flat = moved.reshape(*moved.shape[: x.ndim - len(axes)], math.prod(x.shape[axis] for axis in axes))
    return np.expand_dims(along_last(flat), axes if keep else ())


def _sum(tape: Tape, x: Operand, dims: Dims = None, keep: bool = False, *_: object) -> Places:
    return _reduce(tape.sum, tape.place(x), dims, keep)


def _mean(tape: Tape, x: Places, dims: Dims = None, keep: bool = False, *_: object) -> Places:
    total = _sum(tape, x, dims, keep)
    return tape.map("a / b", total, x.size // max(1, total.size))


def _fold(formula: str, tape: Tape, x: Places, dims: Dims = None, keep: bool = False, *_: object) -> Places:
    return _reduce(lambda flat: tape.scan(formula, flat)[..., -1], x, dims, keep)


def _scan(formula: str, tape: Tape, x: Places, dim: int, *_: object) -> Places:
    return tape.scan(formula, x.swapaxes(dim, -1)).swapaxes(dim, -1) if x.ndim else x


def _extreme(formula: str, beats: str, tape: Tape, x: Places, dim: int, keep: bool) -> tuple[Places, Places]:
    """The value, and its first index: the count of the running extremes that it beats."""
    best = _fold(formula, tape, x, dim, True)
    index = _sum(tape, tape.map(beats, best, _scan(formula, tape, x, dim)), dim, keep)
    return best.reshape(index.shape), index


@rule("logsumexp")
def _logsumexp(tape: Tape, x: Places, dims: Dims, keep: bool) -> Places:
    top = tape.map("0.0 if fabs(a) == INF else a", _fold(SCANS["max"], tape, x, dims, True))
    total = _sum(tape, tape.map("exp(a - b)", x, top), dims, keep)
    return tape.map("log(a) + b", total, top.reshape(total.shape))


@rule("var.correction")
def _variance(tape: Tape, x: Places, dims: Dims, correction: float | None, keep: bool) -> Places:
    total = _sum(tape, tape.map("(a - b) * (a - b)", x, _mean(tape, x, dims, True)), dims, keep)
    return tape.map("a / b", total, x.size // total.size - (1 if correction is None else correction))


@rule("std.correction")
def _deviation(tape: Tape, x: Places, dims: Dims, correction: float | None, keep: bool) -> Places:
    return tape.map("sqrt(a)", _variance(tape, x, dims, correction, keep))


@rule("linalg_vector_norm")
def _norm(tape: Tape, x: Places, order: float, dims: Dims, keep: bool, *_: object) -> Places:
    if not 0 < order < math.inf:
        raise NotCompilable(f"it uses a norm of order {order}")
    return _pow(tape, _sum(tape, _pow(tape, tape.map("fabs(a)", x), order), dims, keep), 1 / order)


RULES |= {
    "sum": _sum,
    "mean": _mean,
    "sum.default": lambda t, x, _: _sum(t, x),
    "mean.default": lambda t, x, _: _mean(t, x),
    **dict.fromkeys(["amax", "max.default"], partial(_fold, SCANS["max"])),
    **dict.fromkeys(["amin", "min.default"], partial(_fold, SCANS["min"])),
    "max.dim": partial(_extreme, SCANS["max"], "a > b"),
    "min.dim": partial(_extreme, SCANS["min"], "a < b"),
    "any": lambda t, x, *rest: _fold(SCANS["max"], t, t.map("a != b", x, 0), *rest),
    "all": lambda t, x, *rest: _fold(SCANS["min"], t, t.map("a != b", x, 0), *rest),
    "cumsum": partial(_scan, SCANS["sum"]),
    "logcumsumexp": partial(_scan, FORMULAS["logaddexp"]),
    "trace": lambda t, x: t.sum(x.diagonal()),
    "_log_softmax": lambda t, x, dim, _: t.map("a - b", x, _logsumexp(t, x, dim, True)),
    "_softmax": lambda t, x, dim, _: t.map("exp(a - b)", x, _logsumexp(t, x, dim, True)),
    "_log_softmax_backward_data": lambda t, g, y, dim, _: t.map("a - exp(b) * c", g, y, _sum(t, g, dim, True)),
    "_softmax_backward_data": lambda t, g, y, dim, _: t.map(
        "b * (a - c)", g, y, _sum(t, t.map("a * b", g, y), dim, True)
    ),
}


# Sums through an index


def _accumulate(tape: Tape, base: Operand, pick: Callable[[Tensor], Tensor], terms: Operand) -> Places:
    """Add ``terms`` to the entries of ``base`` that ``pick`` takes."""
    start = tape.place(base)
    targets = pick(torch.from_numpy(np.arange(start.size).reshape(start.shape))).numpy()
    given = np.append(start, np.broadcast_to(tape.place(terms), targets.shape))
    return tape.sum_into(start.size, np.append(np.arange(start.size), targets), given).reshape(start.shape)


@rule("index_put", "_index_put_impl")
def _index_put(tape: Tape, x: Operand, index: list[Tensor], values: Operand, add: bool, *_: object) -> Places:
    if add:
        return _accumulate(tape, x, lambda every: torch.ops.aten.index(every, _fixed(index)), values)
    mask, given = index[0], tape.place(values)
    if len(index) == 1 and isinstance(mask, np.ndarray) and given.size == 1 and mask.shape == np.shape(x):
        return _where(tape, mask, given.reshape(()), x)
    return move(tape, torch.ops.aten.index_put, (0, 2), x, index, given)


@rule("take")
def _take(tape: Tape, table: Operand, index: Tensor | Places) -> Places:
    if isinstance(index, Tensor):
        return move(tape, torch.take, (0,), table, index)
    entries = tape.in_order(tape.place(_fixed(table)).ravel())
    starts = np.array([entries[0], tape.in_order(index).flat[0]])
    return tape.emit(look_up, index.size, (index.size, entries.size), starts).reshape(index.shape)


@rule("index_add")
def _index_add(tape: Tape, x: Operand, dim: int, index: Tensor, terms: Operand, alpha: float) -> Places:
    return _accumulate(tape, x, lambda every: every.index_select(dim, _fixed(index)), _scaled(tape, terms, alpha))


@rule("scatter_add")
def _scatter_add(tape: Tape, x: Operand, dim: int, index: Tensor, terms: Operand) -> Places:
    used = tape.place(terms)[tuple(map(slice, index.shape))]
    return _accumulate(tape, x, lambda every: every.gather(dim, _fixed(index)), used)


@rule("scatter.src")
def _scatter(tape: Tape, x: Operand, dim: int, index: Tensor | Places, values: Operand) -> Places:
    base = tape.place(x)
    if isinstance(index, Tensor) or index.shape != np.shape(values) or index.shape[dim] != 1:
        return move(tape, torch.scatter, (0, 3), base, dim, index, values)
    # The gradient of an extreme goes to whichever entry attained it.
    return tape.map("c if a == b else d", index, torch.from_numpy(np.indices(base.shape)[dim]), values, base)


@rule("unfold_backward")
def _unfold_backward(tape: Tape, terms: Places, shape: list[int], dim: int, size: int, step: int) -> Places:
    return _accumulate(tape, np.full(shape, ZERO), lambda every: every.unfold(dim, size, step), terms)


# Matrices


def _batched(tape: Tape, *matrices: Operand) -> list[Places]:
    arrays = [tape.place(matrix) for matrix in matrices]
    batch = np.broadcast_shapes(*(array.shape[:-2] for array in arrays))
    return [np.broadcast_to(array, batch + array.shape[-2:]) for array in arrays]


def _transposed(x: Places) -> Places:
    return x.swapaxes(-1, -2)


def _identity(like: Places) -> Places:
    return np.broadcast_to(ONE * np.eye(like.shape[-1], dtype=np.int64), like.shape)


@rule("mm", "bmm", "mv", "dot")
def _product(tape: Tape, left: Operand, right: Operand) -> Places:
    a, b = tape.place(left), tape.place(right)
    result = tape.product(a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None])
    return result.reshape(a.shape[:-1] + b.shape[-1:] * (b.ndim > 1))


@rule("addmm", "baddbmm", "addmv")
def _add_product(tape: Tape, x: Operand, a: Operand, b: Operand, beta: float, alpha: float) -> Places:
    return tape.map("a + b", _scaled(tape, x, beta) if beta else 0, _scaled(tape, _product(tape, a, b), alpha))


@rule("linalg_cholesky_ex")
def _cholesky(tape: Tape, x: Places, upper: bool, check: bool) -> tuple[Places, Places]:
    tril, status = tape.cholesky(_transposed(x) if upper else x)
    tape.failures += [status] if check else []
    return _transposed(tril) if upper else tril, status


@rule("linalg_solve_triangular")
def _solve_triangular(tape: Tape, matrix: Operand, right: Operand, upper: bool, left: bool, unit: bool) -> Places:
    a, b = _batched(tape, matrix, right)
    if not left:
        return _transposed(_solve_triangular(tape, _transposed(a), _transposed(b), not upper, True, unit))
    a = np.where(_identity(a), ONE, a) if unit else a
    if upper:
        return tape.solve_lower(a[..., ::-1, ::-1], b[..., ::-1, :])[..., ::-1, :]
    return tape.solve_lower(a, b)


@rule("cholesky_solve")
def _cholesky_solve(tape: Tape, right: Operand, factor: Operand, upper: bool) -> Places:
    tril = _transposed(tape.place(factor)) if upper else tape.place(factor)
    half = _solve_triangular(tape, tril, right, False, True, False)
    return _solve_triangular(tape, _transposed(tril), half, True, True, False)


@rule("cholesky_inverse")
def _cholesky_inverse(tape: Tape, factor: Places, upper: bool) -> Places:
    return _cholesky_solve(tape, _identity(factor), factor, upper)


@rule("linalg_inv_ex")
def _inverse(tape: Tape, x: Places, check: bool) -> tuple[Places, Places]:
    inverse, status = tape.solve(x, _identity(x))
    tape.failures += [status] if check else []
    return inverse, status
