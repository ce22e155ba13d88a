"""The parts of an estimator's ``summary``."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import special
from torch import Tensor

from .._density.importance import FEWEST, smoothed
from .._families.background import BackgroundKernel
from .._families.calendar import CALENDAR
from .._families.rotated import RotatedRule
from .._objectives.likelihoods import CONCENTRATION, DF, NOISE_STD
from .._predict.effects import importances, own_columns, scales, with_independent_columns
from .._predict.parameters import count_bases, medians_of
from .._predict.posterior import N_BASIS, Posterior
from .._predict.predictive import Predictive
from .._runtime.diagnosis import pareto_limit

if TYPE_CHECKING:
    from pandas import DataFrame

LOG_DENSITY = "mean log density"
_DRAWS = 100
_SERIES_ROWS, _VISIBLE = 300, 0.05
"""The rows at which a season is measured, and the share of the curve's deviation from which it is named."""
_METHODS = {"map": "MAP", "svi": "SVI", "nuts": "NUTS", "jump": "reversible-jump MCMC"}


class Scores(NamedTuple):
    scores: dict[str, float]
    scored_on: str


NO_SCORES = Scores({}, "It was not scored on rows that it has not seen. Pass some: summary(X_test, y_test).")


def in_words(posterior: Posterior, method: str) -> str:
    if posterior.varies:
        low, middle, high = np.quantile(
            posterior.draws[N_BASIS].cpu().numpy(), [0.05, 0.5, 0.95], method="nearest"
        )
        parts = [f"{middle:.0f} basis function(s) (90% of the draws have {low:.0f} to {high:.0f})"]
    else:
        kind = " rotated" if isinstance(posterior.family.rule, RotatedRule) else ""
        count = count_bases(posterior)
        parts = [f"{count}{kind} basis function(s)" if count else "No basis functions"]
    if posterior.sines is not None:
        parts.append(f"and a background of {posterior.n_basis - count_bases(posterior)} sines")
    if (background := posterior.background) is not None:
        nu, neighbors = getattr(background.kernel, "nu", None), background.n_neighbors
        kernel = type(background.kernel).__name__ if nu is None else f"a Matérn kernel of smoothness {nu:g}"
        kernel = "a Gaussian kernel" if nu == math.inf else kernel
        how = f"by {neighbors} nearest neighbors among" if neighbors else "exact on"
        parts.append(f"and a background with {kernel}, {how} {len(background.X):,} distinct rows")
    return f"{', '.join(parts)}. {_series_in_words(posterior)}It was fitted by {_METHODS.get(method, 'L-BFGS')}."


def _series_in_words(posterior: Posterior) -> str:
    """The parts of a series that are large enough to see. Its times are in days."""
    background = posterior.background
    if (
        background is None
        or not isinstance(kernel := background.kernel, BackgroundKernel)
        or kernel.time_column is None
    ):
        return ""
    X, found = background.X[:_SERIES_ROWS], []
    embedded, unit = kernel.embed_rows(X), float(kernel.unit[kernel.time_column])
    (time, size), mean = embedded[:, -2:].mT, background.mean(X).reshape(-1, len(X))[0]
    if abs(float(torch.corrcoef(torch.stack([time, mean]))[0, 1])) > 0.5:
        found.append("a trend")
    for k, period in enumerate((kernel.periods * unit).tolist()):
        others = kernel.seasons.index_fill(0, time.new_tensor([k]).long(), 0)
        season = (
            kernel(X, background.X) - kernel.with_values(seasons=others)(X, background.X)
        ) @ background.coefficients.reshape(-1, len(background.X))[0]
        if season.std() > _VISIBLE * mean.std():
            names = [name for name, days in CALENDAR.items() if math.isclose(days, period, rel_tol=1e-3)]
            found.append(f"a {names[0]} season" if names else f"a cycle of {float(f'{period:.2g}'):g} days")
    if size.max() > 1.5 * size.min() and kernel.growth > 0:
        found.append(f"growth of its swings, {float(size.max() / size.min()):.1f}-fold over the data")
    return f"Over time it has {' and '.join(found) or 'no clear trend or season'}. "


@torch.no_grad()
def noise_in_words(posterior: Posterior, rows: Tensor | None) -> str:
    name, medians = posterior.likelihood.name, medians_of(posterior)
    if name == "student_t":
        scale, df = medians[NOISE_STD.name], medians[DF.name]
        return f"Student-t, with the scale {scale:.3g} and {df:.3g} degrees of freedom."
    if name == "negative_binomial":
        return f"Negative binomial, with the concentration {medians[CONCENTRATION.name]:.3g}."
    if name != "gaussian":
        return "That of your own likelihood." if name == "own" else f"{name.capitalize()}."
    if NOISE_STD.name not in medians:
        return ""
    fitted, new = medians[NOISE_STD.name], Predictive(posterior.thinned(_DRAWS)).new_noise(rows).mean(0).sqrt()
    if posterior.further and rows is not None:
        return f"Gaussian, with a standard deviation that varies from {new.min():.3g} to {new.max():.3g}."
    text = f"Gaussian, with the standard deviation {fitted:.3g}."
    if wide := posterior.likelihood.outliers:
        return f"{text} {wide.share:.2%} are outliers, with the mean {wide.mean:.3g} and sd {wide.std:.3g}."
    differs = not math.isclose(new[0], fitted, rel_tol=0.05)
    return text + (f" For a new row, the error bars take it as {new[0]:.3g}." if differs else "")


