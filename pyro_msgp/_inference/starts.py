"""Starting values for ``MultiscaleModel``, from the data.

From plain starts, a fit in many dimensions explains everything as noise, and one with features of very
different sizes gains nothing from free widths. So the kernel comes from an exact GP on some of the rows, and
the basis is proposed twice: spread evenly, and chosen greedily over places and widths.
"""

import pyro
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from .._math.cells import cell_centers, some_rows
from .._math.exact import exact_log_evidence
from .._math.greedy import forward_selection
from .._math.span import Span
from .._pyro.model import MultiscaleModel
from .._pyro.widths import RelativeWidths
from .lbfgs import minimize, value_and_gradient
from .target import Call, Target

Values = dict[str, Tensor]

_MANY_ROWS = 3000
_GREEDY_PLACES = 400
_GREEDY_SCALES = (0.125, 0.18, 0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 2.8, 4.0, 8.0)
"""The candidates' lengthscales, as multiples of the exact GP's."""


def propose_starts(model: MultiscaleModel, X: Tensor, y: Tensor, seed: int) -> list[Values]:
    """One or two sets of values for the latent sites."""
    layout, sites = model._layout, model._all_sites()
    latent = {name for name, site in sites.items() if site.prior is not None}
    values = {name: site.start for name, site in (sites | model._sites).items()} | _fit_exact_gp(model, X, y, seed)
    starts = [values]
    if "centers" in latent and not layout.centers_given:
        # Measured in lengthscales, k-means spends no centers on inputs that do not matter.
        starts = [values | {"centers": cell_centers(X, layout.n_basis, values["lengthscale"], seed)}]
        if greedy := _greedy(model, X, y, values, latent, seed):
            starts.append(values | greedy)
        starts = [_match_priors(model, start) for start in starts]
    starts = [start | _fit_weights(model, X, y, start) for start in starts]
    return [{k: v for k, v in start.items() if k in latent and sites[k].accepts(v)} for start in starts]


def _fit_exact_gp(model: MultiscaleModel, X: Tensor, y: Tensor, seed: int) -> Values:
    # Telling the inputs that matter from the others takes more rows as d grows.
    rows = some_rows(X, min(1200, 300 + 50 * X.shape[1]), seed)
    X, y = X[rows], y[rows] - y.mean()

    def exact_gp() -> None:
        kernel = model._layout.sample_kernel()
        pyro.factor("evidence", exact_log_evidence(kernel, X, y, model._sites["noise_std"].sample()))

    target = Target(Call(exact_gp))
    if not target.blocks or value_and_gradient(target.log_density, target.start) is None:
        return {}
    optimum = minimize(lambda z: -target.log_density(z, jacobian=True), target.start, max_iter=100, tol=1.0)
    return target.values(optimum.point)


def _greedy(model: MultiscaleModel, X: Tensor, y: Tensor, values: Values, latent: set[str], seed: int) -> Values:
    layout = model._layout
    pair, m = layout.pair, layout.n_basis
    rows = some_rows(X, _MANY_ROWS, seed)
    X, y = X[rows], y[rows]
    places = X[some_rows(X, max(_GREEDY_PLACES, 2 * m), seed)]
    kernel = layout.kernel._replace(lengthscale=values["lengthscale"])
    free_widths = "log_width" in latent and isinstance(layout.widths, RelativeWidths)
    scales = X.new_tensor(_GREEDY_SCALES if free_widths else (1.0,))
    if "lengthscale" not in latent:
        scales = scales[scales.square() > pair.min_ratio]

    centers = places.repeat(len(scales), 1)
    scale = scales.repeat_interleave(len(places))
    sigma = (scale[:, None].square() * pair.kernel_sigma(kernel, X)).expand_as(centers)
    chosen = forward_selection(Span(kernel, pair.basis(centers, sigma)).values(X), y, m)
    if len(chosen) < m:
        return {}
    start = {"centers": centers[chosen]}
    if free_widths:
        if "lengthscale" in latent:
            start["lengthscale"] = kernel.lengthscale * scale[chosen].min()
            kernel = kernel._replace(lengthscale=start["lengthscale"])
        start["log_width"] = pair.log_width(kernel, sigma[chosen])
    return start


def _match_priors(model: MultiscaleModel, start: Values) -> Values:
    """Number the proposed basis functions so that each lies as near as it can to its own prior."""
    layout = model._layout
    anchors = layout.sites["centers"].start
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
