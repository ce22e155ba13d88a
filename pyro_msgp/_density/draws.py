"""From values of the latent sites to complete draws."""

import operator
import warnings
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import config_enumerate, infer_discrete
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from pyro.poutine.uncondition_messenger import UnconditionMessenger
from pyro.poutine.util import site_is_subsample
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._core.distributions import Drawn
from .._core.handlers import Replay, sample_sites
from .._core.isolation import seeded
from .._core.parameter import Values, are_equal
from .._core.sites import LABEL
from .._model.function_prior import FunctionPrior
from .._model.residual import INPUT_RANGE, Box
from .._rkhs.features import WEIGHTS, WHITE_WEIGHTS, by_output
from .density import LogDensity, is_deterministic, is_whole

_MASK, _LATENT = "pyro_msgp_mask", "pyro_msgp_latent"
"""Keys of a replayed site's ``infer``: its own mask, and whether the model left its value open."""


def over_draws(
    density: LogDensity,
    function: Callable[[Values], Values],
    draws: Values,
    count: int,
    *,
    skip_failures: bool = False,
    size: int | None = None,
) -> Values:
    """Apply ``function`` to each of the ``count`` draws along the first dimension, and stack the results.

    ``vmap`` does that for many draws at once, whether or not the model is written to broadcast. A model that
    it cannot run, such as one that branches on its values, is run once for each draw.
    """
    # The size of a draw and its observations stands in for that of the model's unseen intermediate values.
    chunk = min(256, 2**17 // (size or density.n_rows + 10 * len(density.start)))

    def in_batch(index: Tensor, draw: Values) -> Values:
        with _DrawingInPlace(index):
            return function(draw)

    with torch.no_grad(), pyro.validation_enabled(False):
        if min(chunk, count) > 1 and not density.bound.is_dense:
            try:
                # The index gives ``vmap`` its size where there are no latent sites.
                each = torch.vmap(in_batch, randomness="different", chunk_size=chunk)
                return each(torch.arange(count, device="cpu"), draws)
            except Exception:  # A real fault is raised again below, with a plain traceback.
                pass
        results = []
        for k in range(count):
            try:
                results.append(function({name: value[k] for name, value in draws.items()}))
            except torch.linalg.LinAlgError:
                if not skip_failures:
                    raise
        return stack(results)


def values_at(density: LogDensity, points: Tensor) -> Values:
    """The latent sites' values at each row of ``points``."""
    return over_draws(density.brief, lambda draw: density.values(draw["z"]), {"z": points}, len(points))


def complete_all(density: LogDensity, latent: Values, count: int, at_mode: bool) -> Values:
    """``complete`` for each draw. A few rows will do, unless a site that is kept depends on the rows."""
    if density.rows is not None:
        first = {name: value[0] for name, value in latent.items()}
        if are_equal(completed(density, first), completed(density.brief, first)):
            density = density.brief
    return over_draws(density, partial(complete, density, at_mode=at_mode), latent, count)


def log_densities(density: LogDensity, score: Callable[[Values], Tensor], draws: Values) -> np.ndarray:
    """The ``score`` of each draw, or NaN where the model fails."""
    count, key = len(next(iter(draws.values()))), "pyro_msgp_draw"

    def numbered(draw: Values) -> Values:
        return {key: draw[key], "score": score({name: value for name, value in draw.items() if name != key})}

    numbers, scores = torch.arange(count, device="cpu"), np.full(count, np.nan)
    if scored := over_draws(density, numbered, draws | {key: numbers}, count, skip_failures=True):
        scores[scored[key].numpy()] = scored["score"].cpu().numpy()
    return scores


def stack(draws: list[Values]) -> Values:
    """A site that is missing from some draws, or changes its shape, cannot be stacked."""
    names = list(dict.fromkeys(name for draw in draws for name in draw))
    shapes = {name: {draw[name].shape if name in draw else None for draw in draws} for name in names}
    if ragged := [name for name in names if len(shapes[name]) > 1]:
        warnings.warn(f"{ragged} are left out, since their shapes differ from draw to draw.", stacklevel=2)
    return {name: torch.stack([draw[name] for draw in draws]) for name in names if name not in ragged}


def replay(
    density: LogDensity, values: Mapping[str, Tensor], *, fill: "_Fill | None" = None, observe: bool = True
) -> dict[str, Any]:
    """The sample sites of one run with these values. By default the other latent sites are drawn."""
    # The mask, which ``Predictive`` also sets, asks a collapsed model for its weights.
    with (
        poutine.trace() as tracer,
        fill or _Fill(at_mode=False, predicts=False),
        poutine.condition(data=dict(values)),
        poutine.mask(mask=False),
        _NoteMask(),
    ):
        (density.bound if observe else _Simulate()(density.bound))()
    return sample_sites(tracer.trace)


def complete(density: LogDensity, values: Values, *, at_mode: bool = False) -> Values:
    """One draw of the continuous latent sites, with the discrete, collapsed and deterministic ones added."""
    if missing := [name for name in density.discrete if name not in values]:
        # Sites without a density are given, so they say nothing about the discrete ones.
        given = poutine.condition(density.bound, values)
        model = config_enumerate(poutine.block(given, hide_fn=lambda msg: isinstance(msg["fn"], Drawn)))
        model = infer_discrete(model, first_available_dim=-1 - density.plate_nesting, temperature=int(not at_mode))
        nodes = poutine.trace(model).get_trace().nodes
        values = values | {name: nodes[name]["value"] for name in missing}
    fill = _Fill(at_mode, predicts=not at_mode)
    draw = {
        name: site["value"].detach()
        for name, site in replay(density, values, fill=fill).items()
        # One of our sites that the user has conditioned on is still part of its function.
        if name in values
        or not site["is_observed"]
        or ((is_deterministic(site) or LABEL in site["infer"]) and is_kept(site))
    }
    for function in density.functions:
        if rows := fill.learned_rows.get(function.key):
            draw[function.prefix + INPUT_RANGE] = Box.around(torch.cat(rows)).corners
    return draw


@torch.no_grad()
def completed(density: LogDensity, values: Values) -> Values:
    """``complete``, out of sight of enclosing handlers, and without using up random numbers."""
    with poutine.block(hide_types=["sample", "observe"]), seeded(0):
        return complete(density, values, at_mode=True)


def is_factor(site: Message) -> bool:
    return bool((site["infer"] or {}).get("is_auxiliary"))


def likelihood_factors(sites: Mapping[str, Any]) -> list[str]:
    """The user's ``pyro.factor`` sites that have a term for each row of a plate.

    In a model that observes something, one whose plate has only latent sites is taken for their prior.
    """
    users_sites = {
        name: site for name, site in sites.items() if not (is_deterministic(site) or LABEL in site["infer"])
    }
    plates = {
        name: {f.name for f in site["cond_indep_stack"] if f.vectorized} for name, site in users_sites.items()
    }
    factors = [name for name, site in users_sites.items() if is_factor(site)]
    others = [name for name in users_sites if name not in factors]
    observed = [plates[name] for name in others if not sites[name]["infer"].get(_LATENT)]
    latent = [plates[name] for name in others if sites[name]["infer"].get(_LATENT)]

    def is_prior(name: str) -> bool:
        return bool(observed) and plates[name] in latent and plates[name] not in observed

    return [name for name in factors if plates[name] and not is_prior(name)]


def is_kept(site: Any) -> bool:
    """False for a minibatch, and for our own values per row, which the draws of the basis imply."""
    per_row = LABEL in site["infer"] and site["infer"][LABEL].per_row
    return not per_row and is_whole(site)


def counted_entries(site: Any) -> Tensor | None:
    """Which entries of a replayed site's batch its masks let count; None for all."""
    masks, fn = [site["infer"].get(_MASK)], site["fn"]
    while isinstance(fn, dist.MaskedDistribution):
        masks, fn = [*masks, fn._mask], fn.base_dist
    given = [torch.as_tensor(mask, device=site["value"].device) for mask in masks if mask is not None]
    # torch's own imports SymPy, which takes a second.
    shape = np.broadcast_shapes(
        site["fn"].batch_shape, site["value"].shape[: site["value"].ndim - site["fn"].event_dim]
    )
    kept = reduce(operator.and_, given).expand(shape) if given else None
    return None if kept is None or kept.all() else kept


class _NoteMask(Messenger):
    def _pyro_sample(self, msg: Any) -> None:
        msg["infer"] = msg["infer"] | {_MASK: msg["mask"], _LATENT: not msg["is_observed"]}


class _DrawingInPlace(TorchFunctionMode):
    """Lets ``vmap`` run distributions that draw in place, into an empty tensor or with a clamp."""

    def __init__(self, index: Tensor) -> None:
        super().__init__()
        self.index = index

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if function is Tensor.clamp_:
            return args[0].copy_(torch.clamp(*args, **kwargs or {}))
        value = function(*args, **kwargs or {})
        if function is torch.empty:
            # What is made from the index has a member for each draw.
            return self.index.new_empty(value.shape, dtype=value.dtype, device=value.device)
        return value


class _Fill(Replay):
    def __init__(self, at_mode: bool, predicts: bool) -> None:
        super().__init__(predicts)
        self.at_mode = at_mode

    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is None and not site_is_subsample(msg):
            # Pyro would call ``rsample``, which mostly works in place, and ``vmap`` refuses that.
            msg["value"] = msg["fn"].mean if self.at_mode and LABEL in msg["infer"] else msg["fn"].sample()


class _Simulate(UnconditionMessenger):
    def _pyro_sample(self, msg: Any) -> None:
        if not (is_deterministic(msg) or is_factor(msg)):
            super()._pyro_sample(msg)


def match_basis_functions(function: FunctionPrior, draws: Values) -> Values:
    """Renumber each draw's basis functions to agree with the others. Every draw stays the same function.

    Each basis function is summarized as a normal over its center and log width. Draws are assigned to those
    summaries and the summaries refitted, until no assignment changes.
    """
    posterior = function.posterior(draws)
    if posterior.plates:
        return draws
    points = torch.cat(
        [(posterior.centers - posterior.centers[0, 0]) / function.spread, posterior.sigma.log()], -1
    )
    order = torch.from_numpy(_orders(points.cpu().double().numpy())).to(points.device)
    draw = torch.arange(len(order), device=order.device)[:, None]
    matched = {}
    for key, parameter in posterior.parameters.items():
        if key in posterior.draws and "basis" in parameter.axes:
            dim = 1 if parameter.axes[0] == "basis" else -1
            matched[key] = posterior.draws[key].movedim(dim, 1)[draw, order].movedim(1, dim)
    if WHITE_WEIGHTS.name in matched:
        # Whitening depends on the order of the basis, so those weights cannot simply be permuted.
        groups = function.family.feature_maps(posterior.draws | matched)
        white = [by_output(part[WEIGHTS.name]) @ feature_map.precision_tril for feature_map, part in groups]
        matched[WHITE_WEIGHTS.name] = torch.cat(white).view(posterior.weights.shape)
    return draws | {function.prefix + key: value.to(function.dtype) for key, value in matched.items()}


def _orders(points: np.ndarray) -> np.ndarray:
    """For points (draws, m, k): which basis function of each draw takes each number, (draws, m)."""
    order = np.argsort(points[..., 0], axis=1)
    mean, variance = points[0, order[0]], np.ones_like(points[0]) * points.var((0, 1))
    for _ in range(20):
        scale = variance + 1e-12
        previous = order
        order = np.stack(
            [linear_sum_assignment(((p - mean[:, None]) ** 2 / scale[:, None]).sum(-1))[1] for p in points]
        )
        matched = np.take_along_axis(points, order[..., None], 1)
        mean, variance = matched.mean(0), matched.var(0)
        if (order == previous).all():
            break
    return order[:, np.argsort(mean[:, 0])]
