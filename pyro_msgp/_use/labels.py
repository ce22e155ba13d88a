"""Class labels of any type, as numbers."""

from typing import Any

import numpy as np
import torch

from .._numpy.tables import require_finite


class Labels:
    """Numbers labels by their place among the ``classes``, which it finds on first use. A missing one is NaN."""

    def __init__(self, classes: np.ndarray | None = None) -> None:
        self.classes: Any = classes

    def __call__(self, y: Any) -> np.ndarray:
        """A ``y`` that is no column keeps its shape, for the caller to refuse."""
        labels = y.detach().cpu().numpy() if isinstance(y, torch.Tensor) else np.asarray(y)
        if labels.dtype.kind == "U" and not all(isinstance(each, str) for each in np.asarray(y, object).flat):
            labels = np.asarray(y, object)  # NumPy has turned a NaN or a number among the words into text.
        if labels.ndim != 1 and labels.shape[1:] != (1,):
            return np.zeros(labels.shape)
        labels = labels.reshape(-1)
        missing = np.asarray(y.isna()).reshape(-1) if hasattr(y, "isna") else (labels != labels) | (labels == None)  # noqa: E711
        present = labels[~missing]
        if present.dtype.kind == "f" and not np.isfinite(present).all():
            require_finite(np.where(missing, 0, labels), "y")
        if self.classes is None:
            self.classes = _classes_in(present)
        if unknown := present[~np.isin(present, self.classes)].tolist():
            raise ValueError(f"y has the label {unknown[0]!r}, which is not among {self.classes.tolist()}.")
        numbers = np.full(len(labels), np.nan)
        numbers[~missing] = np.searchsorted(self.classes, present)
        return numbers


def _classes_in(labels: np.ndarray) -> np.ndarray:
    try:
        classes = np.unique(labels)
    except TypeError as error:
        raise ValueError(f"The labels in y must all be of one type ({error}).") from error
    if any(isinstance(label, float) and not label.is_integer() for label in classes.tolist()):
        raise ValueError("Unknown label type: y is continuous. For numbers, use MultiscaleRegressor.")
    if len(classes) == 1:
        raise ValueError(f"y has only one class, {classes.tolist()[0]!r}; a classifier needs two.")
    spellings: dict[str, str] = {}
    for label in (label for label in classes.tolist() if isinstance(label, str) and len(label.strip()) > 1):
        if (other := spellings.setdefault(label.strip().casefold(), label)) != label:
            raise ValueError(
                f"The labels {other!r} and {label!r} differ only in letter case or spaces. Spell them alike if "
                "they are one class, and more differently if they are two."
            )
    return classes
