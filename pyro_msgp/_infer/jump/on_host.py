"""Jumps are native code for a CPU. So a model on a GPU is sampled as a copy with its tensors on the host."""

import io
import logging
import pickle
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from ..._density.density import BoundModel, LogDensity
from ..._model.auto_prior import AutoPrior

_HOST = torch.device("cpu")


class _ToHost(cloudpickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, torch.device):
            return _HOST.__reduce__()
        if isinstance(thing, Tensor) and not thing.is_cpu:
            moved = thing.detach().cpu()
            if isinstance(thing, torch.nn.Parameter):
                moved = torch.nn.Parameter(moved, thing.requires_grad)
            return moved.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(thing)


def on_host(bound: BoundModel, device: torch.device) -> tuple[BoundModel, list[AutoPrior]]:
    """The copy, and its functions whose number of basis functions is unknown."""
    try:
        _ToHost(file := io.BytesIO()).dump(bound)
        copy = pickle.loads(file.getvalue())
        if LogDensity.of(copy).device != _HOST:
            raise RuntimeError("it names its device, or reads tensors of an imported module")
    except (RuntimeError, TypeError, pickle.PicklingError) as error:
        raise ValueError(
            f"The number of basis functions is sampled on the CPU, and the model cannot be copied there from "
            f"{device}: {error}. Build it on the CPU."
        ) from error
    logging.getLogger("pyro_msgp").warning(
        f"pyro_msgp samples the number of basis functions on the CPU, with a copy of the model on {device}."
    )
    return copy, copy.auto_functions()
