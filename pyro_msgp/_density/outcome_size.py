"""The size of a function in a user's model, whatever the likelihood and the outcome's unit.

Raise all a function's values from zero by some distance. A row's slope changes its sign once they have passed
the value that suits that row best. Under a link such as the logarithm that happens within a few units, or never.
"""

import contextlib
import math

import torch
from torch import Tensor

from .._model.function_prior import FunctionPrior
from .density import LogDensity

ORDINARY = 20.0
"""Within this factor of 1, the default prior on the variance costs the right size under 5 nats."""
_SHARE = 0.98
"""Of the rows. The others may be outliers."""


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
