"""Any number of positive peaks on a smooth baseline. The priors are listed in docs/scales.md."""

import math
from dataclasses import dataclass, replace

import pyro.distributions as dist
import torch
from torch import Tensor

from ..._core.dataset import Dataset, row_chunks
from ..._core.parameter import Values
from ..._model.auto_prior import log_prior_m
from ..._objectives.likelihoods import NOISE_FLOOR
from .shapes import SHAPES
from .space import Regression, Shift, Space
from .walker import Draws

WIDEST = 1.0
"""Of a peak at half its height. The inputs run from −1 to 1."""
_EDGE = math.sqrt(3)
"""A uniform prior with a standard deviation of 1 reaches this far."""
_SLOWEST_DECAY = 0.7


class Peaks(Space):
    """``data`` have one input, from −1 to 1, and standardized targets.

    The shared numbers give the noise, the baseline's size, and how fast its coefficients decay. A peak's own give
    its center, its width, the Lorentzian's share of that in a mixed shape, and the scale of its height's prior.
    """

    positive, batch = True, 64

    def __init__(self, data: Dataset, shape: str, degree: int, most: int) -> None:
        self.X, self.shape, x = data.X, shape, data.X[:, 0]
        self.regression = Regression(data, chebyshev(x, degree))
        # A tail as heavy as the regressor's would let broad, faint peaks stand in for the baseline.
        self.log_prior_m = log_prior_m(dist.Geometric(x.new_tensor(0.5)), most)
        self.n_own, self.start = 3 + SHAPES[shape].is_mixed, x.new_zeros(3)
        self.narrowest = float(x.unique().diff().median())
        self.log_range = math.log(WIDEST / self.narrowest)

        # Differences between neighbors are mostly noise.
        y = data.y[x.argsort(stable=True)]
        self.noise = max(float(y.diff().abs().median()) / 0.954, 10 * NOISE_FLOOR)
        self.log_heights = math.log(2 * self.noise), math.log(max(float(y.max() - y.min()), 2 * self.noise))
        identity = torch.diag(x.new_ones(3))
        self.shifts = [Shift(identity[0], changes_noise=True), Shift(identity[1]), Shift(identity[2])]
        self.widening = _EDGE / self.log_range * torch.diag(x.new_ones(self.n_own))[1]

    def describe_shared(self, shared: Tensor) -> list[Tensor]:
        size, decay = (1.5 * shared[1]).exp(), _SLOWEST_DECAY * torch.special.ndtr(shared[2])
        powers = torch.arange(len(self.regression.fixed) - 1, device=shared.device)
        precisions = torch.cat([shared.new_full((1,), 1e-2), (size * (powers * decay.log()).exp()) ** -2])
        return [-0.5 * shared.square().sum(), shared.new_ones(()), self._noise_std(shared).square(), precisions]

    def describe_own(self, shared: Tensor, own: Tensor) -> list[Tensor]:
        center, width, _ = self._peak(own)
        constant = -(self.n_own - 1) * math.log(2 * _EDGE) - 0.5 * math.log(2 * math.pi)
        log_prior = torch.where((own[:-1].abs() < _EDGE).all(), constant - 0.5 * own[-1].square(), -math.inf)
        reach = SHAPES[self.shape].reach * width
        return [log_prior, center - reach, center + reach, 0.5 * _EDGE * width]

    def column(self, shared: Tensor, own: Tensor, X: Tensor) -> list[Tensor]:
        center, width, share = self._peak(own)
        return [SHAPES[self.shape].profile((X[:, 0] - center) / width, share)]

    def overlaps(self, shared: Tensor, pairs: Tensor) -> list[Tensor]:
        low, high = self.log_heights
        return [((low + high) / 2 + (0.3 + (high - low) / 4) * pairs[0, 0, -1]).exp(), pairs.new_zeros(len(pairs))]

    def spectrum(self, found: Draws) -> "Spectrum":
        center, width, share = self._peak(found.own)
        draws = {"center": center, "height": found.weights[:, 0], "fwhm": width, "lorentzian_share": share}
        draws |= {"baseline": found.fixed_weights, "noise_std": self._noise_std(found.shared)}
        return Spectrum(self.shape, draws)

    def _noise_std(self, shared: Tensor) -> Tensor:
        return NOISE_FLOOR + self.noise * (2 * shared[..., 0]).exp()

    def _peak(self, own: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        unit = own / (2 * _EDGE) + 0.5
        share = (
            unit[..., 2]
            if SHAPES[self.shape].is_mixed
            else torch.zeros_like(own[..., 0]) + (self.shape == "lorentzian")
        )
        return 2 * unit[..., 0] - 1, self.narrowest * (self.log_range * unit[..., 1]).exp(), share


def chebyshev(x: Tensor, degree: int) -> Tensor:
    """The polynomials (degree + 1, n). Beyond ±1 they stay level, where they would soon be huge."""
    return (torch.arange(degree + 1, device=x.device)[:, None] * x.clamp(-1, 1).acos()).cos()


@dataclass(frozen=True)
class Spectrum:
    """Draws of the baseline, the noise, and the peaks. Those are (draws, m), with heights of 0 as padding."""

    shape: str
    draws: Values

    @property
    def areas(self) -> Tensor:
        return self.draws["height"] * self.draws["fwhm"] * SHAPES[self.shape].area(self.draws["lorentzian_share"])

    def thinned(self, count: int) -> "Spectrum":
        step = math.ceil(len(self.draws["height"]) / count)
        return replace(self, draws={name: values[::step] for name, values in self.draws.items()})

    def baseline(self, x: Tensor) -> Tensor:
        """(draws, n)"""
        return self.draws["baseline"] @ chebyshev(x, self.draws["baseline"].shape[1] - 1)

    def values(self, x: Tensor) -> Tensor:
        """(draws, n)"""
        total, draws = self.baseline(x), self.draws
        for rows in row_chunks(len(x), len(total), x.device):
            for center, height, width, share in zip(
                *(draws[name].mT[..., None] for name in _OF_A_PEAK), strict=True
            ):
                total[:, rows] += height * SHAPES[self.shape].profile((x[rows] - center) / width, share)
        return total


_OF_A_PEAK = "center", "height", "fwhm", "lorentzian_share"
