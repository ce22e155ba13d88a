"""Training data: checked, read a chunk at a time, and perhaps spread over several processes.

This is the one file that knows about processes. Each computes the same loss L(θ, S) from S = Σ Sₚ(θ). Process p
finds the gradient ∂L/∂θ + size · ∂L/∂S · ∂Sₚ/∂θ, and the mean of those is the whole gradient, to the same bits
everywhere.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, distributed
from torch.utils._pytree import tree_map_only

from .._runtime.checks import Names
from .._runtime.encoding import Encoding
from .cells import cell_centers, count_distinct, some_rows
from .inputs import check_finite, read_amounts, read_targets
from .isolation import RECORDING

T = TypeVar("T")

COPIED_VALUES = 10**6
"""Up to this many inputs are copied, standardized and kept. More are read where they lie."""
SAMPLE = 25_000
"""The rows that stand for many more."""


_DEVICE_NUMBERS = 2**25
"""Of a chunk, on a device whose memory we cannot ask for."""


def row_chunks(n_rows: int, width: int, device: torch.device) -> Iterator[slice]:
    """Slices of the rows, sized so that ``width`` numbers a row stay in a CPU's cache or keep a GPU busy."""
    if RECORDING.get():
        return iter([slice(0, max(1, n_rows))])  # Native code has tiles of its own.
    numbers = 2**18 if device.type == "cpu" else _DEVICE_NUMBERS
    if device.type == "cuda":
        # A gradient holds a few dozen arrays of a chunk's size, which together may take a quarter of the card.
        numbers = min(2**26, torch.cuda.get_device_properties(device).total_memory // (8 * 32 * 4))
    size = max(2048 if width <= 1000 else 256, numbers // max(1, width))
    return (slice(start, start + size) for start in range(0, max(1, n_rows), size))


@dataclass(frozen=True, eq=False)
class Dataset:
    """This process's rows. They may be of any dtype and on any device, such as a view of a mapped file."""

    X: Tensor
    y: Tensor
    known_std: Tensor | None = None
    """Each row's known noise, which adds to the fitted noise."""
    weight: Tensor | None = None
    """How many times each row counts."""
    names: Names = None
    is_shard: bool = False
    """Whether the other processes of ``torch.distributed`` hold more rows."""
    groups: Tensor | None = None
    """A number for each row, shared by those that are not independent."""
    encoding: Encoding | None = None
    """Of the table that the rows came from."""
    exposure: Tensor | None = None
    """What multiplies each row's rate, for counts."""
    row_numbers: Tensor | None = None
    """Among the user's rows, once some have been dropped."""
    scratch: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    """What one evaluation on these rows leaves for the next: memory, or where an inner iteration ended."""

    def __len__(self) -> int:
        return len(self.X)

    def __getitem__(self, index: slice | Tensor) -> "Dataset":
        numbers = self.row_numbers
        if numbers is None and isinstance(index, Tensor) and self.is_small:
            numbers = torch.arange(len(self), device=self.X.device)
        subset = self._map(lambda values: values[index])
        return subset if numbers is None else replace(subset, row_numbers=numbers.to(self.X.device)[index])

    def joined(self, other: "Dataset") -> "Dataset":
        """These rows, and then the ``other``, which have no weights or groups."""
        other = other.to(self.X.device)
        X, y = torch.cat([self.X, other.X]), torch.cat([self.y, other.y])
        known = None
        if self.known_std is not None or other.known_std is not None:
            known = torch.cat([0 * each.y if each.known_std is None else each.known_std for each in (self, other)])
        weight = None if self.weight is None else torch.cat([self.weight, torch.ones_like(other.y)])
        groups = (
            None
            if self.groups is None
            else torch.cat([self.groups, self.groups.max() + torch.ones_like(other.y).cumsum(0)])
        )
        return Dataset(X, y, known, weight, self.names, groups=groups, encoding=self.encoding)

    def numbers(self, rows: list[int]) -> list[int]:
        """As the user counts them, from 0."""
        return rows if self.row_numbers is None else self.row_numbers[rows].tolist()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"scratch": {}}

    @cached_property
    def count(self) -> int:
        """The number of rows in all."""
        return sum(self.gather(len(self)))

    @cached_property
    def mass(self) -> float:
        """That number, with each row counted by its weight."""
        return self.count if self.weight is None else sum(self.gather(float(self.weight.sum())))

    @cached_property
    def n_groups(self) -> int:
        return self.count if self.groups is None else sum(self.gather(len(self.groups.unique())))

    @property
    def is_small(self) -> bool:
        return self.X.numel() <= COPIED_VALUES and not self.is_shard

    def to(self, device: torch.device) -> "Dataset":
        """In float64, on ``device``."""
        return self._map(lambda values: values.to(device, torch.float64))

    def as_arguments(self) -> tuple[Tensor | None, ...]:
        """Of a ``MultiscaleModel``."""
        return self.X, self.y, self.known_std, self.weight, self.exposure

    @property
    def log_exposure(self) -> Tensor | float:
        return 0.0 if self.exposure is None else self.exposure.log()

    def chunk_length(self, width: int, device: torch.device) -> int:
        return min(len(self), next(iter(row_chunks(len(self), width, device))).stop)

    def chunks(self, width: int, device: torch.device) -> Iterator["Dataset"]:
        return (self[rows].to(device) for rows in row_chunks(len(self), width, device))

    def sample(self, count: int, seed: int) -> "Dataset":
        """About ``count`` random rows in all, or these rows themselves if that would save less than half."""
        if self.count <= 2 * count:
            return self
        return self[some_rows(self.X, math.ceil(len(self) * count / self.count), seed)]

    def few(self, count: int, seed: int, device: torch.device) -> "Dataset":
        """Up to ``count`` random rows of those at hand, as a whole data set."""
        return replace(self[some_rows(self.X, count, seed)].to(device), is_shard=False)

    @property
    def n_minority(self) -> int:
        """The number of rows outside the commonest class."""
        return len(self) - int(self.y.unique(return_counts=True)[1].max())

    def split(self, fold: int, folds: int, most: int, seed: int) -> tuple["Dataset", "Dataset"]:
        """The rows to keep, and up to ``most`` to hold out: one of ``folds``, with no group on both sides."""
        order = torch.from_numpy(np.random.default_rng(seed).permutation(self.n_groups)).to(self.X.device)
        if self.groups is None:
            size = min(len(self) // folds, most)
            order = order.roll(-fold * size)
            return self[order[size:]], self[order[:size]]
        held = order[self.groups.unique(return_inverse=True)[1]] % folds == fold
        return self[~held], self[held][some_rows(self.X[held], most, seed)]

    def group_means(self, values: Tensor) -> Tensor:
        if self.groups is None:
            return values
        _, place, sizes = self.groups.unique(return_inverse=True, return_counts=True)
        return values.new_zeros(len(sizes)).index_add(0, place, values) / sizes

    def stand_in(self, n_basis: int, device: torch.device) -> "Dataset":
        """A few rows with the spread of all, the same in every process, from which to build a model."""
        local = self.few(2 * SAMPLE, 0, device)
        if not self.is_shard:
            return local
        table, share = torch.cat([local.X, local.y[:, None]], 1), len(self) / self.count
        mean = self.total(share * table.mean(0))
        std = self.total(share * (table - mean).square().mean(0)).sqrt()
        # Only the means of clusters leave the process, in proportion to its rows.
        count = count_distinct(table, max(2, round(2 * n_basis * share) + 1))
        pooled = self.pooled(cell_centers(table, count, torch.where(std > 0, std, 1.0)))
        pooled = mean + ((pooled - pooled.mean(0)) * (std / pooled.std(0, correction=0))).nan_to_num(0, 0, 0)
        return Dataset(pooled[:, :-1], pooled[:, -1], names=self.names)

    def total(self, local: Tensor) -> Tensor:
        """A sum over these rows, as that over all. To differentiate it, pass the parameters through ``shared``."""
        return _Total.apply(local) if self.is_shard else local

    def shared(self, parameters: Tensor) -> Tensor:
        return _Shared.apply(parameters) if self.is_shard else parameters

    def pooled(self, local: Tensor) -> Tensor:
        """What was found from these rows, followed by the same from the others."""
        return torch.cat([part.to(local) for part in self.gather(local.cpu())])

    def agreed(self, local: T, device: torch.device) -> T:
        """What the largest part of the rows suggests, with its tensors on ``device``."""
        if not self.is_shard:
            return local
        gathered = self.gather((len(self), tree_map_only(Tensor, Tensor.cpu, local)))
        return tree_map_only(Tensor, lambda value: value.to(device), max(gathered, key=lambda each: each[0])[1])

    def gather(self, local: T) -> list[T]:
        return _gather(local) if self.is_shard else [local]

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Dataset":
        columns = {name: getattr(self, name) for name in ("X", "y", "known_std", "weight", "groups", "exposure")}
        return replace(self, **{name: function(values) for name, values in columns.items() if values is not None})  # type: ignore[arg-type]


def read_dataset(
    inputs: Tensor,
    y: ArrayLike,
    names: Names,
    known_std: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    *,
    exposure: ArrayLike | None = None,
    skip_empty: bool = True,
    encoding: Encoding | None = None,
) -> Dataset:
    """Unchecked ``inputs`` with the rest of their rows. Rows that a spreadsheet left wholly empty are skipped.

    With an ``encoding``, NaN stays in the inputs.
    """
    amounts = {"known_std": known_std, "sample_weight": sample_weight, "exposure": exposure}
    given = [
        None if each is None else read_amounts(each, inputs, what, check=False) for what, each in amounts.items()
    ]
    data = Dataset(
        inputs,
        read_targets(y, inputs, check=False),
        given[0],
        given[1],
        names,
        encoding=encoding,
        exposure=given[2],
    )._map(Tensor.detach)
    data = data if groups is None else replace(data, groups=_numbered(groups, inputs))
    empty = None
    if skip_empty and data.y.sum().isnan():
        empty = data.y.isnan() & (data.X.isnan() | _marks_blank(data.X, encoding)).all(1)
        # They are filled for the checks below, so that an error gives the user's own row number.
        data = data._map(lambda values: values.masked_fill(empty.view(-1, *[1] * (values.ndim - 1)), 0))
    check_finite(data.X if encoding is None else data.X.masked_fill(data.X.isnan(), 0), "X", names)
    check_finite(data.y, "y")
    for what, values in zip(amounts, (data.known_std, data.weight, data.exposure), strict=True):
        if values is not None:
            read_amounts(values, inputs, what)
    data = data if empty is None else data[~empty]
    require_exposed(data.exposure)
    return data


def _marks_blank(X: Tensor, encoding: Encoding | None) -> Tensor:
    """Which entries are what an empty entry of the table becomes."""
    return X.eq(X.double().new_tensor(math.nan if encoding is None else encoding.blank_row))


def require_exposed(exposure: Tensor | None) -> None:
    if exposure is not None and not exposure.all():
        raise ValueError("exposure must be above zero. Rows without any say nothing, so drop them.")


def with_repeats_grouped(data: Dataset, continuous: bool, fewest: int) -> Dataset:
    """Rows with the same inputs as one group, if that leaves the ``fewest`` groups that are worth holding out.

    Noise that is ``continuous`` never repeats itself. So where the targets are the same too, the rows are copies
    of one measurement, and that is kept once. With few distinct rows, the repeats are rather the point.
    """
    if not data.is_small:
        return data
    _, first, place = np.unique(data.X.cpu().numpy(), axis=0, return_index=True, return_inverse=True)
    original = torch.from_numpy(first[place.reshape(-1)]).to(data.X.device)
    if len(first) == len(data):
        return data
    if (
        continuous
        and len(first) >= fewest
        and data.known_std is None
        and data.weight is None
        and torch.equal(data.y, data.y[original])
    ):
        return data[original.unique()]
    return replace(data, groups=original.double()) if data.groups is None and len(first) >= fewest else data


def _numbered(groups: ArrayLike, rows: Tensor) -> Tensor:
    """Each row's group, as the number of its first row."""
    labels = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups).astype(str)
    _, first, place = np.unique(labels, return_index=True, return_inverse=True)
    return read_amounts(first[place].reshape(labels.shape or (1,)), rows, "groups")


def read_shard(read: Callable[[], Dataset]) -> Dataset:
    """This process's part of the rows. Bad input in one process stops all, or the others would wait for it."""
    if not (distributed.is_available() and distributed.is_initialized()):
        raise ValueError(
            "distributed=True needs a process group. Start the script with torchrun, and call "
            "torch.distributed.init_process_group first; see docs/deployment.md."
        )
    try:
        data = read()
    except (TypeError, ValueError) as error:
        _gather(str(error))
        raise
    for rank, message in enumerate(_gather(None)):
        if message is not None:
            raise ValueError(f"In process {rank}: {message}")
    if len(set(_gather((data.X.shape[1], data.names, data.known_std is None, data.weight is None)))) > 1:
        raise ValueError("Every process must pass the same columns, in the same order.")
    return replace(data, is_shard=distributed.get_world_size() > 1)


def _gather(local: T) -> list[T]:
    """Every process's object, in the order of their ranks."""
    gathered = [local] * distributed.get_world_size()
    distributed.all_gather_object(gathered, local)
    return gathered


def _summed(local: Tensor) -> Tensor:
    total = local.detach().clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(total)
    return total


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, local: Tensor) -> Tensor:
        return _summed(local)

    @staticmethod
    def backward(ctx: object, *grads: Tensor) -> Tensor:
        return distributed.get_world_size() * grads[0]


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, parameters: Tensor) -> Tensor:
        return parameters.clone()

    @staticmethod
    def backward(ctx: object, *grads: Tensor) -> Tensor:
        return _summed(grads[0]) / distributed.get_world_size()
