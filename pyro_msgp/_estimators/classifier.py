"""The scikit-learn classifier, and class labels of any type as numbers."""

from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._predict.predictive import Predictive
from .._runtime.checks import as_table, loosely, require_finite
from .base import Classifier
from .bayesian import BayesianEstimator


class MultiscaleClassifier(Classifier, BayesianEstimator):
    """Sparse GP classification: one function for two classes, or one for each class on a shared basis.

    Under MAP the weights and any background are integrated out by Laplace's approximation. SVI and NUTS sample
    them whitened.

    Args:
        n_basis: m. By default MAP fits a ``background``, with bases only where they pay. Otherwise it is 50, or
            the number of ``centers`` given. "auto" lets the data choose.
        basis, kernel, background, trend, objective, inference, priors, centers: As for ``MultiscaleRegressor``.
        guide, batch_size, max_iter, num_chains, num_samples, num_warmup, warm_start, callback: Likewise.
        target_accept, engine, time_limit, device, dtype, n_jobs, random_state, verbose: Likewise.

    Attributes:
        classes_: The labels in ascending order, which is that of ``predict_proba``'s columns. The
            others are those of ``MultiscaleRegressor``, without the noise.

    Example:
        >>> model = MultiscaleClassifier(n_basis=1, random_state=0).fit(X, np.where(y > 0.5, "peak", "flat"))
        >>> model.predict([[0.0], [2.5]]).tolist()
        ['peak', 'flat']
    """

    classes_: np.ndarray

    @torch.inference_mode(False)
    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Fit to rows ``X`` (n, d) and labels ``y`` (n,) of any one type.

        ``groups`` and ``sample_weight`` are as for ``MultiscaleRegressor``.
        """
        numbers, classes = read_labels(y)
        data = self._read_training_data(X, numbers, None, sample_weight, groups)
        if data.weight is not None and len(data.y[data.weight > 0].unique()) < len(classes):
            raise ValueError("Every class needs a row whose sample_weight is above zero.")
        return self._fit(
            data, "bernoulli" if len(classes) == 2 else "categorical", "constant", None, classes_=classes
        )

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """The posterior probability of each class, (n, classes), at the rows ``X`` (n, d)."""
        probabilities = self._compute(Predictive(self._posterior()).mean, X)
        return np.stack([1 - probabilities, probabilities], 1) if probabilities.ndim == 1 else probabilities.T

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The likeliest class of each row of ``X`` (n, d), as (n,)."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def _encode(self, y: ArrayLike) -> np.ndarray:
        return read_labels(y, self.classes_)[0]


def read_labels(y: ArrayLike | None, classes: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Each label's place among the ``classes``, or NaN if it is missing; and the classes, by default its own."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    labels = y.detach().cpu().numpy() if isinstance(y, Tensor) else np.asarray(y)
    if labels.dtype.kind == "U" and not all(isinstance(each, str) for each in np.asarray(y, object).flat):
        labels = np.asarray(y, object)  # NumPy has turned a NaN or a number among the words into text.
    missing = np.asarray(y.isna()) if hasattr(y, "isna") else (labels != labels) | (labels == None)  # noqa: E711
    present = labels[~missing]
    if present.dtype.kind == "f" and not np.isfinite(present).all():
        require_finite(np.where(missing, 0, labels), "y")
    if classes is None:
        classes = _classes_in(present)
        if str(getattr(as_table(y), "dtype", "")).partition("(")[0] not in ("Categorical", "Enum"):
            _refuse_near_spellings(classes)
    if unknown := present[~np.isin(present, classes)].tolist():
        raise ValueError(f"y has the label {unknown[0]!r}, which is not among {classes.tolist()}.")
    numbers = np.full(labels.shape, np.nan)
    numbers[~missing] = np.searchsorted(classes, present)
    return numbers, classes


def _classes_in(labels: np.ndarray) -> np.ndarray:
    try:
        classes = np.unique(labels)
    except TypeError as error:
        raise ValueError(f"The labels in y must all be of one type ({error}).") from error
    if any(isinstance(label, float) and not label.is_integer() for label in classes.tolist()):
        raise ValueError("Unknown label type: y is continuous. For numbers, use MultiscaleRegressor.")
    if len(classes) == 1:
        raise ValueError(f"y has only one class, {classes.tolist()[0]!r}; a classifier needs two.")
    return classes


def _refuse_near_spellings(classes: np.ndarray) -> None:
    spellings: dict[str, str] = {}
    for label in (label for label in classes.tolist() if isinstance(label, str) and len(label.strip()) > 1):
        if (other := spellings.setdefault(loosely(label), label)) != label:
            raise ValueError(
                f"The labels {other!r} and {label!r} differ only in letter case, spaces or Unicode form. Spell "
                "them alike if they are one class. If they are two, give y a categorical type."
            )
