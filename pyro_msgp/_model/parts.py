"""From the user's kernel, sizes and priors to a ``PartPrior`` for each part of a function's terms."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Distribution

from .._core.cells import cell_centers, count_distinct, pivot_rows, some_rows
from .._core.parameter import Priors, Values, without_prefix
from .._core.units import spread
from .._families.catalog import Extras, as_sum, find_family
from .._families.periodic import PeriodicKernel
from .._families.series import MOST_HARMONICS, ORIGIN, SeriesBasis, count_harmonics
from .._families.sines import BACKGROUND, SineBasis, box_around
from .._families.sums import SumBasis, SumFamily
from .._rkhs.basis import CENTERS, Basis, BasisLike
from .._rkhs.family import Family, Part
from .._rkhs.features import WEIGHTS
from .._rkhs.kernel import LENGTHSCALE, VARIANCE, Kernel, KernelLike, kind_of
from .._runtime.checks import whole_number
from .part_prior import DEFAULT_N_BASIS, PartPrior, Setting, Sizes

_HEADROOM, _LEFT = 0.7, 1e-4
"""By default a basis carries all but this share of its kernel, at a lengthscale that is so much shorter."""
_SIZING_ROWS = 1000


class PartsRequest(NamedTuple):
    """The arguments of a ``MultiscaleFunction`` that shape its parts."""

    setting: Setting
    kernel: str | KernelLike
    extras: Extras
    basis: BasisLike
    n_basis: Sizes
    centers: ArrayLike | None
    priors: Priors
    priors_for_all: Priors
    """For each part with centers, unless ``priors`` has the same for that part."""

    @property
    def kernel_given(self) -> bool:
        return not isinstance(self.kernel, str)


def build_parts(request: PartsRequest, family: Family) -> tuple[Family, list[PartPrior]]:
    """The ``family`` with the starting values that its parts have taken from the rows, and those parts."""
    if isinstance(family, SumFamily):
        return _parts_of_a_sum(request, family)
    whole = Part(kind_of(family.kernel), "", list(range(request.setting.X.shape[1])), family)
    priors = {**request.priors_for_all, **request.priors}
    part = PartPrior(
        request.setting, whole, request.n_basis, request.basis, priors, request.centers, request.kernel_given
    )
    return part.family, [part]


def product_correlations(parts: list[Part], rows: Tensor, headroom: float) -> Tensor:
    """Among the rows, under the product of these parts' kernels with their lengthscales times ``headroom``."""
    total = rows.new_ones(())
    for part in parts:
        kernel = part.family.kernel
        covariance = kernel.with_values(lengthscale=headroom * kernel.lengthscale)(rows[:, part.columns])
        total = total * covariance / covariance.diagonal().mean()
    return total


def _parts_of_a_sum(request: PartsRequest, family: SumFamily) -> tuple[Family, list[PartPrior]]:
    setting, sizes = request.setting, _sizes_by_label(request, family)
    given = as_sum(request.kernel, request.extras, setting.X, setting.feature_names).factors
    built: dict[str, PartPrior] = {}
    for product in family.kernel.products:
        parts = [family.parts[label] for label in product]
        located = [part for part in parts if part.has_centers]
        anchors = _anchors(request, located, sizes)
        for part in parts:
            label, keys = part.label, set(part.family.prior_keys) - {WEIGHTS.name}
            priors = {
                key: each for key, each in without_prefix(request.priors, part.prefix).items() if key in keys
            }
            if part is not (located or parts)[0]:
                # One variance is enough for a product.
                priors.setdefault(VARIANCE.name, given[label].variance)
            if label == BACKGROUND:
                held, is_given = box_around(setting.X), isinstance(request.extras.background, Kernel)
                built[label] = PartPrior(setting, part, 1, SineBasis, {**priors, **held}, None, is_given)
                continue
            if not part.has_centers:
                built[label] = _series(setting, part, given[label], sizes.get(label), priors)
                continue
            built[label] = PartPrior(
                setting,
                part,
                sizes.get(label),
                _basis_of(part, request.basis),
                {**request.priors_for_all, **priors},
                anchors.get(label, request.centers),
                request.kernel_given,
            )
            # Factors that moved their centers each on its own would no longer meet.
            built[label].centers_given &= label not in anchors or len(anchors) > 1
        if len({built[part.label].n_basis for part in located}) > 1:
            raise ValueError(f"The factors {[part.label for part in located]} need the same number of centers.")
    families = {label: part.family for label, part in built.items()}
    return SumFamily.of(family.kernel, families, family.n_features), list(built.values())


