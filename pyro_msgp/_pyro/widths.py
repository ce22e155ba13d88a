"""The widths of a function's basis: tied, held fixed, or latent through ``log_width``.

σᵢ is never itself a latent site. Its lower bound moves with the lengthscale, and NUTS and most guides freeze a
site's support at its first value, which would give a wrong posterior without a word.
"""

from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions import Distribution

from .._math.kernels import Kernel
from .._math.pairs import Pair
from .sites import Label, Site, adopt, is_exchangeable, is_positive, sample
from .truncated import Truncated


@dataclass(frozen=True)
class FixedWidths:
    sigma: Tensor

    def __call__(self, kernel: Kernel) -> Tensor:
        return self.sigma.double()

    def is_exchangeable(self) -> bool:
        return bool((self.sigma == self.sigma[0]).all())


@dataclass(frozen=True)
class RelativeWidths:
    """Widths relative to the kernel's, from a ``log_width`` site that is latent or fixed."""

    pair: Pair
    site: Site

    def __call__(self, kernel: Kernel) -> Tensor:
        return self.pair.widths(kernel, self.site.sample())

    def is_exchangeable(self) -> bool:
        return self.site.is_exchangeable()


class WidthsWithPrior:
    """Widths under the user's prior on σᵢ itself, cut to the values that the lengthscale permits."""

    def __init__(self, pair: Pair, site: Site, prior: Distribution) -> None:
        self.pair, self.site = pair, site
        while isinstance(prior, torch.distributions.Independent):
            prior = prior.base_dist
        self.prior = adopt("sigma", prior, site.start.double())
        support = self.prior.support
        unbounded = not hasattr(support, "upper_bound") and is_positive(self.prior)
        if self.prior.event_shape or not unbounded or torch.as_tensor(support.lower_bound).any():  # type: ignore
            raise ValueError(
                "A prior for 'sigma' must cover all positive numbers, one width at a time, as LogNormal and "
                "Gamma do. For any other, give a prior for 'log_width'."
            )

    def __call__(self, kernel: Kernel) -> Tensor:
        prior = _LogWidthPrior(self.pair, kernel, self.prior, self.site.start)
        return self.pair.widths(kernel, sample(self.site.name, prior, Label(shown=False)).double())

    def is_exchangeable(self) -> bool:
        return is_exchangeable(self.prior)


class _LogWidthPrior(TorchDistribution):
    """The distribution of ``log_width`` when σᵢ has the truncated ``prior``."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.independent(constraints.real, 2)

    def __init__(self, pair: Pair, kernel: Kernel, prior: Distribution, like: Tensor) -> None:
        self.pair, self.kernel, self.dtype = pair, kernel, like.dtype
        self.floor = pair.min_ratio * pair.kernel_sigma(kernel, like.double())
        self.sigma = dist.Independent(Truncated(prior, self.floor), 2, validate_args=False)
        super().__init__(self.sigma.batch_shape, self.sigma.event_shape, validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.pair.log_width(self.kernel, self.sigma.sample(sample_shape)).detach().to(self.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        sigma = self.pair.widths(self.kernel, value.double())
        return (self.sigma.log_prob(sigma) + (sigma - self.floor).log().sum((-2, -1))).to(self.dtype)
