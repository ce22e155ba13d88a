"""A posterior as the arrays of the NumPy predictor."""

import math
import operator
from dataclasses import replace
from functools import reduce
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from .._core.cells import median
from .._core.parameter import Values, without_prefix
from .._families.background import BackgroundKernel
from .._families.gaussian import GaussianKernel
from .._families.matern import HALF_INTEGERS
from .._families.radial import RadialMaternKernel
from .._families.series import LinearKernel
from .._objectives.kriging import ByNeighbors
from .._objectives.likelihoods import CONCENTRATION, NOISE, Gaussian
from .._objectives.linearized import NUDGE
from .._rkhs.basis import Layer
from .._rkhs.features import INTERCEPT, WEIGHTS, by_output
from .._runtime.formulas import LAYERS, Formulas
from .background import Background
from .basis_laplace import BasisLaplace
from .kernel_laplace import KernelLaplace
from .posterior import Posterior
from .predictive import Predictive


@torch.inference_mode(False)
def mean_formulas(posterior: Posterior) -> Formulas | None:
    """Those of a regression's mean alone, if it can be exported."""
    if posterior.likelihood.link != "identity" or _basis(posterior) is None:
        return None
    if (background := posterior.background) and (background.n_neighbors or not _as_own_kernel(background)):
        return None
    return formulas_of(
        replace(
            posterior,
            objective="evidence",
            precision_tril=None,
            floor=None,
            laplace=None,
            background=background and background.leaving(rivals=()),
            further={},
            likelihood=Gaussian(),
        ),
        "identity",
    )


@torch.inference_mode(False)
@torch.no_grad()
def formulas_of(posterior: Posterior, link: str) -> Formulas:
    feature_maps = [feature_map for feature_map, _ in posterior.groups]
    basis = _basis(posterior)
    if basis is None or link == "own":
        what = "a likelihood of your own" if link == "own" else f"{posterior.family}"
        raise ValueError(
            f"A model with {what} cannot be exported: that needs Gaussian basis functions, a stationary kernel "
            "and a built-in likelihood. Use save and load instead."
        )
    if posterior.background and not _as_own_kernel(posterior.background):
        raise ValueError(
            "Of backgrounds, only the default, a GaussianKernel or a RadialMaternKernel with nu 0.5, 1.5 or 2.5 "
            "can be exported, and only from a MAP fit."
        )
    weights, count = by_output(posterior.weights).mT, posterior.n_draws
    noise = weights.new_zeros(count)
    if link == "identity":
        noise = posterior.noise_scale * Predictive(posterior).fitted_noise()[:, 0]
    elif CONCENTRATION.name in posterior.draws:
        noise = 1 / posterior.draws[CONCENTRATION.name]
    arrays = {
        "centers": basis[0].centers,
        "precision": basis[0].slopes,
        "weights": Predictive(posterior).sharpness * weights,
        "intercept": Predictive(posterior).sharpness * posterior.intercept.reshape(count, -1) + posterior.offset,
        "noise_variance": noise,
    }
    prior = None
    m, scale = weights.shape[1], Predictive(posterior).scale
    if (collapsed := posterior.collapsed_weights) is not None:
        root = (scale * collapsed.widening) ** 0.5 * collapsed.contrast_roots.flatten(0, 1).mT
        # Where nothing was integrated out, it still needs a column.
        root = torch.nn.functional.pad(root, (0, int(not root.shape[1])))
        arrays["weight_root"] = torch.nn.functional.pad(root, (0, 0, 0, m + 1 - len(root)))
    if posterior.objective != "evidence":
        identity = torch.diag(weights.new_ones(m))
        arrays["residual_root"] = scale**0.5 * torch.cat(
            [feature_map.whiten(identity).mT for feature_map in feature_maps]
        )
        arrays["prior_variance"], prior = _prior(posterior, scale)
    parts = vars(posterior.floor) if posterior.floor else {}
    floor = {name: _array(value) for name, value in parts.items() if value is not None} or None
    parts = _laplace_arrays(posterior.laplace, scale) if isinstance(posterior.laplace, BasisLaplace) else {}
    laplace = {name: _array(value) for name, value in parts.items()} or None
    varying = formulas_of(posterior.further_functions[NOISE], "identity") if posterior.further else None
    others: dict[str, Any] = {
        "floor": floor,
        "doubt": laplace,
        "layers": _trees(basis[1:]),
        "prior": prior,
        "noise": varying and varying.tree(),
    }
    if isinstance(posterior.laplace, KernelLaplace):
        draws = posterior.laplace.draws
        draws = draws | {
            p.name: (scale / posterior.laplace.size) ** 0.5 * draws[p.name] for p in (WEIGHTS, INTERCEPT)
        }
        others["rivals"] = formulas_of(
            Posterior(posterior.family, draws, None, posterior.spread), "identity"
        ).tree()
    if posterior.background is not None:
        others["background"] = _background(posterior, arrays.get("weight_root"))
    if not m:
        # Empty arrays cannot be reshaped, so it gets one function without weight.
        arrays |= {name: weights.new_zeros(count, 1, posterior.n_features) for name in ("centers", "precision")}
        arrays["weights"] = weights.new_zeros(count, 1, weights.shape[-1])
        if "weight_root" in arrays:
            arrays["weight_root"] = torch.nn.functional.pad(arrays["weight_root"], (0, 0, 1, 0))
    others["known_variance"] = float(posterior.further_noise)
    every: dict[str, Any] = others | {name: _array(value) for name, value in arrays.items()}
    return Formulas(link, **every)


