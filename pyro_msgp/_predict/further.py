"""A likelihood's further functions, such as the log deviation of noise. Each has its name before its sites."""

from collections.abc import Mapping

from torch import Tensor

from .._core.parameter import Parameter, PartParameter, Values, without_prefix
from .._rkhs.family import Family
from .._rkhs.features import INTERCEPT, WEIGHTS


def further_parameters(families: Mapping[str, Family]) -> dict[str, Parameter]:
    """None of them has the units of y."""
    parameters = (
        PartParameter.of(p, f"{name}.", y_power=0)
        for name, family in families.items()
        for p in family.parameters.values()
    )
    return {p.name: p if p.x_power else PartParameter.of(p, "", location=False) for p in parameters}


def further_at(families: Mapping[str, Family], draws: Values, X: Tensor) -> Values:
    """Each one's values (..., n) at the rows."""
    by_name = {name: without_prefix(draws, f"{name}.") for name in families}
    return {
        name: family.feature_map(by_name[name]).evaluate(by_name[name][WEIGHTS.name], X)
        + by_name[name][INTERCEPT.name][..., None]
        for name, family in families.items()
    }
