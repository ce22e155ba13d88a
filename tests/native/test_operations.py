"""Each native operation's value and gradient against torch's, on random shapes, strides and edge values."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import randn, tensor
from torch import linalg, special
from torch.nn import functional as F

from pyro_msgp._native import formulas, operations, recorder
from pyro_msgp._native.marks import NotCompilable
from pyro_msgp._native.recorder import compile_function, compile_values
from pyro_msgp._native.stand_ins import STAND_INS

EDGES = [0.0, 1.0, -1.0, 0.5, 2.5, 1e-310, 1e-17, -1e-17, 30.0, -30.0, 709.7, -740.0, 1e300, -1e300]
EDGES += [math.inf, -math.inf, math.nan]

UNARY = (
    "exp expm1 log log1p log2 log10 exp2 sqrt rsqrt reciprocal neg abs sign sgn floor ceil trunc round sigmoid "
)
UNARY += (
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc erfinv lgamma digamma i0 relu logit "
)
UNARY += "isnan isinf isposinf isneginf logical_not nan_to_num"
ONE_ARGUMENT = {name: getattr(torch, name) for name in UNARY.split()}
ONE_ARGUMENT |= {name: getattr(special, name) for name in ["erfcx", "ndtri", "log_ndtr", "i1", "i0e", "i1e"]}
ONE_ARGUMENT |= {
    name: getattr(F, name) for name in ["softplus", "logsigmoid", "leaky_relu", "hardtanh", "elu", "silu"]
}
ONE_ARGUMENT |= {f"pow {power}": lambda x, power=power: x**power for power in [*formulas.POWERS, 1, 1.7]}
ONE_ARGUMENT |= {"clamp": lambda x: x.clamp(-0.5, 1) + x.clamp_min(0.5) + x.clamp_max(0), "rsub": lambda x: 2 - x}
BINARY = "add sub mul div pow atan2 hypot fmod remainder logaddexp maximum minimum xlogy lt le gt ge eq ne "
BINARY += "logical_and logical_or logical_xor"
TWO_ARGUMENTS = {name: getattr(torch, name) for name in BINARY.split()} | {
    "xlog1py": special.xlog1py,
    "igamma": lambda a, b: torch.igamma(a.detach().abs().clamp(0.1, 9), b) + 2 * torch.igammac(tensor(2.0), b),
    "where": lambda a, b: torch.where((a > 0) & ~(b > 1) | (a < -1) ^ (b < 0), a, b),
    "masked_fill": lambda a, b: (a + b).masked_fill(b > 0, 2.0),
    "scaled": lambda a, b: a.add(b, alpha=2).sub(a, alpha=3).addcmul(a, b, value=2).addcdiv(a, b).lerp(b, 0.3),
    "truncated": lambda a, b: a.div(b, rounding_mode="trunc"),
    "floored": lambda a, b: a.div(b, rounding_mode="floor"),
    "floor_divide": lambda a, b: torch.floor_divide(a.detach(), b.detach()),
    "casts": lambda a, b: (a.clamp(-9, 9).nan_to_num().long() + (b.bool() + (a > 0))) * b,
    "cross entropy": lambda a, b: F.binary_cross_entropy_with_logits(
        *torch.broadcast_tensors(a, b), reduction="none"
    ),
}


def in_place(x):
    y = torch.zeros(2, *x.shape, dtype=x.dtype)
    y[0] = x
    y[1, :, ::2] = 3.0
    y.mT[1, 0].add_(x[:, 0]).mul_(2)
    z = x.clone()
    z[z > 0] = 0.25
    return y + z


def picks(x):
    return torch.tensor([0, len(x) - 1, 0])


def first(x):
    return torch.arange(x.numel()).view(x.shape) == 0


OF_A_MATRIX = {
    "sums": lambda x: x.sum() + x.sum(0) + x.sum(1, True) + x.mean() * x.mean(0),
    "products": lambda x: x.prod(0) + x.prod() + x.relu().cumprod(1) + x.cumsum(0),
    "extremes": lambda x: x.max() + x.min() + x.amax(0) + x.amin(1, True) + x.max(0)[0] * x.min(1, True)[0],
    "their indices": lambda x: x * x.max(0)[1] + x.min(1, True)[1],
    "any and all": lambda x: x * (x > 0).any(0) + (x > -1).all(1, True) + (x > 1).any(),
    "logarithmic": lambda x: x.logsumexp(0) + x.logsumexp((0, 1)) + x.softmax(1) + x.log_softmax(0),
    "logcumsumexp": lambda x: x.logcumsumexp(1),
    "mvlgamma": lambda x: (2 + x.abs()).mvlgamma(3),
    "spreads": lambda x: x.var(0, correction=0) + torch.cat([x, x + 1]).std() + x.norm(dim=0) + x.norm(1),
    "joins": lambda x: torch.stack([torch.cat([x, x.flip(0)], 1), x.roll(1, 1).repeat(1, 2)]),
    "triangles": lambda x: x.tril() + 2 * x.triu(1) + x.diagonal().sum() + x[0].diag_embed().trace(),
    "pads": lambda x: F.pad(x, (1, 2, 0, 1), value=1.5) + torch.block_diag(x, x).sum(),
    "indices": lambda x: x[picks(x)] * x.index_select(0, picks(x)) + x.gather(0, picks(x)[:, None]),
    "masks": lambda x: x[torch.arange(x.numel()).view(x.shape) % 3 == 0],
    "scatters": lambda x: x.index_add(0, picks(x), x[picks(x)]).index_fill(0, picks(x)[:1], 2.0),
    "a table": lambda x: (
        x * torch.arange(9.0, dtype=x.dtype).sqrt().take((3 * x.detach().sin().nan_to_num()).floor().long())
    ),
    "takes": lambda x: (
        x.detach().take(picks(x))[:, None] + F.embedding(picks(x), x.detach()) + x.masked_select(first(x)).sum()
    ),
    "copies": lambda x: (
        x.index_copy(0, picks(x)[1:2], x[:1].sin()) + x.detach().masked_scatter(first(x), x.detach().cos())
    ),
    "into views": lambda x: x.slice_scatter(x[:1].sin(), 0, 0, 1).select_scatter(x[:, -1].cos(), 1, 0),
    "into the diagonal": lambda x: x.diagonal_scatter(x.diagonal().sin()),
    "scatter": lambda x: x.scatter(0, torch.zeros_like(x[:1], dtype=torch.long), x[-1:].sin()),
    "fills": lambda x: x.scatter(0, torch.zeros_like(x[:1], dtype=torch.long), 2.0) + x.clone().zero_(),
    "unsafe index": lambda x: torch.ops.aten._unsafe_index(x.detach(), [picks(x)]),
    "index put": lambda x: torch.ops.aten._index_put_impl_(x.clone(), [picks(x)[:1]], x[-1:].sin()),
    "addmv": lambda x: torch.addmv(x[:, 0], x, x[0]) + torch.baddbmm(x[:1, :1], x[None], x.mT[None], alpha=2),
    "unfold": lambda x: torch.cat([x, x]).unfold(0, 2, 1),
    "in place": in_place,
    "mm": lambda x: x @ x.mT @ x + (x.mT @ x).sum(0) + x @ x[0] @ x + x[0] @ x[0],
    "bmm": lambda x: torch.stack([x, x.sin()]) @ torch.stack([x.mT, x.mT.cos()]),
    "addmm": lambda x: torch.addmm(x[0], x.mT, x, beta=2, alpha=-1),
    "with constants": lambda x: x @ torch.arange(3.0 * x.shape[1]).view(3, -1).mT.to(x).cos(),
}


def definite(x):
    return x @ x.mT / x.shape[1] + torch.eye(len(x))


def triangular(upper, left, unit):
    def solve(x):
        tril = linalg.cholesky(definite(x), upper=upper)
        return linalg.solve_triangular(tril, x if left else x.mT, upper=upper, left=left, unitriangular=unit)

    return solve


OF_A_MATRIX |= {
    "cholesky": lambda x: linalg.cholesky(torch.stack([definite(x), definite(x.cos())])),
    "cholesky_solve": lambda x: torch.cholesky_solve(x, linalg.cholesky(definite(x))),
    "cholesky_inverse": lambda x: torch.cholesky_inverse(linalg.cholesky(definite(x))),
    "inverse": lambda x: linalg.inv(definite(x) + definite(x).triu()),
    "solve": lambda x: linalg.solve(definite(x), x) + linalg.solve(definite(x), x[:, 0])[:, None],
    "matrix_exp": lambda x: linalg.matrix_exp(definite(x).triu() - definite(x.cos())),
    "cdist": lambda x: torch.cdist(x, x.cos()),
    "lower": triangular(False, True, False),
    "upper, from the right": triangular(True, False, False),
    "upper with a unit diagonal": triangular(True, True, True),
}
SIDES = st.sampled_from([1, 2, 3, 7, 13, 30, 110])
LAYOUTS = st.sampled_from(["plain", "transposed", "strided"])
quick = settings(max_examples=6, deadline=None, derandomize=True, database=None)


def laid_out(z, shape, layout):
    size = math.prod(shape)
    if layout == "transposed":
        return z[:size].view(shape[::-1]).T
    return (z[: 2 * size : 2] if layout == "strided" else z[:size]).view(shape)


def assert_same(function, size, rtol=1e-9):
    """Record at one point and compare at another."""
    weights = torch.rand(function(randn(size)).shape, dtype=torch.float64)

    def total(z):
        return (function(z) * weights).sum()

    program, z = compile_function(total, randn(size)), randn(size).requires_grad_()
    value = total(z)
    gradient = torch.autograd.grad(value, z)[0] if value.requires_grad else torch.zeros_like(z)
    found, slope = program(z.detach().numpy())
    assert found == pytest.approx(value.item(), rel=rtol, abs=1e-9)
    np.testing.assert_allclose(slope, gradient, rtol=rtol, atol=1e-9 * (1 + gradient.abs().max().item()))


def raw(program, z):
    """The value and the gradient, even if they are not finite."""
    numbers = program.at(np.asarray(z, float))
    return numbers[0], numbers[1:].copy()


def at_points(function, points, length):
    """With one number in a short loop, or many in a vectorized one."""
    count = len(points[0])

    def total(z):
        return function(*z.view(count, length)).double().sum() / length

    program = compile_function(total, torch.full((count * length,), 0.5, dtype=torch.float64))
    for point in points:
        z = tensor(point).repeat_interleave(length).requires_grad_()
        value, (found, slope) = total(z), raw(program, z.detach())
        np.testing.assert_allclose(found, value.item(), rtol=1e-11, atol=1e-15, err_msg=f"at {point}")
        if value.requires_grad and all((abs(each) < 100 and abs(each) > 1e-10) or each == 0 for each in point):
            expected = torch.autograd.grad(value, z)[0]
            if value.isfinite() and expected.isfinite().all():
                np.testing.assert_allclose(slope, expected, rtol=1e-7, atol=1e-12, err_msg=f"gradient at {point}")


@pytest.mark.parametrize("name", ONE_ARGUMENT)
def test_a_function_of_one_number(name):
    # Where the standards leave a result open, or torch's own overflows early, the two may differ.
    edges = [x for x in EDGES if abs(x) < 100] if name in ("digamma", "i0", "i1", "erfcx", "log_ndtr") else EDGES
    edges = [x for x in edges if name != "digamma" or x % 1 or x > 0]
    at_points(ONE_ARGUMENT[name], [[x] for x in [*edges, *(2 * randn(8)).tolist()]], 1)


@pytest.mark.parametrize("name", ["exp", "log", "log1p", "sigmoid", "softplus", "sqrt"])
def test_vectorized_over_the_whole_range(name):
    points = np.r_[EDGES[:-5], np.geomspace(1e-320, 1e300, 60), np.linspace(-746, 700, 60), EDGES[-3:]]
    at_points(ONE_ARGUMENT[name], points[:, None].tolist(), 128)


@pytest.mark.parametrize("name", TWO_ARGUMENTS)
def test_a_function_of_two_numbers(name):
    extreme = [1e-300, 1e150, -1e150, math.inf, -math.inf, math.nan]
    edges = [0.0, 0.1, 1.0, -1.0, 2.5, -30.0] + extreme * (name not in ("igamma", "scaled", "cross entropy"))
    at_points(TWO_ARGUMENTS[name], [[a, b] for a in edges for b in edges] + randn(8, 2).tolist(), 1)


@quick
@given(m=SIDES, n=SIDES, layouts=st.tuples(LAYOUTS, LAYOUTS))
@pytest.mark.parametrize("other", ["same", "row", "column", "number", "constant"])
def test_broadcasting(other, m, n, layouts):
    shape = {"row": (1, n), "column": (m, 1), "number": (1, 1)}.get(other, (m, n))
    constant = laid_out(randn(2 * m * n), shape, layouts[1])

    def function(z):
        b = constant if other == "constant" else laid_out(z[2 * m * n :], shape, layouts[1])
        return laid_out(z, (m, n), layouts[0]) * b + b

    assert_same(function, 4 * m * n)


@quick
@given(m=SIDES.filter(lambda m: m < 100), n=SIDES, layout=LAYOUTS)
@pytest.mark.parametrize("name", OF_A_MATRIX)
def test_a_function_of_a_matrix(name, m, n, layout):
    assert_same(lambda z: OF_A_MATRIX[name](laid_out(z, (m, n), layout)), 2 * m * n)


FACTORIZING = ["cholesky", "cholesky_solve", "cholesky_inverse", "inverse", "solve", "matrix_exp", "lower"]
FACTORIZING += ["upper, from the right", "upper with a unit diagonal"]


@pytest.mark.parametrize("name", OF_A_MATRIX)
def test_a_function_of_a_matrix_with_extreme_entries(name):
    """Where torch has a finite value, native code has the same. Elsewhere a sampler rejects either."""
    start = randn(12)
    size = OF_A_MATRIX[name](start.view(3, 4)).numel()
    program = compile_values(lambda z: OF_A_MATRIX[name](z.view(3, 4)).double().flatten(), start)
    # Beyond these, a factorization's own rounding decides.
    entries = (
        [0.0, 1e-300, 30.0] if name in FACTORIZING else [0.0, 1e-300, -800.0, 800.0, 2.0**100, -math.inf, math.inf]
    )
    for entry, places in itertools.product(entries, [[5], [0, 1, 2, 3], [2, 6, 10]]):
        z = start.index_fill(0, torch.tensor(places), entry)
        expected = OF_A_MATRIX[name](z.view(3, 4)).double().flatten().numpy()
        finite, scale = np.isfinite(expected), np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max()
        found = program.at(z.numpy())[:size]
        np.testing.assert_allclose(
            found[finite], expected[finite], 1e-7, 1e-9 * scale, err_msg=f"{entry} at {places}"
        )
        assert not np.isfinite(found[~finite]).any(), (entry, places)


@pytest.mark.parametrize("rate", [1e-9, 1.0, 1e5, 1e12])
def test_matrix_exp_of_a_stiff_system(rate):
    program = compile_values(lambda z: torch.matrix_exp(z.view(2, 2)).flatten(), randn(4))
    expected = [math.exp(-rate), 0, rate * (math.exp(-0.3) - math.exp(-rate)) / (rate - 0.3), math.exp(-0.3)]
    np.testing.assert_allclose(program.at(np.array([-rate, 0, rate, -0.3])), expected, 1e-9, 1e-15)


def test_no_operation_stays_out_of_the_tables(monkeypatch):
    """A new rule fails here until one of the functions above uses it, or its gradient does."""
    used = set()

    class Watched(dict):
        def __contains__(self, name):
            return used.add(name) or super().__contains__(name)

    def watched(name, rule):
        return lambda *arguments, **options: used.add(name) or rule(*arguments, **options)

    monkeypatch.setattr(recorder, "RULES", {name: watched(name, rule) for name, rule in operations.RULES.items()})
    monkeypatch.setattr(recorder, "MOVES", Watched(operations.MOVES))
    monkeypatch.setattr(recorder, "STAND_INS", {key: watched(each, each) for key, each in STAND_INS.items()})
    monkeypatch.setattr(recorder, "link", lambda *_: None)
    for table, shape in [(ONE_ARGUMENT, (1, 12)), (TWO_ARGUMENTS, (2, 6)), (OF_A_MATRIX, (1, 3, 4))]:
        for function in table.values():
            compile_function(lambda z, f=function, shape=shape: f(*z.view(shape)).double().sin().sum(), randn(12))
    unused = {*operations.RULES, *operations.MOVES, *STAND_INS.values()} - used
    assert not unused, " ".join(map(str, unused))


@pytest.mark.parametrize("factorize", [linalg.cholesky, linalg.inv])
def test_a_failed_factorization_is_nan_even_if_nothing_uses_it(factorize):
    program = compile_function(lambda z: (factorize(z.diag()), z.sum())[1], tensor([1.0, 2.0]))
    assert math.isnan(program(np.array([1.0, 0.0]))[0])
    assert program(np.array([1.0, 3.0]))[0] == 4


def test_too_much_is_refused():
    with pytest.raises(NotCompilable, match="over 1,000 numbers"):
        compile_function(lambda z: (z[:, None] * z).sum(), randn(40), limit=1000)
