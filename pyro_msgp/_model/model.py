"""One multiscale function, an intercept and a likelihood."""

import contextlib
import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, cast

import pyro
import torch
from numpy.typing import ArrayLike
from pyro import poutine
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Distribution

from .._core.cells import count_distinct
from .._core.dataset import Dataset
from .._core.handlers import (
    density_only,
    imposed_value,
    is_guided,
    is_simulating,
    is_supplied,
    outside_rows,
    sample_sites,
    values_only,
)
from .._core.inputs import read_inputs
from .._core.parameter import Parameter, Priors, Values, with_prefix, without_prefix
from .._core.sites import Label, Site, check_keys, factor, make_site, report
from .._objectives.gaussian_noise import OBJECTIVES, Collapsed, collapse, exact_log_evidence, penalty
from .._objectives.laplace import Laplace, laplace
from .._objectives.likelihoods import NOISE_STD, Likelihood, LikelihoodLike, find_likelihood
from .._predict.further import further_parameters
from .._predict.posterior import Posterior
from .._rkhs.basis import CENTERS, BasisLike
from .._rkhs.family import Family
from .._rkhs.features import INTERCEPT, WEIGHTS, WHITE_WEIGHTS, FeatureMap
from .._rkhs.kernel import Kernel, KernelLike
from .._runtime.checks import Names, column_names, one_of
from .._runtime.listed import Listed
from .._runtime.memory import require_room
from .auto_prior import function_prior, is_auto
from .collapsed import Intercept, draw_from_posterior, draw_from_prior
from .function import Draw, over_rows, sample_function
from .function_prior import FunctionPrior
from .part_prior import Sizes
from .rows import new_rows, row_weights, training_rows
from .training_data import TrainingData


