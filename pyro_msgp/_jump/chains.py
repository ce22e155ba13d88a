"""Chains over a ``Space``: their memory, their warm-up, and their draws."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._infer.progress import progress_bar
from .._infer.workers import count_workers, of_equal_length, side_by_side
from .._native.jit import native
from .._native.program import Program, aligned_zeros
from .._native.sampler import ADAPT, DONE, RANDOM, STOP, UNTIL
from .._runtime.checks import whole_number
from . import evidence as e
from . import moves
from .moves import N_STATISTICS, STATISTICS
from .space import CHUNK, MAX_ROWS, Space

_STAGES = 40
_MANY = 40
"""With more functions a visit is so dear that there are fewer. The warm-up settles how many."""
_FIRST_HEAT, _HEATING, _WAITING = 0.1, 0.3, 0.4
"""The power of the likelihood at the start; the shares of the warm-up in which it rises, and some shifts wait."""


@dataclass(frozen=True)
class Effort:
    num_chains: int = 4
    num_warmup: int = 250
    num_samples: int = 500
    visits: int = 100
    """To the end of the list, for each draw. A visit is about six moves."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            whole_number(name, value, 0 if name == "num_warmup" else 1)


class Draws(NamedTuple):
    """Chain after chain. Each draw's functions are sorted by center, and padded with ones that have no weight."""

    shared: Tensor
    own: Tensor
    """(draws, m, n_own)"""
    weights: Tensor
    fixed_weights: Tensor
    stats: dict[str, np.ndarray]
    """Each is (chains, draws of each)."""

    @property
    def n_basis(self) -> Tensor:
        return torch.from_numpy(self.stats["n_basis"].ravel().copy())


def sample(
    space: Space, effort: Effort, seeds: list[int], n_jobs: int | None, verbose: bool | None, heat: float = 1.0
) -> Draws:
    """A ``heat`` of 0 switches the likelihood off. After an interrupt there are fewer draws."""
    if len(space.data) > MAX_ROWS:
        raise ValueError(
            f"The sampler takes at most {MAX_ROWS:,} rows, not {len(space.data):,}. Average neighboring ones."
        )
    programs = space.compile()
    chains = [Chain(space, programs, effort, seed) for seed in seeds]
    with progress_bar("Jump", len(seeds) * (effort.num_warmup + effort.num_samples), verbose) as bar:
        side_by_side(
            lambda k: chains[k].run(heat), [chain.n for chain in chains], count_workers(n_jobs, len(seeds)), bar
        )
    rows = of_equal_length([chain.rows[effort.num_warmup : chain.n[DONE]] for chain in chains], effort.num_samples)
    if not np.isfinite(rows).all():
        raise ValueError(
            "The sampler met numbers that are not finite. Check the priors for values far from the data's scale."
        )
    return _unpacked(space, rows)


