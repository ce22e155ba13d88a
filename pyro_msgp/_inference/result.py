"""What ``run_map``, ``run_svi`` and ``run_nuts`` return."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor

from .._numpy.diagnosis import Diagnosis
from .._numpy.inference_data import Axis
from .._pyro.layout import Layout
from .._pyro.sites import LABEL, Label
from .draws import complete, is_factor, is_kept, over_draws, replay
from .isolation import stored_params
from .matching import match_basis_functions
from .target import Target, Values, is_deterministic


class Result:
    """The outcome of inference.

    Attributes:
        method: "map", "svi" or "nuts".
        samples: Site values with the draws along the first dimension, chain after chain, ready for
            ``Predictive(model, result.samples)``. MAP has one draw. The user's own deterministic sites are
            left to ``to_arviz``, since ``Predictive`` would hold them fixed.
        params: The values of the model's ``pyro.param`` sites. Pyro's parameter store does not get them.
        num_chains: 1 for MAP and SVI.
        losses: The negative log joint density (MAP) or ELBO (SVI) at each iteration; empty for NUTS.
        converged: Whether MAP or SVI met its stopping rule; None for NUTS, which ``diagnose`` judges.
    """

    def __init__(
        self,
        method: str,
        target: Target,
        latent: Values,
        seed: int,
        *,
        shape: tuple[int, int] = (1, 1),
        losses: Sequence[float] = (),
        converged: bool | None = None,
        stats: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """Complete the draws in ``latent``, of which there are ``shape`` = (chains, draws of each).

        It draws random numbers, and reads the run's parameters from the store.
        """
        self.method, self.losses, self.converged = method, np.asarray(losses), converged
        self.num_chains = shape[0]
        self._target, self._shape, self._seed, self._stats = target, shape, seed, dict(stats or {})
        self.params = {name: pyro.get_param_store()[name].detach().clone() for name in target.param_names}
        self._store = stored_params(target.param_names)

        draws = over_draws(target, partial(complete, target, at_mode=method == "map"), latent, shape[0] * shape[1])
        given = {name: draws[name][0] for name in [*target.blocks, *target.discrete]}
        with torch.no_grad():
            sites = replay(target, given)
        self._labels: dict[str, Label] = {n: s["infer"][LABEL] for n, s in sites.items() if LABEL in s["infer"]}
        self._observed: dict[str, Tensor] = {
            name: site["value"].detach().clone()
            for name, site in sites.items()
            if site["is_observed"] and name not in given and is_kept(site)
            if not (is_deterministic(site) or is_factor(site))
        }
        self._layouts: dict[str, Layout] = {layout.name: layout for layout in target.layouts}
        self._axes = {name: _plate_axes(site) for name, site in sites.items()}
        self._axes |= {name: label.axes for name, label in self._labels.items()}
        for layout in self._layouts.values():
            self._axes[layout.predictions_name] = (*layout.output_axes, ("row", layout.probe_rows))
        self._interrupted = False
        self._diagnosis: Diagnosis | None = None
        self._precision_tril: Tensor | None = None
        if method == "nuts":
            for layout in self._layouts.values():
                draws = match_basis_functions(layout, draws) if layout.is_exchangeable() else draws
        self._draws = draws
        self.samples = {n: v for n, v in draws.items() if n in self._labels or not is_deterministic(sites[n])}

    def _repr_html_(self) -> str:
        # The summary is built on this class.
        from .summary import result_html

        return result_html(self)

    def __repr__(self) -> str:
        chains, draws = self._shape
        return f"Result({self.method!r}, {chains} chain(s) of {draws} draw(s), sites {list(self.samples)})"


def _plate_axes(site: Any) -> tuple[Axis, ...]:
    frames = sorted((frame for frame in site["cond_indep_stack"] if frame.vectorized), key=lambda frame: frame.dim)
    return tuple((frame.name, range(frame.size)) for frame in frames)
