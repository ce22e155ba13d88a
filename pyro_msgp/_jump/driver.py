"""Running the sampler on a ``MultiscaleModel``."""

import warnings
from dataclasses import dataclass, replace

import torch
from torch.distributions import Distribution

from .._core.dataset import Dataset
from .._core.isolation import spawn_seeds
from .._core.parameter import Values
from .._infer.findings import in_residuals
from .._infer.progress import warn_not_converged
from .._model.model import MultiscaleModel
from .._native.tape import NotCompilable
from .bases import Bases
from .chains import Effort, sample
from .result import JumpResult
from .space import MOST, at_the_most

MAX_INPUTS = 3
"""With more, a birth seldom lands where it is wanted."""


@dataclass(frozen=True)
class JumpModel:
    """``model`` is on the CPU and has one basis function, whose priors serve for up to ``most``."""

    model: MultiscaleModel
    most: int = MOST
    prior_m: Distribution | None = None

    def sample(
        self,
        data: Dataset,
        effort: Effort,
        seed: int,
        n_jobs: int | None = None,
        verbose: bool | None = False,
        heat: float = 1.0,
    ) -> JumpResult:
        """It raises ``NotCompilable``."""
        space = Bases(self.model, data.to(torch.device("cpu")), self.most, self.prior_m)
        found = sample(space, effort, spawn_seeds(seed, effort.num_chains), n_jobs, verbose, heat)
        posterior = self.model.posterior(space.draws(found)).to(data.X.device)
        stats = {name: values for name, values in found.stats.items() if name != "n_basis"}
        interrupted = stats["lp"].shape != (effort.num_chains, effort.num_samples)
        return JumpResult.of(
            posterior, "jump", num_chains=len(stats["lp"]), stats=stats, engine="native", interrupted=interrupted
        )

    def prior_draws(self, data: Dataset, seed: int, count: int) -> Values:
        return self.sample(data, Effort(1, count // 10, count, visits=20), seed, heat=0.0).draws

    def run(
        self, data: Dataset, effort: Effort, seed: int, n_jobs: int | None, verbose: bool | None
    ) -> JumpResult:
        """With its diagnosis, and any warnings."""
        if data.X.shape[1] > MAX_INPUTS:
            warnings.warn(
                f"inference='jump' is built for 1 to {MAX_INPUTS} inputs. With {data.X.shape[1]}, its chains are "
                "likely to miss features and to disagree. Prefer inference='map'.",
                stacklevel=5,
            )
        try:
            result = self.sample(data, effort, seed, n_jobs, verbose)
        except NotCompilable as reason:
            raise ValueError(
                f"inference='jump' runs as native code, and cannot take {self.model.function.family}: {reason}. "
                "Use inference='nuts' or 'map'."
            ) from None

        convergence, counts = replace(result, data=data).convergence(), result.posterior.used.sum(1)
        findings = in_residuals(result.posterior, data) + at_the_most(counts, self.most, "n_basis")
        result.diagnosis = convergence.with_findings(findings)
        if not convergence.ok:
            warn_not_converged(str(result.diagnosis))
        return result
