"""Shrinking a fitted kernel machine."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._inference.machine import Risk
from .._inference.projection import KernelExpansion, project
from .._math.family import by_output
from .._math.losses import squared
from .._math.tensors import spread
from .._numpy.formulas import scores_from_votes
from .._numpy.predictor import choose_labels
from .inputs import find_device, read_inputs
from .machines import MultiscaleKernelRidge, MultiscaleSVC, Solver, minimizer_of, pair_targets
from .originals import read_original

_FAITHFULNESS = 1e4
"""With data, the cost of an error that is as large as the original, in units of its ½‖g‖²."""


def sparsify(fitted: Any, n_basis: int, X: Any = None, **options: Any) -> MultiscaleSVC | MultiscaleKernelRidge:
    """A small model that stands for a fitted ``SVC``, ``SVR``, ``KernelRidge`` or ``GaussianProcessRegressor``.

    The kernel must be the RBF; a GP's may be scaled, and have a constant or white noise added. Of a GP, only the
    mean is kept, and of an ``SVC``, no probabilities.

    Args:
        X: Rows like those to be predicted; they need no labels. The small model then matches the original on
            them, and for an ``SVC`` near its boundaries above all. Without them it is nearest in the RKHS, which
            bounds the error everywhere but takes more basis functions.
        options: ``basis``, ``centers``, ``max_iter``, ``callback``, ``device``, ``dtype``, ``random_state`` and
            ``verbose``, as for ``MultiscaleSVC``.

    Returns:
        A fitted ``MultiscaleSVC`` or ``MultiscaleKernelRidge``. Its ``remaining_error_`` has "rkhs", which is
        ‖small − original‖ / ‖original‖; "rms", the root mean square difference over the original's spread; and
        for an ``SVC`` "disagreement", the share of labels that differ. The last two are on ``X`` or, without
        it, on the original's support vectors.
    """
    device = find_device(options.get("device", "cpu"))
    original, settings = read_original(fitted, device)
    classes, names = getattr(fitted, "classes_", None), tuple(getattr(fitted, "feature_names_in_", ())) or None
    rows = original.points
    if X is not None:
        rows = read_inputs(X, rows.shape[1], names, type(fitted).__name__).to(rows)
        if not len(rows):
            raise ValueError("X has no rows.")
    wanted = original(rows) + original.intercept[:, None]
    solver: Solver = lambda basis, *others: project(basis, original, *others)  # noqa: E731
    if X is not None:
        solver = minimizer_of(
            _matching_values(original, rows, wanted)
            if classes is None
            else _matching_labels(original, rows, wanted, classes)
        )

    kind, attributes = (
        (MultiscaleKernelRidge, {}) if classes is None else (MultiscaleSVC, {"classes_": classes.copy()})
    )
    small: Any = kind(n_basis, **settings, **options)
    small._solve(rows, names, 0.5 / original.kernel.lengthscale.square(), solver, **attributes)
    posterior = small._fit.posterior
    found = posterior.in_chunks(posterior.latent, rows).view(wanted.shape)
    errors = {
        "rkhs": original.distance(posterior.groups[0][0], by_output(posterior.draws["weights"])),
        "rms": float((found - wanted).square().mean().sqrt() / spread(wanted.mT).square().mean().sqrt()),
    }
    if classes is not None:
        errors["disagreement"] = float((_winners(found, classes) != _winners(wanted, classes)).double().mean())
    small._fit.attributes.update(remaining_error_=errors, objective_value_=torch.nan)
    small._publish(small._fit)
    return small


def _matching_values(original: KernelExpansion, X: Tensor, wanted: Tensor) -> Risk:
    unit = float(spread(wanted[0]))
    cost = _FAITHFULNESS * original.squared_norm / (unit**2 * len(X))
    return Risk(X, wanted, cost.expand_as(wanted), squared, True, unit)


def _matching_labels(original: KernelExpansion, X: Tensor, wanted: Tensor, classes: Any) -> Risk:
    """Far from a boundary only the sign matters, and a pair's function only where one of its classes wins."""
    relevance = pair_targets(len(classes), X).abs()[:, _winners(wanted, classes)]

    cost = _FAITHFULNESS * original.squared_norm * relevance / relevance.sum()
    return Risk(X, wanted, cost, _cross_entropy, True)


def _cross_entropy(f: Tensor, y: Tensor, width: float) -> Tensor:
    """Between probabilities that are 95% at a decision value of 1, less its minimum."""
    logistic = torch.nn.functional.binary_cross_entropy_with_logits
    p = (3 * y).sigmoid()
    return logistic(3 * f, p, reduction="none") - logistic(3 * y, p, reduction="none")


def _winners(decisions: Tensor, classes: Any) -> Tensor:
    scores = decisions.mT.cpu().numpy()
    scores = scores if len(classes) == 2 else scores_from_votes(scores, len(decisions))
    return torch.from_numpy(choose_labels(scores, np.arange(len(classes)))).to(decisions.device)
