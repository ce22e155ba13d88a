"""A posterior as the arrays of the NumPy predictor."""

import numpy as np
import torch
from torch import Tensor

from .._inference.posterior import Posterior
from .._math.family import by_output
from .._numpy.formulas import Formulas


@torch.no_grad()
def formulas_of(posterior: Posterior, link: str) -> Formulas:
    draws, spans = posterior.draws, [span for span, _ in posterior.groups]
    precisions = [span.basis._gaussian_precision() for span in spans]
    if precisions[0] is None or link == "own" or not posterior.family.kernel._is_stationary:
        what = "a likelihood of your own" if link == "own" else f"{posterior.family}"
        raise ValueError(
            f"A model with {what} cannot be exported: that needs Gaussian basis functions, a stationary kernel "
            "and a built-in likelihood. Use save and load instead."
        )
    weights, count = by_output(draws["weights"]).mT, posterior.n_draws
    noise = posterior.noise_scale * posterior.noise_variances() if link == "identity" else weights.new_zeros(count)
    arrays = {
        "centers": draws["centers"],
        "precision": torch.cat(precisions),  # type: ignore[arg-type]
        "weights": posterior.sharpness * weights,
        "intercept": posterior.sharpness * draws["intercept"].reshape(count, -1),
        "noise_variance": noise,
    }
    m, scale = weights.shape[1], posterior.sharpness**2 * posterior.function_scale
    if posterior.precision_tril is not None:
        root = scale**0.5 * posterior.contrast_roots.flatten(0, 1).mT
        arrays["weight_root"] = torch.nn.functional.pad(root, (0, 0, 0, m + 1 - len(root)))
    if posterior.objective != "evidence":
        identity = torch.diag(weights.new_ones(m))
        arrays["residual_root"] = scale**0.5 * torch.cat([span.whiten(identity).mT for span in spans])
        arrays["prior_variance"] = scale * draws["variance"]
    remoteness = posterior.remoteness
    floor = None if remoteness is None else {name: _array(value) for name, value in vars(remoteness).items()}
    return Formulas(link, floor=floor, **{name: _array(value) for name, value in arrays.items()})


def _array(values: Tensor) -> np.ndarray:
    return values.cpu().numpy().copy()
