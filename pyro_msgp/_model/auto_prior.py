"""The prior of a function whose number of basis functions is unknown too."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self, cast

import numpy as np
import pyro.distributions as dist
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Distribution

from .._core.distributions import BoxPrior, Drawn, Truncated
from .._core.handlers import plate_shape, supplied_value
from .._core.parameter import Parameter, Values
from .._core.sites import adopt, make_site, moved_like, sample
from .._families.catalog import NO_EXTRAS, Extras, is_single
from .._families.grid import GridRule
from .._predict.posterior import N_BASIS
from .._rkhs.basis import CENTERS, Basis, BasisLike
from .._rkhs.family import Family
from .._rkhs.features import WEIGHTS, FeatureMap, solve_transposed
from .._rkhs.kernel import LENGTHSCALE, KernelLike
from .._runtime.checks import Names, whole_number
from .function_prior import FunctionPrior
from .part_prior import PartPrior, Sizes

MOST = 200
"""By default, the limit on the number of basis functions."""
MAX_FUNCTIONS = 1000
_POWER, _STRICT_POWER = 1.5, 4.0
"""The default prior falls as this power of the number. Over a background, bases are for what stands out."""
MAX_INPUTS = 3
"""With more, a birth seldom lands where it is wanted."""

UNSCORED = (
    "A function with n_basis='auto' changes its dimension, which Pyro's own samplers and guides cannot follow. "
    "Use run_nuts, run_map or run_svi with a built-in guide; or give n_basis a number."
)


class UpTo(NamedTuple):
    """``n_basis="auto"``, with a limit."""

    most: int


def is_auto(n_basis: object) -> bool:
    return isinstance(n_basis, UpTo) or (isinstance(n_basis, str) and n_basis.lower() == "auto")


class AutoPrior(FunctionPrior):
    """Its ``sites`` are those of one basis function, whose priors serve for all.

    In a model it has the site "n_basis". Its other sites are padded beyond that number, with weights of zero.
    The weights of any trend and background come after those.
    """

    is_auto = True
    least_lengthscale: Tensor | None = None
    """A floor that a driver has put under the default prior."""

    def _build(
        self,
        X: Tensor,
        n_basis: Any,
        kernel: str | KernelLike,
        basis: BasisLike,
        centers: ArrayLike | None,
        extras: Extras,
    ) -> tuple[Family, list[PartPrior]]:
        if not is_single(kernel, NO_EXTRAS):
            raise ValueError(
                "Sampling the number of basis functions needs one plain kernel. In a model of your "
                "own, add several functions; or give n_basis a number."
            )
        needs = {
            "centers that are left to it": centers is None
            and not isinstance(basis, Basis)
            and isinstance(self.priors.get(CENTERS.name), Distribution | None),
            "the GP's own prior on the weights": WEIGHTS.name not in self.priors,
            "outputs that are not pooled": not self.pools,
        }
        if unmet := [need for need, met in needs.items() if not met]:
            raise ValueError(f"Sampling the number of basis functions needs {unmet[0]}. Give n_basis a number.")
        self.most = whole_number("n_basis", n_basis.most) if isinstance(n_basis, UpTo) else MOST
        may_raise = isinstance(n_basis, UpTo) and self.most < MAX_FUNCTIONS
        self.way_to_more = "Raise n_basis." if may_raise else "Fit a smaller part of the inputs at a time."
        given_m = cast(Distribution | None, self.priors.get(N_BASIS))
        self.log_prior_m = log_prior_m(given_m, self.most, has_background=extras.background is not None)
        # Its sites are only ever sampled in double precision. What it gives a model keeps the model's.
        self.built_from, self.dtype = (X, kernel, basis, extras), torch.float64
        self._other_keys.append(N_BASIS)
        family, (part, *series) = super()._build(X, 1, kernel, basis, None, extras)
        if isinstance(part.family.rule, GridRule):
            raise ValueError(
                f"Sampling the number of basis functions cannot take {family}: its inner products come from "
                "a grid, which changes with every basis function. Use basis='kernel', or give n_basis a number."
            )

        if not (self.kernel_given or LENGTHSCALE.name in self.priors) and part.widths.fixed is None:
            # The usual default suits a known number of basis functions.
            broad = replace(LENGTHSCALE, prior=lambda scales: dist.LogNormal(scales.given.log(), 2.0))
            part = part.with_sites({LENGTHSCALE.name: part.site_for(broad, 0.25 * self.spread)})
        low, high = X.amin(0), X.amax(0)
        self.span = torch.where(high > low, high - low, self.spread)
        given = cast(Distribution | None, self.priors.get(CENTERS.name))
        self.centers_prior = (
            BoxPrior(low, high, 0.08 * self.span) if given is None else adopt(CENTERS.name, given, low)
        )
        return family, [part, *series]

    @property
    def n_series(self) -> int:
        """The number of weights of its trend and its background."""
        return self.n_basis - 1

    def above(self, least: Tensor) -> Self:
        """A copy whose default prior allows no shorter lengthscale than this (d,). A user's prior stays."""
        site = self.sites[LENGTHSCALE.name]
        if site.prior is None or LENGTHSCALE.name in self.priors or not self.parts[0].family.decays:
            return self
        (part, *series), least = self.parts, least if len(site.start) > 1 else least.amax(0, keepdim=True)
        prior, scales = Truncated(site.prior.base, least), part.scales(site.start.maximum(2 * least))
        part = part.with_sites({LENGTHSCALE.name: make_site(LENGTHSCALE, prior, scales, self.prefix)})
        changed = self.with_parts([part, *series])
        changed.least_lengthscale = least
        return changed

    def sample_padded(self) -> tuple[FeatureMap, Tensor]:
        """Sample its sites. They are as long as the weights that a handler gives, or else ``most``."""
        family, given = self.parts[0].family, supplied_value(self.prefix + WEIGHTS.name)
        size, values, ranks = (
            self.most if given is None else given.shape[-1] - self.n_series,
            Values(),
            dict[str, int](),
        )

        def site(name: str, shape: tuple[int, ...], draw: Callable[[Values], Tensor]) -> None:
            """``draw`` takes the earlier sites' values, for one entry of any plates."""
            earlier, batch = dict(values), plate_shape()

            def each() -> Tensor:
                flat = {key: _over(value, batch, ranks[key]) for key, value in earlier.items()}
                draws = [draw({key: value[k] for key, value in flat.items()}) for k in range(math.prod(batch))]
                return torch.stack(draws).view(batch + shape).double()

            drawn = sample(self.prefix + name, Drawn(each, batch, shape, UNSCORED))
            values[name], ranks[name] = drawn.double(), len(shape)

        sizes = {"basis": size, "feature": self.n_features, "other_feature": self.n_features}
        logits = self.spread.new_tensor(self.log_prior_m[: size + 1])
        site(N_BASIS, (), lambda _: dist.Categorical(logits=logits, validate_args=False).sample())
        for parameter in (*family.kernel_parameters, *family.further_parameters):
            if "basis" in parameter.axes:
                site(parameter.name, parameter.shape(sizes), lambda _, p=parameter: self._draw_rows(p, size))  # type: ignore[misc]
            else:
                values[parameter.name], ranks[parameter.name] = (
                    self.sites[parameter.name].sample(),
                    len(parameter.axes),
                )
        site(CENTERS.name, CENTERS.shape(sizes), lambda _: self.centers_prior.sample(torch.Size([size])))
        widths = family.rule.widths_parameter
        site(widths.name, widths.shape(sizes), lambda earlier: self.widths.draw(family.kernel_at(earlier), size))
        for part in self.parts[1:]:
            for key, value in part.sample().items():
                values[part.prefix + key], ranks[part.prefix + key] = value, len(part.family.parameters[key].axes)
        site(WEIGHTS.name, (*self.weight_shape[:-1], size + self.n_series), self._draw_weights)
        for key, value in self.family.report(values).items():
            if key != widths.name:
                self.report(self.family.parameters[key], value)
        return self.family.feature_map(values), values[WEIGHTS.name]

    def sized(self, draw: Mapping[str, Tensor]) -> tuple[FunctionPrior, Values]:
        """A function with as many basis functions as this draw, under priors around those; and the draw's
        sites."""
        X, kernel, basis, extras = self.built_from
        family, values = self.parts[0].family, {name: value.double() for name, value in draw.items()}
        latent = family.as_latent(family.basis_in(values), family.kernel_at(values))
        priors = {key: value for key, value in self.priors.items() if key in self.family.prior_keys}
        priors |= {p.name: site.prior.base for p in family.kernel_parameters if (site := self.sites[p.name]).prior}
        priors |= self.widths.priors_around(latent)
        priors.setdefault(CENTERS.name, "exchangeable")
        options: dict[str, Any] = {"zero_mean": self.zero_mean_over is not None, "n_outputs": self.n_outputs}
        options |= {"trend": extras.trend, "background": extras.background}
        sized = FunctionPrior(
            self.name,
            X.to(self.value_dtype),
            self.feature_names,
            None,
            kernel,
            basis,
            priors,
            values[CENTERS.name],
            **options,
        )
        sized.key, sized.output_plates, sized.chosen_size = self.key, self.output_plates, True
        return sized, sized.white_start(values | latent)

    def _draw_rows(self, parameter: Parameter, size: int) -> Tensor:
        site = self.sites[parameter.name]
        return site.prior.sample([size])[:, 0] if site.prior else site.start.expand(size, *site.start.shape[1:])

    def _draw_weights(self, values: Values) -> Tensor:
        m, size = int(values[N_BASIS]), len(values[CENTERS.name])
        weights = self.spread.new_zeros(*self.weight_shape[:-1], size + self.n_series)
        if used := [*range(m), *range(size, size + self.n_series)]:
            unpadded = self.family.select(values | {WEIGHTS.name: weights}, list(range(m)))
            tril = self.family.feature_map(unpadded).precision_tril
            weights[..., used] = solve_transposed(tril, torch.randn_like(weights[..., used]))
        return weights


