"""Machine code for translated functions. Each is compiled once in a process."""

import ctypes
import threading
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType

import numpy as np

from .translate import source_of, translate

_LOCK = threading.Lock()
_ADDRESSES: dict[str, int] = {}
_ENGINES: list[object] = []
"""They own the code."""


def addresses(sources: Iterable[str], scope: Mapping[str, object], *, vectorize: bool) -> dict[str, int]:
    """The address of the function in each source."""
    with _LOCK:
        new = {f"f{k}": source for k, source in enumerate(sorted(set(sources) - _ADDRESSES.keys()))}
        if new:
            find = _compile(translate(new, scope), vectorize)
            _ADDRESSES.update({source: find(name) for name, source in new.items()})
        return _ADDRESSES


def native(function: Callable[..., None], vectorize: bool = False) -> Callable[..., None]:
    """``function`` of arrays, as machine code that runs without the interpreter's lock."""
    source = source_of(function)
    address = addresses([source], function.__globals__, vectorize=vectorize)[source]
    pointers = [ctypes.c_void_p] * function.__code__.co_argcount
    compiled = ctypes.CFUNCTYPE(None, *pointers)(address)

    def run(*arrays: np.ndarray) -> None:
        compiled(*(array.ctypes.data for array in arrays))

    return run


def exported(module: ModuleType, name: str, signature: str = "") -> int:
    """The address of a function in one of SciPy's Cython modules, which may have one for each type."""
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsules = (module.__pyx_capi__.get(prefix + name) for prefix in ("", "__pyx_fuse_0", "__pyx_fuse_1"))
    capsule = next(each for each in capsules if each and name_of(each).decode().startswith(signature))
    return pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name_of(capsule))


def _compile(text: str, vectorize: bool) -> Callable[[str], int]:
    # Loading LLVM would slow the import of the package.
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), opt=1, jit=True
    )
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, options)
    if vectorize:
        passes = builder.getModulePassManager()
    else:
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
    passes.run(module, builder)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    _ENGINES.append(engine)
    return engine.get_function_address
