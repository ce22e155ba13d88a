"""How targets depend on the function: the observed distribution, its own parameters, and its moments."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from scipy import special
from torch import Tensor
from torch.distributions import Distribution

from .._core.dataset import Dataset
from .._core.distributions import Truncated
from .._core.isolation import PYRO_LOCK
from .._core.parameter import Parameter, Values
from .._core.sites import Site
from .._core.units import spread
from .._runtime.checks import one_of

NOISE_FLOOR = 1e-4
"""The default prior keeps the noise above this share of the targets' standard deviation."""

NOISE_STD = Parameter(
    "noise_std",
    (),
    lambda scales: Truncated(dist.LogNormal(scales.given.log(), 2.0), NOISE_FLOOR * scales.size),
    y_power=1,
    positive=True,
)
# Above 2 the noise has a variance, and so predictions have a standard deviation.
DF = Parameter(
    "df",
    (),
    lambda scales: Truncated(dist.LogNormal(scales.given.log(), 0.5), scales.given.new_tensor(2.1)),
    positive=True,
)
CONCENTRATION = Parameter(
    "concentration", (), lambda scales: dist.LogNormal(scales.given.log(), 1.5), positive=True
)
NOISE = "noise"
"""The function of noise that varies."""
NOISE_PREFIX = f"{NOISE}."

_ROUNDING = 0.6
"""Over how many nats a corner is rounded. For Laplace's distribution that is 0.3 of its scale."""
Cdf = Callable[[np.ndarray], np.ndarray]


class Component(NamedTuple):
    """For a group of draws: the mean and the variance of f within each, and the likelihood's parameters."""

    mean: Tensor
    variance: Tensor
    values: Values


