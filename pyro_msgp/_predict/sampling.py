"""Draws from the predictive distribution: at some rows, or as whole functions."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.linalg import lapack
from torch import Tensor

from .._core.dataset import row_chunks
from .._objectives.likelihoods import Component
from .._rkhs.features import INTERCEPT, WEIGHTS
from .._runtime.memory import require_room
from .posterior import Posterior
from .predictive import Predictive
from .variance import WAVES, Function, LowRankPart, Reach


def sample_targets(posterior: Posterior, X: Tensor, count: int, include_noise: bool, offset: Tensor) -> Tensor:
    """Joint draws (n, count) of y, or of its mean, for f + ``offset``. Nothing but the result has that size."""
    require_room(5 * count * (len(X) + posterior.n_basis), n_samples=count, rows=len(X))
    posterior, (X, place) = posterior.for_predicting, X.unique(dim=0, return_inverse=True)
    predictive, likelihood = Predictive(posterior), posterior.likelihood
    covariance = predictive.covariance_within(X[None], predictive.parts)[0]
    # Only the correlations are taken from it, since each draw has a variance of its own.
    root, floor_variance = _root(covariance), predictive.floor_variance(X)
    root = root / (root.norm(dim=0) + 1e-300)
    picks, result = _picks(posterior, count), X.new_empty(len(place), count)
    every = (
        _joined(list(predictive.components(X))) if posterior.n_draws == 1 or posterior.samples_background else None
    )

    for part in row_chunks(count, max(len(place), posterior.n_basis * len(X)), X.device):
        chosen = every or _joined(list(Predictive(posterior.picked(picks[part])).components(X)))
        if posterior.samples_background:
            values = {name: value[picks[part]] for name, value in chosen.values.items()}
            chosen = Component(chosen.mean[picks[part]], chosen.variance[picks[part]], values)
        mean, variance, values = predictive.observed(chosen, floor_variance, 0.0)
        normal = torch.randn_like(root.new_empty(len(picks[part]), len(root))) @ root
        f = likelihood.from_standard(normal, mean, variance)
        values = {name: value[:, place] if value.shape[1] == len(X) else value for name, value in values.items()}
        given = likelihood.distribution(f[:, place] + offset, values)
        result[:, part] = (given.sample() if include_noise else given.mean).mT
    return result


def draws_of_the_mean(posterior: Posterior, X: Tensor, count: int) -> Tensor:
    """Joint draws of E[y | f]: (count, n), or (count, k, n) for the probabilities of k classes."""
    if not posterior.likelihood.has_classes:
        return sample_targets(posterior, X, count, False, X.new_zeros(())).mT.contiguous()
    predictive, f = Predictive(posterior), posterior.picked(_picks(posterior, count)).each_draw(X)
    f = predictive.calibrated(Component(f, 0 * f, {})).mean
    for part, scale in predictive.parts:
        if isinstance(part, LowRankPart):
            # It alone ties the classes together.
            white = part.white(next(predictive.points(X))[0])
            change = torch.einsum("cp,kpn->ckn", torch.randn_like(white.new_empty(count, white.shape[1])), white)
        else:
            root = _root(predictive.covariance_within(X[None], [(part, 1.0)])[0])
            change = torch.randn_like(f.new_empty(*f.shape[:-1], len(root))) @ root
        f = f + scale**0.5 * change.view_as(f)
    return posterior.likelihood.moments(f, 0 * f, {})[0]


def with_drawn_weights(posterior: Posterior, count: int) -> Posterior:
    """So many of its draws at random, in which the weights that a MAP fit has integrated out are drawn too."""
    chosen = posterior.picked(_picks(posterior, count))
    draws = dict(chosen.draws)
    if (weights := posterior.collapsed_weights) is not None:
        changes = posterior.function_scale**0.5 * weights.changes(count)
        changes = changes.view(*chosen.intercept.shape, changes.shape[1] // weights.n_outputs)
        draws[WEIGHTS.name] = chosen.weights + changes[..., : posterior.n_basis]
        draws[INTERCEPT.name] = chosen.intercept + changes[..., posterior.n_basis :].sum(-1)
    return replace(posterior, draws=draws, precision_tril=None, laplace=None, background=None)


@dataclass(frozen=True, repr=False)
class SampledFunction:
    """One draw of intercept + f. Rows (n, d) give (n,): an array, or for a tensor a differentiable tensor."""

    predictive: Predictive
    draw: Posterior
    """The draw of the fit that it varies around."""
    changes: list[tuple[Function, float]]
    """One for each part of the variance, with the factor on that."""

    def __call__(self, X: ArrayLike) -> Tensor | np.ndarray:
        rows = self.draw.read(X)
        values = self.draw.in_chunks(self._at, rows)
        return values.to(rows) if isinstance(X, Tensor) else values.cpu().numpy()

    def _at(self, X: Tensor) -> Tensor:
        predictive, likelihood = self.predictive, self.draw.likelihood
        change = sum((scale**0.5 * function(X) for function, scale in self.changes), X.new_zeros(len(X)))
        if not likelihood.has_counts:
            return self.draw.latent(X) + change
        (component,), floor_variance = Predictive(self.draw).components(X), predictive.floor_variance(X)
        normal = change / (predictive.scale * component.variance + floor_variance + 1e-300).sqrt()
        mean, variance, _ = predictive.observed(component, floor_variance, 0.0)
        return likelihood.from_standard(normal, mean, variance)[0]


def sample_functions(posterior: Posterior, count: int) -> list[SampledFunction]:
    require_room(count * (posterior.n_features + 1) * (WAVES + 5 * posterior.n_basis), n_samples=count)
    predictive, functions = Predictive(posterior), []
    for pick in _picks(posterior, count):
        draw = posterior if posterior.n_draws == 1 else posterior.one_draw(pick)
        lengthscale = draw.narrowest(lambda part: part.sigma[0].mean(0).sqrt())
        origin = draw.narrowest(lambda part: part.centers[0, 0]).nan_to_num(posinf=0)
        reach = Reach(origin, lengthscale if posterior.floor is None else posterior.floor.lengthscale)
        parts = (Predictive(draw) if posterior.samples_background else predictive).parts
        changes = [(part.draw(draw.groups[0][0], reach), scale) for part, scale in parts]
        functions.append(SampledFunction(predictive, draw, changes))
    return functions


def _picks(posterior: Posterior, count: int) -> Tensor:
    """The numbers of so many draws, with as few repeats as can be."""
    return torch.randperm(max(count, posterior.n_draws), device=posterior.device)[:count] % posterior.n_draws


def _joined(components: list[Component]) -> Component:
    means, variances, values = zip(*components, strict=True)
    joined = {name: torch.cat([each[name] for each in values]) for name in values[0]}
    return Component(torch.cat(means), torch.cat(variances), joined)


def _root(covariance: Tensor) -> Tensor:
    """R (rank, n) with RᵀR = ``covariance``, which is overwritten. It is singular, so the factorization pivots."""
    upper, pivots, rank, _ = lapack.dpstrf(covariance.cpu().numpy().T, overwrite_a=True)
    return torch.from_numpy(np.triu(upper[:rank])[:, pivots.argsort()]).to(covariance)
