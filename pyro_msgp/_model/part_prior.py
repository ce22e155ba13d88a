"""The sites of one kernel and its basis: which are latent, under which priors, and where inference starts."""

import copy
import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, Self

import pyro.distributions as dist
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Distribution

from .._core.cells import cell_centers, count_distinct
from .._core.inputs import read_inputs
from .._core.parameter import Parameter, Priors, Scales, Values
from .._core.sites import Site, make_site
from .._core.units import spread
from .._rkhs.basis import CENTERS, SIGMA, Basis, BasisLike
from .._rkhs.family import Part
from .._rkhs.kernel import LENGTHSCALE, VARIANCE
from .._rkhs.widths import Widths
from .._runtime.checks import Names, one_of, whole_number

DEFAULT_N_BASIS = 50

MAX_GRAM_TERMS = 10**8
"""The limit on m²·d, or m²·d² for rotated bases. The inner products may hold several arrays of that size."""
MAX_BASIS = 5000

Sizes = int | str | tuple[int] | Mapping[str, int] | None
"""``n_basis``, or "auto", or an ``UpTo``. For a sum of kernels it may be given for each part, by its label."""


class Setting(NamedTuple):
    """What all the parts of a function have in common."""

    prefix: str
    X: Tensor
    """The rows that set the scaling and the default priors, in float64."""
    feature_names: Names
    dtype: torch.dtype
    """Of the sites."""


