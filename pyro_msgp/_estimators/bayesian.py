"""What the regressor and the classifier share: a fit by way of a Pyro model, and its ArviZ data."""

from dataclasses import replace
from typing import Any, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._core.dataset import Dataset, read_dataset
from .._core.inputs import Device, find_dtype
from .._core.isolation import RandomState
from .._core.parameter import Priors
from .._fit.fitting import fit
from .._fit.recipe import Fit, Recipe
from .._infer.fits import to_arviz
from .._infer.progress import Callback
from .._model.part_prior import Sizes
from .._objectives.likelihoods import LikelihoodLike
from .._predict.effects import TYPICAL_ROWS
from .._predict.parameters import background_kernel
from .._report.describing import NO_SCORES, Scores, scores_by_leaving_out
from .._report.result import Result
from .._rkhs.basis import BasisLike
from .._rkhs.kernel import Kernel, KernelLike
from .._runtime.arviz_data import InferenceData
from .._runtime.diagnosis import Diagnosis
from .base import Estimator, keep_fit
from .settings import resolve


class BayesianEstimator(Estimator):
    _recipe: Recipe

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
        device: Device = "cpu",
        dtype: object = "float64",
        n_jobs: int | None = None,
        random_state: RandomState = None,
        verbose: bool | None = None,
    ) -> None:
        self._keep_settings(locals())

    @property
    def background_(self) -> Kernel | None:
        """The fitted kernel of the background, or None if the fit has none."""
        return background_kernel(self._posterior())

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_rebuilt": None, "_quick": None}

    def __msgp_result__(self, with_model: bool) -> Result:
        result = super().__msgp_result__(with_model)
        if not with_model or self._data is None:
            return result
        self._rebuilt: Result = self._rebuilt or self._recipe.with_model(result, self._data)
        return self._rebuilt

    def to_arviz(
        self,
        X: ArrayLike | None = None,
        y: ArrayLike | None = None,
        known_std: ArrayLike | None = None,
        *,
        exposure: ArrayLike | None = None,
    ) -> InferenceData:
        """The posterior as ArviZ data; see ``pyro_msgp.to_arviz``.

        A model that was loaded or updated, or fitted to over a million numbers, does not keep its rows. Unless
        ``X``, ``y`` and any ``known_std`` or ``exposure`` are given as to ``fit``, it has only ``posterior`` and
        ``sample_stats``.
        """
        if X is None and y is None:
            return to_arviz(self.__msgp_result__(True))
        if X is None or y is None:
            raise ValueError("to_arviz needs both X and y, or neither.")
        data = self._read_rows(X, y, known_std, exposure)
        return to_arviz(self._recipe.with_model(self._result, self._completed(data, self._posterior())))

    @torch.inference_mode(False)
    def feature_table(
        self, X: ArrayLike | None = None, *, min_probability: float = 0.5, return_draws: bool = False
    ) -> Any:
        """For one input: a row for each peak and dip of the whole curve, on the scale of the response.

        That is the mean of y, a rate or a probability. See ``Result.feature_table`` for the columns, and for
        ``X``, ``min_probability`` and ``return_draws``.
        """
        return self.__msgp_result__(False).feature_table(
            X, name="", min_probability=min_probability, return_draws=return_draws
        )

    def diagnose(self) -> Diagnosis:
        """Whether the fit can be trusted, as a ``Diagnosis``; see ``pyro_msgp.diagnose``."""
        return self.__msgp_result__(False).judged()

    def _fit(
        self,
        data: Dataset,
        likelihood: LikelihoodLike,
        noise: str,
        started: float | None = None,
        **attributes: object,
    ) -> Self:
        """Fit to checked rows, and keep that fit with these further ``attributes``."""
        earlier = self._result.posterior if self.warm_start and hasattr(self, "_result") else None
        spec, data = resolve(self, data, likelihood, noise, earlier, started)
        done, dtype = fit(spec, data), find_dtype(self.dtype)
        attributes |= _attributes_of(done) | {"n_groups_": data.n_groups}
        rows = replace(data) if data.is_small else None
        few = data.few(TYPICAL_ROWS, 0, torch.device("cpu")).X.clone()

        def publish(holder: Estimator) -> None:
            holder._publish(done.result, attributes, dtype, done.recipe, rows, few)

        keep_fit(self, publish, done.result.interrupted)
        return self

    def _own_arguments(self) -> dict[str, object]:
        arguments = self._recipe.choice.as_settings(self._result.posterior, bool(self.priors))
        return {name: value for name, value in arguments.items() if getattr(self, name) != value}

    def _own_scores(self) -> Scores:
        if self._result.method == "map":
            return self._recipe.choice.scores
        if self._data is None or self._result.against_leaving_out:
            return NO_SCORES
        if "log_likelihood" not in (data := self.to_arviz()):
            return NO_SCORES
        (terms,) = data["log_likelihood"].data_vars.values()
        return scores_by_leaving_out(terms.values.reshape(-1, terms.shape[-1]))

    def _read_rows(
        self,
        X: ArrayLike,
        y: ArrayLike,
        known_std: ArrayLike | None,
        exposure: ArrayLike | None = None,
        skip_empty: bool = True,
    ) -> Dataset:
        posterior = self._posterior()
        data = read_dataset(
            self._read_with_gaps(X, check=False),
            self._encode(y),
            posterior.feature_names,
            known_std,
            exposure=exposure,
            skip_empty=skip_empty,
            encoding=None if isinstance(X, Tensor) else posterior.encoding,
        )
        posterior.likelihood.check(data.y)
        posterior.likelihood.check_known_std(known_std)
        posterior.likelihood.check_exposure(exposure)
        return data

    def _encode(self, y: ArrayLike) -> ArrayLike:
        return y


def _attributes_of(done: Fit) -> dict[str, object]:
    """The public ones that are no parameters."""
    result, choice = done.result, done.choice
    attributes: dict[str, object] = {
        "objective_": choice.objective,
        "width_prior_std_": choice.width_std,
        "noise_": done.config.noise,
        "loss_curve_": result.losses,
        "n_iter_": len(result.losses) if result.method in ("map", "svi") else result.n_draws // result.num_chains,
    }
    if result.method == "map":
        attributes |= {"log_objective_": done.log_objective, "candidates_": done.candidates}
    return attributes
