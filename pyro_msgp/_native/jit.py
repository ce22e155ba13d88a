"""Machine code from numba, which is kept on disk.

numba's own cache notices only a change in a function's own file, and takes no function that has no file. So each
function is compiled under a name that stands for all that it depends on, as if it lay in a file of that name.
"""

import ctypes
import hashlib
import logging
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, get_args

from .marks import NotCompilable, SciPyFunction
from .records import Record, address_of

_LOCK = threading.Lock()


class _Entry(NamedTuple):
    owner: Any
    """numba's object, which holds the code."""
    from_c: int
    within: int


_COMPILED: dict[Callable[..., None], _Entry] = {}


def address(kernel: Callable[..., None]) -> int:
    """Where the machine code of a kernel starts, for ``call``. It raises ``NotCompilable``."""
    return _entry(kernel).within


def native(function: Callable[..., None]) -> Callable[..., None]:
    """``function`` as machine code that runs without the interpreter's lock."""
    kinds = _argument_kinds(function)
    compiled = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(kinds))(_entry(function).from_c)

    def run(*values: object) -> None:
        compiled(
            *(address_of(value, kind, name) for value, (name, kind) in zip(values, kinds.items(), strict=True))
        )

    return run


def cache_folder() -> Path:
    import numba
    import platformdirs

    versions = f"numba-{numba.__version__}-{sys.implementation.cache_tag}"
    return Path(numba.config.CACHE_DIR or platformdirs.user_cache_dir(), "pyro_msgp", versions)


def _entry(function: Callable[..., None]) -> _Entry:
    with _LOCK, _unless_unavailable():
        if function not in _COMPILED:
            # Loading numba would slow the import of the package.
            from . import extension

            compiled = _compiled(function)
            _COMPILED[function] = _Entry(compiled, compiled.address, extension.address_within(compiled))
        return _COMPILED[function]


def _compiled(function: Any) -> Any:
    from . import extension

    kinds, used = list(_argument_kinds(function).values()), _used_by(function, {})
    for each in used.values():
        extension.register(each)
    description = repr([extension.VERSION, *map(_described, [function, *kinds, *used.values()])])
    name = f"{function.__name__}_{hashlib.sha256(description.encode()).hexdigest()[:20]}"
    path = cache_folder() / f"{name}.py"
    renamed = FunctionType(
        function.__code__.replace(co_filename=str(path), co_name=name, co_qualname=name), function.__globals__
    )
    vars(renamed).update(vars(function))
    try:
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.touch()
            _say_once(f"pyro_msgp is compiling code for this machine. Later runs will find it in {path.parent}.")
        return extension.compile_entry(renamed, kinds, cache=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):
        _say_once(
            f"pyro_msgp is compiling code for this machine, and cannot keep it in {path.parent}. To spare later "
            "runs the wait, set NUMBA_CACHE_DIR to a new folder that it can write to."
        )
        return extension.compile_entry(renamed, kinds, cache=False)


@cache
def _say_once(message: str) -> None:
    logging.getLogger("pyro_msgp").warning(message)


def _argument_kinds(function: Callable[..., None]) -> dict[str, Any]:
    return {name: kind for name, kind in function.__annotations__.items() if name != "return"}


def _used_by(function: Any, used: dict[str, object]) -> dict[str, object]:
    """``used``, with the functions and the constants that ``function`` reads, directly or through others."""
    body = getattr(function, "native", function)
    for name in body.__code__.co_names:
        key = f"{body.__module__}.{name}"
        if name in body.__globals__ and key not in used:
            used[key] = value = body.__globals__[name]
            if isinstance(value, FunctionType):
                _used_by(value, used)
    return used


def _described(value: Any) -> object:
    """What the machine code depends on, in a form that is the same in every process."""
    if isinstance(value, FunctionType):
        code = getattr(value, "native", value).__code__
        return code.co_code, code.co_consts, code.co_names, hasattr(value, "sums_in_any_order")
    if isinstance(value, type) and issubclass(value, Record):
        return [(name, _described(field.kind)) for name, field in value.fields.items()]
    if isinstance(value, int | float | str | SciPyFunction):
        return value
    return [_described(each) for each in get_args(value)] or value.__name__


@contextmanager
def _unless_unavailable() -> Iterator[None]:
    """numba may fail to load, or memory may not be executable."""
    try:
        yield
    except (ImportError, OSError, RuntimeError) as error:
        raise NotCompilable(f"it cannot be compiled on this machine ({type(error).__name__}: {error})") from error
