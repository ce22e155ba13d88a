"""A function replaced by its values, which leaves the rest of a model as a density over those."""

from dataclasses import dataclass, field
from typing import Any, cast

import pyro
import torch
from torch import Tensor

from .._core.distributions import Flat
from .._core.handlers import announce_values, is_scaled, is_supplied, outside_rows, plate_shape
from .._predict.posterior import N_BASIS
from .auto_prior import AutoPrior

FREE_VALUES = "pyro_msgp_values"
"""The key, in the ``infer`` dict of such a site, of its ``FreeValues``."""


@dataclass(eq=False)
class FreeValues:
    """A substitute for the ``function``. Its values at each set of rows are a site with a flat prior."""

    function: AutoPrior
    rows: list[Tensor] = field(default_factory=list)
    """Those that the model asks for, in turn."""

    def draw(self) -> "_Values":
        function = self.function
        if plate_shape():
            self.refuse("it is inside a plate over independent functions. Use n_outputs, or a function for each")
        if is_scaled():
            self.refuse("a handler scales or masks its prior. Call it outside that handler")
        keys = [N_BASIS, *function.family.prior_keys, function.family.rule.widths_parameter.name]
        if given := [key for key in keys if is_supplied(function.prefix + key)]:
            self.refuse(f"a handler sets its site {given[0]!r}. Hold that with priors=")
        values = _Values(self)
        if function.zero_mean_over is not None:
            values.at(function.zero_mean_over)  # The sampler needs these rows, whether or not the model does.
        return values

    def refuse(self, reason: str) -> None:
        raise ValueError(f"The number of basis functions of {self.function.name!r} cannot be sampled: {reason}.")


@dataclass
class _Values:
    """What the function's ``Draw`` would be, for one run of the model."""

    free: FreeValues
    values: list[Tensor] = field(default_factory=list)
    intercept: Tensor | None = None

    def __call__(self, X: Any) -> Tensor:
        values = self.at(self.free.function.read(X, batched=True))
        return values.mT if self.free.function.n_outputs else values

    def at(self, X: Tensor) -> Tensor:
        free, function = self.free, self.free.function
        if X.requires_grad:
            free.refuse("its inputs are latent, or the model differentiates it. Give n_basis a number")
        rows = X.flatten(0, -2)
        k = next((k for k, seen in enumerate(free.rows[: len(self.values)]) if torch.equal(seen, rows)), None)
        if k is None:
            k = len(self.values)
            self.values.append(self._sample(k, rows))
        values = self.values[k] if self.intercept is None else self.values[k] + self.intercept[..., None]
        values = values.unflatten(-1, X.shape[:-1])
        return (values.movedim(0, -2) if function.n_outputs else values).to(function.value_dtype)

    def _sample(self, k: int, rows: Tensor) -> Tensor:
        free, function = self.free, self.free.function
        if k < len(free.rows) and not torch.equal(rows, free.rows[k]):
            free.refuse("the rows at which it is called change from run to run. Give n_basis a number")
        flat = Flat(rows.new_zeros(*function.weight_shape[:-1], len(rows)))
        with outside_rows(len(rows), function.output_plates):
            values = pyro.sample(
                f"{function.prefix}values at call {k}", flat, infer=cast(Any, {FREE_VALUES: free})
            )
        if k == len(free.rows):
            free.rows.append(rows.clone())
        return announce_values(function.key, None, rows, values)
