"""Files of formats 1 to 4, as trees of the present format. Nothing else knows that there were others.

Each of those formats only added entries to the one before, and a model that was opened and saved again may still
lack some. So the upgrade goes by the entries that a tree has, and not by its number.
"""

from typing import Any

import numpy as np

Entries = dict[str, Any]
"""One level of a model's tree. Its values are still in their stored form."""

_RECORDS = {"Remoteness": "VarianceFloor", "BasisDoubt": "BasisLaplace", "KernelDoubt": "KernelLaplace"}
_FIELDS = {
    "_further": "further_parameters",
    "_shares_lengthscale": "shares_lengthscale",
    "_harmonics": "harmonics",
    "_left_out": "left_to_the_data",
    "_nodes": "nodes",
    "_mesh": "mesh",
    "_turning": "turning",
}
"""Kernels and bases were stored by their private attributes."""
_FIELDS_BY_CLASS = {
    "SumKernel": {"_factors": "factors", "_columns": "columns", "_products": "products", "_prefixes": "prefixes"},
    "SumBasis": {"_kernel": "sum_kernel", "_d": "n_inputs", "parts": "parts"},
    "BackgroundKernel": {"_numbers": "numeric_columns", "_has_curves": "has_curves"},
    "FunctionKernel": {
        "_middle": "middle",
        "_given": "given_scales",
        "_stretches": "stretches",
        "_decays": "decays",
    },
    "SectionBasis": {"_gaussians": "gaussians"},
}
_NOT_CENTERED = "SumKernel", "BackgroundKernel", "FunctionKernel", "LinearKernel", "PolynomialKernel"
"""All other kernels were given centered rows, and so were fitted as stationary ones."""
_MOST_BASIS = 200
"""The default limit of jumps."""
_GUIDE_TEST_DRAWS = 4000
_NO_SERIES: Entries = {"trend": np.zeros(()), "growth": np.zeros(()), "memory": np.ones(())}
_NO_SERIES |= dict.fromkeys(["periods", "seasons", "season_widths"], np.zeros(0))


def has_checksum(header: dict[str, str]) -> bool:
    """Format 1 had only three entries. A header with more that claims to be of that format is damaged."""
    return header["format"] != "1" or len(header) > 3


def upgraded(tree: Any, kind: str, version: int) -> Any:
    """The ``tree`` of a "model" or a "predictor" that was saved in this ``version`` of the format."""
    if version >= 5:
        return tree
    if kind == "predictor":
        for column in (tree.get("encoding") or {"columns": []})["columns"]:
            column |= _zone_of(column)
        if background := tree["formulas"].get("background"):
            background["kernel"] |= _NO_SERIES | {"time_column": None}
            by_output = {name: background[name] for name in ("residuals", "coefficients")}
            background |= {name: each[None] for name, each in by_output.items() if each is not None}
            background |= {"landmarks": None, "rivals": []}
        return {"encoding": None} | tree
    content = _opened(_with_listed_fields(tree))
    if "result" in content:
        return _stored(_result(content))
    return _stored(_peaks(content) if "state" in content else _estimator(content))


def _with_listed_fields(node: Any) -> Any:
    """With every kernel, basis and record in it upgraded."""
    if isinstance(node, list):
        return [_with_listed_fields(each) for each in node]
    if not isinstance(node, dict) or "type" not in node:
        return node
    kind, content = node["type"], _with_listed_fields(node["value"])
    if kind == "object":
        content = [content[0], _stored(_object(content[0], _opened(content[1])))]
    elif kind == "record":
        content = [_RECORDS.get(content[0], content[0]), _stored(_record(content[0], _opened(content[1])))]
    return {"type": kind, "value": content}


def _object(name: str, values: Entries) -> Entries:
    names = _FIELDS | _FIELDS_BY_CLASS.get(name, {})
    fields = {field: values.pop(attribute) for attribute, field in names.items() if attribute in values}
    if "lengthscale" in values and "centers" not in values and name not in _NOT_CENTERED:
        fields["stationary"] = True
    if name == "BackgroundKernel":
        values |= {key: {"type": "tensor", "value": value} for key, value in _NO_SERIES.items()}
        fields["time_column"] = None
    if name == "FunctionKernel":
        fields.setdefault("stretches", True)
    return {"values": _stored(values), "fields": _stored(fields)}


def _record(name: str, fields: Entries) -> Entries:
    if name == "Check":
        fields["tail_ess"] = None
    if name == "Remoteness":
        fields.setdefault("level", None)
    if name == "Encoding":
        columns = [_opened(column) for column in fields["columns"]["value"]]
        fields["columns"] = {"type": "list", "value": [_stored(each | _zone_of(each)) for each in columns]}
    return fields


def _zone_of(column: Entries) -> Entries:
    """Before format 4, a column of dates may have had a time zone, or have held durations."""
    return {"zoned": None} if column["kind"] == "date" and "zoned" not in column else {}


