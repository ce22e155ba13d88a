"""A random function for use inside any Pyro model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import pyro.distributions as dist
import torch
from numpy.typing import ArrayLike
from pyro import poutine
from pyro.distributions import TorchDistribution
from pyro.infer.reparam.reparam import ReparamMessage
from torch import Tensor

from .._core.handlers import (
    announce_values,
    density_only,
    is_intervened,
    is_predicting,
    is_simulating,
    is_supplied,
    memo,
    outside_rows,
    present_replay,
    substitute_for,
    supplied_value,
)
from .._core.inputs import read_inputs
from .._core.isolation import RECORDING
from .._core.parameter import Priors, Values
from .._core.sites import over_plates, report, sample
from .._families.foreign import has_function
from .._rkhs.basis import BasisLike
from .._rkhs.features import COMMON_WEIGHTS, INTERCEPT, OUTPUT_SPREAD, WEIGHTS, WHITE_WEIGHTS, FeatureMap
from .._rkhs.kernel import Kernel, KernelLike
from .._runtime.checks import column_names, one_of, whole_number
from .auto_prior import MAX_INPUTS, AutoPrior, function_prior
from .free_values import FreeValues
from .function_prior import FunctionPrior, pooled_white
from .part_prior import Sizes
from .prior import MultiscalePrior, WhitenReparam
from .residual import INPUT_RANGE, Box, LeftOut, TrainingRows, Waves


class MultiscaleFunction(torch.nn.Module):
    """f = Σ weightsᵢ uᵢ, with a prior on the weights, the centers, the widths and the kernel.

    Call it inside a model: ``f(X)`` has shape (n,). Its sites are "<name>.centers", ".lengthscale",
    ".variance", ".log_width", any that the kernel or basis adds, and the deterministic ".sigma" and
    ".sigma_ratio". The site ".weights" has a ``MultiscalePrior``, whitened to ".white_weights".

    Values are in the user's units, and weights are heights, in the units of f.
    Guides and samplers see standardized values, with zero as a sound start. It is a torch module without
    parameters, whose ``state_dict`` has those standard units and the default priors, but not the rows.

    Args:
        name: The prefix of the site names. Two functions in one model need two names.
        X: Rows (n, d) that set the scaling and the default priors. Sites and values take its device, and are
            float32 if it is a float32 tensor. The algebra is always float64.
        n_basis: m. By default the number of ``centers`` given, or 50. For a sum of kernels it is that of each
            part, or a dict by their labels. With "auto", for up to three inputs, ``run_nuts`` samples m as the
            site "<name>.n_basis", and ``run_map`` and ``run_svi`` choose it.
        kernel: "gaussian", "matern12", "matern32", "matern52" or "rational_quadratic"; a kernel, whose values
            become the medians of the default priors; or a ``pyro.contrib.gp`` kernel or covariance function.
            Kernels can be added and multiplied; see docs/sums.md.
            One lengthscale is shared among the dimensions. With a name, f is expected to be of order 1;
            ``run_map``, ``run_svi`` and ``run_nuts`` rescale that prior if the data are in far other units.
        basis: "axis" for Gaussians with a width in every dimension; "rotated" for full covariances; "tied" for
            σᵢ = lengthscale²; "kernel" for copies of the kernel; "spline", "wrapped" or "polynomial"; a class of
            basis; or a basis, from whose centers and widths inference starts.
        priors: Distributions, or values to hold fixed, for any of "weights", "centers", "lengthscale",
            "variance", the kernel's and the basis's others, "sigma" or "log_width", and with "auto" "n_basis".
            By default each center has a prior around its own part of ``X``; ``{"centers": "exchangeable"}`` gives
            them all one broad prior.
        centers: (m, d). Where the centers start, and their default priors lie; by default k-means of X.
        background: For up to three inputs: a stationary GP that is added to the bases, which then describe what
            stands out from it. "auto" is a Matérn kernel of unknown smoothness; or give a Gaussian, Matérn or
            spectral kernel. It is a series of fixed sines, whose weights follow the bases' in ".weights", and
            whose other sites and ``priors`` begin with "background.". With ``n_basis=0`` it is all of f.
        zero_mean: Whether to subtract the function's mean over the rows of ``X``, so that it does not compete
            with an intercept of the model's. The constant that does so is the site "<name>.intercept".
        feature_names: Names for the columns of ``X``. A DataFrame brings its own.
        n_outputs: k, for so many functions on one basis, such as one for each subject. Values are then (n, k).
        pooled: Whether those are one common function, plus "<name>.output_spread" times a function of their own.
            If not, they are independent.
        whiten: Whether to apply ``WhitenReparam``. Without it ".weights" is itself latent, which can suit a
            sampler when the basis is held fixed. A MAP fit over a free basis then degenerates.

    Example:
        >>> f = MultiscaleFunction("f", X, n_basis=3)
        >>> trace = pyro.poutine.trace(f).get_trace(X)
        >>> type(trace.nodes["f.weights"]["fn"]).__name__, trace.nodes["_RETURN"]["value"].shape
        ('MultiscalePrior', torch.Size([40]))
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        name: str,
        X: ArrayLike,
        n_basis: Sizes = None,
        *,
        kernel: str | KernelLike = "gaussian",
        basis: BasisLike = "axis",
        priors: Priors | None = None,
        centers: ArrayLike | None = None,
        zero_mean: bool = False,
        feature_names: Sequence[str] | None = None,
        whiten: bool = True,
        n_outputs: int | None = None,
        pooled: bool = False,
        background: str | Kernel | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"The first argument is the function's name, a string; got {type(name).__name__}.")
        super().__init__()
        self.name = name
        names = column_names(X) if feature_names is None else tuple(feature_names)
        rows = read_inputs(X, len(names) if names else None, names)
        options: dict[str, Any] = {
            "zero_mean": zero_mean,
            "whiten": whiten,
            "pooled": pooled,
            "background": background,
        }
        options["n_outputs"] = None if n_outputs is None else whole_number("n_outputs", n_outputs)
        self._prior = function_prior(name, rows, names, n_basis, kernel, basis, priors, centers, **options)
        if self._prior.is_auto and self._prior.n_features > MAX_INPUTS:
            raise ValueError(f"n_basis='auto' takes 1 to {MAX_INPUTS} inputs, and X has {self._prior.n_features}.")
        self._rows = TrainingRows(rows.detach().to(torch.float64, copy=True), self._prior.spread)
        self._box: Box | None = None
        """In place of those rows, once its inputs have been learned, or its state has come from elsewhere."""

    def __repr__(self) -> str:
        size = "auto" if self._prior.is_auto else self._prior.n_basis
        return f"MultiscaleFunction({self.name!r}, n_basis={size!r})"

    def forward(self, X: ArrayLike, *, residual: bool | None = None, curve: str | None = None) -> Tensor:
        """f at the rows of ``X`` (..., n, d): (n,) or (n, k), with leading dimensions inside further plates.

        Under inference or ``Predictive``, all calls in one run of the model evaluate the same function. The
        rightmost plate is that of the data, so a plate over independent functions needs ``dim=-2`` or less.
        Outside inference every call is a new draw; ``sample`` gives one to keep.

        A basis falls to nothing away from its centers, and so would the variance of f. So under ``Predictive``,
        rows beyond those that built the function get the variance that the basis leaves out. ``residual=False``
        switches that off. ``residual=True`` adds it under inference too, with its exact covariance, as the site
        "<name>.residual". Where the inputs are learned, as through a lag or a network, the training rows are those
        that the fit has called it on.

        For pooled outputs, ``curve="common"`` gives the function (n,) that they have in common. ``curve="new"``
        gives that of one more output, such as a new subject, from the site "<name>.new_white_weights".
        """
        rows, function = self._prior.read(X, batched=True), self._prior
        draw, learns = self._draw(rows.shape[-2]), self._note_learned(rows)
        if curve is not None:
            if residual:
                raise ValueError("residual=True takes the outputs themselves, and no other curve.")
            draw = self._pooled_curve(draw, one_of("curve", curve, ("common", "new")), rows.shape[-2])
        values, replay = draw.at(rows), present_replay()
        predicts = is_predicting() or (replay is not None and replay.predicts and not learns)
        if residual and not function.is_auto:
            values = values + self._residual(draw.feature_map, rows)
        elif residual is not False and predicts and function.is_supplied():
            values = values + self._beyond_the_rows(draw, rows, curve)
        if curve is not None:
            return values[..., 0, :]
        return values.mT if self._prior.n_outputs else values

    def sample(self) -> Callable[[ArrayLike], Tensor]:
        """Sample the sites, and return that one function, which takes rows (n, d) to (n,)."""
        return self._draw(None)

    def _residual(self, feature_map: FeatureMap, rows: Tensor) -> Tensor | int:
        function, drawn, known = self._prior, memo(), self._rows.are_among(rows)
        if known.all():
            return 0
        if self._rows in drawn:
            earlier, values = cast(tuple[Tensor, Tensor], drawn[self._rows])
            if not torch.equal(earlier, rows):
                raise ValueError(
                    "With residual=True, pass all new rows in one call, so that they are drawn together."
                )
            return values

        tril = self._rows.residual_tril(feature_map, rows)
        shape = ((function.n_outputs or 1) + function.is_pooled, len(rows))
        with outside_rows(len(rows), function.output_plates):
            normal = dist.Normal(rows.new_zeros(shape, dtype=function.dtype), 1.0, validate_args=False)
            white = sample(f"{function.prefix}residual", normal.to_event(2)).double()
        if function.is_pooled:
            parts = {COMMON_WEIGHTS.name: white[..., 0, :], WHITE_WEIGHTS.name: white[..., 1:, :]}
            white = pooled_white(function.current_pooling() | parts)
        values = _for_rows(function, white @ tril.mT * ~known)
        drawn[self._rows] = rows, values
        return values

    def _note_learned(self, rows: Tensor) -> bool:
        """Keep track of rows that depend on latent sites or parameters. It tells whether any have."""
        if rows.requires_grad and not rows.is_leaf and not (is_predicting() or RECORDING.get()):
            self._box = Box.around(rows, self._box)
        if self._box is not None and (replay := present_replay()) is not None:
            replay.learned_rows.setdefault(self._prior.key, []).append(rows.flatten(0, -2))
        return self._box is not None

    def _beyond_the_rows(self, draw: "Draw", rows: Tensor, curve: str | None) -> Tensor | int:
        function, rows = self._prior, draw.aligned(rows)
        weights = draw.weights if function.n_outputs else draw.weights[..., None, :]
        seen: Box | TrainingRows = self._box or self._rows
        if (corners := supplied_value(function.prefix + INPUT_RANGE)) is not None:
            # Each draw of a fit has learned other inputs.
            seen = Box(corners.reshape(*weights.shape[:-2], 2, -1).to(rows))
        offsets = seen.offsets(rows)
        if offsets is None or function.family.extrapolates:
            return 0
        scale: Tensor | float = 1.0
        if function.is_pooled and curve != "common":
            scale = 1 + function.current_pooling()[OUTPUT_SPREAD.name].square()[..., None, None]
        parts = LeftOut.parts_of(function, draw.feature_map, weights, scale)
        # Every call in one run of the model sees the same waves.
        key, drawn = (self, Waves, curve), memo()
        if key not in drawn:
            drawn[key] = [Waves.draw(weights.shape[:-1], function.probes[0]) for _ in parts]
        pairs = zip(parts, cast(list[Waves], drawn[key]), strict=True)
        values = [part.at(rows, offsets, seen.anchors, waves) for part, waves in pairs]
        return _for_rows(function, torch.stack(values).sum(0))

    def _pooled_curve(self, draw: "Draw", curve: str, n_rows: int) -> "Draw":
        """The common function or a new output's, as a draw with one output."""
        function, drawn, parts = self._prior, memo(), self._prior.current_pooling()
        if not parts:
            raise ValueError(f"curve={curve!r} needs pooled=True, and a model run with all its latent sites.")
        if (self, curve) not in drawn:
            common = parts[COMMON_WEIGHTS.name]
            departure = torch.zeros_like(common)
            if curve == "new":
                normal = dist.Normal(common.new_zeros(common.shape[-1], dtype=function.dtype), 1.0).to_event(1)
                with outside_rows(n_rows, function.output_plates):
                    departure = sample(f"{function.prefix}new_{WHITE_WEIGHTS.name}", normal).double()
            white = pooled_white(parts | {WHITE_WEIGHTS.name: departure[..., None, :]})
            weights = draw.feature_map.unwhiten(white)
            intercept = _zero_mean_intercept(function, draw.feature_map, weights)
            drawn[self, curve] = Draw(function, draw.feature_map, weights, intercept, is_output=False)
        return cast(Draw, drawn[self, curve])

    def _save_to_state_dict(self, destination: Values, prefix: str, keep_vars: bool) -> None:
        state = self._prior.state() | {INPUT_RANGE: (self._box or self._rows.box).corners}
        destination.update({prefix + name: value.detach().clone() for name, value in state.items()})

    def _load_from_state_dict(
        self, state: Values, prefix: str, metadata: object, strict: bool, missing: list[str], *others: list[str]
    ) -> None:
        state_here, (unexpected, errors) = self.state_dict(prefix=prefix), others
        absent = [name for name in state_here if name not in state]
        missing += absent
        unexpected += [name for name in state if name.startswith(prefix) and name not in state_here]
        if absent or all(torch.equal(value, state[name].to(value)) for name, value in state_here.items()):
            return
        if resized := [name for name, value in state_here.items() if value.shape != state[name].shape]:
            errors.append(f"{resized[0]} has another shape. Build {self.name!r} with the same sizes and priors.")
        elif self._prior.zero_mean_over is not None or has_function(self._prior.family.kernel):
            errors.append(
                f"{self.name!r} was built on other rows. With zero_mean=True or a covariance function it needs "
                "the training rows themselves, which a state_dict does not hold."
            )
        else:
            self._prior = self._prior.restored(state, prefix)
            self._box = Box(state[prefix + INPUT_RANGE].to(self._prior.spread, copy=True))

    def _draw(self, n_rows: int | None) -> "Draw":
        drawn = memo()
        if self not in drawn:
            # Later calls share this draw, so it needs its graph even if this call does not.
            with outside_rows(n_rows, self._prior.output_plates), torch.enable_grad():
                drawn[self] = sample_function(self._prior)
        return cast(Draw, drawn[self])


