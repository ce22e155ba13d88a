"""The one record of a fit."""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import pyro
import torch
from pyro.params.param_store import StateDict
from torch import Tensor

from .. import __version__
from .._core.isolation import isolated, stored_params
from .._core.parameter import Values
from .._core.sites import LABEL
from .._families.foreign import has_function
from .._model.function_prior import FunctionPrior, site_prefix
from .._predict.noise import NOISE
from .._predict.posterior import Posterior
from .._predict.summary import summary_html
from .._rkhs.features import WEIGHTS
from .._runtime.arviz_data import Axis, InferenceData, inference_data, labelled
from .._runtime.diagnosis import Diagnosis, judge_chains, judge_optimizer
from .._runtime.files import FilePath, write_tree
from .codec import encode, posterior_to_tree
from .density import LogDensity, is_deterministic
from .draws import complete, counted_entries, is_factor, is_kept, match_basis_functions, over_draws, replay
from .findings import at_bounds, in_basis, mirror_modes

MAX_POINTWISE = 10**8
"""The limit on draws × observations, for the groups that hold a number for each."""
PRIOR_DRAWS = 1000

_SAVED = "method", "draws", "num_chains", "losses", "converged", "engine", "stats", "seed", "params"

Groups = dict[str, dict[str, np.ndarray]]


