"""The collapsed model with its default priors, written again in NumPyro, as a peer for sampling speed."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from numpyro.infer import MCMC, NUTS, init_to_value

from pyro_msgp import log_density

ESCAPE = 1e-5
"""The weight of the broad part in the centers' default prior; see docs/models.md."""


def sample_widths(model, mode, X, y, seed, num_warmup, num_samples):
    """Draws of σᵢ, (chains, draws, m, d), from four parallel chains that start at ``mode``."""
    numpyro.set_host_device_count(4)
    numpyro.enable_x64()
    density = log_density(model, X, y)
    anchors, typical_lengthscale = (
        density.values(density.start)[name].numpy() for name in ("centers", "lengthscale")
    )
    m, unit = len(anchors), y.std()
    near, far = 0.5 * X.std(0) * m ** (-1 / X.shape[1]), 2 * X.std(0)

    def peer():
        lengthscale = numpyro.sample("lengthscale", dist.LogNormal(np.log(typical_lengthscale), 1.5))
        variance = numpyro.sample("variance", dist.LogNormal(2 * np.log(unit), 2.0))
        noise = numpyro.sample("noise_std", dist.LogNormal(np.log(0.3 * unit), 2.0))
        offsets = numpyro.sample("offsets", dist.ImproperUniform(dist.constraints.real, (), anchors.shape))
        inside, outside = dist.Normal(0, 1).log_prob(offsets), dist.Normal(0, far / near).log_prob(offsets)
        numpyro.factor("cells", jnp.logaddexp(inside + np.log1p(-ESCAPE), outside + np.log(ESCAPE)).sum())
        t = jnp.exp(numpyro.sample("log_width", dist.Normal(np.zeros(anchors.shape), 1.0)))
        w, v, x = (t + 1) / 2, (anchors + near * offsets) / lengthscale, X / lengthscale
        numpyro.deterministic("sigma", w * lengthscale**2)

        total = t[:, None] + t
        log_gram = jnp.log(4 * t[:, None] * t / total**2) / 4 - (v[:, None] - v) ** 2 / total
        log_values = (jnp.log(t / w**2) / 4 - v**2 / (2 * w)).sum(1)[:, None] + (v / w) @ x.T - (0.5 / w) @ x.T**2
        prior = jnp.linalg.cholesky(jnp.exp(log_gram.sum(-1)) + 1e-8 * jnp.eye(m))
        features = solve_triangular(prior, jnp.sqrt(variance) * jnp.exp(log_values), lower=True)
        stacked = jnp.vstack([features, np.full(len(y), 10 * unit), y - y.mean()])
        diagonal = jnp.diag(jnp.linalg.cholesky(jnp.eye(m + 2) + stacked @ stacked.T / noise**2))
        numpyro.factor("evidence", -jnp.log(diagonal[:-1]).sum() - diagonal[-1] ** 2 / 2 - len(y) * jnp.log(noise))

    start = {name: mode[name][0].numpy() for name in ("lengthscale", "variance", "noise_std", "log_width")}
    start["offsets"] = (mode["centers"][0].numpy() - anchors) / near
    kernel = NUTS(peer, dense_mass=True, target_accept_prob=0.92, init_strategy=init_to_value(values=start))
    mcmc = MCMC(kernel, num_warmup=num_warmup, num_samples=num_samples, num_chains=4, progress_bar=False)
    mcmc.run(jax.random.PRNGKey(seed))
    return np.asarray(mcmc.get_samples(group_by_chain=True)["sigma"])
