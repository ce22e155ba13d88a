"""The scikit-learn regressor."""

import math
import time
import warnings
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import stats
from sklearn.metrics import r2_score
from torch import Tensor

from .._core.dataset import Dataset, read_dataset, read_shard
from .._core.inputs import Device
from .._core.isolation import RandomState, seeded, spawn_seeds
from .._core.parameter import Priors
from .._infer.progress import Callback
from .._model.part_prior import Sizes
from .._objectives.likelihoods import LikelihoodLike, find_likelihood
from .._predict.changing import updated
from .._predict.export import mean_formulas
from .._predict.posterior import Posterior
from .._predict.predictive import Predictive
from .._predict.quantiles import predictive_quantiles, read_levels
from .._predict.sampling import SampledFunction, sample_functions, sample_targets
from .._rkhs.basis import BasisLike
from .._rkhs.features import INTERCEPT
from .._rkhs.kernel import KernelLike
from .._runtime.checks import read_exposure, whole_number
from .._runtime.encoding import mean_and_std_of
from .._runtime.formulas import Formulas, with_exposure
from .base import Regressor, on_host
from .bayesian import BayesianEstimator
from .tables import with_gaps_as_noise, with_new_levels

_FEW_ROWS = 16
_FIRST_ROWS = 5000
"""Of the fit that tells how much a table's gaps matter."""


