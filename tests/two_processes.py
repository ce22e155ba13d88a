"""Run by test_scale.py under torchrun. The shards differ in size, and each covers only part of the inputs."""

import sys
from functools import partial
from pathlib import Path

import torch
from support import wave
from torch import distributed

from pyro_msgp import MultiscaleModel, MultiscaleRegressor
from pyro_msgp._inference.lbfgs import value_and_gradient
from pyro_msgp._inference.target import Call, Target
from pyro_msgp._math.objectives import OBJECTIVES
from pyro_msgp._math.rows import Rows
from pyro_msgp._math.team import DistributedTeam

distributed.init_process_group("gloo")
rank, team, found, sizes = distributed.get_rank(), DistributedTeam(), {}, []
all_reduce = distributed.all_reduce
distributed.all_reduce = lambda tensor: sizes.append(tensor.numel()) or all_reduce(tensor)

X, y = wave(14_000)
mine = (X[:, 0] < 1) == (rank == 0)


def log_density(target, team, z):
    return target.log_density(team.shared(z))


for objective in OBJECTIVES:
    model = MultiscaleModel(X, 5, y=y, objective=objective)
    for name, rows in [(objective, Rows(X[mine], y[mine], team=team)), (f"{objective} alone", Rows(X, y))]:
        target = Target(Call(model._score, (rows,)))
        found[name] = value_and_gradient(partial(log_density, target, rows.team), target.start + 0.1)

new = torch.linspace(-1.9, 1.9, 20)[:, None]
shared = MultiscaleRegressor(5, objective="vfe", distributed=True, verbose=False).fit(X[mine], y[mine])
alone = MultiscaleRegressor(5, objective="vfe", random_state=0, verbose=False).fit(X, y)
for name, regressor in [("predictions", shared), ("predictions alone", alone)]:
    found[name] = list(map(torch.from_numpy, regressor.predict(new, return_std=True)))
found["largest message"] = max(sizes)

y[3] = torch.nan if rank == 1 else 0
try:
    shared.fit(X, y)
except ValueError as error:
    found["error"] = str(error)
torch.save(found, Path(sys.argv[1], f"{rank}.pt"))
distributed.destroy_process_group()
