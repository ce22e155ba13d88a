"""What a spectrum's residuals hold besides independent noise, learned in a short run before the chains.

No real peak has exactly our shape, and real noise is often smooth. A sampler that knew of neither would explain
both by more peaks. So each point's variance gets a part in proportion to the peaks near it, and both parts count
only once for each stretch over which they are correlated.
"""

from typing import NamedTuple

import numpy as np

MOST = 0.03
"""The share of a peak's height that may be put down to its shape. An EMG misses real tails by about 2%."""

UNEXPLAINED = 1.5 * MOST
"""From this share, another peak or another shape is the likelier cause."""

_LEAST = 1e-4
"""Under the peaks. Data without noise would otherwise ask for more digits than the shapes have."""

_CLEAR = 5.0
"""The standard errors by which a misfit must show."""

CORE, _WINGS = 1.5, 6.0
"""In full widths: where a misfit is measured, and over what distance it fades. Tails and steps end within that."""


class Envelopes(NamedTuple):
    """Sums over the peaks of squared heights, times what falls off with the distance. Each is (n,)."""

    profile: np.ndarray
    core: np.ndarray
    """A broader outline, which ends at ``CORE``."""
    wings: np.ndarray
    """The same without an end, times the number of points over which a miss is correlated. That grows outward."""

    @classmethod
    def of(cls, z: np.ndarray, heights: np.ndarray, profiles: np.ndarray) -> "Envelopes":
        """From each peak's distances in its own widths (m, n), its height (m, 1), and its shape (m, n)."""
        outline, points = 1 / (1 + 2 * np.abs(z)), np.maximum(1, (np.abs(z) < 0.5).sum(1, keepdims=True))
        parts = profiles**2, outline**2 * (np.abs(z) < CORE), points * outline * np.exp(-np.abs(z) / _WINGS)
        return cls(*((heights**2 * part).sum(0) for part in parts))


class Misfit(NamedTuple):
    noise: float
    """Its standard deviation."""
    noise_span: float
    """The points whose noise counts as one."""
    share: float
    """Of the peaks' heights."""
    is_smooth: bool
    """If not, it is only more noise under the peaks."""

    def variance(self, envelopes: Envelopes) -> np.ndarray:
        """(n,): what it adds to that of the noise, where each point has the weight 1 / ``noise_span``."""
        of_shape = min(self.share, MOST) ** 2 * (envelopes.wings if self.is_smooth else envelopes.core)
        return _LEAST**2 * envelopes.profile + of_shape / self.noise_span


def measure_misfit(
    residuals: np.ndarray, known: np.ndarray, envelopes: Envelopes, least_noise: float | None
) -> Misfit:
    """From the residuals in order along x. Without a ``least_noise``, the ``known`` variance is all the noise."""
    noise, far = 0.0, envelopes.wings <= np.median(envelopes.wings)
    if least_noise is not None:
        # Medians, so that a peak that is still to be found counts for little.
        noise = np.sqrt(max(np.median(residuals[far] ** 2) / 0.455 - np.median(known[far]), least_noise**2))
    variance = known + noise**2 + _LEAST**2 * envelopes.profile
    z, share = residuals / np.sqrt(variance), 0.0
    under, ratios = envelopes.core > 0, envelopes.core / variance
    # Counts are independent, and where they are low the signs of their residuals are nearly all alike.
    span = 1.0 if least_noise is None else _span(z, far)
    if ratios @ (z**2 - 1) > _CLEAR * np.sqrt(2 * span * (ratios @ ratios)):
        share = MOST
        for _ in range(5):
            # The mean excess, with each point weighted by what it can tell of that.
            weights = envelopes.core / (variance + share**2 * envelopes.core) ** 2
            share = np.sqrt(max(0, weights @ (residuals**2 - variance)) / (weights @ envelopes.core))
    under &= share**2 * envelopes.core > variance
    misfit = Misfit(float(noise), 1.0, float(share), is_smooth=under.sum() < 30 or _span(z, under) > 1)
    if least_noise is None:
        return misfit
    return misfit._replace(
        noise_span=min(
            _span(z, (far | (misfit.variance(envelopes) < variance)) & (np.abs(z) < 3)), max(1, len(z) / 20)
        )
    )


def _span(z: np.ndarray, chosen: np.ndarray) -> float:
    """The integrated autocorrelation of the ``chosen`` residuals, up to its first lag that is not positive.

    A fit has taken out their slowest part, so what lies beyond 1 is doubled.
    """
    # Signs, so that a few large residuals count for little.
    z = np.where(chosen, np.sign(z), 0)
    if not z.any():
        return 1.0
    correlation = np.fft.irfft(np.abs(np.fft.rfft(z, 2 * len(z))) ** 2)[1 : len(z)] / (z @ z)
    if correlation[0] < 3.5 / np.sqrt(chosen.sum()):
        return 1.0
    correlation = np.sin(np.pi / 2 * correlation)
    return float(1 + 4 * correlation[: np.argmax(np.append(correlation, 0) <= 0)].sum())
