"""A fitted model for deployment, without torch."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .checks import Names, check_columns, read_exposure, read_numbers, require_finite
from .encoding import Combine, Encoding, mean_and_std_of, mean_of
from .files import FilePath, labels_from_tree, labels_to_tree, read_tree, write_atomically, write_tree
from .formulas import Formulas, with_exposure

_CHUNK = 2**16
"""Basis values computed at a time."""


class Predictor:
    """What ``to_predictor`` and ``load_predictor`` return. Its methods take rows (n, d) in the user's units.

    Attributes:
        feature_names: The training columns' names, or None.
        classes: A classifier's labels, or None.
    """

    def __init__(
        self,
        formulas: Formulas,
        feature_names: Names,
        classes: np.ndarray | None,
        encoding: Encoding | None = None,
    ) -> None:
        self._formulas, self._names, self.classes, self._encoding = formulas, feature_names, classes, encoding
        self.feature_names = feature_names if encoding is None else encoding.names and tuple(encoding.names)
        draws, m, self._n_features = formulas.centers.shape
        self._rows = max(16, _CHUNK // (draws * m + (1000 if formulas.background else 0)))

    def __repr__(self) -> str:
        draws, m, d = self._formulas.centers.shape
        return f"Predictor({m} basis function(s) of {d} input(s), {draws} draw(s))"

    def predict(
        self,
        X: ArrayLike,
        return_std: bool = False,
        *,
        include_noise: bool = True,
        exposure: ArrayLike | None = None,
    ) -> Any:
        """As the estimator's: the mean (n,) at the rows ``X``, or a classifier's labels.

        With ``return_std`` also the standard deviation (n,), which has the noise unless ``include_noise=False``.
        Counts are for each row's ``exposure``, by default 1.
        """
        x = self._read(X)
        if return_std or exposure is not None:
            mean, std = self._in_chunks(self._mean_and_std(include_noise), x, mean_and_std_of).T
            if exposure is not None:
                amounts = read_exposure(exposure, len(x), self._formulas.link in ("exp", "rate"))
                mean, std = with_exposure(mean, std, amounts, include_noise)
            return (mean, std) if return_std else mean
        mean = self._in_chunks(self._formulas.mean, x)
        return mean[:, 0] if self.classes is None else choose_labels(mean, self.classes)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """The probability of each class at the rows ``X``, (n, classes)."""
        self._require(("logistic", "softmax"), "probabilities")
        return self._in_chunks(self._formulas.mean, self._read(X))

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """A support vector classifier's decision values at the rows ``X``: (n,), or (n, classes)."""
        self._require(("sign", "votes"), "decision values")
        values = self._in_chunks(self._formulas.mean, self._read(X))
        return values[:, 0] if values.shape[1] == 1 else values

    def predict_gradient(self, X: ArrayLike, return_std: bool = False, *, include_noise: bool = True) -> Any:
        """The gradient (n, d) of the mean at the rows ``X``, and with ``return_std`` that of the deviation.

        ``include_noise`` is as for ``predict``. For a classifier it is the gradient of the probabilities
        (n, classes, d), or of two classes' decision value.
        """
        self._require(("identity", "exp", "rate", "logistic", "softmax", "sign"), "gradient")
        x, d = self._read(X), self._n_features
        function = self._mean_and_std(include_noise) if return_std else self._formulas.mean
        # An imaginary step has no cancellation, so a tiny one gives the derivative to rounding error.
        sharpest = np.abs(self._formulas.precision).reshape(-1, d).max(0)
        steps = 1e-30 * np.where(sharpest > 0, sharpest, 1) ** -0.5

        def slopes(rows: np.ndarray) -> np.ndarray:
            return np.stack([function(rows + 1j * step).imag for step in np.diag(steps)], -1) / steps

        gradients = self._in_chunks(slopes, x)
        if return_std:
            return gradients[:, 0], gradients[:, 1]
        return gradients[:, 0] if gradients.shape[1] == 1 else gradients

    def save(self, path: FilePath) -> None:
        """Write one file at ``path``, which ``load_predictor`` reads."""
        tree = {
            "formulas": self._formulas.tree(),
            "feature_names": self._names,
            "classes": labels_to_tree(self.classes),
        }
        write_tree(path, "predictor", tree | {"encoding": self._encoding and self._encoding.tree()})

    def to_onnx(self, path: FilePath) -> None:
        """Write an ONNX model at ``path``, with the float64 input "X". It needs the extra ``onnx``.

        Its outputs are "mean" and "std" (with noise), "probabilities", or "decision". The feature names and
        the class labels are JSON in its metadata. For a table, "X" has the encoded columns, and no gaps.
        """
        from .onnx_export import export

        if self._formulas.background and self._formulas.background["n_neighbors"]:
            raise ValueError(
                "ONNX cannot search for the neighbors that this background needs. Fit with background=None."
            )

        write_atomically(path, export(self._formulas, self._names, self.classes))

    def _read(self, X: ArrayLike) -> np.ndarray:
        x = X if isinstance(X, np.ndarray) and X.dtype.kind == "f" and not hasattr(X, "mask") else None
        if self._encoding and not (self._encoding.is_plain and x is not None and math.isfinite(x.sum())):
            return self._encoding.read(X, "Predictor")
        x = read_numbers(X, "X", self.feature_names) if x is None else x
        check_columns(x.shape, self._n_features, "Predictor")
        if not abs(np.add.reduce(x, None, float)) < np.inf:
            require_finite(x, "X", self.feature_names)
        return x

    def _in_chunks(self, function: Combine, x: np.ndarray, combine: Combine = mean_of) -> np.ndarray:
        if self._encoding and np.isnan(x).any():
            return self._encoding.apply(partial(self._in_chunks, function), x, combine)
        if len(x) <= self._rows:
            return function(x)
        return np.concatenate([function(x[start : start + self._rows]) for start in range(0, len(x), self._rows)])

    def _mean_and_std(self, include_noise: bool) -> Callable[[np.ndarray], np.ndarray]:
        if not self._formulas.has_std:
            raise ValueError("This model has no standard deviation; MultiscaleRegressor's predictor has.")
        return lambda x: np.concatenate(self._formulas.mean_and_std(x, include_noise), 1)

    def _require(self, links: tuple[str, ...], what: str) -> None:
        if self._formulas.link not in links:
            raise ValueError(f"This kind of model gives no {what}.")


def choose_labels(scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """From scores (n, classes), or (n, 1) that are positive for the second of two classes."""
    return classes[(scores[:, 0] > 0).astype(int) if scores.shape[1] == 1 else scores.argmax(1)]


def load_predictor(path: FilePath) -> Predictor:
    """Read a model for deployment. It imports neither torch nor scikit-learn, and runs no code from the file.

    Args:
        path: A file that ``Predictor.save`` wrote.

    Returns:
        A ``Predictor``.

    Example:
        >>> MultiscaleRegressor(1, objective="evidence").fit(X, y).to_predictor().save("predictor.safetensors")
        >>> load_predictor("predictor.safetensors").predict([[0.0]]).round(1)
        array([1.])
    """
    tree = read_tree(path, "predictor")
    names = tree["feature_names"]
    encoding = Encoding(**tree["encoding"]) if tree["encoding"] else None
    return Predictor(
        Formulas(**tree["formulas"]), names and tuple(names), labels_from_tree(tree["classes"]), encoding
    )
