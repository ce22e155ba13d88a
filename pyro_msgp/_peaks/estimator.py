"""Peaks in a spectrum or a chromatogram."""

import copy
import json
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import ndimage
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from .._core.cells import count_distinct
from .._core.dataset import Dataset, read_dataset
from .._core.inputs import read_inputs, warn_of_sentinels
from .._core.isolation import RandomState, spawn_seeds
from .._core.units import Scale, Units
from .._estimators.base import Regressor, keep_fit
from .._estimators.options import check_options
from .._estimators.saving import ESTIMATORS, save_state
from .._infer.chain import RunLength
from .._infer.jump.chains import NUM_SAMPLES, NUM_WARMUP, Run
from .._infer.progress import warn_not_converged
from .._model.auto_prior import MOST
from .._native.marks import NotCompilable
from .._objectives.likelihoods import NOISE_STD, Component, find_likelihood
from .._predict.matching import recurring
from .._predict.quantiles import MOST_DRAWS, mixture_quantiles, read_levels
from .._report.describing import NO_SCORES, scores_on
from .._report.findings import Remedies, at_the_most, in_misfit
from .._report.groups import by_chain
from .._report.summary import Summary
from .._runtime.arviz_data import InferenceData, inference_data, labelled
from .._runtime.checks import one_of
from .._runtime.diagnosis import Diagnosis, judge_chains
from .._runtime.files import FilePath
from .._runtime.memory import require_room
from .best_fit import make_one_hump
from .chains import sample_peaks
from .detector import bad_points
from .misfit import UNEXPLAINED, Misfit
from .shapes import SHAPES
from .space import OF_A_PEAK, WIDEST, Peaks, Spectrum

if TYPE_CHECKING:
    from pandas import DataFrame

_FEWEST, _LISTED = 10, 20
_QUANTITIES = "center", "height", "fwhm", "area"


