"""The translator gives what Python gives, or refuses."""

import random
import runpy
import textwrap

import numpy as np
import pytest

from pyro_msgp._native.jit import native

HEADER = """
from pyro_msgp._native.language import Floats, Ints, Matrix, Record

class Cell(Record):
    count: int
    value: float
    flag: bool

class Box(Record):
    cell: Cell
    cells: list[Cell]
    grid: Matrix

def bumped(cell: Cell, by: int) -> int:
    cell.count = (cell.count + by) & 63
    return cell.count
"""


def module_of(source, path):
    path.write_text(HEADER + textwrap.dedent(source))
    return runpy.run_path(path, run_name=path.stem)


class Writer:
    """Random programs. Their floats are small multiples of 1/8, so that no order of a sum rounds differently."""

    def __init__(self, seed):
        self.pick = random.Random(seed).choice

    def whole(self, depth=2):
        if not depth:
            return self.pick(["i", "j", "k", "3", "-2", "0", "box.cell.count", "n[i & 7]", "bumped(box.cell, j)"])
        a, b = self.whole(depth - 1), self.whole(depth - 1)
        forms = [f"({a} {self.pick('+-*&|^')} {b})", f"({a} >> 1)", f"min({a}, {b})", f"abs({a})", f"(-{a})", a]
        return self.pick([*forms, f"({a} if {self.test(depth - 1)} else {b})", f"int({self.real(depth - 1)})"])

    def real(self, depth=2):
        if not depth:
            return self.pick(
                ["u", "v", "0.5", "x[j & 7]", "x[2:][k & 3]", "box.grid[i & 1, 2]", "box.cells[k & 1].value"]
            )
        a, b = self.real(depth - 1), self.pick([self.real, self.whole])(depth - 1)
        return self.pick([f"({a} {self.pick('+-*')} {b})", f"max({a}, {b})", f"({a} / 2)", f"(-{a})", f"abs({a})"])

    def test(self, depth=2):
        if not depth:
            return self.pick(
                [f"{self.whole(0)} {self.pick(['<', '>=', '==', '!='])} {self.real(0)}", "box.cell.flag"]
            )
        a, b = self.test(depth - 1), self.test(depth - 1)
        return self.pick(
            [f"({a} and {b})", f"({a} or {b})", f"(not {a})", f"({a} and {b} or {self.whole(0)} > 0)"]
        )

    def block(self, depth, in_loop):
        return [line for _ in range(self.pick([1, 2, 3])) for line in self.statement(depth, in_loop)]

    def statement(self, depth, in_loop):
        kind = self.pick(
            ["whole", "real", "real", "other"] + ["if", "for", "while"] * bool(depth) + ["leave"] * in_loop
        )
        if kind == "whole":
            return [
                f"{self.pick(['i', 'j', 'k', 'n[k & 7]', 'box.cells[i & 1].count'])} = ({self.whole()} & 31) - 9"
            ]
        if kind == "real":
            target = self.pick(["u", "v", "x[i & 7]", "box.grid[j & 1][k & 3]", "box.cells[j & 1].value"])
            return [f"{target} {self.pick(['=', '+=', '-='])} (int({self.real()}) & 15) / 8"]
        if kind == "other":
            return [
                self.pick(["i, j = j, i", "x[0], x[i & 7] = x[i & 7], x[0]", f"box.cell.flag = {self.test()}"])
            ]
        if kind == "leave":
            return [f"if {self.test(1)}:", f"    {self.pick(['break', 'continue', 'return'])}"]
        body = ["    " + line for line in self.block(depth - 1, in_loop or kind != "if")]
        if kind == "if":
            return [
                f"if {self.test()}:",
                *body,
                "else:",
                *("    " + line for line in self.block(depth - 1, in_loop)),
            ]
        if kind == "while":
            return [f"while n[8] < 40 and {self.test(1)}:", "    n[8] += 1", *body]
        limits = self.pick(["j & 3", "1, 4", "k & 3, -1, -1", "3, 2", "bumped(box.cell, 1) & 3"])
        return [f"for {self.pick('ijk')} in range({limits}):", *body]

    def function(self, name):
        lines = ["i, j, k, u, v = 1, -3, 4, 0.5, -1.25", *self.block(3, False), *self.block(2, False)]
        lines += ["n[9], n[10], n[11], x[8], x[9] = i, j, k, u, v"]
        return (
            f"def {name}(n: Ints, x: Floats, box: Box) -> None:\n"
            + textwrap.indent("\n".join(lines), "    ")
            + "\n"
        )