class MultiscaleRegressor(Regressor, BayesianEstimator):
    """Sparse GP regression in which each basis function has its own center and widths.

    It scales the data itself. All that you give it and read from it is in your own units.

    Args:
        n_basis: m; for "jump", its limit (200). By default MAP chooses it along with the ``background``, and may
            choose none. Without a background it is found for up to three inputs, and is otherwise the number of
            ``centers`` given, or 50. "auto" keeps only as many as pay, and with "nuts" is the same as "jump".
            For a sum of kernels it is that of each part, or a dict by their labels.
        basis: "axis" for a width in every dimension; "rotated" for full covariances; "tied" for
            σᵢ = lengthscale², the usual sparse GP; "exact" for the exact GP; or see ``MultiscaleFunction``.
        kernel: "gaussian", "matern12", "matern32", "matern52", or see ``MultiscaleFunction``. Kernels can be
            added and multiplied; see docs/sums.md.
        objective: "evidence", "fitc", "vfe", "tight" or "auto". For MAP, "auto" takes "evidence" where the rows
            are plentiful or held-out ones show it to be better, and else "tight". Otherwise it is "evidence".
            For a sum of kernels it is "tight".
        inference: "map", "svi", "nuts", or for up to three inputs "jump", which samples m too.
        background: An ordinary GP that is added to the bases, for what they would fit badly. For MAP, "auto"
            lets the data choose between bases, a background and both; see docs/default.md. It means none if you
            set ``n_basis``, ``kernel``, ``basis``, ``centers``, ``objective``, your own likelihood or the bases'
            ``priors``. For "jump" on one input it is a Matérn background, unless you set ``n_basis``, ``kernel``,
            ``likelihood`` or those ``priors``. Otherwise it is none. None gives the bases alone. A kernel gives a
            background that starts from it, under any method; docs/inference.md has the limits.
        trend: "constant", or "linear" to add a line or a plane, which goes on beyond the data.
        noise: "constant", or "varying" for Gaussian noise whose deviation is a second function of the inputs.
        likelihood: "gaussian", "student_t", "poisson", "negative_binomial", or a function from f to a Pyro
            distribution.
        priors: Distributions, or values to hold fixed; see ``MultiscaleModel``. For MAP the centers are
            exchangeable by default. "jump" also takes a distribution for "n_basis".
        centers: Starting centers, (m, d); or "subset", to hold them on random training rows.
        guide: For SVI: "auto", "mean_field", "low_rank", "full_rank", or a class of Pyro autoguide.
        batch_size: For SVI: the rows of each step. The weights are then explicit, not integrated out.
        max_iter: The limit on iterations of SVI (by default 10,000), or of each fit that MAP tries (3,000).
        num_chains, num_warmup, target_accept, engine: For NUTS and "jump"; see ``run_nuts``.
        time_limit: In seconds. A fit that reaches it ends with the best so far, and a warning.
        num_samples: Draws from each chain, or from the guide. By default 1,000, and for "jump" 500.
        warm_start: Whether ``fit`` goes on from the earlier fit. Raise ``n_basis`` to grow it, or change
            ``basis`` to free its widths.
        callback: Called after each iteration of MAP or SVI; see ``run_map``.
        distributed: Whether each process of ``torch.distributed`` passes its own shard of the rows to ``fit``.
        device: Where to compute, such as "cpu" or "cuda".
        dtype: Of the results: "float64" or "float32". The algebra is float64, since G is ill-conditioned.
        n_jobs: How many chains run at once. By default one for each core.
        random_state: An integer, a NumPy generator, or None for a fresh seed.
        verbose: Whether to show progress. By default it is shown once the work has taken two seconds.

    Attributes:
        centers_, sigma_: (m, d). Posterior medians; ``sigma_`` holds variances, in the squared units of X.
            For "jump", these and the other parameters are those of the most probable draw of the commonest size;
            ``basis_table`` has their posterior.
        centers_std_, sigma_std_: (m, d). From the draws of SVI or NUTS, or from the curvature at a MAP fit under
            "evidence".
        kernel_, basis_: The same values as objects, to pass to a ``MultiscaleFunction``.
        covariance_: (m, d, d), for rotated bases. ``sigma_`` is its diagonal.
        lengthscale_, noise_std_: Posterior medians, of shape (d,) and a number.
        variance_, weights_, intercept_, sigma_ratio_: Likewise, as for every parameter that the kernel, the basis
            or the likelihood declares. For a sum of kernels, the parts' own are dicts by their labels.
        noise_: "varying" if that was asked for, unless a MAP fit found no sign of it; else "constant".
        n_basis_, objective_, width_prior_std_: What was used. The last is the sd of the prior on ``log_width``.
        background_: The fitted kernel of the background, or None. If no basis was kept, ``lengthscale_`` and
            ``variance_`` are its own.
        candidates_: For MAP: each choice that was tried, with its mean log density on rows that were left out.
        log_objective_: For MAP: the objective on all rows, without the priors.
        loss_curve_: The loss at each iteration of MAP or SVI, up to a constant.
        encoded_names_: For a table: the d columns that the other attributes speak of, with one for each level.
        n_groups_: The number of rows that were taken as independent.
        n_iter_: The iterations of MAP or SVI, or the draws of each chain.
        interrupted_fit_: After sampling was interrupted in a fitted estimator: another one, with the draws so far.

    Example:
        >>> model = MultiscaleRegressor(n_basis=1, objective="evidence", random_state=0).fit(X, y)
        >>> mean, std = model.predict([[0.0], [3.0]], return_std=True)
        >>> mean.round(1), model.sigma_.round(1)
        (array([1., 0.]), array([[0.5]]))
    """

    def __init__(
        self,
        n_basis: Sizes | str = None,
        *,
        basis: BasisLike = "axis",
        kernel: str | KernelLike = "gaussian",
        objective: str = "auto",
        inference: str = "map",
        background: str | KernelLike | None = "auto",
        trend: str = "constant",
        noise: str = "constant",
        likelihood: LikelihoodLike = "gaussian",
        priors: Priors | None = None,
        centers: ArrayLike | None = None,
        guide: str | type = "auto",
        batch_size: int | None = None,
        max_iter: int | None = None,
        num_chains: int = 4,
        num_samples: int | None = None,
        num_warmup: int | None = None,
        target_accept: float | None = None,
        engine: str = "auto",
        time_limit: float | None = None,
        warm_start: bool = False,
        callback: Callback | None = None,
        distributed: bool = False,
        device: Device = "cpu",
        dtype: object = "float64",
        n_jobs: int | None = None,
        random_state: RandomState = None,
        verbose: bool | None = None,
    ) -> None:
        self._keep_settings(locals())

    @torch.inference_mode(False)
    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        known_std: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
    ) -> Self:
        """Fit to rows ``X`` (n, d) and targets ``y`` (n,). A fit that fails leaves the earlier one in place.

        ``known_std`` (n,) is each row's known noise. Its variance adds to that of the fitted ``noise_std``.
        ``groups`` (n,) labels rows that belong together, such as one subject's: whole groups are held out, so that
        the error bars hold for new groups. ``sample_weight`` (n,) is how many times each row counts; with a
        background, only their ratios matter.
        For counts, ``exposure`` (n,) multiplies each row's rate, as its time or its population does.
        """
        if find_likelihood(self.likelihood).has_classes:
            raise ValueError("For classes, use MultiscaleClassifier.")
        started = time.monotonic()
        read = partial(self._read_training_data, X, y, known_std, sample_weight, groups, exposure)
        return self._fit(read_shard(read) if self.distributed else read(), self.likelihood, self.noise, started)

    @torch.inference_mode(False)
    def update(self, X: ArrayLike, y: ArrayLike, known_std: ArrayLike | None = None) -> Self:
        """Take in more rows ``X``, ``y`` and ``known_std``, as for ``fit``, without the earlier ones.

        The weights, the intercept and any background take them in; the kernels, the bases and the noise stay. It
        needs a MAP fit with Gaussian noise. Some rows call for more: those with a new level of a category, those
        beyond the reach of bases alone, and those that the fit is far from predicting. A default fit that still
        has its rows is then fitted again to all, and any other warns.
        """
        posterior = self._posterior()
        if posterior.precision_tril is None or posterior.likelihood.name != "gaussian":
            raise ValueError("update needs a MAP fit with Gaussian noise, whose weights were integrated out.")
        earlier = self._data if self._recipe.choice.by_default else None
        stand_in = Dataset(posterior.spread[None].cpu(), posterior.spread[:1], encoding=posterior.encoding)
        widened = with_new_levels(earlier or stand_in, X)
        if earlier and widened and widened.encoding:
            rows = torch.from_numpy(widened.encoding.read(X, "update"))
            data = read_dataset(rows, y, widened.names, known_std, encoding=widened.encoding)
            return self._fit(widened.joined(self._completed(data, None)), self.likelihood, self.noise)
        data = self._completed(self._read_rows(X, y, known_std), posterior)
        every = earlier and earlier.joined(data)
        if reason := "have a level of a category that is new" if widened else _beyond_update(posterior, data):
            if every is not None:
                return self._fit(every, self.likelihood, self.noise)
            warnings.warn(
                f"Some of these rows {reason}, so update cannot learn them. Fit again to all rows.", stacklevel=2
            )
        result = self._result.with_posterior(updated(posterior, data))

        kept = every if every and every.is_small else None
        return self._publish(result, self._attributes, self._dtype, self._recipe, kept, self._few_rows)

    def predict(
        self,
        X: ArrayLike,
        return_std: bool = False,
        return_cov: bool = False,
        *,
        include_noise: bool = True,
        exposure: ArrayLike | None = None,
    ) -> Any:
        """The posterior mean (n,) at the rows ``X`` (n, d).

        ``return_std`` adds the standard deviation (n,), or ``return_cov`` the covariance (n, n). Those are
        of new observations, or of the function alone with ``include_noise=False``. Counts are for each row's
        ``exposure`` (n,), by default 1.
        """
        if exposure is not None and not return_cov:
            mean, std = self.predict(X, True, include_noise=include_noise)
            amounts = read_exposure(exposure, len(mean), self._posterior().likelihood.has_counts)
            moments = np.array(with_exposure(mean, std, amounts, include_noise), self._dtype)
            return tuple(moments) if return_std else moments[0]
        if not (return_std or return_cov) and (quick := self._quick_mean(X)) is not None:
            return quick
        posterior = self._posterior()
        if return_std and return_cov:
            raise ValueError("Ask for return_std or return_cov, not both.")
        if return_std:
            function = partial(Predictive(posterior).mean_and_std, include_noise=include_noise)
            return tuple(self._compute(function, X, mean_and_std_of))
        if not return_cov:
            return self._compute(Predictive(posterior).mean, X)
        posterior.likelihood.check_exposure(exposure)
        return self._mean_and_covariance(X, include_noise)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _mean_and_covariance(self, X: ArrayLike, include_noise: bool) -> tuple[np.ndarray, np.ndarray]:
        posterior = self._posterior()
        if posterior.likelihood.link != "identity":
            raise ValueError("return_cov needs Gaussian or Student-t noise. Use sample_y instead.")
        rows, shift, extra = self._filled_rows(X, include_noise)
        matrix = Predictive(posterior).covariance(rows[None])[0]
        noise = include_noise * Predictive(posterior).new_noise(rows).mean(0)
        matrix.diagonal().add_(noise + extra)
        return self._array(posterior.in_chunks(Predictive(posterior).mean, rows) + shift), self._array(matrix)

    def score(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        exposure: ArrayLike | None = None,
    ) -> float:
        """R² of the predictions at ``X`` (n, d) for ``y`` (n,), with each row counted by its ``sample_weight``.

        ``exposure`` is as for ``predict``.
        """
        return r2_score(on_host(y), self.predict(X, exposure=exposure), sample_weight=on_host(sample_weight))

    @torch.inference_mode(False)
    @torch.no_grad()
    def predict_quantiles(
        self, X: ArrayLike, quantiles: ArrayLike, *, exposure: ArrayLike | None = None
    ) -> np.ndarray:
        """The ``quantiles`` (q,) of a new observation at each of the rows ``X`` (n, d), as (n, q).

        They follow the likelihood, so those of counts are whole numbers, and those of Student-t noise have its
        tails. Under a likelihood of your own they come from 8,000 simulated values. ``exposure`` is as for
        ``predict``.
        """
        posterior, levels, rows = self._posterior(), read_levels(quantiles), self._read_with_gaps(X)
        amounts = 1.0 if exposure is None else read_exposure(exposure, len(rows), posterior.likelihood.has_counts)
        offset = rows.new_tensor(np.array(amounts), dtype=torch.float64).log().expand(len(rows))
        table, is_whole = np.empty((len(rows), len(levels)), self._dtype), ~rows.isnan().any(1)
        table[is_whole.cpu().numpy()] = predictive_quantiles(
            posterior, rows[is_whole][None], levels, offset[is_whole]
        )
        if posterior.encoding is not None and not is_whole.all():
            for places, completions in posterior.encoding.completions(rows.numpy()):
                table[places] = predictive_quantiles(
                    posterior, torch.from_numpy(completions), levels, offset[places]
                )
        return table

    @torch.inference_mode(False)
    def predict_components(self, X: ArrayLike) -> dict[str, np.ndarray]:
        """The posterior mean (n,) of "intercept", of each summand of the kernel and of any "background", at the
        rows ``X`` (n, d).

        They add up to ``predict(X)``; under a likelihood with a link, such as "poisson", to the link's input.
        """
        posterior, rows = self._posterior(), self._read_with_gaps(X)
        names = list(posterior.summands(rows[:1].to(posterior.spread)))
        parts = self._compute_at(lambda chunk: torch.stack(list(posterior.summands(chunk).values())), rows)
        level = self._array(posterior.intercept.mean().repeat(len(rows)))
        return {INTERCEPT.name: level} | dict(zip(names, parts, strict=True))

    def predict_noise(self, X: ArrayLike) -> np.ndarray:
        """The noise's standard deviation (n,) at the rows ``X`` (n, d)."""
        return self._compute(lambda rows: Predictive(self._posterior()).moments(rows).noise.sqrt(), X)

    def _filled_rows(self, X: ArrayLike, include_noise: bool) -> tuple[Tensor, Tensor, Tensor]:
        """With how far each row's gaps move its mean, and the variance that they add."""
        posterior, given = self._posterior(), self._read_with_gaps(X)
        if posterior.encoding is None or not given.isnan().any():
            nothing = posterior.spread.new_zeros(len(given))
            return given.to(posterior.spread), nothing, nothing
        rows = torch.from_numpy(posterior.encoding.filled(given.numpy()))
        function = partial(Predictive(posterior).mean_and_std, include_noise=include_noise)
        whole, filled = (
            posterior.spread.new_tensor(self._compute_at(function, each, mean_and_std_of))
            for each in (given, rows)
        )
        return (
            rows.to(posterior.spread),
            whole[0] - filled[0],
            (whole[1].square() - filled[1].square()).clamp(min=0),
        )

    def _completed(self, data: Dataset, fit: Posterior | None) -> Dataset:
        """A filled row is off by what its gaps could change. As known noise, that spoils no other row's fit."""
        filled = super()._completed(data, fit)
        if data.encoding is None or find_likelihood(self.likelihood).name != "gaussian":
            return filled
        if (complete := ~data.X.isnan().any(1)).all():
            return filled
        if fit is None:
            rows = filled[complete] if complete.sum() >= len(data) / 3 else filled
            rows = replace(rows.few(_FIRST_ROWS, 0, torch.device("cpu")), groups=None)
            first = MultiscaleRegressor(kernel=self.kernel, trend=self.trend, random_state=0, verbose=False)
            # The fit that counts gets the rest of the time.
            first.set_params(time_limit=self.time_limit and self.time_limit / 3, max_iter=self.max_iter)
            with warnings.catch_warnings(action="ignore"):
                fit = first._fit(rows, "gaussian", "constant")._posterior()
        return with_gaps_as_noise(data, filled, fit)

    def _quick_mean(self, X: ArrayLike) -> np.ndarray | None:
        """For a few plain rows, torch's overhead would be nearly all the time."""
        known = getattr(self, "n_features_in_", None)
        if not (type(X) is np.ndarray and X.dtype.kind == "f" and X.shape[1:] == (known,) and len(X) <= _FEW_ROWS):
            return None
        if self._quick is None:
            posterior = self._result.posterior
            is_plain = posterior.encoding is None or posterior.encoding.is_plain
            self._quick: Formulas | bool = (is_plain and mean_formulas(posterior)) or False
        if not (isinstance(self._quick, Formulas) and math.isfinite(np.add.reduce(X, None, float))):
            return None
        return self._quick.latent(X)[:, 0].astype(self._dtype, copy=False)

    def predict_gradient(self, X: ArrayLike, return_std: bool = False, *, include_noise: bool = True) -> Any:
        """The gradient (n, d) of the mean at the rows ``X``, and with ``return_std`` that of the deviation.

        ``include_noise`` is as for ``predict``.
        """
        posterior = self._posterior()

        @torch.enable_grad()
        def gradients(rows: Tensor) -> Tensor:
            rows = rows.clone().requires_grad_()
            outputs = (
                Predictive(posterior).mean_and_std(rows, include_noise)
                if return_std
                else Predictive(posterior).mean(rows)[None]
            )
            return torch.stack(
                [torch.autograd.grad(each.sum(), rows, retain_graph=True)[0].mT for each in outputs]
            )

        slopes = self._compute(gradients, X).swapaxes(1, 2)
        return tuple(slopes) if return_std else slopes[0]

    @torch.inference_mode(False)
    def log_predictive_density(
        self, X: ArrayLike, y: ArrayLike, known_std: ArrayLike | None = None, *, exposure: ArrayLike | None = None
    ) -> np.ndarray:
        """log p(y | x) in the units of y, (n,), for ``X``, ``y``, ``known_std`` and ``exposure`` as in ``fit``."""
        # Skipping an empty row would shift the answers.
        data = self._read_rows(X, y, known_std, exposure, skip_empty=False)
        posterior = self._posterior()
        with torch.no_grad():
            log_density = Predictive(posterior).log_density(super()._completed(data, None))
            for places, completions in data.encoding.completions(data.X.numpy()) if data.encoding else ():
                rows = data[torch.from_numpy(np.tile(places, len(completions)))]
                terms = Predictive(posterior).log_density(
                    replace(rows, X=torch.from_numpy(completions).flatten(0, 1))
                )
                log_density[places] = terms.view(len(completions), -1).logsumexp(0) - math.log(len(completions))
        return self._array(log_density)

    @torch.inference_mode(False)
    def sample_y(
        self,
        X: ArrayLike,
        n_samples: int = 1,
        random_state: RandomState = 0,
        *,
        include_noise: bool = True,
        exposure: ArrayLike | None = None,
    ) -> np.ndarray:
        """Joint draws (n, ``n_samples``) at the rows ``X`` (n, d), seeded by ``random_state``.

        They are of new observations, or of their means with ``include_noise=False``. ``exposure`` is as for
        ``predict``.
        """
        posterior = self._posterior()
        rows, shift, extra = self._filled_rows(X, include_noise)
        amounts = 1.0 if exposure is None else read_exposure(exposure, len(rows), posterior.likelihood.has_counts)
        with seeded(spawn_seeds(random_state, 1)[0]), torch.no_grad():
            count, offset = whole_number("n_samples", n_samples), rows.new_tensor(np.array(amounts)).log()
            draws = sample_targets(posterior, rows, count, include_noise, offset)
            if extra.any() and posterior.likelihood.link == "identity":
                draws += shift[:, None] + extra.sqrt()[:, None] * torch.randn_like(draws)
        return self._array(draws)

    @torch.inference_mode(False)
    def sample_functions(self, n_samples: int = 1, random_state: RandomState = 0) -> list[SampledFunction]:
        """A list of ``n_samples`` draws of intercept + f, seeded by ``random_state``.

        Each takes rows (n, d) to (n,). Given a tensor, it can be differentiated.
        """
        posterior = self._posterior()
        with seeded(spawn_seeds(random_state, 1)[0]), torch.no_grad():
            return sample_functions(posterior, whole_number("n_samples", n_samples))


def _beyond_update(posterior: Posterior, data: Dataset) -> str | None:
    """What is the matter with new rows, if the fit's weights and background could not take them in."""
    rows, predictive = data.few(_FIRST_ROWS, 0, posterior.device), Predictive(posterior)
    moments = predictive.moments_of(rows)
    # The floor under the variance stands for what no basis function reaches.
    shortfall = predictive.shortfall(rows.X, moments)
    if (shortfall > 4 * moments.noise).any():
        return "lie beyond the reach of the basis functions"
    known = posterior.known_variance if rows.known_std is None else rows.known_std.square()
    variance = moments.variance + shortfall + moments.noise - posterior.further_noise + known
    squares = (rows.y - moments.mean).square() / variance
    # Errors that the band has right exceed either limit once in about a thousand updates.
    is_far = squares.max() > stats.chi2.isf(1e-4 / len(rows), 1) or squares.mean() > 1.5 + 6 * math.sqrt(
        2 / len(rows)
    )
    return "lie far from what the fit predicts, as a new feature or an outlier would" if is_far else None
