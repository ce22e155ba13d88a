"""The radial Matérn kernel, and its inner products with Gaussians.

With lengths in lengthscale/√(2ν) and α = ν + d/2, the spectral density is (1 + |ω|²)^−α (4π)^(d/2) Γ(α)/Γ(ν). So
for two Gaussians of unit area, at a distance Δ and with covariances that sum to T, the inner product is
(1 − ∇²)^α g(Δ, 0, T) over that constant. Let F(s) = e⁻ˢ g(Δ, 0, T + 2s), and let n = α + β be whole. Then

    (1 − ∇²)^α g = ∫₀^∞ s^(β−1) (−d/ds)ⁿ F(s) ds / Γ(β)

which is (−d/ds)ⁿ F(0) where β = 0. Every pair has the same nodes, so G is positive definite whatever their error.
"""

import math
from dataclasses import dataclass
from functools import cache
from numbers import Real

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._rkhs.basis import LOG_FLOOR, Basis
from .._rkhs.gram import InnerProducts, add_rule, from_gram, symmetric
from .._rkhs.kernel import Kernel
from .gaussian import GaussianBasis, GaussianBasisRule, in_lengthscales
from .matern import HALF_INTEGERS, matern_profile
from .rotated import RotatedBasis, RotatedRule, inverse_and_log_determinant

MAX_NU = 10
_STEP, _LOG_RANGE = 0.6, (-23.0, 4.0)
"""Of the nodes in log s. They give six digits for any sigma above 10⁻⁷ lengthscale²."""


class RadialMaternKernel(Kernel):
    """The Matérn kernel of the distance in lengthscales, as other libraries mean it.

    It takes the bases "axis", "tied", "rotated" and "kernel", of any width.

    Args:
        lengthscale, variance: As for ``GaussianKernel``.
        nu: The smoothness, up to 10. It is not fitted. 0.5, 1.5 and 2.5 are much the quickest.

    Example:
        >>> RadialMaternKernel(5.0, nu=0.5)([[0.0, 0.0]], [[3.0, 4.0], [5.0, 0.0]]).numpy().round(2)
        array([[0.37, 0.37]])
    """

    known_stationary = True
    nu: float

    def __init__(self, lengthscale: ArrayLike, variance: ArrayLike = 1.0, nu: float = 1.5) -> None:
        if not (isinstance(nu, Real) and 0 < nu <= MAX_NU):
            raise ValueError(f"nu must be above 0 and at most {MAX_NU}; got {nu!r}. Its limit is GaussianKernel.")
        super().__init__(lengthscale, variance)
        self.nu = float(nu)

    def correlation(self, x: Tensor, other: Tensor) -> Tensor:
        squares = sum((x[..., :, None, j] - other[..., None, :, j]).square() for j in range(x.shape[-1]))
        return radial_correlation(torch.as_tensor(squares, device=x.device), self.nu)

    _correlations = correlation


def radial_correlation(squares: Tensor, nu: float) -> Tensor:
    """At squared distances in lengthscales. A ``nu`` of inf gives the Gaussian kernel."""
    if nu == math.inf:
        return (-0.5 * squares).clamp(min=LOG_FLOOR).exp()
    if nu in HALF_INTEGERS:
        # The root has no derivative at 0.
        return matern_profile((2 * nu * squares).clamp(min=torch.finfo(squares.dtype).tiny).sqrt(), nu)
    # A mixture of Gaussians, whose variances have a gamma distribution.
    s, weights = _gamma_nodes(nu, _STEP / 2)
    weights = weights * np.exp(-s)
    terms = (
        weight * (squares * (-0.5 * nu / max(each, 1e-30))).clamp(min=LOG_FLOOR).exp()
        for each, weight in zip(s.tolist(), (weights / weights.sum()).tolist(), strict=True)
    )
    return sum(terms, next(terms))


@cache
def _gamma_nodes(beta: float, step: float = _STEP) -> tuple[np.ndarray, np.ndarray]:
    """For ∫ s^(β−1) f(s) ds / Γ(β). The node at 0 stands for all those that would lie below the range."""
    if beta == 0:
        return np.zeros(1), np.ones(1)
    s = np.exp(np.arange(*_LOG_RANGE, step))
    weights = step * s**beta / math.gamma(beta)
    return np.append(0, s), np.append(weights[0] / math.expm1(beta * step), weights)


