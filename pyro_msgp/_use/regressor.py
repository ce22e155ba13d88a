"""The scikit-learn estimator."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from .._inference.convergence import judge_result
from .._inference.map import run_map
from .._inference.nuts import run_nuts
from .._inference.result import Result
from .._inference.summary import summary_html
from .._inference.svi import run_svi
from .._math.kernels import Kernel
from .._math.objectives import OBJECTIVES
from .._numpy.arguments import one_of
from .._numpy.diagnosis import Diagnosis
from .._pyro.model import MODEL_PRIOR_KEYS, NOISE_FLOOR, MultiscaleModel
from .._pyro.sites import check_keys
from .inputs import find_device, read_inputs, read_training_data
from .posterior import Posterior
from .to_arviz import to_arviz

_ROWS_PER_PARAMETER = 3
"""With fewer rows than this for each parameter of the basis, "evidence" overfits."""


class MultiscaleRegressor(RegressorMixin, BaseEstimator):
    """Sparse GP regression in which each basis function has its own center and widths.

    It scales the data itself. All that you give it and read from it is in your own units.

    Args:
        n_basis: m. By default the number of ``centers`` given, or 50.
        basis: "axis" for a width in every dimension, or "tied" for σᵢ = lengthscale², the usual sparse GP.
        kernel: "gaussian", or a kernel whose values become the medians of the default priors.
        objective: "evidence", "fitc", "vfe", "tight" or "auto". "auto" is "evidence", except that a MAP fit
            with fewer than three rows for each parameter of the basis takes "tight".
        inference: "map" (L-BFGS), "svi" or "nuts".
        priors: Distributions, or values to hold fixed; see ``MultiscaleModel``. For MAP the centers are
            exchangeable by default.
        centers: Starting centers, (m, d).
        guide: For SVI: "mean_field", "low_rank", "full_rank", or a class of Pyro autoguide.
        batch_size: For SVI: the rows of each step. The weights are then explicit, not integrated out.
        max_iter: The limit on iterations of MAP (by default 3,000) or SVI (10,000).
        num_chains, num_warmup: For NUTS.
        num_samples: Draws from each chain, or from the guide. By default 1,000.
        device: Where to compute, such as "cpu" or "cuda". The arithmetic is float64.
        n_jobs: Worker processes for NUTS. By default one for each core.
        random_state: An integer, a NumPy generator, or None for a fresh seed.
        verbose: Whether to show progress. By default it is shown once the work has taken two seconds.

    Attributes:
        centers_, sigma_: (m, d). Posterior medians; ``sigma_`` holds variances, in the squared units of X.
        lengthscale_, noise_std_: Posterior medians, of shape (d,) and a number.
        objective_: The objective that was used.
        loss_curve_: The loss at each iteration of MAP or SVI.
        n_iter_: The iterations of MAP or SVI, or the draws of each chain.
    """

    def __init__(
        self,
        n_basis: int | None = None,
        *,
        basis: str = "axis",
        kernel: str | Kernel = "gaussian",
        objective: str = "auto",
        inference: str = "map",
        priors: Mapping[str, Any] | None = None,
        centers: Any = None,
        guide: str | type = "mean_field",
        batch_size: int | None = None,
        max_iter: int | None = None,
        num_chains: int = 4,
        num_samples: int | None = None,
        num_warmup: int | None = None,
        device: str | torch.device = "cpu",
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: bool | None = None,
    ) -> None:
        self.n_basis = n_basis
        self.basis = basis
        self.kernel = kernel
        self.objective = objective
        self.inference = inference
        self.priors = priors
        self.centers = centers
        self.guide = guide
        self.batch_size = batch_size
        self.max_iter = max_iter
        self.num_chains = num_chains
        self.num_samples = num_samples
        self.num_warmup = num_warmup
        self.device = device
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to rows ``X`` (n, d) and targets ``y`` (n,). A fit that fails leaves the earlier one in place."""
        inference = one_of("inference", self.inference, ("map", "svi", "nuts"))
        objective = one_of("objective", self.objective, ("auto", *OBJECTIVES))
        rows, targets, names = read_training_data(X, y, find_device(self.device))
        priors = check_keys(self.priors, MODEL_PRIOR_KEYS)
        if inference == "map":
            # One point has no labels to keep apart, and centers that are free to go anywhere fit better.
            priors.setdefault("centers", "exchangeable")
        model = MultiscaleModel(
            rows,
            self.n_basis,
            y=targets,
            kernel=self.kernel,
            basis=self.basis,
            priors=priors,
            centers=self.centers,
            collapsed=False if inference == "svi" and self.batch_size is not None else None,
            objective="evidence" if objective == "auto" else objective,
            feature_names=names,
        )
        # The other objectives change what the widths mean, so a posterior over them always gets "evidence".
        if objective == "auto" and inference == "map" and _is_short_of_rows(model, len(rows)):
            model.objective = "tight"
        result = self._infer(inference, model, rows, targets)
        posterior = Posterior.of(result)
        median = {name: np.median(value.cpu().numpy(), axis=0) for name, value in result.samples.items()}
        if "noise_std" not in priors and median["noise_std"] < 2 * NOISE_FLOOR * float(model._y_unit):
            warnings.warn(
                f"The data look free of noise: noise_std = {median['noise_std']:.3g} is at its floor, "
                f"{NOISE_FLOOR:g} of the spread of y.",
                stacklevel=2,
            )

        self._result, self._posterior = result, posterior
        self.centers_, self.sigma_ = median["centers"], median["sigma"]
        self.lengthscale_, self.noise_std_ = median["lengthscale"], float(median["noise_std"])
        self.objective_, self.loss_curve_ = model.objective, result.losses
        self.n_iter_ = result._shape[1] if inference == "nuts" else len(result.losses)
        self.n_features_in_ = rows.shape[1]
        self.__dict__.pop("feature_names_in_", None)
        if names:
            self.feature_names_in_ = np.array(names, dtype=object)
        return self

    def predict(self, X: Any, return_std: bool = False, include_noise: bool = True) -> Any:
        """The posterior mean (n,) or, with ``return_std``, the mean and the standard deviation.

        That is the deviation of a new observation, or of the function alone with ``include_noise=False``.
        """
        rows = read_inputs(X, self._fitted_result()._layouts[""])
        mean = self._posterior.mean(rows)
        if not return_std:
            return mean.cpu().numpy()
        return mean.cpu().numpy(), self._posterior.std(rows, mean, include_noise).cpu().numpy()

    def to_arviz(self) -> Any:
        """The posterior as ArviZ data; see ``pyro_msgp.to_arviz``."""
        return to_arviz(self._fitted_result())

    def diagnose(self) -> Diagnosis:
        """Whether the fit can be trusted; see ``pyro_msgp.diagnose``."""
        return judge_result(self._fitted_result())

    def _fitted_result(self) -> Result:
        check_is_fitted(self)
        return self._result

    def _repr_html_inner(self) -> str:
        """What scikit-learn shows in a notebook."""
        if not hasattr(self, "_result"):
            return super()._repr_html_inner()
        return summary_html(self._result, f"{self!r}, objective {self.objective_!r}")

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_inner()}

    def _infer(self, inference: str, model: MultiscaleModel, X: torch.Tensor, y: torch.Tensor) -> Result:
        methods: dict[str, tuple[Callable[..., Result], tuple[str, ...]]] = {
            "map": (run_map, ("max_iter",)),
            "svi": (run_svi, ("guide", "batch_size", "max_iter", "num_samples")),
            "nuts": (run_nuts, ("num_chains", "num_samples", "num_warmup", "n_jobs")),
        }
        run, names = methods[inference]
        options = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return run(model, X, y, random_state=self.random_state, verbose=self.verbose, **options)


def _is_short_of_rows(model: MultiscaleModel, n_rows: int) -> bool:
    sites = model._all_sites()
    tuned = [sites[name] for name in ("centers", "log_width") if name in sites and sites[name].prior is not None]
    return n_rows < _ROWS_PER_PARAMETER * (model._layout.n_basis + sum(site.start.numel() for site in tuned))
