"""Support vector classification and kernel ridge regression, on a few basis functions."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.utils.class_weight import compute_class_weight
from torch import Tensor

from .._core.dataset import Dataset
from .._core.inputs import Device, as_float, find_device, find_dtype, warn_of_sentinels
from .._core.isolation import RandomState, spawn_seeds
from .._core.units import Scale, Units, spread
from .._estimators.base import Classifier, Estimator, Regressor
from .._estimators.classifier import read_labels
from .._families.gaussian import GaussianKernel
from .._infer.map import MAX_ITER, STOPPED_EARLY
from .._infer.progress import Callback, Monitor, progress_bar, warn_not_converged
from .._model.function_prior import FunctionPrior
from .._model.part_prior import DEFAULT_N_BASIS
from .._predict.changing import in_users_units
from .._predict.effects import TYPICAL_ROWS
from .._report.result import Result
from .._rkhs.basis import CENTERS
from .._runtime.checks import one_of, whole_number
from .._runtime.diagnosis import Diagnosis
from .._runtime.formulas import class_pairs, scores_from_votes
from .._runtime.memory import require_room
from .._runtime.predictor import choose_labels
from .risk import MARGIN_LOSSES, Loss, Risk, epsilon_insensitive, minimize_risk, own_loss, squared

Solver = Callable[[FunctionPrior, int, Monitor, int], Result]
"""Takes the function, ``max_iter``, the monitor and a seed. It works in standard units."""


class KernelMachine(Estimator):
    def _solve(
        self, data: Dataset, units: Units, solver: Solver, objective_unit: float = math.nan, **attributes: object
    ) -> Self:
        """``data`` are in the standard ``units``, in which every lengthscale is 1."""
        kernel, dtype = GaussianKernel(data.X.new_ones(data.X.shape[1])), find_dtype(self.dtype)
        centers = None if self.centers is None else units.standard_points(self.centers, data, CENTERS.name)
        basis = one_of("basis", self.basis, ("axis", "rotated", "tied"))
        max_iter = whole_number("max_iter", MAX_ITER if self.max_iter is None else self.max_iter)
        function = FunctionPrior("", data.X, data.names, self.n_basis, kernel, basis, kernel.get_params(), centers)
        with progress_bar("L-BFGS", None, self.verbose) as bar:
            monitor = Monitor(bar, self.callback, partial(units.users, declared=function.family.parameters))
            result = solver(function, max_iter, monitor, spawn_seeds(self.random_state, 1)[0])
        if not (result.converged or monitor.stopped):
            warn_not_converged(STOPPED_EARLY.format(max_iter))
        posterior = replace(in_users_units(result.posterior, units), encoding=data.encoding)
        attributes |= {"loss_curve_": result.losses, "n_iter_": len(result.losses)}
        attributes["objective_value_"] = objective_unit * math.exp(-result.log_objective)
        attributes["intercept_"] = posterior.intercept.reshape(-1).cpu().numpy().copy()
        message = "L-BFGS converged." if result.converged else "L-BFGS stopped before it converged."
        return self._publish(
            Result.of(posterior, converged=result.converged, diagnosis=Diagnosis(bool(result.converged), message)),
            attributes,
            dtype,
            sample=units.x.users(data.few(TYPICAL_ROWS, 0, data.X.device).X),
        )

    def _read_weighted(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None
    ) -> tuple[Dataset, Tensor]:
        data = self._read_training_data(X, y, None, sample_weight).to(find_device(self.device))
        return data, torch.ones_like(data.y) if data.weight is None else data.weight


class MultiscaleSVC(Classifier, KernelMachine):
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

    Example:
        >>> MultiscaleSVC(n_basis=1, random_state=0).fit(X, y > 0.5).predict([[0.0], [2.5]]).tolist()
        [True, False]
    """

    classes_: np.ndarray

    def __init__(
        self,
        n_basis: int | None = None,
        *,
        C: float = 1.0,
        gamma: ArrayLike = "scale",
        class_weight: Mapping[Hashable, float] | str | None = None,
        loss: str | Callable[[Tensor, Tensor], Tensor] = "hinge",
        basis: str = "axis",
        centers: ArrayLike | None = None,
        max_iter: int | None = None,
        callback: Callback | None = None,
        device: Device = "cpu",
        dtype: object = "float64",
        random_state: RandomState = None,
        verbose: bool | None = None,
    ) -> None:
        self._keep_settings(locals())

    @torch.inference_mode(False)
    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit to rows ``X`` (n, d) and labels ``y`` (n,). ``sample_weight`` multiplies each row's C."""
        labels, classes = read_labels(y)
        data, weights = self._read_weighted(X, labels, sample_weight)
        loss = (
            own_loss(self.loss) if callable(self.loss) else MARGIN_LOSSES[one_of("loss", self.loss, MARGIN_LOSSES)]
        )
        require_room_for_pairs(len(classes), len(data), self.n_basis)
        numbers = data.y.long()
        by_class = compute_class_weight(self.class_weight, classes=classes, y=classes[numbers.cpu().numpy()])
        targets = pair_targets(len(classes), data.X)[:, numbers]
        cost = float(self.C) * weights * weights.new_tensor(by_class)[numbers] * targets.abs()
        data, units = in_lengthscale_units(data, _gamma(self.gamma, data.X))
        risk = Risk(data.X, targets, cost, loss, has_intercept=True)
        return self._solve(data, units, partial(minimize_risk, risk), 1.0, classes_=classes)

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """At the rows ``X`` (n, d): (n,) for two classes, positive for the second; for more, (n, classes)."""
        values = self._compute(self._posterior().latent, X)
        return values if values.ndim == 1 else scores_from_votes(values.T, len(values)).astype(values.dtype)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The class of each row of ``X`` (n, d), as (n,)."""
        scores = self.decision_function(X)
        return choose_labels(scores[:, None] if scores.ndim == 1 else scores, self.classes_)

    def _link(self) -> str:
        return "sign" if len(self.classes_) == 2 else "votes"


class MultiscaleKernelRidge(Regressor, KernelMachine):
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

    Example:
        >>> MultiscaleKernelRidge(n_basis=1, alpha=0.01, random_state=0).fit(X, y).predict([[0.0]]).round(1)
        array([1.])
    """

    def __init__(
        self,
        n_basis: int | None = None,
        *,
        alpha: float = 1.0,
        gamma: ArrayLike | None = None,
        loss: str | Callable[[Tensor, Tensor], Tensor] = "squared",
        epsilon: float = 0.1,
        fit_intercept: bool = False,
        basis: str = "axis",
        centers: ArrayLike | None = None,
        max_iter: int | None = None,
        callback: Callback | None = None,
        device: Device = "cpu",
        dtype: object = "float64",
        random_state: RandomState = None,
        verbose: bool | None = None,
    ) -> None:
        self._keep_settings(locals())

    @torch.inference_mode(False)
    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit to rows ``X`` (n, d) and targets ``y`` (n,). ``sample_weight`` multiplies each row's loss."""
        data, weights = self._read_weighted(X, y, sample_weight)
        if self.loss == "squared":
            warn_of_sentinels(data.y[weights > 0, None], "y")
        penalty, loss, free = 2 * float(self.alpha), self._loss(), bool(self.fit_intercept)
        # Only under the squared loss is the problem the same in any units of y.
        scale = Scale.of(data.y) if loss is squared else Units.y
        gamma = _gamma("auto" if self.gamma is None else self.gamma, data.X)
        data, units = in_lengthscale_units(data, gamma, scale if free else replace(scale, origin=0.0))
        risk = Risk(data.X, data.y[None], weights[None] / penalty, loss, free, float(spread(data.y)))
        return self._solve(data, units, partial(minimize_risk, risk), penalty * float(scale.unit) ** 2)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The function's value at each row of ``X`` (n, d), as (n,)."""
        return self._compute(self._posterior().latent, X)

    def _loss(self) -> Loss:
        loss, epsilon = self.loss, self.epsilon
        if callable(loss):
            return own_loss(loss)
        if one_of("loss", loss, ("squared", "epsilon_insensitive")) == "squared":
            return squared
        return epsilon_insensitive(float(epsilon))