@torch.no_grad()
def shares_of_variance(posterior: Posterior, rows: Tensor) -> dict[str, float]:
    """Each part's covariance with the function. "uncertainty" is what the posterior leaves open."""
    if posterior.weights.ndim > 2:
        return {}
    posterior = posterior.thinned(_DRAWS)
    names = list(posterior.summands(rows[:1]))
    parts = posterior.in_chunks(lambda chunk: torch.stack(list(posterior.summands(chunk).values())), rows)
    parts = parts - parts.mean(1, keepdim=True)
    if posterior.family.is_single or (posterior.sines and len(posterior.parts()) == 1):
        names[0] = "bases"
    shares = dict(zip(names, (parts * parts.sum(0)).mean(1).tolist(), strict=True))
    shares = {name: share for (name, share), part in zip(shares.items(), parts, strict=True) if part.any()}
    if posterior.likelihood.link == "identity" and NOISE_STD.name in posterior.draws:
        rest = posterior.in_chunks(lambda chunk: torch.stack(Predictive(posterior).moments(chunk)[1:]), rows).mean(
            1
        )
        shares |= dict(zip(("uncertainty", "noise"), rest.tolist(), strict=True))
    total = sum(shares.values())
    return (
        {name: share / total for name, share in shares.items()} if len(shares) > 1 and 0 < total < math.inf else {}
    )


def column_table(posterior: Posterior, rows: Tensor) -> "DataFrame":
    # Importing pandas takes a second.
    import pandas

    posterior, columns = posterior.thinned(_DRAWS), own_columns(posterior)
    table = {"kind": [each.kind if each.places else "left out" for each in columns]}
    rows = with_independent_columns(posterior, rows)
    shares = importances(posterior, rows)
    entries = table | {"importance": shares, "scale": scales(posterior, rows, shares)}
    return pandas.DataFrame(entries, [each.name for each in columns]).sort_values(
        "importance", ascending=False, kind="stable"
    )


def scores_by_leaving_out(log_likelihood: np.ndarray) -> Scores:
    """From (draws, n), by Pareto smoothed importance sampling."""
    if len(log_likelihood) < FEWEST:
        return NO_SCORES
    ratios = [smoothed(-terms) for terms in log_likelihood.T]
    densities = special.logsumexp(log_likelihood.T, 1, b=np.array([each.weights for each in ratios]))
    limit = pareto_limit(len(log_likelihood))
    unsure = sum(each.pareto_k > limit for each in ratios)
    how = "Each training row was left out in turn, by importance sampling (PSIS-LOO)."
    how += f" That is unreliable for {unsure} row(s), whose Pareto k is above {limit:.2g}." if unsure else ""
    return Scores({LOG_DENSITY: float(densities.mean())}, how)


def scores_on(fit: Any, X: ArrayLike, y: ArrayLike, exposure: ArrayLike | None = None) -> Scores:
    """Of any estimator, on rows that the user has held out."""
    exposed = {} if exposure is None else {"exposure": exposure}
    scores = {"accuracy" if hasattr(fit, "classes_") else "R²": float(fit.score(X, y, **exposed))}
    targets = np.ravel(y.detach().cpu().numpy() if isinstance(y, Tensor) else np.asarray(y))
    if hasattr(fit, "predict_proba"):
        is_own = targets[:, None] == fit.classes_
        scores[LOG_DENSITY] = float(np.log((fit.predict_proba(X) * is_own).sum(1).clip(min=1e-300)).mean())
    if not hasattr(fit, "classes_"):
        targets = targets.astype(float)
        scores["RMSE"] = float(np.sqrt(np.mean((targets - fit.predict(X, **exposed)) ** 2)))
    if hasattr(fit, "log_predictive_density"):
        scores[LOG_DENSITY] = float(fit.log_predictive_density(X, y, **exposed).mean())
    if hasattr(fit, "predict_quantiles"):
        low, high = fit.predict_quantiles(X, [0.025, 0.975], **exposed).T
        scores["share within the 95% interval"] = float(np.mean((low <= targets) & (targets <= high)))
    return Scores(scores, f"On the {len(targets):,} rows that you gave.")