def _as_own_kernel(background: Background) -> BackgroundKernel | None:
    """The same kernel, in the one form that the predictor knows."""
    kernel, nu = background.kernel, getattr(background.kernel, "nu", math.inf)
    if background.noise_shares is not None:
        return None
    if isinstance(kernel, BackgroundKernel):
        return kernel
    if type(kernel) not in (GaussianKernel, RadialMaternKernel) or nu not in (*HALF_INTEGERS, math.inf):
        return None
    converted = BackgroundKernel.for_rows(background.X, [], has_curves=False)
    return converted.with_values(
        lengthscale=kernel.lengthscale.expand_as(converted.unit), variance=kernel.variance, nu=nu
    )


def _kernel_tree(background: Background) -> dict[str, Any]:
    kernel = cast(BackgroundKernel, _as_own_kernel(background))
    settings = {name: getattr(kernel, name) for name in ("nu", "has_curves", "time_column")}
    arrays = {name: _array(value) for name, value in kernel.get_params().items()}
    return arrays | settings | {"numbers": kernel.numeric_columns}


def _background(posterior: Posterior, weight_root: Tensor | None) -> dict[str, Any]:
    background = cast(Background, posterior.background)
    X = background.X
    white = X[:, :0]
    if weight_root is not None:
        white = torch.cat([posterior.groups[0][0].values(X)[0], X.new_ones(1, len(X))]).mT @ weight_root
    residuals, landmarks = torch.atleast_2d(background.residuals), None
    if isinstance(background.factor, ByNeighbors) and background.n_landmarks:
        directions, information, pulls = background.factor.landmarks
        root = torch.linalg.solve_triangular(background.rows.landmark_tril.mT, directions, upper=True)
        pulls = (pulls / (1 + information)).mT
        parts = {"root": root, "spread": 1 / (1 + information), "residuals": pulls @ residuals.mT}
        landmarks = {name: _array(each) for name, each in (parts | {"white": pulls @ white}).items()}
    return {
        "kernel": _kernel_tree(background),
        "rivals": [
            {"kernel": _kernel_tree(other), "coefficients": _array(other.coefficients[None])}
            for other in background.under_rivals
        ],
        **{name: _array(getattr(background, name)) for name in ("X", "noise")},
        "residuals": _array(residuals),
        "landmarks": landmarks,
        "groups": None if background.groups is None else _array(background.groups),
        "shared": float(background.shared),
        "n_neighbors": background.n_neighbors,
        "coefficients": None if background.n_neighbors else _array(torch.atleast_2d(background.coefficients)),
        "white": _array(white),
        "scale": posterior.function_scale,
    }


def _basis(posterior: Posterior) -> list[Layer] | None:
    """Its functions as a product of layers, the first of them Gaussian."""
    factors = posterior.family.layers(posterior.draws)
    return None if factors is None else _stacked(factors, posterior, posterior.n_basis)


