"""NUTS and SVI for three bumps on many rows, in a model as a user would write it, beside NumPyro."""

import time
import timeit
import warnings
from functools import partial
from pathlib import Path

import arviz
import numpy as np
import torch
from common import header, megabytes, options, row, timed, with_checkout
from scipy import special, stats
from variational import BUMPS, own_model, simulate

from pyro_msgp import run_nuts, run_svi

BATCH = 1024


def rows_on(device, n):
    return [each.to(device) for each in simulate("three bumps", n, 0)[:2]]


def as_bumps(result):
    """Draws of the centers, sigma and heights, each (draws, 3), and of the level and the noise."""
    names = "f.centers", "f.sigma", "f.weights", "level", "noise"
    return [result.samples[name].flatten(-1).squeeze().cpu().numpy() for name in names]


def our_nuts(n, length, device="cpu", seed=0):
    warnings.simplefilter("ignore")
    X, y = rows_on(device, n)
    settings = {
        "num_chains": 1,
        "num_warmup": length,
        "num_samples": length,
        "random_state": seed,
        "verbose": False,
    }
    result, seconds = timed(run_nuts, own_model("three bumps", X, None), X, y, **settings)
    return as_bumps(result), seconds, result.stats["n_steps"].mean()


def our_svi(n, device="cpu", seed=0):
    X, y = rows_on(device, n)
    result, seconds = timed(
        run_svi, own_model("three bumps", X, min(BATCH, n // 4)), X, y, random_state=seed, verbose=False
    )
    return as_bumps(result), seconds


def held_out_density(draws):
    X, y, _ = (each.numpy() for each in simulate("three bumps", 5000, 1))
    centers, sigma, heights, level, noise = (each[:: max(1, len(each) // 100)] for each in draws)
    means = (np.exp(-0.5 * (X[:, None] - centers) ** 2 / sigma) * heights).sum(-1) + level
    return (special.logsumexp(stats.norm.logpdf(y[:, None], means, noise), 1) - np.log(len(level))).mean()


def least_ess(draws):
    return min(arviz.ess(each[None]) for each in draws[1].T)


class Peer:
    """NumPyro at its best: plain bumps under independent priors. NUTS starts at the truth, with its curvature."""

    def __init__(self, n):
        import numpyro_model

        self.jax, self.numpyro = numpyro_model.jax, numpyro_model.numpyro
        self.data = [self.jax.numpy.asarray(each.numpy()) for each in rows_on("cpu", n)]
        self.batch = min(BATCH, n // 4)
        centers, sigma, heights = BUMPS.numpy().T
        self.start = np.r_[centers, np.log(sigma), heights, 0.0, np.log(0.1)]

    def model(self, X, y, batch=None):
        jnp, numpyro, normal = self.jax.numpy, self.numpyro, self.numpyro.distributions.Normal
        z = numpyro.sample("z", normal(np.zeros(11), 3.0).to_event(1))
        with numpyro.plate("rows", len(X), subsample_size=batch) as rows:
            x, y = (X[rows, 0], y[rows]) if batch else (X[:, 0], y)
            mean = z[6:9] @ jnp.exp(-0.5 * (x - z[:3, None]) ** 2 * jnp.exp(-z[3:6, None])) + z[9]
            numpyro.sample("y", normal(mean, jnp.exp(z[10])), obs=y)

    @staticmethod
    def as_bumps(z):
        z = np.asarray(z)
        return z[:, :3], np.exp(z[:, 3:6]), z[:, 6:9], z[:, 9], np.exp(z[:, 10])

    def nuts(self, length, seed=0):
        infer, began = self.numpyro.infer, time.perf_counter()
        hessian = self.jax.hessian(lambda z: -infer.util.log_density(self.model, self.data, {}, {"z": z})[0])
        metric = np.linalg.inv(hessian(self.start))
        kernel = infer.NUTS(self.model, dense_mass=True, inverse_mass_matrix=metric, adapt_mass_matrix=False)
        mcmc = infer.MCMC(kernel, num_warmup=length, num_samples=length, progress_bar=False)
        mcmc.run(
            self.jax.random.PRNGKey(seed), *self.data, init_params={"z": self.start}, extra_fields=["num_steps"]
        )
        draws = self.as_bumps(mcmc.get_samples()["z"])
        return draws, time.perf_counter() - began, float(mcmc.get_extra_fields()["num_steps"].mean())

    def svi(self, goal, seed=0):
        """From rough guesses, until it reaches the ``goal``. The checks are not counted."""
        infer, key = self.numpyro.infer, self.jax.random.PRNGKey(seed)
        start = infer.init_to_value(values={"z": np.r_[-2.3, 0, 2.3, np.zeros(8)]})
        guide = infer.autoguide.AutoMultivariateNormal(self.model, init_loc_fn=start, init_scale=0.01)
        svi = infer.SVI(self.model, guide, self.numpyro.optim.Adam(0.01), infer.Trace_ELBO())
        state, seconds = timed(svi.init, key, *self.data, self.batch)

        @self.jax.jit
        def steps(state, X, y):
            return self.jax.lax.fori_loop(0, 200, lambda _, now: svi.update(now, X, y, self.batch)[0], state)

        for _ in range(100):
            state, more = timed(lambda now: self.jax.block_until_ready(steps(now, *self.data)), state)
            seconds += more
            draws = self.as_bumps(guide.sample_posterior(key, svi.get_params(state), sample_shape=(100,))["z"])
            if held_out_density(draws) >= goal:
                break
        return draws, seconds


def long_nuts(chosen):
    nuts(chosen, length=1000)


def nuts(chosen, n=100_000, length=200):
    """Means over the seeds. The earlier version takes minutes, and gets one short run."""
    import many_rows

    header(
        f"NUTS on {n:,} rows, {length:,} + {length:,}",
        "gradients a draw",
        "least ESS",
        "seconds",
        "ESS a second",
        "ours over this",
    )
    our_nuts(5000, 5)  # This fills the cache of machine code, which a user does once.
    runs = {
        "run_nuts": [our_nuts(n, length, seed=seed) for seed in chosen.seeds],
        "NumPyro": [Peer(n).nuts(length, seed) for seed in chosen.seeds],
    }
    if chosen.earlier and length == 200:
        runs["earlier"] = [with_checkout(chosen.earlier, many_rows.our_nuts, n, length)]
    first = None
    for name, each in runs.items():
        ess, seconds, steps = np.mean([(least_ess(draws), *rest) for draws, *rest in each], 0)
        first = first or ess / seconds
        row(
            name,
            f"{steps:.0f}",
            f"{ess:.0f}",
            f"{seconds:.1f}",
            f"{ess / seconds:.2f}",
            f"{first * seconds / ess:.1f}×",
        )


def gradient(chosen, n=100_000):
    """From runs with short and long trajectories. The data are in a closure, so every gradient reads all rows."""
    X, y = rows_on("cpu", n)
    model, runs = own_model("three bumps", X, None), []
    for depth in (1, 1, 10):
        settings = {"num_chains": 1, "num_warmup": 0, "num_samples": 500, "max_tree_depth": depth}
        settings |= {"random_state": 0, "verbose": False}
        result, seconds = timed(run_nuts, lambda: model(X, y), **settings)
        runs.append((seconds, result.stats["n_steps"].sum()))
    seconds, steps = np.subtract(runs[2], runs[1])
    step, values = seconds / steps, np.random.default_rng(0).uniform(-5, 0, 3 * n)
    header("one gradient, ms", "the exponentials alone, by", "ms", "ratio")
    for module, given in ((torch, torch.from_numpy(values)), (np, values)):
        bare = min(timeit.repeat(partial(module.exp, given, out=0 * given), number=20, repeat=5)) / 20
        row(f"{1e3 * step:.2f}", module.__name__, f"{1e3 * bare:.2f}", f"{step / bare:.1f}")


def svi(chosen, n=1_000_000):
    """Means over the seeds. With so many rows, NUTS has the held-out density of the truth, to four digits."""
    truth = held_out_density([*BUMPS.numpy().T[:, None], np.zeros(1), np.full(1, 0.1)])
    header(f"SVI on {n:,} rows", "held-out density, less the truth's", "seconds")
    our_svi(50_000)
    runs = {"run_svi": partial(our_svi, n), "NumPyro": lambda seed: Peer(n).svi(truth - 0.01, seed)}
    for name, run in runs.items():
        each = [run(seed=seed) for seed in chosen.seeds]
        density, seconds = np.mean([(held_out_density(draws), seconds) for draws, seconds in each], 0)
        row(name, f"{density - truth:+.4f}", f"{seconds:.1f}")


def peak_of_svi(n):
    """The seconds, and the MB that it adds to a process that holds the data."""
    our_svi(50_000)
    X, y = rows_on("cpu", n)
    Path("/proc/self/clear_refs").write_text("5")  # On Linux this resets the peak.
    before = megabytes("VmRSS")
    _, seconds = timed(run_svi, own_model("three bumps", X, BATCH), X, y, random_state=0, verbose=False)
    return seconds, megabytes("VmHWM") - before


def memory(chosen):
    import many_rows

    header("SVI's rows", "MB of data", "seconds", "peak MB beyond the data")
    for n in (10**5, 10**6, 10**7):
        seconds, peak = with_checkout(Path(__file__).parents[1], many_rows.peak_of_svi, n)
        row(f"{n:,}", f"{16 * n / 1e6:.0f}", f"{seconds:.1f}", f"{peak:.0f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    chosen = options(__doc__, ["nuts", "long_nuts", "gradient", "svi", "memory"])
    for part in chosen.only:
        globals()[part](chosen)
