"""Settings and fitted state as JSON data with arrays. Reading builds only the types that are listed here."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from .._families.sums import SumFamily
from .._objectives.likelihoods import Contaminated, LikelihoodLike, LogNormalPoisson, find_likelihood
from .._predict.posterior import Posterior
from .._rkhs.basis import Basis
from .._rkhs.family import Family
from .._rkhs.gram import find_rule, registered_type
from .._rkhs.kernel import Kernel
from .._runtime.files import as_python, labels_from_tree, labels_to_tree
from .schema import OBJECT, POSTERIOR, RECORDS, listed


class Missing:
    """Stands for something that a file cannot hold, such as a function."""

    def __init__(self, description: str) -> None:
        self.description = description

    def __repr__(self) -> str:
        return f"<not saved: {self.description}>"


def encode(value: object) -> object:
    if isinstance(value, np.generic):
        return as_python(value)
    if value is None or isinstance(value, str | int | float):
        return value
    kind, content = _tagged(value)
    return {"type": kind, "value": content}


def decode(tree: Any, device: torch.device) -> Any:
    if not isinstance(tree, dict):
        return tree
    kind, content = tree["type"], tree["value"]
    if kind == "tensor":
        return torch.from_numpy(content).to(device)
    if kind in _LEAVES:
        return _LEAVES[kind](content)
    if kind in ("list", "tuple"):
        return {"list": list, "tuple": tuple}[kind](decode(item, device) for item in content)
    if kind == "dict":
        return {decode(key, device): decode(item, device) for key, item in content}
    name, state = content[0], decode(content[1], device)
    if kind == "record":
        return RECORDS[name][0](**state)
    if kind == "family":
        rule = find_rule(type(state["kernel"]), registered_type(name))
        if state["turning"] is not None:
            rule = replace(rule, turning=state["turning"])  # type: ignore[type-var]
        return Family(state["kernel"], rule)
    if kind == "sum":
        return SumFamily.of(**state)
    if kind == "distribution":
        return _distribution_type(name)(**state)
    made: object = object.__new__(registered_type(name))
    vars(made).update(state["values"] | {OBJECT[name]: value for name, value in state["fields"].items()})
    return made


def posterior_to_tree(posterior: Posterior) -> dict[str, Any]:
    return listed(posterior, POSTERIOR) | {
        "likelihood": posterior.likelihood.name,
        "link": posterior.likelihood.link,
        "outliers": posterior.likelihood.outliers,
    }


def posterior_from_tree(tree: dict[str, Any], likelihood: LikelihoodLike | None = None) -> Posterior:
    """``likelihood`` is the user's function, which the file could not hold."""
    stored = LogNormalPoisson() if tree["link"] == LogNormalPoisson.link else tree["likelihood"]
    stored = Contaminated(tree["outliers"]) if tree["outliers"] else stored
    return Posterior(
        **{name: tree[name] for name in POSTERIOR},
        likelihood=find_likelihood(likelihood or stored, "varying" if tree["further"] else "constant"),
    )


def find_missing(value: object) -> list[Missing]:
    if isinstance(value, Missing):
        return [value]
    parts = vars(value) if isinstance(value, Kernel) else value
    parts = list(parts.values()) if isinstance(parts, dict) else parts
    return [each for part in parts for each in find_missing(part)] if isinstance(parts, list | tuple) else []


_LEAVES: dict[str, Callable[..., object]] = {
    "array": np.asarray,
    "labels": labels_from_tree,
    "class": registered_type,
    "missing": Missing,
}


def _tagged(value: object) -> tuple[str, object]:
    name = type(value).__name__
    if isinstance(value, Tensor):
        return "tensor", (value.float() if value.dtype == torch.bfloat16 else value).detach().cpu().numpy()
    if isinstance(value, np.ndarray):
        return ("array", np.asarray(value)) if value.dtype.kind in "biuf" else ("labels", labels_to_tree(value))
    if isinstance(value, list | tuple):
        return "list" if isinstance(value, list) else "tuple", [encode(item) for item in value]
    if isinstance(value, dict):
        return "dict", [[encode(key), encode(item)] for key, item in value.items()]
    if isinstance(value, SumFamily):
        return "sum", [
            name,
            encode(
                {
                    "kernel": value.kernel,
                    "parts": {label: part.family for label, part in value.parts.items()},
                    "n_features": value.n_features,
                }
            ),
        ]
    if isinstance(value, Family):
        state = {"kernel": value.kernel, "turning": getattr(value.rule, "turning", None)}
        return "family", [value.rule.basis_type.__name__, encode(state)]
    if isinstance(value, Kernel | Basis):
        values = dict(vars(value))
        fields = {stored: values.pop(attribute) for stored, attribute in OBJECT.items() if attribute in values}
        return "object", [name, encode({"values": values, "fields": fields})]
    if isinstance(value, type) and issubclass(value, Basis):
        return "class", value.__name__
    for record, (kind, names) in RECORDS.items():
        if type(value) is kind:
            return "record", [record, encode(listed(value, names))]
    if isinstance(value, Distribution) and (arguments := _arguments(value)) is not None:
        return "distribution", [name, encode(arguments)]
    return "missing", value.description if isinstance(value, Missing) else getattr(value, "__name__", name)


def _distribution_type(name: str) -> type[Distribution]:
    kind = getattr(dist, name, None)
    if not (isinstance(kind, type) and issubclass(kind, Distribution)):
        raise KeyError(name)
    return kind


def _arguments(prior: Distribution) -> dict[str, object] | None:
    """What builds one of Pyro's own distributions again."""
    if isinstance(prior, torch.distributions.Independent):
        inner = _arguments(prior.base_dist)
        return inner and {
            "base_distribution": prior.base_dist,
            "reinterpreted_batch_ndims": prior.reinterpreted_batch_ndims,
        }
    try:
        accepted = inspect.signature(_distribution_type(type(prior).__name__).__init__).parameters
        names = [name for name in prior.arg_constraints if name in accepted]
        # Of its other forms, such as probs and logits, a distribution takes exactly one.
        if {"probs", "logits"} <= set(names):
            names.remove("probs" if "logits" in vars(prior) else "logits")
        arguments = {name: getattr(prior, name) for name in names if not name.endswith("_matrix")}
        _distribution_type(type(prior).__name__)(**arguments)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    return arguments
