"""Finding the mode of a model: the MAP fit, and the start of SVI and NUTS."""

import contextlib
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.cells import median
from .._core.isolation import RandomState, isolated, spawn_seeds
from .._core.parameter import Values
from .._density.density import BoundModel, Init, LogDensity, Model, Optimizer
from .._density.draws import completed
from .._report.result import HoldsResult, Result
from .._rkhs.features import WHITE_WEIGHTS
from .._runtime.checks import one_of, whole_number
from .bound import bind
from .edges import along_edges, with_possible_start
from .jump.driver import with_chosen_sizes
from .linearization import MAX_PARAMETERS
from .many_rows import Mode, in_parts, on_all_rows, on_samples
from .optimize import NOT_FINITE, Descent, Maximizer
from .own_units import in_own_units, rescaled_functions
from .progress import Callback, Monitor, progress_bar, warn_not_converged
from .starts import handed_over
from .weight_reparam import fit_reparams

MAX_ITER = 3000

STOPPED_EARLY = (
    "The optimizer stopped at max_iter={} while the fit was still improving. The best point so far is used; raise "
    "max_iter for a better one."
)

_REPARAM_ROUNDS = 3

Starts = Init | Sequence[Init] | Result | HoldsResult | None


def run_map(
    model: Model,
    *args: object,
    init: Starts = None,
    max_iter: int = MAX_ITER,
    tol: float | None = None,
    optimizer: str | Optimizer = "auto",
    callback: Callback | None = None,
    random_state: RandomState = None,
    verbose: bool | None = None,
    warn_unconverged: bool = True,
    **kwargs: object,
) -> Result:
    """Maximize a Pyro model's log joint density, over its latent sites and its parameters.

    As with ``AutoDelta``, the density is that of the sites' own values, without a Jacobian. Weights that a
    ``MultiscaleModel`` integrated out are returned at their posterior mean. Those of a function with a
    ``background`` are integrated out by Laplace's approximation, and returned at their mode.

    Args:
        model, args, kwargs: The model, which is called as ``model(*args, **kwargs)``.
        init: Starting values for latent sites; a list of candidate ones, of which the best after a short trial
            goes on; an earlier result; or a fitted estimator, whose basis goes to the first function of its size.
            By default a ``MultiscaleModel`` starts from the data, and any other model near its priors' medians.
        max_iter: The limit on iterations.
        tol: Stop when 20 iterations, or 8 of Gauss-Newton, gain fewer nats than this. By default 0.01 for each
            latent number of a ``MultiscaleModel``, or 0.001 for each of over 20,000 rows if that is more, and
            five times that for Gauss-Newton; otherwise 0.0001.
        optimizer: "lbfgs"; "gauss_newton", for a ``MultiscaleModel`` with its weights integrated out; or "auto"
            for the better. Your own is called as ``optimizer(loss, z, step)``, where ``loss(z)`` gives a number
            and its gradient. It calls ``step()`` after each iteration, and returns once that is True.
        callback: Called after each iteration with a ``Step``. If it returns True, the fit ends there.
        random_state: Seeds the starting values: an integer, a NumPy generator, or None for a fresh seed.
        verbose: Whether to show progress. By default it is shown once the work has taken two seconds.
        warn_unconverged: Whether reaching ``max_iter`` gives a ``ConvergenceWarning``.

    Returns:
        A ``Result`` with one draw: the best point seen.

    Example:
        >>> result = run_map(MultiscaleModel(X, 1), X, y, random_state=0)
        >>> result.converged, result.samples["sigma"].numpy().round(1)
        (True, array([[[0.5]]]))
    """
    max_iter, (seed, later_seed) = whole_number("max_iter", max_iter), spawn_seeds(random_state, 2)
    with isolated(seed), progress_bar("MAP", None, verbose) as bar:
        density, starts, search_bases = _begin(bind(model, args, kwargs), init, seed, False, verbose)
        density.require_all_rows("run_map")
        default = density.bound.tolerance(len(density.start), False)
        maximizer = _with(
            optimizer, Maximizer(density.with_params(), max_iter, default, Monitor(bar, callback), _describe)
        )
        maximizer = maximizer if tol is None else replace(maximizer, tol=tol)
        starts = [maximizer.density.extended(start) for start in starts]
        if any(f.has_background and f.prefix + WHITE_WEIGHTS.name in density.blocks for f in density.functions):
            # The joint mode of so many weights and their scales would fit the noise.
            descent = maximizer.trial(starts)
            descent = _try_greedy_bases(maximizer, descent, seed) if search_bases else descent
            maximizer, descent = _over_the_weights(maximizer, descent)
        elif search_bases:
            descent = maximizer.finish(_try_greedy_bases(maximizer, maximizer.trial(starts), seed))
        else:
            descent = maximizer.run(starts)
        descent = along_edges(maximizer, descent, for_sampling=False)
        latent = {name: value[None] for name, value in maximizer.density.values(descent.point).items()}
        result = Result.collect(
            "map",
            density,
            latent,
            later_seed,
            losses=np.array(descent.losses[1:]),
            converged=descent.converged,
            engine=maximizer.evaluate.engine,
        )
    if warn_unconverged and not (descent.converged or maximizer.monitor.stopped):
        warn_not_converged(STOPPED_EARLY.format(max_iter))
    return result


