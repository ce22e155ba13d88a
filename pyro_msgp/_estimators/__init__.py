"""The scikit-learn front: check the input, standardize it, build a model, call a driver, keep the result."""

from .classifier import MultiscaleClassifier
from .machines import MultiscaleKernelRidge, MultiscaleSVC
from .peaks import MultiscalePeaks
from .regressor import MultiscaleRegressor
from .saving import load
from .shrinking import sparsify

__all__ = [
    "MultiscaleClassifier",
    "MultiscaleKernelRidge",
    "MultiscalePeaks",
    "MultiscaleRegressor",
    "MultiscaleSVC",
    "load",
    "sparsify",
]
