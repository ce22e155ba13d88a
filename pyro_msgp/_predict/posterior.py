"""The draws of one function, with all that predicting from them needs. ``Predictive`` does the predicting."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._core.cells import median
from .._core.dataset import row_chunks
from .._core.inputs import read_inputs
from .._core.parameter import Parameter, Values, without_prefix
from .._families.sines import BACKGROUND
from .._objectives.likelihoods import Gaussian, Likelihood
from .._rkhs.basis import CENTERS, SIGMA
from .._rkhs.family import Family, Part, Term
from .._rkhs.features import INTERCEPT, WEIGHTS, FeatureMap, by_output
from .._runtime.checks import Names, as_table
from .._runtime.encoding import Encoding
from .background import Background
from .basis_laplace import BasisLaplace
from .floor import VarianceFloor
from .further import further_parameters
from .kernel_laplace import KernelLaplace
from .variance import Kriged, Residual, Rivals, Tuning, VariancePart, Weights

N_BASIS, LOG_POSTERIOR = "n_basis", "log_posterior"
"""Among draws that differ in their number of basis functions. Those beyond it have no weight."""

_KRIGED_DRAWS = 200
"""That predict, if each factors its own background. Their mean is off by a fourteenth of its deviation."""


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
    def further_noise(self) -> Tensor | float:
        """The variance that a new observation has besides that of the fitted noise."""
        return self.known_variance + (self.likelihood.outliers.variance if self.likelihood.outliers else 0.0)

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

    @cached_property
    def terms(self) -> list[Term]:
        return self.family.terms(self.draws)

    def parts(self) -> list[tuple[str, list[int], "Posterior"]]:
        """The posterior of each part that has centers, with its prefix and the columns that it reads."""
        return [
            (part.prefix, part.columns, self if part.family is self.family else self._of_part(term, part))
            for term in self.terms
            for part in term.parts
            if part.has_centers
        ]

    def _of_part(self, term: Term, part: Part) -> "Posterior":
        """Where a basis function multiplies a series, its weight is the root of the sum of their squares."""
        draws = without_prefix(self.draws, part.prefix)
        count = draws[CENTERS.name].shape[1]
        weights = self.weights[..., term.span].unflatten(-1, (count, -1 if count else 1))
        draws[WEIGHTS.name] = weights[..., 0] if weights.shape[-1] == 1 else weights.norm(dim=-1)
        draws[INTERCEPT.name] = self.intercept
        names = self.feature_names and tuple(self.feature_names[j] for j in part.columns)
        return Posterior(part.family, draws, names, self.spread[part.columns])

    @property
    def bases(self) -> "Posterior":
        """Its one part with centers, without any trend and background. For one that ``varies``, there is one."""
        return replace(self.parts()[0][2], output_names=self.output_names) if len(self.terms) > 1 else self

    @property
    def sines(self) -> Term | None:
        """Its background, if that is a term of the model."""
        return next((term for term in self.terms if term.name == BACKGROUND), None)

    def narrowest(self, measure: Callable[["Posterior"], Tensor]) -> Tensor:
        """For each input, the least of what is measured on each of the ``parts``; inf if none reads it."""
        least = torch.full_like(self.spread, math.inf)
        for _, columns, part in (each for each in self.parts() if each[2].n_basis):
            least[columns] = least[columns].minimum(measure(part))
        return least

    def summands(self, X: Tensor) -> Values:
        """The posterior mean of each term, and of any background."""
        if self.for_predicting is not self:
            return self.for_predicting.summands(X)
        means = {term.name: X.new_zeros(()) for term in self.terms}
        for feature_map, draws in self.groups:
            values, weights = feature_map.values(X), draws[WEIGHTS.name][:, None] / self.n_draws
            for name, span, _, _ in self.terms:
                means[name] = means[name] + (weights[..., span] @ values[:, span]).sum((0, 1))
        if self.background is not None:
            means[BACKGROUND] = torch.stack([each.mean(X) for each in self.backgrounds() if each]).mean(0)
        return means

    @property
    def without_background(self) -> "Posterior":
        """The intercept, the bases and any trend. One that is only sines stays as it is."""
        if self.sines is None or len(self.terms) == 1:
            return replace(self, background=None)
        draws = {name: value for name, value in self.draws.items() if not name.startswith(f"{BACKGROUND}.")}
        draws[WEIGHTS.name] = self.weights[..., : self.sines.span.start]
        family = self.family.without_background()
        return replace(self, family=family, draws=draws, precision_tril=None, laplace=None)

    @property
    def without_bases(self) -> "Posterior":
        """The intercept, any series and any background."""
        weights = self.weights.clone()
        for term in self.terms:
            if any(part.has_centers for part in term.parts):
                weights[..., term.span] = 0
        return replace(self, draws=self.draws | {WEIGHTS.name: weights})

    @cached_property
    def groups(self) -> list[tuple[FeatureMap, Values]]:
        if not self.samples_background:
            return list(self.family.feature_maps(self.draws))
        draws = ({name: value[k : k + 1] for name, value in self.draws.items()} for k in range(self.n_draws))
        return [(self.family.feature_map(each), each) for each in draws]

    @property
    def samples_background(self) -> bool:
        """Whether each draw has a background of its own, and so is one of the ``groups``."""
        return self.background is not None and self.background.noise_shares is not None

    @cached_property
    def for_predicting(self) -> "Posterior":
        return self.thinned(_KRIGED_DRAWS) if self.samples_background else self

    def backgrounds(self) -> Iterator[Background | None]:
        """For each of the ``groups``. Their factors are too large to keep."""
        for feature_map, draws in self.groups:
            if self.background is None or not self.samples_background:
                yield self.background
            else:
                explained = self.values(feature_map, draws, self.background.X)[0]
                yield self.background.given({name: value[0] for name, value in draws.items()}, explained)

    def one_draw(self, number: Tensor) -> "Posterior":
        """With that draw's own background."""
        draw = self.picked(number[None])
        return replace(draw, background=next(draw.backgrounds()))

    @cached_property
    def collapsed_weights(self) -> Weights | None:
        if self.precision_tril is None:
            return None
        return Weights(self.precision_tril, self.groups[0][0], by_output(self.weights).shape[1], self.background)

    @cached_property
    def variance_parts(self) -> list[VariancePart]:
        """What makes f vary within one draw, as the model has it."""
        parts: list[VariancePart] = []
        if self.objective != "evidence":
            parts.append(Residual())
        if self.background is not None:
            parts += [Kriged(self.background), *([Rivals(self.background)] if self.background.rivals else [])]
        if self.collapsed_weights is not None:
            parts.append(self.collapsed_weights)
        if self.laplace is not None:
            parts.append(Tuning(self.laplace))
        return parts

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
        """(draws, m): which of the ``bases`` are more than padding."""
        m = self.centers.shape[1]
        counts = self.draws.get(N_BASIS, self.weights.new_full((self.n_draws,), m))
        return torch.arange(m, device=counts.device) < counts[:, None]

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

    def picked(self, numbers: Tensor) -> "Posterior":
        """With these of its draws. A single one is repeated without being copied."""
        if self.n_draws == 1:
            draws = {name: value.expand(len(numbers), *value.shape[1:]) for name, value in self.draws.items()}
            return replace(self, draws=draws)
        return replace(self, draws={name: value[numbers] for name, value in self.draws.items()})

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

    def in_chunks(self, function: Callable[[Tensor], Tensor], X: Tensor) -> Tensor:
        """``function`` of the rows, a few at a time, so that memory grows with neither rows nor draws."""
        like, result = self.weights, None
        for rows in self.row_chunks(len(X)):
            part = function(X[rows].to(like))
            result = part.new_empty(*part.shape[:-1], len(X)) if result is None else result
            result[..., rows] = part
        assert result is not None
        return result

    def latent(self, X: Tensor) -> Tensor:
        """The posterior mean of intercept + f."""
        posterior = self.for_predicting
        return sum(each.sum(0) for each in posterior.by_group(X)) / posterior.n_draws  # type: ignore[return-value]

    def each_draw(self, X: Tensor) -> Tensor:
        """intercept + f: (draws, n), or (draws, k, n)."""
        return torch.cat(list(self.by_group(X)))

    def by_group(self, X: Tensor) -> Iterator[Tensor]:
        for (feature_map, draws), background in zip(self.groups, self.backgrounds(), strict=True):
            bases = self.values(feature_map, draws, X)
            yield bases if background is None else bases + background.mean(X)

    def values(self, feature_map: FeatureMap, draws: Values, X: Tensor) -> Tensor:
        """intercept + f for a group of draws: (draws, n), or (draws, k, n)."""
        values = feature_map.evaluate_outputs(by_output(draws[WEIGHTS.name]), X)
        return values.view(*draws[INTERCEPT.name].shape, len(X)) + draws[INTERCEPT.name][..., None]

    @property
    def numbers_for_a_row(self) -> int:
        """How many a prediction holds at once."""
        rows = 0 if self.background is None else self.background.n_neighbors or len(self.background.X)
        return rows + self.groups[0][1][WEIGHTS.name].numel()

    def row_chunks(self, n_rows: int) -> Iterator[slice]:
        return row_chunks(n_rows, self.numbers_for_a_row, self.device)
