"""The basis functions of an ``AutoPrior``, as a space for a chain."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import cast

import torch
from torch import Tensor
from torch.distributions import Distribution, biject_to
from torch.distributions.constraints import Constraint

from ..._core.isolation import seeded
from ..._core.parameter import Values, without_prefix
from ..._core.sites import Site
from ..._model.auto_prior import AutoPrior
from ..._objectives.likelihoods import NOISE_STD
from ..._predict.posterior import N_BASIS
from ..._rkhs.basis import CENTERS
from ..._rkhs.features import WEIGHTS, WHITE_WEIGHTS, FeatureMap
from ..._rkhs.kernel import LENGTHSCALE, VARIANCE
from .space import Shift, Space
from .walker import Draws

_NEGLIGIBLE = 6.5
"""In standard deviations: where a Gaussian has fallen below 10⁻⁹."""


class Vector:
    """Sites, end to end in their unconstrained coordinates."""

    def __init__(self, sites: Mapping[str, Site]) -> None:
        self.priors = {name: site.prior for name, site in sites.items() if site.prior is not None}
        self.transforms = {name: biject_to(prior.support) for name, prior in self.priors.items()}
        self.shapes = {name: self.transforms[name].inverse_shape(sites[name].start.shape) for name in self.priors}
        self.size = sum(map(math.prod, self.shapes.values()))

    def parts(self, z: Tensor) -> Values:
        parts = z.split([math.prod(shape) for shape in self.shapes.values()] or 1, -1)
        return {
            name: part.reshape(z.shape[:-1] + shape)
            for (name, shape), part in zip(self.shapes.items(), parts, strict=False)
        }

    def values(self, z: Tensor) -> Values:
        return {name: self.transforms[name](part) for name, part in self.parts(z).items()}

    def log_prior(self, z: Tensor, priors: Mapping[str, Distribution]) -> Tensor:
        """Of z itself. These ``priors`` take the place of the sites' own."""
        total, values = z.new_zeros(()), self.values(z)
        for name, free in self.parts(z).items():
            jacobian = self.transforms[name].log_abs_det_jacobian(free, values[name]).sum()
            total = total + priors.get(name, self.priors[name]).log_prob(values[name]).sum() + jacobian
        return total

    def axes(self, name: str) -> Tensor:
        """A unit vector for each of a site's numbers, and none if it is not here."""
        owners = [each for each, shape in self.shapes.items() for _ in range(math.prod(shape))]
        identity = torch.eye(self.size, dtype=torch.float64, device="cpu")
        return identity[[k for k, owner in enumerate(owners) if owner == name]]


