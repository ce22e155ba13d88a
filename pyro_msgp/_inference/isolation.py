"""Running inference without a trace in Pyro's parameter store or torch's random state."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyro
import torch

from .._pyro.randomness import seeded


@contextmanager
def isolated(seed: int, params: Any = None, *, copy: bool = True) -> Iterator[None]:
    """A seeded block with a parameter store of its own: ``params``, or else a copy of the present one."""
    store = pyro.get_param_store()
    if params is None and not copy:
        params = store.get_state()
    elif params is None:
        params = store.get_state()
        # A module's own parameters cannot be copied away from it. As under Pyro's SVI, they train in place.
        params["params"] = {
            name: value if isinstance(value, torch.nn.Parameter) else value.detach().clone().requires_grad_()
            for name, value in params["params"].items()
        }
    with store.scope(params), seeded(seed), torch.enable_grad():
        yield
