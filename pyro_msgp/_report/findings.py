"""Faults that converged chains and optimizers do not show. Each is a sentence that says what to try.

The limits are set so that a sound fit to independent rows fails about once in ten thousand times.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import pyro
import torch
from scipy import spatial, stats
from torch import Tensor

from .._core.cells import count_distinct, median
from .._core.dataset import Dataset
from .._core.parameter import Values, without_prefix
from .._core.sites import elementwise, is_unbounded
from .._density.density import LogDensity
from .._density.outcome_size import ORDINARY, outcome_size
from .._families.sines import SineBasis
from .._model.auto_prior import AutoPrior
from .._model.function_prior import FunctionPrior
from .._model.model import MultiscaleModel
from .._objectives.likelihoods import NOISE_STD
from .._predict.posterior import Posterior
from .._predict.predictive import Predictive
from .._rkhs.features import WEIGHTS, by_output
from .._rkhs.gram import SIGMA_RATIO
from .._rkhs.kernel import LENGTHSCALE, VARIANCE
from .._runtime.diagnosis import judge_transitions

_ROWS, _DRAWS = 5000, 100
_SIGNIFICANT = 4.5
"""In standard errors."""
_CORRELATION = 0.3
"""Between neighbors' residuals: the share of their variance that a better fit could explain."""
_SPREAD_RATIO = 2.0
_TOO_COARSE = 0.2
"""The share of a function's variance that its sines may miss."""
CANCELLING = 10.0
"""How many times larger the weighted basis functions may be than their sum."""


class Remedies(NamedTuple):
    """What to try against each kind of misfit."""

    structure: str
    spread: str

    @classmethod
    def open_to(cls, model: MultiscaleModel, may_add_bases: bool) -> "Remedies":
        """Only those that this model does not use already, and would not refuse."""
        structure = "Try a kernel that suits it, such as a periodic one."
        if may_add_bases:
            structure = "Try more basis functions, a shorter lengthscale, or a kernel that suits it."
        spread = "Try a transform of y, such as the logarithm."
        if model.is_gaussian and not model.further and model.other_sites[NOISE_STD.name].is_latent:
            spread = "Try noise='varying', a transform of y such as the logarithm, or known_std."
        return cls(structure, spread)


def in_residuals(model: MultiscaleModel, posterior: Posterior, data: Dataset) -> list[str]:
    """Structure that the fit has left, and a spread that changes along an input."""
    data = data.few(_ROWS, 0, posterior.device)
    if posterior.likelihood.has_classes:
        return []
    posterior = replace(posterior.thinned(_DRAWS), laplace=None)
    mean, _, noise = Predictive(posterior).moments_of(data)
    variance = noise / posterior.noise_scale + (0 if data.known_std is None else data.known_std.square())
    shortest = posterior.narrowest(lambda part: median(part.draws[LENGTHSCALE.name]))
    unit = torch.where(shortest.isfinite(), shortest, posterior.spread).cpu().numpy()
    has_room = count_distinct(data.X, posterior.n_basis + 1) > posterior.n_basis
    remedies = Remedies.open_to(model, may_add_bases=has_room and not posterior.varies)
    residuals = replace(data, y=(data.y - mean) / variance.sqrt())
    return in_misfit(residuals, unit, posterior.likelihood.link == "identity", remedies)


