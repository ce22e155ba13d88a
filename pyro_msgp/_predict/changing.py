"""A posterior in other units, or after more rows."""

from dataclasses import replace

import torch
from torch import Tensor

from .._core.dataset import Dataset
from .._core.parameter import Values
from .._core.units import Units
from .._families.sines import BACKGROUND
from .._objectives.likelihoods import Contaminated
from .._rkhs.basis import CENTERS
from .._rkhs.features import INTERCEPT, WEIGHTS, by_output, solve_transposed
from .posterior import Posterior
from .predictive import Predictive


def in_users_units(posterior: Posterior, units: Units) -> Posterior:
    """A posterior that was found in standard ones."""
    posterior = _moved(posterior, units.rounded_positions(posterior.draws, posterior.parameters))
    tril, floor, likelihood, declared = (
        posterior.precision_tril,
        posterior.floor,
        posterior.likelihood,
        posterior.parameters,
    )
    if (outliers := likelihood.outliers) is not None:
        unit = float(units.y.unit)
        likelihood = Contaminated(replace(outliers, mean=unit * outliers.mean, std=unit * outliers.std))
    if posterior.background is not None:
        declared |= {f"{BACKGROUND}.{p.name}": p for p in posterior.background.kernel.declared_parameters()}
    return replace(
        posterior,
        likelihood=likelihood,
        draws=units.users(posterior.draws, declared),
        spread=units.x.unit * posterior.spread,
        precision_tril=None if tril is None else tril / units.y.unit,
        floor=floor and floor.in_users_units(units),
        background=posterior.background and posterior.background.in_users_units(units),
        laplace=posterior.laplace and posterior.laplace.in_users_units(units),
    )


def _moved(posterior: Posterior, positions: Values) -> Posterior:
    """Onto centers that a large offset has rounded.

    Weights can be large and cancel, so keeping them would change the function. Keeping the whitened ones does not.
    """
    draws = posterior.draws | positions
    changes = (
        (draws[prefix + CENTERS.name] - part.centers).abs() / part.sigma.sqrt()
        for prefix, _, part in posterior.parts()
    )
    if all((change <= 1e-12).all() for change in changes):
        return posterior
    family, weights, tril = posterior.family, [], posterior.precision_tril
    # Not ``groups``, which would keep the m × m factors of every draw.
    for (old, part), (new, _) in zip(
        family.feature_maps(posterior.draws), family.feature_maps(draws), strict=True
    ):
        weights.append(new.unwhiten(by_output(part[WEIGHTS.name]) @ old.precision_tril))
    if tril is not None:
        blocks = tril.unflatten(0, (weights[0].shape[1], -1)).clone()
        m = weights[0].shape[2]
        blocks[:, :m] = new.precision_tril @ old.whiten(blocks[:, :m])
        tril = blocks.flatten(0, 1)
    return replace(
        posterior, draws=draws | {WEIGHTS.name: torch.cat(weights).view_as(posterior.weights)}, precision_tril=tril
    )


@torch.no_grad()
def updated(posterior: Posterior, data: Dataset) -> Posterior:
    """With more rows in the weights. The earlier posterior is their prior; whitening by it keeps every digit."""
    ((feature_map, draws),), weights = posterior.groups, posterior.collapsed_weights
    assert weights is not None
    tril = weights.precision_tril
    information, pull = torch.diag(torch.ones_like(tril[0])), torch.zeros_like(tril[0])
    background = posterior.background

    def take_in(rows: Tensor, sign: int) -> None:
        white = torch.linalg.solve_triangular(tril, rows[:-1], upper=False)
        information.add_(white @ white.mT, alpha=sign)
        pull.add_(white @ rows[-1], alpha=sign)

    # Under a background the rows are not independent, so the earlier ones go out, and all come in together.
    for chunk in data.chunks(len(tril), tril.device) if background is None else [data.to(tril.device)]:
        known = posterior.known_variance if chunk.known_std is None else chunk.known_std.square()
        variance = (Predictive(posterior).fitted_noise(chunk.X)[0] + known).expand(len(chunk))
        left = chunk.y - posterior.without_background.latent(chunk.X)
        if outliers := posterior.likelihood.outliers:
            left = left + outliers.share * outliers.mean
        if posterior.objective == "fitc":
            variance = variance + feature_map.residuals(chunk.X)[0]
        if background is None:
            take_in(torch.cat([weights.design(chunk.X), left[None]]) / variance.sqrt(), 1)
        else:
            take_in(
                background.factor.whiten(torch.cat([weights.design(background.X), background.residuals[None]])), -1
            )
            background = background.extended(chunk.X, left, variance)
            design = weights.design(background.X)
            take_in(background.factor.whiten(torch.cat([design, background.residuals[None]])), 1)

    factor = torch.linalg.cholesky(information)
    step, m = solve_transposed(tril, torch.cholesky_solve(pull[:, None], factor)[:, 0]), posterior.n_basis
    moved = {WEIGHTS.name: posterior.weights + step[:m], INTERCEPT.name: posterior.intercept + step[m:].sum()}
    background = background and background.leaving(background.residuals - step @ design)
    return replace(posterior, draws=draws | moved, precision_tril=tril @ factor, background=background)
