"""Writing an estimator to a file. ``_files/schema.py`` lists the fields."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike

from .. import __version__
from .._core.inputs import as_float, find_dtype
from .._files.codec import encode, posterior_to_tree
from .._files.schema import CHOICE, CONFIG, ESTIMATORS_RESULT, listed
from .._fit.recipe import Recipe
from .._report.result import Result
from .._runtime.checks import Names, as_table, column_names
from .._runtime.files import FilePath, write_tree

ESTIMATORS: dict[str, type] = {}
"""Each kind of estimator enters itself."""


def save(
    path: FilePath,
    estimator: str,
    settings: dict[str, Any],
    result: Result,
    attributes: Mapping[str, object],
    dtype: str,
    recipe: Recipe | None,
) -> None:
    posterior = result.posterior
    settings = _seedless(settings) | {
        "device": str(settings["device"]),
        "dtype": find_dtype(settings["dtype"]),
        "callback": None,
    }

    content = {
        "estimator": estimator,
        "version": __version__,
        "settings": _without_tables(settings, posterior.feature_names),
        "posterior": posterior_to_tree(posterior),
        "fit": listed(result, ESTIMATORS_RESULT),
        "attributes": attributes,
        "dtype": dtype,
        "config": recipe and _without_tables(listed(recipe.config, CONFIG), posterior.feature_names),
        "choice": recipe and listed(recipe.choice, CHOICE),
    }
    write_tree(path, "model", encode(content))


def save_state(path: FilePath, estimator: str, settings: dict[str, Any], state: Mapping[str, object]) -> None:
    """For an estimator that has no ``Posterior``, and is rebuilt by its ``_restore``."""
    content = {"estimator": estimator, "version": __version__, "settings": _seedless(settings), "state": state}
    write_tree(path, "model", encode(content))


def _seedless(settings: dict[str, Any]) -> dict[str, Any]:
    """A file holds a seed, but no generator."""
    return settings | ({} if isinstance(encode(settings["random_state"]), int) else {"random_state": None})


def _without_tables(values: Mapping[str, ArrayLike], names: Names) -> dict[str, object]:
    """DataFrames of centers or widths become arrays, with their columns in the training order."""

    def plain(value: ArrayLike) -> object:
        if isinstance(value, dict):
            return _without_tables(value, names)
        return (
            as_float(value, "A table", names if column_names(value) else None)
            if as_table(value) is not None
            else value
        )

    return {key: plain(value) for key, value in values.items()}
