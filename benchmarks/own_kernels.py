"""Kernels that are given by a spectral density: against a closed form, a built-in kernel, and GPyTorch."""

import math
import time
import warnings

import arviz as az
import numpy as np
import pyro.distributions as dist
import torch
from common import customary_split, header, measures, options, row, timed
from scipy import optimize, signal

from pyro_msgp import (
    Basis,
    GaussianBasis,
    Kernel,
    MaternKernel,
    MultiscaleModel,
    MultiscaleRegressor,
    Parameter,
    SpectralKernel,
    gram,
    log_density,
    register_pair,
    run_nuts,
    to_arviz,
)


class Oscillator(SpectralKernel):
    def spectral_density(self, omega):
        return 1 / ((omega**2 - 1) ** 2 + (omega / self.quality) ** 2)


class ExactOscillator(Kernel):
    def correlation(self, x, other):
        lag, damping = (x - other.T).abs(), 0.5 / self.quality
        beat = (1 - damping**2).sqrt()
        return torch.exp(-damping * lag) * (torch.cos(beat * lag) + damping / beat * torch.sin(beat * lag))


def closed_form(kernel, basis):
    centers, sigma = basis.centers / kernel.lengthscale, basis.sigma / kernel.lengthscale**2
    total = sigma + sigma.T
    z2 = (centers - centers.T) ** 2 / total
    overlap = torch.sqrt(2 * math.pi * sigma * sigma.T / total) * torch.exp(-z2 / 2)
    series = 1 + (kernel.quality**-2 - 2) * (1 - z2) / total + (z2**2 - 6 * z2 + 3) / total**2
    return kernel.quality / (2 * kernel.variance) * series * overlap


register_pair(ExactOscillator, GaussianBasis, closed_form)


class Logistic(Basis):
    def profile(self, z):
        return torch.cosh(z) ** -2


class Mixture(SpectralKernel):
    parameters = (
        *Kernel.parameters,
        Parameter("frequency", ("peak",), lambda scales: dist.LogNormal(scales.given.log(), 0.3), positive=True),
        Parameter("width", ("peak",), positive=True),
        Parameter("share", ("peak",), positive=True),
    )

    def spectral_density(self, omega):
        below, above = (self.width**2 + (omega[:, None] + sign * self.frequency) ** 2 for sign in (-1, 1))
        return (self.share * self.width * (self.width**2 + self.frequency**2) / (below * above)).sum(1)


def bump(seed, n=100):
    random = np.random.default_rng(seed)
    X = random.uniform(-3, 3, (n, 1))
    return X, np.exp(-2 * X[:, 0] ** 2) + random.normal(0, 0.1, n)


def oscillator(chosen):
    random, worst = np.random.default_rng(0), 0
    for quality in np.geomspace(0.6, 300, 12):
        basis = GaussianBasis(random.uniform(-5, 5, (20, 1)), 10 ** random.uniform(-3, 2, (20, 1)), "height")
        ours, exact = (gram(kind(0.5, quality=quality), basis) for kind in (Oscillator, ExactOscillator))
        worst = max(worst, float(((ours - exact) / exact.diag().outer(exact.diag()).sqrt()).abs().max()))
    print(f"\nLargest error of G, as a share of the norms, for qualities from 0.6 to 300: {worst:.1e}")
    header("sampler", "effective draws a second: spectrum", "closed form", "ratio")
    for title, size in {"NUTS": 2, "jumps": "auto"}.items():
        rates = []
        for seed in [chosen.seeds[0], *chosen.seeds]:
            X, y = bump(seed)
            for kind in (Oscillator, ExactOscillator):
                model = MultiscaleModel(X, size, y=y, kernel=kind(0.5, quality=2.0))
                length = {"num_warmup": 250, "num_samples": 500} if size == "auto" else {}
                began = time.process_time()
                result = run_nuts(model, X, y, n_jobs=1, random_state=seed, verbose=False, **length)
                seconds = time.process_time() - began
                rates.append(float(az.ess(to_arviz(result)["predictions"])["mean"].median()) / seconds)
        # The first pair compiles the sampler itself.
        ours, exact = np.exp(np.log(rates[2:]).reshape(-1, 2).mean(0))
        row(title, f"{ours:.0f}", f"{exact:.0f}", f"{ours / exact:.2f}")


def profile(chosen):
    header("basis functions", "ms a gradient: spectral kernel", "built-in Matérn", "that with Gaussians")
    X, y = bump(0, 300)
    for m in (5, 20):
        pairs = [
            (Oscillator(0.5, quality=2.0), Logistic),
            (MaternKernel(0.5), Logistic),
            (MaternKernel(0.5), "axis"),
        ]
        times = []
        for kernel, basis in pairs:
            density = log_density(MultiscaleModel(X, m, kernel=kernel, basis=basis), X, y)
            times.append(min(timed(density.value_and_gradient, density.start)[1] for _ in range(30)))
        row(m, *(f"{1000 * each:.1f}" for each in times))