def in_misfit(data: Dataset, unit: np.ndarray | None, continuous: bool, remedies: Remedies) -> list[str]:
    """The same, where the targets are standardized residuals. Several inputs are measured in their ``unit``."""
    # Ranks, so that outliers count for little. In random order, so that equal inputs imply nothing.
    shuffled = np.random.default_rng(0).permutation(len(data))
    residuals, X = data.y.cpu().numpy()[shuffled], data.X.cpu().numpy()[shuffled]
    if len(data) < 30 or not np.isfinite(residuals).all() or np.median(np.abs(residuals)) < 0.1:
        return []
    ranks, n = stats.zscore(stats.rankdata(residuals)), len(X)
    names = [repr(name) for name in data.names] if data.names else [f"column {j}" for j in range(X.shape[1])]
    orders = {f"along {name}": column.argsort(kind="stable") for name, column in zip(names, X.T, strict=True)}
    pairs = {where: (order[1:], order[:-1]) for where, order in orders.items()}
    if X.shape[1] > 1:
        # The tree would break ties alike for all replicates of a place, and pair each with the same one.
        points = (X - X[0]) / unit + 1e-9 * np.random.default_rng(0).standard_normal(X.shape)
        nearest = spatial.KDTree(points).query(points, 2)[1]
        # Many are each other's nearest, so only half count as pairs.
        pairs["between neighboring rows"] = nearest[::2, 0], nearest[::2, 1]
    findings = []
    # Under the Poisson likelihood, a run of zeros has residuals that follow the mean.
    values = ranks if continuous else stats.zscore(residuals.clip(-3, 3))
    correlation, count, where = max(
        ((values[a] * values[b]).mean(), len(a), where) for where, (a, b) in pairs.items()
    )
    if correlation > max(_CORRELATION, _SIGNIFICANT / math.sqrt(count)):
        findings.append(
            f"The residuals have structure {where} (correlation {correlation:.2f}), which is being taken for "
            f"noise. {remedies.structure}"
        )
    for where, order in orders.items() if continuous else {}:
        fifths = np.array_split(np.abs(residuals[order] - np.median(residuals)), 5)
        sizes = [part.mean() for part in fifths]
        if (
            max(sizes) > _SPREAD_RATIO * min(sizes) > 0
            and n >= 50
            and stats.kruskal(*fifths).pvalue < 1e-4 / len(orders)
        ):
            return [
                *findings,
                f"The residuals' spread changes {max(sizes) / min(sizes):.1f}-fold {where}, so the error bars "
                f"are too narrow in some places and too wide in others. {remedies.spread}",
            ]
    return findings


def in_basis(function: FunctionPrior, posterior: Posterior) -> list[str]:
    """Only under "evidence" do free widths describe the data, so only there does it matter what they are."""
    if posterior.objective != "evidence" or not function.widths.site.is_latent:
        return []
    posterior, findings, whose = posterior.thinned(_DRAWS), [], _whose(function)
    if (ratio := float(cancelling(posterior, function.probes).median())) > CANCELLING:
        findings.append(
            f"Basis functions{whose} cancel each other: they are {ratio:.0f} times as large as their sum. "
            "Predictions "
            "among the data can be used, but single weights and widths mean nothing. Try fewer of them, or a "
            "prior that keeps the kernel's variance low."
        )
    for prefix, _, part in posterior.parts():
        bound, narrowest = part.family.rule.min_ratio, median(part.draws[SIGMA_RATIO.name]).amin(-1)
        if narrowest.min() < 1.01 * bound:
            findings.append(
                f"Basis function {prefix}{int(narrowest.argmin())}{whose} is stuck at the lower bound of the "
                "widths. Try a prior that allows a shorter lengthscale, or a Matérn kernel, which has no such "
                "bound."
            )
    return findings


def in_quadrature(function: FunctionPrior, posterior: Posterior) -> list[str]:
    """Numerical inner products were checked at the start, but the kernel and the basis have moved since."""
    if not posterior.family.rule.is_numerical:
        return []
    few = posterior.thinned(5)
    for k in range(few.n_draws):
        fitted = few.family.feature_map(few.draw(k))
        try:
            few.family.rule.check(fitted.kernel, fitted.basis)
        except ValueError as error:
            return [f"The fitted basis{_whose(function)} has an inexact prior. {error}"]
    return []


def in_background(function: FunctionPrior, posterior: Posterior) -> list[str]:
    """A background that has more fine detail than its sines can carry."""
    if posterior.sines is None:
        return []
    (part,), few = posterior.sines.parts, posterior.thinned(_DRAWS)
    sines = cast(SineBasis, part.family.feature_map(without_prefix(few.draws, part.prefix)).basis)
    left = sines.share_left_out()
    # What is wider than the box is left out too, but an intercept takes that.
    is_fine = (sines.kernel.lengthscale < 0.1 * sines.half_widths).any(-1)
    left = torch.where(is_fine, left, 0.0) * sines.kernel.variance
    share = float((left / (left + few.each_draw(function.probes).flatten(1).var(1))).median())
    if not share > _TOO_COARSE:
        return []
    return [
        f"The background{_whose(function)} is too coarse: {share:.0%} of the function's variance lies in "
        f"detail that its {len(sines.frequencies)} sines cannot carry, and passes for noise. Give it more, "
        "with n_basis={'background': ...} beside a fixed number of bases, or fit a smaller range at a time."
    ]


