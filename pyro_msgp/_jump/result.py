"""The record of a run whose draws differ in their number of basis functions."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import pyro.distributions as dist
import torch

from .._core.cells import some_rows
from .._core.dataset import Dataset
from .._core.isolation import seeded
from .._core.parameter import Values
from .._infer.result import PRIOR_DRAWS, Groups, Result, by_chain, may_be_pointwise
from .._objectives.likelihoods import NOISE_STD
from .._predict.local_scale import local_lengthscale_draws
from .._predict.posterior import LOG_POSTERIOR, N_BASIS, Posterior
from .._runtime.arviz_data import Axis
from .._runtime.diagnosis import LOCAL_SCALE

_PROBES, _SCALE_PROBES = 100, 12


@dataclass(eq=False, repr=False)
class JumpResult(Result):
    """No Pyro model has such draws, so ArviZ's groups come from the posterior itself."""

    data: Dataset | None = None
    prior: Callable[[int], Values] | None = None
    """Gives so many draws from the prior."""

    def shown(self, draws: Values) -> Values:
        posterior = replace(self.posterior, draws=draws)
        along = [name for name, p in posterior.parameters.items() if "basis" in p.axes and name in draws]
        unused = ~posterior.used
        blanked = {
            name: draws[name].masked_fill(unused.view(*unused.shape, *[1] * (draws[name].ndim - 2)), math.nan)
            for name in along
        }
        kept = {name: values for name, values in draws.items() if name != LOG_POSTERIOR}
        return kept | blanked | {N_BASIS: draws[N_BASIS].long()}

    @torch.no_grad()
    def groups(self, draws: Values) -> Groups:
        groups = super().groups(draws)
        if self.data is not None:
            posterior, X = replace(self.posterior, draws=draws), self.data.X
            predictions = {"mean": posterior.each_draw(X[some_rows(X, _PROBES)])}
            predictions[LOCAL_SCALE] = local_lengthscale_draws(posterior, X[some_rows(X, _SCALE_PROBES)])
            groups["predictions"] = by_chain(predictions, self.num_chains)
            groups["observed_data"] = {"obs": self.data.y.cpu().numpy().copy()}
        return groups

    @torch.no_grad()
    def all_groups(self) -> Groups:
        groups = self.groups(self.draws)
        if self.data is None or self.prior is None:
            return groups
        prior = replace(self.posterior, draws=self.prior(PRIOR_DRAWS // 2))
        groups["prior"] = by_chain(self.shown(prior.draws), 1)
        if may_be_pointwise(self.n_draws, len(self.data)):
            with seeded(self.seed):
                fitted = observations(self.posterior, self.data)
                groups["log_likelihood"] = by_chain({"obs": fitted.log_prob(self.data.y)}, self.num_chains)
                groups["posterior_predictive"] = by_chain({"obs": fitted.sample()}, self.num_chains)
                groups["prior_predictive"] = by_chain({"obs": observations(prior, self.data).sample()}, 1)
        return groups

    def _axes(self) -> dict[str, tuple[Axis, ...]]:
        axes = super()._axes()
        if self.data is not None:
            rows, few = (some_rows(self.data.X, count).tolist() for count in (_PROBES, _SCALE_PROBES))
            features = "feature", self.posterior.feature_names or range(self.posterior.n_features)
            axes |= {"mean": (("row", rows),), LOCAL_SCALE: (("scale_row", few), features)}
            axes["obs"] = (("data", range(len(self.data))),)
        return axes


def observations(posterior: Posterior, data: Dataset) -> dist.Normal:
    std = posterior.draws[NOISE_STD.name][:, None]
    return dist.Normal(posterior.each_draw(data.X), std if data.known_std is None else std.hypot(data.known_std))
