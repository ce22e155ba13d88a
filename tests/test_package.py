import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread
from support import short_run

import pyro_msgp
from pyro_msgp._demo import main

ROOT = Path(__file__).parents[1]
PAGES = ["models", "extending", "deployment", "classification"]
LAYERS = ["_numpy", "_math", "_pyro", "_inference", "_use"]


def test_names_load_lazily():
    script = "import sys, pyro_msgp; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-W", "error", "-c", script]).returncode == 0
    assert [getattr(pyro_msgp, name).__name__ for name in pyro_msgp.__all__] == pyro_msgp.__all__
    with pytest.raises(AttributeError):
        _ = pyro_msgp.missing


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_before_it(layer):
    trees = [ast.parse(path.read_text("utf-8")) for path in (ROOT / "pyro_msgp" / layer).glob("*.py")]
    imports = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    assert imports
    others = {node.module.split(".")[0] for node in imports if node.level == 2 and node.module}
    assert others <= set(LAYERS[: LAYERS.index(layer)])


def test_the_first_layer_needs_no_torch():
    modules = [f"pyro_msgp._numpy.{path.stem}" for path in (ROOT / "pyro_msgp" / "_numpy").glob("[a-z]*.py")]
    script = f"import sys, {', '.join(modules)}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_reference_is_up_to_date():
    assert (ROOT / "docs" / "reference.md").read_text("utf-8") == runpy.run_path(ROOT / "docs" / "reference.py")[
        "page"
    ]()


def test_the_docs_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / (path or page.name)
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_demo(tmp_path, capsys):
    main(["--quick", "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    found = re.findall(r"sigma\[\d, 0\] +(\S+) +(\S+) +(\S+)", printed)
    assert len(found) == 3
    for truth, fitted, sampled in found:
        assert (float(fitted), float(sampled)) == pytest.approx((float(truth),) * 2, rel=0.25)
    assert len(re.findall(r"test RMSE \d+ m", printed)) == 2
    for name in ("bumps.png", "terrain.png"):
        assert str(tmp_path.resolve() / name) in printed
        assert imread(tmp_path / name).std() > 0.05


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_the_examples_run(page, monkeypatch, tmp_path):
    """A page's Python blocks run in order, with NUTS cut short."""
    full, short = pyro_msgp.run_nuts, {"num_chains": 1, "num_warmup": 10, "num_samples": 10, "max_tree_depth": 3}
    for module in ("pyro_msgp._inference.nuts", "pyro_msgp._use.fitting"):
        monkeypatch.setattr(f"{module}.run_nuts", lambda *args, **options: full(*args, **options | short))
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    with short_run():
        exec("\n".join(blocks), {"__name__": "example"})
