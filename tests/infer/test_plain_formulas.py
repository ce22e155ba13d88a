"""Densities that are written out for speed, against torch's own."""

import pyro.distributions as dist
import pytest
import torch

from pyro_msgp._core.isolation import seeded
from pyro_msgp._density.supports import total_log_prob
from pyro_msgp._infer.guides import NormalGuide


@pytest.mark.parametrize("kind", ["mean_field", "low_rank", "full_rank"])
def test_a_guides_density_and_slope_are_those_of_its_draws(kind):
    with seeded(0), torch.no_grad():
        root = torch.randn(5, 9, dtype=torch.float64)
        guide = NormalGuide(kind, root[:, 0], root @ root.T)
        for param in guide.params:
            param += 0.3 * torch.randn_like(param)
        noise = guide._noise(4)
        u, loc = guide._drawn(noise), guide.params[0].detach()
        spread = guide._drawn(torch.eye(noise.shape[1], dtype=torch.float64)) - loc
        scale = guide.scale if guide.scale.ndim == 2 else guide.scale.diag()
    normal = dist.MultivariateNormal(guide._point(loc), scale @ spread.T @ spread @ scale.T)
    expected = normal.log_prob(guide._point(u.requires_grad_()))
    torch.testing.assert_close(guide._log_prob(u), (expected, *torch.autograd.grad(expected.sum(), u)))


@pytest.mark.parametrize("shape", [(7,), (3, 7)])
def test_a_sum_of_squares_is_the_normal_density(shape):
    with seeded(0):
        loc, y = torch.randn(7, dtype=torch.float64).requires_grad_(), torch.randn(shape, dtype=torch.float64)
    std = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    totals = total_log_prob(dist.Normal(loc, std), y, 2.5, None, []), 2.5 * dist.Normal(loc, std).log_prob(y).sum()
    torch.testing.assert_close(*((total, *torch.autograd.grad(total, (loc, std))) for total in totals))
