"""Our models with their default priors, written again in NumPyro, as peers for sampling speed."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from numpyro.infer import MCMC, NUTS, init_to_uniform, init_to_value

from pyro_msgp import log_density, run_map

numpyro.set_host_device_count(4)
numpyro.enable_x64()

ESCAPE = 1e-5
"""The weight of the broad part in the centers' default prior; see docs/models.md."""


def sample(model, seed, start=None, **settings):
    """Four parallel chains of our default length. The draws are (chains, draws, ...)."""
    strategy = init_to_value(values=start) if start else init_to_uniform
    kernel = NUTS(model, init_strategy=strategy, **settings)
    mcmc = MCMC(kernel, num_warmup=400, num_samples=1000, num_chains=4, progress_bar=False)
    mcmc.run(jax.random.PRNGKey(seed))
    return {name: np.asarray(value) for name, value in mcmc.get_samples(group_by_chain=True).items()}


def features(prefix, X, medians):
    """The whitened basis values (m, n). ``medians`` are those of our priors."""
    anchors = medians[prefix + "centers"]
    near, far = _near(X, len(anchors)), 2 * X.std(0)

    def site(name, prior):
        return numpyro.sample(prefix + name, prior)

    lengthscale = site("lengthscale", dist.LogNormal(np.log(medians[prefix + "lengthscale"]), 1.5))
    variance = site("variance", dist.LogNormal(np.log(medians[prefix + "variance"]), 2.0))
    offsets = site("offsets", dist.ImproperUniform(dist.constraints.real, (), anchors.shape))
    inside, outside = dist.Normal(0, 1).log_prob(offsets), dist.Normal(0, far / near).log_prob(offsets)
    numpyro.factor(prefix + "cells", jnp.logaddexp(inside + np.log1p(-ESCAPE), outside + np.log(ESCAPE)).sum())
    t = jnp.exp(site("log_width", dist.Normal(np.zeros(anchors.shape), 1.0)))
    w, v, x = (t + 1) / 2, (anchors + near * offsets) / lengthscale, X / lengthscale
    numpyro.deterministic(prefix + "sigma", w * lengthscale**2)

    total = t[:, None] + t
    log_gram = jnp.log(4 * t[:, None] * t / total**2) / 4 - (v[:, None] - v) ** 2 / total
    log_values = (jnp.log(t / w**2) / 4 - v**2 / (2 * w)).sum(1)[:, None] + (v / w) @ x.T - (0.5 / w) @ x.T**2
    prior = jnp.linalg.cholesky(jnp.exp(log_gram.sum(-1)) + 1e-8 * jnp.eye(len(anchors)))
    return solve_triangular(prior, jnp.sqrt(variance) * jnp.exp(log_values), lower=True)


def function(prefix, X, medians):
    """With mean zero over the rows."""
    design = features(prefix, X, medians)
    values = numpyro.sample(prefix + "white_weights", dist.Normal(np.zeros(len(design)), 1.0)) @ design
    return values - values.mean()


def collapsed(medians, X, y):
    noise = numpyro.sample("noise_std", dist.LogNormal(np.log(0.3 * y.std()), 2.0))
    stacked = jnp.vstack([features("", X, medians), np.full(len(y), 10 * y.std()), y - y.mean()])
    diagonal = jnp.diag(jnp.linalg.cholesky(jnp.eye(len(stacked)) + stacked @ stacked.T / noise**2))
    numpyro.factor("evidence", -jnp.log(diagonal[:-1]).sum() - diagonal[-1] ** 2 / 2 - len(y) * jnp.log(noise))


def varying_noise(medians, X, y):
    mean = numpyro.sample("level", dist.Normal(0.0, 1.0)) + function("mean.", X, medians)
    log_noise = numpyro.sample("noise_level", dist.Normal(-1.0, 1.0)) + function("log_noise.", X, medians)
    numpyro.sample("obs", dist.Normal(mean, jnp.exp(log_noise)), obs=y)


def poisson_field(medians, X, covariates, exposure, counts):
    linear = numpyro.sample("intercept", dist.Normal(0.0, 3.0))
    linear = linear + covariates @ numpyro.sample("effects", dist.Normal(np.zeros(2), 1.0))
    numpyro.sample("obs", dist.Poisson(exposure * jnp.exp(linear + function("field.", X, medians))), obs=counts)


def from_our_mode(peer, model, arguments, seed):
    """The peer as a model without arguments, and our MAP fit in its coordinates."""
    density, data = log_density(model, *arguments), [np.asarray(each) for each in arguments]
    medians = {name: value.numpy() for name, value in density.values(density.start).items()}
    mode = run_map(model, *arguments, random_state=seed, verbose=False).samples
    start = {name: mode[name][0].numpy() for name in medians}
    for name in [name for name in start if name.endswith("centers")]:
        near = _near(data[0], len(medians[name]))
        start[name.replace("centers", "offsets")] = (start.pop(name) - medians[name]) / near
    return lambda: peer(medians, *data), start


def _near(X, m):
    return 0.5 * X.std(0) * m ** (-1 / X.shape[1])
