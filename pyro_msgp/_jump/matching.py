"""Finding the same peak again in draws that number their peaks differently."""

import numpy as np

_SEEDS = 24
"""The draws whose peaks are looked for in the others."""
_TOLERANCES = 0.5, 1.0, 1.6
"""How far a match may be: in its center, as a share of the width; in the logs of its width and of its height."""


def recurring_peaks(
    center: np.ndarray, width: np.ndarray, height: np.ndarray, least: float
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each peak that is in at least this share of the draws: those draws, and its place in each.

    The arguments are (draws, m), with heights of 0 as padding. No peak of a draw is counted twice.
    """
    free = height > 0
    points = np.stack([center, np.log(width), np.log(np.where(free, height, 1))], -1)

    def matches(peak: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        units = np.multiply(_TOLERANCES, [np.exp(peak[1]), 1, 1])
        distances = np.where(free, np.square((points - peak) / units).sum(-1), np.inf)
        draws = np.flatnonzero(distances.min(1) < 1)
        return draws, distances[draws].argmin(1)

    step, found = max(1, len(points) // _SEEDS), []
    seeds = points[::step][free[::step]]
    for peak in sorted(seeds, key=lambda seed: (-len(matches(seed)[0]), -seed[2])):
        members = matches(peak)
        for _ in range(2):
            # One draw's peak may lie at the edge of its kind.
            members = matches(np.median(points[members], 0)) if len(members[0]) else members
        if len(members[0]) >= max(1, least * len(points)):
            found.append(members)
            free[members] = False
    return sorted(found, key=lambda members: np.median(center[members]))
