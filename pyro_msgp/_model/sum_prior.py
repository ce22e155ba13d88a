"""The sites of a function whose kernel is a sum of products: a ``FunctionPrior`` for each factor."""

import copy
from collections.abc import Mapping
from typing import Any, Self

from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Distribution

from .._core.cells import cell_centers, count_distinct, pivot_rows, some_rows
from .._core.parameter import Priors, Values, with_prefix, without_prefix
from .._core.sites import Site
from .._families.catalog import as_sum, find_family
from .._families.periodic import PeriodicKernel
from .._families.series import MOST_HARMONICS, ORIGIN, count_harmonics
from .._families.sums import SumBasis, SumFamily
from .._rkhs.basis import CENTERS, Basis, BasisLike
from .._rkhs.features import WEIGHTS
from .._rkhs.kernel import LENGTHSCALE, VARIANCE, Kernel, KernelLike
from .._runtime.checks import Names, whole_number
from .auto_prior import AutoPrior, is_auto
from .function_prior import DEFAULT_N_BASIS, MAX_BASIS, FunctionPrior, Sizes

_HEADROOM, _LEFT = 0.7, 1e-4
"""By default a basis carries all but this share of its kernel, at a lengthscale that is so much shorter."""


def function_prior(
    name: str, X: Tensor, names: Names, n_basis: Sizes, kernel: str | KernelLike, *others: Any, **options: Any
) -> FunctionPrior:
    """Of whichever kind the kernel and the ``trend`` call for."""
    is_sum = as_sum(kernel, options.get("trend", "constant"), X, names) is not None
    if is_sum and is_auto(n_basis):
        raise ValueError(
            "Sampling the number of basis functions needs one plain kernel, and no trend. In a model of your own, "
            "add several functions; or give n_basis a number."
        )
    kind = AutoPrior if is_auto(n_basis) else FunctionPrior
    return (SumPrior if is_sum else kind)(name, X, names, n_basis, kernel, *others, **options)


