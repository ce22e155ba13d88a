"""Sampling a model with functions whose number of basis functions is unknown, or choosing that number."""

import warnings
from dataclasses import replace

import numpy as np
import torch

from ..._core.dataset import Dataset
from ..._core.parameter import Values, with_prefix
from ..._density.density import BoundModel, LogDensity
from ..._density.engine import fall_back
from ..._model.auto_prior import MAX_INPUTS, AutoPrior
from ..._model.function_prior import site_prefix
from ..._model.model import MultiscaleModel
from ..._native.marks import NotCompilable
from ..._objectives.likelihoods import NOISE_STD
from ..._predict.posterior import LOG_POSTERIOR
from ..._report.judging import convergence_of
from ..._report.result import Result
from ..._rkhs.features import INTERCEPT
from ..bound import BoundMultiscale
from ..chain import RunLength, Settings
from .any_model import ModelChain, Rest, cannot_take
from .bases import Bases
from .chains import Kept, Run, run_chains, sample_regression
from .on_host import on_host
from .space import Regression
from .walker import Draws

SHORT = RunLength(num_chains=2, num_warmup=120, num_samples=60)
SHORT_VISITS = 60
"""A run that is long enough to tell about how many basis functions there should be."""


def run_jumps(
    bound: BoundModel, priors: list[AutoPrior], run: Run, settings: Settings, engine: str, init: Values
) -> Result:
    """``settings``, ``engine`` and ``init`` are for the model's other sites. It draws random numbers."""
    if (d := max(prior.n_features for prior in priors)) > MAX_INPUTS:
        warnings.warn(
            f"Sampling the number of basis functions is built for 1 to {MAX_INPUTS} inputs. With {d}, its chains "
            "are likely to miss features and to disagree. Prefer inference='map'.",
            stacklevel=5,
        )
    if (device := priors[0].device).type != "cpu":
        init = {name: torch.as_tensor(value).cpu() for name, value in init.items()}
        result = run_jumps(*on_host(bound, device), run, settings, engine, init)
        homes = {name: site["value"].device for name, site in LogDensity.of(bound).sites.items()}
        result.samples = {name: value.to(homes.get(name, device)) for name, value in result.samples.items()}
        return result
    try:
        if isinstance(bound, BoundMultiscale) and is_regression(bound.model):
            return sample_gaussian(bound.model, bound.data, run, LogDensity.of(bound))
        return _sample_any(bound, priors, run, settings, engine, init)
    except NotCompilable as reason:
        raise ValueError(cannot_take(priors[0], reason)) from None


def is_regression(model: MultiscaleModel) -> bool:
    """Whether the chain can integrate its weights out exactly, and needs no stand-in."""
    plain = type(model) is MultiscaleModel and model.is_gaussian and not model.further
    return plain and model.intercept.is_normal_or_fixed


def sample_gaussian(
    model: MultiscaleModel,
    data: Dataset,
    run: Run,
    density: LogDensity | None = None,
    inverse_temperature: float = 1.0,
) -> Result:
    """For a model that ``is_regression``. An ``inverse_temperature`` of 0 gives the prior."""
    assert isinstance(model.function, AutoPrior)
    (level, std), data = model.intercept.prior, data.to(torch.device("cpu"))
    precisions = level.new_zeros(0) if std is None else std[None] ** -2
    space = Bases(model.function, data.X, model.other_sites[NOISE_STD.name], precisions)
    fixed = torch.cat([space.series, data.y.new_ones(len(precisions), len(data))])
    regression = Regression(replace(data, y=data.y - level), fixed)

    def collect(chains: Draws, interrupted: bool) -> Result:
        draws = space.draws(chains) | {INTERCEPT.name: level + chains.fixed_weights[:, len(space.series) :].sum(1)}
        stats = {name: values for name, values in chains.stats.items() if name != "n_basis"}
        fields = {"num_chains": len(stats["lp"]), "stats": stats, "interrupted": interrupted, "density": density}
        return _with_scores(Result.of(model.posterior(draws), "jump", engine="native", seed=run.seed, **fields))

    return sample_regression(space, regression, run, collect, convergence_of, inverse_temperature)


def _sample_any(
    bound: BoundModel, priors: list[AutoPrior], run: Run, settings: Settings, engine: str, init: Values
) -> Result:
    rest = Rest.of(bound, priors, settings, engine, init)
    density = LogDensity.of(rest.bound)

    def collect(kept: Kept[ModelChain]) -> Result:
        latent, stats = rest.draws(kept)
        shape, name = next(iter(stats.values())).shape, "native" if rest.compiled else "torch"
        fields = {"stats": stats, "interrupted": kept.interrupted, "engine": name}
        return _with_scores(Result.collect("jump", density, latent, run.seed, shape, **fields))

    try:
        return run_chains(rest.chains(run), run, collect, convergence_of)
    except NotCompilable as reason:
        if not rest.compiled:
            raise
        fall_back(engine, reason)
        return _sample_any(bound, priors, run, settings, "torch", init)


def _with_scores(result: Result) -> Result:
    """A function's draws say how probable each is, so that one can stand for all."""
    for name, posterior in result.posteriors.items():
        if posterior.varies:
            scores = torch.from_numpy(result.stats[site_prefix(name) + "lp"].ravel().copy())
            result.posteriors[name] = replace(posterior, draws=posterior.draws | {LOG_POSTERIOR: scores})
    return result


def with_chosen_sizes(
    bound: BoundModel, priors: list[AutoPrior], seed: int, verbose: bool | None
) -> tuple[BoundModel, Values]:
    """For MAP and SVI: the model with the likeliest number of basis functions from a short run, and a start."""
    settings = Settings(np.zeros(0), np.zeros(0), SHORT.num_warmup, SHORT.num_samples, 0.8, 8)
    result = run_jumps(bound, priors, Run(SHORT, seed, None, verbose, SHORT_VISITS), settings, "auto", {})
    if result.interrupted:
        raise KeyboardInterrupt
    assert result.density is not None
    device, originals = priors[0].device, {prior.name: prior for prior in priors}
    is_copy = device.type != "cpu"
    substitutes, index = dict((bound if is_copy else result.density.bound).substitutes), 0
    start: Values = {}
    for function in result.density.functions:
        if isinstance(function, AutoPrior):
            posterior = result.posteriors[function.name]
            index, count = posterior.typical_draw()
            # A function needs a basis, even if the data ask for none.
            draw = function.family.select(posterior.draw(index), list(range(max(1, count))))
            own = originals[function.name] if is_copy else function
            substitutes[own.key], its_start = own.unscoped.sized({k: v.to(device) for k, v in draw.items()})
            start |= with_prefix(its_start, function.prefix)
    bound = replace(bound, substitutes=substitutes)
    blocks = LogDensity.of(bound).blocks
    others = {name: result.draws[name][index].to(blocks[name].device) for name in blocks if name in result.draws}
    return bound, others | start
