"""A posterior as the arrays of the NumPy predictor."""

import numpy as np
import torch
from torch import Tensor

from .._rkhs.features import by_output
from .._rkhs.kernel import VARIANCE
from .._runtime.formulas import Formulas
from .posterior import Posterior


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
    return Formulas(link, floor=floor, **{name: _array(value) for name, value in arrays.items()})


def _array(values: Tensor) -> np.ndarray:
    return values.cpu().numpy().copy()
