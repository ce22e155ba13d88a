"""Stochastic variational inference."""

import contextlib
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pyro
import torch
from torch import Tensor

from .._core.isolation import RandomState, isolated, seeded, spawn_seeds, stored_leaves
from .._core.parameter import Values
from .._density.density import BoundModel, LogDensity, Model
from .._density.draws import complete, completed, log_densities, over_draws, values_at
from .._density.engine import Adaptive
from .._density.importance import Tested, smoothed
from .._model.auto_prior import UNSCORED
from .._report.result import Result
from .._runtime.checks import one_of, whole_number
from .._runtime.diagnosis import GuideTest
from .._runtime.memory import require_room
from .adam import minimize
from .bound import bind
from .curvature import laplace_covariance
from .edges import with_possible_start
from .guides import GUIDES, NormalGuide
from .many_rows import COMPARED, FAITHFUL, Anchored, Mode, guiding_stand_in, stand_ins
from .map import Starts, candidate_inits, find_mode
from .minibatches import anchored, in_minibatches
from .optimize import one_blas_thread
from .progress import Callback, Monitor, progress_bar, warn_not_converged
from .pyro_guides import PyroGuide, checked_class
from .weight_reparam import MANY_FOR_SAMPLING
from .width_reparam import with_plain_widths

MAX_ITER = 10_000
_TEST_DRAWS = 1000
"""The fewest on which a built-in guide is tested. In native code on few rows it gets four times as many."""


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

    The draws' importance ratios test the guide: ``diagnose`` reports their Pareto k. If that is below 0.7, or the
    ratios hardly vary, the draws are resampled by them, which corrects them. If not, ``diagnose`` fails, and
    advises NUTS.

    Args:
        model, args, kwargs: The model, which is called as ``model(*args, **kwargs)``.
        guide: "mean_field", "low_rank" or "full_rank": a normal in unconstrained space that starts at the
            mode; "auto" is "full_rank" up to 500 latent numbers, and "low_rank" beyond. Or a class of autoguide,
            which is started there too. Or a guide of your own, which starts where you set it to.
        batch_size: Rows for each step. The model is called on that many random rows of its array arguments,
            and its observations are scaled up. It may instead subsample in a ``pyro.plate``. Either way, the
            mode and the test are those of all rows. From 40,000 rows on, a fixed sample of them takes the place
            of the batches, if it can be compiled and agrees with all rows.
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
            fitted: Fit = PyroGuide.given(density, BoundModel(guide, args, kwargs), batch_size)
        else:
            kind = checked_class(guide) if isinstance(guide, type) else one_of("guide", guide, GUIDES)
            subsamples = not bound.is_known and _subsamples(bound)
            mode = find_mode(replace(bound, all_rows=subsamples), init, seed, verbose)
            density = mode.density
            if not (density.blocks or density.param_names):
                # Everything is fixed or integrated out, so the draws are exact.
                exact = GuideTest(pareto_k=0.0, effective_share=1.0, n_draws=_TEST_DRAWS)
                return Result.collect(
                    "svi", density, {}, later_seed, (1, num_samples), converged=True, guide_test=exact
                )
            if isinstance(kind, str) or not density.blocks:
                fitted = BuiltIn(kind if isinstance(kind, str) else "auto", mode, batch_size)
            else:
                fitted = PyroGuide.of_class(kind, density, mode.point, batch_size)
        require_room(num_samples * density.numbers_of_a_draw, num_samples=num_samples)

        def one_draw() -> Values:
            with seeded(0):
                return completed(density, {name: value[0] for name, value in fitted.draw(1).items()})

        with progress_bar("SVI", None, verbose) as bar, pyro.validation_enabled(False):
            monitor = Monitor(bar, callback)
            losses, converged = fitted.optimize(learning_rate, max_iter, lambda loss: monitor.step(loss, one_draw))
        fitted = fitted.finished()
        draws, test = _corrected(fitted, num_samples) if converged else (None, None)
        draws = _possible_draws(density, fitted.draw, num_samples) if draws is None else draws
        fields = {
            "losses": np.array(losses),
            "converged": converged,
            "guide_test": test,
            "engine": fitted.engine,
        }
        result = Result.collect("svi", density, draws, later_seed, (1, num_samples), **fields)
    if not (converged or monitor.stopped):
        warn_not_converged(f"SVI stopped at max_iter={max_iter} before it had settled. Raise max_iter.")
    return result


