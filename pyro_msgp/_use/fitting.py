"""Running an estimator's inference, from checked rows to a ``Fit``."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from .._inference.convergence import judge_result, warn_not_converged
from .._inference.exact_fit import fit_exact
from .._inference.isolation import isolated
from .._inference.map import STOPPED_EARLY
from .._inference.mode import MAX_ITER
from .._inference.nuts import run_nuts
from .._inference.pilot import fit_pilot
from .._inference.posterior import Posterior
from .._inference.progress import Monitor, progress_bar
from .._inference.search import SAMPLE, SIZES, Outcome, Search, Setting
from .._inference.starts import matched_start
from .._inference.svi import run_svi
from .._inference.target import Values
from .._math.cells import count_distinct, some_rows
from .._math.kernels import GaussianKernel
from .._math.objectives import OBJECTIVES
from .._math.remoteness import measure_remoteness
from .._math.rotated_pair import MAX_TURNING, RotatedPair
from .._math.rows import Rows
from .._numpy.arguments import one_of, whole_number
from .._numpy.diagnosis import judge_optimizer
from .._numpy.tables import Names
from .._pyro.layout import DEFAULT_N_BASIS
from .._pyro.likelihoods import NOISE_FLOOR
from .._pyro.model import MultiscaleModel
from .._pyro.randomness import spawn_seeds
from .fit import Fit
from .inputs import find_device, find_dtype
from .recipe import is_exact, stand_in
from .settings import read_recipe

_OPTIONS = {
    "svi": ("guide", "batch_size", "max_iter", "num_samples", "callback", "verbose"),
    "nuts": ("num_chains", "num_samples", "num_warmup", "n_jobs", "verbose"),
}


class Fitting:
    """One call of ``fit``. ``options`` are the estimator's parameters.

    All but ``users_recipe`` and the final ``Fit`` is in the standard ``units``.
    """

    def __init__(self, options: dict[str, Any], rows: Rows, names: Names, likelihood: Any, earlier: Fit | None):
        self.options, self.dtype, device = options, find_dtype(options["dtype"]), find_device(options["device"])
        self.method = one_of("inference", options["inference"], ("map", *_OPTIONS))
        self.objective = one_of("objective", options["objective"], ("auto", *OBJECTIVES))
        self.seed, self.later_seed = rows.team.gather(spawn_seeds(options["random_state"], 2))[0]
        self.exact, self.grow = is_exact(options["basis"]), isinstance(options["n_basis"], str)
        recipe = read_recipe(options, self.method, rows, names, likelihood)
        n_basis = count_distinct(rows.X, SIZES[0]) if self.grow else options["n_basis"]
        self.users_recipe = recipe.with_centers_on_rows(rows.X, n_basis, self.seed)
        self.n_basis = n_basis if self.users_recipe is recipe else None

        self.units = self.users_recipe.units_for(rows)
        self.rows = self.units.rows(rows)
        self.sample = stand_in(self.rows, whole_number("n_basis", n_basis or DEFAULT_N_BASIS), device)
        self.recipe = self.users_recipe.in_units(self.units, self.sample.X)
        self.earlier = None if earlier is None else self.units.standard(_point(earlier, rows, names, device))
        self.options = options | {"callback": self.units.callback(options["callback"])}
        self._pilot: Values | None = None
        self.interrupted = False

    def run(self) -> Fit:
        setting = Setting("vfe" if self.exact else "evidence" if self.objective == "auto" else self.objective)
        with isolated(self.seed):
            model = self._with_turning_inputs(self.recipe.build(self.sample, self.n_basis, setting), setting)
            fit = self._optimize(model) if self.method == "map" else self._sample(model)
        _warn_unless_converged(fit.posterior)
        if self.rows.known_std is None:
            _warn_of_no_noise(model, fit.posterior, float(self.units.y.unit))
        posterior, spread = self.units.posterior(self._with_floor(fit)), self.units.x.unit * fit.spread
        return replace(fit, posterior=posterior, spread=spread, recipe=self.users_recipe)

    def _fit_pilot(self, model: MultiscaleModel, rows: Rows) -> Values:
        if self._pilot is None:
            self._pilot = fit_pilot(model, rows.alone(), self.seed)
        return self._pilot

    def _with_turning_inputs(self, model: MultiscaleModel, setting: Setting) -> MultiscaleModel:
        """Among many inputs, basis functions rotate only in those that the pilot finds to matter."""
        layout = model._layout
        if not isinstance(layout.pair, RotatedPair) or layout.kernel_given or layout.n_features <= MAX_TURNING:
            return model
        pilot = self._fit_pilot(model, self.rows)
        found = {key: pilot.get(key, layout.sites[key].start).cpu() for key in ("lengthscale", "variance")}
        found = {key: value.to(layout.device) for key, value in self.rows.team.gather(found)[0].items()}
        self.recipe = replace(self.recipe, kernel=GaussianKernel(**found))
        self.users_recipe = replace(self.users_recipe, kernel=GaussianKernel(**self.units.users(found)))
        return self.recipe.build(self.sample, layout.n_basis, setting)

    def _optimize(self, model: MultiscaleModel) -> Fit:
        max_iter = whole_number(
            "max_iter", MAX_ITER if self.options["max_iter"] is None else self.options["max_iter"]
        )
        tried: list[Outcome] = []
        with progress_bar("MAP", None, self.options["verbose"]) as bar:
            monitor = Monitor(bar, self.options["callback"])
            if self.exact:
                stage = fit_exact(model, self.rows, self._fit_pilot(model, self.rows), max_iter, monitor)
                outcome = Outcome(Setting("vfe"), stage, stage.posterior)
            else:
                build = partial(self.recipe.build, self.sample)
                search = Search(
                    build, self.rows, self.objective, self._fit_pilot, max_iter, monitor, self.seed, self.earlier
                )
                outcome, tried = search.run(model, self.grow), search.tried
        optimum = outcome.stage.optimum
        if not (optimum.converged or monitor.stopped):
            warn_not_converged(STOPPED_EARLY.format(max_iter))
        losses = np.array(optimum.losses[1:])
        attributes = _chosen(outcome, "_") | {"loss_curve_": losses, "n_iter_": len(losses)}
        attributes["log_objective_"] = outcome.stage.log_objective + self.rows.count * self.units.log_jacobian
        attributes["candidates_"] = [
            _chosen(each) | {"held_out_log_density": each.score + self.units.log_jacobian} for each in tried
        ]
        diagnosis = judge_optimizer("map", optimum.converged)
        given = outcome.posterior, model._layout.spread, diagnosis, attributes, self.dtype
        return Fit(*given, seed=self.later_seed)

    def _sample(self, model: MultiscaleModel) -> Fit:
        run = run_nuts if self.method == "nuts" else run_svi
        options = {name: self.options[name] for name in _OPTIONS[self.method] if self.options[name] is not None}
        if self.earlier is not None and len(self.earlier["centers"]) == model._layout.n_basis:
            options["init"] = matched_start(model, self.rows, self.earlier, self.seed)
        rows = self.rows.to(model._layout.device)
        result = run(model, rows.X, rows.y, rows.known_std, random_state=self.seed, **options)
        attributes: dict[str, Any] = {"objective_": model.objective, "loss_curve_": result.losses}
        attributes["width_prior_std_"] = 1.0 if model._layout.has_default_width_prior else None
        self.interrupted = result._interrupted
        attributes["n_iter_"] = result._shape[1] if self.method == "nuts" else len(result.losses)
        given = Posterior.of(result), model._layout.spread, judge_result(result), attributes, self.dtype
        return Fit(*given, self.method, result.num_chains, result._stats, result._seed)

    def _with_floor(self, fit: Fit) -> Posterior:
        posterior = fit.posterior
        # Periodic and polynomial kernels are chosen for how they extrapolate.
        if not posterior.family.kernel._decays or posterior.likelihood.has_classes:
            return posterior
        X = self.rows.X[some_rows(self.rows.X, SAMPLE // 5, self.seed)].to(fit.spread)
        widths, variance = posterior.draws["sigma"].median(0).values, self.sample.y.var(correction=0)
        return replace(posterior, remoteness=measure_remoteness(X, widths, fit.spread, variance, self.rows.team))


def _chosen(outcome: Outcome, suffix: str = "") -> dict[str, Any]:
    layout = outcome.stage.model._layout
    width_std = outcome.setting.width_std if layout.has_default_width_prior else None
    values = {"n_basis": layout.n_basis, "objective": outcome.setting.objective, "width_prior_std": width_std}
    return {name + suffix: value for name, value in values.items()}


def _point(earlier: Fit, rows: Rows, names: Names, device: torch.device) -> Values:
    """An earlier fit's one draw, or its last."""
    posterior = earlier.posterior
    if posterior.n_features != rows.X.shape[1] or (names and posterior.feature_names not in (None, names)):
        raise ValueError("warm_start needs the columns of the earlier fit, in the same order.")
    return {name: value[-1].to(device) for name, value in posterior.draws.items()}


def _warn_unless_converged(posterior: Posterior) -> None:
    """Inner products by quadrature were checked at the start, but the basis has moved since."""
    family = posterior.family
    if family.pair.is_numerical:
        span = family.span({name: value[-1] for name, value in posterior.draws.items()})
        try:
            family.pair.check(span.kernel, span.basis)
        except ValueError as error:
            warnings.warn(f"The fitted basis has an inexact prior. {error}", stacklevel=5)


def _warn_of_no_noise(model: MultiscaleModel, posterior: Posterior, unit: float) -> None:
    if "noise_std" in model._sites and "noise_std" not in model._priors:
        noise = float(posterior.draws["noise_std"].median())
        if noise < 2 * NOISE_FLOOR * float(model._y_unit):
            warnings.warn(
                f"The data look free of noise: noise_std = {unit * noise:.3g} is at its floor, "
                f"{NOISE_FLOOR:g} of the spread of y.",
                stacklevel=5,
            )
