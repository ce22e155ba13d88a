"""The kernel that a default fit gives its background.

Measured inputs are often skewed, and often act one at a time. So besides a radial Matérn kernel it has a smooth
monotone warp of each input, and an effect of each input alone. The data decide how much of either there is.
"""

import math

import torch
from torch import Tensor

from .._core.parameter import Parameter
from .._core.units import IGNORED, idle_columns, spread
from .._rkhs.kernel import Kernel
from .._runtime.background import HARMONICS, SAME
from .radial import radial_correlation

KNOTS = 16

_OWN = (
    Parameter("warp", ("feature",)),
    Parameter("slant"),
    Parameter("effect", ("feature",), y_power=2),
    Parameter("nugget", y_power=2),
    Parameter("blank", ("feature",), y_power=2),
    Parameter("wide_variance", y_power=2),
    Parameter("wide_ratio"),
    Parameter("knots", ("knot", "feature"), x_power=1, location=True, shown=False),
    Parameter("steps", ("knot", "feature"), x_power=1, shown=False),
    Parameter("ends", ("end", "feature"), x_power=1, location=True, shown=False),
    Parameter("unit", ("feature",), x_power=1, shown=False),
)


class BackgroundKernel(Kernel):
    """variance · Matérn(distance between the warped rows) + the inputs' own effects + a nugget.

    Attributes:
        lengthscale, variance: (d,) and (), in your units.
        nu: The smoothness: 0.5, 1.5, 2.5, or inf for the Gaussian kernel.
        warp: (d,). At 0 an input is used as it is, and at 1 by its rank among the training rows.
        slant: For two inputs: the correlation of the ellipse on which the kernel is constant.
        effect: (d,). The prior variance of what each input adds by itself. The levels of a category share one,
            which pools them as a random effect does.
        nugget: The variance that only rows with equal inputs have in common.
        blank: (d,). What each indicator adds to that. Rows whose category is blank may be of any level, and so
            differ more among themselves.
        wide_variance, wide_ratio: Of a further, exponential kernel, whose lengthscales are so many times as long.
            Up to three inputs have one, since a field is often smooth nearby and yet correlated across wide gaps.
    """

    parameters = (*Kernel.parameters, *_OWN)
    warp: Tensor
    slant: Tensor
    effect: Tensor
    nugget: Tensor
    blank: Tensor
    wide_variance: Tensor
    wide_ratio: Tensor
    knots: Tensor
    steps: Tensor
    ends: Tensor
    unit: Tensor
    nu: float
    numeric_columns: list[int]
    """The inputs that are no levels of a category."""
    has_curves: bool
    """Whether those have effects."""

    @classmethod
    def for_rows(cls, X: Tensor, levels: list[int], has_curves: bool) -> "BackgroundKernel":
        """With all that the rows settle by themselves. ``levels`` are the indicator columns."""
        ordered, ends = X.sort(0).values, torch.stack([X.amin(0), X.amax(0)])
        knots = ordered[((torch.arange(KNOTS, device=X.device) + 0.5) / KNOTS * len(X)).long()]
        gaps, whole = knots.diff(dim=0), torch.where(ends[1] > ends[0], ends[1] - ends[0], 1.0)
        whole = torch.where(idle_columns(X), IGNORED * spread(X), whole)
        least = torch.where(gaps > 0, gaps, whole).amin(0)
        steps = 0.35 * (torch.cat([gaps[:1], gaps]) + torch.cat([gaps, gaps[-1:]])).maximum(least)
        # One far row must not set the scale of the others.
        unit = torch.where(knots[-1] > knots[0], X.std(0, correction=0).minimum(knots[-1] - knots[0]), whole / 2)
        unit[levels] = whole[levels]
        values = {"knots": knots, "steps": steps, "ends": ends, "unit": unit}
        values |= dict.fromkeys(("warp", "effect", "blank"), 0 * unit)
        numbers = [j for j in range(X.shape[1]) if j not in levels]
        return cls(unit, slant=0.0, nugget=0.0, wide_variance=0.0, wide_ratio=1.0, **values).with_values(
            nu=1.5, numeric_columns=numbers, has_curves=has_curves
        )

    def __repr__(self) -> str:
        shown = {p.name: getattr(self, p.name).tolist() for p in self.parameters if p.shown} | {"nu": self.nu}
        return f"BackgroundKernel({', '.join(f'{name}={value}' for name, value in shown.items())})"

    @property
    def has_effect(self) -> Tensor:
        return self.unit.new_tensor(
            [self.has_curves or j not in self.numeric_columns for j in range(len(self.unit))]
        )

    def embed_rows(self, x: Tensor) -> Tensor:
        """The d coordinates in which the kernel is isotropic, and then the features of the effects."""
        numbers, levels = self.numeric_columns, [j for j in range(x.shape[-1]) if j not in self.numeric_columns]
        numeric, unit = x[..., numbers], self.unit[numbers]
        plain = (numeric - self.knots[KNOTS // 2, numbers]) / unit
        rank = ((numeric[..., None, :] - self.knots[:, numbers]) / self.steps[:, numbers]).sigmoid().mean(-2)
        # Ranks end with the data, and distances must not.
        beyond = (
            (numeric - self.ends[1, numbers]).clamp(min=0) - (self.ends[0, numbers] - numeric).clamp(min=0)
        ) / unit
        warped = torch.lerp(plain, math.sqrt(12) * (rank - 0.5) + beyond, self.warp[numbers])
        indicators = (x[..., levels] - self.ends[0, levels]) / self.unit[levels]
        reach = self.lengthscale / self.unit
        z = torch.cat([warped / reach[numbers], indicators / reach[levels]], -1)
        if z.shape[-1] == 2:
            second = (z[..., 1] - self.slant * z[..., 0]) / (1 - self.slant.square()).sqrt()
            z = torch.stack([z[..., 0], second], -1)
        parts = [z, indicators * self.effect[levels].sqrt()]
        if self.has_curves:
            k = torch.arange(1, HARMONICS + 1, dtype=x.dtype, device=x.device)
            lines = [3 * each / (9 + each.square()).sqrt() for each in (plain, beyond)]
            curves = torch.cat([(math.pi * k * rank[..., None]).cos() / k, torch.stack(lines, -1) / 2], -1)
            parts.append((curves * self.effect[numbers, None].sqrt()).flatten(-2))
        return torch.cat(parts, -1)

    def neighbor_coordinates(self, embedded: Tensor) -> Tensor:
        return embedded[..., : len(self.unit)]

    def between_embedded(self, one: Tensor, other: Tensor) -> Tensor:
        d = len(self.unit)
        a, b = one[..., :d], other[..., :d]
        norms = a.square().sum(-1)[..., None] + b.square().sum(-1)[..., None, :]
        if d > 3:
            squares = (norms - (2 * a) @ b.mT).clamp(min=0)
            if self.nu == 0.5:
                squares = _with_exact_near_pairs(squares, norms, a, b)
        else:
            squares = sum((a[..., :, None, j] - b[..., None, :, j]).square() for j in range(d))  # type: ignore[assignment]
        same = squares.detach() <= SAME * (norms.detach() + 1)
        covariance = self.variance * radial_correlation(squares, self.nu)
        if self.wide_variance > 0:
            covariance = covariance + self.wide_variance * radial_correlation(
                squares / self.wide_ratio.square(), 0.5
            )
        if self.nugget > 0 or self.blank.any():
            covariance = covariance + self.nugget_at(one)[..., None] * same
        return covariance + one[..., d:] @ other[..., d:].mT if one.shape[-1] > d else covariance

    def nugget_at(self, embedded: Tensor) -> Tensor:
        levels = [j for j in range(len(self.unit)) if j not in self.numeric_columns]
        # The first features of the effects are the indicators, times the root of their variance.
        features = embedded[..., len(self.unit) : len(self.unit) + len(levels)]
        return self.nugget + features @ (self.blank[levels] / self.effect[levels].sqrt())

    def _covariance(self, x: Tensor, other: Tensor) -> Tensor:
        return self.between_embedded(self.embed_rows(x.to(self.unit)), self.embed_rows(other.to(self.unit))).to(x)

    def variance_at(self, x: Tensor) -> Tensor:
        embedded = self.embed_rows(x)
        effects = embedded[..., len(self.unit) :].square().sum(-1)
        return self.variance + self.wide_variance + self.nugget_at(embedded) + effects


def _with_exact_near_pairs(squares: Tensor, norms: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Squared distances, with those that have lost six digits to cancellation taken from differences.

    A rough kernel takes their root. That turns rounding of 10⁻¹⁶ into 10⁻⁸, and the matrix is no longer definite.
    """
    *batch, i, j = (squares.detach() < 1e-6 * norms.detach()).nonzero(as_tuple=True)
    a, b = (each.expand(*squares.shape[:-2], -1, -1) for each in (a, b))
    return squares.index_put((*batch, i, j), (a[(*batch, i)] - b[(*batch, j)]).square().sum(-1))
