"""What all the estimators share: the fitted state, reading rows, saving and export."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from .._core.dataset import Dataset, read_dataset
from .._core.inputs import find_device, read_inputs, warn_of_sentinels
from .._fit.recipe import Recipe
from .._objectives.likelihoods import NOISE
from .._predict.effects import TYPICAL_ROWS
from .._predict.export import formulas_of
from .._predict.local_scale import median_and_spread
from .._predict.parameters import deviations_of, medians_of
from .._predict.posterior import Posterior
from .._report.describing import (
    NO_SCORES,
    Scores,
    column_table,
    in_words,
    noise_in_words,
    scores_on,
    shares_of_variance,
)
from .._report.draw_tables import summary_html
from .._report.result import Result
from .._report.summary import Summary
from .._rkhs.basis import Basis
from .._rkhs.features import FeatureMap
from .._rkhs.kernel import Kernel
from .._runtime.checks import column_names
from .._runtime.encoding import Combine, encoded_names, mean_of
from .._runtime.files import FilePath
from .._runtime.predictor import Predictor
from .options import check_options
from .saving import ESTIMATORS, save
from .tables import learn_encoding

if TYPE_CHECKING:
    from pandas import DataFrame


class Regressor(RegressorMixin):
    """scikit-learn's metrics cannot read a tensor on a GPU, or one with a gradient."""

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """R² of the predictions at ``X`` (n, d) for ``y`` (n,), with each row counted by its ``sample_weight``."""
        return super().score(X, on_host(y), on_host(sample_weight))


