"""The predictor's formulas as an ONNX graph, recorded by running them on a symbol."""

import json
from typing import Any

import numpy as np

from .checks import Names
from .files import labels_to_tree
from .formulas import Formulas

try:
    from onnx import NodeProto, TensorProto, helper, numpy_helper
except ImportError as error:
    raise ImportError("ONNX export needs the onnx package: pip install onnx") from error

_OPERATIONS = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.divide: "Div",
    np.matmul: "MatMul",
    np.maximum: "Max",
    np.exp: "Exp",
    np.log: "Log",
    np.sin: "Sin",
    np.sqrt: "Sqrt",
    np.greater_equal: "GreaterOrEqual",
}


class Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """A float64 value in a graph, whose nodes are appended to ``nodes``."""

    def __init__(self, name: str, nodes: list[NodeProto]) -> None:
        self.name, self.nodes = name, nodes

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, out: object = None) -> "Symbol":
        operands = (each if isinstance(each, Symbol) else np.asarray(each, float) for each in inputs)
        result = self._node(_OPERATIONS[ufunc], *operands)
        return self._node("Cast", result, to=TensorProto.DOUBLE) if ufunc is np.greater_equal else result

    def take(self, indices: np.ndarray, axis: int) -> "Symbol":
        return self._node("Gather", self, np.asarray(indices, np.int64), axis=axis)

    def reshape(self, shape: tuple[int, ...]) -> "Symbol":
        return self._node("Reshape", self, np.array(shape, np.int64))

    def transpose(self, order: tuple[int, ...]) -> "Symbol":
        return self._node("Transpose", self, perm=order)

    def sum(self, axis: int, keepdims: bool = False) -> "Symbol":
        return self._node("ReduceSum", self, np.array([axis], np.int64), keepdims=int(keepdims))

    def max(self, axis: int, keepdims: bool = False) -> "Symbol":
        return self._node("ReduceMax", self, axes=[axis], keepdims=int(keepdims))

    def _node(self, operation: str, *inputs: "Symbol | np.ndarray", **attributes: Any) -> "Symbol":
        symbols = [
            each if isinstance(each, Symbol) else self._node("Constant", value=numpy_helper.from_array(each))
            for each in inputs
        ]
        name = f"value_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operation, [each.name for each in symbols], [name], **attributes))
        return Symbol(name, self.nodes)


def export(formulas: Formulas, feature_names: Names, classes: np.ndarray | None) -> bytes:
    d = formulas.centers.shape[-1]
    x = Symbol("X", [])
    if formulas.has_std:
        outputs = dict(zip(("mean", "std"), formulas.mean_and_std(x, True), strict=True))
    else:
        name = {"identity": "mean", "sign": "decision", "votes": "decision"}.get(formulas.link, "probabilities")
        outputs = {name: formulas.mean(x)}
    width = formulas.mean(np.zeros((1, d))).shape[1]
    shape: list[str | int] = ["rows"] if width == 1 else ["rows", width]
    for name, value in outputs.items():
        shaped = value.reshape((-1,) if width == 1 else (-1, width))
        x.nodes.append(helper.make_node("Identity", [shaped.name], [name]))
    graph = helper.make_graph(
        x.nodes,
        "pyro_msgp",
        [helper.make_tensor_value_info("X", TensorProto.DOUBLE, ["rows", d])],
        [helper.make_tensor_value_info(name, TensorProto.DOUBLE, shape) for name in outputs],
    )
    model = helper.make_model(
        graph, producer_name="pyro_msgp", ir_version=8, opset_imports=[helper.make_opsetid("", 17)]
    )
    labels = (labels_to_tree(classes) or {}).get("items")
    helper.set_model_props(model, {"feature_names": json.dumps(feature_names), "classes": json.dumps(labels)})
    return model.SerializeToString()
