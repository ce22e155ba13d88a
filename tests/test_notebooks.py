from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def pictures(notebook):
    return sum(
        "image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
    )


@pytest.mark.notebook
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_is_stored_with_its_pictures(path, monkeypatch, tmp_path):
    monkeypatch.setenv("PYRO_MSGP_QUICK", "1")
    notebook = nbformat.read(path, as_version=4)
    stored = pictures(notebook)
    assert "site-packages" not in str(notebook), "A stored warning shows the paths of the machine that ran it."
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert pictures(notebook) == stored > 0
