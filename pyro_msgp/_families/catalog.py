"""From the names and objects that users give to kernels, bases and families."""

from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral
from typing import NamedTuple

from torch import Tensor

from .._core.units import spread
from .._rkhs.basis import Basis, BasisLike
from .._rkhs.family import Family
from .._rkhs.gram import as_gram, find_rule, inner_products, known_rules
from .._rkhs.kernel import Factor, Kernel, KernelLike, SumKernel
from .._runtime.checks import Names, one_of
from .foreign import from_foreign
from .gaussian import GaussianBasis, GaussianKernel
from .grid import GridRule
from .matern import MaternKernel, SplineBasis
from .periodic import WrappedBasis
from .polynomial import PolynomialBasis
from .rational import RationalQuadraticKernel, RationalRule
from .rotated import RotatedBasis
from .sections import SectionBasis
from .series import LinearKernel, SeriesBasis
from .sines import BACKGROUND, SineBasis, default_background, with_sines
from .sums import SumBasis, SumFamily

KERNELS: dict[str, Callable[[Tensor], Kernel]] = {
    "gaussian": GaussianKernel,
    "matern12": partial(MaternKernel, nu=0.5),
    "matern32": partial(MaternKernel, nu=1.5),
    "matern52": partial(MaternKernel, nu=2.5),
    "rational_quadratic": RationalQuadraticKernel,
}

BASES: dict[str, type[Basis]] = {
    "axis": GaussianBasis,
    "rotated": RotatedBasis,
    "tied": GaussianBasis,
    "kernel": SectionBasis,
    "spline": SplineBasis,
    "wrapped": WrappedBasis,
    "polynomial": PolynomialBasis,
}


def gram(kernel: KernelLike, basis: Basis) -> Tensor:
    """The inner products G[i,j] = ⟨uᵢ, uⱼ⟩ in the kernel's RKHS: the precision matrix of the weights.

    For Gaussians of unit area, G = U_Ψ / c with U_Ψ[i,j] = g(vᵢ, vⱼ, σᵢ + σⱼ − σ).

    Args:
        kernel: One of ours, a ``pyro.contrib.gp`` kernel, or a covariance function.
        basis: m functions. One outside the RKHS, such as one that is too narrow, raises a ``ValueError``.

    Returns:
        (..., m, m), with the batch shapes of the two broadcast.

    Example:
        >>> gram(GaussianKernel(1.0), GaussianBasis([[0.0], [1.0]], sigma=1.0, scale="height")).numpy().round(2)
        array([[1.  , 0.61],
               [0.61, 1.  ]])
    """
    return as_gram(inner_products(kernel_for(kernel, basis), basis, validate=True))


def kernel_for(kernel: KernelLike, basis: Basis) -> Kernel:
    if not isinstance(basis, Basis):
        raise TypeError(f"Expected a kernel and then a basis; the second is a {type(basis).__name__}.")
    if isinstance(kernel, SumKernel) != isinstance(basis, SumBasis):
        raise TypeError(
            "No inner product is known: a sum or product of kernels needs a basis for each part. Pass the kernel "
            "to a model, which builds one, or use a fit's kernel_ with its basis_."
        )
    return kernel if isinstance(kernel, Kernel) else as_kernel(kernel, basis.centers)


def as_kernel(kernel: KernelLike, X: Tensor) -> Kernel:
    """``X`` holds points at which the kernel will be used."""
    if isinstance(kernel, Kernel):
        return kernel
    if isinstance(kernel, type) or not callable(kernel):
        raise TypeError(
            f"kernel must be a kernel, such as GaussianKernel(1.0), or a covariance function; got {kernel!r}."
        )
    return from_foreign(kernel, X)


