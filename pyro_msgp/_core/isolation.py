"""Running inference without a trace in Pyro's parameter store or torch's random state."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np
import pyro
import torch
from pyro.params.param_store import StateDict

RandomState = int | np.random.Generator | np.random.RandomState | None


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Pyro draws from torch's global generators alone, so they are borrowed and then restored."""
    # Touching a GPU's generator would start CUDA, even for work on the CPU.
    devices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for device in devices:
            torch.cuda.default_generators[device].manual_seed(seed)
        yield


def spawn_seeds(random_state: RandomState, count: int) -> list[int]:
    """Independent seeds from None, an integer, or a NumPy ``Generator`` or ``RandomState``."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31)
    try:
        generator = np.random.default_rng(random_state)
    except (TypeError, ValueError):
        raise ValueError(
            f"random_state must be None, a non-negative integer or a NumPy generator; got {random_state!r}."
        ) from None
    return generator.integers(2**32, size=count).tolist()


@contextmanager
def isolated(seed: int, params: StateDict | None = None) -> Iterator[None]:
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


def stored_params(names: Collection[str]) -> StateDict:
    """These parameters of the present store, in the form that ``isolated`` takes."""
    state = pyro.get_param_store().get_state()
    params, supports = state["params"], state["constraints"]
    return {
        "params": {name: params[name] for name in names},
        "constraints": {name: supports[name] for name in names},
    }


def forget_params(guide_type: type) -> None:
    """A new autoguide would take over the parameters that an earlier one of its class left in the store."""
    store = pyro.get_param_store()
    for name, _ in list(store.named_parameters()):
        if name.startswith(f"{guide_type.__name__}."):
            del store[name]
