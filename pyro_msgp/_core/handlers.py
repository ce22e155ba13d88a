"""What the enclosing Pyro handlers say about the run of a model that is under way.

This is the one file that reads Pyro's handler stack.
"""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from pyro import poutine
from pyro.contrib.autoname.scoping import ScopeMessenger
from pyro.infer.autoguide import AutoHierarchicalNormalMessenger
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.do_messenger import DoMessenger
from pyro.poutine.guide import GuideMessenger
from pyro.poutine.mask_messenger import MaskMessenger
from pyro.poutine.messenger import Messenger, block_messengers
from pyro.poutine.plate_messenger import PlateMessenger
from pyro.poutine.replay_messenger import ReplayMessenger
from pyro.poutine.runtime import _PYRO_STACK
from pyro.poutine.scale_messenger import ScaleMessenger
from pyro.poutine.subsample_messenger import SubsampleMessenger
from pyro.poutine.trace_messenger import TraceMessenger
from pyro.poutine.uncondition_messenger import UnconditionMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from .isolation import PYRO_LOCK

_PARTICLE_PLATES = ("num_particles_vectorized", "_num_predictive_samples")
_MEMOS: WeakKeyDictionary[Hashable, dict[Hashable, object]] = WeakKeyDictionary()


class DensityRun(Messenger):
    """A handler that supplies every latent site for one run of a model, and wants at most the log density."""

    wants_density = True

    def on_values(self, key: object, feature_map: object, rows: Tensor, values: Tensor) -> Tensor:
        """Sees, and may change, the values of the function with this key at some rows."""
        return values


class Substitutes(Messenger):
    """Has functions use other priors than their own. They are found by the function's key."""

    def __init__(self, priors: Mapping[object, Any]) -> None:
        super().__init__()
        self.priors = priors


def substitute_for(key: object) -> Any:
    priors = (handler.priors.get(key) for handler in _PYRO_STACK if isinstance(handler, Substitutes))
    return next(filter(None, priors), None)


def announce_values(key: object, feature_map: object, rows: Tensor, values: Tensor) -> Tensor:
    for handler in _PYRO_STACK:
        if isinstance(handler, DensityRun):
            values = handler.on_values(key, feature_map, rows, values)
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


def values_only() -> bool:
    """Whether only the latent sites' values are wanted."""
    return any(isinstance(handler, DensityRun) and not handler.wants_density for handler in _PYRO_STACK)


def is_supplied(name: str) -> bool:
    """Whether a handler will give the site its value, as ``Predictive`` does from posterior samples."""
    return _supplier(name)[0] is not None


def is_intervened(name: str) -> bool:
    return isinstance(_supplier(name)[0], DoMessenger)


def imposed_value(name: str) -> Tensor | None:
    """What ``condition`` or ``do`` says that the site is."""
    return None if isinstance(_supplier(name)[0], ReplayMessenger) else supplied_value(name)


def supplied_value(name: str) -> Tensor | None:
    """What any handler says that it is."""
    handler, name = _supplier(name)
    if handler is None:
        return None
    data = getattr(handler, "trace", None) or handler.data  # type: ignore[attr-defined]
    return _as_tensor(data.nodes[name]["value"] if isinstance(data, poutine.Trace) else data[name])


class Replay(Messenger):
    """Marks a run that repeats a draw of a fit, on the data of that fit.

    If it ``predicts``, a function is to give what it would under ``Predictive``.
    """

    def __init__(self, predicts: bool = False) -> None:
        super().__init__()
        self.predicts = predicts
        self.learned_rows: dict[object, list[Tensor]] = {}
        """By a function's key: the rows of each call, where those depend on latent sites or parameters."""


def present_replay() -> Replay | None:
    return next((handler for handler in _PYRO_STACK if isinstance(handler, Replay)), None)


def is_predicting() -> bool:
    """Whether the run is one of ``Predictive``, which masks the density."""
    return poutine.get_mask() is False and not any(isinstance(each, Replay | DensityRun) for each in _PYRO_STACK)


def sample_sites(trace: poutine.Trace) -> dict[str, Any]:
    return {n: s for n, s in trace.nodes.items() if s["type"] == "sample" and not site_is_subsample(s)}


