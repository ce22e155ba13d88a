"""Three common models that use nothing of ours. Each takes Pyro's or NumPyro's modules."""

import numpy as np


def eight_schools(ppl, dist, array):
    effects, errors = array([28.0, 8, -3, 7, -1, 1, 18, 12]), array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def model():
        mu, tau = ppl.sample("mu", dist.Normal(array(0.0), 5.0)), ppl.sample("tau", dist.HalfCauchy(array(5.0)))
        with ppl.plate("schools", 8):
            ppl.sample(
                "obs", dist.Normal(mu + tau * ppl.sample("z", dist.Normal(array(0.0), 1.0)), errors), obs=effects
            )

    return model


def logistic(ppl, dist, array):
    """1,000 rows and 25 correlated columns."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 25)) + 0.5 * rng.normal(size=(1000, 1))
    X, y = array(X), array(1.0 * (rng.logistic(size=1000) < X @ rng.normal(0, 0.4, 25)))

    def model():
        beta = ppl.sample("beta", dist.Normal(array(np.zeros(25)), 1.0).to_event(1))
        logits = ppl.sample("intercept", dist.Normal(array(0.0), 3.0)) + X @ beta
        with ppl.plate("rows", 1000):
            ppl.sample("obs", dist.Bernoulli(logits=logits), obs=y)

    return model


def hierarchical(ppl, dist, array):
    """900 rows in 85 groups, each with its own intercept."""
    rng = np.random.default_rng(0)
    group, x = rng.integers(85, size=900), rng.normal(size=900)
    y = 1.5 + 0.35 * rng.normal(size=85)[group] - 0.6 * x + rng.normal(0, 0.75, 900)
    group, x, y = array(group), array(x), array(y)

    def model():
        level, slope = (ppl.sample(name, dist.Normal(array(0.0), 5.0)) for name in ("level", "slope"))
        spread, noise = (ppl.sample(name, dist.HalfNormal(array(1.0))) for name in ("spread", "noise"))
        with ppl.plate("groups", 85):
            offsets = spread * ppl.sample("z", dist.Normal(array(0.0), 1.0))
        with ppl.plate("rows", 900):
            ppl.sample("obs", dist.Normal(level + offsets[group] + slope * x, noise), obs=y)

    return model


MODELS = {model.__name__: model for model in (eight_schools, logistic, hierarchical)}
