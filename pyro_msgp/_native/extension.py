"""The types of ``records.py``, as numba is told of them through its extension API.

numba's own arrays and structs count references and wrap negative indices in every inner loop. Here each is one
pointer into memory that Python owns.
"""

import ctypes
import hashlib
import operator
from collections.abc import Callable, Sequence
from importlib import import_module
from types import FunctionType
from typing import Any, get_args, get_origin

import numba
from llvmlite import binding
from numba import extending, types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate

from .marks import NotCompilable, SciPyFunction, call
from .records import Floats, Ints, Matrix, Record

VERSION = hashlib.sha256(__loader__.get_data(__file__)).hexdigest()  # type: ignore[name-defined]
"""A change here makes all cached code stale."""
_REGISTERED: set[object] = set()


class VectorType(types.CPointer):
    """``vector[k:]`` is the pointer to entry k."""


class MatrixType(types.Type):
    """Where it starts, and the length of a row."""


class RecordType(types.Type):
    def __init__(self, record: type[Record]) -> None:
        self.record = record
        super().__init__(f"{record.__module__}.{record.__name__}")


FLOATS, INTS, MATRIX = VectorType(types.float64), VectorType(types.int64), MatrixType("Matrix")
_TYPES: dict[Any, Any] = {
    int: types.int64,
    float: types.float64,
    bool: types.boolean,
    Floats: FLOATS,
    Ints: INTS,
    Matrix: MATRIX,
}


def compile_entry(function: Callable[..., None], kinds: Sequence[Any], cache: bool) -> Any:
    """numba's C function for one that takes arguments of these kinds."""
    return numba.cfunc(types.void(*map(_type_of, kinds)), cache=cache, **_options(function))(function)


def address_within(entry: Any) -> int:
    """Of the function that a C ``entry`` wraps, for ``call``. Going through the wrapper slows jumps by 15%."""
    return entry._library.get_pointer_to_function(entry.native_name.removeprefix("cfunc."))


def register(value: object) -> None:
    """Let native code call it, if it is a function."""
    if not isinstance(value, FunctionType | SciPyFunction) or value is call or value in _REGISTERED:
        return
    if isinstance(value, SciPyFunction):
        binding.add_symbol(_symbol(value), _address_in_scipy(value))
    else:
        body = getattr(value, "native", value)
        # A loop that calls a function of single numbers is vectorized only if that is inlined.
        options = _options(body) | {"forceinline": body.__module__.endswith(".scalars")}
        extending.overload(value, jit_options=options, strict=False)(lambda *arguments: body)
    _REGISTERED.add(value)


def _options(function: Callable[..., Any]) -> dict[str, object]:
    """Dividing by zero gives inf or NaN, as in torch."""
    liberties = {"contract", "reassoc"} if hasattr(function, "sums_in_any_order") else {"contract"}
    return {"error_model": "numpy", "fastmath": liberties, "boundscheck": False}


def _type_of(kind: Any) -> Any:
    if get_origin(kind) is list:
        return VectorType(_type_of(get_args(kind)[0]))
    return _TYPES[kind] if kind in _TYPES else RecordType(kind)


# Records.

extending.register_model(RecordType)(extending.models.OpaqueModel)


@extending.infer_getattr
class _Fields(AttributeTemplate):
    key = RecordType

    def generic_resolve(self, record: RecordType, name: str) -> Any:
        return _type_of(record.record.fields[name].kind) if name in record.record.fields else None


def _field(context: Any, builder: Any, record: RecordType, start: Any, name: str) -> tuple[Any, Any, Any]:
    """A pointer to it, its type, and the type that it is stored as."""
    kind, place = record.record.fields[name]
    stored = _type_of(int if kind is bool else kind)
    word = builder.gep(start, [context.get_constant(types.intp, 8 * place)])
    return builder.bitcast(word, context.get_value_type(stored).as_pointer()), _type_of(kind), stored


@extending.lower_getattr_generic(RecordType)
def _get_field(context: Any, builder: Any, record: RecordType, start: Any, name: str) -> Any:
    pointer, kind, stored = _field(context, builder, record, start, name)
    return context.cast(builder, builder.load(pointer), stored, kind)


@extending.lower_setattr_generic(RecordType)
def _set_field(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    pointer, _, stored = _field(context, builder, signature.args[0], values[0], name)
    builder.store(context.cast(builder, values[1], signature.args[1], stored), pointer)


# Vectors and matrices.

extending.register_model(VectorType)(extending.models.PointerModel)


@extending.register_model(MatrixType)
class _MatrixModel(extending.models.StructModel):
    def __init__(self, manager: Any, matrix: MatrixType) -> None:
        super().__init__(manager, matrix, [("start", FLOATS), ("row_length", types.int64)])


@extending.type_callable(operator.getitem)
def _type_of_part(context: Any) -> Any:
    def typer(whole: Any, index: Any) -> Any:
        if isinstance(whole, VectorType) and isinstance(index, types.SliceType):
            return whole
        return FLOATS if whole == MATRIX and isinstance(index, types.Integer) else None

    return typer


@extending.lower_builtin(operator.getitem, VectorType, types.SliceType)
def _rest_of_vector(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [context.make_helper(builder, signature.args[1], values[1]).start])


@extending.lower_builtin(operator.getitem, MatrixType, types.Integer)
def _row_of_matrix(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    matrix = context.make_helper(builder, MATRIX, values[0])
    return builder.gep(matrix.start, [builder.mul(values[1], matrix.row_length)])


# C functions.


@extending.type_callable(call)
def _type_of_call(context: Any) -> Any:
    return lambda address, operands, workspace: types.void


@extending.lower_builtin(call, types.int64, VectorType, VectorType)
def _call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    address, *pointers = values
    kernel = context.call_conv.get_function_type(types.void, signature.args[1:])
    target = builder.inttoptr(address, kernel.as_pointer())
    # The convention has places for a result and an exception. A kernel has neither.
    spare = [cgutils.alloca_once(builder, kind.pointee) for kind in kernel.args[: -len(pointers)]]
    builder.call(target, [*spare, *pointers])
    return context.get_dummy_value()


@extending.typeof_impl.register(SciPyFunction)
def _type_of_scipy_function(function: SciPyFunction, context: Any) -> Any:
    result = types.float64 if "d" in function.arguments else types.void
    arguments = [{"d": types.float64, "F": FLOATS, "I": INTS}[letter] for letter in function.arguments]
    return types.ExternalFunction(_symbol(function), result(*arguments))


def _symbol(function: SciPyFunction) -> str:
    """Cached code finds it by this name, since its address differs from process to process."""
    return f"pyro_msgp_{function.name}"


def _address_in_scipy(function: SciPyFunction) -> int:
    """A special function may have a version for complex numbers too, under another prefix."""
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    table = import_module(function.module).__pyx_capi__
    for name in (prefix + function.name for prefix in ("", "__pyx_fuse_0", "__pyx_fuse_1")):
        if name in table and b"complex" not in name_of(table[name]):
            return extending.get_cython_function_address(function.module, name)
    raise NotCompilable(f"it needs {function.name}, which this version of {function.module} does not export")