def run_quietly(
    model: Model,
    starts: list[Values],
    max_iter: int,
    callback: Callback,
    seed: int,
    tol: float | None,
    *args: object,
) -> Result:
    """``run_map`` as one stage of a longer fit, which shows the progress and gives any warning itself."""
    options: dict[str, Any] = {
        "init": starts,
        "max_iter": max_iter,
        "tol": tol,
        "callback": callback,
        "random_state": seed,
    }
    # The model would hold on to the rows, and to the memory of their evaluation.
    return replace(run_map(model, *args, verbose=False, warn_unconverged=False, **options), density=None)


def find_mode(
    bound: BoundModel,
    init: Starts,
    seed: int,
    verbose: bool | None,
    max_iter: int = MAX_ITER,
    may_compile: bool = True,
) -> Mode:
    """The density that a sampler or guide is to see, and its mode.

    Parameters stay as they are, and so do sites that another site's prior depends on. The joint mode of a
    hierarchy is often a spike where a scale has collapsed, which no chain would leave.

    On very many rows the search has a sample of them, and all rows only correct its mode.
    """

    def search(bound: BoundModel) -> Mode:
        density, starts, search_bases = _begin(bound, init, seed, True, verbose)
        if density.subsampled:
            return Mode(density, density.start)
        whitened = all(function.whiten for function in density.functions)
        held = [name for name in density.hyperparameters() if not (whitened and name in density.labels)]
        tol = density.bound.tolerance(len(density.start), True)
        maximizer = Maximizer(
            density.holding(held), max_iter, tol, Monitor(bar), patience=0 if may_compile else math.inf
        )
        best = maximizer.trial(starts)
        best = _try_greedy_bases(maximizer, best, seed) if search_bases else best
        maximizer, best = _over_the_weights(maximizer, best)
        best = best if maximizer.density.reparams else maximizer.finish(best)
        return Mode(maximizer.density, along_edges(maximizer, best, for_sampling=True).point)

    with progress_bar("Start", None, verbose) as bar:
        samples = on_samples(bound, seed)
        # A start of the user's may rest on rows that a sample lacks.
        if samples and init is None:
            for sample in samples:
                with contextlib.suppress(Exception):  # If the model itself is at fault, all rows will show that.
                    if found := on_all_rows(search(sample), may_compile):
                        return found
            logging.getLogger("pyro_msgp").warning("No sample of the rows led to the mode. Searching on all.")
        density, point, _ = search(bound)
    return Mode(in_parts(density.holding([]), samples[0].batch if samples else None, point), point)


def _over_the_weights(maximizer: Maximizer, best: Descent) -> tuple[Maximizer, Descent]:
    """Fit the weights' coordinates and find the mode in them, in turn.

    That mode approximates the one with the weights integrated out, which overfits less than the joint one.
    """
    density, max_iter = maximizer.density, maximizer.max_iter // _REPARAM_ROUNDS
    for _ in range(_REPARAM_ROUNDS * math.isfinite(best.losses[-1])):
        reparams, z = fit_reparams(maximizer.density, best.point, density.functions), best.point.clone()
        for name in reparams:
            z[density.blocks[name].part] = 0
        other = replace(maximizer, density=replace(maximizer.density, reparams=reparams), max_iter=max_iter)
        if not (reparams and other.is_possible(z)):
            break
        maximizer, best = other, other.run([z])
        if best.losses[0] - best.losses[-1] < maximizer.tol:
            break  # The coordinates were fitted at their own mode.
    return maximizer, best


