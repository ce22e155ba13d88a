"""From an estimator's settings to its model."""

import warnings
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Distribution

from .._core.cells import some_rows
from .._core.dataset import SAMPLE, Dataset
from .._core.parameter import Parameter
from .._core.units import Scale, Units, spread
from .._families.catalog import Extras, find_family, is_single
from .._model.model import MultiscaleModel
from .._model.part_prior import DEFAULT_N_BASIS, MAX_BASIS, Sizes
from .._objectives.likelihoods import NOISE, LikelihoodLike, find_likelihood
from .._predict.further import further_parameters
from .._rkhs.basis import CENTERS, Basis, BasisLike
from .._rkhs.family import Family
from .._rkhs.kernel import Kernel
from .._runtime.checks import Names, one_of, whole_number


@dataclass(frozen=True)
class ModelConfig:
    """The arguments of ``MultiscaleModel`` that are the same for every candidate of a fit."""

    kernel: str | Kernel
    basis: BasisLike
    likelihood: LikelihoodLike
    priors: dict[str, Distribution | ArrayLike]
    centers: ArrayLike | None
    collapsed: bool | None
    feature_names: Names
    trend: str = "constant"
    noise: str = "constant"
    n_noise_basis: int | None = None
    background: str | Kernel | None = None
    """Of every model. A default fit, whose candidates differ in that, has none here."""
    kriged: bool = False

    @property
    def extras(self) -> Extras:
        return Extras(self.trend, None if self.kriged else self.background)

    def build(self, data: Dataset, n_basis: Sizes) -> MultiscaleModel:
        """``data`` set the scaling and the default priors."""
        return MultiscaleModel(data.X, n_basis, y=data.y, exposure=data.exposure, **vars(self))

    def family(self, data: Dataset) -> Family:
        return find_family(self.kernel, self.basis, data.X, spread(data.X), self.extras, self.feature_names)

    def parameters(self, data: Dataset) -> dict[str, Parameter]:
        """All that ``priors`` may speak of."""
        noise = further_parameters({NOISE: find_family("gaussian", "axis", data.X, spread(data.X))})
        return (
            self.family(data).parameters | noise | {p.name: p for p in find_likelihood(self.likelihood).parameters}
        )

    def with_centers_on_rows(self, X: Tensor, n_basis: Sizes, seed: int) -> "ModelConfig":
        """The forerunners of the method: ``basis="exact"``, and ``centers="subset"``."""
        exact = is_exact(self.basis)
        if not exact and not isinstance(self.centers, str):
            return self
        if not is_single(self.kernel, self.extras):
            raise ValueError(
                "basis='exact' and centers='subset' take one plain kernel. For a sum, the default basis stands "
                "for the exact GP."
            )
        if exact and len(X) > MAX_BASIS:
            raise ValueError(
                f"basis='exact' takes at most {MAX_BASIS:,} rows, not {len(X):,}. Use a sparse basis."
            )
        distinct = torch.from_numpy(np.unique(X[some_rows(X, SAMPLE, seed)].cpu().numpy(), axis=0))
        if not exact:
            one_of("centers", self.centers, ["subset"])
            count = whole_number("n_basis", DEFAULT_N_BASIS if n_basis is None else n_basis)
            if count > len(distinct):
                warnings.warn(f"X has only {len(distinct)} distinct row(s) to put centers on.", stacklevel=4)
            distinct = distinct[some_rows(distinct, count, seed)]
        basis = "kernel" if exact else self.basis
        return replace(self, basis=basis, centers=None, priors=self.priors | {CENTERS.name: distinct})

    def units_for(self, data: Dataset, background: Kernel | None = None) -> Units:
        """Standard ones, except where a setting is given in the user's, or the rows are too many to copy."""
        if not data.is_small:
            return Units()
        background = self.background if self.kriged and isinstance(self.background, Kernel) else background
        named, likelihood = isinstance(self.kernel, str) and background is None, find_likelihood(self.likelihood)
        named = named and not isinstance(self.background, Kernel)
        family, declared = self.family(data), self.parameters(data).values()
        settings = {p.name: p.prior for p in declared if isinstance(p.prior, Distribution)} | self.priors
        given = [p for p in declared if not isinstance(settings.get(p.name, ""), str)]
        placed = any(p.location and p.x_power and isinstance(settings[p.name], Distribution) for p in given)
        units = Units()
        if not (placed or isinstance(self.basis, Basis)):
            if named and not any(p.x_power for p in given):
                units = Units(Scale.of(data.X))
            elif family.is_stationary and (background is None or background.known_stationary):
                units = Units(Scale.shifting(data.X))
        if named and likelihood.link == "identity" and not any(p.y_power for p in given):
            units = replace(units, y=Scale.of(data.y))
        return units

    def in_units(self, units: Units, data: Dataset) -> "ModelConfig":
        """Positions are all that ``units_for`` leaves to convert."""
        if units.x is Units.x:
            return self
        declared = self.parameters(data)
        positions = [
            name
            for name, p in declared.items()
            if p.location and p.x_power and not isinstance(self.priors.get(name, ""), str)
        ]
        priors = self.priors | {
            name: units.standard_points(
                cast(ArrayLike, self.priors[name]), data, name, getattr(declared[name], "columns", None)
            )
            for name in positions
        }
        centers = None if self.centers is None else units.standard_points(self.centers, data, CENTERS.name)
        return replace(self, centers=centers, priors=priors)


def is_exact(basis: object) -> bool:
    return isinstance(basis, str) and basis.lower() == "exact"
