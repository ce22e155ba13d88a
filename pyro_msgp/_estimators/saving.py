"""What a saved model holds. See docs/deployment.md; any change here needs a new format version."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import ArrayLike

from .. import __version__
from .._core.inputs import Device, as_float, find_device, find_dtype
from .._families.foreign import with_function
from .._infer.codec import POSTERIOR_FIELDS, decode, encode, find_missing, posterior_from_tree
from .._infer.result import Result
from .._objectives.likelihoods import LogNormalPoisson
from .._rkhs.family import Family
from .._runtime.checks import Names, as_table, column_names
from .._runtime.diagnosis import GuideTest
from .._runtime.files import FilePath, read_tree, write_tree
from .config import ModelConfig

ESTIMATORS: dict[str, type] = {}
"""Each kind of estimator enters itself."""

_RESULT = ("diagnosis", "method", "converged", "num_chains", "stats", "seed", "guide_test")


def save(
    path: FilePath,
    estimator: str,
    settings: dict[str, Any],
    result: Result,
    attributes: Mapping[str, object],
    dtype: str,
    config: ModelConfig | None,
) -> None:
    posterior = result.posterior
    settings = _seedless(settings) | {
        "device": str(settings["device"]),
        "dtype": find_dtype(settings["dtype"]),
        "callback": None,
    }
    fit = {name: getattr(result, name) for name in _RESULT}
    content = {
        "estimator": estimator,
        "version": __version__,
        "settings": _without_tables(settings, posterior.feature_names),
        "posterior": {stored: getattr(posterior, name) for stored, name in POSTERIOR_FIELDS.items()},
        "likelihood": posterior.likelihood.name,
        "link": posterior.likelihood.link,
        "fit": fit | {"spread": posterior.spread, "attributes": attributes, "dtype": dtype},
        "recipe": config and _without_tables(vars(config), posterior.feature_names),
    }
    write_tree(path, "model", encode(content))


def save_state(path: FilePath, estimator: str, settings: dict[str, Any], state: Mapping[str, object]) -> None:
    """For an estimator that has no ``Posterior``, and is rebuilt by its ``_restore``."""
    content = {"estimator": estimator, "version": __version__, "settings": _seedless(settings), "state": state}
    write_tree(path, "model", encode(content))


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
            content["result"].pop("pareto_k", None)
            return Result(posteriors=posteriors, **_with_guide_test(content["result"]))
        if "state" in content:
            # Peaks are sampled and read on the CPU.
            state = decode(tree, torch.device("cpu"))["state"]
            return ESTIMATORS[content["estimator"]](**content["settings"])._restore(state)
        content = _in_present_format(content)
        kind, stored, fit, config = (
            ESTIMATORS[content["estimator"]],
            content["settings"],
            content["fit"],
            content["recipe"],
        )
        family = content["posterior"]["family"]
    except (KeyError, IndexError, TypeError) as error:
        raise ValueError(
            f"{os.fspath(path)!r} is damaged: its header does not describe a model ({error!r})."
        ) from error
    _check_settings(settings, stored, family)
    likelihood = LogNormalPoisson() if content["link"] == LogNormalPoisson.link else content["likelihood"]
    posterior = posterior_from_tree(
        content["posterior"] | {"spread": fit["spread"]}, settings.get("likelihood", likelihood)
    )
    if "kernel" in settings:
        family = replace(family, kernel=with_function(family.kernel, settings["kernel"]))
        posterior = replace(
            posterior, family=family, laplace=posterior.laplace and replace(posterior.laplace, family=family)
        )
        config["kernel"] = with_function(config["kernel"], settings["kernel"])
    if config is not None:
        given = {name: value for name, value in settings.items() if name in config and name != "kernel"}
        config = ModelConfig(**config | given | {"priors": config["priors"] | settings.get("priors", {})})
    result = Result.of(posterior, **{name: _with_guide_test(fit)[name] for name in _RESULT})
    return kind(**stored | settings | {"device": device})._publish(result, fit["attributes"], fit["dtype"], config)


def _in_present_format(content: dict[str, Any]) -> dict[str, Any]:
    if "link" not in content:
        fit = content["fit"]
        fit["converged"] = None if fit["method"] == "nuts" else fit["diagnosis"].ok
        content["posterior"]["offset"] = 0.0
        content["link"] = LogNormalPoisson.link if content["likelihood"] == "poisson" else None
    return content


def _with_guide_test(fit: dict[str, Any]) -> dict[str, Any]:
    pareto_k = fit["diagnosis"].pareto_k
    return {"guide_test": None if pareto_k is None else GuideTest(pareto_k, 0.0, 4000)} | fit


def _seedless(settings: dict[str, Any]) -> dict[str, Any]:
    """A file holds a seed, but no generator."""
    return settings | ({} if isinstance(encode(settings["random_state"]), int) else {"random_state": None})


def _check_settings(settings: Mapping[str, object], stored: Mapping[str, object], family: Family) -> None:
    if extra := [name for name in settings if not find_missing(stored.get(name))]:
        raise TypeError(f"load takes only settings that the file could not hold, and {extra[0]!r} is not one.")
    for name, value in {"likelihood": stored.get("likelihood"), "kernel": family.kernel}.items():
        if (missing := find_missing(value)) and name not in settings:
            raise ValueError(
                f"This model's {name} is code of your own, {missing[0].description}, which a file does not hold. "
                f"Pass it again: load(path, {name}=...)."
            )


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
