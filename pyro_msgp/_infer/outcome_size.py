"""The sizes of the functions and other sites of a user's model, whatever the likelihood and the outcome's unit.

Raise all a function's values from zero by some distance. A row's slope changes its sign once they have passed
the value that suits that row best. Under a link such as the logarithm that happens within a few units, or never.
"""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._core.isolation import seeded
from .._core.sites import is_unbounded
from .._model.free_values import FREE_VALUES
from .._model.function_prior import FunctionPrior
from .density import LogDensity
from .edges import possible_start
from .optimize import Maximizer

ORDINARY = 20.0
"""Within this factor of 1, the default prior on the variance costs the right size under 5 nats."""
_SHARE = 0.98
"""Of the rows. The others may be outliers."""


def in_own_units(density: LogDensity) -> LogDensity:
    """With a unit for each of the user's unbounded sites whose prior is far wider or narrower than 1.

    An optimizer would take a level of 10,000 for flat, and leave it where it starts. A wide prior may only be
    vague, so the unit is what the curvature of one row suggests, between 1 and the prior's spread.
    """
    units = {}
    for name, block in density.blocks.items():
        site = density.sites[name]
        if name in density.labels or FREE_VALUES in site["infer"] or not is_unbounded(site["fn"]):
            continue
        spread = _prior_spread(site["fn"])
        if not 0 < spread < math.inf or 1 / ORDINARY < spread < ORDINARY:
            continue
        step = torch.zeros_like(density.start)
        step[block.part] = spread / block.unit
        ahead, behind = (density.value_and_gradient(density.start + sign * step) for sign in (1, -1))
        curvature = float((behind[1] - ahead[1])[block.part].abs().mean()) / (2 * spread * block.unit)
        if curvature > 0 and not math.isnan(ahead[0] + behind[0]):
            units[name] = sorted([1.0, (density.n_rows / curvature) ** 0.5, spread])[1]
    if all(unit == 1 for unit in units.values()):
        return density
    return LogDensity.of(replace(density.bound, units=units), density.values(density.start), density.jacobian)


def _prior_spread(prior: Distribution) -> float:
    try:
        with seeded(0):
            return float(
                (prior.sample(torch.Size([15])) - prior.sample(torch.Size([15]))).abs().flatten().median()
            )
    except NotImplementedError:
        return math.inf  # An improper prior has no draws.


def rescaled_functions(density: LogDensity, functions: Sequence[FunctionPrior]) -> dict[object, FunctionPrior]:
    """By their keys: those whose default prior, which expects order 1, is in far other units than their data."""
    # A ``MultiscaleModel`` scales its functions itself.
    functions = [each for each in functions if each.has_default_size and not density.bound.scales_itself]
    if not functions:
        return {}
    # First the model's other sites take what they can explain, such as a level.
    plain = LogDensity.of(density.bound)
    own = [name for name in plain.blocks if name in plain.labels or FREE_VALUES in plain.sites[name]["infer"]]
    z = possible_start(plain.holding(own))
    if z is None:
        return {}
    if len(own) < len(plain.blocks) and not plain.subsampled:
        z = (
            Maximizer(plain.holding([*own, *plain.hyperparameters()]), 60, 0.1, patience=math.inf, window=10)
            .run([z])
            .point
        )
    sizes = [(each, outcome_size(plain, z, each)) for each in functions]
    return {each.key: each.unscoped.scaled(each.spread.new_tensor(size)) for each, size in sizes if size != 1}


def outcome_size(density: LogDensity, z: Tensor, function: FunctionPrior) -> float:
    """Half the distance within which nearly all rows find their best value; or 1, if that is ordinary or unknown.

    At ``z`` the function must be zero.
    """
    seen = density.slopes(z, function)
    if seen is None:
        return 1.0
    slope = seen[2]

    def passed(log_distance: float) -> int:
        count = 0
        for sign in (1, -1):
            with contextlib.suppress(torch.linalg.LinAlgError):
                moved = density.slopes(z, function, sign * math.exp(log_distance))
                if moved is not None:
                    count += int(((sign * slope > 0) & (sign * moved[2] < 0) & moved[2].isfinite()).sum())
        return count

    # Squares of the farthest distance must not overflow.
    farthest, ordinary = 0.3 * math.log(torch.finfo(function.value_dtype).max), math.log(ORDINARY)
    enough = math.ceil(_SHARE * passed(farthest))
    if passed(ordinary + math.log(2)) < enough:
        low, high = ordinary, farthest
    elif enough and passed(-ordinary) >= enough:
        low, high = -farthest, -ordinary
    else:
        return 1.0
    while high - low > 0.1:
        middle = (low + high) / 2
        low, high = (low, middle) if passed(middle) >= enough else (middle, high)
    return math.exp(high) / 2
