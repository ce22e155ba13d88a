"""The sites of one function: those of each of its parts, and its weights."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Self, cast

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._core.cells import some_rows
from .._core.handlers import density_only, is_intervened, is_supplied, memo
from .._core.inputs import read_inputs
from .._core.parameter import Parameter, Priors, Scales, Values, with_prefix, without_prefix
from .._core.sites import Label, Site, check_keys, make_site, report
from .._core.units import extent_of, spread
from .._families.catalog import Extras, find_family
from .._families.sines import BACKGROUND
from .._predict.posterior import N_BASIS, Posterior
from .._rkhs.basis import CENTERS, SIGMA, BasisLike
from .._rkhs.family import Family
from .._rkhs.features import COMMON_WEIGHTS, INTERCEPT, OUTPUT_SPREAD, WEIGHTS, WHITE_WEIGHTS, FeatureMap
from .._rkhs.kernel import LENGTHSCALE, VARIANCE, Kernel, KernelLike
from .._rkhs.widths import Widths
from .._runtime.checks import Names
from .._runtime.memory import require_room
from .part_prior import MAX_BASIS, PartPrior, Setting, Sizes
from .parts import PartsRequest, build_parts
from .state import restored_site, site_state

_PROBES = 100
"""The number of training rows at which diagnostics look at the function."""


def site_prefix(name: str) -> str:
    # ``pyro.contrib.autoname.scope`` ends its part of a name with a slash.
    return f"{name}." if name and not name.endswith("/") else name


def own_draws(draws: Mapping[str, Tensor], prefix: str) -> Values:
    """One function's draws in float64, without the prefix. Their intercept is 0 if the function has none."""
    stripped = {
        name.removeprefix(prefix): value.double() for name, value in draws.items() if name.startswith(prefix)
    }
    return {INTERCEPT.name: stripped[WEIGHTS.name].new_zeros(stripped[WEIGHTS.name].shape[:-1])} | stripped


def pooled_white(values: Mapping[str, Tensor]) -> Tensor:
    """(..., k, m)"""
    return (
        values[COMMON_WEIGHTS.name][..., None, :]
        + values[OUTPUT_SPREAD.name][..., None, None] * values[WHITE_WEIGHTS.name]
    )


