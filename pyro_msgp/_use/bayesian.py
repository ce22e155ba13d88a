"""What the regressor and the classifier share: their settings, and their way to ArviZ."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from .._inference.progress import Callback
from .._inference.result import Result
from .._math.rows import Rows
from .._numpy.diagnosis import Diagnosis
from .._numpy.tables import Names
from .estimator import Estimator
from .fitting import Fitting
from .inputs import is_small, read_rows
from .restoring import bare_data, restore_result
from .to_arviz import to_arviz


class BayesianEstimator(Estimator):
    _rows: Rows | None = None

    def __init__(
        self,
        n_basis: int | str | None = None,
        *,
        basis: Any = "axis",
        kernel: Any = "gaussian",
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
        warm_start: bool = False,
        callback: Callback | None = None,
        device: str | torch.device = "cpu",
        dtype: Any = "float64",
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: bool | None = None,
    ) -> None:
        self._keep_settings(locals())

    def to_arviz(self, X: Any = None, y: Any = None, known_std: Any = None) -> Any:
        """The posterior as ArviZ data; see ``pyro_msgp.to_arviz``.

        A model that was loaded or updated, or fitted to over a million numbers, does not keep its rows.
        Without ``X`` and ``y`` it then gives only ``posterior`` and ``sample_stats``.
        """
        if X is None and y is None:
            result = self._fitted_result()
            return bare_data(self._fit) if result is None else to_arviz(result)
        if X is None or y is None:
            raise ValueError("to_arviz needs both X and y, or neither.")
        return to_arviz(restore_result(self._fitted(), self._read_rows(X, y, known_std)))

    def diagnose(self) -> Diagnosis:
        """Whether the fit can be trusted; see ``pyro_msgp.diagnose``."""
        return self._fitted().diagnosis

    def _fit_rows(self, rows: Rows, names: Names, likelihood: Any, **attributes: Any) -> None:
        options = self.get_params(deep=False)
        # The fit keeps these, and must not change when the user's arrays do.
        options |= {key: _detached(options[key]) for key in ("priors", "centers")}
        earlier = getattr(self, "_fit", None) if options["warm_start"] else None
        fitting = Fitting(options, rows, names, likelihood, earlier)
        fit = fitting.run()
        fit.attributes.update(attributes)
        # Neither a finished fit nor the draws so far may be lost to an interrupt.
        holder = copy.copy(self) if fitting.interrupted and hasattr(self, "_fit") else self
        holder._publish(fit, _rows=replace(rows) if is_small(rows) else None)
        if holder is not self:
            self.interrupted_fit_ = holder
            raise KeyboardInterrupt("The earlier fit is kept. The draws so far are in interrupted_fit_.")

    def _fitted_result(self) -> Result | None:
        fit = self._fitted()
        return None if self._rows is None else restore_result(fit, self._rows)

    def _read_rows(self, X: Any, y: Any, known_std: Any = None) -> Rows:
        posterior = self._fitted().posterior
        rows = read_rows(
            X, self._encode(y), known_std, posterior.n_features, posterior.feature_names, type(self).__name__
        )
        posterior.likelihood.check(rows.y)
        posterior.likelihood.check_known_std(known_std)
        return rows

    def _encode(self, y: Any) -> Any:
        return y


def _detached(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _detached(item) for key, item in value.items()}
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.copy(value)
