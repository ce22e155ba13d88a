"""Sparse multiscale Gaussian processes in Pyro.

The names in ``__all__`` and ``pyro_msgp.plots`` are the public interface. Each loads on first use, so importing
the package is cheap.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

__all__ = [
    "Basis",
    "GaussianBasis",
    "GaussianKernel",
    "Kernel",
    "MaternKernel",
    "MultiscaleClassifier",
    "MultiscaleFunction",
    "MultiscaleKernelRidge",
    "MultiscaleModel",
    "MultiscalePrior",
    "MultiscaleRegressor",
    "MultiscaleSVC",
    "PeriodicKernel",
    "PolynomialBasis",
    "PolynomialKernel",
    "RationalQuadraticKernel",
    "RotatedBasis",
    "SpectralKernel",
    "SplineBasis",
    "WrappedBasis",
    "check_pair",
    "diagnose",
    "gram",
    "load",
    "load_predictor",
    "register_pair",
    "run_map",
    "run_nuts",
    "run_svi",
    "sparsify",
    "to_arviz",
]

_HOMES = {
    "Basis": "_math.basis",
    "GaussianBasis": "_math.gaussian_basis",
    "GaussianKernel": "_math.kernels",
    "Kernel": "_math.kernels",
    "MaternKernel": "_math.matern",
    "MultiscaleClassifier": "_use.classifier",
    "MultiscaleFunction": "_pyro.function",
    "MultiscaleKernelRidge": "_use.machines",
    "MultiscaleModel": "_pyro.model",
    "MultiscalePrior": "_pyro.prior",
    "MultiscaleRegressor": "_use.regressor",
    "MultiscaleSVC": "_use.machines",
    "PeriodicKernel": "_math.periodic",
    "PolynomialBasis": "_math.polynomial",
    "PolynomialKernel": "_math.polynomial",
    "RationalQuadraticKernel": "_math.foreign",
    "RotatedBasis": "_math.rotated_basis",
    "SpectralKernel": "_math.spectral",
    "SplineBasis": "_math.spline",
    "WrappedBasis": "_math.periodic",
    "check_pair": "_math.checking",
    "diagnose": "_use.diagnose",
    "gram": "_math.catalog",
    "load": "_use.saving",
    "load_predictor": "_numpy.predictor",
    "register_pair": "_math.user_pair",
    "run_map": "_inference.map",
    "run_nuts": "_inference.nuts",
    "run_svi": "_inference.svi",
    "sparsify": "_use.sparsify",
    "to_arviz": "_use.to_arviz",
}

if TYPE_CHECKING:
    from ._inference.map import run_map
    from ._inference.nuts import run_nuts
    from ._inference.svi import run_svi
    from ._math.basis import Basis
    from ._math.catalog import gram
    from ._math.checking import check_pair
    from ._math.foreign import RationalQuadraticKernel
    from ._math.gaussian_basis import GaussianBasis
    from ._math.kernels import GaussianKernel, Kernel
    from ._math.matern import MaternKernel
    from ._math.periodic import PeriodicKernel, WrappedBasis
    from ._math.polynomial import PolynomialBasis, PolynomialKernel
    from ._math.rotated_basis import RotatedBasis
    from ._math.spectral import SpectralKernel
    from ._math.spline import SplineBasis
    from ._math.user_pair import register_pair
    from ._numpy.predictor import load_predictor
    from ._pyro.function import MultiscaleFunction
    from ._pyro.model import MultiscaleModel
    from ._pyro.prior import MultiscalePrior
    from ._use.classifier import MultiscaleClassifier
    from ._use.diagnose import diagnose
    from ._use.machines import MultiscaleKernelRidge, MultiscaleSVC
    from ._use.regressor import MultiscaleRegressor
    from ._use.saving import load
    from ._use.sparsify import sparsify
    from ._use.to_arviz import to_arviz
else:

    def __getattr__(name: str) -> object:
        if name == "plots":
            return import_module(".plots", __name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__", "plots"]
