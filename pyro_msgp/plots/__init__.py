"""Pictures of a fit. Each function draws on the matplotlib axes that it is given, or new ones, and returns them.

``fit`` is a fitted estimator; the result of ``run_map``, ``run_svi`` or ``run_nuts``; a Pyro ``MCMC``; or ArviZ
data from ``to_arviz``. ``name`` picks the function, in a model that has several.
"""

from ._animation import Animation
from ._effects import plot_effect
from ._fits import plot_basis, plot_fit, plot_surface, plot_widths
from ._summaries import plot_basis_table, plot_local_lengthscale, plot_n_basis, plot_peaks

__all__ = [
    "Animation",
    "plot_basis",
    "plot_basis_table",
    "plot_effect",
    "plot_fit",
    "plot_local_lengthscale",
    "plot_n_basis",
    "plot_peaks",
    "plot_surface",
    "plot_widths",
]
