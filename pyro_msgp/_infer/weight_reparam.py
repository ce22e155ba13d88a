"""Coordinates in which explicit weights are nearly as easy to sample as collapsed ones.

Once data pin a function down, its weights must follow every move of the centers and widths along a thin,
curved ridge, and NUTS crawls. So the likelihood is approximated by a Gaussian in the function's values,
exp(bᵀf − ½ fᵀdiag(h) f), under which the whitened weights have the posterior N(B⁻¹Ψb, B⁻¹) with
B = I + Ψ diag(h) Ψᵀ. The sampler moves ε, and the weights are that posterior's mean plus B^-½ ε.

This is a change of variables with its Jacobian. A poor approximation costs speed, never correctness.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._core.cells import some_rows
from .._core.dataset import Dataset
from .._core.parameter import Values
from .._density.density import LogDensity
from .._model.function_prior import FunctionPrior, pooled_white
from .._model.greedy import MANY_ROWS, greedy_basis, match_priors
from .._model.periods import likely_periods
from .._rkhs.features import COMMON_WEIGHTS, OUTPUT_SPREAD, WHITE_WEIGHTS, row_products, solve_transposed
from .._rkhs.kernel import LENGTHSCALE

_MAX_COUPLED = 50
_STEP = 1e-3
_FEW_ROWS = 1000
MANY_FOR_SAMPLING = 5000
"""From so many rows, NUTS takes plain widths and ``on_few_rows``. A draw of three bumps then took 7 gradients in
place of 16, and on 100,000 rows 11 in place of 92."""


@dataclass(frozen=True)
class WeightReparam:
    function: FunctionPrior
    rows: Tensor
    precision: Tensor
    """h, for each row: (n,), or (k, n) for k outputs."""
    shift: Tensor
    """b, for each row."""
    coupled: Tensor
    """Positions of the model's other latent numbers, such as an intercept, which b follows linearly."""
    coupling: Tensor
    slope: Tensor
    """The part of b that is the log likelihood's slope where it was fitted."""
    own_rows: Tensor | None = None
    """(k, few). Where each output has its own rows, as subjects do: those, padded with some that say nothing."""
    is_common: bool = False
    """Whether it is for the common weights of pooled outputs, whose own are then integrated out."""

    def __call__(self, z: Tensor, free: Tensor) -> tuple[Tensor, Tensor]:
        """The whitened weights for ε = ``free``, and the log Jacobian."""
        features = self.function.design(self.function.current_features(), self.rows)
        information, pull = self._sums(features, self.shift_at(z))
        identity = torch.diag(z.new_ones(len(features)))
        if self.function.is_pooled:
            drawn = self.function.current_pooling()
            spread = drawn[OUTPUT_SPREAD.name]
            if self.is_common:
                of_each_output = torch.linalg.cholesky(spread.square() * information + identity)
                shares = torch.cholesky_solve(torch.cat([information, pull[..., None]], -1), of_each_output).sum(0)
                information, pull = 0.5 * (shares[:, :-1] + shares[:, :-1].mT), shares[:, -1]
            else:
                information, pull = (
                    spread.square() * information,
                    spread * (pull - information @ drawn[COMMON_WEIGHTS.name]),
                )

        factor = torch.linalg.cholesky(information + identity)
        half = torch.linalg.solve_triangular(factor, pull[..., None], upper=False)[..., 0]
        return solve_transposed(factor, half + free).to(free), -factor.diagonal(dim1=-2, dim2=-1).log().sum()

    def _sums(self, features: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
        """Ψ diag(h) Ψᵀ and Ψb."""
        if self.own_rows is None:
            return row_products(features * self.precision.sqrt()[..., None, :]), shift @ features.mT
        features, outputs = (
            features[:, self.own_rows].transpose(0, 1),
            torch.arange(len(shift), device=shift.device)[:, None],
        )
        precision, shift = self.precision[outputs, self.own_rows], shift[outputs, self.own_rows]
        return row_products(features * precision.sqrt()[:, None]), (features * shift[:, None]).sum(-1)

    def thinned(self, count: int) -> "WeightReparam":
        """On so many of its rows, for minibatches. Their targets are the fitted values, which have no noise."""
        if len(self.rows) <= count or self.own_rows is not None:
            return self
        kept, scale = some_rows(self.rows, count), len(self.rows) / count
        return replace(
            self,
            rows=self.rows[kept],
            precision=scale * self.precision[..., kept],
            shift=scale * (self.shift - self.slope)[..., kept],
            coupling=scale * self.coupling[..., kept, :],
        )

    def shift_at(self, z: Tensor) -> Tensor:
        return self.shift + self.coupling @ z[self.coupled]

    def proposed_start(self, z: Tensor, seed: int) -> Values:
        """Periods and a greedy basis for the function, from this stand-in for its data."""
        function = self.function
        if function.n_outputs or not self.precision.any():
            return {}
        # A row with next to no curvature would get a wild target.
        precision = self.precision.clamp(min=0.05 * self.precision.mean())
        data = Dataset(self.rows, self.shift_at(z) / precision, weight=precision).few(
            MANY_ROWS, seed, function.device
        )
        start = likely_periods(function, data, seed)
        if (part := function.sole_part) and part.may_place_centers:
            lengthscale = function.sites[LENGTHSCALE.name]
            shorter = {LENGTHSCALE.name: (0.3 if lengthscale.is_latent else 1) * lengthscale.start.double()}
            kernel = function.family.kernel_at(start | shorter)
            start |= match_priors(part, greedy_basis(part, data, kernel, seed))
        start = {key: value.to(function.dtype) for key, value in start.items()}
        return {function.prefix + key: value for key, value in start.items() if function.sites[key].accepts(value)}


def on_few_rows(density: LogDensity) -> LogDensity:
    """The same density, with coordinates for the weights that do not read every row."""
    reparams = {
        name: each.thinned(_FEW_ROWS) if isinstance(each, WeightReparam) else each
        for name, each in density.reparams.items()
    }
    return replace(density, reparams=reparams)


def fit_reparams(density: LogDensity, z: Tensor, functions: Sequence[FunctionPrior]) -> dict[str, WeightReparam]:
    """One for each function with whitened weights, expanded around ``z``, by the name of their site."""
    names = {function.prefix + WHITE_WEIGHTS.name: function for function in functions}
    names = {
        name: function
        for name, function in names.items()
        if name in density.blocks and density.blocks[name].shape == function.weight_shape
    }
    if not names:
        return {}
    values, plain = density.values(z), replace(density, reparams={}, jacobian=False)
    z = plain.pack(values)
    reparams = {}
    for name, function in names.items():
        seen_here = {
            key.removeprefix(function.prefix): value
            for key, value in values.items()
            if key.startswith(function.prefix)
        }
        white = pooled_white(function.filled(seen_here)) if function.is_pooled else values[name]
        if reparam := _fit(plain, z, function, white):
            reparams[name] = reparam
            if (common := function.prefix + COMMON_WEIGHTS.name) in density.blocks:
                reparams[common] = replace(reparam, is_common=True)
    return reparams


def _fit(density: LogDensity, z: Tensor, function: FunctionPrior, white: Tensor) -> WeightReparam | None:
    seen = density.slopes(z, function)
    if seen is None:
        return None
    feature_map, rows, slope = seen
    if function.zero_mean_over is not None and torch.equal(rows, function.zero_mean_over):
        rows = function.zero_mean_over  # The basis is then evaluated once for both.
    f = white.double() @ function.design(feature_map, rows)

    def change(z: Tensor, nudge: float, step: float) -> Tensor:
        moved = density.slopes(z, function, nudge)
        return ((moved[2] - slope) / step).nan_to_num(0, 0, 0) if moved else torch.zeros_like(slope)

    # One difference gives every row's curvature, if each row has a likelihood term of its own.
    step = _STEP * float(feature_map.kernel.variance.sqrt().minimum(f.std(correction=0) + 1e-3))
    precision = (-change(z, step, step)).clamp(min=0)

    functions = [each.prefix + key for each in density.functions for key in each.sites]
    others = [block.part for name, block in density.blocks.items() if name not in functions]
    coupled = [k for part in others for k in range(part.start, part.stop)][:_MAX_COUPLED]
    axes = torch.zeros(len(coupled), len(z), dtype=z.dtype, device=z.device)
    axes[range(len(coupled)), coupled] = _STEP
    coupling = torch.stack([slope, *(change(z + axis, 0.0, _STEP) for axis in axes)], -1)[..., 1:]
    positions = torch.tensor(coupled, dtype=torch.long, device=z.device)
    shift, own_rows = slope + precision * f - coupling @ z[positions], None
    matters = (precision != 0) | (shift != 0)
    if function.n_outputs and 0 < 2 * (most := int(matters.sum(1).max())) <= len(rows):
        own_rows = matters.to(shift).topk(most).indices
    return WeightReparam(function, rows, precision, shift, positions, coupling, slope, own_rows)
