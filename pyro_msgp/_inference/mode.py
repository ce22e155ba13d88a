"""Finding the mode of a model: the MAP fit, and the start of SVI and NUTS."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyro
import torch
from torch import Tensor

from .._pyro.model import MultiscaleModel
from .lbfgs import Optimum, minimize, value_and_gradient
from .progress import advance, progress_bar
from .result import Result
from .starts import propose_starts
from .target import Call, Target

MAX_ITER = 3000

_TRIAL_ITERATIONS = 100
"""Each proposed start runs this long before the best goes on alone."""


def regression_data(call: Call) -> tuple[Tensor, Tensor] | None:
    """X and y, if the call is to a ``MultiscaleModel``."""
    if not isinstance(call.model, MultiscaleModel):
        return None
    X, y = call.model._read(*call.args, **call.kwargs)
    if y is None:
        raise ValueError("A MultiscaleModel needs targets to infer from: pass X and y.")
    return X, y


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

    With ``for_sampling`` it is the density that a sampler sees, with the Jacobian. Parameters then stay as they
    are, and so do sites that another site's prior depends on: the joint mode of a hierarchy is often a spike
    where a scale has collapsed, and no chain started there would leave.
    """
    init = initial_values(init)
    data = regression_data(call)
    if data is not None:
        call = Call(call.model, data)
    if tol is None:
        tol = 1e-4 if data is None else 2e-4 * len(data[1])
    with progress_bar("Start" if for_sampling else "MAP", max_iter, verbose) as bar:
        proposals = [init] if init or data is None else propose_starts(call.model, *data, seed)  # type: ignore
        targets = [Target(call, values) for values in proposals]
        target = targets[0]
        if target.subsampled:
            return target, Optimum(target.start, [], False)

        held = [name for name in target.hyperparameters() if name not in target.ours] if for_sampling else []
        problem = _Problem(target, held, [] if for_sampling else target.param_names, jacobian=for_sampling)
        starts = [problem.pack(each.start) for each in targets]
        starts = [start for start in starts if value_and_gradient(problem, start)] or starts[:1]

        def run(start: Tensor, iterations: int, on_step: Callable[[float], None]) -> Optimum:
            return minimize(problem, start, iterations, tol, on_step)

        optimum = Optimum(starts[0], [], False)
        if len(starts) > 1:
            trials = [run(start, min(_TRIAL_ITERATIONS, max_iter), lambda loss: bar.update(0)) for start in starts]
            optimum = min(trials, key=lambda trial: trial.losses[-1])
            bar.update(len(optimum.losses) - 1)
        earlier = optimum.losses[:-1]
        if not optimum.converged and len(earlier) < max_iter:
            optimum = run(optimum.point, max_iter - len(earlier), lambda loss: advance(bar, loss))
            optimum = replace(optimum, losses=earlier + optimum.losses)
        bar.total = bar.n
    return target, replace(optimum, point=problem.commit(optimum.point))


class _Problem:
    """The loss as a function of one vector: the sites that are free to move, and then the parameters."""

    def __init__(self, target: Target, held: Sequence[str], params: Sequence[str], jacobian: bool) -> None:
        self.target, self.jacobian = target, jacobian
        self.free = torch.ones_like(target.start, dtype=torch.bool)
        for name in held:
            self.free[target.blocks[name].part] = False
        self.any_held = bool(held)
        leaves = dict(pyro.get_param_store().named_parameters())
        self.leaves = [leaves[name] for name in params if name in leaves and leaves[name].requires_grad]

    def pack(self, z: Tensor) -> Tensor:
        return torch.cat([z[self.free], *(leaf.detach().reshape(-1).to(z) for leaf in self.leaves)])

    def commit(self, vector: Tensor) -> Tensor:
        """Write the parameters, and return the target's vector."""
        sizes = [leaf.numel() for leaf in self.leaves]
        z, *parts = vector.split([len(vector) - sum(sizes), *sizes])
        with torch.no_grad():
            for leaf, part in zip(self.leaves, parts, strict=True):
                leaf.copy_(part.view(leaf.shape))
        return self.target.start.masked_scatter(self.free, z) if self.any_held else z

    def __call__(self, vector: Tensor) -> Tensor:
        # A line search may overflow a parameter; that must give NaN, not an exception.
        with pyro.validation_enabled(False):
            loss = -self.target.log_density(self.commit(vector), jacobian=self.jacobian)
        if not self.leaves:
            return loss
        # Modules read their own tensors, not slices of the vector; this term, worth zero, hands it their gradient.
        grads = torch.autograd.grad(loss, self.leaves, retain_graph=True, materialize_grads=True)
        gradient = torch.cat([grad.reshape(-1).to(vector) for grad in grads])
        return loss + (vector - vector.detach())[-len(gradient) :] @ gradient
