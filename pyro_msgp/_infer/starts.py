"""Starting values for a ``MultiscaleModel``, from the data or from an earlier fit."""

import math
from dataclasses import replace

import torch

from .._core.cells import cell_centers, median
from .._core.dataset import SAMPLE, Dataset
from .._core.parameter import Values, with_prefix, without_prefix
from .._density.density import LogDensity
from .._density.engine import MAX_VALUES
from .._model.function_prior import FunctionPrior
from .._model.greedy import MANY_ROWS, further_values, greedy_basis, match_priors
from .._model.model import MultiscaleModel
from .._model.periods import likely_periods
from .._objectives.gaussian_noise import collapse
from .._objectives.likelihoods import NOISE_STD
from .._predict.parameters import medians_of
from .._predict.posterior import Posterior
from .._rkhs.basis import CENTERS
from .._rkhs.features import INTERCEPT, WEIGHTS, WHITE_WEIGHTS
from .._rkhs.kernel import LENGTHSCALE, VARIANCE
from .exact import ExactGP
from .optimize import Maximizer

SEVERAL = 10
"""Up to this many inputs, it is easy to find those that matter."""
_ROWS_FOR_SEVERAL_TERMS = 500
"""Of the pilot. The terms differ in scale, and the finest shows only among many rows."""


def suits_second_order(model: MultiscaleModel, data: Dataset) -> bool:
    """The bounds have a large term whose curvature is unknown, and a small model's gradient is cheap native code.

    Where many parameters are barely determined, L-BFGS predicts better, by being slow to fit those.
    """
    function = model.function
    determined = data.count >= (5 if function.n_features <= SEVERAL else 20) * function.n_basis_parameters
    # With many parameters for each function, as when they rotate, L-BFGS is slow even on a small model.
    large = data.count * max(function.n_basis, function.n_basis_parameters / 16) > MAX_VALUES
    return model.is_plain and model.collapsed and model.objective == "evidence" and large and determined


def needs_pilot(model: MultiscaleModel, data: Dataset) -> bool:
    """With very few inputs it sets the scale for a greedy basis, and with many it finds those that matter."""
    function = model.function
    free = function.may_place_centers and function.widths.is_free and not function.kernel_given
    return not (
        3 < function.n_features <= SEVERAL and free and function.family.decays and suits_second_order(model, data)
    )


def fit_pilot(model: MultiscaleModel, data: Dataset, seed: int) -> Values:
    """An exact GP on some rows, which finds the scales and the inputs that matter; no values if that fails.

    From plain starts, a fit in many dimensions explains everything as noise.
    """
    function = model.function
    periods = likely_periods(function, _as_regression(model, data, seed), seed)
    if not function.family.decays:
        return periods
    # Telling the inputs that matter from the others takes more rows as d grows.
    # A long fit to many rows repays a better start.
    quick = function.n_features <= (SEVERAL if data.count <= 2000 else 3)
    count = min(1200, 300 + (20 if quick else 50) * function.n_features)
    few = data.few(
        count if function.family.is_single else max(count, _ROWS_FOR_SEVERAL_TERMS), seed, function.device
    )
    few = few if few.weight is None else few[few.weight > 0]
    exact = ExactGP(model, few, periods)
    try:
        density = exact.density
    except torch.linalg.LinAlgError:
        return periods
    maximizer = Maximizer(
        density, max_iter=100, tol=0.3 if quick else 1.0, patience=math.inf, window=5 if quick else 20
    )
    if not density.blocks or not maximizer.is_possible(density.start):
        return periods
    descent = maximizer.run([density.start])
    for propose in (_rescaled, _shortened, _sharpened, _sharpened):
        if starts := propose(replace(exact, values=density.values(descent.point))):
            descent = min(
                descent, maximizer.trial([density.pack(each) for each in starts]), key=lambda each: each.losses[-1]
            )
    return density.values(descent.point)


def _rescaled(exact: ExactGP) -> list[Values]:
    """Under a kernel whose variance is far below that of y, everything passes for noise. Try one that is not."""
    function, first = exact.model.function, exact.density.values(exact.density.start)
    ratio = exact.targets.var(correction=0) / function.family.kernel.variance
    scaled = {name: ratio * value for name, value in first.items() if name.rpartition(".")[2] == VARIANCE.name}
    return [first | scaled] if function.kernel_given and scaled and ratio > 30 else []