@dataclass(eq=False, repr=False)
class Result:
    """What ``run_map``, ``run_svi`` and ``run_nuts`` return.

    Attributes:
        method: "map", "svi" or "nuts".
        samples: Site values with the draws along the first dimension, chain after chain, ready for
            ``Predictive(model, result.samples)``. MAP has one draw. The user's own deterministic sites are
            left to ``to_arviz``, since ``Predictive`` would hold them fixed.
        params: The values of the model's ``pyro.param`` sites. Pyro's parameter store does not get them.
        num_chains: 1 for MAP and SVI.
        losses: The negative log joint density (MAP) or ELBO (SVI) at each iteration; empty for NUTS.
        converged: Whether MAP or SVI met its stopping rule; None for NUTS, which ``diagnose`` judges.
        engine: "native" if the model's density ran as machine code, or "torch".
    """

    method: str
    draws: Values
    """Of every site."""
    posteriors: dict[str, Posterior]
    """By the name of each function. A ``MultiscaleModel``'s is ""."""
    num_chains: int = 1
    losses: np.ndarray = field(default_factory=lambda: np.zeros(0))
    converged: bool | None = None
    engine: str = "torch"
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
    params: Values = field(default_factory=dict)
    store: StateDict | None = None
    sites: dict[str, Any] | None = None
    """What a file keeps of the model: the names of the "latent" and "deterministic" sites, and their "axes"."""

    def __post_init__(self) -> None:
        self.samples = {name: value for name, value in self.draws.items() if name not in self._deterministic}

    def save(self, path: FilePath) -> None:
        """Write the draws and their diagnosis to one file at ``path``, which ``load`` reads.

        It holds neither the model nor its data, so its ArviZ data have only the draws and their statistics.
        """
        posteriors = {name: posterior_to_tree(posterior) for name, posterior in self.posteriors.items()}
        if lost := [
            name
            for name, tree in posteriors.items()
            if tree["likelihood"] == "own" or has_function(tree["family"].kernel)
        ]:
            warnings.warn(
                f"The function {lost[0]!r} uses code of your own, which a file does not hold. Its draws are "
                "saved, but cannot be plotted from the file.",
                stacklevel=2,
            )
        axes = {name: [(dim, list(places)) for dim, places in own] for name, own in self._axes().items()}
        fields = {name: getattr(self, name) for name in _SAVED} | {"diagnosis": self.judged()}
        fields["sites"] = {"latent": self.latent_names, "deterministic": self._deterministic, "axes": axes}
        kept = {name: tree for name, tree in posteriors.items() if name not in lost}
        write_tree(path, "model", encode({"version": __version__, "result": fields, "posteriors": kept}))

    @property
    def latent_names(self) -> list[str]:
        return list((self.sites or {}).get("latent", ()) if self.density is None else self.density.blocks)

    @property
    def _deterministic(self) -> list[str]:
        """The user's own."""
        if self.density is None:
            return (self.sites or {}).get("deterministic", [])
        return [
            name
            for name, site in self.density.sites.items()
            if is_deterministic(site) and LABEL not in site["infer"]
        ]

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
        # From (chains, draws of each) of the latent sites. It draws random numbers, and reads the parameter store.
        fields |= {"num_chains": shape[0], "seed": seed, "density": density}
        fields["store"] = stored_params(density.param_names)
        fields["params"] = {name: pyro.get_param_store()[name].detach().clone() for name in density.param_names}
        point = {name: value[0] for name, value in latent.items()}
        if method == "map" and (found := density.bound.posterior_at(point)):
            return cls(method, found[0].draws, {"": found[0]}, log_objective=found[1], **fields)
        try:
            draws = over_draws(
                density, partial(complete, density, at_mode=method == "map"), latent, math.prod(shape)
            )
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

    @cached_property
    def observed(self) -> dict[str, Tensor | None]:
        # The observed sites that count, each with ``counted_entries``.
        sites = {
            name: site for name, site in self._sites.items() if site["is_observed"] and name not in self.draws
        }
        found = {
            name: counted_entries(site)
            for name, site in sites.items()
            if is_kept(site) and not (is_deterministic(site) or is_factor(site))
        }
        return {name: kept for name, kept in found.items() if kept is None or kept.any()}

    def counted(self, name: str, values: Tensor, leading: int = 1) -> Tensor:
        # Values with the batch shape of an observed site, after some dimensions, without its masked entries.
        kept = self.observed[name]
        return values if kept is None else values[(slice(None),) * leading + (kept,)]

    def each_function(self) -> dict[str, Posterior]:
        return {
            key: each for name, posterior in self.posteriors.items() for key, each in posterior.apart(name).items()
        }

    def judged(self) -> Diagnosis:
        if self.diagnosis is None:
            self.diagnosis = self.convergence().with_findings(self.findings)
        return self.diagnosis

    def convergence(self) -> Diagnosis:
        if self.method in ("map", "svi"):
            return judge_optimizer(self.method, self.converged)
        return judge_chains(labelled(self.groups(self.draws), self._axes())[0])

    @cached_property
    def findings(self) -> Sequence[str]:
        if self.diagnosis is not None or self.density is None:
            return () if self.diagnosis is None else self.diagnosis.findings
        with isolated(self.seed, self.store), torch.no_grad():
            found = self.density.bound.findings(self.posteriors) + at_bounds(self.density, self.draws)
            for function in self._functions:
                found += in_basis(function, self.posteriors[function.name])
            return found + (
                mirror_modes(self.density, self.draws) if self.method == "nuts" and self.n_draws >= 30 else []
            )

    @torch.no_grad()
    def groups(self, draws: Values) -> Groups:
        # The ArviZ groups that need no run of the model.
        predictions = {}
        for function in self._functions:
            posterior = function.posterior(draws)
            values = posterior.each_draw(function.probes)
            predictions[function.predictions_name] = values.unflatten(0, (-1, *posterior.plates))
        observed = {name: self._observations(name).cpu().numpy().copy() for name in self.observed}
        return {
            "posterior": by_chain(self.shown(draws), self.num_chains),
            "predictions": by_chain(predictions, self.num_chains),
            "sample_stats": {name: values.copy() for name, values in self.stats.items()},
            "observed_data": observed,
        }

    def all_groups(self) -> Groups:
        # Those that it can give without a ``density``.
        return self.groups(self.draws)

    def shown(self, draws: Values) -> Values:
        # Without the sites that only serve the computation, and with each function's width deviation.
        hidden, added = set(), {}
        posteriors = self.posteriors | {function.name: function.posterior(draws) for function in self._functions}
        for name, posterior in posteriors.items():
            prefix = site_prefix(name)
            hidden |= {prefix + key for key, parameter in posterior.parameters.items() if not parameter.shown}
            added[f"{prefix}width_deviation"] = posterior.width_deviation().view(-1, *posterior.plates)
        return {name: value for name, value in draws.items() if name not in hidden} | added

    def _axes(self) -> dict[str, tuple[Axis, ...]]:
        if self.sites is not None:
            return self.sites["axes"]
        axes = {name: _plate_axes(site, self.observed.get(name)) for name, site in self._sites.items()}
        for name, posterior in self.posteriors.items():
            prefix = site_prefix(name)
            plates = axes.get(prefix + WEIGHTS.name, ()) if posterior.plates else ()
            axes |= {
                prefix + key: plates + own for key, own in posterior.axes().items() if prefix + key in self.draws
            }
            axes[f"{prefix}width_deviation"] = plates
        for function in self._functions:
            axes[function.predictions_name] = (
                *axes[function.prefix + WEIGHTS.name][:-1],
                ("row", function.probe_rows),
            )
        return axes

    def as_data(self, groups: Mapping[str, Mapping[str, np.ndarray]], findings: Sequence[str]) -> InferenceData:
        # The plots need each function's kind of kernel and basis.
        kinds = {name: posterior.family for name, posterior in self.posteriors.items()}
        if "" in kinds and self.posterior.noise_family:
            kinds[NOISE] = self.posterior.noise_family
        families = json.dumps({name: family.describe() for name, family in kinds.items()})
        attrs: dict[str, str | int] = {"inference_library": "pyro_msgp", "inference_library_version": __version__}
        attrs |= {"method": self.method, "functions": families, "findings": json.dumps(findings)}
        attrs |= {} if self.converged is None else {"converged": int(self.converged)}
        return inference_data(groups, self._axes(), attrs)

    @property
    def _functions(self) -> list[FunctionPrior]:
        return [] if self.density is None else [f for f in self.density.functions if f.name in self.posteriors]

    def _observations(self, name: str) -> Tensor:
        value, kept = self._sites[name]["value"], self.observed[name]
        return value if kept is None else value.expand(kept.shape + self._sites[name]["fn"].event_shape)[kept]

    @cached_property
    def _sites(self) -> dict[str, Any]:
        """Of one run of the whole model, at the first draw."""
        if self.density is None:
            return {}
        with isolated(self.seed, self.store), torch.no_grad():
            sites = replay(self.density, {name: value[0] for name, value in self.samples.items()})
        return {name: site | {"value": site["value"].detach().clone()} for name, site in sites.items()}

    def _repr_html_(self) -> str:
        return summary_html(f"Result of run_{self.method}", self.judged(), self.draws, self.each_function())

    def __repr__(self) -> str:
        size = f"{self.num_chains} chain(s) of {self.n_draws // self.num_chains} draw(s)"
        return f"Result({self.method!r}, {size}, sites {list(self.samples)})"


