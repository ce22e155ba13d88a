"""What the enclosing Pyro handlers say about the run of a model that is under way.

This is the one file that reads Pyro's handler stack.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from pyro import poutine
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.plate_messenger import PlateMessenger, block_plate
from pyro.poutine.replay_messenger import ReplayMessenger
from pyro.poutine.runtime import _PYRO_STACK
from pyro.poutine.trace_messenger import TraceMessenger
from pyro.poutine.uncondition_messenger import UnconditionMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

_PARTICLE_PLATES = ("num_particles_vectorized", "_num_predictive_samples")
_MEMOS: WeakKeyDictionary[Hashable, dict[Hashable, object]] = WeakKeyDictionary()


class DensityRun(Messenger):
    """A handler that supplies every latent site for one run of a model, and wants only the log density."""

    def on_values(self, function: object, feature_map: object, rows: Tensor, values: Tensor) -> Tensor:
        """Sees, and may change, the values of a function at some rows."""
        return values


def announce_values(function: object, feature_map: object, rows: Tensor, values: Tensor) -> Tensor:
    for handler in _PYRO_STACK:
        if isinstance(handler, DensityRun):
            values = handler.on_values(function, feature_map, rows, values)
    return values


def density_only() -> bool:
    """Whether to skip the sites that only report values, and checks of data that an earlier run has passed."""
    return any(isinstance(handler, DensityRun) for handler in _PYRO_STACK)


def memo() -> dict[Hashable, object]:
    """A dict that lasts for this run of the model. Outside a trace there is no run, and it is always new."""
    for handler in reversed(_PYRO_STACK):
        if isinstance(handler, TraceMessenger):
            return _MEMOS.setdefault(handler.trace, {})
        if isinstance(handler, DensityRun):
            return _MEMOS.setdefault(handler, {})
    return {}


def is_supplied(name: str) -> bool:
    """Whether a handler will give the site its value, as ``Predictive`` does from posterior samples."""
    return any(
        (isinstance(handler, ConditionMessenger) and name in handler.data)
        or (isinstance(handler, ReplayMessenger) and handler.trace is not None and name in handler.trace)
        for handler in _PYRO_STACK
    )


def sample_sites(trace: poutine.Trace) -> dict[str, Any]:
    return {n: s for n, s in trace.nodes.items() if s["type"] == "sample" and not site_is_subsample(s)}


def is_simulating() -> bool:
    """Whether observations are to be ignored, and drawn from the prior."""
    return any(isinstance(handler, UnconditionMessenger) for handler in _PYRO_STACK)


def plate_shape() -> tuple[int, ...]:
    """The batch shape that the enclosing plates give to every site."""
    sizes = {plate.dim: plate.subsample_size for plate in _plates() if plate.dim is not None}
    return tuple(sizes.get(dim, 1) for dim in range(min(sizes, default=0), 0))


@contextmanager
def outside_plate_of(n_rows: int) -> Iterator[None]:
    """Step out of the plate over the rows, if inside it: a function is drawn once, not once a row."""
    if any(p.dim == -1 and p.subsample_size == n_rows and p.name not in _PARTICLE_PLATES for p in _plates()):
        with block_plate(dim=-1):
            yield
    else:
        yield


def _plates() -> Iterator[PlateMessenger]:
    # ``block_plate`` leaves a plain Messenger in the place of the plate that it blocks.
    return (handler for handler in _PYRO_STACK if isinstance(handler, PlateMessenger))
