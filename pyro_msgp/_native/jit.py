"""Machine code for translated functions. Each is compiled once in a process."""

import ctypes
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from .language import NotCompilable, address_of
from .translate import source_of, translate

_LOCK = threading.Lock()
_ADDRESSES: dict[str, int] = {}
_ENGINES: list[object] = []
"""They own the code."""


def addresses(sources: Iterable[str], scope: Mapping[str, object], *, vectorize: bool) -> dict[str, int]:
    """The address of the function in each source. It raises ``NotCompilable``."""
    with _LOCK, unless_unavailable():
        new = {f"f{k}": source for k, source in enumerate(sorted(set(sources) - _ADDRESSES.keys()))}
        if new:
            find = _compile(translate(new, scope), vectorize)
            _ADDRESSES.update({source: find(name) for name, source in new.items()})
        return _ADDRESSES


def native(function: Callable[..., None], vectorize: bool = False) -> Callable[..., None]:
    """``function`` of arrays and records, as machine code that runs without the interpreter's lock."""
    with unless_unavailable():
        source = source_of(function)
    address = addresses([source], function.__globals__, vectorize=vectorize)[source]
    kinds = {name: kind for name, kind in function.__annotations__.items() if name != "return"}
    compiled = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(kinds))(address)

    def run(*values: object) -> None:
        compiled(
            *(address_of(value, kind, name) for value, (name, kind) in zip(values, kinds.items(), strict=True))
        )

    return run


@contextmanager
def unless_unavailable() -> Iterator[None]:
    """LLVM may fail to load, memory may not be executable, or the package may have come without its source."""
    try:
        yield
    except (ImportError, OSError, RuntimeError) as error:
        raise NotCompilable(f"it cannot be compiled on this machine ({type(error).__name__}: {error})") from error


def _compile(text: str, vectorize: bool) -> Callable[[str], int]:
    # Loading LLVM would slow the import of the package.
    from llvmlite import binding as llvm

    llvm.check_jit_execution()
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
    # A call of a symbol that is missing would crash the process.
    for function in module.functions:
        name = function.name
        if function.is_declaration and not name.startswith("llvm.") and not llvm.address_of_symbol(name):
            raise NotCompilable(f"it needs the C function {name}, which LLVM cannot find on this machine")
    engine.finalize_object()
    _ENGINES.append(engine)
    return engine.get_function_address
