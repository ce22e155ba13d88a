"""One function's share of a chain: its memory, its warm-up, and its draws."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._native.jit import native
from ..._native.program import Program, aligned_zeros
from ..._native.vectors import Progress, Random
from . import moves
from .space import CHUNK, Programs, Regression, Space
from .state import Chain, Direction, Factor, Noise, Output, Slot, Trace

_MANY = 40
"""With more functions a visit is so dear that there are fewer. The warm-up settles how many."""
_OVER_A_BACKGROUND, _FOR_EACH = 20, 2
"""There a visit is dearer, and the functions are few: so many visits, and so many more for each function."""
_FIRST_POWER, _ANNEALING, _WAITING = 0.1, 0.3, 0.4
"""The power of the likelihood at the start; the shares of the warm-up in which it rises, and some shifts wait."""


class Draws(NamedTuple):
    """Chain after chain. Each draw's functions are sorted by center, and padded with ones that have no weight."""

    shared: Tensor
    own: Tensor
    """(draws, m, n_own)"""
    weights: Tensor
    """(draws, outputs, m)"""
    fixed_weights: Tensor
    """(draws, outputs × fixed columns)"""
    stats: dict[str, np.ndarray]
    """Each is (chains, draws of each)."""

    @property
    def n_basis(self) -> Tensor:
        return torch.from_numpy(self.stats["n_basis"].ravel().copy())


def numbers_of_a_walker(space: Space, n_fixed: int, n_outputs: int, length: int) -> float:
    """What its memory would hold if it had the most functions. Pages that it never touches cost nothing."""
    most = len(space.log_prior_m) - 1
    matrices = (2 + 2 * n_outputs) * float(n_fixed + 2 * most) ** 2
    return (
        matrices + (n_fixed + 5) * n_outputs * len(space.X) + length * (n_fixed + most * (space.n_own + n_outputs))
    )


class Walker:
    """A native ``Chain`` over a space, with room for ``length`` draws. Its rows are the space's, in ``order``."""

    def __init__(
        self,
        space: Space,
        programs: Programs,
        length: int,
        visits: int,
        seed: int,
        n_fixed: int,
        n_outputs: int = 1,
        model: Program | None = None,
    ) -> None:
        self.space, self.visits, self.order = space, visits, space.X[:, 0].argsort(stable=True).numpy()
        (n, d), most, n_shared = space.X.shape, len(space.log_prior_m) - 1, len(space.start)
        # A shift of all functions keeps the old ones, and so needs twice the slots.
        size = n_fixed + 2 * most + 2
        stride = n + -n % 8
        columns, overlaps = aligned_zeros(size * stride).reshape(size, stride), np.zeros((size, size))
        slots = [
            Slot(index=k, own=np.zeros(space.n_own), reach=np.zeros(d), column=columns[k], overlaps=overlaps[k])
            for k in range(size)
        ]
        widths = len(moves.STATISTICS), n_shared, n_fixed * n_outputs, most * space.n_own, most * n_outputs
        self.chain = Chain(
            n_rows=n,
            n_inputs=d,
            inputs=np.ascontiguousarray(space.X.numpy()[self.order].T),
            averaging=np.zeros(n),
            noise=Noise(variance=1.0, targets=np.zeros(n), weights=np.ones(n), known=np.zeros(n)),
            **{name: program.for_thread() for name, program in programs._asdict().items()},
            chunk=CHUNK,
            batch=space.batch,
            n_shared=n_shared,
            n_own=space.n_own,
            # The chain has the weights' prior without its constraint, under which 2⁻ᵐ of it is positive.
            log_prior_m=space.log_prior_m + space.positive * math.log(2) * np.arange(most + 1),
            most=most,
            widening=space.widening.numpy().copy(),
            directions=[_direction(shift.shared, shift.own, space.n_own) for shift in space.shifts],
            n_directions=len(space.shifts),
            is_positive=space.positive,
            has_stand_in=model is not None,
            model=model or programs.describe_shared,
            shared=space.start.numpy().copy(),
            slots=slots,
            order=np.arange(size),
            n_fixed=n_fixed,
            count=n_fixed,
            prior=_factor(size),
            outputs=[_output(n, n_fixed, size) for _ in range(n_outputs)],
            n_outputs=n_outputs,
            random=Random(seed),
            progress=Progress(),
            visits=visits,
            trace=Trace(
                **{name: np.zeros((length, width)) for name, width in zip(Trace.fields, widths, strict=True)}
            ),
            by_row=aligned_zeros(n),
            by_position=np.zeros(size),
            before=np.zeros(n_shared),
            lapack=np.array([ord("L"), n_fixed, size]),
        )
        self._advance = native(moves.advance)

    def observe(self, regression: Regression) -> None:
        data, noise = regression.data, self.chain.noise
        noise.mass, noise.targets[:] = data.mass, data.y.numpy()[self.order]
        self.chain.outputs[0].fixed[:] = regression.fixed.numpy()[:, self.order]
        self.chain.n_own_fixed = len(regression.fixed)
        if data.weight is not None:
            noise.weights[:] = data.weight.numpy()[self.order]
        if data.known_std is not None:
            noise.known[:] = data.known_std.square().numpy()[self.order]
            for shift, direction in zip(self.space.shifts, self.chain.directions, strict=True):
                direction.reweighs = shift.changes_noise

    def warm(self, share: float, inverse_temperature: float = 1.0) -> None:
        """Prepare for this point of the warm-up, from 0 to 1.

        Early on, narrow functions must be easy to come by, and a poor start easy to leave.
        """
        chain = self.chain
        for shift, direction in zip(self.space.shifts, chain.directions, strict=True):
            if shift.waits and share < _WAITING:
                direction.step = 0.0
            elif direction.step == 0:
                direction.step = 0.1
        chain.inverse_temperature, chain.adapts = (
            inverse_temperature * _FIRST_POWER ** max(0, 1 - share / _ANNEALING),
            share < 1,
        )
        if self.space.has_background:
            m = chain.count - chain.n_fixed
            visits, size = min(self.visits, _OVER_A_BACKGROUND + _FOR_EACH * m), m
        else:
            visits, size = self.visits, chain.count
        chain.visits = math.ceil(visits * min(1, _MANY / (1 + size)) ** 1.3)

    def advance(self, until: int) -> None:
        self.chain.until = until
        self._advance(self.chain)


