"""Support vector classification and kernel ridge regression, on a few basis functions."""

import math
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.class_weight import compute_class_weight
from torch import Tensor

from .._inference.basis_search import BasisCoordinates
from .._inference.convergence import warn_not_converged
from .._inference.machine import Machine, Risk, fit_machine
from .._inference.map import STOPPED_EARLY
from .._inference.mode import MAX_ITER
from .._inference.posterior import Posterior
from .._inference.progress import Callback, Monitor, progress_bar
from .._inference.units import Scale, Units
from .._math.kernels import GaussianKernel
from .._math.losses import MARGIN_LOSSES, Loss, epsilon_insensitive, own_loss, squared
from .._math.rows import Rows
from .._math.tensors import as_float, as_rows, spread
from .._numpy.arguments import one_of, whole_number
from .._numpy.diagnosis import Diagnosis
from .._numpy.formulas import class_pairs, scores_from_votes
from .._numpy.predictor import choose_labels
from .._numpy.tables import Names
from .._pyro.layout import Layout
from .._pyro.randomness import spawn_seeds
from .estimator import Estimator
from .fit import Fit
from .inputs import find_device, find_dtype, read_training_data
from .labels import Labels

Solver = Callable[[BasisCoordinates, int, Monitor, int], Machine]


class KernelMachine(Estimator):
    def _solve(
        self, X: Tensor, names: Names, gamma: Tensor, solver: Solver, y_scale: Scale = Units.y, **attributes: Any
    ) -> Self:
        """``y_scale`` is that of the solver's targets."""
        options, kernel = self.get_params(deep=False), GaussianKernel(X.new_ones(X.shape[1]))
        units, centers = Units(Scale.of(X, (2 * gamma).rsqrt().expand(X.shape[1])), y_scale), options["centers"]
        if centers is not None:
            centers = units.x.standard(as_rows(centers, X.shape[1], names, "centers").detach().to(X))
        basis, dtype = one_of("basis", options["basis"], ("axis", "rotated", "tied")), find_dtype(options["dtype"])
        max_iter = whole_number("max_iter", MAX_ITER if options["max_iter"] is None else options["max_iter"])
        layout = Layout(
            "", units.x.standard(X), names, options["n_basis"], kernel, basis, kernel._parameters(), centers, False
        )
        with progress_bar("L-BFGS", None, options["verbose"]) as bar:
            seed = spawn_seeds(options["random_state"], 1)[0]
            monitor = Monitor(bar, units.callback(options["callback"]))
            found = solver(BasisCoordinates(layout, units.x), max_iter, monitor, seed)
        optimum = found.optimum
        if not (optimum.converged or optimum.stopped):
            warn_not_converged(STOPPED_EARLY.format(max_iter))
        draws = {name: value[None] for name, value in found.values.items()}
        posterior = units.posterior(Posterior(layout.family, draws, names))
        losses = np.array(optimum.losses[1:])
        attributes |= {"loss_curve_": losses, "n_iter_": len(losses), "objective_value_": found.objective}
        attributes["intercept_"] = posterior.draws["intercept"].reshape(-1).cpu().numpy().copy()
        message = "L-BFGS converged." if optimum.converged else "L-BFGS stopped before it converged."
        self._publish(Fit(posterior, spread(X), Diagnosis(optimum.converged, message), attributes, dtype))
        return self

    def _read_training_data(self, X: Any, y: Any, weights: Any, *encode: Any) -> tuple[Rows, Tensor, Names]:
        device = find_device(self.get_params(deep=False)["device"])
        try:
            # Weights go the way of known noise: checked alike, and dropped with the empty rows.
            rows, names = read_training_data(X, y, 1.0 if weights is None else weights, device, *encode)
        except ValueError as error:
            raise ValueError(str(error).replace("known_std", "sample_weight")) from error.__cause__
        rows = rows.to(device)
        assert rows.known_std is not None
        if not rows.known_std.any():
            raise ValueError("Sample weights must contain at least one non-zero number.")
        return rows, rows.known_std, names


class MultiscaleSVC(ClassifierMixin, KernelMachine):
    """scikit-learn's ``SVC`` with the RBF kernel, on m basis functions in place of the support vectors.

    It minimizes ½‖f‖² + C Σ loss. As in ``SVC``, several classes are told apart pair by pair, here on one shared
    basis; the inputs are not scaled; and the intercept is free.

    Args:
        n_basis: m. By default the number of ``centers`` given, or 50.
        C, gamma, class_weight: As for ``SVC``. ``gamma`` may also have a value for each feature.
        loss: "hinge", "squared_hinge", "logistic", or a function of tensors f and y = ±1 that gives each loss.
        basis: "axis", "rotated" or "tied".
        centers, max_iter, callback, device, dtype, random_state, verbose: As for ``MultiscaleRegressor``.

    Attributes:
        centers_, sigma_, covariance_, loss_curve_, n_iter_: As for ``MultiscaleRegressor``.
        classes_, intercept_: As for ``SVC``.
        objective_value_: The minimum that was found, summed over the pairs of classes.
    """

    classes_: np.ndarray

    def __init__(
        self,
        n_basis: int | None = None,
        *,
        C: float = 1.0,
        gamma: Any = "scale",
        class_weight: Any = None,
        loss: str | Callable[[Tensor, Tensor], Tensor] = "hinge",
        basis: str = "axis",
        centers: Any = None,
        max_iter: int | None = None,
        callback: Callback | None = None,
        device: str | torch.device = "cpu",
        dtype: Any = "float64",
        random_state: Any = None,
        verbose: bool | None = None,
    ) -> None:
        self._keep_settings(locals())

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to rows ``X`` (n, d) and labels ``y`` (n,). ``sample_weight`` multiplies each row's C."""
        options, labels = self.get_params(deep=False), Labels()
        rows, weights, names = self._read_training_data(X, y, sample_weight, labels)
        numbers, given = rows.y.long(), options["loss"]
        loss = own_loss(given) if callable(given) else MARGIN_LOSSES[one_of("loss", given, MARGIN_LOSSES)]
        by_class = compute_class_weight(
            options["class_weight"], classes=labels.classes, y=labels.classes[numbers.cpu().numpy()]
        )
        targets = pair_targets(len(labels.classes), rows.X)[:, numbers]
        cost = _positive("C", options["C"]) * weights * weights.new_tensor(by_class)[numbers] * targets.abs()
        solver = minimizer_of(Risk(rows.X, targets, cost, loss, has_intercept=True))
        return self._solve(rows.X, names, _gamma(options["gamma"], rows.X), solver, classes_=labels.classes)

    def decision_function(self, X: Any) -> np.ndarray:
        """(n,) for two classes, and positive for the second. For more, (n, classes), as from ``SVC``."""
        values = self._compute(self._fitted().posterior.latent, X)
        return values if values.ndim == 1 else scores_from_votes(values.T, len(values)).astype(values.dtype)

    def predict(self, X: Any) -> np.ndarray:
        """The class of each row."""
        scores = self.decision_function(X)
        return choose_labels(scores[:, None] if scores.ndim == 1 else scores, self.classes_)

    def _link(self) -> str:
        return "sign" if len(self.classes_) == 2 else "votes"


