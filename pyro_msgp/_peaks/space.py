"""Any number of peaks on a smooth baseline. The priors are listed in docs/peaks.md."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pyro.distributions as dist
import torch
from scipy import ndimage
from torch import Tensor

from .._core.dataset import Dataset, row_chunks
from .._core.parameter import Values
from .._core.units import Scale
from .._infer.jump.space import Regression, Shift, Space
from .._infer.jump.walker import Draws
from .._model.auto_prior import log_prior_m
from .detector import Censoring
from .misfit import MOST, Envelopes
from .shapes import SHAPES, Form

WIDEST = 1.0
"""Of a peak at half its height. The inputs run from −1 to 1."""
_EDGE = math.sqrt(3)
"""A uniform prior with a standard deviation of 1 reaches this far."""
_SLOWEST_DECAY = 0.7


_PLAIN_TAIL, _PLAIN_LEAN, _SHARE_STD = 0.6, 1.0, 0.8
"""Under "auto", these give a prior chance of a half to no tail and to no Lorentzian share, and 0.7 to no lean."""
_KNOTS, _NEARBY = 256, 15
"""Of the table of places; and the points over which the spacing of x is a median."""

FORM = slice(3, 6)
"""The shared numbers that give the tail, the Lorentzian share and the lean."""

_FINEST = 1e-7
"""The least noise, as a share of the targets' standard deviation."""


