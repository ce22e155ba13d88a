"""Coordinates in which a normal guide can hold the widths.

The data tell σᵢ = lengthscale² · (r + (1 − r) e^log_width) far better than either of its parts, whose posterior is
therefore a thin, curved ridge. So the guide gets log σᵢ itself, and for the lengthscale a number t that says how
far it lies below its bound: lengthscale² = min σᵢ / (r (1 + eᵗ)). This is a change of variables with its Jacobian.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from .._core.sites import elementwise, is_unbounded
from .._density.density import LogDensity
from .._rkhs.basis import SIGMA
from .._rkhs.kernel import LENGTHSCALE


@dataclass(frozen=True)
class _Coordinates:
    min_ratio: float
    lengthscale_part: slice
    widths_part: slice
    n_features: int

    def lengthscale(self, z: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        log_value = 0.5 * self._log_kernel_sigma(z)
        return log_value.exp().to(t), (log_value - math.log(2) + logsigmoid(t)).sum()

    def log_width(self, z: Tensor, log_sigma: Tensor) -> tuple[Tensor, Tensor]:
        log_ratio = z[self.widths_part].view(-1, self.n_features) - self._log_kernel_sigma(z)
        log_excess = math.log(self.min_ratio) + (log_ratio - math.log(self.min_ratio)).expm1().log()
        return (log_excess - math.log(1 - self.min_ratio)).to(log_sigma), (log_ratio - log_excess).sum()

    def placed(self, z: Tensor, lengthscale: Tensor, log_width: Tensor) -> Tensor:
        """``z``, with the coordinates of these values."""
        z, log_kernel_sigma = z.clone(), 2 * lengthscale.to(z).log()
        ratio = self.min_ratio + (1 - self.min_ratio) * log_width.to(z).exp()
        z[self.widths_part] = (log_kernel_sigma + ratio.log()).flatten()
        z[self.lengthscale_part] = (self._log_bound(z) - log_kernel_sigma).expm1().log()
        return z

    def _log_bound(self, z: Tensor) -> Tensor:
        count = self.lengthscale_part.stop - self.lengthscale_part.start
        return z[self.widths_part].view(-1, count).amin(0) - math.log(self.min_ratio)

    def _log_kernel_sigma(self, z: Tensor) -> Tensor:
        return self._log_bound(z) - softplus(z[self.lengthscale_part])


def with_plain_widths(density: LogDensity, z: Tensor) -> tuple[LogDensity, Tensor]:
    """The same density and point in those coordinates, for every function whose widths have a bound."""
    values, reparams = density.values(z), dict(density.reparams)
    for function in density.functions:
        for part in function.placed:
            rule = part.family.rule
            lengthscale, log_width = function.prefix + part.prefix + LENGTHSCALE.name, part.widths.site.name
            if not (
                rule.min_ratio and rule.widths_parameter is SIGMA and {lengthscale, log_width} <= values.keys()
            ):
                continue
            support = elementwise(part.sites[LENGTHSCALE.name].prior.base.support)  # type: ignore[union-attr]
            lower = torch.as_tensor(getattr(support, "lower_bound", 0.0), device="cpu")
            is_bounded = hasattr(support, "upper_bound") or lower.any()
            is_free = part.widths.is_free and is_unbounded(part.widths.site.prior.base)  # type: ignore[union-attr]
            if is_free and not is_bounded and values[log_width].ndim == 2:
                parts = (density.blocks[name].part for name in (lengthscale, log_width))
                coordinates = _Coordinates(rule.min_ratio, next(parts), next(parts), part.n_features)
                reparams |= {lengthscale: coordinates.lengthscale, log_width: coordinates.log_width}
                z = coordinates.placed(z, values[lengthscale], values[log_width])
    return replace(density, reparams=reparams), z
