"""Noise that depends on x: its deviation is ``noise_std`` · exp(g(x)), for a second function g of mean zero."""

from collections.abc import Mapping

from torch import Tensor

from .._core.parameter import Parameter, PartParameter, without_prefix
from .._rkhs.family import Family
from .._rkhs.features import INTERCEPT, WEIGHTS

NOISE = "noise"
NOISE_PREFIX = f"{NOISE}."
"""Of the sites of g."""


def noise_parameters(family: Family | None) -> dict[str, Parameter]:
    """g is a logarithm, so none of them has the units of y."""
    found = (PartParameter.of(p, NOISE_PREFIX, y_power=0) for p in (family.parameters.values() if family else ()))
    return {p.name: p if p.x_power else PartParameter.of(p, "", location=False) for p in found}


def log_noise_factor(family: Family, values: Mapping[str, Tensor], X: Tensor) -> Tensor:
    """g at the rows, (..., n)."""
    own = without_prefix(values, NOISE_PREFIX)
    return family.feature_map(own).evaluate(own[WEIGHTS.name], X) + own[INTERCEPT.name][..., None]
