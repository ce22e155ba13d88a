"""Shrinking a fitted kernel machine."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from torch import Tensor

from .._core.cells import some_rows
from .._core.dataset import Dataset
from .._core.inputs import find_device, read_inputs
from .._core.parameter import Values
from .._core.sites import factor
from .._core.units import spread
from .._estimators.options import check_options
from .._families.gaussian import GaussianKernel
from .._infer.map import run_quietly
from .._infer.progress import Monitor, Step
from .._model.function_prior import FunctionPrior
from .._model.greedy import MANY_ROWS
from .._predict.posterior import Posterior
from .._report.result import Result
from .._rkhs.features import by_output
from .._runtime.formulas import scores_from_votes
from .._runtime.predictor import choose_labels
from .estimators import (
    MultiscaleKernelRidge,
    MultiscaleSVC,
    in_lengthscale_units,
    pair_targets,
    require_room_for_pairs,
)
from .originals import KernelExpansion, read_original
from .risk import TOL, Risk, basis_starts, machine_posterior, minimize_risk, sample_flat, squared

_FAITHFULNESS = 1e4
"""With data, the cost of an error that is as large as the original, in units of its ½‖g‖²."""


@torch.inference_mode(False)
def sparsify(
    fitted: BaseEstimator, n_basis: int, X: ArrayLike | None = None, **options: Any
) -> MultiscaleSVC | MultiscaleKernelRidge:
    """A small model that stands for a fitted ``SVC``, ``SVR``, ``KernelRidge`` or ``GaussianProcessRegressor``.

    The kernel must be the RBF; a GP's may be scaled, and have a constant or white noise added. Of a GP, only the
    mean is kept, and of an ``SVC``, no probabilities.

    Args:
        fitted: The scikit-learn estimator.
        n_basis: m, the size of the small model.
        X: Rows (n, d) like those to be predicted, without labels. The small model then matches the original on
            them, and for an ``SVC`` near its boundaries above all. Without them it is nearest in the RKHS, which
            bounds the error everywhere but takes more basis functions.
        options: ``basis``, ``centers``, ``max_iter``, ``callback``, ``device``, ``dtype``, ``random_state`` and
            ``verbose``, as for ``MultiscaleSVC``.

    Returns:
        A fitted ``MultiscaleSVC`` or ``MultiscaleKernelRidge``. Its ``remaining_error_`` has "rkhs", which is
        ‖small − original‖ / ‖original‖; "rms", the root mean square difference over the original's spread; and
        for an ``SVC`` "disagreement", the share of labels that differ. The last two are on ``X`` or, without
        it, on the original's support vectors.

    Example:
        >>> small = sparsify(SVC().fit(X, y > 0.5), 1, X, random_state=0)
        >>> small.remaining_error_["disagreement"]
        0.0
    """
    device = find_device(options.get("device", "cpu"))
    original, settings = read_original(fitted, device)
    classes, names = getattr(fitted, "classes_", None), tuple(getattr(fitted, "feature_names_in_", ())) or None
    rows = original.points
    if X is not None:
        rows = read_inputs(X, rows.shape[1], names, estimator=type(fitted).__name__).to(rows)
        if not len(rows):
            raise ValueError("X has no rows.")
    if classes is not None:
        require_room_for_pairs(len(classes), len(rows), n_basis)
    wanted = original(rows) + original.intercept[:, None]
    data, units = in_lengthscale_units(
        Dataset(rows, wanted.mT, names=names), 0.5 / original.kernel.lengthscale.square()
    )
    if X is None:
        solver = partial(
            _project, replace(original, kernel=GaussianKernel(torch.ones_like(rows[0])), points=data.X)
        )
    elif classes is None:
        solver = partial(minimize_risk, _matching_values(original, data.X, wanted))
    else:
        solver = partial(minimize_risk, _matching_labels(original, data.X, wanted, classes))

    kind, attributes = (
        (MultiscaleKernelRidge, {}) if classes is None else (MultiscaleSVC, {"classes_": classes.copy()})
    )
    small = kind(n_basis, **settings, **options)
    check_options(small)
    small._solve(data, units, solver, **attributes)
    posterior = small._posterior()
    values = posterior.in_chunks(posterior.latent, rows).view(wanted.shape)
    errors = {
        "rkhs": original.distance(posterior.groups[0][0], by_output(posterior.weights)),
        "rms": float((values - wanted).square().mean().sqrt() / spread(wanted.mT).square().mean().sqrt()),
    }
    if classes is not None:
        errors["disagreement"] = float((_winners(values, classes) != _winners(wanted, classes)).double().mean())
    return small._publish(
        small._result, small._attributes | {"remaining_error_": errors}, small._dtype, sample=small._few_rows
    )


def _matching_values(original: KernelExpansion, X: Tensor, wanted: Tensor) -> Risk:
    unit = float(spread(wanted[0]))
    cost = _FAITHFULNESS * original.squared_norm / (unit**2 * len(X))
    return Risk(X, wanted, cost.expand_as(wanted), squared, True, unit)


def _matching_labels(original: KernelExpansion, X: Tensor, wanted: Tensor, classes: np.ndarray) -> Risk:
    """Far from a boundary only the sign matters, and a pair's function only where one of its classes wins."""
    relevance = pair_targets(len(classes), X).abs()[:, _winners(wanted, classes)]

    cost = _FAITHFULNESS * original.squared_norm * relevance / relevance.sum()
    return Risk(X, wanted, cost, _cross_entropy, True)


def _cross_entropy(f: Tensor, y: Tensor, width: float) -> Tensor:
    """Between probabilities that are 95% at a decision value of 1, less its minimum."""
    logistic = torch.nn.functional.binary_cross_entropy_with_logits
    p = (3 * y).sigmoid()
    return logistic(3 * f, p, reduction="none") - logistic(3 * y, p, reduction="none")


def _winners(decisions: Tensor, classes: np.ndarray) -> Tensor:
    scores = decisions.mT.cpu().numpy()
    scores = scores if len(classes) == 2 else scores_from_votes(scores, len(decisions))
    return torch.from_numpy(choose_labels(scores, np.arange(len(classes)))).to(decisions.device)


def _project(
    original: KernelExpansion, function: FunctionPrior, max_iter: int, monitor: Monitor, seed: int
) -> Result:
    """The small basis that is nearest to the original in the RKHS."""

    def white_weights(latent: Values) -> Tensor:
        return original.white_weights(function.family.feature_map(function.filled(latent)))

    def model() -> None:
        # The constant is the rounding error of the difference.
        share = white_weights(sample_flat(function, {})).square().sum() / original.squared_norm
        factor("distance", -(1 + 1e-9 - share).log())

    def posterior(latent: Values) -> Posterior:
        return machine_posterior(function, latent, white_weights(latent), original.intercept)

    def on_step(step: Step) -> bool:
        return monitor.step(step.loss, lambda: posterior(step.values).draw(0))

    points = original.points[some_rows(original.points, MANY_ROWS, seed)]
    result = run_quietly(
        model, basis_starts(function, Dataset(points, original(points).mT), seed), max_iter, on_step, seed, TOL
    )
    return result.with_posterior(posterior({name: value[0] for name, value in result.samples.items()}))
