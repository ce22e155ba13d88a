"""Sampling a spectrum's peaks: a pilot chain that learns the misfit, and the chains that follow its course."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from scipy import ndimage, signal
from torch import Tensor

from .._infer.jump.chains import NUM_WARMUP, STAGES, Chain, Kept, Run, run_chains
from .._infer.jump.space import Programs
from .._infer.jump.walker import Draws, Walker, draws_of, numbers_of_a_walker
from .._native.program import Program
from .._native.recorder import compile_values
from .._report.groups import by_chain
from .._runtime.arviz_data import labelled
from .._runtime.diagnosis import Diagnosis, judge_chains
from .._runtime.memory import require_room
from .best_fit import LEAN, SHARE, BestFit, Fitted, make_one_hump
from .misfit import MOST, UNEXPLAINED, Envelopes, Misfit, measure_misfit
from .space import FORM, OF_A_PEAK, Peaks

_ROUNDS, _DRAWS, _VISITS = (5, 20), 24, 40
"""Of the pilot: the fewest and the most rounds, the draws of each, and the visits of each draw."""

_COOLING = 25.0
"""The most by which a variance falls in a round, so that large peaks settle before small ones are born."""
_LEANING = 0.06
"""A peak that leans is no modified Gaussian, and so no shape of ours is exactly its own: its misfit is taken as at
least so much for each unit of lean. Log-normal, gamma and skew-normal peaks leave about that."""
_OVERWHELMING = 1000.0
"""The χ² that a second peak must gain inside one hump, and far more for further ones. At 100 times the noise,
skewed peaks of other families gain up to 500 from any two or three of ours."""
_EXACT_FROM = 0.75
"""The share of the warm-up in which counts have the Gaussian that stands in for them. Far from the mode, the
Poisson likelihood is much the flatter, and a chain that corrected for that would refuse every step toward it."""


class Weighing(NamedTuple):
    """How the points count, in the order of x."""

    targets: np.ndarray
    """With draws for those that are censored."""
    known: np.ndarray
    """The variance that is given, or that the counts have."""
    extra: np.ndarray
    weight: float


class PeakChain(Chain):
    def __init__(self, walker: Walker, course: list[Weighing], num_warmup: int) -> None:
        super().__init__()
        self.walkers, self.progress, self.course = [walker], walker.chain.progress, course
        # However short the warm-up, it must follow the course slowly enough.
        self.visits, self.hurry = walker.visits, max(1.0, NUM_WARMUP / 2 / max(1, num_warmup))

    def warm(self, stage: int) -> None:
        self.walkers[0].visits = round(self.visits * (self.hurry if stage < STAGES else 1))
        self.walkers[0].warm(stage / STAGES)
        weighing = self.course[min(len(self.course) - 1, int(stage / (0.7 * STAGES) * len(self.course)))]
        _weigh(self.walkers[0], weighing, is_exact=stage >= _EXACT_FROM * STAGES)

    def advance(self, until: int) -> None:
        self.walkers[0].advance(until)


def sample_peaks(space: Peaks, run: Run, **sizes: object) -> tuple[Draws, bool, Misfit]:
    """With whether the run was interrupted. ``sizes`` are the user's arguments that the memory depends on."""
    n_fixed, n = len(space.regression.fixed), len(space.X)
    require_room(
        run.length.num_chains * numbers_of_a_walker(space, n_fixed, 1, run.capacity), **vars(run.length), **sizes
    )
    programs = space.compile()
    model = (
        compile_values(lambda point: _log_poisson(space, point), space.X.new_ones(3 * n)) if space.counts else None
    )
    pilot = Pilot(space, _walker(space, programs, model, replace(run, visits=_VISITS), _DRAWS, run.seed))
    course, misfit = pilot.run()
    # Each peak needs about so many visits for a draw. One that is alone has none to trade places with.
    run = replace(run, visits=min(run.visits, (12 if pilot.count > 1 else 4) * (pilot.count + 1)))
    # A lean and a tail can stand in for each other, and would mix slowly. The misfit allows for holding the lean.
    space.shifts = [shift for shift in space.shifts if not shift.shared[FORM][-1]]
    chains = [
        PeakChain(_walker(space, programs, model, run, run.capacity, seed), course, run.length.num_warmup)
        for seed in run.seeds
    ]
    for chain in chains:
        # Under another shape, a peak would be born as two, and a merger seldom finds the tail that it needs.
        chain.walkers[0].chain.shared[FORM] = pilot.form
    kept = run_chains(chains, run, lambda kept: kept, partial(_convergence, space))
    draws = kept.draws(0)
    space.check_draws(programs, draws.shared, draws.own)
    return draws, kept.interrupted, misfit


