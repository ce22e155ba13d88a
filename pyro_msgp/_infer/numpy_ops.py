"""Torch's commonest operations, written as NumPy expressions.

Each entry takes the operation's arguments, with arrays as their names in the program, and returns its source.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy.linalg import blas, lapack
from torch import Tensor

Spelling = Callable[..., str]


def _scaled(sign: str) -> Spelling:
    return lambda a, b, alpha=1: f"{a} {sign} {b}" if alpha == 1 else f"{a} {sign} {alpha} * {b}"


def _power(a: object, b: object) -> str:
    return f"{a}" if b == 1 else f"{a} * {a}" if b == 2 else f"{a} ** {b}"


def _clamp(a: object, low: object = None, high: object = None) -> str:
    a = a if low is None else f"np.maximum({a}, {low})"
    return f"{a}" if high is None else f"np.minimum({a}, {high})"


def _at(a: object, dim: int, index: str) -> str:
    return f"{a}[{':, ' * dim}{index}]" if dim >= 0 else f"{a}[..., {index}{', :' * (-1 - dim)}]"


_INFIX = {"mul": "*", "div": "/", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_INFIX |= {"logical_and": "&", "bitwise_and": "&"}
ELEMENTWISE: dict[str, Spelling] = {
    **{name: f"{{}} {sign} {{}}".format for name, sign in _INFIX.items()},
    **{name: f"np.{name}({{}})".format for name in ("exp", "log", "log1p", "sqrt", "abs", "tanh", "sin", "cos")},
    **dict.fromkeys(("alias", "clone", "detach", "expand"), lambda a, *_, **__: f"{a}"),
    "add": _scaled("+"),
    "sub": _scaled("-"),
    "rsub": lambda a, b: f"{b} - {a}",
    "neg": "-{}".format,
    "reciprocal": "1 / {}".format,
    "addcmul": lambda a, b, c, value=1: f"{a} + {value} * {b} * {c}",
    "pow": _power,
    "clamp": _clamp,
    "where": "np.where({}, {}, {})".format,
}
"""These broadcast, so their arguments need not have been expanded."""
STRUCTURAL: dict[str, Spelling] = {
    "sum": lambda a, dim=None, keepdim=False: f"add_up({a}, {tuple(dim) if dim else None}, None, None, {keepdim})",
    "mean": lambda a, dim, keepdim=False: f"{a}.mean({tuple(dim)}, keepdims={keepdim})",
    "logsumexp": lambda a, dim, keepdim=False: f"np.logaddexp.reduce({a}, {tuple(dim)}, keepdims={keepdim})",
    "select": lambda a, dim, index: _at(a, dim, str(index)),
    "slice": lambda a, dim=0, start=None, end=None, step=1: _at(a, dim, f"{start}:{end}:{step}"),
    "split_with_sizes": lambda a, sizes, dim=0: "[{}]".format(
        ", ".join(_at(a, dim, f"{sum(sizes[:k])}:{sum(sizes[: k + 1])}") for k in range(len(sizes)))
    ),
    "split": lambda a, size, dim=0: f"[{_at(a, dim, f':{size}')}]",
    "all": lambda a, dim: f"np.logical_and.reduce({a}, {dim})",
    "permute": "{}.transpose({})".format,
    "t": "{}.T".format,
    "transpose": "{}.swapaxes({}, {})".format,
    "diagonal": lambda a, offset=0, dim1=0, dim2=1: f"{a}.diagonal({offset}, {dim1}, {dim2})",
    "cat": lambda parts, dim=0: f"np.concatenate({parts}, {dim})",
    "stack": lambda parts: f"np.array({parts})",
    **dict.fromkeys(("mm", "mv", "dot"), "{}.dot({})".format),
    "bmm": "{} @ {}".format,
    "linalg_cholesky_ex": lambda a: f"dpotrf({a}, 1)",
    "linalg_solve_triangular": lambda a, b, upper, left=True: (
        f"dtrsm(1.0, {a}, {b}, {+(not left)}, {+(not upper)})"
    ),
}
RESHAPES = ("view", "_unsafe_view", "squeeze", "unsqueeze")
PLACEMENTS = ("tril", "triu", "select_backward", "slice_backward", "diagonal_backward", "diag_embed")
"""These only move their argument's entries among zeros, so an index made once stands for them."""


def in_torch(
    operation: Callable[..., Tensor | Sequence[Tensor]], *args: object, **kwargs: object
) -> np.ndarray | list[np.ndarray]:
    """Any other operation, on arrays."""
    result = operation(*map(_as_tensor, args), **kwargs)
    return result.numpy() if isinstance(result, torch.Tensor) else [part.numpy() for part in result]


def _as_tensor(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return torch.from_numpy(value if value.flags.writeable else np.array(value))
    return list(map(_as_tensor, value)) if isinstance(value, list) else value


def place(values: np.ndarray, shape: tuple[int, ...], source: np.ndarray, target: np.ndarray) -> np.ndarray:
    result = np.zeros(shape, values.dtype)
    result.put(target, values.take(source))
    return result


NAMESPACE = {
    "np": np,
    "inf": np.inf,
    "nan": np.nan,
    "aten": torch.ops.aten,
    "add_up": np.add.reduce,
    "dpotrf": lapack.dpotrf,
    "dtrsm": blas.dtrsm,
    "in_torch": in_torch,
    "place": place,
}
