"""What comes out of one fit: its result, and a record of what it is."""

import math
from dataclasses import dataclass, field, replace
from typing import cast

from .._core.cells import count_distinct
from .._core.dataset import Dataset
from .._core.isolation import isolated
from .._density.density import LogDensity
from .._files.codec import find_missing
from .._infer.bound import bind
from .._model.auto_prior import UpTo
from .._model.model import MultiscaleModel
from .._predict.posterior import Posterior
from .._report.describing import LOG_DENSITY, NO_SCORES, Scores
from .._report.result import Result
from .._rkhs.widths import normal_width_prior
from .config import ModelConfig

_FLATTERING = "They are a little flattering, since the model was chosen by them."
_HELD_OUT = {
    "rows": f"Some training rows were held out. {_FLATTERING}",
    "each": f"Each training row was left out in turn, with the kernel held. {_FLATTERING}",
    "folds": "Each fifth of the training rows was predicted by a fit to the others.",
    "groups": "Each fifth of the groups was predicted from the others, with the kernel held.",
    "future": "The last 15% of the times were forecast from the earlier ones, with the kernel held.",
}


@dataclass(frozen=True)
class Choice:
    """What a fit has settled by itself."""

    objective: str
    width_std: float | None = None
    """Of the default prior on the widths, if it had that."""
    most_basis: int | None = None
    """The limit on the number of basis functions, if that was sampled."""
    by_default: bool = False
    """Whether the default's candidates were compared."""
    rotated: bool = False
    """Whether rotated bases won, which no setting had asked for."""
    rmse: float | None = None
    """This and the next are on rows that were left out, in the user's units."""
    log_density: float | None = None
    held_out: str = "rows"
    """What was left out: a key of ``_HELD_OUT``."""

    @property
    def scores(self) -> Scores:
        if self.log_density is None:
            return NO_SCORES
        scores = (
            {LOG_DENSITY: self.log_density}
            if self.rmse is None
            else {"RMSE": self.rmse, LOG_DENSITY: self.log_density}
        )
        return Scores(scores, _HELD_OUT[self.held_out])

    def as_settings(self, posterior: Posterior, has_priors: bool) -> dict[str, object]:
        """The estimator's arguments that would make this choice. ``has_priors`` says that the user gave some."""
        if posterior.background is not None and self.by_default:
            # No setting asks for the average of rotated bases and a background.
            return {} if self.rotated else {"background": posterior.background.kernel}
        if posterior.varies or not posterior.family.is_single or not posterior.n_basis:
            return {}
        settings: dict[str, object] = {"n_basis": posterior.n_basis, "objective": self.objective}
        if self.by_default:
            return settings | {"basis": "rotated"} if self.rotated else {"background": None}
        if self.width_std not in (None, 1.0) and not has_priors:
            settings["priors"] = normal_width_prior(cast(float, self.width_std))
        return settings


@dataclass(frozen=True)
class Recipe:
    """What rebuilds the Pyro model of a fit, in the user's units."""

    config: ModelConfig
    choice: Choice

    def with_model(self, result: Result, data: Dataset) -> Result:
        """The ``result`` of that fit, with its model on these rows."""
        posterior = result.posterior
        data = data.to(posterior.device)
        if posterior.background is not None and not posterior.samples_background:
            return replace(result, rows=data)
        if missing := find_missing(self.config.priors):
            raise ValueError(
                f"The file could not hold the prior {missing[0].description}. Use load(path, priors=...)."
            )
        with isolated(result.seed):
            if self.choice.most_basis is None:
                model = self._sized_model(posterior, data)
                start = model.latent_only(posterior.draw(0))
            else:
                model, start = (
                    self.config.build(data.stand_in(1, posterior.device), UpTo(self.choice.most_basis)),
                    None,
                )
            return replace(result, density=LogDensity.of(bind(model, data.as_arguments(), {}), start))

    def _sized_model(self, posterior: Posterior, data: Dataset) -> MultiscaleModel:
        config, family, m = self.config, posterior.family, posterior.n_basis
        if self.choice.rotated:
            config = replace(config, basis="rotated")
            if family.rule.chooses_inputs(posterior.n_features):
                # Its lengthscales tell in which inputs they turn.
                config = replace(config, kernel=family.kernel_at(posterior.draw(0)))
        sizes = family.sizes(posterior.draws)
        if config.centers is None and sizes == m and count_distinct(data.X, m) < m:
            raise ValueError(f"to_arviz needs the training rows, of which at least {m} are distinct.")
        model = config.build(data.stand_in(m, posterior.device), sizes)
        if model.function.weight_shape != posterior.weights.shape[1:]:
            raise ValueError("to_arviz needs the training rows, with every class among them.")
        return model.variant(posterior.objective, self.choice.width_std or 1.0)


@dataclass(frozen=True)
class Fit:
    """Of the whole way, or of one stage. A stage's ``result`` is in standard units."""

    result: Result
    config: ModelConfig
    choice: Choice
    candidates: list[dict[str, object]] = field(default_factory=list)
    """For MAP: each that was tried, as ``candidates_`` lists it."""
    log_objective: float = math.nan
    """For MAP, in the user's units."""

    @property
    def recipe(self) -> Recipe:
        return Recipe(self.config, self.choice)

    @property
    def posterior(self) -> Posterior:
        return self.result.posterior