class Classifier(ClassifierMixin):
    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The share of labels ``y`` (n,) that it predicts at ``X``, with each counted by its ``sample_weight``."""
        return super().score(X, on_host(y), on_host(sample_weight))


def on_host(values: ArrayLike | None) -> ArrayLike | None:
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else values


def keep_fit(estimator: BaseEstimator, publish: Callable[[Any], object], interrupted: bool) -> None:
    """``publish`` a fit in the estimator. Neither an earlier fit nor the draws so far are lost to an interrupt."""
    if not (interrupted and any(name.endswith("_") for name in vars(estimator))):
        publish(estimator)
        return
    holder = copy.copy(estimator)
    publish(holder)
    estimator.interrupted_fit_ = holder
    raise KeyboardInterrupt("The earlier fit is kept. The draws so far are in interrupted_fit_.")


class Estimator(BaseEstimator):
    _result: Result
    """In the user's units, and without the model."""
    _recipe: Recipe | None
    """Of a fit by way of a Pyro model."""
    _data: Dataset | None
    """The training rows, unless they are very many."""
    _few_rows: Tensor | None
    """Some of the training inputs, for ``summary``."""

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        ESTIMATORS.setdefault(cls.__name__, cls)

    def __msgp_result__(self, with_model: bool) -> Result:
        check_is_fitted(self)
        return self._result

    def save(self, path: FilePath) -> None:
        """Write the fitted model to one file at ``path``, which ``load`` reads.

        The file can reveal training data. A fit with a background, as the default usually is, holds all distinct
        inputs and what gives back their targets. The centers of other fits may lie on training rows.
        """
        result = self.__msgp_result__(False)
        save(
            path,
            type(self).__name__,
            self.get_params(deep=False),
            result,
            self._attributes,
            self._dtype,
            self._recipe,
        )

    def to_predictor(self) -> Predictor:
        """A ``Predictor``: a small object that predicts with NumPy alone, and has ``save`` and ``to_onnx``."""
        posterior = self._posterior()
        return Predictor(
            formulas_of(posterior, self._link()),
            posterior.feature_names,
            getattr(self, "classes_", None),
            posterior.encoding,
        )

    @property
    def kernel_(self) -> Kernel:
        """The fitted kernel of the bases."""
        return self._feature_map().kernel

    @property
    def basis_(self) -> Basis:
        """The fitted basis functions, with peaks of 1. ``weights_`` multiplies them."""
        return self._feature_map().basis

    @torch.inference_mode(False)
    def local_lengthscale(self, X: ArrayLike, return_std: bool = False) -> Any:
        """How far the function runs along each input before it bends, (n, d), near the rows ``X`` (n, d).

        It is the lengthscale that a Gaussian kernel would need there: a posterior median, in the units of X.
        ``return_std`` adds half the width of its central 68% interval, (n, d).
        """
        estimates = median_and_spread(self._posterior(), self._read(X))
        return tuple(self._array(estimates)) if return_std else self._array(estimates[0])

    @torch.inference_mode(False)
    def basis_table(self, min_probability: float = 0.5) -> "DataFrame":
        """A row for each basis function that lasts across the draws; see ``Result.basis_table``.

        Where their number was sampled, it lists those in a share of at least ``min_probability`` of the draws.
        """
        return self.__msgp_result__(False).basis_table("", min_probability)

    @torch.inference_mode(False)
    def summary(
        self, X: ArrayLike | None = None, y: ArrayLike | None = None, *, exposure: ArrayLike | None = None
    ) -> Summary:
        """What was chosen, what each part and each column does, how well it predicts, and the diagnosis.

        The parts and the columns are averaged over up to 500 training rows, or rows of ``X`` (n, d). With targets
        ``y`` (n,), it is scored on those, so they should be rows that it has not seen. Counts take their
        ``exposure`` (n,) too. A model that was loaded has no training rows unless it has a background, and then
        needs ``X`` for the parts and the columns.
        """
        result = self.__msgp_result__(False)
        if X is None and y is not None:
            raise ValueError("To score y, summary needs X too.")
        if y is None and exposure is not None:
            raise ValueError("exposure belongs to the counts y, so summary needs those too.")
        result.posterior.likelihood.check_exposure(exposure)
        posterior, rows = result.posterior, self._typical_rows(X)
        chosen = in_words(posterior, result.method if self._recipe else "")
        if rows is None:
            chosen += " It does not hold its rows, so pass X to see what its parts and columns do."
        return Summary(
            " ".join(repr(self).split()),
            chosen,
            result.judged(),
            self._own_arguments(),
            noise_in_words(posterior, rows),
            {} if rows is None else shares_of_variance(posterior, rows),
            None if rows is None else column_table(posterior, rows),
            None,
            *(self._own_scores() if X is None or y is None else scores_on(self, X, y, exposure)),
            posterior.likelihood.function_scale_name,
        )

    def _own_scores(self) -> Scores:
        return NO_SCORES

    def _own_arguments(self) -> dict[str, object]:
        """The settings that stand for what the fit has chosen."""
        return {}

    def _typical_rows(self, X: ArrayLike | None, most: int = TYPICAL_ROWS) -> Tensor | None:
        """Up to ``most`` in random order, encoded: of ``X``, or else of the training rows."""
        posterior = self._posterior()
        rows = self._few_rows if self._data is None else self._data.X
        rows = rows if X is None else self._read(X)
        if rows is None and posterior.background is not None:
            rows = posterior.background.X
        if rows is None:
            return None
        order = np.random.default_rng(0).permutation(len(rows))[:most]
        return rows[torch.from_numpy(order).to(rows.device)].detach().to(posterior.spread)

    def _feature_map(self) -> FeatureMap:
        posterior = self._posterior().without_background
        medians = {
            name: posterior.spread.new_tensor(value) for name, value in medians_of(posterior, hidden=True).items()
        }
        return posterior.family.feature_map(medians)

    def _keep_settings(self, arguments: Mapping[str, object]) -> None:
        """scikit-learn expects each argument of ``__init__`` as an attribute, untouched."""
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def _link(self) -> str:
        return self._posterior().likelihood.link

    def _posterior(self) -> Posterior:
        return self.__msgp_result__(False).posterior

    def _publish(
        self,
        result: Result,
        attributes: Mapping[str, object],
        dtype: str,
        recipe: Recipe | None = None,
        data: Dataset | None = None,
        sample: Tensor | None = None,
    ) -> Self:
        """Replace any earlier fit, in one step that cannot fail halfway.

        ``attributes`` are public ones. ``data`` are all the rows if they are kept, and ``sample`` a few inputs.
        """
        posterior = result.posterior
        if (classes := attributes.get("classes_")) is not None:
            posterior = replace(posterior, output_names=np.array(np.asarray(classes).tolist()).tolist())
        bases = posterior.without_background
        medians = {f"{name}_": value.astype(dtype) for name, value in medians_of(bases).items()}
        medians |= {
            f"{name}_std_": value.cpu().numpy().astype(dtype) for name, value in deviations_of(posterior).items()
        }
        state = _by_part({name: value if value.ndim else float(value) for name, value in medians.items()})
        state |= {
            **attributes,
            "n_basis_": bases.labelled().n_basis,
            "n_features_in_": posterior.n_features,
        }
        if posterior.feature_names:
            state["feature_names_in_"] = state["encoded_names_"] = np.array(posterior.feature_names, dtype=object)
        if encoding := posterior.encoding:
            state["n_features_in_"] = len(encoding.columns)
            state |= {"feature_names_in_": np.array(encoding.names, dtype=object)} if encoding.names else {}
        state |= {"_result": result.with_posterior(posterior), "_attributes": dict(attributes), "_dtype": dtype}
        state |= {"_recipe": recipe, "_data": data, "_few_rows": sample, "_rebuilt": None, "_quick": None}
        self.__dict__ = {name: value for name, value in vars(self).items() if not name.endswith("_")} | state
        return self

    def _read_training_data(
        self,
        X: ArrayLike,
        y: ArrayLike | None,
        known_std: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
    ) -> Dataset:
        check_options(self)
        if y is None:
            raise ValueError("This estimator requires y to be passed, but the target y is None.")
        names, device = column_names(X), find_device(self.device)
        # Processes would each find other levels.
        encoding, X = (None if getattr(self, "distributed", False) else learn_encoding(X, y)) or (None, X)
        names = names if encoding is None else encoded_names(encoding.columns, names)
        inputs = read_inputs(X, None, names, estimator="", check=False)
        data = read_dataset(
            inputs, y, names, known_std, sample_weight, groups, exposure=exposure, encoding=encoding
        )
        if not len(data):
            raise ValueError(
                f"X has no rows: 0 sample(s) (shape={tuple(data.X.shape)}) while a minimum of 1 is required."
            )
        if data.weight is not None and not data.weight.any():
            raise ValueError("Sample weights must contain at least one non-zero number.")
        data = self._completed(data, None)
        warn_of_sentinels(data.X if data.weight is None else data.X[data.weight > 0], "X", names)
        if data.is_small:
            return data[torch.arange(len(data), device=data.X.device)].to(device)
        return data if isinstance(X, np.memmap) or device.type == "cpu" else data.to(device)

    def _completed(self, data: Dataset, fit: Posterior | None) -> Dataset:
        """With the gaps in its inputs filled. ``fit`` is what is known so far of the function."""
        if data.encoding is None:
            return data
        return replace(data, X=torch.from_numpy(data.encoding.filled(data.X.cpu().numpy())).to(data.X.device))

    def _read_with_gaps(self, X: ArrayLike, check: bool = True) -> Tensor:
        """Encoded rows. After a fit to a table, what is not known is NaN. A tensor is encoded already."""
        posterior, name = self._posterior(), type(self).__name__
        if posterior.encoding is not None and not isinstance(X, Tensor):
            X, check = posterior.encoding.read(X, name), False
        return read_inputs(X, posterior.n_features, posterior.feature_names, estimator=name, check=check)

    def _read(self, X: ArrayLike) -> Tensor:
        rows, encoding = self._read_with_gaps(X), self._posterior().encoding
        return torch.from_numpy(encoding.filled(rows.numpy())) if encoding and rows.isnan().any() else rows

    def _compute(
        self, function: Callable[[Tensor], Tensor], X: ArrayLike, combine: Combine = mean_of
    ) -> np.ndarray:
        """A function of the posterior's, with the rows along the last dimension."""
        return self._compute_at(function, self._read_with_gaps(X), combine)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _compute_at(
        self, function: Callable[[Tensor], Tensor], rows: Tensor, combine: Combine = mean_of
    ) -> np.ndarray:
        posterior = self._posterior()
        if posterior.encoding is None or not rows.isnan().any():
            return self._array(posterior.in_chunks(function, rows))

        def by_row(x: np.ndarray) -> np.ndarray:
            return posterior.in_chunks(function, torch.from_numpy(x)).movedim(-1, 0).cpu().numpy()

        return np.moveaxis(posterior.encoding.apply(by_row, rows.numpy(), combine), 0, -1).astype(self._dtype)

    def _array(self, values: Tensor) -> np.ndarray:
        return values.detach().cpu().numpy().astype(self._dtype, copy=False)

    def _repr_html_inner(self) -> str:
        """What scikit-learn shows in a notebook."""
        if not hasattr(self, "_result"):
            return super()._repr_html_inner()
        chosen = [(name, getattr(self, f"{name}_", None)) for name in ("objective", "width_prior_std")]
        title = ", ".join([repr(self), *(f"{name} {value!r}" for name, value in chosen if value is not None)])
        return summary_html(title, self._result.judged(), self._result.draws, self._result.posteriors)

    def _repr_mimebundle_(self, **kwargs: object) -> dict[str, str]:
        if get_config()["display"] == "text":
            return {"text/plain": repr(self)}
        return {"text/plain": repr(self), "text/html": self._repr_html_inner()}


def _by_part(values: Mapping[str, object]) -> dict[str, Any]:
    """Those named "<label>.<name>" are gathered in a dict under their name, unless the main function has it."""
    state: dict[str, Any] = {name: value for name, value in values.items() if "." not in name}
    for label, _, name in (name.partition(".") for name in values if "." in name):
        if name not in values and label != NOISE:
            state.setdefault(name, {})[label] = values[f"{label}.{name}"]
    return state
