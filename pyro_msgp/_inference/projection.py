"""The small basis that is nearest, in the RKHS, to a long kernel expansion g = Σ αₖ k(·, zₖ).

By the reproducing property ⟨uᵢ, g⟩ = Σ αₖ uᵢ(zₖ). So g's projection has the whitened weights Ψ(Z)α, and
‖g − f‖² = αᵀKα − ‖Ψ(Z)α‖². No data are needed.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from .._math.cells import some_rows
from .._math.kernels import Kernel
from .._math.rows import row_chunks
from .._math.span import Span
from .basis_search import BasisCoordinates
from .lbfgs import best_trial, resume
from .machine import TOL, Machine
from .progress import Monitor
from .starts import MANY_ROWS
from .target import Values


@dataclass(frozen=True)
class KernelExpansion:
    """k functions: ``coefficients`` (k, s) on ``points`` (s, d), and ``intercept`` (k,)."""

    kernel: Kernel
    points: Tensor
    coefficients: Tensor
    intercept: Tensor

    def __call__(self, X: Tensor) -> Tensor:
        """Without the intercept, (k, n)."""
        chunks = row_chunks(len(X), len(self.points), X.device)
        return torch.cat([self.coefficients @ self.kernel(self.points, X[rows]) for rows in chunks], 1)

    @cached_property
    def squared_norm(self) -> Tensor:
        return (self.coefficients * self(self.points)).sum().clamp(min=1e-300)

    def white_weights(self, span: Span) -> Tensor:
        return span.whiten(span.values(self.points) @ self.coefficients.mT).mT

    def distance(self, span: Span, weights: Tensor) -> float:
        """‖g − f‖ / ‖g‖, for the functions with these weights (k, m)."""
        white, nearest = weights @ span.precision_tril, self.white_weights(span)
        squared = self.squared_norm - nearest.square().sum() + (white - nearest).square().sum()
        return float((squared.clamp(min=0) / self.squared_norm).sqrt())


def project(
    basis: BasisCoordinates, original: KernelExpansion, max_iter: int, monitor: Monitor, seed: int
) -> Machine:
    original = replace(original, kernel=basis.layout.kernel, points=basis.scale.standard(original.points))

    def loss(z: Tensor) -> Tensor:
        # The constant is the rounding error of the difference.
        return (1 + 1e-9 - original.white_weights(basis.span(z)).square().sum() / original.squared_norm).log()

    def values(z: Tensor) -> Values:
        span = basis.span(z)
        return basis.values(span, original.white_weights(span), original.intercept)

    def on_step(value: float, z: Tensor) -> bool:
        return monitor.step(value, partial(values, z))

    points = original.points[some_rows(original.points, MANY_ROWS, seed)]
    starts = basis.starts(points, original(points).mT, torch.ones_like(points[:, 0]), seed)
    optimum = resume(loss, best_trial(loss, starts, max_iter, TOL, on_step), max_iter, TOL, on_step)
    return Machine(values(optimum.point), torch.nan, optimum)
