"""One multiscale function, an intercept and a likelihood."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from .._math.laplace import Laplace, laplace
from .._math.objectives import OBJECTIVES, Collapsed, collapse, penalty
from .._math.rows import Rows
from .._math.span import Span, solve_transposed
from .._math.tensors import as_float, as_known_std, as_rows, as_targets
from .._numpy.arguments import one_of
from .._numpy.tables import column_names
from .execution import density_only, is_simulating, is_supplied
from .function import Draw, over_rows, sample_function
from .layout import PRIOR_KEYS, Layout
from .likelihoods import find_likelihood
from .precision_normal import PrecisionNormal
from .sites import Label, Site, check_keys, factor, make_site, report, sample

Values = dict[str, Tensor]


class MultiscaleModel:
    """y ~ likelihood(intercept + f(X)). Call it as ``model(X, y)`` to infer, and as ``model(X)`` to predict.

    The sites are those of ``MultiscaleFunction`` without a prefix, "intercept", the likelihood's, and "obs".
    Under ``Predictive``, "mean" is intercept + f(X). Everything is float64, on the device of ``X``. With
    Gaussian noise, ``model(X, y, known_std)`` adds each row's known noise to the fitted noise.

    Args:
        X, n_basis, kernel, basis, centers, feature_names: As for ``MultiscaleFunction``.
        y: The training targets, which scale the default priors. If they are left out, the model takes the ones
            that it is called with, and until then expects targets of order 1.
        likelihood: "gaussian" (site "noise_std"); "student_t" ("noise_std" is its scale, and "df"); "poisson"
            (f is the log rate); "bernoulli" (log odds); "categorical" (a function for each class, on one
            basis); or a function from f to a Pyro distribution, which may sample parameters of its own.
        priors: As for ``MultiscaleFunction``, and "intercept" and the likelihood's. An intercept of 0 is none.
        collapsed: Whether to integrate out the weights, and the intercept if its prior is normal. Inference
            then sees neither, and ``Predictive`` draws them from their posterior. For Gaussian noise that is
            exact, and the default unless ``priors`` has "weights". Otherwise it is Laplace's approximation.
        objective: "evidence" is the model as stated; "fitc", "vfe" and "tight" approximate the exact GP.
    """

    def __init__(
        self,
        X: Any,
        n_basis: int | None = None,
        *,
        y: Any = None,
        kernel: Any = "gaussian",
        basis: Any = "axis",
        likelihood: Any = "gaussian",
        priors: Mapping[str, Any] | None = None,
        centers: Any = None,
        collapsed: bool | None = None,
        objective: str = "evidence",
        feature_names: Sequence[str] | None = None,
    ) -> None:
        self._likelihood = find_likelihood(likelihood)
        own_keys = ("intercept", *self._likelihood.keys)
        self._priors = check_keys(priors, (*PRIOR_KEYS, *own_keys), more=not isinstance(kernel, str))
        self.objective = one_of("objective", objective, OBJECTIVES)
        self._gaussian = self._likelihood.name == "gaussian"
        self.collapsed = self._gaussian and "weights" not in self._priors if collapsed is None else collapsed
        if self.collapsed and "weights" in self._priors:
            raise ValueError("Weights with a prior or value of your own need collapsed=False.")
        if not self._gaussian and self.objective not in ("evidence", *("vfe", "tight") * self.collapsed):
            raise ValueError(
                f"objective={self.objective!r} needs Gaussian noise, or for 'vfe' and 'tight' collapsed=True."
            )

        names = column_names(X) if feature_names is None else tuple(feature_names)
        self._X = as_rows(X, len(names) if names else None, names).detach().to(torch.float64, copy=True)
        y = None if y is None else self._targets(y, self._X).detach().clone()
        function_priors = {key: value for key, value in self._priors.items() if key not in own_keys}
        outputs = self._likelihood.n_outputs(y)
        self._layout = Layout("", self._X, names, n_basis, kernel, basis, function_priors, centers, False, outputs)
        self._data = None if y is None else Rows(self._X, y)
        self._y_given, self._several_data = y is not None, False
        self._scale_to(self._X.new_tensor([-1.0, 1.0]) + (self._likelihood.link == "exp") if y is None else y)

    def __repr__(self) -> str:
        return (
            f"MultiscaleModel(n_basis={self._layout.n_basis}, likelihood={self._likelihood.name!r}, "
            f"collapsed={self.collapsed}, objective={self.objective!r})"
        )

    def __call__(self, X: Any, y: Any = None, known_std: Any = None) -> None:
        X, y, known_std = self._read(X, y, known_std)
        rows = None if y is None else Rows(X, y, known_std)
        # ``Predictive`` masks the density: then draws are wanted, not the evidence.
        if self.collapsed and rows is not None and pyro.poutine.get_mask() is not False:
            self._score(rows)
        elif self.collapsed:
            span, values = self._layout.sample_span(), self._sample_others()
            draw = self._draw_collapsed(span, values, self._data_behind_samples() if rows is None else rows)
            self._observe(X, y, known_std, draw, values)
        else:
            draw, values = sample_function(self._layout), self._sample_others()
            self._observe(X, y, known_std, replace(draw, intercept=values["intercept"]), values)

    def _score(self, rows: Rows) -> None:
        """The model for checked rows, when only its density is wanted."""
        if not self.collapsed:
            rows = rows.to(self._X.device)
            return self(rows.X, rows.y, rows.known_std)
        span = self._layout.sample_span()
        return factor("log_objective", self._collapse(span, rows, self._sample_others()).log_objective)

    def _all_sites(self) -> dict[str, Site]:
        """The sites that inference sees, fixed ones included."""
        sites = self._layout.sites | self._sites
        if self.collapsed:
            del sites["white_weights"]
            if self._intercept_prior is not None:
                del sites["intercept"]
        return sites

    def _sample_others(self) -> Values:
        """The likelihood's parameters, and the intercept unless it is integrated out."""
        values = self._likelihood.sample(self._sites, self._X)
        if not self.collapsed or self._intercept_prior is None:
            values["intercept"] = self._sites["intercept"].sample()
        return values

    def _targets(self, y: Any, X: Tensor) -> Tensor:
        y = as_targets(y, X)
        if not len(y):
            raise ValueError("X and y have no rows.")
        self._likelihood.check(y)
        return y

    def _read(self, X: Any, y: Any = None, known_std: Any = None) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Check the data, and take note of training data that the constructor was not given."""
        X = self._layout.read(X)
        self._likelihood.check_known_std(known_std)
        known_std = None if known_std is None else as_known_std(known_std, X, check=not density_only()).to(X)
        if y is None or is_simulating():
            return X, None, known_std
        if density_only():
            return X, as_float(y, "y").reshape(-1).to(X), known_std
        y = self._targets(y, X)
        known = self._data is not None and torch.equal(y, self._data.y) and torch.equal(X, self._data.X)
        if not known:
            self._several_data = self._data is not None
            # Test rows and minibatches must not move the priors.
            if self._data is None or (not self._y_given and torch.equal(X, self._X)):
                self._data, known = Rows(X.detach().clone(), y.detach().clone()), True
                self._scale_to(self._data.y)
        if known and self._data is not None:
            self._data = replace(self._data, known_std=known_std)
        return X, y, known_std

    def _scale_to(self, y: Tensor) -> None:
        level, unit = self._likelihood.scale(y)
        self._y_unit, axes = unit, self._layout.output_axes
        if not self._layout.kernel_given:
            self._layout.set_variance(unit.square())
        start = level.expand(self._layout.weight_shape[:-1])
        given, broad = self._priors.get("intercept"), dist.Normal(level, 10 * unit)
        site = make_site("intercept", given, broad, start, Label(axes), step=unit)
        self._sites = self._likelihood.sites(unit, self._priors) | {"intercept": site}
        prior = None if site.prior is None else site.prior.base
        normal = isinstance(prior, torch.distributions.Normal) and len(prior.scale.unique()) == 1
        self._intercept_prior: Any = prior if normal else None

    def _collapse(self, span: Span, rows: Rows, values: Mapping[str, Tensor]) -> Collapsed | Laplace:
        """Integrate out the weights, and the intercept unless it is among the ``values``."""
        prior = self._intercept_prior
        offset, std = (values["intercept"], None) if "intercept" in values else (prior.loc, prior.scale.max())
        if self._gaussian:
            return collapse(span, rows, values["noise_std"], self.objective, offset, std)
        if span.precision_tril.ndim > 2:
            raise NotImplementedError("Laplace's approximation takes one draw at a time; use collapsed=False.")
        derivatives = partial(self._likelihood.derivatives, y=rows.y.to(offset), values=values)
        return laplace(span, rows, derivatives, self.objective, offset.reshape(-1), std)

    def _draw_collapsed(self, span: Span, values: Values, rows: Rows | None) -> Draw:
        """What was integrated out, from its posterior given ``rows``, or else from its prior."""
        layout, intercept = self._layout, values.get("intercept")
        label = Label(layout.weight_axes)
        if rows is None:
            tril, shape = span.precision_tril, layout.weight_shape
            prior = PrecisionNormal(self._X.new_zeros(shape), tril[..., None, :, :] if layout.n_outputs else tril)
            intercept = self._sites["intercept"].sample() if intercept is None else intercept
            return Draw(layout, span, sample("weights", prior.to_event(len(shape) - 1), label), intercept)
        mean, tril = self._collapse(span, rows, values).posterior()
        if layout.n_outputs:
            joint = sample("coefficients", PrecisionNormal(mean, tril), Label(shown=False)).view(
                layout.n_outputs, -1
            )
            weights = report("weights", joint[:, : layout.n_basis], label, 2)
            if intercept is None:
                intercept = report(
                    "intercept", self._intercept_prior.loc + joint[:, -1], Label(layout.output_axes), 1
                )
            return Draw(layout, span, weights, intercept)
        if intercept is None:
            expected = self._intercept_prior.loc + mean[..., -1]
            intercept = sample(
                "intercept", dist.Normal(expected, 1 / tril[..., -1, -1], validate_args=False), Label()
            )
            shift = solve_transposed(tril[..., :-1, :-1], tril[..., -1, :-1] * (intercept - expected)[..., None])
            mean, tril = mean[..., :-1] - shift, tril[..., :-1, :-1]
        return Draw(layout, span, sample("weights", PrecisionNormal(mean, tril), label), intercept)

    def _data_behind_samples(self) -> Rows | None:
        """The training data, if handlers supply a posterior draw that lacks the collapsed weights."""
        latent = [name for name, site in self._all_sites().items() if site.prior is not None]
        has_weights = is_supplied("weights") and not self._layout.n_outputs
        if not latent or not all(map(is_supplied, latent)) or has_weights or is_simulating():
            return None
        if self._several_data:
            raise ValueError(
                "These samples have no weights, and the model has seen several data sets, so it cannot tell "
                "which one to draw them from. Draw them first, with "
                "samples |= Predictive(model, samples, return_sites=['weights', 'intercept'])(X, y)."
            )
        return self._data

    def _observe(self, X: Tensor, y: Tensor | None, known_std: Tensor | None, draw: Draw, values: Values) -> None:
        mean, cost = draw.at(X), None
        values = values | {key: over_rows(values[key][..., None]) for key in self._likelihood.keys}
        if self._gaussian and (known_std is not None or self.objective != "evidence"):
            variance = values["noise_std"].square() + (0 if known_std is None else known_std.square())
            if self.objective != "evidence":
                residual = over_rows(draw.span.residuals(X))
                if self.objective == "fitc" or (y is None and not is_supplied("obs")):
                    variance = variance + residual
                else:
                    cost = penalty(self.objective, residual, variance)
            values["noise_std"] = variance.sqrt()
        with pyro.plate("data", len(X), dim=-1):
            outputs = len(self._layout.output_axes)
            report("mean", mean.mT if outputs else mean, Label(shown=False, per_row=True), outputs)
            if cost is not None:
                factor("penalty", -0.5 * cost)
            pyro.sample("obs", self._likelihood.distribution(mean, values), obs=y)
