"""The types and the built-in functions of native code. ``translate.py`` says which Python it takes.

Native code is Python too: unless it calls a C function by its address, it also runs as it is, only more slowly.
"""

import ctypes
import inspect
import struct
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeAlias, TypeVar, cast, get_origin

import numpy as np

Ints: TypeAlias = Annotated[np.ndarray, "Ints"]
Floats: TypeAlias = Annotated[np.ndarray, "Floats"]
"""Vectors. Native code knows where they start, but not how long they are."""
Matrix: TypeAlias = Annotated[np.ndarray, "Matrix"]
"""Of floats, as the field of a ``Record``. ``matrix[i]`` is a row, and ``matrix[i, j]`` an entry."""

_F = TypeVar("_F", bound=Callable[..., Any])


class NotCompilable(Exception):
    """Its message says why, as a clause about "it", the function."""


class Field(NamedTuple):
    kind: Any
    place: int
    """In the record's memory, in words of 8 bytes."""


class Record:
    """Named fields in memory that Python and native code share.

    A subclass annotates each as ``int``, ``float``, ``bool``, an array type, another record, or a ``list`` of
    records. Native code may assign to the first three kinds. Numbers start at zero, and arrays are not copied.
    """

    fields: ClassVar[dict[str, Field]] = {}
    words: ClassVar[int] = 0

    def __init_subclass__(cls) -> None:
        cls.fields = dict(cls.fields)
        for name, kind in inspect.get_annotations(cls).items():
            cls.fields[name] = field = Field(kind, cls.words)
            cls.words += 2 if kind == Matrix else 1
            setattr(cls, name, _number(field) if kind in (int, float, bool) else _reference(name, field))

    def __init__(self, **values: object) -> None:
        if missing := [
            k for k, field in self.fields.items() if field.kind not in (int, float, bool) and k not in values
        ]:
            raise TypeError(f"{type(self).__name__} needs {missing[0]!r}.")
        self._use(np.zeros(self.words, np.int64))
        for name, value in values.items():
            getattr(type(self), name).fset(self, value)

    @classmethod
    def over(cls, memory: np.ndarray) -> Self:
        """One of numbers alone, in so many ``words`` that another process may have mapped too."""
        record = object.__new__(cls)
        record._use(memory)
        return record

    def _use(self, memory: np.ndarray) -> None:
        self.address, self._held = memory.ctypes.data, dict[object, Any]()
        self._ints = memory.data.cast("B").cast("q")
        self._floats = memory.data.cast("B").cast("d")


def _number(field: Field) -> property:
    kind, place = field

    def get(record: Record) -> object:
        return record._floats[place] if kind is float else kind(record._ints[place])

    def set_(record: Record, value: Any) -> None:
        if kind is float:
            record._floats[place] = float(value)
        else:
            record._ints[place] = int(value)

    return property(get, set_)


def _reference(name: str, field: Field) -> property:
    kind, place = field

    def set_(record: Record, value: Any) -> None:
        record._held[name] = value
        if get_origin(kind) is list:
            value = record._held[place] = np.array([each.address for each in value], np.int64)
        record._ints[place] = address_of(value, Ints if get_origin(kind) is list else kind, name)
        if kind == Matrix:
            record._ints[place + 1] = value.shape[1]

    return property(lambda record: record._held[name], set_)


def address_of(value: Any, kind: Any, name: str) -> int:
    """Native code trusts what it is given, so this checks the type and the layout."""
    if isinstance(kind, type):
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be a {kind.__name__}; got {type(value).__name__}.")
        return cast(Record, value).address
    dtype, ndim = np.int64 if kind == Ints else np.float64, 2 if kind == Matrix else 1
    if not (value.dtype == dtype and value.ndim == ndim and value.flags.c_contiguous):
        raise TypeError(f"{name} must be a contiguous array of {dtype.__name__}, with {ndim} dimension(s).")
    return value.ctypes.data


class Exported(NamedTuple):
    """A C function of one of SciPy's Cython modules, which may have one for each ``signature``."""

    module: str
    name: str
    signature: str = ""

    @cache  # noqa: B019
    def address(self) -> int:
        name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        table = import_module(self.module).__pyx_capi__
        for capsule in (table.get(prefix + self.name) for prefix in ("", "__pyx_fuse_0", "__pyx_fuse_1")):
            if capsule and name_of(capsule).decode().startswith(self.signature):
                return pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name_of(capsule))
        raise NotCompilable(f"it needs {self.name}, which this version of {self.module} does not export")


class Foreign(NamedTuple):
    """A C function from doubles to a double: a symbol of the process, an LLVM intrinsic, or one of SciPy's."""

    target: str | Exported
    python: Callable[..., float] | None = None

    def __call__(self, *arguments: float) -> float:
        if self.python is None:
            raise TypeError(f"{self.target} runs only once it has been translated.")
        return self.python(*arguments)


def in_python(quick: Callable[..., Any]) -> Callable[[_F], _F]:
    """Decorates native code that Python should not run as it is, with the function to run in its place."""

    def decorate(function: _F) -> _F:
        def run(*arguments: object) -> object:
            return quick(*arguments)

        run.native = function  # type: ignore[attr-defined]
        return cast(_F, run)

    return decorate


def call(address: int | Exported, *pointers: np.ndarray) -> None:
    """Call the C function at this address."""
    raise TypeError("This runs only once it has been translated.")


def bits(x: float) -> int:
    return struct.unpack("q", struct.pack("d", x))[0]


def from_bits(n: int) -> float:
    return struct.unpack("d", struct.pack("q", wrapped(n)))[0]


def single(x: float) -> float:
    """Rounded to single precision."""
    return float(np.float32(x))


def wrapped(n: int) -> int:
    """Cut to 64 bits with a sign, as native integers always are."""
    return (int(n) + 2**63) % 2**64 - 2**63
