"""The native loops that a program is made of, and the loop that runs one.

A kernel takes its operands ``c`` and the workspace ``w``, which holds every number of the computation. The first
operand is where its result starts in the workspace. Kernels suit any shape, so that models share them.

``rows``, ``combine`` and ``long_dots`` sweep along rows, and can do that a tile at a time. Their next operands are
a count, the length of the tile, and a third that says where the tile's results go.
"""

from collections.abc import Callable
from functools import cache
from typing import cast

from . import scalars
from .marks import SciPyFunction, call, in_any_order
from .records import Floats, Ints
from .scalars import NAN, bits

_BLAS, _LAPACK = "scipy.linalg.cython_blas", "scipy.linalg.cython_lapack"
dgemm, dgemv = SciPyFunction(_BLAS, "dgemm", "IIIIIFFIFIFFI"), SciPyFunction(_BLAS, "dgemv", "IIIFFIFIFFI")
dtrsm, dcopy = SciPyFunction(_BLAS, "dtrsm", "IIIIIIFFIFI"), SciPyFunction(_BLAS, "dcopy", "IFIFI")
dpotrf, dgesv = SciPyFunction(_LAPACK, "dpotrf", "IIFIF"), SciPyFunction(_LAPACK, "dgesv", "IIFIFFIF")
LETTERS = "abcdef"
"""The names of a formula's arguments."""


Kernel = Callable[[Ints, Floats], None]


def _defined(source: str) -> Kernel:
    """The function in this source, which may call those of ``scalars``."""
    defined: dict[str, object] = {}
    exec(source, vars(scalars) | {"Ints": Ints, "Floats": Floats}, defined)
    (function,) = defined.values()
    return cast(Kernel, function)


def run(code: Ints, w: Floats) -> None:
    """Each instruction is a kernel's address, its own length, and its operands. A zero ends them."""
    while code[0]:
        call(code[0], code[2:], w)
        code = code[code[1] :]


@cache
def each(formula: str, count: int) -> Kernel:
    """Operands: the number of results, and for each the places of its ``count`` arguments."""
    reads = "; ".join(f"{LETTERS[k]} = w[c_[{count} * i + {2 + k}]]" for k in range(count))
    return _defined(f"""def each(c_: Ints, w: Floats) -> None:
    out = w[c_[0]:]
    for i in range(c_[1]):
        {reads}
        out[i] = {formula}""")


@cache
def rows(formula: str, steps: tuple[int, ...]) -> Kernel:
    """Operands: the number of rows, their length and stride, and their arguments' starts. These step by 0 or 1."""
    starts = [f"w[c_[{len(steps)} * i + {4 + k}]{':' * step}]" for k, step in enumerate(steps)]
    source = f"""def rows(c_: Ints, w: Floats) -> None:
    for i in range(c_[1]):
        out = w[c_[0] + i * c_[3]:]
        {"; ".join(f"x{k} = {start}" for k, start in enumerate(starts))}
        for j in range(c_[2]):
            {"; ".join(f"{LETTERS[k]} = x{k}{'[j]' * step}" for k, step in enumerate(steps))}
            out[j] = {formula}"""
    return _defined(source)


@cache
def scan(formula: str) -> Kernel:
    """Running results along rows. Operands: the number of rows, their length, and the place of every entry."""
    return _defined(f"""def scan(c: Ints, w: Floats) -> None:
    for i in range(c[1]):
        out, places = w[c[0] + i * c[2]:], c[3 + i * c[2]:]
        out[0] = w[places[0]]
        for j in range(c[2] - 1):
            a, b = out[j], w[places[j + 1]]
            out[j + 1] = {formula}""")


def sums(c: Ints, w: Floats) -> None:
    """Operands: the number of sums, the number of terms in each, and the places of all terms."""
    out, places = w[c[0] :], c[2 + c[1] :]
    for i in range(c[1]):
        total = 0.0
        for k in range(c[2 + i]):
            total += w[places[k]]
        out[i], places = total, places[c[2 + i] :]


def look_up(c: Ints, w: Floats) -> None:
    """Operands: the number of results, the table's length, and the starts of the table and of the indices."""
    out, table, indices = w[c[0] :], w[c[3] :], w[c[4] :]
    for i in range(c[1]):
        index = indices[i] + c[2] if indices[i] < 0 else indices[i]
        out[i] = table[int(index)] if index >= 0 and index < c[2] else NAN


def dots(c: Ints, w: Floats) -> None:
    """Operands: the number of inner products, their length, and the places of all pairs."""
    out, places = w[c[0] :], c[3:]
    for i in range(c[1]):
        total = 0.0
        for _ in range(c[2]):
            total += w[places[0]] * w[places[1]]
            places = places[2:]
        out[i] = total