@runtime_checkable
class HoldsResult(Protocol):
    """A fitted estimator."""

    def __msgp_result__(self, with_model: bool) -> Result:
        """Its fit. That has a model to run only on request, and if the estimator has kept its rows."""


def may_be_pointwise(n_draws: int, n_observations: int) -> bool:
    """It warns if not."""
    if max(n_draws, PRIOR_DRAWS) * n_observations <= MAX_POINTWISE:
        return True
    warnings.warn(
        f"log_likelihood and the predictive groups are left out: draws × observations exceeds {MAX_POINTWISE:,}.",
        stacklevel=3,
    )
    return False


def by_chain(draws: Mapping[str, Tensor], chains: int) -> dict[str, np.ndarray]:
    return {name: value.unflatten(0, (chains, -1)).cpu().numpy().copy() for name, value in draws.items()}


def _plate_axes(site: Any, kept: Tensor | None) -> tuple[Axis, ...]:
    frames = sorted((frame for frame in site["cond_indep_stack"] if frame.vectorized), key=lambda frame: frame.dim)
    if kept is not None:
        # The entries that count, by their places among all.
        return (("_".join([*(frame.name for frame in frames), "kept"]), kept.flatten().nonzero()[:, 0].tolist()),)
    return tuple((frame.name, range(frame.size)) for frame in frames)