def _over(value: Tensor, batch: tuple[int, ...], rank: int) -> Tensor:
    event = value.shape[value.ndim - rank :]
    return value.expand((*batch, *event)).reshape(-1, *event)


def log_prior_m(prior: Distribution | None, most: int, has_background: bool = False) -> np.ndarray:
    """Up to a constant, for m from 0 to ``most``. By default each further function costs less."""
    if most > MAX_FUNCTIONS:
        raise ValueError(f"The sampler takes at most {MAX_FUNCTIONS:,} basis functions or peaks, not {most:,}.")
    if prior is None:
        power = _STRICT_POWER if has_background else _POWER
        return np.arange(most + 1) * math.log(0.97) - power * np.log(np.arange(most + 1) + 2)
    is_discrete = isinstance(prior, Distribution) and prior.support and prior.support.is_discrete
    if not is_discrete or prior.batch_shape + prior.event_shape:
        raise ValueError(
            "The prior for 'n_basis' must be a distribution of one whole number, such as Poisson(5.0)."
        )

    counts = torch.arange(most + 1, dtype=torch.float64, device="cpu")
    prior = moved_like(prior, counts)
    counts = counts[prior.support.check(counts)]
    log_probs = prior.log_prob(counts)
    allowed, log_masses = (each[log_probs > -1e6].detach().numpy() for each in (counts, log_probs))
    if not len(allowed) or (np.diff(allowed) != 1).any():
        raise ValueError(f"The prior for 'n_basis' must allow one unbroken range of numbers up to {most}.")
    # Chains start at 0, and climb a steep slope to the first number that is allowed.
    m = np.arange(most + 1)
    return np.interp(m, allowed, log_masses) - 1e6 * np.abs(m - m.clip(allowed[0], allowed[-1]))


def function_prior(
    name: str, X: Tensor, names: Names, n_basis: Sizes, kernel: str | KernelLike, *others: Any, **options: Any
) -> FunctionPrior:
    """An ``AutoPrior`` if ``n_basis`` asks for one, and else a ``FunctionPrior``."""
    return (AutoPrior if is_auto(n_basis) else FunctionPrior)(name, X, names, n_basis, kernel, *others, **options)
