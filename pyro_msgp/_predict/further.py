"""A likelihood's further functions, such as the log deviation of noise. Each has its name before its sites."""

from collections.abc import Mapping

from torch import Tensor

from .._core.parameter import Parameter, PartParameter, Values, without_prefix
from .._rkhs.family import Family
from .._rkhs.features import INTERCEPT, WEIGHTS


def further_parameters(families: Mapping[str, Family]) -> dict[str, Parameter]:
    """None of them has the units of y."""
    found = (
        PartParameter.of(p, f"{name}.", y_power=0)
        for name, family in families.items()
        for p in family.parameters.values()
    )
    return {p.name: p if p.x_power else PartParameter.of(p, "", location=False) for p in found}


def further_at(families: Mapping[str, Family], draws: Values, X: Tensor) -> Values:
    """Each one's values (..., n) at the rows."""
    own = {name: without_prefix(draws, f"{name}.") for name in families}
    return {
        name: family.feature_map(own[name]).evaluate(own[name][WEIGHTS.name], X)
        + own[name][INTERCEPT.name][..., None]
        for name, family in families.items()
    }