# For a few long rows, these beat BLAS, which copies them first. Four rows at a time keep the registers busy.


@in_any_order
def long_dots(c: Ints, w: Floats) -> None:
    """Operands: the number of groups, the rows' length, whether to add to the results that are there, and for each
    group a row and four to multiply it by."""
    for i in range(c[1]):
        out, rows = w[c[0] + 4 * i :], c[4 + 5 * i :]
        x, y0, y1, y2, y3 = w[rows[0] :], w[rows[1] :], w[rows[2] :], w[rows[3] :], w[rows[4] :]
        t0, t1, t2, t3 = 0.0, 0.0, 0.0, 0.0
        for j in range(c[2]):
            t0 += x[j] * y0[j]
            t1 += x[j] * y1[j]
            t2 += x[j] * y2[j]
            t3 += x[j] * y3[j]
        if c[3]:
            t0, t1, t2, t3 = t0 + out[0], t1 + out[1], t2 + out[2], t3 + out[3]
        out[0], out[1], out[2], out[3] = t0, t1, t2, t3


def combine(c: Ints, w: Floats) -> None:
    """Rows that are weighted sums of rows, earlier ones of its own included.

    Operands: the number of rows, their length and stride, each one's number of groups, and groups of four weights
    and four rows.
    """
    group = c[4 + c[1] :]
    for i in range(c[1]):
        out = w[c[0] + i * c[3] :]
        for k in range(c[4 + i]):
            a0, a1, a2, a3 = w[group[0]], w[group[1]], w[group[2]], w[group[3]]
            y0, y1, y2, y3 = w[group[4] :], w[group[5] :], w[group[6] :], w[group[7] :]
            if k:
                for j in range(c[2]):
                    out[j] = out[j] + a0 * y0[j] + a1 * y1[j] + a2 * y2[j] + a3 * y3[j]
            else:
                for j in range(c[2]):
                    out[j] = a0 * y0[j] + a1 * y1[j] + a2 * y2[j] + a3 * y3[j]
            group = group[8:]


# Fortran takes everything by reference, so letters and sizes are operands too. w starts with a 0 and a 1.


def gemm(c: Ints, w: Floats) -> None:
    """Operands: A, B, whether each is transposed, m, n, k, and the strides of A and B."""
    dgemm(c[3:], c[4:], c[5:], c[6:], c[7:], w[1:], w[c[1] :], c[8:], w[c[2] :], c[9:], w, w[c[0] :], c[5:])


def gemv(c: Ints, w: Floats) -> None:
    """Operands: A, x, whether A is transposed, its rows, its columns, its stride, and 1."""
    dgemv(c[3:], c[4:], c[5:], w[1:], w[c[1] :], c[6:], w[c[2] :], c[7:], w, w[c[0] :], c[7:])


def substitute(c: Ints, w: Floats) -> None:
    """L⁻¹B. Operands: m, n, and the places of L's entries and then of B's."""
    out, m, n = w[c[0] :], c[1], c[2]
    for i in range(m):
        row = c[3 + i * m :]
        inverse = 1 / w[row[i]]
        for j in range(n):
            total = w[c[3 + m * m + i * n + j]]
            for k in range(i):
                total -= w[row[k]] * out[k * n + j]
            out[i * n + j] = total * inverse


def trsm(c: Ints, w: Floats) -> None:
    """The same, for large matrices. Operands: L, B, four letters, n, m, m·n, and 1."""
    dcopy(c[9:], w[c[2] :], c[10:], w[c[0] :], c[10:])
    dtrsm(c[3:], c[4:], c[5:], c[6:], c[7:], c[8:], w[1:], w[c[1] :], c[8:], w[c[0] :], c[7:])


def potrf(c: Ints, w: Floats) -> None:
    """The Cholesky factor, followed by LAPACK's status. Operands: A, a letter, m, m², and 1."""
    status = w[c[0] + c[4] :]
    status[0] = 0.0
    dcopy(c[4:], w[c[1] :], c[5:], w[c[0] :], c[5:])
    dpotrf(c[2:], c[3:], w[c[0] :], c[3:], status)
    status[0] = bits(status[0])


def gesv(c: Ints, w: Floats) -> None:
    """A's LU factors, A⁻¹B, the status, and the pivots. Operands: A followed by B, m, n, m·(m + n), and 1."""
    out, status = w[c[0] :], w[c[0] + c[4] :]
    status[0] = 0.0
    dcopy(c[4:], w[c[1] :], c[5:], out, c[5:])
    dgesv(c[2:], c[3:], out, c[2:], status[1:], out[c[2] * c[2] :], c[2:], status)
    status[0] = bits(status[0])
