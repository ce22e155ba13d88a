"""A chain over any Pyro model with functions whose number of basis functions is unknown.

Each function is replaced by its values at the rows that the model asks for. A draw then moves each function's
bases in turn, with a ``StandIn`` for the rest, and the model's other numbers by NUTS, with the values held.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor

from ..._core.parameter import Values, with_prefix
from ..._density.density import BoundModel, LogDensity
from ..._density.draws import over_draws
from ..._density.engine import Compiled, fall_back, interpreted
from ..._model.auto_prior import AutoPrior
from ..._model.free_values import FREE_VALUES, FreeValues
from ..._native.marks import NotCompilable
from ..._native.program import Interpreted, Program
from ..._native.recorder import compile_values
from ..._native.sampler import N_STATISTICS, STATISTICS, Metric
from ..._native.vectors import Progress
from ..._runtime.memory import require_room
from ..chain import Nuts, Settings, refitted
from ..curvature import laplace_covariance
from ..edges import with_possible_start
from ..optimize import Maximizer
from ..own_units import in_own_units, rescaled_functions
from .bases import Bases
from .chains import STAGES, Chain, Kept, Run
from .quadrature import least_lengthscale
from .space import Programs
from .stand_in import Linear, StandIn, linear_numbers
from .walker import Walker, numbers_of_a_walker

_SETTLING = 0.3 * STAGES
_REFITS = (8, 16, 28)
"""The stages of the warm-up at which NUTS gets a new metric."""


class Function(NamedTuple):
    prior: AutoPrior
    """With the names that the model's handlers give its sites."""
    space: Bases
    programs: Programs
    places: np.ndarray
    """Of its values in z, (outputs, rows)."""
    averaging: np.ndarray | None
    linear: list[list[Linear]]

    @property
    def size(self) -> float:
        return self.prior.expected_size

    @property
    def n_fixed(self) -> int:
        return self.prior.n_series + max(map(len, self.linear))


