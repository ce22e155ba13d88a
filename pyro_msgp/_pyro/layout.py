"""The sites of one multiscale function, and their default priors."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from .._math.basis import Basis
from .._math.catalog import find_basis, find_kernel
from .._math.cells import cell_centers, count_distinct, some_rows
from .._math.family import Family
from .._math.kernels import Kernel
from .._math.pairs import find_pair
from .._math.span import Span
from .._math.tensors import as_rows, spread
from .._numpy.arguments import one_of, whole_number
from .._numpy.inference_data import Axis
from .._numpy.tables import Names
from .cell_prior import CellPrior
from .execution import density_only, memo
from .placed import Placed
from .sites import Label, Site, check_keys, fixed_value, make_site, report
from .truncated import Truncated
from .widths import FixedWidths, RelativeWidths, WidthsWithPrior

PRIOR_KEYS = ("weights", "centers", "sigma", "log_width", "lengthscale", "variance")
DEFAULT_N_BASIS = 50

MAX_GRAM_TERMS = 10**8
"""The limit on m²·d, or m²·d² for rotated bases. The inner products may hold several arrays of that size."""
MAX_BASIS = 5000

_PROBES = 100
"""The number of training rows at which diagnostics look at the function."""


def site_prefix(name: str) -> str:
    return f"{name}." if name else ""


def own_draws(draws: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """One function's draws in float64, without the prefix. Their "intercept" is 0 if the function has none."""
    own = {name.removeprefix(prefix): value.double() for name, value in draws.items() if name.startswith(prefix)}
    return {"intercept": torch.zeros_like(own["weights"][..., 0])} | own