def _sizes_by_label(request: PartsRequest, family: SumFamily) -> dict[str, Any]:
    located = [label for label, part in family.parts.items() if part.has_centers]
    n_basis = request.n_basis
    sizes: dict[str, Any] = dict(n_basis) if isinstance(n_basis, Mapping) else dict.fromkeys(located, n_basis)
    if unknown := sizes.keys() - family.parts.keys():
        raise ValueError(f"n_basis has {min(unknown)!r}, but the kernel's parts are {list(family.parts)}.")
    if request.centers is not None and (len(located) != 1 or family.parts[located[0]].prefix):
        raise ValueError("centers cannot say which part they are for. Use priors={'<label>.centers': ...}.")
    return sizes


def _basis_of(part: Part, basis: BasisLike) -> BasisLike:
    given = basis.parts[part.label] if isinstance(basis, SumBasis) else basis
    is_tied = isinstance(given, str) and given.lower() == "tied" and part.family.rule.has_widths
    return given if is_tied or isinstance(given, Basis) else part.family.rule.basis_type


def _anchors(request: PartsRequest, parts: list[Part], sizes: Mapping[str, int | None]) -> Values:
    """Where a product's centers start, by label, if nothing else says so. Its factors' are one set of points."""
    priors = [request.priors.get(part.prefix + CENTERS.name, "") for part in parts]
    are_held = any(not isinstance(prior, str | Distribution) for prior in priors)
    if not parts or are_held or isinstance(request.basis, Basis) or request.centers is not None:
        return {}
    X, columns = request.setting.X, sorted({j for part in parts for j in part.columns})
    count = next((sizes[part.label] for part in parts if sizes.get(part.label) is not None), None)
    if count is None and not request.kernel_given:
        count = DEFAULT_N_BASIS
    elif count is None:
        correlations = product_correlations(parts, X[some_rows(X, _SIZING_ROWS)], _HEADROOM)
        count = min(DEFAULT_N_BASIS, len(pivot_rows(correlations, _LEFT)))
    elif len(parts) == 1:
        return {}
    count = count_distinct(X[:, columns], whole_number("n_basis", count))
    points = cell_centers(X[:, columns], count, spread(X)[columns])
    return {part.label: points[:, [columns.index(j) for j in part.columns]] for part in parts}


def _series(setting: Setting, part: Part, kernel: Kernel, harmonics: int | None, priors: Priors) -> PartPrior:
    """For a periodic or a linear ``kernel``, as the user gave it."""
    X = setting.X[:, part.columns]
    held: Values = {CENTERS.name: X.mean(0, keepdim=True)}
    left_out = kernel.left_to_the_data
    if isinstance(kernel, PeriodicKernel):
        shorter = kernel.with_values(lengthscale=_HEADROOM * kernel.lengthscale.expand(X.shape[1]))
        count = count_harmonics(shorter, _LEFT) if harmonics is None else whole_number("n_basis", harmonics)
        if count > MOST_HARMONICS:
            raise ValueError(f"A periodic kernel may have at most {MOST_HARMONICS} harmonics, not {count}.")
        kernel = kernel.with_values(series_harmonics=count)
    else:
        of_the_rows = {LENGTHSCALE.name: spread(X), ORIGIN.name: X.mean(0)}
        held |= {key: value if key in left_out else getattr(kernel, key) for key, value in of_the_rows.items()}
        kernel = kernel.with_values(**{key: held[key].to(X).expand(X.shape[1]) for key in of_the_rows})
    part = part._replace(family=find_family(kernel, SeriesBasis, X, spread(X)))
    return PartPrior(setting, part, 1, SeriesBasis, {**held, **priors}, None, VARIANCE.name not in left_out)
