"""A regression posterior at many points at once: its covariance, samples, and whole functions."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._core.inputs import read_inputs
from .._rkhs.features import INTERCEPT, WEIGHTS
from .posterior import Posterior

MAX_JOINT = 5000
"""The limit on points for a covariance matrix, and on distinct points for joint samples."""
MAX_SAMPLED = 10**8
_WAVES = 256


def joint_covariance(posterior: Posterior, X: Tensor) -> Tensor:
    """Of intercept + f. Its diagonal is the variance that ``predict`` gives."""
    _check_size(len(X))
    mean, total = posterior.latent(X), _beyond_weights(posterior, X)
    for feature_map, draws in posterior.groups:
        deviations = posterior.values(feature_map, draws, X) - mean
        total += deviations.mT @ deviations / posterior.n_draws
        if posterior.precision_tril is not None:
            white = posterior.white_design(feature_map, X)[0]
            total += posterior.function_scale * white.mT @ white
    return total


def sample_values(posterior: Posterior, X: Tensor, count: int) -> tuple[Tensor, Posterior]:
    """Joint draws (count, n) of intercept + f, and the parameters behind each."""
    if count * len(X) > MAX_SAMPLED:
        raise ValueError(f"n_samples × rows may be at most {MAX_SAMPLED:,}. Take fewer, or use sample_functions.")
    X, place = X.unique(dim=0, return_inverse=True)
    _check_size(len(X))
    chosen = choose_draws(posterior, count)
    values = torch.cat([chosen.values(feature_map, draws, X) for feature_map, draws in chosen.groups])
    rest = _beyond_weights(posterior, X)
    used = rest.diagonal() > 0
    variances, directions = torch.linalg.eigh(rest[used][:, used])
    white = torch.randn(count, len(variances), dtype=X.dtype, device=X.device)
    values[:, used] += white * variances.clamp(min=0).sqrt() @ directions.mT
    return values[:, place], chosen


def choose_draws(posterior: Posterior, count: int) -> Posterior:
    """Draws at random, with the collapsed weights of a MAP fit drawn too."""
    device = posterior.centers.device
    picks = torch.randperm(max(count, posterior.n_draws), device=device)[:count] % posterior.n_draws
    draws = {
        name: value[picks] if posterior.n_draws > 1 else value.expand(count, *value.shape[1:])
        for name, value in posterior.draws.items()
    }
    tril = posterior.precision_tril
    if tril is not None:
        white = torch.randn(count, len(tril), dtype=tril.dtype, device=device)
        offsets = posterior.function_scale**0.5 * torch.linalg.solve_triangular(
            tril, white, upper=False, left=False
        )
        offsets, m = offsets.view(*draws[INTERCEPT.name].shape, -1), posterior.n_basis
        draws[WEIGHTS.name] = draws[WEIGHTS.name] + offsets[..., :m]
        draws[INTERCEPT.name] = draws[INTERCEPT.name] + offsets[..., m:].sum(-1)
    return replace(posterior, draws=draws, precision_tril=None)


@dataclass(frozen=True, repr=False)
class SampledFunction:
    """One draw of intercept + f. Rows (n, d) give (n,): an array, or for a tensor a differentiable tensor."""

    posterior: Posterior
    draw: Posterior
    frequencies: Tensor
    phases: Tensor

    def __call__(self, X: ArrayLike) -> Tensor | np.ndarray:
        rows = read_inputs(X, self.posterior.n_features, self.posterior.feature_names)
        values = self.posterior.in_chunks(self._at, rows)
        return values.to(rows) if isinstance(X, Tensor) else values.cpu().numpy()

    def _at(self, X: Tensor) -> Tensor:
        posterior = self.posterior
        variance = posterior.shortfall(X, posterior.moments(X).variance)
        if posterior.objective != "evidence":
            variance = variance + posterior.function_scale * self.draw.groups[0][0].residuals(X)[0]
        # Random waves stand for what lies beyond the basis, with the right variance at each point.
        origin = self.draw.centers[0, 0]
        waves = ((X - origin) @ self.frequencies + self.phases).cos().sum(-1) * math.sqrt(2 / _WAVES)
        return self.draw.latent(X) + (variance + torch.finfo(X.dtype).tiny).sqrt() * waves


def sample_functions(posterior: Posterior, count: int) -> list[SampledFunction]:
    chosen, functions = choose_draws(posterior, count), []
    for k in range(count):
        draw = replace(chosen, draws={name: value[k : k + 1] for name, value in chosen.draws.items()})
        scale = posterior.floor.lengthscale if posterior.floor else draw.sigma[0].mean(0).sqrt()
        frequencies = torch.randn(len(scale), _WAVES, dtype=scale.dtype, device=scale.device) / scale[:, None]
        functions.append(
            SampledFunction(posterior, draw, frequencies, 2 * math.pi * torch.rand_like(frequencies[0]))
        )
    return functions


def _beyond_weights(posterior: Posterior, X: Tensor) -> Tensor:
    """The covariance that the weights do not carry: K − Q, and what is added away from the data."""
    total = X.new_zeros(len(X), len(X))
    if posterior.objective != "evidence":
        for k in range(posterior.n_draws):
            feature_map = posterior.family.feature_map(posterior.draw(k))
            features = feature_map.features(X)
            total += (
                posterior.function_scale / posterior.n_draws * (feature_map.kernel(X) - features.mT @ features)
            )
    if posterior.floor is not None and posterior.likelihood.link == "identity":
        std = posterior.in_chunks(lambda x: posterior.shortfall(x, posterior.moments(x).variance), X).sqrt()
        total += std[:, None] * posterior.floor.correlation(X, X) * std
    return total


def _check_size(n_points: int) -> None:
    if n_points > MAX_JOINT:
        raise ValueError(
            f"A joint distribution may have at most {MAX_JOINT:,} points, not {n_points:,}. sample_functions "
            "gives draws that take any number."
        )
