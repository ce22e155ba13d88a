"""What every fit gets at its end: a floor under its variance, and a word on the limits that it has met."""

import warnings
from dataclasses import replace

from torch import Tensor

from .._core.cells import median
from .._core.dataset import SAMPLE, Dataset
from .._core.units import Units, idle_columns
from .._model.model import MultiscaleModel
from .._objectives.likelihoods import NOISE_FLOOR, NOISE_STD
from .._predict.floor import measure_floor
from .._predict.posterior import Posterior
from .recipe import Choice


def needs_floor(posterior: Posterior, choice: Choice) -> bool:
    """Whether its variance would fall to nothing away from the data."""
    if posterior.family.extrapolates or posterior.likelihood.has_classes:
        return False
    # Under a bound a sum has the GP's own variance, and a floor would drown the parts that can be forecast.
    if not posterior.family.is_single and posterior.objective != "evidence":
        return False
    # So has a background, unless it is averaged with rotated bases, whose small errors have scaled its band down.
    return posterior.background is None or choice.rotated


def with_floor(posterior: Posterior, data: Dataset, sample: Dataset, seed: int) -> Posterior:
    def reach(part: Posterior) -> Tensor:
        widths = median(part.sigma)
        if part.varies:
            widths = part.sigma[part.used] if part.used.any() else part.spread.square()[None]
        return widths.quantile(0.25, 0).sqrt()

    X = data.few(SAMPLE // 5, seed, sample.X.device).X
    y = sample.y if sample.exposure is None else sample.y / sample.exposure
    return replace(posterior, floor=measure_floor(X, posterior.narrowest(reach), posterior.spread, y, data))


def warn_of_limits(model: MultiscaleModel, posterior: Posterior, data: Dataset, units: Units) -> None:
    has_other_noise = data.known_std is not None or posterior.likelihood.outliers is not None
    if not has_other_noise and NOISE_STD.name in model.other_sites.keys() - model.function.priors.keys():
        noise = float(posterior.draws[NOISE_STD.name].median())

        if noise < 2 * NOISE_FLOOR * float(model.size):
            warnings.warn(
                f"The data look free of noise: noise_std = {float(units.y.unit) * noise:.3g} is at its floor, "
                f"{NOISE_FLOOR:g} of the spread of y.",
                stacklevel=6,
            )


def on_constant_columns(data: Dataset, units: Units) -> list[str]:
    """A remark, if the ``units`` have taken away the effect of any column."""
    idle = idle_columns(data.X).nonzero()[:, 0].tolist() if units.x.rounds else []
    names = [data.names[j] for j in idle] if data.names else idle
    return [f"The column(s) {names} of X are constant, so predictions take no notice of them."] if idle else []
