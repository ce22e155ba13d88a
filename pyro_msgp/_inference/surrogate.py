"""Coordinates in which explicit weights are nearly as easy to sample as collapsed ones.

Once data pin a function down, its weights must follow every move of the centers and widths along a thin,
curved ridge, and NUTS crawls. So the likelihood is approximated by a Gaussian in the function's values,
exp(bᵀf − ½ fᵀdiag(h) f), under which the whitened weights have the posterior N(B⁻¹Ψb, B⁻¹) with
B = I + Ψ diag(h) Ψᵀ. The sampler moves ε, and the weights are that posterior's mean plus B^-½ ε.

This is a change of variables with its Jacobian. A poor approximation costs speed, never correctness.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._math.span import Span, solve_transposed
from .._pyro.layout import Layout
from .target import Target

_MAX_COUPLED = 50
_STEP = 1e-3


@dataclass(frozen=True)
class Surrogate:
    layout: Layout
    rows: Tensor
    precision: Tensor
    """h, for each row."""
    shift: Tensor
    """b, for each row."""
    coupled: Tensor
    """Positions of the model's other latent numbers, such as an intercept, which b follows linearly."""
    coupling: Tensor

    def transform(self, z: Tensor, span: Span, free: Tensor) -> tuple[Tensor, Tensor]:
        """The whitened weights for ε = ``free``, and the log Jacobian."""
        features = self.layout.features(span, self.rows)
        factor = torch.linalg.cholesky(
            (features * self.precision) @ features.mT + torch.diag(z.new_ones(len(free)))
        )
        pull = features @ self.shift_at(z)
        half = torch.linalg.solve_triangular(factor, pull[:, None], upper=False)[:, 0]
        return solve_transposed(factor, half + free).to(free), -factor.diagonal().log().sum()

    def shift_at(self, z: Tensor) -> Tensor:
        return self.shift + self.coupling @ z[self.coupled]


def fit_surrogates(target: Target, z: Tensor) -> dict[str, Surrogate]:
    """A surrogate, expanded around ``z``, for each function with whitened weights, by the name of their site."""
    values = target.values(z)
    plain = target.with_surrogates({})
    z = plain.pack(values)
    surrogates = {}
    for layout in target.layouts:
        name = f"{layout.prefix}white_weights"
        if name in values and values[name].ndim == 1 and (surrogate := _fit(plain, z, layout, values[name])):
            surrogates[name] = surrogate
    return surrogates


def _fit(target: Target, z: Tensor, layout: Layout, white: Tensor) -> Surrogate | None:
    seen = target.slopes(z, layout)
    if seen is None:
        return None
    span, rows, slope = seen
    if layout.zero_mean_over is not None and torch.equal(rows, layout.zero_mean_over):
        rows = layout.zero_mean_over  # The basis is then evaluated once for both.
    f = white.double() @ layout.features(span, rows)

    def change(z: Tensor, nudge: float, step: float) -> Tensor:
        moved = target.slopes(z, layout, nudge)
        return ((moved[2] - slope) / step).nan_to_num(0, 0, 0) if moved else torch.zeros_like(slope)

    # One difference gives every row's curvature, if each row has a likelihood term of its own.
    step = _STEP * float(span.kernel.variance.sqrt().minimum(f.std(correction=0) + 1e-3))
    precision = (-change(z, step, step)).clamp(min=0)

    functions = tuple(site.name for each in target.layouts for site in each.sites.values())
    others = [block.part for name, block in target.blocks.items() if name not in functions]
    coupled = [k for part in others for k in range(part.start, part.stop)][:_MAX_COUPLED]
    axes = torch.zeros(len(coupled), len(z), dtype=z.dtype, device=z.device)
    axes[range(len(coupled)), coupled] = _STEP
    coupling = torch.stack([slope, *(change(z + axis, 0.0, _STEP) for axis in axes)], 1)[:, 1:]
    positions = torch.tensor(coupled, dtype=torch.long, device=z.device)
    return Surrogate(layout, rows, precision, slope + precision * f - coupling @ z[positions], positions, coupling)
