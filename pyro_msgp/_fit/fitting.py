"""The way of one fit, from a ``Spec`` and checked rows to a ``Fit``."""

import warnings
from dataclasses import replace

import torch

from .._core.dataset import Dataset
from .._core.isolation import isolated
from .._core.units import extent_of
from .._model.part_prior import DEFAULT_N_BASIS
from .._predict.changing import in_users_units
from .._predict.posterior import Posterior
from .._report.result import Result
from .._rkhs.kernel import Kernel
from .._runtime.checks import whole_number
from .finishing import needs_floor, on_constant_columns, warn_of_limits, with_floor
from .new_groups import for_new_groups
from .plan import Plan
from .recipe import Fit
from .spec import Spec
from .stages import run_stage
from .varying import with_varying_noise

_CPU = torch.device("cpu")
_GROUPS_UNUSED = (
    "groups had no effect, since no rows were held out, so the error bars may be too narrow for new groups. They "
    "need at least five groups, one process and enough time. SVI and the samplers also need Gaussian noise "
    "that is fitted."
)


def fit(spec: Spec, data: Dataset) -> Fit:
    """Standardize the data, run the stages, and go back to the user's units."""
    units = spec.config.units_for(data, spec.background if isinstance(spec.background, Kernel) else None)
    standard = units.standard_data(data)
    most = whole_number("n_basis", spec.n_basis if isinstance(spec.n_basis, int) else DEFAULT_N_BASIS)
    # Jumps run on the CPU.
    sample = standard.stand_in(most, _CPU if spec.method == "jump" else spec.device)
    with isolated(spec.seed):
        plan = Plan(spec, spec.config, spec.config.in_units(units, data), spec.n_basis, units, sample)
        plan, stage = _run_stages(plan.settled(standard).warm_started(), standard)
        diagnosis = stage.result.judged().with_remarks(on_constant_columns(standard, units))
        posterior = stage.posterior
        if spec.grouped and not stage.candidates:
            posterior = _for_new_groups(plan, stage.result, standard)
    if spec.method == "jump":
        posterior, sample = posterior.to(spec.device), sample.to(spec.device)
    warn_of_limits(plan.model, posterior, standard, units)
    if needs_floor(posterior, stage.choice):
        posterior = with_floor(posterior, standard, sample, spec.seed)
    posterior = replace(
        in_users_units(posterior, units),
        extent=extent_of(data.X),
        encoding=data.encoding,
        known_variance=_common_variance(data.known_std),
    )
    result = replace(
        stage.result.with_posterior(posterior), density=None, diagnosis=diagnosis, seed=spec.later_seed
    )
    return replace(stage, result=result, config=plan.config)


def _run_stages(plan: Plan, data: Dataset) -> tuple[Plan, Fit]:
    """The fit, with the plan of its model. That has constant noise if no other was found."""
    if plan.spec.method == "map" and plan.config.noise == "varying":
        return with_varying_noise(plan, data)
    return plan, run_stage(plan, data)


def _for_new_groups(plan: Plan, result: Result, data: Dataset) -> Posterior:
    def refit(kept: Dataset) -> Posterior:
        return _run_stages(replace(plan, is_fold=True), kept)[1].posterior

    if not result.interrupted:
        widened = for_new_groups(plan.model, result.posterior, data, refit, plan.spec.seed, plan.spec.deadline)
        if widened is not None:
            return widened
    warnings.warn(_GROUPS_UNUSED, stacklevel=6)
    return result.posterior


def _common_variance(known_std: torch.Tensor | None) -> float:
    return 0.0 if known_std is None or known_std.min() < known_std.max() else float(known_std[0]) ** 2