def draws_of(walkers: list[Walker], kept: list[slice]) -> Draws:
    """From each chain's walker over one space."""
    chain = walkers[0].chain

    def stacked(name: str, width: int | None = None) -> Tensor:
        parts = (getattr(each.chain.trace, name)[rows, :width] for each, rows in zip(walkers, kept, strict=True))
        return torch.from_numpy(np.concatenate(list(parts)))

    statistics = stacked("statistics")
    count = statistics[:, moves.N_BASIS, None]
    m = max(1, int(count.max()))
    numbers = stacked("own", m * chain.n_own).view(len(count), m, -1)
    weights = stacked("weights", m * chain.n_outputs).view(len(count), m, -1)
    if not all(each.isfinite().all() for each in (statistics, numbers, weights)):
        raise ValueError(
            "The sampler met numbers that are not finite. Check the priors for values far from the data's scale."
        )
    used = torch.arange(m, device="cpu") < count
    order = torch.where(used, numbers[..., 0], torch.inf).argsort(dim=1, stable=True)[..., None]
    numbers, weights = numbers.take_along_dim(order, 1), (weights * used[..., None]).take_along_dim(order, 1)
    stats = {name: statistics[:, k].reshape(len(walkers), -1).numpy() for k, name in enumerate(moves.STATISTICS)}
    return Draws(
        stacked("shared"),
        torch.where(used[..., None], numbers, numbers[:, :1]),
        weights.mT,
        stacked("fixed"),
        stats,
    )


def _direction(shared: Tensor, own: Tensor | None, n_own: int) -> Direction:
    moved = np.zeros(n_own) if own is None else own.numpy().copy()
    return Direction(reshapes=own is not None, shared=shared.numpy().copy(), own=moved)


def _factor(size: int) -> Factor:
    return Factor(upper=np.zeros((size, size)), inverses=np.zeros(size))


def _output(n: int, n_fixed: int, size: int) -> Output:
    by_slot = "with_shifts", "with_precisions", "pull", "white", "proposed", "trial", "weights"
    return Output(
        precisions=aligned_zeros(n),
        shifts=aligned_zeros(n),
        fixed=np.zeros((n_fixed, n)),
        fixed_precisions=np.ones(n_fixed),
        fixed_shifts=np.zeros(n_fixed),
        factored=np.full(n_fixed + 1, np.nan),
        products=np.zeros((size, size)),
        factor=_factor(size),
        places=np.zeros(n, np.int64),
        fixed_places=np.full(n_fixed, -1),
        fixed_origins=np.zeros(n_fixed),
        **{name: np.zeros(size) for name in by_slot},
    )
