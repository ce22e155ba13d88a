"""Rank-normalized split R-hat and effective sample sizes (Vehtari et al., 2021), for many values at once.

They equal ArviZ's. Importing ArviZ and taking the values one by one would cost more than sampling does.
"""

import numpy as np
from scipy import fft, special


def r_hat_and_ess(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each (k,), for draws (k, chains, draws of each)."""
    split = _split(draws)
    bulk, tail = map(_normal_scores, (split, np.abs(split - np.median(split, (1, 2), keepdims=True))))
    with np.errstate(all="ignore"):
        r_hat, ess = np.fmax(_r_hat(bulk), _r_hat(tail)), _ess(bulk)
    sound = np.isfinite(draws).all((1, 2))
    return np.where(sound & ~np.isnan(r_hat), r_hat, np.inf), np.where(sound, np.nan_to_num(ess), 0)


def tail_ess(draws: np.ndarray) -> np.ndarray:
    """(k,): the lesser of the 5% and the 95% quantile's. One at the largest of a few values needs no draws."""
    below = [
        _split(draws <= each).astype(float) for each in np.quantile(draws, [0.05, 0.95], (1, 2), keepdims=True)
    ]
    with np.errstate(all="ignore"):
        return np.min([np.where(each.all((1, 2)), each[0].size, np.nan_to_num(_ess(each))) for each in below], 0)


def _split(draws: np.ndarray) -> np.ndarray:
    half = draws.shape[-1] // 2
    return np.concatenate([draws[..., :half], draws[..., -half:]], 1)


def _normal_scores(draws: np.ndarray) -> np.ndarray:
    flat = draws.reshape(len(draws), -1)
    n, scores = flat.shape[1], np.empty_like(flat)
    # Tied draws share their mean rank, so the table is of half ranks.
    table = special.ndtri((np.arange(1, 2 * n) / 2 + 1 / 8) / (n + 1 / 4))
    for row, out in zip(flat, scores, strict=True):
        _, place, counts = np.unique(row, return_inverse=True, return_counts=True)
        out[:] = table[2 * counts.cumsum() - counts - 1][place]
    return scores.reshape(draws.shape)


def _r_hat(draws: np.ndarray) -> np.ndarray:
    return np.sqrt(draws.mean(2).var(1, ddof=1) / draws.var(2, ddof=1).mean(1) + 1 - 1 / draws.shape[2])


def _ess(draws: np.ndarray) -> np.ndarray:
    """By Geyer's rule: sum pairs of autocorrelations while they are positive, and never let them rise."""
    _, chains, n = draws.shape
    size = fft.next_fast_len(2 * n)
    power = np.abs(fft.rfft(draws - draws.mean(2, keepdims=True), size)) ** 2
    covariance = fft.irfft(power.mean(1), size)[:, :n] / n
    within = covariance[:, :1]
    rho = 1 - (within * n / (n - 1) - covariance) / (within + draws.mean(2).var(1, ddof=1, keepdims=True))
    rho[:, 0], count = 1, max(1, (n - 1) // 2)
    pairs = rho[:, : 2 * count].reshape(len(rho), count, 2).sum(2)
    kept = (pairs[:, :-1] > 0).cumprod(1)
    last = np.take_along_axis(rho, 2 * kept.sum(1, keepdims=True), 1)[:, 0].clip(min=0)
    time = 2 * (np.minimum.accumulate(pairs[:, :-1], 1) * kept).sum(1) - 1 + last
    return chains * n / np.maximum(time, 1 / np.log10(chains * n))
