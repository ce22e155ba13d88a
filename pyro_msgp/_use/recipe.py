"""From an estimator's settings to its models."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from .._inference.search import SAMPLE, Setting
from .._inference.units import Scale, Units
from .._math.basis import Basis
from .._math.cells import cell_centers, count_distinct, some_rows
from .._math.rows import Rows
from .._math.tensors import as_rows
from .._numpy.arguments import one_of, whole_number
from .._numpy.tables import Names
from .._pyro.layout import DEFAULT_N_BASIS, MAX_BASIS
from .._pyro.likelihoods import find_likelihood
from .._pyro.model import MultiscaleModel
from .inputs import is_small


@dataclass(frozen=True)
class Recipe:
    """The arguments of ``MultiscaleModel`` that are the same for every stage of a fit."""

    kernel: Any
    basis: Any
    likelihood: Any
    priors: dict[str, Any]
    centers: Any
    collapsed: bool | None
    feature_names: Names

    def build(self, rows: Rows, n_basis: int | None, setting: Setting) -> MultiscaleModel:
        """``rows`` set the scaling and the default priors."""
        arguments = {name: value for name, value in vars(self).items() if name != "priors"}
        model = MultiscaleModel(
            rows.X, n_basis, y=rows.y, priors=self.priors, objective=setting.objective, **arguments
        )
        if model._layout.has_default_width_prior:
            model._layout.set_width_prior(dist.Normal(rows.X.new_tensor(0.0), setting.width_std))
        return model

    def with_centers_on_rows(self, X: Tensor, n_basis: int | None, seed: int) -> "Recipe":
        """The forerunners of the method: ``basis="exact"``, and ``centers="subset"``."""
        exact = is_exact(self.basis)
        if not exact and not isinstance(self.centers, str):
            return self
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
        return replace(self, basis=basis, centers=None, priors=self.priors | {"centers": distinct})

    def units_for(self, rows: Rows) -> Units:
        """Standard ones, except where a setting is given in the user's, or the rows are too many to copy."""
        if not is_small(rows):
            return Units()
        named, centers, scales = isinstance(self.kernel, str), self.priors.get("centers", ""), {}
        if not (isinstance(self.basis, Basis) or isinstance(centers, Distribution)):
            if named and isinstance(centers, str) and self.priors.keys().isdisjoint(["lengthscale", "sigma"]):
                scales["x"] = Scale.of(rows.X)
            elif named or self.kernel._is_stationary:
                scales["x"] = Scale.shifting(rows.X)
        in_units_of_y = self.priors.keys() & {"intercept", "noise_std", "variance", "weights"}
        if named and not in_units_of_y and find_likelihood(self.likelihood).link == "identity":
            scales["y"] = Scale.of(rows.y)
        return Units(**scales)

    def in_units(self, units: Units, X: Tensor) -> "Recipe":
        """For the standard rows ``X``."""

        def moved(centers: Any) -> Any:
            if centers is None or isinstance(centers, str | Distribution):
                return centers
            return units.x.standard(as_rows(centers, X.shape[1], self.feature_names, "centers").detach().to(X))

        if units.x is Units.x:
            return self
        priors = {key: moved(value) if key == "centers" else value for key, value in self.priors.items()}
        return replace(self, centers=moved(self.centers), priors=priors)


def is_exact(basis: Any) -> bool:
    return isinstance(basis, str) and basis.lower() == "exact"


def stand_in(rows: Rows, n_basis: int, device: torch.device) -> Rows:
    """A few rows with the spread of all, from which every process builds the same model."""
    local = (rows if len(rows) <= 2 * SAMPLE else rows[some_rows(rows.X, 2 * SAMPLE)]).to(device)
    if rows.team.size == 1:
        return local
    table, share = torch.cat([local.X, local.y[:, None]], 1), len(rows) / rows.count
    mean = rows.team.total(share * table.mean(0))
    std = rows.team.total(share * (table - mean).square().mean(0)).sqrt()
    # Only the means of clusters leave the process, in proportion to its rows.
    count = count_distinct(table, max(2, round(2 * n_basis * share) + 1))
    clusters = cell_centers(table, count, torch.where(std > 0, std, 1.0))
    pooled = torch.cat(rows.team.gather(clusters.cpu())).to(device)
    pooled = mean + ((pooled - pooled.mean(0)) * (std / pooled.std(0, correction=0))).nan_to_num(0, 0, 0)
    return Rows(pooled[:, :-1], pooled[:, -1])
