"""Other libraries' models, each given a good start and trained by L-BFGS in float64."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import gpytorch
import numpy as np
import pyro
import pyro.contrib.gp as gp
import torch
from linear_operator.utils.errors import NanError, NotPSDError
from sklearn.cluster import KMeans

from pyro_msgp import GaussianKernel, run_map


def minimize(value_and_gradient, start, max_iter, tol):
    """By the loop that our own fits use, so that no one gains from a better optimizer."""

    def model():
        z = pyro.sample("z", pyro.distributions.Normal(start, 1.0).to_event(1).mask(False))
        with pyro.poutine.block():
            value, gradient = value_and_gradient(z.detach()) if z.requires_grad else (0.0, start)
        pyro.factor("loss", -value - (z - z.detach()) @ gradient)

    options = {"max_iter": max_iter, "tol": tol, "verbose": False, "warn_unconverged": False}
    return run_map(model, init={"z": start}, **options).samples["z"][0]


class Start(NamedTuple):
    lengthscale: np.ndarray
    variance: float
    noise: float
    """A variance."""

    def centers(self, X, m):
        return KMeans(m, n_init=1, random_state=0).fit(X / self.lengthscale).cluster_centers_ * self.lengthscale


def exact_fit(X, y, first, prior_std, max_iter):
    """An exact GP's hyperparameters, under log-normal priors around the ``first`` ones."""
    X, y = torch.tensor(X), torch.tensor(y - y.mean())
    middle = torch.tensor([first.variance, first.noise, *first.lengthscale], dtype=torch.float64).log()

    def loss(z):
        z = z.requires_grad_()
        covariance = GaussianKernel(z[2:].exp(), z[0].exp())(X) + torch.diag(z[1].exp().expand(len(X)))
        factor = torch.linalg.cholesky(covariance.detach())
        alpha, penalty = torch.cholesky_solve(y[:, None], factor), 0.5 * ((z - middle) / prior_std).square().sum()
        # The gradient in closed form is several times quicker than autograd's.
        slope = 0.5 * torch.cholesky_inverse(factor).addmm_(alpha, alpha.mT, alpha=-1)
        value = 0.5 * y @ alpha[:, 0] + factor.diagonal().log().sum() + penalty.detach()
        return value, torch.autograd.grad([covariance, penalty], z, [slope, None])[0]

    variance, noise, *lengthscale = minimize(loss, middle, max_iter, 1.0).exp().tolist()
    return Start(np.array(lengthscale), variance, noise)


def good_start(X, y):
    """An exact GP's fit to as many rows, and under the same priors, as the start that our own fits get."""
    d = X.shape[1]
    rows = np.sort(np.random.default_rng(0).choice(len(X), min(1200, 300 + 50 * d), replace=False))
    typical = Start(X.std(0) * 50 ** (-1 / d) * max(12, d) ** 0.5, y.var(), 0.09 * y.var())
    return exact_fit(X[rows], y[rows], typical, torch.tensor([2.0, 4.0, *[1.5] * d]), 100)


def refined(start, X, y, count=3000):
    """The exact GP's own hyperparameters, from as many rows as can be afforded."""
    return exact_fit(X[:count], y[:count], start, np.inf, 20)


class TorchPeer:
    def train(self, max_iter):
        parameters = list(self.module.parameters())

        def loss(vector):
            torch.nn.utils.vector_to_parameters(vector, parameters)
            try:
                return self.step()
            except (NanError, NotPSDError) as error:
                raise torch.linalg.LinAlgError from error  # The line search then takes a shorter step.

        start = torch.nn.utils.parameters_to_vector(parameters).detach()
        torch.nn.utils.vector_to_parameters(minimize(loss, start, max_iter, 1e-3), parameters)
        return self

    def step(self):
        """The loss and its gradient."""
        loss = self.loss()
        return loss.detach(), torch.cat(
            [part.reshape(-1) for part in torch.autograd.grad(loss, list(self.module.parameters()))]
        )


