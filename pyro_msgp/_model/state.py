"""What a function has taken from its rows, as a flat dict of tensors for ``state_dict``.

A guide's parameters are in the standard units of each site, so they mean nothing without those.
"""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.distributions import Distribution

from .._core.distributions import StandardizedPrior
from .._core.parameter import Values, with_prefix
from .._core.sites import Site


def site_state(site: Site) -> Values:
    """Its start or fixed value, its unit, and the tensors of its prior."""
    if site.prior is None:
        return {"start": site.start}
    step = site.start.new_ones(()) * site.prior.support.step
    return {"start": site.start, "step": step} | with_prefix(_tensors_of(site.prior.base), "prior.")


def restored_site(site: Site, state: Mapping[str, Tensor], prefix: str) -> Site:
    """The same site, with what ``site_state`` gave, which ``state`` holds under this ``prefix``."""
    start = state[f"{prefix}start"].to(site.start, copy=True)
    if site.prior is None:
        return Site(site.name, start, None, site.shown)
    base = _with_tensors(site.prior.base, state, f"{prefix}prior.")
    return Site(site.name, start, StandardizedPrior(base, start, state[f"{prefix}step"].to(start)), site.shown)


def _parts(prior: Distribution) -> dict[str, Any]:
    """Its attributes, but for those that it has computed on demand from the others."""
    return {name: value for name, value in vars(prior).items() if not hasattr(type(prior), name)}


def _tensors_of(prior: Distribution) -> Values:
    tensors: Values = {}
    for name, value in _parts(prior).items():
        if isinstance(value, Tensor):
            tensors[name] = value
        elif isinstance(value, Distribution):
            tensors |= with_prefix(_tensors_of(value), f"{name}.")
    return tensors


def _with_tensors(prior: Distribution, state: Mapping[str, Tensor], prefix: str) -> Distribution:
    changed = copy.copy(prior)
    for name, value in _parts(prior).items():
        if isinstance(value, Tensor):
            setattr(changed, name, state[prefix + name].to(value, copy=True))
        elif isinstance(value, Distribution):
            setattr(changed, name, _with_tensors(value, state, f"{prefix}{name}."))
    return changed