class BuiltIn:
    """A ``NormalGuide``, fitted to a density."""

    def __init__(self, kind: str, mode: Mode, batch_size: int | None) -> None:
        density = mode.density
        in_batches = batch_size is not None or density.bound.all_rows
        if in_batches or density.n_rows >= MANY_FOR_SAMPLING:
            mode = mode.in_plain_coordinates()
        else:
            mode = Mode(*with_plain_widths(density, mode.point))
        self.density = mode.density
        # Native code would freeze the parameters, or the minibatch.
        is_frozen = not (density.param_names or density.subsampled)
        self.evaluate = Adaptive(self.density, 0 if is_frozen else math.inf)
        stand_in = guiding_stand_in(mode) if is_frozen else None
        if stand_in is not None:
            self.evaluate, covariance = stand_in
        elif density.subsampled:
            covariance = torch.ones_like(mode.point)
        else:
            covariance = laplace_covariance(self.density, mode.point, self.evaluate)
        self.guide = NormalGuide(kind, mode.point, covariance)
        # A stand-in in native code is quicker than any minibatch in torch.
        self.in_batches = in_batches and not (stand_in and self.evaluate.compiled)
        self.log_density: Callable[[Tensor], Tensor] = self.evaluate.as_tensor if is_frozen else self.density
        if self.in_batches:
            batches = replace(
                self.density, bound=in_minibatches(replace(density, reparams={}), batch_size), rows=None
            )
            self.log_density = anchored(batches, self.evaluate, mode.point) if is_frozen else batches

    def finished(self) -> "BuiltIn":
        return self

    @property
    def engine(self) -> str:
        return "torch" if self.in_batches else self.evaluate.engine

    def optimize(self, rate: float, max_iter: int, on_step: Callable[[float], bool]) -> tuple[list[float], bool]:
        leaves = stored_leaves(self.density.param_names)
        # In native code on few rows, several draws cost little more than one.
        count = 1
        if self.engine == "native":
            count = 4 if self.density.n_rows < MANY_FOR_SAMPLING else 2
        loss = partial(self.guide.loss, self.log_density, count)
        descent = minimize(
            loss, self.guide.params + leaves, self.guide.rates(rate) + [rate] * len(leaves), max_iter, on_step
        )
        if self.engine == "native" and not all(map(self.evaluate.holds_at, self.guide.sample(10)[0])):
            return self.optimize(rate, max_iter, on_step)
        return descent

    def draw(self, count: int) -> Values:
        return values_at(self.density, self.guide.sample(count)[0])

    def tested(self, count: int) -> Tested | None:
        if self.density.subsampled:
            return None
        compiled = self.evaluate.compiled
        is_cheap = compiled and self.density.n_rows < MANY_FOR_SAMPLING
        points, log_q = self.guide.sample(max(count, _TEST_DRAWS) * (4 if is_cheap else 1))
        importance = smoothed(self._log_ratios(points, log_q.cpu().numpy()))
        return Tested(importance, lambda chosen: values_at(self.density, points[chosen.to(points.device)]))

    def _log_ratios(self, points: Tensor, log_q: np.ndarray) -> np.ndarray:
        """From the least stand-in that is right where they are largest, or else from all rows."""
        evaluate = self.evaluate
        if isinstance(evaluate, Anchored):
            for stand_in in stand_ins(Mode(self.density, self.guide.mode, evaluate)):
                ratios = np.array([stand_in(z)[0] for z in points]) - log_q
                largest = np.nan_to_num(ratios, nan=-np.inf).argsort()[-COMPARED:].tolist()
                if stand_in.is_within(FAITHFUL, points[largest]):
                    return ratios
        elif evaluate.compiled:
            return np.array([evaluate(z)[0] for z in points]) - log_q
        if self.density.rows is not None:
            return np.array([self.density.value(z) for z in points]) - log_q
        return log_densities(self.density, lambda draw: self.density(draw["z"]), {"z": points}) - log_q


Fit = BuiltIn | PyroGuide


def _subsamples(bound: BoundModel) -> bool:
    with seeded(0), contextlib.suppress(torch.linalg.LinAlgError):
        return LogDensity.of(bound).subsampled
    return False


def _corrected(fitted: Fit, count: int) -> tuple[Values | None, GuideTest | None]:
    """Draws that are resampled by their importance ratios, where those allow it; and the guide's test."""
    tested = fitted.tested(count) if fitted.density.blocks else None
    if tested is None:
        return None, None
    test = tested.importance.test
    return tested.select(tested.importance.resampled(count)) if test.passed else None, test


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
    n_possible = len(next(iter(draws.values()), ()))
    if not n_possible:
        raise ValueError("The model fails at every draw from the guide.")
    if n_possible < count:
        warnings.warn(
            f"The model fails at {count - n_possible} of the guide's {count} draws. Others are repeated in their "
            "place.",
            stacklevel=3,
        )
    return {name: value[torch.arange(count, device=value.device) % n_possible] for name, value in draws.items()}


def _are_inside(density: LogDensity, draws: Values, count: int) -> Tensor | None:
    """(count,): whether each leaves every value within its support. None if all do."""

    plain = replace(density, reparams={})

    def inside(draw: Values) -> Values:
        least = [margin.min().double().cpu() for margin in plain.margins(plain.pack(draw)) if margin.numel()]
        return {"inside": torch.stack([*least, torch.ones((), dtype=torch.float64, device="cpu")]).min() >= 0}

    if not any(margin.requires_grad for margin in plain.margins(density.start.clone().requires_grad_())):
        return None
    are_inside = over_draws(density, inside, draws, count)["inside"]
    return None if are_inside.all() else are_inside