class SumPrior(FunctionPrior):
    family: SumFamily
    parts: dict[str, FunctionPrior]

    @property
    def needs_lengthscales(self) -> bool:
        return False

    @property
    def may_place_centers(self) -> bool:
        return False

    @property
    def placed(self) -> list[tuple[str, list[int], FunctionPrior]]:
        family = self.family
        return [(family.prefix(label), family.columns(label), self.parts[label]) for label in family.located]

    def scale_to(self, size: Tensor) -> None:
        for part in self.parts.values():
            part.scale_to(size)
        self._collect()

    def with_width_prior(self, std: float) -> Self:
        changed = copy.copy(self)
        changed.parts = {label: part.with_width_prior(std) for label, part in self.parts.items()}
        changed._collect()
        return changed

    def filled(self, values: Mapping[str, Tensor]) -> Values:
        found = super().filled(values)
        for label, part in self.parts.items():
            found |= with_prefix(part.widths.held(), self.family.prefix(label))
        return found

    def is_exchangeable(self) -> bool:
        return False

    def _take_sites(self, sites: dict[str, Site]) -> None:
        self.sites, self.parts = sites, {label: copy.copy(part) for label, part in self.parts.items()}
        for label, part in self.parts.items():
            part._take_sites({key: sites[self.family.prefix(label) + key] for key in part.sites})
        self._collect()

    def _held(self) -> Values:
        return {}

    def _sample_values(self) -> Values:
        found: Values = {}
        for label, part in self.parts.items():
            found |= with_prefix(part._sample_values(), self.family.prefix(label))
        return found

    def _build(
        self,
        X: Tensor,
        n_basis: Sizes,
        kernel: str | KernelLike,
        basis: BasisLike,
        centers: ArrayLike | None,
        trend: str,
    ) -> None:
        whole = as_sum(kernel, trend, X, self.feature_names)
        family = find_family(kernel, basis, X, self.spread, trend, self.feature_names)
        assert whole is not None
        assert isinstance(family, SumFamily)
        self.family, self.parts, self.cell = family, {}, self.spread
        exchangeable = isinstance(self.priors.get(CENTERS.name), str) and self.priors.pop(CENTERS.name)
        self._check_keys()
        sizes: dict[str, Any] = (
            dict(n_basis) if isinstance(n_basis, Mapping) else dict.fromkeys(family.located, n_basis)
        )
        if unknown := sizes.keys() - family.parts.keys():
            raise ValueError(f"n_basis has {min(unknown)!r}, but the kernel's parts are {list(family.parts)}.")
        if centers is not None and (family.is_structured or not family.located):
            raise ValueError("centers cannot say which part they are for. Use priors={'<label>.centers': ...}.")

        for product in family.kernel._products:
            located = [label for label in product if label in family.located]
            anchors = self._anchors(X, located, sizes, basis, centers)
            for label in product:
                own, rows = whole._factors[label], X[:, family.columns(label)]
                keys = set(family.parts[label].prior_keys) - {WEIGHTS.name}
                priors = {k: v for k, v in without_prefix(self.priors, family.prefix(label)).items() if k in keys}
                if label != (located or product)[0]:
                    # One variance is enough for a product.
                    priors.setdefault(VARIANCE.name, own.variance)
                if label not in located:
                    self.parts[label] = self._series(label, rows, own, sizes.get(label), priors)
                    continue
                priors = ({CENTERS.name: exchangeable} if exchangeable else {}) | priors
                named, kind = kernel if isinstance(kernel, str) else own, self._basis_of(label, basis)
                part = self._part(label, rows, sizes.get(label), named, kind, priors, anchors.get(label, centers))
                # Factors that moved their centers each on its own would no longer meet.
                part.centers_given &= label not in anchors or len(anchors) > 1
                self.parts[label] = part
            if len({self.parts[label].n_basis for label in located}) > 1:
                raise ValueError(f"The factors {located} need the same number of centers.")

        parts = {label: self.parts[label].family for label in family.parts}
        self.family, self.centers_given = SumFamily.of(family.kernel, parts, self.n_features), False
        self._collect()
        self.n_basis = max(span.stop for span in self.family.spans(self.filled({})).values())
        if self.n_basis > MAX_BASIS:
            raise ValueError(
                f"This kernel needs {self.n_basis:,} basis functions, and the limit is {MAX_BASIS:,}. Lower "
                "n_basis, or put a periodic kernel on fewer columns: its terms multiply over them."
            )

    def _basis_of(self, label: str, basis: BasisLike) -> BasisLike:
        given, rule = basis.parts[label] if isinstance(basis, SumBasis) else basis, self.family.rules[label]
        is_tied = isinstance(given, str) and given.lower() == "tied" and rule.has_widths
        return given if is_tied or isinstance(given, Basis) else rule.basis_type

    def _anchors(
        self, X: Tensor, labels: list[str], sizes: Mapping[str, int | None], basis: BasisLike, centers: object
    ) -> Values:
        """Where a product's centers start, if nothing else says so. Its factors' are one set of points."""
        family = self.family
        keys = [family.prefix(label) + CENTERS.name for label in labels]
        held = any(not isinstance(self.priors.get(key, ""), str | Distribution) for key in keys)
        if not labels or held or isinstance(basis, Basis) or centers is not None:
            return {}
        columns = sorted({j for label in labels for j in family.columns(label)})
        count = next((sizes[label] for label in labels if sizes.get(label) is not None), None)
        if count is None and not self.kernel_given:
            count = DEFAULT_N_BASIS
        elif count is None:
            rows = X[some_rows(X, 1000)]
            count = min(DEFAULT_N_BASIS, len(pivot_rows(self.correlations(labels, {}, rows, _HEADROOM), _LEFT)))
        elif len(labels) == 1:
            return {}
        count = count_distinct(X[:, columns], whole_number("n_basis", count))
        points = cell_centers(X[:, columns], count, self.spread[columns])
        return {label: points[:, [columns.index(j) for j in family.columns(label)]] for label in labels}

    def correlations(self, labels: list[str], values: Values, rows: Tensor, headroom: float) -> Tensor:
        """Among the rows, under the product of these factors with their lengthscales times ``headroom``."""
        total, kernel = rows.new_ones(()), self.family.with_kernel(values).kernel
        for label in labels:
            own = kernel._factors[label]
            covariance = own.with_values(lengthscale=headroom * own.lengthscale)(kernel._read(label, rows))
            total = total * covariance / covariance.diagonal().mean()
        return total

    def _series(
        self, label: str, X: Tensor, kernel: Kernel, harmonics: int | None, priors: Priors
    ) -> FunctionPrior:
        held: Values = {CENTERS.name: X.mean(0, keepdim=True)}
        left_out = getattr(kernel, "_left_out", ())
        if isinstance(kernel, PeriodicKernel):
            shorter = kernel.with_values(lengthscale=_HEADROOM * kernel.lengthscale.expand(X.shape[1]))
            count = count_harmonics(shorter, _LEFT) if harmonics is None else whole_number("n_basis", harmonics)
            if count > MOST_HARMONICS:
                raise ValueError(f"A periodic kernel may have at most {MOST_HARMONICS} harmonics, not {count}.")
            kernel = kernel.with_values(_harmonics=count)
        else:
            found = {LENGTHSCALE.name: self.spread[self.family.columns(label)], ORIGIN.name: X.mean(0)}
            held |= {key: value if key in left_out else getattr(kernel, key) for key, value in found.items()}
            kernel = kernel.with_values(**{key: held[key].to(X).expand(X.shape[1]) for key in found})
        part = self._part(label, X, 1, kernel, self.family.rules[label].basis_type, {**held, **priors}, None)
        part.kernel_given = VARIANCE.name not in left_out
        return part

    def _part(self, label: str, X: Tensor, *settings: Any) -> FunctionPrior:
        names = self.feature_names and tuple(self.feature_names[j] for j in self.family.columns(label))
        name = (self.prefix + self.family.prefix(label)).removesuffix(".")
        return FunctionPrior(name, X, names, *settings, part_of=self)

    def _collect(self) -> None:
        for label, part in self.parts.items():
            self.sites = self.sites | with_prefix(part.sites, self.family.prefix(label))
        self.widths = self.parts[(self.family.located or list(self.parts))[0]].widths
