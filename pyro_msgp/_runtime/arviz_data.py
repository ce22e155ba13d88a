"""Arrays to ArviZ's container, on ArviZ 0.23 and 1.x."""

import json
import warnings
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

InferenceData = Any
"""ArviZ 0.23's class of that name, or the ``DataTree`` of 1.x."""

EVERY_BASIS = "basis_functions"
"""A group of ours, which like ``observed_data`` has no chains or draws."""

Axis = tuple[str, Sequence[object]]
"""A dimension's name and its coordinates."""


def import_arviz() -> ModuleType:
    """ArviZ takes seconds to import, and 0.23 then announces 1.0, which is no news about the user's fit."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        import arviz
    return arviz


class Variable(NamedTuple):
    values: np.ndarray
    coords: dict[str, np.ndarray]
    """Of each dimension in turn."""


def inference_data(
    groups: Mapping[str, Mapping[str, np.ndarray]],
    axes: Mapping[str, Sequence[Axis]],
    attrs: Mapping[str, str | float],
) -> InferenceData:
    """An ``InferenceData`` under ArviZ 0.23, a ``DataTree`` under 1.x.

    Arrays lead with (chain, draw), except in ``observed_data``. ``axes`` labels a variable's other axes.
    A site whose name ArviZ or netCDF cannot take gets another, which the attribute "renamed" lists.
    """
    arviz = import_arviz()
    import xarray

    variables, renamed = labelled(groups, axes)
    attrs = {**attrs, "renamed": json.dumps(renamed)} if renamed else attrs
    datasets = {
        group: xarray.Dataset(
            {name: xarray.DataArray(values, coords, list(coords)) for name, (values, coords) in members.items()},
            attrs=dict(attrs),
        )
        for group, members in variables.items()
        if members
    }
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**datasets)
    return xarray.DataTree.from_dict(datasets)


def labelled(
    groups: Mapping[str, Mapping[str, np.ndarray]], axes: Mapping[str, Sequence[Axis]]
) -> tuple[dict[str, dict[str, Variable]], dict[str, str]]:
    """Each group's variables, and the new names of any sites that needed one."""
    named = _without_clashes(axes)
    dims = {"chain", "draw"} | {legal_name(dim) for labels in named.values() for dim, _ in labels}
    renamed: dict[str, str] = {}
    sites = dict.fromkeys(name for arrays in groups.values() for name in arrays)
    for name in sites:
        legal = legal_name(name)
        while legal in dims or (legal != name and legal in [*sites, *renamed.values()]):
            legal += "_"
        renamed |= {name: legal} if legal != name else {}
    variables: dict[str, dict[str, Variable]] = {group: {} for group in groups}
    for group, arrays in groups.items():
        leading = [] if group in ("observed_data", EVERY_BASIS) else ["chain", "draw"]
        for name, array in arrays.items():
            coords = dict(zip(leading, map(np.arange, array.shape), strict=False))
            shape, labels, name = array.shape[len(leading) :], named.get(name, []), renamed.get(name, name)
            wanted = tuple(len(values) for _, values in labels)
            if labels and [size for size in shape if size > 1] == [size for size in wanted if size > 1]:
                # Pyro keeps a dimension of 1 for each plate that a site is not in.
                array = array.reshape(array.shape[: len(leading)] + wanted)
            else:
                labels = [(f"{name}_dim_{k}", range(size)) for k, size in enumerate(shape)]
            coords |= {legal_name(dim): np.asarray(values) for dim, values in labels}
            variables[group][name] = Variable(array, coords)
    return variables, renamed


def legal_name(name: str) -> str:
    """netCDF reads a slash as a path, and ArviZ has dimensions of its own."""
    name = name.replace("/", ".").strip() or "_"
    return f"{name}_" if name in ("chain", "draw", "sample", "__sample__", "__obs__", ".") else name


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
