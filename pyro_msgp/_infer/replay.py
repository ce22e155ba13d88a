"""A log density and its gradient, recorded once as a torch graph and then replayed as a NumPy program.

A small Pyro model spends nearly all its time in handlers and in autograd's bookkeeping, and on small arrays
a NumPy call costs a third of a torch call. The replay is about ten times as fast.
"""

import math
import operator
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map_only

from .density import Differentiated, LogDensity, differentiate
from .numpy_ops import ELEMENTWISE, NAMESPACE, PLACEMENTS, RESHAPES, STRUCTURAL

_FEW_EVALUATIONS = 500
_MAX_VALUES = 2**17
"""With more basis values, the arithmetic outweighs the bookkeeping, and a replay only holds on to memory."""
_VECTORIZED = 1000
"""From this many numbers, torch's exponential and logarithm are the faster ones."""
_NEUTRAL = {"add": 0, "mul": 1}


def repays_compiling(density: LogDensity, evaluations: int) -> bool:
    size = density.n_rows * max(1, sum(function.n_basis for function in density.functions))
    return density.start.device.type == "cpu" and size <= _MAX_VALUES and evaluations > _FEW_EVALUATIONS


def with_gradient(function: Differentiated, z: Tensor) -> Tensor:
    """The value as a tensor, whose gradient autograd finds ready."""
    value, gradient = function(z.detach())
    return value + (z - z.detach()) @ gradient.clone()


def compiled(function: Callable[[Tensor], Tensor], z: Tensor, other: Tensor) -> Differentiated | None:
    """A replay of ``function`` as it runs at ``z``, or None unless that is also right at ``other``.

    ``make_fx`` refuses a function that branches on its values. The check at ``other`` catches values that left
    torch, as through NumPy.
    """
    # It is slow to import.
    from torch.fx.experimental.proxy_tensor import make_fx

    def both(z: Tensor) -> tuple[Tensor, Tensor]:
        z = z.detach().requires_grad_()
        value = function(z)
        return value.detach(), torch.autograd.grad(value, z)[0]

    try:
        with warnings.catch_warnings(action="ignore"):
            module = make_fx(both)(z)
            with torch.no_grad():
                module = make_fx(torch.func.functionalize(module))(z)
            module.graph.eliminate_dead_code(lambda node: node.is_impure() or "check_errors" in node.name)
            replay = partial(_replay, translate(module, z), function)
    except Exception:  # A user's model can do anything that these cannot record. It then runs as written.
        return None

    (value, gradient), (expected, expected_gradient) = replay(other), differentiate(function, other)
    same = abs(value - expected) <= 1e-6 * (1 + abs(expected))
    return replay if same and (gradient - expected_gradient).norm() <= 1e-4 * expected_gradient.norm() else None


def _replay(program: "Program", function: Callable[[Tensor], Tensor], z: Tensor) -> tuple[float, Tensor]:
    try:
        result = program(z.detach().numpy())
    except RuntimeError:
        # Let the model itself fail, with a traceback that leads to its own code.
        return differentiate(function, z)
    if result is None or not math.isfinite(result[0] + result[1].sum()):
        return math.nan, torch.zeros_like(z)
    return float(result[0]), torch.from_numpy(result[1].copy())


@dataclass
class Program:
    """Source and constants, which can be sent to another process. It returns None if a factorization fails."""

    source: str
    constants: dict[str, object]

    def __call__(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        with np.errstate(all="ignore"):
            return self._function(z)

    def __reduce__(self) -> tuple[object, ...]:
        return Program, (self.source, self.constants)

    @cached_property
    def _function(self) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray] | None]:
        namespace = NAMESPACE | self.constants
        exec(self.source, namespace)
        return cast(Callable, namespace["program"])


class _Name(str):
    """A variable of the program. It prints without quotes inside lists too."""

    __repr__ = str.__str__


def translate(module: fx.GraphModule, z: Tensor) -> Program:
    """``module`` must have no operation that works in place, and return a flat tuple."""
    writer = _Writer(module)
    with torch.no_grad(), np.errstate(all="ignore"):
        writer.run(z)
    return Program("\n    ".join(["def program(z):", *writer.lines]), writer.constants)


