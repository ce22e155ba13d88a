"""Finding the same bump again in draws that number their bumps differently."""

import numpy as np

_SEEDS, _SCREEN = 24, 250
"""The draws whose bumps are looked for in the others; and those that tell which to look for first."""
_CENTER, _WIDTH, _HEIGHT = 0.5, 1.0, 1.6
"""How far a match may be: in its center, as a share of the width; in the logs of its width and of its height."""


def recurring(center: np.ndarray, width: np.ndarray, height: np.ndarray, least: float) -> np.ndarray:
    """(draws, k): for each bump that is in at least this share of the draws, its place in each, or −1.

    Centers and full widths at half maximum are (draws, m, d). Heights are (draws, m), with 0 as padding. No bump
    of a draw is counted twice, and they are sorted by their first coordinate.
    """
    free, d = height != 0, center.shape[-1]
    # The last coordinate keeps the two signs far apart.
    sizes = np.stack([np.log(np.where(free, np.abs(height), 1)) / _HEIGHT, 2.0 * (height > 0)], -1)
    points = np.concatenate([center, np.log(width) / (_WIDTH * np.sqrt(d)), sizes], -1)

    def matches(bump: np.ndarray, step: int = 1) -> tuple[np.ndarray, np.ndarray]:
        reach = _CENTER * np.exp(bump[d : 2 * d] * _WIDTH * np.sqrt(d))
        draws, places = np.nonzero(free[::step] & (np.abs(center[::step, :, 0] - bump[0]) < reach[0]))
        distances = np.square((points[step * draws, places] - bump) / np.append(reach, np.ones(d + 2))).sum(-1)
        order = np.lexsort([distances, draws])
        order = order[distances[order] < 1]
        nearest = order[np.unique(draws[order], return_index=True)[1]]
        return draws[nearest], places[nearest]

    step, screen, clusters = max(1, len(points) // _SEEDS), max(1, len(points) // _SCREEN), []
    seeds = points[::step][free[::step]]
    for bump in sorted(seeds, key=lambda seed: (-len(matches(seed, screen)[0]), -seed[-2])):
        if len(matches(bump, screen)[0]) * screen < 0.25 * least * len(points):
            continue
        members = matches(bump)
        for _ in range(2):
            # One draw's bump may lie at the edge of its kind.
            members = matches(np.median(points[members], 0)) if len(members[0]) else members
        if len(members[0]) >= max(1, least * len(points)):
            clusters.append(members)
            free[members] = False

    places = np.full((len(points), len(clusters)), -1)
    for k, (draws, members_places) in enumerate(
        sorted(clusters, key=lambda members: np.median(center[members][:, 0]))
    ):
        places[draws, k] = members_places
    return places
