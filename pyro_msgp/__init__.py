"""Sparse multiscale Gaussian processes in Pyro.

The names in ``__all__`` and ``pyro_msgp.plots`` are the public interface. Each loads on first use, so importing
the package is cheap.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

__all__ = [
    "GaussianBasis",
    "GaussianKernel",
    "MultiscaleFunction",
    "MultiscaleModel",
    "MultiscalePrior",
    "MultiscaleRegressor",
    "diagnose",
    "gram",
    "run_map",
    "run_nuts",
    "run_svi",
    "to_arviz",
]

_HOMES = {
    "GaussianBasis": "_math.gaussian_basis",
    "GaussianKernel": "_math.kernels",
    "MultiscaleFunction": "_pyro.function",
    "MultiscaleModel": "_pyro.model",
    "MultiscalePrior": "_pyro.prior",
    "MultiscaleRegressor": "_use.regressor",
    "diagnose": "_use.diagnose",
    "gram": "_math.pairs",
    "run_map": "_inference.map",
    "run_nuts": "_inference.nuts",
    "run_svi": "_inference.svi",
    "to_arviz": "_use.to_arviz",
}

if TYPE_CHECKING:
    from ._inference.map import run_map
    from ._inference.nuts import run_nuts
    from ._inference.svi import run_svi
    from ._math.gaussian_basis import GaussianBasis
    from ._math.kernels import GaussianKernel
    from ._math.pairs import gram
    from ._pyro.function import MultiscaleFunction
    from ._pyro.model import MultiscaleModel
    from ._pyro.prior import MultiscalePrior
    from ._use.diagnose import diagnose
    from ._use.regressor import MultiscaleRegressor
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
