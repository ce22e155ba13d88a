"""Sparse multiscale Gaussian processes in Pyro.

The public interface is ``__all__``, ``plots`` and ``botorch``. Each name loads on first use, so importing the
package is cheap. The examples in their docstrings use ``X`` (40, 1) and ``y`` (40,): a noisy bump at 0.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.5.0"

__all__ = [
    "Basis",
    "GaussianBasis",
    "GaussianKernel",
    "Kernel",
    "LinearKernel",
    "MaternKernel",
    "MultiscaleClassifier",
    "MultiscaleFunction",
    "MultiscaleKernelRidge",
    "MultiscaleModel",
    "MultiscalePeaks",
    "MultiscalePrior",
    "MultiscaleRegressor",
    "MultiscaleSVC",
    "Parameter",
    "PeriodicKernel",
    "PolynomialBasis",
    "PolynomialKernel",
    "RadialMaternKernel",
    "RationalQuadraticKernel",
    "RotatedBasis",
    "SpectralKernel",
    "SplineBasis",
    "WhitenReparam",
    "WrappedBasis",
    "check_pair",
    "diagnose",
    "gram",
    "load",
    "load_predictor",
    "log_density",
    "register_pair",
    "run_map",
    "run_nuts",
    "run_svi",
    "sparsify",
    "to_arviz",
]

_HOMES = (
    "_runtime.predictor",
    "_core.parameter",
    "_rkhs.kernel",
    "_rkhs.basis",
    "_families",
    "_model",
    "_infer",
    "_estimators",
    "_peaks",
    "_machines",
    "_loading",
)
"""Each imports those before it anyway, so searching them in turn loads nothing needless."""

if TYPE_CHECKING:
    from ._core.parameter import Parameter
    from ._estimators import MultiscaleClassifier, MultiscaleRegressor
    from ._families import (
        GaussianBasis,
        GaussianKernel,
        LinearKernel,
        MaternKernel,
        PeriodicKernel,
        PolynomialBasis,
        PolynomialKernel,
        RadialMaternKernel,
        RationalQuadraticKernel,
        RotatedBasis,
        SpectralKernel,
        SplineBasis,
        WrappedBasis,
        check_pair,
        gram,
        register_pair,
    )
    from ._infer import diagnose, log_density, run_map, run_nuts, run_svi, to_arviz
    from ._loading import load
    from ._machines import MultiscaleKernelRidge, MultiscaleSVC, sparsify
    from ._model import MultiscaleFunction, MultiscaleModel, MultiscalePrior, WhitenReparam
    from ._peaks import MultiscalePeaks
    from ._rkhs.basis import Basis
    from ._rkhs.kernel import Kernel
    from ._runtime.predictor import load_predictor
else:

    def __getattr__(name: str) -> object:
        if name in ("plots", "botorch"):
            return import_module(f".{name}", __name__)
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        homes = (import_module(f".{home}", __name__) for home in _HOMES)
        return next(getattr(home, name) for home in homes if hasattr(home, name))

    def __dir__() -> list[str]:
        return [*__all__, "__version__", "plots"]
