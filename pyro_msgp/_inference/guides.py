"""The built-in guides: Pyro's normal autoguides, in coordinates that the curvature at the mode standardizes.

There one learning rate suits every parameter, and the guide starts close to the Laplace approximation.
"""

from collections.abc import Callable
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import (
    AutoDiagonalNormal,
    AutoLowRankMultivariateNormal,
    AutoMultivariateNormal,
    init_to_mean,
)
from torch import Tensor

from .._pyro.sites import factor
from .compiled import compiled, repays_compiling, with_gradient
from .draws import values_at
from .isolation import forget_params
from .mass import laplace_covariance
from .minibatches import Minibatches
from .target import Call, Target, Values

GUIDES = {
    "mean_field": AutoDiagonalNormal,
    "low_rank": AutoLowRankMultivariateNormal,
    "full_rank": AutoMultivariateNormal,
}


class StandardizedGuide:
    """``model`` is the target with one site, u, at the point mode + S·u; ``guide`` is a normal over u."""

    def __init__(self, kind: str, target: Target, mode: Tensor, batch_size: int | None, max_iter: int) -> None:
        if batch_size is not None:
            # Surrogates read every row.
            target, mode = target.with_surrogates({}), target.pack(target.values(mode))
        self.target, self.mode = target, mode
        self.scale = _scale(target, mode, dense=kind == "full_rank")
        self.log_density = self._log_density(batch_size, max_iter)

        forget_params(GUIDES[kind])
        self.guide = GUIDES[kind](self.model, init_loc_fn=init_to_mean, init_scale=0.3)

    def model(self) -> None:
        u = pyro.sample("u", dist.Normal(torch.zeros_like(self.mode), 1.0).mask(False).to_event(1))
        # The model's own sites are scored by the target, but its parameters must still be seen and trained.
        with pyro.poutine.block(hide_fn=lambda msg: msg["type"] != "param"):
            log_density = self.log_density(self._point(u))
        log_scale = (self.scale.diagonal() if self.scale.ndim == 2 else self.scale).log().sum()
        factor("log_density", log_density + log_scale)

    def loss(self) -> Tensor:
        return Trace_ELBO(max_plate_nesting=0).differentiable_loss(self.model, self.guide)

    @torch.no_grad()
    def draw(self, count: int) -> Values:
        return values_at(self.target, self._point(self.guide.get_posterior().sample((count,))))

    def _point(self, u: Tensor) -> Tensor:
        return self.mode + (u @ self.scale.mT if self.scale.ndim == 2 else u * self.scale)

    def _log_density(self, batch_size: int | None, max_iter: int) -> Callable[[Tensor], Tensor]:
        target = self.target
        if batch_size is not None:
            return partial(target.with_call(Call(Minibatches(target, batch_size))).log_density, jacobian=True)
        function = partial(target.log_density, jacobian=True)
        # A replay would freeze the parameters, or the minibatch.
        if target.param_names or target.subsampled or not repays_compiling(target, max_iter):
            return function
        with pyro.validation_enabled(False):
            fast = compiled(function, self.mode, self._point(0.3 * torch.randn_like(self.mode)))
        return function if fast is None else partial(with_gradient, fast)


def _scale(target: Target, mode: Tensor, dense: bool) -> Tensor:
    """S. It is diagonal unless the guide has full rank, so that the guide's family stays what its name says."""
    if target.subsampled:
        return torch.ones_like(mode)
    covariance = laplace_covariance(target, mode)
    if covariance.ndim == 1:
        return covariance.sqrt()
    tril = torch.linalg.cholesky(covariance)
    return tril if dense else torch.cholesky_inverse(tril).diagonal().rsqrt()