def _shortened(exact: ExactGP) -> list[Values]:
    """So does fine detail from a long lengthscale. If little else is explained, try a short one."""
    first = exact.density.values(exact.density.start)
    if LENGTHSCALE.name not in first or exact.model.function.filled(exact.values)[
        VARIANCE.name
    ] >= 0.15 * exact.targets.var(correction=0):
        return []
    short = exact.density.start.clone()
    short[exact.density.blocks[LENGTHSCALE.name].part] -= 3
    return [exact.density.values(short)]


def _sharpened(exact: ExactGP) -> list[Values]:
    """If neighbors along some input have like residuals, try short lengthscales along that one."""
    lengthscale, X = exact.values.get(LENGTHSCALE.name), exact.data.X
    if lengthscale is None or len(lengthscale) != X.shape[1] or len(X) < 30 or exact.targets.ndim > 1:
        return []
    ordered = exact.residuals[X.argsort(dim=0, stable=True)]
    correlation, column = ((ordered[1:] * ordered[:-1]).mean(0) / exact.residuals.square().mean()).max(0)
    if not correlation > 3.5 / math.sqrt(len(X)):
        return []
    site, short = exact.model.function.sites[LENGTHSCALE.name], exact.model.function.spread[column]
    options = (lengthscale.index_put((column,), share * short) for share in (0.2, 0.05))
    return [exact.values | {LENGTHSCALE.name: each} for each in options if site.accepts(each)]


def fresh_starts(model: MultiscaleModel, data: Dataset, pilot: Values | None, seed: int) -> list[Values]:
    """Candidate values for the latent sites: a basis that is spread evenly, a greedy one, and the priors' own."""
    function = model.function
    if pilot is None:
        return data.agreed([model.latent_only(_wide_start(model))], function.device)
    medians = {name: site.start for name, site in (function.sites | model.other_sites).items()}
    values, few = medians | pilot, _as_regression(model, data, seed)
    # Widths that were given are measured in the lengthscale that came with them.
    part = function.sole_part
    starts = [values, medians] if part and part.kernel_given and part.centers_given else [values]
    if bases := _proposed_bases(function, data, few, values, seed):
        starts = [values | basis for basis in bases]
        if not function.is_exchangeable():
            # Where each center has a prior of its own, the best mode is often the one nearest to the priors.
            starts += [values, medians]
    rows = data.few(MANY_ROWS, seed, function.device)
    starts = [model.latent_only(start | _fit_weights(model, rows, start)) for start in starts]
    # These rows may cover only part of the inputs, but the model's anchors cover all.
    return data.agreed(starts + ([model.latent_only(pilot)] if len(data) < data.count else []), function.device)


def _proposed_bases(
    function: FunctionPrior, data: Dataset, few: Dataset, values: Values, seed: int
) -> list[Values]:
    """Centers that are spread out; and unless several parts share the work, a greedy basis."""
    spread_out: Values = {}
    greedy: Values = {}
    for part in (part for part in function.placed if part.may_place_centers):
        prefix, columns, of_part = part.prefix, part.columns, without_prefix(values, part.prefix)
        X = data.X if part is function.sole_part else data.few(SAMPLE, seed, function.device).X[:, columns]
        # Measured in lengthscales, k-means spends no centers on inputs that do not matter.
        centers = {CENTERS.name: cell_centers(X, part.n_basis, of_part[LENGTHSCALE.name], seed)}
        spread_out |= with_prefix(match_priors(part, centers), prefix)
        if len(function.placed) == 1:
            basis = greedy_basis(part, replace(few, X=few.X[:, columns]), part.family.kernel_at(of_part), seed)
            greedy = with_prefix(match_priors(part, basis), prefix)
    return [basis for basis in (spread_out, greedy) if basis]


def continued_starts(model: MultiscaleModel, data: Dataset, earlier: Values, seed: int) -> list[Values]:
    """An earlier fit's values, for a model that may have another kind of basis, and more functions.

    The new ones are chosen greedily: among the widths that the kernel permits and, as another candidate, among
    all.
    """
    function = model.function
    earlier = {name: value.to(function.device) for name, value in earlier.items() if name != WHITE_WEIGHTS.name}
    if (part := function.sole_part) is None or CENTERS.name not in earlier:
        return [start for start in [model.latent_only(earlier)] if start]
    count = len(earlier[CENTERS.name])
    kernel = function.family.kernel_at(earlier)
    present = further_values(part, count, seed) | function.family.basis_in(earlier)
    bases = [function.family.as_latent(present, kernel)] if count == function.n_basis else []
    if count < function.n_basis:
        few = _as_regression(model, data, seed)
        wide, any_width = (greedy_basis(part, few, kernel, seed, present, narrow) for narrow in (False, True))
        same = wide and any_width and torch.equal(wide[CENTERS.name], any_width[CENTERS.name])
        bases = [basis for basis in ([wide] if same else [wide, any_width]) if basis]
    return data.agreed([model.latent_only(earlier | basis) for basis in bases], function.device)


