"""The basis functions that last across a posterior's draws, and their table."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from .._core.parameter import Values
from .._rkhs.basis import CENTERS, SIGMA
from .._rkhs.features import by_output
from .._runtime.chains import r_hat_and_ess
from .matching import recurring
from .parameters import deviations_of
from .posterior import LOG_POSTERIOR, N_BASIS, Posterior

if TYPE_CHECKING:
    from pandas import DataFrame

PRESENT = "present"
_FWHM = 2 * math.sqrt(2 * math.log(2))
"""Of a Gaussian, in standard deviations."""


@dataclass(frozen=True)
class Lasting:
    """Each index is one basis function in every draw, though together they may be only part of the function."""

    posterior: Posterior
    """A draw that lacks one has it from another draw of its chain, so that what reads the draws meets no gap."""
    present: np.ndarray
    """(draws, k)"""
    num_chains: int
    is_sampled: bool = False
    """Whether their number was."""

    @classmethod
    def of(cls, posterior: Posterior, num_chains: int, least: float = 0.5) -> "Lasting":
        if not posterior.varies:
            return cls(posterior, np.ones((posterior.n_draws, posterior.n_basis), bool), num_chains)
        posterior = posterior.bases
        weights = by_output(posterior.weights)
        height = (weights[:, 0] if weights.shape[1] == 1 else weights.norm(dim=1)) * posterior.used
        centers, widths, heights = (
            each.cpu().numpy() for each in (posterior.centers, _FWHM * posterior.sigma.sqrt(), height)
        )
        places = recurring(centers, widths, heights, least)
        sources = _sources(places >= 0, num_chains)
        draw, place = (
            torch.from_numpy(each).to(posterior.device)
            for each in (sources, np.take_along_axis(places, sources, 0))
        )
        draws = {name: value for name, value in posterior.draws.items() if name not in (N_BASIS, LOG_POSTERIOR)}
        for name, dim in along_basis(posterior).items():
            draws[name] = draws[name].movedim(dim, 1)[draw, place].movedim(1, dim)
        return cls(replace(posterior, draws=draws), places >= 0, num_chains, is_sampled=True)

    def table(self) -> "DataFrame":
        # Importing pandas takes a second.
        from pandas import DataFrame

        posterior, columns = self.posterior, {"probability": self.present.mean(0)}
        inputs = posterior.feature_names or range(posterior.n_features)
        sigma, known = posterior.sigma, deviations_of(posterior) if posterior.n_draws == 1 else Values()
        for j, name in enumerate(inputs):
            of = f"[{name}]" if posterior.n_features > 1 else ""
            for title, key, draws in (
                ("center", CENTERS.name, posterior.centers),
                (SIGMA.name, SIGMA.name, sigma),
            ):
                columns[title + of], std = self._estimate(draws[..., j])
                columns[f"{title}_std{of}"] = known[key][:, j].cpu().numpy() if key in known else std
            columns[f"sigma_5%{of}"], columns[f"sigma_95%{of}"] = self._quantiles(sigma[..., j], [0.05, 0.95])
            columns["width" + of], columns["width_std" + of] = self._estimate(sigma[..., j].sqrt())
            if posterior.n_draws == 1:
                columns["width_std" + of] = columns["sigma_std" + of] / (2 * columns["width" + of])
            factor = _full_width(posterior, j)
            columns["fwhm" + of], columns["fwhm_std" + of] = (
                factor * columns[key + of] for key in ("width", "width_std")
            )
        outputs = by_output(posterior.weights)
        for name, weights in zip(
            posterior.output_names or range(outputs.shape[1]), outputs.unbind(1), strict=False
        ):
            of = f"[{name}]" if outputs.shape[1] > 1 else ""
            columns["height" + of], columns["height_std" + of] = self._estimate(weights)
        if self.num_chains > 1 and posterior.n_draws >= 4 * self.num_chains:
            columns["r_hat"] = self._r_hat(torch.cat([posterior.centers, sigma, outputs.mT], -1))
        return DataFrame(columns).rename_axis("basis")

    def _estimate(self, draws: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The median, and half the central 68% interval: a few draws that share a bump out would rule a
        variance."""
        low, middle, high = self._quantiles(draws, [0.16, 0.5, 0.84])
        return middle, (high - low) / 2

    def _quantiles(self, draws: Tensor, levels: list[float]) -> np.ndarray:
        values = np.where(self.present, draws.cpu().numpy(), np.nan)
        quantiles = np.nanquantile(values, levels, 0).reshape(len(levels), -1)
        # One draw says nothing of a spread.
        return quantiles if len(draws) > 1 else np.where(np.equal(levels, 0.5)[:, None], quantiles, np.nan)

    def _r_hat(self, draws: Tensor) -> np.ndarray:
        """The worst of each function's numbers (draws, k, j), and of whether it is there."""
        values = np.concatenate([draws.cpu().numpy(), self.present[..., None]], -1)
        r_hats = np.ones(values.shape[1:])
        varying = values.min(0) < values.max(0)
        if varying.any():
            r_hats[varying] = r_hat_and_ess(values[:, varying].T.reshape(varying.sum(), self.num_chains, -1))[0]
        return r_hats.max(1)


def along_basis(posterior: Posterior) -> dict[str, int]:
    """The dimension of the basis functions, in each of the function's own draws that has one."""
    return {
        name: 1 if p.axes[0] == "basis" else -1
        for name, p in posterior.family.parameters.items()
        if "basis" in p.axes and name in posterior.draws
    }


def _sources(present: np.ndarray, num_chains: int) -> np.ndarray:
    """For each draw and function: that draw if it has the function, and else a random one of its chain that
    has."""
    random, every = np.random.default_rng(0), np.arange(len(present))
    sources = every[:, None].repeat(present.shape[1], 1)
    for k, has in enumerate(present.T):
        for chain in np.array_split(every, num_chains):
            lenders = chain[has[chain]] if has[chain].any() else every[has]
            sources[chain[~has[chain]], k] = random.choice(lenders, (~has[chain]).sum())
    return sources


def _full_width(posterior: Posterior, column: int) -> np.ndarray | float:
    """At half maximum, along one input, in units of √σᵢ."""
    if not posterior.n_basis:
        return _FWHM
    feature_map = posterior.family.feature_map(posterior.draw(0))
    if feature_map.gaussian_precision() is not None:
        return _FWHM
    steps, widths = torch.linspace(0, 8, 4001, dtype=torch.float64, device=posterior.device), []
    for k, (center, sigma) in enumerate(zip(posterior.centers[0], posterior.sigma[0], strict=True)):
        one = posterior.family.feature_map(posterior.family.select(posterior.draw(0), [k]))
        line = center.repeat(len(steps), 1)
        line[:, column] += sigma[column].sqrt() * steps
        values = one.values(line)[0].abs()
        below = (values < 0.5 * values[0]).nonzero()
        widths.append(2 * float(steps[below[0, 0]]) if len(below) else math.nan)
    return np.array(widths)