def outcome(function, module):
    n, x, grid = np.arange(12) - 3, np.arange(10) / 4, np.arange(8.0).reshape(2, 4)
    cells = [module["Cell"](count=k, value=k / 2) for k in range(3)]
    function(n, x, module["Box"](cell=cells[0], cells=cells[1:], grid=grid))
    return n.tolist(), x.tolist(), grid.tolist(), [(cell.count, cell.value, cell.flag) for cell in cells]


@pytest.mark.parametrize("vectorize", [False, True])
def test_generated_programs_do_what_they_do_in_python(vectorize, tmp_path):
    seeds = range(40 * vectorize, 40 * vectorize + 40)
    module = module_of("".join(Writer(seed).function(f"f{seed}") for seed in seeds), tmp_path / "generated.py")
    outcomes = [outcome(module[f"f{seed}"], module) for seed in seeds]
    assert [outcome(native(module[f"f{seed}"], vectorize), module) for seed in seeds] == outcomes
    assert len(set(map(str, outcomes))) > 35


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("for i in range(3):\n    x[i] = 1.0\nelse:\n    x[0] = 2.0", "outside the subset"),
        ("while n[0]:\n    n[0] -= 1\nelse:\n    x[0] = 2.0", "outside the subset"),
        ("x[0::2][1] = 1.0", "only slice"),
        ("x[:2][1] = 1.0", "only slice"),
        ("x[-1] = 1.0", "cannot be negative"),
        ("x[0.0] = 1.0", "must be an integer"),
        ("for i in range(n[0]):\n    pass\nn[1] = i", "may have no value"),
        ("if n[0]:\n    a = 1\nn[1] = a", "may have no value"),
        ("for i in range(0, 8, 2):\n    x[i] = 1.0", "step must be"),
        ("a = 1\na = 0.5", "has the type float, where int"),
        ("n[0] = 1 / 2", "has the type float, where int"),
        ("x[0] = x[1] or 2.0", "would give this number"),
        ("n[0] = n[1] // 2", "outside the subset"),
        ("x[0] = 1 < x[1] < 3", "outside the subset"),
        ("x[0] = x + 1", "needs numbers"),
        ("box.cell.other = 1", "no such field"),
        ("box.cell = box.cells[0]", "only numbers"),
        ("bumped(box.cell, by=1)", "outside the subset"),
        ("bumped(box, 1)", "type Box, where Cell"),
        ("x[0] = len(x)", "no function that can be translated"),
    ],
)
def test_what_it_would_get_wrong_is_refused(body, reason, tmp_path):
    source = "def refused(n: Ints, x: Floats, box: Box) -> None:\n" + textwrap.indent(body, "    ")
    with pytest.raises(SyntaxError, match=reason):
        native(module_of(source, tmp_path / "refused.py")["refused"])


def test_a_record_takes_only_what_native_code_can_read(tmp_path):
    module = module_of("", tmp_path / "records.py")
    cell = module["Cell"]()
    for grid in (np.zeros((2, 4), np.float32), np.zeros((4, 2)).T, np.zeros(8)):
        with pytest.raises(TypeError, match="grid must be a contiguous array"):
            module["Box"](cell=cell, cells=[], grid=grid)
    with pytest.raises(TypeError, match="needs 'grid'"):
        module["Box"](cell=cell, cells=[])
