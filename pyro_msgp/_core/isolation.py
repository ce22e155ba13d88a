"""Running inference apart from the state of the process: the same in any thread, and leaving no trace."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
import pyro
import torch
from pyro.params.param_store import StateDict
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode

RandomState = int | np.random.Generator | np.random.RandomState | None

PYRO_LOCK = threading.RLock()
"""Pyro's handler stack and parameter store belong to the whole process, so our uses of them take turns."""

RECORDING = ContextVar("recording", default=False)
"""True while a model is being compiled. A shortcut that depends on the values must then be left out."""

_FUNCTIONS = "rand randn randint randperm normal bernoulli binomial multinomial poisson"
_METHODS = "normal_ uniform_ exponential_ cauchy_ geometric_ log_normal_ random_ bernoulli_ bernoulli multinomial"
_DRAWS = {getattr(torch, name) for name in _FUNCTIONS.split()} | {
    getattr(Tensor, name) for name in _METHODS.split()
}
_DRAWS |= {torch._standard_gamma, torch._sample_dirichlet}
# A layer's first weights. These reach a mode whole, and not as the methods that they call.
_DRAWS |= {torch.nn.init.uniform_, torch.nn.init.normal_, torch.nn.init.kaiming_uniform_}
_DRAWS_LIKE = {torch.rand_like: torch.rand, torch.randn_like: torch.randn}


class seeded(TorchFunctionMode):
    """Within it, this thread's random numbers come from generators of its own.

    Pyro takes no generator, and torch's global one is shared with every other thread.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = cache(lambda device: torch.Generator(device).manual_seed(seed))

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if function in _DRAWS_LIKE:
            like = {"dtype": args[0].dtype, "device": args[0].device}
            function, args, kwargs = _DRAWS_LIKE[function], (args[0].shape,), like | kwargs
        if function in _DRAWS and kwargs.get("generator") is None:
            given = (a.device for a in (*args, kwargs.get("tensor")) if isinstance(a, Tensor))
            device = kwargs.get("device")
            device = next(given, torch.get_default_device()) if device is None else torch.device(device)
            kwargs = kwargs | {"generator": self._generator(_home(device))}
        elif "dropout" in getattr(function, "__name__", ""):
            # These take no generator, so their device's global one is borrowed for an instant.
            home = _home(args[0].device)
            borrowed = (
                torch.cuda.default_generators[home.index] if home.type == "cuda" else torch.default_generator
            )
            state, private = borrowed.get_state(), self._generator(torch.device("cpu"))
            borrowed.manual_seed(int(torch.randint(2**62, (), generator=private, device="cpu")))
            try:
                return function(*args, **kwargs)
            finally:
                borrowed.set_state(state)
        return function(*args, **kwargs)


def _home(device: torch.device) -> torch.device:
    """Where a device's generator is, in one spelling: two for "cuda" and "cuda:0" would repeat each other."""
    if device.type in ("cpu", "meta"):
        return torch.device("cpu")
    return torch.empty(0, device=device).device


@contextmanager
def not_drawing() -> Iterator[None]:
    """Suspend ``seeded``, which slows every operation, around work that draws nothing."""
    suspended = []
    while isinstance(mode := _get_current_function_mode(), seeded):
        suspended.append(mode)
        mode.__exit__(None, None, None)
    try:
        yield
    finally:
        for mode in reversed(suspended):
            mode.__enter__()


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
    """A seeded block with gradients and its own parameter store: ``params``, or a copy of the present one."""
    with PYRO_LOCK, torch.inference_mode(False), torch.enable_grad():
        store = pyro.get_param_store()
        if params is None:
            params = store.get_state()
            # A module's own parameters cannot be copied away from it. As under Pyro's SVI, they train in place.
            params["params"] = {
                name: value if isinstance(value, torch.nn.Parameter) else value.detach().clone().requires_grad_()
                for name, value in params["params"].items()
            }
        with store.scope(params), seeded(seed):
            yield


def stored_params(names: Collection[str]) -> StateDict:
    """These parameters of the present store, in the form that ``isolated`` takes."""
    state = pyro.get_param_store().get_state()
    params, supports = state["params"], state["constraints"]
    return {
        "params": {name: params[name] for name in names},
        "constraints": {name: supports[name] for name in names},
    }


def stored_leaves(names: Collection[str]) -> list[Tensor]:
    """The unconstrained tensors behind those of these parameters that are trained."""
    stored = dict(pyro.get_param_store().named_parameters())
    return [stored[name] for name in names if name in stored and stored[name].requires_grad]


def forget_params(but: Collection[str]) -> None:
    """A new autoguide would take over the parameters that an earlier one left in the store."""
    store = pyro.get_param_store()
    for name in store.keys() - set(but):
        del store[name]
