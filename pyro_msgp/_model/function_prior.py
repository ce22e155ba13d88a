"""The sites of one multiscale function: which are latent, under which priors, and where inference starts."""

import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self, cast

import pyro.distributions as dist
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Distribution

from .._core.cells import cell_centers, count_distinct, some_rows
from .._core.handlers import density_only, is_intervened, is_supplied, memo
from .._core.inputs import read_inputs
from .._core.parameter import Parameter, Priors, Scales, Values, with_prefix
from .._core.sites import Label, Site, check_keys, make_site, report
from .._core.units import extent_of, spread
from .._families.catalog import find_family
from .._predict.posterior import N_BASIS, Posterior
from .._rkhs.basis import CENTERS, SIGMA, Basis, BasisLike
from .._rkhs.features import COMMON_WEIGHTS, INTERCEPT, OUTPUT_SPREAD, WEIGHTS, WHITE_WEIGHTS, FeatureMap
from .._rkhs.kernel import LENGTHSCALE, VARIANCE, Kernel, KernelLike
from .._rkhs.widths import Widths
from .._runtime.checks import Names, one_of, whole_number
from .._runtime.memory import require_room
from .state import restored_site, site_state

DEFAULT_N_BASIS = 50

MAX_GRAM_TERMS = 10**8
"""The limit on m²·d, or m²·d² for rotated bases. The inner products may hold several arrays of that size."""
MAX_BASIS = 5000

_PROBES = 100
"""The number of training rows at which diagnostics look at the function."""


Sizes = int | str | tuple[int] | Mapping[str, int] | None
"""``n_basis``, or "auto", or an ``UpTo``. For a sum of kernels it may be given for each part, by its label."""


def site_prefix(name: str) -> str:
    # ``pyro.contrib.autoname.scope`` ends its part of a name with a slash.
    return f"{name}." if name and not name.endswith("/") else name


def own_draws(draws: Mapping[str, Tensor], prefix: str) -> Values:
    """One function's draws in float64, without the prefix. Their intercept is 0 if the function has none."""
    own = {name.removeprefix(prefix): value.double() for name, value in draws.items() if name.startswith(prefix)}
    return {INTERCEPT.name: torch.zeros_like(own[WEIGHTS.name][..., 0])} | own


def pooled_white(values: Mapping[str, Tensor]) -> Tensor:
    """(..., k, m)"""
    return (
        values[COMMON_WEIGHTS.name][..., None, :]
        + values[OUTPUT_SPREAD.name][..., None, None] * values[WHITE_WEIGHTS.name]
    )


