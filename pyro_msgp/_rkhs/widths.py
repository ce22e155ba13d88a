"""The widths of a function's basis: tied, held fixed, or latent through ``log_width``.

σᵢ is never itself a latent site. Its lower bound moves with the lengthscale, and NUTS and most guides freeze a
site's support at its first value, which would give a wrong posterior without a word.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from .._core.distributions import BaseDistribution, Shape, StandardizedPrior, Truncated
from .._core.handlers import density_only, guide_wants_prior_means, imposed_value, is_supplied
from .._core.isolation import seeded
from .._core.parameter import Parameter, Priors, Scales, Values
from .._core.sites import Site, adopt, fixed_value, is_exchangeable, is_positive, make_site, sample
from .._runtime.checks import Names
from .basis import COVARIANCE, SIGMA, Basis
from .family import Family
from .gram import LOG_WIDTH, SIGMA_RATIO, GramRule
from .kernel import Kernel

WIDTH_MEAN = Parameter("width_mean", (), lambda scales: dist.Normal(scales.given, 1.5), shown=False)
WIDTH_SPREAD = Parameter("width_spread", (), lambda scales: dist.LogNormal(scales.given.log(), 0.4), shown=False)
_TYPICAL_MEAN, _TYPICAL_SPREAD = 2.5, 2.0
_FEWEST_DRAWS = 30
_WELL_KNOWN = 0.2
"""A deviation of log σᵢ below this gives the width √σᵢ to a tenth, which is worth quoting in any case."""
_STRETCH = 1.0
"""The standard deviation of what makes a basis function wider in one direction than in another."""


@dataclass(frozen=True)
class Widths:
    rule: GramRule
    n_features: int
    site: Site
    """Of ``log_width``."""
    is_default: bool = False
    """Whether that is latent, under the default prior."""
    fixed: Tensor | None = None
    """σᵢ, if it is held whatever the lengthscale."""
    sigma_prior: Distribution | None = None
    """The user's prior on σᵢ itself, which is cut to the values that the lengthscale permits."""

    @classmethod
    def of(
        cls,
        family: Family,
        priors: Priors,
        scales: Scales,
        prefix: str,
        names: Names,
        tied: bool,
        given: Basis | None,
    ) -> "Widths":
        """``scales.given`` holds the centers. Inference starts from the widths of the ``given`` basis, if any."""
        rule, sigma, prior = family.rule, priors.get(SIGMA.name), priors.get(LOG_WIDTH.name)
        tied = tied or not rule.has_widths
        sources = [f"priors[{p.name!r}]" for p in (SIGMA, LOG_WIDTH) if p.name in priors] + (
            ["basis='tied'"] if tied else []
        )
        if len(sources) > 1:
            raise ValueError(f"{' and '.join(sources)} each set the widths; give only one.")
        if sigma is not None and rule.widths_parameter is not SIGMA:
            raise ValueError("Rotated basis functions have more than sigma; give a prior for 'log_width' instead.")
        start = scales.given.new_zeros(rule.width_shape(*scales.given.shape))
        if not isinstance(sigma, Distribution | None):
            unused = Site(prefix + LOG_WIDTH.name, start, None, shown=False)
            return cls(rule, len(scales.spread), unused, fixed=fixed_value(SIGMA.name, sigma, start, True, names))
        if given is not None:
            rule.check(family.kernel, given)
            widths = getattr(given, rule.widths_parameter.name).detach().to(scales.spread)
            start = rule.log_width(family.kernel, widths).to(start)
        site = make_site(LOG_WIDTH, 0.0 if tied else prior, replace(scales, given=start), prefix)
        return cls(
            rule,
            len(scales.spread),
            site,
            not sources,
            sigma_prior=None if sigma is None else _elementwise_prior(sigma, start),
        )

    @property
    def is_free(self) -> bool:
        """Whether a search for starting values may choose them."""
        return self.site.is_latent and self.sigma_prior is None

    @property
    def sites(self) -> dict[str, Site]:
        return {LOG_WIDTH.name: self.site}

    def among(self, sites: Mapping[str, Site]) -> "Widths":
        """With its site from these."""
        return replace(self, site=sites[LOG_WIDTH.name])

    def sample(self, kernel: Kernel) -> Tensor:
        if self.site.is_latent and not (density_only() or is_supplied(self.site.name)):
            prefix = self.site.name.removesuffix(LOG_WIDTH.name)
            if given := [
                p.name for p in (SIGMA, SIGMA_RATIO, COVARIANCE) if imposed_value(prefix + p.name) is not None
            ]:
                raise ValueError(
                    f"{prefix + given[0]!r} follows from {self.site.name!r}, so giving it alone would have no "
                    "effect. "
                    "Give that site too, or hold the widths with priors={'sigma': ...}."
                )
        if self.fixed is not None:
            return self.fixed.double()
        if self.sigma_prior is None:
            return self.rule.widths(kernel, self.site.sample())
        prior = _LogWidthPrior(self.rule, kernel, self.sigma_prior, self.site.start)
        return self.rule.widths(kernel, sample(self.site.name, prior).double())

    def held(self) -> Values:
        """What a ``Family`` needs besides the sites' values."""
        return {} if self.fixed is None else {SIGMA.name: self.fixed.double()}

    def with_prior_std(self, std: float) -> "Widths":
        """Under a default prior of another standard deviation."""
        if not self.is_default:
            return self
        prior = StandardizedPrior(dist.Normal(torch.zeros_like(self.site.start), std), self.site.start)
        return replace(self, site=replace(self.site, prior=prior))

    @property
    def hyperparameters(self) -> tuple[Parameter, ...]:
        """Of the default prior, where the number of basis functions is sampled too."""
        return (WIDTH_MEAN, WIDTH_SPREAD) if self.is_default else ()

    def hypersites(self) -> dict[str, Site]:
        one = self.site.start.new_ones(())
        return {
            p.name: make_site(p, None, Scales(one, one, one, start * one))
            for p, start in zip(self.hyperparameters, (_TYPICAL_MEAN, _TYPICAL_SPREAD), strict=False)
        }

    def priors_given(self, kernel: Kernel, values: Values) -> dict[str, Distribution]:
        """The prior of ``log_width``, if it depends on the kernel or on the ``hyperparameters``."""
        if self.is_default:
            mean, spread = values[WIDTH_MEAN.name], values[WIDTH_SPREAD.name]
            return {LOG_WIDTH.name: _VariedWidths(mean, spread, self.site.start, self.n_features)}
        if self.sigma_prior is not None:
            return {LOG_WIDTH.name: _LogWidthPrior(self.rule, kernel, self.sigma_prior, self.site.start)}
        return {}

    def draw(self, kernel: Kernel, count: int) -> Tensor:
        """The widths of so many basis functions, where their number is sampled too."""
        if self.fixed is not None:
            return self.fixed.double().expand(count, -1)
        values = {name: cast(Distribution, site.prior).sample() for name, site in self.hypersites().items()}
        prior = self.priors_given(kernel, values).get(LOG_WIDTH.name, self.site.prior)
        log_width = self.site.start.expand(count, -1) if prior is None else prior.sample(torch.Size([count]))[:, 0]
        return self.rule.widths(kernel, log_width.double())

    def priors_around(self, values: Values) -> dict[str, Distribution]:
        """In place of a default prior with ``hyperparameters``: a broad one around these ``log_width``."""
        return (
            {LOG_WIDTH.name: dist.Normal(values[LOG_WIDTH.name].mean(0), _TYPICAL_SPREAD)}
            if self.is_default
            else {}
        )

    def uninformed(self, sigma: Tensor, kernel: Kernel) -> list[int]:
        """The basis functions whose draws of σᵢ (draws, m, d) look like its prior under the ``kernel``'s draws.

        The ratio σᵢ/σ could not tell. It stays loose for as long as the lengthscale does.
        """
        if self.site.prior is None or sigma.ndim != 3 or len(sigma) < _FEWEST_DRAWS:
            return []
        with seeded(0):
            if self.sigma_prior is None:
                widths = self.rule.widths(kernel, self.site.prior.sample([len(sigma)]).double())
                prior = self.rule.report(kernel, widths)[SIGMA.name]
            else:
                prior = self.sigma_prior.sample(torch.Size([len(sigma)]))
        (std, mean), (prior_std, prior_mean) = (torch.std_mean(each.log(), 0) for each in (sigma, prior))
        like_prior = (std > 0.8 * prior_std) & ((mean - prior_mean).abs() < 0.5 * prior_std) & (std > _WELL_KNOWN)
        return like_prior.all(-1).nonzero()[:, 0].tolist()

    def departure(self, values: Values) -> float:
        """The mean square of ``log_width``: how far a fit's widths are from the kernel's own."""
        return float(values[self.site.name].square().mean())

    def is_exchangeable(self) -> bool:
        if self.fixed is not None:
            return bool((self.fixed == self.fixed[0]).all())
        return self.site.is_exchangeable() if self.sigma_prior is None else is_exchangeable(self.sigma_prior)

    def capped(self, lengthscale: Site) -> Site:
        """Fixed widths bound a latent lengthscale from above."""
        if self.fixed is None or lengthscale.prior is None or not self.rule.min_ratio:
            return lengthscale
        narrowest = self.fixed.amin(0) if len(lengthscale.start) > 1 else self.fixed.min()[None]
        high, support = (narrowest / self.rule.min_ratio).sqrt(), lengthscale.prior.base.support
        low = torch.zeros_like(high) + getattr(support, "lower_bound", 0.0)
        high = high.minimum(torch.zeros_like(high) + getattr(support, "upper_bound", math.inf))
        if (high <= low).any():
            raise ValueError("The prior for 'lengthscale' allows no value that the fixed 'sigma' permits.")
        start = lengthscale.start.minimum(low + 0.7 * (high - low))
        return Site(
            lengthscale.name, start, StandardizedPrior(Truncated(lengthscale.prior.base, low, high), start)
        )


