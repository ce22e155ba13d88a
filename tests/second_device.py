"""A second device for machines without a GPU: it computes on the CPU, and refuses what CUDA would refuse."""

from collections import Counter
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
COUNTS = Counter()
"""The "operations" on the device so far, and the "reads" of it, for which a host would wait."""
SIZED_BY_VALUES = {"nonzero", "masked_select", "_unique2", "unique_dim", "_linalg_check_errors"}
MAY_MIX = {"copy_", "index", "index_put", "index_put_", "_index_put_impl_"}


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        outer = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=DEVICE, **layout)
        outer.inner = inner
        return outer

    def __format__(self, spec):
        return format(self.inner, spec)

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return run(operation, args, kwargs or {})


def run(operation, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    away, name = any(isinstance(x, Elsewhere) for x in tensors), operation.overloadpacket.__name__
    if not away and kwargs.get("device") != DEVICE:
        return operation(*args, **kwargs)
    # CUDA takes single numbers from the CPU in arithmetic, and indices from there too.
    numbers_mix = torch.Tag.pointwise in operation.tags or name in ("fill_", "masked_fill_")
    here = [x for x in tensors if not isinstance(x, Elsewhere) and (x.ndim or not numbers_mix)]
    if away and here and not (name in MAY_MIX and (name == "copy_" or isinstance(args[0], Elsewhere))):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}.")
    inner_args, inner_kwargs = tree_map_only(Elsewhere, lambda x: x.inner, (args, kwargs))
    result = operation(
        *inner_args, **inner_kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {})
    )
    leaves = (kwargs.get("device") or DEVICE) != DEVICE or (name == "copy_" and not isinstance(args[0], Elsewhere))
    is_masked = name == "index" and any(x.dtype == torch.bool for x in tensors[1:])
    COUNTS["operations"] += not operation.is_view
    COUNTS["reads"] += leaves or is_masked or name in SIZED_BY_VALUES or isinstance(result, bool | int | float)
    if leaves:
        return result
    wrapped = tree_map_only(torch.Tensor, Elsewhere, result)
    return return_and_correct_aliasing(operation, args, kwargs, wrapped) if away else wrapped


class Factories(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return run(operation, args, kwargs or {})


class FromPython(TorchFunctionMode):
    """torch makes these without its dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.tolist:
            return args[0].cpu().tolist()
        if function is torch.Tensor.new_tensor and args[0].device == DEVICE:
            function, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, "device": DEVICE} | kwargs
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": None}).to(DEVICE)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[0], Elsewhere):
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(x, dtype=torch.long) if isinstance(x, list | range) else x for x in parts)
            rest = [
                torch.tensor(x, dtype=args[0].dtype).to(DEVICE) if isinstance(x, int | float) else x
                for x in args[2:]
            ]
            return function(args[0], index, *rest)
        return function(*args, **kwargs)


@contextmanager
def second_device():
    with Factories(), FromPython():
        yield DEVICE
