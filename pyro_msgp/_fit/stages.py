"""One stage of a fit: a search by MAP, or one run of a sampler or a guide."""

import time
from dataclasses import replace

from .._core.dataset import Dataset
from .._infer.map import STOPPED_EARLY
from .._infer.nuts import run_nuts
from .._infer.progress import progress_bar, warn_not_converged
from .._infer.starts import continued_starts
from .._infer.svi import run_svi
from .._model.auto_prior import AutoPrior
from .._model.greedy import match_priors
from .._report.result import Result
from .._rkhs.kernel import Kernel
from .jumps import FREE, Sizing, suits_jumps
from .plan import Plan
from .policy import fit_default
from .recipe import Choice, Fit
from .search import Candidate, Search
from .task import LeftOut, Task


def run_stage(plan: Plan, data: Dataset) -> Fit:
    spec, objective = plan.spec, plan.spec.objective
    if objective == "auto" and plan.is_structured:
        # Only under a bound are the parts those of the GP, and do they go on beyond the data.
        objective = "tight" if plan.model.collapsed or plan.model.is_gaussian else "evidence"
    if spec.method != "map":
        return _sample(plan, objective, data)
    return _optimize(
        plan, Search(plan.build, data, objective, spec.max_iter, spec.seed, spec.grouped, plan.pilot, plan.earlier)
    )


def _optimize(plan: Plan, search: Search) -> Fit:
    spec = plan.spec
    given = spec.background if isinstance(spec.background, Kernel) else None
    task = Task(search, plan.build, plan.model, given, spec.given_size, spec.n_jobs, spec.has_own_bases)
    with progress_bar("MAP", None, spec.verbose) as bar:
        search.monitor = plan.monitor(bar)
        fit = _by_default(plan, task) if spec.background else _bases_alone(plan, task)
    search.monitor.warn_if_late()
    if not (fit.result.converged or search.monitor.stopped):
        warn_not_converged(STOPPED_EARLY.format(search.max_iter))
    return replace(fit, log_objective=fit.result.log_objective + search.data.mass * plan.units.log_jacobian)


def _by_default(plan: Plan, task: Task) -> Fit:
    winner, trials = fit_default(task)

    def choice_of(left_out: LeftOut) -> Choice:
        rmse, log_density = left_out.means(task.places.weight)
        return replace(
            _choice(plan, FREE),
            by_default=True,
            rmse=rmse and rmse * float(plan.units.y.unit),
            log_density=log_density + plan.units.log_jacobian,
        )

    listed = [
        _listed(choice_of(each.left_out), each.n_basis, name=each.name, chosen=each is winner) for each in trials
    ]
    result, left_out, how = winner.finish()
    return Fit(result, plan.config, replace(choice_of(left_out), rotated=winner.rotates, held_out=how), listed)


def _bases_alone(plan: Plan, task: Task) -> Fit:
    candidate, result = _search_bases(plan, task)
    choice, listed = _choice(plan, candidate), []
    for each, n_basis, score in task.search.tried:
        scored = replace(_choice(plan, each), log_density=score + plan.units.log_jacobian)
        listed.append(_listed(scored, n_basis))
        if (scored.objective, scored.width_std, n_basis) == (
            choice.objective,
            choice.width_std,
            result.posterior.n_basis,
        ):
            choice = scored
    return Fit(result, plan.config, choice, listed)


def _search_bases(plan: Plan, task: Task) -> tuple[Candidate, Result]:
    spec, model, search = plan.spec, plan.model, task.search
    grow = spec.grows and model.is_plain
    if spec.is_exact:
        candidate, result = search.run_exact(model)
    else:
        is_open = grow or (spec.asked_size is None and not plan.has_earlier_of_its_size)
        if is_open and suits_jumps(model, search) and (jumps := (sizing := Sizing.of(task)).sample()):
            return FREE, sizing.one_basis(jumps, must_be_calm=grow)
        candidate, result = search.run(model, grow)
    if result.posterior.n_basis != model.function.n_basis:
        model = search.build(result.posterior.n_basis)
    return candidate, search.judged(model.variant(*candidate), result)


def _choice(plan: Plan, candidate: Candidate) -> Choice:
    return Choice(candidate.objective, candidate.width_std if plan.model.function.widths.is_default else None)


def _listed(choice: Choice, n_basis: int, **more: object) -> dict[str, object]:
    """An entry of ``candidates_``."""
    entry = {"n_basis": n_basis, "objective": choice.objective, "width_prior_std": choice.width_std, **more}
    if choice.rmse is not None:
        entry["held_out_rmse"] = choice.rmse
    return entry | {"held_out_log_density": choice.log_density}


def _sample(plan: Plan, objective: str, data: Dataset) -> Fit:
    spec, options = plan.spec, dict(plan.spec.options)
    candidate = Candidate("vfe" if spec.is_exact else objective.replace("auto", "evidence"))
    model, data = plan.model.variant(*candidate), data.to(plan.model.function.device)
    part = model.function.sole_part
    if plan.earlier is not None and (part is None or plan.has_earlier_of_its_size):
        starts = continued_starts(model, data, plan.earlier, spec.seed)
        options["init"] = starts if part is None else match_priors(part, starts[0])
    if spec.method == "svi":
        monitor = plan.monitor(None)
        result = run_svi(model, *data.as_arguments(), random_state=spec.seed, callback=monitor, **options)
        monitor.warn_if_late()
    else:
        if plan.is_fold:
            options["num_chains"] = 1
            if "time_limit" in options:
                options["time_limit"] = max(1e-3, spec.deadline - time.monotonic())
        result = run_nuts(model, *data.as_arguments(), random_state=spec.seed, **options)
    if isinstance(model.function, AutoPrior):
        return Fit(result, plan.config, Choice(candidate.objective, most_basis=model.function.most))
    return Fit(result, plan.config, _choice(plan, candidate))
