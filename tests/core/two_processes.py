"""Run by test_dataset.py under torchrun. The shards differ in size, and each covers only part of the inputs."""

import sys
from pathlib import Path

import torch
from support import wave
from torch import distributed

from pyro_msgp import MultiscaleModel, MultiscaleRegressor, log_density
from pyro_msgp._core.dataset import Dataset
from pyro_msgp._objectives.gaussian_noise import OBJECTIVES

distributed.init_process_group("gloo")
rank, found, sizes = distributed.get_rank(), {}, []
all_reduce = distributed.all_reduce
distributed.all_reduce = lambda tensor: sizes.append(tensor.numel()) or all_reduce(tensor)

X, y = wave(int(sys.argv[2]))
mine = (X[:, 0] < 1) == (rank == 0)

for objective in OBJECTIVES:
    model = MultiscaleModel(X, 5, y=y, objective=objective)
    for name, data in [
        (objective, Dataset(X[mine], y[mine], is_shard=True)),
        (f"{objective} alone", Dataset(X, y)),
    ]:
        density = log_density(model, data)
        found[name] = density.value_and_gradient(density.start + 0.1)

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
