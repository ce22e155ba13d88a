"""A random function for use inside any Pyro model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._math.span import Span
from .._math.tensors import as_rows
from .._numpy.tables import column_names
from .execution import announce_values, memo, outside_plate_of
from .layout import Layout


class MultiscaleFunction:
    """f = Σ weightsᵢ uᵢ, with a prior on the weights, the centers, the widths and the kernel.

    Call it inside a model: ``f(X)`` has shape (n,). Its sites are "<name>.centers", ".lengthscale",
    ".variance", ".log_width" and ".white_weights", and the deterministic ".sigma", ".sigma_ratio" and
    ".weights". Values are in the user's units, and weights are heights, in the units of f. Guides and samplers
    see standardized values, with zero as a sound start.

    Args:
        name: The prefix of the site names. Two functions in one model need two names.
        X: Rows (n, d) that set the scaling and the default priors. Sites and values take its device, and are
            float32 if it is a float32 tensor. The algebra is always float64.
        n_basis: m. By default the number of ``centers`` given, or 50.
        kernel: "gaussian", "matern12", "matern32", "matern52" or "rational_quadratic"; a kernel, whose values
            become the medians of the default priors; or a ``pyro.contrib.gp`` kernel or covariance function.
            One lengthscale is shared among the dimensions. With a name, f is expected to be of order 1.
        basis: "axis" for Gaussians with a width in every dimension; "rotated" for full covariances; "tied" for
            σᵢ = lengthscale²; "kernel" for copies of the kernel; "spline", "wrapped" or "polynomial"; a class of
            basis; or a basis, from whose centers and widths inference starts.
        priors: Distributions, or values to hold fixed, for any of "weights", "centers", "lengthscale",
            "variance", the kernel's others, and "sigma" or "log_width". By default each center has a prior
            around its own part of ``X``; ``{"centers": "exchangeable"}`` gives them all one broad prior.
        centers: (m, d). Where the centers start, and their default priors lie; by default k-means of X.
        zero_mean: Whether to subtract the function's mean over the rows of ``X``, so that it does not compete
            with an intercept of the model's. The constant that does so is the site "<name>.intercept".
        feature_names: Names for the columns of ``X``. A DataFrame brings its own.
    """

    def __init__(
        self,
        name: str,
        X: Any,
        n_basis: int | None = None,
        *,
        kernel: Any = "gaussian",
        basis: Any = "axis",
        priors: Mapping[str, Any] | None = None,
        centers: Any = None,
        zero_mean: bool = False,
        feature_names: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"The first argument is the function's name, a string; got {type(name).__name__}.")
        self.name = name
        names = column_names(X) if feature_names is None else tuple(feature_names)
        rows = as_rows(X, len(names) if names else None, names)
        self._layout = Layout(name, rows, names, n_basis, kernel, basis, priors, centers, zero_mean)

    def __repr__(self) -> str:
        return f"MultiscaleFunction({self.name!r}, n_basis={self._layout.n_basis})"

    def __call__(self, X: Any) -> Tensor:
        """f at the rows of ``X``: (n,), or (..., n) inside plates over particles or outputs.

        Under inference or ``Predictive``, all calls in one run of the model evaluate the same function.
        Outside them every call is a new draw; ``sample`` gives one to keep.
        """
        rows = self._layout.read(X)
        with outside_plate_of(len(rows)):
            return self._draw().at(rows)

    def sample(self) -> Callable[[Any], Tensor]:
        """Sample the sites, and return that function."""
        return self._draw()

    def _draw(self) -> "Draw":
        drawn = memo()
        if self not in drawn:
            drawn[self] = sample_function(self._layout)
        return drawn[self]


def sample_function(layout: Layout) -> "Draw":
    span = layout.sample_span()
    if "weights" in layout.sites:
        weights = layout.sites["weights"].sample()
    else:
        # Whitened weights have the prior N(0, I) whatever the basis, which also accounts for ½ log|G|.
        white = layout.sites["white_weights"].sample()
        weights = span.unwhiten(white if layout.n_outputs else white[..., None, :])
        weights = weights if layout.n_outputs else weights[..., 0, :]
        layout.report("weights", weights, layout.weight_axes)
    if layout.zero_mean_over is None:
        return Draw(layout, span, weights)
    intercept = -(weights * layout.zero_mean_values(span)[1]).sum(-1)
    layout.report("intercept", intercept, ())
    return Draw(layout, span, weights, intercept)


@dataclass(frozen=True)
class Draw:
    """One function."""

    layout: Layout
    span: Span
    weights: Tensor
    intercept: Tensor | None = None

    def __call__(self, X: Any) -> Tensor:
        return self.at(self.layout.read(X))

    def at(self, rows: Tensor) -> Tensor:
        if self.layout.n_outputs:
            assert self.intercept is not None
            values = self.span.evaluate_outputs(self.weights, rows) + self.intercept[..., None]
            return values.squeeze(-3) if values.ndim > 3 else values
        values = announce_values(self.layout, self.span, rows, self.span.evaluate(self.weights, rows))
        if self.intercept is not None:
            values = values + self.intercept[..., None]
        return over_rows(values).to(self.layout.dtype)


def over_rows(values: Tensor) -> Tensor:
    """(..., 1, n) as (..., n): sites keep the last batch dimension free for the plate over the rows."""
    return torch.squeeze(values, -2) if values.ndim > 2 else values