class Extras(NamedTuple):
    """The terms that a function has besides those of its kernel."""

    trend: str = "constant"
    background: str | Kernel | None = None
    n_sines: int | None = None
    """The size of the background, if the user has set it."""
    is_all: bool = False
    """Whether the kernel's own terms are left out, as by ``n_basis=0``."""

    @classmethod
    def of(cls, trend: str, background: str | Kernel | None, n_basis: object) -> "Extras":
        if not isinstance(background, Kernel | None):
            one_of("background", background, ["auto"])
        n_sines = n_basis.get(BACKGROUND) if isinstance(n_basis, Mapping) else None
        is_all = background is not None and isinstance(n_basis, Integral) and n_basis == 0
        return cls(one_of("trend", trend, ("constant", "linear")), background, n_sines, is_all)

    def products(self, X: Tensor) -> list[list[Factor]]:
        products = [[Factor(LinearKernel(), None, "trend")]] if self.trend == "linear" else []
        if self.background is not None:
            kernel = default_background(X) if isinstance(self.background, str) else self.background
            products.append([Factor(with_sines(kernel, X, self.n_sines), None, BACKGROUND)])
        return products


NO_EXTRAS = Extras()


def is_single(kernel: str | KernelLike, extras: Extras) -> bool:
    """Whether the ``Family`` of this kernel and these further terms will be."""
    return extras == NO_EXTRAS and not isinstance(kernel, SumKernel | LinearKernel)


def as_sum(kernel: str | KernelLike, extras: Extras, X: Tensor, names: Names) -> SumKernel:
    """All terms together, with numbered columns."""
    products = [] if extras.is_all else _named_or_given(kernel, X, spread(X)).as_products()
    return SumKernel(products + extras.products(X)).with_numbered_columns(names, X.shape[1])


def find_family(
    kernel: str | KernelLike,
    basis: BasisLike,
    X: Tensor,
    spread: Tensor,
    extras: Extras = NO_EXTRAS,
    names: Names = None,
) -> Family:
    """For the rows ``X``, whose columns have this ``spread``, on their device."""
    if basis is not SeriesBasis and not is_single(kernel, extras):
        whole = as_sum(kernel, extras, X, names)
        parts = {
            label: find_family(
                each, _part_basis(whole, label, basis), whole.read(label, X), whole.read(label, spread)
            )
            for label, each in whole.factors.items()
        }
        return SumFamily.of(whole, parts, len(spread))

    prepared = _named_or_given(kernel, X, spread)
    prepared.check_features(len(spread))
    prepared.check_values()
    if prepared.values_batch_shape():
        raise ValueError(
            f"The kernel must have no batch shape; got {tuple(prepared.values_batch_shape())}. Declare a "
            "parameter that is a vector with an axis, as in Parameter('frequency', ('peak',))."
        )
    prepared = prepared.with_values(
        **{name: value.detach().to(spread, copy=True) for name, value in prepared.get_params().items()}
    )
    prepared = prepared.tested_on(X.detach().to(spread))
    kind = basis if isinstance(basis, type) else type(basis)
    rule = find_rule(type(prepared), kind if issubclass(kind, Basis) else BASES[one_of("basis", basis, BASES)])
    rule.check_features(len(spread))
    return Family(rule.prepared(prepared), rule.for_inputs(prepared.lengthscale / spread))


def _named_or_given(kernel: str | KernelLike, X: Tensor, spread: Tensor) -> Kernel:
    return KERNELS[one_of("kernel", kernel, KERNELS)](spread) if isinstance(kernel, str) else as_kernel(kernel, X)


def _part_basis(kernel: SumKernel, label: str, basis: BasisLike) -> BasisLike:
    """A rational quadratic, or a part that would need the grid, gets copies of its kernel, which are exact."""
    factor = kernel.factors[label]
    if factor._is_series:
        return SeriesBasis if factor.sine_orders is None else SineBasis
    if isinstance(basis, SumBasis):
        if label not in basis.parts:
            raise ValueError("This basis was made for another sum of kernels.")
        return type(basis.parts[label])
    rule = known_rules().get((type(factor), GaussianBasis))
    is_default = isinstance(basis, str) and basis.lower() in ("axis", "tied")
    return SectionBasis if is_default and (rule is None or isinstance(rule, GridRule | RationalRule)) else basis
