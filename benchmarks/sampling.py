"""Effective draws a second, against NumPyro, and the cost of one gradient.

Each run has a fresh process, so that its time counts all compiling and warm-up, but not the imports.
"""

import json
import subprocess
import sys
import timeit
import warnings
from pathlib import Path

import numpy as np
import own_models
import pyro
import standard_models
import torch
from common import header, options, row, table, timed

from pyro_msgp import GaussianKernel, MultiscaleModel, run_nuts

OURS = "snelson", "varying_noise", "poisson_field"
PEER_SETTINGS = {"dense": {"dense_mass": True}, "diagonal": {}}


def our_model(name, folder, seed):
    if name == "snelson":
        X, y = table(folder, name)
        return MultiscaleModel(X, 6, y=y), (X, y)
    if name == "varying_noise":
        X, y = map(torch.from_numpy, table(folder, "mcycle"))
        return own_models.varying_noise(X), (X, (y - y.mean()) / y.std())
    if name == "poisson_field":
        data = own_models.poisson_data(seed)
        return own_models.poisson_field(data[0], GaussianKernel(0.2)), data
    return standard_models.MODELS[name](pyro, pyro.distributions, lambda a: torch.tensor(np.array(a))), ()


def one_run(sampler, name, folder, seed):
    model, arguments = our_model(name, Path(folder), seed)
    if sampler == "run_nuts":
        result, seconds = timed(run_nuts, model, *arguments, random_state=seed, verbose=False)
        draws = {key: value.unflatten(0, (4, -1)).numpy() for key, value in result.samples.items()}
    else:
        import numpyro_model as peer

        if name in OURS:
            kind = peer.collapsed if name == "snelson" else getattr(peer, name)
            model, start = peer.from_our_mode(kind, model, arguments, seed)
            draws, seconds = timed(peer.sample, model, seed, start, dense_mass=True, target_accept_prob=0.92)
        else:
            model = standard_models.MODELS[name](peer.numpyro, peer.dist, peer.jnp.asarray)
            draws, seconds = timed(peer.sample, model, seed, **PEER_SETTINGS[sampler])
    import arviz

    judged = [value for key, value in draws.items() if name not in OURS or key.endswith("sigma")]
    columns = np.concatenate([value.reshape(4, 1000, -1) for value in judged], -1).transpose(2, 0, 1)
    return float(max(map(arviz.rhat, columns))), float(min(map(arviz.ess, columns))), seconds


def compare(chosen, name, samplers):
    for seed in chosen.seeds:
        rates = []
        for title, sampler in samplers:
            command = [sys.executable, __file__, "one", json.dumps([sampler, name, str(chosen.data), seed])]
            done = subprocess.run(command, stdout=subprocess.PIPE, check=True)
            r_hat, ess, seconds = json.loads(done.stdout.splitlines()[-1])
            rates.append(ess / seconds)
            figures = f"{r_hat:.3f}", f"{ess:.0f}", f"{seconds:.1f}", f"{rates[-1]:.1f}"
            row(name, seed, title, *figures, f"{rates[0] / rates[-1]:.1f}×")


def gradient():
    """20 basis functions and 2,000 rows in two dimensions, on one thread."""
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(2000, 2))
    y = np.sin(7 * X[:, 0]) * np.cos(6 * X[:, 1]) + 0.3 * rng.standard_normal(len(X))
    torch.set_num_threads(1)
    model = MultiscaleModel(X, 20, y=y)

    def seconds_and_steps(draws):
        lengths = {"num_chains": 1, "num_warmup": 0, "num_samples": draws, "max_tree_depth": 6}
        result, seconds = timed(run_nuts, model, X, y, **lengths, random_state=0, verbose=False)
        return np.array([seconds, result.stats["n_steps"].sum()])

    seconds_and_steps(1)
    seconds, steps = seconds_and_steps(300) - seconds_and_steps(10)
    terms, coefficients, block, square = (
        torch.rand(s).double() for s in [(5, 2000), (20, 5), (22, 2000), (22, 22)]
    )
    tril, values = torch.eye(20).double() + square[:20, :20].tril(), torch.empty(20, 2000).double()

    wide, solved = torch.empty_like(block), torch.empty_like(values)

    def least(whiten):
        torch.mm(coefficients, terms, out=values).exp_()
        _ = block @ block.mT, torch.mm(square, block, out=wide), values @ terms.mT
        if whiten:
            torch.linalg.solve_triangular(tril, values, upper=False, out=solved)
            _ = torch.linalg.solve_triangular(tril.mT, values, upper=True, out=solved) @ values.mT

    header("one leapfrog step, µs", "exp and products alone", "ratio", "with the whitening's too", "ratio")
    bare = [min(timeit.repeat(lambda w=whiten: least(w), number=200, repeat=5)) / 200 for whiten in (False, True)]
    cells = [cell for each in bare for cell in (f"{1e6 * each:.0f}", f"{seconds / steps / each:.2f}")]
    row(f"{1e6 * seconds / steps:.0f}", *cells)


if __name__ == "__main__":
    # The table reports convergence itself.
    warnings.simplefilter("ignore")
    if sys.argv[1:2] == ["one"]:
        print(json.dumps(one_run(*json.loads(sys.argv[2]))))
        sys.exit()
    chosen = options(__doc__, [*OURS, *standard_models.MODELS, "gradient"])
    if chosen.only != ["gradient"]:
        header("model", "seed", "sampler", "R-hat", "least ESS", "seconds", "ESS a second", "ours over this")
    for part in chosen.only:
        if part == "gradient":
            gradient()
        elif part in OURS:
            compare(chosen, part, [("run_nuts", "run_nuts"), ("NumPyro", "dense")])
        else:
            peers = [(f"NumPyro, {mass}", mass) for mass in PEER_SETTINGS]
            compare(chosen, part, [("run_nuts", "run_nuts"), *peers])
