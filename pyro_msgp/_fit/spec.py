"""What goes into one fit."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch

from .._infer.progress import Callback
from .._model.part_prior import Sizes
from .._predict.posterior import Posterior
from .._rkhs.kernel import Kernel
from .config import ModelConfig


@dataclass(frozen=True)
class Spec:
    """An estimator's settings, checked against each other and against the data. All is in the user's units."""

    method: str
    """ "map", "svi", "nuts" or "jump"."""
    config: ModelConfig
    n_basis: Sizes
    """That of the first model. None leaves it to the model."""
    asked_size: Sizes
    """``n_basis`` as the user gave it."""
    objective: str
    """Perhaps "auto"."""
    is_exact: bool
    background: Kernel | bool
    """Whether the default's candidates are tried, or the kernel that the background is to have."""
    has_own_bases: bool
    """Whether the user has chosen the kernel, the basis, the centers or any priors of the bases."""
    grouped: bool
    """Whether the user has said that the rows are not independent."""
    earlier: Posterior | None
    """For a warm start."""
    max_iter: int
    """Of each fit by MAP."""
    options: dict[str, Any]
    """The arguments of ``run_svi`` or ``run_nuts`` that the user has set."""
    seed: int
    later_seed: int
    """For the draws that ``to_arviz`` makes."""
    device: torch.device
    deadline: float
    callback: Callback | None
    verbose: bool | None
    n_jobs: int | None

    @property
    def given_size(self) -> int | None:
        """The number of basis functions, if the user has set it."""
        return int(self.asked_size) if isinstance(self.asked_size, Integral) else None

    @property
    def grows(self) -> bool:
        """Whether to keep only as many basis functions as pay."""
        return isinstance(self.asked_size, str)
