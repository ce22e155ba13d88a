"""One multiscale function, an intercept and a likelihood."""

import contextlib
import copy
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, Self, cast

import pyro
import pyro.distributions as dist
import torch
from numpy.typing import ArrayLike
from pyro import poutine
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Distribution, Normal

from .._core.cells import count_distinct
from .._core.dataset import Dataset, require_exposed
from .._core.handlers import (
    density_only,
    imposed_value,
    is_simulating,
    is_supplied,
    outside_rows,
    sample_sites,
    values_only,
)
from .._core.inputs import read_amounts, read_inputs, read_targets
from .._core.parameter import Parameter, Priors, Values, with_prefix, without_prefix
from .._core.sites import Label, Site, check_keys, factor, make_site, report, sample
from .._objectives.gaussian_noise import OBJECTIVES, Collapsed, collapse, exact_log_evidence, penalty
from .._objectives.laplace import Laplace, laplace
from .._objectives.likelihoods import NOISE_STD, Likelihood, LikelihoodLike, find_likelihood
from .._predict.further import further_parameters
from .._predict.posterior import Posterior
from .._rkhs.basis import CENTERS, BasisLike
from .._rkhs.family import Family
from .._rkhs.features import COEFFICIENTS, INTERCEPT, WEIGHTS, WHITE_WEIGHTS, FeatureMap, solve_transposed
from .._rkhs.kernel import KernelLike
from .._runtime.checks import Names, column_names, one_of
from .._runtime.listed import Listed
from .._runtime.memory import require_room
from .auto_prior import is_auto
from .function import Draw, over_rows, sample_function, weights_prior
from .function_prior import FunctionPrior, Sizes
from .prior import PrecisionNormal
from .sum_prior import SumPrior, function_prior


