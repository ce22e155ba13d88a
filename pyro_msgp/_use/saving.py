"""What a saved model holds. See docs/deployment.md; any change here needs a new format version."""

import os
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch

from .. import __version__
from .._inference.posterior import Posterior
from .._math.catalog import with_function
from .._math.tensors import as_float
from .._numpy.files import read_tree, write_tree
from .._numpy.tables import column_names
from .._pyro.likelihoods import find_likelihood
from .codec import decode, encode, find_missing
from .fit import Fit
from .inputs import find_device, find_dtype
from .recipe import Recipe

_ESTIMATORS = ("MultiscaleRegressor", "MultiscaleClassifier", "MultiscaleSVC", "MultiscaleKernelRidge")
_POSTERIOR = (
    "family",
    "draws",
    "feature_names",
    "objective",
    "precision_tril",
    "function_scale",
    "noise_scale",
    "remoteness",
)
_FIT = ("spread", "diagnosis", "attributes", "dtype", "method", "num_chains", "stats", "seed")


def save(path: str | os.PathLike[str], estimator: str, settings: dict[str, Any], fit: Fit) -> None:
    names = fit.posterior.feature_names
    settings = settings | {
        "device": str(settings["device"]),
        "dtype": find_dtype(settings["dtype"]),
        "callback": None,
    }
    if not isinstance(encode(settings["random_state"]), int):
        settings["random_state"] = None
    content = {
        "estimator": estimator,
        "version": __version__,
        "settings": _without_tables(settings, names),
        "posterior": {name: getattr(fit.posterior, name) for name in _POSTERIOR},
        "likelihood": fit.posterior.likelihood.name,
        "fit": {name: getattr(fit, name) for name in _FIT},
        "recipe": fit.recipe and _without_tables(vars(fit.recipe), names),
    }
    write_tree(path, "model", encode(content))


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu", **settings: Any) -> Any:
    """The estimator that ``save`` wrote, on ``device``. No code from the file is run.

    A kernel or basis of your own must have been registered. A file holds no functions, so a ``likelihood`` or
    ``kernel`` that was one must be passed again here, as may ``priors`` that were not Pyro's own distributions.
    """
    place = find_device(device)
    tree = read_tree(path, "model")
    try:
        content = decode(tree, place)
        stored, posterior, recipe = content["settings"], content["posterior"], content["recipe"]
        kind = getattr(import_module("..", __package__), _ESTIMATORS[_ESTIMATORS.index(content["estimator"])])
    except (KeyError, IndexError, TypeError) as error:
        raise ValueError(
            f"{os.fspath(path)!r} is damaged: its header does not describe a model ({error!r})."
        ) from error
    if extra := [name for name in settings if not find_missing(stored.get(name))]:
        raise TypeError(f"load takes only settings that the file could not hold, and {extra[0]!r} is not one.")
    needs = {"likelihood": stored.get("likelihood"), "kernel": posterior["family"].kernel}
    if needed := [name for name, value in needs.items() if find_missing(value) and name not in settings]:
        raise ValueError(
            f"This model's {needed[0]} is code of your own, {find_missing(needs[needed[0]])[0].description}, "
            f"which a file does not hold. Pass it again: load(path, {needed[0]}=...)."
        )
    if "kernel" in settings:
        family = posterior["family"]
        posterior["family"] = replace(family, kernel=with_function(family.kernel, settings["kernel"]))
        recipe["kernel"] = with_function(recipe["kernel"], settings["kernel"])
    if recipe is not None:
        given = {name: value for name, value in settings.items() if name in recipe and name != "kernel"}
        recipe = Recipe(**recipe | given | {"priors": recipe["priors"] | settings.get("priors", {})})
    likelihood = find_likelihood(settings.get("likelihood", content["likelihood"]))
    estimator = kind(**stored | settings | {"device": device})
    estimator._publish(Fit(Posterior(likelihood=likelihood, **posterior), recipe=recipe, **content["fit"]))
    return estimator


def _without_tables(values: dict[str, Any], names: Any) -> dict[str, Any]:
    """DataFrames of centers or widths become arrays, with their columns in the training order."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return _without_tables(value, names)
        return (
            as_float(value, "A table", names if column_names(value) else None) if hasattr(value, "iloc") else value
        )

    return {key: plain(value) for key, value in values.items()}