def _posterior(posterior: Entries) -> Entries:
    noise = posterior.pop("noise_family", None)
    defaults = {
        **dict.fromkeys(["encoding", "background", "extent", "link", "outliers"]),
        "floor": posterior.pop("remoteness"),
        "laplace": posterior.pop("doubt", None),
        "further": _stored({"noise": noise} if noise else {}),
        "plates": {"type": "tuple", "value": []},
        "offset": 0.0,
        "known_variance": 0.0,
    }
    return defaults | posterior


def _guide_test(diagnosis: Any) -> Any:
    """Of a guide's test, only the Pareto k was kept."""
    pareto_k = _opened(diagnosis["value"][1]).get("pareto_k")
    if pareto_k is None:
        return None
    fields = {"pareto_k": pareto_k, "effective_share": 0.0, "n_draws": _GUIDE_TEST_DRAWS}
    return {"type": "record", "value": ["GuideTest", _stored(fields)]}


def _result(content: Entries) -> Entries:
    result = _opened(content["result"])
    result.pop("pareto_k", None)
    result["guide_test"] = _guide_test(result["diagnosis"])
    posteriors = {
        name: _stored(_posterior(_opened(each))) for name, each in _opened(content["posteriors"]).items()
    }
    return content | {"result": _stored(result), "posteriors": _stored(posteriors)}


def _peaks(content: Entries) -> Entries:
    """Format 3 had neither counts nor tails, and listed the feet of a peak as peaks."""
    state = _opened(content["state"])
    draws = _opened(state["draws"])
    state = {"has_counts": False, "misfit": 0.0, "hides_feet": "tail" in draws} | state
    state["bad_points"] = {"type": "array", "value": np.zeros(0)}
    for name in ("tail", "lean"):
        draws.setdefault(name, {"type": "tensor", "value": np.zeros_like(draws["center"]["value"])})
    return content | {"state": _stored(state | {"draws": _stored(draws)})}


def _estimator(content: Entries) -> Entries:
    fit, config = _opened(content["fit"]), content["recipe"] and _opened(content["recipe"])
    if "link" not in content:
        # Format 1, whose rates were log-normal.
        fit["converged"] = None if fit["method"] == "nuts" else _opened(fit["diagnosis"]["value"][1])["ok"]
        content["link"] = "exp" if content["likelihood"] == "poisson" else None
    posterior = _opened(content["posterior"])
    posterior |= {"spread": fit.pop("spread"), "likelihood": content["likelihood"], "link": content["link"]}
    attributes, dtype, choice = fit.pop("attributes"), fit.pop("dtype"), None
    if config:
        settings = _opened(content["settings"])
        choice = _choice(_opened(attributes), posterior, config)
        config = {"trend": "constant", "noise": "constant", "n_noise_basis": None, "background": None} | config
        config["kriged"] = False
        if fit["method"] == "jump":
            choice["most_basis"] = settings["n_basis"] if isinstance(settings["n_basis"], int) else _MOST_BASIS
            # Format 3 had the prior of that number among the settings alone.
            given = _opened(settings["priors"]) if settings["priors"] else {}
            priors = {key.lower(): each for key, each in given.items() if key.lower() == "n_basis" and each}
            config["priors"] = _stored(priors | _opened(config["priors"]))
    return {name: content[name] for name in ("estimator", "version", "settings")} | {
        "posterior": _stored(_posterior(posterior)),
        "fit": _stored(fit | {"guide_test": _guide_test(fit["diagnosis"])}),
        "attributes": attributes,
        "dtype": dtype,
        "config": config and _stored(config),
        "choice": choice and _stored(choice),
    }


def _choice(attributes: Entries, posterior: Entries, config: Entries) -> Entries:
    """What the fit chose. That was not recorded, but shows in its candidates and its kind of basis."""
    tried = [_opened(each) for each in attributes["candidates_"]["value"]] if "candidates_" in attributes else []
    by_default = any("name" in each for each in tried)
    basis, family = posterior["family"]["value"]
    chose_its_inputs = bool(_opened(family).get("turning")) and isinstance(config["kernel"], str)
    if by_default:
        winners = [each for each in tried if each.get("chosen")]
    else:
        keys = "n_basis", "objective", "width_prior_std"
        winners = [each for each in tried if all(each[key] == attributes.get(f"{key}_") for key in keys)]
    winner = winners[-1] if winners else {}
    return {
        "objective": attributes["objective_"],
        "width_std": attributes["width_prior_std_"],
        "most_basis": None,
        "by_default": by_default,
        "rotated": basis == "RotatedBasis" and (by_default or chose_its_inputs),
        "rmse": winner.get("held_out_rmse"),
        "log_density": winner.get("held_out_log_density"),
        "held_out": "rows" if winner.get("name", "rotated").startswith("rotated") else "each",
    }


def _opened(node: Any) -> Entries:
    return dict(node["value"])


def _stored(entries: Entries) -> Any:
    return {"type": "dict", "value": [list(each) for each in entries.items()]}
