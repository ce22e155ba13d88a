"""Taking new rows into the posterior of the weights, with all else held fixed."""

from dataclasses import replace

import torch

from .._math.rows import Rows
from .._math.span import solve_transposed
from .posterior import Posterior


@torch.no_grad()
def updated(posterior: Posterior, rows: Rows) -> Posterior:
    """The earlier posterior is the prior for these rows. Whitening by it first keeps every digit."""
    ((span, draws),), tril = posterior.groups, posterior.precision_tril
    assert tril is not None
    information, pull = torch.diag(torch.ones_like(tril[0])), torch.zeros_like(tril[0])
    for chunk in rows.chunks(len(tril), tril.device):
        white = posterior.white_design(span, chunk.X)[0]
        variance = draws["noise_std"].square() + (0 if chunk.known_std is None else chunk.known_std.square())
        if posterior.objective == "fitc":
            variance = variance + span.residuals(chunk.X)[0]
        information += (white / variance) @ white.mT
        pull += (white / variance) @ (chunk.y - posterior.latent(chunk.X))
    factor = torch.linalg.cholesky(information)
    step, m = solve_transposed(tril, torch.cholesky_solve(pull[:, None], factor)[:, 0]), draws["weights"].shape[1]
    moved = {"weights": draws["weights"] + step[:m], "intercept": draws["intercept"] + step[m:].sum()}
    return replace(posterior, draws=draws | moved, precision_tril=tril @ factor)
