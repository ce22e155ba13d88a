"""Starting values from the data.

A fit with features of very different sizes gains nothing from free widths if it starts evenly spread. So a basis
is proposed twice: spread evenly, and chosen greedily over places and widths.
"""

import pyro
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from .._math.cells import cell_centers, some_rows
from .._math.greedy import forward_selection
from .._math.kernels import Kernel
from .._math.objectives import collapse
from .._math.rows import Rows
from .._math.span import Span
from .._pyro.layout import Layout
from .._pyro.model import MultiscaleModel
from .surrogate import Surrogate
from .target import Values

MANY_ROWS = 3000
_PLACES = 400
_SCALES = (0.125, 0.18, 0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 2.8, 4.0, 8.0)
"""The greedy candidates' standard deviations, as multiples of a first guess."""


def model_starts(model: MultiscaleModel, rows: Rows, pilot: Values, seed: int) -> list[Values]:
    """Rival sets of values for the latent sites."""
    layout = model._layout
    medians = {name: site.start for name, site in (model._all_sites() | model._sites).items()}
    values = medians | pilot
    starts = [values]
    few = _few(rows, layout, seed)
    if layout.may_place_centers():
        # Measured in lengthscales, k-means spends no centers on inputs that do not matter.
        spread_out = {"centers": cell_centers(rows.X, layout.n_basis, values["lengthscale"], seed)}
        y = model._likelihood.as_regression(few.y)
        greedy = greedy_basis(layout, few.X, y, torch.ones_like(few.y), _kernel(layout, values), seed)
        starts = [values | _match_priors(layout, basis) for basis in (spread_out, greedy) if basis]
        if not layout.is_exchangeable():
            # Where each center has a prior of its own, the best mode is often the one nearest to the priors.
            starts += [values, medians]
    return [latent_only(model, start | _fit_weights(model, few, start)) for start in starts]


def continued_starts(model: MultiscaleModel, rows: Rows, earlier: Values, seed: int) -> list[Values]:
    """An earlier fit's values, for a model that may have another kind of widths, and more basis functions.

    The new ones are chosen greedily: among the widths that the kernel permits and, as a rival, among all.
    """
    layout, few = model._layout, _few(rows, model._layout, seed)
    earlier = {name: value.to(layout.device) for name, value in earlier.items()}
    kernel = _kernel(layout, earlier)
    widths = layout.pair.from_sigma(earlier.get("covariance", earlier["sigma"]))
    present = Span(kernel, layout.pair.basis(kernel, earlier["centers"], widths))
    y, precision = model._likelihood.as_regression(few.y), torch.ones_like(few.y)
    bases = [{"log_width": layout.pair.log_width(kernel, widths)}] if len(widths) == layout.n_basis else []
    if len(widths) < layout.n_basis:
        bases = [
            greedy_basis(layout, few.X, y, precision, kernel, seed, present, narrow) for narrow in (False, True)
        ]
        same = bases[0] and bases[1] and torch.equal(bases[0]["centers"], bases[1]["centers"])
        bases = [basis for basis in bases[: 1 if same else 2] if basis]
    return [latent_only(model, {k: v for k, v in earlier.items() if k != "white_weights"} | b) for b in bases]


def matched_start(model: MultiscaleModel, rows: Rows, earlier: Values, seed: int) -> Values:
    """An earlier fit of the same size, numbered to suit the centers' own priors."""
    (start,) = continued_starts(model, rows, earlier, seed)
    return _match_priors(model._layout, start) if "centers" in start else start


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
    kernel, few = _kernel(layout, {"lengthscale": lengthscale}), some_rows(surrogate.rows, MANY_ROWS, seed)
    start = greedy_basis(
        layout, surrogate.rows[few], (surrogate.shift_at(z) / precision)[few], precision[few], kernel, seed
    )
    start = {key: value.to(layout.dtype) for key, value in _match_priors(layout, start).items()} if start else {}
    return {layout.prefix + key: value for key, value in start.items() if layout.sites[key].accepts(value)}


def latent_only(model: MultiscaleModel, values: Values) -> Values:
    """Those ``values`` from which the model's latent sites can start."""
    sites = model._all_sites()
    return {
        k: v for k, v in values.items() if k in sites and v.shape == sites[k].start.shape and sites[k].accepts(v)
    }


