"""Regression: one multiscale function, an intercept and Gaussian noise."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from .._math.kernels import Kernel
from .._math.objectives import OBJECTIVES, Collapsed, collapse, penalty
from .._math.span import Span, solve_transposed
from .._math.tensors import as_float, as_targets, spread
from .._numpy.arguments import one_of
from .execution import density_only, is_simulating, is_supplied
from .function import Draw, MultiscaleFunction, over_rows
from .layout import PRIOR_KEYS, Layout
from .precision_normal import PrecisionNormal
from .sites import Label, Site, check_keys, factor, make_site, report, sample
from .truncated import Truncated

MODEL_PRIOR_KEYS = (*PRIOR_KEYS, "intercept", "noise_std")
NOISE_FLOOR = 1e-4
"""The default prior keeps the noise above this share of the targets' standard deviation."""


class MultiscaleModel:
    """y = intercept + f(X) + noise. Call it as ``model(X, y)`` to infer, and as ``model(X)`` to predict.

    The sites are those of ``MultiscaleFunction`` without a prefix, "intercept", "noise_std" and "obs". Under
    ``Predictive``, "mean" is the prediction without noise. Everything is float64, on the device of ``X``.

    Args:
        X, n_basis, kernel, basis, centers, feature_names: As for ``MultiscaleFunction``.
        y: The training targets, which scale the default priors. If they are left out, the model takes the ones
            that it is called with, and until then expects targets of order 1.
        priors: As for ``MultiscaleFunction``, and "intercept" and "noise_std". An intercept of 0 is none.
        collapsed: Whether to integrate out the weights, and the intercept if its prior is normal. Inference
            then sees neither, and ``Predictive`` draws them exactly from their posterior. It is the default
            unless ``priors`` has "weights".
        objective: "evidence" is the model as stated; "fitc", "vfe" and "tight" approximate the exact GP.
    """

    def __init__(
        self,
        X: Any,
        n_basis: int | None = None,
        *,
        y: Any = None,
        kernel: str | Kernel = "gaussian",
        basis: str = "axis",
        priors: Mapping[str, Any] | None = None,
        centers: Any = None,
        collapsed: bool | None = None,
        objective: str = "evidence",
        feature_names: Sequence[str] | None = None,
    ) -> None:
        self._priors = check_keys(priors, MODEL_PRIOR_KEYS)
        self.objective = one_of("objective", objective, OBJECTIVES)
        self.collapsed = "weights" not in self._priors if collapsed is None else collapsed
        if self.collapsed and "weights" in self._priors:
            raise ValueError("Weights with a prior or value of your own need collapsed=False.")
        self._function = MultiscaleFunction(
            "",
            X.double() if isinstance(X, Tensor) else X,
            n_basis,
            kernel=kernel,
            basis=basis,
            priors={key: value for key, value in self._priors.items() if key in PRIOR_KEYS},
            centers=centers,
            feature_names=feature_names,
        )
        self._X = self._layout.read(X).detach().clone()
        self._data: tuple[Tensor, Tensor] | None = None
        self._y_given, self._several_data = y is not None, False
        if y is None:
            self._scale_to(self._X.new_tensor([-1.0, 1.0]))
        else:
            self._data = self._X, as_targets(y, self._X).detach().clone()
            self._scale_to(self._data[1])

    def __repr__(self) -> str:
        return (
            f"MultiscaleModel(n_basis={self._layout.n_basis}, collapsed={self.collapsed}, "
            f"objective={self.objective!r})"
        )

    def __call__(self, X: Any, y: Any = None) -> None:
        X, y = self._read(X, y)
        if not self.collapsed:
            draw = replace(self._function._draw(), intercept=self._sites["intercept"].sample())
            self._observe(X, y, draw, self._sites["noise_std"].sample())
            return

        span = self._layout.sample_span()
        noise_std = self._sites["noise_std"].sample()
        intercept = None if self._intercept_prior is not None else self._sites["intercept"].sample()
        # ``Predictive`` masks the density: then draws are wanted, not the evidence.
        if y is not None and pyro.poutine.get_mask() is not False:
            factor("log_objective", self._collapse(span, X, y, noise_std, intercept).log_objective)
            return

        data = (X, y) if y is not None else self._data_behind_samples()
        if data is None:
            intercept = self._sites["intercept"].sample() if intercept is None else intercept
            weights = PrecisionNormal(X.new_zeros(self._layout.n_basis), span.precision_tril)
        else:
            weights, intercept = self._conditional(span, data[0], data[1], noise_std, intercept)
        draw = Draw(self._layout, span, sample("weights", weights, Label(self._layout.axes[:1])), intercept)
        self._observe(X, y, draw, noise_std)

    @property
    def _layout(self) -> Layout:
        return self._function._layout

    def _all_sites(self) -> dict[str, Site]:
        """The sites that inference sees, fixed ones included."""
        sites = self._layout.sites | self._sites
        if self.collapsed:
            del sites["white_weights"]
            if self._intercept_prior is not None:
                del sites["intercept"]
        return sites

    def _read(self, X: Any, y: Any = None) -> tuple[Tensor, Tensor | None]:
        """Check the data, and take note of training data that the constructor was not given."""
        X = self._layout.read(X)
        if y is None or is_simulating():
            return X, None
        if density_only():
            return X, as_float(y, "y").reshape(-1).to(X)
        y = as_targets(y, X)
        if not len(y):
            raise ValueError("X and y have no rows.")
        known = self._data is not None and torch.equal(y, self._data[1]) and torch.equal(X, self._data[0])
        if not known:
            self._several_data = self._data is not None
            # Test rows and minibatches must not move the priors.
            if self._data is None or (not self._y_given and torch.equal(X, self._X)):
                self._data = X.detach().clone(), y.detach().clone()
                self._scale_to(self._data[1])
        return X, y

    def _scale_to(self, y: Tensor) -> None:
        mean, unit = y.mean(), spread(y)
        self._y_unit = unit
        if not self._layout.kernel_given:
            self._layout.set_variance(unit.square())
        noise = Truncated(dist.LogNormal((0.3 * unit).log(), 2.0), NOISE_FLOOR * unit)
        given = self._priors.get
        self._sites = {
            "noise_std": make_site("noise_std", given("noise_std"), noise, 0.3 * unit, Label(), positive=True),
            "intercept": make_site(
                "intercept", given("intercept"), dist.Normal(mean, 10 * unit), mean, Label(), step=unit
            ),
        }
        prior = self._sites["intercept"].prior
        normal = prior is not None and isinstance(prior.base, torch.distributions.Normal)
        self._intercept_prior: Any = prior.base if prior is not None and normal else None

    def _collapse(
        self, span: Span, X: Tensor, y: Tensor, noise_std: Tensor, intercept: Tensor | None
    ) -> Collapsed:
        """Integrate out the weights, and the intercept unless its value is given."""
        if intercept is not None:
            return collapse(span, X, y - intercept[..., None], noise_std, self.objective)
        prior = self._intercept_prior
        return collapse(span, X, y - prior.loc, noise_std, self.objective, prior.scale)

    def _conditional(
        self, span: Span, X: Tensor, y: Tensor, noise_std: Tensor, intercept: Tensor | None
    ) -> tuple[PrecisionNormal, Tensor]:
        """Draw the intercept if it was integrated out; return it and the weights' posterior given it."""
        mean, tril = self._collapse(span, X, y, noise_std, intercept).posterior()
        if intercept is not None:
            return PrecisionNormal(mean, tril), intercept
        expected = self._intercept_prior.loc + mean[..., -1]
        marginal = dist.Normal(expected, 1 / tril[..., -1, -1], validate_args=False)
        intercept = sample("intercept", marginal, Label())
        shift = solve_transposed(tril[..., :-1, :-1], tril[..., -1, :-1] * (intercept - expected)[..., None])
        return PrecisionNormal(mean[..., :-1] - shift, tril[..., :-1, :-1]), intercept

    def _data_behind_samples(self) -> tuple[Tensor, Tensor] | None:
        """The training data, if handlers supply a posterior draw that lacks the collapsed weights."""
        latent = [name for name, site in self._all_sites().items() if site.prior is not None]
        if not latent or not all(map(is_supplied, latent)) or is_supplied("weights") or is_simulating():
            return None
        if self._several_data:
            raise ValueError(
                "These samples have no weights, and the model has seen several data sets, so it cannot tell "
                "which one to draw them from. Draw them first, with "
                "samples |= Predictive(model, samples, return_sites=['weights', 'intercept'])(X, y)."
            )
        return self._data

    def _observe(self, X: Tensor, y: Tensor | None, draw: Draw, noise_std: Tensor) -> None:
        mean = draw.at(X)
        variance, cost = over_rows(noise_std.square()[..., None]), None
        if self.objective != "evidence":
            residual = over_rows(draw.span.residual_variance(X, draw.span.features(X)))
            if self.objective == "fitc" or (y is None and not is_supplied("obs")):
                variance = variance + residual
            else:
                cost = penalty(self.objective, residual, variance)
        with pyro.plate("data", len(X), dim=-1):
            report("mean", mean, Label(shown=False, per_row=True), 0)
            if cost is not None:
                factor("penalty", -0.5 * cost)
            pyro.sample("obs", dist.Normal(mean, variance.sqrt(), validate_args=False), obs=y)
