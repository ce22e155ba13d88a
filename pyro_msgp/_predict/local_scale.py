"""The local lengthscale: over what distance a draw of the function bends, along each input.

Take f at points a step apart, along one input. Its second differences, squared and averaged in a window, grow with
the step faster than its first ones do. For a GP with a Gaussian kernel, their ratio reaches a known value when the
step is half the lengthscale. Twice the shortest step that reaches this value is the local lengthscale.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .._core.isolation import seeded
from .._objectives.likelihoods import NOISE_STD
from .._rkhs.features import WEIGHTS, by_output
from .._rkhs.kernel import LENGTHSCALE
from .posterior import Posterior
from .sampling import with_drawn_weights

DRAWS = 100
_STEPS, _WINDOW = 7, 3.0
"""To each side; and the window's standard deviation, in steps."""
_GROWTH = 1.5
_CORRELATION = math.exp(-1 / 8)
_CRITICAL = (6 - 8 * _CORRELATION + 2 * _CORRELATION**4) / (2 - 2 * _CORRELATION)
_ROWS, _VALUES = 2**12, 2**19
"""Rows, and values of basis functions, at a time."""


def local_lengthscale(posterior: Posterior, X: Tensor, levels: tuple[float, ...]) -> Tensor:
    """These quantiles (levels, n, d) of its posterior, from ``DRAWS`` draws."""
    posterior = posterior.thinned(DRAWS)
    parts = (local_lengthscale_draws(posterior, rows) for rows in X.split(_ROWS))
    return torch.cat([part.quantile(part.new_tensor(levels), 0) for part in parts], 1)


def median_and_spread(posterior: Posterior, X: Tensor) -> Tensor:
    """(2, n, d). The second is half the width of the central 68% interval."""
    low, middle, high = local_lengthscale(posterior, X, (0.16, 0.5, 0.84))
    return torch.stack([middle, (high - low) / 2])


@torch.no_grad()
def local_lengthscale_draws(posterior: Posterior, X: Tensor) -> Tensor:
    """(draws, n, d). A MAP fit gives ``DRAWS`` draws of its weights."""
    groups = [(feature_map, by_output(draws[WEIGHTS.name])) for feature_map, draws in posterior.groups]
    outputs, X = groups[0][1].shape[1], X.to(posterior.weights)
    if posterior.precision_tril is not None:
        with seeded(0):
            groups = [
                (
                    groups[0][0],
                    with_drawn_weights(posterior, DRAWS).weights.reshape(
                        1, DRAWS * outputs, -1 if posterior.n_basis else 0
                    ),
                )
            ]

    # Changes that the data could hardly show do not count, or a bump's far tail would set the scale there.
    noise = posterior.draws.get(NOISE_STD.name, 0.1 * posterior.prior_variance.sqrt().clamp(max=1))
    negligible, narrowest = (
        (0.2 * noise.median()).square(),
        posterior.narrowest(lambda part: part.sigma.amin((0, 1)).sqrt()),
    )

    by_group = []
    for feature_map, weights in groups:
        function: Callable[[Tensor], Tensor] = partial(feature_map.evaluate_outputs, weights)
        if posterior.background is not None:
            function, spacing = _with_background(posterior, function)
            narrowest = narrowest.minimum(spacing)
        size = max(1, _VALUES // ((2 * _STEPS + 1) * len(weights) * max(weights.shape[1:])))
        steps = torch.diag(narrowest.minimum(posterior.spread) / 3)
        along = [
            torch.cat([_along(function, rows, step, 3 * spread, outputs, negligible) for rows in X.split(size)], 1)
            for step, spread in zip(steps, posterior.spread, strict=True)
        ]
        by_group.append(torch.stack(along, -1))
    return torch.cat(by_group)


def _with_background(
    posterior: Posterior, bases: Callable[[Tensor], Tensor]
) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """Draws of the bases, each with the mean that the background would have after new noise; and a first step.

    A draw of a rough background is rough at every scale, and so would say nothing of the data.
    """
    background = posterior.background
    assert background is not None
    moved = bases(background.X)[0] - posterior.weights @ posterior.groups[0][0].values(background.X)[0]
    with seeded(0):
        mean = background.smoother(
            background.residuals - moved + background.noise.sqrt() * torch.randn_like(moved)
        )
    n, d = background.X.shape
    spacing = (6 * posterior.spread * n ** (-1 / d)).minimum(
        getattr(background.kernel, LENGTHSCALE.name, posterior.spread)
    )
    return lambda X: bases(X) + mean(X), spacing


def _along(
    function: Callable[[Tensor], Tensor],
    X: Tensor,
    step: Tensor,
    longest: Tensor,
    outputs: int,
    negligible: Tensor,
) -> Tensor:
    """(draws, n), trying longer and longer multiples of ``step`` (d,)."""
    offsets = torch.arange(-_STEPS, _STEPS + 1, device=X.device).to(X)

    def excess(rows: Tensor, step: Tensor) -> Tensor:
        """The log of the ratio over its critical value. For short steps, it rises as twice the log of the step."""
        points = rows[:, None] + offsets[:, None] * step
        first = function(points.flatten(0, 1)).reshape(-1, outputs, len(rows), len(offsets)).diff()
        squares = [
            differences.square().sum(1) @ (-0.5 * (places / _WINDOW).square()).softmax(0)
            for differences, places in [(first, offsets[1:] - 0.5), (first.diff(), offsets[1:-1])]
        ]
        return (squares[1] / (_CRITICAL * (squares[0] + negligible)) + 1e-12).log()

    before = excess(X, step)
    length, waiting = 2 * step.sum() * (-before / 2).exp(), before < 0
    while waiting.any() and step.sum() < longest:
        step, rows, now = _GROWTH * step, waiting.any(0), before.clone()
        now[:, rows] = excess(X[rows], step)
        back = torch.where(now < 0, (-now / 2).exp(), _GROWTH ** (now / (before - now)))
        length, waiting, before = torch.where(waiting, 2 * step.sum() * back, length), waiting & (now < 0), now
    return length