@dataclass
class Rest:
    """The model, as a density over its functions' values and its other numbers."""

    bound: BoundModel
    """The model itself, with any default priors that were fitted to it."""
    density: LogDensity
    functions: list[Function]
    others: np.ndarray
    """The places of those numbers."""
    settings: Settings
    """Of NUTS. Its mode is all of z, with every function zero."""
    with_gradient: Program
    value_only: Program
    compiled: Compiled | None

    @classmethod
    def of(cls, bound: BoundModel, priors: list[AutoPrior], settings: Settings, engine: str, init: Values) -> Self:
        """It draws random numbers."""
        density, free = _with_free_values(bound, priors, init)
        rescaled = rescaled_functions(density, [*priors, *density.functions])
        for prior in priors:
            sized = cast(AutoPrior, rescaled.get(prior.key, prior.unscoped))
            if (least := least_lengthscale(density, sized)) is not None:
                rescaled[prior.key] = sized.above(least)
        if rescaled:
            bound = replace(bound, substitutes={**bound.substitutes, **rescaled})
            priors = [rescaled.get(each.key, each.unscoped).under(each.prefix) for each in priors]  # type: ignore[misc]
            density, free = _with_free_values(bound, priors, init)
        density.require_all_rows("Sampling the number of basis functions")

        if density.device.type != "cpu":
            raise ValueError(f"The function is on the CPU, and the model on {density.device}. Build both on one.")

        free_sites = [name for name in density.blocks if FREE_VALUES in density.sites[name]["infer"]]
        held = density.holding([*free_sites, *density.hyperparameters()])
        z = Maximizer(held, 200, 0.1, patience=math.inf, window=5).run([density.start]).point
        others = np.setdiff1d(
            np.arange(len(z)), np.r_[(slice(0, 0), *(density.blocks[name].part for name in free_sites))]
        )
        compiled, with_gradient, value_only = _programs(density, z, engine)

        def evaluate(point: Tensor) -> tuple[float, Tensor]:
            value, gradient = with_gradient(point.numpy())
            return value, torch.from_numpy(gradient)

        covariance = laplace_covariance(density, z, evaluate, torch.from_numpy(others)).numpy()
        scale = np.linalg.cholesky(covariance) if covariance.ndim == 2 else np.sqrt(covariance)
        rest = cls(
            bound,
            density,
            [],
            others,
            replace(settings, mode=z.numpy(), scale=scale),
            with_gradient,
            value_only,
            compiled,
        )
        rest.functions = [rest._function(prior, each) for prior, each in zip(priors, free, strict=True)]
        return rest

    def _function(self, prior: AutoPrior, free: FreeValues) -> Function:
        density, z, scale = self.density, self.settings.mode, self.settings.scale
        blocks = [
            block
            for name, block in density.blocks.items()
            if density.sites[name]["infer"].get(FREE_VALUES) is free
        ]
        if not blocks:
            free.refuse("the model never evaluates it")
        outputs = prior.n_outputs or 1
        places = np.hstack([np.arange(len(z))[block.part].reshape(outputs, -1) for block in blocks])
        averaging = None
        if prior.zero_mean_over is not None:
            shares = [
                np.full(len(rows), torch.equal(rows, prior.zero_mean_over) / len(rows)) for rows in free.rows
            ]
            averaging = np.concatenate(shares)
        space = Bases(prior, torch.cat(free.rows))
        try:
            programs = space.compile()
        except NotCompilable as reason:
            raise ValueError(cannot_take(prior, reason)) from None
        function = Function(prior, space, programs, places, averaging, [])
        steps, taken = np.sqrt(np.square(scale).sum(1)) if scale.ndim == 2 else scale, set[int]()
        for place in places:
            linear = linear_numbers(
                lambda point: self.with_gradient(point)[1], z, place, function.size, self.others, steps
            )
            function.linear.append([each for each in linear if each.place not in taken])
            taken |= {each.place for each in linear}
        return function

    def chains(self, run: Run) -> list["ModelChain"]:
        numbers = (numbers_of_a_walker(f.space, f.n_fixed, len(f.places), run.capacity) for f in self.functions)
        require_room(run.length.num_chains * (sum(numbers) + run.capacity * len(self.others)), **vars(run.length))
        return [ModelChain(self, run, seed) for seed in run.seeds]

    def draws(self, kept: Kept["ModelChain"]) -> tuple[Values, dict[str, np.ndarray]]:
        """Of the latent sites, with the statistics of each (chains, draws). It raises ``NotCompilable``."""
        if self.compiled:
            self.compiled.check(torch.from_numpy(point) for chain in kept.chains for point in chain.visited)
        rows = np.stack([chain.rows[of_chain] for chain, of_chain in zip(kept.chains, kept.rows, strict=True)])
        latent, stats = self._other_sites(rows), dict[str, np.ndarray]()
        if len(self.others):
            # The energy says nothing of a chain in which NUTS moves only a part.
            stats = {name: rows[..., k].astype(kind) for k, (name, kind) in enumerate(STATISTICS.items())}
            del stats["energy"]
        for k, function in enumerate(self.functions):
            draws = kept.draws(k)
            function.space.check_draws(function.programs, draws.shared, draws.own)
            latent |= with_prefix(function.space.draws(draws), function.prior.prefix)
            of_chain = {name: values for name, values in draws.stats.items() if name != "n_basis"}
            stats |= with_prefix(of_chain, function.prior.prefix)
        return latent, stats

    def _other_sites(self, rows: np.ndarray) -> Values:
        density, numbers = self.density, torch.from_numpy(rows[..., N_STATISTICS:]).flatten(0, 1)
        start, places = torch.from_numpy(self.settings.mode), torch.from_numpy(self.others)

        def values(draw: Values) -> Values:
            of_sites = density.values(start.index_put((places,), draw["z"]))
            return {
                name: value for name, value in of_sites.items() if FREE_VALUES not in density.sites[name]["infer"]
            }

        return over_draws(density, values, {"z": numbers}, len(numbers)) if len(places) else {}


