"""The background alone, which is kriging: the fit of its kernel, and its posterior beside any bases."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.parameter import Scales, Values
from .._core.sites import make_site
from .._density.density import differentiate
from .._families.background import BackgroundKernel
from .._infer.jump.bases import Vector
from .._infer.optimize import descend
from .._model.auto_prior import MAX_INPUTS
from .._objectives.kriging import Rows, compact_blocks, in_parts, log_conditionals, log_evidence
from .._objectives.likelihoods import NOISE_STD
from .._predict.background import FIT_NEIGHBORS, MOST_EXACT, Background, neighbors_for
from .._predict.posterior import Posterior
from .._report.findings import Remedies, in_misfit
from .._report.result import Result
from .._rkhs.basis import CENTERS
from .._rkhs.family import Family
from .._rkhs.features import INTERCEPT, WEIGHTS, solve_transposed
from .._rkhs.kernel import LENGTHSCALE, VARIANCE, Kernel
from .._runtime.diagnosis import judge_optimizer
from .task import Task, Trial

_BLOCK = 800
"""More places than this are cut into blocks for the fit of the kernel, as if those were independent."""

_SPREAD = 100
"""One further block has so many places from all over, since the others cannot see what changes slowly. Without it,
the far band of 1,703 weeks of CO2 is 0.3 times as wide as from one block of all; with 100 or 300, 0.95 times."""

_TERMS = 3000
"""By neighbors, each place has a term of its own, and so many of those are enough to fit a kernel."""

_PRIOR_ROWS = 10
"""Few left-out errors say little of the error bars, so the model's own variance counts as so many more."""
_TOL, _TOL_EACH = 0.5, 0.002
"""The nats that five iterations must gain: at least, and for each term. Less moves the error by 0.2% at most."""


class _Normal(NamedTuple):
    """The prior of a free number."""

    median: float
    std: float


# Of each input. The first and the last lie so far around their mean over the inputs.
_REACH = _Normal(0.0, 1.5)
"""The log lengthscale, in the input's own spread."""
_WARP = _Normal(-1.0, 2.0)
"""The log odds of the warp."""
_EFFECT = _Normal(-5.0, 2.0)
"""The log variance of the input's own effect, as a share of that of y, as are the variances below."""
_MEAN_STD = 2.5
"""Of those two means."""
_SHORTER = 2.5
"""How far below its median the log lengthscale of the second start lies."""


class _Shared(NamedTuple):
    """Of the whole kernel: logarithms, and the inverse hyperbolic tangent of the slant."""

    signal: _Normal = _Normal(0.0, 2.0)
    slant: _Normal = _Normal(0.0, 0.5)
    nugget: _Normal = _Normal(-3.0, 3.0)
    wide_variance: _Normal = _Normal(-1.0, 3.0)
    wide_ratio: _Normal = _Normal(2.0, 2.0)
    blank: _Normal = _Normal(-3.0, 3.0)


_SHARED = _Shared()
_GROUPS = _Normal(-2.0, 2.0)
"""The log variance of what the rows of a group have in common."""


