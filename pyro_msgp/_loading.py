"""``load``. It opens every kind of file, and so comes after all that can be saved."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from . import _machines, _peaks  # noqa: F401 (their estimators enter themselves)
from ._core.inputs import Device, find_device
from ._estimators.saving import ESTIMATORS
from ._families.foreign import with_function
from ._files.codec import decode, find_missing, posterior_from_tree
from ._fit.config import ModelConfig
from ._fit.recipe import Choice, Recipe
from ._report.result import Result
from ._rkhs.family import Family
from ._runtime.files import FilePath, read_tree


@torch.inference_mode(False)
def load(path: FilePath, device: Device = "cpu", **settings: Any) -> Any:
    """Read an estimator or a ``Result`` that ``save`` wrote. No code from the file is run.

    Args:
        path: The file. A kernel or basis of your own that it names must have been registered.
        device: Where to put the model, wherever it was fitted.
        settings: A file holds no functions, so a ``likelihood`` or ``kernel`` that was one must be passed again,
            as may ``priors`` that were not Pyro's own distributions.

    Returns:
        A fitted estimator of the class that was saved, or a ``Result``.

    Example:
        >>> MultiscaleRegressor(1, objective="evidence").fit(X, y).save("model.safetensors")
        >>> load("model.safetensors").predict([[0.0]]).round(1)
        array([1.])
    """
    place, tree = find_device(device), read_tree(path, "model")
    try:
        content = decode(tree, place)
        if "result" in content:
            posteriors = {name: posterior_from_tree(each) for name, each in content["posteriors"].items()}
            return Result(posteriors=posteriors, **content["result"])
        if "state" in content:
            # Peaks are sampled and read on the CPU.
            state = decode(tree, torch.device("cpu"))["state"]
            return ESTIMATORS[content["estimator"]](**content["settings"])._restore(state)
        kind, stored = ESTIMATORS[content["estimator"]], content["settings"]
        family = content["posterior"]["family"]
    except (KeyError, IndexError, TypeError) as error:
        raise ValueError(
            f"{os.fspath(path)!r} is damaged: its header does not describe a model ({error!r})."
        ) from error
    _check_settings(settings, stored, family)
    posterior = posterior_from_tree(content["posterior"], settings.get("likelihood"))
    if "kernel" in settings:
        family = replace(family, kernel=with_function(family.kernel, settings["kernel"]))
        laplace = posterior.laplace and replace(posterior.laplace, family=family)
        posterior = replace(posterior, family=family, laplace=laplace)
    result = Result.of(posterior, **content["fit"])
    estimator = kind(**stored | settings | {"device": device})
    return estimator._publish(result, content["attributes"], content["dtype"], _recipe(content, settings))


def _recipe(content: dict[str, Any], settings: dict[str, Any]) -> Recipe | None:
    """With the ``settings`` that the file could not hold."""
    if (config := content["config"]) is None:
        return None
    given = {name: value for name, value in settings.items() if name in config}
    given["priors"] = config["priors"] | settings.get("priors", {})
    if "kernel" in settings:
        given["kernel"] = with_function(config["kernel"], settings["kernel"])
    return Recipe(ModelConfig(**config | given), Choice(**content["choice"]))


def _check_settings(settings: Mapping[str, object], stored: Mapping[str, object], family: Family) -> None:
    if extra := [name for name in settings if not find_missing(stored.get(name))]:
        raise TypeError(f"load takes only settings that the file could not hold, and {extra[0]!r} is not one.")
    for name, value in {"likelihood": stored.get("likelihood"), "kernel": family.kernel}.items():
        if (missing := find_missing(value)) and name not in settings:
            raise ValueError(
                f"This model's {name} is code of your own, {missing[0].description}, which a file does not hold. "
                f"Pass it again: load(path, {name}=...)."
            )
