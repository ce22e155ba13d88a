"""One multiscale function, an intercept and a likelihood."""

import contextlib
import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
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
from .._core.distributions import StandardizedPrior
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
from .._families.background import BackgroundKernel
from .._families.sines import MAX_INPUTS_OF_SINES
from .._objectives.gaussian_noise import OBJECTIVES, Collapsed, collapse, exact_log_evidence, penalty
from .._objectives.laplace import Laplace, laplace
from .._objectives.likelihoods import NOISE_STD, Likelihood, LikelihoodLike, find_likelihood
from .._predict.background import Background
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
from .background_prior import PREFIX, BackgroundPrior, checked_background
from .collapsed import Intercept, draw_from_posterior, draw_from_prior
from .function import Draw, over_rows, sample_function
from .function_prior import FunctionPrior
from .kriged import Cut, Kriged, draw_at, scales_of
from .part_prior import Sizes
from .rows import new_rows, row_weights, training_rows
from .training_data import TrainingData

_TRAINING = "training rows"
"""Among the values of one run: those that its background is kriged from."""


class MultiscaleModel(Listed):
    """y ~ likelihood(intercept + f(X)). Call it as ``model(X, y)`` to infer, and as ``model(X)`` to predict.

    The sites are those of ``MultiscaleFunction`` without a prefix, "intercept", the likelihood's, and "obs".
    Under ``Predictive``, "mean" is intercept + f(X). Everything is float64, on the device of ``X``.

    Args:
        X, n_basis, kernel, basis, centers, feature_names, whiten, background: As for ``MultiscaleFunction``.
        kriged: Whether the background is integrated out on the rows, with the weights, in place of being a term of
            sines. That takes any number of inputs and any kernel, and "auto" is then the regressor's default
            kernel. A gradient costs n³, so it suits samplers up to about 500 rows. Beyond 4,000 distinct rows,
            blocks of them count as independent. By default it is chosen for more than three inputs.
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
    background: BackgroundPrior | None = None
    """If that is integrated out. A term of sines belongs to the ``function``."""
    cut: Cut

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
        kriged: bool | None = None,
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
        names = column_names(X) if feature_names is None else tuple(feature_names)
        self._X = read_inputs(X, len(names) if names else None, names).detach().to(torch.float64, copy=True)
        kriged = background is not None and (self._X.shape[1] > MAX_INPUTS_OF_SINES if kriged is None else kriged)
        self._kriged = checked_background(background, self._X, names) if kriged else None
        if kriged and not self.collapsed:
            raise ValueError(
                f"A background on over {MAX_INPUTS_OF_SINES} inputs, or with kriged=True, is integrated out. That "
                "needs collapsed=True, a number for n_basis, and the GP's own prior on the weights."
            )
        self.objective, self.is_exact = self._checked(objective), False
        is_empty = kriged and isinstance(n_basis, Integral) and n_basis == 0
        data = None
        if y is not None:
            data = training_rows(self.likelihood, self._X, None, y, exposure=exposure)
            data = replace(data, y=data.y.detach().clone())
        size = "auto" if n_noise_basis is None and is_auto(n_basis) else n_noise_basis
        self.further = {
            name: self._further(name, size, names, check_keys(priors)) for name in self.likelihood.functions
        }
        further_keys = [each.prefix + key for each in self.further.values() for key in each.prior_keys]
        if self._kriged is not None:
            of_kernel = (
                BackgroundKernel.parameters
                if isinstance(self._kriged, str)
                else self._kriged.declared_parameters()
            )
            further_keys += [PREFIX + p.name for p in of_kernel if p.shown]
        self.function = function_prior(
            "",
            self._X,
            names,
            1 if is_empty else n_basis,
            kernel,
            basis,
            priors,
            centers,
            whiten=whiten,
            n_outputs=self.likelihood.n_outputs(None if data is None else data.y),
            other_keys=[p.name for p in (INTERCEPT, *self.likelihood.parameters)] + further_keys,
            trend=trend,
            background=None if kriged else background,
        )
        self.function = self.function.without_bases() if is_empty else self.function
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
        """Whether it has one kernel, constant noise and no background."""
        return not self.further and self.function.sole_part is not None and self.background is None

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
        if self.background is not None:
            sites |= with_prefix(self.background.sites, PREFIX)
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

    def on_table(self, data: Dataset) -> Self:
        """With the background that suits these rows' categories, dates and groups, which an array cannot show."""
        model = copy.copy(self)
        model._set_background(data)
        return model

    def with_centers_near(self, widths: Tensor) -> Self:
        """Under a prior that keeps each center within a few of these (m, d) of its start."""
        model, (part, *series) = copy.copy(self), self.function.parts
        site = part.sites[CENTERS.name]
        prior = StandardizedPrior(pyro.distributions.Normal(site.start, 1.5 * widths), site.start, widths)
        model.function = self.function.with_parts(
            [part.with_sites({site.name: replace(site, prior=prior)}), *series]
        )
        return model

    def with_background(self, background: BackgroundPrior, cut: Cut) -> Self:
        model = copy.copy(self)
        model.background, model.cut = background, cut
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
        if self.background is not None:
            return self._conditioned(feature_map, data, values)[0]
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

    def check_sampling(self) -> None:
        if self.background is not None and (self.further or not self.is_gaussian):
            raise ValueError(
                "SVI and NUTS take a background that is integrated out only under constant Gaussian noise. Use "
                f"MAP, or at most {MAX_INPUTS_OF_SINES} inputs."
            )

    @torch.no_grad()
    def posterior_at(self, data: Dataset, latent: Values) -> tuple[Posterior, float]:
        """At one value of the latent sites: the posterior of what was integrated out, and the log objective."""
        function, tril, background, log_objective = self.function, None, None, math.nan
        with (
            poutine.block(hide_types=["sample", "observe"]),
            poutine.trace() as tracer,
            poutine.condition(data=latent),
        ):
            feature_map = function.sample_features() if self.collapsed else sample_function(function).feature_map
            others = self._sample_others()
        values = latent | {name: site["value"] for name, site in sample_sites(tracer.trace).items()}
        if self.collapsed:
            collapsed: Collapsed | Laplace
            if self.background is None:
                collapsed = self.collapse(feature_map, data, others)
            else:
                collapsed, background = self._conditioned(feature_map, data, others)
                values = {name: value for name, value in values.items() if not name.startswith(PREFIX)}
                if not function.parts[0].n_basis:
                    values |= scales_of(background.kernel, function.n_features)
            (mean, tril), log_objective = collapsed.posterior(), float(collapsed.log_objective)
            tril = torch.block_diag(*tril) if tril.ndim > 2 else tril
            mean = mean.reshape(*function.weight_shape[:-1], mean.numel() // (function.n_outputs or 1))
            values[WEIGHTS.name] = mean[..., : function.n_basis]
            if INTERCEPT.name not in others:
                values[INTERCEPT.name] = self.intercept.given(others)[0] + mean[..., -1]
        draws = {name: value.detach().clone()[None] for name, value in values.items()}
        return replace(self.posterior(draws), precision_tril=tril, background=background), log_objective

    def _checked(self, objective: str) -> str:
        objective = one_of("objective", objective, OBJECTIVES)
        if self._kriged is not None and objective != "evidence":
            raise ValueError("A background that is integrated out is a GP itself. It needs objective='evidence'.")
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
        self._set_background(Dataset(self._X, self._X[:, 0]))

    def _set_background(self, data: Dataset) -> None:
        if self._kriged is not None:
            given, priors = None if isinstance(self._kriged, str) else self._kriged, self.function.priors
            is_coarse = self.likelihood.link != "identity"
            self.background = BackgroundPrior.of(given, data, self.size, without_prefix(priors, PREFIX), is_coarse)
            self.cut = Cut(self.background.kernel_at({}))

    def _kriging(self, feature_map: FeatureMap, data: Dataset, values: Mapping[str, Any]) -> Kriged:
        assert self.background is not None
        if data.X.device != self.function.device or data.X.dtype != torch.float64:
            if "converted" not in data.scratch:
                data.scratch["converted"] = data.to(self.function.device)
            data = data.scratch["converted"]
        noise = None
        if self.is_gaussian:
            noise = (values[NOISE_STD.name] * (self._noise_factor(values, data.X) if self.further else 1)).square()
        own = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        kernel, shared = self.background.at(values[PREFIX])
        return Kriged(data, self.likelihood, own, noise, kernel, shared, feature_map, *self.intercept.given(own))

    def _conditioned(
        self, feature_map: FeatureMap, data: Dataset, values: dict[str, Any]
    ) -> tuple[Collapsed, Background]:
        if feature_map.precision_tril.ndim > 2:
            raise NotImplementedError("A background that is integrated out takes one draw at a time.")
        return self._kriging(feature_map, data, values).conditioned()

    def _draw_background(self, X: Tensor, draw: Draw, values: dict[str, Any], training: Dataset | None) -> Tensor:
        """Its values at the rows: given the weights and the ``training`` rows, or without those from its prior."""
        assert self.background is not None
        if not self.is_gaussian and training is not None:
            raise ValueError("Under Laplace's approximation, a background predicts only through an estimator.")
        if training is None:
            return draw_at(X, self.background.at(values[PREFIX])[0])
        background = self._kriging(draw.feature_map, training, values).leaving(draw.at)
        return background.mean(X) + draw_at(X, background.covariance)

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
        if self.background is not None:
            values[PREFIX] = self.background.sample()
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
        if self.background is not None:
            return factor("log_objective", self._kriging(feature_map, data, values).log_evidence(self.cut))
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
        if self.background is not None:
            is_fitted = data is None and self._has_posterior_sample()
            values[_TRAINING] = self._training.behind_samples() if is_fitted else data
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
        if self.background is not None:
            mean = mean + self._draw_background(X, draw, values, values.pop(_TRAINING))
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