def strongest(X, y):
    """The three highest peaks of the periodogram, in radians. Both libraries start there."""
    omega = np.linspace(1, min(len(X) / 2, 400), 2000) * math.pi / np.ptp(X)
    power = signal.lombscargle(X[:, 0], y - y.mean(), omega)
    peaks = signal.find_peaks(power, distance=40)[0]
    return np.sort(omega[peaks[power[peaks].argsort()[-3:]]])


def our_mixture(X, y, X_test, start, m):
    kernel = Mixture(1.0, y.var(), frequency=start, width=0.1 * start, share=[1.0] * 3)
    centers = np.linspace(X.min(), X.max(), m)[:, None]
    settings = {"basis": "kernel", "objective": "vfe", "priors": {"lengthscale": 1.0, "centers": centers}}
    model = MultiscaleRegressor(m, kernel=kernel, random_state=0, verbose=False, **settings).fit(X, y)
    return np.sort(model.frequency_), *model.predict(X_test, return_std=True)


def as_background(X, y, X_test, start, m):
    kernel = Mixture(1.0, y.var(), frequency=start, width=0.1 * start, share=[1.0] * 3)
    model = MultiscaleRegressor(background=kernel, random_state=0, verbose=False).fit(X, y)
    fitted = model.background_
    return np.sort((fitted.frequency / fitted.lengthscale).numpy()), *model.predict(X_test, return_std=True)


def gpytorch_mixture(X, y, X_test, start, m):
    import gpytorch

    class Model(gpytorch.models.ExactGP):
        def __init__(self, X, y):
            super().__init__(X, y, gpytorch.likelihoods.GaussianLikelihood())
            self.mean, self.kernel = gpytorch.means.ConstantMean(), gpytorch.kernels.SpectralMixtureKernel(3)

        def forward(self, X):
            return gpytorch.distributions.MultivariateNormal(self.mean(X), self.kernel(X))

    rows, targets, cycles = (
        torch.tensor(X),
        torch.tensor((y - y.mean()) / y.std()),
        torch.tensor(start / 2 / math.pi),
    )
    model = Model(rows, targets).double()
    model.kernel.mixture_means, model.kernel.mixture_scales = cycles.view(3, 1, 1), 0.1 * cycles.view(3, 1, 1)
    model.kernel.mixture_weights, model.likelihood.noise = cycles.new_full((3,), 0.3), 0.1
    evidence, leaves = gpytorch.ExactMarginalLogLikelihood(model.likelihood, model), list(model.parameters())

    def loss(point):
        torch.nn.utils.vector_to_parameters(torch.tensor(point), leaves)
        value = -len(X) * evidence(model(rows), targets)
        return value.item(), torch.nn.utils.parameters_to_vector(torch.autograd.grad(value, leaves)).numpy()

    with gpytorch.settings.fast_computations(False, False, False):
        first = torch.nn.utils.parameters_to_vector(leaves).detach().numpy()
        loss(optimize.minimize(loss, first, jac=True, method="L-BFGS-B", options={"maxiter": 60, "ftol": 1e-5}).x)
        with torch.no_grad():
            found = model.likelihood(model.eval()(torch.tensor(X_test)))
            frequencies = 2 * math.pi * model.kernel.mixture_means.flatten().sort().values.numpy()
            return frequencies, y.mean() + y.std() * found.mean.numpy(), y.std() * found.stddev.numpy()


def mixture(chosen):
    header("data", "library", "frequencies", "NMSE", "NLPD", "seconds")
    problems = {}
    for seed in chosen.seeds:
        random = np.random.default_rng(seed)
        X = random.uniform(0, 40, (800, 1))
        lag = np.abs(X - X.T)
        covariance = sum(np.exp(-0.5 * (0.03 * lag) ** 2) * np.cos(each * lag) for each in (1.0, 2.5, 4.0))
        y = np.linalg.cholesky(covariance + 0.09 * np.eye(len(X))) @ random.normal(size=len(X))
        problems[f"simulated at 1, 2.5 and 4, seed {seed}"] = (X[:500], y[:500], X[500:], y[500:]), 90
    problems["sunspots"] = customary_split(chosen.data / "real", "sunspots"), 300
    for name, ((X, y, X_test, y_test), m) in problems.items():
        for library, fit in {
            "ours": our_mixture,
            "as a background": as_background,
            "GPyTorch": gpytorch_mixture,
        }.items():
            # They start a little off the peaks, so that each has to find them.
            (frequencies, mean, std), seconds = timed(fit, X, y, X_test, 1.06 * strongest(X, y), m)
            error, nlpd, _ = measures(mean, std, y_test, y)
            row(
                name,
                library,
                ", ".join(f"{each:.3g}" for each in frequencies),
                f"{error:.3f}",
                f"{nlpd:.3f}",
                f"{seconds:.0f}",
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    chosen = options(__doc__, ["oscillator", "profile", "mixture"])
    for part in chosen.only:
        globals()[part](chosen)
