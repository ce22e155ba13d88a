import re
from pathlib import Path

import pytest

# The environments that test the wheel have no Jupyter.
nbformat = pytest.importorskip("nbformat")
start_new_kernel = pytest.importorskip("jupyter_client.manager").start_new_kernel
NotebookClient = pytest.importorskip("nbclient").NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "docs" / "tutorials").glob("*.ipynb"))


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


@pytest.mark.notebook
def test_interrupting_a_kernel_keeps_the_draws():
    cell = """
import pyro, pyro.distributions as dist
from pyro_msgp import run_nuts
model = lambda: pyro.sample("x", dist.Normal(5.0, 1.0))
x = run_nuts(model, num_chains=2, num_warmup=50, num_samples=10**7, n_jobs=2, verbose=True).samples["x"]
print(len(x), x.mean().item())
"""
    manager, client = start_new_kernel()
    printed = {"stdout": "", "stderr": ""}

    def watch(message):
        if message["msg_type"] == "stream":
            under_way = re.search(r"\d{4}/20000100", printed["stderr"])
            printed[message["content"]["name"]] += message["content"]["text"]
            if not under_way and re.search(r"\d{4}/20000100", printed["stderr"]):
                manager.interrupt_kernel()

    try:
        assert client.execute_interactive(cell, timeout=180, output_hook=watch)["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    count, mean = printed["stdout"].split()
    assert "Sampling was interrupted" in printed["stderr"]
    assert int(count) > 400
    assert float(mean) == pytest.approx(5, abs=0.4)
