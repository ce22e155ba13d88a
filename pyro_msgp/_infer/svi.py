"""Stochastic variational inference."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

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
from .._runtime.memory import require_room
from .bound import bind
from .density import BoundModel, LogDensity, Model
from .draws import complete, completed, over_draws, stack
from .edges import with_possible_start
from .guides import GUIDES, Minibatches, StandardizedGuide
from .map import Starts, find_mode, rival_inits
from .optimize import one_blas_thread
from .progress import Callback, Monitor, progress_bar, warn_not_converged
from .result import Result
from .supports import RespectSupports

MAX_ITER = 10_000
_WINDOW = 150
_RATE_CUTS = 3


def run_svi(
    model: Model,
    *args: object,
    guide: str | Model = "mean_field",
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

    Whenever the loss stops falling the learning rate is cut to a third; the fourth time, the fit has converged.

    Args:
        model, args, kwargs: The model, which is called as ``model(*args, **kwargs)``.
        guide: "mean_field", "low_rank" or "full_rank": a normal in unconstrained space that starts at the
            mode. Or a class of autoguide, which is started there too. Or a guide of your own, which starts
            where you set it to.
        batch_size: Rows for each step. The model is called on that many random rows of its array arguments,
            and its observations are scaled up; it needs no subsampling of its own. The search for the mode
            uses all rows.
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
    evaluate = None
    with isolated(seed), one_blas_thread():
        if callable(guide) and not isinstance(guide, type):
            if bound.auto_functions():
                raise ValueError(UNSCORED)
            density = with_possible_start(LogDensity.of(bound, next(iter(rival_inits(init, bound)), None)))
            loss, draw = _own_guide(density, BoundModel(guide, args, kwargs), batch_size)
        else:
            kind = guide if isinstance(guide, type) else one_of("guide", guide, GUIDES)
            density, mode = find_mode(bound, init, seed, verbose)
            if not density.blocks:
                # Everything is fixed or integrated out, so the draws are exact.
                return Result.collect("svi", density, {}, later_seed, (1, num_samples), converged=True)
            if isinstance(kind, str):
                built = StandardizedGuide(kind, density, mode, batch_size)
                loss, draw, evaluate = built.loss, built.draw, built.evaluate
            else:
                forget_params(kind)
                start = init_to_value(values=density.values(mode))
                own = kind(poutine.block(density.bound, hide=density.discrete), init_loc_fn=start)
                loss, draw = _own_guide(density, BoundModel(own), batch_size)

        require_room(num_samples * density.numbers_of_a_draw, num_samples=num_samples)

        def one_draw() -> Values:
            with seeded(0):
                return completed(density, {name: value[0] for name, value in draw(1).items()})

        with progress_bar("SVI", None, verbose) as bar:
            monitor = Monitor(bar, callback)
            optimize = partial(_optimize, loss, learning_rate, max_iter, lambda loss: monitor.step(loss, one_draw))
            losses, converged = optimize()
            if evaluate and evaluate.compiled and not all(map(evaluate.holds_at, built.points(10))):
                losses, converged = optimize()
        draws = _possible_draws(density, draw, num_samples)
        result = Result.collect(
            "svi", density, draws, later_seed, (1, num_samples), losses=np.array(losses), converged=converged
        )
        result.engine = evaluate.engine if evaluate else "torch"
    if not (converged or monitor.stopped):
        warn_not_converged(f"SVI stopped at max_iter={max_iter} before its loss had settled. Raise max_iter.")
    return result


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


def _own_guide(
    density: LogDensity, guide: BoundModel, batch_size: int | None
) -> tuple[Callable[[], Tensor], Callable[[int], Values]]:
    """The loss, and the way to draw, for a guide over the model's own sites."""
    model: Model = density.bound if batch_size is None else Minibatches(density, batch_size)
    model = RespectSupports()(model)
    elbo = (TraceEnum_ELBO if density.discrete else Trace_ELBO)(max_plate_nesting=density.plate_nesting)
    loss = partial(elbo.differentiable_loss, config_enumerate(model) if density.discrete else model, guide)
    return loss, partial(draw_from_guide, density, guide)


def _optimize(
    loss: Callable[[], Tensor], rate: float, max_iter: int, on_step: Callable[[float], bool]
) -> tuple[list[float], bool]:
    with poutine.trace(param_only=True) as used, pyro.validation_enabled(False):
        loss()
    leaves = dict(pyro.get_param_store().named_parameters())
    params = [leaves[name] for name in used.trace.param_nodes]
    if not params:
        return [], True

    # Adam moves every entry by about the learning rate, and the entries in a row of a covariance factor add up.
    factors = {id(leaves[name]) for name in used.trace.param_nodes if name.endswith(("scale_tril", "cov_factor"))}
    groups = [{"params": [p], "lr": rate / math.sqrt(p.shape[-1] if id(p) in factors else 1)} for p in params]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99))
    losses: list[float] = []
    cuts = 0
    with pyro.validation_enabled(False):
        while len(losses) < max_iter and cuts <= _RATE_CUTS:
            losses.append(_step(loss, optimizer, params))
            if on_step(losses[-1]):
                break
            if len(losses) % _WINDOW == 0 and _has_settled(losses):
                cuts += 1
                for group in optimizer.param_groups:
                    group["lr"] /= 3
    return losses, cuts > _RATE_CUTS


def _step(loss: Callable[[], Tensor], optimizer: torch.optim.Optimizer, params: list[torch.Tensor]) -> float:
    """One step. A draw at which the model fails is skipped, and its loss is NaN."""
    try:
        value = loss()
    except torch.linalg.LinAlgError:
        return math.nan
    value.backward()
    finite = math.isfinite(value.item() + sum(p.grad.sum().item() for p in params if p.grad is not None))
    if finite:
        # Older versions of torch count Adam's steps on the default device.
        with torch.device("cpu"):
            optimizer.step()
    optimizer.zero_grad()
    return value.item() if finite else math.nan


def _has_settled(losses: list[float]) -> bool:
    """Whether the last window's median loss is within a standard error of the one before, or above it."""
    last, before = np.array(losses[-_WINDOW:]), np.array(losses[-2 * _WINDOW : -_WINDOW])
    if np.isnan(last).mean() > 0.5:
        raise ValueError(
            "The model's log density is not finite at most of the guide's draws. If the data put a hard limit on "
            "a latent site, as they do on the end of a Uniform, a guide cannot follow it: use run_nuts."
        )
    if not len(before):
        return False
    # Differences between successive losses measure the noise without the trend.
    noise = np.nanmedian(np.abs(np.diff(last)))
    return bool(np.nanmedian(before) - np.nanmedian(last) <= 2 * noise / math.sqrt(_WINDOW) + 1e-6)


def draw_from_guide(density: LogDensity, guide: BoundModel, count: int) -> Values:
    def draw() -> Values:
        nodes = sample_sites(poutine.trace(guide).get_trace())
        if missing := [name for name in density.blocks if name not in nodes]:
            raise ValueError(f"The guide does not sample {missing}.")
        return {
            name: nodes[name]["value"].detach() for name in [*density.blocks, *density.discrete] if name in nodes
        }

    with torch.no_grad():
        return stack([draw() for _ in range(count)])
