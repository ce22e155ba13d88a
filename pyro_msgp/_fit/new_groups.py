"""Error bars that hold for new groups, for a fit that has held no rows out by itself.

The fit is repeated in the same way without each fifth of the groups. A cheaper stand-in would overfit differently.
"""

import time
from collections.abc import Callable

from .._core.dataset import Dataset
from .._infer.progress import without_convergence_warnings
from .._model.model import MultiscaleModel
from .._predict.posterior import Posterior
from .calibration import Fold, calibrated, factors_by_folds, fits_noise
from .search import FOLDS, MOST_HELD_OUT

_DRAWS = 200
"""For the density of the rows that were held out."""


def for_new_groups(
    model: MultiscaleModel,
    posterior: Posterior,
    data: Dataset,
    refit: Callable[[Dataset], Posterior],
    seed: int,
    deadline: float,
) -> Posterior | None:
    """The ``posterior`` with wider error bars, or None if no groups can be held out or nothing can be widened."""
    can_hold_out = data.n_groups >= FOLDS and len(data) == data.count
    if not can_hold_out or (posterior.n_draws > 1 and not fits_noise(model)):
        return None
    folds = []
    for fold in range(FOLDS):
        if time.monotonic() < deadline:
            kept, held_out = data.split(fold, FOLDS, MOST_HELD_OUT, seed)
            with without_convergence_warnings():
                folds.append(Fold(refit(kept).thinned(_DRAWS), kept, held_out))
    return calibrated(posterior, factors_by_folds(model, folds), data) if folds else None
