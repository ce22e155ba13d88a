"""What one fit is to build, once the settings have met the data."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from .._core.dataset import Dataset
from .._core.parameter import Values
from .._core.units import Units
from .._families.sums import SumFamily
from .._infer.starts import fit_pilot
from .._model.auto_prior import is_auto
from .._model.function_prior import Sizes
from .._model.model import MultiscaleModel
from .._objectives.likelihoods import NOISE_PREFIX
from .._predict.posterior import Posterior
from .._rkhs.basis import CENTERS
from .._rkhs.kernel import Kernel
from .config import ModelConfig
from .summands import suits_summands, summand_basis, with_centers


@dataclass(frozen=True)
class Plan:
    method: str
    config: ModelConfig
    """In the user's units."""
    standard: ModelConfig
    """The same in standard ones, as is all that follows."""
    n_basis: Sizes
    units: Units
    sample: Dataset
    """The rows that set the scaling and the default priors."""
    grouped: bool
    seed: int
    background: Kernel | bool = False
    """Whether the default's candidates are tried, or the kernel that the background is to have."""
    deadline: float = math.inf
    pilot: Values | None = None
    earlier: Values | None = None
    """A fit to go on from."""
    is_fold: bool = False
    """Whether the fit serves only to predict rows that were held out."""

    @cached_property
    def model(self) -> MultiscaleModel:
        return self.build(self.n_basis)

    @property
    def is_structured(self) -> bool:
        """Whether it is a sum that is more than a trend, or that stands for the exact GP."""
        family = self.model.function.family
        return isinstance(family, SumFamily) and (family.is_structured or self.config.basis == "kernel")

    def build(self, n_basis: Sizes, **changes: Any) -> MultiscaleModel:
        config = replace(self.standard, **changes)
        if self.method == "map" and is_auto(n_basis):
            # The sampler that sizes the fit runs on the CPU, with a prior of its own for the centers.
            priors = {key: value for key, value in config.priors.items() if key != CENTERS.name}
            return replace(config, priors=priors, collapsed=None).build(
                self.sample.to(torch.device("cpu")), n_basis
            )
        return config.build(self.sample, n_basis)

    def settled(self, data: Dataset) -> "Plan":
        """With whatever about the basis only a first, quick fit can tell."""
        model, function = self.model, self.model.function
        if function.needs_lengthscales and not function.is_auto:
            # Among many inputs, basis functions rotate only in those that the pilot finds to matter.
            pilot = data.agreed(fit_pilot(model, data, self.seed), function.device)
            family, found = function.family, function.filled(pilot)
            config = replace(self.config, kernel=family.kernel_at(self.units.users(found, family.parameters)))
            standard = replace(self.standard, kernel=family.kernel_at(found))
            return replace(self, config=config, standard=standard, n_basis=function.n_basis, pilot=pilot)
        if self.n_basis is None and suits_summands(self.config, model, data):
            constant = self.with_noise("constant")
            centers, sizes, start = summand_basis(
                constant.standard, constant.model, data, self.sample, self.method, self.seed
            )
            config = with_centers(self.config, self.units.users(centers, model.parameters))
            return replace(
                self, config=config, standard=with_centers(self.standard, centers), n_basis=sizes, earlier=start
            )
        return self

    def with_noise(self, noise: str, n_basis: int | None = None) -> "Plan":
        def changed(config: ModelConfig) -> ModelConfig:
            unused = [key for key in config.priors if noise == "constant" and key.startswith(NOISE_PREFIX)]
            priors = {key: value for key, value in config.priors.items() if key not in unused}
            return replace(config, noise=noise, n_noise_basis=n_basis, priors=priors)

        return replace(self, config=changed(self.config), standard=changed(self.standard))

    def holding(self, values: Values) -> "Plan":
        """For one stage of the fit. The values are in standard units."""
        return replace(self, standard=replace(self.standard, priors=self.standard.priors | values))

    def going_on_from(self, fit: Posterior) -> "Plan":
        sizes = fit.family.sizes(fit.draws) if isinstance(fit.family, SumFamily) else fit.n_basis
        return replace(self, n_basis=sizes, earlier=fit.draw(0))
