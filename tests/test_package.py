"""The layout of the package, and its documents."""

import ast
import doctest
import graphlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyro
import pytest
import torch
from matplotlib import pyplot
from matplotlib.image import imread
from sklearn.svm import SVC
from support import short_run

import pyro_msgp
from pyro_msgp import plots
from pyro_msgp.__main__ import main

ROOT = Path(__file__).parents[1]
PACKAGE = Path(pyro_msgp.__file__).parent
PAGES = [
    "start",
    "peaks",
    "models",
    "scales",
    "sums",
    "tables",
    "inference",
    "extending",
    "deployment",
    "classification",
]
FOLDERS = [
    "_runtime",
    "_core",
    "_native",
    "_rkhs",
    "_families",
    "_objectives",
    "_predict",
    "_files",
    "_model",
    "_density",
    "_report",
    "_infer",
    "_fit",
    "_estimators",
    "_peaks",
    "_machines",
    "plots",
]
TREES = {path: ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}
PUBLIC = [getattr(module, name) for module in (pyro_msgp, plots) for name in module.__all__]


def imported_files(path):
    for node in ast.walk(TREES[path]):
        if isinstance(node, ast.ImportFrom) and node.level and node.module:
            target = path.parents[node.level - 1].joinpath(*node.module.split("."))
            yield target / "__init__.py" if target.is_dir() else target.with_suffix(".py")


def folder_of(path):
    return path.relative_to(PACKAGE).parts[0]


def test_names_load_lazily_and_the_runtime_needs_no_torch():
    modules = [f"pyro_msgp._runtime.{path.stem}" for path in (PACKAGE / "_runtime").glob("[a-z]*.py")]
    script = f"import sys, {', '.join(modules)}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-W", "error", "-c", script]).returncode == 0
    assert [getattr(pyro_msgp, name).__name__ for name in pyro_msgp.__all__] == pyro_msgp.__all__
    with pytest.raises(AttributeError):
        _ = pyro_msgp.missing


def test_the_version_names_the_file_format():
    from pyro_msgp import __version__
    from pyro_msgp._runtime.files import FORMAT_VERSION

    assert __version__.startswith(f"0.{FORMAT_VERSION}.")


def test_imports_go_one_way():
    imports = {path: set(imported_files(path)) for path in TREES}
    graphlib.TopologicalSorter(imports).prepare()
    for path in (path for path in TREES if path.parent != PACKAGE):
        assert {folder_of(each) for each in imports[path]} <= set(FOLDERS[: FOLDERS.index(folder_of(path)) + 1]), (
            path
        )


def test_only_the_families_spell_their_parameters():
    names = {"log_width", "sigma", "sigma_ratio", "covariance", "lengthscale", "variance", "period", "LOG_WIDTH"}
    # The names in files and ArviZ data are fixed, and the demo is a user.
    for path in (
        path for path in TREES if folder_of(path) not in ("_rkhs", "_families", "_runtime", "_files", "_demo.py")
    ):
        nodes = list(ast.walk(TREES[path]))
        used = {n.value for n in nodes if isinstance(n, ast.Constant)} | {
            n.name for n in nodes if isinstance(n, ast.alias)
        }
        assert not used & names, path


