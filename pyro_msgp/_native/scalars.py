"""The functions of single numbers that native formulas may call.

``exp`` and ``log`` are written out, to within two units in the last place, since a loop that calls the C
library's cannot be vectorized.
"""

import math
import struct

import numpy as np

from .marks import SciPyFunction, in_python

INF, NAN, PI = math.inf, math.nan, math.pi

fabs, sqrt, power, fmod = math.fabs, math.sqrt, math.pow, np.fmod
floor, ceil, trunc, rint = np.floor, np.ceil, np.trunc, np.rint
sin, cos, tan, asin, acos, atan, atan2 = math.sin, math.cos, math.tan, math.asin, math.acos, math.atan, math.atan2
sinh, cosh, tanh, asinh, acosh, atanh = math.sinh, math.cosh, math.tanh, math.asinh, math.acosh, math.atanh
expm1, erf, erfc, lgamma, hypot = math.expm1, math.erf, math.erfc, math.lgamma, math.hypot
_SPECIAL = "scipy.special.cython_special"
psi, erfinv, erfcx, ndtri, log_ndtr, i0, i1, i0e, i1e = (
    SciPyFunction(_SPECIAL, name, "d")
    for name in ("psi", "erfinv", "erfcx", "ndtri", "log_ndtr", "i0", "i1", "i0e", "i1e")
)
gammainc, gammaincc = (SciPyFunction(_SPECIAL, name, "dd") for name in ("gammainc", "gammaincc"))

_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_ROUNDER = 1.5 * 2.0**52
"""Adding it rounds to a whole number, which is then in the sum's lowest bits."""


@in_python(lambda x: struct.unpack("q", struct.pack("d", x))[0])
def bits(x: float) -> int:
    return int(np.float64(x).view(np.int64))


@in_python(lambda n: struct.unpack("d", struct.pack("Q", n % 2**64))[0])
def from_bits(n: int) -> float:
    return float(np.int64(n).view(np.float64))


def single(x: float) -> float:
    """Rounded to single precision."""
    return np.float64(np.float32(x))


def larger(a: float, b: float) -> float:
    """NaN if either is, as in torch."""
    return a if a > b or a != a else b


def smaller(a: float, b: float) -> float:
    return a if a < b or a != a else b


def exp(x: float) -> float:
    y = 710.0 if x > 710 else x
    y = 0.0 if x < -745.2 else y
    rounded = y * 1.4426950408889634 + _ROUNDER
    k = rounded - _ROUNDER
    r = y - k * _LN2_HIGH - k * _LN2_LOW
    s = r * r
    even = 1 / 2 + s * (1 / 24 + s * (1 / 720 + s * (1 / 40320 + s * (1 / 3628800 + s * (1 / 479001600)))))
    odd = 1 / 6 + s * (1 / 120 + s * (1 / 5040 + s * (1 / 362880 + s * (1 / 39916800 + s * (1 / 6227020800)))))
    # 2ᵏ in two halves, since it may itself be out of range.
    exponents = bits(rounded) - bits(_ROUNDER) + 2046
    half = exponents >> 1
    result = (1 + (r + s * (even + r * odd))) * from_bits(half << 52) * from_bits((exponents - half) << 52)
    return 0.0 if x < -745.2 else result


def log(x: float) -> float:
    tiny = x < 1e-300
    scaled = bits(x * (18446744073709551616.0 if tiny else 1.0))
    # x = 2ᵏ·m with m within √2 of 1, and log m = 2 atanh r.
    biased = (scaled + bits(1.0) - bits(0.7071067811865476)) >> 52
    m = from_bits(scaled - ((biased - 1023) << 52))
    k = from_bits(bits(_ROUNDER) + biased) - _ROUNDER - (1087.0 if tiny else 1023.0)
    r = (m - 1) / (m + 1)
    s = r * r
    tail = 2 / 13 + s * (2 / 15 + s * (2 / 17 + s * (2 / 19 + s * (2 / 21))))
    series = s * (2 / 3 + s * (2 / 5 + s * (2 / 7 + s * (2 / 9 + s * (2 / 11 + s * tail)))))
    result = k * _LN2_HIGH + (2 * r + (r * series + k * _LN2_LOW))
    result = result if x < INF else x
    outside = -INF if x == 0 else NAN
    return result if x > 0 else outside


def log1p(x: float) -> float:
    total = 1 + x
    return log(total) + ((x - (total - 1)) / total if total > 0 and x < INF else 0.0)


def sigmoid(x: float) -> float:
    return 1 / (1 + exp(-x))


def softplus(x: float) -> float:
    return larger(x, 0) + log1p(exp(-fabs(x)))


def logaddexp(a: float, b: float) -> float:
    return larger(a, b) + log1p(exp(0.0 if a == b else -fabs(a - b)))


def remainder(a: float, b: float) -> float:
    rest = fmod(a, b)
    return rest + b if rest != 0 and (rest < 0) != (b < 0) else rest


def floor_divide(a: float, b: float) -> float:
    """As in Python and torch, where 1 // 0.1 is 9, although 1 / 0.1 rounds to 10."""
    rest = fmod(a, b)
    quotient = (a - rest) / b - (rest != 0 and (rest < 0) != (b < 0))
    whole = floor(quotient) + (quotient - floor(quotient) > 0.5)
    return a / b if b == 0 else whole


def trigamma(x: float) -> float:
    """By reflection, ten steps of the recurrence, and the asymptotic series."""
    y, total = 1 - x if x < 0 else x, 0.0
    for k in range(10):
        total += 1 / ((y + k) * (y + k))
    r = 1 / (y + 10)
    s = r * r
    total += r + s / 2 + r * s * (1 / 6 - s * (1 / 30 - s * (1 / 42 - s * (1 / 30 - s * (5 / 66)))))
    return PI * PI / (sin(PI * x) * sin(PI * x)) - total if x < 0 else total
