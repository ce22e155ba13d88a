"""The arrays of a fit that need no run of its model, with their dimensions, as ArviZ wants them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.cells import some_rows
from .._core.parameter import Values, with_prefix
from .._model.background_prior import FREE, PREFIX
from .._model.function_prior import site_prefix
from .._model.residual import INPUT_RANGE
from .._predict.lasting import PRESENT, along_basis
from .._predict.local_scale import local_lengthscale_draws
from .._predict.parameters import parameter_axes, width_deviation
from .._predict.posterior import LOG_POSTERIOR, N_BASIS
from .._rkhs.features import WEIGHTS
from .._runtime.arviz_data import EVERY_BASIS, Axis
from .._runtime.diagnosis import LOCAL_SCALE
from .record import FitRecord

_SCALE_PROBES = 12


Groups = dict[str, dict[str, np.ndarray]]


@torch.no_grad()
def groups_of(result: FitRecord, draws: Values, lasting: bool = True) -> Groups:
    """The ArviZ groups of these ``draws``. ``lasting`` is as for ``shown``."""
    predictions = {}
    for function in result.functions:
        posterior = function.posterior(draws)
        if (fitted := result.named[function.name]).samples_background:
            posterior = replace(posterior, background=fitted.background)
        values = posterior.each_draw(function.probes)
        predictions[function.predictions_name] = values.unflatten(0, (-1, *posterior.plates))
        if posterior.varies:
            few = function.probes[some_rows(function.probes, _SCALE_PROBES)]
            predictions[function.prefix + LOCAL_SCALE] = local_lengthscale_draws(posterior, few)
    observed = {name: values.cpu().numpy().copy() for name, values in result.observations.items()}
    # Every basis function of every draw, one after another, from which the plots rebuild the function.
    every = {
        f"{site_prefix(name)}every_{key}": posterior.bases.draws[key].movedim(dim, 1)[posterior.used].cpu().numpy()
        for name, posterior in result.varying.items()
        for key, dim in along_basis(posterior.bases).items()
    }
    return {
        "posterior": by_chain(shown_draws(result, draws, lasting), result.num_chains),
        "predictions": by_chain(predictions, result.num_chains),
        "sample_stats": {name: values.copy() for name, values in result.stats.items()},
        "observed_data": observed,
        EVERY_BASIS: every,
    }


def shown_draws(result: FitRecord, draws: Values, lasting: bool = True) -> Values:
    """The draws without the sites that only serve the computation, and with each function's width deviation.

    Where the number of basis functions varies, it has the ``lasting`` ones of the result's own draws, or none.
    """
    hidden, added = {LOG_POSTERIOR, PREFIX + FREE.name}, {}
    posteriors = result.named | {function.name: function.posterior(draws) for function in result.functions}
    for name, posterior in posteriors.items():
        prefix = site_prefix(name)
        hidden.add(prefix + INPUT_RANGE)
        hidden |= {prefix + key for key, parameter in posterior.parameters.items() if not parameter.shown}
        if not posterior.varies:
            if name in result.posteriors or name in [function.name for function in result.functions]:
                added[f"{prefix}width_deviation"] = width_deviation(posterior).view(-1, *posterior.plates)
            continue
        hidden |= {prefix + key for key in along_basis(posterior)}
        added[prefix + N_BASIS] = draws[prefix + N_BASIS].long()
        if lasting and (matched := result.lasting(name)).present.size:
            values = {key: matched.posterior.draws[key] for key in along_basis(matched.posterior)}
            added |= with_prefix(values | {PRESENT: torch.from_numpy(matched.present).long()}, prefix)
    if "" in result.posteriors and (background := result.posterior.background) and background.noise_shares is None:
        count, kernel = len(draws[WEIGHTS.name]), background.kernel
        values = {p.name: kernel.get_params()[p.name] for p in kernel.declared_parameters() if p.shown}
        values = {name: value for name, value in values.items() if value.numel()}
        added |= {f"background.{name}": value.expand(count, *value.shape) for name, value in values.items()}
    return {name: value for name, value in draws.items() if name not in hidden and value.numel()} | added


def axes_of(result: FitRecord, lasting: bool = True) -> dict[str, tuple[Axis, ...]]:
    """Each site's dimensions and their coordinates."""
    if result.sites is not None:
        return result.sites["axes"]
    axes = {name: _plate_axes(site, result.observed.get(name)) for name, site in result.traced.items()}
    for name, posterior in result.posteriors.items():
        prefix = site_prefix(name)
        plates = axes.get(prefix + WEIGHTS.name, ()) if posterior.plates else ()
        axes |= {
            prefix + key: plates + dims
            for key, dims in parameter_axes(posterior).items()
            if prefix + key in result.draws
        }
        axes[f"{prefix}width_deviation"] = plates
        if posterior.background is not None:
            kernel, features = posterior.background.kernel, posterior.feature_names or range(posterior.n_features)
            for p in kernel.declared_parameters():
                if p.axes == ("feature",) and kernel.get_params()[p.name].numel() == posterior.n_features:
                    axes[f"background.{p.name}"] = (("feature", features),)
    for function in result.functions:
        axes[function.predictions_name] = (
            *axes[function.prefix + WEIGHTS.name][:-1],
            ("row", function.probe_rows),
        )
        few = [function.probe_rows[k] for k in some_rows(function.probes, _SCALE_PROBES).tolist()]
        features = function.feature_names or range(function.n_features)
        if function.is_auto:
            axes[function.prefix + LOCAL_SCALE] = ("scale_row", few), ("feature", features)
    for name in result.varying if lasting else ():
        matched, prefix = result.lasting(name).posterior, site_prefix(name)
        axes |= {
            prefix + key: dims for key, dims in parameter_axes(matched).items() if key in along_basis(matched)
        }
        axes[prefix + PRESENT] = (("basis", range(matched.n_basis)),)
    return axes


def by_chain(draws: Mapping[str, Tensor], chains: int) -> dict[str, np.ndarray]:
    return {name: value.unflatten(0, (chains, -1)).cpu().numpy().copy() for name, value in draws.items()}


def _plate_axes(site: Any, kept: Tensor | None) -> tuple[Axis, ...]:
    frames = sorted((frame for frame in site["cond_indep_stack"] if frame.vectorized), key=lambda frame: frame.dim)
    if kept is not None:
        # The entries that count, by their places among all.
        return (("_".join([*(frame.name for frame in frames), "kept"]), kept.flatten().nonzero()[:, 0].tolist()),)
    return tuple((frame.name, range(frame.size)) for frame in frames)
