"""Units for the sites and the functions of a user's model, where its priors are far from those of its data."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.distributions import Distribution

from .._core.isolation import seeded
from .._core.sites import is_unbounded
from .._density.density import LogDensity
from .._density.outcome_size import ORDINARY, outcome_size
from .._model.free_values import FREE_VALUES
from .._model.function_prior import FunctionPrior
from .edges import possible_start
from .optimize import Maximizer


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
    ours = [name for name in plain.blocks if name in plain.labels or FREE_VALUES in plain.sites[name]["infer"]]
    z = possible_start(plain.holding(ours))
    if z is None:
        return {}
    if len(ours) < len(plain.blocks) and not plain.subsampled:
        z = (
            Maximizer(plain.holding([*ours, *plain.hyperparameters()]), 60, 0.1, patience=math.inf, window=10)
            .run([z])
            .point
        )
    sizes = [(each, outcome_size(plain, z, each)) for each in functions]
    return {
        each.key: each.unscoped.scaled(each.spread.new_tensor(size), by_driver=True)
        for each, size in sizes
        if size != 1
    }
