"""Compiling a torch function: run it once with its gradient, and write down each operation on its argument.

The record is the function only if no other argument would lead to other operations. So whatever lets Python see a
value that depends on the argument is refused here, with the line that did it.
"""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .._core.isolation import RECORDING
from . import kernels
from .jit import native
from .marks import NotCompilable
from .operations import MOVES, RULES, VARYING_INDEX, move
from .program import Program, link
from .stand_ins import ALIASES, STAND_INS
from .tape import MAX_NUMBERS, Places, Tape

_SHAPE_ONLY = {"zeros_like", "ones_like", "empty_like", "full_like", "is_same_size", "_unsafe_view"}
_SHAPE_ONLY |= {"new_zeros", "new_ones", "new_empty", "new_full", "new_empty_strided"}
_CHECK = "_linalg_check_errors"
_READS = {"_local_scalar_dense", "equal", "allclose", "is_nonzero"}
_EXPORTS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_PLUMBING = (
    "torch.",
    "pyro.",
    "numpy.",
    "contextlib",
    "functools",
    __package__,
    "pyro_msgp._core.",
    "pyro_msgp._infer.",
)


def compile_function(
    function: Callable[[Tensor], Tensor], point: Tensor, limit: int = MAX_NUMBERS, rounded: bool = False
) -> Program:
    """The value () and the gradient of a function of one float64 vector. It raises ``NotCompilable``.

    All its work is in double precision, unless it is ``rounded`` wherever the function's own is in single.
    """

    def with_gradient(z: Tensor) -> list[Tensor]:
        value = function(z)
        return [value, torch.autograd.grad(value, z, materialize_grads=True)[0] if value.requires_grad else 0 * z]

    return _compile(with_gradient, function, point, _Recorder(limit, rounded))


def compile_values(function: Callable[[Tensor], Tensor], point: Tensor) -> Program:
    """The same for a function that gives a vector, and without a gradient."""
    return _compile(lambda z: [function(z)], function, point, _Recorder(MAX_NUMBERS, False))


def _compile(
    results_at: Callable[[Tensor], list[Tensor]],
    function: Callable[[Tensor], Tensor],
    point: Tensor,
    recorder: "_Recorder",
) -> Program:
    native(kernels.run)  # On a machine that cannot compile, this is the clearest error.
    try:
        return _record(results_at, function, point, recorder)
    except NotCompilable:
        raise
    except (
        Exception
    ) as error:  # If the function itself is at fault, it raises this again when it is run as written.
        raise NotCompilable(recorder.problem or f"recording it raised {type(error).__name__}: {error}") from error


def _record(
    results_at: Callable[[Tensor], list[Tensor]],
    function: Callable[[Tensor], Tensor],
    point: Tensor,
    recorder: "_Recorder",
) -> Program:
    z = point.detach().clone().requires_grad_()
    inputs = recorder.tape.block(len(z))
    recorder.write(z, inputs)
    with _recording(), recorder, _Exits(recorder):
        results = results_at(z)
    if recorder.problem:
        raise NotCompilable(recorder.problem)
    for k in recorder.first_checks.values():
        with contextlib.suppress(torch.linalg.LinAlgError), _recording(), _Failing(k) as failing:
            function(z)
            if failing.where:
                raise NotCompilable(f"it catches the error of a factorization{failing.where}")
    return link(
        recorder.tape, inputs, np.concatenate([recorder.tape.place(recorder.read(x)).ravel() for x in results])
    )


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    token = RECORDING.set(True)
    try:
        with torch.enable_grad():
            yield
    finally:
        RECORDING.reset(token)


class _Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise torch imports its own compiler, which takes seconds.
        return False


