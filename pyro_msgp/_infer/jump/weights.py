"""Accepting a move where the weights cannot be integrated out, as native code.

That is so where they must be positive, and where the Gaussian only stands in for the likelihood. The chain then
also holds the weights, whitened by their posterior under that Gaussian. A move keeps those numbers. Its odds are
those of the evidence, times the change in the ratio of the true likelihood to the Gaussian. So every move is
exact, and a poor stand-in only costs speed.
"""

from ..._native.marks import in_any_order
from ..._native.program import execute
from ..._native.scalars import log, sqrt
from ..._native.vectors import add, copy, normal, scatter, uniform
from .evidence import slot_at, solve_weights
from .state import Chain, Output

_LEEWAY = 3.0
"""In nats. The stand-in alone refuses a move only for what it loses beyond this, which saves running the model."""


def holds_weights(chain: Chain) -> bool:
    return chain.is_positive or chain.has_stand_in


def accept(chain: Chain, log_ratio: float, count: int) -> bool:
    """For a move to the first ``count`` of the list. A ratio that is NaN or infinite is refused."""
    first = log_ratio
    if chain.has_stand_in:
        # Delayed acceptance stays exact if the reverse move splits its ratio in the opposite way.
        first -= max(-_LEEWAY, min(log_ratio, _LEEWAY))
    if not (log(uniform(chain.random)) < first and log_ratio < 1e300):
        return False
    if not holds_weights(chain):
        return True
    for k in range(chain.n_outputs):
        solve_weights(chain.outputs[k], chain.outputs[k].white, count)
    return take_weights(chain, count, log_ratio - first)


def take_weights(chain: Chain, count: int, log_ratio: float) -> bool:
    """Keep the trial weights, if the true likelihood agrees."""
    if chain.is_positive:
        for i in range(chain.n_fixed, count):
            if not chain.outputs[0].trial[i] > 0:
                return False
    if chain.has_stand_in:
        excess = excess_at_trial(chain, count)
        if not (log(uniform(chain.random)) < log_ratio + excess - chain.excess and excess < 1e300):
            return False
        chain.excess = excess
    for k in range(chain.n_outputs):
        output = chain.outputs[k]
        scatter(count, output.trial, chain.order, output.weights)
    return True


def excess_at_trial(chain: Chain, count: int) -> float:
    """It leaves the function's values in the point of the model's program."""
    stand_in = 0.0
    for k in range(chain.n_outputs):
        stand_in += give_values(chain, chain.outputs[k], count)
    execute(chain.model)
    return chain.inverse_temperature * (chain.model.results[0] - stand_in)


@in_any_order
def give_values(chain: Chain, output: Output, count: int) -> float:
    """It returns the stand-in's log density."""
    values, rows, level, log_density = chain.by_row, chain.n_rows, 0.0, 0.0
    for position in range(chain.n_fixed, count):
        level -= output.trial[position] * slot_at(chain, position).mean
    for i in range(rows):
        values[i] = level
    for position in range(chain.n_fixed, count):
        slot = slot_at(chain, position)
        add(slot.end - slot.start, output.trial[position], slot.column[slot.start :], values[slot.start :])
    for j in range(chain.n_own_fixed):
        add(rows, output.trial[j], output.fixed[j], values)
    scatter(rows, values, output.places, chain.model.point)
    for j in range(chain.n_own_fixed, chain.n_fixed):
        weight = output.trial[j]
        add(rows, weight, output.fixed[j], values)
        log_density += weight * (output.fixed_shifts[j] - 0.5 * output.fixed_precisions[j] * weight)
        if output.fixed_places[j] >= 0:
            chain.model.point[output.fixed_places[j]] = output.fixed_origins[j] + weight
    for i in range(rows):
        log_density += values[i] * (output.shifts[i] - 0.5 * output.precisions[i] * values[i])
    return log_density


def stir_weights(chain: Chain, share: float) -> None:
    """A step that keeps the whitened weights standard normal. With a ``share`` of 1 they are drawn anew."""
    for k in range(chain.n_outputs):
        output = chain.outputs[k]
        for i in range(chain.count):
            output.proposed[i] = sqrt(1 - share * share) * output.white[i] + share * normal(chain.random)
        solve_weights(output, output.proposed, chain.count)
    if take_weights(chain, chain.count, 0.0):
        for k in range(chain.n_outputs):
            copy(chain.count, chain.outputs[k].proposed, chain.outputs[k].white)
