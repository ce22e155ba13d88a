"""Prediction from draws of one function, without the training rows."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._core.cells import median
from .._core.dataset import Dataset, row_chunks
from .._core.inputs import read_inputs
from .._core.parameter import Parameter, Values, with_prefix, without_prefix
from .._families.sums import SumFamily
from .._objectives.likelihoods import NOISE_STD, Gaussian, Likelihood
from .._rkhs.basis import CENTERS, SIGMA
from .._rkhs.family import Family
from .._rkhs.features import INTERCEPT, WEIGHT_PARAMETERS, WEIGHTS, FeatureMap, by_output
from .._rkhs.kernel import LENGTHSCALE, kind_of
from .._runtime.arviz_data import Axis
from .._runtime.checks import Names, as_table
from .._runtime.encoding import Encoding
from .background import Background, Kriging
from .basis_laplace import BasisLaplace
from .floor import VarianceFloor
from .further import further_at, further_parameters
from .kernel_laplace import KernelLaplace

N_BASIS, LOG_POSTERIOR = "n_basis", "log_posterior"
"""Among draws that differ in their number of basis functions. Those beyond it have no weight."""


class Moments(NamedTuple):
    """Each is (n,), or (k, n) for k outputs."""

    mean: Tensor
    variance: Tensor
    """Of the function, without the floor."""
    noise: Tensor


class Component(NamedTuple):
    """For a group of draws: the mean and the variance of f within each, and their scalar sites."""

    mean: Tensor
    variance: Tensor
    values: Values


@dataclass(frozen=True)
class Posterior:
    """A mixture over draws. For a MAP fit there is one draw, whose collapsed weights keep their covariance."""

    family: Family
    draws: Values
    feature_names: Names
    spread: Tensor
    """The standard deviation of each input."""
    likelihood: Likelihood = field(default_factory=Gaussian)
    objective: str = "evidence"
    precision_tril: Tensor | None = None
    """Of each function's weights and then its intercept, if that was integrated out."""
    output_names: Sequence[object] | None = None
    plates: tuple[int, ...] = ()
    """The sizes of any plates over independent functions. Each draw of the model is then so many draws here."""
    function_scale: float = 1.0
    """This and the rest change predictions alone; see "Error bars" in docs/method.md."""
    noise_scale: float = 1.0
    offset: Tensor | float = 0.0
    """Added to the sharpened log odds: () or (k,)."""
    floor: VarianceFloor | None = None
    laplace: BasisLaplace | KernelLaplace | None = None
    further: dict[str, Family] = field(default_factory=dict)
    """Of the likelihood's ``functions``, whose draws are among the others."""
    encoding: Encoding | None = None
    """If it was fitted to a table. All else here is about the encoded columns."""
    background: Background | None = None
    extent: tuple[float, float] | None = None
    """For one input: its least and greatest training value."""
    known_variance: Tensor | float = 0.0
    """The known noise, if all training rows had the same. A new observation is then taken to have it too."""

    @property
    def parameters(self) -> dict[str, Parameter]:
        return (
            self.family.parameters
            | further_parameters(self.further)
            | {parameter.name: parameter for parameter in self.likelihood.parameters}
        )

    @property
    def centers(self) -> Tensor:
        """(draws, m, d)"""
        return self.draws[CENTERS.name]

    @property
    def sigma(self) -> Tensor:
        """(draws, m, d)"""
        return self.draws[SIGMA.name]

    @property
    def weights(self) -> Tensor:
        """(draws, m), or (draws, k, m) for k outputs."""
        return self.draws[WEIGHTS.name]

    @property
    def intercept(self) -> Tensor:
        """(draws,) or (draws, k)"""
        return self.draws[INTERCEPT.name]

    @property
    def n_draws(self) -> int:
        return len(self.weights)

    @property
    def n_basis(self) -> int:
        return self.weights.shape[-1]

    @property
    def n_features(self) -> int:
        return len(self.spread)

    @property
    def device(self) -> torch.device:
        return self.weights.device

    @property
    def prior_variance(self) -> Tensor:
        """(draws,)"""
        return self.family.kernel_at(self.draws).variance

    @property
    def further_functions(self) -> dict[str, "Posterior"]:
        return {
            name: Posterior(family, without_prefix(self.draws, f"{name}."), self.feature_names, self.spread)
            for name, family in self.further.items()
        }

    @property
    def varies(self) -> bool:
        """Whether its draws differ in their number of basis functions."""
        return N_BASIS in self.draws

    def parts(self) -> list[tuple[str, list[int], "Posterior"]]:
        """Itself; or of a sum, each part that has centers, with its prefix and the columns that it reads.

        Where a basis function multiplies a series, its weight is the root of the sum of their squares.
        """
        family, found = self.family, []
        if not isinstance(family, SumFamily):
            return [("", list(range(self.n_features)), self)]
        spans = family.spans(self.draws)
        for name, places in family.places(self.draws).items():
            for label in (label for label in places if label in family.located):
                own, columns = family.own(label, self.draws), family.columns(label)
                count = own[CENTERS.name].shape[1]
                weights = self.weights[..., spans[name]].unflatten(-1, (count, -1 if count else 1))
                own |= {WEIGHTS.name: weights[..., 0] if weights.shape[-1] == 1 else weights.norm(dim=-1)}
                own |= {INTERCEPT.name: self.intercept}
                names = self.feature_names and tuple(self.feature_names[j] for j in columns)
                found.append(
                    (
                        family.prefix(label),
                        columns,
                        Posterior(family.parts[label], own, names, self.spread[columns]),
                    )
                )
        return found

    def narrowest(self, measure: Callable[["Posterior"], Tensor]) -> Tensor:
        """For each input, the least of what is measured on each of the ``parts``; inf if none reads it."""
        least = torch.full_like(self.spread, math.inf)
        for _, columns, part in (each for each in self.parts() if each[2].n_basis):
            least[columns] = least[columns].minimum(measure(part))
        return least

    def summands(self, X: Tensor) -> Values:
        """The posterior mean of each, without the intercept."""
        family = self.family
        spans = (
            family.spans(self.draws) if isinstance(family, SumFamily) else {kind_of(family.kernel): slice(None)}
        )
        sums = dict.fromkeys(spans, X.new_zeros(()))
        for feature_map, draws in self.groups:
            values, weights = feature_map.values(X), draws[WEIGHTS.name][:, None]
            sums = {
                name: sums[name] + (weights[..., span] @ values[:, span]).sum((0, 1))
                for name, span in spans.items()
            }
        found = {name: total / self.n_draws for name, total in sums.items()}
        return found if self.background is None else found | {"background": self.background.mean(X)}

    @property
    def without_background(self) -> "Posterior":
        """The intercept and the bases."""
        return replace(self, background=None)

    @property
    def sharpness(self) -> float:
        """What multiplies f. A class is chosen by f plus logistic noise, so less noise is the same as more f."""
        return self.noise_scale**-0.5 if self.likelihood.has_classes else 1.0

    @cached_property
    def groups(self) -> list[tuple[FeatureMap, Values]]:
        return list(self.family.feature_maps(self.draws))

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name in self.__dataclass_fields__}

    def read(self, X: ArrayLike) -> Tensor:
        """Rows as a model takes them, or a table with its gaps filled. A tensor is encoded already."""
        if (
            self.encoding is not None
            and not isinstance(X, Tensor)
            and not (self.encoding.is_plain and as_table(X) is None)
        ):
            X = self.encoding.filled(self.encoding.read(X, "The fit"))
        return read_inputs(X, self.n_features, self.feature_names)

    def draw(self, index: int) -> Values:
        return {name: value[index] for name, value in self.draws.items()}

    def apart(self, name: str) -> dict[str, "Posterior"]:
        """Each function of its ``plates``, under a name such as "f[0]"."""
        names = [f"{name}{list(index)}" if index else name for index in np.ndindex(self.plates)]
        parts = [{key: value[k :: len(names)] for key, value in self.draws.items()} for k in range(len(names))]
        return {name: replace(self, draws=draws, plates=()) for name, draws in zip(names, parts, strict=True)}

    @property
    def used(self) -> Tensor:
        """(draws, m): which basis functions are more than padding."""
        counts = self.draws.get(N_BASIS, self.weights.new_full((self.n_draws,), self.n_basis))
        return torch.arange(self.n_basis, device=counts.device) < counts[:, None]

    def typical_draw(self) -> tuple[int, int]:
        """Where it ``varies``: the most probable draw of the commonest size, and that size."""
        counts = self.draws[N_BASIS]
        commonest = int(counts.cpu().long().bincount().argmax())
        scores = self.draws.get(LOG_POSTERIOR, counts)
        return int(torch.where(counts == commonest, scores, -math.inf).argmax()), commonest

    def labelled(self) -> "Posterior":
        """Draws in which a basis function's number means something, and which are the whole function.

        That is all of them or, if their number varies, the ``typical_draw``.
        """
        if not self.varies:
            return self
        best, count = self.typical_draw()
        draws = {name: value[best : best + 1] for name, value in self.draws.items() if name in self.parameters}
        draws |= {
            p.name: median(self.draws[p.name])[None] for p in self.likelihood.parameters if p.name in self.draws
        }
        return replace(self, draws=self.family.select(draws, list(range(count)), dim=1))

    def thinned(self, most: int) -> "Posterior":
        step = math.ceil(self.n_draws / most)
        return (
            self if step == 1 else replace(self, draws={name: value[::step] for name, value in self.draws.items()})
        )

    def to(self, device: torch.device) -> "Posterior":
        """For one that has only draws."""

        def moved(family: Family) -> Family:
            return family.with_kernel(
                {name: value.to(device) for name, value in family.kernel.get_params().items()}
            )

        draws = {name: value.to(device) for name, value in self.draws.items()}
        further = {name: moved(family) for name, family in self.further.items()}
        return replace(
            self, family=moved(self.family), draws=draws, spread=self.spread.to(device), further=further
        )

    def medians(self, hidden: bool = False) -> dict[str, np.ndarray]:
        """Of the parameters that are shown, or of the ``hidden`` ones too, in the ``labelled`` draws."""
        draws = self.labelled().draws
        shown = (
            name for name, parameter in self.parameters.items() if (hidden or parameter.shown) and name in draws
        )
        return {name: np.median(draws[name].cpu().numpy(), axis=0) for name in shown}

    def deviations(self) -> Values:
        """Of the centers and of σᵢ, where those have labels and anything is known of their spread."""
        if self.laplace is not None:
            return {name: self.function_scale**0.5 * value for name, value in self.laplace.deviations().items()}
        names = [prefix + p.name for prefix, _, _ in self.parts() for p in (CENTERS, SIGMA)]
        return {name: self.draws[name].std(0) for name in names if self.labelled().n_draws > 1}

    def width_deviation(self) -> Tensor:
        """For each draw, the mean of (σᵢ − σ)² with the inputs standardized."""
        squares = [
            ((part.sigma - part.draws[LENGTHSCALE.name][:, None].square()) / part.spread.square())
            .square()
            .flatten(1)
            for _, _, part in self.parts()
        ]
        return torch.cat(squares, 1).mean(1).nan_to_num(0) if squares else self.weights.new_zeros(self.n_draws)

    def axes(self) -> dict[str, tuple[Axis, ...]]:
        """Each parameter's dimensions and their coordinates."""
        features = self.feature_names or range(self.n_features)
        known: dict[str, Axis] = {name: (name, features) for name in ("feature", "other_feature")}
        known["basis"] = "basis", range(self.n_basis)
        for parameter in self.family.kernel_parameters:
            sizes = self.family.kernel.get_params()[parameter.name].shape
            known |= {axis: (axis, range(size)) for axis, size in zip(parameter.own_axes, sizes, strict=False)}
        if self.weights.ndim == 3:
            known["output"] = self.likelihood.output_dim, self.output_names or range(self.weights.shape[1])
        axes = {
            name: tuple(known[axis] for axis in p.axes if axis in known) for name, p in self.parameters.items()
        }
        if isinstance(self.family, SumFamily):
            # Each part has its own "basis", and the weights of all lie along another dimension.
            axes = {
                p.name: tuple(("weight", at) if dim == "basis" else (dim, at) for dim, at in axes[p.name])
                for p in WEIGHT_PARAMETERS
            }
            for label, family in self.family.parts.items():
                own, columns = self.family.own(label, self.draws), self.family.columns(label)
                known["feature"], known["other_feature"] = (
                    (dim, [features[j] for j in columns]) for dim in ("feature", "other_feature")
                )
                known["basis"] = "basis", range(own[CENTERS.name].shape[1])
                shaping = (p for p in family.parameters.values() if p not in WEIGHT_PARAMETERS)
                axes |= {
                    self.family.prefix(label) + p.name: tuple(known[axis] for axis in p.axes) for p in shaping
                }
        for name, function in self.further_functions.items():
            axes |= with_prefix(function.axes(), f"{name}.")
        return axes

    def in_chunks(self, function: Callable[[Tensor], Tensor], X: Tensor) -> Tensor:
        """``function`` of the rows, a few at a time, so that memory grows with neither rows nor draws."""
        like, result = self.weights, None
        for rows in self._chunks(len(X)):
            part = function(X[rows].to(like))
            result = part.new_empty(*part.shape[:-1], len(X)) if result is None else result
            result[..., rows] = part
        assert result is not None
        return result

    def latent(self, X: Tensor) -> Tensor:
        """The posterior mean of intercept + f."""
        bases = sum(self.values(feature_map, draws, X).sum(0) for feature_map, draws in self.groups) / self.n_draws
        return bases + (0 if self.background is None else self.background.mean(X))  # type: ignore[return-value]

    def each_draw(self, X: Tensor) -> Tensor:
        """intercept + f: (draws, n), or (draws, k, n)."""
        bases = torch.cat([self.values(feature_map, draws, X) for feature_map, draws in self.groups])
        return bases if self.background is None else bases + self.background.mean(X)

    def mean(self, X: Tensor) -> Tensor:
        """The posterior mean of y."""
        return self.latent(X) if self.likelihood.link == "identity" else self.moments(X).mean

    def moments(self, X: Tensor) -> Moments:
        return self.moments_given(self._components(X))

    def moments_of(self, data: Dataset) -> Moments:
        """At its rows, with their exposure."""
        parts = (data[rows].to(self.device) for rows in self._chunks(len(data)))
        found = [torch.stack(self.moments_given(_exposed(self._components(part.X), part))) for part in parts]
        return Moments(*torch.cat(found, -1))

    def components(self, X: Tensor) -> list[Component]:
        """Before any calibration."""
        return list(self._components(X))

    def moments_given(self, components: Iterable[Component]) -> Moments:
        """From the spread between the draws, and the mean variance within one."""
        shift, sums = None, self.weights.new_zeros(())
        for component in components:
            level, spread, noise = torch.broadcast_tensors(*self.likelihood.moments(*self.calibrated(component)))
            if self.likelihood.link == "own" and self.function_scale != 1:
                # Wider error bars must not move the mean.
                level = self.likelihood.moments(*component)[0]
            shift = level[0].detach() if shift is None else shift
            sums = sums + torch.stack([level - shift, (level - shift).square() + spread, noise]).sum(1)
        first, second, noise = sums / self.n_draws
        variance = (second - first.square()).clamp(min=0) if self.n_draws > 1 else spread[0]
        return Moments(shift + first, variance, self.noise_scale * noise + self.known_variance)

    def mean_and_std(self, X: Tensor, include_noise: bool) -> Tensor:
        moments = self.moments(X)
        variance = moments.variance + self.shortfall(X, moments) + (moments.noise if include_noise else 0)
        return torch.stack([moments.mean, variance.sqrt()])

    def shortfall(self, X: Tensor, moments: Moments) -> Tensor:
        """What the function's variance lacks of the floor, away from the data."""
        if self.floor is None:
            return torch.zeros_like(moments.variance)
        return (self.floor(X, moments.mean) - moments.variance).clamp(min=0)

    def log_density(self, data: Dataset) -> Tensor:
        """log p(y | x) for each row."""
        chunks = (data[part].to(self.device) for part in self._chunks(len(data)))
        return torch.cat([self.log_density_given(chunk, self.components(chunk.X)) for chunk in chunks])

    def calibrated(self, component: Component) -> Component:
        offset = self.offset[..., None] if isinstance(self.offset, Tensor) else self.offset
        variance = self.sharpness**2 * self.function_scale * component.variance
        return Component(self.sharpness * component.mean + offset, variance, component.values)

    def values(self, feature_map: FeatureMap, draws: Values, X: Tensor) -> Tensor:
        """intercept + f for a group of draws: (draws, n), or (draws, k, n)."""
        values = feature_map.evaluate_outputs(by_output(draws[WEIGHTS.name]), X)
        return values.view(*draws[INTERCEPT.name].shape, len(X)) + draws[INTERCEPT.name][..., None]

    def scalars(self, draws: Values, X: Tensor | None = None) -> Values:
        """The draws' scalar sites as columns, and the noise at each row of ``X``. A kernel machine has none."""
        found = {NOISE_STD.name: draws[WEIGHTS.name].new_zeros(len(draws[WEIGHTS.name]))} | draws
        found = {key: value[:, None] for key, value in found.items() if value.ndim == 1}
        return found if X is None else self.likelihood.at_rows(found, further_at(self.further, draws, X))

    def noise_variances(self, X: Tensor | None = None) -> Tensor:
        """(draws, n), or (draws, 1) if it is constant or there are no rows. The noise must not depend on f."""
        zeros = self.weights.new_zeros(self.n_draws, 1)
        return self.likelihood.moments(zeros, zeros, self.scalars(self.draws, X))[2]

    def new_noise(self, X: Tensor | None = None) -> Tensor:
        """The same for a new observation, with all that widens it."""
        return self.noise_scale * self.noise_variances(X) + self.known_variance

    def white_design(self, X: Tensor, kriging: Kriging | None = None) -> Tensor:
        """B (k, p, n), such that the collapsed weights give function j the covariance BⱼᵀBⱼ."""
        assert self.precision_tril is not None
        k = by_output(self.weights).shape[1]
        design = self.design(X)
        if self.background is not None:
            # The background makes up for most of any change in the weights.
            design = design - (kriging or self.background.kriging(X))(self._design_at_rows)
            design = self.background.weight_scale**0.5 * design
        if k == 1:
            return torch.linalg.solve_triangular(self.precision_tril, design, upper=False)[None]
        return self.contrast_roots @ design

    def design(self, X: Tensor) -> Tensor:
        """(p, n): what one function's collapsed weights and intercept multiply."""
        assert self.precision_tril is not None
        design = torch.cat([self.groups[0][0].values(X)[0], X.new_ones(1, len(X))])
        return design[: len(self.precision_tril) // by_output(self.weights).shape[1]]

    @cached_property
    def _design_at_rows(self) -> Tensor:
        assert self.background is not None
        return self.design(self.background.X).detach()

    @property
    def contrast_roots(self) -> Tensor:
        """(k, p, p/k). Only differences between the outputs matter, so their common part is taken out."""
        assert self.precision_tril is not None
        identity = torch.diag(torch.ones_like(self.precision_tril[0]))
        inverse = torch.linalg.solve_triangular(self.precision_tril, identity, upper=False)
        roots = inverse.unflatten(1, (k := by_output(self.weights).shape[1], len(inverse) // k)).transpose(0, 1)
        return roots - roots.mean(0) if len(roots) > 1 else roots

    def log_density_given(self, data: Dataset, components: list[Component]) -> Tensor:
        X, y, likelihood = data.X, data.y, self.likelihood
        if likelihood.has_classes:
            p = self.moments_given(components).mean
            p = torch.stack([1 - p, p]) if p.ndim == 1 else p
            return p.gather(0, y.long()[None])[0].clamp(min=1e-300).log()
        identity = likelihood.link == "identity" and self.floor is not None
        extra, parts = self.shortfall(X, self.moments_given(components)) if identity else 0.0, []
        for mean, variance, values in map(self.calibrated, _exposed(components, data)):
            if likelihood.name == "gaussian":
                known = self.known_variance if data.known_std is None else data.known_std.square()
                total = variance + extra + self.noise_scale * values[NOISE_STD.name].square() + known
                terms = likelihood.distribution(mean, {NOISE_STD.name: total.sqrt()}).log_prob(y)
            else:
                terms = likelihood.log_predictive(mean, variance + extra, y, values)
            parts.append(terms.logsumexp(0))
        return torch.stack(parts).logsumexp(0) - math.log(self.n_draws)

    def _components(self, X: Tensor) -> Iterator[Component]:
        for feature_map, draws in self.groups:
            mean = self.values(feature_map, draws, X)
            variance = torch.zeros_like(mean)
            if self.objective != "evidence":
                # These objectives stand for the exact GP, which also varies outside the span of the basis.
                residual = feature_map.residual_variance(X, feature_map.features(X))
                variance = variance + (residual[:, None] if mean.ndim == 3 else residual)
            kriging = None
            if self.background is not None:
                kriging = self.background.kriging(X)
                mean, variance = mean + kriging(self.background.residuals), variance + kriging.variance
            if self.precision_tril is not None:
                variance = variance + self.white_design(X, kriging).square().sum(1)
            if self.laplace is not None:
                variance = variance + self.laplace.variance(X)
            yield Component(mean, variance, self.scalars(draws, X))

    @property
    def numbers_for_a_row(self) -> int:
        """How many a prediction holds at once."""
        rows = 0 if self.background is None else self.background.n_neighbors or len(self.background.X)
        return rows + self.groups[0][1][WEIGHTS.name].numel()

    def _chunks(self, n_rows: int) -> Iterator[slice]:
        return row_chunks(n_rows, self.numbers_for_a_row, self.device)


def _exposed(components: Iterable[Component], data: Dataset) -> Iterator[Component]:
    return (each._replace(mean=each.mean + data.log_exposure) for each in components)
