"""The scikit-learn regressor."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import RegressorMixin
from torch import Tensor

from .._inference import joint
from .._inference.posterior import Posterior
from .._inference.progress import Callback
from .._inference.updating import updated
from .._math.team import DistributedTeam
from .._numpy.arguments import whole_number
from .._pyro.randomness import seeded, spawn_seeds
from .bayesian import BayesianEstimator
from .inputs import find_device, read_training_data


class MultiscaleRegressor(RegressorMixin, BayesianEstimator):
    """Sparse GP regression in which each basis function has its own center and widths.

    It scales the data itself. All that you give it and read from it is in your own units.

    Args:
        n_basis: m. By default the number of ``centers`` given, or 50. "auto" adds basis functions until the fit
            to held-out rows stops improving, up to 200.
        basis: "axis" for a width in every dimension; "rotated" for full covariances; "tied" for
            σᵢ = lengthscale², the usual sparse GP; "exact" for the exact GP; or see ``MultiscaleFunction``.
        kernel: "gaussian", "matern12", "matern32", "matern52", or see ``MultiscaleFunction``.
        objective: "evidence", "fitc", "vfe", "tight" or "auto". For MAP, "auto" takes "evidence" where the rows
            are plentiful or held-out ones show it to be better, and else "tight". Otherwise it is "evidence".
        inference: "map" (L-BFGS), "svi" or "nuts".
        likelihood: "gaussian", "student_t", "poisson", or a function from f to a Pyro distribution.
        priors: Distributions, or values to hold fixed; see ``MultiscaleModel``. For MAP the centers are
            exchangeable by default.
        centers: Starting centers, (m, d); or "subset", to hold them on random training rows.
        guide: For SVI: "mean_field", "low_rank", "full_rank", or a class of Pyro autoguide.
        batch_size: For SVI: the rows of each step. The weights are then explicit, not integrated out.
        max_iter: The limit on iterations of SVI (by default 10,000), or of each fit that MAP tries (3,000).
        num_chains, num_warmup: For NUTS.
        num_samples: Draws from each chain, or from the guide. By default 1,000.
        warm_start: Whether ``fit`` goes on from the earlier fit. Raise ``n_basis`` to grow it, or change
            ``basis`` to free its widths.
        callback: Called after each iteration of MAP or SVI; see ``run_map``.
        distributed: Whether each process of ``torch.distributed`` passes its own shard of the rows to ``fit``.
        device: Where to compute, such as "cpu" or "cuda".
        dtype: Of the results: "float64" or "float32". The algebra is float64, since G is ill-conditioned.
        n_jobs: Worker processes for NUTS. By default one for each core.
        random_state: An integer, a NumPy generator, or None for a fresh seed.
        verbose: Whether to show progress. By default it is shown once the work has taken two seconds.

    Attributes:
        centers_, sigma_: (m, d). Posterior medians; ``sigma_`` holds variances, in the squared units of X.
        covariance_: (m, d, d), for rotated bases. ``sigma_`` is its diagonal.
        lengthscale_, noise_std_: Posterior medians, of shape (d,) and a number.
        n_basis_, objective_, width_prior_std_: What was used. The last is the sd of the prior on ``log_width``.
        candidates_: For MAP: each choice of those three that was tried, with its mean held-out log density.
        log_objective_: For MAP: the objective on all rows, without the priors.
        loss_curve_: The loss at each iteration of MAP or SVI, up to a constant.
        n_iter_: The iterations of MAP or SVI, or the draws of each chain.
        interrupted_fit_: After NUTS was interrupted in a fitted estimator: another one, with the draws so far.
    """

    def __init__(
        self,
        n_basis: int | str | None = None,
        *,
        basis: Any = "axis",
        kernel: Any = "gaussian",
        objective: str = "auto",
        inference: str = "map",
        likelihood: Any = "gaussian",
        priors: Mapping[str, Any] | None = None,
        centers: Any = None,
        guide: str | type = "mean_field",
        batch_size: int | None = None,
        max_iter: int | None = None,
        num_chains: int = 4,
        num_samples: int | None = None,
        num_warmup: int | None = None,
        warm_start: bool = False,
        callback: Callback | None = None,
        distributed: bool = False,
        device: str | torch.device = "cpu",
        dtype: Any = "float64",
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: bool | None = None,
    ) -> None:
        self._keep_settings(locals())

    def fit(self, X: Any, y: Any, known_std: Any = None) -> Self:
        """Fit to rows ``X`` (n, d) and targets ``y`` (n,). A fit that fails leaves the earlier one in place.

        ``known_std`` (n,) is each row's known noise. Its variance adds to that of the fitted ``noise_std``.
        """
        options = self.get_params(deep=False)
        if isinstance(options["likelihood"], str) and options["likelihood"].lower() in (
            "bernoulli",
            "categorical",
        ):
            raise ValueError("For classes, use MultiscaleClassifier.")
        read = partial(read_training_data, X, y, known_std, find_device(options["device"]))
        if options["distributed"]:
            team = DistributedTeam()
            rows, names = team.everywhere(read)
            if len(set(team.gather((rows.X.shape[1], names, known_std is None)))) > 1:
                raise ValueError("Every process must pass the same columns, in the same order.")
            rows = replace(rows, team=team)
        else:
            rows, names = read()
        self._fit_rows(rows, names, options["likelihood"])
        return self

    def update(self, X: Any, y: Any, known_std: Any = None) -> Self:
        """Take in more rows, at a cost that does not depend on those already seen.

        Only the weights and the intercept change. It needs a MAP fit with Gaussian noise.
        """
        fit = self._fitted()
        if fit.posterior.precision_tril is None or fit.posterior.likelihood.name != "gaussian":
            raise ValueError("update needs a MAP fit with Gaussian noise, whose weights were integrated out.")
        posterior = updated(fit.posterior, self._read_rows(X, y, known_std))
        self._publish(replace(fit, posterior=posterior), _rows=None)
        return self

    def predict(
        self, X: Any, return_std: bool = False, return_cov: bool = False, *, include_noise: bool = True
    ) -> Any:
        """The posterior mean (n,), and on request the standard deviation (n,) or the covariance (n, n).

        Those are of new observations, or of the function alone with ``include_noise=False``.
        """
        posterior = self._fitted().posterior
        if return_std and return_cov:
            raise ValueError("Ask for return_std or return_cov, not both.")
        if return_std:
            return tuple(self._compute(partial(posterior.mean_and_std, include_noise=include_noise), X))
        mean = self._compute(posterior.mean, X)
        if not return_cov:
            return mean
        if posterior.likelihood.link != "identity":
            raise ValueError("return_cov needs Gaussian or Student-t noise. Use sample_y instead.")
        matrix = joint.covariance(posterior, self._read(X).to(self._fit.spread))
        matrix.diagonal().add_(include_noise * posterior.noise_scale * posterior.noise_variances().mean())
        return mean, self._array(matrix)

    def predict_gradient(self, X: Any, return_std: bool = False, *, include_noise: bool = True) -> Any:
        """The gradient (n, d) of the mean in the inputs and, on request, that of the standard deviation."""
        posterior = self._fitted().posterior

        @torch.enable_grad()
        def gradients(rows: Tensor) -> Tensor:
            rows = rows.clone().requires_grad_()
            outputs = posterior.mean_and_std(rows, include_noise) if return_std else posterior.mean(rows)[None]
            return torch.stack(
                [torch.autograd.grad(each.sum(), rows, retain_graph=True)[0].mT for each in outputs]
            )

        found = self._compute(gradients, X).swapaxes(1, 2)
        return tuple(found) if return_std else found[0]

    def log_predictive_density(self, X: Any, y: Any, known_std: Any = None) -> np.ndarray:
        """log p(y | x) for each row, (n,), in the units of y."""
        # Reading X alone refuses an empty row. Skipping it would shift the answers.
        rows = self._read_rows(self._read(X), y, known_std)
        with torch.no_grad():
            return self._array(self._fit.posterior.log_density(rows))

    def sample_y(
        self, X: Any, n_samples: int = 1, random_state: Any = 0, *, include_noise: bool = True
    ) -> np.ndarray:
        """Joint draws (n, n_samples) of new observations, or of their means with ``include_noise=False``."""
        posterior, rows = self._fitted().posterior, self._read(X).to(self._fit.spread)
        with seeded(spawn_seeds(random_state, 1)[0]), torch.no_grad():
            f, chosen = joint.sample_values(posterior, rows, whole_number("n_samples", n_samples))
            values = chosen.scalars(chosen.draws)
            values["noise_std"] = values["noise_std"] * posterior.noise_scale**0.5
            given = posterior.likelihood.distribution(f, values)
            return self._array((given.sample() if include_noise else given.mean).mT)

    def sample_functions(self, n_samples: int = 1, random_state: Any = 0) -> list[Callable[[Any], Any]]:
        """Draws of intercept + f as functions of rows (n, d). Given a tensor, they can be differentiated."""
        posterior: Posterior = self._fitted().posterior
        with seeded(spawn_seeds(random_state, 1)[0]), torch.no_grad():
            return [*joint.sample_functions(posterior, whole_number("n_samples", n_samples))]
