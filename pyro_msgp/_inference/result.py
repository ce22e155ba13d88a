"""What ``run_map``, ``run_svi`` and ``run_nuts`` return."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from torch import Tensor

from .._pyro.sites import LABEL, Label
from .draws import Values, is_deterministic, sample_sites
from .target import Target


class Result:
    """The outcome of inference.

    Attributes:
        method: "map", "svi" or "nuts".
        samples: Site values with the draws along the first dimension, chain after chain, ready for
            ``Predictive(model, result.samples)``. MAP has one draw. The user's own deterministic sites are
            left to ``to_arviz``, since ``Predictive`` would hold them fixed.
        params: The values of the model's ``pyro.param`` sites. Pyro's parameter store does not get them.
        num_chains: 1 for MAP and SVI.
        losses: The negative log joint density (MAP) or ELBO (SVI) after each iteration; empty for NUTS.
        converged: Whether the optimizer met its stopping rule; None for NUTS.
    """

    def __init__(
        self,
        method: str,
        target: Target,
        draws: Values,
        seed: int,
        *,
        losses: Sequence[float] = (),
        converged: bool | None = None,
        stats: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """``draws`` and ``stats`` lead with (chain, draw). Call it while the run's parameters are in the store."""
        self.method, self.losses, self.converged = method, np.asarray(losses), converged
        self._target, self._draws, self._seed, self._stats = target, draws, seed, dict(stats or {})
        self.num_chains = len(next(iter(draws.values()))) if draws else 1

        store = pyro.get_param_store()
        self._store = store.get_state()
        self.params = {name: store[name].detach() for name in target.param_names}
        first = {name: value[0, 0] for name, value in draws.items()}
        latent = {name: first[name] for name in [*target.blocks, *target.discrete]}
        with torch.no_grad():
            model = poutine.mask(poutine.condition(target.call, latent), mask=False)
            sites = sample_sites(poutine.trace(model).get_trace())
        self._labels: dict[str, Label] = {
            n: s["infer"][LABEL] for n, s in sites.items() if LABEL in s["infer"]
        }
        self._observed: dict[str, Tensor] = {
            name: site["value"].detach().clone()
            for name, site in sites.items()
            if site["is_observed"]
            and name not in latent
            and not _is_bookkeeping(site)
            and not target.subsampled
        }
        self.samples = {
            name: value.flatten(0, 1)
            for name, value in draws.items()
            if name in self._labels or not is_deterministic(sites[name])
        }

    def __repr__(self) -> str:
        draws = len(next(iter(self.samples.values()), ())) // self.num_chains
        return f"Result({self.method!r}, {self.num_chains} chain(s) of {draws} draw(s), sites {list(self.samples)})"


def warn_not_converged(message: str) -> None:
    # Importing scikit-learn takes a second, and it is needed only here.
    from sklearn.exceptions import ConvergenceWarning

    warnings.warn(message, ConvergenceWarning, stacklevel=3)


def _is_bookkeeping(site: Any) -> bool:
    return is_deterministic(site) or bool(site["infer"].get("is_auxiliary"))