class Layout:
    """Which quantities of a function are latent, under which priors, and where inference starts."""

    def __init__(
        self,
        name: str,
        X: Tensor,
        feature_names: Names,
        n_basis: int | None,
        kernel: Any,
        basis: Any,
        priors: Any,
        centers: Any,
        zero_mean: bool,
        n_outputs: int | None = None,
    ) -> None:
        if not len(X):
            raise ValueError("X has no rows.")
        self.name, self.prefix = name, site_prefix(name)
        self.feature_names, self.n_features = feature_names, X.shape[1]
        self.kernel_given, self.n_outputs = not isinstance(kernel, str), n_outputs
        self.dtype, self.device = X.dtype, X.device
        self.sites: dict[str, Site] = {}

        X = X.detach().double()
        self.spread = spread(X)
        self.zero_mean_over = X.clone() if zero_mean else None
        self.probe_rows = some_rows(X, _PROBES).tolist()
        self.probes, self.predictions_name = X[self.probe_rows], f"{self.prefix}values" if name else "mean"
        kernel = find_kernel(kernel, self.spread, X)
        self.priors = check_keys(priors, (*PRIOR_KEYS, *kernel._further))
        self.pair = find_pair(type(kernel), find_basis(basis))
        self.tied = not self.pair.has_widths or (isinstance(basis, str) and basis.lower() == "tied")
        self.pair.check_features(self.n_features)
        if self.kernel_given:
            self.pair = self.pair.for_inputs(kernel.lengthscale / self.spread)
        centers = self._given_centers(basis.centers if isinstance(basis, Basis) and centers is None else centers)
        self.centers_given = centers is not None
        self.n_basis = m = self._count(X, n_basis, centers)
        d = self.n_features
        self.axes = (("basis", range(m)), ("feature", feature_names or range(d)))
        # The standard deviation of the rows in one of m equal cells.
        self.cell = self.spread * m ** (-1 / d)

        # The width of a cell; longer in many dimensions, where distances grow as √d.
        typical = self.cell * math.sqrt(max(12, d))
        self.kernel = kernel if self.kernel_given else kernel._replace(lengthscale=typical)
        self.family = Family(self.kernel, self.pair)
        self._add_centers(cell_centers(X, m, self.spread) if centers is None else centers, X.mean(0))
        self._add_kernel_parameters()
        self.set_variance(self.kernel.variance)
        self.widths = self._add_widths(basis if isinstance(basis, Basis) else None)
        self._add_weights()
        self._check_start()

    def sample_kernel(self) -> Kernel:
        return self.kernel._replace(**{key: self.sites[key].sample() for key in self.kernel._parameters()})

    def sample_span(self) -> Span:
        kernel = self.sample_kernel()
        centers, widths = self.sites["centers"].sample(), self.widths(kernel)
        if not density_only():
            second = ("other_feature", self.axes[1][1])
            for key, value in self.pair.report(kernel, widths).items():
                self.report(key, value, (*self.axes, second) if key == "covariance" else self.axes)
        span = memo()[self] = Span(kernel, self.pair.basis(kernel, centers, widths))
        return span

    def current_span(self) -> Span:
        """The span that this run of the model has sampled."""
        return memo()[self]

    def features(self, span: Span, rows: Tensor) -> Tensor:
        """What the whitened weights multiply to give the function's values."""
        if self.zero_mean_over is None:
            return span.features(rows)
        values, means = self.zero_mean_values(span)
        return span.whiten((values if rows is self.zero_mean_over else span.values(rows)) - means[..., None])

    def zero_mean_values(self, span: Span) -> tuple[Tensor, Tensor]:
        """The basis values at the rows over which the function has mean zero, and their means."""
        known = memo()
        if span not in known:
            assert self.zero_mean_over is not None
            values = span.values(self.zero_mean_over)
            known[span] = values, values.mean(-1)
        return known[span]

    def may_place_centers(self) -> bool:
        return self.sites["centers"].prior is not None and not self.centers_given

    def may_set_widths(self) -> bool:
        return isinstance(self.widths, RelativeWidths) and self.widths.site.prior is not None

    @property
    def output_axes(self) -> tuple[Axis, ...]:
        return () if self.n_outputs is None else (("class", range(self.n_outputs)),)

    @property
    def weight_axes(self) -> tuple[Axis, ...]:
        return (*self.output_axes, self.axes[0])

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return tuple(len(labels) for _, labels in self.weight_axes)

    def report(self, key: str, value: Tensor, axes: tuple[Axis, ...]) -> None:
        report(self.prefix + key, value.to(self.dtype), Label(axes, layout=self), len(axes))

    def own(self, draws: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return own_draws(draws, self.prefix)

    def is_exchangeable(self) -> bool:
        """Whether the centers are latent and no prior tells one basis function from another."""
        if self.n_basis == 1 or self.sites["centers"].prior is None or not self.widths.is_exchangeable():
            return False
        return all(self.sites[key].is_exchangeable() for key in ("centers", "weights") if key in self.sites)

    def read(self, X: Any) -> Tensor:
        """New rows, checked against the training rows' columns."""
        rows = as_rows(X, self.n_features, self.feature_names, check=not density_only())
        return rows.to(self.device, torch.float64)

    def set_variance(self, typical: Tensor) -> None:
        self._add("variance", dist.LogNormal(typical.log(), 2.0), typical, Label(), positive=True)

    @property
    def has_default_width_prior(self) -> bool:
        return self.may_set_widths() and "log_width" not in self.priors

    def set_width_prior(self, prior: Distribution) -> None:
        self._add("log_width", prior, self.sites["log_width"].start, Label(shown=False))
        self.widths = RelativeWidths(self.pair, self.sites["log_width"])

    @property
    def max_basis(self) -> int:
        return min(MAX_BASIS, math.isqrt(MAX_GRAM_TERMS // self.pair.gram_terms(1, self.n_features)))

    def _add(self, key: str, default: Distribution, start: Tensor, label: Label, **options: Any) -> None:
        start = start.to(self.device, self.dtype)
        self.sites[key] = make_site(self.prefix + key, self.priors.get(key), default, start, label, **options)

    def _given_centers(self, centers: Any) -> Tensor | None:
        held = self.priors.get("centers")
        if held is not None and not isinstance(held, Distribution | str):
            if centers is not None:
                raise ValueError("Give starting centers, or fixed ones in priors, but not both.")
            centers = held
        if centers is None:
            return None
        rows = as_rows(centers, self.n_features, self.feature_names, "centers")
        return rows.detach().to(self.spread, copy=True)

    def _count(self, X: Tensor, n_basis: int | None, centers: Tensor | None) -> int:
        default = DEFAULT_N_BASIS if centers is None else len(centers)
        m = whole_number("n_basis", default if n_basis is None else n_basis)
        if centers is not None and len(centers) != m:
            raise ValueError(f"n_basis is {m}, but {len(centers)} centers were given.")
        if centers is None and (distinct := count_distinct(X, m)) < m:
            warnings.warn(
                f"X has only {distinct} distinct row(s), so {distinct} basis function(s) are used, not {m}.",
                stacklevel=4,
            )
            m = distinct
        if m > self.max_basis:
            raise ValueError(
                f"With {self.n_features} feature(s), memory allows {self.max_basis} basis functions of this "
                f"kind, not {m}. The limits are {MAX_BASIS:,}, and {MAX_GRAM_TERMS:,} for n_basis² × features, or "
                "× features² if they rotate."
            )
        return m

    def _add_centers(self, anchors: Tensor, middle: Tensor) -> None:
        default: Distribution = CellPrior(anchors, 0.5 * self.cell, 2 * self.spread)
        if isinstance(self.priors.get("centers"), str):
            one_of("priors['centers']", self.priors.pop("centers"), ["exchangeable"])
            default = dist.Normal(middle, 2 * self.spread)
        step = self.cell.to(self.dtype)
        self._add("centers", default, anchors, Label(self.axes), step=step, names=self.feature_names)

    def _add_kernel_parameters(self) -> None:
        kernel = self.kernel
        for key in ("lengthscale", *kernel._further):
            value, label = getattr(kernel, key), Label(self.axes[1:] if key in kernel._vectors else ())
            if key in kernel.priors:
                self.priors.setdefault(key, kernel.priors[key])
            default = dist.LogNormal(value.abs().log(), kernel._log_prior_std(key), validate_args=False)
            self._add(key, default, value, label, positive=key not in kernel.priors)

    def _add_widths(self, given: Basis | None) -> FixedWidths | RelativeWidths | WidthsWithPrior:
        chosen = [key for key in ("sigma", "log_width") if key in self.priors]
        if len(chosen) + self.tied > 1:
            sources = [f"priors[{key!r}]" for key in chosen] + ["basis='tied'"] * self.tied
            raise ValueError(f"{' and '.join(sources)} each set the widths; give only one.")
        zeros = self.spread.new_zeros(self.pair.width_shape(self.n_basis, self.n_features), dtype=self.dtype)
        sigma = self.priors.get("sigma")
        if sigma is not None and self.pair.width_key != "sigma":
            raise ValueError("Rotated basis functions have more than sigma; give a prior for 'log_width' instead.")
        if sigma is not None and not isinstance(sigma, Distribution):
            sigma = fixed_value("sigma", sigma, zeros, positive=True, names=self.feature_names)
            self._cap_lengthscale(sigma)
            return FixedWidths(sigma)
        if self.tied:
            self.priors["log_width"] = 0.0
        start = zeros
        if given is not None:
            self.pair.check(self.kernel, given)
            start = self.pair.log_width(self.kernel, getattr(given, self.pair.width_key).detach().to(self.spread))
        self._add("log_width", dist.Normal(zeros, 1.0), start, Label(shown=False))
        site = self.sites["log_width"]
        return RelativeWidths(self.pair, site) if sigma is None else WidthsWithPrior(self.pair, site, sigma)

    def _cap_lengthscale(self, sigma: Tensor) -> None:
        """Fixed widths bound the lengthscale from above."""
        site = self.sites["lengthscale"]
        if site.prior is None:
            kernel = self.kernel._replace(lengthscale=site.start)
            self.pair.check(kernel, self.pair.basis(kernel, self.sites["centers"].start, sigma))
        if site.prior is None or not self.pair.min_ratio:
            return
        narrowest = sigma.amin(0) if len(site.start) > 1 else sigma.min()[None]
        high = (narrowest / self.pair.min_ratio).sqrt()
        support = site.prior.base.support
        low = torch.zeros_like(high) + getattr(support, "lower_bound", 0.0)
        high = high.minimum(torch.zeros_like(high) + getattr(support, "upper_bound", math.inf))
        if (high <= low).any():
            raise ValueError("The prior for 'lengthscale' allows no value that the fixed 'sigma' permits.")
        start = site.start.minimum(low + 0.7 * (high - low))
        prior = Placed(Truncated(site.prior.base, low, high), start)
        self.sites["lengthscale"] = Site(site.name, start, prior, site.label)

    def _check_start(self) -> None:
        """Inference would only see a failed factorization, where the pair can give the reason."""
        if self.pair.is_numerical:
            kernel = self.kernel._replace(**{k: self.sites[k].start.double() for k in self.kernel._parameters()})
            centers = self.sites["centers"].start.double()
            zeros = centers.new_zeros(self.pair.width_shape(*centers.shape))
            self.pair.check(kernel, self.pair.basis(kernel, centers, self.pair.widths(kernel, zeros)))

    def _add_weights(self) -> None:
        zeros = self.spread.new_zeros(self.weight_shape)
        if "weights" in self.priors:
            step = self.kernel.variance.sqrt().to(self.dtype)
            self._add("weights", dist.Normal(zeros, 1.0), zeros, Label(self.weight_axes), step=step)
        else:
            self._add("white_weights", dist.Normal(zeros, 1.0), zeros, Label(shown=False))