def _convergence(space: Peaks, kept: Kept) -> Diagnosis:
    """Of the curve at some points, and at the last draw's peaks."""
    spectrum = space.spectrum(draws := kept.draws(0))
    x = torch.cat([space.X[:: 1 + len(space.X) // 100, 0], spectrum.draws["center"][-1]])
    groups = {"posterior": by_chain({"mean": spectrum.values(x)}, len(kept.chains)), "sample_stats": draws.stats}

    return judge_chains(labelled(groups | {"predictions": {}}, {})[0], ())


def _walker(space: Peaks, programs: Programs, model: Program | None, run: Run, length: int, seed: int) -> Walker:
    walker = Walker(
        space, programs, length, run.visits, seed, len(space.regression.fixed), 1, model and model.for_thread()
    )
    walker.observe(space.regression)
    walker.chain.n_own_fixed = walker.chain.n_fixed
    if model is not None:
        walker.chain.outputs[0].places[:] = np.arange(len(space.X))
    return walker


def _log_poisson(space: Peaks, point: Tensor) -> Tensor:
    """Of the values, the points' weights, and their precisions in the Gaussian that may take its place.

    A rate below zero costs as much as one above.
    """
    assert space.counts is not None
    (values, weights, precisions), y = (
        point.view(3, -1),
        space.regression.data.y[space.X[:, 0].argsort(stable=True)],
    )
    # Rounding has left the counts a hair from whole numbers.
    rate, counts = space.counts.users(values), space.counts.users(y).round()
    poisson = weights * (counts * rate.clamp(min=1e-9).log() - rate.abs())
    return (poisson + precisions * values * (y - values / 2)).sum()[None]


def _weigh(walker: Walker, weighing: Weighing, is_exact: bool = False) -> None:
    chain, (targets, known, extra, weight) = walker.chain, weighing
    if chain.has_stand_in:
        # The stand-in is the likelihood's own curvature at the pilot's rate.
        output, is_measured = chain.outputs[0], cast(Peaks, walker.space).censoring.side == 0
        output.precisions[:] = precisions = is_measured * weight / (known + extra)
        output.shifts[:], chain.noise.mass = precisions * targets, 0.0
        chain.model.point[len(known) :] = np.r_[is_exact * precisions * known, (not is_exact) * precisions]
        return
    chain.noise.targets[:] = targets
    chain.noise.known[:], chain.noise.weights[:], chain.noise.mass = known + extra, weight, weight * len(known)
    for shift, direction in zip(walker.space.shifts, chain.directions, strict=True):
        direction.reweighs = shift.changes_noise


class _Found(NamedTuple):
    misfit: Misfit
    envelopes: Envelopes
    known: np.ndarray
    peaks: np.ndarray
    """(m, 5), of the best fit."""


class Pilot:
    """It starts by allowing a large misfit, and so ends at the fewest peaks that leave only a small one."""

    def __init__(self, space: Peaks, walker: Walker) -> None:
        self.space, self.walker, self.chain = space, walker, walker.chain
        self.x, self.y = space.X[walker.order, 0], walker.chain.noise.targets.copy()
        self.random, self.completed = np.random.default_rng(0), self.y
        # At first a flat top may hide any height, and a clipped baseline little.
        self.unseen = (space.censoring.side * (self.y - np.median(self.y)) * 10) ** 2
        self.given, self.count, self.form = walker.chain.noise.known.copy(), 0, np.zeros(3)
        self.judged: tuple[int, float] | None = None
        """The number of peaks and the misfit, when that last proved to be no hidden peak."""

    def run(self) -> tuple[list[Weighing], Misfit]:
        """Each round's weighing, and the last misfit."""
        smoothed = ndimage.uniform_filter1d(self.y, 5)
        misfit, envelopes, known, humps = self._measured(*self._humps(smoothed), self._known_at(smoothed))
        if len(humps):
            # From a plain Gaussian, a skewed peak would be several before the chain had found its form.
            self.chain.shared[FORM] = self.space.numbers_of(humps[0, SHARE:])
        first = misfit._replace(share=MOST, is_smooth=True)
        course, settled = [self._weighing(known, first.variance(envelopes), first)], 0
        self.walker.warm(0.5)
        while len(course) <= _ROUNDS[1] and (settled < 3 or len(course) <= _ROUNDS[0]):
            misfit, envelopes, known, peaks = self._round(last := course[-1])
            wanted, slowest = misfit.variance(envelopes), last.extra * last.weight / misfit.noise_span / _COOLING
            is_cool = (slowest <= wanted + 0.1 * (known + misfit.noise**2)).all()
            course.append(self._weighing(known, wanted if is_cool else np.maximum(wanted, slowest), misfit))
            settled = settled + 1 if is_cool and 2 * misfit.noise_span * last.weight > 1 else 0
        self.form[:2] = self.chain.shared[FORM][:2]
        if len(peaks) and peaks[0, LEAN]:
            self.form = self.space.numbers_of(peaks[0, SHARE:])
        return course, misfit

    def _weighing(self, known: np.ndarray, extra: np.ndarray, misfit: Misfit) -> Weighing:
        return Weighing(self.completed, known + self.unseen, extra, 1 / misfit.noise_span)

    def _round(self, weighing: Weighing) -> _Found:
        _weigh(self.walker, weighing)
        self.chain.progress.done = 0
        self.walker.advance(_DRAWS)
        spectrum = self.space.spectrum(draws_of([self.walker], [slice(_DRAWS // 2, _DRAWS)]))
        # A peak that comes and goes is no part of the fit.
        counts = spectrum.draws["height"].count_nonzero(1)
        mean = spectrum.values(self.x).mean(0).numpy()
        self.count, known = int(counts.min()), self._known_at(mean)
        std = np.sqrt(known + float(spectrum.draws["noise_std"].square().mean()))
        self.completed, self.unseen = self.space.censoring.completed(self.y, mean, std, self.random)
        center, height, width, *form = (
            spectrum.draws[name][counts.argmin(), : self.count].numpy() for name in OF_A_PEAK
        )
        return self._measured(np.c_[center, np.log(width), *form], height, known)

    def _measured(self, peaks: np.ndarray, heights: np.ndarray, known: np.ndarray) -> _Found:
        total = known + self.unseen
        std = np.sqrt(total + (self.space.counts is None) * self.space.noise**2)
        baseline = self.space.regression.fixed.numpy()[:, self.walker.order]
        drawn = BestFit(self.space.shape, self.x.numpy(), self.completed, std, baseline, peaks, heights)
        fit = drawn.merged()

        def measured(fitted: Fitted) -> _Found:
            least = self.space.least_noise if self.space.counts is None else None
            misfit = measure_misfit(fitted.residuals, total, fitted.envelopes, least)
            if misfit.share < _LEANING * (lean := np.abs(fitted.peaks[:, LEAN]).max(initial=0)):
                misfit = misfit._replace(share=min(MOST, _LEANING * lean), is_smooth=True)
            return _Found(misfit, fitted.envelopes, known, fitted.peaks)

        misfit = measured(best := fit.best())
        if not (share := misfit.misfit.share) or not len(best.peaks):
            return misfit
        if self.judged and self.judged[0] == len(best.peaks) and share < 1.3 * self.judged[1]:
            return misfit
        # A misfit was a hidden peak if one more leaves nothing but white noise, or halves one that is too large.
        for more in (fit.with_one_more(best), *([drawn.best()] if fit is not drawn else [])):
            other = measured(more)
            is_white = not other.misfit.share and (
                other.misfit.noise_span == 1 or other.misfit.noise < 1e-3 * share
            )
            if make_one_hump(more.peaks).any():
                is_hidden = (
                    is_white and best.cost - more.cost > _OVERWHELMING * (len(more.peaks) - len(best.peaks)) ** 4
                )
            else:
                is_hidden = is_white or (share > UNEXPLAINED and other.misfit.share < share / 2)
            if is_hidden:
                return other
        # Where the noise is smooth, no further peak will ever leave it white.
        self.judged = (len(best.peaks), share) if misfit.misfit.noise_span > 1 and share < UNEXPLAINED else None
        return misfit

    def _known_at(self, mean: np.ndarray) -> np.ndarray:
        if self.space.counts is None:
            return self.given
        origin, unit = float(self.space.counts.origin), float(self.space.counts.unit)
        rate = origin + unit * mean
        return np.maximum(rate, max(0.2 * min(1.0, np.abs(rate).mean()), 1e-3)) / unit**2

    def _humps(self, smoothed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those that stand well above the noise, however smooth that is, as peaks and their heights."""
        lag, spans = max(1, min(10, len(smoothed) // 30)), []
        noise = np.median(np.abs(self.y[2 * lag :] - 2 * self.y[lag:-lag] + self.y[: -2 * lag])) / 1.65
        for sign in [self.space.sign] if self.space.positive else [1, -1]:
            at, sizes = signal.find_peaks(sign * smoothed, prominence=7 * max(noise, self.space.noise), width=0)
            left, right = (
                np.interp(sizes[side], np.arange(len(smoothed)), self.x) for side in ("left_ips", "right_ips")
            )
            widths = np.maximum(right - left, self.space.narrowest(self.x.numpy()[at]))
            spans.append(
                np.c_[
                    self.x.numpy()[at],
                    np.log(widths),
                    np.zeros((len(at), 3)),
                    np.minimum(sizes["prominences"], np.abs(smoothed[at])),
                ]
            )
        humps = np.concatenate(spans)
        humps = humps[humps[:, -1].argsort()[-len(self.chain.log_prior_m) :]]
        return humps[:, :-1], humps[:, -1]