def _elementwise_prior(prior: Distribution, like: Tensor) -> Distribution:
    while isinstance(prior, torch.distributions.Independent):
        prior = prior.base_dist
    prior = adopt(SIGMA.name, prior, like.double())
    from_zero = (
        is_positive(prior) and not torch.as_tensor(getattr(prior.support, "lower_bound", 1), device="cpu").any()
    )
    if prior.event_shape or not from_zero or hasattr(prior.support, "upper_bound"):
        raise ValueError(
            "A prior for 'sigma' must cover all positive numbers, one width at a time, as LogNormal and "
            "Gamma do. For any other, give a prior for 'log_width'."
        )
    return prior


class _VariedWidths(BaseDistribution):
    """One row of ``log_width``. Its mean over the inputs is N(mean, spread²), and the rest N(0, _STRETCH²)."""

    support = constraints.independent(constraints.real, 2)

    def __init__(self, mean: Tensor, spread: Tensor, like: Tensor, n_features: int) -> None:
        self.axis = (torch.arange(like.shape[1], device=like.device) < n_features).to(like) / math.sqrt(n_features)
        self.along = dist.Normal(mean * math.sqrt(n_features), spread * math.sqrt(n_features), validate_args=False)
        super().__init__(event_shape=like.shape, validate_args=False)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        rest = _STRETCH * torch.randn_like(self.axis.expand(self.shape(torch.Size(sample_shape))))
        return rest + (self.along.sample(rest.shape[:-1]) - rest @ self.axis)[..., None] * self.axis

    def log_prob(self, value: Tensor) -> Tensor:
        along = (value * self.axis).sum((-2, -1))
        across = (value.square().sum((-2, -1)) - along.square()) / _STRETCH**2
        return self.along.log_prob(along) - 0.5 * (
            across + (len(self.axis) - 1) * math.log(2 * math.pi * _STRETCH**2)
        )