def sample_function(function: FunctionPrior) -> "Draw":
    function = substitute_for(function.key) or function
    if isinstance(function, FreeValues):
        return cast(Draw, function.draw())
    if isinstance(function, AutoPrior):
        feature_map, weights = function.sample_padded()
    else:
        feature_map = function.sample_features()
        weights = sample_weights(function, feature_map)
    intercept = _zero_mean_intercept(function, feature_map, weights)
    if intercept is not None:
        function.report(INTERCEPT, intercept)
    return Draw(function, feature_map, weights, intercept)


def _zero_mean_intercept(function: FunctionPrior, feature_map: FeatureMap, weights: Tensor) -> Tensor | None:
    if function.zero_mean_over is None:
        return None
    means = function.zero_mean_values(feature_map)[1]
    return -(weights * (means[..., None, :] if function.n_outputs else means)).sum(-1)


def sample_weights(function: FunctionPrior, feature_map: FeatureMap) -> Tensor:
    """In float64: from the ``MultiscalePrior``, unless the user has given them another."""
    if WEIGHTS.name in function.sites:
        return function.sites[WEIGHTS.name].sample()
    name, white = function.prefix + WEIGHTS.name, function.sites[WHITE_WEIGHTS.name]
    prior = weights_prior(function, feature_map)
    # Weights that are given leave nothing to whiten.
    if not function.whiten or is_intervened(name) or (is_supplied(name) and not is_supplied(white.name)):
        return sample(name, prior).double()
    message = _WhitenTo(function).apply({"name": name, "fn": prior, "value": None, "is_observed": False})
    weights = cast(Tensor, message["value"])
    if is_simulating():
        report(name, weights.to(function.dtype), prior.event_dim)
    elif not density_only():
        # ``poutine.reparam`` would leave a ``Delta`` here. Masked, the prior itself can stay in the trace.
        with poutine.mask(mask=False):
            sample(name, prior, over_plates(weights, prior.event_dim).to(function.dtype), _deterministic=True)
    return weights


