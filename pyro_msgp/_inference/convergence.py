"""Judging a result."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import __version__
from .._math.family import Family, by_output
from .._numpy.diagnosis import Diagnosis, judge, judge_optimizer
from .._numpy.inference_data import inference_data
from .result import Result
from .target import Values


def judge_result(result: Result) -> Diagnosis:
    if result._diagnosis is None:
        if result.method == "nuts":
            result._diagnosis = judge(as_data(result, basic_groups(result, result._draws)))
        else:
            result._diagnosis = judge_optimizer(result.method, result.converged)
    return result._diagnosis


def warn_not_converged(message: str) -> None:
    # Importing scikit-learn takes a second, and it is needed only here.
    from sklearn.exceptions import ConvergenceWarning

    warnings.warn(message, ConvergenceWarning, stacklevel=3)


@torch.no_grad()
def basic_groups(result: Result, draws: Values) -> dict[str, Mapping[str, Any]]:
    """The ArviZ groups that need no further run of the model."""
    predictions = {}
    for layout in result._layouts.values():
        values = [
            span.evaluate_outputs(by_output(part["weights"]), layout.probes).view(*part["intercept"].shape, -1)
            + part["intercept"][..., None]
            for span, part in layout.family.spans(layout.own(draws))
        ]
        predictions[layout.predictions_name] = torch.cat(values)
    return {
        "posterior": by_chain(shown(result, draws), result.num_chains),
        "predictions": by_chain(predictions, result.num_chains),
        "sample_stats": {name: values.copy() for name, values in result._stats.items()},
        "observed_data": {name: value.cpu().numpy().copy() for name, value in result._observed.items()},
    }


def shown(result: Result, draws: Values) -> Values:
    """The draws without the sites that only serve the computation, and with the width deviation."""
    labels = result._labels
    visible = {name: value for name, value in draws.items() if name not in labels or labels[name].shown}
    for layout in result._layouts.values():
        visible[f"{layout.prefix}width_deviation"] = width_deviation(layout.own(draws), layout.spread)
    return visible


def width_deviation(own: Values, spread: Tensor) -> Tensor:
    return ((own["sigma"] - own["lengthscale"][:, None].square()) / spread.square()).square().mean((-2, -1))


def by_chain(draws: Mapping[str, Tensor], chains: int) -> dict[str, np.ndarray]:
    return {name: value.unflatten(0, (chains, -1)).cpu().numpy().copy() for name, value in draws.items()}


def as_data(result: Result, groups: Mapping[str, Mapping[str, Any]]) -> Any:
    families = {name: layout.family for name, layout in result._layouts.items()}
    return inference_data(groups, result._axes, attributes_of(result.method, result.converged, families))


def attributes_of(method: str, converged: bool | None, families: Mapping[str, Family]) -> dict[str, Any]:
    attrs: dict[str, Any] = {"inference_library": "pyro_msgp", "inference_library_version": __version__}
    # The plots need each function's kind of kernel and basis.
    attrs |= {"method": method, "functions": json.dumps({name: f.describe() for name, f in families.items()})}
    return attrs if converged is None else attrs | {"converged": int(converged)}
