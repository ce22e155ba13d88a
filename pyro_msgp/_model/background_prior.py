"""The sites of a background that is integrated out on its rows. They begin with "background."."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import pyro.distributions as dist
import torch
from torch import Tensor

from .._core.dataset import SAMPLE, Dataset
from .._core.parameter import Parameter, Priors, Scales, Values
from .._core.sites import Site, make_site, report
from .._core.units import spread
from .._families.background import BackgroundKernel
from .._families.background_numbers import COARSE_SPREADS, SHARED, SPREADS, Free, default_kernel
from .._families.catalog import as_kernel
from .._families.sines import BACKGROUND
from .._objectives.places import Places
from .._rkhs.kernel import Kernel, KernelLike
from .._runtime.checks import Names, one_of

PREFIX = f"{BACKGROUND}."
FREE = Parameter("free", shown=False)
"""The default kernel's numbers, unconstrained and less their medians. Its parameters follow from it."""


def checked_background(given: str | KernelLike | None, X: Tensor, names: Names) -> str | Kernel:
    if isinstance(given, str | None):
        return one_of("background", given, ["auto"])
    return checked_kernel(as_kernel(given, X), X, names)


def checked_kernel(kernel: Kernel, X: Tensor, names: Names) -> Kernel:
    """A user's kernel for a background, with its columns numbered. It is refused if it does not suit ``X``."""
    kernel = kernel.with_numbered_columns(names, X.shape[1])
    kernel.check_features(X.shape[1])
    kernel.check_values()
    return kernel.tested_on(X)


@dataclass(frozen=True)
class BackgroundPrior:
    kernel: Kernel
    """With all that is not fitted."""
    sites: dict[str, Site]
    """By their names without the prefix."""
    free: dict[str, Free] = field(default_factory=dict)
    """What follows from the site ``FREE``."""
    medians: Tensor | None = None
    """Of its numbers."""

    @classmethod
    def of(
        cls, given: Kernel | None, data: Dataset, size: Tensor, priors: Priors, is_coarse: bool
    ) -> "BackgroundPrior":
        """For the user's kernel or the default, on these rows, for a function of this typical ``size``."""
        X, free = data.X, dict[str, Free]()
        kernel: Kernel
        if given is None:
            kernel, free = default_kernel(data, Places.of(data).X[: 2 * SAMPLE], size.square())
        else:
            kernel = given.with_values(**{name: each.detach().to(X) for name, each in given.get_params().items()})
        # One of our own has been fitted already.
        is_fitted = not isinstance(kernel, BackgroundKernel)
        values, scales = kernel.get_params(), Scales(spread(X), spread(X), size, size)
        sites = {
            p.name: make_site(p, priors.get(p.name), replace(scales, given=values[p.name]), PREFIX)
            for p in kernel.declared_parameters()
            if p.name in priors or (is_fitted and p.shown and (p.positive or p.prior))
        }
        if data.groups is not None:
            free[SHARED] = Free(1, lambda z: size.square() * z[0].exp())
        if not (
            free := {
                name: each for name, each in free.items() if name not in sites and (each.size or each.follows)
            }
        ):
            return cls(kernel, sites)
        spreads, own = COARSE_SPREADS if is_coarse else SPREADS, {name: f for name, f in free.items() if f.size}
        medians = torch.cat([X.new_full((f.size,), spreads[name].median + f.shift) for name, f in own.items()])
        covariance = torch.block_diag(*(spreads[name].covariance(f.size, X) for name, f in own.items()))
        normal = dist.MultivariateNormal(0 * medians, covariance, validate_args=False)
        parameter = replace(FREE, prior=lambda scales: normal)
        sites[FREE.name] = make_site(parameter, None, replace(scales, given=0 * medians), PREFIX)
        return cls(kernel, sites, free, medians)

    def sample(self) -> Values:
        """Sample its sites, and give the values that ``at`` takes."""
        values = self._with_what_follows({name: site.sample() for name, site in self.sites.items()})
        for name in self.free:
            report(PREFIX + name, values[name], values[name].ndim)
        return values

    def at(self, values: Mapping[str, Tensor]) -> tuple[Kernel, Tensor | float]:
        """The kernel, and the variance that the rows of a group share."""
        fitted = {name: value for name, value in values.items() if name not in (FREE.name, SHARED)}
        return self.kernel.with_values(**fitted), values.get(SHARED, 0.0)

    def kernel_at(self, latent: Values) -> Kernel:
        """At some values of a model's latent sites, and the starts of the rest."""
        values = {name: latent.get(site.name, site.start) for name, site in self.sites.items()}
        return self.at(self._with_what_follows(values))[0]

    def moved(self, changes: Mapping[str, float]) -> Values:
        """A start at which the free numbers of some parameters lie so far from their medians."""
        parts = [
            self.sites[FREE.name].start.new_full((f.size,), changes.get(key, 0.0)) for key, f in self.free.items()
        ]
        return {PREFIX + FREE.name: torch.cat(parts)}

    def _with_what_follows(self, values: Values) -> Values:
        if self.medians is None:
            return values
        parts = (self.medians + values[FREE.name]).split([each.size for each in self.free.values()])
        numbers = dict(zip(self.free, parts, strict=True))
        return values | {name: each.value(numbers[each.follows or name]) for name, each in self.free.items()}
