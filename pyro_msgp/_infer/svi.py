"""Stochastic variational inference."""

import contextlib
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO, TraceEnum_ELBO, config_enumerate
from pyro.infer.autoguide import init_to_value
from torch import Tensor

from .._core.handlers import sample_sites
from .._core.isolation import RandomState, forget_params, isolated, seeded, spawn_seeds
from .._core.parameter import Values
from .._model.auto_prior import UNSCORED
from .._runtime.checks import one_of, whole_number
from .._runtime.diagnosis import MAX_PARETO_K
from .._runtime.memory import require_room
from .adam import minimize
from .bound import bind
from .curvature import laplace_covariance
from .density import BoundModel, LogDensity, Model
from .draws import complete, completed, over_draws, stack, values_at
from .edges import with_possible_start
from .engine import Adaptive
from .guides import GUIDES, NormalGuide
from .importance import FEWEST, Importance, smoothed
from .map import Starts, candidate_inits, find_mode
from .minibatches import Minibatches, anchored
from .optimize import one_blas_thread
from .progress import Callback, Monitor, progress_bar, warn_not_converged
from .result import Result
from .supports import RespectSupports
from .width_reparam import with_plain_widths

MAX_ITER = 10_000
_REPARAM_ROWS = 1000
_TEST_DRAWS = 1000
"""The fewest on which a built-in guide is tested. In native code it gets four times as many."""


def run_svi(
    model: Model,
    *args: object,
    guide: str | Model = "auto",
    batch_size: int | None = None,
    init: Starts = None,
    max_iter: int = MAX_ITER,
    learning_rate: float = 0.05,
    num_samples: int = 1000,
    callback: Callback | None = None,
    random_state: RandomState = None,
    verbose: bool | None = None,
    **kwargs: object,
) -> Result:
    """Fit a guide to the posterior of a Pyro model with Adam, and draw from it.

    The draws' importance ratios test the guide: ``diagnose`` reports their Pareto k. If that is below 0.7, the
    draws are resampled by those ratios, which corrects them. If not, ``diagnose`` fails, and advises NUTS.

    Args:
        model, args, kwargs: The model, which is called as ``model(*args, **kwargs)``.
        guide: "mean_field", "low_rank" or "full_rank": a normal in unconstrained space that starts at the
            mode; "auto" is "full_rank" up to 500 latent numbers, and "low_rank" beyond. Or a class of autoguide,
            which is started there too. Or a guide of your own, which starts where you set it to.
        batch_size: Rows for each step. The model is called on that many random rows of its array arguments,
            and its observations are scaled up. It may instead subsample in a ``pyro.plate``. Either way, the
            search for the mode and the test use all rows.
        init: Where the search for the mode starts; see ``run_map``.
        max_iter: The limit on steps. Reaching it gives a ``ConvergenceWarning``.
        learning_rate: Adam's first learning rate.
        num_samples: The number of draws to keep.
        callback, random_state, verbose: As for ``run_map``.

    Returns:
        A ``Result`` whose samples have the shape (num_samples, ...).

    Example:
        >>> result = run_svi(MultiscaleModel(X, 1), X, y, max_iter=20, num_samples=50, random_state=0)
        >>> result.samples["sigma"].shape
        torch.Size([50, 1, 1])
    """
    max_iter, num_samples = whole_number("max_iter", max_iter), whole_number("num_samples", num_samples)
    batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
    seed, later_seed = spawn_seeds(random_state, 2)
    require_room(num_samples, num_samples=num_samples)
    bound = bind(model, args, kwargs)
    with isolated(seed), one_blas_thread():
        if callable(guide) and not isinstance(guide, type):
            if bound.auto_functions():
                raise ValueError(UNSCORED)
            density = with_possible_start(LogDensity.of(bound, next(iter(candidate_inits(init, bound)), None)))
            fitted: Fit = OwnGuide(density, BoundModel(guide, args, kwargs), batch_size)
        else:
            kind = guide if isinstance(guide, type) else one_of("guide", guide, GUIDES)
            subsamples = not bound.is_known and _subsamples(bound)
            density, mode = find_mode(replace(bound, all_rows=subsamples), init, seed, verbose)
            if not (density.blocks or density.param_names):
                # Everything is fixed or integrated out, so the draws are exact.
                return Result.collect(
                    "svi", density, {}, later_seed, (1, num_samples), converged=True, pareto_k=0.0
                )
            if isinstance(kind, str) or not density.blocks:
                fitted = BuiltIn(kind if isinstance(kind, str) else "auto", density, mode, batch_size)
            else:
                forget_params(kind)
                start, batches = init_to_value(values=density.values(mode)), replace(density.bound, all_rows=False)
                own = kind(poutine.block(batches, hide=density.discrete), init_loc_fn=start)
                fitted = OwnGuide(replace(density, bound=batches), BoundModel(own), batch_size)
        require_room(num_samples * density.numbers_of_a_draw, num_samples=num_samples)

        def one_draw() -> Values:
            with seeded(0):
                return completed(density, {name: value[0] for name, value in fitted.draw(1).items()})

        with progress_bar("SVI", None, verbose) as bar, pyro.validation_enabled(False):
            monitor = Monitor(bar, callback)
            losses, converged = fitted.optimize(learning_rate, max_iter, lambda loss: monitor.step(loss, one_draw))
        draws, pareto_k = _corrected(fitted, num_samples) if converged else (None, None)
        draws = _possible_draws(density, fitted.draw, num_samples) if draws is None else draws
        fields = {
            "losses": np.array(losses),
            "converged": converged,
            "pareto_k": pareto_k,
            "engine": fitted.engine,
        }
        result = Result.collect("svi", density, draws, later_seed, (1, num_samples), **fields)
    if not (converged or monitor.stopped):
        warn_not_converged(f"SVI stopped at max_iter={max_iter} before it had settled. Raise max_iter.")
    return result


