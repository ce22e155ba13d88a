"""An exact GP with a model's priors, on few enough rows, from which a fit finds its scales."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from .._core.dataset import Dataset
from .._core.parameter import Values
from .._core.sites import Site, factor, make_site
from .._density.density import BoundModel, LogDensity
from .._families.gaussian import GaussianKernel
from .._model.model import MultiscaleModel
from .._objectives.gaussian_noise import exact_log_evidence
from .._objectives.likelihoods import NOISE_STD
from .._rkhs.kernel import Kernel


@dataclass(frozen=True)
class ExactGP:
    """Its kernel is a sum, or else Gaussian: that is the quickest, and has about the scales of any other."""

    model: MultiscaleModel
    data: Dataset
    values: Values = field(default_factory=dict)
    """Of its latent sites. Those that are left out are at their starts."""

    @cached_property
    def density(self) -> LogDensity:
        """It raises ``LinAlgError`` if the noise is held so low that only a sparse model can be factored."""
        function, data = self.model.function, replace(self.data, y=self.targets)

        def model() -> None:
            kernel = self._kernel(lambda name: function.sites[name].sample())
            factor("evidence", exact_log_evidence(kernel, data, self._noise.sample()))

        return LogDensity.of(BoundModel(model), self.values, jacobian=True)

    @cached_property
    def targets(self) -> Tensor:
        y = self.model.likelihood.regression_targets(self.data)
        return y - y.mean(0)

    @cached_property
    def residuals(self) -> Tensor:
        """Of the targets from the posterior mean, over the noise's deviation."""
        kernel, noise = self._fitted()
        variance = noise / (1 if self.data.weight is None else self.data.weight)
        tril = torch.linalg.cholesky(kernel(self.data.X) + torch.diag(variance))
        return variance.sqrt() * torch.cholesky_solve(self.targets[:, None], tril)[:, 0]

    def _fitted(self) -> tuple[Kernel, Tensor]:
        """The kernel, and each row's noise variance."""
        values, known = self.model.function.filled(self.values), self.data.known_std
        noise = self.values.get(NOISE_STD.name, self._noise.start).square() + (
            0 if known is None else known.square()
        )
        return self._kernel(values.__getitem__), noise.expand(len(self.data))

    def _kernel(self, value_of: Callable[[str], Tensor]) -> Kernel:
        family = self.model.function.family
        if not family.is_single:
            return family.kernel_at({p.name: value_of(p.name) for p in family.kernel_parameters})
        return GaussianKernel(*(value_of(p.name) for p in GaussianKernel.parameters))

    @cached_property
    def _noise(self) -> Site:
        model = self.model
        scales = replace(model.function.scales(0.3 * model.size), size=model.size)
        return model.other_sites.get(NOISE_STD.name) or make_site(NOISE_STD, None, scales)
