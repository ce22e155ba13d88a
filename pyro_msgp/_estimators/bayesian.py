"""What the regressor and the classifier share: the way of one fit, and back from it to a model for ArviZ."""

import time
import warnings
from dataclasses import replace
from functools import partial
from typing import Any, Self, cast

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._core.cells import count_distinct
from .._core.dataset import Dataset, read_dataset, with_repeats_grouped
from .._core.inputs import Device, find_device, find_dtype, warn_of_sentinels
from .._core.isolation import RandomState, isolated, spawn_seeds
from .._core.parameter import Priors, Values
from .._core.sites import check_keys
from .._core.units import Units, extent_of
from .._density.density import LogDensity
from .._families.rotated import RotatedRule
from .._families.sums import SumFamily
from .._files.codec import find_missing
from .._fit.config import is_exact
from .._fit.finishing import on_constant_columns, warn_of_limits, with_floor
from .._fit.jumps import FREE, Sizing, suits_jumps
from .._fit.new_groups import for_new_groups
from .._fit.plan import Plan
from .._fit.policy import fit_default
from .._fit.search import FEWEST_ROWS, Candidate, Search
from .._fit.task import Task, Trial
from .._fit.varying import VaryingNoise
from .._infer.bound import bind
from .._infer.fits import to_arviz
from .._infer.map import MAX_ITER, STOPPED_EARLY
from .._infer.nuts import run_nuts
from .._infer.progress import Callback, Monitor, deadline_after, progress_bar, warn_not_converged
from .._infer.starts import continued_starts
from .._infer.svi import run_svi
from .._model.auto_prior import MAX_INPUTS
from .._model.function_prior import DEFAULT_N_BASIS, Sizes
from .._model.greedy import match_priors
from .._model.model import MultiscaleModel
from .._model.sum_prior import SumPrior
from .._objectives.gaussian_noise import OBJECTIVES
from .._objectives.likelihoods import NOISE, NOISE_FLOOR, NOISE_STD, Likelihood, LikelihoodLike, find_likelihood
from .._predict.changing import in_users_units
from .._predict.effects import TYPICAL_ROWS
from .._predict.posterior import N_BASIS, Posterior
from .._report.describing import NO_SCORES, Scores, scores_by_leaving_out, scores_of_the_search
from .._report.result import Result
from .._rkhs.basis import Basis, BasisLike
from .._rkhs.features import WEIGHTS
from .._rkhs.kernel import Kernel, KernelLike
from .._runtime.arviz_data import InferenceData
from .._runtime.checks import one_of, whole_number
from .._runtime.diagnosis import Diagnosis
from .base import Estimator, keep_fit
from .settings import configure, find_background, jump_limit

_OPTIONS = {
    "svi": ("guide", "batch_size", "max_iter", "num_samples", "verbose"),
    "nuts": (
        "num_chains",
        "num_samples",
        "num_warmup",
        "target_accept",
        "engine",
        "time_limit",
        "n_jobs",
        "verbose",
    ),
}
_OPTIONS["jump"] = _OPTIONS["nuts"]
_CPU = torch.device("cpu")
_GROUPS_UNUSED = (
    "groups had no effect, since no rows were held out, so the error bars may be too narrow for new groups. They "
    "need at least five groups, one process and enough time. SVI and the samplers also need Gaussian noise "
    "that is fitted."
)


