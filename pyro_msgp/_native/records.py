"""Vectors, matrices and records in memory that Python and native code share."""

import inspect
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeAlias, cast, get_origin

import numpy as np

Ints: TypeAlias = Annotated[np.ndarray, "Ints"]
Floats: TypeAlias = Annotated[np.ndarray, "Floats"]
"""Vectors. Native code knows where they start, but not how long they are: it checks no index, and its only slice
is ``vector[k:]``."""
Matrix: TypeAlias = Annotated[np.ndarray, "Matrix"]
"""Of floats, as the field of a ``Record``. ``matrix[i]`` is a row."""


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
