"""The built-in guides: normals in coordinates that the curvature at the mode standardizes.

There one learning rate suits every number, and the guide starts as the Laplace approximation, a little narrowed.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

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
        diagonal = self.scale.diagonal() if self.scale.ndim == 2 else self.scale
        self._log_size = diagonal.log().sum() + 0.5 * size * math.log(2 * math.pi)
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
        noise = self._noise(math.ceil(count / 2))
        with not_drawing():
            u = self._drawn(torch.cat([noise, -noise])[:count])
            # With q held, the gradient has no noise once the guide is the posterior (Roeder et al. 2017).
            log_q, slope = self._log_prob(u.detach())
            log_q, points = log_q.sum() + (slope * (u - u.detach())).sum(), self._point(u)
        return (log_q - sum(log_density(point) for point in points)) / count

    @torch.no_grad()
    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Points of the model's vector, and the guide's log density there."""
        u = self._drawn(self._noise(count))
        return self._point(u), self._log_prob(u)[0]

    def _noise(self, count: int) -> Tensor:
        columns = self.params[2].shape[1] if self.kind == "low_rank" else 0
        return torch.randn(count, len(self.mode) + columns, dtype=self.mode.dtype, device=self.mode.device)

    def _drawn(self, noise: Tensor) -> Tensor:
        loc, log_scale, factor = self.params
        if self.kind == "full_rank":
            return loc + noise * log_scale.exp() + noise @ factor.tril(-1).mT
        return loc + noise[:, : len(loc)] * log_scale.exp() + noise[:, len(loc) :] @ factor.mT

    @torch.no_grad()
    def _log_prob(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """The log density (k,) of the points for these u (k, size), and its gradient in u."""
        loc, log_scale, factor = self.params
        offset, scale, log_size = (u - loc).mT, log_scale.exp()[:, None], log_scale.sum() + self._log_size
        if self.kind == "full_rank":
            pull = torch.cholesky_solve(offset, factor.tril(-1) + scale[:, 0].diag())
        else:
            # By Woodbury's identity. A mean field's factor has no columns.
            white, factor = offset / scale, factor / scale
            inner = torch.linalg.cholesky_ex(factor.mT @ factor + u.new_ones(factor.shape[1]).diag()).L
            pull = (white - factor @ torch.cholesky_solve(factor.mT @ white, inner)) / scale
            log_size = log_size + inner.diagonal().log().sum()
        return -0.5 * (offset * pull).sum(0) - log_size, -pull.mT

    def _point(self, u: Tensor) -> Tensor:
        return self.mode + (u @ self.scale.mT if self.scale.ndim == 2 else u * self.scale)