class FunctionPrior:
    """A ``PartPrior`` for each part of its terms, and the sites of the weights. It does not change once built.

    The arguments are ``MultiscaleFunction``'s. ``other_keys`` of ``priors`` belong to the model around it.
    """

    dtype: torch.dtype
    family: Family
    parts: list[PartPrior]
    sites: dict[str, Site]
    """By their names without the function's prefix."""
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
        background: str | Kernel | None = None,
    ) -> None:
        if not len(X):
            raise ValueError("X has no rows.")
        self.name, self.prefix, self.feature_names = name, site_prefix(name), feature_names
        self.kernel_given, self.n_outputs, self.whiten = not isinstance(kernel, str), n_outputs, whiten
        self.n_features, self.dtype, self.device = X.shape[1], X.dtype, X.device
        self.key, self.output_plates, self.value_dtype = object(), set[str](), self.dtype

        X = X.detach().double()
        self.spread, self.zero_mean_over = spread(X), X.clone() if zero_mean else None
        self.extent = extent_of(X)
        self.probe_rows = some_rows(X, _PROBES).tolist()
        self.probes, self.predictions_name = X[self.probe_rows], f"{self.prefix}values" if name else "mean"
        self.priors, self._other_keys = (
            check_keys(priors),
            [*other_keys, *([OUTPUT_SPREAD.name] if pooled else [])],
        )
        if pooled and (n_outputs is None or not whiten or WEIGHTS.name in self.priors):
            raise ValueError("pooled=True needs n_outputs, and whitened weights under the GP's own prior.")
        self.pools = pooled
        self.family, parts = self._build(X, n_basis, kernel, basis, centers, Extras.of(trend, background, n_basis))
        self._weight_sites: dict[str, Site] = {}
        self._take(parts)
        self.n_basis: int = self.family.terms(self.filled({}))[-1].span.stop
        if self.n_basis > MAX_BASIS:
            raise ValueError(
                f"This kernel needs {self.n_basis:,} basis functions, and the limit is {MAX_BASIS:,}. Lower "
                "n_basis, or put a periodic kernel on fewer columns: its terms multiply over them."
            )
        if n_outputs:
            # Each output has its own curvature in the weights, and a few arrays of values.
            size = self.n_basis**2 + len(X)
            require_room(10 * n_outputs * size, n_outputs=n_outputs, n_basis=self.n_basis, rows=len(X))
        starts = {
            WEIGHTS if WEIGHTS.name in self.priors else WHITE_WEIGHTS: self.spread.new_zeros(self.weight_shape)
        }
        if pooled:
            starts |= {
                OUTPUT_SPREAD: self.spread.new_tensor(0.5),
                COMMON_WEIGHTS: self.spread.new_zeros(self.n_basis),
            }
        self._weight_sites = {
            p.name: make_site(p, self.priors.get(p.name), self.scales(start), self.prefix)
            for p, start in starts.items()
        }
        self._take(parts)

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
    def placed(self) -> list[PartPrior]:
        """The parts that have centers."""
        return [part for part in self.parts if part.has_centers]

    @property
    def sole_part(self) -> PartPrior | None:
        """Its part, if its family ``is_single``. Greedy starts, growth and renumbering work on that."""
        return self.parts[0] if self.family.is_single else None

    @property
    def widths(self) -> Widths:
        """Of its first part that has any."""
        return (self.placed or self.parts)[0].widths

    @property
    def has_background(self) -> bool:
        return self.parts[-1].label == BACKGROUND

    @property
    def expected_size(self) -> float:
        """The root of the prior median of its first part's variance."""
        return float(self.parts[0].sites[VARIANCE.name].start.sqrt())

    @property
    def needs_lengthscales(self) -> bool:
        """Whether the basis would be another if a kernel told which inputs matter."""
        return not self.kernel_given and self.family.rule.chooses_inputs(self.n_features)

    @property
    def may_place_centers(self) -> bool:
        return self.sole_part is not None and self.sole_part.may_place_centers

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
            self.spread, self.spread, self.family.kernel.variance.sqrt(), given.to(self.device, self.dtype)
        )

    def scaled(self, size: Tensor, *, by_driver: bool = False) -> Self:
        """A copy that expects a function of this size, unless the user's kernel says otherwise."""
        changed = self.with_parts([part.scaled(size) for part in self.parts])
        changed.is_rescaled = by_driver
        return changed

    def without_bases(self) -> Self:
        """Only its series, if it has any. Their weights must be integrated out."""
        changed = copy.copy(self)
        changed.n_basis, changed._weight_sites = self.n_basis - self.parts[0].n_basis, {}
        return changed.with_parts([self.parts[0].emptied(), *self.parts[1:]])

    def with_parts(self, parts: list[PartPrior]) -> Self:
        changed = copy.copy(self)
        changed._take(parts)
        return changed

    @property
    def has_default_size(self) -> bool:
        """Whether the user has said nothing of how large the function is."""
        variances = {part.prefix + VARIANCE.name for part in self.parts}
        return not (
            self.is_rescaled
            or self.parts[0].kernel_given
            or self.kernel_given
            or {*variances, WEIGHTS.name} & self.priors.keys()
        )

    def with_width_prior(self, std: float) -> Self:
        return self.with_parts([part.with_sites(part.widths.with_prior_std(std).sites) for part in self.parts])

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
        sites = {key: restored_site(site, state, f"{prefix}{key}.") for key, site in self.sites.items()}
        changed._weight_sites = {key: sites[key] for key in self._weight_sites}
        changed._take([part.with_sites(without_prefix(sites, part.prefix)) for part in self.parts])
        return changed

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
        family, values = self.family, Values()
        for part in self.parts:
            values |= with_prefix(part.sample(), part.prefix)
        if not density_only():
            for key, value in family.report(values).items():
                self.report(family.parameters[key], value)
        if self.chosen_size:
            self.report(Parameter(N_BASIS), self.spread.new_tensor(values[CENTERS.name].shape[-2]))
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
        shortest, values = torch.full_like(self.spread, math.inf), kernel.get_params()
        for part in (part for part in self.parts if part.has_centers or part.label == BACKGROUND):
            lengthscale = values[part.prefix + LENGTHSCALE.name]
            batch, columns = lengthscale.shape[:-1], torch.tensor(part.columns, device=self.device)
            whole = lengthscale.new_full((*batch, self.n_features), math.inf)
            shortest = shortest.minimum(whole.index_copy(-1, columns, lengthscale.expand(*batch, len(columns))))
        return shortest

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
        filled = {
            key: (values[key] if site.is_latent and key in values else site.start).double()
            for key, site in self.sites.items()
        }
        for part in self.parts:
            filled |= with_prefix(part.widths.held(), part.prefix)
        return filled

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
        values, declared = own_draws(draws, self.prefix), self.family.parameters
        if self.chosen_size:
            values.pop(N_BASIS, None)
        count, *plates = values[WEIGHTS.name].shape[: -len(self.weight_shape)]
        for key in values.keys() & declared.keys() if plates else ():
            event = values[key].shape[values[key].ndim - self._rank(declared[key]) :]
            padded = values[key][(slice(None),) + (None,) * (1 + len(plates) + len(event) - values[key].ndim)]
            values[key] = padded.expand(count, *plates, *event).flatten(0, len(plates))
        values = {key: value for key, value in values.items() if key in declared or not plates}
        return Posterior(
            self.family,
            values,
            self.feature_names,
            self.spread,
            extent=self.extent,
            plates=tuple(size for size in plates if size > 1),
        )

    def is_in(self, draws: Mapping[str, Tensor]) -> bool:
        """False if a handler has hidden some of its sites."""
        shaping = [key for key in self.basis_sites if self.family.parameters[key].shown]
        needed = [*(p.name for p in (*self.family.kernel_parameters, WEIGHTS)), *shaping]
        return all(
            self.prefix + name in draws for name in needed + [part.prefix + SIGMA.name for part in self.placed]
        )

    def is_exchangeable(self) -> bool:
        """Whether the centers are latent and no prior tells one basis function from another."""
        if self.sole_part is None or self.is_pooled or not self.sole_part.is_exchangeable():
            return False
        return WEIGHTS.name not in self.sites or self.sites[WEIGHTS.name].is_exchangeable()

    def _build(
        self,
        X: Tensor,
        n_basis: Sizes,
        kernel: str | KernelLike,
        basis: BasisLike,
        centers: ArrayLike | None,
        extras: Extras,
    ) -> tuple[Family, list[PartPrior]]:
        family = find_family(kernel, basis, X, self.spread, extras, self.feature_names)
        # A word for the centers, such as "exchangeable", is for all parts.
        for_all = (
            {CENTERS.name: self.priors.pop(CENTERS.name)} if isinstance(self.priors.get(CENTERS.name), str) else {}
        )
        check_keys(self.priors, [*family.prior_keys, *self._other_keys])
        setting = Setting(self.prefix, X, self.feature_names, self.dtype)
        return build_parts(
            PartsRequest(setting, kernel, extras, basis, n_basis, centers, self.priors, for_all), family
        )

    def _take(self, parts: list[PartPrior]) -> None:
        self.parts = parts
        self.sites = {
            part.prefix + key: site for part in parts for key, site in part.sites.items()
        } | self._weight_sites

    def _rank(self, parameter: Parameter) -> int:
        return len(parameter.axes) - ("output" in parameter.axes and self.n_outputs is None)
