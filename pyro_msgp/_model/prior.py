"""The GP's own prior on the weights of a basis, and the reparameterizer that whitens it."""

import copy
import math
from typing import Self

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution
from pyro.infer.reparam.reparam import Reparam, ReparamMessage, ReparamResult
from torch import Tensor
from torch.distributions import Distribution, Independent, MultivariateNormal, Normal, constraints, register_kl
from torch.distributions.utils import lazy_property

from .._core.distributions import BaseDistribution, Shape
from .._families.catalog import kernel_for
from .._rkhs.basis import Basis
from .._rkhs.features import FeatureMap, solve_transposed
from .._rkhs.gram import inner_products
from .._rkhs.kernel import KernelLike


class PrecisionNormal(BaseDistribution):
    """N(loc, (RRᵀ)⁻¹), with R = ``precision_tril``.

    Torch's ``MultivariateNormal`` would factor RRᵀ again, which fails where R itself is still accurate.
    """

    support = constraints.real_vector
    has_rsample = True

    def __init__(self, loc: Tensor, precision_tril: Tensor) -> None:
        self.loc = loc
        self.precision_tril = precision_tril
        batch_shape = torch.broadcast_shapes(loc.shape[:-1], precision_tril.shape[:-2])
        super().__init__(batch_shape, loc.shape[-1:], validate_args=False)

    def expand(self, batch_shape: Shape, _instance: Self | None = None) -> Self:
        batch_shape = torch.Size(batch_shape)
        if torch.broadcast_shapes(self.batch_shape, batch_shape) != batch_shape:
            raise ValueError(f"Cannot expand batch shape {tuple(self.batch_shape)} to {tuple(batch_shape)}.")
        # The parameters broadcast, so they are shared and nothing is factored twice.
        new = object.__new__(type(self)) if _instance is None else _instance
        new.__dict__.update(vars(self), _batch_shape=batch_shape)
        return new

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        white = torch.randn(
            self._extended_shape(torch.Size(sample_shape)), dtype=self.loc.dtype, device=self.loc.device
        )
        return self.loc + solve_transposed(self.precision_tril, white)

    def log_prob(self, value: Tensor) -> Tensor:
        white = ((value.to(self.loc) - self.loc)[..., None, :] @ self.precision_tril)[..., 0, :]
        return self._over_batch(self._log_normalizer() - 0.5 * white.square().sum(-1))

    def entropy(self) -> Tensor:
        return self._over_batch(0.5 * self.event_shape[0] - self._log_normalizer())

    @property
    def mean(self) -> Tensor:
        return self.loc.expand(self._extended_shape())

    @property
    def mode(self) -> Tensor:
        return self.mean

    @property
    def variance(self) -> Tensor:
        return self._inverse_tril().square().sum(-2).expand(self._extended_shape())

    @property
    def covariance_matrix(self) -> Tensor:
        inverse = self._inverse_tril()
        return (inverse.mT @ inverse).expand(self._extended_shape() + self.event_shape)

    def _inverse_tril(self) -> Tensor:
        identity = torch.diag(self.loc.new_ones(self.event_shape))
        return torch.linalg.solve_triangular(self.precision_tril, identity, upper=False)

    def _log_normalizer(self) -> Tensor:
        half_log_det = self.precision_tril.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        return half_log_det - 0.5 * self.event_shape[0] * math.log(2 * math.pi)

    def _over_batch(self, value: Tensor) -> Tensor:
        return value.expand(torch.broadcast_shapes(value.shape, self.batch_shape))