class GPyTorchSGPR(TorchPeer):
    class Model(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    def __init__(self, X, y, centers, start):
        self.X, self.y = torch.tensor(X), torch.tensor(y)
        likelihood = gpytorch.likelihoods.GaussianLikelihood().double()
        base = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=X.shape[1])).double()
        base.base_kernel.lengthscale, base.outputscale = torch.tensor(start.lengthscale), start.variance
        likelihood.noise = start.noise
        self.module = self.Model(self.X, self.y, likelihood)
        self.module.mean = gpytorch.means.ConstantMean().double()
        self.module.kernel = gpytorch.kernels.InducingPointKernel(base, torch.tensor(centers), likelihood)
        self.bound = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, self.module)

    def loss(self):
        with gpytorch.settings.debug(False):
            return -self.bound(self.module(self.X), self.y) * len(self.y)

    @torch.no_grad()
    def mean(self, X):
        if self.module.training:
            self.module.eval()
        with gpytorch.settings.skip_posterior_variances(), gpytorch.settings.debug(False):
            return self.module(torch.from_numpy(X)).mean.numpy()

    @torch.no_grad()
    def predict(self, X):
        self.module.eval()
        with gpytorch.settings.fast_pred_var():
            parts = [self.module.likelihood(self.module(part)) for part in torch.tensor(X).split(2000)]
            return torch.cat([p.mean for p in parts]).numpy(), torch.cat([p.stddev for p in parts]).numpy()


class PyroSGPR(TorchPeer):
    def __init__(self, X, y, centers, start):
        X, y, centers = map(torch.tensor, (X, y, centers))
        kernel = gp.kernels.RBF(X.shape[1], X.new_tensor(start.variance), X.new_tensor(start.lengthscale))
        self.module = gp.models.SparseGPRegression(X, y, kernel, centers, X.new_tensor(start.noise))

    def loss(self):
        with pyro.get_param_store().scope(), pyro.validation_enabled(False):
            return pyro.infer.TraceMeanField_ELBO().differentiable_loss(self.module.model, self.module.guide)

    @torch.no_grad()
    def predict(self, X):
        with pyro.get_param_store().scope():
            mean, variance = self.module(torch.tensor(X), noiseless=False)
        return mean.numpy(), variance.sqrt().numpy()


class Network(TorchPeer):
    """Two hidden tanh layers, with at most ``size`` parameters. Its error bar is the error on held-out rows."""

    def __init__(self, X, y, size):
        d = X.shape[1]
        width = max(w for w in range(1, 500) if w * (d + 1) + w * (w + 1) + w + 1 <= size)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            layers = torch.nn.Linear(d, width), torch.nn.Linear(width, width), torch.nn.Linear(width, 1)
        self.module = torch.nn.Sequential(
            layers[0], torch.nn.Tanh(), layers[1], torch.nn.Tanh(), layers[2]
        ).double()
        self.X, self.y, self.held = torch.tensor(X[500:]), torch.tensor(y[500:]), (X[:500], y[:500])

    def loss(self):
        penalty = sum(weights.square().sum() for weights in self.module.parameters())
        return 0.5 * len(self.y) * (self.module(self.X)[:, 0] - self.y).square().mean().log() + 0.5 * penalty

    @torch.no_grad()
    def predict(self, X):
        mean, held = (self.module(torch.tensor(rows))[:, 0].numpy() for rows in (X, self.held[0]))
        return mean, np.full(len(X), np.sqrt(np.mean((held - self.held[1]) ** 2)))


class ExactGP:
    """One Cholesky factorization of all rows, at the start's hyperparameters."""

    def __init__(self, X, y, start):
        self.X, self.kernel, self.noise = (
            torch.tensor(X),
            GaussianKernel(start.lengthscale, start.variance),
            start.noise,
        )
        covariance = torch.cat([self.kernel(part, self.X) for part in self.X.split(100)])
        covariance.diagonal().add_(start.noise)
        self.factor = torch.linalg.cholesky(covariance)
        half = torch.linalg.solve_triangular(self.factor, torch.tensor(y)[:, None], upper=False)
        self.weights = torch.linalg.solve_triangular(self.factor.mT, half, upper=True)[:, 0]

    def mean(self, X):
        return torch.cat([self.kernel(part, self.X) @ self.weights for part in torch.tensor(X).split(50)]).numpy()

    def predict(self, X):
        white = torch.linalg.solve_triangular(self.factor, self.kernel(self.X, X), upper=False)
        return self.mean(X), (self.kernel.variance + self.noise - white.square().sum(0)).sqrt().numpy()


def in_gpflow(python, task, X, y, centers, start, X_test=None, **options):
    """Runs gpflow_peer.py under ``python``, since TensorFlow needs an environment of its own."""
    with tempfile.TemporaryDirectory() as folder:
        arrays = {"X": X, "y": y, "centers": centers, "X_test": X[:1] if X_test is None else X_test}
        np.savez(Path(folder, "given.npz"), **arrays, **start._asdict())
        options |= {"task": task, "threads": torch.get_num_threads()}
        command = [python, Path(__file__).with_name("gpflow_peer.py"), folder, json.dumps(options)]
        subprocess.run(command, check=True, capture_output=True)
        return dict(np.load(Path(folder, "found.npz")))
