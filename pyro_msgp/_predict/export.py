"""A posterior as the arrays of the NumPy predictor."""

from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from .._core.parameter import Values
from .._objectives.linearized import NUDGE
from .._rkhs.features import by_output
from .._rkhs.kernel import VARIANCE
from .._runtime.formulas import Formulas
from .basis_doubt import BasisDoubt
from .posterior import Posterior


def mean_formulas(posterior: Posterior) -> Formulas | None:
    """Those of a regression's mean alone, if it can be exported."""
    if posterior.likelihood.link != "identity" or posterior.groups[0][0].gaussian_precision() is None:
        return None
    return formulas_of(
        replace(posterior, objective="evidence", precision_tril=None, floor=None, doubt=None), "identity"
    )


@torch.no_grad()
def formulas_of(posterior: Posterior, link: str) -> Formulas:
    feature_maps = [feature_map for feature_map, _ in posterior.groups]
    precisions = [feature_map.gaussian_precision() for feature_map in feature_maps]
    if precisions[0] is None or link == "own" or not posterior.family.is_stationary:
        what = "a likelihood of your own" if link == "own" else f"{posterior.family}"
        raise ValueError(
            f"A model with {what} cannot be exported: that needs Gaussian basis functions, a stationary kernel "
            "and a built-in likelihood. Use save and load instead."
        )
    weights, count = by_output(posterior.weights).mT, posterior.n_draws
    noise = posterior.noise_scale * posterior.noise_variances() if link == "identity" else weights.new_zeros(count)
    arrays = {
        "centers": posterior.centers,
        "precision": torch.cat(precisions),  # type: ignore[arg-type]
        "weights": posterior.sharpness * weights,
        "intercept": posterior.sharpness * posterior.intercept.reshape(count, -1) + posterior.offset,
        "noise_variance": noise,
    }
    m, scale = weights.shape[1], posterior.sharpness**2 * posterior.function_scale
    if posterior.precision_tril is not None:
        root = scale**0.5 * posterior.contrast_roots.flatten(0, 1).mT
        arrays["weight_root"] = torch.nn.functional.pad(root, (0, 0, 0, m + 1 - len(root)))
    if posterior.objective != "evidence":
        identity = torch.diag(weights.new_ones(m))
        arrays["residual_root"] = scale**0.5 * torch.cat(
            [feature_map.whiten(identity).mT for feature_map in feature_maps]
        )
        arrays["prior_variance"] = scale * posterior.draws[VARIANCE.name]
    parts = vars(posterior.floor) if posterior.floor else {}
    floor = {name: _array(value) for name, value in parts.items() if value is not None} or None
    parts = _doubt(posterior.doubt, scale) if posterior.doubt else {}
    doubt = {name: _array(value) for name, value in parts.items()} or None
    return Formulas(link, floor=floor, doubt=doubt, **{name: _array(value) for name, value in arrays.items()})


def _doubt(doubt: BasisDoubt, scale: float) -> Values:
    """E(x) is linear in the products of each basis value with each pair of [z, 1], for z = (x − origin)/unit."""
    nudged = doubt.slopes.nudged
    centers, precision = nudged.basis.centers, cast(Tensor, nudged.gaussian_precision())
    (m, d), middle = centers.shape[1:], centers[0].median(0).values
    precision = precision if precision.ndim == 4 else torch.diag_embed(precision)

    # The exponent is a quadratic form in [z, 1].
    identity = torch.diag(centers.new_ones(d)).expand(*centers.shape, d)
    apart = torch.cat([identity, (middle - centers)[..., None]], -1)
    form = -0.5 * apart.mT @ precision @ apart
    first, second = pairs = form.flatten(0, 1).any(0).fill_diagonal_(True).triu().nonzero().mT
    coefficients = form[..., first, second] * (2 - (first == second).to(form))

    changes = ((coefficients[1:] - coefficients[0]) / NUDGE).transpose(0, 1) * doubt.weights[:, None, None]
    own = torch.block_diag(*changes[:, : doubt.n_own])
    jacobian = torch.cat([own, changes[:, doubt.n_own :].transpose(0, 1).flatten(1)])
    design = torch.block_diag(*((first == d) & (second == d)).to(form).expand(m, 1, -1), form.new_ones(1, 1))
    root = scale**0.5 * doubt.whiten(torch.nn.functional.pad(jacobian, (0, 1)), design).mT
    lift = torch.nn.functional.pad(identity[0, 0] / doubt.unit, (0, 1))
    shift = torch.cat([-middle, middle.new_ones(1)])
    found = {"origin": doubt.origin + 0 * middle, "lift": lift, "shift": shift, "pairs": pairs}
    return found | {"coefficients": coefficients[0].mT, "root": root}


def _array(values: Tensor) -> np.ndarray:
    return values.cpu().numpy().copy()
