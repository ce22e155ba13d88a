"""The sites of a background that is integrated out on its rows. They begin with "background."."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

from .._core.dataset import SAMPLE, Dataset
from .._core.parameter import Parameter, Priors, Scales, Values
from .._core.sites import Site, make_site, report
from .._core.units import spread
from .._families.background import BackgroundKernel
from .._families.sines import BACKGROUND
from .._objectives.places import Places
from .._rkhs.kernel import Kernel
from .._runtime.encoding import Encoding
from .auto_prior import MAX_INPUTS
from .periods import Calendar

PREFIX = f"{BACKGROUND}."
FREE = Parameter("free", shown=False)
"""The default kernel's numbers, unconstrained and less their medians. Its parameters follow from it."""
SHARED = "groups"
"""The variance of what the rows of a group have in common."""

_CURVED_VALUES = 500_000
"""The most inputs, in all rows, that get curves. Each takes fourteen numbers."""


class Spread(NamedTuple):
    """The normal prior of some free numbers: they lie ``std`` around their mean, and that ``common``."""

    median: float
    std: float
    common: float | None = None

    def covariance(self, count: int, like: Tensor) -> Tensor:
        independent = torch.diag(like.new_full((count,), self.std**2))
        return independent if self.common is None else independent + self.common**2 - self.std**2 / count


SPREADS = {
    # Logarithms. Lengths are in the input's own spread, and variances are shares of that of y.
    "lengthscale": Spread(0.0, 1.5, 2.5),
    "effect": Spread(-5.0, 2.0, 2.5),
    "variance": Spread(0.0, 2.0),
    "wide_variance": Spread(-1.0, 3.0),
    "wide_ratio": Spread(2.0, 2.0),
    "blank": Spread(-3.0, 3.0),
    SHARED: Spread(-2.0, 2.0),
    "trend": Spread(-2.0, 2.0),
    "seasons": Spread(-2.0, 2.0),
    "season_widths": Spread(0.0, 0.7),
    "memory": Spread(3.0, 1.5),
    # Log odds, an inverse hyperbolic tangent, and a plain rate.
    "warp": Spread(-1.0, 2.0),
    "slant": Spread(0.0, 0.5),
    "growth": Spread(0.0, 0.3),
}
"""Lengthscales lie around a common one, and so do effects. Few rows then leave them alike."""

COARSE_SPREADS = SPREADS | {"lengthscale": Spread(0.0, 1.0, 1.0), "effect": Spread(-3.0, 1.0, 1.5)}
"""For classes and counts, whose rows tell less."""


class _Free(NamedTuple):
    """How one of the kernel's parameters follows from so many free numbers."""

    size: int
    value: Callable[[Tensor], Tensor]
    shift: float = 0.0
    """Of their median."""
    follows: str | None = None
    """The parameter whose numbers it takes, if it has none of its own."""


@dataclass(frozen=True)
class BackgroundPrior:
    kernel: Kernel
    """With all that is not fitted."""
    sites: dict[str, Site]
    """By their names without the prefix."""
    free: dict[str, _Free] = field(default_factory=dict)
    """What follows from the site ``FREE``."""
    medians: Tensor | None = None
    """Of its numbers."""

    @classmethod
    def of(
        cls, given: Kernel | None, data: Dataset, size: Tensor, priors: Priors, is_coarse: bool
    ) -> "BackgroundPrior":
        """For the user's kernel or the default, on these rows, for a function of this typical ``size``."""
        X, free = data.X, dict[str, _Free]()
        kernel: Kernel
        if given is None:
            kernel, free = _default_kernel(data, size.square())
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
            free[SHARED] = _Free(1, lambda z: size.square() * z[0].exp())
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


def _default_kernel(data: Dataset, scale: Tensor) -> tuple[BackgroundKernel, dict[str, _Free]]:
    """The levels of a category count as one input."""
    X, categories, calendar = data.X, data.encoding.levels if data.encoding else (), Calendar.of(data)
    source = torch.arange(X.shape[1], device=X.device)
    for columns in categories:
        source[list(columns)] = columns[0]
    inputs, source = source.unique(return_inverse=True)
    d, levels = len(inputs), [j for columns in categories for j in columns]
    kernel = BackgroundKernel.for_rows(
        Places.of(data).X[: 2 * SAMPLE], levels, has_curves=d > 1 and data.count * d <= _CURVED_VALUES
    )
    unit, has_effect, is_warped = kernel.unit, kernel.has_effect, torch.ones_like(kernel.unit)
    is_field = int(X.shape[1] <= MAX_INPUTS)

    def variance(z: Tensor) -> Tensor:
        return scale * z[0].exp()

    # Distances grow as √d. One or two inputs can show finer detail than their spread.
    free = {
        "lengthscale": _Free(d, lambda z: unit * z[source].exp(), 0.5 * math.log(d) - (d <= 2)),
        "variance": _Free(1, variance),
        "warp": _Free(d, lambda z: is_warped * z[source].sigmoid()),
        "effect": _Free(d * bool(has_effect.any()), lambda z: scale * has_effect * z[source].exp()),
        "slant": _Free(int(X.shape[1] == 2), lambda z: 0.99 * z[0].tanh()),
        "wide_variance": _Free(is_field, variance),
        "wide_ratio": _Free(is_field, lambda z: 1 + z[0].exp()),
    }
    if data.encoding and any(counts := _blanks(data.encoding)):
        free["blank"] = _Free(1, lambda z: variance(z) * unit.new_tensor(counts[:-1]))
        free["nugget"] = _Free(0, lambda z: variance(z) * counts[-1], follows="blank")
    if calendar is not None:
        is_warped[calendar.column], count = 0, len(calendar.periods)
        periods, nothing = unit.new_tensor(calendar.periods) / unit[calendar.column], unit.new_zeros(count)
        kernel = kernel.with_values(
            time_column=calendar.column, periods=periods, seasons=nothing, season_widths=nothing + 1
        )
        free |= {
            "trend": _Free(1, variance),
            "growth": _Free(1, lambda z: z[0]),
            "seasons": _Free(count, lambda z: scale * z.exp()),
            "season_widths": _Free(count, torch.exp),
            "memory": _Free(min(1, count), lambda z: z[0].exp()),
        }
    return kernel, free


def _blanks(encoding: Encoding) -> list[int]:
    """A row's number of blank categories is these times its encoded columns and a 1."""
    counts = [0] * (len(encoding.mean) + 1)
    for column, at in zip(encoding.columns, encoding.places, strict=True):
        if "" not in column.get("levels", ()):
            continue
        # The blank is the first level. Of two levels, only the second has an indicator.
        if len(at) > 1:
            counts[at[0]] = 1
        else:
            counts[at[0]] = -1
            counts[-1] += 1
    return counts
