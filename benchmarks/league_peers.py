"""The peers of league.py. Each takes standardized rows and targets, and gives a mean and a standard deviation."""

import math

import numpy as np
import torch
from scipy import optimize

MOST_FITTED, MOST_EXACT = 2000, 10_000
"""The rows on which the exact GP's kernel is fitted, and the most on which it is then conditioned."""


def exact_gp(X, y, X_test):
    """GPyTorch, with a lengthscale for each input, and the likeliest of four smoothnesses."""
    import gpytorch

    if len(X) > MOST_EXACT:
        return None

    class Model(gpytorch.models.ExactGP):
        def __init__(self, X, y, nu):
            floor = gpytorch.constraints.GreaterThan(1e-6)
            super().__init__(X, y, gpytorch.likelihoods.GaussianLikelihood(noise_constraint=floor))
            kernels, options = gpytorch.kernels, {"ard_num_dims": X.shape[1]}
            shape = kernels.RBFKernel(**options) if nu == math.inf else kernels.MaternKernel(nu, **options)
            self.mean, self.kernel = gpytorch.means.ConstantMean(), kernels.ScaleKernel(shape)
            shape.lengthscale, self.likelihood.noise = 0.5 * math.sqrt(X.shape[1]), 0.1

        def forward(self, X):
            return gpytorch.distributions.MultivariateNormal(self.mean(X), self.kernel(X))

    def fitted(nu):
        model = Model(X[some], y[some], nu).double()
        evidence, leaves = gpytorch.ExactMarginalLogLikelihood(model.likelihood, model), list(model.parameters())

        def loss(point):
            torch.nn.utils.vector_to_parameters(torch.tensor(point), leaves)
            try:
                value = -len(some) * evidence(model(*model.train_inputs), model.train_targets)
            except (RuntimeError, ValueError):
                return 1e10, 0 * point
            return value.item(), torch.nn.utils.parameters_to_vector(torch.autograd.grad(value, leaves)).numpy()

        start = torch.nn.utils.parameters_to_vector(leaves).detach().numpy()
        found = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 60, "ftol": 1e-5})
        return loss(found.x)[0], model

    X, y, X_test = map(torch.tensor, (X, y, X_test))
    some = np.random.default_rng(0).permutation(len(X))[:MOST_FITTED]
    with gpytorch.settings.fast_computations(False, False, False):
        model = min(map(fitted, (0.5, 1.5, 2.5, math.inf)), key=lambda each: each[0])[1]
    with torch.no_grad():
        noise, level = model.likelihood.noise, model.mean.constant
        tril = torch.linalg.cholesky(model.kernel(X).to_dense() + noise * torch.eye(len(X)))
        white, moments = torch.linalg.solve_triangular(tril, (y - level)[:, None], upper=False)[:, 0], []
        for rows in X_test.split(2000):
            half = torch.linalg.solve_triangular(tril, model.kernel(X, rows).to_dense(), upper=False)
            variance = (model.kernel.outputscale - half.square().sum(0)).clamp(min=0) + noise
            moments.append(torch.stack([level + white @ half, variance.sqrt()]))
    return torch.cat(moments, 1).numpy()


def vecchia(X, y, X_test):
    """GPBoost, with a lengthscale for each input. Up to 1,000 rows it chooses among three smoothnesses."""
    import gpboost

    def fitted(nu):
        model = gpboost.GPModel(
            gp_coords=X,
            cov_function="matern_ard" if X.shape[1] > 1 else "matern",
            cov_fct_shape=nu,
            gp_approx="vecchia",
            num_neighbors=min(20, len(X) - 1),
            num_parallel_threads=torch.get_num_threads(),
        )
        model.fit(y=y, X=np.ones((len(X), 1)), params={"maxit": 60})
        return model

    smoothnesses = (0.5, 1.5, 2.5)
    if len(X) > 1000:
        smoothnesses = (0.5,) if X.shape[1] == 2 else (1.5,)
    model = min(map(fitted, smoothnesses), key=lambda each: each.get_current_neg_log_likelihood())
    found = model.predict(gp_coords_pred=X_test, X_pred=np.ones((len(X_test), 1)), predict_var=True)
    return found["mu"], np.sqrt(found["var"])


def kriging(X, y, X_test):
    """PyKrige's ordinary kriging, for maps, with the variogram that does best on left-out rows."""
    from pykrige.ok import OrdinaryKriging
    from sklearn.model_selection import KFold

    if X.shape[1] != 2 or len(X) > MOST_FITTED:
        return None

    def predict(rows, new, variogram, lags):
        model = OrdinaryKriging(*X[rows].T, y[rows], variogram, nlags=lags, weight=True, exact_values=False)
        mean, variance = model.execute("points", *new.T)
        return np.asarray(mean), np.sqrt(np.asarray(variance).clip(1e-12))

    def error(settings):
        folds = KFold(10, shuffle=True, random_state=0).split(X)
        return sum(np.square(predict(kept, X[out], *settings)[0] - y[out]).sum() for kept, out in folds)

    tried = [(variogram, lags) for variogram in ("spherical", "exponential", "gaussian") for lags in (6, 15, 30)]
    return predict(slice(None), X_test, *min(tried, key=error))


def boosting(X, y, X_test):
    """scikit-learn's, tuned by cross-validation, whose error is also its standard deviation."""
    from sklearn.ensemble import HistGradientBoostingRegressor
    from sklearn.model_selection import GridSearchCV, KFold

    grid = {"max_leaf_nodes": [4, 31], "min_samples_leaf": [5, 20], "max_iter": [100, 500]}
    if len(X) > MOST_EXACT:
        grid = {"max_leaf_nodes": [255], "max_iter": [500]}
    model = HistGradientBoostingRegressor(learning_rate=0.06, early_stopping=False, random_state=0)
    folds = KFold(3, shuffle=True, random_state=0)
    search = GridSearchCV(model, grid, scoring="neg_mean_squared_error", cv=folds).fit(X, y)
    return search.predict(X_test), np.full(len(X_test), math.sqrt(-search.best_score_))


PEERS = {"exact GP": exact_gp, "GPBoost": vecchia, "PyKrige": kriging, "boosting": boosting}


def standardized(peer, X, y, X_test):
    """In the data's own units. A map keeps its shape."""
    unit = np.where(X.std(0) > 0, X.std(0), 1) if X.shape[1] != 2 else X.std(0).mean()
    varying = X.std(0) > 0
    rows, new = (((each - X.mean(0)) / unit)[:, varying] for each in (X, X_test))
    found = peer(rows, (y - y.mean()) / y.std(), new)
    return None if found is None else (y.mean() + y.std() * found[0], y.std() * found[1])
