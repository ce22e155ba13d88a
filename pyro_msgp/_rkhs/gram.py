"""Gram rules: the inner products and the permitted widths of a kind of basis under a kind of kernel."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

import pyro.distributions as dist
import torch
from torch import Tensor

from .._core.isolation import RECORDING
from .._core.parameter import Parameter, Values
from .basis import SIGMA, Basis
from .kernel import Kernel

GUIDE = "docs/extending.md"

LOG_WIDTH = Parameter(
    "log_width", ("basis", "feature"), lambda scales: dist.Normal(torch.zeros_like(scales.given), 1.0), shown=False
)
SIGMA_RATIO = Parameter("sigma_ratio", ("basis", "feature"))


class InnerProducts(NamedTuple):
    """G[i,j] = correlation[i,j] · exp(log_norm[i] + log_norm[j]), a form that cannot overflow."""

    correlation: Tensor
    """(..., m, m), with a unit diagonal."""
    log_norm: Tensor
    """(..., m)"""
    permitted: Tensor
    """(...). Where it is false some norm is infinite, and the other fields are finite placeholders."""


K = TypeVar("K", bound=Kernel)
B = TypeVar("B", bound=Basis)


class GramRule(ABC, Generic[K, B]):
    """The RKHS inner products and the permitted widths of one kind of basis under one kind of kernel.

    The concrete methods serve bases whose widths are ``sigma`` (m, d), permitted above ``min_ratio``.
    """

    basis_type: type[Basis]
    min_ratio: float = 0.0
    """Widths must exceed ``min_ratio`` · lengthscale²."""
    has_widths = True
    """If not, ``sigma`` is always lengthscale²."""
    follows_kernel = False
    """Whether far from its center a basis function behaves like the kernel. If not, it falls to nothing."""
    is_numerical = False
    """Whether ``check`` can fail for widths that ``widths`` gave, as when a sum has not converged."""
    may_fail = False
    """Whether inner products that should exist may not be finite, as a user's formula can overflow."""
    batch = 32
    """The pairs that the jump sampler computes at once. Dear ones gain nothing from company."""
    widths_parameter = SIGMA
    """The basis's parameter that holds the widths in full."""

    @abstractmethod
    def inner_products(self, kernel: K, basis: B) -> InnerProducts: ...

    def check(self, kernel: K, basis: B) -> None:
        """Raise a ``ValueError`` that says why, if a basis function lies outside the RKHS."""
        require_finite_basis(basis.centers, basis.sigma)
        sigma, bound = torch.broadcast_tensors(
            basis.sigma, self.min_ratio * self.kernel_sigma(kernel, basis.sigma)
        )
        narrow = (sigma <= bound).nonzero()
        if len(narrow):
            index = tuple(narrow[0].tolist())
            limit = "half the kernel's width, lengthscale²/2" if self.min_ratio == 0.5 else "the least permitted"
            raise ValueError(
                f"Basis function {index[-2]} has sigma = {sigma[index].item():.6g} in dimension {index[-1]}, "
                f"which is not above {limit} = {bound[index].item():.6g}. "
                "So narrow a function has infinite norm under this kernel, and so prior density zero. "
                "Widen it (sigma is a variance), shorten the lengthscale, or use "
                "GaussianBasis.from_unconstrained."
            )

    def takes(self, basis_type: type[Basis]) -> bool:
        """Of a rule for ``Basis`` itself: whether it serves this kind."""
        return True

    def prepared(self, kernel: K) -> K:
        """The kernel, with whatever this rule works out once for a model."""
        return kernel

    def unnormalized(self, kernel: K, n_features: int) -> tuple[K, Tensor | float]:
        """A kernel whose inner products are cheaper, and the factor that they lack, which no basis changes."""
        return kernel, 1.0

    def check_features(self, n_features: int) -> None:
        """Raise a ``ValueError`` if there are too many."""

    def basis(self, kernel: K, centers: Tensor, widths: Tensor, **further: Tensor) -> Basis:
        """The basis functions with these parameters and a peak of 1."""
        return self.basis_type(centers, widths, **further)

    @property
    def aligned(self) -> "GramRule":
        """The rule for the same functions when their widths are ``sigma`` alone."""
        return self

    def chooses_inputs(self, n_features: int) -> bool:
        """Whether ``for_inputs`` makes a difference."""
        return False

    def for_inputs(self, lengthscales: Tensor) -> "GramRule":
        """The rule to use for inputs with these lengthscales (d,), in their own standard deviations."""
        return self

    def gram_terms(self, n_basis: int, n_features: int) -> int:
        """The size of the largest array behind the inner products."""
        return n_basis**2 * n_features

    def width_shape(self, n_basis: int, n_features: int) -> tuple[int, int]:
        """The shape of ``log_width``."""
        return (n_basis, n_features)

    def widths(self, kernel: Kernel, log_width: Tensor) -> Tensor:
        """Permitted widths from any real numbers. Zero gives the kernel's own width."""
        # Beyond this range the width would round onto its bound, or overflow.
        limit = -math.log(16 * torch.finfo(log_width.dtype).eps)
        excess = log_width.clamp(-limit, 2 * limit).exp()
        return self.kernel_sigma(kernel, log_width) * (self.min_ratio + (1 - self.min_ratio) * excess)

    def log_width(self, kernel: Kernel, widths: Tensor) -> Tensor:
        """The inverse of ``widths``. It is NaN for those that are not permitted."""
        return ((widths / self.kernel_sigma(kernel, widths) - self.min_ratio) / (1 - self.min_ratio)).log()

    def from_sigma(self, sigma: Tensor) -> Tensor:
        """This rule's widths, from its own or from those of ``aligned``, without batch dimensions."""
        return sigma if sigma.ndim == 2 else sigma.diagonal(dim1=-2, dim2=-1)

    def kernel_sigma(self, kernel: Kernel, like: Tensor) -> Tensor:
        """lengthscale², shaped (..., 1, d) to broadcast against widths."""
        return kernel.lengthscale.to(like).square()[..., None, :]

    def report(self, kernel: Kernel, widths: Tensor) -> Values:
        """The quantities, (..., m, d) or longer, that describe the widths to the user."""
        return {"sigma": widths, "sigma_ratio": widths / self.kernel_sigma(kernel, widths)}