def is_simulating() -> bool:
    """Whether observations are to be ignored, and drawn from the prior."""
    return any(isinstance(handler, UnconditionMessenger) for handler in _PYRO_STACK)


def is_scaled() -> bool:
    """Whether the density of a site here would be scaled or masked."""
    return any(isinstance(handler, MaskMessenger | ScaleMessenger) for handler in _PYRO_STACK)


def plate_shape() -> tuple[int, ...]:
    """The batch shape that the enclosing plates give to every site."""
    sizes = {plate.dim: plate.subsample_size for plate in _plates() if plate.dim is not None}
    return tuple(sizes.get(dim, 1) for dim in range(min(sizes, default=0), 0))


def guide_wants_prior_means() -> bool:
    return any(isinstance(handler, AutoHierarchicalNormalMessenger) for handler in _PYRO_STACK)


def is_guided() -> bool:
    """Whether a messenger guide runs the model, and gives the latent sites their values."""
    return any(isinstance(handler, GuideMessenger) for handler in _PYRO_STACK)


@contextmanager
def outside_rows(n_rows: int | None, output_plates: set[str]) -> Iterator[list[Tensor]]:
    """Step out of the plates, masks and scales that are about the data: a function is drawn once, not once a row.

    Those are the rightmost plate; a sequential one; another of ``n_rows``, unless it has had another size and is
    among the ``output_plates``; whatever lies inside those; and masks and scales with a value for each row. It
    gives what the latter would have multiplied a density by.
    """
    muted: list[Messenger] = []
    amounts: list[Tensor] = []
    inside = False
    for handler in _PYRO_STACK:
        if isinstance(handler, PlateMessenger) and handler.name not in _PARTICLE_PLATES:
            if handler.dim not in (None, -1) and handler.subsample_size != n_rows:
                output_plates.add(handler.name)
            if handler.dim in (None, -1) or handler.name not in output_plates:
                muted, inside = [*muted, handler], True
        elif isinstance(handler, MaskMessenger | ScaleMessenger):
            amount = handler.mask if isinstance(handler, MaskMessenger) else handler.scale
            if inside or (
                isinstance(amount, Tensor)
                and amount.ndim
                and amount.shape[-1] in (n_rows, max(2, amount.shape[-1]))
            ):
                muted, amounts = [*muted, handler], [*amounts, _as_tensor(amount)]
    with block_messengers(lambda handler: handler in muted):
        yield amounts


def _as_tensor(value: Any) -> Tensor:
    # ``torch.as_tensor`` would move a tensor to the default device, if the user has set one.
    return value if isinstance(value, Tensor) else torch.tensor(value, device="cpu")


def _supplier(name: str) -> tuple[Messenger | None, str]:
    """The innermost handler with a value for the site, and the name by which it knows that."""
    for handler in reversed(_PYRO_STACK):
        if isinstance(handler, ScopeMessenger):
            name = f"{handler.prefix}/{name}"
        if isinstance(handler, ConditionMessenger | DoMessenger) and name in handler.data:
            return handler, name
        if isinstance(handler, ReplayMessenger) and handler.trace is not None and name in handler.trace:
            return handler, name
    return None, name


def _plates() -> Iterator[PlateMessenger]:
    # ``block_messengers`` leaves a plain Messenger in the place of the plate that it blocks.
    return (handler for handler in _PYRO_STACK if isinstance(handler, PlateMessenger))


@contextmanager
def without_subsampling(rows: Mapping[int | None, Tensor] | None = None) -> Iterator[None]:
    """Within it, a plate with a ``subsample_size`` takes all its rows, or the ``rows`` listed under its size.

    A handler cannot do this: a plate refuses indices of another length. So its method is swapped, under the lock.
    """
    with PYRO_LOCK:
        plain = SubsampleMessenger._subsample

        def whole(name: str, size: int | None, count: int | None, indices: Tensor | None, *rest: Any) -> Any:
            if indices is None and count is not None:
                count, indices = None, (rows or {}).get(size)
            return plain(name, size, count, indices, *rest)

        SubsampleMessenger._subsample = staticmethod(whole)  # type: ignore[method-assign,assignment]
        try:
            yield
        finally:
            SubsampleMessenger._subsample = staticmethod(plain)  # type: ignore[method-assign]
