"""What the draws say of a function's parameters: their medians, their spread and their dimensions."""

import numpy as np
import torch
from torch import Tensor

from .._core.cells import median
from .._core.parameter import Values, with_prefix, without_prefix
from .._rkhs.basis import CENTERS, SIGMA
from .._rkhs.features import WEIGHT_PARAMETERS
from .._rkhs.kernel import LENGTHSCALE, Kernel
from .._runtime.arviz_data import Axis
from .posterior import Posterior


def medians_of(posterior: Posterior, hidden: bool = False) -> dict[str, np.ndarray]:
    """Of the parameters that are shown, or of the ``hidden`` ones too, in the ``labelled`` draws."""
    draws = posterior.labelled().draws
    shown = (
        name for name, parameter in posterior.parameters.items() if (hidden or parameter.shown) and name in draws
    )
    return {name: np.median(draws[name].cpu().numpy(), axis=0) for name in shown}


def deviations_of(posterior: Posterior) -> Values:
    """Of the centers and of σᵢ, where those have labels and anything is known of their spread."""
    if posterior.laplace is not None:
        return {
            name: posterior.function_scale**0.5 * value for name, value in posterior.laplace.deviations().items()
        }
    names = [prefix + p.name for prefix, _, _ in posterior.parts() for p in (CENTERS, SIGMA)]
    return {name: posterior.draws[name].std(0) for name in names if posterior.labelled().n_draws > 1}


def width_deviation(posterior: Posterior) -> Tensor:
    """For each draw, the mean of (σᵢ − σ)² with the inputs standardized."""
    squares = [
        ((part.sigma - part.draws[LENGTHSCALE.name][:, None].square()) / part.spread.square()).square().flatten(1)
        for _, _, part in posterior.parts()
    ]
    return (
        torch.cat(squares, 1).mean(1).nan_to_num(0) if squares else posterior.weights.new_zeros(posterior.n_draws)
    )


def parameter_axes(posterior: Posterior) -> dict[str, tuple[Axis, ...]]:
    """Each parameter's dimensions and their coordinates."""
    family, features = posterior.family, posterior.feature_names or range(posterior.n_features)
    known: dict[str, Axis] = {"basis": (family.weights_dim, range(posterior.n_basis))}
    if posterior.weights.ndim == 3:
        known["output"] = (
            posterior.likelihood.output_dim,
            posterior.output_names or range(posterior.weights.shape[1]),
        )
    axes = {
        p.name: tuple(known[axis] for axis in p.axes if axis in known)
        for p in (*WEIGHT_PARAMETERS, *posterior.likelihood.parameters)
    }
    for part in (part for term in posterior.terms for part in term.parts):
        read = [features[j] for j in part.columns]
        known |= {dim: (dim, read) for dim in ("feature", "other_feature")}
        known["basis"] = "basis", range(posterior.draws[part.prefix + CENTERS.name].shape[1])
        for p in part.family.kernel_parameters:
            sizes = part.family.kernel.get_params()[p.name].shape
            known |= {axis: (axis, range(size)) for axis, size in zip(p.own_axes, sizes, strict=False)}
        shaping = (p for p in part.family.parameters.values() if p not in WEIGHT_PARAMETERS)
        axes |= {part.prefix + p.name: tuple(known[axis] for axis in p.axes) for p in shaping}
    for name, function in posterior.further_functions.items():
        axes |= with_prefix(parameter_axes(function), f"{name}.")
    return axes


def count_bases(posterior: Posterior) -> int:
    """The number of its basis functions, without the sines of a background."""
    return posterior.n_basis if posterior.sines is None else posterior.sines.span.start


def background_kernel(posterior: Posterior) -> Kernel | None:
    """The fitted kernel of its background, at the medians of its draws."""
    if posterior.sines is None:
        return posterior.background.kernel if posterior.background else None
    (part,) = posterior.sines.parts
    medians = {name: median(value) for name, value in without_prefix(posterior.draws, part.prefix).items()}
    return part.family.kernel_at(medians).without_series()