class MultiscaleModel(Listed):
    """y ~ likelihood(intercept + f(X)). Call it as ``model(X, y)`` to infer, and as ``model(X)`` to predict.

    The sites are those of ``MultiscaleFunction`` without a prefix, "intercept", the likelihood's, and "obs".
    Under ``Predictive``, "mean" is intercept + f(X). Everything is float64, on the device of ``X``.

    Args:
        X, n_basis, kernel, basis, centers, feature_names, whiten: As for ``MultiscaleFunction``.
        trend: "constant", or "linear" to add a ``LinearKernel`` whose label is "trend".
        noise: "constant"; or "varying", for Gaussian noise whose deviation is noise_std · exp(g(x)). The function
            g has mean zero over ``X``, and its sites and ``priors`` begin with "noise.".
        n_noise_basis: The number of basis functions of g. By default 4, or 2 for each input if that is more;
            or "auto" if ``n_basis`` is.
        y: The training targets (n,), which scale the default priors. If they are left out, the model takes the
            ones that it is called with, and until then expects targets of order 1.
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
        y = None if y is None else self._targets(y, self._X).detach().clone()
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
            n_outputs=self.likelihood.n_outputs(y),
            other_keys=[p.name for p in (INTERCEPT, *self.likelihood.parameters)] + further_keys,
            trend=trend,
        )
        if self.collapsed and (k := self.function.n_outputs):
            # Laplace's approximation couples all classes, in each row and in the weights. Its gradient holds
            # several arrays of each size.
            m, n = self.function.n_basis, len(self._X)
            require_room(6 * k**2 * (n + (m + 1) ** 2), **{"classes in y": k}, n_basis=m, rows=n)
        self._data = None if y is None else Dataset(self._X, y, exposure=self._exposure(exposure, self._X))
        self._y_given, self._several_data = y is not None, False
        typical = self._X.new_tensor([-1.0, 1.0]) + self.likelihood.has_counts
        self._scale_to(self._data or Dataset(self._X[:2], typical))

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
            # ``Predictive`` masks the density: then draws are wanted, not the evidence.
            if self.collapsed and data is not None and pyro.poutine.get_mask() is not False:
                return self._score(data)
            if self.collapsed:
                draw, values = self._draw_collapsed(data)
            else:
                draw, values = sample_function(self.function), self._sample_others()
                draw = replace(draw, intercept=values[INTERCEPT.name])
        if data is None:
            # No target is read from these rows.
            new = Dataset(
                rows, rows[:, 0], self._known_std(known_std, rows), exposure=self._exposure(exposure, rows)
            )
            return self._observe(new, None, draw, values)
        data = data.to(self.function.device)
        if amounts:
            # The handlers over the rows apply again here.
            data = replace(data, weight=self._weight(sample_weight, rows, []))
        return self._observe(data, data.y, draw, values)

    # What inference and the estimators ask of a model.

    @property
    def is_gaussian(self) -> bool:
        return self.likelihood.name == "gaussian"

    @property
    def is_plain(self) -> bool:
        """Whether it has one kernel and constant noise."""
        return not self.further and not isinstance(self.function, SumPrior)

    @property
    def families(self) -> dict[str, Family]:
        """Of the likelihood's further functions."""
        return {name: function.family for name, function in self.further.items()}

    @property
    def parameters(self) -> dict[str, Parameter]:
        own = self.function.family.parameters | further_parameters(self.families)
        return own | {p.name: p for p in self.likelihood.parameters}

    @property
    def sites(self) -> dict[str, Site]:
        """Those that inference sees, fixed ones included."""
        sites = self.function.sites | self.other_sites
        for function in self.further.values():
            sites |= with_prefix(function.sites, function.prefix)
        if self.collapsed or not self.function.whiten:
            sites.pop(WHITE_WEIGHTS.name, None)
        if self.collapsed and self._intercept_prior is not None:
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
        # It also takes note of training data that the constructor was not given.
        if y is None or is_simulating():
            return None
        X = self.function.read(X)
        weight = self._weight(sample_weight, X, amounts)
        if weight is not None:
            # What a row that does not count holds, even NaN, must have no effect.
            y = read_targets(y, X, check=False).to(X)
            y = torch.where(weight > 0, y, y[weight.argmax()[None]])
        data = Dataset(X, self._targets(y, X), self._known_std(known_std, X), weight, self.function.feature_names)
        data = data if exposure is None else replace(data, exposure=self._exposure(exposure, X))
        if density_only():
            return data
        known = self._data is not None and torch.equal(data.y, self._data.y) and torch.equal(X, self._data.X)
        if not known:
            self._several_data = self._data is not None
            # Test rows and minibatches must not move the priors.
            if self._data is None or (not self._y_given and torch.equal(X, self._X)):
                self._data, known = Dataset(X.detach().clone(), data.y.detach().clone()), True
                seen = replace(self._data, exposure=data.exposure)
                self._scale_to(seen if weight is None or not weight.any() else seen[weight > 0])
        if known and self._data is not None:
            self._data = replace(self._data, known_std=data.known_std, weight=weight, exposure=data.exposure)
        return data

    def collapse(self, feature_map: FeatureMap, data: Dataset, values: Values) -> Collapsed | Laplace:
        """Integrate out the weights, and the intercept unless it is among the ``values``."""
        offset, std = self._intercept(values)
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

    @property
    def has_normal_intercept(self) -> bool:
        """Or a fixed one."""
        return self._intercept_prior is not None or not self.other_sites[INTERCEPT.name].is_latent

    def intercept_prior(self) -> tuple[Tensor, Tensor | None]:
        """Its mean and standard deviation, or its fixed value."""
        site = self.other_sites[INTERCEPT.name]
        return self._intercept({} if site.is_latent else {INTERCEPT.name: site.start})

    def intercept_std(self, held: float) -> Tensor:
        """Of its prior; or if it is not integrated out, this share of the function's size."""
        return held * self.size if self._intercept_prior is None else self._intercept_prior.scale.max()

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
                values[INTERCEPT.name] = self._intercept(others)[0] + mean[..., -1]
        draws = {name: value.detach().clone()[None] for name, value in values.items()}
        return replace(self.posterior(draws), precision_tril=tril), log_objective

    def _checked(self, objective: str) -> str:
        objective = one_of("objective", objective, OBJECTIVES)
        if not self.is_gaussian and objective not in ("evidence", *("vfe", "tight") * self.collapsed):
            raise ValueError(
                f"objective={objective!r} needs Gaussian noise, or for 'vfe' and 'tight' collapsed=True."
            )
        return objective

    def _further(self, name: str, n_basis: Sizes, names: Names, priors: Priors) -> FunctionPrior:
        own = without_prefix(priors, f"{name}.")
        if n_basis is None and isinstance(own.get(CENTERS.name), str | Distribution | None):
            n_basis = count_distinct(self._X, max(4, 2 * self._X.shape[1]))
        return function_prior(name, self._X, names, n_basis, "gaussian", "axis", own, None, zero_mean=True)

    def _noise_factor(self, values: Mapping[str, Any], X: Tensor) -> Tensor:
        """What multiplies ``noise_std`` in each row, with the batch shape of the sites."""
        X, draws = X.to(self.function.device, torch.float64), {name: values[name] for name in self.further}
        functions = {name: draw.at(X).reshape(*draw.weights.shape[:-1], -1) for name, draw in draws.items()}
        return self.likelihood.at_rows({NOISE_STD.name: X.new_ones(())}, functions)[NOISE_STD.name]

    def _exposure(self, exposure: ArrayLike | None, X: Tensor) -> Tensor | None:
        self.likelihood.check_exposure(exposure)
        if exposure is None:
            return None
        found = read_amounts(exposure, X, "exposure", check=not density_only()).to(X)
        require_exposed(None if density_only() else found)
        return found

    def _targets(self, y: ArrayLike, X: Tensor) -> Tensor:
        y = read_targets(y, X, check=not density_only()).to(X)
        if not len(y):
            raise ValueError("X and y have no rows.")
        if not density_only():
            self.likelihood.check(y)
        return y

    def _known_std(self, known_std: ArrayLike | None, X: Tensor) -> Tensor | None:
        self.likelihood.check_known_std(known_std)
        return (
            None if known_std is None else read_amounts(known_std, X, "known_std", check=not density_only()).to(X)
        )

    def _weight(self, sample_weight: ArrayLike | None, X: Tensor, amounts: Sequence[Tensor]) -> Tensor | None:
        parts = [read_amounts(amount, X, "A mask or scale over the rows", check=False) for amount in amounts]
        if sample_weight is not None:
            parts.append(read_amounts(sample_weight, X, "sample_weight", check=not density_only()))
        return reduce(operator.mul, (part.to(X) for part in parts)) if parts else None

    def _scale_to(self, data: Dataset) -> None:
        (level, self.size), function = self.likelihood.scale(data.y), self.function
        level = level if data.exposure is None else level - data.exposure.mean().log()
        function.scale_to(self.size)
        starts = self.likelihood.typical(self.size) | {INTERCEPT.name: level.expand(function.weight_shape[:-1])}
        self.other_sites = {
            p.name: make_site(
                p, function.priors.get(p.name), replace(function.scales(starts[p.name]), size=self.size)
            )
            for p in (*self.likelihood.parameters, INTERCEPT)
        }
        prior = getattr(self.other_sites[INTERCEPT.name].prior, "base", None)
        self._intercept_prior = prior if isinstance(prior, Normal) and len(prior.scale.unique()) == 1 else None

    def _intercept(self, values: Values) -> tuple[Tensor, Tensor | None]:
        """Its value; or, if it is to be integrated out, its prior mean and standard deviation."""
        prior = None if INTERCEPT.name in values else self._intercept_prior
        return (values[INTERCEPT.name], None) if prior is None else (prior.loc, prior.scale.max())

    def _sample_others(self, with_intercept: bool = False) -> dict[str, Any]:
        """The likelihood's parameters and a ``Draw`` of each function, and the intercept unless it is integrated
        out."""
        values: dict[str, Any] = self.likelihood.sample(self.other_sites, self._X)
        values |= {name: sample_function(function) for name, function in self.further.items()}
        if with_intercept or not self.collapsed or self._intercept_prior is None:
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
        data, (offset, std) = data.to(self.function.device), self._intercept(values)
        return factor(
            "log_objective",
            exact_log_evidence(feature_map.kernel, replace(data, y=data.y - offset), values[NOISE_STD.name], std),
        )

    def _draw_collapsed(self, data: Dataset | None) -> tuple[Draw, Values]:
        """What was integrated out: as a handler supplies it, from its posterior, or else from its prior."""
        has_intercept = self._intercept_prior is None or is_supplied(INTERCEPT.name)
        feature_map, values = self.function.sample_features(), self._sample_others(has_intercept)
        if is_supplied(WEIGHTS.name) and (data is None or has_intercept):
            return self._draw_weights(feature_map, values, None), values
        return self._draw_weights(
            feature_map, values, self._data_behind_samples() if data is None else data
        ), values

    def _has_latent_values(self) -> bool:
        return all(is_supplied(name) for name, site in self.sites.items() if site.is_latent)

    def _draw_weights(self, feature_map: FeatureMap, values: Values, data: Dataset | None) -> Draw:
        function, intercept = self.function, values.get(INTERCEPT.name)
        if data is None:
            intercept = self.other_sites[INTERCEPT.name].sample() if intercept is None else intercept
            return Draw(
                function, feature_map, sample(WEIGHTS.name, weights_prior(function, feature_map)), intercept
            )
        (mean, tril), level = self.collapse(feature_map, data, values).posterior(), self._intercept(values)[0]
        if function.n_outputs:
            joint = sample(COEFFICIENTS.name, PrecisionNormal(mean, tril)).view(function.n_outputs, -1)
            intercept = report(INTERCEPT.name, level + joint[:, -1], 1) if intercept is None else intercept
            return Draw(function, feature_map, report(WEIGHTS.name, joint[:, : function.n_basis], 2), intercept)
        if intercept is None:
            expected = level + mean[..., -1]
            intercept = sample(INTERCEPT.name, dist.Normal(expected, 1 / tril[..., -1, -1], validate_args=False))
            shift = solve_transposed(tril[..., :-1, :-1], tril[..., -1, :-1] * (intercept - expected)[..., None])
            mean, tril = mean[..., :-1] - shift, tril[..., :-1, :-1]
        return Draw(function, feature_map, sample(WEIGHTS.name, PrecisionNormal(mean, tril)), intercept)

    def _data_behind_samples(self) -> Dataset | None:
        """The training data, if handlers supply a posterior draw that lacks the collapsed weights."""
        if (
            not any(site.is_latent for site in self.sites.values())
            or not self._has_latent_values()
            or is_simulating()
        ):
            return None
        if self._several_data:
            raise ValueError(
                "These samples have no weights, and the model has seen several data sets, so it cannot tell "
                "which one to draw them from. Draw them first, with "
                "samples |= Predictive(model, samples, return_sites=['weights', 'intercept'])(X, y)."
            )
        return self._data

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
