"""The built-in guides, and minibatches for a model that is written for all its rows.

The guides are Pyro's normal autoguides, in coordinates that the curvature at the mode standardizes. There one
learning rate suits every parameter, and the guide starts close to the Laplace approximation.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import (
    AutoDiagonalNormal,
    AutoLowRankMultivariateNormal,
    AutoMultivariateNormal,
    init_to_mean,
)
from pyro.poutine.messenger import Messenger
from torch import Tensor

from .._core.handlers import sample_sites
from .._core.isolation import forget_params
from .._core.parameter import Values
from .._core.sites import factor
from .curvature import laplace_covariance
from .density import BoundModel, LogDensity, is_deterministic
from .draws import values_at
from .engine import Adaptive

GUIDES = {
    "mean_field": AutoDiagonalNormal,
    "low_rank": AutoLowRankMultivariateNormal,
    "full_rank": AutoMultivariateNormal,
}


class StandardizedGuide:
    """``model`` is the density with one site, u, at the point mode + S·u; ``guide`` is a normal over u."""

    def __init__(self, kind: str, density: LogDensity, mode: Tensor, batch_size: int | None) -> None:
        if batch_size is not None:
            # The weights' own coordinates read every row.
            density, mode = replace(density, reparams={}), density.pack(density.values(mode))
        self.density, self.mode = density, mode
        # Native code would freeze the parameters, or the minibatch.
        self.frozen = batch_size is None and not (density.param_names or density.subsampled)
        self.evaluate = Adaptive(density, 0 if self.frozen else math.inf)
        self.scale = _scale(self.evaluate, mode, dense=kind == "full_rank")
        self.log_density = self._log_density(batch_size)

        forget_params(GUIDES[kind])
        self.guide = GUIDES[kind](self.model, init_loc_fn=init_to_mean, init_scale=0.3)

    def model(self) -> None:
        u = pyro.sample("u", dist.Normal(torch.zeros_like(self.mode), 1.0).mask(False).to_event(1))
        # The model's own sites are scored by the density, but its parameters must still be seen and trained.
        with pyro.poutine.block(hide_fn=lambda msg: msg["type"] != "param"):
            log_density = self.log_density(self._point(u))
        log_scale = (self.scale.diagonal() if self.scale.ndim == 2 else self.scale).log().sum()
        # The step is skipped either way, but Pyro would warn of each NaN.
        factor("log_density", torch.where(log_density.isnan(), -math.inf, log_density) + log_scale)

    def loss(self) -> Tensor:
        return Trace_ELBO(max_plate_nesting=0).differentiable_loss(self.model, self.guide)

    @torch.no_grad()
    def points(self, count: int) -> Tensor:
        return self._point(self.guide.get_posterior().sample((count,)))

    def draw(self, count: int) -> Values:
        return values_at(self.density, self.points(count))

    def _point(self, u: Tensor) -> Tensor:
        return self.mode + (u @ self.scale.mT if self.scale.ndim == 2 else u * self.scale)

    def _log_density(self, batch_size: int | None) -> Callable[[Tensor], Tensor]:
        density = self.density
        if batch_size is not None:
            return replace(density, bound=BoundModel(Minibatches(density, batch_size)))
        return self.evaluate.as_tensor if self.frozen else density


def _scale(evaluate: Adaptive, mode: Tensor, dense: bool) -> Tensor:
    """S. It is diagonal unless the guide has full rank, so that the guide's family stays what its name says."""
    if evaluate.density.subsampled:
        return torch.ones_like(mode)
    covariance = laplace_covariance(evaluate.density, mode, evaluate)
    if covariance.ndim == 1:
        return covariance.sqrt()
    tril = torch.linalg.cholesky(covariance)
    return tril if dense else torch.cholesky_inverse(tril).diagonal().rsqrt()


class Minibatches:
    """The model on random rows of its arguments, with the observations scaled up to stand for all rows.

    The rows are those of the first array among the arguments; every array of that length is cut alike.
    """

    def __init__(self, density: LogDensity, batch_size: int) -> None:
        self.call, self.batch_size = density.bound, batch_size
        self.call.check_minibatches()
        lengths = self.call.row_counts()
        if not lengths:
            raise ValueError("batch_size needs the data among the model's arguments, as arrays.")
        self.n_rows = lengths[0]
        self.batch_size = min(batch_size, self.n_rows)
        self._left = torch.empty(0, device="cpu")

        values = density.values(density.start)
        whole, part = (
            sample_sites(poutine.trace(poutine.condition(call, values)).get_trace())
            for call in (self.call, self._next())
        )
        self.per_row = {
            name
            for name, site in part.items()
            if not is_deterministic(site) and site["fn"].shape() != whole[name]["fn"].shape()
        }
        if local := sorted(self.per_row & {*density.blocks, *density.discrete}):
            raise ValueError(f"batch_size cannot cut {local}, with a latent value for each row. Use pyro.plate's.")
        # A factor over all rows, as from a collapsed model, changes with the rows but keeps its shape.
        others = [name for name in part.keys() - self.per_row if not is_deterministic(part[name])]
        summed = [name for name in others if not torch.allclose(_log_prob(part[name]), _log_prob(whole[name]))]
        if summed or (not self.per_row and self.batch_size < self.n_rows):
            raise ValueError(f"batch_size needs a likelihood with one term for each row; {summed} has none.")

    def __call__(self) -> None:
        with _ScaleUp(self.per_row, self.n_rows / self.batch_size):
            self._next()()

    def _next(self) -> BoundModel:
        if len(self._left) < self.batch_size:
            self._left = torch.randperm(self.n_rows, device="cpu")
        rows, self._left = self._left[: self.batch_size].numpy(), self._left[self.batch_size :]

        def cut(argument: Any) -> Any:
            if tuple(getattr(argument, "shape", ()))[:1] != (self.n_rows,):
                return argument
            return getattr(argument, "iloc", argument)[rows]

        call = self.call
        kwargs = {key: cut(value) for key, value in call.kwargs.items()}
        return BoundModel(call.model, tuple(map(cut, call.args)), kwargs, call.substitutes)


def _log_prob(site: Any) -> torch.Tensor:
    return site["fn"].log_prob(site["value"])


class _ScaleUp(Messenger):
    def __init__(self, names: set[str], scale: float) -> None:
        super().__init__()
        self.names, self.scale = names, scale

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.names:
            msg["scale"] = msg["scale"] * self.scale
