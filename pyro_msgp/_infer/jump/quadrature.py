"""How narrow a function may be in a point process.

Its events reward the function without limit, and only the nodes of a quadrature hold it down. A spike between the
nodes would so have an unbounded density, and a sampler that may add basis functions finds it.
"""

import math

import numpy as np
import torch
from scipy import spatial
from torch import Tensor

from ..._density.density import LogDensity
from ..._model.auto_prior import AutoPrior
from ..._rkhs.kernel import VARIANCE

SPACINGS = 2.5
"""The least lengthscale, in spacings of the nodes. At 1.5, a chain on the bramble canes still ran away."""
_FAR = 30.0
"""In sizes of the function. A row whose slope is the same this far up is an event."""


def least_lengthscale(density: LogDensity, function: AutoPrior) -> Tensor | None:
    """(d,), or None if no event lies between the nodes."""
    far = _FAR * math.sqrt(function.sites[VARIANCE.name].start)
    here, above = (density.slopes(density.start, function, nudge) for nudge in (0.0, far))
    if here is None or above is None:
        return None
    rows, slope, later = here[1], torch.atleast_2d(here[2]), torch.atleast_2d(above[2])
    is_same = torch.isclose(slope, later, rtol=1e-9, atol=0)
    is_event, is_node = (is_same & (slope > 0)).any(0), (~is_same).any(0)
    # Under Laplace noise an outlier looks like an event, but then every row has a constant slope nearby.
    near = density.slopes(density.start, function, 1e-6 * far)
    if near is None or not (
        is_event.any() and (torch.atleast_2d(near[2]) != slope)[:, is_node].sum() > is_node.sum() / 2
    ):
        return None
    events, nodes = ((rows[chosen] / function.spread).numpy() for chosen in (is_event, is_node))
    offsets = np.abs(events - nodes[spatial.KDTree(nodes).query(events)[1]])
    # An event lies anywhere in its node's cell, so its median offset is a quarter of the spacing.
    spacing = 4 * torch.from_numpy(np.median(offsets, 0)) * function.spread
    return (
        SPACINGS * spacing.clamp(min=1e-6 * function.spread) if (spacing > 1e-6 * function.spread).any() else None
    )
