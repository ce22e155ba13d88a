"""MAP, SVI and NUTS for any Pyro model, their one ``Result``, and its way to ArviZ."""

from .arviz import diagnose, to_arviz
from .bound import log_density
from .map import run_map
from .nuts import run_nuts
from .svi import run_svi

__all__ = ["diagnose", "log_density", "run_map", "run_nuts", "run_svi", "to_arviz"]