_RULES: dict[tuple[type, type], GramRule] = {}
"""``Kernel`` or ``Basis`` itself in a key stands for any."""


def add_rule(kernel_type: type[Kernel], rule: GramRule) -> None:
    _RULES[kernel_type, rule.basis_type] = rule


def known_rules() -> dict[tuple[type, type], GramRule]:
    return _RULES


def find_rule(kernel_type: type, basis_type: type) -> GramRule:
    rules = known_rules()
    # Exact types only: a subclass may change the formula, and would then inherit wrong inner products.
    keys = (kernel_type, basis_type), (Kernel, basis_type), (kernel_type, Basis)
    rule = next((rules[key] for key in keys if key in rules), None)
    if rule is not None and rule.basis_type is Basis:
        rule = replace(rule, basis_type=basis_type) if rule.takes(basis_type) else None  # type: ignore[type-var]
    if rule is None and (refusal := getattr(kernel_type, "_refusal", None)):
        raise ValueError(refusal)
    if rule is None:
        names = {f"({kernel.__name__}, {basis.__name__})": None for kernel, basis in rules if kernel is not Kernel}
        raise TypeError(
            f"No inner product is known for ({kernel_type.__name__}, {basis_type.__name__}). The supported "
            f"(kernel, basis) pairs are: {', '.join(names)}. Any kernel works with basis='kernel'. To add a pair, "
            f"see register_pair and {GUIDE}."
        )
    return rule


def registered_type(name: str) -> type:
    """The kernel or basis class of this name that was registered last."""
    # A basis that is only a profile needs no registering, and nor does a background's kernel.
    registered = [kind for pair in known_rules() for kind in pair]
    kinds: dict[str, type] = {
        kind.__name__: kind for kind in [*Kernel.__subclasses__(), *Basis.__subclasses__(), *registered]
    }
    if name not in kinds:
        raise ValueError(
            f"This model uses {name}, which is not registered. First run the code that defines it and calls "
            f"register_pair; see {GUIDE}."
        )
    return kinds[name]


def inner_products(kernel: Kernel, basis: Basis, *, validate: bool) -> InnerProducts:
    rule = find_rule(type(kernel), type(basis))
    kernel.check_features(basis.n_inputs)
    if validate and not RECORDING.get():
        kernel.check_values()
        rule.check(kernel, basis)
    return rule.inner_products(kernel, basis)


def of_independent_weights(log_shares: Tensor, variance: Tensor) -> InnerProducts:
    """The diagonal G of a series whose weights have these log shares (..., m) of the kernel's variance (...)."""
    log_norm = -0.5 * (log_shares + variance.log()[..., None])
    return InnerProducts(torch.diag(log_norm.new_ones(log_norm.shape[-1])), log_norm, log_norm.isfinite().all(-1))


def from_gram(gram: Tensor) -> InnerProducts:
    """A Gram matrix that is not finite, or has a diagonal entry that is not positive, is not permitted."""
    permitted = gram.isfinite().all(-1).all(-1) & (gram.diagonal(dim1=-2, dim2=-1) > 0).all(-1)
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    gram = torch.where(permitted[..., None, None], gram, identity)
    norm = gram.diagonal(dim1=-2, dim2=-1).sqrt()
    return InnerProducts(gram / (norm[..., :, None] * norm[..., None, :]), norm.log(), permitted)


def product_over_dimensions(
    grams: Tensor, kernel: Kernel, permitted: Tensor, log_height: Tensor | float = 0.0
) -> InnerProducts:
    """From each dimension's Gram matrix (..., d, m, m), for unit heights and a kernel of unit variance."""
    correlation, log_norm, finite = from_gram(grams)
    log_norm = log_norm.sum(-2) - 0.5 * kernel.variance.to(grams).log()[..., None] + log_height
    return InnerProducts(math.prod(correlation.unbind(-3)), log_norm, permitted & finite.all(-1))  # type: ignore[arg-type]


def symmetric(pairs: Tensor, size: int) -> Tensor:
    """(..., size, size), from its upper triangle (..., pairs), row by row."""
    i, j = torch.triu_indices(size, size, device=pairs.device)
    place = i.new_zeros(size, size)
    place[i, j] = place[j, i] = torch.arange(len(i), device=i.device)
    return pairs[..., place]


def as_gram(products: InnerProducts) -> Tensor:
    return products.correlation * (products.log_norm[..., :, None] + products.log_norm[..., None, :]).exp()


def require_finite_basis(*parameters: Tensor) -> None:
    if not all(values.isfinite().all() for values in parameters):
        raise ValueError("The basis has a center or a width that is NaN or infinite.")
