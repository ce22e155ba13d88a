"""A ``MultiscaleModel`` as linear in its weights and its basis: for the optimizer, and for error bars."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.distributions import biject_to

from .._core.dataset import SAMPLE, Dataset
from .._core.parameter import Values
from .._density.density import LogDensity, differentiate
from .._model.model import MultiscaleModel
from .._objectives.gaussian_noise import prior_tril
from .._objectives.linearized import NUDGE, Slopes, information, ridged_cholesky
from .._predict.basis_laplace import BasisLaplace
from .._predict.posterior import Posterior
from .._rkhs.basis import CENTERS
from .._rkhs.features import FeatureMap, by_output
from .._rkhs.kernel import VARIANCE

MAX_PARAMETERS = 5000
"""Of the basis. The curvature costs their square in memory, and their cube in time."""


@dataclass(frozen=True)
class Linearization:
    """The model's functions, as linear in their weights and in the numbers of ``density``."""

    model: MultiscaleModel
    data: Dataset
    density: LogDensity

    @classmethod
    def of(cls, model: MultiscaleModel, data: Dataset, density: LogDensity) -> "Linearization | None":
        """None unless the basis has some parameters, not too many, and the weights are integrated out."""
        linear = cls(model, data, density)
        suits = (
            type(model) is MultiscaleModel
            and model.is_plain
            and model.collapsed
            and not (model.is_exact or density.param_names)
        )
        return linear if suits and 0 < len(linear.places) <= MAX_PARAMETERS else None

    @cached_property
    def own(self) -> Tensor:
        """(m, q): where each basis function's own parameters lie in z."""
        m = self.model.function.n_basis
        places = [self._places(name).view(m, -1) for name in self.density.blocks if self._is_own(name)]
        return torch.cat([self._places(None).view(m, 0), *places], 1)

    @cached_property
    def shared(self) -> Tensor:
        """Likewise for the others that shape the basis."""
        shaping = [
            name for name in self.density.blocks if name in self.model.function.sites and name != VARIANCE.name
        ]
        return torch.cat([self._places(None), *(self._places(name) for name in shaping if not self._is_own(name))])

    @cached_property
    def many_rows(self) -> Dataset:
        """As good as all, for a curvature."""
        return self.data.sample(max(SAMPLE, 20 * len(self.places)), 0)

    def feature_map(self, points: Tensor) -> FeatureMap:
        return self.model.function.family.feature_map(self._filled(points))

    def slopes(self, z: Tensor) -> Slopes:
        return Slopes(self.feature_map(self._nudged(z)), self.own.shape[1])

    @torch.no_grad()
    def laplace(self, z: Tensor, posterior: Posterior) -> tuple[BasisLaplace, float]:
        """For one function, at its mode; and how many of the basis's parameters the data determine."""
        tril = ridged_cholesky(self.precision(self.slopes(z), posterior, self.many_rows, torch.float64), 1e-12)
        first = posterior.n_basis + 1
        coupling = torch.linalg.solve_triangular(
            tril[:first, :first], tril[first:, :first], upper=False, left=False
        )
        root = tril[first:, first:].contiguous()
        laplace = BasisLaplace(
            posterior.family,
            self._filled(self._nudged(z)),
            self.own.shape[1],
            posterior.weights[0],
            coupling,
            root,
        )
        from_prior = torch.linalg.solve_triangular(
            root, torch.diag(self.prior_curvature[self.places].sqrt()), upper=False
        )
        return laplace, max(0.0, len(root) - float(from_prior.square().sum()))

    @torch.no_grad()
    def precision(self, slopes: Slopes, posterior: Posterior, rows: Dataset, dtype: torch.dtype) -> Tensor:
        """Of the weights, the ``own`` and the ``shared`` parameters, from ``rows`` that stand for all."""
        weights, scalars = by_output(posterior.weights)[0], posterior.draw(0)

        def roots(chunk: Dataset, values: Tensor) -> Tensor:
            f = weights @ values + posterior.intercept.view(-1, 1) + chunk.log_exposure
            return self.model.likelihood.fisher_roots(f, chunk, scalars) * math.sqrt(self.data.count / rows.count)

        total = information(slopes, weights, rows, roots, dtype)
        tril = prior_tril(posterior.groups[0][0], self.model.intercept.std_or(1e-6 * self.model.size))[0]
        linear = len(weights) * len(tril)
        total[:linear, :linear] += torch.block_diag(*[tril @ tril.mT] * len(weights)).to(dtype)
        total.diagonal()[linear:] += self.prior_curvature[self.places].to(dtype)
        return total

    @cached_property
    def places(self) -> Tensor:
        return torch.cat([self.own.flatten(), self.shared])

    @cached_property
    def prior_curvature(self) -> Tensor:
        """Its diagonal at the priors' middles. It is at least that of a normal a hundred standard units wide."""

        def log_prior(point: Tensor) -> Tensor:
            terms = (
                self.density.sites[name]["fn"].log_prob(value).sum() for name, value in self.values(point).items()
            )
            return sum(terms, 0 * point.sum())

        ahead, behind = (
            differentiate(log_prior, torch.full_like(self.density.start, step))[1] for step in (1e-2, -1e-2)
        )
        return ((behind - ahead) / 2e-2).clamp(min=1e-4)

    def _nudged(self, z: Tensor) -> Tensor:
        count = self.own.shape[1]
        nudges = z.new_zeros(1 + count + len(self.shared), len(z))
        nudges[1 : 1 + count].scatter_(1, self.own.mT, NUDGE)
        nudges[1 + count :].scatter_(1, self.shared[:, None], NUDGE)
        return z + nudges

    def _filled(self, points: Tensor) -> Values:
        values = self.model.function.filled(self.values(points))
        return values | {CENTERS.name: values[CENTERS.name].expand(len(points), -1, -1)}

    def values(self, z: Tensor) -> Values:
        """For any batch of points."""
        return {
            name: biject_to(self.density.sites[name]["fn"].support)(
                z[..., block.part].reshape(z.shape[:-1] + block.shape)
            )
            for name, block in self.density.blocks.items()
        }

    def _is_own(self, name: str) -> bool:
        return name in self.model.parameters and "basis" in self.model.parameters[name].axes

    def _places(self, name: str | None) -> Tensor:
        return torch.arange(len(self.density.start), device=self.density.start.device)[
            self.density.blocks[name].part if name else slice(0)
        ]
