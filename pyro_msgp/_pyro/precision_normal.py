"""A multivariate normal that is given by the Cholesky factor of its precision."""

import math
from typing import Any, Self

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from .._math.span import solve_transposed


class PrecisionNormal(TorchDistribution):
    """N(loc, (RRᵀ)⁻¹), with R = ``precision_tril``.

    Torch's ``MultivariateNormal`` would factor RRᵀ again, which fails where R itself is still accurate.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, loc: Tensor, precision_tril: Tensor) -> None:
        self.loc = loc
        self.precision_tril = precision_tril
        batch_shape = torch.broadcast_shapes(loc.shape[:-1], precision_tril.shape[:-2])
        super().__init__(batch_shape, loc.shape[-1:], validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        batch_shape = torch.Size(batch_shape)
        if torch.broadcast_shapes(self.batch_shape, batch_shape) != batch_shape:
            raise ValueError(f"Cannot expand batch shape {tuple(self.batch_shape)} to {tuple(batch_shape)}.")
        # The parameters broadcast, so they are shared and nothing is factored twice.
        new = object.__new__(type(self)) if _instance is None else _instance
        new.__dict__.update(vars(self), _batch_shape=batch_shape)
        return new

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        white = torch.randn(self._extended_shape(sample_shape), dtype=self.loc.dtype, device=self.loc.device)
        return self.loc + solve_transposed(self.precision_tril, white)

    def log_prob(self, value: Tensor) -> Tensor:
        white = ((value.to(self.loc) - self.loc)[..., None, :] @ self.precision_tril)[..., 0, :]
        return self._over_batch(self._log_normalizer() - 0.5 * white.square().sum(-1))

    def entropy(self) -> Tensor:
        return self._over_batch(0.5 * self.event_shape[0] - self._log_normalizer())

    @property
    def mean(self) -> Tensor:
        return self.loc.expand(self._extended_shape())

    @property
    def mode(self) -> Tensor:
        return self.mean

    @property
    def variance(self) -> Tensor:
        return self._inverse_tril().square().sum(-2).expand(self._extended_shape())

    @property
    def covariance_matrix(self) -> Tensor:
        inverse = self._inverse_tril()
        return (inverse.mT @ inverse).expand(self._extended_shape() + self.event_shape)

    def _inverse_tril(self) -> Tensor:
        identity = torch.diag(self.loc.new_ones(self.event_shape))
        return torch.linalg.solve_triangular(self.precision_tril, identity, upper=False)

    def _log_normalizer(self) -> Tensor:
        half_log_det = self.precision_tril.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        return half_log_det - 0.5 * self.event_shape[0] * math.log(2 * math.pi)

    def _over_batch(self, value: Tensor) -> Tensor:
        return value.expand(torch.broadcast_shapes(value.shape, self.batch_shape))
