"""The curvature in the few parameters of a sum of kernels: for a quick optimizer, and for error bars.

The data know some of them a thousand times better than others, which L-BFGS takes a hundred iterations to learn.
With C = Q + noise, α = C⁻¹y and qᵢ = ∂C/∂zᵢ α, the average information ½ qᵢᵀC⁻¹qⱼ (Gilmour, Thompson and Cullis,
1995) says so at the price of one gradient.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import fft
from torch import Tensor

from .._core.dataset import Dataset
from .._density.density import Differentiated, LogDensity
from .._model.model import MultiscaleModel
from .._objectives.likelihoods import NOISE_STD
from .._predict.kernel_laplace import KernelLaplace
from .._rkhs.features import FeatureMap
from .curvature import Whitened
from .linearization import Linearization
from .optimize import lbfgs

_ROWS, _NUDGE = 4000, 1e-4
_BASIS_STEP = 0.3
"""What stands for the deviation of a parameter of the basis, in its standard units."""


@dataclass(frozen=True)
class Scoring:
    linear: Linearization

    @classmethod
    def of(cls, model: MultiscaleModel, data: Dataset, density: LogDensity) -> "Scoring | None":
        """None unless it is a sum with constant Gaussian noise, whose weights are integrated out."""
        suits = type(model) is MultiscaleModel and not model.function.family.is_single and not model.further
        scoring = cls(Linearization(model, data, density))
        return scoring if suits and model.is_gaussian and model.collapsed and len(scoring.axes) else None

    @cached_property
    def axes(self) -> Tensor:
        """(p, size): the directions in z of the parameters that are not the basis's."""
        density, basis = self.linear.density, self.linear.model.function.basis_sites
        places = [
            k
            for name, block in density.blocks.items()
            if name not in basis
            for k in range(block.part.start, block.part.stop)
        ]
        axes = density.start.new_zeros(len(places), len(density.start))
        axes[range(len(places)), places] = 1
        return axes

    @property
    def window(self) -> int:
        """The iterations over which progress shows. Soon after them, the curvature is found again."""
        return 10 if self.linear.model.function.n_basis_parameters else 3

    @property
    def reach(self) -> float:
        """A factor on the usual tolerance, which a basis's many parameters would make too loose."""
        return 0.2 if self.linear.model.function.n_basis_parameters else 5

    def root(self, z: Tensor) -> Tensor:
        """R (p, size), where RᵀR is the covariance of Laplace's approximation."""
        return torch.linalg.solve_triangular(torch.linalg.cholesky(self.precision(z)), self.axes, upper=False)

    def laplace(self, z: Tensor) -> KernelLaplace:
        """From 2p points that have that covariance. Each moves all the parameters a little, as a draw would."""
        model, root = self.linear.model, self.root(z)
        steps = root.new_tensor(fft.dct(np.eye(len(root)), 4, norm="ortho")) @ root * len(root) ** 0.5
        draws = []
        for point in (z, *(z + steps), *(z - steps)):
            # A kernel under which the model fails has no probability.
            with contextlib.suppress(torch.linalg.LinAlgError):
                draws.append(model.posterior_at(self.linear.data, self.linear.values(point))[0].draws)
        return KernelLaplace(
            model.function.family, {name: torch.cat([each[name] for each in draws]) for name in draws[0]}
        )

    def __call__(self, loss: Differentiated, start: Tensor, step: Callable[[], bool]) -> None:
        others = torch.diag(1 - self.axes.sum(0))[self.axes.sum(0) == 0]
        root, done = torch.cat([self.root(start), _BASIS_STEP * others]), []

        def enough() -> bool:
            done.append(step())
            return done[-1] or len(done) == self.window + 2

        every = torch.arange(len(start), device=start.device)
        lbfgs(Whitened(loss, start, every, root.mT), torch.zeros_like(start), enough)

    @torch.no_grad()
    def precision(self, z: Tensor) -> Tensor:
        model, data = self.linear.model, self.linear.data
        rows = data.few(_ROWS, 0, z.device)

        def at(point: Tensor) -> tuple[FeatureMap, Tensor]:
            values = self.linear.values(point)
            noise = values.get(NOISE_STD.name, model.other_sites[NOISE_STD.name].start).square()
            noise = noise + (0 if rows.known_std is None else rows.known_std.square())
            noise = (noise / (1 if rows.weight is None else rows.weight)).expand(len(rows))
            return model.function.family.feature_map(model.function.filled(values)), noise

        feature_map, noise = at(z)
        design = torch.cat(
            [feature_map.features(rows.X), model.intercept.std_or(1e-6 * model.size).expand(1, len(rows))]
        )
        factor = torch.linalg.cholesky((design / noise) @ design.mT + torch.diag(torch.ones_like(design[:, 0])))

        def solved(vectors: Tensor) -> Tensor:
            """C⁻¹, by Woodbury's identity."""
            return (vectors - torch.cholesky_solve(design @ (vectors / noise).mT, factor).mT @ design) / noise

        alpha = solved((rows.y - rows.y.mean())[None])[0]

        def times_alpha(point: Tensor) -> Tensor:
            feature_map, noise = at(point)
            values = feature_map.values(rows.X)
            return (
                torch.cholesky_solve(values @ alpha[:, None], feature_map.precision_tril)[:, 0] @ values
                + noise * alpha
            )

        q = torch.stack([times_alpha(z + nudge) for nudge in _NUDGE * self.axes])
        q = (q - times_alpha(z)) / _NUDGE
        information = 0.5 * data.count / len(rows) * q @ solved(q).mT
        values, vectors = torch.linalg.eigh(information + information.mT)
        return vectors * (values.clamp(min=0) / 2) @ vectors.mT + torch.diag(
            self.axes @ self.linear.prior_curvature
        )