class _LogWidthPrior(BaseDistribution):
    """The distribution of ``log_width`` when σᵢ has the truncated ``prior``."""

    support = constraints.independent(constraints.real, 2)

    def __init__(self, rule: GramRule, kernel: Kernel, prior: Distribution, like: Tensor) -> None:
        self.rule, self.kernel, self.dtype = rule, kernel, like.dtype
        self.floor = rule.min_ratio * rule.kernel_sigma(kernel, like.double())
        self.sigma = dist.Independent(Truncated(prior, self.floor), 2, validate_args=False)
        super().__init__(self.sigma.batch_shape, self.sigma.event_shape, validate_args=False)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return (
            self.rule.log_width(self.kernel, self.sigma.sample(torch.Size(sample_shape))).detach().to(self.dtype)
        )

    @property
    def mean(self) -> Tensor:
        """As for a ``StandardizedPrior``."""
        return self.floor.new_zeros(self.shape(), dtype=self.dtype) if guide_wants_prior_means() else super().mean

    def log_prob(self, value: Tensor) -> Tensor:
        sigma = self.rule.widths(self.kernel, value.double())
        return (self.sigma.log_prob(sigma) + (sigma - self.floor).log().sum((-2, -1))).to(self.dtype)


def normal_width_prior(std: float) -> dict[str, dist.Normal]:
    """As an entry of ``priors``."""
    return {LOG_WIDTH.name: dist.Normal(0.0, std)}
