"""The drivers: MAP, SVI, NUTS and jumps, for any Pyro model."""

from .bound import log_density
from .fits import diagnose, to_arviz
from .map import run_map
from .nuts import run_nuts
from .svi import run_svi

__all__ = ["diagnose", "log_density", "run_map", "run_nuts", "run_svi", "to_arviz"]