def candidate_inits(init: Starts, bound: BoundModel) -> list[Init]:
    """The user's starting values, or the medians of an earlier fit's."""
    if isinstance(init, HoldsResult):
        return [handed_over(init.__msgp_result__(False).posterior, LogDensity.of(bound))]
    if isinstance(init, Result):
        return [{name: median(init.samples[name]) for name in init.latent_names}]
    if not isinstance(init, Mapping | Sequence | None) or not all(
        isinstance(each, Mapping) for each in _listed(init)
    ):
        raise TypeError(f"init must be a dict of starting values, a list of such, or a result; got {init!r}.")
    return _listed(init)


def _with(optimizer: str | Optimizer, maximizer: Maximizer) -> Maximizer:
    if callable(optimizer):
        return replace(maximizer, optimizer=optimizer)
    name, density = one_of("optimizer", optimizer, ("auto", "lbfgs", "gauss_newton")), maximizer.density
    second_order = None if name == "lbfgs" else density.bound.second_order(density, always=name != "auto")
    if second_order is None and name == "gauss_newton":
        raise ValueError(
            "optimizer='gauss_newton' needs a MultiscaleModel with its weights integrated out, and a basis with "
            f"1 to {MAX_PARAMETERS:,} latent numbers."
        )
    # Each of its iterations does the work of several.
    return (
        maximizer
        if second_order is None
        else replace(
            maximizer,
            optimizer=second_order,
            tol=getattr(second_order, "reach", 5) * maximizer.tol,
            window=getattr(second_order, "window", 8),
            trial_length=10,
        )
    )


def _listed(init: Init | Sequence[Init] | None) -> list[Init]:
    if not init:
        return []
    return [init] if isinstance(init, Mapping) else list(init)


def _begin(
    bound: BoundModel, init: Starts, seed: int, for_sampling: bool, verbose: bool | None
) -> tuple[LogDensity, list[Tensor], bool]:
    """The density, those starts that are possible, and whether its functions still need a good basis."""
    if auto := bound.auto_functions():
        if init is not None:
            raise ValueError("With n_basis='auto' the start comes from a short run of jumps, so init is not used.")
        bound, init = with_chosen_sizes(bound.prepared(True), auto, seed, verbose)
    bound, given = bound.prepared(for_sampling), candidate_inits(init, bound)
    starts = given or bound.starts(seed)
    densities: list[LogDensity] = []
    # A proposed basis may be impossible, as when a grid cannot resolve it. The priors' medians come last.
    for start in [*(starts or ()), None]:
        if start is not None or not (densities or (isinstance(init, Mapping | Result) and given)):
            with contextlib.suppress(torch.linalg.LinAlgError):
                densities.append(LogDensity.of(bound, start, jacobian=for_sampling))
    if not densities:
        raise ValueError(NOT_FINITE)
    density = densities[0]
    if density.bound.is_known:
        return density, [each.start for each in densities], starts is None
    density = in_own_units(with_possible_start(density) if len(densities) == 1 else density)
    if substitutes := rescaled_functions(density, density.functions):
        bound = replace(density.bound, substitutes={**bound.substitutes, **substitutes})
        densities = [LogDensity.of(bound, start, jacobian=for_sampling) for start in given or [{}]]
        density = with_possible_start(densities[0])
    return (
        density,
        [density.start, *(density.pack(each.values(each.start)) for each in densities[1:])],
        starts is None,
    )


def _try_greedy_bases(maximizer: Maximizer, best: Descent, seed: int) -> Descent:
    """Offer each function of a user's model a greedy basis, and keep those that do better."""
    density = maximizer.density
    for function in density.functions if math.isfinite(best.losses[-1]) else ():
        for name, reparam in fit_reparams(density, best.point, [function]).items():
            if not maximizer.monitor.stopped and (proposal := reparam.proposed_start(best.point, seed)):
                z = density.pack(density.values(best.point) | proposal)
                # In the reparam's coordinates, zero is the best weights for the new basis.
                z[density.blocks[name].part] = 0
                z = density.pack(replace(density, reparams={name: reparam}).values(z))
                best = min(best, maximizer.trial([z]), key=lambda trial: trial.losses[-1])
    return best


def _describe(density: LogDensity, z: Tensor) -> Values:
    latent = density.values(z)
    fitted = density.bound.posterior_at(latent)
    return completed(density, latent) if fitted is None else fitted[0].draw(0)
