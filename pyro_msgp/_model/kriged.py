"""A model's background, integrated out on its rows: exactly under Gaussian noise, and else by Laplace's method."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from scipy import linalg
from torch import Tensor

from .._core.cells import median
from .._core.dataset import Dataset
from .._core.parameter import Values, without_prefix
from .._objectives import dense_laplace
from .._objectives.dense_laplace import Terms
from .._objectives.gaussian_noise import Collapsed, collapse_under, log_normal_density
from .._objectives.kriging import Rows, compact_blocks
from .._objectives.likelihoods import Likelihood
from .._objectives.places import Places
from .._predict.background import MOST_EXACT, Background
from .._predict.posterior import Posterior
from .._rkhs.features import FeatureMap
from .._rkhs.kernel import LENGTHSCALE, VARIANCE, Kernel
from .background_prior import PREFIX, BackgroundPrior

_NEWTON_BLOCK = 1000
"""Newton's method runs on blocks of so many places, and ``_SWEEPS`` on all then join those up."""
_SWEEPS, _SETTLED = 20, 1e-2
"""The most of those; and the change in the log likelihood, in nats, that is not worth another."""
_VARIATIONAL_ROUNDS, _NODES = 3, 9
_THINNING = 4


@dataclass(frozen=True, eq=False)
class Cut:
    """How the evidence takes many places: in blocks that lie together, as if those were independent."""

    kernel: Kernel
    """Which tells what lies together."""
    size: int = MOST_EXACT
    most: int | None = None
    """The places that are enough to fit a kernel. With this limit, further blocks of ever thinner samples show
    what changes slowly. Their sum is then a composite likelihood, which has the mode but not the spread."""
    around: Tensor | None = None
    """Points that must lie in some block."""

    def blocks(self, X: Tensor) -> list[Tensor]:
        if len(X) <= self.size:
            return [torch.arange(len(X), device=X.device)]
        kernel = self.kernel
        coordinates = torch.cat([kernel.neighbor_coordinates(kernel.embed_rows(part)) for part in X.split(2**15)])
        if self.most is None:
            return compact_blocks(coordinates, self.size)

        def nearest(point: Tensor, among: int) -> Tensor:
            return (coordinates[:among] - point).square().sum(1).topk(self.size, largest=False).indices

        if len(X) <= self.most:
            blocks, each = compact_blocks(coordinates, self.size), 1
        else:
            count = self.most // self.size
            points = [*coordinates[:count]]
            if self.around is not None:
                points += [*kernel.neighbor_coordinates(kernel.embed_rows(self.around))]
            blocks, each = [nearest(point, len(X)) for point in points], max(1, count // 8)
        among = len(X) // _THINNING
        while among > self.size:
            blocks += [nearest(point, among) for point in coordinates[among - each : among]]
            among //= _THINNING
        return [*blocks, torch.arange(among, device=X.device)]


class _Block(NamedTuple):
    places: Tensor
    rows: Tensor
    of_row: Tensor
    """Each row's number among those places."""

    @classmethod
    def of(cls, places: Places, index: Tensor) -> "_Block":
        numbers = index.new_full((len(places),), -1)
        numbers[index] = torch.arange(len(index), device=index.device)
        rows = (numbers[places.of_row] >= 0).nonzero()[:, 0]
        return cls(index, rows, numbers[places.of_row[rows]])


@dataclass(frozen=True)
class Kriged:
    """The model at one value of its latent sites, on some rows."""

    data: Dataset
    likelihood: Likelihood
    values: Values
    """The likelihood's parameters."""
    noise: Tensor | None
    """Its variance, () or (n,), if it is Gaussian."""
    kernel: Kernel
    shared: Tensor | float
    feature_map: FeatureMap
    offset: Tensor
    """() or (k,)"""
    intercept_std: Tensor | None

    @cached_property
    def places(self) -> Places:
        return Places.of(self.data)

    def log_evidence(self, cut: Cut) -> Tensor:
        """With the weights and the intercept integrated out too, in each block by itself."""
        if self.data.scratch.get("cut") is not cut:
            blocks = [_Block.of(self.places, index) for index in cut.blocks(self.places.X)]
            self.data.scratch.update(cut=cut, blocks=blocks)
        blocks = self.data.scratch["blocks"]
        used = torch.cat([block.places for block in blocks]).unique()
        if self.noise is not None:
            pooled = self.places.pooled(self.data.y - self.offset, self.noise)
            covariance, targets = self._covariances(used, pooled.variance[used]), pooled.values[:, None]
            within = pooled.log_density[used].sum()
            return sum((log_normal_density(covariance(each), targets[each.places]) for each in blocks), within)
        covariance, total = self._covariances(used, self.places.X.new_zeros(len(used))), self.offset.new_zeros(())
        for block in blocks:
            matrix, mean = covariance(block), self.offset.view(-1, 1).expand(-1, len(block.places))
            coefficients = self._find_mode(block, matrix)
            total = total + dense_laplace.log_evidence(matrix, mean, partial(self._terms, block), coefficients)
        return total

    @torch.no_grad()
    def conditioned(self) -> tuple[Collapsed, Background]:
        """The posterior of the weights and the intercept, and the background with what those leave."""
        if self.noise is not None:
            pooled = self.places.pooled(self.data.y - self.offset, self.noise)
            collapsed, background = self._regression(self._background(pooled.values, pooled.variance))
            within = pooled.log_density.sum()
            return replace(collapsed, log_objective=collapsed.log_objective + within), background
        X, offset = self.places.X, self.offset[..., None]
        whole = _Block.of(self.places, torch.arange(len(X), device=X.device))
        covariance, log_evidence = self._covariances(whole.places, X.new_zeros(len(X))), X.new_zeros(())
        mode, std = self._modes.clone(), torch.zeros_like(self._modes)
        for index in Cut(self.kernel, int(_NEWTON_BLOCK / len(mode) ** 0.5)).blocks(X):
            block = _Block.of(self.places, index)
            mode[:, index], std[:, index], of_block = self._normal_posterior(block, covariance(block))
            log_evidence += of_block
        terms = self._expected_terms(whole, std, mode)
        information = terms.information[0]
        if len(mode) > 1:
            # The classes get one noise, and so one factor. This bound on their curvature keeps the sweeps stable.
            shares = terms.information / terms.information.sum(0)
            information = 2 * (terms.information * (1 - shares)).amax(0).clamp(min=1e-8)
        background, step = self._background(mode, 1 / information), 1.0
        last_change = mode.new_tensor(torch.inf)
        for _ in range(_SWEEPS):
            targets = mode + terms.slope * background.noise
            collapsed, background = self._regression(
                background.leaving((targets - offset).view(*self.offset.shape, -1))
            )
            change = targets - background.noise * background.coefficients - mode
            if (size := (information * change.square()).sum()) < _SETTLED:
                break
            step, last_change = step / 2 if size > last_change else step, size
            mode += step * change
            terms = self._expected_terms(whole, std, mode)
        return replace(collapsed, log_objective=log_evidence), background

    def _normal_posterior(self, block: _Block, covariance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean and the deviation of f, and Laplace's log evidence.

        For classes and counts the mode is a poor mean: it gives timid probabilities, and rates that are a quarter
        too low. So those go on to the nearest normal by the variational bound (Opper and Archambeau 2009).
        """
        coefficients, terms_at = self._find_mode(block, covariance), partial(self._terms, block)
        level = self.offset.view(-1, 1).expand_as(coefficients)
        log_evidence = dense_laplace.log_evidence(covariance, level, terms_at, coefficients)
        mean, std = level + coefficients @ covariance, torch.zeros_like(level)
        for done in range(0 if self.likelihood.link == "identity" else _VARIATIONAL_ROUNDS):
            # A whole step can swing back and forth.
            std = torch.lerp(std, dense_laplace.variances(covariance, terms_at(mean)).sqrt(), 0.7 if done else 1.0)
            terms_at = partial(self._expected_terms, block, std)
            mean = level + dense_laplace.find_mode(covariance, level, terms_at, mean) @ covariance
        return mean, std, log_evidence

    def _expected_terms(self, block: _Block, std: Tensor, mean: Tensor) -> Terms:
        """Over a normal f: by quadrature for one function, and by opposite pairs of fixed points for several."""
        if not std.any():
            return self._terms(block, mean)
        nodes, weights = (mean.new_tensor(each) for each in np.polynomial.hermite_e.hermegauss(_NODES))
        if len(mean) > 1:
            signs = mean.new_tensor(linalg.hadamard(2 ** len(mean).bit_length())[:, 1 : 1 + len(mean)])
            nodes = torch.cat([side * size * signs for side in (-1, 1) for size in (0.4, 1.356)])
            weights = torch.ones_like(nodes[:, 0])
        every = [self._terms(block, mean + std * node.view(-1, 1)) for node in nodes]
        return Terms(
            *(torch.tensordot(weights / weights.sum(), torch.stack(each), 1) for each in zip(*every, strict=True))
        )

    def leaving(self, explained: Callable[[Tensor], Tensor]) -> Background:
        """Under Gaussian noise: the background, with what the intercept and these bases leave."""
        assert self.noise is not None
        pooled = self.places.pooled(self.data.y - explained(self.data.X), self.noise)
        return self._background(pooled.values, pooled.variance)

    def _background(self, targets: Tensor, noise: Tensor) -> Background:
        places = self.places
        return Background(self.kernel, places.X, targets, noise, places.groups, self.shared).sized()

    def _regression(self, background: Background) -> tuple[Collapsed, Background]:
        X, targets = background.X, background.residuals
        collapsed = collapse_under(background.factor, self.feature_map, X, targets, self.intercept_std)
        mean, m = collapsed.posterior()[0], self.feature_map.precision_tril.shape[-1]
        explained = self.feature_map.evaluate(mean[..., :m], X) + mean[..., m:].sum(-1, keepdim=True)
        return collapsed, background.leaving(targets - explained)

    def _covariances(self, used: Tensor, noise: Tensor) -> Callable[[_Block], Tensor]:
        """Gives that of everything in any block of the ``used`` places, which ascend."""
        X, groups = self.places.X[used], self.places.groups
        rows = Rows(self.kernel, X, noise, None if groups is None else groups[used], self.shared)
        features = self.feature_map.features(X)
        if self.intercept_std is not None:
            features = torch.cat([features, self.intercept_std.expand(1, len(X))])

        def covariance(block: _Block) -> Tensor:
            index = torch.searchsorted(used, block.places)
            return torch.addmm(rows.covariance(index), features[:, index].mT, features[:, index])

        return covariance

    @property
    def _modes(self) -> Tensor:
        """(k, places): where the last search for a mode ended."""
        if "modes" not in self.data.scratch:
            self.data.scratch["modes"] = self.offset.detach().view(-1, 1).repeat(1, len(self.places))
        return self.data.scratch["modes"]

    @torch.no_grad()
    def _find_mode(self, block: _Block, covariance: Tensor) -> Tensor:
        guess = self._modes[:, block.places]
        mean = self.offset.view(-1, 1).expand_as(guess)
        coefficients = dense_laplace.find_mode(covariance, mean, partial(self._terms, block), guess)
        self._modes[:, block.places] = mean + coefficients @ covariance
        return coefficients

    def _terms(self, block: _Block, f: Tensor) -> Terms:
        rows = self.data[block.rows]
        total, *by_row = self.likelihood.newton_terms(f[:, block.of_row] + rows.log_exposure, rows, self.values)
        slope, curvature, information = (torch.zeros_like(f).index_add(1, block.of_row, each) for each in by_row)
        # An outlier's curvature is negative, and a sure class has next to none.
        return Terms(total, slope, curvature.maximum(0.05 * information) + 1e-10, information + 1e-10)


def with_sampled_background(posterior: Posterior, prior: BackgroundPrior, data: Dataset) -> Posterior:
    """A ``posterior`` whose draws have its background's kernel, with the rows that this is kriged from."""
    data = data.to(posterior.device)
    shares = torch.ones_like(data.y) / Places.of(data).weight
    known = 0 * shares if data.known_std is None else shares * data.known_std.square()
    medians = {name: median(each) for name, each in without_prefix(posterior.draws, PREFIX).items()}
    background = Background(prior.at(medians)[0], data.X, data.y, known, noise_shares=shares)
    return replace(posterior, background=background.sized())


def draw_at(X: Tensor, covariance: Callable[[Tensor], Tensor]) -> Tensor:
    """A normal of mean zero at these rows, some of which may be the same."""
    X, place = X.unique(dim=0, return_inverse=True)
    sizes, directions = torch.linalg.eigh(covariance(X))
    return (directions @ (sizes.clamp(min=0).sqrt() * torch.randn_like(sizes)))[place]


def scales_of(kernel: Kernel, n_features: int) -> Values:
    """A fit without bases shows those of its background in their place."""
    if LENGTHSCALE.name not in kernel.get_params():
        return {}
    return {LENGTHSCALE.name: kernel.lengthscale.expand(n_features), VARIANCE.name: kernel.variance}