def weights_prior(function: FunctionPrior, feature_map: FeatureMap) -> TorchDistribution:
    prior = MultiscalePrior.of(feature_map)
    return prior if function.n_outputs is None else prior.for_outputs(function.n_outputs)


@dataclass
class _WhitenTo(WhitenReparam):
    """To sites that are built once, and standardized like all of ours."""

    function: FunctionPrior

    def _sample_white(self, msg: ReparamMessage, prior: MultiscalePrior, event_dim: int) -> Tensor:
        return self.function.sample_white()


@dataclass(frozen=True)
class Draw:
    """One function."""

    function: FunctionPrior
    feature_map: FeatureMap
    weights: Tensor
    intercept: Tensor | None = None
    is_output: bool = True
    """False for a further curve of pooled outputs, which the drivers need not follow."""

    def __call__(self, X: ArrayLike) -> Tensor:
        values = self.at(self.function.read(X, batched=True))
        return values.mT if self.function.n_outputs else values

    def at(self, rows: Tensor) -> Tensor:
        """(..., n), or (..., k, n)."""
        rows = self.aligned(rows)
        if self.function.n_outputs:
            values = self.feature_map.evaluate_outputs(self.weights, rows)
            if self.function.name and self.is_output:
                # A model's outputs are classes, whose likelihood has no term for each.
                values = announce_values(self.function.key, self.feature_map, rows, values)
            return _for_rows(
                self.function, values if self.intercept is None else values + self.intercept[..., None]
            )

        values = announce_values(self.function.key, self.feature_map, rows, self._without_intercept(rows))
        if self.intercept is not None:
            values = values + self.intercept[..., None]
        return over_rows(values).to(self.function.value_dtype)

    def aligned(self, rows: Tensor) -> Tensor:
        """Inputs that were sampled in the plate over the rows have used up the dimension that sites leave free."""
        sampled = 2 < rows.ndim == self.weights.ndim - bool(self.function.n_outputs)
        return rows[..., None, :, :] if sampled else rows

    def _without_intercept(self, rows: Tensor) -> Tensor:
        over = self.function.zero_mean_over
        if RECORDING.get() and over is not None and not rows.requires_grad and torch.equal(rows, over):
            # Sharing the basis values with the intercept saves a second pass back through them.
            return (self.weights[..., None, :] @ self.function.zero_mean_values(self.feature_map)[0])[..., 0, :]
        return self.feature_map.evaluate(self.weights, rows)


def _for_rows(function: FunctionPrior, values: Tensor) -> Tensor:
    """``over_rows`` for values (..., k, n), where a function without outputs has k = 1."""
    if function.n_outputs is None:
        return over_rows(values[..., 0, :]).to(function.value_dtype)
    return (values.squeeze(-3) if values.ndim > 3 else values).to(function.value_dtype)


def over_rows(values: Tensor) -> Tensor:
    """(..., 1, n) as (..., n): sites keep the last batch dimension free for the plate over the rows."""
    return torch.squeeze(values, -2) if values.ndim > 2 else values