def require_room_for_pairs(n_classes: int, n_rows: int, n_basis: int | None) -> None:
    """Each pair of classes has a function, with a dozen arrays over the rows and a curvature in its weights."""
    m, pairs = whole_number("n_basis", DEFAULT_N_BASIS if n_basis is None else n_basis), math.comb(n_classes, 2)
    require_room(pairs * (12 * n_rows + 3 * min(m, n_rows) ** 2), **{"classes in y": n_classes}, rows=n_rows)


def pair_targets(n_classes: int, like: Tensor) -> Tensor:
    """(pairs, classes): the sign that each pair's function should have on each class, or 0 if it is left out."""
    # For two classes alone, scikit-learn turns the sign around.
    return like.new_tensor(class_pairs(n_classes)) * (-1 if n_classes == 2 else 1)


def _gamma(gamma: ArrayLike, X: Tensor) -> Tensor:
    if isinstance(gamma, str):
        variance = float(X.var(correction=0)) if one_of("gamma", gamma, ("scale", "auto")) == "scale" else 1.0
        gamma = 1 / (X.shape[1] * variance) if variance else 1.0
    values = as_float(gamma, "gamma").to(X).reshape(-1)
    if len(values) not in (1, X.shape[1]) or not ((values > 0) & values.isfinite()).all():
        raise ValueError(f"gamma must be a positive number, or one for each feature; got {gamma!r}.")
    return values


def in_lengthscale_units(data: Dataset, gamma: Tensor, y: Scale = Units.y) -> tuple[Dataset, Units]:
    units = Units(Scale.of(data.X, (2 * gamma).rsqrt().expand(data.X.shape[1])), y)
    return units.standard_data(data), units