class MultiscalePrior(PrecisionNormal):
    """p(weights) ∝ exp(−½‖f‖²) for f = Σ weightsᵢ uᵢ: a normal with mean 0 and precision ``gram(kernel, basis)``.

    The event shape is (m,). The batch shape is that of the kernel and the basis, broadcast; the dtype and the
    device are those of the basis.

    Args:
        kernel: One of ours, a ``pyro.contrib.gp`` kernel, or a covariance function.
        basis: The m functions uᵢ.
        normalized: Whether ``log_prob`` includes ½ log|G| − (m/2) log 2π. SVI and NUTS over centers or widths
            need that term, or the posterior is improper where two basis functions coincide. Without it,
            ``log_prob`` is exactly −½ cᵀU_Ψc / c, the regularizer of a kernel machine. Samples, moments,
            entropy and KL divergence always describe the normalized distribution.
        validate_args: With validation, a width at or below lengthscale²/2 raises a ``ValueError``. Without
            it, that batch member has log density −inf, and NaN for samples, variance and entropy.

    Example:
        >>> basis = GaussianBasis([[0.0], [1.0], [2.0]], sigma=1.0, scale="height")
        >>> weights = pyro.sample("weights", MultiscalePrior(GaussianKernel(1.0), basis))
        >>> (basis([[0.5], [1.5]]) @ weights).shape
        torch.Size([2])
    """

    def __init__(
        self, kernel: KernelLike, basis: Basis, normalized: bool = True, validate_args: bool | None = None
    ) -> None:
        validate = self._validate_args if validate_args is None else validate_args
        kernel = kernel_for(kernel, basis)
        self.kernel, self.basis, self.normalized = kernel, basis, normalized
        self._correlation, self._log_norm, self._permitted = inner_products(kernel, basis, validate=validate)
        self.loc = torch.zeros_like(self._log_norm)
        TorchDistribution.__init__(self, self.loc.shape[:-1], self.loc.shape[-1:], validate_args=validate)

    @classmethod
    def of(cls, feature_map: FeatureMap) -> Self:
        # A model has these already, with a jitter that keeps its density smooth.
        prior = object.__new__(cls)
        prior.kernel, prior.basis, prior.normalized = feature_map.kernel, feature_map.basis, True
        (prior._correlation, prior._log_norm), prior._correlation_tril = (
            feature_map.unit_gram,
            feature_map.unit_tril,
        )
        prior.precision_tril, prior.loc = feature_map.precision_tril, torch.zeros_like(prior._log_norm)
        prior._permitted = prior.loc.new_ones((), dtype=torch.bool)
        TorchDistribution.__init__(prior, prior.loc.shape[:-1], prior.loc.shape[-1:], validate_args=False)
        return prior

    def __repr__(self) -> str:
        return f"MultiscalePrior({self.kernel!r}, {self.basis!r}, normalized={self.normalized})"

    def for_outputs(self, count: int) -> TorchDistribution:
        # The outputs' dimension goes after any batch dimensions.
        prior = copy.copy(self)
        for name, rank in {
            "loc": 1,
            "_log_norm": 1,
            "_correlation": 2,
            "_correlation_tril": 2,
            "precision_tril": 2,
        }.items():
            setattr(prior, name, getattr(self, name).unsqueeze(-1 - rank))
        prior._batch_shape = self.batch_shape + torch.Size([count])
        return prior.to_event(1)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        log_prob = -0.5 * self._squared_norm(value)
        if self.normalized:
            log_prob = log_prob + self._log_normalizer()
        return self._over_batch(torch.where(self._permitted, log_prob, -math.inf))

    def entropy(self) -> Tensor:
        return torch.where(self._permitted, super().entropy(), math.nan)

    @lazy_property
    def precision_tril(self) -> Tensor:
        """R, with G = RRᵀ."""
        tril = self._log_norm.exp()[..., None] * self._correlation_tril
        return torch.where(self._permitted[..., None, None], tril, math.nan)

    @lazy_property
    def _correlation_tril(self) -> Tensor:
        # The jitter is the size of the factorization's own rounding. It lets basis functions coincide.
        jitter = 10 * self.event_shape[0] * torch.finfo(self.loc.dtype).eps
        return torch.linalg.cholesky(self._correlation + torch.diag(self.loc.new_full(self.event_shape, jitter)))

    def _squared_norm(self, weights: Tensor) -> Tensor:
        unit = weights.to(self.loc) * self._log_norm.exp()
        return ((unit[..., None, :] @ self._correlation)[..., 0, :] * unit).sum(-1)

    def _log_normalizer(self) -> Tensor:
        # In logarithms throughout, since the norms themselves can overflow.
        log_diagonal = self._log_norm + self._correlation_tril.diagonal(dim1=-2, dim2=-1).log()
        return (log_diagonal - 0.5 * math.log(2 * math.pi)).sum(-1)

    def _kl_from(self, q: Distribution, scale_tril: Tensor) -> Tensor:
        """KL(q ‖ self) = ½ tr(G Σ) + ½ μᵀGμ − log normalizer − entropy(q), for q = N(μ, Σ)."""
        if q.event_shape != self.event_shape:
            raise ValueError(f"Event shapes differ: {tuple(q.event_shape)} and {tuple(self.event_shape)}.")
        unit = self._log_norm.exp()[..., None] * scale_tril
        trace = (unit * (self._correlation @ unit)).sum((-2, -1))
        kl = 0.5 * (trace + self._squared_norm(q.mean)) - self._log_normalizer() - q.entropy()
        return self._over_batch(torch.where(self._permitted, kl, math.inf))


