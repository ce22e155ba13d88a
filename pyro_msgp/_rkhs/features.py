"""The functions that a basis spans, under the kernel's prior."""

import math

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions.utils import lazy_property

from .._core.dataset import row_chunks
from .._core.isolation import RECORDING
from .._core.parameter import Parameter
from .basis import Basis, Expansion
from .gram import InnerProducts, inner_products
from .kernel import Kernel

WEIGHTS = Parameter("weights", ("output", "basis"), y_power=1)
WHITE_WEIGHTS = Parameter(
    "white_weights", ("output", "basis"), lambda scales: dist.Normal(scales.given, 1.0), shown=False
)
INTERCEPT = Parameter(
    "intercept", ("output",), lambda scales: dist.Normal(scales.given, 10 * scales.size), y_power=1, location=True
)
COMMON_WEIGHTS = Parameter("common_white_weights", ("basis",), WHITE_WEIGHTS.prior, shown=False)
OUTPUT_SPREAD = Parameter(
    "output_spread", (), lambda scales: dist.LogNormal(scales.given.log(), 1.0), positive=True
)
"""Pooled outputs are one common function, plus this times a function of their own."""
COEFFICIENTS = Parameter("coefficients", shown=False)
"""The weights and intercepts of several outputs, where they are drawn together."""

WEIGHT_PARAMETERS = WEIGHTS, WHITE_WEIGHTS, COMMON_WEIGHTS, OUTPUT_SPREAD, INTERCEPT, COEFFICIENTS

JITTER = 1e-8
"""Added to the unit diagonal of the Gram matrix, so that coinciding basis functions do no harm.

It is constant because an adaptive one would make the density jump.
"""


class FeatureMap:
    """f = Σ weightsᵢ uᵢ with weights ~ N(0, G⁻¹), for a float64 basis of unit height.

    With G = RRᵀ, the whitened weights Rᵀ·weights are standard normal, and multiply the features R⁻¹u.
    """

    def __init__(self, kernel: Kernel, basis: Basis) -> None:
        self.kernel = kernel
        self.basis = basis

    @lazy_property
    def unit_gram(self) -> tuple[Tensor, Tensor]:
        """G for basis functions of unit norm, with the jitter, and the logarithms of their norms."""
        correlation, log_norm, permitted = self.inner_products()
        # A basis outside the RKHS fails the factorization, as inference expects of an impossible point.
        jitter = torch.where(permitted, JITTER, log_norm.new_tensor(-2.0))
        return correlation + jitter[..., None, None] * torch.diag(log_norm.new_ones(log_norm.shape[-1])), log_norm

    @lazy_property
    def unit_tril(self) -> Tensor:
        return torch.linalg.cholesky(self.unit_gram[0])

    @lazy_property
    def precision_tril(self) -> Tensor:
        """R, of shape (..., m, m)."""
        return self.unit_gram[1].exp()[..., None] * self.unit_tril

    @lazy_property
    def expansion(self) -> Expansion | None:
        return self.basis._expansion()

    @property
    def is_stationary(self) -> bool:
        return self.kernel.known_stationary

    def inner_products(self) -> InnerProducts:
        return inner_products(self.kernel, self.basis, validate=False)

    def log_size(self) -> float:
        """The sum of the basis functions' log norms, which is infinite outside the RKHS."""
        _, log_norm, permitted = self.inner_products()
        return float(log_norm.sum()) if permitted else math.inf

    def expansion_about(self, origin: Tensor) -> Expansion | None:
        return self.basis._expansion(origin)

    def gaussian_precision(self) -> Tensor | None:
        return self.basis._gaussian_precision()

    def values(self, X: Tensor) -> Tensor:
        """The basis values, (..., m, n)."""
        if self.expansion is None:
            return self.basis(X).mT
        return self.expansion.values(self.expansion.terms(X))

    def values_in_chunks(self, X: Tensor) -> Tensor:
        """The same, for a basis whose own code may build arrays of n × m × d numbers."""
        if self.expansion is not None:
            return self.values(X)
        return torch.cat(
            [self.values(X[rows]) for rows in row_chunks(len(X), self.basis.centers.numel(), X.device)], -1
        )

    def evaluate(self, weights: Tensor, X: Tensor) -> Tensor:
        """f at the rows of ``X``, (..., n)."""
        return self.evaluate_outputs(weights[..., None, :], X)[..., 0, :]

    def evaluate_outputs(self, weights: Tensor, X: Tensor) -> Tensor:
        """Several functions with weights (..., k, m) at the rows of ``X``, (..., k, n)."""
        chunks = row_chunks(X.shape[-2], weights.shape[-1], X.device)
        parts = [self.weighted_sums(weights, X[..., rows, :]) for rows in chunks]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def weighted_sums(self, weights: Tensor, X: Tensor) -> Tensor:
        """The same, for few enough rows."""
        return weights @ self.values(X)

    def features(self, X: Tensor) -> Tensor:
        """Ψ = R⁻¹u(X), of shape (..., m, n). The covariance of f is Q = ΨᵀΨ."""
        return self.whiten(self.values(X))

    def whiten(self, values: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.precision_tril, values, upper=False)

    def unwhiten(self, white: Tensor) -> Tensor:
        """The weights (..., k, m) of several functions."""
        return torch.linalg.solve_triangular(self.precision_tril, white, upper=False, left=False)

    def residuals(self, X: Tensor) -> Tensor:
        """``residual_variance``, a chunk at a time."""
        chunks = (X[rows] for rows in row_chunks(len(X), self.precision_tril.shape[-1], X.device))
        return torch.cat([self.residual_variance(chunk, self.features(chunk)) for chunk in chunks], -1)

    def residual_variance(self, X: Tensor, features: Tensor) -> Tensor:
        """r = diag(K − Q), the part of the GP's variance that the basis cannot express, (..., n)."""
        return (self.kernel.variance_at(X) - features.square().sum(-2)).clamp(min=0)


def solve_transposed(tril: Tensor, vector: Tensor) -> Tensor:
    """L⁻ᵀv, for a lower triangular L (..., m, m) and v (..., m)."""
    return torch.linalg.solve_triangular(tril.mT, vector[..., None], upper=True)[..., 0]


def row_products(a: Tensor) -> Tensor:
    """AAᵀ. Native code needs no second derivatives, so there one product gives the gradient in place of two."""
    if not RECORDING.get():
        return a @ a.mT
    half = a @ a.detach().mT
    return half + (half - half.detach()).mT


def by_output(weights: Tensor) -> Tensor:
    """Draws of weights as (draws, k, m), also where there is one function."""
    return weights if weights.ndim == 3 else weights[:, None]
