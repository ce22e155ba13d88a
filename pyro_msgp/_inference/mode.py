"""Finding the mode of a model: the MAP fit, and the start of SVI and NUTS."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyro
from torch import Tensor

from .._pyro.model import MultiscaleModel
from .lbfgs import Optimum, minimize, value_and_gradient
from .problem import Problem
from .progress import advance, progress_bar
from .result import Result
from .starts import function_start, regression_starts
from .surrogate import fit_surrogates
from .target import Call, Target

MAX_ITER = 3000

_TRIAL_ITERATIONS = 100
"""Each proposed start runs this long before the best goes on alone."""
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
) -> tuple[Target, Optimum]:
    """Maximize the log joint density over the latent sites and any ``pyro.param``.

    With ``for_sampling`` it is the density that a sampler sees: with the Jacobian, and in the surrogates'
    coordinates. Parameters then stay as they are, and so do sites that another site's prior depends on. The
    joint mode of a hierarchy is often a spike where a scale has collapsed, which no chain would leave.
    """
    init, model = initial_values(init), call.model
    proposals: list[Any] = [init]
    with progress_bar("Start" if for_sampling else "MAP", max_iter, verbose) as bar:
        if isinstance(model, MultiscaleModel):
            X, y = model._read(*call.args, **call.kwargs)
            if y is None:
                raise ValueError("A MultiscaleModel needs targets to infer from: pass X and y.")
            call = Call(model, (X.detach(), y.detach()))
            proposals = [init] if init else regression_starts(model, X.detach(), y.detach(), seed)
        target = Target(call, proposals[0])
        if target.subsampled:
            return target, Optimum(target.start, [], False)

        held = [name for name in target.hyperparameters() if name not in target.ours] if for_sampling else []
        problem = Problem(target, held, [] if for_sampling else target.param_names, jacobian=for_sampling)
        tol = _default_tol(target, for_sampling) if tol is None else tol
        search = _Search(problem, held, max_iter, tol, bar)
        # A line search may overflow a parameter; that must give NaN, not an exception.
        with pyro.validation_enabled(False):
            best = search.best_trial([target.start, *(Target(call, values).start for values in proposals[1:])])
            if not init and not isinstance(model, MultiscaleModel):
                best = search.try_greedy_bases(best, seed)
            if for_sampling and fit_surrogates(target, problem.commit(best.point)):
                target, best = search.with_surrogates(best)
            else:
                best = search.finish(best)
        bar.total = bar.n
    return target, replace(best, point=problem.commit(best.point))


def _default_tol(target: Target, for_sampling: bool) -> float:
    if not isinstance(target.call.model, MultiscaleModel):
        return 0.02 if for_sampling else 1e-4
    # A parameter gains about half a nat by fitting noise alone, so slow gains across many are overfitting.
    return 2e-4 * len(target.call.args[1]) if for_sampling else 0.01 * len(target.start)


@dataclass(frozen=True)
class _Search:
    problem: Problem
    held: list[str]
    max_iter: int
    tol: float
    bar: Any

    def best_trial(self, starts: list[Tensor]) -> Optimum:
        vectors = [self.problem.pack(start) for start in starts]
        vectors = [vector for vector in vectors if value_and_gradient(self.problem, vector)] or vectors[:1]
        return min(map(self._trial, vectors), key=lambda trial: trial.losses[-1])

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
                if value_and_gradient(self.problem, vector):
                    best = min(best, self._trial(vector), key=lambda trial: trial.losses[-1])
        return best

    def finish(self, trial: Optimum) -> Optimum:
        earlier = trial.losses[:-1]
        self.bar.update(len(earlier))
        if trial.converged or len(earlier) == self.max_iter:
            return trial
        rest = minimize(self.problem, trial.point, self.max_iter - len(earlier), self.tol, self._advance)
        return replace(rest, losses=earlier + rest.losses)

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
            target, best = problem.target, minimize(problem, problem.pack(z), iterations, self.tol, self._advance)
        return target, best

    def _trial(self, vector: Tensor) -> Optimum:
        iterations = min(_TRIAL_ITERATIONS, self.max_iter)
        return minimize(self.problem, vector, iterations, self.tol, lambda loss: self.bar.update(0))

    def _advance(self, loss: float) -> None:
        advance(self.bar, loss)
