"""The handler that runs a model at a point of unconstrained space."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from pyro.distributions.util import scale_and_mask
from torch import Tensor
from torch.distributions import biject_to

from .._pyro.execution import DensityRun

Override = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Takes a site's unconstrained value to its value and the log Jacobian, in place of the support's transform."""


class Evaluate(DensityRun):
    """Gives each continuous latent site its value. With ``score`` it also collects the log density's terms."""

    def __init__(
        self, free: Mapping[str, Tensor], overrides: Mapping[str, Override], *, jacobian: bool, score: bool
    ) -> None:
        super().__init__()
        self.free, self.overrides, self.jacobian, self.score = free, overrides, jacobian, score
        self.values: dict[str, Tensor] = {}
        self.terms: list[Tensor] = []
        self.watched: Any = None
        self.nudge = 0.0
        self.calls: list[tuple[Any, Tensor, Tensor]] = []

    def on_values(self, layout: Any, span: Any, rows: Tensor, values: Tensor) -> Tensor:
        """Add ``nudge`` to the watched function's values, through a leaf that will receive their gradient."""
        if layout is not self.watched:
            return values
        self.calls.append((span, rows.detach(), torch.full_like(values, self.nudge, requires_grad=True)))
        return values + self.calls[-1][2]

    def _pyro_sample(self, msg: Any) -> None:
        name, shortcut = msg["name"], getattr(msg["fn"], "shortcut", None)
        plain = self.score and msg["mask"] is None and isinstance(msg["scale"], float) and msg["scale"] == 1
        if plain and shortcut and name in self.free and name not in self.overrides:
            self.values[name], log_density = shortcut(self.free[name], self.jacobian)
            msg["value"], msg["is_observed"] = self.values[name], True
            self.terms.append(log_density)
            return
        if name in self.free:
            msg["value"] = self.values[name] = self._constrain(name, msg["fn"])
            msg["is_observed"] = True
        elif not msg["is_observed"] or msg["infer"].get("_deterministic"):
            return
        if self.score:
            log_prob = msg["fn"].log_prob(msg["value"], *msg["args"], **msg["kwargs"])
            self.terms.append(scale_and_mask(log_prob, msg["scale"], msg["mask"]).sum())

    def _constrain(self, name: str, fn: Any) -> Tensor:
        free = self.free[name]
        if name in self.overrides:
            value, log_jacobian = self.overrides[name](free)
            if self.jacobian:
                self.terms.append(log_jacobian)
            return value
        transform = biject_to(fn.support)
        value = transform(free)
        if self.jacobian:
            self.terms.append(transform.log_abs_det_jacobian(free, value).sum())
        return value
