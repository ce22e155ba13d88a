"""What all the estimators share: the fitted state, reading rows, saving and export."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from .._inference.summary import function_tables, summary_html
from .._numpy.predictor import Predictor
from .export import formulas_of
from .fit import Fit
from .inputs import read_inputs
from .saving import save

_MEDIANS = ("centers", "sigma", "covariance", "lengthscale", "noise_std")


class Estimator(BaseEstimator):
    _fit: Fit

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to one file, which ``pyro_msgp.load`` reads. It holds no training rows."""
        save(path, type(self).__name__, self.get_params(deep=False), self._fitted())

    def to_predictor(self) -> Predictor:
        """A small object that predicts with NumPy alone, and has ``save`` and ``to_onnx``."""
        posterior = self._fitted().posterior
        return Predictor(
            formulas_of(posterior, self._link()), posterior.feature_names, getattr(self, "classes_", None)
        )

    def _keep_settings(self, arguments: dict[str, Any]) -> None:
        """scikit-learn expects each argument of ``__init__`` as an attribute, untouched."""
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def _link(self) -> str:
        return self._fit.posterior.likelihood.link

    def _fitted(self) -> Fit:
        check_is_fitted(self)
        return self._fit

    def _publish(self, fit: Fit, **private: Any) -> None:
        """Replace any earlier fit, in one step that cannot fail halfway."""
        posterior, state = fit.posterior, dict(fit.attributes, _fit=fit, **private)
        for name in (name for name in _MEDIANS if name in posterior.draws):
            median = np.median(posterior.draws[name].cpu().numpy(), axis=0).astype(fit.dtype)
            state[f"{name}_"] = median if median.ndim else float(median)
        state["n_basis_"], state["n_features_in_"] = posterior.draws["centers"].shape[1:]
        if posterior.feature_names:
            state["feature_names_in_"] = np.array(posterior.feature_names, dtype=object)
        kept = {name: value for name, value in vars(self).items() if not name.endswith("_")}
        self.__dict__ = kept | state

    def _read(self, X: Any) -> Tensor:
        posterior = self._fitted().posterior
        return read_inputs(X, posterior.n_features, posterior.feature_names, type(self).__name__)

    @torch.no_grad()
    def _compute(self, function: Callable[[Tensor], Tensor], X: Any) -> np.ndarray:
        """A function of the posterior's, with the rows along the last dimension."""
        return self._array(self._fit.posterior.in_chunks(function, self._read(X)))

    def _array(self, values: Tensor) -> np.ndarray:
        return values.detach().cpu().numpy().astype(self._fit.dtype, copy=False)

    def _repr_html_inner(self) -> str:
        """What scikit-learn shows in a notebook."""
        if not hasattr(self, "_fit"):
            return super()._repr_html_inner()
        fit, draws = self._fit, self._fit.posterior.draws
        chosen = [(name, getattr(self, f"{name}_", None)) for name in ("objective", "width_prior_std")]
        title = ", ".join([repr(self), *(f"{name} {value!r}" for name, value in chosen if value is not None)])
        tables = function_tables("", draws, fit.posterior.feature_names, fit.spread)
        return summary_html(title, fit.diagnosis, draws, [tables])

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_inner()}
