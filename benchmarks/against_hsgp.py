"""Models that a user might write, once with ``n_basis="auto"`` and once with NumPyro's Hilbert space GP."""

import warnings
from typing import NamedTuple

import jax
import joblib
import numpy as np
import numpyro
import pyro
import torch
from common import header, row, table, timed
from numpyro.contrib.hsgp.approximation import hsgp_squared_exponential
from scipy import special, stats

import pyro_msgp as ms


class Library(NamedTuple):
    """What lets one text of a model run in either. ``functions`` takes a name and rows to values."""

    ppl: object
    dist: object
    exp: object
    array: object
    functions: object


class Task(NamedTuple):
    X: np.ndarray
    """All rows that the model evaluates, between −1 and 1."""
    model: object
    score: object
    """From the draws: the held-out log density of each case (draws, cases)."""
    sizes: list
    truth: np.ndarray | None = None
    start: object = numpyro.infer.init_to_median


def cox(events, n_cells, sizes, rng):
    """Half of the events, at random, are held out, and counted in the cells of the quadrature."""
    d, held = events.shape[1], rng.random(len(events)) < 0.5
    edges = np.linspace(-1, 1, n_cells + 1)
    cells = np.stack(np.meshgrid(*[(edges[1:] + edges[:-1]) / 2] * d, indexing="ij"), -1).reshape(-1, d)
    seen, unseen = (np.histogramdd(part, [edges] * d)[0].ravel() for part in (events[~held], events[held]))

    def model(on):
        level = on.ppl.sample("level", on.dist.Normal(on.array(0.0), 3.0))
        log_rate = on.ppl.deterministic("f", level + on.functions("g"))
        on.ppl.factor("events", (on.array(seen) * log_rate - on.exp(log_rate)).sum())

    return Task(cells, model, lambda draws: stats.poisson.logpmf(unseen, np.exp(draws["f"])), sizes)


def coal(folder, rng):
    dates = np.loadtxt(folder / "coal.csv", skiprows=1)
    return cox((dates[:, None] - 1907) / 56, 224, [10, 20, 40], rng)


def brambles(folder, rng):
    return cox(2 * np.loadtxt(folder / "brambles.csv", skiprows=1, delimiter=",") - 1, 32, [12, 24, 36], rng)


def outbreak(folder, rng):
    """A year of daily counts, with seasons and ten bad days. A second such year is held out."""
    x = np.linspace(-1, 1, 365)
    truth = 2.5 + 0.6 * np.sin(np.pi * x) + 1.8 * np.exp(-0.5 * ((x - 0.3) / 0.02) ** 2)
    seen, unseen = rng.negative_binomial(10, 10 / (10 + np.exp(truth)), (2, len(x)))

    def model(on):
        level = on.ppl.sample("level", on.dist.Normal(on.array(0.0), 3.0))
        shape = on.ppl.sample("shape", on.dist.LogNormal(on.array(2.0), 1.5))
        rate = on.exp(on.ppl.deterministic("f", level + on.functions("g")))
        on.ppl.sample("y", on.dist.GammaPoisson(shape, shape / rate).to_event(1), obs=on.array(seen))

    def score(draws):
        shape = draws["shape"][:, None]
        return stats.nbinom.logpmf(unseen, shape, shape / (shape + np.exp(draws["f"])))

    # At the prior's median the spectrum of the largest size underflows.
    start = numpyro.infer.init_to_value(values={"g/length": 0.05, "g/variance": 0.3, "level": 2.0, "shape": 5.0})
    return Task(x[:, None], model, score, [20, 60, 120], truth, start)


