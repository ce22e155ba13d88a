"""The built-in guides: normals in coordinates that the curvature at the mode standardizes.

There one learning rate suits every number, and the guide starts as the Laplace approximation, a little narrowed.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, LowRankMultivariateNormal, MultivariateNormal, Normal

from .._core.isolation import not_drawing

GUIDES = "auto", "mean_field", "low_rank", "full_rank"
_FIRST_SCALE = 0.5


class NormalGuide:
    """Over u, where the model's vector is mode + S·u. ``covariance`` is Laplace's: a matrix, or its diagonal."""

    def __init__(self, kind: str, mode: Tensor, covariance: Tensor) -> None:
        if kind == "auto":
            kind = "full_rank" if covariance.ndim == 2 else "low_rank"
        self.kind, self.mode, size = kind, mode, len(mode)
        # S is diagonal unless the guide has full rank, so that the guide's family stays what its name says.
        if covariance.ndim == 1:
            self.scale = covariance.sqrt()
        else:
            tril = torch.linalg.cholesky(covariance)
            self.scale = tril if kind == "full_rank" else torch.cholesky_inverse(tril).diagonal().rsqrt()
        columns = {"mean_field": 0, "low_rank": round(math.sqrt(size)), "full_rank": size}[kind]
        factor = mode.new_zeros(size, columns)
        factor = 0.1 * torch.randn_like(factor) / math.sqrt(columns) if kind == "low_rank" else factor
        self.params = [torch.zeros_like(mode), torch.full_like(mode, math.log(_FIRST_SCALE)), factor]
        for param in self.params:
            param.requires_grad_()

    def rates(self, rate: float) -> list[float]:
        """Adam moves every entry by about its rate, and the entries in a row of a covariance factor add up."""
        return [rate, rate, rate / math.sqrt(max(1, self.params[2].shape[1]))]

    def loss(self, log_density: Callable[[Tensor], Tensor], count: int) -> Tensor:
        """The negative ELBO, from so many draws. An even number come in pairs that mirror each other."""
        u = self._normal(*self.params).rsample(torch.Size([math.ceil(count / 2)]))
        with not_drawing():
            u = torch.cat([u, 2 * self.params[0] - u])[:count]
            # With q held, the gradient has no noise once the guide is the posterior (Roeder et al. 2017).
            log_q, points = self._log_prob(u), self._point(u)
        return log_q.mean() - sum(log_density(point) for point in points) / count

    @torch.no_grad()
    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Points of the model's vector, and the guide's log density there."""
        u = self._normal(*self.params).sample(torch.Size([count]))
        return self._point(u), self._log_prob(u)

    def _normal(self, loc: Tensor, log_scale: Tensor, factor: Tensor) -> Distribution:
        scale = log_scale.exp()
        if self.kind == "mean_field":
            return Independent(Normal(loc, scale, validate_args=False), 1, validate_args=False)
        if self.kind == "low_rank":
            return LowRankMultivariateNormal(loc, factor, scale.square(), validate_args=False)
        return MultivariateNormal(loc, scale_tril=factor.tril(-1) + torch.diag(scale), validate_args=False)

    def _log_prob(self, u: Tensor) -> Tensor:
        log_scale = (self.scale.diagonal() if self.scale.ndim == 2 else self.scale).log().sum()
        return self._normal(*(param.detach() for param in self.params)).log_prob(u) - log_scale

    def _point(self, u: Tensor) -> Tensor:
        return self.mode + (u @ self.scale.mT if self.scale.ndim == 2 else u * self.scale)
