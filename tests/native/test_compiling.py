"""Records as numba sees them, and the cache of machine code."""

import os
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest

from pyro_msgp._native.jit import native

PROGRAM = """
from pyro_msgp._native.records import Floats, Ints, Matrix, Record

STEP = 3

class Cell(Record):
    count: int
    value: float
    flag: bool

class Box(Record):
    cell: Cell
    grid: Matrix
    cells: list[Cell]

def bumped(cell: Cell) -> int:
    cell.count += STEP
    return cell.count

def work(n: Ints, x: Floats, box: Box) -> None:
    for i in range(2):
        box.grid[i][n[i]] = x[2:][i] / box.cells[i].value
        box.cells[i].flag = bumped(box.cells[i]) > 4
    box.cell.value = box.grid[1][1] + box.cells[1].flag

def outcome(function):
    import numpy as np
    grid, cells = np.arange(8.0).reshape(2, 4), [Cell(count=k, value=k / 2) for k in range(3)]
    function(np.array([3, 1]), np.arange(10) / 4, Box(cell=cells[0], cells=cells[1:], grid=grid))
    return grid.tolist(), [(cell.count, cell.value, cell.flag) for cell in cells]
"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    (tmp_path / "native_program.py").write_text(PROGRAM)
    monkeypatch.syspath_prepend(tmp_path)
    return vars(import_module("native_program"))


def test_machine_code_reads_and_writes_records_as_python_does(program):
    outcome, work = program["outcome"], program["work"]
    assert outcome(native(work)) == outcome(work)
    assert outcome(work)[1] == [(0, 1.75, False), (4, 0.5, False), (5, 1.0, True)]


def test_a_record_takes_only_what_native_code_can_read(program):
    cell = program["Cell"]()
    for grid in (np.zeros((2, 4), np.float32), np.zeros((4, 2)).T, np.zeros(8)):
        with pytest.raises(TypeError, match="grid must be a contiguous array"):
            program["Box"](cell=cell, cells=[], grid=grid)
    with pytest.raises(TypeError, match="needs 'grid'"):
        program["Box"](cell=cell, cells=[])


def said_by_a_new_process(source, folder, cache):
    """What it writes to stderr. It fails unless the machine code agrees with Python."""
    check = "from pyro_msgp._native.jit import native\nassert outcome(native(work)) == outcome(work)"
    (folder / "program.py").write_text(source + check)
    settings = os.environ | {"NUMBA_CACHE_DIR": str(cache)}
    done = subprocess.run([sys.executable, folder / "program.py"], env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr.splitlines()


@pytest.mark.medium
def test_code_is_compiled_once_and_again_when_anything_that_it_uses_changes(tmp_path):
    cache = tmp_path / "cache"
    (line,) = said_by_a_new_process(PROGRAM, tmp_path, cache)
    assert "is compiling" in line
    written = {path: path.stat().st_mtime_ns for path in cache.rglob("*.nbc")}
    assert said_by_a_new_process(PROGRAM, tmp_path, cache) == []
    assert {path: path.stat().st_mtime_ns for path in cache.rglob("*.nbc")} == written != {}
    changes = {"STEP = 3": "STEP = 4", "+= STEP": "-= STEP", "    count: int": "    pad: int\n    count: int"}
    for old, new in changes.items():
        assert len(said_by_a_new_process(PROGRAM.replace(old, new), tmp_path, cache)) == 1


@pytest.mark.medium
def test_it_works_without_a_cache_and_with_a_damaged_one(tmp_path):
    (tmp_path / "a file").touch()
    (line,) = said_by_a_new_process(PROGRAM, tmp_path, tmp_path / "a file")
    assert "cannot keep it" in line
    said_by_a_new_process(PROGRAM, tmp_path, tmp_path / "cache")
    (code,) = (tmp_path / "cache").rglob("*.nbc")
    code.write_bytes(code.read_bytes()[:100])
    assert "cannot keep it" in said_by_a_new_process(PROGRAM, tmp_path, tmp_path / "cache")[0]
