"""Results as ArviZ data."""

from typing import Any

import torch

from .. import __version__
from .._inference.isolation import isolated
from .._inference.result import Result
from .._numpy.inference_data import inference_data
from .._pyro.model import MultiscaleModel
from .._pyro.precision_normal import PrecisionNormal
from .posterior import Posterior

_MAP_DRAWS = 1000


def to_arviz(result: Result) -> Any:
    """The result of ``run_map``, ``run_svi`` or ``run_nuts``, as ArviZ's ``InferenceData`` (``DataTree`` in 1.x).

    It has the groups ``posterior``, ``observed_data`` and, for NUTS, ``sample_stats``. Values are in the user's
    units, with dimensions ``basis`` and ``feature``. A MAP fit is one draw, unless its weights were integrated
    out: then it is 1,000 exact draws of them, with all else held at the fit.
    """
    if not isinstance(result, Result):
        raise TypeError(
            f"to_arviz takes the result of run_map, run_svi or run_nuts; got {type(result).__name__}."
        )
    draws, labels = _with_weight_draws(result), result._labels
    posterior = {name: value for name, value in draws.items() if name not in labels or labels[name].shown}
    groups = {
        "posterior": {name: value.cpu().numpy().copy() for name, value in posterior.items()},
        "sample_stats": result._stats,
        "observed_data": {name: value.cpu().numpy().copy() for name, value in result._observed.items()},
    }
    attrs = {
        "inference_library": "pyro_msgp",
        "inference_library_version": __version__,
        "method": result.method,
    }
    return inference_data(groups, {name: label.axes for name, label in labels.items()}, attrs)


def _with_weight_draws(result: Result) -> dict[str, torch.Tensor]:
    model = result._target.call.model
    tril = Posterior.of(result).precision_tril if isinstance(model, MultiscaleModel) else None
    if tril is None:
        return result._draws
    draws = {name: value.expand(1, _MAP_DRAWS, *value.shape[2:]) for name, value in result._draws.items()}
    with isolated(result._seed):
        offsets = PrecisionNormal(tril.new_zeros(len(tril)), tril).sample(torch.Size([1, _MAP_DRAWS]))
    m = draws["weights"].shape[-1]
    return draws | {
        "weights": draws["weights"] + offsets[..., :m],
        "intercept": draws["intercept"] + offsets[..., m:].sum(-1),
    }
