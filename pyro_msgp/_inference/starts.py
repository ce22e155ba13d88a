"""Starting values from the data.

From plain starts, a fit in many dimensions explains everything as noise, and one with features of very
different sizes gains nothing from free widths. So the kernel of a ``MultiscaleModel`` comes from an exact GP on
some of the rows, and a basis is proposed twice: spread evenly, and chosen greedily over places and widths.
"""

import pyro
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from .._math.cells import cell_centers, some_rows
from .._math.exact import exact_log_evidence
from .._math.greedy import forward_selection
from .._math.span import Span
from .._pyro.layout import Layout
from .._pyro.model import MultiscaleModel
from .._pyro.sites import factor
from .._pyro.widths import RelativeWidths
from .lbfgs import minimize, value_and_gradient
from .surrogate import Surrogate
from .target import Call, Target, Values

_MANY_ROWS = 3000
_PLACES = 400
_SCALES = (0.125, 0.18, 0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 2.8, 4.0, 8.0)
"""The greedy candidates' lengthscales, as multiples of a first guess."""


def regression_starts(model: MultiscaleModel, X: Tensor, y: Tensor, seed: int) -> list[Values]:
    """Rival sets of values for the latent sites."""
    layout, sites = model._layout, model._all_sites()
    medians = {name: site.start for name, site in (sites | model._sites).items()}
    values = medians | _fit_exact_gp(model, X, y, seed)
    starts = [values]
    if layout.may_place_centers():
        # Measured in lengthscales, k-means spends no centers on inputs that do not matter.
        spread_out = _match_priors(
            layout, {"centers": cell_centers(X, layout.n_basis, values["lengthscale"], seed)}
        )
        greedy = _greedy(layout, X, y, torch.ones_like(y), values["lengthscale"], seed)
        starts = [values | basis for basis in (spread_out, greedy) if basis]
        if not layout.is_exchangeable():
            # Where each center has a prior of its own, the best mode is often the one nearest to the priors.
            starts += [values, medians]
    starts = [start | _fit_weights(model, X, y, start) for start in starts]
    return [{k: v for k, v in start.items() if k in sites and sites[k].accepts(v)} for start in starts]


def function_start(surrogate: Surrogate, z: Tensor, seed: int) -> Values:
    """A greedy basis for a function in a user's model, from the surrogate's stand-in for its data."""
    layout, precision = surrogate.layout, surrogate.precision
    if not layout.may_place_centers() or not precision.any():
        return {}
    # A row with next to no curvature would get a wild target.
    precision = precision.clamp(min=0.05 * precision.mean())
    lengthscale = layout.sites["lengthscale"].start.double()
    if layout.sites["lengthscale"].prior is not None:
        lengthscale = 0.3 * lengthscale
    start = _greedy(layout, surrogate.rows, surrogate.shift_at(z) / precision, precision, lengthscale, seed)
    start = {key: value.to(layout.dtype) for key, value in start.items()}
    return {layout.prefix + key: value for key, value in start.items() if layout.sites[key].accepts(value)}


def _fit_exact_gp(model: MultiscaleModel, X: Tensor, y: Tensor, seed: int) -> Values:
    # Telling the inputs that matter from the others takes more rows as d grows.
    rows = some_rows(X, min(1200, 300 + 50 * X.shape[1]), seed)
    X, y = X[rows], y[rows] - y.mean()

    def exact_gp() -> None:
        kernel = model._layout.sample_kernel()
        factor("evidence", exact_log_evidence(kernel, X, y, model._sites["noise_std"].sample()))

    try:
        target = Target(Call(exact_gp))
    except torch.linalg.LinAlgError:
        return {}  # The noise is held so low that only the sparse model can be factored.
    if not target.blocks or value_and_gradient(target.log_density, target.start) is None:
        return {}
    optimum = minimize(lambda z: -target.log_density(z, jacobian=True), target.start, max_iter=100, tol=1.0)
    return target.values(optimum.point)


def _greedy(layout: Layout, X: Tensor, y: Tensor, precision: Tensor, lengthscale: Tensor, seed: int) -> Values:
    pair, m = layout.pair, layout.n_basis
    rows = some_rows(X, _MANY_ROWS, seed)
    X, y, precision = X[rows], y[rows], precision[rows]
    places = X[some_rows(X, max(_PLACES, 2 * m), seed)]
    kernel = layout.kernel._replace(lengthscale=lengthscale)
    free_widths = isinstance(layout.widths, RelativeWidths) and layout.widths.site.prior is not None
    free_lengthscale = layout.sites["lengthscale"].prior is not None
    scales = X.new_tensor(_SCALES if free_widths else (1.0,))
    if not free_lengthscale:
        scales = scales[scales.square() > pair.min_ratio]

    centers = places.repeat(len(scales), 1)
    scale = scales.repeat_interleave(len(places))
    sigma = (scale[:, None].square() * pair.kernel_sigma(kernel, X)).expand_as(centers)
    chosen = forward_selection(Span(kernel, pair.basis(centers, sigma)).values(X), y, precision, m)
    if len(chosen) < m:
        return {}
    # The narrowest pick sets the lengthscale, so that all are permitted.
    kernel = kernel._replace(lengthscale=lengthscale * (scale[chosen].min() if free_lengthscale else 1))
    start = {"centers": centers[chosen], "lengthscale": kernel.lengthscale}
    if free_widths:
        start["log_width"] = pair.log_width(kernel, sigma[chosen])
    return _match_priors(layout, start)


def _match_priors(layout: Layout, start: Values) -> Values:
    """Number the proposed basis functions so that each lies as near as it can to its own prior."""
    anchors = layout.sites["centers"].start.double()
    distances = torch.cdist((anchors - anchors[0]) / layout.cell, (start["centers"] - anchors[0]) / layout.cell)
    order = linear_sum_assignment(distances.square().cpu().numpy())[1].tolist()
    return start | {name: start[name][order] for name in ("centers", "log_width") if name in start}


def _fit_weights(model: MultiscaleModel, X: Tensor, y: Tensor, start: Values) -> Values:
    """The best weights for a proposed basis, and the noise that they leave, which exceeds the exact GP's."""
    if "weights" in start:
        return {}
    rows = some_rows(X, _MANY_ROWS)
    X, y = X[rows], y[rows]
    with pyro.poutine.condition(data=start):
        span = model._layout.sample_span()
    weights, _ = model._collapse(span, X, y, start["noise_std"], start["intercept"]).posterior()
    error = (y - start["intercept"] - span.evaluate(weights, X)).square().mean().sqrt()
    return {"white_weights": weights @ span.precision_tril, "noise_std": error.maximum(start["noise_std"])}