class _Recorder(_Mode):
    """It keeps the places of each storage that depends on the point. Views and work in place then need no care."""

    def __init__(self, limit: int, rounded: bool) -> None:
        super().__init__()
        self.tape, self.rounded = Tape(limit), rounded
        self.storages: dict[int, tuple[Places, object]] = {}
        self.problem = ""
        self.checks = 0
        self.first_checks: dict[object, int] = {}
        """For each line of calls that leads to a factorization, the number of its first one."""

    def refuse(self, reason: str) -> None:
        """An exception might be caught by the function itself."""
        self.problem = self.problem or reason + _where()

    def follows(self, x: object) -> bool:
        if isinstance(x, list | tuple):
            return any(map(self.follows, x))
        return isinstance(x, Tensor) and x.layout == torch.strided and _key(x) in self.storages

    def read(self, x: Any) -> Any:
        if not self.follows(x):
            return x
        if not isinstance(x, Tensor):
            return [self.read(each) for each in x]
        return self._view(x).copy()

    def write(self, x: Tensor, places: Places) -> None:
        if x.is_complex():
            raise NotCompilable("it uses complex numbers")
        if not x.numel():
            return
        if not self.follows(x):
            size = x.untyped_storage().nbytes() // x.element_size()
            rest = (
                self.tape.place(x.as_strided((size,), (1,), 0)) if size > x.numel() else np.zeros(size, np.int64)
            )
            # Holding the storage keeps its address from being used again.
            self.storages[_key(x)] = rest.copy(), x.untyped_storage()
        self._view(x)[...] = places

    def __torch_dispatch__(self, operation: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__.removesuffix("_")
        if name == _CHECK:
            calls = tuple((frame.f_code, line) for frame, line in traceback.walk_stack(None))
            self.first_checks.setdefault(calls, self.checks)
            self.checks += 1
        if torch.Tag.nondeterministic_seeded in operation.tags:
            self.refuse(f"it draws random numbers with {name}")
        aliases = operation.is_view or torch.Tag.inplace_view in operation.tags
        if self.problem or aliases or name in _SHAPE_ONLY or not self.follows([*args, *kwargs.values()]):
            return operation(*args, **kwargs)
        # The rule must see the arguments before work in place changes them.
        places = self._guarded(name, lambda: self._apply(name, operation, args, kwargs))
        result = operation(*args, **kwargs)
        if not self.problem and result is not None:
            self._guarded(name, lambda: self._keep(name, result, places))
        return result

    def _guarded(self, name: str, work: Callable[[], object]) -> object:
        try:
            return work()
        except NotCompilable as error:
            self.refuse(str(error))
        except Exception as error:
            self.refuse(f"it uses {name} in a form that has no native version ({error})")
        return None

    def _apply(self, name: str, operation: Any, args: Any, kwargs: Any) -> object:
        schema = [argument for argument in operation._schema.arguments if not argument.is_out]
        given = self.read([*args, *(kwargs.get(each.name, each.default_value) for each in schema[len(args) :])])
        if name == _CHECK:
            self.tape.failures.append(given[0])
            return None
        if name in _READS:
            raise NotCompilable("it branches on a latent value, or makes a Python number of one")
        whole = isinstance(args[0], Tensor) and args[0].dtype != torch.bool
        if (name.startswith("bitwise") and whole) or "reduce" in kwargs:
            raise NotCompilable(f"it uses {operation}, which has no native version")
        if "index_put" in name and any(self.follows(x) and x.dtype != torch.bool for x in args[1]):
            raise NotCompilable(VARYING_INDEX)
        if rule := RULES.get(f"{name}.{operation._overloadname}", RULES.get(name)):
            return rule(self.tape, *given)
        if name in MOVES:
            return move(self.tape, operation, MOVES[name], *given[: len([a for a in schema if not a.kwarg_only])])
        if torch.Tag.dynamic_output_shape in operation.tags:
            raise NotCompilable(VARYING_INDEX)
        raise NotCompilable(f"it uses {name}, which has no native version")

    def _keep(self, name: str, result: Any, places: Any) -> None:
        if isinstance(result, Tensor):
            if name in ("copy", "_to_copy", "add", "fill") and not result.is_floating_point():
                places = self.tape.map("a != 0" if result.dtype == torch.bool else "trunc(a)", places)
            result, places = [result], [places]
        for tensor, part in zip(result, places, strict=True):
            rounds = self.rounded and tensor.dtype == torch.float32 and tensor.numel()
            self.write(tensor, self.tape.map("single(a)", part) if rounds else part)

    def _view(self, x: Tensor) -> Places:
        whole = self.storages[_key(x)][0]
        strides = [8 * stride for stride in x.stride()]
        return np.ndarray(x.shape, np.int64, whole, 8 * x.storage_offset() * bool(x.numel()), strides)


class _Exits(TorchFunctionMode):
    """It sees the ways out of torch that pass by its dispatcher, and calls before autograd does."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if function in _EXPORTS and self.recorder.follows(args[0]):
            self.recorder.refuse(f"a latent value leaves torch through {function.__name__}")
        if function in _FROM_LISTS and self.recorder.follows([x for x in args if isinstance(x, list | tuple)]):
            self.recorder.refuse(f"it copies latent values with {function.__name__}, which loses their gradient")
        if function in STAND_INS and self.recorder.follows(args) and not {"out", "dtype"} & set(kwargs or ()):
            function, kwargs = STAND_INS[function], {ALIASES.get(key, key): x for key, x in (kwargs or {}).items()}
        return function(*args, **kwargs or {})


class _Failing(_Mode):
    """Makes one factorization fail, to see whether the error gets out."""

    def __init__(self, skip: int) -> None:
        super().__init__()
        self.skip, self.where = skip, ""

    def __torch_dispatch__(self, operation: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if operation.overloadpacket.__name__ == _CHECK:
            self.skip -= 1
            if self.skip == -1:
                self.where = _where()
                raise torch.linalg.LinAlgError("A trial failure.")
        return operation(*args, **kwargs or {})


def _key(x: Tensor) -> int:
    return 0 if x._is_zerotensor() else x.untyped_storage().data_ptr()


def _where() -> str:
    """The innermost line of the function's own code. In the backward pass there is none."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is _record.__code__:
            break
        if not frame.f_globals.get("__name__", "").startswith(_PLUMBING):
            (entry,) = traceback.extract_stack(frame, 1)
            return f", at {entry.filename}:{entry.lineno}" + (f" ({entry.line})" if entry.line else "")
    return ", in its gradient"
