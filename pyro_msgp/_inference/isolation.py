"""Running inference without a trace in Pyro's parameter store or torch's random state."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import pyro
import torch

from .._pyro.randomness import seeded


@contextmanager
def isolated(seed: int, params: Any = None) -> Iterator[None]:
    """A seeded block with a parameter store of its own: ``params``, or else a copy of the present one."""
    store = pyro.get_param_store()
    if params is None:
        params = store.get_state()
        # A module's own parameters cannot be copied away from it. As under Pyro's SVI, they train in place.
        params["params"] = {
            name: value if isinstance(value, torch.nn.Parameter) else value.detach().clone().requires_grad_()
            for name, value in params["params"].items()
        }
    with store.scope(params), seeded(seed), torch.enable_grad():
        yield


def stored_params(names: Collection[str]) -> Any:
    """These parameters of the present store, in the form that ``isolated`` takes."""
    state: Any = pyro.get_param_store().get_state()
    return {part: {name: entries[name] for name in names} for part, entries in state.items()}


def forget_params(guide_type: type) -> None:
    """A new autoguide would take over the parameters that an earlier one of its class left in the store."""
    store = pyro.get_param_store()
    for name, _ in list(store.named_parameters()):
        if name.startswith(f"{guide_type.__name__}."):
            del store[name]