class Tested(NamedTuple):
    importance: Importance
    select: Callable[[Tensor], Values]
    """From the numbers of some of the draws to their sites' values."""


class BuiltIn:
    """A ``NormalGuide``, fitted to a density."""

    def __init__(self, kind: str, density: LogDensity, mode: Tensor, batch_size: int | None) -> None:
        in_batches = batch_size is not None or density.bound.all_rows
        if in_batches:
            # The weights' own coordinates would read every row.
            reparams = {name: each.thinned(_REPARAM_ROWS) for name, each in density.reparams.items()}  # type: ignore[attr-defined]
            density = replace(density, reparams=reparams)
        self.density, mode = with_plain_widths(density, mode)
        # Native code would freeze the parameters, or the minibatch.
        is_frozen = not (density.param_names or density.subsampled)
        self.evaluate = Adaptive(self.density, 0 if is_frozen else math.inf)
        covariance = torch.ones_like(mode)
        if not density.subsampled:
            covariance = laplace_covariance(self.density, mode, self.evaluate)
        self.guide, self.in_batches = NormalGuide(kind, mode, covariance), in_batches
        self.log_density: Callable[[Tensor], Tensor] = self.evaluate.as_tensor if is_frozen else self.density
        if in_batches:
            plain = replace(density, bound=replace(density.bound, all_rows=False), reparams={})
            bound = plain.bound if batch_size is None else BoundModel(Minibatches(plain, batch_size))
            batches = replace(self.density, bound=replace(bound, units=density.bound.units))
            self.log_density = anchored(batches, self.density, mode) if is_frozen else batches

    @property
    def engine(self) -> str:
        return "torch" if self.in_batches else self.evaluate.engine

    def optimize(self, rate: float, max_iter: int, on_step: Callable[[float], bool]) -> tuple[list[float], bool]:
        own = _leaves(self.density.param_names)
        # In native code, several draws cost little more than one.
        loss = partial(self.guide.loss, self.log_density, 4 if self.engine == "native" else 1)
        found = minimize(
            loss, self.guide.params + own, self.guide.rates(rate) + [rate] * len(own), max_iter, on_step
        )
        if self.engine == "native" and not all(map(self.evaluate.holds_at, self.guide.sample(10)[0])):
            return self.optimize(rate, max_iter, on_step)
        return found

    def draw(self, count: int) -> Values:
        return values_at(self.density, self.guide.sample(count)[0])

    def tested(self, count: int) -> Tested | None:
        if self.density.subsampled:
            return None
        compiled = self.evaluate.compiled
        points, log_q = self.guide.sample(max(count, _TEST_DRAWS) * (4 if compiled else 1))
        log_p = [compiled(z)[0] if compiled else _or_nan(self.density, z) for z in points]
        importance = smoothed(np.array(log_p) - log_q.cpu().numpy())
        return Tested(importance, lambda chosen: values_at(self.density, points[chosen.to(points.device)]))