class FunctionPrior:
    """A site for each parameter that the ``family`` declares.

    The arguments are ``MultiscaleFunction``'s. ``other_keys`` of ``priors`` belong to the model around it. One
    that is ``part_of`` a sum has no weights of its own.
    """

    dtype: torch.dtype
    n_basis: int
    widths: Widths
    is_auto = False
    """Whether the number of basis functions is unknown too."""
    is_rescaled = chosen_size = False
    """Whether a driver has settled its scale, or that number, from the data."""
    unscoped: Self
    """Of one that came from ``under``: the same as the model has it."""

    def __init__(
        self,
        name: str,
        X: Tensor,
        feature_names: Names,
        n_basis: Sizes,
        kernel: str | KernelLike,
        basis: BasisLike,
        priors: Priors | None,
        centers: ArrayLike | None,
        *,
        zero_mean: bool = False,
        whiten: bool = True,
        n_outputs: int | None = None,
        pooled: bool = False,
        other_keys: Sequence[str] = (),
        trend: str = "constant",
        part_of: "FunctionPrior | None" = None,
    ) -> None:
        if not len(X):
            raise ValueError("X has no rows.")
        self.name, self.prefix, self.feature_names = name, site_prefix(name), feature_names
        self.kernel_given, self.n_outputs, self.whiten = not isinstance(kernel, str), n_outputs, whiten
        self.n_features, self.dtype, self.device = X.shape[1], (part_of or X).dtype, X.device
        self.key, self.output_plates, self.value_dtype = object(), set[str](), self.dtype

        X = X.detach().double()
        self.spread, self.zero_mean_over = spread(X), X.clone() if zero_mean else None
        self.extent = extent_of(X)
        self.probe_rows = some_rows(X, _PROBES).tolist()
        self.probes, self.predictions_name = X[self.probe_rows], f"{self.prefix}values" if name else "mean"
        self.priors, self._other_keys = check_keys(priors), [*other_keys, *[OUTPUT_SPREAD.name] * pooled]
        if pooled and (n_outputs is None or not whiten or WEIGHTS.name in self.priors):
            raise ValueError("pooled=True needs n_outputs, and whitened weights under the GP's own prior.")
        self.sites: dict[str, Site] = {}
        self.pools = pooled
        self._build(X, n_basis, kernel, basis, centers, trend)
        if part_of is not None:
            return
        if n_outputs:
            # Each output has its own curvature in the weights, and a few arrays of values.
            size = self.n_basis**2 + len(X)
            require_room(10 * n_outputs * size, n_outputs=n_outputs, n_basis=self.n_basis, rows=len(X))
        self.add(
            WEIGHTS if WEIGHTS.name in self.priors else WHITE_WEIGHTS, self.spread.new_zeros(self.weight_shape)
        )
        if pooled:
            self.add(OUTPUT_SPREAD, self.spread.new_tensor(0.5))
            self.add(COMMON_WEIGHTS, self.spread.new_zeros(self.n_basis))

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.n_basis,) if self.n_outputs is None else (self.n_outputs, self.n_basis)

    @property
    def prior_keys(self) -> list[str]:
        return [*self.family.prior_keys, *self._other_keys]

    @property
    def is_pooled(self) -> bool:
        return COMMON_WEIGHTS.name in self.sites

    @property
    def max_basis(self) -> int:
        return min(MAX_BASIS, math.isqrt(MAX_GRAM_TERMS // self.family.rule.gram_terms(1, self.n_features)))

    @property
    def needs_lengthscales(self) -> bool:
        """Whether the basis would be another if a kernel told which inputs matter."""
        return not self.kernel_given and self.family.rule.chooses_inputs(self.n_features)

    @property
    def may_place_centers(self) -> bool:
        return self.sites[CENTERS.name].is_latent and not self.centers_given

    @property
    def placed(self) -> "list[tuple[str, list[int], FunctionPrior]]":
        """Each of its parts that has centers, with the prefix of its sites and the columns that it reads."""
        return [("", list(range(self.n_features)), self)]

    @property
    def basis_sites(self) -> dict[str, Site]:
        """Those that shape the basis functions."""
        others = [
            p.name for p in (*self.family.kernel_parameters, WEIGHTS, WHITE_WEIGHTS, COMMON_WEIGHTS, OUTPUT_SPREAD)
        ]
        return {key: site for key, site in self.sites.items() if key not in others}

    @property
    def n_basis_parameters(self) -> int:
        """The latent numbers among those."""
        return sum(site.start.numel() for site in self.basis_sites.values() if site.is_latent)

    def scales(self, given: Tensor) -> Scales:
        return Scales(
            self.spread, self.cell, self.family.kernel.variance.sqrt(), given.to(self.device, self.dtype)
        )

    def add(self, parameter: Parameter, start: Tensor) -> None:
        given, names = self.priors.get(parameter.name), self.feature_names if "feature" in parameter.axes else None
        self.sites[parameter.name] = make_site(parameter, given, self.scales(start), self.prefix, names)

    def scale_to(self, size: Tensor) -> None:
        """Expect a function of this size, unless the user's kernel says otherwise."""
        if not self.kernel_given:
            self.add(VARIANCE, size.square())

    def scaled(self, size: Tensor) -> Self:
        """A copy that expects a function of this size."""
        changed = copy.copy(self)
        changed.sites, changed.is_rescaled = dict(self.sites), True
        changed.scale_to(size)
        return changed

    @property
    def has_default_size(self) -> bool:
        """Whether the user has said nothing of how large the function is."""
        return not (self.is_rescaled or self.kernel_given or {VARIANCE.name, WEIGHTS.name} & self.priors.keys())

    def with_width_prior(self, std: float) -> Self:
        changed = copy.copy(self)
        changed.widths = self.widths.with_prior_std(std)
        changed.sites = self.sites | changed.widths.sites
        return changed

    def state(self) -> Values:
        """The scales, the anchors and the default priors, which it has taken from its rows."""
        state = {"spread": self.spread}
        for key, site in self.sites.items():
            state |= with_prefix(site_state(site), f"{key}.")
        return state

    def restored(self, state: Mapping[str, Tensor], prefix: str) -> Self:
        """A copy with the ``state`` of one that was built on other rows."""
        changed = copy.copy(self)
        changed.spread = state[f"{prefix}spread"].to(self.spread, copy=True)
        changed._take_sites(
            {key: restored_site(site, state, f"{prefix}{key}.") for key, site in self.sites.items()}
        )
        return changed

    def _take_sites(self, sites: dict[str, Site]) -> None:
        self.sites, self.widths = sites, replace(self.widths, site=sites[next(iter(self.widths.sites))])

    def under(self, prefix: str) -> Self:
        """The same function, as a trace has it if handlers have lengthened the names of its sites."""
        seen = copy.copy(self)
        seen.unscoped = self
        seen.prefix, seen.name = prefix, prefix.removesuffix(".")
        seen.predictions_name = prefix + self.predictions_name.removeprefix(self.prefix)
        return seen

    def read(self, X: ArrayLike, batched: bool = False) -> Tensor:
        """New rows, checked against the training rows' columns."""
        rows = read_inputs(X, self.n_features, self.feature_names, check=not density_only(), batched=batched)
        return rows.to(self.device, torch.float64)

    def sample_features(self) -> FeatureMap:
        """Sample every site but those of the weights."""
        family, values = self.family, self._sample_values()
        if not density_only():
            for key, value in family.report(values).items():
                self.report(family.parameters[key], value)
        if self.chosen_size:
            self.report(Parameter(N_BASIS), self.spread.new_tensor(self.n_basis))
        feature_map = memo()[self.key] = family.feature_map(values)
        return feature_map

    def sample_white(self) -> Tensor:
        """The whitened weights. Pooled ones are made of three sites, which ``current_pooling`` then has."""
        if not self.is_pooled:
            return self.sites[WHITE_WEIGHTS.name].sample()
        drawn = self.current_pooling()
        for parameter in (OUTPUT_SPREAD, COMMON_WEIGHTS, WHITE_WEIGHTS):
            drawn[parameter.name] = self.sites[parameter.name].sample()
        return pooled_white(drawn)

    def shortest_lengthscale(self, kernel: Kernel) -> Tensor:
        """(..., d), among the parts that read each input."""
        found, values = torch.full_like(self.spread, math.inf), kernel.get_params()
        for prefix, columns, _ in self.placed:
            own = values[prefix + LENGTHSCALE.name]
            own = own.expand(*own.shape[:-1], len(columns))
            whole = own.new_full((*own.shape[:-1], self.n_features), math.inf)
            found = found.minimum(whole.index_copy(-1, torch.tensor(columns, device=self.device), own))
        return found

    def is_supplied(self) -> bool:
        """Whether a handler gives it its weights, as ``Predictive`` does from a fit."""
        return any(is_supplied(self.prefix + p.name) for p in (WEIGHTS, WHITE_WEIGHTS))

    def current_pooling(self) -> Values:
        return cast(Values, memo().setdefault((self.key, OUTPUT_SPREAD.name), {}))

    def current_features(self) -> FeatureMap:
        """What this run of the model has sampled."""
        return cast(FeatureMap, memo()[self.key])

    def filled(self, values: Mapping[str, Tensor]) -> Values:
        """Latent values, with the other sites at their fixed or starting ones: all that the ``family`` needs."""
        own = {
            key: (values[key] if site.is_latent and key in values else site.start)
            for key, site in self.sites.items()
        }
        return {key: value.double() for key, value in own.items()} | self._held()

    def white_start(self, values: Values) -> Values:
        """Those of a draw's values from which its latent sites can start, with the weights whitened."""
        if values[WEIGHTS.name].shape == self.weight_shape:
            tril = self.family.feature_map(self.filled(values)).precision_tril
            values = values | {WHITE_WEIGHTS.name: values[WEIGHTS.name] @ tril}
        return {
            name: values[name].to(self.dtype)
            for name, site in self.sites.items()
            if name in values
            and values[name].shape == site.start.shape
            and site.accepts(values[name].to(self.dtype))
        }

    def report(self, parameter: Parameter, value: Tensor) -> None:
        # After ``poutine.do``, the values in the trace are not those of the function.
        known = not any(is_intervened(self.prefix + key) for key in (*self.sites, WEIGHTS.name))
        label = Label(self if known else None, parameter.name)
        report(self.prefix + parameter.name, value.to(self.dtype), self._rank(parameter), label)

    def design(self, feature_map: FeatureMap, rows: Tensor) -> Tensor:
        """What the whitened weights multiply to give the function's values."""
        if self.zero_mean_over is None:
            return feature_map.features(rows)
        values, means = self.zero_mean_values(feature_map)
        return feature_map.whiten(
            (values if rows is self.zero_mean_over else feature_map.values(rows)) - means[..., None]
        )

    def zero_mean_values(self, feature_map: FeatureMap) -> tuple[Tensor, Tensor]:
        """The basis values at the rows over which the function has mean zero, and their means."""
        known = memo()
        if feature_map not in known:
            assert self.zero_mean_over is not None
            values = feature_map.values(self.zero_mean_over)
            known[feature_map] = values, values.mean(-1)
        return cast(tuple[Tensor, Tensor], known[feature_map])

    def posterior(self, draws: Mapping[str, Tensor]) -> Posterior:
        """From the draws of a model that it is part of."""
        own, declared = own_draws(draws, self.prefix), self.family.parameters
        if self.chosen_size:
            own.pop(N_BASIS, None)
        count, *plates = own[WEIGHTS.name].shape[: -len(self.weight_shape)]
        for key in own.keys() & declared.keys() if plates else ():
            event = own[key].shape[own[key].ndim - self._rank(declared[key]) :]
            padded = own[key][(slice(None),) + (None,) * (1 + len(plates) + len(event) - own[key].ndim)]
            own[key] = padded.expand(count, *plates, *event).flatten(0, len(plates))
        own = {key: value for key, value in own.items() if key in declared or not plates}
        return Posterior(
            self.family,
            own,
            self.feature_names,
            self.spread,
            extent=self.extent,
            plates=tuple(size for size in plates if size > 1),
        )

    def uninformed_widths(self, draws: Values) -> list[int]:
        """The basis functions whose widths the data do not determine, from its own draws without their prefix."""
        if SIGMA.name not in draws or LENGTHSCALE.name not in draws:
            return []
        kernel = self.family.kernel_at({LENGTHSCALE.name: draws[LENGTHSCALE.name].double()})
        return self.widths.uninformed(draws[SIGMA.name], kernel)

    def is_in(self, draws: Mapping[str, Tensor]) -> bool:
        """False if a handler has hidden some of its sites."""
        shaping = [key for key in self.basis_sites if self.family.parameters[key].shown]
        needed = [*(p.name for p in (*self.family.kernel_parameters, WEIGHTS)), *shaping]
        return all(
            self.prefix + name in draws for name in needed + [own + SIGMA.name for own, _, _ in self.placed]
        )

    def is_exchangeable(self) -> bool:
        """Whether the centers are latent and no prior tells one basis function from another."""
        if (
            self.n_basis == 1
            or self.is_pooled
            or not self.sites[CENTERS.name].is_latent
            or not self.widths.is_exchangeable()
        ):
            return False
        per_basis = [p for p in (CENTERS, WEIGHTS, *self.family.further_parameters) if "basis" in p.axes]
        return all(self.sites[p.name].is_exchangeable() for p in per_basis if p.name in self.sites)

    def _build(
        self,
        X: Tensor,
        n_basis: Sizes,
        kernel: str | KernelLike,
        basis: BasisLike,
        centers: ArrayLike | None,
        trend: str,
    ) -> None:
        """Find the family and the size, and add every site but those of the weights."""
        self.family = find_family(kernel, basis, X, self.spread)
        self._check_keys()
        # A fit that kept no basis functions gives an empty basis, which says only what kind they are.
        given = basis if isinstance(basis, Basis) and basis.centers.shape[-2] else None
        anchors = self._given_centers(given.centers if given is not None and centers is None else centers)
        self.centers_given, self.n_basis = anchors is not None, self._count(X, n_basis, anchors)
        anchors = cell_centers(X, self.n_basis, self.spread) if anchors is None else anchors
        self.cell = self.spread * self.n_basis ** (-1 / self.n_features)
        if not self.kernel_given:
            # The width of a cell; longer in many dimensions, where distances grow as √d.
            self.family = self.family.with_kernel(
                {LENGTHSCALE.name: self.cell * math.sqrt(max(12, self.n_features))}
            )
        self._add_basis(anchors, X.mean(0), given, tied=isinstance(basis, str) and basis.lower() == "tied")
        self._check_start()

    def _check_keys(self) -> None:
        check_keys(self.priors, self.prior_keys)

    def _sample_values(self) -> Values:
        family = self.family
        values = {p.name: self.sites[p.name].sample() for p in (*family.kernel_parameters, CENTERS)}
        values[family.rule.widths_parameter.name] = self.widths.sample(family.kernel_at(values))
        return values | {p.name: self.sites[p.name].sample() for p in family.further_parameters}

    def _held(self) -> Values:
        return self.widths.held()

    def _rank(self, parameter: Parameter) -> int:
        return len(parameter.axes) - ("output" in parameter.axes and self.n_outputs is None)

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
                stacklevel=5,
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
        family, centers = self.family, CENTERS
        for parameter in family.kernel_parameters:
            self.add(parameter, getattr(family.kernel, parameter.name))
        if isinstance(self.priors.get(CENTERS.name), str):
            one_of("priors['centers']", self.priors.pop(CENTERS.name), ["exchangeable"])
            centers = replace(CENTERS, prior=lambda scales: dist.Normal(middle, 2 * scales.spread))
        self.add(centers, anchors)
        self.widths = Widths.of(
            family, self.priors, self.scales(anchors), self.prefix, self.feature_names, tied, given
        )
        self.sites |= self.widths.sites | {LENGTHSCALE.name: self.widths.capped(self.sites[LENGTHSCALE.name])}
        for parameter in family.further_parameters:
            start = (
                family.typical(parameter, self.scales(anchors))
                if given is None
                else getattr(given, parameter.name)
            )
            self.add(parameter, start.detach().clone())

    def _check_start(self) -> None:
        """Inference would only see a failed factorization, where the rule can give the reason."""
        all_held = self.widths.fixed is not None and not self.sites[LENGTHSCALE.name].is_latent
        if all_held or self.family.rule.is_numerical:
            start = self.family.feature_map(self.filled({}))
            self.family.rule.check(start.kernel, start.basis)
