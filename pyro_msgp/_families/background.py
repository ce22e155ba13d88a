"""The kernel that a default fit gives its background.

Measured inputs are often skewed, and often act one at a time. So besides a radial Matérn kernel it has a smooth
monotone warp of each input, and an effect of each input alone. The data decide how much of either there is.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._core.parameter import Parameter
from .._core.units import IGNORED, idle_columns, spread
from .._rkhs.basis import LOG_FLOOR
from .._rkhs.kernel import Kernel
from .._runtime.background import GROWTH_REACH, HARMONICS, SAME

KNOTS = 16

_OWN = (
    Parameter("warp", ("feature",)),
    Parameter("slant"),
    Parameter("effect", ("feature",), y_power=2),
    Parameter("nugget", y_power=2),
    Parameter("blank", ("feature",), y_power=2),
    Parameter("wide_variance", y_power=2),
    Parameter("wide_ratio"),
    Parameter("trend", y_power=2),
    Parameter("growth"),
    Parameter("periods", ("season",)),
    Parameter("seasons", ("season",), y_power=2),
    Parameter("season_widths", ("season",)),
    Parameter("memory"),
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
        time_column: For a series, the input that is its time; else None. The rest are only for a series, and
            measure time in that input's ``unit``, which is about its standard deviation.
        trend: The prior variance of the slope of a line.
        growth: The rate at which the whole function grows in size, seasons and all.
        periods, seasons, season_widths: (s,). Each season's period, its variance, and the lengthscale of its
            periodic kernel.
        memory: The time in which a season's pattern changes.
    """

    parameters = (*Kernel.parameters, *_OWN)
    warp: Tensor
    slant: Tensor
    effect: Tensor
    nugget: Tensor
    blank: Tensor
    wide_variance: Tensor
    wide_ratio: Tensor
    trend: Tensor
    growth: Tensor
    periods: Tensor
    seasons: Tensor
    season_widths: Tensor
    memory: Tensor
    time_column: int | None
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
        values |= dict.fromkeys(("periods", "seasons", "season_widths"), unit[:0])
        values |= dict.fromkeys(("slant", "nugget", "wide_variance", "trend", "growth"), 0 * unit[0])
        kernel = cls(unit, wide_ratio=1.0, memory=1.0, **values)
        return kernel.with_values(nu=1.5, numeric_columns=numbers, has_curves=has_curves, time_column=None)

    def __repr__(self) -> str:
        shown = {p.name: getattr(self, p.name).tolist() for p in self.parameters if p.shown} | {"nu": self.nu}
        return f"BackgroundKernel({', '.join(f'{name}={value}' for name, value in shown.items())})"

    @property
    def has_effect(self) -> Tensor:
        return self.unit.new_tensor(
            [self.has_curves or j not in self.numeric_columns for j in range(len(self.unit))]
        )

    def embed_rows(self, x: Tensor) -> Tensor:
        """The d coordinates in which the kernel is isotropic, the features of the effects, and for a series the
        time and its size."""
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
        if (j := self.time_column) is not None:
            time = (x[..., j, None] - self.knots[KNOTS // 2, j]) / self.unit[j]
            size = (self.growth * time * (1 + (time / GROWTH_REACH).square()).rsqrt()).exp()
            parts += [self.trend.sqrt() * torch.cat([time, torch.ones_like(time)], -1), time, size]
        return torch.cat(parts, -1)

    def neighbor_coordinates(self, embedded: Tensor) -> Tensor:
        return embedded[..., : len(self.unit)]

    def between_embedded(self, one: Tensor, other: Tensor) -> Tensor:
        a, b = self.neighbor_coordinates(one), self.neighbor_coordinates(other)
        has_nugget = bool(self.nugget > 0 or self.blank.any())
        wide = (self.wide_variance, self.wide_ratio) if self.wide_variance > 0 else (None, None)
        covariance, same = _Fields.apply(a, b, self.variance, *wide, self.nu, has_nugget)
        if has_nugget:
            covariance = covariance + self.nugget_at(one)[..., None] * same
        if (effects := self._effects(one)).shape[-1]:
            covariance = covariance + effects @ self._effects(other).mT
        if self.time_column is None:
            return covariance
        gap = one[..., :, None, -2] - other[..., None, :, -2]
        for period, season, width in zip(self.periods, self.seasons, self.season_widths, strict=True):
            phase = (math.pi / period * gap).sin() / width
            covariance = covariance + season * (-gap.abs() / self.memory - 2 * phase.square()).exp()
        return one[..., :, None, -1] * covariance * other[..., None, :, -1]

    def _effects(self, embedded: Tensor) -> Tensor:
        return embedded[..., len(self.unit) : None if self.time_column is None else -2]

    def nugget_at(self, embedded: Tensor) -> Tensor:
        levels = [j for j in range(len(self.unit)) if j not in self.numeric_columns]
        # The first features of the effects are the indicators, times the root of their variance.
        features = embedded[..., len(self.unit) : len(self.unit) + len(levels)]
        return self.nugget + features @ (self.blank[levels] / self.effect[levels].sqrt())

    def _covariance(self, x: Tensor, other: Tensor) -> Tensor:
        return self.between_embedded(self.embed_rows(x.to(self.unit)), self.embed_rows(other.to(self.unit))).to(x)

    def variance_at(self, x: Tensor) -> Tensor:
        embedded = self.embed_rows(x)
        fields = self.variance + self.wide_variance + self.seasons.sum() + self.nugget_at(embedded)
        variance = fields + self._effects(embedded).square().sum(-1)
        return variance if self.time_column is None else variance * embedded[..., -1].square()


class _Fields(torch.autograd.Function):
    """The Matérn kernel plus the wide one, between coordinates (..., n, d) and (..., n′, d); and which are equal.

    It is most of a fit's work. In place, and with its gradient written out, it takes a third of autograd's time.
    """

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, variance: Tensor, wide: Any, ratio: Any, nu: float, wants_same: bool
    ) -> tuple[Tensor, Tensor | None]:
        distances = _distances(a, b)
        same = None
        if wants_same:
            norms = a.square().sum(-1)[..., None] + b.square().sum(-1)[..., None, :]
            same = distances.square() <= SAME * (norms + 1)
        if nu == math.inf:
            scaled = distances
            decay = correlation = distances.square().mul_(-0.5).clamp_(min=LOG_FLOOR).exp_()
        else:
            scaled = distances * math.sqrt(2 * nu)
            decay = correlation = scaled.neg().clamp_(min=LOG_FLOOR).exp_()
            if nu > 1:
                correlation = (scaled + 1).addcmul_(scaled, scaled, value=(nu > 2) / 3).mul_(decay)
        covariance, of_wide = correlation * variance, None
        if wide is not None:
            of_wide = (distances / -ratio).clamp_(min=LOG_FLOOR).exp_()
            covariance.addcmul_(of_wide, wide)
        ctx.save_for_backward(a, b, variance, wide, ratio, distances, scaled, decay, correlation, of_wide)
        ctx.nu = nu
        return covariance, same

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: object) -> tuple[Tensor | None, ...]:
        (a, b, variance, wide, ratio, distances, scaled, decay, correlation, of_wide), nu = (
            ctx.saved_tensors,
            ctx.nu,
        )
        grad, in_wide, in_ratio = grad.contiguous(), None, None
        # The kernel's slope in the distance, over the distance and with the sign changed.
        slope = grad * decay
        if nu == 0.5:
            slope.div_(distances).nan_to_num_(0, 0, 0)
        elif nu == 2.5:
            slope.addcmul_(slope, scaled)
        slope.mul_(variance * {1.5: 3, 2.5: 5 / 3}.get(nu, 1))
        if wide is not None:
            weighted = grad * of_wide
            in_wide, in_ratio = weighted.sum(), wide / ratio**2 * (weighted.flatten() @ distances.flatten())
            slope.addcmul_(weighted.div_(distances).nan_to_num_(0, 0, 0), wide / ratio)
        in_a = (slope @ b - a * slope.sum(-1)[..., None]).sum_to_size(a.shape)
        in_b = (slope.mT @ a - b * slope.sum(-2)[..., None]).sum_to_size(b.shape)
        return in_a, in_b, grad.flatten() @ correlation.flatten(), in_wide, in_ratio, None, None


def _distances(a: Tensor, b: Tensor) -> Tensor:
    """By a matrix product, except for pairs that would lose six digits to cancellation.

    The root would turn rounding of 10⁻¹⁶ into 10⁻⁸, and a rough kernel's matrix would no longer be definite.
    """
    if a.shape[-1] <= 3:
        first, *others = (a[..., :, None, j] - b[..., None, :, j] for j in range(a.shape[-1]))
        squares = first.square_()
        for gap in others:
            squares.addcmul_(gap, gap)
        return squares.sqrt_()
    norms = a.square().sum(-1)[..., None] + b.square().sum(-1)[..., None, :]
    squares = ((-2 * a) @ b.mT).add_(norms)
    *batch, i, j = (squares < norms.mul_(1e-6)).nonzero(as_tuple=True)
    a, b = (each.expand(*squares.shape[:-2], -1, -1) for each in (a, b))
    return squares.index_put_((*batch, i, j), (a[(*batch, i)] - b[(*batch, j)]).square().sum(-1)).sqrt_()
