"""A second-order optimizer for a ``MultiscaleModel`` whose weights are integrated out.

For a given basis the best weights are a linear solve, and what is left is nonlinear least squares. Its curvature
need not be exact, so it comes from a sample of the rows, in single precision. Every step is judged by the true
objective and its true gradient.
"""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .._core.dataset import SAMPLE
from .._density.density import Differentiated
from .._objectives.linearized import NUDGE, Slopes, ridged_cholesky
from .._rkhs.kernel import VARIANCE
from .linearization import Linearization

_FIRST_DAMPING = 2.0
_RIDGE = 1e-5
"""The share of the diagonal that is added for the rounding errors of single precision."""
_LONGEST = 3.0
"""Of one basis function's step, in the standardized coordinates."""

Solve = Callable[[Tensor], Tensor]


@dataclass
class GaussNewton:
    """An ``Optimizer`` that damps its steps as Levenberg and Marquardt do.

    The curvature is dear, so once the fit has taken shape it serves several steps. L-BFGS corrects it meanwhile,
    and so learns what it leaves out, such as the curvature of the evidence's log determinant.
    """

    linear: Linearization
    rounds: int = 0

    def __call__(self, loss: Differentiated, z: Tensor, step: Callable[[], bool]) -> None:
        (value, gradient), damping = loss(z), _FIRST_DAMPING
        for age in itertools.count():
            slopes, history = self.linear.slopes(z), list[tuple[Tensor, Tensor]]()
            solve, bend = self._solver(z, slopes, gradient, damping), self._bender(slopes)
            for k in range(min(1 + age // 4, max(2, len(z) // 300), 10)):
                direction = -_corrected(solve, history, gradient)
                taken = _backtrack(loss, partial(bend, z), direction, value, float(direction @ gradient))
                if taken is None:
                    # A stale correction may be at fault, or else too little damping.
                    if not k and (damping := 100 * damping) > 1e6:
                        return
                    break
                length, point, new_value, new_gradient = taken
                if not k:
                    damping *= _damping_factor(length, (new_value - value) / float(0.5 * direction @ gradient))
                moved, change = point - z, new_gradient - gradient
                history += [(moved, change)] if moved @ change > 1e-10 * moved.norm() * change.norm() else []
                z, value, gradient = point, new_value, new_gradient
                if step():
                    return

    def _solver(self, z: Tensor, slopes: Slopes, gradient: Tensor, damping: float) -> Solve:
        """The inverse of the damped curvature, with the weights following each step."""
        linear, self.rounds = self.linear, self.rounds + 1
        model, data, places = linear.model, linear.data, linear.places
        posterior = model.posterior_at(linear.many_rows, linear.values(z))[0]
        rows = data.sample(int(max(1.5 * len(z), min(SAMPLE, 1e9 / len(z) ** 2))), self.rounds)
        matrix = linear.precision(slopes, posterior, rows, torch.float32)

        diagonal, first = matrix.diagonal(), len(matrix) - len(places)
        # Halfway between Levenberg's damping, the same for all, and Marquardt's, in proportion to the curvature.
        diagonal[first:] += damping * diagonal[first:].sqrt() * diagonal[first:].median().sqrt()
        factor = ridged_cholesky(matrix, _RIDGE)[first:, first:].contiguous()

        # The others are scales, with a curvature of about the number of terms that they scale, or more.
        others = linear.prior_curvature + 2 * (-gradient).clamp(min=0)
        for name, block in linear.density.blocks.items():
            others[block.part] += model.function.n_basis if name == VARIANCE.name else 2 * data.mass

        def solve(slope: Tensor) -> Tensor:
            half = torch.linalg.solve_triangular(factor, slope[places, None].to(factor), upper=False)
            solution = torch.linalg.solve_triangular(factor.mT, half, upper=True)[:, 0]
            return (slope / (others * (1 + 0.1 * damping))).index_put((places,), solution.to(slope).nan_to_num())

        return solve

    def _bender(self, slopes: Slopes) -> Callable[[Tensor, Tensor], Tensor]:
        """From a point and a step, to the point that is reached.

        The logarithm of a Gaussian is linear in its coefficients, but not in its center and widths. So a step is
        bent to keep the coefficients on a straight line, which lets it be about twice as long.
        """
        of_each = self.linear.own
        changes = (
            None
            if slopes.expansion is None or not of_each.numel()
            else slopes.expansion[1][:, : of_each.shape[1], :-1]
        )
        if changes is not None:
            normal = changes @ changes.mT
            normal.diagonal(dim1=1, dim2=2).add_(
                1e-5 * normal.diagonal(dim1=1, dim2=2).mean(1, keepdim=True) + 1e-30
            )
            inverse = torch.linalg.solve(normal, changes)

        def bend(z: Tensor, step: Tensor) -> Tensor:
            step = step.index_put((of_each,), _shortened(step[of_each], _LONGEST * step.new_ones(())))
            with contextlib.suppress(torch.linalg.LinAlgError):
                if changes is not None:
                    points = z + step * step.new_tensor([[0], [NUDGE], [1]])
                    here, near, far = slopes.coefficients_of(self.linear.feature_map(points))[..., :-1]
                    back = (inverse @ (here + (near - here) / NUDGE - far)[..., None])[..., 0]
                    step[of_each] += _shortened(back.nan_to_num(), 0.5 * step[of_each].norm(dim=1, keepdim=True))
            return z + step

        return bend


def _shortened(steps: Tensor, longest: Tensor) -> Tensor:
    return steps * (longest / (steps.norm(dim=1, keepdim=True) + 1e-300)).clamp(max=1)


def _backtrack(
    loss: Differentiated, reach: Callable[[Tensor], Tensor], direction: Tensor, value: float, slope: float
) -> tuple[float, Tensor, float, Tensor] | None:
    """The first length that lowers the loss, with the point, the loss and its gradient there."""
    length = 1.0
    for _ in range(5 if slope < 0 else 0):
        point = reach(length * direction)
        trial_value, gradient = loss(point)
        if trial_value < value:
            return length, point, trial_value, gradient
        length *= max(0.1, -slope * length / (2 * (trial_value - value - slope * length)))
    return None


def _damping_factor(length: float, gain: float) -> float:
    """``gain`` is the loss's fall over what the damped curvature foretold. Near 2, only damping held it."""
    if length < 1:
        return min(10, 2 / length)
    for least, factor in ((1.6, 0.2), (0.7, 0.4), (0.3, 1.0)):
        if gain > least:
            return factor
    return 1.5


def _corrected(solve: Solve, history: list[tuple[Tensor, Tensor]], gradient: Tensor) -> Tensor:
    """L-BFGS's recursion, around ``solve``."""
    if not history:
        return solve(gradient)
    moved, change = history[-1]
    share = moved @ gradient / (moved @ change)
    inner = _corrected(solve, history[:-1], gradient - share * change)
    return inner + (share - change @ inner / (moved @ change)) * moved