def at_the_most(counts: Tensor, most: int, remedy: str) -> list[str]:
    """A finding, if the draws press against the limit on their number."""
    share = float((counts >= most - most // 50).double().mean())
    finding = f"{share:.0%} of the draws are at the limit of {most}, so the data want more. {remedy}"
    return [finding] if share > 0.2 else []


def cancelling(posterior: Posterior, X: Tensor) -> Tensor:
    """For each draw: how many times larger its weighted basis functions are than their sum, on these rows."""
    ratios = []
    for feature_map, draws in posterior.groups:
        weights, values = by_output(draws[WEIGHTS.name]), feature_map.values(X[:: 1 + len(X) // 500])
        parts = (weights.square() @ values.var(-1, correction=0)[..., None]).sum((1, 2))
        ratios.append(parts / (weights @ values).var(-1, correction=0).sum(1))
    return torch.cat(ratios).sqrt().nan_to_num(1)


def at_bounds(density: LogDensity, draws: Values) -> list[str]:
    """Latent sites that pile up at an end of their prior. Zero, for a positive one, is no limit that was set."""
    findings = []
    for name in density.blocks:
        support, values = elementwise(density.sites[name]["fn"].support), draws[name].double()
        ends = [
            torch.as_tensor(getattr(support, key), dtype=values.dtype, device=values.device)
            for key in ("lower_bound", "upper_bound")
            if hasattr(support, key)
        ]
        # A bound that depends on another site is not where it was at the start.
        if support is None or not ends or not support.check(draws[name]).all():
            continue
        reach = 0.01 * (ends[1] - ends[0]) if len(ends) == 2 else 0.05 * ends[0].abs()
        for side, end in zip(("lower", "upper"), ends, strict=False):
            near, middle = (values - end).abs().quantile(values.new_tensor([0.05, 0.5]), 0)
            piled = near < 0.15 * middle if len(values) > 1 else middle < 0.1 * reach
            if ((middle < reach) & (piled | (middle < 0.01 * reach))).any():
                findings.append(
                    f"{name} is stuck at the {side} bound of its prior, which the data press against. Try a "
                    "prior that reaches further."
                )
    return findings


def held_at_a_point(density: LogDensity, draws: Values) -> list[str]:
    """Latent sites to which a guide gives no spread, as a ``Delta`` does."""
    points = [name for name in density.blocks if len(draws[name]) > 1 and (draws[name] == draws[name][0]).all()]
    if not points:
        return []
    return [
        f"The guide holds {', '.join(points)} at one point. That is no posterior, and the other intervals leave "
        "out its uncertainty. Give it a distribution in the guide, or use run_map for a point."
    ]


def funnels(density: LogDensity, draws: Values, statistics: Mapping[str, np.ndarray]) -> list[str]:
    """Hierarchical sites, if the sampler was in trouble where their scale is small."""
    transitions = judge_transitions(statistics)
    if not (transitions.low_bfmi or transitions.divergences):
        return []
    findings = []
    for name, scales in density.scaled_by().items():
        # A draw's rank among all, by the smallest of the scales.
        ranks = stats.rankdata(draws[scales[0]].reshape(len(draws[name]), -1).amin(1).cpu()) / len(draws[name])
        diverged = ranks[statistics["diverging"].ravel()]
        if transitions.low_bfmi or np.median(diverged) < 0.25:
            findings.append(
                f"The scale of {name!r} depends on {' and '.join(map(repr, scales))}, which makes a funnel whose "
                "neck the chains are likely to have missed. Sample it in standardized form: "
                f"pyro.poutine.reparam(model, config={{{name!r}: pyro.infer.reparam.LocScaleReparam(0.0)}})."
            )
    return findings


def in_other_units(density: LogDensity, function: FunctionPrior, posterior: Posterior, draws: Values) -> list[str]:
    """A function that its prior has kept far smaller than its data ask."""
    site = function.sites.get(VARIANCE.name)
    if site is None or not function.unscoped.name or not site.is_latent or WEIGHTS.name in function.sites:
        return []
    plain = replace(density, reparams={}, jacobian=False)
    with torch.enable_grad():
        values = {name: value[0] for name, value in draws.items() if name not in density.labels}
        z = plain.pack(plain.values(plain.start) | values)
        size = outcome_size(plain, z, function)
    fitted = float(posterior.thinned(_DRAWS).each_draw(function.probes).abs().max())
    if size <= ORDINARY * max(1, float(site.start.sqrt()), fitted):
        return []
    return [
        f"The data suggest that {function.name!r} is of size {size:.2g}, but its prior expects "
        f"{float(site.start.sqrt()):.2g}, and it has stayed below {fitted:.2g}. Give it a kernel with a variance "
        f"near {size**2:.2g}, or rescale the outcome."
    ]


def mirror_modes(density: LogDensity, draws: Values) -> list[str]:
    """Changes of sign or of order in the user's own sites that lead to a mode as good, where no draw lies."""
    names = [name for name in density.blocks if name not in density.labels]
    signed = [name for name in names if is_unbounded(density.sites[name]["fn"])]
    ordered = [name for name in names if 1 < draws[name][0].numel() <= 10 and draws[name].ndim == 2]
    groups = [group for size in (1, 2) for group in itertools.combinations(signed[:8], size)] + [tuple(signed)]
    mirrors: list[tuple[str, tuple[str, ...], Callable[[Tensor], Tensor]]]
    mirrors = [("signs", group, torch.neg) for group in dict.fromkeys(groups) if group]
    for size in {draws[name].shape[1] for name in ordered}:
        mirrors.append(
            (
                "order",
                tuple(name for name in ordered if draws[name].shape[1] == size),
                lambda value: value.flip(-1),
            )
        )
    density, last = (
        replace(density, reparams={}, jacobian=False),
        {name: draws[name][-1] for name in density.blocks},
    )

    def score(values: Values) -> float:
        with contextlib.suppress(ValueError, RuntimeError), pyro.validation_enabled(False):
            return float(density(density.pack(values)))
        return -math.inf

    for what, group, mirror in mirrors:
        image = {name: mirror(last[name]) for name in group}
        far = any(((image[name] - draws[name].mean(0)).abs() > 6 * draws[name].std(0)).any() for name in group)
        if far and score(last | image) > score(last) - 3:
            return [
                f"A mirror image of these draws, with the {what} of {', '.join(group)} reversed, fits as well, "
                "and no "
                "chain has visited it. Break the symmetry with a prior that is positive or ordered, or read only "
                "quantities that it does not change."
            ]
    return []


def remarks_on(density: LogDensity, draws: Values) -> list[str]:
    """What a driver has settled from the data, and which widths the data have not."""
    remarks = []
    for function in density.functions:
        whose = _whose(function)
        if function.is_rescaled:
            size = function.expected_size
            remarks.append(f"The default prior{whose} was scaled to a size of {size:.2g}, which the data ask for.")
        if isinstance(function, AutoPrior) and function.least_lengthscale is not None:
            least = ", ".join(f"{each:.2g}" for each in function.least_lengthscale.tolist())
            remarks.append(
                f"The lengthscale{whose} was kept above {least}, since a narrower function could rise at events "
                "unseen by the rows that integrate it. For finer detail, put those rows closer together."
            )
        for part in () if function.is_auto else function.placed:
            if numbers := part.uninformed_widths(without_prefix(draws, function.prefix + part.prefix)):
                which = "all basis functions" if len(numbers) == part.n_basis else f"basis functions {numbers}"
                advice = " Fewer basis functions may do." if part.n_basis > 1 and not function.chosen_size else ""
                remarks.append(
                    f"The widths of {which}{whose} are little more than their prior: the data do not determine "
                    f"them, so do not quote them.{advice}"
                )
    return remarks


def _whose(function: FunctionPrior) -> str:
    return f" of {function.name!r}" if function.name else ""
