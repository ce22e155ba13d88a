import matplotlib
import pyro
import pytest
import torch
from matplotlib import pyplot

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def _own_state():
    """Tests that call Pyro directly use its global seed and store; give each a fresh pair."""
    with torch.random.fork_rng(), pyro.get_param_store().scope():
        torch.manual_seed(0)
        yield
    pyplot.close("all")