class Likelihood:
    """``values`` holds its parameters, shaped to broadcast against ``f``."""

    name: str
    parameters: tuple[Parameter, ...] = ()
    functions: tuple[str, ...] = ()
    """The names of its latent functions besides f. Each has mean zero, and no units."""
    output_dim = "output"
    """What ArviZ data call the axis of its outputs."""
    link = "identity"
    """What takes f to the mean of y."""
    outliers: "Outliers | None" = None

    @property
    def has_classes(self) -> bool:
        return self.link in ("logistic", "softmax")

    @property
    def has_counts(self) -> bool:
        return self.link in ("exp", "rate")

    @property
    def function_scale_name(self) -> str:
        """What f is, in words."""
        if self.has_counts:
            return "the log rate"
        if self.has_classes:
            return "the log odds"
        return "y" if self.link == "identity" else "f"

    def at_rows(self, values: Values, functions: Values) -> Values:
        """Its parameters in each row, given the values of its ``functions`` there."""
        return values

    def n_outputs(self, y: Tensor | None) -> int | None:
        """The number of functions, or None for one without a dimension of its own."""
        return None

    def scale(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The typical level of f, and its typical size around that."""
        return y.new_tensor(0.0), y.new_tensor(1.0)

    def typical(self, size: Tensor) -> Values:
        """The medians of its parameters' default priors, for a function of this size."""
        return {}

    def sample(self, sites: Mapping[str, Site], like: Tensor) -> Values:
        return {parameter.name: sites[parameter.name].sample() for parameter in self.parameters}

    def check(self, y: Tensor) -> None:
        """Raise a ``ValueError`` for targets that cannot occur."""

    def check_known_std(self, known_std: object) -> None:
        if known_std is not None and self.name != "gaussian":
            raise ValueError("known_std needs the Gaussian likelihood.")

    def check_exposure(self, exposure: object) -> None:
        if exposure is not None and not self.has_counts:
            raise ValueError("exposure needs the likelihood 'poisson' or 'negative_binomial'.")

    def distribution(self, f: Tensor, values: Values) -> Distribution:
        """Of the targets, for ``f`` of shape (..., n), or (..., k, n) with several functions."""
        raise NotImplementedError

    def as_regression(self, y: Tensor) -> Tensor:
        """Numbers that are roughly f plus noise, (n,) or (n, k), from which to find starting values."""
        return y

    def regression_targets(self, data: Dataset) -> Tensor:
        return self.as_regression(data.y) - data.log_exposure

    def derivatives(
        self, f: Tensor, y: Tensor, values: Values, weight: Tensor | float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """See ``laplace.Derivatives``."""
        return _derivatives_of(lambda f: self.distribution(f, values).log_prob(y), f, weight)

    def newton_terms(self, f: Tensor, data: Dataset, values: Values) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """See ``dense_laplace.Terms``."""
        total, slope, curvature = self.derivatives(f, data.y, values, 1.0 if data.weight is None else data.weight)
        return total, slope, curvature[0], curvature[0].clamp(min=0)

    def moments(self, mean: Tensor, variance: Tensor, values: Values) -> tuple[Tensor, Tensor, Tensor]:
        """For a normal f: the mean and the variance of E[y | f], and the mean of var[y | f]."""
        f, weights = quadrature(mean, variance)
        given = self.distribution(f, values)
        level = (weights * given.mean).sum(0)
        return level, (weights * (given.mean - level).square()).sum(0), (weights * given.variance).sum(0)

    def fisher_roots(self, f: Tensor, data: Dataset, values: Values) -> Tensor:
        """R (k, k, n), where RRᵀ is what each row tells about its f (k, n). The curvature stands in by default."""
        return (
            self.derivatives(f, data.y, values, 1.0 if data.weight is None else data.weight)[2].clamp(min=0).sqrt()
        )

    def log_predictive(self, mean: Tensor, variance: Tensor, y: Tensor, values: Values) -> Tensor:
        """log p(y) for a normal f."""
        f, weights = quadrature(mean, variance)
        return (self.distribution(f, values).log_prob(y) + weights.log()).logsumexp(0)

    def cdf(self, mean: Tensor, variance: Tensor, values: Values) -> Cdf | None:
        """The distribution function of y for a normal f, if there is a formula. It takes arrays like ``mean``."""
        return None

    def widened(self, component: Component, variance: Tensor) -> Component:
        """With this much more variance in f, and the same noise."""
        return component._replace(variance=component.variance + variance)

    def from_standard(self, normal: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Standard normal numbers, as draws of the f that ``moments`` describes."""
        return mean + variance.sqrt() * normal


LikelihoodLike = str | Callable[[Tensor], Distribution]


def quadrature(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss-Hermite nodes and weights for a normal, along a new first dimension."""
    nodes, weights = (
        mean.new_tensor(a).view(-1, *[1] * mean.ndim) for a in np.polynomial.hermite_e.hermegauss(40)
    )
    return mean + (variance + torch.finfo(mean.dtype).tiny).sqrt() * nodes, weights / weights.sum()


class Gaussian(Likelihood):
    name = "gaussian"
    parameters: tuple[Parameter, ...] = (NOISE_STD,)

    def scale(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return y.mean(), spread(y)

    def typical(self, size: Tensor) -> Values:
        return {NOISE_STD.name: 0.3 * size}

    def distribution(self, f: Tensor, values: Values) -> Distribution:
        return dist.Normal(f, values["noise_std"], validate_args=False)

    def moments(self, mean: Tensor, variance: Tensor, values: Values) -> tuple[Tensor, Tensor, Tensor]:
        return mean, variance, self.distribution(mean, values).variance

    def log_predictive(self, mean: Tensor, variance: Tensor, y: Tensor, values: Values) -> Tensor:
        return dist.Normal(mean, (variance + values["noise_std"].square()).sqrt(), validate_args=False).log_prob(y)

    def cdf(self, mean: Tensor, variance: Tensor, values: Values) -> Cdf:
        center, std = _arrays(mean, (variance + values["noise_std"].square()).sqrt())
        return lambda y: special.ndtr((y - center) / std)

    def fisher_roots(self, f: Tensor, data: Dataset, values: Values) -> Tensor:
        variance = values["noise_std"].square() + (0 if data.known_std is None else data.known_std.square())
        return ((1 if data.weight is None else data.weight) / variance).sqrt().expand(1, 1, len(data))


@dataclass(frozen=True)
class Outliers:
    """The wide part of a mixture of two normals. Its ``mean`` is measured from that of the narrow part."""

    share: float
    mean: float
    std: float

    @property
    def variance(self) -> float:
        """What it adds to that of the narrow part."""
        return self.share * (self.std**2 + (1 - self.share) * self.mean**2)

    @property
    def parts(self) -> list[tuple[float, float, float]]:
        """The probability, the mean and the further variance of both parts, such that the mixture's mean is 0."""
        shift = self.share * self.mean
        return [(1 - self.share, -shift, 0.0), (self.share, self.mean - shift, self.std**2)]


class Contaminated(Gaussian):
    """Gaussian noise, with a share of outliers. Its ``moments`` are those of the narrow part."""

    outliers: Outliers

    def __init__(self, outliers: Outliers) -> None:
        self.outliers = outliers

    def distribution(self, f: Tensor, values: Values) -> Distribution:
        shares, means, variances = f.new_tensor(self.outliers.parts).mT
        stds = (values[NOISE_STD.name][..., None].square() + variances).sqrt()
        parts = dist.Normal(f[..., None] + means, stds, validate_args=False)
        which = dist.Categorical(shares.expand(parts.batch_shape), validate_args=False)
        return dist.MixtureSameFamily(which, parts, validate_args=False)

    def moments(self, mean: Tensor, variance: Tensor, values: Values) -> tuple[Tensor, Tensor, Tensor]:
        return Gaussian().moments(mean, variance, values)

    def log_predictive(self, mean: Tensor, variance: Tensor, y: Tensor, values: Values) -> Tensor:
        return self.distribution(
            mean, {NOISE_STD.name: (variance + values[NOISE_STD.name].square()).sqrt()}
        ).log_prob(y)

    def cdf(self, mean: Tensor, variance: Tensor, values: Values) -> Cdf:
        parts = [
            (p, Gaussian().cdf(mean + shift, variance + more, values)) for p, shift, more in self.outliers.parts
        ]
        return lambda y: sum((p * cdf(y) for p, cdf in parts), 0 * y)


class VaryingGaussian(Gaussian):
    """The noise's deviation is ``noise_std`` · exp(g(x))."""

    functions = (NOISE,)

    def at_rows(self, values: Values, functions: Values) -> Values:
        return values | {NOISE_STD.name: values[NOISE_STD.name] * functions[NOISE].exp()}


class StudentT(Gaussian):
    name, parameters = "student_t", (NOISE_STD, DF)

    def scale(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return y.median(), spread(self.as_regression(y))

    def typical(self, size: Tensor) -> Values:
        return super().typical(size) | {DF.name: size.new_tensor(4.0)}

    def distribution(self, f: Tensor, values: Values) -> Distribution:
        return dist.StudentT(values["df"], f, values["noise_std"], validate_args=False)

    def cdf(self, mean: Tensor, variance: Tensor, values: Values) -> Cdf:
        center, spread, scale, df = _arrays(mean, variance, values["noise_std"], values["df"])
        if not spread.any():
            return lambda y: special.stdtr(df, (y - center) / scale)
        parts = _as_normals(spread, scale, df)
        return lambda y: sum((weight * special.ndtr((y - center) / std) for weight, std in parts), 0 * y)

    def log_predictive(self, mean: Tensor, variance: Tensor, y: Tensor, values: Values) -> Tensor:
        over_f = Likelihood.log_predictive(self, mean, variance, y, values)
        # Nodes in f would step over noise that is narrower than f is.
        is_wide = variance > values["noise_std"].square()
        if not is_wide.any():
            return over_f
        terms = [
            dist.Normal(mean, mean.new_tensor(std), validate_args=False).log_prob(y) + math.log(weight)
            for weight, std in _as_normals(*_arrays(variance, values["noise_std"], values["df"]))
        ]
        return torch.where(is_wide, torch.stack(terms).logsumexp(0), over_f)

    def fisher_roots(self, f: Tensor, data: Dataset, values: Values) -> Tensor:
        return super().fisher_roots(f, data, values) * ((values["df"] + 1) / (values["df"] + 3)).sqrt()

    def newton_terms(self, f: Tensor, data: Dataset, values: Values) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """With Fisher's information, since the curvature changes its sign (Hartmann and Vanhatalo 2019)."""
        return *super().newton_terms(f, data, values)[:3], self.fisher_roots(f, data, values)[0].square()

    def as_regression(self, y: Tensor) -> Tensor:
        low, high = y.sort().values[[len(y) // 10, -1 - len(y) // 10]]
        return y.clamp(low - 0.25 * (high - low), high + 0.25 * (high - low)) if high > low else y


def _as_normals(variance: np.ndarray, scale: np.ndarray, df: np.ndarray) -> list[tuple[float, np.ndarray]]:
    """The weights and deviations of normals that mix to a normal f plus Student-t noise.

    The noise is normal, given a precision that has a gamma distribution. The nodes are its normal scores.
    """
    scores, weights = np.polynomial.hermite_e.hermegauss(24)
    precisions = [special.gammainccinv(df / 2, special.ndtr(-score)) / (df / 2) + 1e-300 for score in scores]
    stds = [np.sqrt(variance + scale**2 / precision) for precision in precisions]
    return list(zip(weights / weights.sum(), stds, strict=True))


class LogNormalPoisson(Likelihood):
    """Counts whose log rate is normal. Where they are zero, that has an upper tail which they rule out."""

    name, link = "poisson", "exp"

    def scale(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return (y.mean() + 0.5 / len(y)).log(), y.new_tensor(1.0)

    def check(self, y: Tensor) -> None:
        _require_whole(y, math.inf, "counts (0, 1, 2, ...)")

    def distribution(self, f: Tensor, values: Values) -> Distribution:
        return dist.Poisson(f.exp(), validate_args=False)

    def as_regression(self, y: Tensor) -> Tensor:
        return (y + 0.5).log()

    def moments(self, mean: Tensor, variance: Tensor, values: Values) -> tuple[Tensor, Tensor, Tensor]:
        rate = (mean + 0.5 * variance).exp()
        return rate, rate.square() * variance.expm1(), rate

    def widened(self, component: Component, variance: Tensor) -> Component:
        """Here ``variance`` is relative to the squared rate, whose mean stays."""
        wider = (component.variance.expm1() + variance).log1p()
        return Component(component.mean - 0.5 * (wider - component.variance), wider, component.values)


class Poisson(LogNormalPoisson):
    """Laplace's approximation of a log rate is read as the gamma distribution with that mode and curvature.

    That is exact for one constant rate. Its mean is the rate at the mode, however wide the error bars are.
    """

    link = "rate"

    def moments(self, mean: Tensor, variance: Tensor, values: Values) -> tuple[Tensor, Tensor, Tensor]:
        rate = mean.exp()
        return rate, rate.square() * variance, rate

    def widened(self, component: Component, variance: Tensor) -> Component:
        return Likelihood.widened(self, component, variance)

    def log_predictive(self, mean: Tensor, variance: Tensor, y: Tensor, values: Values) -> Tensor:
        spread = self._dispersion(variance, values)
        return dist.NegativeBinomial(1 / spread, logits=mean + spread.log(), validate_args=False).log_prob(y)

    def cdf(self, mean: Tensor, variance: Tensor, values: Values) -> Cdf:
        rate, spread = _arrays(mean.exp(), self._dispersion(variance, values))
        if not (variance.any() or self.parameters):
            return lambda y: np.where(y < 0, 0, special.gammaincc(np.floor(y) + 1, rate))
        return lambda y: np.where(
            y < 0, 0, special.betaincc(np.floor(y) + 1, 1 / spread, 1 / (1 + 1 / (rate * spread + 1e-300)))
        )

    def _dispersion(self, variance: Tensor, values: Values) -> Tensor:
        """The variance of the gamma factor by which a count's rate is off."""
        # Below this variance the difference from the Poisson is less than the rounding error.
        return variance.clamp(min=1e-8)

    def from_standard(self, normal: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        spread = variance.clamp(min=1e-8)
        shape, level = (1 / spread).expand_as(normal), torch.special.ndtr(normal).clamp(max=1 - 1e-16)
        factor = normal.new_tensor(special.gammaincinv(*_arrays(shape.detach(), level.detach()))).clamp(min=1e-300)
        log_factor = factor.log()
        if normal.requires_grad:
            # These terms are worth 0, and have the slopes of the logarithm of a gamma quantile.
            fixed = shape.detach().contiguous()
            density = (fixed * log_factor - factor - fixed.lgamma()).exp() + 1e-300
            along_shape = torch._standard_gamma_grad(fixed, factor) / factor
            log_factor = log_factor + (level - level.detach()) / density + (shape - fixed) * along_shape
        return mean + spread.log() + log_factor


class NegativeBinomial(Poisson):
    """Counts with the mean μ = exp(f), and the variance μ + μ²/concentration."""

    name, parameters = "negative_binomial", (CONCENTRATION,)

    def typical(self, size: Tensor) -> Values:
        return {CONCENTRATION.name: size.new_tensor(5.0)}

    def distribution(self, f: Tensor, values: Values) -> Distribution:
        concentration = values[CONCENTRATION.name]
        return dist.NegativeBinomial(concentration, logits=f - concentration.log(), validate_args=False)

    def moments(self, mean: Tensor, variance: Tensor, values: Values) -> tuple[Tensor, Tensor, Tensor]:
        rate = mean.exp()
        return rate, rate.square() * variance, rate + rate.square() * (1 + variance) / values[CONCENTRATION.name]

    def widened(self, component: Component, variance: Tensor) -> Component:
        mean, before, values = component
        concentration = values[CONCENTRATION.name] * (1 + before + variance) / (1 + before)
        return Component(mean, before + variance, values | {CONCENTRATION.name: concentration})

    def _dispersion(self, variance: Tensor, values: Values) -> Tensor:
        # The product of the two gamma factors is taken as one with its variance.
        return super()._dispersion(variance + (1 + variance) / values[CONCENTRATION.name], values)


class Bernoulli(Likelihood):
    name, link = "bernoulli", "logistic"

    def scale(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return y.new_tensor(0.0), y.new_tensor(3.0)

    def check(self, y: Tensor) -> None:
        _require_whole(y, 1, "0 or 1")

    def distribution(self, f: Tensor, values: Values) -> Distribution:
        return dist.Bernoulli(logits=f, validate_args=False)

    def as_regression(self, y: Tensor) -> Tensor:
        return 6 * y - 3

    def moments(self, mean: Tensor, variance: Tensor, values: Values) -> tuple[Tensor, Tensor, Tensor]:
        # MacKay's approximation of the logistic function's mean under a normal.
        level = self._probability(mean / (1 + math.pi / 8 * variance).sqrt())
        return level, torch.zeros_like(level), level * (1 - level)

    def _probability(self, f: Tensor) -> Tensor:
        return f.sigmoid()


class Categorical(Bernoulli):
    name, link, output_dim = "categorical", "softmax", "class"

    def n_outputs(self, y: Tensor | None) -> int:
        if y is None:
            raise ValueError("A categorical model needs y= when it is built, to count the classes.")
        return max(2, int(y.max()) + 1)

    def check(self, y: Tensor) -> None:
        _require_whole(y, 999, "class numbers from 0 to 999")

    def distribution(self, f: Tensor, values: Values) -> Distribution:
        return dist.Categorical(logits=f.mT, validate_args=False)

    def as_regression(self, y: Tensor) -> Tensor:
        return super().as_regression((y[:, None] == y.unique()).to(y))

    def derivatives(
        self, f: Tensor, y: Tensor, values: Values, weight: Tensor | float
    ) -> tuple[Tensor, Tensor, Tensor]:
        log_p, classes = f.log_softmax(0), torch.arange(len(f), device=f.device)
        p, chosen, same = log_p.exp(), (classes[:, None] == y).to(f), (classes[:, None] == classes).to(f)
        return (
            (weight * chosen * log_p).sum(),
            weight * (chosen - p),
            (weight * p)[:, None] * (same[..., None] - p),
        )

    def newton_terms(self, f: Tensor, data: Dataset, values: Values) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        weight = 1.0 if data.weight is None else data.weight
        return *self.derivatives(f, data.y, values, weight)[:2], weight * f.softmax(0), weight * f.softmax(0)

    def fisher_roots(self, f: Tensor, data: Dataset, values: Values) -> Tensor:
        p = f.softmax(0)
        return (torch.diag(f.new_ones(len(f)))[..., None] - p[:, None]) * (
            p * (1 if data.weight is None else data.weight)
        ).sqrt()

    def _probability(self, f: Tensor) -> Tensor:
        return f.softmax(-2)


class LogScale(Likelihood):
    """Residuals, whose log deviation is f. That is about the log of ``typical_std``."""

    name, link = "log_scale", "own"

    def __init__(self, typical_std: float) -> None:
        self.typical_std = typical_std

    def scale(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return y.new_tensor(math.log(self.typical_std)), y.new_tensor(1.0)

    def distribution(self, f: Tensor, values: Values) -> Distribution:
        return dist.Normal(torch.zeros_like(f), f.exp(), validate_args=False)

    def as_regression(self, y: Tensor) -> Tensor:
        return (y.abs() + 0.02 * self.typical_std).log() + 0.5

    def derivatives(
        self, f: Tensor, y: Tensor, values: Values, weight: Tensor | float
    ) -> tuple[Tensor, Tensor, Tensor]:
        squares = y.square() * (-2 * f).exp()
        total = -(weight * (f + 0.5 * squares + 0.5 * math.log(2 * math.pi))).sum()
        return total, weight * (squares - 1), (2 * weight * squares)[None]


class Own(Likelihood):
    """The user's function from f to a distribution. It may sample parameters of its own."""

    name, link = "own", "own"

    def __init__(self, function: Callable[[Tensor], Distribution]) -> None:
        self.function = function

    def sample(self, sites: Mapping[str, Site], like: Tensor) -> Values:
        seen = _Record()
        with seen:
            made = self.function(like.new_zeros(1))
        if not isinstance(made, Distribution):
            raise TypeError(f"The likelihood must return a Pyro distribution; it returned {type(made).__name__}.")
        return seen.values

    def distribution(self, f: Tensor, values: Values) -> Distribution:
        # Its sites were sampled once for this run, and outside the plate over the rows.
        with PYRO_LOCK, poutine.block(hide_types=["sample", "observe"]), poutine.condition(data=dict(values)):
            return self.function(f)

    def as_regression(self, y: Tensor) -> Tensor:
        return (y - y.mean()) / spread(y)

    def derivatives(
        self, f: Tensor, y: Tensor, values: Values, weight: Tensor | float
    ) -> tuple[Tensor, Tensor, Tensor]:
        def log_likelihood(f: Tensor) -> Tensor:
            return self.distribution(f, values).log_prob(y)

        plain = _derivatives_of(log_likelihood, f, weight)
        if plain[2].any() or not plain[0].isfinite():
            return plain
        return _derivatives_of(partial(_with_round_corners, log_likelihood, y), f, weight)


def _derivatives_of(
    log_likelihood: Callable[[Tensor], Tensor], f: Tensor, weight: Tensor | float
) -> tuple[Tensor, Tensor, Tensor]:
    """The total, the slope (1, n) and the curvature (1, 1, n) of a log likelihood with a term for each row."""
    keep = torch.is_grad_enabled()
    with torch.enable_grad():
        f = f if f.requires_grad else f.detach().requires_grad_()
        total = (weight * log_likelihood(f[0])).sum()
        (slope,) = torch.autograd.grad(total, f, create_graph=True)
        (second,) = torch.autograd.grad((slope + 0 * f).sum(), f, create_graph=keep)
    return (total, slope, -second[None]) if keep else (total.detach(), slope.detach(), -second[None])


def _with_round_corners(log_likelihood: Callable[[Tensor], Tensor], y: Tensor, f: Tensor) -> Tensor:
    """One that is made of straight pieces, as Laplace's is, averaged over f ± a little.

    All its curvature lies in its corners, where autograd sees none, so the data would seem to tell nothing. The
    average is over a fixed lattice, and so is smooth in f.
    """
    far = (y - f).abs().max().detach() + spread(y)
    bend = (2 * log_likelihood(y) - log_likelihood(y - far) - log_likelihood(y + far)).mean() / far
    if not 0 < bend < math.inf:
        raise ValueError("This likelihood has no curvature in f, which MAP needs. Use inference='nuts'.")
    step = _ROUNDING / bend
    place = (f - y) / step
    nodes = place.detach().round() + torch.arange(-6, 7, device=f.device)[:, None]
    return ((-0.5 * (nodes - place).square()).softmax(0) * log_likelihood(y + step * nodes)).sum(0)


class _Record(Messenger):
    def __init__(self) -> None:
        super().__init__()
        self.values: Values = {}

    def _pyro_post_sample(self, msg: Message) -> None:
        self.values[str(msg["name"])] = cast(Tensor, msg["value"])


LIKELIHOODS = {kind.name: kind for kind in (Gaussian, StudentT, Poisson, NegativeBinomial, Bernoulli, Categorical)}


def find_likelihood(likelihood: LikelihoodLike | Likelihood, noise: str = "constant") -> Likelihood:
    if one_of("noise", noise, ("constant", "varying")) == "varying":
        if find_likelihood(likelihood).name != Gaussian.name:
            raise ValueError("noise='varying' needs the Gaussian likelihood.")
        return VaryingGaussian()
    if isinstance(likelihood, Likelihood):
        return likelihood
    if isinstance(likelihood, type) and issubclass(likelihood, Distribution):
        raise TypeError("likelihood must be a name, or a function of f, such as lambda f: dist.Laplace(f, 0.1).")
    if callable(likelihood):
        return Own(cast(Callable, likelihood))
    name = likelihood.replace("-", "_") if isinstance(likelihood, str) else likelihood
    return LIKELIHOODS[one_of("likelihood", name, LIKELIHOODS)]()


def _require_whole(y: Tensor, largest: float, wanted: str) -> None:
    wrong = ((y < 0) | (y > largest) | (y != y.round())).nonzero()
    if len(wrong):
        row = int(wrong[0, 0])
        raise ValueError(f"This likelihood needs y to be {wanted}; row {row} (counting from 0) has {y[row]:g}.")


def _arrays(*values: Tensor) -> list[np.ndarray]:
    return [each.cpu().numpy() for each in values]
