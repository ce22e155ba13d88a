"""Starting values for periods. The evidence has a narrow peak at the true one, and many false ones around it."""

import math

import torch
from torch import Tensor

from .._core.dataset import Dataset
from .._core.parameter import Values
from .._families.periodic import PERIOD
from .function_prior import FunctionPrior

_REACH = 0.1
"""How far from its start a period is looked for, in its logarithm: five deviations of the default prior."""
_HARMONICS, _MOST_TRIED, _ROWS = 3, 2000, 2000
_CLEAR = 25.0
"""The gain in χ² over the start that chance all but never gives: P(χ²₆ > 25) = 0.0003."""


def likely_periods(function: FunctionPrior, data: Dataset, seed: int) -> Values:
    """Each latent period at the highest peak of a periodogram of the residuals, if that beats its start."""
    declared, data = function.family.parameters, data.few(_ROWS, seed, function.device)
    names = [
        name for name, site in function.sites.items() if name.split(".")[-1] == PERIOD.name and site.is_latent
    ]
    starts: Values = {}
    y = data.y.reshape(len(data), -1)
    for name in names:
        start, columns = function.sites[name].start.double(), getattr(declared[name], "columns", None)
        inputs = data.X[:, list(columns or range(function.n_features))]
        periods = start.clone()
        # One period for several inputs is sought along the first.
        for j in range(len(start)):
            periods[j], y = _best_period(inputs[:, j], y, float(start[j]))
        if not torch.equal(periods, start) and function.sites[name].accepts(periods):
            starts[name] = periods.to(function.dtype)
    return starts


def _best_period(x: Tensor, y: Tensor, start: float) -> tuple[float, Tensor]:
    """And what its harmonics leave of ``y`` (n, k)."""
    x, cycles = x - x.min(), float(x.max() - x.min()) / start
    if cycles < 3 or len(x) < 10 * _HARMONICS:
        return start, y
    # A trend is what changes over more than a few periods.
    slow = torch.arange(min(int(cycles / 2) + 1, len(x) // 10), dtype=x.dtype, device=x.device)
    trend = torch.linalg.qr(torch.cat([x[:, None], (math.pi * slow * x[:, None] / x.max()).cos()], 1)).Q
    y = y - trend @ (trend.mT @ y)

    def explained(periods: Tensor) -> Tensor:
        orders = torch.arange(1, _HARMONICS + 1, device=x.device)
        angles = 2 * math.pi * x[:, None] * orders / periods[:, None, None]
        waves = torch.cat([angles.cos(), angles.sin()], -1)
        ridge = 1e-6 * len(x) * torch.diag(x.new_ones(2 * _HARMONICS))
        return waves @ torch.linalg.solve(waves.mT @ waves + ridge, waves.mT @ y)

    best, reach = start, _REACH
    # A peak is 1/cycles wide. The second round finds its top.
    for count in (min(_MOST_TRIED, max(10, math.ceil(8 * _REACH * _HARMONICS * cycles))), 20):
        periods = best * torch.linspace(-reach, reach, count + 1, dtype=x.dtype, device=x.device).exp()
        left = torch.cat([(y - explained(part)).square().sum((1, 2)) for part in periods.split(100)])
        best, reach = float(periods[left.argmin()]), 2 * reach / count
    given, chosen = y - explained(x.new_tensor([start, best]))
    gain = y.numel() * (given.square().sum() / chosen.square().sum()).log()
    return (best, chosen) if gain > _CLEAR else (start, given)
