"""The scikit-learn front: check the input, resolve the settings, and keep the fit."""

from .classifier import MultiscaleClassifier
from .regressor import MultiscaleRegressor

__all__ = ["MultiscaleClassifier", "MultiscaleRegressor"]
