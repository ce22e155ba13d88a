"""Maximum a posteriori estimation."""

from collections.abc import Callable, Mapping
from typing import Any

from .._numpy.arguments import whole_number
from .._pyro.randomness import spawn_seeds
from .convergence import warn_not_converged
from .isolation import isolated
from .mode import MAX_ITER, find_mode
from .progress import Callback
from .result import Result
from .target import Call

STOPPED_EARLY = (
    "L-BFGS stopped at max_iter={} while the fit was still improving. The best point so far is used; raise "
    "max_iter for a better one."
)


def run_map(
    model: Callable[..., Any],
    *args: Any,
    init: Mapping[str, Any] | Result | None = None,
    max_iter: int = MAX_ITER,
    tol: float | None = None,
    callback: Callback | None = None,
    random_state: Any = None,
    verbose: bool | None = None,
    **kwargs: Any,
) -> Result:
    """Maximize the log joint density of ``model(*args, **kwargs)`` by L-BFGS, over latent sites and parameters.

    As with ``AutoDelta``, the density is that of the sites' own values, without a Jacobian. Weights that a
    ``MultiscaleModel`` integrated out are returned at their posterior mean.

    Args:
        init: Starting values for latent sites, or an earlier result. By default a ``MultiscaleModel``
            starts from the data, and any other model near the medians of its priors.
        max_iter: The limit on iterations. Reaching it gives a ``ConvergenceWarning``.
        tol: Stop when 20 iterations gain fewer nats than this. By default 0.01 for each latent number of a
            ``MultiscaleModel``, or 0.001 for each of over 20,000 rows if that is more; otherwise 0.0001.
        callback: Called after each iteration with an object that has ``iteration``, ``loss`` and the sites'
            ``values``. If it returns True, the fit ends there.
        random_state: Seeds the starting values: an integer, a NumPy generator, or None for a fresh seed.
        verbose: Whether to show progress. By default it is shown once the work has taken two seconds.
    """
    max_iter = whole_number("max_iter", max_iter)
    seed, later_seed = spawn_seeds(random_state, 2)
    with isolated(seed):
        target, optimum = find_mode(
            Call(model, args, kwargs),
            init,
            seed,
            max_iter=max_iter,
            tol=tol,
            verbose=verbose,
            for_sampling=False,
            callback=callback,
        )
        target.require_all_rows("run_map")
        draws = {name: value[None] for name, value in target.values(optimum.point).items()}
        result = Result("map", target, draws, later_seed, losses=optimum.losses[1:], converged=optimum.converged)
    if not (optimum.converged or optimum.stopped):
        warn_not_converged(STOPPED_EARLY.format(max_iter))
    return result
