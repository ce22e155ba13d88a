"""MAP fits of a ``MultiscaleModel`` to checked rows: the stages of which an estimator's fit is made."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyro
import torch
from torch import Tensor

from .._math.rows import Rows
from .._pyro.function import sample_function
from .._pyro.model import MultiscaleModel
from .lbfgs import NOT_FINITE, Optimum, best_trial, minimize, resume
from .posterior import Posterior
from .progress import Monitor
from .target import Call, Target, Values, sample_sites


@dataclass(frozen=True)
class Stage:
    model: MultiscaleModel
    posterior: Posterior
    log_objective: float
    optimum: Optimum

    @property
    def values(self) -> Values:
        return {name: value[0] for name, value in self.posterior.draws.items()}


def default_tol(n_latent: int, n_rows: int) -> float:
    """A parameter gains about half a nat by fitting noise alone, so slow gains across many are overfitting.

    With very many rows the limit is patience: a thousandth of a nat a row changes the error by a thousandth.
    """
    return max(0.01 * n_latent, 1e-3 * n_rows if n_rows > 20_000 else 0)


def possible_targets(call: Call, starts: Sequence[Values]) -> list[Target]:
    """A proposed basis may be impossible, as when a grid cannot resolve it. The priors' medians come last."""
    targets: list[Target] = []
    for start in [*starts, None]:
        with contextlib.suppress(torch.linalg.LinAlgError):
            targets += [] if start is None and targets else [Target(call, start)]
    if not targets:
        raise ValueError(NOT_FINITE)
    return targets


def fit_stage(
    model: MultiscaleModel, rows: Rows, starts: Sequence[Values], max_iter: int, monitor: Monitor
) -> Stage:
    """The best of the rival ``starts``, continued until it gains little."""
    # A few rows show which sites there are.
    few = Call(model._score, (rows[:256].alone().to(model._layout.device),))
    targets = possible_targets(few, starts)
    target = targets[0].with_call(Call(model._score, (rows,)))

    def loss(z: Tensor) -> Tensor:
        return -target.log_density(rows.team.shared(z))

    def on_step(value: float, z: Tensor) -> bool:
        return monitor.step(value, lambda: settle(model, rows, targets[0].values(z)).values)

    tol = default_tol(len(target.start), rows.count)
    # A line search may overflow a parameter; that must give NaN, not an exception.
    with pyro.validation_enabled(False):
        if monitor.stopped or not max_iter:
            optimum = Optimum(target.start, [], False)
        elif len(targets) == 1:
            optimum = minimize(loss, target.start, max_iter, tol, on_step)
        else:
            trial = best_trial(loss, [each.start for each in targets], max_iter, tol, on_step)
            optimum = resume(loss, trial, max_iter, tol, on_step)
    return replace(settle(model, rows, targets[0].values(optimum.point)), optimum=optimum)


@torch.no_grad()
def settle(model: MultiscaleModel, rows: Rows, latent: Values) -> Stage:
    """The fit at these values of the latent sites, with the posterior of what was integrated out."""
    layout, tril, log_objective = model._layout, None, torch.nan
    with pyro.poutine.trace() as tracer, pyro.poutine.condition(data=latent):
        span = layout.sample_span() if model.collapsed else sample_function(layout).span
        others = model._sample_others()
    values = {name: site["value"] for name, site in sample_sites(tracer.trace).items()}
    if model.collapsed:
        collapsed = model._collapse(span, rows, others)
        mean, tril = collapsed.posterior()
        mean = mean.view(layout.n_outputs, -1) if layout.n_outputs else mean
        values["weights"], log_objective = mean[..., : layout.n_basis], float(collapsed.log_objective)
        if "intercept" not in others:
            values["intercept"] = model._intercept_prior.loc + mean[..., -1]
    draws = {name: value.detach().clone()[None] for name, value in values.items()}
    posterior = Posterior(layout.family, draws, layout.feature_names, model._likelihood, model.objective, tril)
    return Stage(model, posterior, log_objective, Optimum(model._X.new_zeros(0), [], True))
