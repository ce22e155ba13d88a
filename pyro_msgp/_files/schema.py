"""Every field of a saved model, in format 5. A name here is the file's, whatever the code calls the thing.

To change one, raise ``FORMAT_VERSION``, add a step to ``_runtime/upgrades.py``, and see docs/development.md.
"""

from collections.abc import Iterable
from typing import Any

from .._objectives.likelihoods import Outliers
from .._predict.background import Background
from .._predict.basis_laplace import BasisLaplace
from .._predict.floor import VarianceFloor
from .._predict.kernel_laplace import KernelLaplace
from .._runtime.diagnosis import Check, Diagnosis, GuideTest
from .._runtime.encoding import Encoding

OBJECT = {
    "further_parameters": "_further",
    "shares_lengthscale": "_shares_lengthscale",
    "stationary": "known_stationary",
    "decays": "_decays",
    # A series.
    "harmonics": "series_harmonics",
    "is_series": "_is_series",
    "sine_orders": "sine_orders",
    "left_to_the_data": "left_to_the_data",
    # The quadratures of a spectral density.
    "nodes": "_nodes",
    "mesh": "_mesh",
    # A sum, and its basis.
    "factors": "factors",
    "columns": "columns",
    "products": "products",
    "prefixes": "prefixes",
    "parts": "parts",
    "sum_kernel": "_kernel",
    "n_inputs": "_d",
    # The default background.
    "numeric_columns": "numeric_columns",
    "has_curves": "has_curves",
    "time_column": "time_column",
    # A covariance function.
    "middle": "_middle",
    "given_scales": "_given",
    "stretches": "_stretches",
    # Rotated bases, and copies of a Gaussian kernel.
    "turning": "_turning",
    "gaussians": "_gaussians",
}
"""The attribute behind each field of a kernel or a basis. Its parameters and the other arguments of its
constructor are stored under their public names, as are the attributes that a user's subclass adds."""

RECORDS: dict[str, tuple[type, tuple[str, ...]]] = {
    "VarianceFloor": (VarianceFloor, ("anchors", "lengthscale", "root", "threshold", "variance", "level")),
    "Check": (Check, ("r_hat", "ess", "ok", "worst", "tail_ess")),
    "GuideTest": (GuideTest, ("pareto_k", "effective_share", "n_draws")),
    "Diagnosis": (
        Diagnosis,
        ("ok", "message", "predictions", "widths", "other", "divergences", "findings", "pareto_k"),
    ),
    "BasisLaplace": (
        BasisLaplace,
        ("family", "nudged", "n_own", "weights", "coupling", "tril", "origin", "unit", "y_unit"),
    ),
    "KernelLaplace": (KernelLaplace, ("family", "draws")),
    "Encoding": (Encoding, ("names", "columns", "mean", "std", "correlation", "bounds")),
    "Background": (
        Background,
        (
            "kernel",
            "X",
            "residuals",
            "noise",
            "groups",
            "shared",
            "n_neighbors",
            "weight_scale",
            "n_landmarks",
            "noise_shares",
            "rivals",
        ),
    ),
    "Outliers": (Outliers, ("share", "mean", "std")),
}
"""Dataclasses, with their fields."""

POSTERIOR = (
    "family",
    "draws",
    "feature_names",
    "spread",
    "objective",
    "precision_tril",
    "plates",
    "function_scale",
    "noise_scale",
    "offset",
    "floor",
    "laplace",
    "further",
    "encoding",
    "background",
    "extent",
    "known_variance",
)
"""Besides the name, the link and any outliers of its likelihood."""

RESULT = (
    "method",
    "draws",
    "num_chains",
    "losses",
    "converged",
    "engine",
    "guide_test",
    "stats",
    "diagnosis",
    "seed",
    "params",
    "sites",
)
ESTIMATORS_RESULT = "method", "num_chains", "converged", "guide_test", "stats", "diagnosis", "seed"
"""Its draws are in its posterior."""
CONFIG = (
    "kernel",
    "basis",
    "likelihood",
    "priors",
    "centers",
    "collapsed",
    "feature_names",
    "trend",
    "noise",
    "n_noise_basis",
    "background",
    "kriged",
)
CHOICE = "objective", "width_std", "most_basis", "by_default", "rotated", "rmse", "log_density", "held_out"


def listed(value: object, fields: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(value, name) for name in fields}
