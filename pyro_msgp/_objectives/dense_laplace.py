"""Laplace's approximation for a GP whose covariance K is given among its rows (Rasmussen and Williams 2006, §5.5).

There are k functions under one K. With W the likelihood's curvature, each Newton step is a regression whose noise
has the variance 1/W.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_STEPS = 50
_GAIN = 1e-3
"""In nats. Newton's method has then left an error of about its square."""


class Terms(NamedTuple):
    """Of a log likelihood, at values (k, n) of the functions."""

    total: Tensor
    slope: Tensor
    curvature: Tensor
    """(k, n). Several functions are classes, and W is then diag(d) − ddᵀ/Σd for this d."""
    information: Tensor
    """What stands for that in the posterior's spread. It differs where the curvature can be negative."""


@dataclass(frozen=True)
class _Regression:
    """R = (K + W⁻¹)⁻¹. Without the classes' coupling, that would be E = (K + diag(d)⁻¹)⁻¹ for each."""

    covariance: Tensor
    curvature: Tensor

    @cached_property
    def trils(self) -> Tensor:
        root = self.curvature.sqrt()
        scaled = root[:, :, None] * self.covariance * root[:, None]
        scaled.diagonal(dim1=1, dim2=2).add_(1)
        return torch.linalg.cholesky(scaled)

    @cached_property
    def uncoupled(self) -> Tensor:
        root = self.curvature.sqrt()
        return root[:, :, None] * torch.cholesky_inverse(self.trils) * root[:, None]

    @cached_property
    def coupling(self) -> Tensor | None:
        return torch.linalg.cholesky(self.uncoupled.sum(0)) if len(self.curvature) > 1 else None

    @property
    def log_det(self) -> Tensor:
        """Of I + KW."""
        total = 2 * self.trils.diagonal(dim1=1, dim2=2).log().sum()
        if self.coupling is None:
            return total
        return total + 2 * self.coupling.diagonal().log().sum() - self.curvature.sum(0).log().sum()

    def reduced(self, values: Tensor) -> Tensor:
        """(I − RK) values"""
        root = self.curvature.sqrt()
        taken = root * torch.cholesky_solve((root * (values @ self.covariance))[..., None], self.trils)[..., 0]
        if self.coupling is not None:
            taken = taken - self.uncoupled @ torch.cholesky_solve(taken.sum(0)[:, None], self.coupling)[:, 0]
        return values - taken

    def spread(self) -> tuple[Tensor, Tensor]:
        """The sum of R's diagonal blocks (n, n), and the posterior covariance in each row (k, k, n)."""
        blocks, explained = self.uncoupled.sum(0), self.uncoupled @ self.covariance
        spread = torch.diag_embed((self.covariance.diagonal() - (explained * self.covariance).sum(1)).mT)
        if self.coupling is not None:
            of_rows, of_values = (
                torch.linalg.solve_triangular(self.coupling, each, upper=False)
                for each in (self.uncoupled, explained)
            )
            blocks = blocks - of_rows.flatten(0, 1).mT @ of_rows.flatten(0, 1)
            spread = spread + of_values.permute(2, 0, 1) @ of_values.permute(2, 1, 0)
        return blocks, spread.permute(1, 2, 0)


def _as_matrices(curvature: Tensor) -> Tensor:
    diagonal = torch.diag_embed(curvature.mT).permute(1, 2, 0)
    return diagonal if len(curvature) == 1 else diagonal - curvature[:, None] * curvature / curvature.sum(0)


@torch.no_grad()
def find_mode(
    covariance: Tensor, mean: Tensor, terms_at: Callable[[Tensor], Terms], guess: Tensor | None = None
) -> Tensor:
    """The coefficients a (k, n) of the mode f = mean + aK, by damped Newton steps. The ``guess`` is an f."""

    def objective(coefficients: Tensor) -> tuple[Tensor, Terms]:
        change = coefficients @ covariance
        terms = terms_at(mean + change)
        return terms.total - 0.5 * (coefficients * change).sum(), terms

    def newton(change: Tensor, terms: Terms) -> Tensor:
        pull = (_as_matrices(terms.curvature) * change).sum(1) + terms.slope
        return _Regression(covariance, terms.curvature).reduced(pull)

    coefficients = torch.zeros_like(mean)
    value, terms = objective(coefficients)
    target = newton(0 * mean, terms) if guess is None else newton(guess - mean, terms_at(guess))
    for step in range(_MAX_STEPS):
        before = value
        for halvings in range(30):
            tried = torch.lerp(coefficients, target, 0.5**halvings)
            if (found := objective(tried))[0] >= value:
                coefficients, (value, terms) = tried, found
                break
        if step and not value - before > _GAIN:
            break
        target = newton(coefficients @ covariance, terms)
    return coefficients


def variances(covariance: Tensor, terms: Terms) -> Tensor:
    """(k, n): each function's posterior variance. What all classes have in common is left out."""
    matrices = _Regression(covariance, terms.information).spread()[1]
    if len(matrices) > 1:
        matrices = matrices - 2 * matrices.mean(0) + matrices.mean((0, 1))
    return matrices.diagonal().mT.clamp(min=0)


def log_evidence(
    covariance: Tensor, mean: Tensor, terms_at: Callable[[Tensor], Terms], coefficients: Tensor
) -> Tensor:
    """At the mode that ``find_mode`` gave. Its gradient, which allows for the mode's moving, is written out."""
    with torch.no_grad():
        mode = mean + coefficients @ covariance
        terms = terms_at(mode)
        posterior = _Regression(covariance, terms.information)
        value = terms.total - 0.5 * (coefficients * (mode - mean)).sum() - 0.5 * posterior.log_det
    if not (
        torch.is_grad_enabled()
        and (covariance.requires_grad or mean.requires_grad or terms_at(mode).total.requires_grad)
    ):
        return value
    with torch.no_grad():
        blocks, spread = posterior.spread()
    attached = terms_at(mode.requires_grad_())
    determinant = -0.5 * (spread * _as_matrices(attached.information)).sum()
    (along_mode,) = torch.autograd.grad(determinant + 0 * mode.sum(), mode, retain_graph=True)
    with torch.no_grad():
        is_same = torch.equal(terms.curvature, terms.information)
        moved = (posterior if is_same else _Regression(covariance, terms.curvature)).reduced(along_mode)
        slope = (0.5 * coefficients + moved).mT @ coefficients - 0.5 * blocks
        in_slopes = moved @ covariance
    linear = covariance.flatten() @ slope.flatten() + ((coefficients + moved) * mean).sum()
    linear = linear + attached.total + determinant + (in_slopes * attached.slope).sum()
    return value + (linear - linear.detach())
