"""One table for a GPU: our seconds there, beside a peer's there and our own on the CPU.

On a CPU, or with --share, it takes a share of the rows and of the basis functions. A peer that is not installed,
or that runs out of memory, is left blank. NumPyro runs wherever JAX puts it.
"""

import argparse
import importlib.util
import warnings
from pathlib import Path

import many_rows
import numpy as np
import torch
from common import customary_split, header, row, timed

from pyro_msgp import MultiscaleModel, MultiscaleRegressor, log_density

CPU_ROWS = 100_000
"""The CPU's time for more rows is scaled from so many, and marked, to keep the whole run to minutes."""


def seconds_of(step):
    """Each step ends in a number on the host, so the card has finished it."""
    step()
    return min(timed(step)[1] for _ in range(2))


def table(n, device):
    X = torch.tensor(np.random.default_rng(0).uniform(-2, 2, (n, 8)), device=device)
    return X, X.sum(1).sin()


def our_step(n, m, device):
    X, y = table(n, device)
    model = MultiscaleModel(X[:20_000], m, y=y[:20_000], objective="vfe", priors={"centers": "exchangeable"})
    density = log_density(model, X, y)
    return seconds_of(lambda: density.value_and_gradient(density.start))


def bare_products(n, m, device):
    """ΦΦᵀ, and an m × m by m × n product."""
    values = torch.rand(m, min(n, CPU_ROWS), dtype=torch.float64, device=device)
    return n / values.shape[1] * seconds_of(lambda: (values @ values.mT @ values)[0, 0].item())


def gpytorch_step(n, m, device):
    from peers import GPyTorchSGPR, Start

    X, y = (each.numpy() for each in table(n, "cpu"))
    peer = GPyTorchSGPR(X, y, X[:m], Start(np.full(8, 2.0), 1.0, 0.1))
    peer.X, peer.y, _ = peer.X.to(device), peer.y.to(device), peer.module.to(device)
    return seconds_of(lambda: float(peer.step()[0]))


def default_fit(folder, name, share, device):
    X, y = customary_split(folder, name)[:2]
    kept = np.random.default_rng(0).permutation(len(y))[: max(30, int(share * len(y)))]
    return timed(MultiscaleRegressor(device=device, random_state=0, verbose=False).fit, X[kept], y[kept])[1]


def of_peer(package, run):
    if importlib.util.find_spec(package) is None:
        return ""
    try:
        return f"{run():.3g}"
    except torch.OutOfMemoryError:
        return ""


def report(device, share, data=None):
    def on_cpu(run, n):
        few = min(n, CPU_ROWS)
        return "" if device == "cpu" else f"{run(few) * n / few:.3g}" + " (scaled)" * (few < n)

    def training_step(n, m):
        ours, bare = our_step(n, m, device), bare_products(n, m, device)
        peer, cpu = (
            of_peer("gpytorch", lambda: gpytorch_step(n, m, device)),
            on_cpu(lambda k: our_step(k, m, "cpu"), n),
        )
        row(f"a step, {n:,} rows, {m:,} bases", f"{ours:.3g}", cpu, "GPyTorch", peer, f"{bare:.3g}")

    header("seconds", f"ours on {device}", "ours on the CPU", "peer", "the peer's", "bare products")
    for n in (10**4, 10**6):
        for m in (100, 1000):
            training_step(max(50, int(share * n)), max(2, int(share * m)))
    for folder, name in [(data, "kin40k"), (data / "real", "modis")] if data else ():
        cpu = "" if device == "cpu" else f"{default_fit(folder, name, share, 'cpu'):.3g}"
        row(f"the default on {name}", f"{default_fit(folder, name, share, device):.3g}", cpu, "", "", "")
    n, length = max(200, int(share * 10**6)), max(10, int(100 * share))
    draws, seconds, _ = many_rows.our_nuts(n, length, device)
    cpu = on_cpu(lambda k: many_rows.our_nuts(k, length)[1], n)
    peer = of_peer("numpyro", lambda: many_rows.Peer(n).nuts(length)[1])
    row(f"NUTS, {n:,} rows, {length} + {length} draws", f"{seconds:.3g}", cpu, "NumPyro", peer, "")
    goal = many_rows.held_out_density(draws) - 0.01
    seconds, peer = many_rows.our_svi(n, device)[1], of_peer("numpyro", lambda: many_rows.Peer(n).svi(goal)[1])
    row(f"SVI, {n:,} rows", f"{seconds:.3g}", on_cpu(lambda k: many_rows.our_svi(k)[1], n), "NumPyro", peer, "")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder of data sets; without it, their rows are left out")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--share", type=float, help="by default 1 on a GPU, and 0.02 on a CPU")
    chosen = parser.parse_args()
    print(
        "No GPU" if chosen.device == "cpu" else torch.cuda.get_device_name(chosen.device),
        f"- torch {torch.__version__}",
    )
    report(chosen.device, chosen.share or (0.02 if chosen.device == "cpu" else 1.0), chosen.data)