class MultiscalePeaks(Regressor, BaseEstimator):
    """Peaks on a smooth baseline, of which the number is sampled too. It needs no starting values.

    Args:
        shape: "auto" lets the data choose a tail, a lean and a Lorentzian share, which all peaks have in common.
            "skewed" has only the tail, on either side. Or "gaussian", "lorentzian", or "voigt", in which each
            peak has its own mixture of those two.
        likelihood: "gaussian"; or "poisson" for counts, whose rate is the peaks plus the baseline.
        sign: "positive", "negative" for dips, or "both".
        baseline_degree: The baseline is a polynomial of at most this degree, and no rougher than the data demand.
        min_probability: ``peaks_`` lists the peaks that are at least this probable.
        max_peaks: The most that a draw may have.
        num_chains, num_samples, num_warmup: The chains, and the draws of each that are kept and left out. At the
            default lengths, chains that have not converged run on, up to four times as long.
        n_jobs, random_state, verbose: As for ``MultiscaleRegressor``.

    Attributes:
        peaks_: A pandas table, sorted by center. It has each peak's ``probability`` of being real; the medians,
            if it is, of its ``center``, ``height``, ``fwhm`` and ``area``; and ``center_std`` and so on,
            each half the width of the central 68% interval.
        noise_std_: The posterior median. It is 0 for counts.
        tail_, lorentzian_share_: Likewise. The first is the length of the exponential tail in standard deviations
            of the Gaussian, and is negative if the tail comes first.
        lean_: Likewise, from −1 to 1: how far the right side is stretched and the left one squeezed.
        bad_points_: The positions of spikes and dead pixels, which the fit has left out.
        misfit_: How far the data depart from the peaks' shape, as a share of their height.
        interrupted_fit_: After sampling was interrupted in a fitted estimator: another one, with the draws so far.

    Example:
        >>> fit = MultiscalePeaks(num_chains=2, num_samples=50, num_warmup=50, random_state=0).fit(X, y)
        >>> fit.peaks_[["probability", "height"]].round(1).values.tolist()
        [[1.0, 1.0]]
    """

    _data: Dataset | None
    _state: dict[str, Any]

    def __init__(
        self,
        shape: str = "auto",
        *,
        likelihood: str = "gaussian",
        sign: str = "positive",
        baseline_degree: int = 10,
        min_probability: float = 0.5,
        max_peaks: int = MOST,
        num_chains: int = 4,
        num_samples: int = NUM_SAMPLES,
        num_warmup: int = NUM_WARMUP,
        n_jobs: int | None = None,
        random_state: RandomState = None,
        verbose: bool | None = None,
    ) -> None:
        self.__dict__.update({name: value for name, value in locals().items() if name != "self"})

    def fit(self, x: ArrayLike, y: ArrayLike, known_std: ArrayLike | None = None) -> Self:
        """Fit to positions ``x``, (n,) or (n, 1), in any order, and intensities ``y`` (n,).

        ``known_std`` (n,) is each point's known noise, which adds to the fitted noise. Counts need none.
        """
        with torch.inference_mode(False):
            return self._fit(x, y, known_std)

    def _fit(self, x: ArrayLike, y: ArrayLike, known_std: ArrayLike | None) -> Self:
        check_options(self)
        shape, degree, most = one_of("shape", self.shape, SHAPES), self.baseline_degree, self.max_peaks
        length = RunLength(self.num_chains, self.num_warmup, self.num_samples)
        data = read_dataset(_positions(x, check=False), y, None, known_std).to(torch.device("cpu"))
        if count_distinct(data.X, _FEWEST) < _FEWEST:
            raise ValueError(f"x must have at least {_FEWEST} distinct values.")
        warn_of_sentinels(data.X, "x")
        data, has_counts = _as_counts(data, one_of("likelihood", self.likelihood, ("gaussian", "poisson")))
        sign = one_of("sign", self.sign, ("positive", "negative", "both"))

        low, high = data.X.amin(0), data.X.amax(0)
        data, bad = _without_bad_points(data, has_counts, sign)
        units = Units(Scale(low + (high - low) / 2, (high - low) / 2, rounds=True), Scale.of(data.y))
        require_room(float(degree) * len(data), baseline_degree=degree, rows=len(data))
        space = Peaks(units.standard_data(data), shape, sign, degree, most, units.y if has_counts else None)
        is_open = (self.num_warmup, self.num_samples) == (NUM_WARMUP, NUM_SAMPLES)
        run = Run(length, spawn_seeds(self.random_state, 1)[0], self.n_jobs, self.verbose, may_grow=is_open)
        try:
            chains, interrupted, misfit = sample_peaks(space, run, baseline_degree=degree)
        except NotCompilable as reason:
            raise ValueError(f"Peaks are sampled in native code, but {reason}.") from None
        state: dict[str, Any] = {"shape": shape, "draws": space.spectrum(chains).draws, "stats": chains.stats}
        state["units"] = [float(value) for scale in (units.x, units.y) for value in (scale.origin, scale.unit)]
        state |= {"diagnosis": None, "has_counts": has_counts, "misfit": misfit.share, "hides_feet": True}
        state["bad_points"], order = bad, data.X[:, 0].argsort(stable=True)
        censored = data.X[order, 0].numpy()[space.censoring.side != 0]
        if misfit.share and not has_counts:
            # Where the misfit may be everywhere, the chains cannot tell the noise.
            state["draws"]["noise_std"].fill_(misfit.noise)
        # The fit is finished in a copy, so that one that fails halfway leaves the earlier one.
        fit = copy.copy(self)._restore(state | {"least": self.min_probability})
        limits, fit._data = fit._at_limits(space) + at_the_most(chains.n_basis, most, "Raise max_peaks."), data
        convergence = judge_chains(labelled(fit._groups(), {})[0], _QUANTITIES)
        fit._state["diagnosis"] = convergence.with_findings(
            limits + fit._overlaps() + fit._clear_feet() + fit._in_residuals(space, misfit)
        ).with_remarks(_remarks(misfit, bad, censored))
        state = {name: value for name, value in vars(fit).items() if name != "interrupted_fit_"}
        keep_fit(self, lambda holder: setattr(holder, "__dict__", state), interrupted)
        for message in limits:
            warnings.warn(message, stacklevel=3)
        if not convergence.ok:
            warn_not_converged(str(self.diagnose()))
        return self

    def predict(self, x: ArrayLike, return_std: bool = False, *, include_noise: bool = True) -> Any:
        """The posterior mean (n,) of the peaks and the baseline at ``x``.

        ``return_std`` adds the standard deviation (n,), which has the noise unless ``include_noise=False``.
        """
        rows, noise = self._standard(x), self._spectrum.draws["noise_std"].square().mean()
        spectrum = self._spectrum.thinned(500)
        parts = [torch.stack(torch.var_mean(spectrum.values(part), 0, correction=0)) for part in rows.split(4096)]
        variance, mean = torch.cat(parts, 1)
        if self._state["has_counts"]:
            noise = self._units.y.users(mean).clamp(min=0) / self._units.y.unit**2
        std = self._units.y.unit * (variance + include_noise * noise).sqrt()
        return (
            (self._units.y.users(mean).numpy(), std.numpy()) if return_std else self._units.y.users(mean).numpy()
        )

    def predict_quantiles(self, x: ArrayLike, quantiles: ArrayLike) -> np.ndarray:
        """The ``quantiles`` (q,) of a new observation at each of the positions ``x``, as (n, q)."""
        rows, levels, parts = self._standard(x), read_levels(quantiles), []
        spectrum, scale = self._spectrum.thinned(MOST_DRAWS), self._units.y
        noise = {NOISE_STD.name: scale.unit * spectrum.draws["noise_std"][:, None]}
        likelihood = find_likelihood("poisson" if self._state["has_counts"] else "gaussian")
        for part in rows.split(1024):
            mean = scale.users(spectrum.values(part))
            f = mean.clamp(min=1e-9).log() if likelihood.has_counts else mean
            parts.append(mixture_quantiles(likelihood, [Component(f, 0 * f, noise)], levels))
        return np.concatenate(parts)

    def summary(self, x: ArrayLike | None = None, y: ArrayLike | None = None) -> Summary:
        """The peaks, their shape, the noise and the diagnosis; and scores on any held-out ``x`` and ``y``."""
        diagnosis, shape = self.diagnose(), self._state["shape"]
        if (x is None) != (y is None):
            raise ValueError("summary needs both x and y, or neither.")
        chosen, arguments = f"{len(self.peaks_)} peak(s) of the shape {shape!r}, on a smooth baseline.", {}
        if shape in ("auto", "skewed") and len(self.peaks_):
            chosen += f" Their tail is {self.tail_:.2f}, and their Lorentzian share {self.lorentzian_share_:.2f}."
            chosen += f" They lean by {self.lean_:.2f}." if self.lean_ else ""
            if shape == "auto" and not (self.lorentzian_share_ or self.lean_):
                arguments = {"shape": "skewed" if self.tail_ else "gaussian"}
        noise = f"Gaussian, with the standard deviation {self.noise_std_:.3g}."
        return Summary(
            " ".join(repr(self).split()),
            chosen,
            diagnosis,
            dict(arguments),
            "Poisson." if self._state["has_counts"] else noise,
            self._shares(),
            None,
            self.peaks_,
            *(NO_SCORES if x is None or y is None else scores_on(self, x, y)),
        )

    def _shares(self) -> dict[str, float]:
        """Of the variance, over the range of the data."""
        x = self._units.x.users(torch.linspace(-1, 1, 2000, dtype=torch.float64, device="cpu"))
        (mean, std), baseline = self.predict(x, True), self.predict_baseline(x)
        parts = np.array([np.cov(mean - baseline, mean)[0, 1], np.cov(baseline, mean)[0, 1], np.mean(std**2)])
        return dict(zip(("peaks", "baseline", "noise"), (parts / parts.sum()).tolist(), strict=True))

    def predict_baseline(self, x: ArrayLike) -> np.ndarray:
        """The baseline's mean (n,) at ``x``, with the feet of any peaks. Beyond the data it stays level."""
        rows = self._standard(x)
        parts = [
            (self._spectrum.thinned(500).values(part) - self._listed.thinned(500).values(part)).mean(0)
            + self._spectrum.baseline(part).mean(0)
            for part in rows.split(4096)
        ]
        return self._units.y.users(torch.cat(parts)).numpy()

    def diagnose(self) -> Diagnosis:
        """Whether the fit can be trusted, as a ``Diagnosis``; see ``pyro_msgp.diagnose``."""
        check_is_fitted(self)
        return self._state["diagnosis"]

    def to_arviz(self) -> InferenceData:
        """ArviZ data with ``n_peaks``, ``noise_std``, and each ``peak``'s center, height, fwhm and area.

        Those are NaN in the draws that lack the peak.
        """
        axes = {name: [("peak", range(len(self.peaks_)))] for name in _QUANTITIES}
        attrs: dict[str, str | int] = {"method": "jump", "inference_library": "pyro_msgp"}
        attrs |= {"unchecked": json.dumps(_QUANTITIES), "findings": json.dumps(self.diagnose().findings)}
        return inference_data(self._groups(), axes, attrs)

    def save(self, path: FilePath) -> None:
        """Write the fit to one file at ``path``, which ``load`` reads. It holds the draws, not the spectrum."""
        check_is_fitted(self)
        save_state(path, type(self).__name__, self.get_params(), self._state)

    def _restore(self, state: Mapping[str, Any]) -> Self:
        self._state, self._data = dict(state), None
        self._spectrum = Spectrum(state["shape"], state["draws"])
        self._listed = self._spectrum.with_heights(~(self._spectrum.feet & state["hides_feet"]))
        self._units = Units(Scale(*state["units"][:2]), Scale(*state["units"][2:]))
        self._peaks, self.peaks_ = self._table(self._listed)
        self.noise_std_ = float(self._units.y.unit * state["draws"]["noise_std"].median())
        self.lorentzian_share_, self.tail_, self.lean_ = (
            float(self._spectrum.draws[name].median()) for name in OF_A_PEAK[3:]
        )
        self.misfit_, self.bad_points_ = state["misfit"], state["bad_points"]
        return self

    def _table(self, spectrum: Spectrum) -> tuple[dict[str, np.ndarray], "DataFrame"]:
        """The draws of each peak that recurs, in the user's units, and their summary."""
        # Importing pandas takes a second.
        import pandas

        (center, height, width), (x, y) = (
            (spectrum.draws[name] for name in _QUANTITIES[:3]),
            vars(self._units).values(),
        )
        users = x.users(center), y.unit * height, x.unit * width, x.unit * y.unit * spectrum.areas
        places = recurring(
            center.numpy()[..., None], width.numpy()[..., None], height.numpy(), self._state["least"]
        )
        draws = {
            name: np.where(places >= 0, np.take_along_axis(values.numpy(), places, 1), np.nan)
            for name, values in zip(_QUANTITIES, users, strict=True)
        }
        table = {"probability": (places >= 0).mean(0)}
        # A few draws share a peak out between two, which would rule a mean or a variance.
        levels = {
            name: np.nanquantile(values, [0.16, 0.5, 0.84], 0).reshape(3, places.shape[1])
            for name, values in draws.items()
        }
        table |= {name: median for name, (_, median, _) in levels.items()}
        table |= {f"{name}_std": (high - low) / 2 for name, (low, _, high) in levels.items()}
        return draws, pandas.DataFrame(table)

    def _standard(self, x: ArrayLike) -> Tensor:
        check_is_fitted(self)
        return self._units.x.standard(_positions(x).to("cpu", torch.float64))[:, 0]

    def _groups(self) -> dict[str, dict[str, np.ndarray]]:
        stats, units, draws = dict(self._state["stats"]), self._units, self._spectrum.draws
        counts = stats.pop("n_basis").astype(int)
        peaks = {name: torch.from_numpy(values) for name, values in self._peaks.items()}
        posterior = by_chain(peaks | {"noise_std": units.y.unit * draws["noise_std"]}, len(counts))
        predictions = {}
        if self._data is not None:
            # The fit is least sure of itself at the peaks.
            x = torch.cat(
                [
                    self._data.X[:: 1 + len(self._data) // 100, 0],
                    torch.tensor(self.peaks_["center"].values, device="cpu"),
                ]
            )
            predictions = by_chain(
                {"mean": units.y.users(self._spectrum.values(units.x.standard(x)))}, len(counts)
            )
        return {"posterior": posterior | {"n_peaks": counts}, "predictions": predictions, "sample_stats": stats}

    def _in_residuals(self, space: Peaks, misfit: Misfit) -> list[str]:
        data, spectrum = space.regression.data, self._spectrum.thinned(50)
        mean = spectrum.values(data.X[:, 0]).mean(0)
        allowed = torch.from_numpy(misfit.variance(spectrum.envelopes(data.X[:, 0])))
        variance = spectrum.draws["noise_std"].square().mean() + allowed
        if space.counts is not None:
            variance += space.counts.users(mean).clamp(min=0.1) / space.counts.unit**2
        elif data.known_std is not None:
            variance += data.known_std.square()
        remedies = Remedies(
            "The error bars allow for it. If it is no noise, try another shape or sign, or a higher "
            "baseline_degree.",
            "If these are counts, use likelihood='poisson'.",
        )
        order = data.X[:, 0].argsort(stable=True)
        # Where the misfit rules the variance, that is only an allowance.
        measured = order[torch.from_numpy(space.censoring.side == 0) & (2 * allowed < variance)[order]]
        residuals = replace(data, y=(data.y - mean) / variance.sqrt(), names=("x",))[measured]
        findings = in_misfit(residuals, None, space.counts is None, remedies)
        if self.misfit_ > UNEXPLAINED:
            findings.append(
                f"The residuals have structure under the peaks, of {self.misfit_:.0%} of their height. "
                "Try another shape."
            )
        return findings

    def _clear_feet(self) -> list[str]:
        feet = self._table(self._spectrum.with_heights(self._spectrum.feet))[1]
        return [
            f"A low peak at {foot.center:.6g}, of the height {foot.height:.3g} and the area {foot.area:.3g}, is "
            "not listed, since it may be the foot of its high neighbor. It counts as baseline."
            for foot in feet.query("probability > 0.9").itertuples()
        ]

    def _overlaps(self) -> list[str]:
        center, height, width = (self.peaks_[name].to_numpy() for name in _QUANTITIES[:3])
        is_hump = make_one_hump(np.c_[center, np.log(width)]).diagonal(1) & (height[1:] * height[:-1] > 0)
        return [
            f"The peaks at {center[k]:.6g} and {center[k + 1]:.6g} overlap so far that they may be one peak of "
            "another shape. Only their total area is then to be trusted."
            for k in np.flatnonzero(is_hump)
        ]

    def _at_limits(self, space: Peaks) -> list[str]:
        findings, unit = [], self._units.x.unit
        for center, width in zip(self.peaks_["center"], self.peaks_["fwhm"], strict=True):
            narrowest = unit * float(space.narrowest(self._standard([center]).numpy())[0])
            if width < 1.25 * narrowest:
                findings.append(
                    f"The width of the peak at {center:.6g} is at its lower limit, the spacing of x "
                    f"({narrowest:.3g}). It may be narrower and higher, or a single bad point."
                )
            elif width > 0.85 * unit * WIDEST:
                findings.append(
                    f"The width of the peak at {center:.6g} is at its upper limit, half the range of x. It may be "
                    "wider, or part of the baseline. Fit a longer stretch if you have one."
                )
        return findings


def _as_counts(data: Dataset, likelihood: str) -> tuple[Dataset, bool]:
    """The rows, and whether they are counts. √counts as their noise would give low ones too much weight."""
    known, positive = data.known_std, data.y > 0
    are_whole = bool((data.y >= 0).all() and (data.y == data.y.round()).all())
    if (
        known is not None
        and are_whole
        and torch.allclose(known[positive].square(), data.y[positive], rtol=1e-5)
        and positive.any()
    ):
        warnings.warn(
            "known_std is the root of the counts, so likelihood='poisson' is used in its place.", stacklevel=4
        )
        return replace(data, known_std=None), True
    if likelihood == "poisson":
        find_likelihood(likelihood).check(data.y)
        find_likelihood(likelihood).check_known_std(known)
    return data, likelihood == "poisson"


def _without_bad_points(data: Dataset, has_counts: bool, sign: str) -> tuple[Dataset, np.ndarray]:
    """With the positions of those."""
    order = data.X[:, 0].argsort(stable=True)
    x, y, known = data.X[order, 0].numpy(), data.y[order].numpy(), data.known_std
    variance = None if known is None else known[order].square().numpy()
    is_bad = bad_points(x, y, ndimage.median_filter(y, 7) + 1 if has_counts else variance, sign)
    if has_counts:
        # On Anscombe's scale a count that is far too low, as from a dead pixel, is as rare as it should be.
        rest = np.flatnonzero(~is_bad)
        is_bad[rest] = bad_points(x[rest], 2 * np.sqrt(y[rest] + 3 / 8), np.ones(len(rest)), sign)
    return data[order[~is_bad]], x[is_bad]


def _remarks(misfit: Misfit, bad: np.ndarray, censored: np.ndarray) -> list[str]:
    remarks = {
        f"The data depart from the peaks' shape by about {misfit.share:.2%} of their height. The error bars allow "
        "for that, and a shoulder of that size would not be listed.": misfit.share,
        f"{len(bad)} bad point(s), such as spikes or dead pixels, were set apart, at {_listed(bad)}.": len(bad),
        f"{len(censored)} point(s) are saturated at the detector's ceiling or clipped at its floor, at "
        f"{_listed(censored)}. They count only as limits, so the peaks there rest on their flanks and on their "
        "shape.": len(censored),
    }
    return [remark for remark, applies in remarks.items() if applies]


def _listed(positions: np.ndarray) -> str:
    return ", ".join(f"{each:.6g}" for each in positions[:_LISTED]) + " and others" * (len(positions) > _LISTED)


def _positions(x: ArrayLike, check: bool = True) -> Tensor:
    return read_inputs(x, 1, what="x", check=check).detach()


ESTIMATORS[MultiscalePeaks.__name__] = MultiscalePeaks
