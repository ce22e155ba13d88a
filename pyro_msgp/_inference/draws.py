"""From values of the latent sites to complete draws."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from pyro import poutine
from pyro.infer import config_enumerate, infer_discrete
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from .._pyro.sites import LABEL
from .target import Target

Values = dict[str, Tensor]


def sample_sites(trace: poutine.Trace) -> dict[str, Any]:
    return {n: s for n, s in trace.nodes.items() if s["type"] == "sample" and not site_is_subsample(s)}


def is_deterministic(site: Any) -> bool:
    return bool(site["infer"].get("_deterministic"))


@torch.no_grad()
def complete(target: Target, values: Mapping[str, Tensor], *, at_mode: bool = False) -> Values:
    """Add the deterministic sites, and draw what was integrated or summed out, or take its mode."""
    if target.discrete:
        model = config_enumerate(poutine.condition(target.call, dict(values)))
        model = infer_discrete(
            model, first_available_dim=-1 - target.plate_nesting, temperature=int(not at_mode)
        )
        nodes = poutine.trace(model).get_trace().nodes
        values = {**values, **{name: nodes[name]["value"] for name in target.discrete}}
    # The mask, which ``Predictive`` also sets, asks a collapsed model for its weights.
    with poutine.trace() as tracer, _TakeMeans() if at_mode else Messenger():
        poutine.mask(poutine.condition(target.call, dict(values)), mask=False)()
    return {
        name: site["value"].detach()
        for name, site in sample_sites(tracer.trace).items()
        if name in values or not site["is_observed"] or (is_deterministic(site) and _is_whole(site))
    }


def stack(draws: Iterable[Values]) -> Values:
    draws = list(draws)
    return {name: torch.stack([draw[name] for draw in draws]) for name in draws[0]}


def _is_whole(site: Any) -> bool:
    """False for a minibatch, and for our own values per row, which the draws of the basis imply."""
    per_row = LABEL in site["infer"] and site["infer"][LABEL].per_row
    return not per_row and all(frame.full_size in (None, frame.size) for frame in site["cond_indep_stack"])


class _TakeMeans(Messenger):
    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is None and LABEL in msg["infer"]:
            msg["value"] = msg["fn"].mean
