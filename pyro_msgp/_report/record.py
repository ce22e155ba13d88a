"""The one record of a fit: its draws, its functions, and what its model has observed."""

import math
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyro
import torch
from pyro.params.param_store import StateDict
from torch import Tensor

from .._core.dataset import Dataset
from .._core.isolation import isolated, stored_params
from .._core.parameter import Values
from .._core.sites import LABEL
from .._density.density import LogDensity, is_deterministic
from .._density.draws import (
    complete_all,
    counted_entries,
    is_factor,
    is_kept,
    likelihood_factors,
    match_basis_functions,
    replay,
)
from .._model.function_prior import FunctionPrior
from .._predict.lasting import Lasting
from .._predict.posterior import LOG_POSTERIOR, Posterior
from .._runtime.diagnosis import HONEST_SCORES, Diagnosis, GuideTest


@dataclass(eq=False, repr=False)
class FitRecord:
    """The data of a ``Result``, from which all that it reports is made."""

    method: str
    draws: Values
    """Of every site."""
    posteriors: dict[str, Posterior]
    """By the name of each function. A ``MultiscaleModel``'s is ""."""
    num_chains: int = 1
    losses: np.ndarray = field(default_factory=lambda: np.zeros(0))
    converged: bool | None = None
    engine: str = "torch"
    guide_test: GuideTest | None = None
    interrupted: bool = False
    log_objective: float = math.nan
    """Of a collapsed MAP fit, without the priors."""
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    diagnosis: Diagnosis | None = None
    """Once it has been asked for."""
    seed: int = 0
    """For the draws that ``to_arviz`` makes."""
    density: LogDensity | None = None
    """The model, to run it again. A saved fit has none."""
    rows: Dataset | None = None
    """For a MAP fit whose background is integrated out."""
    params: Values = field(default_factory=dict)
    store: StateDict | None = None
    sites: dict[str, Any] | None = None
    """What a file keeps of the model: the names of the "latent" and "deterministic" sites, and their "axes"."""

    def __post_init__(self) -> None:
        hidden = {LOG_POSTERIOR, *self.deterministic_names}
        self.samples = {name: value for name, value in self.draws.items() if name not in hidden}
        self._lasting: dict[str, Lasting] = {}

    @classmethod
    def collect(
        cls,
        method: str,
        density: LogDensity,
        latent: Values,
        seed: int,
        shape: tuple[int, int] = (1, 1),
        **fields: Any,
    ) -> Self:
        """From (chains, draws of each) of the latent sites. It draws random numbers, and reads the parameters."""
        fields |= {"num_chains": shape[0], "seed": seed, "density": density}
        fields["store"] = stored_params(density.param_names)
        fields["params"] = {name: pyro.get_param_store()[name].detach().clone() for name in density.param_names}
        point = {name: value[0] for name, value in latent.items()}
        if method == "map" and (fitted := density.bound.posterior_at(point)):
            posterior, log_objective = fitted
            fields["rows"] = posterior.background and getattr(density.bound, "data", None)
            return cls(method, posterior.draws, {"": posterior}, log_objective=log_objective, **fields)
        try:
            draws = complete_all(density, latent, math.prod(shape), at_mode=method == "map")
            functions = [function for function in density.functions if function.is_in(draws)]
            for function in functions if method == "nuts" else ():
                draws = match_basis_functions(function, draws) if function.is_exchangeable() else draws
            result = cls(method, draws, {f.name: density.bound.posterior(f, draws) for f in functions}, **fields)
            # A model may read variables of a notebook, which will not stay as they are.
            _ = result.observed
        except Exception as error:  # Whatever a model does when it is run again, a finished run is kept.
            if not latent:
                raise
            warnings.warn(
                f"The result holds only the latent sites, since running the model on them failed: {error!r}",
                stacklevel=3,
            )
            del fields["density"]
            result = cls(method, latent, {}, **fields)
        return result

    @classmethod
    def of(cls, posterior: Posterior, method: str = "map", **fields: Any) -> Self:
        return cls(method, posterior.draws, {"": posterior}, **fields)

    @property
    def posterior(self) -> Posterior:
        return self.posteriors[""]

    def with_posterior(self, posterior: Posterior) -> Self:
        return replace(self, draws=posterior.draws, posteriors={"": posterior})

    @property
    def n_draws(self) -> int:
        return len(next(iter(self.draws.values()), [None]))

    @property
    def latent_names(self) -> list[str]:
        return list((self.sites or {}).get("latent", ()) if self.density is None else self.density.blocks)

    @property
    def deterministic_names(self) -> list[str]:
        """The user's own."""
        if self.density is None:
            return (self.sites or {}).get("deterministic", [])
        return [
            name
            for name, site in self.density.sites.items()
            if is_deterministic(site) and LABEL not in site["infer"]
        ]

    def function(self, name: str | None) -> Posterior:
        functions = self.each_function()
        return functions[choose_function(name, functions)]

    def each_function(self) -> dict[str, Posterior]:
        return {key: each for name, posterior in self.named.items() for key, each in posterior.apart(name).items()}

    def lasting(self, name: str) -> Lasting:
        if name not in self._lasting:
            self._lasting[name] = Lasting.of(self.function(name), self.num_chains)
        return self._lasting[name]

    @property
    def named(self) -> dict[str, Posterior]:
        """With the likelihood's further functions, which an estimator keeps inside its one posterior."""
        return (self.posterior.further_functions if "" in self.posteriors else {}) | self.posteriors

    @property
    def varying(self) -> dict[str, Posterior]:
        return {name: posterior for name, posterior in self.named.items() if posterior.varies}

    @property
    def functions(self) -> list[FunctionPrior]:
        return [] if self.density is None else [f for f in self.density.functions if f.name in self.named]

    @property
    def against_leaving_out(self) -> str | None:
        """Why leave-one-out scores from its draws would flatter it, if they would."""
        if self.params:
            reason = "Its pyro.param sites were fitted to every row"
        elif self.method == "map" and (self.density is None or self.density.blocks):
            reason = "A MAP fit's centers, widths and noise were fitted to every row"
        elif self.method == "svi" and not (self.guide_test and self.guide_test.passed):
            reason = "The guide has not been shown to be close to the posterior"
        else:
            return None
        return f"{reason}, so LOO would flatter it. {HONEST_SCORES}"

    @cached_property
    def observed(self) -> dict[str, Tensor | None]:
        """The observed sites that count, each with ``counted_entries``."""
        sites = {
            name: site for name, site in self.traced.items() if site["is_observed"] and name not in self.draws
        }
        scored = [name for name, site in sites.items() if is_kept(site) and not is_deterministic(site)]
        factors = likelihood_factors(self.traced)
        entries = {
            name: counted_entries(sites[name]) for name in scored if name in factors or not is_factor(sites[name])
        }
        return {name: kept for name, kept in entries.items() if kept is None or kept.any()}

    @cached_property
    def observations(self) -> Values:
        """The values of those that are no factors, without their masked entries."""
        return {name: self._observations(name) for name in self.observed if not is_factor(self.traced[name])}

    @property
    def n_observations(self) -> int:
        factors = self.observed.keys() - self.observations.keys()
        sizes = [self.traced[name]["fn"].batch_shape.numel() for name in factors]
        return sum(sizes) + sum(values.numel() for values in self.observations.values())

    def counted(self, name: str, values: Tensor, leading: int = 1) -> Tensor:
        """Values with the batch shape of an observed site, after some dimensions, without its masked entries."""
        kept = self.observed[name]
        return values if kept is None else values[(slice(None),) * leading + (kept,)]

    def _observations(self, name: str) -> Tensor:
        value, kept = self.traced[name]["value"], self.observed[name]
        return value if kept is None else value.expand(kept.shape + self.traced[name]["fn"].event_shape)[kept]

    @cached_property
    def traced(self) -> dict[str, Any]:
        """Of one run of the whole model, at the first draw."""
        if self.density is None:
            return {}
        with isolated(self.seed, self.store), torch.no_grad():
            sites = replay(self.density, {name: value[0] for name, value in self.samples.items()})
        return {name: site | {"value": site["value"].detach().clone()} for name, site in sites.items()}


def choose_function(name: str | None, names: Collection[str]) -> str:
    if not names:
        raise ValueError("This fit holds no MultiscaleFunction or MultiscaleModel.")
    if name is None and (len(names) == 1 or "" in names):
        return min(names)
    if name is None or name not in names:
        raise ValueError(f"Say which function: name must be one of {list(names)}; got {name!r}.")
    return name