def handed_over(posterior: Posterior, density: LogDensity) -> Values:
    """A fit's basis, kernel and weights, as a start for the first function of its size in any model."""
    if not any(function.has_background for function in density.functions):
        posterior = posterior.without_background
    posterior = posterior.labelled()
    size = posterior.n_basis, posterior.n_features
    if not posterior.n_basis:
        return _kernel_alone(posterior, density)
    function = next((each for each in density.functions if (each.n_basis, each.n_features) == size), None)
    if function is None:
        raise ValueError(
            f"init has {size[0]} basis function(s) of {size[1]} input(s), and no function of the model has. Build "
            "one with kernel=init.kernel_ and basis=init.basis_."
        )
    values = {name: function.spread.new_tensor(value) for name, value in medians_of(posterior).items()}
    family, kernel = function.family, function.family.kernel_at(values)
    if function.sole_part is None:
        values = {name: median(value).to(function.device) for name, value in posterior.draws.items()}
    else:
        values = match_priors(function.sole_part, values | family.as_latent(family.basis_in(values), kernel))
    start = with_prefix(values | function.white_start(values), function.prefix)
    return _possible(start, density)


def _kernel_alone(posterior: Posterior, density: LogDensity) -> Values:
    """A fit that kept no basis hands over the scales of its background, and its noise."""
    function = next((each for each in density.functions if each.n_features == posterior.n_features), None)
    if function is None:
        raise ValueError(f"init has {posterior.n_features} input(s), and no function of the model has.")
    names = {function.prefix + p.name: p.name for p in (LENGTHSCALE, VARIANCE, NOISE_STD)}
    start = {
        name: posterior.draws[key][0].to(function.device) for name, key in names.items() if name in density.blocks
    }
    return _possible(start, density)


def _possible(start: Values, density: LogDensity) -> Values:
    sites = {name: density.sites[name] for name in start if name in density.blocks}
    return {
        name: start[name]
        for name, site in sites.items()
        if start[name].shape == site["value"].shape and site["fn"].support.check(start[name]).all()
    }


def _wide_start(model: MultiscaleModel) -> Values:
    """Centers that reach beyond the rows. From a huddle, Gauss-Newton finds huge weights that cancel."""
    function = model.function
    anchors = function.sites[CENTERS.name].start
    middle = anchors.mean(0)
    stretch = (1.4 / ((anchors - middle) / function.spread).square().mean().sqrt()).nan_to_num(posinf=1)
    lengthscale = 0.5 * math.sqrt(function.n_features) * function.spread
    return {
        CENTERS.name: middle + stretch * (anchors - middle),
        LENGTHSCALE.name: lengthscale,
        NOISE_STD.name: 0.7 * model.size,
    }


def _as_regression(model: MultiscaleModel, data: Dataset, seed: int) -> Dataset:
    few = data.few(MANY_ROWS, seed, model.function.device)
    return replace(few, y=model.likelihood.regression_targets(few), exposure=None)


def _fit_weights(model: MultiscaleModel, data: Dataset, start: Values) -> Values:
    """The best weights for a proposed basis, and the noise that they leave, which exceeds the exact GP's."""
    has_noise, function = NOISE_STD.name in model.other_sites, model.function
    if WEIGHTS.name in start or (model.collapsed and not has_noise):
        return {}
    feature_map, intercept = function.family.feature_map(function.filled(start)), start[INTERCEPT.name]
    try:
        if not has_noise:
            values = model.likelihood.sample(model.other_sites, data.X) | {INTERCEPT.name: intercept}
            weights = model.collapse(feature_map, data, values).posterior()[0]
            return {WHITE_WEIGHTS.name: weights.view(function.weight_shape) @ feature_map.precision_tril}
        data, noise_std = replace(data, y=model.likelihood.regression_targets(data)), start[NOISE_STD.name]
        weights = collapse(feature_map, data, noise_std, "evidence", intercept).posterior()[0]
    except torch.linalg.LinAlgError:
        return {}
    known = 0 if data.known_std is None else data.known_std.square().mean()
    error = ((data.y - intercept - feature_map.evaluate(weights, data.X)).square().mean() - known).clamp(min=0)
    return {
        WHITE_WEIGHTS.name: weights @ feature_map.precision_tril,
        NOISE_STD.name: error.sqrt().maximum(noise_std),
    }
