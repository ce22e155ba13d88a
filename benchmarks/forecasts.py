"""Forecasts with no arguments, beside statsmodels' exponential smoothing."""

import itertools
import warnings

import numpy as np
import pandas as pd
from common import header, options, row, timed
from statsmodels.tsa.exponential_smoothing.ets import ETSModel

from pyro_msgp import MultiscaleRegressor

SERIES = {"air_passengers": 12, "driver_deaths": 12, "nile": 1, "nottingham": 12, "uk_gas": 4, "co2": 12}
"""With the values in a year."""


def read(folder, name):
    if name != "co2":
        return pd.read_csv(folder / "series" / f"{name}.csv", index_col="date", parse_dates=True)["value"]
    return (
        pd.read_csv(folder / "co2.csv", index_col="date", parse_dates=True)["co2"]
        .resample("MS")
        .mean()
        .interpolate()
    )


def smoothing(past, ahead, period):
    """The form with the least AICc."""
    trends, seasons = (
        [(None, False), ("add", False), ("add", True)],
        [None, "add", "mul"] if period > 1 else [None],
    )
    fits = [
        ETSModel(past, error, trend, damped, season, period).fit(disp=False)
        for error, (trend, damped), season in itertools.product(["add", "mul"], trends, seasons)
    ]
    return min(fits, key=lambda fit: fit.aicc).forecast(ahead)


def main():
    chosen, ratios, coverages = options(__doc__, list(SERIES)), [], []
    warnings.simplefilter("ignore")
    header("series", "years ahead", "RMSE", "smoothing's", "ratio", "coverage", "seconds", "smoothing's")
    for name in chosen.only:
        series, years = read(chosen.data, name), 10 if name in ("co2", "nile") else 2
        ahead, X, y = years * SERIES[name], series.index.to_frame(), series.to_numpy(float)
        fit, seconds = timed(MultiscaleRegressor(random_state=0, verbose=False).fit, X[:-ahead], y[:-ahead])
        (mean, std), (peer, peer_seconds) = (
            fit.predict(X[-ahead:], True),
            timed(smoothing, y[:-ahead], ahead, SERIES[name]),
        )
        errors = [np.sqrt(np.mean((each - y[-ahead:]) ** 2)) for each in (mean, peer)]
        ratios.append(errors[0] / errors[1])
        coverages.append(np.mean(abs(mean - y[-ahead:]) < 1.96 * std))
        figures = *(f"{each:.3g}" for each in errors), f"{ratios[-1]:.2f}", f"{coverages[-1]:.0%}"
        row(name, years, *figures, f"{seconds:.1f}", f"{peer_seconds:.1f}")
    row("mean", "", "", "", f"{np.exp(np.log(ratios).mean()):.2f}", f"{np.mean(coverages):.0%}", "", "")


if __name__ == "__main__":
    main()