class ModelChain(Chain):
    def __init__(self, rest: Rest, run: Run, seed: int) -> None:
        super().__init__()
        random, settings = np.random.default_rng(seed), rest.settings
        self.rest, self.progress, self.stage, self.needs_pyro = rest, Progress(), 0, rest.compiled is None
        self.model, self.with_gradient = rest.value_only.for_thread(), rest.with_gradient.for_thread()
        self.z, self.visited = self.model.point, list[np.ndarray]()
        self.z[:] = settings.mode

        self.walkers, self.stand_ins = [], []
        for function in rest.functions:
            sizes = run.capacity, run.visits, int(random.integers(2**62)), function.n_fixed, len(function.places)
            walker = Walker(function.space, function.programs, *sizes, self.model)
            if function.averaging is not None:
                walker.chain.is_centered, walker.chain.averaging[:] = True, function.averaging[walker.order]
            series = function.space.series.numpy()
            if function.averaging is not None:
                series = series - (series @ function.averaging)[:, None]
            walker.chain.n_own_fixed = len(series)
            for output in walker.chain.outputs:
                output.fixed[: len(series)] = series[:, walker.order]
            self.walkers.append(walker)
            self.stand_ins.append(StandIn(walker, function.places, function.linear, function.size, self.z))

        self.rows = np.zeros((run.capacity, N_STATISTICS + len(rest.others)))
        self.nuts = Nuts(
            self.with_gradient, rest.others, settings, int(random.integers(2**62)), self.rows, Progress()
        )
        self.scale, self.slopes = settings.scale, list[np.ndarray]()
        self.nuts.restart_tuning()

    def warm(self, stage: int) -> None:
        self.stage = stage
        for walker in self.walkers:
            walker.warm(stage / STAGES)
        if stage in (*_REFITS, STAGES):
            self.nuts.restart_tuning()
        if stage in _REFITS and len(self.slopes) > 1 and len(self.rest.others):
            # The gradients' covariance is the curvature with the functions held, which the draws' own is not.
            root = refitted(
                np.eye(len(self.scale)) if self.scale.ndim == 2 else 0 * self.scale + 1, np.array(self.slopes)
            )
            self.scale = self.scale @ np.linalg.inv(root).T if self.scale.ndim == 2 else self.scale / root
            self.nuts.sampler.metric = Metric(self.scale)
        if stage in _REFITS or stage == _REFITS[0] // 2:
            self.slopes = []

    def advance(self, until: int) -> None:
        while (done := self.progress.done) < until and not self.progress.stop:
            is_warming, settling = self.stage < STAGES, self.stage < _SETTLING
            for walker, stand_in in zip(self.walkers, self.stand_ins, strict=True):
                stand_in.follow(self._gradient, self.z, settling)
                walker.advance(done + 1)
                self.model.raise_any_error()
            if len(self.rest.others):
                self._move_others(done, is_warming)
            for stand_in in self.stand_ins if is_warming else ():
                stand_in.learn(self.z, settling)
            self.progress.done += 1
            if not is_warming and math.log2(done + 1 - self.warmed) % 2 == 0:
                self.visited.append(self.z.copy())

    def _move_others(self, done: int, is_warming: bool) -> None:
        nuts, others = self.nuts, self.rest.others
        self.with_gradient.point[:], nuts.point[:] = self.z, self.z[others]
        nuts.run(done + 1, self.rest.settings.max_tree_depth, adapt=is_warming)
        self.z[others] = nuts.point
        if is_warming:
            self.slopes.append(nuts.sampler.ahead.slope.copy())

    def _gradient(self, z: np.ndarray) -> np.ndarray:
        return self.with_gradient(z)[1]


def cannot_take(prior: AutoPrior, reason: NotCompilable) -> str:
    return (
        f"The number of basis functions is sampled in native code, which cannot take {prior.family}: {reason}. "
        "Give n_basis a number, with NUTS or MAP."
    )


def _with_free_values(
    bound: BoundModel, priors: list[AutoPrior], init: Values
) -> tuple[LogDensity, list[FreeValues]]:
    free = [FreeValues(prior.unscoped) for prior in priors]
    substitutes = {**bound.substitutes, **{each.function.key: each for each in free}}
    density = LogDensity.of(replace(bound, substitutes=substitutes), init, jacobian=True)  # type: ignore[arg-type]
    # Chains start with no basis function, so a possible start is sought with the values held at zero.
    free_sites = [name for name in density.blocks if FREE_VALUES in density.sites[name]["infer"]]
    return in_own_units(with_possible_start(density.holding(free_sites)).holding([])), free


def _programs(density: LogDensity, z: Tensor, engine: str) -> tuple[Compiled | None, Program, Program]:
    """With the gradient and without."""
    if engine != "torch":
        try:
            compiled = Compiled.of(density, z)
            return compiled, compiled.program, compile_values(lambda point: density(point)[None], z)
        except NotCompilable as reason:
            fall_back(engine, reason)

    def value(point: np.ndarray) -> float:
        try:
            return density(torch.from_numpy(point)).item()
        except torch.linalg.LinAlgError:
            return math.nan

    return None, interpreted(density), Interpreted(value, len(z), 1)