@dataclass(frozen=True)
class _OwnKernel:
    """The free numbers of a ``BackgroundKernel``. The levels of a category count as one input."""

    base: BackgroundKernel
    size: Tensor
    source: Tensor
    """(d,): the input that each column belongs to."""
    has_nugget: bool
    is_wide: bool
    blanks: Tensor
    """See ``Task.blanks``."""

    @property
    def n_inputs(self) -> int:
        return int(self.source.max()) + 1

    @property
    def start(self) -> Tensor:
        """The medians of the priors."""
        d = self.n_inputs
        # Distances grow as √d. One or two inputs can show finer detail than their spread.
        reach = _REACH.median + 0.5 * math.log(d) - (1.0 if d <= 2 else 0.0)
        by_input = [reach] * d + [_WARP.median] * d + [_EFFECT.median] * d
        return self.size.new_tensor(by_input + [prior.median for prior in _SHARED])

    def shorter(self, z: Tensor) -> Tensor:
        return torch.cat([z[: self.n_inputs] - _SHORTER, z[self.n_inputs :]])

    def kernel(self, z: Tensor) -> Kernel:
        reach, warp, effect = z[: 3 * self.n_inputs].view(3, -1)[:, self.source]
        variance, slant, nugget, wide, ratio, blank = z[3 * self.n_inputs :]
        scale = self.size.square()
        return self.base.with_values(
            lengthscale=self.base.unit * reach.exp(),
            warp=warp.sigmoid(),
            effect=scale * effect.exp() * self.base.has_effect,
            variance=scale * variance.exp(),
            slant=0.99 * slant.tanh() * (len(self.source) == 2),
            nugget=scale * (nugget.exp() * self.has_nugget + blank.exp() * self.blanks[-1]),
            blank=scale * blank.exp() * self.blanks[:-1],
            wide_variance=scale * wide.exp() * self.is_wide,
            wide_ratio=1 + ratio.exp(),
        )

    def log_prior(self, z: Tensor) -> Tensor:
        """Lengthscales lie around a common one, and so do effects. Few rows then leave them alike."""
        white = z - self.start
        reach, warp, effect = white[: 3 * self.n_inputs].view(3, -1)
        rest = white[3 * self.n_inputs :] / z.new_tensor([prior.std for prior in _SHARED])
        spreads = torch.cat(
            [(reach - reach.mean()) / _REACH.std, (effect - effect.mean()) / _EFFECT.std, warp / _WARP.std]
        )
        return -0.5 * (
            torch.cat([spreads, rest]).square().sum() + (reach.mean() ** 2 + effect.mean() ** 2) / _MEAN_STD**2
        )


@dataclass(frozen=True)
class _GivenKernel:
    """The same for a user's kernel, under the default priors of its parameters."""

    base: Kernel
    vector: Vector
    start: Tensor

    def kernel(self, z: Tensor) -> Kernel:
        return self.base.with_values(**self.vector.values(z))

    def log_prior(self, z: Tensor) -> Tensor:
        return self.vector.log_prior(z, {})


