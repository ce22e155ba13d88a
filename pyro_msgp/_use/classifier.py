"""The scikit-learn classifier."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin

from .bayesian import BayesianEstimator
from .inputs import find_device, read_training_data
from .labels import Labels


class MultiscaleClassifier(ClassifierMixin, BayesianEstimator):
    """Sparse GP classification: one function for two classes, or one for each class on a shared basis.

    The arguments and attributes are those of ``MultiscaleRegressor``, without the noise. Under MAP the weights
    are integrated out by Laplace's approximation; SVI and NUTS sample them whitened.

    Attributes:
        classes_: The labels in ascending order, which is that of ``predict_proba``'s columns.
    """

    classes_: np.ndarray

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to rows ``X`` (n, d) and labels ``y`` (n,) of any one type."""
        labels = Labels()
        rows, names = read_training_data(X, y, None, find_device(self.get_params(deep=False)["device"]), labels)
        self._fit_rows(
            rows, names, "bernoulli" if len(labels.classes) == 2 else "categorical", classes_=labels.classes
        )
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """The posterior probability of each class, (n, classes)."""
        found = self._compute(self._fitted().posterior.mean, X)
        return np.stack([1 - found, found], 1) if found.ndim == 1 else found.T

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def _encode(self, y: Any) -> np.ndarray:
        return Labels(self.classes_)(y)
