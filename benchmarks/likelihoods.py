"""The default fit on measured classes and counts, beside plain peers. The score is the held-out log loss."""

import warnings

import gpboost
import numpy as np
import statsmodels.api as sm
from common import customary_split, header, options, row, timed, with_checkout
from scipy import optimize, special, stats
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegressionCV
from sklearn.preprocessing import StandardScaler

SETS = dict.fromkeys(["biopsy", "frogs", "mroz", "spam"], "classes")
SETS |= dict.fromkeys(["articles", "brambles", "drivers", "trips"], "counts")
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(40)


def class_loss(p, y):
    return -np.log(np.where(y == 1, p, 1 - p).clip(1e-6)).mean()


def count_densities(mean, concentration, y):
    return stats.nbinom.logpmf(y, concentration, concentration / (concentration + mean.clip(1e-6)))


def ours(kind, X, y, X_test, y_test):
    from pyro_msgp import MultiscaleClassifier, MultiscaleRegressor

    warnings.simplefilter("ignore")
    if kind == "classes":
        fit, seconds = timed(MultiscaleClassifier(random_state=0, verbose=False).fit, X, y)
        return class_loss(fit.predict_proba(X_test)[:, 1], y_test), seconds
    fit, seconds = timed(
        MultiscaleRegressor(likelihood="negative_binomial", random_state=0, verbose=False).fit, X, y
    )
    return -fit.log_predictive_density(X_test, y_test).mean(), seconds


def regression(kind, X, y, X_test, y_test):
    """Logistic, with its penalty by cross-validation; or negative binomial."""
    if kind == "classes":
        return class_loss(
            LogisticRegressionCV(scoring="neg_log_loss").fit(X, y).predict_proba(X_test)[:, 1], y_test
        )
    fit = sm.NegativeBinomial(y, sm.add_constant(X)).fit(disp=False, maxiter=500)
    return -count_densities(fit.predict(sm.add_constant(X_test)), 1 / fit.params[-1], y_test).mean()


def forest(kind, X, y, X_test, y_test):
    """With the size of its leaves, and for counts their spread, chosen on the rows that each tree left out."""

    def losses(leaf):
        settings = {"n_estimators": 300, "min_samples_leaf": leaf, "oob_score": True, "random_state": 0}
        if kind == "classes":
            fit = RandomForestClassifier(**settings).fit(X, y)
            return class_loss(fit.oob_decision_function_[:, 1], y), class_loss(
                fit.predict_proba(X_test)[:, 1], y_test
            )
        fit = RandomForestRegressor(max_features=0.5, **settings).fit(X, y)
        best = optimize.minimize_scalar(
            lambda log: -count_densities(fit.oob_prediction_, np.exp(log), y).mean(), bounds=(-3, 8)
        )
        return best.fun, -count_densities(fit.predict(X_test), np.exp(best.x), y_test).mean()

    return min(map(losses, (1, 5, 15)))[1]


def by_gpboost(kind, X, y, X_test, y_test):
    """An exact Matérn 3/2 GP with a lengthscale for each input, by Laplace's approximation, run to convergence."""
    likelihood = "bernoulli_logit" if kind == "classes" else "negative_binomial"
    model = gpboost.GPModel(gp_coords=X, cov_function="matern_ard", likelihood=likelihood, num_parallel_threads=1)
    model.fit(y=y, X=np.ones((len(X), 1)))
    found = model.predict(
        gp_coords_pred=X_test, X_pred=np.ones((len(X_test), 1)), predict_var=True, predict_response=False
    )
    f, weights = found["mu"] + np.sqrt(found["var"].clip(0)) * NODES[:, None], WEIGHTS / WEIGHTS.sum()
    if kind == "classes":
        return class_loss(weights @ special.expit(f), y_test)
    densities = count_densities(np.exp(f), np.ravel(model.get_aux_pars())[0], y_test)
    return -special.logsumexp(densities, 0, weights[:, None]).mean()


def main():
    import likelihoods

    chosen, table = options(__doc__, list(SETS)), []
    warnings.simplefilter("ignore")
    header(
        "set", "log loss", "regression", "forest", "GPBoost", "less the best", "seconds", "earlier", "its seconds"
    )
    for name in chosen.only:
        X, y, X_test, y_test = problem = customary_split(chosen.data / SETS[name], name)
        scaler, (loss, seconds) = StandardScaler().fit(X), ours(SETS[name], *problem)
        scaled = scaler.transform(X), y, scaler.transform(X_test), y_test
        peers = [peer(SETS[name], *scaled) for peer in (regression, forest, by_gpboost)]
        earlier = np.nan, np.nan
        if chosen.earlier:
            earlier = with_checkout(chosen.earlier, likelihoods.ours, SETS[name], *problem)
        table.append([loss, *peers, loss - min(peers), seconds, *earlier])
        row(name, *map(format, table[-1], FORMS))
    row("mean", *map(format, np.mean(table, 0), FORMS))


FORMS = *[".3f"] * 4, "+.3f", ".1f", ".3f", ".1f"

if __name__ == "__main__":
    main()
