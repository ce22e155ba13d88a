"""An exact GP with a model's priors, on few enough rows: to find the scales, and as a yardstick."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import pyro.distributions as dist
import torch
from torch import Tensor

from .._core.cells import pivot_rows
from .._core.dataset import Dataset
from .._core.parameter import Values
from .._core.sites import Site, factor, make_site
from .._families.gaussian import GaussianKernel
from .._families.sums import SumFamily
from .._model.model import MultiscaleModel
from .._objectives.gaussian_noise import exact_log_evidence
from .._objectives.likelihoods import NOISE_STD
from .._rkhs.features import JITTER
from .._rkhs.kernel import Kernel
from .density import BoundModel, LogDensity
from .optimize import Maximizer
from .progress import Monitor


@dataclass(frozen=True)
class ExactGP:
    """Its kernel is a sum, or else Gaussian: that is the quickest, and has about the scales of any other."""

    model: MultiscaleModel
    data: Dataset
    values: Values = field(default_factory=dict)
    """Of its latent sites. Those that are left out are at their starts."""
    losses: Sequence[float] = ()
    converged: bool = True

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

    def refined(self, max_iter: int, monitor: Monitor) -> "ExactGP":
        """At the mode that ``run_map`` would find, which has no Jacobian."""
        # Its few evaluations are mostly one large factorization, which compiling would not speed up.
        density = replace(self.density, jacobian=False)
        found = Maximizer(density, max_iter, 0.03, monitor, patience=math.inf, window=5).run([density.start])
        return replace(
            self, values=self.density.values(found.point), losses=found.losses[1:], converged=found.converged
        )

    @cached_property
    def left_out(self) -> tuple[Tensor, float]:
        """Each row's log density given all the others, and the effective number of parameters."""
        kernel, noise = self._fitted()
        own = noise / (1 if self.data.weight is None else self.data.weight)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel(self.data.X) + torch.diag(own)))
        variance = 1 / inverse.diagonal()
        errors = dist.Normal(0 * own, (variance - own + noise).sqrt(), validate_args=False)
        return errors.log_prob(variance * (inverse @ self.targets)), float((1 - own / variance).sum())

    @cached_property
    def residuals(self) -> Tensor:
        """Of the targets from the posterior mean, over the noise's deviation."""
        kernel, noise = self._fitted()
        own = noise / (1 if self.data.weight is None else self.data.weight)
        tril = torch.linalg.cholesky(kernel(self.data.X) + torch.diag(own))
        return own.sqrt() * torch.cholesky_solve(self.targets[:, None], tril)[:, 0]

    def pivots(self, share: float, most: int) -> list[int]:
        """Rows whose copies of the kernel explain the prior at all rows, but for this share of the noise."""
        kernel, noise = self._fitted()
        # Less than the Gram matrix's jitter cannot be reached.
        left = max(share * float(noise.min()), 10 * JITTER * float(kernel.variance))
        return pivot_rows(kernel(self.data.X), left)[:most]

    def _fitted(self) -> tuple[Kernel, Tensor]:
        """The kernel, and each row's noise variance."""
        values, known = self.model.function.filled(self.values), self.data.known_std
        noise = self.values.get(NOISE_STD.name, self._noise.start).square() + (
            0 if known is None else known.square()
        )
        return self._kernel(values.__getitem__), noise.expand(len(self.data))

    def _kernel(self, value_of: Callable[[str], Tensor]) -> Kernel:
        family = self.model.function.family
        if isinstance(family, SumFamily):
            return family.kernel_at({p.name: value_of(p.name) for p in family.kernel_parameters})
        return GaussianKernel(*(value_of(p.name) for p in GaussianKernel.parameters))

    @cached_property
    def _noise(self) -> Site:
        model = self.model
        scales = replace(model.function.scales(0.3 * model.size), size=model.size)
        return model.other_sites.get(NOISE_STD.name) or make_site(NOISE_STD, None, scales)
