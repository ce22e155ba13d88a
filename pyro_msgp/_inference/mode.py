"""Finding the mode of a model: the MAP fit, and the start of SVI and NUTS."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyro
from torch import Tensor

from .._math.rows import Rows
from .._pyro.model import MultiscaleModel
from .draws import completed
from .fitter import default_tol, possible_targets
from .lbfgs import Optimum, best_trial, minimize, resume, value_and_gradient
from .pilot import fit_pilot
from .problem import Problem
from .progress import Callback, Monitor, progress_bar
from .result import Result
from .starts import function_start, model_starts
from .surrogate import fit_surrogates
from .target import Call, Target

MAX_ITER = 3000

_SURROGATE_ROUNDS = 3


def initial_values(init: Mapping[str, Any] | Result | None) -> Mapping[str, Any] | None:
    """The user's starting values, or the medians of an earlier result's latent sites."""
    if not isinstance(init, Result):
        return init
    return {name: init.samples[name].median(0).values for name in init._target.blocks}


def find_mode(
    call: Call,
    init: Mapping[str, Any] | Result | None,
    seed: int,
    *,
    max_iter: int = MAX_ITER,
    tol: float | None = None,
    verbose: bool | None,
    for_sampling: bool,
    callback: Callback | None = None,
) -> tuple[Target, Optimum]:
    """Maximize the log joint density over the latent sites and any ``pyro.param``.

    With ``for_sampling`` it is the density that a sampler sees: with the Jacobian, and in the surrogates'
    coordinates. Parameters then stay as they are, and so do sites that another site's prior depends on. The
    joint mode of a hierarchy is often a spike where a scale has collapsed, which no chain would leave.
    """
    init, model = initial_values(init), call.model
    with progress_bar("Start" if for_sampling else "MAP", None, verbose) as bar:
        targets = (
            _from_data(model, call, init, seed) if isinstance(model, MultiscaleModel) else [Target(call, init)]
        )
        target = targets[0]
        if target.subsampled:
            return target, Optimum(target.start, [], False)

        held = [name for name in target.hyperparameters() if name not in target.ours] if for_sampling else []
        problem = Problem(target, held, [] if for_sampling else target.param_names, jacobian=for_sampling)
        tol = _default_tol(target, for_sampling) if tol is None else tol
        search = _Search(problem, held, max_iter, tol, Monitor(bar, callback))
        # A line search may overflow a parameter; that must give NaN, not an exception.
        with pyro.validation_enabled(False):
            best = search.best_trial([each.start for each in targets])
            if not init and not isinstance(model, MultiscaleModel):
                best = search.try_greedy_bases(best, seed)
            if for_sampling and fit_surrogates(target, problem.commit(best.point)):
                target, best = search.with_surrogates(best)
            else:
                best = search.finish(best)
    return target, replace(best, point=problem.commit(best.point))


def _from_data(model: MultiscaleModel, call: Call, init: Mapping[str, Any] | None, seed: int) -> list[Target]:
    """The model on checked rows, at each of its rival starts."""
    X, y, known_std = model._read(*call.args, **call.kwargs)
    if y is None:
        raise ValueError("A MultiscaleModel needs targets to infer from: pass X and y.")
    rows = Rows(X.detach(), y.detach(), known_std)
    call = Call(model, (rows.X, rows.y, known_std))
    if init:
        return [Target(call, init)]
    return possible_targets(call, model_starts(model, rows, fit_pilot(model, rows, seed), seed))


def _default_tol(target: Target, for_sampling: bool) -> float:
    if not isinstance(target.call.model, MultiscaleModel):
        return 0.02 if for_sampling else 1e-4
    n_rows = len(target.call.args[1])
    return 2e-4 * n_rows if for_sampling else default_tol(len(target.start), n_rows)


@dataclass(frozen=True)
class _Search:
    problem: Problem
    held: list[str]
    max_iter: int
    tol: float
    monitor: Monitor

    def best_trial(self, starts: list[Tensor]) -> Optimum:
        vectors = [self.problem.pack(start) for start in starts]
        return best_trial(self.problem, vectors, self.max_iter, self.tol, self._on_step)

    def try_greedy_bases(self, best: Optimum, seed: int) -> Optimum:
        """Offer each function of a user's model a greedy basis, and keep those that do better."""
        target = self.problem.target
        for layout in target.layouts:
            z, name = self.problem.commit(best.point), f"{layout.prefix}white_weights"
            surrogate = fit_surrogates(target, z).get(name)
            if surrogate and (proposal := function_start(surrogate, z, seed)):
                z = target.pack(target.values(z) | proposal)
                # In the surrogate's coordinates, zero is the best weights for the new basis.
                z[target.blocks[name].part] = 0
                vector = self.problem.pack(target.pack(target.with_surrogates({name: surrogate}).values(z)))
                if not self.monitor.stopped and value_and_gradient(self.problem, vector):
                    rival = best_trial(self.problem, [vector], self.max_iter, self.tol, self._on_step)
                    best = replace(min(best, rival, key=lambda trial: trial.losses[-1]), stopped=rival.stopped)
        return best

    def finish(self, trial: Optimum) -> Optimum:
        return resume(self.problem, trial, self.max_iter, self.tol, self._on_step)

    def with_surrogates(self, best: Optimum) -> tuple[Target, Optimum]:
        """Fit surrogates and find the mode in their coordinates, in turn.

        That mode approximates the one with the weights integrated out, which overfits less than the joint one.
        """
        target = self.problem.target
        for _ in range(_SURROGATE_ROUNDS):
            z = self.problem.commit(best.point).clone()
            surrogates = fit_surrogates(target, z)
            for name in surrogates:
                z[target.blocks[name].part] = 0
            problem = Problem(target.with_surrogates(surrogates), self.held, [], jacobian=True)
            if not value_and_gradient(problem, problem.pack(z)):
                break
            iterations = self.max_iter // _SURROGATE_ROUNDS
            target, best = problem.target, minimize(problem, problem.pack(z), iterations, self.tol, self._on_step)
        return target, best

    def _on_step(self, loss: float, vector: Tensor) -> bool:
        target = self.problem.target
        return self.monitor.step(loss, lambda: completed(target, target.values(self.problem.commit(vector))))
