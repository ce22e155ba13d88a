"""The one record of a fit."""

import json
import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol, Self, runtime_checkable

import numpy as np
import pyro
import torch
from numpy.typing import ArrayLike
from pyro.params.param_store import StateDict
from torch import Tensor

from .. import __version__
from .._core.cells import some_rows
from .._core.dataset import Dataset
from .._core.isolation import isolated, stored_params
from .._core.parameter import Values, with_prefix
from .._core.sites import LABEL
from .._core.units import extent_of
from .._families.foreign import has_function
from .._families.sums import SumFamily
from .._model.auto_prior import AutoPrior
from .._model.function_prior import FunctionPrior, site_prefix
from .._model.residual import INPUT_RANGE
from .._predict.curve_features import Link, feature_tables
from .._predict.draw_tables import summary_html
from .._predict.lasting import PRESENT, Lasting, along_basis
from .._predict.local_scale import local_lengthscale_draws, median_and_spread
from .._predict.posterior import LOG_POSTERIOR, N_BASIS, Posterior
from .._rkhs.features import WEIGHTS
from .._runtime.arviz_data import EVERY_BASIS, Axis, InferenceData, inference_data, labelled
from .._runtime.diagnosis import HONEST_SCORES, LOCAL_SCALE, Diagnosis, GuideTest, judge_chains, judge_optimizer
from .._runtime.files import FilePath, write_tree
from .._runtime.listed import Listed
from .codec import encode, posterior_to_tree
from .density import LogDensity, is_deterministic
from .draws import (
    complete,
    counted_entries,
    is_factor,
    is_kept,
    likelihood_factors,
    match_basis_functions,
    over_draws,
    replay,
)
from .findings import (
    at_bounds,
    at_the_most,
    funnels,
    held_at_a_point,
    in_basis,
    in_other_units,
    in_quadrature,
    mirror_modes,
    remarks_on,
)

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_POINTWISE = 10**8
"""The limit on draws × observations, for the groups that hold a number for each."""
PRIOR_DRAWS = 1000
_SCALE_PROBES = 12

_SAVED = "method", "draws", "num_chains", "losses", "converged", "engine", "guide_test", "stats", "seed", "params"

Groups = dict[str, dict[str, np.ndarray]]