def _few(rows: Rows, layout: Layout, seed: int) -> Rows:
    return rows[some_rows(rows.X, MANY_ROWS, seed)].alone().to(layout.device)


def _kernel(layout: Layout, values: Values) -> Kernel:
    return layout.kernel._replace(**{key: values[key] for key in layout.kernel._parameters() if key in values})


def greedy_basis(
    layout: Layout,
    X: Tensor,
    y: Tensor,
    precision: Tensor,
    kernel: Kernel,
    seed: int,
    present: Span | None = None,
    narrow: bool = True,
) -> Values:
    """The basis ``present``, filled up to the layout's number. With ``narrow`` the lengthscale may shrink."""
    pair = layout.pair
    places = X[some_rows(X, max(_PLACES, 2 * layout.n_basis), seed)]
    own = typical = pair.kernel_sigma(kernel, X).expand(1, X.shape[1])
    if present is not None and layout.may_set_widths():
        typical = present.basis.sigma.median(0, keepdim=True).values
    narrow = narrow and layout.sites["lengthscale"].prior is not None and kernel._decays
    scales = X.new_tensor(_SCALES if layout.may_set_widths() else (1.0,))
    options = scales[:, None].square() * typical
    options = options if narrow else options[(options > 1.02 * pair.min_ratio * own).all(1) | (scales == 1)]

    centers, sigma = places.repeat(len(options), 1), options.repeat_interleave(len(places), 0)
    taken = X.new_zeros(0, len(X)) if present is None else present.values(X)
    count = layout.n_basis - len(taken)
    candidates = Span(kernel, pair.aligned.basis(kernel, centers, sigma)).values(X)
    chosen = forward_selection(candidates, y, precision, count, taken)
    if present is not None:
        # Where nothing new is left to add, more of the same keeps the fit as good as it was.
        chosen += [k for k in range(len(centers)) if k not in chosen][: count - len(chosen)]
    if len(chosen) < count:
        return {}
    centers, widths = centers[chosen], pair.from_sigma(sigma[chosen])
    if narrow:
        # The narrowest pick sets the lengthscale, so that all are permitted.
        shrink = (sigma[chosen] / own).min().sqrt()
        kernel = kernel._replace(
            lengthscale=kernel.lengthscale * (shrink if present is None else shrink.clamp(max=1))
        )
    if present is not None:
        centers = torch.cat([present.basis.centers, centers])
        widths = torch.cat([getattr(present.basis, pair.width_key), widths])
    start = {"centers": centers, "lengthscale": kernel.lengthscale}
    return start | ({"log_width": pair.log_width(kernel, widths)} if layout.may_set_widths() else {})


def _match_priors(layout: Layout, start: Values) -> Values:
    """Number the proposed basis functions so that each lies as near as it can to its own prior."""
    anchors = layout.sites["centers"].start.double()
    distances = torch.cdist((anchors - anchors[0]) / layout.cell, (start["centers"] - anchors[0]) / layout.cell)
    order = linear_sum_assignment(distances.square().cpu().numpy())[1].tolist()
    return start | {name: start[name][order] for name in ("centers", "log_width") if name in start}


def _fit_weights(model: MultiscaleModel, rows: Rows, start: Values) -> Values:
    """The best weights for a proposed basis, and the noise that they leave, which exceeds the exact GP's."""
    if "weights" in start or (model.collapsed and "noise_std" not in model._sites):
        return {}
    with pyro.poutine.condition(data=start):
        span, values = model._layout.sample_span(), model._likelihood.sample(model._sites, rows.X)
    try:
        if "noise_std" not in model._sites:
            weights = model._collapse(span, rows, values | {"intercept": start["intercept"]}).posterior()[0]
            return {"white_weights": weights.view(start["white_weights"].shape) @ span.precision_tril}
        rows = Rows(rows.X, model._likelihood.as_regression(rows.y), rows.known_std)
        weights = collapse(span, rows, start["noise_std"], "evidence", start["intercept"]).posterior()[0]
    except torch.linalg.LinAlgError:
        return {}
    known = 0 if rows.known_std is None else rows.known_std.square().mean()
    error = ((rows.y - start["intercept"] - span.evaluate(weights, rows.X)).square().mean() - known).clamp(min=0)
    return {"white_weights": weights @ span.precision_tril, "noise_std": error.sqrt().maximum(start["noise_std"])}
