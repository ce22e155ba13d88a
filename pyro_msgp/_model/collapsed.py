"""The intercept and the weights of a ``MultiscaleModel``, where they are integrated out and then drawn again."""

from dataclasses import dataclass

import pyro.distributions as dist
from torch import Tensor
from torch.distributions import Normal

from .._core.parameter import Values
from .._core.sites import Site, report, sample
from .._objectives.gaussian_noise import Collapsed
from .._objectives.laplace import Laplace
from .._rkhs.features import COEFFICIENTS, INTERCEPT, WEIGHTS, FeatureMap, solve_transposed
from .function import Draw, weights_prior
from .function_prior import FunctionPrior
from .prior import PrecisionNormal


@dataclass(frozen=True)
class Intercept:
    site: Site
    normal: Normal | None
    """Its prior, if it can be integrated out."""

    @classmethod
    def of(cls, site: Site) -> "Intercept":
        prior = getattr(site.prior, "base", None)
        return cls(site, prior if isinstance(prior, Normal) and len(prior.scale.unique()) == 1 else None)

    @property
    def is_normal_or_fixed(self) -> bool:
        return self.normal is not None or not self.site.is_latent

    def given(self, values: Values) -> tuple[Tensor, Tensor | None]:
        """Its value among the ``values``; or else the mean and the standard deviation of its prior."""
        if INTERCEPT.name in values or self.normal is None:
            return values[INTERCEPT.name], None
        return self.normal.loc, self.normal.scale.max()

    @property
    def prior(self) -> tuple[Tensor, Tensor | None]:
        """Its mean and standard deviation, or its fixed value."""
        return self.given({} if self.site.is_latent else {INTERCEPT.name: self.site.start})

    def std_or(self, otherwise: Tensor) -> Tensor:
        return otherwise if self.normal is None else self.normal.scale.max()


def draw_from_prior(
    function: FunctionPrior, feature_map: FeatureMap, intercept: Intercept, values: Values
) -> Draw:
    level = values[INTERCEPT.name] if INTERCEPT.name in values else intercept.site.sample()
    return Draw(function, feature_map, sample(WEIGHTS.name, weights_prior(function, feature_map)), level)


def draw_from_posterior(
    function: FunctionPrior,
    feature_map: FeatureMap,
    intercept: Intercept,
    values: Values,
    collapsed: Collapsed | Laplace,
) -> Draw:
    """The weights; and the intercept too, unless it is among the ``values``."""
    (mean, tril), prior_mean, level = collapsed.posterior(), intercept.given(values)[0], values.get(INTERCEPT.name)
    if function.n_outputs:
        joint = sample(COEFFICIENTS.name, PrecisionNormal(mean, tril)).view(function.n_outputs, -1)
        level = report(INTERCEPT.name, prior_mean + joint[:, -1], 1) if level is None else level
        return Draw(function, feature_map, report(WEIGHTS.name, joint[:, : function.n_basis], 2), level)
    if level is None:
        expected = prior_mean + mean[..., -1]
        level = sample(INTERCEPT.name, dist.Normal(expected, 1 / tril[..., -1, -1], validate_args=False))
        shift = solve_transposed(tril[..., :-1, :-1], tril[..., -1, :-1] * (level - expected)[..., None])
        mean, tril = mean[..., :-1] - shift, tril[..., :-1, :-1]
    return Draw(function, feature_map, sample(WEIGHTS.name, PrecisionNormal(mean, tril)), level)
