"""Test error of MAP fits with default settings, and the cost of one step beside Pyro's sparse GP."""

import numpy as np
import pyro
import pyro.contrib.gp as gp
import torch
from common import customary_split, header, nmse, options, row, timed
from scipy.stats import norm

from pyro_msgp import MultiscaleModel, MultiscaleRegressor
from pyro_msgp._inference.lbfgs import value_and_gradient
from pyro_msgp._inference.target import Call, Target


def errors(chosen):
    header("data", "m", "settings", "seed", "objective", "NMSE", "NLPD", "coverage", "iterations", "seconds")
    usual = {"basis": "tied", "objective": "vfe"}
    cases = [("kin40k", 100, {}, chosen.seeds[:1]), ("kin40k", 100, usual, chosen.seeds[:1])]
    for name, m, settings, seeds in [*cases, ("pumadyn32nm", 25, {}, chosen.seeds)]:
        X, y, X_test, y_test = customary_split(chosen.data, name)
        for seed in seeds:
            regressor = MultiscaleRegressor(m, device=chosen.device, random_state=seed, verbose=False, **settings)
            _, seconds = timed(regressor.fit, X, y)
            mean, std = regressor.predict(X_test, return_std=True)
            nlpd = -norm.logpdf(y_test, mean, std).mean() - np.log(y.std())
            coverage = np.mean(np.abs(y_test - mean) < norm.ppf(0.975) * std)
            measures = f"{nmse(mean, y_test, y):.4f}", f"{nlpd:.2f}", f"{coverage:.1%}", regressor.n_iter_
            described = "tied" if settings else "default"
            row(name, m, described, seed, regressor.objective_, *measures, f"{seconds:.0f}")


def step_cost(chosen):
    X, y = (torch.from_numpy(a).to(chosen.device) for a in customary_split(chosen.data, "kin40k")[:2])
    header("m", "objective", "ours, axis (ms)", "Pyro, tied (ms)", "ratio")
    for m in (100, 400):
        for objective, approx in [("vfe", "VFE"), ("fitc", "FITC")]:
            target = Target(Call(MultiscaleModel(X, m, y=y, objective=objective), (X, y)))
            ours = median_seconds(value_and_gradient, target.log_density, target.start)
            with pyro.get_param_store().scope(), pyro.validation_enabled(False):
                kernel = gp.kernels.RBF(X.shape[1], X.new_tensor(1.0), X.new_full(X.shape[1:], 1.5))
                peer = gp.models.SparseGPRegression(X, y, kernel, X[:m].clone(), X.new_tensor(0.1), approx=approx)
                theirs = median_seconds(peer_step, peer)
            row(m, objective, f"{1e3 * ours:.0f}", f"{1e3 * theirs:.0f}", f"{theirs / ours:.1f}×")


def peer_step(peer):
    loss = pyro.infer.TraceMeanField_ELBO().differentiable_loss(peer.model, peer.guide)
    return [gradient.sum().item() for gradient in torch.autograd.grad(loss, list(peer.parameters()))]


def median_seconds(function, *args):
    return np.median([timed(function, *args)[1] for _ in range(9)])


if __name__ == "__main__":
    parts = {"errors": errors, "step": step_cost}
    chosen = options(__doc__, list(parts))
    for part in chosen.only:
        parts[part](chosen)