def test_other_folders_use_only_the_declared_interface_of_kernels_and_bases():
    own = [tree for path, tree in TREES.items() if folder_of(path) in ("_rkhs", "_families")]
    private = {node.attr for tree in own for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    private = {name for name in private if re.match("_[a-z]", name)} - {"_replace"}
    for path in (path for path in TREES if folder_of(path) not in ("_core", "_rkhs", "_families")):
        for node in ast.walk(TREES[path]):
            if isinstance(node, ast.Attribute) and node.attr in private:
                assert not re.search("kernel|basis", ast.unparse(node.value)), (path, ast.unparse(node))


def test_only_the_list_of_terms_knows_the_classes_of_a_sum():
    knowing = {path.name for path in TREES if re.search(r"Sum(Kernel|Family|Basis)", path.read_text("utf-8"))}
    assert knowing == {"kernel.py", "sums.py", "catalog.py", "parts.py", "codec.py", "upgrades.py"}


def test_one_file_knows_about_processes():
    knowing = [
        path.name
        for path in TREES
        if re.search(r"is_shard|distributed\.\w|\.gather\(\w+\)", path.read_text("utf-8"))
    ]
    assert knowing == ["dataset.py"]


def test_the_benchmarks_and_the_example_use_nothing_private():
    for path in [*(ROOT / "benchmarks").glob("*.py"), ROOT / "docs" / "gabor.py"]:
        assert not re.search(r"pyro_msgp\._|model\._[a-z]", path.read_text("utf-8")), path
    assert (ROOT / "docs" / "gabor.py").read_text("utf-8") in (ROOT / "docs" / "extending.md").read_text("utf-8")


@pytest.mark.parametrize("thing", PUBLIC, ids=lambda thing: thing.__name__)
def test_a_public_name_documents_its_arguments_and_its_example_runs(thing, monkeypatch, tmp_path):
    text = inspect.getdoc(thing)
    listed = ", ".join(re.findall(r"^    (\w+(?:, \w+)*): ", text, re.MULTILINE)).split(", ")
    assert inspect.signature(thing).parameters.keys() <= set(listed)
    assert inspect.isclass(thing) or "Returns:" in text or thing is pyro_msgp.register_pair

    X = np.linspace(-3, 3, 40)[:, None]
    y = np.exp(-(X[:, 0] ** 2)) + np.random.default_rng(0).normal(0, 0.02, 40)
    names = {"X": X, "y": y, "np": np, "pyro": pyro, "torch": torch, "dist": pyro.distributions, "SVC": SVC}
    names |= {"plots": plots} | {name: getattr(pyro_msgp, name) for name in pyro_msgp.__all__}
    monkeypatch.chdir(tmp_path)
    with short_run():
        failed, run = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, names, "", "", 0))
    pyplot.close("all")
    assert run > failed == 0


def test_the_reference_has_every_public_name_and_each_method_names_its_arguments():
    page = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert set(re.findall(r":: pyro_msgp\.(\w+)\n", page)) == {*pyro_msgp.__all__, "plots"}
    for kind in (each for each in PUBLIC if hasattr(each, "fit")):
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if name[0] != "_" and method.__module__.startswith("pyro_msgp"):
                arguments = inspect.signature(method).parameters.keys() - {"self"}
                assert arguments <= set(re.findall(r"``(\w+)", method.__doc__)), (kind, name)


def test_completion_shows_only_what_is_documented():
    X = np.linspace(0, 1, 20)[:, None]
    model, page = pyro_msgp.MultiscaleModel(X, 1), (ROOT / "docs" / "reference.md").read_text("utf-8")
    with short_run():
        result = pyro_msgp.run_map(model, X, np.sin(9 * X[:, 0]), max_iter=1)
    for each in (model, result, pyro_msgp.diagnose(result), pyro_msgp.log_density(model, X, X[:, 0])):
        listed = re.search(rf"\.{type(each).__name__}\b.*\n.*", page)[0] + " " + each.__doc__
        assert {name for name in dir(each) if name[0] != "_"} <= set(re.findall(r"\w+", listed))
    assert "samples" in dir(result)


def test_the_readmes_links_lead_somewhere():
    """``make docs`` checks those of the other pages."""
    paths = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / "README.md").read_text("utf-8"))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.medium
def test_the_demo(tmp_path, capsys):
    main(["--quick", "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    found = re.findall(r"sigma\[\d, 0\] +(\S+) +(\S+) +(\S+)", printed)
    assert len(found) == 3
    for truth, fitted, sampled in found:
        assert (float(fitted), float(sampled)) == pytest.approx((float(truth),) * 2, rel=0.25)
    assert len(re.findall(r"test RMSE \d+ m", printed)) == 2
    for name in ("scales.png", "bumps.png", "terrain.png"):
        assert str(tmp_path.resolve() / name) in printed
        assert imread(tmp_path / name).std() > 0.05


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
@pytest.mark.medium
def test_the_examples_run(page, monkeypatch, tmp_path):
    """A page's Python blocks run in order, with the samplers cut short."""
    full, short = pyro_msgp.run_nuts, {"num_chains": 1, "num_warmup": 10, "num_samples": 10, "max_tree_depth": 3}
    for module in ("pyro_msgp._infer", "pyro_msgp._fit.stages"):
        monkeypatch.setattr(f"{module}.run_nuts", lambda *args, **options: full(*args, **options | short))
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    with short_run():
        exec("\n".join(blocks), {"__name__": "example"})