@dataclass(eq=False, repr=False)
class Result(Listed):
    """What ``run_map``, ``run_svi`` and ``run_nuts`` return.

    Attributes:
        method: "map", "svi", "nuts", or "jump" where a number of basis functions was sampled too.
        samples: Site values with the draws along the first dimension, chain after chain, ready for
            ``Predictive(model, result.samples)``. MAP has one draw. The user's own deterministic sites are
            left to ``to_arviz``, since ``Predictive`` would hold them fixed.
        params: The values of the model's ``pyro.param`` sites. Pyro's parameter store does not get them, so
            predict with ``Predictive(pyro.poutine.substitute(model, result.params), result.samples)``.
        num_chains: 1 for MAP and SVI.
        losses: The negative log joint density (MAP) or ELBO (SVI) at each iteration; empty for NUTS.
        converged: Whether MAP or SVI met its stopping rule; None for NUTS, which ``diagnose`` judges.
        engine: "native" if the model's density ran as machine code, or "torch".
        pareto_k: For SVI: the tail shape of the guide's importance ratios. If the guide passed its test, the
            draws were corrected by them.
        stats: For NUTS and jumps: the sampler's statistics, each (chains, draws).
        interrupted: Whether you stopped the run, so that it has fewer draws than you asked for.
    """

    _documented = (
        *("method", "samples", "params", "num_chains", "losses", "converged", "engine", "pareto_k", "stats"),
        *("interrupted", "basis_table", "feature_table", "local_lengthscale", "save"),
    )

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
    """In place of the model, for a fit with a background."""
    params: Values = field(default_factory=dict)
    store: StateDict | None = None
    sites: dict[str, Any] | None = None
    """What a file keeps of the model: the names of the "latent" and "deterministic" sites, and their "axes"."""

    def __post_init__(self) -> None:
        hidden = {LOG_POSTERIOR, *self._deterministic}
        self.samples = {name: value for name, value in self.draws.items() if name not in hidden}
        self._lasting: dict[str, Lasting] = {}

    @property
    def pareto_k(self) -> float | None:
        return None if self.guide_test is None else self.guide_test.pareto_k

    def basis_table(self, name: str | None = None, min_probability: float = 0.5) -> "DataFrame":
        """A row for each basis function that lasts across the draws, of the function with this ``name``.

        Where their number was sampled, those are the ones found again in a share of at least ``min_probability``
        of the draws. That share is the column "probability". The others are medians over those draws, in your
        units: "center"; "sigma", a variance, with its 90% interval; the same as a standard deviation, "width", and
        as a full width at half maximum, "fwhm"; and "height". Each has a "_std", half its central 68% interval.
        With several inputs or outputs, their names follow in brackets. "r_hat" is the worst of the row.

        These are building blocks, on the scale that the table names, such as that of the log rate. For how wide a
        feature of the curve is, see ``feature_table``.
        """
        from pandas import concat

        _check_probability(min_probability)
        posterior = self.function(name)
        if isinstance(posterior.family, SumFamily):
            parts = {
                prefix.rstrip("."): Lasting.of(part, self.num_chains).table()
                for prefix, _, part in posterior.parts()
            }
            if not parts:
                raise ValueError("No part of this kernel has basis functions with centers.")
            table = concat(parts, names=["part"])
        else:
            table = Lasting.of(posterior, self.num_chains, min_probability).table()
        return table.rename_axis(columns=f"on the scale of {self._scale_of(name)}")

    def feature_table(
        self,
        X: ArrayLike | None = None,
        *,
        name: str | None = None,
        link: Link | None = None,
        min_probability: float = 0.5,
        return_draws: bool = False,
    ) -> Any:
        """For one input: a row for each peak and dip of the whole curve of the function with this ``name``.

        They are found in each draw, and listed if they are in a share of at least ``min_probability`` of the
        draws, which is the column "probability". "height" is above the curve around the feature, and negative for
        a dip. "fwhm" is the full width at half of that, "center" is the place of the top, and "area" lies between
        the curve and the level that the height is measured from. Each is a median, and has a "_std", half its
        central 68% interval, and a 90% interval. With several outputs, the index begins with those.

        ``link`` takes the draws of f, a tensor (draws, n), to the scale of the response, as ``torch.exp`` does. A
        ``MultiscaleModel`` needs none. The range is that of the training rows, or of ``X`` (n, 1).
        ``return_draws`` adds a second table, with the four values in each draw, indexed by feature and draw.
        """
        _check_probability(min_probability)
        posterior = self.function(name)
        if posterior.n_features != 1:
            raise ValueError(f"feature_table is for one input, and the function has {posterior.n_features}.")
        extent = posterior.extent if X is None else extent_of(posterior.read(X))
        if extent is None or not extent[0] < extent[1]:
            raise ValueError("feature_table needs a range to look in. Pass X, with at least two different values.")
        table, draws = feature_tables(posterior, extent, link, min_probability)
        function = choose_function(name, self.each_function())
        scale = "the response" if link or not function else repr(function)
        table = table.rename_axis(columns=f"on the scale of {scale}")
        return (table, draws) if return_draws else table

    def _scale_of(self, name: str | None) -> str:
        """What the values of a function are, in words."""
        function = choose_function(name, self.each_function())
        return repr(function) if function else self.posterior.likelihood.function_scale_name

    def local_lengthscale(self, X: ArrayLike, name: str | None = None, return_std: bool = False) -> Any:
        """How far the function with this ``name`` runs along each input before it bends, near the rows ``X``.

        It is an array (n, d) of posterior medians. ``return_std`` adds half their central 68% intervals.
        """
        posterior = self.function(name)
        found = median_and_spread(posterior, posterior.read(X).detach()).cpu().numpy()
        return tuple(found) if return_std else found[0]

    def function(self, name: str | None) -> Posterior:
        functions = self.each_function()
        return functions[choose_function(name, functions)]

    def lasting(self, name: str) -> Lasting:
        if name not in self._lasting:
            self._lasting[name] = Lasting.of(self.function(name), self.num_chains)
        return self._lasting[name]

    def save(self, path: FilePath) -> None:
        """Write the draws and their diagnosis to one file at ``path``, which ``load`` reads.

        It holds neither the model nor its data, so its ArviZ data have only the draws and their statistics. For
        the rest, pass those again: ``to_arviz(result, X, y, model=model)``.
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
        scored = [name for name, site in sites.items() if is_kept(site) and not is_deterministic(site)]
        factors = likelihood_factors(self._sites)
        found = {
            name: counted_entries(sites[name]) for name in scored if name in factors or not is_factor(sites[name])
        }
        return {name: kept for name, kept in found.items() if kept is None or kept.any()}

    @cached_property
    def observations(self) -> Values:
        # The values of those that are no factors, without their masked entries.
        return {name: self._observations(name) for name in self.observed if not is_factor(self._sites[name])}

    @property
    def n_observations(self) -> int:
        factors = self.observed.keys() - self.observations.keys()
        sizes = [self._sites[name]["fn"].batch_shape.numel() for name in factors]
        return sum(sizes) + sum(values.numel() for values in self.observations.values())

    def counted(self, name: str, values: Tensor, leading: int = 1) -> Tensor:
        # Values with the batch shape of an observed site, after some dimensions, without its masked entries.
        kept = self.observed[name]
        return values if kept is None else values[(slice(None),) * leading + (kept,)]

    def each_function(self) -> dict[str, Posterior]:
        return {
            key: each for name, posterior in self._named.items() for key, each in posterior.apart(name).items()
        }

    @property
    def _named(self) -> dict[str, Posterior]:
        """With the likelihood's further functions, which an estimator keeps inside its one posterior."""
        return (self.posterior.further_functions if "" in self.posteriors else {}) | self.posteriors

    @property
    def _varying(self) -> dict[str, Posterior]:
        return {name: posterior for name, posterior in self._named.items() if posterior.varies}

    @property
    def _unchecked(self) -> list[str]:
        """Where basis functions come and go, a function is judged by its values, its local scale and their
        number."""
        return [
            site_prefix(name) + key
            for name, posterior in self._varying.items()
            for key in (*posterior.family.parameters, PRESENT)
        ]

    def judged(self) -> Diagnosis:
        if self.diagnosis is None:
            self.diagnosis = self.convergence().with_findings(self.findings).with_remarks(self.remarks)
        return self.diagnosis

    def convergence(self) -> Diagnosis:
        if self.method in ("map", "svi"):
            return judge_optimizer(self.method, self.converged, self.guide_test)
        groups = self.groups(self.draws, self.shown(self.draws, lasting=False))
        return judge_chains(labelled(groups, self._axes(lasting=False))[0], self._unchecked)

    @cached_property
    def findings(self) -> Sequence[str]:
        if self.diagnosis is not None or self.density is None:
            return () if self.diagnosis is None else self.diagnosis.findings
        with isolated(self.seed, self.store), torch.no_grad():
            found = self.density.bound.findings(self.posteriors) + at_bounds(self.density, self.draws)
            for function in self._functions:
                posterior = self._named[function.name]
                found += in_quadrature(function, posterior)
                if isinstance(function, AutoPrior):
                    found += at_the_most(posterior.used.sum(1), function.most, function.way_to_more)
                    continue
                found += in_basis(function, posterior)
                found += [] if self._varying else in_other_units(self.density, function, posterior, self.draws)
            found += funnels(self.density, self.draws, self.stats)
            found += held_at_a_point(self.density, self.draws) if self.method == "svi" else []
            return found + (
                mirror_modes(self.density, self.draws) if self.method == "nuts" and self.n_draws >= 30 else []
            )

    @cached_property
    def remarks(self) -> Sequence[str]:
        return [] if self.density is None else remarks_on(self.density, self.draws)

    @torch.no_grad()
    def groups(self, draws: Values, shown: Values | None = None) -> Groups:
        # The ArviZ groups that need no run of the model.
        predictions = {}
        for function in self._functions:
            posterior = function.posterior(draws)
            values = posterior.each_draw(function.probes)
            predictions[function.predictions_name] = values.unflatten(0, (-1, *posterior.plates))
            if posterior.varies:
                few = function.probes[some_rows(function.probes, _SCALE_PROBES)]
                predictions[function.prefix + LOCAL_SCALE] = local_lengthscale_draws(posterior, few)
        observed = {name: values.cpu().numpy().copy() for name, values in self.observations.items()}
        # Every basis function of every draw, one after another, from which the plots rebuild the function.
        every = {
            f"{site_prefix(name)}every_{key}": posterior.draws[key].movedim(dim, 1)[posterior.used].cpu().numpy()
            for name, posterior in self._varying.items()
            for key, dim in along_basis(posterior).items()
        }
        return {
            "posterior": by_chain(self.shown(draws) if shown is None else shown, self.num_chains),
            "predictions": by_chain(predictions, self.num_chains),
            "sample_stats": {name: values.copy() for name, values in self.stats.items()},
            "observed_data": observed,
            EVERY_BASIS: every,
        }

    def shown(self, draws: Values, lasting: bool = True) -> Values:
        # Without the sites that only serve the computation, and with each function's width deviation. Where the
        # number of basis functions varies, it has the ``lasting`` ones of its own draws, or none.
        hidden, added = {LOG_POSTERIOR}, {}
        posteriors = self._named | {function.name: function.posterior(draws) for function in self._functions}
        for name, posterior in posteriors.items():
            prefix = site_prefix(name)
            hidden.add(prefix + INPUT_RANGE)
            hidden |= {prefix + key for key, parameter in posterior.parameters.items() if not parameter.shown}
            if not posterior.varies:
                if name in self.posteriors or name in [function.name for function in self._functions]:
                    added[f"{prefix}width_deviation"] = posterior.width_deviation().view(-1, *posterior.plates)
                continue
            hidden |= {prefix + key for key in along_basis(posterior)}
            added[prefix + N_BASIS] = draws[prefix + N_BASIS].long()
            if lasting and (found := self.lasting(name)).present.size:
                own = {key: found.posterior.draws[key] for key in along_basis(posterior)}
                added |= with_prefix(own | {PRESENT: torch.from_numpy(found.present).long()}, prefix)
        if "" in self.posteriors and (background := self.posterior.background):
            count, kernel = len(draws[WEIGHTS.name]), background.kernel
            own = {p.name: kernel.get_params()[p.name] for p in kernel._declared() if p.shown}
            added |= {f"background.{name}": value.expand(count, *value.shape) for name, value in own.items()}
        return {name: value for name, value in draws.items() if name not in hidden and value.numel()} | added

    def _axes(self, lasting: bool = True) -> dict[str, tuple[Axis, ...]]:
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
            own = posterior.background.kernel.get_params() if posterior.background else {}
            for p in posterior.background.kernel._declared() if posterior.background else ():
                if p.axes == ("feature",) and own[p.name].numel() == posterior.n_features:
                    axes[f"background.{p.name}"] = (
                        ("feature", posterior.feature_names or range(posterior.n_features)),
                    )
        for function in self._functions:
            axes[function.predictions_name] = (
                *axes[function.prefix + WEIGHTS.name][:-1],
                ("row", function.probe_rows),
            )
            few = [function.probe_rows[k] for k in some_rows(function.probes, _SCALE_PROBES).tolist()]
            features = "feature", function.feature_names or range(function.n_features)
            if function.is_auto:
                axes[function.prefix + LOCAL_SCALE] = ("scale_row", few), features
        for name in self._varying if lasting else ():
            found, prefix = self.lasting(name).posterior, site_prefix(name)
            axes |= {prefix + key: own for key, own in found.axes().items() if key in along_basis(found)}
            axes[prefix + PRESENT] = (("basis", range(found.n_basis)),)
        return axes

    def as_data(self, groups: Mapping[str, Mapping[str, np.ndarray]], findings: Sequence[str]) -> InferenceData:
        # The plots need each function's kind of kernel and basis.
        families = json.dumps({name: posterior.family.describe() for name, posterior in self._named.items()})
        attrs: dict[str, str | float] = {
            "inference_library": "pyro_msgp",
            "inference_library_version": __version__,
        }
        attrs |= {"method": self.method, "functions": families, "findings": json.dumps(findings)}
        attrs |= {"remarks": json.dumps(self.remarks), "unchecked": json.dumps(self._unchecked)}
        attrs |= {} if self.converged is None else {"converged": int(self.converged)}
        if self.guide_test is not None:
            attrs |= {"pareto_k": self.guide_test.pareto_k, "guide_test": json.dumps(asdict(self.guide_test))}
        attrs |= {"no_log_likelihood": reason} if (reason := self.against_leaving_out) else {}
        return inference_data(groups, self._axes(), attrs)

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

    @property
    def _functions(self) -> list[FunctionPrior]:
        return [] if self.density is None else [f for f in self.density.functions if f.name in self._named]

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


def _check_probability(min_probability: float) -> None:
    if not 0 < min_probability <= 1:
        raise ValueError(f"min_probability must be above 0 and at most 1; got {min_probability!r}.")


def choose_function(name: str | None, names: Collection[str]) -> str:
    if not names:
        raise ValueError("This fit holds no MultiscaleFunction or MultiscaleModel.")
    if name is None and (len(names) == 1 or "" in names):
        return min(names)
    if name is None or name not in names:
        raise ValueError(f"Say which function: name must be one of {list(names)}; got {name!r}.")
    return name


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
