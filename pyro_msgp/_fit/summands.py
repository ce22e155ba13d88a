"""A basis for a sum of kernels that was given no size: for each part, just enough to stand for the exact GP."""

import math
import warnings
from dataclasses import replace

import torch

from .._core.cells import pivot_rows
from .._core.dataset import Dataset
from .._core.parameter import Values
from .._families.periodic import PeriodicKernel
from .._families.series import count_harmonics, count_terms
from .._families.spectral import SpectralRule
from .._infer.map import run_quietly
from .._infer.progress import Monitor
from .._infer.starts import fit_pilot
from .._model.model import MultiscaleModel
from .._model.parts import product_correlations
from .._objectives.likelihoods import NOISE_STD
from .._rkhs.basis import CENTERS
from .._rkhs.features import JITTER
from .config import ModelConfig

EXACT_ROWS = 2000
"""The most on which the basis is chosen."""

_HEADROOM, _LEFT = 0.85, 0.003
"""It leaves this share of the noise variance unexplained, at lengthscales that are so much shorter."""
_MOST, _MOST_IF_DEAR = 1000, 250
"""Basis functions for one summand."""


def suits_summands(config: ModelConfig, model: MultiscaleModel, data: Dataset) -> bool:
    """Whether the basis is to be chosen here. One kernel with a trend is not: it keeps its free widths."""
    function, family = model.function, model.function.family
    is_default = isinstance(config.basis, str) and config.basis.lower() == "axis" and config.centers is None
    has_priors = any(name in function.priors and "basis" in p.axes for name, p in family.parameters.items())
    # Copies of a kernel that is known only by its spectrum are dear, and Gaussians are not.
    is_spectral = any(isinstance(part.family.rule, SpectralRule) for part in function.parts)
    return family.is_structured and is_default and not (has_priors or is_spectral) and len(data) == data.count


def summand_basis(
    config: ModelConfig, model: MultiscaleModel, data: Dataset, sample: Dataset, method: str, seed: int
) -> tuple[Values, dict[str, int], Values]:
    """The centers of each part's copies of its kernel, the periodic parts' harmonics, and where to start."""
    rows, values = data.few(EXACT_ROWS, seed, model.function.device), fit_pilot(model, data, seed)
    most = _MOST if method == "map" and model.is_gaussian else _MOST_IF_DEAR
    centers, harmonics, short = _basis_at(model, rows, values, most)
    if model.collapsed:
        # The pilot has seen too few rows to know the finest scales.
        trial = with_centers(config, centers).build(sample, harmonics).variant("tight", 1.0)
        result = run_quietly(trial, [trial.latent_only(values)], 40, Monitor(), seed, 0.5, rows)
        values = trial.latent_only(result.posterior.draw(0))
        centers, harmonics, short = _basis_at(model, rows, values, most)
    if short:
        warnings.warn(
            f"The summand {short[0]!r} has more detail than its {most} basis functions can carry. The rest widens "
            "the error bars. Give n_basis, for a basis that is fitted.",
            stacklevel=5,
        )
    return centers, harmonics, values


def with_centers(config: ModelConfig, centers: Values) -> ModelConfig:
    return replace(config, basis="kernel", priors=config.priors | centers)


def _basis_at(
    model: MultiscaleModel, rows: Dataset, values: Values, most: int
) -> tuple[Values, dict[str, int], list[str]]:
    """The last are the summands for which ``most`` is far too few."""
    filled = model.function.filled(values)
    noise = float(values.get(NOISE_STD.name, getattr(model.other_sites.get(NOISE_STD.name), "start", 0.3))) ** 2
    noise += 0 if rows.known_std is None else float(rows.known_std.square().median())
    centers: Values = {}
    harmonics, short = {}, []
    for term in model.function.family.with_kernel(filled).terms(filled):
        ratio = noise / math.prod(float(part.family.kernel.variance) for part in term.parts)
        left, series_size = min(0.01, max(_LEFT * ratio, 10 * JITTER)), 1
        for part in (part for part in term.parts if not part.has_centers):
            kernel, d = part.family.kernel, len(part.columns)
            if isinstance(kernel, PeriodicKernel):
                shorter = kernel.with_values(lengthscale=_HEADROOM * kernel.lengthscale.expand(d))
                harmonics[part.label] = count_harmonics(shorter, left)
                kernel = kernel.with_values(series_harmonics=harmonics[part.label])
            series_size *= count_terms(kernel, d)
        if located := [part for part in term.parts if part.has_centers]:
            correlations, room = product_correlations(located, rows.X, _HEADROOM), max(3, most // series_size)
            pivots = pivot_rows(correlations.clone(), left)
            if len(pivots) > room and len(pivot_rows(correlations, max(left, 0.5 * ratio))) > room:
                short.append(term.name)
            chosen = rows.X[torch.tensor(sorted(pivots[:room]), device=rows.X.device)]
            centers |= {part.prefix + CENTERS.name: chosen[:, part.columns] for part in located}
    return centers, harmonics, short
