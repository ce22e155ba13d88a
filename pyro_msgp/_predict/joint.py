"""A regression posterior at many points at once: its covariance, samples, and whole functions."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.linalg import lapack
from torch import Tensor

from .._core.dataset import row_chunks
from .._families.background import BackgroundKernel
from .._objectives.likelihoods import NOISE_STD
from .._rkhs.features import INTERCEPT, WEIGHTS
from .._runtime.memory import require_room
from .posterior import Component, Moments, Posterior

MAX_JOINT = 5000
"""The limit on points for a covariance matrix, and on distinct points for joint samples."""
_WAVES = 256


def joint_covariance(posterior: Posterior, X: Tensor) -> Tensor:
    """Of intercept + f. Its diagonal is the variance that ``predict`` gives."""
    _check_size(len(X))
    mean, total = posterior.without_background.latent(X), _beyond_weights(posterior, X)
    for feature_map, draws in posterior.groups:
        deviations = posterior.values(feature_map, draws, X) - mean
        total.addmm_(deviations.mT, deviations, alpha=1 / posterior.n_draws)
        if posterior.precision_tril is not None:
            white = posterior.white_design(X)[0]
            total.addmm_(white.mT, white, alpha=posterior.function_scale)
    return total


def batched_covariance(posterior: Posterior, X: Tensor) -> tuple[Tensor, Tensor]:
    """The mean (b, q) and ``joint_covariance`` (b, q, q) of many small sets of rows. It can be differentiated."""
    rows, scale = X.flatten(0, 1), posterior.function_scale

    def products(white: Tensor) -> Tensor:
        white = white.reshape(-1, *X.shape[:2]).transpose(0, 1)
        return white.mT @ white

    draws = posterior.each_draw(rows)
    total = products(draws - draws.mean(0)) / posterior.n_draws
    if posterior.precision_tril is not None:
        total = total + scale * products(posterior.white_design(rows))
    if posterior.background is not None:
        total = total + scale * posterior.background.covariance(X)
    if posterior.laplace is not None:
        total = total + scale * products(torch.cat(list(posterior.laplace.white(rows)), 1))
    for k in range(posterior.n_draws if posterior.objective != "evidence" else 0):
        feature_map = posterior.family.feature_map(posterior.draw(k))
        total = total + scale / posterior.n_draws * (feature_map.kernel(X) - products(feature_map.features(rows)))

    mean = draws.mean(0)
    if posterior.floor is not None:
        own = Moments(mean, total.diagonal(dim1=1, dim2=2).flatten(), mean)
        std = (posterior.shortfall(rows, own) + torch.finfo(X.dtype).tiny).sqrt().view(X.shape[:2])
        total = total + std[..., None] * posterior.floor.correlation(X, X) * std[:, None]
    return mean.view(X.shape[:2]), total


def sample_targets(posterior: Posterior, X: Tensor, count: int, include_noise: bool, offset: Tensor) -> Tensor:
    """Joint draws (n, count) of y, or of its mean, for f + ``offset``. Nothing but the result has that size."""
    require_room(5 * count * (len(X) + posterior.n_basis), n_samples=count, rows=len(X))
    X, place = X.unique(dim=0, return_inverse=True)
    _check_size(len(X))
    likelihood, result = posterior.likelihood, X.new_empty(len(place), count)
    if posterior.background is None:
        root, chosen, shift = _root(_beyond_weights(posterior, X)), choose_draws(posterior, count), 0 * X[:, 0]
    else:
        # The weights and the background depend on each other, so they are drawn as one normal.
        bases = replace(posterior, background=None, precision_tril=None)
        root, chosen, shift = (
            _root(joint_covariance(posterior, X)),
            choose_draws(bases, count),
            posterior.background.mean(X),
        )
    normal = posterior.precision_tril is not None and posterior.calibrated(*posterior.components(X))
    for part in row_chunks(count, max(len(place), posterior.n_basis * len(X)), X.device):
        some = replace(chosen, draws={name: value[part] for name, value in chosen.draws.items()})
        f = some.each_draw(X) + shift
        f += torch.randn(len(f), len(root), dtype=X.dtype, device=X.device) @ root
        f = likelihood.from_normal(f, normal.mean, normal.variance) if normal else f
        values = some.scalars(some.draws, X[place])
        values[NOISE_STD.name] = (
            posterior.noise_scale * values[NOISE_STD.name].square() + posterior.known_variance
        ).sqrt()
        given = likelihood.distribution(f[:, place] + offset, values)
        result[:, part] = (given.sample() if include_noise else given.mean).mT
    return result


def draws_of_the_mean(posterior: Posterior, X: Tensor, count: int) -> Tensor:
    """Joint draws of E[y | f]: (count, n), or (count, k, n) for the probabilities of k classes."""
    if not posterior.likelihood.has_classes:
        return sample_targets(posterior, X, count, False, X.new_zeros(())).mT.contiguous()
    f, root = choose_draws(posterior, count).each_draw(X), _root(_beyond_weights(posterior, X))
    f += torch.randn(*f.shape[:-1], len(root), dtype=X.dtype, device=X.device) @ root
    return posterior.likelihood.moments(*posterior.calibrated(Component(f, 0 * f, {})))[0]


def _root(covariance: Tensor) -> Tensor:
    """R (rank, n) with RᵀR = ``covariance``, which is overwritten. It is singular, so the factorization pivots."""
    upper, pivots, rank, _ = lapack.dpstrf(covariance.cpu().numpy().T, overwrite_a=True)
    return torch.from_numpy(np.triu(upper[:rank])[:, pivots.argsort()]).to(covariance)


def choose_draws(posterior: Posterior, count: int) -> Posterior:
    """Draws of the bases at random, with the collapsed weights of a MAP fit drawn too."""
    device = posterior.device
    picks = torch.randperm(max(count, posterior.n_draws), device=device)[:count] % posterior.n_draws
    draws = {
        name: value[picks] if posterior.n_draws > 1 else value.expand(count, *value.shape[1:])
        for name, value in posterior.draws.items()
    }
    tril = posterior.precision_tril
    if tril is not None:
        white = torch.randn(count, len(tril), dtype=tril.dtype, device=device)
        widening = posterior.background.weight_scale if posterior.background else 1.0
        offsets = (posterior.function_scale * widening) ** 0.5 * torch.linalg.solve_triangular(
            tril, white, upper=False, left=False
        )
        offsets, m = (
            offsets.view(*draws[INTERCEPT.name].shape, len(tril) // draws[INTERCEPT.name][0].numel()),
            posterior.n_basis,
        )
        draws[WEIGHTS.name] = draws[WEIGHTS.name] + offsets[..., :m]
        draws[INTERCEPT.name] = draws[INTERCEPT.name] + offsets[..., m:].sum(-1)
    return replace(posterior, draws=draws, precision_tril=None, laplace=None, background=None)


@dataclass(frozen=True, repr=False)
class SampledFunction:
    """One draw of intercept + f. Rows (n, d) give (n,): an array, or for a tensor a differentiable tensor."""

    posterior: Posterior
    draw: Posterior
    origin: Tensor
    frequencies: Tensor
    phases: Tensor
    change: Tensor
    """Of the basis, whitened."""
    background: Callable[[Tensor], Tensor] | None = None

    def __call__(self, X: ArrayLike) -> Tensor | np.ndarray:
        rows = self.posterior.read(X)
        values = self.posterior.in_chunks(self._at, rows)
        return values.to(rows) if isinstance(X, Tensor) else values.cpu().numpy()

    def _at(self, X: Tensor) -> Tensor:
        if self.background is not None:
            return self.draw.latent(X) + self.background(X)
        posterior = self.posterior
        variance = posterior.shortfall(X, posterior.moments(X))
        if posterior.objective != "evidence":
            variance = variance + posterior.function_scale * self.draw.groups[0][0].residuals(X)[0]
        # Random waves stand for what lies beyond the basis, with the right variance at each point.
        waves = ((X - self.origin) @ self.frequencies + self.phases).cos().sum(-1) * math.sqrt(2 / _WAVES)
        moved = (
            0
            if posterior.laplace is None
            else torch.cat([self.change @ white for white in posterior.laplace.white(X)])
        )
        return self.draw.latent(X) + moved + (variance + torch.finfo(X.dtype).tiny).sqrt() * waves


def sample_functions(posterior: Posterior, count: int) -> list[SampledFunction]:
    require_room(count * (posterior.n_features + 1) * (_WAVES + 5 * posterior.n_basis), n_samples=count)
    chosen, functions = choose_draws(posterior, count), []
    for k in range(count):
        draw = replace(chosen, draws={name: value[k : k + 1] for name, value in chosen.draws.items()})
        scale = (
            posterior.floor.lengthscale
            if posterior.floor
            else draw.narrowest(lambda part: part.sigma[0].mean(0).sqrt())
        )
        origin = draw.narrowest(lambda part: part.centers[0, 0]).nan_to_num(posinf=0)
        frequencies = torch.randn(len(scale), _WAVES, dtype=scale.dtype, device=scale.device) / scale[:, None]
        phases = 2 * math.pi * torch.rand_like(frequencies[0])
        change = torch.randn_like(scale.new_empty(posterior.laplace.size if posterior.laplace else 0))
        background = _background_draw(posterior, draw) if posterior.background else None
        functions.append(
            SampledFunction(
                posterior, draw, origin, frequencies, phases, posterior.function_scale**0.5 * change, background
            )
        )
    return functions


def _background_draw(posterior: Posterior, bases: Posterior) -> Callable[[Tensor], Tensor]:
    """Given a draw of the ``bases``: a draw from the prior, moved to agree with the rows (Matheron's rule)."""
    background, scale = posterior.background, posterior.function_scale**0.5
    assert background is not None
    kernel, rows = background.kernel, background.rows.embedded
    d, nu = kernel._coordinates(rows).shape[1], getattr(kernel, "nu", math.inf)
    parts = [(kernel.variance, nu, 1.0)]
    if getattr(kernel, "wide_variance", 0) > 0:
        parts.append((kernel.wide_variance, 0.5, kernel.wide_ratio))  # type: ignore[attr-defined]
    count, like = 4 * _WAVES, rows.new_empty(4 * _WAVES)
    frequencies = torch.cat([_frequencies(d, like, each) / ratio for _, each, ratio in parts], 1)
    heights = torch.cat([(2 * variance / count).sqrt().expand(count) for variance, _, _ in parts])
    phases = 2 * math.pi * torch.rand_like(heights)
    effects, origin = torch.randn_like(rows[0, d:]), rows[0]

    def prior(embedded: Tensor) -> Tensor:
        waves = (kernel._coordinates(embedded - origin) @ frequencies + phases).cos()
        return scale * (waves @ heights + embedded[:, d:] @ effects)

    nugget = kernel._nugget(rows) if isinstance(kernel, BackgroundKernel) else 0
    noise = scale * (background.noise + nugget).sqrt() * torch.randn_like(background.noise)
    moved = bases.latent(background.X) - posterior.without_background.latent(background.X)
    seen = torch.cat([prior(part) for part in rows.split(2048)])
    mean = background.leaving(background.residuals - moved - seen - noise).mean
    return lambda X: prior(kernel._embed(X)) + mean(X)


def _frequencies(d: int, like: Tensor, nu: float) -> Tensor:
    """(d, len(like)). A Matérn kernel's have Student's distribution."""
    normal = torch.randn_like(like.expand(d, -1))
    return (
        normal
        if nu == math.inf
        else normal / torch.distributions.Gamma(like.new_tensor(nu), nu).sample(like.shape).sqrt()
    )


def _beyond_weights(posterior: Posterior, X: Tensor) -> Tensor:
    """The covariance that the weights do not carry: K − Q, any background's, Laplace's, and the floor's."""
    total, chunks = X.new_zeros(len(X), len(X)), [slice(k, k + 256) for k in range(0, len(X), 256)]
    for k in range(posterior.n_draws if posterior.objective != "evidence" else 0):
        feature_map = posterior.family.feature_map(posterior.draw(k))
        features, share = feature_map.features(X), posterior.function_scale / posterior.n_draws
        for rows in chunks:
            total[rows] += share * (feature_map.kernel(X[rows], X) - features[:, rows].mT @ features)
    if posterior.background is not None:
        total += posterior.function_scale * posterior.background.covariance(X)
    if posterior.laplace is not None:
        white = torch.cat(list(posterior.laplace.white(X)), 1)
        total.addmm_(white.mT, white, alpha=posterior.function_scale)
    if posterior.floor is not None and posterior.likelihood.link == "identity":
        std = posterior.in_chunks(lambda x: posterior.shortfall(x, posterior.moments(x)), X).sqrt()
        for rows in chunks:
            total[rows] += std[rows, None] * posterior.floor.correlation(X[rows], X) * std
    return total


def _check_size(n_points: int) -> None:
    if n_points > MAX_JOINT:
        raise ValueError(
            f"A joint distribution may have at most {MAX_JOINT:,} points, not {n_points:,}. sample_functions "
            "gives draws that take any number."
        )
