"""From values of the latent sites to complete draws."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import config_enumerate, infer_discrete
from pyro.poutine.messenger import Messenger
from pyro.poutine.uncondition_messenger import UnconditionMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from .._pyro.randomness import seeded
from .._pyro.sites import LABEL
from .target import Target, Values, is_deterministic, is_whole, sample_sites


def over_draws(
    target: Target,
    function: Callable[[Values], Values],
    draws: Values,
    count: int,
    *,
    skip_failures: bool = False,
) -> Values:
    """Apply ``function`` to each of the ``count`` draws along the first dimension, and stack the results.

    ``vmap`` does that for many draws at once, whether or not the model is written to broadcast. A model that
    it cannot run, such as one that branches on its values, is run once for each draw.
    """
    # The size of a draw and its observations stands in for that of the model's unseen intermediate values.
    chunk = min(256, 2**17 // (target.n_rows + 10 * len(target.start)))
    with torch.no_grad(), pyro.validation_enabled(False):
        if min(chunk, count) > 1:
            try:
                # The index gives ``vmap`` its size where there are no latent sites.
                each = torch.vmap(lambda _, draw: function(draw), randomness="different", chunk_size=chunk)
                return each(torch.arange(count, device="cpu"), draws)
            except Exception:  # A real fault is raised again below, with a plain traceback.
                pass
        results = []
        for k in range(count):
            with contextlib.suppress(*[torch.linalg.LinAlgError] * skip_failures):
                results.append(function({name: value[k] for name, value in draws.items()}))
        return stack(results)


def values_at(target: Target, points: Tensor) -> Values:
    """The latent sites' values at each row of ``points``."""
    return over_draws(target, lambda draw: target.values(draw["z"]), {"z": points}, len(points))


def stack(draws: list[Values]) -> Values:
    return {name: torch.stack([draw[name] for draw in draws]) for name in draws[0]} if draws else {}


def replay(
    target: Target, values: Mapping[str, Tensor], *, at_mode: bool = False, observe: bool = True
) -> dict[str, Any]:
    """The sample sites of one run with these values. The other latent sites are drawn, or take their means."""
    # The mask, which ``Predictive`` also sets, asks a collapsed model for its weights.
    with (
        poutine.trace() as tracer,
        _Fill(at_mode),
        poutine.condition(data=dict(values)),
        poutine.mask(mask=False),
    ):
        (target.call if observe else _Simulate()(target.call))()
    return sample_sites(tracer.trace)


def complete(target: Target, values: Values, *, at_mode: bool = False) -> Values:
    """One draw of the continuous latent sites, with the discrete, collapsed and deterministic ones added."""
    if missing := [name for name in target.discrete if name not in values]:
        model = config_enumerate(poutine.condition(target.call, values))
        model = infer_discrete(model, first_available_dim=-1 - target.plate_nesting, temperature=int(not at_mode))
        nodes = poutine.trace(model).get_trace().nodes
        values = values | {name: nodes[name]["value"] for name in missing}
    return {
        name: site["value"].detach()
        for name, site in replay(target, values, at_mode=at_mode).items()
        if name in values or not site["is_observed"] or (is_deterministic(site) and is_kept(site))
    }


@torch.no_grad()
def completed(target: Target, values: Values) -> Values:
    """``complete``, out of sight of enclosing handlers, and without using up random numbers."""
    with poutine.block(hide_types=["sample", "observe"]), seeded(0):
        return complete(target, values, at_mode=True)


def is_factor(site: Any) -> bool:
    return bool(site["infer"].get("is_auxiliary"))


def is_kept(site: Any) -> bool:
    """False for a minibatch, and for our own values per row, which the draws of the basis imply."""
    per_row = LABEL in site["infer"] and site["infer"][LABEL].per_row
    return not per_row and is_whole(site)


class _Fill(Messenger):
    def __init__(self, at_mode: bool) -> None:
        super().__init__()
        self.at_mode = at_mode

    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is None and not site_is_subsample(msg):
            # Pyro would call ``rsample``, which mostly works in place, and ``vmap`` refuses that.
            msg["value"] = msg["fn"].mean if self.at_mode and LABEL in msg["infer"] else msg["fn"].sample()


class _Simulate(UnconditionMessenger):
    def _pyro_sample(self, msg: Any) -> None:
        if not (is_deterministic(msg) or is_factor(msg)):
            super()._pyro_sample(msg)
