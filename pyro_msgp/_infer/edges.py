"""Points at which a model is impossible: finding a start outside them, and a mode at their edge."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from .._density.density import LogDensity, differentiate
from .._density.supports import violation
from .optimize import NOT_FINITE, Descent, Maximizer

_STEPS = 200
_RADII = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
_BARRIERS = (1.0, 0.1, 1e-2, 1e-3, 1e-4, 1e-6)


def with_possible_start(density: LogDensity) -> LogDensity:
    """The distributions check the data there. If there is none, their own error is the clearest."""
    start = possible_start(density)
    density.validate(density.start if start is None else start)
    if start is None:
        raise ValueError(NOT_FINITE)
    return density if start is density.start else density.restarted(start)


def possible_start(density: LogDensity) -> Tensor | None:
    """The density's start or, if that is impossible, a point that is not. It draws random numbers."""

    def is_possible(z: Tensor) -> bool:
        return not math.isnan(density.value_and_gradient(z)[0])

    def shortfall(z: Tensor) -> Tensor:
        total = violation(density.margins(z))
        return z.new_zeros(()) if total is None else total

    z = density.start
    if is_possible(z):
        return z
    # Each number takes steps that grow while they help, so that its unit does not matter.
    steps, before = torch.full_like(z, 0.1), torch.zeros_like(z)
    for _ in range(_STEPS):
        direction = differentiate(shortfall, z)[1].sign()
        if not direction.any():
            break
        steps = steps * torch.where(direction * before < 0, 0.5, 1 + 0.5 * direction.abs())
        z, before = z - steps * direction, direction
    # A factor, or a formula that gives NaN, does not say which way to go.
    free = 1 if density.moving is None else density.moving
    tries = (
        z + radius * free * torch.randn_like(z) for radius in (0, *_RADII) for _ in range(15 if radius else 1)
    )
    return next(filter(is_possible, tries), None)


def along_edges(maximizer: Maximizer, found: Descent, for_sampling: bool) -> Descent:
    """An optimizer that has run into the edge of a support sticks there. A fading barrier lets it slide along.

    A sampler starts from where the first barrier holds it, which is about as far inside as the posterior lies.
    """
    density, point = maximizer.density, found.point
    if density.bound.is_known or not len(point):
        return found
    gradient = density.value_and_gradient(point)[1]
    ahead = (point + 1e-4 * (1 + point.abs()) * gradient.sign()).requires_grad_()
    if maximizer.monitor.stopped or maximizer.is_possible(ahead) or not _is_beyond_an_edge(density, ahead):
        return found
    for weight in _BARRIERS[: 1 if for_sampling else None]:
        guarded = replace(maximizer, density=replace(density, barrier=weight))
        last = guarded.run([point if guarded.is_possible(point) else 2 * point - ahead.detach()])
        point = last.point
    loss = -density.value_and_gradient(point)[0]
    return (
        Descent(point, [*found.losses, loss], last.converged) if for_sampling or loss < found.losses[-1] else found
    )


def _is_beyond_an_edge(density: LogDensity, z: Tensor) -> bool:
    try:
        return bool(violation(density.margins(z)))
    except torch.linalg.LinAlgError:
        return False