@register_kl(MultivariateNormal, MultiscalePrior)
def _kl_multivariate(q: MultivariateNormal, p: MultiscalePrior) -> Tensor:
    return p._kl_from(q, q.scale_tril)


@register_kl(Independent, MultiscalePrior)
def _kl_diagonal(q: Independent, p: MultiscalePrior) -> Tensor:
    if not isinstance(q.base_dist, Normal):
        raise NotImplementedError
    return p._kl_from(q, torch.diag_embed(q.stddev))


class WhitenReparam(Reparam):
    """The Pyro reparameterizer that samples the weights of a ``MultiscalePrior`` as R⁻ᵀ times standard normals.

    There G = RRᵀ. The latent site "f.weights" gives way to "f.white_weights", whose prior does not depend on the
    centers and widths. That suits samplers and guides, and keeps a MAP fit from shrinking the lengthscale to 0.
    ``MultiscaleFunction`` and ``MultiscaleModel`` apply it themselves, unless ``whiten=False``.

    Example:
        >>> def model():
        ...     return pyro.sample("weights", MultiscalePrior(GaussianKernel(1.0), GaussianBasis([[0.0]], 1.0)))
        >>> whitened = pyro.poutine.reparam(model, config={"weights": WhitenReparam()})
        >>> pyro.poutine.trace(whitened).get_trace().stochastic_nodes
        ['white_weights']
    """

    def apply(self, msg: ReparamMessage) -> ReparamResult:
        prior, event_dim = self._unwrap(msg["fn"])
        if not isinstance(prior, MultiscalePrior):
            raise TypeError(
                f"WhitenReparam needs a MultiscalePrior; {msg['name']!r} has a {type(prior).__name__}."
            )
        if msg["is_observed"]:
            return {"fn": msg["fn"], "value": msg["value"], "is_observed": True}
        white = self._sample_white(msg, prior, event_dim)
        weights = solve_transposed(prior.precision_tril, white) if msg["value"] is None else msg["value"]
        point = dist.Delta(weights, event_dim=event_dim, validate_args=False)
        return {"fn": point.mask(False), "value": weights, "is_observed": True}

    def _sample_white(self, msg: ReparamMessage, prior: MultiscalePrior, event_dim: int) -> Tensor:
        prefix, dot, name = msg["name"].rpartition(".")
        # A starting value for the weights becomes one for the new site.
        start = None if msg["value"] is None else (msg["value"][..., None, :] @ prior.precision_tril)[..., 0, :]
        normal = dist.Normal(prior.mean, 1.0).to_event(event_dim)
        return pyro.sample(f"{prefix}{dot}white_{name}", normal, obs=start, infer={"is_observed": False})