@dataclass(frozen=True)
class BackgroundFit:
    """Its vector has the kernel's numbers, the log of the groups' variance, and the noise's."""

    task: Task
    form: _OwnKernel | _GivenKernel
    z: Tensor
    explained: Tensor
    """What the intercept and the bases make of each row. The kernel is fitted to the rest."""
    excess: Tensor
    """What each row has of noise variance beyond the others, if it is an outlier."""
    family: Family
    basis: Values = field(default_factory=dict)
    """The values of any bases, as their family takes them."""
    weights: Tensor | None = None
    """Theirs, if those are held."""
    losses: tuple[float, ...] = ()
    converged: bool = True
    twin: "BackgroundFit | None" = None
    """One that differs only in its bases, and has done the work on the background already."""

    @classmethod
    def first(cls, task: Task) -> "BackgroundFit":
        places, model = task.places, task.model
        y, X = places.data.y, places.X
        if task.kernel is None:
            source = torch.arange(X.shape[1], device=X.device)
            for columns in task.levels:
                source[list(columns)] = columns[0]
            levels, source = [j for columns in task.levels for j in columns], source.unique(return_inverse=True)[1]
            # By neighbors, an effect of one input would be seen only near each row.
            base = BackgroundKernel.for_rows(X, levels, has_curves=int(source.max()) > 0 and len(X) <= MOST_EXACT)
            form: _OwnKernel | _GivenKernel = _OwnKernel(
                base,
                model.size,
                source,
                places.has_copies,
                X.shape[1] <= MAX_INPUTS,
                task.blanks,
            )
        else:
            given = {name: value.detach().to(X) for name, value in task.kernel.get_params().items()}
            spread, declared = model.function.spread, task.kernel.declared_parameters()
            sites = {
                p.name: make_site(p, None, Scales(spread, spread, model.size, given[p.name]))
                for p in declared
                # One of our own has been fitted already.
                if p.shown and (p.positive or p.prior) and not isinstance(task.kernel, BackgroundKernel)
            }
            vector = Vector(sites)
            form = _GivenKernel(task.kernel.with_values(**given), vector, X.new_zeros(vector.size))
        z = torch.cat([form.start, X.new_tensor([_GROUPS.median]), X.new_zeros(_noise(task).size)])
        level, std = model.intercept.prior
        fit = cls(
            task,
            form,
            z,
            torch.zeros_like(y) + (level if std is None else y.mean()),
            torch.zeros_like(y),
            model.function.family,
        )
        return (
            fit
            if model.is_plain
            else replace(fit, explained=fit.posterior.without_background.latent(places.data.X))
        )

    @property
    def kernel(self) -> Kernel:
        return self.form.kernel(self.z[: len(self.form.start)])

    @property
    def noise_std(self) -> Tensor:
        return self._noise_std(self.z)

    def with_smoothness(self, nu: float) -> "BackgroundFit":
        return replace(self, form=replace(self.form, base=self.form.base.with_values(nu=nu)))  # type: ignore[arg-type]

    def with_held_bases(self, family: Family, basis: Values, weights: Tensor) -> "BackgroundFit":
        return replace(self, family=family, basis=basis, weights=weights, twin=self)

    def fitted(self, afresh: bool = False) -> "BackgroundFit":
        """With the kernel and the noise at their mode. With ``afresh``, a short lengthscale is tried too.

        Which rows are neighbors depends on the kernel, so those are found twice.
        """
        search, fit, n = self.task.search, self, len(self.form.start)
        for again in range(2 if afresh and len(self.task.places) > _BLOCK else 1):
            objective, starts = fit._objective(), [fit.z]
            if afresh and not again and isinstance(self.form, _OwnKernel) and self.form.n_inputs <= MAX_INPUTS:
                # From a long lengthscale, fine detail passes for noise. Among more inputs, no data have shown any.
                starts.append(torch.cat([self.form.shorter(fit.z[:n]), fit.z[n:]]))

            def report(loss: float, z: Tensor, fit: BackgroundFit = fit) -> bool:
                return search.monitor.step(loss, lambda: replace(fit, z=z).posterior.draw(0))

            descent = descend(
                objective,
                starts,
                search.max_iter,
                max(_TOL, _TOL_EACH * min(len(self.task.places), _TERMS)),
                report,
            )
            fit = replace(
                fit,
                twin=None,
                z=descent.point,
                losses=(*fit.losses, *descent.losses[1:]),
                converged=descent.converged,
            )
        return fit

    def _noise_std(self, z: Tensor) -> Tensor:
        values = _noise(self.task).values(z[len(self.form.start) + 1 :])
        return values.get(NOISE_STD.name, self.task.model.other_sites[NOISE_STD.name].start)

    def _rows(self, z: Tensor) -> tuple[Rows, Tensor, Tensor]:
        """The places, what is left of their targets, and the log density of each one's rows around that."""
        places, n = self.task.places, len(self.form.start)
        values, noise, within = places.pooled(
            places.data.y - self.explained, self._noise_std(z) ** 2 + self.excess
        )
        shared = 0.0 if places.groups is None else self.task.model.size**2 * z[n].exp()
        return Rows(self.form.kernel(z[:n]), places.X, noise, places.groups, shared), values, within

    def _objective(self) -> Callable[[Tensor], tuple[float, Tensor]]:
        """The log posterior of the vector, with its gradient."""
        now, n, level = self._rows(self.z)[0], len(self.form.start), 4 * float(self.task.model.size) ** 2
        if len(now) <= MOST_EXACT:
            blocks = compact_blocks(now.kernel.neighbor_coordinates(now.embedded), _BLOCK)
            used = counted = torch.arange(len(now), device=self.z.device)
            if len(blocks) > 1:
                blocks.append(used[:_SPREAD])
        else:
            # Early rows lie far apart, and are the only ones that tell of long distances, so a third are spread
            # over the logarithm of their number.
            counts = np.geomspace(1, len(now) - 1, _TERMS // 3), np.linspace(1, len(now) - 1, 2 * _TERMS // 3)
            counted = torch.from_numpy(np.unique(np.concatenate(counts).astype(int))).to(self.z.device)
            terms = now.with_earlier(counted, FIT_NEIGHBORS)
            used = terms[terms >= 0].unique()
            blocks = list(in_parts(torch.where(terms < 0, -1, torch.searchsorted(used, terms))))

        def log_posterior(z: Tensor) -> Tensor:
            rows, values, within = self._rows(z)
            groups = None if rows.groups is None else rows.groups[used]
            rows, values = replace(rows, X=rows.X[used], noise=rows.noise[used], groups=groups), values[used]
            terms = (
                log_evidence(rows, values, block, level)
                if block.ndim == 1
                else log_conditionals(rows, values, block)
                for block in blocks
            )
            prior = (
                self.form.log_prior(z[:n])
                - ((z[n] - _GROUPS.median) / _GROUPS.std) ** 2 / 2
                + _noise(self.task).log_prior(z[n + 1 :], {})
            )
            return sum(terms, within[counted].sum() + prior)

        return lambda z: differentiate(log_posterior, z)

    @cached_property
    def background(self) -> Background:
        """Its residuals are the places' targets."""
        if self.twin is not None:
            return self.twin.background
        rows, values, _ = replace(self, explained=0 * self.explained)._rows(self.z)
        return Background(
            rows.kernel, rows.X, values, rows.noise, rows.groups, rows.shared, neighbors_for(len(rows))
        )

    def draw(self, basis: Values) -> Values:
        """The bases' values, without their weights. With none, it has the background's scales."""
        function, kernel = self.task.model.function, self.kernel
        values = function.filled({})
        values |= function.family.report(values)
        # A trend's values have a prefix, and stay as they are.
        trend = {name: value for name, value in values.items() if "." in name}
        shown = {
            name: value
            for name, value in values.items()
            if function.family.parameters[name].shown and "." not in name
        }
        shown = function.parts[0].family.select(shown, [])
        if LENGTHSCALE.name in kernel.get_params():
            shown |= {
                LENGTHSCALE.name: kernel.lengthscale.expand(function.n_features),
                VARIANCE.name: kernel.variance,
            }
        whole = trend | shown | basis
        return whole | self.family.report(whole) | {NOISE_STD.name: self.noise_std}

    @cached_property
    def conditioned(self) -> tuple[Posterior, float]:
        """The joint posterior of the weights, the intercept and the background; and the log evidence."""
        model, background, draw = self.task.model, self.background, self.draw(self.basis)
        feature_map, (level, std) = self.family.feature_map(draw), model.intercept.prior
        design, root = feature_map.values(background.X), feature_map.precision_tril
        m, left = len(root), background.residuals - level
        if std is not None:
            design, root = torch.cat([design, torch.ones_like(left)[None]]), torch.block_diag(root, 1 / std)
        features = background.whiten(torch.linalg.solve_triangular(root, design, upper=False))
        if std is not None and background.n_neighbors is not None:
            # Near neighbors would each count the little that they know of the level as new. On a map of 10⁵
            # temperatures, that put it six standard deviations above their mean.
            features[-1, MOST_EXACT:] = 0
        white = background.whiten(left[None])[0]
        factor = torch.linalg.cholesky(features @ features.mT + torch.diag(left.new_ones(len(root))))
        half = torch.linalg.solve_triangular(factor, (features @ white)[:, None], upper=False)[:, 0]
        tril = root @ factor
        mean = solve_transposed(tril, half)
        if self.weights is not None:
            # The intercept follows its posterior given those.
            mean[m:] -= ((tril[m:] @ tril[:m].mT) @ (self.weights - mean[:m])) / tril[m:].square().sum(1)
            mean[:m] = self.weights
        draw |= {WEIGHTS.name: mean[:m], INTERCEPT.name: level + mean[m:].sum()}
        posterior = model.with_likelihood(
            Posterior(
                self.family,
                {k: v[None] for k, v in draw.items()},
                model.function.feature_names,
                model.function.spread,
            )
        )
        posterior = replace(posterior, precision_tril=tril, background=background.leaving(left - mean @ design))
        noise_root = background.factor
        log_root = (
            noise_root.diagonal().log().sum()
            if isinstance(noise_root, Tensor)
            else -noise_root.entries[:, -1].log().sum()
        )
        log_evidence = 0.5 * (half @ half - white @ white) - factor.diagonal().log().sum() - log_root
        return posterior, float(log_evidence + self._rows(self.z)[2].sum())

    @property
    def posterior(self) -> Posterior:
        return self.conditioned[0]

    @cached_property
    def left_out(self) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        return self.twin.left_out if self.twin else self.background.left_out(self.task.scored)

    def trial(self, name: str, errors: Tensor | None = None) -> Trial:
        """The default ``errors`` leave each place out of the background, and grow with the bases' parameters."""
        (to_errors, variance), n = self.left_out, len(self.task.places)
        m = len(self.basis.get(CENTERS.name, ()))
        n_numbers = m * (1 + 2 * self.task.places.X.shape[1])
        if errors is None:
            # Without the joint posterior, which by neighbors takes all rows.
            left = self.posterior.background.residuals if m else self._rows(self.z)[1]  # type: ignore[union-attr]
            errors = to_errors(left) * math.sqrt(1 + 2 * n_numbers / n)
        size = n_numbers + n * float((1 - self.background.noise[self.task.scored] / variance).mean())
        return Trial(name, errors, variance, m, size, lambda: self._finished(errors, variance), self)

    def _finished(self, errors: Tensor, variance: Tensor) -> Result:
        """With error bars that are scaled to the left-out errors."""
        (posterior, log_evidence), places, scored = self.conditioned, self.task.places, self.task.scored
        known = errors.isfinite() & (places.total(self.excess)[scored] == 0)
        z, count = (errors / variance.sqrt())[known], int(known.sum())
        scale = (float(z.square().sum()) + _PRIOR_ROWS) / (count + _PRIOR_ROWS)
        # The kernel has seen the rows that were left out. Without this, 25 columns of 127 rows cover only 88%.
        used = min(len(self.form.start) / 2, count / 4) * min(1, count / len(places))
        scale *= (count + used + 1) / (count - used + 1)
        noise = self.noise_std.square()
        further = self.excess.mean() + self.background.shared
        # Where rows repeat, the noise can seem to vanish until a new row disagrees with its twin.
        least = 0.01 * errors[known].square().mean() if places.has_copies else 0.0
        noise_scale = float((scale * noise + further).clamp(min=least) / noise)
        assert posterior.background is not None
        # As in a linear regression, each number of a basis function adds as much variance as its weight does.
        background = posterior.background.leaving(
            posterior.background.residuals, weight_scale=1.0 + 2 * places.X.shape[1] * bool(self.basis)
        )
        posterior = replace(posterior, function_scale=scale, noise_scale=noise_scale, background=background)
        rows = replace(places.data, X=places.X[scored][known], y=z, known_std=None, weight=None, groups=None)
        remedies = Remedies.open_to(self.task.model, may_add_bases=False)
        findings = in_misfit(rows, self.task.model.function.spread.cpu().numpy(), True, remedies)
        if len(outliers := self.excess.nonzero()[:, 0].tolist()):
            findings.append(
                f"{len(outliers)} row(s) lie far from what their neighbors suggest, and were given little weight: "
                f"{places.data.numbers(outliers[:20])}. Check them. If they are real, use background=None."
            )
        return Result.of(
            posterior,
            diagnosis=judge_optimizer("map", self.converged).with_findings(findings),
            losses=np.array(self.losses),
            converged=self.converged,
            log_objective=log_evidence,
        )


def _noise(task: Task) -> Vector:
    return Vector({NOISE_STD.name: task.model.other_sites[NOISE_STD.name]})


def background_alone(task: Task, best: Trial | None) -> list[Trial]:
    """A trial for each smoothness: from 1.5 down, or else up, for as long as the left-out errors fall."""
    fit = BackgroundFit.first(task).fitted(afresh=True)
    if task.kernel is not None:
        return [fit.trial("background")]
    trials = [fit.trial("background, nu=1.5")]
    for nu in (0.5, 2.5, math.inf):
        is_rough = len(trials) == 2 and trials[1].rmse < trials[0].rmse
        is_smooth_enough = len(trials) == 3 and trials[2].rmse > trials[0].rmse
        if task.search.monitor.stopped or is_rough or is_smooth_enough:
            break
        smoother = fit.with_smoothness(nu).fitted()
        trials.append(smoother.trial(f"background, nu={nu:g}"))
        fit = smoother if nu > 1 else fit
    return trials
