"""Arrays to ArviZ's container, on ArviZ 0.23 and 1.x."""

import warnings
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

InferenceData = Any
"""ArviZ 0.23's class of that name, or the ``DataTree`` of 1.x."""

Axis = tuple[str, Sequence[object]]
"""A dimension's name and its coordinates."""


def import_arviz() -> ModuleType:
    """ArviZ takes seconds to import, and 0.23 then announces 1.0, which is no news about the user's fit."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        import arviz
    return arviz


def inference_data(
    groups: Mapping[str, Mapping[str, np.ndarray]],
    axes: Mapping[str, Sequence[Axis]],
    attrs: Mapping[str, str | int],
) -> InferenceData:
    """An ``InferenceData`` under ArviZ 0.23, a ``DataTree`` under 1.x.

    Arrays lead with (chain, draw), except in ``observed_data``. ``axes`` labels a variable's other axes.
    """
    arviz = import_arviz()
    import xarray

    named = _without_clashes(axes)
    datasets = {}
    for group, arrays in groups.items():
        leading = [] if group == "observed_data" else ["chain", "draw"]
        variables = {}
        for name, array in arrays.items():
            coords = dict(zip(leading, map(np.arange, array.shape), strict=False))
            shape = array.shape[len(leading) :]
            labels = named.get(name, [])
            if tuple(len(values) for _, values in labels) != shape:
                labels = [(f"{name}_dim_{k}", range(size)) for k, size in enumerate(shape)]
            coords |= {dim: np.asarray(values) for dim, values in labels}
            variables[name] = xarray.DataArray(array, coords=coords, dims=list(coords))
        if variables:
            datasets[group] = xarray.Dataset(variables, attrs=dict(attrs))
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**datasets)
    return xarray.DataTree.from_dict(datasets)


def _without_clashes(axes: Mapping[str, Sequence[Axis]]) -> dict[str, list[Axis]]:
    """Where two functions disagree about a dimension, each gets its own: "f.basis" and "g.basis"."""
    versions: dict[str, set[tuple[object, ...]]] = {}
    for labels in axes.values():
        for dim, values in labels:
            versions.setdefault(dim, set()).add(tuple(values))
    return {
        name: [
            (f"{name.rpartition('.')[0] or name}.{dim}" if len(versions[dim]) > 1 else dim, values)
            for dim, values in labels
        ]
        for name, labels in axes.items()
    }
