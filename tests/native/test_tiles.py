"""Programs that sweep long rows in tiles, against torch."""

import numpy as np
import pytest
import torch

from pyro_msgp._native.recorder import compile_function
from pyro_msgp._native.tape import TILED
from pyro_msgp._native.tiles import TILE


def mixed(count):
    return lambda a, b, z: (z[:count, None] * z[None, -count:] @ (a * z[:count, None] + b).exp()).square().mean(0)


STEPS = [
    lambda a, b, z: a * b,
    lambda a, b, z: (z[0] * a).sigmoid() - b,
    lambda a, b, z: a - b.mean(),
    lambda a, b, z: a / (1 + b.square().mean()),
    lambda a, b, z: a * b[-1] + b[0],
    lambda a, b, z: torch.cat([a.diff(), b[:1]]),
    lambda a, b, z: b + (a[1:] * a[:-1]).mean(),
    lambda a, b, z: a.flip(0) + b,
    lambda a, b, z: (a.cumsum(0) / len(a)) * b,
    lambda a, b, z: torch.stack([a, b], 1).square() @ z[:2],
    lambda a, b, z: torch.linalg.solve_triangular(z[:4].view(2, 2).exp(), torch.stack([a, b]), upper=False)[1],
    mixed(3),
    mixed(14),
]


@pytest.mark.medium
@pytest.mark.parametrize("seed", range(12))
def test_any_chain_of_sweeps_has_torchs_value_and_gradient(seed):
    random = np.random.default_rng(seed)
    data = torch.tensor(random.uniform(-1, 1, (2, TILED + [0, 1, TILE + 77][seed % 3])))
    plan = [(STEPS[random.integers(len(STEPS))], *random.integers(k + 2, size=2)) for k in range(6)]
    plan.append((STEPS[seed], 7, 0))

    def function(z):
        rows = [data[0] * z[1], data[1] + z[2]]
        for step, first, second in plan:
            rows.append(step(rows[first], rows[second], z).clamp(-3, 3))
        return sum(row @ data[k % 2] for k, row in enumerate(rows))

    program = compile_function(function, torch.full((16,), 0.1, dtype=torch.float64))
    for point in random.uniform(-0.5, 0.5, (2, 16)):
        z = torch.tensor(point, requires_grad=True)
        expected = function(z)
        np.testing.assert_allclose(
            program.at(point), [expected.item(), *torch.autograd.grad(expected, z)[0]], 1e-9, 1e-9
        )


def test_what_is_summed_at_once_takes_the_room_of_a_tile():
    x = torch.linspace(-1, 1, 50_001, dtype=torch.float64)

    def function(z):
        return (z[:3] @ (z[3:, None] * x).exp() - x).square().sum()

    point = torch.tensor([0.3, -0.2, 0.5, 1.0, -1.0, 0.1], dtype=torch.float64)
    program = compile_function(function, point)
    np.testing.assert_allclose(program(point.numpy())[1], torch.func.grad(function)(point), 1e-11)
    assert len(program.workspace) < 2.5 * len(x), "It holds x and a row of ones, and little else."
