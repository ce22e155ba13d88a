"""What one stage of a fit is to build, in standard units."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from .._core.dataset import Dataset
from .._core.parameter import Values
from .._core.units import Units
from .._infer.progress import Monitor
from .._infer.starts import fit_pilot
from .._model.auto_prior import is_auto
from .._model.model import MultiscaleModel
from .._model.part_prior import Sizes
from .._objectives.likelihoods import NOISE_PREFIX
from .._predict.posterior import Posterior
from .._rkhs.basis import CENTERS
from .._rkhs.features import WEIGHTS
from .config import ModelConfig
from .spec import Spec
from .summands import suits_summands, summand_basis, with_centers


@dataclass(frozen=True)
class Plan:
    spec: Spec
    config: ModelConfig
    """In the user's units."""
    standard: ModelConfig
    """The same in standard ones, as is all that follows."""
    n_basis: Sizes
    units: Units
    sample: Dataset
    """The rows that set the scaling and the default priors."""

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
        return family.is_structured or (not family.is_single and self.config.basis == "kernel")

    def build(self, n_basis: Sizes, **changes: Any) -> MultiscaleModel:
        config = replace(self.standard, **changes)
        if self.spec.method == "map" and is_auto(n_basis):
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
            pilot = data.agreed(fit_pilot(model, data, self.spec.seed), function.device)
            family, filled = function.family, function.filled(pilot)
            config = replace(self.config, kernel=family.kernel_at(self.units.users(filled, family.parameters)))
            standard = replace(self.standard, kernel=family.kernel_at(filled))
            return replace(self, config=config, standard=standard, n_basis=function.n_basis, pilot=pilot)
        if self.n_basis is None and suits_summands(self.config, model, data):
            constant = self.with_noise("constant")
            centers, sizes, start = summand_basis(
                constant.standard, constant.model, data, self.sample, self.spec.method, self.spec.seed
            )
            config = with_centers(self.config, self.units.users(centers, model.parameters))
            return replace(
                self, config=config, standard=with_centers(self.standard, centers), n_basis=sizes, earlier=start
            )
        return self

    def warm_started(self) -> "Plan":
        """Going on from the last draw of the spec's earlier fit, if there is one with a basis."""
        earlier, function = self.spec.earlier, self.model.function
        if earlier is None or self.spec.method == "jump":
            return self
        renamed = function.feature_names and earlier.feature_names not in (None, function.feature_names)
        if earlier.n_features != function.n_features or renamed:
            raise ValueError("warm_start needs the columns of the earlier fit, in the same order.")
        if not earlier.n_basis:
            return self
        values = {name: value.to(function.device) for name, value in earlier.labelled().draw(-1).items()}
        return replace(self, earlier=self.units.standard(values, earlier.parameters))

    @property
    def has_earlier_of_its_size(self) -> bool:
        weights = (self.earlier or {}).get(WEIGHTS.name)
        return weights is not None and weights.shape[-1] == self.model.function.n_basis

    def monitor(self, bar: Any) -> Monitor:
        """It shows the user's callback values in their own units."""
        return Monitor(
            bar, self.spec.callback, partial(self.units.users, declared=self.model.parameters), self.spec.deadline
        )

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
        return replace(self, n_basis=fit.family.sizes(fit.draws), earlier=fit.draw(0))