class PartPrior:
    """A site for each parameter of one ``Part`` of a function. The weights belong to the function.

    The ``priors`` and its ``sites`` go by their names without a prefix.
    """

    widths: Widths

    def __init__(
        self,
        setting: Setting,
        part: Part,
        n_basis: Sizes,
        basis: BasisLike,
        priors: Priors,
        centers: ArrayLike | None,
        kernel_given: bool,
    ) -> None:
        self.label, self.prefix, self.columns, self.family, self.has_centers = part
        self.site_prefix, self.dtype = setting.prefix + part.prefix, setting.dtype
        self.priors, self.kernel_given, self.sites = priors, kernel_given, dict[str, Site]()
        self.feature_names = setting.feature_names and tuple(setting.feature_names[j] for j in part.columns)
        X = setting.X if part.columns == list(range(setting.X.shape[1])) else setting.X[:, part.columns]
        self.spread, self.n_features = spread(X), len(part.columns)
        # A fit that kept no basis functions gives an empty basis, which says only what kind they are.
        given = basis if isinstance(basis, Basis) and basis.centers.shape[-2] else None
        anchors = self._given_centers(given.centers if given is not None and centers is None else centers)
        self.centers_given, self.n_basis = anchors is not None, self._count(X, n_basis, anchors)
        anchors = cell_centers(X, self.n_basis, self.spread) if anchors is None else anchors
        self.cell = self.spread * self.n_basis ** (-1 / self.n_features)
        if not kernel_given and self.has_centers:
            # The width of a cell; longer in many dimensions, where distances grow as √d.
            lengthscale = self.cell * math.sqrt(max(12, self.n_features))
            self.family = self.family.with_kernel({LENGTHSCALE.name: lengthscale})
        self._add_basis(anchors, X.mean(0), given, tied=isinstance(basis, str) and basis.lower() == "tied")
        self._check_start()

    @property
    def max_basis(self) -> int:
        return min(MAX_BASIS, math.isqrt(MAX_GRAM_TERMS // self.family.rule.gram_terms(1, self.n_features)))

    @property
    def may_place_centers(self) -> bool:
        return self.sites[CENTERS.name].is_latent and not self.centers_given

    def scales(self, given: Tensor) -> Scales:
        return Scales(
            self.spread, self.cell, self.family.kernel.variance.sqrt(), given.to(self.spread.device, self.dtype)
        )

    def site_for(self, parameter: Parameter, start: Tensor) -> Site:
        """Under the user's prior or value, or else the default prior."""
        names = self.feature_names if "feature" in parameter.axes else None
        return make_site(parameter, self.priors.get(parameter.name), self.scales(start), self.site_prefix, names)

    def with_sites(self, sites: Mapping[str, Site]) -> Self:
        changed = copy.copy(self)
        changed.sites = {key: sites.get(key, site) for key, site in self.sites.items()}
        changed.widths = self.widths.among(changed.sites)
        return changed

    def scaled(self, size: Tensor) -> Self:
        """One that expects a function of this size, unless the user's kernel says otherwise."""
        if self.kernel_given or not self.n_basis:
            return self
        return self.with_sites({VARIANCE.name: self.site_for(VARIANCE, size.square())})

    def emptied(self) -> Self:
        """With no basis function, and so nothing latent."""
        starts = self.family.select({key: site.start for key, site in self.sites.items()}, [])
        empty = self.with_sites(
            {key: replace(site, start=starts[key], prior=None) for key, site in self.sites.items()}
        )
        empty.n_basis, empty.widths = 0, replace(empty.widths, is_default=False)
        return empty

    def sample(self) -> Values:
        """Sample its sites, and give all that its ``family`` needs."""
        family = self.family
        values = {p.name: self.sites[p.name].sample() for p in (*family.kernel_parameters, CENTERS)}
        values[family.rule.widths_parameter.name] = self.widths.sample(family.kernel_at(values))
        return values | {p.name: self.sites[p.name].sample() for p in family.further_parameters}

    def is_exchangeable(self) -> bool:
        """Whether the centers are latent and no prior tells one basis function from another."""
        if self.n_basis == 1 or not self.sites[CENTERS.name].is_latent or not self.widths.is_exchangeable():
            return False
        per_basis = [p for p in (CENTERS, *self.family.further_parameters) if "basis" in p.axes]
        return all(self.sites[p.name].is_exchangeable() for p in per_basis)

    def uninformed_widths(self, draws: Values) -> list[int]:
        """The basis functions whose widths the data do not determine, from its own draws without their prefix."""
        if SIGMA.name not in draws or LENGTHSCALE.name not in draws:
            return []
        kernel = self.family.kernel_at({LENGTHSCALE.name: draws[LENGTHSCALE.name].double()})
        return self.widths.uninformed(draws[SIGMA.name], kernel)

    def _given_centers(self, centers: ArrayLike | None) -> Tensor | None:
        held = self.priors.get(CENTERS.name)
        if held is not None and not isinstance(held, Distribution | str):
            if centers is not None:
                raise ValueError("Give starting centers, or fixed ones in priors, but not both.")
            centers = held
        if centers is None:
            return None
        rows = read_inputs(centers, self.n_features, self.feature_names, CENTERS.name)
        return rows.detach().to(self.spread, copy=True)

    def _count(self, X: Tensor, n_basis: Sizes, centers: Tensor | None) -> int:
        default = DEFAULT_N_BASIS if centers is None else len(centers)
        m = whole_number("n_basis", default if n_basis is None else n_basis)
        if centers is not None and len(centers) != m:
            raise ValueError(f"n_basis is {m}, but {len(centers)} centers were given.")
        if centers is None and (distinct := count_distinct(X, m)) < m:
            warnings.warn(
                f"X has only {distinct} distinct row(s), so {distinct} basis function(s) are used, not {m}.",
                stacklevel=7,
            )
            m = distinct
        if m > self.max_basis:
            raise ValueError(
                f"With {self.n_features} feature(s), memory allows {self.max_basis} basis functions of this "
                f"kind, not {m}. The limits are {MAX_BASIS:,}, and {MAX_GRAM_TERMS:,} for n_basis² × features, or "
                "× features² if they rotate."
            )
        return m

    def _add_basis(self, anchors: Tensor, middle: Tensor, given: Basis | None, tied: bool) -> None:
        family = self.family
        for parameter in family.kernel_parameters:
            self.sites[parameter.name] = self.site_for(parameter, getattr(family.kernel, parameter.name))
        if isinstance(self.priors.get(CENTERS.name), str):
            one_of("priors['centers']", self.priors[CENTERS.name], ["exchangeable"])
            broad = replace(CENTERS, prior=lambda scales: dist.Normal(middle, 2 * scales.spread))
            self.sites[CENTERS.name] = make_site(broad, None, self.scales(anchors), self.site_prefix)
        else:
            self.sites[CENTERS.name] = self.site_for(CENTERS, anchors)
        self.widths = Widths.of(
            family, self.priors, self.scales(anchors), self.site_prefix, self.feature_names, tied, given
        )
        self.sites |= self.widths.sites | {LENGTHSCALE.name: self.widths.capped(self.sites[LENGTHSCALE.name])}
        for parameter in family.further_parameters:
            start = (
                family.typical(parameter, self.scales(anchors))
                if given is None
                else getattr(given, parameter.name)
            )
            self.sites[parameter.name] = self.site_for(parameter, start.detach().clone())

    def _check_start(self) -> None:
        """Inference would only see a failed factorization, where the rule can give the reason."""
        all_held = self.widths.fixed is not None and not self.sites[LENGTHSCALE.name].is_latent
        if all_held or self.family.rule.is_numerical:
            start = self.family.feature_map(
                {key: site.start.double() for key, site in self.sites.items()} | self.widths.held()
            )
            self.family.rule.check(start.kernel, start.basis)