class Chain:
    def __init__(self, space: Space, programs: list[Program], effort: Effort, seed: int) -> None:
        self.space, self.programs, self.effort = space, programs, effort
        (rows, d), k, most = space.data.X.shape, len(space.fixed), len(space.log_prior_m) - 1
        row_length = N_STATISTICS + len(space.start) + k + most * (space.n_own + 1)
        self.rows = np.zeros((effort.num_warmup + effort.num_samples, row_length))

        # A shift of all functions keeps the old ones, and so needs twice the slots.
        slots = k + 2 * most + 2
        sizes = {e.N_ROWS: rows, e.N_INPUTS: d, e.N_FIXED: k, e.COUNT: k, e.N_SLOTS: slots, e.CHUNK: CHUNK}
        sizes |= {e.N_SHARED: len(space.start), e.N_OWN: space.n_own, e.RECORD: e.REACH + d + space.n_own}
        sizes |= {e.BATCH: space.batch, moves.MAX_BASIS: most, moves.POSITIVE: space.positive, RANDOM: seed}
        sizes |= {moves.VISITS: effort.visits, moves.N_SHIFTS: len(space.shifts), moves.ROW_LENGTH: row_length}
        arrays = {e.ORDER: np.arange(slots), e.ENDS: np.zeros(2 * slots, np.int64)}
        arrays |= {code: program.code for code, program in zip(_CODES, programs, strict=True)}
        self.n = np.concatenate([np.zeros(moves.N_INTEGERS, np.int64), *arrays.values()])
        self.n[list(sizes)] = list(sizes.values())
        self.n[list(arrays)] = moves.N_INTEGERS + np.cumsum([0, *map(len, arrays.values())])[:-1]

    def run(self, heat: float) -> None:
        """Early on, narrow functions must be easy to come by, and a poor start easy to leave."""
        x, advance, n = self._floats(), native(moves.advance, vectorize=True), self.n
        steps = x[n[moves.SHIFTS] :][: self._shifts().size].reshape(-1, self._shifts().shape[1])[:, moves.STEP]
        waiting = [k for k, shift in enumerate(self.space.shifts) if shift.waits]
        for stage in range(_STAGES):
            if stage in (0, round(_WAITING * _STAGES)):
                steps[waiting] = 0.1 * bool(stage)
            x[e.HEAT] = heat * _FIRST_HEAT ** max(0, 1 - stage / (_HEATING * _STAGES))
            n[[UNTIL, ADAPT]] = self.effort.num_warmup * (stage + 1) // _STAGES, True
            if not n[STOP]:
                advance(n, x, self.rows)
            n[moves.VISITS] = math.ceil(self.effort.visits * min(1, _MANY / (1 + n[e.COUNT])) ** 1.3)
        n[[UNTIL, ADAPT]] = len(self.rows), False
        advance(n, x, self.rows)

    def _floats(self) -> np.ndarray:
        """Pages that a chain never touches cost no memory, so the room for many functions is free."""
        space, n = self.space, self.n
        order = space.data.X[:, 0].argsort(stable=True)
        data, rows, slots = space.data[order], n[e.N_ROWS], n[e.N_SLOTS]
        weight = torch.ones_like(data.y) if data.weight is None else data.weight
        given = {e.INPUTS: data.X.mT, e.TARGETS: data.y, e.WEIGHTS: weight, e.FIXED: space.fixed[:, order]}
        given |= {
            e.KNOWN: 0 * data.y if data.known_std is None else data.known_std.square(),
            e.SHARED: space.start,
        }
        arrays = {key: values.numpy().ravel() for key, values in given.items()}
        # The chain has the weights' prior without its constraint, under which 2⁻ᵐ of it is positive.
        arrays[moves.LOG_PRIOR_M] = space.log_prior_m + space.positive * np.log(2) * np.arange(
            n[moves.MAX_BASIS] + 1
        )
        arrays |= {moves.SHIFTS: self._shifts().ravel(), moves.WIDENING: space.widening.numpy()}
        arrays |= {code + 1: program.workspace for code, program in zip(_CODES, self.programs, strict=True)}

        sizes = {key: len(values) for key, values in arrays.items()} | {e.ROOTS: rows, e.SCALED: rows}
        sizes |= dict.fromkeys((e.PULL, e.SCORES, e.WHITE, e.TRIAL, e.DRAWN), slots) | {
            moves.BEFORE: len(space.start)
        }
        sizes |= dict.fromkeys((e.GRAM, e.PRODUCTS, e.PRIOR_TRIL, e.TRIL), slots**2)
        sizes |= {e.RECORDS: slots * n[e.RECORD], e.COLUMNS: slots * rows}
        ends = np.cumsum([size + -size % 8 for size in (e.N_NUMBERS, *sizes.values())])
        n[list(sizes)], x = ends[:-1], aligned_zeros(ends[-1])
        for key, values in arrays.items():
            x[n[key] :][: len(values)] = values
        x[e.MASS] = data.mass
        return x

    def _shifts(self) -> np.ndarray:
        space, table = self.space, []
        for shift in space.shifts:
            reweighs = shift.changes_noise and space.data.known_std is not None
            own = np.zeros(space.n_own) if shift.own is None else shift.own.numpy()
            table.append([0.1, shift.own is not None or reweighs, reweighs, *shift.shared.numpy(), *own])
        # With nothing to shift, there is one of no length.
        return np.array(table or [[0.0] * (moves.DIRECTION + space.n_own)], float)


_CODES = e.SHARED_CODE, e.OWN_CODE, e.COLUMN_CODE, e.OVERLAPS_CODE


def _unpacked(space: Space, rows: np.ndarray) -> Draws:
    stats = {name: rows[..., k].copy() for k, name in enumerate(STATISTICS)}
    sizes = [len(space.start), len(space.fixed), (len(space.log_prior_m) - 1) * (space.n_own + 1)]
    shared, fixed, rest = torch.from_numpy(rows[..., N_STATISTICS:]).flatten(0, 1).split(sizes, 1)
    count = torch.from_numpy(stats["n_basis"]).reshape(-1, 1)
    functions = rest.unflatten(1, (-1, space.n_own + 1))[:, : max(1, int(count.max()))]
    used = torch.arange(functions.shape[1], device=count.device) < count
    order = torch.where(used, functions[..., 0], torch.inf).argsort(dim=1, stable=True)
    functions = functions.take_along_dim(order[..., None], 1)
    own = torch.where(used[..., None], functions, functions[:, :1])[..., :-1]
    return Draws(shared.clone(), own, functions[..., -1].clone(), fixed.clone(), stats)
