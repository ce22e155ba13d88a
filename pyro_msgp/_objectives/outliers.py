"""Which errors belong to the wide part of a mixture of two kinds of noise."""

import math

import numpy as np
from scipy import special, stats

MAD = 1.4826
"""Takes the median size of normal errors to their standard deviation."""
_WIDER = 10.0
"""The wide part's least deviation, in those of the narrow part."""
_NARROW = stats.t(8)
"""Of the narrow part's standardized errors, whose variances are themselves only estimates. Under a normal, the
rough spots of a real table were set apart too, which cost 8% in error."""


def in_wide_part(z: np.ndarray) -> np.ndarray:
    """For standardized errors, by expectation maximization of the wide part's share and width."""
    share, width, narrow = 1 / len(z), max(_WIDER, np.abs(z).max()), _NARROW.logpdf(z)
    for _ in range(10):
        chances = special.expit(special.logit(share) + stats.norm.logpdf(z, 0, width) - narrow) + 1e-12
        share, width = min(chances.mean(), 0.5), max(_WIDER, math.sqrt(chances @ z**2 / chances.sum()))
    # Farthest out, the t's tail would win again.
    return np.abs(z) >= np.abs(z[chances > 0.5]).min(initial=np.inf)
