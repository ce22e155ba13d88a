"""The prior as a Pyro distribution, the random function that draws from it, and the ready-made model."""

from .function import MultiscaleFunction
from .model import MultiscaleModel
from .prior import MultiscalePrior, WhitenReparam

__all__ = ["MultiscaleFunction", "MultiscaleModel", "MultiscalePrior", "WhitenReparam"]
