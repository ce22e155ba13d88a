"""Loops over vectors, and random numbers, for samplers."""

import numpy as np

from .marks import in_any_order, in_python
from .records import Floats, Ints, Record
from .scalars import PI, cos, log, sqrt


@in_python(lambda n: (n + 2**63) % 2**64 - 2**63)
def wrapped(n: int) -> int:
    """Cut to 64 bits with a sign, as native products are anyway."""
    return n


_GOLDEN, _FIRST_MIXER, _SECOND_MIXER = map(wrapped, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


class Random(Record):
    count: int
    """SplitMix64's state is this multiple of its increment. numba takes it that a sum never overflows."""

    def __init__(self, seed: int) -> None:
        super().__init__(count=wrapped(seed * pow(_GOLDEN, -1, 2**64)))


class Progress(Record):
    """Another thread or process reads and writes it while a chain runs."""

    done: int
    stop: bool


def uniform(random: Random) -> float:
    """SplitMix64, strictly between 0 and 1."""
    random.count += 1
    z = wrapped(random.count * _GOLDEN)
    z = wrapped((z ^ shifted(z, 30)) * _FIRST_MIXER)
    z = wrapped((z ^ shifted(z, 27)) * _SECOND_MIXER)
    return (shifted(z ^ shifted(z, 31), 12) + 0.5) / 2.0**52


def shifted(z: int, count: int) -> int:
    """To the right, filling with zeros."""
    return (z >> count) & ((1 << (64 - count)) - 1)


def normal(random: Random) -> float:
    return sqrt(-2 * log(uniform(random))) * cos(2 * PI * uniform(random))


def below(random: Random, count: int) -> int:
    """A whole number from 0 up to ``count`` − 1, or 0."""
    return int(uniform(random) * count)


@in_python(lambda count, source, target: np.copyto(target[:count], source[:count]))
def copy(count: int, source: Floats, target: Floats) -> None:
    for i in range(count):
        target[i] = source[i]


@in_python(lambda count, factor, x, total: np.add(total[:count], factor * x[:count], total[:count]))
def add(count: int, factor: float, x: Floats, total: Floats) -> None:
    for i in range(count):
        total[i] += factor * x[i]


@in_python(lambda count, a, b, out: np.multiply(a[:count], b[:count], out[:count]))
def multiply(count: int, a: Floats, b: Floats, out: Floats) -> None:
    for i in range(count):
        out[i] = a[i] * b[i]


@in_python(lambda count, a, b: float(a[:count] @ b[:count]))
@in_any_order
def dot(count: int, a: Floats, b: Floats) -> float:
    """In four parts, since one running sum would wait for itself."""
    part = (count >> 4) << 2
    t0, t1, t2, t3 = 0.0, 0.0, 0.0, 0.0
    for i in range(part):
        t0 += a[i] * b[i]
        t1 += a[i + part] * b[i + part]
        t2 += a[i + 2 * part] * b[i + 2 * part]
        t3 += a[i + 3 * part] * b[i + 3 * part]
    for i in range(4 * part, count):
        t0 += a[i] * b[i]
    return t0 + t1 + t2 + t3


@in_python(lambda count, values, places, target: target.put(places, values))
def scatter(count: int, values: Floats, places: Ints, target: Floats) -> None:
    for i in range(count):
        target[places[i]] = values[i]


@in_python(lambda count, source, places, values: source.take(places, out=values))
def gather(count: int, source: Floats, places: Ints, values: Floats) -> None:
    for i in range(count):
        values[i] = source[places[i]]
