"""All that a fitted estimator knows, apart from its settings and the training rows."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from .._inference.posterior import Posterior
from .._numpy.diagnosis import Diagnosis
from .recipe import Recipe


@dataclass(frozen=True)
class Fit:
    posterior: Posterior
    spread: Tensor
    """The standard deviation of each input."""
    diagnosis: Diagnosis
    attributes: dict[str, Any]
    """The estimator's public attributes, but for those that the draws give."""
    dtype: str = "float64"
    method: str = "map"
    num_chains: int = 1
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    seed: int = 0
    recipe: Recipe | None = None
    """None for a kernel machine, which is no Pyro model."""

    @property
    def converged(self) -> bool | None:
        """As a ``Result``'s."""
        return None if self.method == "nuts" else self.diagnosis.ok