def _stacked(factors: list[tuple[slice, Layer]], posterior: Posterior, count: int) -> list[Layer]:
    """Factors of some of ``count`` functions, in as few layers as will hold them. Elsewhere a layer is 1."""
    size, zeros = (posterior.n_draws, count, posterior.n_features), posterior.weights.new_zeros
    full = any(layer.slopes.ndim == 4 for _, layer in factors)

    def empty(kind: str, middle: Tensor | float) -> tuple[Layer, list[slice]]:
        slopes = zeros(size + size[-1:] * (full and kind == "gaussian"))
        return Layer(kind, zeros(size) + middle, slopes, zeros(size[:2]) + LAYERS[kind].neutral), []

    # Unread columns get a center among the data too, since the formulas expand about the centers' mean.
    middle = posterior.narrowest(lambda part: part.centers[0, 0]).nan_to_num(posinf=0)
    layers = [empty("gaussian", middle)]
    for span, (kind, centers, slopes, shape) in factors:
        if not any(layer.kind == kind and span not in taken for layer, taken in layers):
            layers.append(empty(kind, middle))
        layer, taken = next(each for each in layers if each[0].kind == kind and span not in each[1])
        taken.append(span)
        read = (slopes if slopes.ndim == 3 else slopes.diagonal(dim1=2, dim2=3)) != 0
        layer.centers[:, span], layer.shape[:, span] = torch.where(read, centers, middle), shape
        layer.slopes[:, span] = slopes if slopes.ndim == layer.slopes.ndim else torch.diag_embed(slopes)
    return [layer for layer, _ in layers]


def _prior(posterior: Posterior, scale: float) -> tuple[Tensor, dict[str, Any] | None]:
    """k(x, x): a constant, and for summands with a linear factor the weighted squares of products of lines."""
    constant = posterior.weights.new_zeros(posterior.n_draws)
    weights = torch.zeros_like(by_output(posterior.weights)[:, 0])
    for _, span, parts, _ in posterior.terms:
        kernels = [part.family.kernel_at(without_prefix(posterior.draws, part.prefix)) for part in parts]
        variance = scale * reduce(operator.mul, (kernel.variance for kernel in kernels))
        if lines := [len(part.columns) for part in parts if isinstance(part.family.kernel, LinearKernel)]:
            # Each product of lines is in as many basis functions as the other factors have.
            weights[:, span] = variance[:, None] * math.prod(lines) / (span.stop - span.start)
        else:
            constant = constant + variance
    layers = [layer for layer in _basis(posterior) or () if layer.kind == "line"]
    return constant, {"weights": _array(weights), "layers": _trees(layers)} if layers else None


def _trees(layers: list[Layer]) -> list[dict[str, Any]] | None:
    return [
        {name: each if name == "kind" else _array(each) for name, each in layer._asdict().items()}
        for layer in layers
    ] or None


def _laplace_arrays(laplace: BasisLaplace, scale: float) -> Values:
    """E(x) is linear in the products of each basis value with each pair of [z, 1], for z = (x − origin)/unit."""
    nudged = laplace.slopes.nudged
    centers, precision = nudged.basis.centers, cast(Tensor, nudged.gaussian_precision())
    (m, d), middle = centers.shape[1:], median(centers[0])
    precision = precision if precision.ndim == 4 else torch.diag_embed(precision)

    # The exponent is a quadratic form in [z, 1].
    identity = torch.diag(centers.new_ones(d)).expand(*centers.shape, d)
    apart = torch.cat([identity, (middle - centers)[..., None]], -1)
    form = -0.5 * apart.mT @ precision @ apart
    first, second = pairs = form.flatten(0, 1).any(0).fill_diagonal_(True).triu().nonzero().mT
    coefficients = form[..., first, second] * (2 - (first == second).to(form))

    changes = ((coefficients[1:] - coefficients[0]) / NUDGE).transpose(0, 1) * laplace.weights[:, None, None]
    of_each = torch.block_diag(*changes[:, : laplace.n_own])
    jacobian = torch.cat([of_each, changes[:, laplace.n_own :].transpose(0, 1).flatten(1)])
    design = torch.block_diag(*((first == d) & (second == d)).to(form).expand(m, 1, -1), form.new_ones(1, 1))
    root = scale**0.5 * laplace.whiten(torch.nn.functional.pad(jacobian, (0, 1)), design).mT
    lift = torch.nn.functional.pad(identity[0, 0] / laplace.unit, (0, 1))
    shift = torch.cat([-middle, middle.new_ones(1)])
    arrays = {"origin": laplace.origin + 0 * middle, "lift": lift, "shift": shift, "pairs": pairs}
    return arrays | {"coefficients": coefficients[0].mT, "root": root}


def _array(values: Tensor) -> np.ndarray:
    return values.cpu().numpy().copy()