@dataclass(frozen=True)
class OwnGuide:
    """A Pyro guide over the model's own sites."""

    density: LogDensity
    guide: BoundModel
    batch_size: int | None = None
    engine = "torch"

    def optimize(self, rate: float, max_iter: int, on_step: Callable[[float], bool]) -> tuple[list[float], bool]:
        density = self.density
        model: Model = density.bound if self.batch_size is None else Minibatches(density, self.batch_size)
        model = RespectSupports()(model)
        elbo = (TraceEnum_ELBO if density.discrete else Trace_ELBO)(max_plate_nesting=density.plate_nesting)
        loss = partial(
            elbo.differentiable_loss, config_enumerate(model) if density.discrete else model, self.guide
        )
        with poutine.trace(param_only=True) as used:
            loss()
        names = list(used.trace.param_nodes)
        # Adam moves every entry by about its rate, and the entries in a row of a covariance factor add up.
        rates = [
            rate / math.sqrt(leaf.shape[-1] if name.endswith(("scale_tril", "cov_factor")) else 1)
            for name in names
            for leaf in _leaves([name])
        ]
        return minimize(loss, _leaves(names), rates, max_iter, on_step)

    def draw(self, count: int) -> Values:
        return self._draws(count)[0]

    def tested(self, count: int) -> Tested | None:
        """None for a guide that is a point, or that draws more than the model's continuous sites."""
        count, whole = max(count, FEWEST), replace(self.density.bound, all_rows=True)
        density = LogDensity.of(whole, self.density.values(self.density.start))
        draws, log_q = self._draws(count)
        if density.subsampled or draws.keys() != density.blocks.keys() or not log_q.std() > 0:
            return None
        rows = ({name: value[k] for name, value in draws.items()} for k in range(count))
        log_p = [_or_nan(lambda draw: density(density.pack(draw)), draw) for draw in rows]
        importance = smoothed(np.array(log_p) - log_q)
        return Tested(importance, lambda chosen: {name: value[chosen] for name, value in draws.items()})

    @torch.no_grad()
    def _draws(self, count: int) -> tuple[Values, np.ndarray]:
        draws, log_q, names = [], [], [*self.density.blocks, *self.density.discrete]
        for _ in range(count):
            trace = poutine.trace(self.guide).get_trace()
            nodes = sample_sites(trace)
            if missing := [name for name in self.density.blocks if name not in nodes]:
                raise ValueError(f"The guide does not sample {missing}.")
            draws.append({name: nodes[name]["value"].detach() for name in names if name in nodes})
            log_q.append(float(trace.log_prob_sum()))
        return stack(draws), np.array(log_q)


Fit = BuiltIn | OwnGuide


def _subsamples(bound: BoundModel) -> bool:
    with seeded(0), contextlib.suppress(torch.linalg.LinAlgError):
        return LogDensity.of(bound).subsampled
    return False


def _leaves(names: list[str]) -> list[Tensor]:
    stored = dict(pyro.get_param_store().named_parameters())
    return [stored[name] for name in names if name in stored and stored[name].requires_grad]


@torch.no_grad()
def _or_nan(log_density: Callable[[Any], Tensor], point: object) -> float:
    with contextlib.suppress(torch.linalg.LinAlgError), pyro.validation_enabled(False):
        return float(log_density(point))
    return math.nan


def _corrected(fitted: Fit, count: int) -> tuple[Values | None, float | None]:
    """Draws that are resampled by their importance ratios, where those allow it; and the ratios' Pareto k."""
    tested = fitted.tested(count) if fitted.density.blocks else None
    if tested is None:
        return None, None
    pareto_k = tested.importance.pareto_k
    return tested.select(tested.importance.resampled(count)) if pareto_k < MAX_PARETO_K else None, pareto_k


def _possible_draws(density: LogDensity, draw: Callable[[int], Values], count: int) -> Values:
    """A guide's tails can reach points where the model is impossible. Others are repeated in their place."""
    draws = draw(count)
    if (
        not density.bound.is_known
        and not density.subsampled
        and (possible := _are_inside(density, draws, count)) is not None
    ):
        draws = {name: value[possible.to(value.device)] for name, value in draws.items()}
    elif any(function.family.rule.may_fail or function.family.rule.is_numerical for function in density.functions):
        draws = over_draws(density, partial(complete, density), draws, count, skip_failures=True)
    else:
        return draws
    found = len(next(iter(draws.values()), ()))
    if not found:
        raise ValueError("The model fails at every draw from the guide.")
    if found < count:
        warnings.warn(
            f"The model fails at {count - found} of the guide's {count} draws. Others are repeated in their "
            "place.",
            stacklevel=3,
        )
    return {name: value[torch.arange(count, device=value.device) % found] for name, value in draws.items()}


def _are_inside(density: LogDensity, draws: Values, count: int) -> Tensor | None:
    """(count,): whether each leaves every value within its support. None if all do."""

    plain = replace(density, reparams={})

    def inside(draw: Values) -> Values:
        least = [margin.min().double().cpu() for margin in plain.margins(plain.pack(draw)) if margin.numel()]
        return {"inside": torch.stack([*least, torch.ones((), dtype=torch.float64, device="cpu")]).min() >= 0}

    if not any(margin.requires_grad for margin in plain.margins(density.start.clone().requires_grad_())):
        return None
    found = over_draws(density, inside, draws, count)["inside"]
    return None if found.all() else found
