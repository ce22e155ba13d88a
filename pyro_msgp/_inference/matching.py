"""Giving exchangeable basis functions the same numbers in every draw."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from .._math.family import by_output
from .._pyro.layout import Layout
from .target import Values


def match_basis_functions(layout: Layout, draws: Values) -> Values:
    """Renumber each draw's basis functions to agree with the others. Every draw stays the same function.

    Each basis function is summarized as a normal over its center and log width. Draws are assigned to those
    summaries and the summaries refitted, until no assignment changes.
    """
    own = layout.own(draws)
    points = torch.cat([(own["centers"] - own["centers"][0, 0]) / layout.spread, own["sigma"].log()], -1)
    order = torch.from_numpy(_orders(points.cpu().double().numpy())).to(points.device)
    draw = torch.arange(len(order), device=order.device)[:, None]
    keys = ("centers", "log_width", "sigma", "sigma_ratio", "covariance")
    matched = {key: own[key][draw, order] for key in keys if key in own}
    matched["weights"] = own["weights"].movedim(-1, 1)[draw, order].movedim(1, -1)
    if "white_weights" in own:
        matched["white_weights"] = _whiten(layout, own | matched)
    return draws | {layout.prefix + key: value.to(layout.dtype) for key, value in matched.items()}


def _orders(points: np.ndarray) -> np.ndarray:
    """For points (draws, m, k): which basis function of each draw takes each number, (draws, m)."""
    order = np.argsort(points[..., 0], axis=1)
    mean, variance = points[0, order[0]], np.ones_like(points[0]) * points.var((0, 1))
    for _ in range(20):
        scale = variance + 1e-12
        previous = order
        order = np.stack(
            [linear_sum_assignment(((p - mean[:, None]) ** 2 / scale[:, None]).sum(-1))[1] for p in points]
        )
        matched = np.take_along_axis(points, order[..., None], 1)
        mean, variance = matched.mean(0), matched.var(0)
        if (order == previous).all():
            break
    return order[:, np.argsort(mean[:, 0])]


def _whiten(layout: Layout, own: Values) -> Tensor:
    # Whitening depends on the order of the basis, so those weights cannot simply be permuted.
    parts = layout.family.spans(own)
    white = [by_output(part["weights"]) @ span.precision_tril for span, part in parts]
    return torch.cat(white).view(own["weights"].shape)