class MultiscaleModel(Listed):
    """y ~ likelihood(intercept + f(X)). Call it as ``model(X, y)`` to infer, and as ``model(X)`` to predict.

    The sites are those of ``MultiscaleFunction`` without a prefix, "intercept", the likelihood's, and "obs".
    Under ``Predictive``, "mean" is intercept + f(X). Everything is float64, on the device of ``X``.

    Args:
        X, n_basis, kernel, basis, centers, feature_names, whiten, background: As for ``MultiscaleFunction``.
        trend: "constant", or "linear" to add a ``LinearKernel`` whose label is "trend".
        noise: "constant"; or "varying", for Gaussian noise whose deviation is noise_std · exp(g(x)). The function
            g has mean zero over ``X``, and its sites and ``priors`` begin with "noise.".
        n_noise_basis: The number of basis functions of g. By default 4, or 2 for each input if that is more;
            or "auto" if ``n_basis`` is.
        y: The training targets (n,), which scale the default priors. If they are left out, inference
            takes the ones that it is given, and the prior predictive ``model(X)`` is of order 1.
        exposure: That of those targets, (n,), if they are counts.
        likelihood: "gaussian" (site "noise_std"); "student_t" ("noise_std" is its scale, and "df"); "poisson"
            (f is the log rate); "negative_binomial" (the same, and "concentration");
            "bernoulli" (log odds); "categorical" (a function for each class, on one
            basis); or a function from f to a Pyro distribution, which may sample parameters of its own.
        priors: As for ``MultiscaleFunction``, and "intercept" and the likelihood's. An intercept of 0 is none.
        collapsed: Whether to integrate out the weights, and the intercept if its prior is normal. Inference
            then sees neither, and ``Predictive`` draws them from their posterior. For Gaussian noise that is
            exact, and the default unless ``priors`` has "weights". Otherwise it is Laplace's approximation.
        objective: "evidence" is the model as stated; "fitc", "vfe" and "tight" approximate the exact GP.

    Example:
        >>> model = MultiscaleModel(X, n_basis=1)
        >>> samples = run_map(model, X, y, random_state=0).samples
        >>> pyro.infer.Predictive(model, samples)(X[:5])["mean"].shape
        torch.Size([1, 5])
    """

    _is_copy = False
    """Whether it came from ``for_inference``. It then shares the ``TrainingData`` of its original."""

    @torch.inference_mode(False)
    def __init__(
        self,
        X: ArrayLike,
        n_basis: Sizes = None,
        *,
        y: ArrayLike | None = None,
        kernel: str | KernelLike = "gaussian",
        basis: BasisLike = "axis",
        likelihood: LikelihoodLike | Likelihood = "gaussian",
        priors: Priors | None = None,
        centers: ArrayLike | None = None,
        collapsed: bool | None = None,
        objective: str = "evidence",
        feature_names: Sequence[str] | None = None,
        whiten: bool = True,
        trend: str = "constant",
        noise: str = "constant",
        n_noise_basis: Sizes = None,
        exposure: ArrayLike | None = None,
        background: str | Kernel | None = None,
    ) -> None:
        self.likelihood, own_weights = find_likelihood(likelihood, noise), WEIGHTS.name in check_keys(priors)
        auto = is_auto(n_basis) or is_auto(n_noise_basis)
        self.collapsed = self.is_gaussian and not (own_weights or auto) if collapsed is None else collapsed
        if auto and (self.collapsed or objective.lower() != "evidence"):
            raise ValueError(
                "Sampling the number of basis functions needs the objective 'evidence', and explicit weights."
            )
        if self.collapsed and own_weights:
            raise ValueError("Weights with a prior or value of your own need collapsed=False.")
        self.objective, self.is_exact = self._checked(objective), False

        names = column_names(X) if feature_names is None else tuple(feature_names)
        self._X = read_inputs(X, len(names) if names else None, names).detach().to(torch.float64, copy=True)
        data = None
        if y is not None:
            data = training_rows(self.likelihood, self._X, None, y, exposure=exposure)
            data = replace(data, y=data.y.detach().clone())
        size = "auto" if n_noise_basis is None and is_auto(n_basis) else n_noise_basis
        self.further = {
            name: self._further(name, size, names, check_keys(priors)) for name in self.likelihood.functions
        }
        further_keys = [each.prefix + key for each in self.further.values() for key in each.prior_keys]
        self.function = function_prior(
            "",
            self._X,
            names,
            n_basis,
            kernel,
            basis,
            priors,
            centers,
            whiten=whiten,
            n_outputs=self.likelihood.n_outputs(None if data is None else data.y),
            other_keys=[p.name for p in (INTERCEPT, *self.likelihood.parameters)] + further_keys,
            trend=trend,
            background=background,
        )
        if self.collapsed and (k := self.function.n_outputs):
            # Laplace's approximation couples all classes, in each row and in the weights. Its gradient holds
            # several arrays of each size.
            m, n = self.function.n_basis, len(self._X)
            require_room(6 * k**2 * (n + (m + 1) ** 2), **{"classes in y": k}, n_basis=m, rows=n)
        self._training = TrainingData(self._X, data, is_given=data is not None)
        self._scaled: Self | None = None
        """If it was built without targets: a copy whose priors suit those that it has been called with."""
        of_order_one = Dataset(self._X[:2], self._X.new_tensor([-1.0, 1.0]) + self.likelihood.has_counts)
        self._set_priors(of_order_one if data is None else data)

    def __repr__(self) -> str:
        return (
            f"MultiscaleModel(n_basis={'auto' if self.function.is_auto else self.function.n_basis!r}, "
            f"likelihood={self.likelihood.name!r}, "
            f"collapsed={self.collapsed}, objective={self.objective!r})"
        )

    def __call__(
        self,
        X: ArrayLike | Dataset,
        y: ArrayLike | None = None,
        known_std: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
    ) -> None:
        """Run the model on rows ``X`` (n, d), with targets ``y`` (n,) or without.

        With Gaussian noise, ``known_std`` (n,) adds each row's known noise to the fitted noise. ``sample_weight``
        (n,) multiplies each row's log likelihood, as a ``poutine.mask`` or ``scale`` over the rows does. For
        counts, ``exposure`` (n,) multiplies each row's rate.
        """
        rows = X.X if isinstance(X, Dataset) else self.function.read(X)
        with outside_rows(len(rows), self.function.output_plates) as amounts:
            data = (
                X
                if isinstance(X, Dataset)
                else self.read(rows, y, known_std, sample_weight, exposure, amounts=amounts)
            )
            model = self if isinstance(X, Dataset) else self._for_this_call(data, has_targets=y is not None)
            # ``Predictive`` masks the density: then draws are wanted, not the evidence.
            if self.collapsed and data is not None and pyro.poutine.get_mask() is not False:
                return model._score(data)
            draw, values = model._draw_collapsed(data) if self.collapsed else model._draw_explicit()
        if data is None:
            return model._observe(new_rows(self.likelihood, rows, known_std, exposure), None, draw, values)
        data = data.to(self.function.device)
        if amounts:
            # The handlers over the rows apply again here.
            data = replace(data, weight=row_weights(rows, sample_weight))
        return model._observe(data, data.y, draw, values)

    # What inference and the estimators ask of a model.

    @property
    def is_gaussian(self) -> bool:
        return self.likelihood.name == "gaussian"

    @property
    def is_plain(self) -> bool:
        """Whether it has one kernel and constant noise."""
        return not self.further and self.function.sole_part is not None

    @property
    def families(self) -> dict[str, Family]:
        """Of the likelihood's further functions."""
        return {name: function.family for name, function in self.further.items()}

    @property
    def parameters(self) -> dict[str, Parameter]:
        declared = self.function.family.parameters | further_parameters(self.families)
        return declared | {p.name: p for p in self.likelihood.parameters}

    @property
    def sites(self) -> dict[str, Site]:
        """Those that inference sees, fixed ones included."""
        sites = self.function.sites | self.other_sites
        for function in self.further.values():
            sites |= with_prefix(function.sites, function.prefix)
        if self.collapsed or not self.function.whiten:
            sites.pop(WHITE_WEIGHTS.name, None)
        if self.collapsed and self.intercept.normal is not None:
            del sites[INTERCEPT.name]
        return sites

    def latent_only(self, values: Values) -> Values:
        """Those ``values`` from which the latent sites can start."""
        sites = self.sites
        return {
            k: v
            for k, v in values.items()
            if k in sites and v.shape == sites[k].start.shape and sites[k].accepts(v)
        }

    def variant(self, objective: str, width_std: float, exact: bool = False) -> Self:
        """With another objective and sd of the default prior on the widths; ``exact`` if each row has a center."""
        model = copy.copy(self)
        model.objective, model.is_exact = self._checked(objective), exact
        model.function = self.function.with_width_prior(width_std)
        return model

    def holding(self, values: Values) -> Self:
        """With these of the likelihood's parameters held fixed."""
        model = copy.copy(self)
        model.other_sites = self.other_sites | {name: Site(name, value, None) for name, value in values.items()}
        return model

    def read(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        known_std: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
        *,
        amounts: Sequence[Tensor] = (),
    ) -> Dataset | None:
        """The arguments of a call as checked rows; None if it has no targets, or is to ignore them."""
        if y is None or is_simulating():
            return None
        X = self.function.read(X)
        weight = row_weights(X, sample_weight, amounts)
        return training_rows(self.likelihood, X, self.function.feature_names, y, known_std, weight, exposure)

    def for_inference(self, data: Dataset) -> Self:
        """The model whose default priors suit the training targets: a copy, unless it was built with them."""
        if not density_only() and not self._is_copy and self._training.note(data):
            scaled, training = copy.copy(self), cast(Dataset, self._training.data)
            scaled._scaled, scaled._is_copy = None, True
            if training.weight is not None and training.weight.any():
                training = training[training.weight > 0]
            scaled._set_priors(training)
            self._scaled = scaled
        return self._scaled or self

    def collapse(self, feature_map: FeatureMap, data: Dataset, values: Values) -> Collapsed | Laplace:
        """Integrate out the weights, and the intercept unless it is among the ``values``."""
        offset, std = self.intercept.given(values)
        if self.is_gaussian:
            factor = self._noise_factor(values, data.X) if self.further else None
            return collapse(feature_map, data, values[NOISE_STD.name], self.objective, offset, std, factor)
        if feature_map.precision_tril.ndim > 2:
            raise NotImplementedError("Laplace's approximation takes one draw at a time; use collapsed=False.")
        y, shift = data.y.to(offset), 0.0 if data.exposure is None else data.exposure.to(offset).log()
        weight = 1.0 if data.weight is None else data.weight.to(offset)

        def derivatives(f: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            return self.likelihood.derivatives(f + shift, y, values, weight)

        return laplace(feature_map, data, derivatives, self.objective, offset.reshape(-1), std)

    def posterior(self, draws: Values) -> Posterior:
        return self.with_likelihood(self.function.posterior(draws))

    def with_likelihood(self, posterior: Posterior) -> Posterior:
        return replace(posterior, likelihood=self.likelihood, objective=self.objective, further=self.families)

    @torch.no_grad()
    def posterior_at(self, data: Dataset, latent: Values) -> tuple[Posterior, float]:
        """At one value of the latent sites: the posterior of what was integrated out, and the log objective."""
        function, tril, log_objective = self.function, None, math.nan
        with (
            poutine.block(hide_types=["sample", "observe"]),
            poutine.trace() as tracer,
            poutine.condition(data=latent),
        ):
            feature_map = function.sample_features() if self.collapsed else sample_function(function).feature_map
            others = self._sample_others()
        values = latent | {name: site["value"] for name, site in sample_sites(tracer.trace).items()}
        if self.collapsed:
            collapsed = self.collapse(feature_map, data, others)
            (mean, tril), log_objective = collapsed.posterior(), float(collapsed.log_objective)
            mean = mean.view(*function.weight_shape[:-1], -1)
            values[WEIGHTS.name] = mean[..., : function.n_basis]
            if INTERCEPT.name not in others:
                values[INTERCEPT.name] = self.intercept.given(others)[0] + mean[..., -1]
        draws = {name: value.detach().clone()[None] for name, value in values.items()}
        return replace(self.posterior(draws), precision_tril=tril), log_objective

    def _checked(self, objective: str) -> str:
        objective = one_of("objective", objective, OBJECTIVES)
        if not self.is_gaussian and objective not in ("evidence", *(("vfe", "tight") if self.collapsed else ())):
            raise ValueError(
                f"objective={objective!r} needs Gaussian noise, or for 'vfe' and 'tight' collapsed=True."
            )
        return objective

    def _further(self, name: str, n_basis: Sizes, names: Names, priors: Priors) -> FunctionPrior:
        its_priors = without_prefix(priors, f"{name}.")
        if n_basis is None and isinstance(its_priors.get(CENTERS.name), str | Distribution | None):
            n_basis = count_distinct(self._X, max(4, 2 * self._X.shape[1]))
        return function_prior(name, self._X, names, n_basis, "gaussian", "axis", its_priors, None, zero_mean=True)

    def _noise_factor(self, values: Mapping[str, Any], X: Tensor) -> Tensor:
        """What multiplies ``noise_std`` in each row, with the batch shape of the sites."""
        X, draws = X.to(self.function.device, torch.float64), {name: values[name] for name in self.further}
        functions = {name: draw.at(X).reshape(*draw.weights.shape[:-1], -1) for name, draw in draws.items()}
        return self.likelihood.at_rows({NOISE_STD.name: X.new_ones(())}, functions)[NOISE_STD.name]

    def _set_priors(self, data: Dataset) -> None:
        """Only for a model that is being made."""
        level, self.size = self.likelihood.scale(data.y)
        level = level if data.exposure is None else level - data.exposure.mean().log()
        function = self.function = self.function.scaled(self.size)
        starts = self.likelihood.typical(self.size) | {INTERCEPT.name: level.expand(function.weight_shape[:-1])}
        self.other_sites = {
            p.name: make_site(
                p, function.priors.get(p.name), replace(function.scales(starts[p.name]), size=self.size)
            )
            for p in (*self.likelihood.parameters, INTERCEPT)
        }
        self.intercept = Intercept.of(self.other_sites[INTERCEPT.name])

    def _for_this_call(self, data: Dataset | None, has_targets: bool) -> Self:
        """A draw from the prior is from its own. Inference, and predictions from that, are ``for_inference``."""
        if data is not None:
            return self.for_inference(data)
        if self._scaled is not None and (has_targets or is_guided() or self._has_posterior_sample()):
            return self._scaled
        return self

    def _sample_others(self, with_intercept: bool = False) -> dict[str, Any]:
        """The likelihood's parameters and a ``Draw`` of each function, and the intercept unless it is integrated
        out."""
        values: dict[str, Any] = self.likelihood.sample(self.other_sites, self._X)
        values |= {name: sample_function(function) for name, function in self.further.items()}
        if with_intercept or not self.collapsed or self.intercept.normal is None:
            values[INTERCEPT.name] = self.other_sites[INTERCEPT.name].sample()
        return values

    def _score(self, data: Dataset) -> None:
        # A whole draw may hold what is integrated out, which is then passed over.
        has_weights = imposed_value(WEIGHTS.name) is not None
        if has_weights and not (density_only() or self._has_latent_values()):
            raise ValueError(
                "The weights are integrated out, so they cannot be conditioned on. Use collapsed=False."
            )
        has_intercept = not has_weights and imposed_value(INTERCEPT.name) is not None
        feature_map, values = self.function.sample_features(), self._sample_others(has_intercept)
        if values_only():
            return None
        if not self.is_exact or self.further:
            return factor("log_objective", self.collapse(feature_map, data, values).log_objective)
        # The same number, at a tenth of the cost.
        data, (offset, std) = data.to(self.function.device), self.intercept.given(values)
        return factor(
            "log_objective",
            exact_log_evidence(feature_map.kernel, replace(data, y=data.y - offset), values[NOISE_STD.name], std),
        )

    def _has_latent_values(self) -> bool:
        return all(is_supplied(name) for name, site in self.sites.items() if site.is_latent)

    def _has_posterior_sample(self) -> bool:
        return (
            any(site.is_latent for site in self.sites.values())
            and self._has_latent_values()
            and not is_simulating()
        )

    def _draw_explicit(self) -> tuple[Draw, Values]:
        draw, values = sample_function(self.function), self._sample_others()
        return replace(draw, intercept=values[INTERCEPT.name]), values

    def _draw_collapsed(self, data: Dataset | None) -> tuple[Draw, Values]:
        """What was integrated out: as a handler supplies it, from its posterior, or else from its prior."""
        has_intercept = self.intercept.normal is None or is_supplied(INTERCEPT.name)
        feature_map, values = self.function.sample_features(), self._sample_others(has_intercept)
        if is_supplied(WEIGHTS.name) and (data is None or has_intercept):
            data = None
        elif data is None and self._has_posterior_sample():
            data = self._training.behind_samples()
        if data is None:
            return draw_from_prior(self.function, feature_map, self.intercept, values), values
        collapsed = self.collapse(feature_map, data, values)
        return draw_from_posterior(self.function, feature_map, self.intercept, values, collapsed), values

    def _observe(self, data: Dataset, y: Tensor | None, draw: Draw, values: dict[str, Any]) -> None:
        X, known_std, weight, cost = data.X, data.known_std, data.weight, None
        mean = draw.at(X)
        functions = {name: values[name].at(X) for name in self.further}
        values = {name: value for name, value in values.items() if name not in self.further}
        values |= {p.name: over_rows(values[p.name][..., None]) for p in self.likelihood.parameters}
        values = self.likelihood.at_rows(values, functions)
        if self.is_gaussian and (known_std is not None or self.objective != "evidence"):
            variance = values[NOISE_STD.name].square() + (0 if known_std is None else known_std.square())
            if self.objective != "evidence":
                residual = over_rows(draw.feature_map.residuals(X))
                if self.objective == "fitc" or (y is None and not (is_supplied("obs") or density_only())):
                    variance = variance + residual
                else:
                    cost = penalty(self.objective, residual, variance)
            values[NOISE_STD.name] = variance.sqrt()
        with pyro.plate("data", len(X), dim=-1), contextlib.ExitStack() as handlers:
            if weight is not None:
                handlers.enter_context(poutine.mask(mask=cast(torch.BoolTensor, weight > 0)))
                handlers.enter_context(poutine.scale(scale=torch.where(weight > 0, weight, 1.0)))
            outputs = int(self.function.n_outputs is not None)
            report("mean", mean.mT if outputs else mean, outputs, Label(per_row=True))
            if cost is not None:
                factor("penalty", -0.5 * cost)
            f = mean if data.exposure is None else mean + data.log_exposure
            pyro.sample("obs", cast(TorchDistribution, self.likelihood.distribution(f, values)), obs=y)