class RadialRule(GaussianBasisRule[RadialMaternKernel]):
    batch = 4

    def gram_terms(self, n_basis: int, n_features: int) -> int:
        return n_basis**2 * n_features * len(_gamma_nodes(0.5)[0]) // 2

    def inner_products(self, kernel: RadialMaternKernel, basis: GaussianBasis) -> InnerProducts:
        v, ratio = torch.broadcast_tensors(*in_lengthscales(kernel, basis))
        sigma, (i, j), (s, _, order) = 2 * kernel.nu * ratio.double(), _pairs(v), _mixture(kernel, v)
        inverse = 1 / ((sigma[..., i, :] + sigma[..., j, :]).mT[..., None] + 2 * s)
        energy = 2 * kernel.nu * (v[..., i, :] - v[..., j, :]).double().square().mT[..., None] * inverse
        power, traces, forms = inverse, [], [energy.sum(-3)]
        for _ in range(order):
            traces.append(power.sum(-3))
            forms.append((energy * power).sum(-3))
            power = power * inverse
        return _assembled(kernel, basis, sigma.log().sum(-1), -inverse.log().sum(-3), traces, forms)


@dataclass(frozen=True)
class RadialRotatedRule(RotatedRule):
    min_ratio, batch = 0.0, 1

    @property
    def aligned(self) -> RadialRule:
        return RadialRule()

    def gram_terms(self, n_basis: int, n_features: int) -> int:
        return n_features * self.aligned.gram_terms(n_basis, n_features)

    def inner_products(self, kernel: RadialMaternKernel, basis: RotatedBasis) -> InnerProducts:  # type: ignore[override]
        v = math.sqrt(2 * kernel.nu) * in_lengthscales(kernel, basis)[0].double()
        covariance = 2 * kernel.nu * (basis.covariance / self._units(kernel, basis.sigma)).double()
        (i, j), (s, _, order) = _pairs(v), _mixture(kernel, v)
        smoothing = 2 * s[:, None, None] * torch.diag(v.new_ones(v.shape[-1]))
        total = (covariance[..., i, :, :] + covariance[..., j, :, :])[..., None, :, :] + smoothing
        (inverse, log_determinant), gap = (
            inverse_and_log_determinant(total),
            (v[..., i, :] - v[..., j, :])[..., None, :],
        )
        power, traces, forms = inverse, [], []
        for _ in range(order + 1):
            traces.append(power.diagonal(dim1=-2, dim2=-1).sum(-1))
            forms.append((power * gap[..., None] * gap[..., None, :]).sum((-2, -1)))
            power = power @ inverse
        log_determinants = inverse_and_log_determinant(covariance)[1]
        return _assembled(kernel, basis, log_determinants, log_determinant, traces[:order], forms)


def _pairs(centers: Tensor) -> Tensor:
    return torch.triu_indices(centers.shape[-2], centers.shape[-2], device=centers.device)


def _mixture(kernel: RadialMaternKernel, centers: Tensor) -> tuple[Tensor, Tensor, int]:
    """The nodes s, their weights, and n."""
    alpha = kernel.nu + centers.shape[-1] / 2
    s, weights = (torch.tensor(each, device=centers.device) for each in _gamma_nodes(math.ceil(alpha) - alpha))
    return s, weights, math.ceil(alpha)


def _assembled(
    kernel: RadialMaternKernel,
    basis: Basis,
    own: Tensor,
    log_determinant: Tensor,
    traces: list[Tensor],
    forms: list[Tensor],
) -> InnerProducts:
    """``own`` (..., m) is the log determinant of each covariance. The rest are (..., pairs, nodes): that of
    M = T + 2s, the traces of M⁻¹ to M⁻ⁿ, and ΔᵀM⁻¹Δ to ΔᵀM⁻ⁿ⁻¹Δ."""
    (m, d), (i, j), (s, weights, _) = (
        basis.centers.shape[-2:],
        _pairs(basis.centers),
        _mixture(kernel, basis.centers),
    )
    # (−d/ds)ʳ log F, from which those of F follow as moments do from cumulants.
    cumulants = [
        (r == 1) + 2 ** (r - 1) * float(math.factorial(r - 1)) * (trace - r * forms[r])
        for r, trace in enumerate(traces, 1)
    ]
    moments = [torch.ones_like(log_determinant)]
    for n in range(len(cumulants)):
        moments.append(sum((math.comb(n, k) * cumulants[k] * moments[n - k] for k in range(n)), cumulants[n]))
    exponent = 0.5 * ((own[..., i] + own[..., j])[..., None] - log_determinant - forms[0]) - s
    pairs = (exponent.clamp(min=3 * LOG_FLOOR).exp() * moments[-1]) @ weights
    correlation, log_norm, permitted = from_gram(symmetric(pairs, m))
    log_constant = 0.5 * d * math.log(2) + math.lgamma(kernel.nu + d / 2) - math.lgamma(kernel.nu)
    log_norm = log_norm - 0.5 * (log_constant + kernel.variance.to(log_norm).log()[..., None])
    like = basis.centers
    return InnerProducts(correlation.to(like), log_norm.to(like) + basis._log_height(), permitted)


add_rule(RadialMaternKernel, RadialRule())
add_rule(RadialMaternKernel, RadialRotatedRule())