class MultiscaleKernelRidge(RegressorMixin, KernelMachine):
    """scikit-learn's ``KernelRidge`` with the RBF kernel, on m basis functions in place of all the rows.

    It minimizes alpha ‖f‖² + Σ loss. With the loss "epsilon_insensitive", an intercept and alpha = 1/(2C), that
    is ``SVR``.

    Args:
        alpha, gamma: As for ``KernelRidge``. ``gamma`` may also be "scale", or have a value for each feature.
        loss: "squared", "epsilon_insensitive", or a function of tensors f and y that gives each loss.
        epsilon: The errors that "epsilon_insensitive" ignores, in the units of y.
        fit_intercept: Whether to add a free intercept, which ``KernelRidge`` does not.
        n_basis, basis, centers, max_iter, callback, device, dtype, random_state, verbose: As for
            ``MultiscaleSVC``, whose attributes it also has.
    """

    def __init__(
        self,
        n_basis: int | None = None,
        *,
        alpha: float = 1.0,
        gamma: Any = None,
        loss: str | Callable[[Tensor, Tensor], Tensor] = "squared",
        epsilon: float = 0.1,
        fit_intercept: bool = False,
        basis: str = "axis",
        centers: Any = None,
        max_iter: int | None = None,
        callback: Callback | None = None,
        device: str | torch.device = "cpu",
        dtype: Any = "float64",
        random_state: Any = None,
        verbose: bool | None = None,
    ) -> None:
        self._keep_settings(locals())

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to rows ``X`` (n, d) and targets ``y`` (n,). ``sample_weight`` multiplies each row's loss."""
        options = self.get_params(deep=False)
        rows, weights, names = self._read_training_data(X, y, sample_weight)
        factor, loss, free = 2 * _positive("alpha", options["alpha"]), self._loss(), bool(options["fit_intercept"])
        # Only under the squared loss is the problem the same in any units of y.
        scale = Scale.of(rows.y) if loss is squared else Units.y
        scale = scale if free else replace(scale, origin=0.0)
        targets = scale.standard(rows.y)
        risk = Risk(rows.X, targets[None], weights[None] / factor, loss, free, float(spread(targets)))
        gamma = _gamma("auto" if options["gamma"] is None else options["gamma"], rows.X)
        return self._solve(rows.X, names, gamma, minimizer_of(risk, factor * float(scale.unit) ** 2), scale)

    def predict(self, X: Any) -> np.ndarray:
        """The function's value at each row, (n,)."""
        return self._compute(self._fitted().posterior.latent, X)

    def _loss(self) -> Loss:
        loss, epsilon = (self.get_params(deep=False)[name] for name in ("loss", "epsilon"))
        if callable(loss):
            return own_loss(loss)
        if one_of("loss", loss, ("squared", "epsilon_insensitive")) == "squared":
            return squared
        return epsilon_insensitive(0.0 if epsilon == 0 else _positive("epsilon", epsilon))


def pair_targets(n_classes: int, like: Tensor) -> Tensor:
    """(pairs, classes): the sign that each pair's function should have on each class, or 0 if it is left out."""
    # For two classes alone, scikit-learn turns the sign around.
    return like.new_tensor(class_pairs(n_classes)) * (-1 if n_classes == 2 else 1)


def minimizer_of(risk: Risk, scale: float = 1.0) -> Solver:
    def solver(basis: BasisCoordinates, max_iter: int, monitor: Monitor, seed: int) -> Machine:
        found = fit_machine(basis, risk, max_iter, monitor, seed)
        return Machine(found.values, scale * found.objective, found.optimum)

    return solver


def _gamma(gamma: Any, X: Tensor) -> Tensor:
    if isinstance(gamma, str):
        variance = float(X.var(correction=0)) if one_of("gamma", gamma, ("scale", "auto")) == "scale" else 1.0
        gamma = 1 / (X.shape[1] * variance) if variance else 1.0
    values = as_float(gamma, "gamma").to(X).reshape(-1)
    if len(values) not in (1, X.shape[1]) or not ((values > 0) & values.isfinite()).all():
        raise ValueError(f"gamma must be a positive number, or one for each feature; got {gamma!r}.")
    return values


def _positive(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number; got {value!r}.")
    return float(value)