class Peaks(Space):
    """``data`` have one input, from −1 to 1, and standardized targets. For ``counts``, that scale leads back.

    The shared numbers give the noise, the baseline's size, how fast its coefficients decay, and the form of all
    peaks. A peak's own give its center, its width, its share in a Voigt shape, and the
    scale of its height's prior. The center's number is its rank among the points, so that the prior and the least
    width follow an uneven axis.
    """

    batch = 64

    def __init__(self, data: Dataset, shape: str, sign: str, degree: int, most: int, counts: Scale | None) -> None:
        self.X, self.shape, self.counts, x = data.X, shape, counts, data.X[:, 0]
        self.regression = Regression(data, chebyshev(x, degree))
        self.positive, self.sign = sign != "both", -1.0 if sign == "negative" else 1.0
        # A tail as heavy as the regressor's would let broad, faint peaks stand in for the baseline.
        self.log_prior_m = log_prior_m(dist.Geometric(x.new_tensor(0.5)), most)
        self.n_own, self.start = 3 + (shape == "voigt"), x.new_zeros(6)
        distinct = x.unique().numpy()
        self.n_distinct = len(distinct)
        ranks = np.linspace(0, len(distinct) - 1, _KNOTS + 1)
        spacings = ndimage.median_filter(np.diff(distinct), _NEARBY, mode="nearest")
        self._places = x.new_tensor(np.interp(ranks, np.arange(len(distinct)), distinct))
        self._spacings = x.new_tensor(np.interp(ranks, np.arange(len(spacings)) + 0.5, spacings))
        # Differences between neighbors are mostly noise. Where most are zero, the targets were rounded.
        steps = data.y[x.argsort(stable=True)].diff().abs()
        self.censoring = Censoring.of(data.y[x.argsort(stable=True)].numpy(), counts is not None)
        is_measured = torch.from_numpy(self.censoring.side == 0)
        steps = steps[is_measured[1:] | is_measured[:-1]]
        rounding = float(steps[steps > 0].min()) / math.sqrt(12) if steps.any() else 0.0
        self.least_noise = max(rounding if counts is None and steps.median() == 0 else 0.0, _FINEST)
        self.noise = max(float(steps.median()) / 0.954, rounding, 10 * _FINEST)
        self.log_heights = (
            math.log(2 * self.noise),
            math.log(max(float(data.y.max() - data.y.min()), 2 * self.noise)),
        )
        noise, size, decay, tail, share, lean = torch.diag(x.new_ones(6))
        self.shifts = ([Shift(noise, changes_noise=True)] if counts is None else []) + [Shift(size), Shift(decay)]
        self.shifts += [
            Shift(axis, x.new_zeros(self.n_own), waits=True)
            for axis in {"auto": [tail, share, lean, tail - lean / 3], "skewed": [tail]}.get(shape, [])
        ]
        self.widening = _EDGE / (WIDEST / self._spacings.median()).log() * torch.diag(x.new_ones(self.n_own))[1]

    def narrowest(self, centers: np.ndarray) -> np.ndarray:
        """The least full width of peaks at these places."""
        return np.interp(centers, self._places.numpy(), self._spacings.numpy())

    def describe_shared(self, shared: Tensor) -> list[Tensor]:
        # The baseline may be anything from as small as the noise to as large as the peaks.
        low = min(0.0, math.log(self.noise))
        size, decay = (
            (low / 2 + max(1.5, -low / 3) * shared[1]).exp(),
            _SLOWEST_DECAY * torch.special.ndtr(shared[2]),
        )
        powers = torch.arange(len(self.regression.fixed) - 1, device=shared.device)
        precisions = torch.cat([shared.new_full((1,), 1e-2), (size * (powers * decay.log()).exp()) ** -2])
        return [-0.5 * shared.square().sum(), shared.new_ones(()), self._noise_std(shared).square(), precisions]

    def describe_own(self, shared: Tensor, own: Tensor) -> list[Tensor]:
        center, width, form = self._peak(shared, own)
        constant = -(self.n_own - 1) * math.log(2 * _EDGE) - 0.5 * math.log(2 * math.pi)
        log_prior = torch.where((own[:-1].abs() < _EDGE).all(), constant - 0.5 * own[-1].square(), -math.inf)
        reach = SHAPES[self.shape].reach(form) * width
        ranks = width / (self._by_rank(self._spacings, own) * self.n_distinct)
        return [log_prior, center - reach, center + reach, _EDGE * ranks]

    def column(self, shared: Tensor, own: Tensor, X: Tensor) -> list[Tensor]:
        center, width, form = self._peak(shared, own)
        return [self.sign * SHAPES[self.shape].profile((X[:, 0] - center) / width, form)]

    def overlaps(self, shared: Tensor, pairs: Tensor) -> list[Tensor]:
        low, high = self.log_heights
        return [((low + high) / 2 + (0.3 + (high - low) / 4) * pairs[0, 0, -1]).exp(), pairs.new_zeros(len(pairs))]

    def spectrum(self, found: Draws) -> "Spectrum":
        center, width, form = self._peak(found.shared[:, None], found.own)
        draws = {"center": center, "height": self.sign * found.weights[:, 0], "fwhm": width}
        draws |= {name: each + 0 * center for name, each in zip(OF_A_PEAK[3:], form, strict=True)}
        draws |= {
            "baseline": found.fixed_weights,
            "noise_std": (self.counts is None) * self._noise_std(found.shared),
        }
        return Spectrum(self.shape, draws)

    def _noise_std(self, shared: Tensor) -> Tensor:
        return self.least_noise + self.noise * (2 * shared[..., 0]).exp()

    def _peak(self, shared: Tensor, own: Tensor) -> tuple[Tensor, Tensor, Form]:
        unit, nothing = own / (2 * _EDGE) + 0.5, 0 * shared[..., 3]
        form = Form(nothing + (self.shape == "lorentzian"), nothing)
        if self.shape == "voigt":
            form = Form(unit[..., 2], nothing)
        elif self.shape == "skewed":
            form = Form(nothing, shared[..., 3].sinh())
        elif self.shape == "auto":
            tail = shared[..., 3] - shared[..., 3].clamp(-_PLAIN_TAIL, _PLAIN_TAIL)
            lean = shared[..., 5] - shared[..., 5].clamp(-_PLAIN_LEAN, _PLAIN_LEAN)
            form = Form((_SHARE_STD * shared[..., 4]).clamp(0, 1), (1.5 * tail).sinh(), 0.9 * lean.tanh())
        narrowest = self._by_rank(self._spacings, own)
        width = narrowest * ((WIDEST / narrowest).log() * unit[..., 1]).exp()
        # The data fix a peak's middle whatever its form, but not its maximum.
        return self._by_rank(self._places, own) - width * SHAPES[self.shape].middle(form), width, form

    def numbers_of(self, form: np.ndarray) -> np.ndarray:
        """The shared numbers ``FORM`` that give this Lorentzian share, tail and lean."""
        share, tail, lean = form
        if self.shape != "auto":
            return np.array([np.arcsinh(tail), 0, 0])
        tail, lean = np.arcsinh(tail) / 1.5, np.arctanh(np.clip(lean / 0.9, -0.99, 0.99))
        return np.array(
            [tail + _PLAIN_TAIL * np.sign(tail), share / _SHARE_STD, lean + _PLAIN_LEAN * np.sign(lean)]
        )

    def _by_rank(self, table: Tensor, own: Tensor) -> Tensor:
        place = (_KNOTS * (own[..., 0] / (2 * _EDGE) + 0.5)).clamp(0, _KNOTS - 1e-9)
        index = place.floor().long()
        return torch.lerp(table.take(index), table.take(index + 1), place - place.floor())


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
        return (
            self.draws["height"]
            * self.draws["fwhm"]
            * SHAPES[self.shape].area(Form(*(self.draws[name] for name in OF_A_PEAK[3:])))
        )

    def with_heights(self, is_kept: Tensor) -> "Spectrum":
        return replace(self, draws=self.draws | {"height": self.draws["height"] * is_kept})

    @property
    def feet(self) -> Tensor:
        """(draws, m): which peaks are feet of others.

        A foot is under 3% as high as a peak that stands on it. Real lines have such tails and steps at their base,
        which no shape of ours follows, so they count as baseline.
        """
        kept = []
        for center, height, width in zip(*(self.draws[name].split(64) for name in OF_A_PEAK[:3]), strict=True):
            is_low = height[..., None].abs() < MOST * height[:, None].abs()
            kept.append((is_low & ((center[..., None] - center[:, None]).abs() < 1.25 * width[..., None])).any(-1))
        return torch.cat(kept)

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
            for center, height, width, *form in zip(
                *(draws[name].mT[..., None] for name in OF_A_PEAK), strict=True
            ):
                total[:, rows] += height * SHAPES[self.shape].profile((x[rows] - center) / width, Form(*form))
        return total

    def envelopes(self, x: Tensor) -> Envelopes:
        """Of the last draw's peaks."""
        center, height, width, *form = (self.draws[name][-1][:, None] for name in OF_A_PEAK)
        z = (x - center) / width
        return Envelopes.of(z.numpy(), height.numpy(), SHAPES[self.shape].profile(z, Form(*form)).numpy())


OF_A_PEAK = "center", "height", "fwhm", "lorentzian_share", "tail", "lean"