class Bases(Space):
    """At the rows ``X``. Under Gaussian noise, that has a site.

    The first fixed columns are the function's own ``series``. Any others have weights of these ``precisions``.
    """

    def __init__(
        self, function: AutoPrior, X: Tensor, noise: Site | None = None, precisions: Tensor | None = None
    ) -> None:
        self.function, self.X, self.noise, self.precisions = function, X, noise, precisions
        self.family, self.widths, self.log_prior_m = (
            function.parts[0].family,
            function.widths,
            function.log_prior_m,
        )
        self.batch, self.has_background = self.family.rule.batch, function.has_background

        declared = function.family.parameters | {p.name: p for p in (*self.widths.hyperparameters, NOISE_STD)}
        sites = {
            name: site for name, site in function.sites.items() if name not in (CENTERS.name, WHITE_WEIGHTS.name)
        }
        sites |= self.widths.hypersites() | ({NOISE_STD.name: noise} if noise else {})
        self.shared = Vector({name: site for name, site in sites.items() if "basis" not in declared[name].axes})
        self.shape = Vector({name: site for name, site in sites.items() if "basis" in declared[name].axes})
        self.n_own, self.centers_prior = function.n_features + self.shape.size, function.centers_prior

        self.start = self._low_start(function.span * len(function.built_from[0]) ** (-1 / function.n_features))
        self.middle, self.root = self._prior_moments()
        self.widening, self.shifts = self._widening(torch.ones_like(function.span)), self._shifts()

    def values(self, shared: Tensor, own: Tensor) -> Values:
        """What the family needs, for shared numbers (..., h) and functions (..., m, n_own)."""
        d, point = self.function.n_features, self._unwhitened(own)
        whole = self.shared.values(shared)
        whole |= {name: value.squeeze(own.ndim - 1) for name, value in self.shape.values(point[..., d:]).items()}
        values = self.function.filled(whole) | whole | {CENTERS.name: point[..., :d]}
        if self.noise:
            values.setdefault(NOISE_STD.name, self.noise.start)
        declared = self.family.parameters
        return {
            name: value.expand(*own.shape[:-1], *value.shape[value.ndim + 1 - len(declared[name].axes) :])
            if name in declared and declared[name].axes[:1] == ("basis",)
            else value
            for name, value in values.items()
        }

    def describe_shared(self, shared: Tensor) -> list[Tensor]:
        values = self.values(shared, shared.new_zeros(1, self.n_own))
        factor = self.family.rule.unnormalized(self.family.kernel_at(values), self.function.n_features)[1]
        noise = values[NOISE_STD.name].square() if self.noise else shared.new_ones(())
        precisions = [(2 * each.inner_products().log_norm).exp() for each in self._series(values)]
        if self.precisions is not None:
            precisions.append(self.precisions)
        return [self.shared.log_prior(shared, {}), values[VARIANCE.name] / factor, noise, *precisions]

    def describe_own(self, shared: Tensor, own: Tensor) -> list[Tensor]:
        values, d = self.values(shared, own[None]), self.function.n_features
        feature_map, center = self.family.feature_map(values), values[CENTERS.name][0]
        log_prior = self.shape.log_prior(
            self._unwhitened(own)[d:], self.widths.priors_given(feature_map.kernel, values)
        )
        log_prior = log_prior + self.centers_prior.log_prob(center).sum() + self.root.diagonal().log().sum()
        log_prior = torch.where(
            cast(Constraint, self.centers_prior.support).check(center).all(), log_prior, -math.inf
        )
        std = feature_map.basis.sigma[0].sqrt()
        reach = std[0] * (math.inf if feature_map.gaussian_precision() is None else _NEGLIGIBLE)
        return [log_prior, center[0] - reach, center[0] + reach, std / self.root.diagonal()[:d]]

    def column(self, shared: Tensor, own: Tensor, X: Tensor) -> list[Tensor]:
        return [self._unit_variance(shared, own[None]).values(X)]

    def overlaps(self, shared: Tensor, pairs: Tensor) -> list[Tensor]:
        correlation, log_norm, permitted = self._unit_variance(shared, pairs).inner_products()
        return [(-log_norm[0, 0]).exp(), torch.where(permitted, correlation[:, 0, 1], math.nan)]

    def draws(self, chains: Draws) -> Values:
        """Of the function's sites, without their prefix, and of any noise."""
        values, count = self.values(chains.shared, chains.own), len(chains.own)
        values |= self.function.family.report(values)
        declared = self.function.family.parameters | {NOISE_STD.name: NOISE_STD}
        # A series has a center and a box that are not shown, but are needed.
        ranks = {name: len(p.axes) for name, p in declared.items() if name in values and (p.shown or "." in name)}
        shown = {
            name: values[name].expand(count, *values[name].shape[values[name].ndim - rank :]).clone()
            for name, rank in ranks.items()
        }
        series = chains.fixed_weights.view(count, chains.weights.shape[1], -1)[..., : self.function.n_series]
        weights = torch.cat([chains.weights, series], -1)
        weights = weights if self.function.n_outputs else weights[:, 0]
        return {N_BASIS: chains.n_basis, **shown, WEIGHTS.name: weights.contiguous()}

    @cached_property
    def series(self) -> Tensor:
        """The columns (k, n) of the function's trend and background."""
        return torch.cat(
            [self.X.mT[:0], *(each.values(self.X) for each in self._series(self.function.filled({})))]
        )

    def _series(self, values: Values) -> list[FeatureMap]:
        return [part.family.feature_map(without_prefix(values, part.prefix)) for part in self.function.parts[1:]]

    def _unit_variance(self, shared: Tensor, own: Tensor) -> FeatureMap:
        """Without the kernel's factors that are the same for every function; ``describe_shared`` has those."""
        feature_map = self.family.feature_map(self.values(shared, own) | {VARIANCE.name: shared.new_ones(())})
        return FeatureMap(
            self.family.rule.unnormalized(feature_map.kernel, self.function.n_features)[0], feature_map.basis
        )

    def _unwhitened(self, own: Tensor) -> Tensor:
        # A sum of columns, since native code then runs along a batch.
        return sum((own[..., j, None] * column for j, column in enumerate(self.root.mT)), self.middle)

    def _low_start(self, spacing: Tensor) -> Tensor:
        """No function can be narrower than the lengthscale, so that starts near the spacing of the rows."""
        start, site = spacing.new_zeros(self.shared.size), self.function.sites[LENGTHSCALE.name]
        low = (1.5 * spacing.minimum(self.function.spread * 0.1))[: len(site.start)].minimum(site.start)
        if self.function.least_lengthscale is not None:
            low = low.maximum(1.05 * self.function.least_lengthscale)
        if self.family.decays and self.widths.is_free and site.accepts(low):
            start += self.shared.transforms[LENGTHSCALE.name].inv(low) @ self.shared.axes(LENGTHSCALE.name)
        return start

    def _prior_moments(self) -> tuple[Tensor, Tensor]:
        """The mean of a function's numbers under their prior, and a root of their covariance."""
        values = self.function.filled(shared := self.shared.values(self.start)) | shared
        priors = self.shape.priors | self.widths.priors_given(self.family.kernel_at(values), values)
        with seeded(0):
            centers = self.centers_prior.sample(torch.Size([1000]))
            shapes = [
                self.shape.transforms[name].inv(prior.sample(torch.Size([1000]))).flatten(1)
                for name, prior in priors.items()
            ]
        shape = torch.cat([centers[:, :0], *shapes], 1)
        root = torch.linalg.cholesky(torch.atleast_2d(shape.mT.cov())) if shapes else centers[:0, :0]
        return torch.cat([centers, shape], 1).mean(0), torch.block_diag(torch.diag(centers.std(0)), 1.2 * root)

    def _widening(self, logs: Tensor) -> Tensor:
        """The change of a function's own numbers that adds these (d,) to its ``log_width`` along the inputs."""
        change = sum(
            logs @ self.shape.axes(name)[: len(logs)]
            for name in self.widths.sites.keys() & self.shape.priors.keys()
        )
        change = torch.cat([0 * logs, change + logs.new_zeros(self.shape.size)])
        return torch.linalg.solve_triangular(self.root, change[:, None], upper=False)[:, 0]

    def _shifts(self) -> list[Shift]:
        cheap = [NOISE_STD.name, VARIANCE.name, *(p.name for p in self.widths.hyperparameters)]
        cheap += [part.prefix + key for part in self.function.parts[1:] for key in part.sites]
        still, shifts = self.start.new_zeros(self.n_own), []
        for name in self.shared.priors:
            for axis in self.shared.axes(name):
                waits = name == LENGTHSCALE.name
                shifts.append(Shift(axis, None if name in cheap else still, name == NOISE_STD.name, waits))
        # The data hold the widths and the size of the weights, which therefore follow a change of lengthscale.
        axes, d = self.shared.axes(LENGTHSCALE.name), self.function.n_features
        if len(axes) and self.widths.site.is_latent:
            inputs = torch.eye(d, dtype=axes.dtype, device=axes.device) if len(axes) > 1 else axes.new_ones(1, d)
            pairs = [*zip(axes, inputs, strict=True)] + ([(axes.sum(0), inputs.sum(0))] if len(axes) > 1 else [])
            for axis, chosen in pairs:
                widening = self._widening(-2 * chosen)
                axis = axis - chosen.sum() * self.shared.axes(VARIANCE.name).sum(0)
                for p in self.widths.hyperparameters[:1]:
                    shifts.append(
                        Shift(axis - 2 * chosen.mean() * self.shared.axes(p.name).sum(0), widening, waits=True)
                    )
                shifts.append(Shift(axis, widening, waits=True))
        return shifts