class _Writer(fx.Interpreter):
    """Runs the graph, and writes for each node the first expression that gives the same result."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.lines: list[str] = []
        self.constants: dict[str, object] = {}
        self.scope: dict[str, Any] = dict(NAMESPACE)
        self.names: dict[fx.Node, _Name] = {}
        self.known: dict[str, _Name] = {}

    def run_node(self, n: fx.Node) -> object:
        value = super().run_node(n)
        arrays = tree_map_only(Tensor, lambda tensor: tensor.detach().numpy()[()], value)
        operation = getattr(n.target, "_opname", "")
        if n.op == "placeholder":
            self.names[n], self.scope["z"] = _Name("z"), arrays
        elif n.op == "output":
            self.lines.append(f"return {fx.map_arg(n.args[0], self._expanded)}")
        elif operation == "_linalg_check_errors":
            self.lines.append(f"if np.count_nonzero({fx.map_arg(n.args[0], self._expanded)}): return None")
        elif self._is_constant(n, operation):
            self.names[n] = self._constant(arrays)
        else:
            self.names[n] = self._assign(self._expression(n, operation, arrays))
        return value

    def _is_constant(self, node: fx.Node, operation: str) -> bool:
        shape_only = operation.endswith("_like") or operation.startswith("new_")
        return shape_only or all(self.names[other] in self.constants for other in node.all_input_nodes)

    def _expression(self, node: fx.Node, operation: str, expected: np.ndarray) -> str:
        if node.target is operator.getitem:
            return "{}[{}]".format(*fx.map_arg(node.args, self.names.get))
        try:
            expression = self._in_numpy(node, operation, expected)
            found = eval(expression, self.scope)
            if all(_agrees(*both) for both in zip(tree_leaves(found), tree_leaves(expected), strict=True)):
                return expression
        except Exception:
            pass  # There is no spelling, or none for these arguments, as for a batch of matrices.
        args = ", ".join(map(repr, fx.map_arg(node.args, self._expanded)))
        options = self._constant({key: value for key, value in node.kwargs.items() if key != "pin_memory"})
        return f"in_torch({node.target}, {args}, **{options})"

    def _in_numpy(self, node: fx.Node, operation: str, expected: np.ndarray) -> str:
        if operation in ("exp", "log") and expected.size >= _VECTORIZED:
            raise KeyError(operation)
        if operation in ELEMENTWISE:
            args: Any = fx.map_arg(node.args, self.names.get)
            if operation in _NEUTRAL and not node.kwargs:
                for a, b in (args, args[::-1]):
                    if np.all(self.constants.get(a, a) == _NEUTRAL[operation]):
                        return f"{b}"
            if "rounding_mode" not in node.kwargs:
                return ELEMENTWISE[operation](*args, **node.kwargs)
        args = fx.map_arg(node.args, self._expanded)
        if operation in RESHAPES or (operation == "sum" and self.scope[args[0]].size == expected.size):
            same = np.shape(self.scope[args[0]]) == expected.shape
            return f"{args[0]}" if same else f"{args[0]}.reshape({expected.shape})"
        if operation in PLACEMENTS:
            like = self.env[node.args[0]]  # type: ignore[index]
            numbers = torch.arange(1, like.numel() + 1, device="cpu").reshape(like.shape)
            moved = node.target(numbers, *node.args[1:], **node.kwargs).numpy().ravel()  # type: ignore[operator]
            source, target = self._constant(moved[moved > 0] - 1), self._constant(np.flatnonzero(moved))
            return f"place({args[0]}, {expected.shape}, {source}, {target})"
        return STRUCTURAL[operation](*args, **node.kwargs)

    def _expanded(self, node: fx.Node) -> _Name:
        """The node's variable at its full shape: ``expand`` is put off until an operation needs it."""
        name, value = self.names[node], self.env[node]
        if not isinstance(value, Tensor):
            return name
        if isinstance(self.scope[name], np.ndarray | np.generic) and self.scope[name].shape == value.shape:
            return name
        return self._assign(f"{name} * {self._constant(np.ones_like(value.detach().numpy()))}")

    def _constant(self, value: object) -> _Name:
        name = _Name(f"c{len(self.constants)}")
        self.constants[name] = self.scope[name] = value
        return name

    def _assign(self, expression: str) -> _Name:
        if expression in self.scope:
            return _Name(expression)
        if expression not in self.known:
            name = self.known[expression] = _Name(f"v{len(self.known)}")
            self.scope[name] = eval(expression, self.scope)
            self.lines.append(f"{name} = {expression}")
        return self.known[expression]


def _agrees(found: object, expected: np.ndarray) -> bool:
    if isinstance(found, int):
        return bool(found == expected)  # LAPACK's status.
    if not isinstance(found, np.ndarray | np.generic) or found.dtype != expected.dtype:
        return False
    if np.broadcast_shapes(found.shape, expected.shape) != expected.shape:
        return False
    size = np.abs(np.nan_to_num(np.asarray(expected, float), posinf=0, neginf=0)).max(initial=0)
    return bool(np.allclose(found, expected, rtol=1e-4, atol=1e-6 * size, equal_nan=True))
