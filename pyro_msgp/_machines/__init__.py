"""Support vector machines and kernel ridge regression on a few basis functions."""

from .estimators import MultiscaleKernelRidge, MultiscaleSVC
from .shrinking import sparsify

__all__ = ["MultiscaleKernelRidge", "MultiscaleSVC", "sparsify"]
