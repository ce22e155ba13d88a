"""Pareto smoothed importance sampling (Vehtari et al. 2024), which tests a guide and corrects its draws."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor

from .._core.parameter import Values
from .._runtime.diagnosis import GuideTest

FEWEST = 200
"""With fewer draws, the tail is too short to fit."""


class Importance(NamedTuple):
    weights: np.ndarray
    """They sum to 1."""
    pareto_k: float
    """The shape of the ratios' tail. Above 0.7, no feasible number of draws corrects the guide."""

    @property
    def test(self) -> GuideTest:
        count = len(self.weights)
        share = 1 / (count * float(self.weights @ self.weights)) if math.isfinite(self.pareto_k) else 0.0
        return GuideTest(self.pareto_k, share, count)

    def resampled(self, count: int) -> Tensor:
        """The numbers of so many draws, in random order. Systematic resampling repeats as few as it can."""
        steps = (np.arange(count) + float(torch.rand((), device="cpu"))) / count
        chosen = np.searchsorted(self.weights.cumsum(), steps).clip(max=len(self.weights) - 1)
        return torch.from_numpy(chosen)[torch.randperm(count, device="cpu")]


class Tested(NamedTuple):
    """Draws from a guide, with their weights."""

    importance: Importance
    select: Callable[[Tensor], Values]
    """From the numbers of some of the draws to their sites' values."""


def smoothed(log_ratios: np.ndarray) -> Importance:
    """From log p − log q at draws from q. NaN stands for a draw at which the model fails."""
    log_ratios = np.nan_to_num(log_ratios, nan=-np.inf, neginf=-np.inf)
    if not np.isfinite(log_ratios).any():
        return Importance(np.full(len(log_ratios), 1 / len(log_ratios)), math.inf)
    ratios, order = np.exp(log_ratios - log_ratios.max()), log_ratios.argsort()
    size = math.ceil(min(len(ratios) / 5, 3 * math.sqrt(len(ratios))))
    tail, cutoff = order[-size:], ratios[order[-size - 1]]
    if cutoff > 1 - 1e-4:
        # The guide is the posterior, but for rounding.
        return Importance(ratios / ratios.sum(), 0.0)
    excess = ratios[tail] - cutoff
    if excess[size // 4] < 1e-200:
        return Importance(ratios / ratios.sum(), math.inf)
    k, scale = _generalized_pareto(excess)
    levels = (np.arange(size) + 0.5) / size
    ratios[tail] = np.minimum(cutoff + scale * special.boxcox(1 / (1 - levels), k), 1)
    return Importance(ratios / ratios.sum(), k)


def _generalized_pareto(ascending: np.ndarray) -> tuple[float, float]:
    """Its shape and scale, by the method of Zhang and Stephens (2009), with the shape pulled a little to ½."""
    n, count = len(ascending), 30 + math.isqrt(len(ascending))
    quartile = ascending[int(n / 4 + 0.5) - 1]
    rates = 1 / ascending[-1] + (1 - np.sqrt(count / (np.arange(count) + 0.5))) / (3 * quartile)
    shapes = np.log1p(-rates[:, None] * ascending).mean(1)
    rate = special.softmax(n * (np.log(-rates / shapes) - shapes - 1)) @ rates
    shape = np.log1p(-rate * ascending).mean()
    return float((n * shape + 5) / (n + 10)), float(-shape / rate)