class BayesianEstimator(Estimator):
    def __init__(
        self,
        n_basis: Sizes | str = None,
        *,
        basis: BasisLike = "axis",
        kernel: str | KernelLike = "gaussian",
        objective: str = "auto",
        inference: str = "map",
        trend: str = "constant",
        priors: Priors | None = None,
        centers: ArrayLike | None = None,
        guide: str | type = "auto",
        batch_size: int | None = None,
        max_iter: int | None = None,
        num_chains: int = 4,
        num_samples: int | None = None,
        num_warmup: int | None = None,
        target_accept: float | None = None,
        engine: str = "auto",
        time_limit: float | None = None,
        warm_start: bool = False,
        callback: Callback | None = None,
        device: Device = "cpu",
        dtype: object = "float64",
        n_jobs: int | None = None,
        random_state: RandomState = None,
        verbose: bool | None = None,
    ) -> None:
        self._keep_settings(locals())

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_rebuilt": None, "_quick": None}

    def __msgp_result__(self, with_model: bool) -> Result:
        result = super().__msgp_result__(with_model)
        if not with_model or self._data is None:
            return result
        self._rebuilt: Result = self._rebuilt or self._with_model(self._data)
        return self._rebuilt

    def to_arviz(
        self,
        X: ArrayLike | None = None,
        y: ArrayLike | None = None,
        known_std: ArrayLike | None = None,
        *,
        exposure: ArrayLike | None = None,
    ) -> InferenceData:
        """The posterior as ArviZ data; see ``pyro_msgp.to_arviz``.

        A model that was loaded or updated, or fitted to over a million numbers, does not keep its rows. Unless
        ``X``, ``y`` and any ``known_std`` or ``exposure`` are given as to ``fit``, it has only ``posterior`` and
        ``sample_stats``.
        """
        if X is None and y is None:
            return to_arviz(self.__msgp_result__(True))
        if X is None or y is None:
            raise ValueError("to_arviz needs both X and y, or neither.")
        data = self._read_rows(X, y, known_std, exposure)
        return to_arviz(self._with_model(self._completed(data, self._posterior())))

    @torch.inference_mode(False)
    def feature_table(
        self, X: ArrayLike | None = None, *, min_probability: float = 0.5, return_draws: bool = False
    ) -> Any:
        """For one input: a row for each peak and dip of the whole curve, on the scale of the response.

        That is the mean of y, a rate or a probability. See ``Result.feature_table`` for the columns, and for
        ``X``, ``min_probability`` and ``return_draws``.
        """
        return self.__msgp_result__(False).feature_table(
            X, name="", min_probability=min_probability, return_draws=return_draws
        )

    def diagnose(self) -> Diagnosis:
        """Whether the fit can be trusted, as a ``Diagnosis``; see ``pyro_msgp.diagnose``."""
        return self.__msgp_result__(False).judged()

    def _fit(
        self,
        data: Dataset,
        likelihood: LikelihoodLike,
        noise: str,
        started: float | None = None,
        **attributes: object,
    ) -> Self:
        """The way of one fit, from checked rows. ``time_limit`` counts from when it ``started``, by default
        now."""
        method, dtype = one_of("inference", self.inference, ("map", *_OPTIONS)), find_dtype(self.dtype)
        if method == "nuts" and isinstance(self.n_basis, str):
            method = "jump"
        seed, later_seed = data.agreed(spawn_seeds(self.random_state, 2), data.X.device)
        deadline, background = (
            deadline_after(self.time_limit, started),
            find_background(self, method, data, likelihood),
        )
        grouped, data = data.groups is not None, _rows_that_count(data, find_likelihood(likelihood), background)
        config, n_basis = configure(self, method, data, likelihood, noise, seed)

        units = config.units_for(data, background if isinstance(background, Kernel) else None)
        standard = units.standard_data(data)
        most = n_basis if isinstance(n_basis, int) else DEFAULT_N_BASIS
        device = find_device(self.device)
        sample = standard.stand_in(whole_number("n_basis", most), _CPU if method == "jump" else device)

        with isolated(seed):
            plan = Plan(
                method,
                config,
                config.in_units(units, data),
                n_basis,
                units,
                sample,
                grouped,
                seed,
                background,
                deadline,
            )
            plan = plan.settled(standard)
            if method != "jump" and (earlier := self._earlier(plan.model, units)):
                plan = replace(plan, earlier=earlier)
            plan, result, reported = self._by_any_method(plan, standard)
            config, model, diagnosis = (
                plan.config,
                plan.model,
                result.judged().with_remarks(on_constant_columns(standard, units)),
            )
            if grouped and not reported.get("candidates_"):
                result = self._for_new_groups(plan, result, standard)

        if method == "jump":
            result, sample = result.with_posterior(result.posterior.to(device)), sample.to(device)
        warn_of_limits(model, result.posterior, standard, units)
        posterior = in_users_units(with_floor(result.posterior, standard, sample, seed), units)
        posterior = replace(
            posterior,
            extent=extent_of(data.X),
            encoding=data.encoding,
            known_variance=_common_variance(data.known_std),
        )
        result = replace(result.with_posterior(posterior), density=None, diagnosis=diagnosis, seed=later_seed)
        attributes |= reported | {"n_groups_": data.n_groups, "noise_": config.noise}
        rows = replace(data) if data.is_small else None
        few = data.few(TYPICAL_ROWS, 0, _CPU).X.clone()
        keep_fit(
            self, lambda holder: holder._publish(result, attributes, dtype, config, rows, few), result.interrupted
        )
        return self

    def _own_scores(self) -> Scores:
        if self._result.method == "map":
            return scores_of_the_search(self)
        if self._data is None or self._result.against_leaving_out:
            return NO_SCORES
        if "log_likelihood" not in (data := self.to_arviz()):
            return NO_SCORES
        (terms,) = data["log_likelihood"].data_vars.values()
        return scores_by_leaving_out(terms.values.reshape(-1, terms.shape[-1]))

    def _by_any_method(self, plan: Plan, data: Dataset) -> tuple[Plan, Result, dict[str, object]]:
        if plan.method == "map" and plan.config.noise == "varying":
            return self._with_varying_noise(plan, data)
        return plan, *self._run(plan, data)

    def _run(self, plan: Plan, data: Dataset) -> tuple[Result, dict[str, object]]:
        objective = self._objective()
        if objective == "auto" and plan.is_structured:
            # Only under a bound are the parts those of the GP, and do they go on beyond the data.
            objective = "tight" if plan.model.collapsed or plan.model.is_gaussian else "evidence"
        if plan.method != "map":
            return self._sample(plan, objective, data)
        search = Search(
            plan.build, data, objective, self._max_iter(), plan.seed, plan.grouped, plan.pilot, plan.earlier
        )
        return self._optimize(plan, search)

    def _for_new_groups(self, plan: Plan, result: Result, data: Dataset) -> Result:
        def refit(kept: Dataset) -> Posterior:
            return self._by_any_method(replace(plan, is_fold=True), kept)[1].posterior

        widened = None
        if not result.interrupted:
            widened = for_new_groups(plan.model, result.posterior, data, refit, plan.seed, plan.deadline)
        if widened is None:
            warnings.warn(_GROUPS_UNUSED, stacklevel=4)
        return result if widened is None else result.with_posterior(widened)

    def _with_varying_noise(self, plan: Plan, data: Dataset) -> tuple[Plan, Result, dict[str, object]]:
        constant = plan.with_noise("constant")
        first = last = self._run(constant, data)
        negligible = {NOISE_STD.name: NOISE_FLOOR * plan.model.size}

        # A size that the fit chose is chosen again, since it depends on the noise.
        few_inputs = plan.model.function.n_features <= MAX_INPUTS
        chosen = bool(plan.background) or (few_inputs and isinstance(self.n_basis, str | None))
        afresh = chosen and (plan.earlier is None or bool(plan.background))

        def width_std() -> float:
            return cast(float, last[1]["width_prior_std_"] or 1.0)

        def refit(rows: Dataset, before: Posterior) -> Posterior:
            nonlocal last
            if afresh:
                last = self._run(constant.holding(negligible), rows)
                return last[0].posterior
            again = constant.going_on_from(before).holding(negligible)
            search = Search(again.build, rows, before.objective, self._max_iter(), plan.seed)
            result = search.go_on(again.model.variant(before.objective, width_std()), before.draw(0))
            last = replace(result, losses=last[0].losses, converged=last[0].converged), last[1]
            return result.posterior

        priors = plan.standard.priors
        found = VaryingNoise(data, plan.sample, priors, plan.seed).fit(first[0].posterior, refit)
        if found is None or not found.further:
            return constant, *first
        if plan.background:
            return (
                plan.with_noise("varying", found.further_functions[NOISE].n_basis),
                replace(last[0].with_posterior(found), diagnosis=last[0].judged()),
                last[1],
            )
        plan = plan.going_on_from(found).with_noise("varying", found.further_functions[NOISE].n_basis)
        model = plan.model.variant(found.objective, width_std())
        density = LogDensity.of(bind(model, (data,), {}), model.latent_only(found.draw(0)))
        return plan, replace(last[0].with_posterior(found), density=density), last[1]

    def _objective(self) -> str:
        return one_of("objective", self.objective, ("auto", *OBJECTIVES))

    def _max_iter(self) -> int:
        return whole_number("max_iter", MAX_ITER if self.max_iter is None else self.max_iter)

    def _earlier(self, model: MultiscaleModel, units: Units) -> Values | None:
        """For a warm start: the earlier fit's one draw, or its last, in standard units."""
        if not (self.warm_start and hasattr(self, "_result")):
            return None
        posterior, function = self._result.posterior, model.function
        renamed = function.feature_names and posterior.feature_names not in (None, function.feature_names)
        if posterior.n_features != function.n_features or renamed:
            raise ValueError("warm_start needs the columns of the earlier fit, in the same order.")
        if not posterior.n_basis:
            return None
        values = {name: value.to(function.device) for name, value in posterior.labelled().draw(-1).items()}
        return units.standard(values, posterior.parameters)

    def _optimize(self, plan: Plan, search: Search) -> tuple[Result, dict[str, object]]:
        model, units, encoding = plan.model, plan.units, search.data.encoding
        given = plan.background if isinstance(plan.background, Kernel) else None
        n_basis = self.n_basis if isinstance(self.n_basis, int) else None
        task = Task(search, plan.build, given, n_basis, encoding.levels if encoding else (), self.n_jobs)
        candidate, tried = FREE, list[Trial]()
        with progress_bar("MAP", None, self.verbose) as bar:
            search.monitor = Monitor(
                bar, self.callback, partial(units.users, declared=model.parameters), plan.deadline
            )
            if plan.background:
                result, winner, tried = fit_default(task)
            else:
                candidate, result = self._bases_alone(plan, task)
        search.monitor.warn_if_late()
        if not (result.converged or search.monitor.stopped):
            warn_not_converged(STOPPED_EARLY.format(search.max_iter))

        def chosen(candidate: Candidate, n_basis: int) -> dict[str, object]:
            width_std = candidate.width_std if model.function.widths.is_default else None
            return {"n_basis": n_basis, "objective": candidate.objective, "width_prior_std": width_std}

        attributes = {f"{name}_": value for name, value in chosen(candidate, result.posterior.n_basis).items()}
        attributes |= {"loss_curve_": result.losses, "n_iter_": len(result.losses)}
        attributes["log_objective_"] = result.log_objective + search.data.mass * units.log_jacobian
        attributes["candidates_"] = [
            chosen(each, size) | {"held_out_log_density": score + units.log_jacobian}
            for each, size, score in search.tried
        ] + [
            chosen(FREE, trial.n_basis)
            | {"name": trial.name, "chosen": trial is winner, "held_out_rmse": trial.rmse * float(units.y.unit)}
            | {"held_out_log_density": trial.log_density + units.log_jacobian}
            for trial in tried
        ]
        return result, attributes

    def _goes_on(self, plan: Plan) -> bool:
        """Whether a warm start has an earlier basis of this size to go on from."""
        return plan.earlier is not None and _size_of(plan.earlier) == plan.model.function.n_basis

    def _bases_alone(self, plan: Plan, task: Task) -> tuple[Candidate, Result]:
        model, search = plan.model, task.search
        grow = isinstance(self.n_basis, str) and model.is_plain
        if is_exact(self.basis):
            candidate, result = search.run_exact(model)
        else:
            is_open = grow or (self.n_basis is None and not self._goes_on(plan))
            if is_open and suits_jumps(model, search) and (jumps := (sizing := Sizing.of(task)).sample()):
                return FREE, sizing.one_basis(jumps, must_be_calm=grow)
            candidate, result = search.run(model, grow)
        m = result.posterior.n_basis
        return candidate, search.judged(
            (model if m == model.function.n_basis else search.build(m)).variant(*candidate), result
        )

    def _sample(self, plan: Plan, objective: str, data: Dataset) -> tuple[Result, dict[str, object]]:
        method, earlier, units, seed = plan.method, plan.earlier, plan.units, plan.seed
        objective = "vfe" if is_exact(self.basis) else objective.replace("auto", "evidence")
        model, data = plan.model.variant(objective, 1.0), data.to(plan.model.function.device)
        options = self._options(method)
        if method == "svi":
            options["callback"] = Monitor(
                None, self.callback, partial(units.users, declared=model.parameters), plan.deadline
            )
        elif plan.is_fold:
            options |= {
                "num_chains": 1,
                "time_limit": self.time_limit and max(1e-3, plan.deadline - time.monotonic()),
            }
        if earlier is not None and (
            _size_of(earlier) == model.function.n_basis or isinstance(model.function, SumPrior)
        ):
            starts = continued_starts(model, data, earlier, seed)
            options["init"] = (
                starts if isinstance(model.function, SumPrior) else match_priors(model.function, starts[0])
            )
        run = run_svi if method == "svi" else run_nuts
        result = run(model, *data.as_arguments(), random_state=seed, **options)
        if method == "svi":
            options["callback"].warn_if_late()
        attributes: dict[str, object] = {"objective_": objective, "loss_curve_": result.losses}
        attributes["width_prior_std_"] = 1.0 if model.function.widths.is_default and method != "jump" else None
        attributes["n_iter_"] = len(result.losses) if method == "svi" else result.n_draws // result.num_chains
        return result, attributes

    def _options(self, method: str) -> dict[str, Any]:
        return {name: value for name in _OPTIONS[method] if (value := getattr(self, name)) is not None}

    def _with_model(self, data: Dataset) -> Result:
        """The fit, with the model on these rows in the user's units."""
        result, config = self._result, self._config
        posterior, device = result.posterior, result.posterior.spread.device
        data, m = data.to(device), posterior.n_basis
        if posterior.background is not None:
            return replace(result, rows=data)
        if isinstance(posterior.family.rule, RotatedRule) and not isinstance(config.basis, Basis):
            # The default may have chosen it.
            config = replace(
                config,
                basis="rotated",
                kernel=posterior.family.kernel_at(posterior.draw(0))
                if isinstance(config.kernel, str) and posterior.family.rule.turning
                else config.kernel,
            )
        if missing := find_missing(config.priors):
            raise ValueError(
                f"The file could not hold the prior {missing[0].description}. Use load(path, priors=...)."
            )
        if posterior.varies:
            # Files before format 4 have the prior of that number among the settings alone.
            given = {key: value for key, value in check_keys(self.priors).items() if key == N_BASIS}
            config, limit = replace(config, priors=given | config.priors), jump_limit(self.n_basis)
            with isolated(result.seed):
                model = config.build(data.stand_in(1, device), limit)
                return replace(result, density=LogDensity.of(bind(model, data.as_arguments(), {})))
        sizes = posterior.family.sizes(posterior.draws) if isinstance(posterior.family, SumFamily) else m
        if config.centers is None and sizes is m and count_distinct(data.X, m) < m:
            raise ValueError(f"to_arviz needs the training rows, of which at least {m} are distinct.")
        with isolated(result.seed):
            model = config.build(data.stand_in(m, device), sizes).variant(
                posterior.objective, self.width_prior_std_ or 1.0
            )
            if model.function.weight_shape != posterior.weights.shape[1:]:
                raise ValueError("to_arviz needs the training rows, with every class among them.")
            bound = bind(model, data.as_arguments(), {})
            return replace(result, density=LogDensity.of(bound, model.latent_only(posterior.draw(0))))

    def _read_rows(
        self,
        X: ArrayLike,
        y: ArrayLike,
        known_std: ArrayLike | None,
        exposure: ArrayLike | None = None,
        skip_empty: bool = True,
    ) -> Dataset:
        posterior = self._posterior()
        data = read_dataset(
            self._read_with_gaps(X, check=False),
            self._encode(y),
            posterior.feature_names,
            known_std,
            exposure=exposure,
            skip_empty=skip_empty,
            encoding=None if isinstance(X, Tensor) else posterior.encoding,
        )
        posterior.likelihood.check(data.y)
        posterior.likelihood.check_known_std(known_std)
        posterior.likelihood.check_exposure(exposure)
        return data

    def _encode(self, y: ArrayLike) -> ArrayLike:
        return y


def _rows_that_count(data: Dataset, likelihood: Likelihood, has_background: object) -> Dataset:
    data = data if data.weight is None or data.weight.all() else data[data.weight > 0]
    if likelihood.name in ("gaussian", "poisson") and data.exposure is None:
        warn_of_sentinels(data.y[:, None], "y")
    # A background has a place for repeats.
    return data if has_background else with_repeats_grouped(data, likelihood.link == "identity", FEWEST_ROWS)


def _common_variance(known_std: torch.Tensor | None) -> float:
    return 0.0 if known_std is None or known_std.min() < known_std.max() else float(known_std[0]) ** 2


def _size_of(draw: Values) -> int | None:
    return draw[WEIGHTS.name].shape[-1] if WEIGHTS.name in draw else None