def mcycle(folder, rng):
    """A mean and a log noise level. A fifth of the rows are held out."""
    X, y = table(folder, "mcycle")
    y, (held, kept) = y / y.std(), np.split(rng.permutation(len(y)), [len(y) // 5])

    def model(on):
        mean = on.ppl.deterministic(
            "f", on.ppl.sample("level", on.dist.Normal(on.array(0.0), 1.0)) + on.functions("g")
        )
        log_noise = on.ppl.sample("noise_level", on.dist.Normal(on.array(-1.0), 1.0)) + on.functions("h")
        # The measurements are rounded. Without that floor, equal ones would make the posterior improper.
        noise = on.ppl.deterministic("noise", 0.01 + on.exp(log_noise))
        on.ppl.sample("y", on.dist.Normal(mean[kept], noise[kept]).to_event(1), obs=on.array(y[kept]))

    def score(draws):
        return stats.norm.logpdf(y[held], draws["f"][:, held], draws["noise"][:, held])

    return Task(2 * (X - X.min()) / np.ptp(X) - 1, model, score, [10, 20, 40])


def ours(task, seed):
    X = torch.tensor(task.X)
    functions = {name: ms.MultiscaleFunction(name, X, "auto", background="auto") for name in "gh"}

    def array(values):
        return torch.as_tensor(values, dtype=torch.float64)

    on = Library(pyro, pyro.distributions, torch.exp, array, lambda name: functions[name](X))
    result = ms.run_nuts(lambda: task.model(on), random_state=seed, n_jobs=1, verbose=False)
    return {name: values.numpy() for name, values in result.draws.items()}, ms.diagnose(result)


def hsgp(task, size, seed):
    """Two chains of 300 + 300, where ours has four."""
    dist = numpyro.distributions

    def function(name):
        with numpyro.handlers.scope(prefix=name):
            variance = numpyro.sample("variance", dist.LogNormal(0.0, 2.0))
            length = numpyro.sample("length", dist.LogNormal(-1.5, 1.0))
            return hsgp_squared_exponential(task.X, variance, length, 1.3, size)

    on = Library(numpyro, dist, jax.numpy.exp, jax.numpy.asarray, function)
    kernel = numpyro.infer.NUTS(lambda: task.model(on), init_strategy=task.start)
    chains = numpyro.infer.MCMC(
        kernel, num_warmup=300, num_samples=300, num_chains=2, chain_method="sequential", progress_bar=False
    )
    chains.run(jax.random.key(seed))
    return {name: np.asarray(values) for name, values in chains.get_samples().items()}


def one_run(make, folder, seed):
    """Whether ours passes; then for ours and each size of theirs, the held-out density, the error and the
    seconds."""
    task = make(folder, np.random.default_rng(seed))

    def measures(draws, seconds):
        densities = task.score(draws)
        error = np.nan if task.truth is None else np.sqrt(np.mean((draws["f"].mean(0) - task.truth) ** 2))
        return special.logsumexp(densities, 0, 1 / len(densities)).sum(), error, seconds

    with warnings.catch_warnings(action="ignore"):
        (draws, diagnosis), seconds = timed(ours, task, seed)
        theirs = [measures(*timed(hsgp, task, size, seed)) for size in task.sizes]
    return diagnosis.ok, np.array([measures(draws, seconds), *theirs]), task.sizes


def compare(chosen, tasks=(coal, brambles, outbreak, mcycle)):
    header("model", "pass", "held-out log density", "HSGP's", "its size", "RMSE over its", "seconds", "HSGP's")
    for make in tasks:
        runs = joblib.Parallel(-1)(joblib.delayed(one_run)(make, chosen.data, seed) for seed in chosen.seeds)
        passes, found, sizes = zip(*runs, strict=True)
        density, error, seconds = np.mean(found, 0).T
        best = 1 + density[1:].argmax()
        ratio = "" if np.isnan(error[0]) else f"{error[0] / error[1:].min():.2f}"
        row(
            make.__name__,
            f"{sum(passes)} of {len(passes)}",
            f"{density[0]:.1f}",
            f"{density[best]:.1f}",
            sizes[0][best - 1],
            ratio,
            f"{seconds[0]:.0f}",
            f"{seconds[best]:.0f}",
        )
